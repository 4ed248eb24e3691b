//! A client's settings, once the builder has collected them.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::time::Duration;

use rktmq_protocol::{Encoding, InvalidInput};
use rktmq_remoting::{Address, Tcp, Transport};

use crate::error::{Error, ErrorKind};
use crate::link::namespace::Namespace;

/// Longer than any sensible wait, and short enough to add to any instant.
const MAX_DURATION: Duration = Duration::from_secs(86_400);

pub(crate) struct Settings {
    pub(crate) id: String,
    pub(crate) transport: Arc<dyn Transport>,
    pub(crate) namespace: Namespace,
    pub(crate) encoding: Encoding,
    pub(crate) rewrite: Arc<dyn Fn(&Address) -> Address + Send + Sync>,
    pub(crate) connect_timeout: Duration,
    pub(crate) request_timeout: Duration,
    pub(crate) route_interval: Duration,
    pub(crate) heartbeat_interval: Duration,
}

impl Default for Settings {
    fn default() -> Self {
        Self {
            id: String::new(),
            transport: Arc::new(Tcp),
            namespace: Namespace::default(),
            encoding: Encoding::Binary,
            rewrite: Arc::new(Address::clone),
            connect_timeout: Duration::from_secs(3),
            request_timeout: Duration::from_secs(3),
            route_interval: Duration::from_secs(30),
            heartbeat_interval: Duration::from_secs(30),
        }
    }
}

impl Settings {
    pub(crate) fn validate(&self) -> Result<(), InvalidInput> {
        for (field, value, limit) in [
            ("connect timeout", self.connect_timeout, MAX_DURATION),
            ("request timeout", self.request_timeout, MAX_DURATION),
            ("route interval", self.route_interval, MAX_DURATION),
            ("heartbeat interval", self.heartbeat_interval, Duration::from_secs(100)),
        ] {
            if value.is_zero() || value > limit {
                let problem = format!("it must be above 0 and at most {limit:?}");
                return Err(InvalidInput::new(field, problem));
            }
        }
        if !(1..=255).contains(&self.id.len()) || self.id.contains(char::is_control) {
            let problem = "it needs 1 to 255 bytes, and no control characters";
            return Err(InvalidInput::new("client id", problem));
        }
        self.namespace.validate()
    }

    /// The address to dial for one that a broker advertises.
    pub(crate) fn broker_address(&self, advertised: &str) -> Result<Address, Error> {
        let address: Address = advertised.parse()?;
        // This runs on the client's tasks, which must outlive the user's panic.
        catch_unwind(AssertUnwindSafe(|| (self.rewrite)(&address))).map_err(|_| {
            Error::new(ErrorKind::Invalid, format!("the address rewriter panicked on {address}"))
        })
    }
}
