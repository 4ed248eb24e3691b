//! What operators' tools ask of a broker or a running consumer. A broker relays the second kind to
//! the members. Members behind the 5.x proxy get none of them.

use std::collections::BTreeMap;
use std::fmt;

use serde::{Deserialize, Serialize};

use crate::consumer::TopicQueue;
use crate::heartbeat::{ConsumeType, Subscription};
use crate::json::{self, json_bodies, object_keys};
use crate::payload::headers;
use crate::{DecodeError, Frame, Payload, Version};

headers! {
    /// An operator asks a broker for its running figures.
    GetBrokerStatus: GET_BROKER_RUNTIME_INFO -> BrokerStatus {}

    /// An operator asks one broker to move a group's offsets to a time. A 5.x broker moves them
    /// itself, and a 4.9 broker sends [`ResetOffsets`] to the members.
    InvokeReset: INVOKE_BROKER_TO_RESET_OFFSET -> NewOffsets {
        /// The topic.
        topic: String = "topic" name,
        /// The group.
        consumer_group: String = "group" name,
        /// The store time, in epoch milliseconds; -1 for the end.
        timestamp: i64 = "timestamp",
        /// Whether an offset may also move forward.
        force: bool = "isForce",
        /// One queue in place of all, from 5.x.
        queue_id: Option<i32> = "queueId",
        /// That queue's new offset in place of a time, from 5.x.
        offset: Option<i64> = "offset",
    }

    /// An operator asks a 5.x broker whether a group may read a topic, or changes that.
    UpdateGroupAccess: UPDATE_AND_GET_GROUP_FORBIDDEN -> GroupAccess {
        /// The group.
        consumer_group: String = "group" name,
        /// The topic.
        topic: String = "topic" name,
        /// The new setting. Without one, the request changes nothing.
        readable: Option<bool> = "readable",
    }

    /// A broker tells a member to go on from other offsets. The frame's body is [`NewOffsets`],
    /// and it wants no answer.
    ResetOffsets: RESET_CONSUMER_CLIENT_OFFSET -> () {
        /// The topic.
        topic: String = "topic" name,
        /// The group.
        consumer_group: String = "group" name,
        /// The time that the operator gave.
        timestamp: i64 = "timestamp",
    }

    /// A broker asks a member for its offsets in one topic.
    GetMemberOffsets: GET_CONSUMER_STATUS_FROM_CLIENT -> MemberOffsets {
        /// The topic.
        topic: String = "topic" name,
        /// The group.
        consumer_group: String = "group" name,
    }

    /// Asks one member, through a broker, what it is doing.
    GetRunningInfo: GET_CONSUMER_RUNNING_INFO -> RunningInfo {
        /// The group.
        consumer_group: String = "consumerGroup" name,
        /// The member.
        client_id: String = "clientId",
        /// Whether a Java member should add its threads' stacks.
        stacks: bool = "jstackEnable",
    }

    /// Asks one member, through a broker, to handle one message again without moving an offset.
    /// The broker makes that [`StoredMessage`](crate::StoredMessage) the frame's body.
    ConsumeDirectly: CONSUME_MESSAGE_DIRECTLY -> ConsumeReport {
        /// The group.
        consumer_group: String = "consumerGroup" name,
        /// The member.
        client_id: Option<String> = "clientId",
        /// The message's [`OffsetId`](crate::OffsetId).
        offset_id: Option<String> = "msgId",
        /// The broker that holds the message; the broker fills it in.
        broker_name: Option<String> = "brokerName",
        /// The topic, from 5.x.
        topic: Option<String> = "topic" name,
    }

    /// Asks one rktmq member, through a broker, to make a message a dead letter. A broker passes the
    /// fields on, and a member that does not say [`CAN_SKIP`](RunningInfo::CAN_SKIP) would take this
    /// for a [`ConsumeDirectly`]. An answer other than [`ConsumeResult::Success`] has a remark.
    SkipMessage: CONSUME_MESSAGE_DIRECTLY -> ConsumeReport {
        /// The group.
        consumer_group: String = "consumerGroup" name,
        /// The member.
        client_id: String = "clientId",
        /// The message's [`OffsetId`](crate::OffsetId), without which a broker passes nothing on.
        offset_id: String = "msgId",
        /// The topic.
        topic: String = "topic" name,
        /// The broker's name in the member's list of queues.
        queue_broker: String = "rktmqBroker",
        /// The queue.
        queue_id: u32 = "rktmqQueueId",
        /// The message's id.
        id: String = "rktmqSkip",
    }
}

