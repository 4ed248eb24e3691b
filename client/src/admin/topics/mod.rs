//! Creating, listing, describing and deleting topics.

mod describe;
mod new_topic;

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use futures_util::future::join_all;
use rktmq_protocol::consumer::{CommitOffset, GetAllOffsets};
use rktmq_protocol::header::{
    DeleteTopicInBroker, DeleteTopicInNameServer, GetMaxOffset, GetRoute, GetTopicList,
};
use rktmq_protocol::route::{BrokerData, ClusterInfo, TopicRoute};
use rktmq_protocol::topic_config::{GetAllTopicConfigs, GetTopicConfig, TopicConfig};
use rktmq_protocol::{Frame, InvalidInput, Request, Version, name};
use rktmq_remoting::Address;
use tokio::time::{Instant, sleep};

pub use self::describe::{QueueInfo, TopicInfo};
use self::new_topic::Place;
pub use self::new_topic::{MessageType, NewTopic, Permission};
use crate::error::{Error, ErrorKind, TopicReport};
use crate::link::name_servers::{Until, fullest};
use crate::link::{Link, RouteWatch};

/// Brokers register a new topic at once, or else with their next regular registration.
const ROUTE_WAIT: Duration = Duration::from_secs(35);
const ROUTE_POLL: Duration = Duration::from_millis(50);
/// Proxies tell each other of their consumers through this topic.
const PROXY_HEARTBEAT_TOPIC: &str = "DefaultHeartBeatSyncerTopic";
/// Older name servers ignore the cluster in a request to delete a topic.
const V4_9_4: Version = Version(401);

/// Each broker's own record of a topic, by the broker's name. `None` means that it has none.
type Records = BTreeMap<String, Result<Option<TopicConfig>, Error>>;

/// The work behind the client's admin methods, which are documented there.
pub(crate) struct Admin<'a>(pub(crate) &'a Link);

