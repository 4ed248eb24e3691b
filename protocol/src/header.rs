//! Requests and responses that travel as a frame's fields. Each member shows its wire name.
//!
//! Sends are [`SendRequest`](crate::SendRequest); heartbeats are in [`heartbeat`](crate::heartbeat).
//! The 5.x proxy needs `broker_name` on every request that it forwards.

use crate::payload::{Field, headers};
use crate::route::{ClusterInfo, TopicList, TopicRoute};
use crate::{DecodeError, Frame, StoredMessage};

headers! {
    /// A broker's answer to a send. Codes 10, 11 and 12 carry it too.
    SendResponse {
        /// The [`OffsetId`](crate::OffsetId), or one for each member of a batch, joined by commas.
        offset_ids: String = "msgId",
        /// The queue that took the message.
        queue_id: i32 = "queueId",
        /// The position of the first message. For a delayed or half message, in an internal topic.
        queue_offset: i64 = "queueOffset",
        /// The message id, from 5.x.
        transaction_id: Option<String> = "transactionId",
        /// What recalls a timer message, from 5.x.
        recall_handle: Option<String> = "recallHandle",
        /// The broker's region, for trace records.
        region: Option<String> = "MSG_REGION",
        /// False if the broker wants no trace records.
        trace_on: Option<bool> = "TRACE_ON",
    }

    /// A broker hands a reply to the client that made the request. The frame's body is the reply's.
    PushReply: PUSH_REPLY_MESSAGE_TO_CLIENT -> () {
        /// The responder's group.
        producer_group: String = "producerGroup" name,
        /// The cluster's reply topic.
        topic: String = "topic" name,
        /// The [`sys_flag`](crate::sys_flag) bits, which tell if the body is compressed.
        sys_flag: i32 = "sysFlag",
        /// When the reply was sent, in epoch milliseconds.
        born_timestamp: i64 = "bornTimestamp",
        /// The user's flag.
        flag: i32 = "flag",
        /// The properties, in wire form.
        properties: String = "properties",
        /// The responder's address.
        born_host: Option<String> = "bornHost",
        /// The broker's address.
        store_host: Option<String> = "storeHost",
        /// When the broker got the reply, in epoch milliseconds.
        store_timestamp: Option<i64> = "storeTimestamp",
    }

    /// Decides a half message. Each commit delivers a copy, and "unknown" is never answered.
    EndTransaction: END_TRANSACTION -> () {
        /// The group that sent the half message.
        producer_group: String = "producerGroup" name,
        /// The message's real topic.
        topic: Option<String> = "topic" name,
        /// The half message's queue offset.
        queue_offset: i64 = "tranStateTableOffset",
        /// The half message's commit log offset.
        commit_log_offset: i64 = "commitLogOffset",
        /// [`COMMIT`](crate::sys_flag::COMMIT), [`ROLLBACK`](crate::sys_flag::ROLLBACK), or 0 for unknown.
        decision: i32 = "commitOrRollback",
        /// Whether this answers a check.
        from_check: bool = "fromTransactionCheck",
        /// The message id.
        message_id: String = "msgId",
        /// From the send's response or the check.
        transaction_id: Option<String> = "transactionId",
        /// The broker that holds the half message.
        broker_name: Option<String> = "bname",
    }

    /// A broker asks what became of a half message. The frame's body is a [`StoredMessage`].
    CheckTransaction: CHECK_TRANSACTION_STATE -> () {
        /// The half message's queue offset, which changes with each check.
        queue_offset: i64 = "tranStateTableOffset",
        /// The half message's commit log offset, which changes with each check.
        commit_log_offset: i64 = "commitLogOffset",
        /// The message id.
        message_id: Option<String> = "msgId",
        /// To be repeated in the answer.
        transaction_id: Option<String> = "transactionId",
        /// The half message's offset id.
        offset_id: Option<String> = "offsetMsgId",
        /// From 5.x; it may be the internal half topic.
        topic: Option<String> = "topic" name,
        /// From 5.x, but not through the proxy.
        broker_name: Option<String> = "bname",
    }

    /// Takes a client out of a group.
    UnregisterClient: UNREGISTER_CLIENT -> () {
        /// The id from the heartbeats.
        client_id: String = "clientID",
        /// The producer group to leave.
        producer_group: Option<String> = "producerGroup" name,
        /// The consumer group to leave.
        consumer_group: Option<String> = "consumerGroup" name,
    }

    /// Asks a name server where a topic lives.
    GetRoute: GET_ROUTEINFO_BY_TOPIC -> TopicRoute {
        /// The topic.
        topic: String = "topic" name,
    }

    /// Asks a name server for all brokers.
    GetClusterInfo: GET_BROKER_CLUSTER_INFO -> ClusterInfo {}

    /// Asks a name server for all topics.
    GetTopicList: GET_ALL_TOPIC_LIST_FROM_NAMESERVER -> TopicList {}

    /// Creates or changes a topic on one master.
    CreateTopic: UPDATE_AND_CREATE_TOPIC -> () {
        /// The topic.
        topic: String = "topic" name,
        /// Always [`AUTO_CREATE_TOPIC`](crate::name::AUTO_CREATE_TOPIC).
        default_topic: String = "defaultTopic",
        /// The number of queues that consumers read.
        read_queues: u32 = "readQueueNums",
        /// The number of queues that producers write.
        write_queues: u32 = "writeQueueNums",
        /// The [`perm`](crate::route::perm) bits.
        perm: i32 = "perm",
        /// Always `SINGLE_TAG`.
        filter_type: String = "topicFilterType",
        /// Bits for unit deployments.
        sys_flag: Option<i32> = "topicSysFlag",
        /// Whether this is an order topic.
        order: bool = "order",
        /// Changes to 5.x attributes, as `+name=value,-name`.
        attributes: Option<String> = "attributes",
    }

    /// Deletes a topic and its queues from one broker.
    DeleteTopicInBroker: DELETE_TOPIC_IN_BROKER -> () {
        /// The topic.
        topic: String = "topic" name,
    }

    /// Deletes a topic's route from one name server.
    DeleteTopicInNameServer: DELETE_TOPIC_IN_NAMESRV -> () {
        /// The topic.
        topic: String = "topic" name,
        /// Only this cluster's part of the route.
        cluster: Option<String> = "clusterName",
    }

    /// Reads a queue. Codes 19, 20 and 21 carry a [`PullResponse`] too.
    PullMessage: PULL_MESSAGE -> PullResponse {
        /// The reader's group.
        consumer_group: String = "consumerGroup" name,
        /// The topic.
        topic: String = "topic" name,
        /// The queue.
        queue_id: u32 = "queueId",
        /// The first position to read.
        queue_offset: i64 = "queueOffset",
        /// The most messages to return.
        max_messages: u32 = "maxMsgNums",
        /// 1 commits `commit_offset`, 2 waits for messages, 4 uses `subscription`.
        sys_flag: i32 = "sysFlag",
        /// The group's progress.
        commit_offset: i64 = "commitOffset",
        /// How long to wait for messages.
        suspend_ms: i64 = "suspendTimeoutMillis",
        /// The version of the subscription in the heartbeats.
        subscription_version: i64 = "subVersion",
        /// The filter; `*` for all.
        subscription: Option<String> = "subscription",
        /// `TAG` or `SQL92`.
        expression_type: Option<String> = "expressionType",
        /// The broker.
        broker_name: Option<String> = "bname",
    }

    /// Where a pull ended. The frame's body holds the [`StoredMessage`]s.
    PullResponse {
        /// Where to pull next.
        next_offset: i64 = "nextBeginOffset",
        /// The queue's first position.
        min_offset: i64 = "minOffset",
        /// The position after the queue's last.
        max_offset: i64 = "maxOffset",
        /// The replica to ask next.
        suggested_broker_id: Option<i64> = "suggestWhichBrokerId",
        /// In a static topic, what to add to each message's queue offset.
        offset_delta: Option<i64> = "offsetDelta",
        /// With code 16, from 5.x: whether the broker (1), the group (2) or the topic (3) is closed
        /// to readers, or broadcasting (4) or this topic (5) to the group.
        forbidden_type: Option<i32> = "forbiddenType",
    }

    /// Asks for a queue's first position.
    GetMinOffset: GET_MIN_OFFSET -> OffsetResponse {
        /// The topic.
        topic: String = "topic" name,
        /// The queue.
        queue_id: u32 = "queueId",
        /// The broker.
        broker_name: Option<String> = "bname",
    }

    /// Asks for the position after a queue's last.
    GetMaxOffset: GET_MAX_OFFSET -> OffsetResponse {
        /// The topic.
        topic: String = "topic" name,
        /// The queue.
        queue_id: u32 = "queueId",
        /// The broker.
        broker_name: Option<String> = "bname",
    }

    /// Asks for a queue's position at a time.
    SearchOffset: SEARCH_OFFSET_BY_TIMESTAMP -> OffsetResponse {
        /// The topic.
        topic: String = "topic" name,
        /// The queue.
        queue_id: u32 = "queueId",
        /// The store time, in epoch milliseconds.
        timestamp: i64 = "timestamp",
        /// `LOWER` or `UPPER`, from 5.x.
        boundary: Option<String> = "boundaryType",
        /// The broker.
        broker_name: Option<String> = "bname",
    }

    /// A position in a queue.
    OffsetResponse {
        /// The position.
        offset: i64 = "offset",
    }

    /// Reads the message at a commit log offset.
    ViewMessage: VIEW_MESSAGE_BY_ID -> Vec<StoredMessage> {
        /// From an [`OffsetId`](crate::OffsetId).
        commit_log_offset: i64 = "offset",
        /// The topic, which 5.x authorises.
        topic: Option<String> = "topic" name,
    }

    /// Finds messages by key or id; code 22 means none.
    QueryMessage: QUERY_MESSAGE -> Vec<StoredMessage> {
        /// The topic.
        topic: String = "topic" name,
        /// A key or a message id.
        key: String = "key",
        /// The most messages to return.
        max_messages: u32 = "maxNum",
        /// The earliest store time, in epoch milliseconds.
        begin_timestamp: i64 = "beginTimestamp",
        /// The latest store time, in epoch milliseconds.
        end_timestamp: i64 = "endTimestamp",
    }

    /// Withdraws a timer message before it is due, from 5.x.
    RecallMessage: RECALL_MESSAGE -> RecallResponse {
        /// The sender's group.
        producer_group: Option<String> = "producerGroup" name,
        /// The topic.
        topic: String = "topic" name,
        /// From the send's response.
        recall_handle: String = "recallHandle",
        /// The broker that the handle names.
        broker_name: Option<String> = "bname",
    }

    /// A recall was stored.
    RecallResponse {
        /// The id of the recalled message.
        message_id: String = "msgId",
    }
}

impl SendResponse {
    /// Reads only where the message was stored, which saves copying the other fields.
    pub fn read_position(frame: &Frame) -> Result<Self, DecodeError> {
        Ok(Self {
            offset_ids: Field::take("msgId", &frame.fields)?,
            queue_id: Field::take("queueId", &frame.fields)?,
            queue_offset: Field::take("queueOffset", &frame.fields)?,
            ..Self::default()
        })
    }
}
