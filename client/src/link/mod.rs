//! What producers and consumers are built on. This is for rktmq's own crates, and may change in
//! any release.
//!
//! Unless it says otherwise, everything here takes wire names, which have the [`Namespace`] in front.

mod bounds;
mod capabilities;
#[cfg(feature = "discovery")]
pub(crate) mod discovery;
pub mod env;
mod membership;
pub(crate) mod name_servers;
pub(crate) mod namespace;
mod queues;
pub(crate) mod replies;
pub(crate) mod requester;
pub(crate) mod routes;
pub(crate) mod settings;
pub mod spans;
pub(crate) mod tasks;
mod trace;

use std::sync::{Arc, Once};

use rktmq_protocol::route::BrokerData;
use rktmq_protocol::{Encode, Frame, Queue, Request};
use rktmq_remoting::Address;
pub use rktmq_remoting::{Connection, Event, Timeout};
use tokio::time::Instant;

pub(crate) use self::bounds::is_of_topic;
pub use self::capabilities::Capabilities;
pub use self::membership::{Answer, Check, GroupEvent, Question, Registration, Role};
use self::membership::{Membership, Tables};
use self::name_servers::{NameServers, Source};
pub use self::namespace::Namespace;
pub(crate) use self::queues::pull_size;
pub use self::queues::{RemoteQueue, Replica, pull_header, reset_in};
pub use self::replies::{Replies, ReplyWaiter, decompress};
use self::requester::Requester;
pub use self::requester::{DataPool, Signed, parse};
pub use self::routes::RouteWatch;
use self::routes::{Route, Routes, View};
use self::settings::Settings;
use self::tasks::Tasks;
pub use self::trace::TraceWriter;
use crate::credentials::Credentials;
use crate::error::{Error, ErrorKind};
pub use crate::start::epoch_ms;

/// A client's parts. Each owns its state, and uses only those that are listed before it.
pub struct Link {
    pub(crate) settings: Arc<Settings>,
    tasks: Tasks,
    pub(crate) requester: Arc<Requester>,
    pub(crate) name_servers: Arc<NameServers>,
    membership: Membership,
    pub(crate) routes: Arc<Routes>,
    replies: Replies,
    asks_for_proxy: Once,
}

impl Link {
    pub(crate) fn new(
        source: Source,
        credentials: Option<Credentials>,
        settings: Settings,
    ) -> Self {
        let (settings, tasks, tables) =
            (Arc::new(settings), Tasks::new(), Arc::<Tables>::default());
        let requester = Arc::new(Requester::new(settings.clone(), credentials, tables.clone()));
        let name_servers = Arc::new(NameServers::new(source, requester.clone()));
        let membership = Membership::new(tables, requester.clone(), tasks.clone());
        let routes =
            Routes::new(settings.clone(), name_servers.clone(), membership.clone(), tasks.clone());
        let replies = Replies::new(settings.clone(), membership.clone());
        Self {
            settings,
            tasks,
            requester,
            name_servers,
            membership,
            routes: routes.into(),
            replies,
            asks_for_proxy: Once::new(),
        }
    }

    /// Turns the user's names into wire names, and back.
    pub fn namespace(&self) -> &Namespace {
        &self.settings.namespace
    }

    /// Sends a request to a broker on the control connection, and returns the response whatever its
    /// code. A [one-way](Frame::oneway) request gets an empty success once it is written.
    pub async fn request(
        &self,
        broker: &Address,
        frame: Frame,
        deadline: Instant,
    ) -> Result<Frame, Error> {
        self.requester.request(broker, frame, deadline).await.map_err(Error::with_route_hint)
    }

    /// As [`request`](Self::request), with the usual deadline, for a response that must be a success.
    pub async fn call<R: Request>(
        &self,
        broker: &Address,
        request: &R,
    ) -> Result<R::Response, Error> {
        parse(broker, &self.request(broker, Frame::request(request), self.deadline()).await?)
    }

    /// When a request that starts now has used up the client's request timeout.
    pub fn deadline(&self) -> Instant {
        self.requester.deadline()
    }

    /// Fails once the client has been closed.
    pub fn check_open(&self) -> Result<(), Error> {
        self.requester.check_open()
    }

