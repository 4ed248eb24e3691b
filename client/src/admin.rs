//! Creating, listing and deleting topics. Nothing here runs unless the user calls it.

use std::collections::BTreeSet;
use std::time::Duration;

use futures_util::future::join_all;
use rktmq_protocol::header::{
    CreateTopic, DeleteTopicInBroker, DeleteTopicInNameServer, GetTopicList,
};
use rktmq_protocol::route::{BrokerData, ClusterInfo, TopicRoute, perm};
use rktmq_protocol::{InvalidInput, Request, name};
use tokio::time::{Instant, sleep};

use crate::name_servers::{Until, fullest};
use crate::{Client, Error, ErrorKind};

const DEFAULT_QUEUES: u32 = 8;
const MAX_QUEUES: u32 = 1024;
/// Brokers register a new topic at once, or else with their next regular registration.
const ROUTE_WAIT: Duration = Duration::from_secs(35);
const ROUTE_POLL: Duration = Duration::from_millis(50);

/// The kind of messages that a 5.x topic takes. Only the proxy enforces it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum MessageType {
    /// Plain messages.
    Normal,
    /// Messages with an order key.
    Fifo,
    /// Messages with a delay level or a timer.
    Delay,
    /// Transactional messages.
    Transaction,
    /// All of them; brokers need `enableMixedMessageType`.
    Mixed,
}

/// A topic for [`Client::create_topic`].
#[derive(Clone, Debug)]
#[must_use]
pub struct NewTopic {
    name: String,
    queues: Option<u32>,
    message_type: Option<MessageType>,
    place: Place,
}

#[derive(Clone, Debug)]
enum Place {
    OnlyCluster,
    Cluster(String),
    Beside(String),
}

impl NewTopic {
    /// A topic on every master of the name servers' only cluster.
    pub fn new(name: impl Into<String>) -> Self {
        Self { name: name.into(), queues: None, message_type: None, place: Place::OnlyCluster }
    }

    /// The number of queues on each broker, up to 1,024. Default: 8, or what the topic has.
    pub fn queues(self, queues: u32) -> Self {
        Self { queues: Some(queues), ..self }
    }

    /// The 5.x message type. 4.x brokers ignore it.
    pub fn message_type(self, message_type: MessageType) -> Self {
        Self { message_type: Some(message_type), ..self }
    }

    /// Puts it on every master of this cluster.
    pub fn cluster(self, cluster: impl Into<String>) -> Self {
        Self { place: Place::Cluster(cluster.into()), ..self }
    }

    /// Puts it on the masters that serve this existing topic.
    pub fn beside(self, key_topic: impl Into<String>) -> Self {
        Self { place: Place::Beside(key_topic.into()), ..self }
    }

    fn request(&self, broker: &str, existing: &TopicRoute) -> CreateTopic {
        let old = existing.queues.iter().find(|data| data.broker_name == broker);
        let write_queues =
            self.queues.or(old.map(|old| old.write_queues)).unwrap_or(DEFAULT_QUEUES);
        CreateTopic {
            topic: self.name.clone(),
            default_topic: name::AUTO_CREATE_TOPIC.into(),
            // Fewer would hide what the last queues still hold.
            read_queues: write_queues.max(old.map_or(0, |old| old.read_queues)),
            write_queues,
            perm: old.map_or(perm::READ | perm::WRITE, |old| old.perm),
            filter_type: "SINGLE_TAG".into(),
            sys_flag: Some(old.map_or(0, |old| old.topic_sys_flag)),
            order: existing.order_conf.is_some(),
            attributes: self
                .message_type
                .map(|kind| format!("+message.type={}", format!("{kind:?}").to_uppercase())),
        }
    }
}

impl From<&str> for NewTopic {
    fn from(name: &str) -> Self {
        Self::new(name)
    }
}

/// What each server did when a topic was created or deleted.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct TopicReport {
    /// Each broker's name or name server's address, with its result.
    pub results: Vec<(String, Result<(), Error>)>,
}

impl TopicReport {
    fn into_result(self, action: &str) -> Result<Self, Error> {
        let failed =
            self.results.iter().filter_map(|(name, result)| Some((name, result.clone().err()?)));
        let (names, errors): (Vec<&str>, Vec<Error>) = failed.map(|(n, e)| (n.as_str(), e)).unzip();
        let Some(first) = errors.into_iter().next() else { return Ok(self) };
        let (count, total, names) = (names.len(), self.results.len(), names.join(", "));
        let context = format!("cannot {action} on {count} of {total} servers ({names})");
        Err(first.context(context).with_report(self))
    }
}