impl Admin<'_> {
    pub(crate) async fn create_topic(
        &self,
        topic: impl Into<NewTopic>,
    ) -> Result<TopicReport, Error> {
        let topic: NewTopic = topic.into();
        check_own_topic(&topic.name)?;
        topic.check()?;
        self.0.refuse_proxy("create topics").await?;
        let mut brokers = self.brokers_at(&topic.place).await?;
        let route = match self.fetch_route(&topic.name).await {
            Err(error) if error.kind() == ErrorKind::TopicNotFound => TopicRoute::default(),
            found => found?,
        };
        let records = self.read_records(&topic.name, &brokers, &route).await;
        // Name servers forget a topic when they restart, and a broker may be unable to answer.
        let has_it = |broker: &BrokerData| match &records[&broker.broker_name] {
            Ok(record) => record.is_some(),
            Err(_) => route.broker(&broker.broker_name).is_some(),
        };
        if !topic.extend && brokers.iter().any(has_it) {
            brokers.retain(has_it);
        }
        let action = format!("create topic {}", topic.name);
        let for_new_brokers = if brokers.iter().all(has_it) {
            None
        } else {
            Some(
                settings_to_copy(&topic, &records, &route)
                    .map_err(|error| error.context(&action))?,
            )
        };

        let create = async |broker: &BrokerData| {
            let old = records[&broker.broker_name].clone()?;
            let new = old.as_ref().map(|old| topic.applied_to(old)).or(for_new_brokers.clone());
            let new = new.expect("there are settings for a broker that lacks the topic");
            // Any write makes a broker register the topic again, which undoes `wipeWritePerm`.
            if old.as_ref() == Some(&new) && lists(&route, broker, &new) {
                return Ok(());
            }
            if route.is_static()
                && old.as_ref().is_none_or(|old| old.write_queues != new.write_queues)
            {
                let text = "the queues of a static topic change only by mqadmin updateStaticTopic";
                return Err(Error::new(ErrorKind::Unsupported, text));
            }
            let master = self.0.master_of(broker)?;
            if topic.has_priorities() {
                self.check_priorities(&master, &topic.name).await?;
            }
            self.call(&master, &topic.request(old.as_ref(), &new)).await?;
            self.wait_for_route(&topic.name, broker, &new).await
        };
        let results = join_all(brokers.iter().map(create)).await;
        if let Some(watch) = self.cached_route(&topic.name) {
            // Borrowing on would make the topic on brokers that were left out.
            if route.brokers.is_empty() && results.iter().all(Result::is_ok) {
                watch.reset();
            }
            let _ = watch.refresh().await;
        }
        let is_partly_created = for_new_brokers.is_some() && results.iter().any(Result::is_ok);
        let remedy = if is_partly_created { "; extend the topic to finish the work" } else { "" };
        TopicReport::of(&brokers, results).into_result(&action, remedy)
    }

    /// A 4.x broker would make a plain topic without a word.
    async fn check_priorities(&self, master: &Address, topic: &str) -> Result<(), Error> {
        let any = GetMaxOffset { topic: topic.into(), queue_id: 0, broker_name: None };
        let version = self.version_of(master, &any).await?;
        if version < Version::V5_4_0 {
            let text = format!("priorities need RocketMQ 5.4, and {master} runs {version}");
            return Err(Error::new(ErrorKind::Unsupported, text));
        }
        Ok(())
    }

    pub(crate) async fn delete_topic(&self, topic: &str) -> Result<TopicReport, Error> {
        self.delete(topic, None).await
    }

    pub(crate) async fn delete_topic_in(
        &self,
        topic: &str,
        cluster: &str,
    ) -> Result<TopicReport, Error> {
        self.delete(topic, Some(cluster)).await
    }

    pub(crate) async fn delete(
        &self,
        topic: &str,
        cluster: Option<&str>,
    ) -> Result<TopicReport, Error> {
        check_own_topic(topic)?;
        self.0.refuse_proxy("delete topics").await?;
        let action = format!("delete topic {topic}");
        let holders = self.fetch_route(topic).await?.brokers;
        let brokers = in_one_cluster(holders.clone(), cluster)?;
        let is_shared = brokers.len() < holders.len();
        if is_shared {
            self.check_name_servers_tell_clusters_apart(topic).await?;
        }
        let request = DeleteTopicInBroker { topic: topic.into() };
        let delete = async |broker: &BrokerData| {
            let master = self.0.master_of(broker)?;
            self.call(&master, &request).await?;
            let cleared = self.clear_offsets(&master, topic).await;
            cleared.map_err(|error| error.context("the topic is gone, but not its groups' offsets"))
        };
        let results = join_all(brokers.iter().map(delete)).await;
        // Name servers take no credentials, so they are told only what brokers agreed to.
        let mut report = TopicReport::of(&brokers, results).into_result(&action, "")?;

        let cluster = cluster.filter(|_| is_shared).map(String::from);
        let request = DeleteTopicInNameServer { topic: topic.into(), cluster };
        for (server, result) in
            self.0.name_servers.gather(&self.0.renamed(&request), Until::All).await?
        {
            report.results.push((server.to_string(), result));
        }
        if let Some(watch) = self.cached_route(topic) {
            watch.reset();
            let _ = watch.refresh().await;
        }
        report.into_result(&action, "")
    }

    /// A 4.x broker keeps the offsets of a deleted topic, and they would hide the first messages of
    /// the next topic of that name. It has no request to remove them, so they are set to 0.
    async fn clear_offsets(&self, master: &Address, topic: &str) -> Result<(), Error> {
        let any = GetMaxOffset { topic: topic.into(), queue_id: 0, broker_name: None };
        if self.version_of(master, &any).await? >= Version::V5_0_0 {
            return Ok(());
        }
        let topic = self.0.namespace().wrap(topic);
        let prefix = format!("{topic}@");
        for (key, queues) in self.0.call(master, &GetAllOffsets {}).await?.offsets {
            let Some(group) = key.strip_prefix(&prefix) else { continue };
            for queue_id in queues.into_keys().filter_map(|id| u32::try_from(id).ok()) {
                // With wire names, since the group may be outside the client's namespace.
                let commit = CommitOffset {
                    consumer_group: group.into(),
                    topic: topic.to_string(),
                    queue_id,
                    offset: 0,
                    broker_name: None,
                };
                self.0.call(master, &commit).await?;
            }
        }
        Ok(())
    }

    async fn check_name_servers_tell_clusters_apart(&self, topic: &str) -> Result<(), Error> {
        let request = GetRoute { topic: topic.into() };
        for server in self.0.name_servers.current().await? {
            let version = self.version_of(&server, &request).await?;
            if version < V4_9_4 {
                let text = format!(
                    "name server {server} runs {version}, and would drop topic {topic} from every \
                     cluster's route; upgrade it to {V4_9_4} or later"
                );
                return Err(Error::new(ErrorKind::Unsupported, text));
            }
        }
        Ok(())
    }

    pub(crate) async fn topics(&self) -> Result<Vec<String>, Error> {
        self.0.refuse_proxy("list topics").await?;
        let answers = self.0.name_servers.ask(&GetTopicList {}, Until::Success).await?;
        let all = fullest(answers, |list| list.topics.len())?.1.topics;
        let own = all.iter().filter_map(|topic| self.0.namespace().strip(topic));
        Ok(own.collect::<BTreeSet<String>>().into_iter().collect())
    }

    pub(crate) async fn user_topics(&self) -> Result<Vec<String>, Error> {
        let (mut topics, info) = (self.topics().await?, self.cluster_info().await?);
        // Each broker makes a topic of its own name, one of its cluster's, and one for replies.
        topics.retain(|topic| {
            let cluster = topic.strip_suffix(name::REPLY_TOPIC_SUFFIX).unwrap_or(topic);
            !(name::is_system_topic(topic)
                || [name::RETRY_PREFIX, name::DLQ_PREFIX].iter().any(|it| topic.starts_with(it))
                || topic == PROXY_HEARTBEAT_TOPIC
                || info.clusters.contains_key(cluster)
                || info.brokers.contains_key(topic))
        });
        Ok(topics)
    }

    pub(crate) async fn cluster_info(&self) -> Result<ClusterInfo, Error> {
        self.0.refuse_proxy("list brokers").await?;
        self.0.name_servers.cluster_info().await
    }

    async fn brokers_at(&self, place: &Place) -> Result<Vec<BrokerData>, Error> {
        match place {
            Place::Beside(key_topic) => Ok(self.fetch_route(key_topic).await?.brokers),
            Place::Cluster(cluster) => self.brokers_in(Some(cluster)).await,
            Place::OnlyCluster => self.brokers_in(None).await,
        }
    }

    /// The brokers of the `wanted` cluster, or of the only one.
    pub(crate) async fn brokers_in(&self, wanted: Option<&str>) -> Result<Vec<BrokerData>, Error> {
        let brokers: Vec<BrokerData> = self.cluster_info().await?.brokers.into_values().collect();
        if brokers.is_empty() {
            let text = "name servers know no broker; start them, or check their namesrvAddr";
            return Err(Error::new(ErrorKind::NoMaster, text));
        }
        Ok(in_one_cluster(brokers, wanted)?)
    }

    async fn call<R: Request + Clone>(
        &self,
        broker: &Address,
        request: &R,
    ) -> Result<R::Response, Error> {
        self.0.call(broker, &self.0.renamed(request)).await
    }

    /// Any answer carries the server's release.
    async fn version_of(
        &self,
        server: &Address,
        request: &(impl Request + Clone),
    ) -> Result<Version, Error> {
        let frame = Frame::request(&self.0.renamed(request));
        Ok(self.0.request(server, frame, self.0.deadline()).await?.version)
    }

    async fn fetch_route(&self, topic: &str) -> Result<TopicRoute, Error> {
        Ok(self.0.fetch_route(topic).await?.data().clone())
    }

    fn cached_route(&self, topic: &str) -> Option<RouteWatch> {
        self.0.routes.cached(&self.0.namespace().wrap(topic))
    }

    /// Asks `brokers`, and the other brokers in the topic's route.
    async fn read_records(
        &self,
        topic: &str,
        brokers: &[BrokerData],
        route: &TopicRoute,
    ) -> Records {
        let all: BTreeMap<&String, &BrokerData> =
            route.brokers.iter().chain(brokers).map(|data| (&data.broker_name, data)).collect();
        let read = async |broker: &BrokerData| {
            let record = match self.read_record(topic, broker).await {
                // An account may have the right to create topics, and none to look at them.
                Err(error) if error.kind() == ErrorKind::Denied && route.brokers.is_empty() => {
                    Ok(None)
                }
                record => record,
            };
            (broker.broker_name.clone(), record)
        };
        join_all(all.into_values().map(read)).await.into_iter().collect()
    }

    async fn read_record(
        &self,
        topic: &str,
        broker: &BrokerData,
    ) -> Result<Option<TopicConfig>, Error> {
        let master = self.0.master_of(broker)?;
        // Early 4.x brokers never answer a request that they do not know. So first learn the
        // version, which any answer carries.
        let any = GetMaxOffset { topic: topic.into(), queue_id: 0, broker_name: None };
        if self.version_of(&master, &any).await? < Version::V5_0_0 {
            let mut all = self.call(&master, &GetAllTopicConfigs {}).await?.topics;
            return Ok(all.remove(&*self.0.namespace().wrap(topic)));
        }
        match self.call(&master, &GetTopicConfig { topic: topic.into() }).await {
            Err(error) if error.kind() == ErrorKind::TopicNotFound => Ok(None),
            record => record.map(Some),
        }
    }

    async fn wait_for_route(
        &self,
        topic: &str,
        broker: &BrokerData,
        config: &TopicConfig,
    ) -> Result<(), Error> {
        let deadline = Instant::now() + ROUTE_WAIT;
        while Instant::now() < deadline {
            let found = self.fetch_route(topic).await;
            if found.is_ok_and(|route| lists(&route, broker, config)) {
                return Ok(());
            }
            sleep(ROUTE_POLL).await;
        }
        let text = format!(
            "{} has the topic, but name servers do not show it; check its namesrvAddr",
            broker.broker_name
        );
        Err(Error::new(ErrorKind::Timeout, text))
    }
}

