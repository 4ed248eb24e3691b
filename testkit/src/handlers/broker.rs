//! A broker's requests, other than sends and transactions.

use rktmq_protocol::consumer::TopicQueue;
use rktmq_protocol::header::{
    CreateTopic, DeleteTopicInBroker, GetMinOffset, OffsetResponse, QueryMessage, SearchOffset,
    UnregisterClient, ViewMessage,
};
use rktmq_protocol::heartbeat::Heartbeat;
use rktmq_protocol::operator::BrokerStatus;
use rktmq_protocol::topic_config::{GetTopicConfig, TopicConfig, TopicConfigs};
use rktmq_protocol::{
    Frame, Message, Prepared, RequestCode, ResponseCode, SendRequest, StoredMessage, Version, name,
};
use tokio::time::Instant;

use super::send::is_send;
use super::step::{Handled, Step, success};
use crate::state::{Peer, Refusal, Topic, World, as_consumed, no_such_topic};

const MESSAGE_TYPES: [&str; 6] = ["NORMAL", "FIFO", "DELAY", "TRANSACTION", "MIXED", "UNSPECIFIED"];

impl World {
    /// `peer` is a connection to `node`, or to the proxy that forwards the request.
    pub(crate) fn as_broker(&mut self, node: usize, peer: Peer, request: &Frame) -> Handled {
        let master = self.nodes[node].master;
        let serves_pops = node == master && self.nodes[node].is_5x();
        match request.request_code() {
            code if is_send(code) => self.send(node, peer, request),
            RequestCode::END_TRANSACTION => self.end_transaction(node, request, request.parse()?),
            RequestCode::RECALL_MESSAGE if self.nodes[node].is_5x() => self.recall(master, request),
            RequestCode::HEART_BEAT => self.heartbeat(peer, request),
            RequestCode::UNREGISTER_CLIENT => self.unregister_client(peer, request),
            RequestCode::UPDATE_AND_CREATE_TOPIC => self.create_topic(master, request),
            RequestCode::GET_TOPIC_CONFIG if self.nodes[node].is_5x() => {
                let topic = request.parse::<GetTopicConfig>()?.topic;
                let config = self.topic_configs(master).topics.remove(&topic);
                success(request, &config.ok_or_else(|| no_such_topic(&topic))?)
            }
            RequestCode::GET_ALL_TOPIC_CONFIG => success(request, &self.topic_configs(master)),
            RequestCode::DELETE_TOPIC_IN_BROKER => {
                self.delete_topic(master, &request.parse::<DeleteTopicInBroker>()?.topic);
                success(request, &())
            }
            RequestCode::PULL_MESSAGE => {
                self.check_puller(master, request)?;
                self.pull(node, request, request.parse()?)
            }
            RequestCode::LITE_PULL_MESSAGE if self.nodes[node].is_5x() => {
                self.check_puller(master, request)?;
                self.pull(node, request, request.parse()?)
            }
            RequestCode::POP_MESSAGE if serves_pops => self.pop(node, request, true),
            RequestCode::NOTIFICATION if serves_pops => self.watch(node, request, true),
            RequestCode::ACK_MESSAGE if serves_pops => self.ack(node, request),
            RequestCode::BATCH_ACK_MESSAGE if serves_pops => self.ack_all(node, request),
            RequestCode::CHANGE_MESSAGE_INVISIBLETIME if serves_pops => {
                self.hide_again(node, request)
            }
            RequestCode::SET_MESSAGE_REQUEST_MODE if serves_pops => {
                self.set_request_mode(node, request)
            }
            RequestCode::QUERY_ASSIGNMENT if serves_pops => self.assignments(node, request),
            RequestCode::QUERY_CONSUMER_OFFSET => self.query_offset(node, request),
            RequestCode::UPDATE_CONSUMER_OFFSET => self.commit_offset(node, request),
            RequestCode::CONSUMER_SEND_MSG_BACK => self.send_back(node, request),
            RequestCode::GET_CONSUMER_LIST_BY_GROUP => self.members(peer, request),
            RequestCode::GET_CONSUMER_CONNECTION_LIST => self.connections(peer, request),
            RequestCode::LOCK_BATCH_MQ => self.lock_queues(node, request),
            RequestCode::UNLOCK_BATCH_MQ => self.unlock_queues(node, request),
            RequestCode::CHECK_CLIENT_CONFIG => self.check_filter(request),
            RequestCode::QUERY_TOPIC_CONSUME_BY_WHO => self.topic_groups(node, request),
            RequestCode::GET_ALL_SUBSCRIPTIONGROUP_CONFIG => self.all_groups(master, request),
            RequestCode::UPDATE_AND_CREATE_SUBSCRIPTIONGROUP => self.create_group(master, request),
            RequestCode::DELETE_SUBSCRIPTIONGROUP => self.delete_group(master, request),
            RequestCode::GET_ALL_CONSUMER_OFFSET => {
                success(request, &self.nodes[master].offsets.all())
            }
            RequestCode::GET_BROKER_RUNTIME_INFO => {
                let used = self.nodes[node].disk_used.to_string();
                success(
                    request,
                    &BrokerStatus { table: [("commitLogDiskRatio".into(), used)].into() },
                )
            }
            RequestCode::GET_CONSUME_STATS => self.progress(node, request),
            RequestCode::INVOKE_BROKER_TO_RESET_OFFSET => self.invoke_reset(master, request),
            RequestCode::UPDATE_AND_GET_GROUP_FORBIDDEN if self.nodes[node].is_5x() => {
                self.update_group_access(master, request)
            }
            RequestCode::GET_CONSUMER_RUNNING_INFO => self.relay_running_info(node, request),
            RequestCode::CONSUME_MESSAGE_DIRECTLY => self.relay_message(node, request),
            code @ (RequestCode::GET_MIN_OFFSET | RequestCode::GET_MAX_OFFSET) => {
                let GetMinOffset { topic, queue_id, .. } = request.parse()?;
                let (min, max) = self.listed_bounds(master, &topic, queue_id);
                let offset = if code == RequestCode::GET_MIN_OFFSET { min } else { max };
                success(request, &OffsetResponse { offset })
            }
            RequestCode::SEARCH_OFFSET_BY_TIMESTAMP => self.search(master, request),
            RequestCode::QUERY_MESSAGE => self.query(master, request),
            RequestCode::VIEW_MESSAGE_BY_ID => {
                let offset = request.parse::<ViewMessage>()?.commit_log_offset;
                let message = self.log.get(master, offset).ok_or_else(|| {
                    Refusal::system(format!("can not find message by the offset, {offset}"))
                })?;
                success(request, &vec![message.clone()])
            }
            _ => Err(Refusal::unsupported(request)),
        }
    }

