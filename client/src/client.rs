//! The handle. Its work is done by the parts of the [`Link`].

use std::fmt;
use std::sync::Arc;

use rktmq_protocol::Request;
use rktmq_protocol::heartbeat::{ConsumerData, Subscription};
use rktmq_remoting::Address;

use crate::builder::ClientBuilder;
use crate::credentials::Credentials;
use crate::error::Error;
use crate::health;
use crate::link::name_servers::{Source, parse_list};
use crate::link::routes::Route;
use crate::link::{Link, Registration, Role, RouteWatch};

/// A cluster's name servers, routes and heartbeats, shared by all its clones and by the producers
/// and consumers built on them.
///
/// It runs until [`close`](Self::close), or until the last clone, producer and consumer is gone.
#[derive(Clone)]
pub struct Client {
    link: Arc<Link>,
}

impl Client {
    /// Connects with default settings to name servers such as `"a:9876;b:9876"`, or to the 5.x
    /// proxy's remoting port.
    pub async fn connect(name_servers: impl AsRef<str>) -> Result<Self, Error> {
        Self::builder(name_servers).connect().await
    }

    /// Connects with the settings in `NAMESRV_ADDR` and the other environment variables of
    /// [`ClientConfig`](crate::ClientConfig).
    pub async fn from_env() -> Result<Self, Error> {
        ClientBuilder::from_env().connect().await
    }

    /// Returns a builder for a client of these name servers.
    pub fn builder(name_servers: impl AsRef<str>) -> ClientBuilder {
        ClientBuilder::new(parse_list(name_servers.as_ref()).map(Source::List))
    }

    pub(crate) fn new(link: Link) -> Self {
        Self { link: link.into() }
    }

    /// What rktmq's own crates build on.
    #[doc(hidden)]
    pub fn link(&self) -> &Arc<Link> {
        &self.link
    }

    /// The id that brokers know this client by.
    pub fn id(&self) -> &str {
        &self.link.settings.id
    }

    /// Signs all later requests with these credentials, on the same connections.
    pub fn set_credentials(&self, credentials: Credentials) -> Result<(), Error> {
        credentials.validate()?;
        self.link.requester.set_credentials(credentials);
        Ok(())
    }

    /// The route for sending to a topic, which lists its brokers and queues. The client keeps the
    /// route up to date from then on.
    ///
    /// The route stays usable while name servers fail, and keeps [absent](Route::is_absent) brokers
    /// for a while. If the topic does not exist and brokers create topics, the route is
    /// [borrowed](Route::is_borrowed): it lists the brokers that would create the topic.
    pub async fn route(&self, topic: &str) -> Result<Arc<Route>, Error> {
        self.link.watch_send_route(&self.link.namespace().topic(topic)?).get().await
    }

    /// The topic's route, exactly as name servers give it now.
    pub async fn fetch_route(&self, topic: &str) -> Result<Route, Error> {
        self.link.fetch_route(topic).await
    }

    /// Sends any request to a broker, with the client's namespace on its topics and groups.
    /// A response other than success is an error.
    pub async fn call<R: Request + Clone>(
        &self,
        broker: &Address,
        request: &R,
    ) -> Result<R::Response, Error> {
        self.link.call(broker, &self.link.renamed(request)).await
    }

    /// Succeeds if a message could be sent to `topic` now: its route is known, and one of its
    /// masters answers and accepts the credentials. This suits a service's readiness probe.
    ///
    /// It takes one round trip and stores nothing. Once the route is known, the check passes even
    /// if name servers hang or are down. It cannot see a full disk, or an account that may not
    /// publish.
    ///
    /// ```
    /// # #[tokio::main(flavor = "current_thread")]
    /// # async fn main() -> Result<(), Box<dyn std::error::Error>> {
    /// # let cluster = rktmq_testkit::Cluster::builder().topic("orders", 4).start().await?;
    /// let client = rktmq_client::Client::builder(cluster.name_server()).connect_lazy()?;
    /// let status = if client.check_health("orders").await.is_ok() { 200 } else { 503 };
    /// # assert_eq!(status, 200);
    /// # Ok(()) }
    /// ```
    pub async fn check_health(&self, topic: &str) -> Result<(), Error> {
        health::check(&self.link, topic).await
    }

    /// Joins a consumer group on all brokers of its topics, for a consumer of your own making.
    /// Unless the group is broadcasting, the other members then leave some queues to this one.
    pub fn register_consumer(
        &self,
        mut consumer: ConsumerData,
    ) -> Result<ConsumerRegistration, Error> {
        consumer.group = self.link.namespace().group(&consumer.group)?;
        let _routes = self.subscribe(&mut consumer.subscriptions)?;
        let registration = self.link.join(Role::Consumer(consumer), drop)?;
        Ok(ConsumerRegistration { registration, _routes, _client: self.clone() })
    }

    /// Leaves all groups and closes all connections, for every clone. Close producers and consumers
    /// first, or the messages that they still hold will fail.
    pub async fn close(&self) {
        self.link.close().await;
    }

    /// Gives the topics their wire names, and watches their routes so that their brokers are told.
    fn subscribe(&self, subscriptions: &mut [Subscription]) -> Result<Vec<RouteWatch>, Error> {
        let mut routes: Vec<RouteWatch> = Vec::new();
        for subscription in subscriptions {
            subscription.topic = self.link.namespace().topic(&subscription.topic)?;
            routes.push(self.link.watch_route(&subscription.topic));
        }
        Ok(routes)
    }
}

impl fmt::Debug for Client {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Client").field("id", &self.id()).finish_non_exhaustive()
    }
}

/// A membership in a consumer group, from [`Client::register_consumer`]. Dropping it leaves the
/// group.
#[derive(Debug)]
pub struct ConsumerRegistration {
    registration: Registration,
    _routes: Vec<RouteWatch>,
    _client: Client,
}

impl ConsumerRegistration {
    /// Leaves the group, and waits until brokers know.
    pub async fn unregister(self) {
        self.registration.unregister().await;
    }
}