    /// Ends when the client is closed. The owners of data connections must then drop them.
    pub fn closed(&self) -> impl Future<Output = ()> + Send + use<> {
        self.tasks.cancelled()
    }

    /// New connections, which carry no heartbeats.
    pub fn data_pool(&self) -> DataPool {
        DataPool::new(self.requester.clone())
    }

    /// A data connection to a broker, for the caller to own and poll. It must carry no heartbeat,
    /// or the broker would list the client twice. Pass its errors through [`Error::from_broker`].
    pub fn connection<T>(&self, broker: &Address) -> Connection<T> {
        let Settings { transport, connect_timeout, .. } = &*self.settings;
        Connection::new(transport.clone(), broker.clone(), *connect_timeout)
    }

    /// A request as it must go onto a data [connection](Self::connection).
    pub fn signed<'a, F: Encode>(&'a self, frame: &'a F) -> Signed<'a, F> {
        self.requester.signed(frame)
    }

    /// The address to dial for a broker's master.
    pub(crate) fn master_of(&self, broker: &BrokerData) -> Result<Address, Error> {
        let advertised = broker.master().ok_or_else(|| no_master(&broker.broker_name))?;
        self.settings.broker_address(advertised)
    }

    /// The master of a queue, as name servers list it now. The topic has the user's name.
    pub(crate) async fn master(&self, topic: &str, queue: &Queue) -> Result<Replica, Error> {
        let route = self.fetch_route(topic).await?;
        let master = Replica::of_broker(&route, &queue.broker).filter(|one| !one.is_slave);
        master.ok_or_else(|| no_master(&queue.broker))
    }

    /// Watches a topic's route exactly as name servers give it.
    pub fn watch_route(&self, topic: &str) -> RouteWatch {
        self.routes.watch(topic, View::Plain)
    }

    /// Watches a topic's route as a sender needs it: [absent](Route::is_absent) brokers
    /// keep their place, and a missing topic may [borrow](Route::is_borrowed) a route.
    pub fn watch_send_route(&self, topic: &str) -> RouteWatch {
        self.routes.watch(topic, View::Sender)
    }

    /// Watches a topic's route as a consumer needs it: it outlasts name servers that have forgotten
    /// the topic, and brokers that have left it stay for a while as [absent](Route::is_absent).
    pub fn watch_read_route(&self, topic: &str) -> RouteWatch {
        self.routes.watch(topic, View::Reader)
    }

    /// Joins a group on the brokers of every watched route. `on_event` runs on the client's tasks,
    /// so it must only queue the event.
    pub fn join(
        &self,
        role: Role,
        on_event: impl Fn(GroupEvent) + Send + Sync + 'static,
    ) -> Result<Registration, Error> {
        self.membership.join(role, on_event)
    }

    /// The client's side of request-reply.
    pub fn replies(&self) -> &Replies {
        &self.replies
    }

    /// A copy of a request that has the user's names, with wire names in their place.
    pub(crate) fn renamed<R: Request + Clone>(&self, request: &R) -> R {
        let mut request: R = request.clone();
        request.rename(&|name| *name = self.namespace().wrap(name).into_owned());
        request
    }

    /// What name servers say now of a topic, which has the user's name.
    pub(crate) async fn fetch_route(&self, topic: &str) -> Result<Route, Error> {
        self.routes.fetch(&self.namespace().topic(topic)?).await
    }

    pub(crate) async fn close(&self) {
        self.membership.leave_all().await;
        self.tasks.close().await;
        self.replies.close();
        self.requester.close().await;
    }
}

/// The error for a broker of which name servers list no master.
pub fn no_master(broker: &str) -> Error {
    let text = format!("broker {broker:?} has no master; start it, or check its namesrvAddr");
    Error::new(ErrorKind::NoMaster, text)
}

impl Drop for Link {
    fn drop(&mut self) {
        self.tasks.cancel();
    }
}

/// Whether the "error" of a send says that the broker has the message, although not yet on its
/// disk or on a slave.
pub fn is_weak_success(error: &Error) -> bool {
    use rktmq_protocol::ResponseCode as Code;
    matches!(
        error.code(),
        Some(Code::FLUSH_DISK_TIMEOUT | Code::SLAVE_NOT_AVAILABLE | Code::FLUSH_SLAVE_TIMEOUT)
    )
}
