//! One connection for each address, made when it is first needed.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex, MutexGuard, OnceLock, PoisonError};
use std::time::Duration;

use rktmq_protocol::{Frame, Version};
use tokio::runtime::Handle;
use tokio::sync::{mpsc, oneshot};
use tokio::task::JoinSet;
use tokio::time::Instant;

use crate::connection::{Call, Connection};
use crate::{Address, Error, ErrorKind, Transport};

/// The pool's owner, as its connections see it. `()` greets nobody and ignores requests.
///
/// The methods run on a connection's task: they must hand work on, and never wait.
pub trait Handler: Send + Sync + 'static {
    /// A request to write before any other on a new connection, unless the first has its code.
    /// Its response is dropped.
    fn greeting(&self, _to: &Address) -> Option<Frame> {
        None
    }

    /// Takes a request from a server, and returns the response if there is to be one.
    fn request(&self, _from: &Address, _request: Frame) -> Option<Frame> {
        None
    }

    /// Hears that a connection has ended on which the server had accepted a heartbeat.
    fn ended(&self, _with: &Address) {}
}

impl Handler for () {}

/// Connections to any number of servers. Dropping it closes them.
///
/// A connection is replaced when it ends, falls silent or is told to go away. One that is
/// unused closes itself shortly before a server would, so that no request meets that close.
pub struct Pool {
    transport: Arc<dyn Transport>,
    handler: Arc<dyn Handler>,
    connect_timeout: Duration,
    runtime: Handle,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    links: BTreeMap<Address, Link>,
    tasks: JoinSet<()>,
    closed: bool,
}

struct Link {
    calls: mpsc::UnboundedSender<Call>,
    registered: Arc<OnceLock<Version>>,
}

impl Pool {
    /// A pool whose connections run on the current tokio runtime, which must exist.
    pub fn new(
        transport: Arc<dyn Transport>,
        handler: Arc<dyn Handler>,
        connect_timeout: Duration,
    ) -> Self {
        let (runtime, state) = (Handle::current(), Mutex::default());
        Self { transport, handler, connect_timeout, runtime, state }
    }

    /// Sends a request under a new opaque, and returns its response, whatever the code.
    /// For a [one-way](Frame::oneway) request that is an empty success, once it is written.
    ///
    /// The deadline covers dialling, writing and reading. The request is queued by this call,
    /// in call order, and goes out whole even if the future is dropped. The queue has no bound
    /// but the deadlines, so callers limit what they have in flight.
    pub fn call(
        &self,
        address: &Address,
        frame: Frame,
        deadline: Instant,
    ) -> impl Future<Output = Result<Frame, Error>> + Send + use<> {
        let (reply, response) = oneshot::channel();
        self.queue(address, Call { frame, deadline, reply: Some(reply) });
        let address = address.clone();
        async move {
            // Only a task that was ended from outside leaves a call unanswered.
            response.await.unwrap_or_else(|_| Err(closed(&address).after_writing()))
        }
    }

    /// Whether there is a connection to `address`, or a dial under way.
    pub fn is_open(&self, address: &Address) -> bool {
        self.state().open(address).is_some()
    }

    /// The server's release, once it has accepted a heartbeat on the current connection.
    pub fn registered(&self, address: &Address) -> Option<Version> {
        self.state().open(address)?.registered.get().copied()
    }

    /// Closes the connection to `address` once its requests have ended.
    pub fn disconnect(&self, address: &Address) {
        self.state().links.remove(address);
    }

    /// Closes all connections now and waits for their tasks. Later calls fail.
    pub async fn close(&self) {
        let closed = State { closed: true, ..State::default() };
        let mut open = std::mem::replace(&mut *self.state(), closed);
        open.tasks.shutdown().await;
    }

    fn queue(&self, address: &Address, mut call: Call) {
        let mut state = self.state();
        if let Some(link) = state.links.get(address) {
            match link.calls.send(call) {
                Ok(()) => return,
                Err(refused) => call = refused.0,
            }
        }
        if state.closed {
            return call.fail(closed(address));
        }
        state.links.retain(|_, link| !link.calls.is_closed());
        while state.tasks.try_join_next().is_some() {}

        let (calls, intake) = mpsc::unbounded_channel();
        let link = Link { calls, registered: Arc::default() };
        let _ = link.calls.send(call);
        let (address, registered) = (address.clone(), link.registered.clone());
        state.links.insert(address.clone(), link);
        let (transport, handler) = (self.transport.clone(), self.handler.clone());
        let connect_timeout = self.connect_timeout;
        let task = async move {
            let connection = Connection::new(address, handler, intake, registered);
            connection.run(&*transport, connect_timeout).await;
        };
        state.tasks.spawn_on(task, &self.runtime);
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl State {
    fn open(&self, address: &Address) -> Option<&Link> {
        self.links.get(address).filter(|link| !link.calls.is_closed())
    }
}

fn closed(address: &Address) -> Error {
    Error::unsent(ErrorKind::Closed, address, std::io::Error::other("the client was closed"))
}
