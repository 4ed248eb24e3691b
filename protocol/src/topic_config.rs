//! A broker's own record of a topic.
//!
//! A route is no substitute: it lacks the attributes, and while a broker is drained it shows the
//! broker's permission in place of the topic's.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use crate::json::json_bodies;
use crate::payload::headers;
use crate::route::perm;

headers! {
    /// Asks a 5.x broker for its record of a topic; code 17 means that it has none.
    GetTopicConfig: GET_TOPIC_CONFIG -> TopicConfig {
        /// The topic.
        topic: String = "topic" name,
    }

    /// Asks a broker for its records of all topics. A 4.x broker has no other way to tell of one.
    GetAllTopicConfigs: GET_ALL_TOPIC_CONFIG -> TopicConfigs {}
}

/// A topic's settings on one broker.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct TopicConfig {
    /// The number of queues that consumers read.
    #[serde(rename = "readQueueNums")]
    pub read_queues: u32,
    /// The number of queues that producers write.
    #[serde(rename = "writeQueueNums")]
    pub write_queues: u32,
    /// The [`perm`] bits.
    pub perm: i32,
    /// `SINGLE_TAG` or `MULTI_TAG`.
    #[serde(rename = "topicFilterType")]
    pub filter_type: String,
    /// Bits for unit deployments.
    #[serde(rename = "topicSysFlag", default)]
    pub sys_flag: i32,
    /// Whether this is an order topic.
    #[serde(default)]
    pub order: bool,
    /// The 5.x attributes, such as [`MESSAGE_TYPE`](Self::MESSAGE_TYPE).
    #[serde(default)]
    pub attributes: BTreeMap<String, String>,
}

impl TopicConfig {
    /// The attribute that says which kind of messages the topic takes.
    pub const MESSAGE_TYPE: &str = "message.type";

    /// The attribute that is `COMPACTION` if only each key's latest message is kept.
    pub const CLEANUP_POLICY: &str = "cleanup.policy";

    /// An ordinary topic with this many queues, which may be read and written.
    pub fn new(queues: u32) -> Self {
        Self {
            read_queues: queues,
            write_queues: queues,
            perm: perm::READ | perm::WRITE,
            filter_type: "SINGLE_TAG".into(),
            sys_flag: 0,
            order: false,
            attributes: BTreeMap::new(),
        }
    }
}

/// All topics of one broker.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct TopicConfigs {
    /// By name.
    #[serde(rename = "topicConfigTable")]
    pub topics: BTreeMap<String, TopicConfig>,
}

json_bodies!(TopicConfig = "topic settings", TopicConfigs = "topic table");