impl Client {
    /// Creates a topic, and waits until name servers show it. Where it exists, only what was
    /// set changes, and no queue stops being read.
    ///
    /// If any broker fails, so does this, with [a report](Error::report) on all of them.
    pub async fn create_topic(&self, topic: impl Into<NewTopic>) -> Result<TopicReport, Error> {
        let topic: NewTopic = topic.into();
        check_own_topic(&topic.name)?;
        if topic.queues.is_some_and(|queues| !(1..=MAX_QUEUES).contains(&queues)) {
            return Err(InvalidInput::new("queues", format!("give 1 to {MAX_QUEUES}")).into());
        }
        let brokers = self.brokers_at(&topic.place).await?;
        let existing = match self.shared.fetch_route(&topic.name).await {
            Err(error) if error.kind() == ErrorKind::TopicNotFound => TopicRoute::default(),
            found => found?.1,
        };
        let create = async |broker: &BrokerData| {
            let request = topic.request(&broker.broker_name, &existing);
            self.call_master(broker, &request).await?;
            self.wait_for_route(&request, &broker.broker_name).await
        };
        let results = join_all(brokers.iter().map(create)).await;
        if let Some(cached) = self.cached_route(&topic.name) {
            // Borrowing on would make the topic on brokers that were left out.
            if cached.is_borrowed() && results.iter().all(Result::is_ok) {
                self.shared.routes.forget(&topic.name);
            }
            let _ = self.shared.look_up(&topic.name).await;
        }
        let names = brokers.iter().map(|broker| broker.broker_name.clone());
        TopicReport { results: names.zip(results).collect() }
            .into_result(&format!("create topic {}", topic.name))
    }

    /// Deletes a topic and its messages from its brokers, then from every name server.
    /// Where brokers create topics, a producer that goes on sending brings it back.
    pub async fn delete_topic(&self, topic: &str) -> Result<TopicReport, Error> {
        check_own_topic(topic)?;
        let action = format!("delete topic {topic}");
        let brokers = self.shared.fetch_route(topic).await?.1.brokers;
        let request = DeleteTopicInBroker { topic: topic.into() };
        let results =
            join_all(brokers.iter().map(|broker| self.call_master(broker, &request))).await;
        let names = brokers.iter().map(|broker| broker.broker_name.clone());
        // Name servers take no credentials, so they are told only what brokers agreed to.
        let mut report =
            TopicReport { results: names.zip(results).collect() }.into_result(&action)?;

        let request = DeleteTopicInNameServer { topic: topic.into(), cluster: None };
        let answers = self.ask_name_servers(&request).await?;
        report
            .results
            .extend(answers.into_iter().map(|(server, result)| (server.to_string(), result)));
        self.shared.routes.forget(topic);
        report.into_result(&action)
    }

    /// The topics in this client's namespace, sorted. Without one, RocketMQ's own are among them.
    pub async fn topics(&self) -> Result<Vec<String>, Error> {
        let answers = self.shared.ask_name_servers(&GetTopicList {}, Until::Success).await?;
        let all = fullest(answers, |list| list.topics.len())?.1.topics;
        let own = all.iter().filter_map(|topic| self.shared.settings.namespace.unwrap(topic));
        Ok(own.collect::<BTreeSet<String>>().into_iter().collect())
    }

    /// All clusters and brokers that name servers know.
    pub async fn cluster_info(&self) -> Result<ClusterInfo, Error> {
        self.shared.fetch_cluster_info().await
    }

    async fn brokers_at(&self, place: &Place) -> Result<Vec<BrokerData>, Error> {
        let wanted = match place {
            Place::Beside(key_topic) => {
                return Ok(self.fetch_route(key_topic).await?.data().brokers.clone());
            }
            Place::Cluster(cluster) => Some(cluster),
            Place::OnlyCluster => None,
        };
        let brokers = self.cluster_info().await?.brokers.into_values().collect::<Vec<BrokerData>>();
        let clusters: BTreeSet<&String> = brokers.iter().map(|broker| &broker.cluster).collect();
        if clusters.is_empty() {
            let text = "name servers know no broker; start them, or check their namesrvAddr";
            return Err(Error::new(ErrorKind::NoMaster, text));
        }
        if !wanted.map_or(clusters.len() == 1, |wanted| clusters.contains(wanted)) {
            return Err(InvalidInput::new("cluster", format!("name one of {clusters:?}")).into());
        }
        Ok(brokers
            .into_iter()
            .filter(|broker| wanted.is_none_or(|name| *name == broker.cluster))
            .collect())
    }

    async fn call_master(
        &self,
        broker: &BrokerData,
        request: &impl Request<Response = ()>,
    ) -> Result<(), Error> {
        let no_master =
            || Error::new(ErrorKind::NoMaster, format!("{} has no master", broker.broker_name));
        self.call(&self.broker_address(broker.master().ok_or_else(no_master)?)?, request).await
    }

    async fn wait_for_route(&self, created: &CreateTopic, broker: &str) -> Result<(), Error> {
        let deadline = Instant::now() + ROUTE_WAIT;
        while Instant::now() < deadline {
            let route = self.shared.fetch_route(&created.topic).await.map(|found| found.1);
            let mut listed = route.iter().flat_map(|route| &route.queues);
            if listed
                .any(|data| data.broker_name == broker && data.write_queues == created.write_queues)
            {
                return Ok(());
            }
            sleep(ROUTE_POLL).await;
        }
        let text = format!(
            "{broker} has the topic, but name servers do not show it; check its namesrvAddr"
        );
        Err(Error::new(ErrorKind::Timeout, text))
    }
}

fn check_own_topic(topic: &str) -> Result<(), InvalidInput> {
    if name::is_system_topic(topic) {
        return Err(InvalidInput::new("topic", format_args!("{topic:?} belongs to RocketMQ")));
    }
    name::check_topic(topic)
}