    /// A queue's offsets by the broker's ordinary index. A compaction topic is pulled from a log of
    /// its own, which may reach further back.
    pub(crate) fn listed_bounds(&self, master: usize, topic: &str, queue: u32) -> (i64, i64) {
        let (min, max) = self.log.bounds(master, topic, queue);
        let first = self.nodes[master].read_rules.first_listed.get(&(topic.into(), queue));
        (first.map_or(min, |first| min.max(*first)), max)
    }

    /// Groups that a later heartbeat leaves out stay until they are unregistered.
    pub(crate) fn heartbeat(&mut self, peer: Peer, request: &Frame) -> Handled {
        let heartbeat: Heartbeat = request.parse()?;
        // A heartbeat that was held up may outlive its connection.
        if self.link(peer).is_some() {
            for consumer in heartbeat.consumers {
                self.join(peer, request, &heartbeat.client_id, consumer);
            }
        }
        if let Some(link) = self.link(peer) {
            (link.client_id, link.last_heartbeat) = (heartbeat.client_id.clone(), Instant::now());
            let groups = link.producers.len();
            link.producers.extend(heartbeat.producers.into_iter().map(|data| data.group));
            // Only joining a producer group anew opens the way for replies; leaving any closes it.
            if link.producers.len() > groups {
                self.nodes[peer.node].reply_links.insert(heartbeat.client_id, peer.link);
            }
        }
        success(request, &())
    }