impl SkipMessage {
    /// Whether a request with this code is a skip.
    pub fn is_in(frame: &Frame) -> bool {
        frame.fields.get("rktmqSkip").is_some()
    }
}

/// What an operator allows one group to do with one topic on one broker.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct GroupAccess {
    /// Whether the group may read the topic.
    pub readable: bool,
}

/// A broker's running figures, as `mqadmin brokerStatus` prints them.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct BrokerStatus {
    /// Each figure by its name.
    pub table: BTreeMap<String, String>,
}

impl BrokerStatus {
    /// The share in use of the fuller of its two disks: that of the log, and that of the queues.
    pub fn disk_used(&self) -> Option<f64> {
        let names = ["commitLogDiskRatio", "consumeQueueDiskRatio"];
        let shares = names.iter().filter_map(|name| self.table.get(*name)?.parse::<f64>().ok());
        // It says -1 for a folder that does not exist yet.
        shares.filter(|share| *share >= 0.0).reduce(f64::max)
    }
}

/// Where a reset puts a group, in all of one broker's queues of the topic.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct NewOffsets {
    /// The next position to read in each queue.
    #[serde(rename = "offsetTable", with = "object_keys")]
    pub offsets: BTreeMap<TopicQueue, i64>,
}

/// The form of [`NewOffsets`] that a broker sends when the operator's tool is written in C++.
#[derive(Deserialize)]
struct OffsetList {
    #[serde(rename = "offsetTable")]
    entries: Vec<OffsetEntry>,
}

#[derive(Deserialize)]
struct OffsetEntry {
    #[serde(flatten)]
    queue: TopicQueue,
    offset: i64,
}

impl Payload for NewOffsets {
    fn write(&self, frame: &mut Frame) {
        frame.body = json::write(self).into();
    }

    fn read(frame: &Frame) -> Result<Self, DecodeError> {
        let Ok(list) = json::parse::<OffsetList>(&frame.body, "reset") else {
            return json::parse(&frame.body, "reset");
        };
        let offsets = list.entries.into_iter().map(|entry| (entry.queue, entry.offset));
        Ok(Self { offsets: offsets.collect() })
    }
}

/// A member's offsets in the queues that it owns.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct MemberOffsets {
    /// What it would commit now.
    #[serde(rename = "messageQueueTable", with = "object_keys")]
    pub offsets: BTreeMap<TopicQueue, i64>,
}

/// What a member is doing, as `mqadmin consumerStatus` prints it.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct RunningInfo {
    /// Its settings. `mqadmin` needs those that [`new`](Self::new) sets.
    pub properties: BTreeMap<String, serde_json::Value>,
    /// What it reads.
    #[serde(rename = "subscriptionSet")]
    pub subscriptions: Vec<Subscription>,
    /// The queues that it owns.
    #[serde(rename = "mqTable", with = "object_keys")]
    pub queues: BTreeMap<TopicQueue, QueueInfo>,
    /// The queues from which it pops, which it may share with other members.
    #[serde(rename = "mqPopTable", with = "object_keys")]
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub popped: BTreeMap<PopQueue, QueueInfo>,
    /// Its rates, by topic.
    #[serde(rename = "statusTable")]
    pub rates: BTreeMap<String, Rates>,
}

impl RunningInfo {
    /// The property by which a member says that it understands a [`SkipMessage`].
    pub const CAN_SKIP: &str = "RKTMQ_CAN_SKIP";
    /// The property with the id of the popped message that the member has had for longest.
    pub const OLDEST_ID: &str = "RKTMQ_OLDEST_ID";
    /// The property that says for how many seconds.
    pub const OLDEST_SECONDS: &str = "RKTMQ_OLDEST_SECONDS";
    /// The property that lists, with spaces between them, the brokers of the queues that the member
    /// should read and cannot.
    pub const UNREAD_BROKERS: &str = "RKTMQ_UNREAD_BROKERS";

    /// A member that started at `started_ms`, in epoch milliseconds, and owns no queue yet.
    pub fn new(consume_type: ConsumeType, ordered: bool, started_ms: i64) -> Self {
        let version = format!("V{}", Version::V5_3_3).replace('.', "_");
        let properties = [
            ("PROP_CONSUME_TYPE", serde_json::json!(consume_type)),
            ("PROP_CONSUMEORDERLY", ordered.to_string().into()),
            ("PROP_CONSUMER_START_TIMESTAMP", started_ms.to_string().into()),
            ("PROP_CLIENT_VERSION", version.into()),
        ];
        let properties = properties.into_iter().map(|(name, value)| (name.to_owned(), value));
        Self { properties: properties.collect(), ..Self::default() }
    }

