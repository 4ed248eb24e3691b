//! What a consumer group and its brokers say to each other: members, offsets, retries and locks.
//!
//! Pulls are [`PullMessage`](crate::header::PullMessage), and what operators ask of a running
//! member is in [`operator`](crate::operator).

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;

use serde::{Deserialize, Serialize};

use crate::header::OffsetResponse;
use crate::heartbeat::{ConsumeFrom, ConsumeType, MessageModel, Subscription};
use crate::json::{json_bodies, object_keys};
use crate::payload::headers;
use crate::route::perm;
use crate::{Queue, Request, RequestCode};

/// The bits of a pull's `sys_flag`.
pub mod pull_flag {
    /// The broker stores `commit_offset` as the group's offset.
    pub const COMMIT: i32 = 1;
    /// The broker holds the pull until a message arrives.
    pub const LONG_POLL: i32 = 2;
    /// The broker filters by the pull's own expression, and not by the group's.
    pub const INLINE_FILTER: i32 = 4;
}

/// The remarks by which a broker tells why it answered a pull as it did.
pub mod pull_status {
    /// Code 0.
    pub const FOUND: &str = "FOUND";
    /// Code 19: the offset is the queue's end.
    pub const OFFSET_OVERFLOW_ONE: &str = "OFFSET_OVERFLOW_ONE";
    /// Code 19 at offset 0, and otherwise 21: the queue never had a message.
    pub const NO_MESSAGE_IN_QUEUE: &str = "NO_MESSAGE_IN_QUEUE";
    /// Code 20: the filter rejected every message that the broker looked at.
    pub const NO_MATCHED_MESSAGE: &str = "NO_MATCHED_MESSAGE";
    /// Code 20: the queue's index lists messages that have expired from the log.
    pub const MESSAGE_WAS_REMOVING: &str = "MESSAGE_WAS_REMOVING";
    /// Code 21: the messages at that offset have expired.
    pub const OFFSET_TOO_SMALL: &str = "OFFSET_TOO_SMALL";
    /// Code 21: the offset is past the queue's end.
    pub const OFFSET_OVERFLOW_BADLY: &str = "OFFSET_OVERFLOW_BADLY";
    /// Code 21, from 5.x: an operator has reset the group's offset.
    pub const OFFSET_RESET: &str = "OFFSET_RESET";
}

headers! {
    /// Asks for a group's stored offset in one queue; code 22 means that there is none.
    QueryOffset: QUERY_CONSUMER_OFFSET -> OffsetResponse {
        /// The group.
        consumer_group: String = "consumerGroup" name,
        /// The topic.
        topic: String = "topic" name,
        /// The queue.
        queue_id: u32 = "queueId",
        /// False keeps 5.x from answering 0 for a young queue in which nothing is stored.
        zero_if_not_found: Option<bool> = "setZeroIfNotFound",
        /// The broker.
        broker_name: Option<String> = "bname",
    }

    /// Stores a group's offset in one queue. The last write wins.
    CommitOffset: UPDATE_CONSUMER_OFFSET -> () {
        /// The group.
        consumer_group: String = "consumerGroup" name,
        /// The topic.
        topic: String = "topic" name,
        /// The queue.
        queue_id: u32 = "queueId",
        /// The next position to read.
        offset: i64 = "commitOffset",
        /// The broker.
        broker_name: Option<String> = "bname",
    }

    /// Has the broker copy a message to the group's retry topic, or to its dead letters.
    SendBack: CONSUMER_SEND_MSG_BACK -> () {
        /// The message's commit log offset, on the broker that holds it.
        commit_log_offset: i64 = "offset",
        /// The group.
        consumer_group: String = "group" name,
        /// 0 follows the broker's ladder, more picks a level, and less makes a dead letter.
        delay_level: i32 = "delayLevel",
        /// The message id.
        message_id: Option<String> = "originMsgId",
        /// The topic that the message was first sent to.
        topic: Option<String> = "originTopic" name,
        /// Whether the group belongs to a unit deployment.
        unit_mode: bool = "unitMode",
        /// A message that was retried this often becomes a dead letter. 4.9 needs the field.
        max_retries: Option<i32> = "maxReconsumeTimes",
        /// The broker.
        broker_name: Option<String> = "bname",
    }

    /// Asks for the ids of a group's members; a broker answers code 1 if there are none.
    GetMembers: GET_CONSUMER_LIST_BY_GROUP -> Members {
        /// The group.
        consumer_group: String = "consumerGroup" name,
        /// The broker.
        broker_name: Option<String> = "bname",
    }

    /// A broker tells a member that the group's members or topics changed. It wants no answer.
    MembersChanged: NOTIFY_CONSUMER_IDS_CHANGED -> () {
        /// The group.
        consumer_group: String = "consumerGroup" name,
    }

    /// Asks for a group's connections and subscriptions; code 206 means that it has no member.
    GetConnections: GET_CONSUMER_CONNECTION_LIST -> Connections {
        /// The group.
        consumer_group: String = "consumerGroup" name,
        /// The broker.
        broker_name: Option<String> = "bname",
    }

    /// Asks how far a group has read on one broker. The proxy does not serve it.
    GetProgress: GET_CONSUME_STATS -> Progress {
        /// The group.
        consumer_group: String = "consumerGroup" name,
        /// One topic, in place of all in which the group has an offset.
        topic: Option<String> = "topic" name,
    }

    /// Asks a broker for the settings of all its groups. The proxy does not serve it.
    GetAllGroups: GET_ALL_SUBSCRIPTIONGROUP_CONFIG -> GroupConfigs {}

    /// Deletes a group's settings from one broker. The proxy does not serve it.
    DeleteGroup: DELETE_SUBSCRIPTIONGROUP -> () {
        /// The group.
        consumer_group: String = "groupName" name,
        /// Whether 4.9 deletes its offsets too.
        remove_offsets: bool = "removeOffset",
        /// The same, for 5.x.
        clean_offsets: bool = "cleanOffset",
    }

    /// Asks a broker for every offset that it stores. The proxy does not serve it.
    GetAllOffsets: GET_ALL_CONSUMER_OFFSET -> AllOffsets {}

    /// Asks a broker which groups have members or stored offsets for a topic.
    GetTopicGroups: QUERY_TOPIC_CONSUME_BY_WHO -> Groups {
        /// The topic.
        topic: String = "topic" name,
    }
}

