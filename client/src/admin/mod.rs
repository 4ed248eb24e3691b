//! The operator's tools. Nothing here runs unless the user calls it, and nothing else in the crate
//! imports it.

pub(crate) mod diagnose;
pub(crate) mod group;
pub(crate) mod listing;
pub(crate) mod read;
pub(crate) mod topics;

use std::ops::Range;

use rktmq_protocol::Queue;
use rktmq_protocol::route::ClusterInfo;

use self::diagnose::{Diagnosis, Finding};
use self::group::{Group, GroupSummary};
use self::listing::Listing;
use self::read::{Finder, Found, Pulled, Reader, ScanBuilder};
use self::topics::{Admin, NewTopic, TopicInfo};
use crate::client::Client;
use crate::error::{Error, TopicReport};
use crate::filter::Filter;

/// The operator's tools.
impl Client {
    /// Creates a topic, and waits until name servers show it.
    ///
    /// If the topic exists, this changes only the settings that you gave, and only on the brokers
    /// that have the topic. No queue stops being read. [`NewTopic::extend`] puts the topic on the
    /// other brokers too.
    ///
    /// If any broker fails, so does this, with [a report](Error::report) on all of them.
    ///
    /// ```
    /// use rktmq_client::{Client, NewTopic, Permission};
    ///
    /// # #[tokio::main(flavor = "current_thread")]
    /// # async fn main() -> Result<(), Box<dyn std::error::Error>> {
    /// # let cluster = rktmq_testkit::Cluster::start().await?;
    /// let client = Client::connect(cluster.name_server()).await?;
    /// client.create_topic(NewTopic::new("orders").queues(4)).await?;
    /// client.create_topic(NewTopic::new("orders").permission(Permission::ReadOnly)).await?;
    /// assert_eq!(client.read_queues("orders").await?.len(), 2 * 4);
    /// # Ok(()) }
    /// ```
    pub async fn create_topic(&self, topic: impl Into<NewTopic>) -> Result<TopicReport, Error> {
        Admin(self.link()).create_topic(topic).await
    }

    /// Deletes a topic and its messages from its brokers, then from every name server. No
    /// group keeps an offset that would hide messages of a later topic of this name.
    /// Where brokers create topics, a producer that goes on sending brings it back.
    ///
    /// If several clusters have a topic of this name, this deletes none of them:
    /// use [`delete_topic_in`](Self::delete_topic_in).
    pub async fn delete_topic(&self, topic: &str) -> Result<TopicReport, Error> {
        Admin(self.link()).delete_topic(topic).await
    }

    /// As [`delete_topic`](Self::delete_topic), in one cluster only.
    pub async fn delete_topic_in(&self, topic: &str, cluster: &str) -> Result<TopicReport, Error> {
        Admin(self.link()).delete_topic_in(topic, cluster).await
    }

    /// The topics in this client's namespace, sorted. Without a namespace, RocketMQ's own topics
    /// are among them.
    pub async fn topics(&self) -> Result<Vec<String>, Error> {
        Admin(self.link()).topics().await
    }

    /// As [`topics`](Self::topics), without RocketMQ's own, and without those of retries and dead
    /// letters.
    pub async fn user_topics(&self) -> Result<Vec<String>, Error> {
        Admin(self.link()).user_topics().await
    }

    /// A topic's message type, and each queue's permission and offsets.
    pub async fn describe_topic(&self, topic: &str) -> Result<TopicInfo, Error> {
        Admin(self.link()).describe_topic(topic).await
    }

    /// All clusters and brokers that name servers know.
    pub async fn cluster_info(&self) -> Result<ClusterInfo, Error> {
        Admin(self.link()).cluster_info().await
    }

    /// The queues of a topic that may be read, as name servers list them now.
    pub async fn read_queues(&self, topic: &str) -> Result<Vec<Queue>, Error> {
        self.link().fetch_route(topic).await?.read_queues()
    }

    /// The offsets that a queue holds: from its oldest message to after its newest.
    /// A topic or a queue that does not exist is an error.
    pub async fn offsets(&self, topic: &str, queue: &Queue) -> Result<Range<i64>, Error> {
        Reader(self.link()).offsets(topic, queue).await
    }