    pub(crate) fn unregister_client(&mut self, peer: Peer, request: &Frame) -> Handled {
        let UnregisterClient { client_id, producer_group, consumer_group } = request.parse()?;
        if let Some(group) = consumer_group {
            self.nodes[peer.node].leave_group(peer.link, &group);
        }
        if let Some(link) = self.link(peer)
            && link.producers.remove(&producer_group.unwrap_or_default())
        {
            self.nodes[peer.node].reply_links.remove(&client_id);
        }
        success(request, &())
    }

    pub(crate) fn bad_parameter(&self, node: usize, remark: impl Into<String>) -> Refusal {
        if self.nodes[node].is_5x() {
            return Refusal::new(ResponseCode::INVALID_PARAMETER, remark);
        }
        Refusal::system(remark)
    }

    pub(crate) fn check_topic_name(&self, node: usize, topic: &str) -> Result<(), Refusal> {
        let remark = match topic.len() {
            0..=127 => "contains illegal characters, allowing only ^[%|a-zA-Z0-9_-]+$",
            _ => "is longer than topic max length.",
        };
        name::check_topic(topic)
            .map_err(|_| self.bad_parameter(node, format!("The specified topic {remark}")))
    }

    pub(crate) fn put_topic(&mut self, master: usize, name: &str, topic: Topic) {
        self.nodes[master].topics.insert(name.into(), topic);
        if self.nodes[master].running {
            self.register(master);
        }
    }

    /// Creates a retry or dead letter topic at its first use.
    pub(crate) fn ensure_topic(&mut self, master: usize, name: &str) {
        if !self.nodes[master].topics.contains_key(name) {
            self.put_topic(master, name, Topic::new(1));
        }
    }

    /// Sends a test's message from inside the broker. Panics if it is refused.
    pub(crate) fn put(&mut self, queue: &TopicQueue, message: Message) -> StoredMessage {
        let node = self.master_of(queue);
        let message =
            Prepared::new(message, format!("{:032X}", self.next_number()).as_str().into());
        let to = queue.queue();
        let send = SendRequest::new("testkit", &to, self.now_ms(), [&message]);
        let request = Frame::request(&send.unwrap_or_else(|error| panic!("{error}")));
        let peer = Peer { node, link: 0, address: self.nodes[node].socket };
        if let Err(Refusal(code, remark)) = self.send(node, peer, &request) {
            panic!("the broker refused the message with code {code}: {remark}");
        }
        as_consumed(self.log.newest().expect("the message was stored"))
    }

    /// The route stays until the topic is deleted from the name servers too. A 4.9 broker also keeps
    /// the groups' offsets.
    pub(crate) fn delete_topic(&mut self, master: usize, topic: &str) {
        let node = &mut self.nodes[master];
        node.topics.remove(topic);
        if node.is_5x() {
            node.offsets.delete_topic(topic);
        }
        node.leases.ordered.retain(|place, _| place.topic != topic);
        node.leases.unordered.retain(|id, _| id.place.topic != topic);
        self.log.delete_topic(master, topic);
    }

    fn topic_configs(&self, master: usize) -> TopicConfigs {
        let (node, mut all) = (&self.nodes[master], TopicConfigs::default());
        for (name, topic) in &node.topics {
            let mut config = TopicConfig::new(topic.write_queues);
            (config.read_queues, config.perm) = (topic.read_queues, topic.perm);
            if node.is_5x() {
                let message_type = topic.message_type.clone();
                config.attributes.insert(TopicConfig::MESSAGE_TYPE.into(), message_type);
                if node.send_rules.compacted.contains(name) {
                    config
                        .attributes
                        .insert(TopicConfig::CLEANUP_POLICY.into(), "COMPACTION".into());
                }
            }
            all.topics.insert(name.clone(), config);
        }
        all
    }