/// All consumer groups of one broker.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct GroupConfigs {
    /// By name.
    #[serde(rename = "subscriptionGroupTable")]
    pub groups: BTreeMap<String, GroupConfig>,
    /// By group and topic, the [`perm`] bits that an operator has taken away, from 5.x.
    #[serde(rename = "forbiddenTable")]
    pub forbidden: BTreeMap<String, BTreeMap<String, i32>>,
}

impl GroupConfigs {
    /// The topics that an operator has forbidden the group to read.
    pub fn forbidden_topics(&self, group: &str) -> impl Iterator<Item = &str> {
        let topics = self.forbidden.get(group).into_iter().flatten();
        topics.filter(|(_, bits)| *bits & perm::READ != 0).map(|(topic, _)| topic.as_str())
    }
}

/// Every offset that one broker stores.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct AllOffsets {
    /// By `topic@group`, and then by the queue's number.
    #[serde(rename = "offsetTable")]
    pub offsets: BTreeMap<String, BTreeMap<i32, i64>>,
}

/// A group's settings on one broker.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct GroupConfig {
    /// Whether the broker serves the group's pulls.
    #[serde(rename = "consumeEnable")]
    pub may_consume: bool,
}

impl Default for GroupConfig {
    fn default() -> Self {
        Self { may_consume: true }
    }
}

/// Creates a group on one broker. If it exists, all its settings go back to their defaults. The
/// proxy does not serve it.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct CreateGroup {
    /// The group.
    #[serde(rename = "groupName")]
    pub consumer_group: String,
}

impl Request for CreateGroup {
    type Response = ();

    fn code(&self) -> RequestCode {
        RequestCode::UPDATE_AND_CREATE_SUBSCRIPTIONGROUP
    }

    fn rename(&mut self, rename: &dyn Fn(&mut String)) {
        rename(&mut self.consumer_group);
    }
}

/// The consumer groups of a topic.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Groups {
    /// Their names.
    #[serde(rename = "groupList")]
    pub names: BTreeSet<String>,
}

/// A queue with its topic, as JSON bodies name it.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct TopicQueue {
    /// The topic.
    pub topic: String,
    /// The broker.
    pub broker_name: String,
    /// The queue's number.
    pub queue_id: u32,
}

impl TopicQueue {
    /// That queue of `topic`.
    pub fn new(topic: &str, queue: &Queue) -> Self {
        Self { topic: topic.into(), broker_name: queue.broker.to_string(), queue_id: queue.id }
    }

    /// A second lock, which only this member takes along with the queue's own. Whoever takes it
    /// away knows that the member has stopped reading soon after. Its number is that of no queue.
    pub fn guard(&self, client_id: &str) -> Self {
        let hash = crc32fast::hash(format!("{client_id}/{}", self.queue_id).as_bytes());
        Self { queue_id: 1 << 30 | hash >> 2, ..self.clone() }
    }

    /// The queue without its topic.
    pub fn queue(&self) -> Queue {
        Queue::new(self.broker_name.as_str(), self.queue_id)
    }
}

