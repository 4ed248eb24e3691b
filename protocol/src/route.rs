//! What name servers know: routes, clusters and topics.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use crate::DecodeError;
use crate::error::quoted;
use crate::json::json_bodies;

/// Far more than a real topic has, so that a broken count cannot exhaust memory.
const MAX_QUEUES: u64 = 100_000;

/// The bits of a topic's permission.
pub mod perm {
    /// New topics may be made in this one's image.
    pub const INHERIT: i32 = 1;
    /// Producers may write.
    pub const WRITE: i32 = 2;
    /// Consumers may read.
    pub const READ: i32 = 4;
}

/// One queue of a topic.
#[derive(Clone, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Queue {
    /// The name of the broker that holds it.
    pub broker: Arc<str>,
    /// Its number on that broker; in a static topic, its number in the whole topic.
    pub id: u32,
}

impl Queue {
    /// Queue `id` on the broker of that name.
    pub fn new(broker: impl Into<Arc<str>>, id: u32) -> Self {
        Self { broker: broker.into(), id }
    }
}

impl fmt::Display for Queue {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}/{}", self.broker, self.id)
    }
}

/// Where a topic lives.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct TopicRoute {
    /// The queues on each broker.
    #[serde(rename = "queueDatas")]
    pub queues: Vec<QueueData>,
    /// Those brokers' addresses.
    #[serde(rename = "brokerDatas")]
    pub brokers: Vec<BrokerData>,
    /// An order topic's fixed queue list, as `broker:count;broker:count`.
    #[serde(rename = "orderTopicConf", skip_serializing_if = "Option::is_none")]
    pub order_conf: Option<String>,
    /// A static topic's queues, by broker name.
    #[serde(rename = "topicQueueMappingByBroker", skip_serializing_if = "Option::is_none")]
    pub mappings: Option<BTreeMap<String, QueueMapping>>,
}

/// A topic's queues on one broker.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct QueueData {
    /// The broker.
    pub broker_name: String,
    /// The number of queues that consumers read.
    #[serde(rename = "readQueueNums")]
    pub read_queues: u32,
    /// The number of queues that producers write.
    #[serde(rename = "writeQueueNums")]
    pub write_queues: u32,
    /// The [`perm`] bits.
    pub perm: i32,
    /// Bits for unit deployments.
    pub topic_sys_flag: i32,
}

/// A broker: one master and its replicas, under one name.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct BrokerData {
    /// The cluster's name.
    pub cluster: String,
    /// The broker's name.
    pub broker_name: String,
    /// The advertised addresses, by id; 0 is the master.
    #[serde(rename = "brokerAddrs")]
    pub addresses: BTreeMap<i64, String>,
}

impl BrokerData {
    /// The master's address, if one is registered.
    pub fn master(&self) -> Option<&str> {
        self.addresses.get(&0).map(String::as_str)
    }
}

/// The part of a static topic that one broker leads.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct QueueMapping {
    /// Names the set of brokers that the topic moves among; by default `__global__`.
    pub scope: String,
    /// Rises with each remapping.
    pub epoch: i64,
    /// The number of queues in the whole topic.
    pub total_queues: u32,
    /// The broker's own queue id for each of the topic's that it leads.
    #[serde(rename = "currIdMap")]
    pub ids: BTreeMap<u32, u32>,
}

impl TopicRoute {
    /// The broker of that name.
    pub fn broker(&self, name: &str) -> Option<&BrokerData> {
        self.brokers.iter().find(|broker| broker.broker_name == name)
    }

    /// Whether queue ids are fixed for the whole topic while queues move between brokers.
    pub fn is_static(&self) -> bool {
        self.order_conf.is_none() && self.mappings.as_ref().is_some_and(|all| !all.is_empty())
    }