    /// Whether the member pops. Java's says so only by its queues, and goes on pulling its retry topic.
    pub fn pops(&self) -> bool {
        let says_so =
            self.properties.get("PROP_CONSUME_TYPE").is_some_and(|it| it == "CONSUME_POP");
        says_so || self.popped.values().any(|queue| !queue.dropped)
    }

    /// Whether the member reads in order, under the brokers' locks.
    pub fn is_ordered(&self) -> bool {
        self.properties.get("PROP_CONSUMEORDERLY").is_some_and(|it| it == "true" || it == true)
    }
}

/// One queue, or all of a topic's queues on one broker, from which a member pops.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct PopQueue {
    /// The topic.
    pub topic: String,
    /// The broker.
    pub broker_name: String,
    /// The queue's number, or -1 for all.
    pub queue_id: i32,
}

impl fmt::Display for PopQueue {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.queue_id {
            ..0 => write!(f, "{}/{}/*", self.topic, self.broker_name),
            id => write!(f, "{}/{}/{id}", self.topic, self.broker_name),
        }
    }
}

/// The state of one queue in the member that owns it. Times are in epoch milliseconds.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct QueueInfo {
    /// What the member would commit now.
    pub commit_offset: i64,
    /// The first message that is pulled and not finished.
    #[serde(rename = "cachedMsgMinOffset")]
    pub buffered_min_offset: i64,
    /// The last such message.
    #[serde(rename = "cachedMsgMaxOffset")]
    pub buffered_max_offset: i64,
    /// How many such messages there are.
    #[serde(rename = "cachedMsgCount")]
    pub buffered_count: i32,
    /// Their size.
    #[serde(rename = "cachedMsgSizeInMiB")]
    pub buffered_mib: i32,
    /// Whether the member holds the queue's lock.
    pub locked: bool,
    /// When the lock was last renewed, or else when the member began to read the queue.
    pub last_lock_timestamp: i64,
    /// Whether the member is giving the queue up.
    #[serde(rename = "droped")]
    pub dropped: bool,
    /// When it last pulled.
    pub last_pull_timestamp: i64,
    /// When it last handled a message. `mqadmin` calls a queue blocked a minute after this.
    pub last_consume_timestamp: i64,
}

/// How fast a member reads one topic.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Rates {
    /// The mean time of a pull.
    #[serde(rename = "pullRT")]
    pub pull_ms: f64,
    /// Messages pulled in a second.
    #[serde(rename = "pullTPS")]
    pub pulled_per_second: f64,
    /// The mean time to handle a message.
    #[serde(rename = "consumeRT")]
    pub handle_ms: f64,
    /// Messages handled in a second.
    #[serde(rename = "consumeOKTPS")]
    pub acked_per_second: f64,
    /// Messages failed in a second.
    #[serde(rename = "consumeFailedTPS")]
    pub failed_per_second: f64,
    /// Messages failed in the last hour.
    #[serde(rename = "consumeFailedMsgs")]
    pub failed: i64,
}

/// How a member's handler ended for a [`ConsumeDirectly`].
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct ConsumeReport {
    /// Whether the member reads in order.
    #[serde(rename = "order")]
    pub ordered: bool,
    /// Whether the member commits by itself.
    pub auto_commit: bool,
    /// What the handler said.
    #[serde(rename = "consumeResult")]
    pub result: ConsumeResult,
    /// Free text for the operator.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub remark: Option<String>,
    /// How long the handler ran.
    #[serde(rename = "spentTimeMills")]
    pub spent_ms: i64,
}

/// What a handler said of a message.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum ConsumeResult {
    /// It is done.
    #[serde(rename = "CR_SUCCESS", alias = "CR_COMMIT")]
    Success,
    /// It should be tried again.
    #[default]
    #[serde(rename = "CR_LATER", alias = "CR_ROLLBACK")]
    Later,
    /// The handler gave no result.
    #[serde(rename = "CR_THROW_EXCEPTION", alias = "CR_RETURN_NULL")]
    Crashed,
}

json_bodies!(
    GroupAccess = "group access",
    BrokerStatus = "broker status",
    MemberOffsets = "member's offsets",
    RunningInfo = "running info",
    ConsumeReport = "handler's result"
);