impl fmt::Display for TopicQueue {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}/{}/{}", self.topic, self.broker_name, self.queue_id)
    }
}

/// The members of a group.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Members {
    /// One client id for each connection, in no order. An id may be there twice.
    #[serde(rename = "consumerIdList")]
    pub ids: Vec<String>,
}

/// A group as one broker sees it.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Connections {
    /// Its members.
    #[serde(rename = "connectionSet")]
    pub members: Vec<Member>,
    /// The one subscription that the broker keeps for each topic.
    #[serde(rename = "subscriptionTable")]
    pub subscriptions: BTreeMap<String, Subscription>,
    /// From the last heartbeat.
    pub consume_type: ConsumeType,
    /// From the last heartbeat.
    pub message_model: MessageModel,
    /// From the last heartbeat.
    pub consume_from_where: ConsumeFrom,
}

/// One connection of a group.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Member {
    /// The id in its heartbeats.
    pub client_id: String,
    /// Where it connects from.
    #[serde(rename = "clientAddr")]
    pub address: String,
    /// The name of its [`Language`](crate::Language).
    pub language: String,
    /// The number of its [`Version`](crate::Version).
    pub version: i32,
}

/// How far a group has read on one broker.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Progress {
    /// Each queue's offsets.
    #[serde(rename = "offsetTable", with = "object_keys")]
    pub queues: BTreeMap<TopicQueue, QueueProgress>,
    /// Messages pulled in a second, over the last minute.
    #[serde(rename = "consumeTps")]
    pub rate: f64,
}

/// How far a group has read in one queue.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct QueueProgress {
    /// The position after the queue's last.
    pub broker_offset: i64,
    /// The group's stored offset; 0 if there is none.
    pub consumer_offset: i64,
    /// Where the group's last pull ended, from 5.x.
    pub pull_offset: i64,
    /// When the message before the stored offset was stored, in epoch milliseconds.
    pub last_timestamp: i64,
}

/// An rktmq member takes a queue's lock under its client id with this ending, to say that it takes
/// the queue's [guard](TopicQueue::guard) too.
pub const GUARDED_HOLDER: &str = "#guarded";

/// The queues that a [`LockQueues`] got or renewed.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Locked {
    /// The other queues of the request are held by other clients.
    #[serde(rename = "lockOKMQSet")]
    pub queues: BTreeSet<TopicQueue>,
}

/// Locking and unlocking have one body, under two codes.
macro_rules! lock_requests {
    ($($(#[$doc:meta])* $name:ident: $code:ident -> $response:ty;)*) => {$(
        $(#[$doc])*
        #[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
        #[serde(default, rename_all = "camelCase")]
        pub struct $name {
            /// The group, which need not exist.
            pub consumer_group: String,
            /// The lock's holder.
            pub client_id: String,
            /// Queues of one broker: the proxy sends the whole request to the broker of one.
            #[serde(rename = "mqSet")]
            pub queues: Vec<TopicQueue>,
        }

        impl Request for $name {
            type Response = $response;

            fn code(&self) -> RequestCode {
                RequestCode::$code
            }

            fn rename(&mut self, rename: &dyn Fn(&mut String)) {
                rename(&mut self.consumer_group);
                for queue in &mut self.queues {
                    rename(&mut queue.topic);
                }
            }
        }
    )*};
}

lock_requests! {
    /// Takes or renews the locks of queues, for 60 seconds.
    LockQueues: LOCK_BATCH_MQ -> Locked;
    /// Frees those of the queues that this client holds.
    UnlockQueues: UNLOCK_BATCH_MQ -> ();
}

/// Asks a broker whether it can apply a filter. The proxy says yes without looking.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct CheckFilter {
    /// The id from the heartbeats.
    pub client_id: String,
    /// The group.
    #[serde(rename = "group")]
    pub consumer_group: String,
    /// The filter.
    #[serde(rename = "subscriptionData")]
    pub subscription: Subscription,
}

impl Request for CheckFilter {
    type Response = ();

    fn code(&self) -> RequestCode {
        RequestCode::CHECK_CLIENT_CONFIG
    }

    fn rename(&mut self, rename: &dyn Fn(&mut String)) {
        rename(&mut self.consumer_group);
        rename(&mut self.subscription.topic);
    }
}

json_bodies!(
    CreateGroup = "group's settings",
    GroupConfigs = "group table",
    AllOffsets = "offset table",
    Groups = "group list",
    Members = "member list",
    Connections = "connection list",
    Progress = "progress",
    LockQueues = "lock",
    UnlockQueues = "unlock",
    Locked = "locked queues",
    CheckFilter = "filter check"
);