    /// The queues to send to, in the Java client's order, which decides where a key goes.
    ///
    /// Order topics and static topics keep their length, so they may list a broker without a
    /// master; a static queue that no broker leads has an empty broker name.
    pub fn write_queues(&self) -> Result<Vec<Queue>, DecodeError> {
        if let Some(conf) = self.order_conf.as_deref().filter(|conf| !conf.is_empty()) {
            let bad = || DecodeError::new(format_args!("bad orderTopicConf {}", quoted(conf)));
            let entries = conf.split_terminator(';').zip(1..).map(|(entry, nth): (_, u64)| {
                let (name, count) =
                    entry.split_once(':').filter(|_| nth <= MAX_QUEUES).ok_or_else(bad)?;
                Ok((name, count.parse().map_err(|_| bad())?))
            });
            return list(&entries.collect::<Result<Vec<_>, DecodeError>>()?);
        }
        let masters = self.brokers.iter().filter(|broker| broker.master().is_some());
        let masters: BTreeSet<&String> = masters.map(|broker| &broker.broker_name).collect();
        self.queues_with(|data| {
            let has_master = masters.contains(&data.broker_name);
            (data.perm & perm::WRITE != 0 && has_master).then_some(data.write_queues)
        })
    }

    /// The queues to read from, by broker name and id.
    pub fn read_queues(&self) -> Result<Vec<Queue>, DecodeError> {
        self.queues_with(|data| (data.perm & perm::READ != 0).then_some(data.read_queues))
    }

    fn queues_with(
        &self,
        count: impl Fn(&QueueData) -> Option<u32>,
    ) -> Result<Vec<Queue>, DecodeError> {
        if let Some(mappings) = self.mappings.as_ref().filter(|_| self.is_static()) {
            return static_queues(mappings);
        }
        let counted =
            self.queues.iter().filter_map(|data| Some((&*data.broker_name, count(data)?)));
        let mut counts: Vec<(&str, u32)> = counted.collect();
        counts.sort_by(|a, b| a.0.encode_utf16().cmp(b.0.encode_utf16()));
        list(&counts)
    }
}

fn static_queues(mappings: &BTreeMap<String, QueueMapping>) -> Result<Vec<Queue>, DecodeError> {
    let total = mappings.values().map(|mapping| mapping.total_queues).max().unwrap_or(0);
    let mut queues = list(&[("", total)])?;
    let mut oldest_first: Vec<(&String, &QueueMapping)> = mappings.iter().collect();
    oldest_first.sort_by_key(|(_, mapping)| mapping.epoch);
    for (name, mapping) in oldest_first {
        let name: Arc<str> = name.as_str().into();
        for (&id, _) in mapping.ids.range(..total) {
            queues[id as usize].broker = name.clone();
        }
    }
    Ok(queues)
}

fn list(counts: &[(&str, u32)]) -> Result<Vec<Queue>, DecodeError> {
    let total: u64 = counts.iter().map(|&(_, count)| u64::from(count)).sum();
    if total > MAX_QUEUES {
        return Err(DecodeError::new(format_args!("{total} queues are over {MAX_QUEUES}")));
    }
    let of_broker = |&(name, count): &(&str, u32)| {
        let name: Arc<str> = name.into();
        (0..count).map(move |id| Queue::new(name.clone(), id))
    };
    Ok(counts.iter().flat_map(of_broker).collect())
}

/// All brokers that a name server knows.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct ClusterInfo {
    /// The brokers, by name.
    #[serde(rename = "brokerAddrTable")]
    pub brokers: BTreeMap<String, BrokerData>,
    /// The broker names, by cluster.
    #[serde(rename = "clusterAddrTable")]
    pub clusters: BTreeMap<String, Vec<String>>,
}

/// All topics that a name server knows.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct TopicList {
    /// Their names, in no order.
    #[serde(rename = "topicList")]
    pub topics: Vec<String>,
}

json_bodies!(TopicRoute = "route", ClusterInfo = "cluster", TopicList = "topic list");
