//! A client's settings.

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use rktmq_protocol::header::GetRoute;
use rktmq_protocol::{Encoding, IdGenerator, InvalidInput, name};
use rktmq_remoting::{Address, Tcp, Transport};

use crate::name_servers::{Source, Until, parse_list};
use crate::namespace::Namespace;
use crate::{Client, Credentials, Error};

/// Longer than any sensible wait, and short enough to add to any instant.
const MAX_DURATION: Duration = Duration::from_secs(86_400);

pub(crate) type Rewrite = Arc<dyn Fn(&Address) -> Address + Send + Sync>;

pub(crate) struct Settings {
    pub(crate) id: String,
    pub(crate) transport: Arc<dyn Transport>,
    pub(crate) namespace: Namespace,
    pub(crate) encoding: Encoding,
    pub(crate) rewrite: Rewrite,
    pub(crate) connect_timeout: Duration,
    pub(crate) request_timeout: Duration,
    pub(crate) route_interval: Duration,
    pub(crate) heartbeat_interval: Duration,
}

/// Settings for a [`Client`], from [`Client::builder`].
#[must_use]
pub struct ClientBuilder {
    source: Result<Source, InvalidInput>,
    credentials: Option<Credentials>,
    settings: Settings,
}

impl ClientBuilder {
    pub(crate) fn new(source: Result<Source, InvalidInput>) -> Self {
        let settings = Settings {
            id: String::new(),
            transport: Arc::new(Tcp),
            namespace: Namespace::default(),
            encoding: Encoding::Binary,
            rewrite: Arc::new(Address::clone),
            connect_timeout: Duration::from_secs(3),
            request_timeout: Duration::from_secs(3),
            route_interval: Duration::from_secs(30),
            heartbeat_interval: Duration::from_secs(30),
        };
        Self { source, credentials: None, settings }.label("rktmq")
    }

    /// Starts from the name servers in the environment variable `NAMESRV_ADDR`.
    pub fn from_env() -> Self {
        let list = std::env::var("NAMESRV_ADDR");
        let list = list.map_err(|error| InvalidInput::new("NAMESRV_ADDR", error));
        Self::new(list.and_then(|list| parse_list(&list)).map(Source::List))
    }

    /// Starts from an `http://` URL whose first line lists the name servers. It is read again
    /// every two minutes, directly: not through the [`transport`](Self::transport) or a proxy.
    #[cfg(feature = "discovery")]
    pub fn from_discovery_url(url: &str) -> Self {
        Self::new(crate::discovery::Discovery::new(url).map(Source::Discovery))
    }

    /// Reaches all servers through this, in place of TCP.
    pub fn transport(mut self, transport: impl Transport) -> Self {
        self.settings.transport = Arc::new(transport);
        self
    }

    /// Signs every request. [`Client::set_credentials`] replaces them later.
    pub fn credentials(self, credentials: Credentials) -> Self {
        Self { credentials: Some(credentials), ..self }
    }

    /// Puts `namespace%` before topics and groups on the wire. Empty for none.
    pub fn namespace(mut self, namespace: impl Into<String>) -> Self {
        self.settings.namespace.v1 = namespace.into();
        self
    }

    /// Names a namespace in every request and leaves names as they are. For cloud services:
    /// Apache's brokers ignore it.
    pub fn namespace_v2(mut self, namespace: impl Into<String>) -> Self {
        self.settings.namespace.v2 = namespace.into();
        self
    }

    /// Maps each address that a broker advertises to the one to dial, as for a container's.
    pub fn rewrite_addresses(
        mut self,
        rewrite: impl Fn(&Address) -> Address + Send + Sync + 'static,
    ) -> Self {
        self.settings.rewrite = Arc::new(rewrite);
        self
    }

    /// Starts the client id, which brokers list, with this. A process id and a random part follow.
    pub fn label(self, label: &str) -> Self {
        let random = IdGenerator::new().next(0);
        self.client_id(format!("{label}@{}#{}", std::process::id(), &random.as_str()[..16]))
    }

    /// Sets the whole client id. Two clients with one id get each other's replies.
    pub fn client_id(mut self, id: impl Into<String>) -> Self {
        self.settings.id = id.into();
        self
    }

    /// How request headers are written. Default: binary.
    pub fn encoding(mut self, encoding: Encoding) -> Self {
        self.settings.encoding = encoding;
        self
    }

    /// The limit for a dial, with any TLS handshake. Default: 3 s.
    pub fn connect_timeout(mut self, timeout: Duration) -> Self {
        self.settings.connect_timeout = timeout;
        self
    }

    /// The limit for each request other than a send. Default: 3 s.
    pub fn request_timeout(mut self, timeout: Duration) -> Self {
        self.settings.request_timeout = timeout;
        self
    }

    /// How often routes are read again when all is well. Default: 30 s.
    pub fn route_interval(mut self, interval: Duration) -> Self {
        self.settings.route_interval = interval;
        self
    }

    /// How often brokers get a heartbeat; at most 100 s, since they close a connection after 120 s
    /// without one. Default: 30 s.
    pub fn heartbeat_interval(mut self, interval: Duration) -> Self {
        self.settings.heartbeat_interval = interval;
        self
    }

    /// Builds the client, and checks that a name server answers.
    pub async fn connect(self) -> Result<Client, Error> {
        let client = self.connect_lazy()?;
        // Any answer will do, and even the proxy answers this.
        let probe = GetRoute { topic: name::AUTO_CREATE_TOPIC.into() };
        client.shared.ask_name_servers(&probe, Until::AnyAnswer).await?;
        Ok(client)
    }

    /// Builds the client without asking any server, for a service that must start while the
    /// cluster is down. Must be called within a tokio runtime.
    pub fn connect_lazy(self) -> Result<Client, Error> {
        let Self { source, credentials, settings } = self;
        credentials.iter().try_for_each(Credentials::check)?;
        settings.check()?;
        Ok(Client::start(source?, credentials, settings))
    }
}

impl Settings {
    fn check(&self) -> Result<(), InvalidInput> {
        for (field, value, limit) in [
            ("connect timeout", self.connect_timeout, MAX_DURATION),
            ("request timeout", self.request_timeout, MAX_DURATION),
            ("route interval", self.route_interval, MAX_DURATION),
            ("heartbeat interval", self.heartbeat_interval, Duration::from_secs(100)),
        ] {
            if value.is_zero() || value > limit {
                return Err(InvalidInput::new(
                    field,
                    format!("it must be above 0 and at most {limit:?}"),
                ));
            }
        }
        let Namespace { v1, v2, .. } = &self.namespace;
        if [v1, v2]
            .iter()
            .any(|ns| !ns.is_empty() && (ns.contains('%') || name::check_topic(ns).is_err()))
        {
            return Err(InvalidInput::new(
                "namespace",
                "it may hold only A-Z, a-z, 0-9, |, _ and -",
            ));
        }
        if !(1..=255).contains(&self.id.len()) || self.id.contains(char::is_control) {
            return Err(InvalidInput::new(
                "client id",
                "it needs 1 to 255 bytes, and no control characters",
            ));
        }
        Ok(())
    }
}

impl fmt::Debug for ClientBuilder {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("ClientBuilder").field("id", &self.settings.id).finish_non_exhaustive()
    }
}