    /// Reads up to `max_messages` from `offset` on, without waiting for new ones. It may return
    /// fewer, and never more than 1,024. No consumer group's offsets move.
    ///
    /// ```
    /// # #[tokio::main(flavor = "current_thread")]
    /// # async fn main() -> Result<(), Box<dyn std::error::Error>> {
    /// # let cluster = rktmq_testkit::Cluster::builder().topic("orders", 1).start().await?;
    /// let client = rktmq_client::Client::connect(cluster.name_server()).await?;
    /// for queue in client.read_queues("orders").await? {
    ///     let pulled = client.pull("orders", &queue, 0, 32).await?;
    ///     for message in &pulled.messages {
    ///         println!("{}: {:?}", message.id(), message.body);
    ///     }
    ///     for (offset, error) in &pulled.unreadable {
    ///         eprintln!("cannot read {queue}@{offset}: {error}");
    ///     }
    /// }
    /// # Ok(()) }
    /// ```
    pub async fn pull(
        &self,
        topic: &str,
        queue: &Queue,
        offset: i64,
        max_messages: u32,
    ) -> Result<Pulled, Error> {
        Reader(self.link()).pull(topic, queue, offset, max_messages, &Filter::all()).await
    }

    /// Returns a builder for reading a topic outside any consumer group.
    ///
    /// ```
    /// # #[tokio::main(flavor = "current_thread")]
    /// # async fn main() -> Result<(), Box<dyn std::error::Error>> {
    /// # let cluster = rktmq_testkit::Cluster::builder().topic("orders", 4).start().await?;
    /// let client = rktmq_client::Client::connect(cluster.name_server()).await?;
    /// let mut scan = client.scan("orders").last(10).start().await?;
    /// while let Some(found) = scan.next().await {
    ///     match found {
    ///         Ok(message) => println!("{}: {:?}", message.queue, message.body),
    ///         Err(error) => eprintln!("{error}"),
    ///     }
    /// }
    /// # Ok(()) }
    /// ```
    pub fn scan(&self, topic: impl Into<String>) -> ScanBuilder {
        ScanBuilder::new(self.link().clone(), topic.into())
    }

    /// All messages of a topic that have this key, oldest first, from every broker's index.
    /// A delayed message is found once it is due. The 5.x proxy serves no lookups.
    ///
    /// ```
    /// # #[tokio::main(flavor = "current_thread")]
    /// # async fn main() -> Result<(), Box<dyn std::error::Error>> {
    /// # let cluster = rktmq_testkit::Cluster::builder().topic("orders", 4).start().await?;
    /// # cluster.put(rktmq_testkit::Message::new("orders", "paid").key("order-42"));
    /// let client = rktmq_client::Client::connect(cluster.name_server()).await?;
    /// let messages = client.find_by_key("orders", "order-42").await?.complete()?;
    /// assert_eq!(messages[0].body, "paid");
    /// # Ok(()) }
    /// ```
    pub async fn find_by_key(&self, topic: &str, key: &str) -> Result<Listing<Found>, Error> {
        Finder::new(self.link(), topic).await?.by_key(key).await
    }

    /// As [`find_by_key`](Self::find_by_key), but by id. A message id finds every copy of the
    /// message. An offset id, which names a place in a broker's log, finds the one copy there.
    pub async fn find_by_id(&self, topic: &str, id: &str) -> Result<Listing<Found>, Error> {
        Finder::new(self.link(), topic).await?.by_id(id).await
    }

    /// The consumer groups in this client's namespace, sorted, without RocketMQ's own.
    pub async fn groups(&self) -> Result<Listing<GroupSummary>, Error> {
        group::list(self.link()).await
    }

    /// A handle with which you can inspect a consumer group, reset its offsets and give its dead
    /// letters back to it.
    pub fn group(&self, name: impl Into<String>) -> Group {
        Group::new(self.link().clone(), name.into())
    }

    /// Checks each name server, whether they agree, and the route of `topic`. For each of the
    /// topic's brokers, it checks the address, version, TLS, credentials and disk. Without a topic,
    /// it checks all brokers.
    ///
    /// It stores no message and creates no topic, so it cannot see an account that may connect but
    /// not publish. It fails only for a bad topic name or a closed client. Build the client
    /// with [`connect_lazy`](crate::ClientBuilder::connect_lazy), which needs no server.
    ///
    /// ```
    /// use rktmq_client::{Client, FindingKind, Severity};
    ///
    /// # #[tokio::main(flavor = "current_thread")]
    /// # async fn main() -> Result<(), Box<dyn std::error::Error>> {
    /// let cluster = rktmq_testkit::Cluster::builder().account("shop", "secret").start().await?;
    /// let client = Client::builder(cluster.name_server()).connect_lazy()?;
    ///
    /// let findings = client.diagnose(Some("orders")).await?;
    /// let fault = findings.iter().find(|finding| finding.severity == Severity::Fault);
    /// assert_eq!(fault.map(|fault| fault.kind), Some(FindingKind::CredentialsMissing));
    /// # Ok(()) }
    /// ```
    pub async fn diagnose(&self, topic: Option<&str>) -> Result<Vec<Finding>, Error> {
        Diagnosis(self.link()).diagnose(topic).await
    }
}