/// The settings for brokers that lack the topic: those of the brokers that have it, if any do.
fn settings_to_copy(
    topic: &NewTopic,
    records: &Records,
    route: &TopicRoute,
) -> Result<TopicConfig, Error> {
    let models: Vec<&TopicConfig> = records.values().flatten().flatten().collect();
    if models.is_empty() {
        // The defaults are wrong for a topic that exists on brokers which did not answer.
        for broker in &route.brokers {
            records[&broker.broker_name].clone()?;
        }
    }
    Ok(topic.copied_from(&models)?)
}

/// The permission is not compared, since the route of a drained broker hides it.
fn lists(route: &TopicRoute, broker: &BrokerData, config: &TopicConfig) -> bool {
    let mut listed = route.queues.iter().filter(|data| data.broker_name == broker.broker_name);
    listed.any(|data| data.write_queues == config.write_queues)
}

/// Those of `brokers` that are in the `wanted` cluster. Without one, all must be in the same.
fn in_one_cluster(
    mut brokers: Vec<BrokerData>,
    wanted: Option<&str>,
) -> Result<Vec<BrokerData>, InvalidInput> {
    let clusters: BTreeSet<&str> = brokers.iter().map(|broker| &*broker.cluster).collect();
    if !wanted.map_or(clusters.len() <= 1, |wanted| clusters.contains(wanted)) {
        let problem = match wanted {
            Some(wanted) => format!("{wanted:?} does not apply here; name one of {clusters:?}"),
            None => format!("there are several; name one of {clusters:?}"),
        };
        return Err(InvalidInput::new("cluster", problem));
    }
    brokers.retain(|broker| wanted.is_none_or(|wanted| broker.cluster == wanted));
    Ok(brokers)
}

fn check_own_topic(topic: &str) -> Result<(), InvalidInput> {
    if name::is_system_topic(topic) {
        return Err(InvalidInput::new("topic", format_args!("{topic:?} belongs to RocketMQ")));
    }
    name::check_topic(topic)
}