    fn create_topic(&mut self, master: usize, request: &Frame) -> Handled {
        let CreateTopic { topic, read_queues, write_queues, perm, attributes, .. } =
            request.parse()?;
        self.check_topic_name(master, &topic)?;
        if name::is_system_topic(&topic) {
            let remark = format!("The topic[{topic}] is conflict with system topic.");
            return Err(self.bad_parameter(master, remark));
        }
        let node = &self.nodes[master];
        let attributes = attributes.filter(|_| node.is_5x()).unwrap_or_default();
        let given = attributes.split(',').find_map(|change| change.strip_prefix("+message.type="));
        let message_type = given.or(node.topics.get(&topic).map(|old| &*old.message_type));
        let message_type = message_type.unwrap_or("NORMAL").to_owned();
        let has_priorities = message_type == "PRIORITY" && node.version >= Version::V5_4_0;
        if !has_priorities && !MESSAGE_TYPES.contains(&&*message_type) {
            return Err(Refusal::system(format!("value is not in set: {MESSAGE_TYPES:?}")));
        }
        self.put_topic(master, &topic, Topic { read_queues, write_queues, perm, message_type });
        success(request, &())
    }

    fn search(&self, master: usize, request: &Frame) -> Handled {
        let SearchOffset { topic, queue_id, timestamp, boundary, .. } = request.parse()?;
        let wants_last = boundary.is_some_and(|boundary| boundary.eq_ignore_ascii_case("upper"));
        let offset = if wants_last && self.nodes[master].is_5x() {
            (self.offset_at(master, &topic, queue_id, timestamp.saturating_add(1)) - 1).max(0)
        } else {
            self.offset_at(master, &topic, queue_id, timestamp)
        };
        success(request, &OffsetResponse { offset })
    }

    /// 5.x gives the first message that was stored at or after the time, and 4.9 the one that is
    /// nearest in time, even an earlier one.
    pub(crate) fn offset_at(&self, master: usize, topic: &str, queue: u32, timestamp: i64) -> i64 {
        let (min, max) = self.log.bounds(master, topic, queue);
        let times = self.log.read(master, topic, queue, min).map(|m| m.store_timestamp);
        if self.nodes[master].is_5x() {
            return min + times.take_while(|&time| time < timestamp).count() as i64;
        }
        times.zip(min..).min_by_key(|(time, _)| time.abs_diff(timestamp)).map_or(max, |m| m.1)
    }

    /// The index keeps a message's time in whole seconds, and gives the newest matches.
    fn query(&self, master: usize, request: &Frame) -> Handled {
        let query: QueryMessage = request.parse()?;
        let records = self.log.since(0).rev().filter(|record| record.master == master);
        let matching = records.map(|record| &record.message).filter(|message| {
            let indexed_at = message.store_timestamp - message.store_timestamp % 1000;
            let first = self.listed_bounds(master, &message.topic, message.queue_id as u32).0;
            message.topic == query.topic
                && message.queue_offset >= first
                && (query.begin_timestamp..=query.end_timestamp).contains(&indexed_at)
                && message.properties().keys().chain([message.id()]).any(|key| key == query.key)
        });
        let mut found: Vec<StoredMessage> =
            matching.take(query.max_messages.min(64) as usize).cloned().collect();
        found.reverse();
        if found.is_empty() {
            let remark = "can not find message, maybe time range not correct";
            return Err(Refusal::new(ResponseCode::QUERY_NOT_FOUND, remark));
        }
        let mut response = request.response(ResponseCode::SUCCESS, &found);
        response.fields.set("indexLastUpdateTimestamp", &self.now_ms().to_string());
        response.fields.set("indexLastUpdatePhyoffset", "0");
        Ok(Step::Answer(response))
    }
}
