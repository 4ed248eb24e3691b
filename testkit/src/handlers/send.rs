//! Sends: single messages, batches and replies; delays, timers and their recall.

use std::time::Duration;

use base64::Engine;
use base64::engine::general_purpose::URL_SAFE;
use rktmq_protocol::header::{PushReply, RecallMessage, RecallResponse, SendResponse};
use rktmq_protocol::property::{self, CLUSTER, DELAY, REPLY_TO_CLIENT, TRAN_MSG, UNIQ_KEY};
use rktmq_protocol::route::perm;
use rktmq_protocol::{
    DelayLevel, Frame, Properties, RecallHandle, RequestCode, ResponseCode, SendRequest,
    StoredMessage, Version, batch, name, sys_flag,
};
use tokio::sync::oneshot;

use super::step::{Handled, Step, success};
use crate::state::{CLUSTER_NAME, Chore, Node, Peer, Refusal, Role, Topic, World, no_such_topic};

pub(crate) const HALF_TOPIC: &str = "RMQ_SYS_TRANS_HALF_TOPIC";
pub(crate) const LEVEL_TOPIC: &str = "SCHEDULE_TOPIC_XXXX";
pub(crate) const TIMER_TOPIC: &str = "rmq_sys_wheel_timer";
const MAX_PROPERTY_BYTES: usize = i16::MAX as usize;
const MAX_TIMER_MS: i64 = 3 * 24 * 3600 * 1000;

impl World {
    pub(crate) fn send(&mut self, node: usize, peer: Peer, request: &Frame) -> Handled {
        let send: SendRequest = request.parse()?;
        let Node { send_rules, version, .. } = &self.nodes[node];
        send_rules.authorize(*version, request, &send.topic)?;
        let queue_id = self.admit(node, &send)?;
        let properties = Properties::new(send.properties.as_deref().unwrap_or(""));
        let mut message = StoredMessage::new(&*send.topic, send.body.clone());
        message.queue_id = queue_id;
        message.flag = send.flag;
        message.sys_flag = send.sys_flag;
        message.born_timestamp = send.born_timestamp;
        message.born_host = peer.address;
        message.store_host = self.nodes[node].socket;
        message.reconsume_times = send.reconsume_times.unwrap_or(0);
        message.wire_properties = properties.with(CLUSTER, CLUSTER_NAME).into();
        if send.reply {
            return self.push_reply(node, request, &send, message);
        }
        // The field selects a batch, under any of the request codes.
        let mut response = if send.batch {
            self.store_batch(node, message)?
        } else {
            self.check_retry_limit(node, &mut message, send.max_reconsume_times)?;
            self.store_single(node, message)?
        };
        if self.nodes[node].send_rules.remapping.contains(&*send.topic) {
            response.queue_offset = -1;
        }
        success(request, &response)
    }

    /// Creates the topic if it may, and returns the queue. The topic's write bit is not checked.
    fn admit(&mut self, node: usize, send: &SendRequest) -> Result<i32, Refusal> {
        let name = &*send.topic;
        match (self.nodes[node].role, self.nodes[node].is_5x()) {
            (Role::Slave, true) => {
                let remark = "[REJECTREQUEST]system busy, start flow control for a while";
                return Err(Refusal::new(ResponseCode::SYSTEM_BUSY, remark));
            }
            (Role::Slave, false) => {
                let remark = "service not available now, messages are put to the slave";
                return Err(Refusal::new(ResponseCode::SERVICE_NOT_AVAILABLE, remark));
            }
            _ => self.check_topic_name(node, name)?,
        }
        if name::check_writable_topic(name).is_err() {
            let remark = format!("Sending message to topic[{name}] is forbidden.");
            return Err(Refusal(ResponseCode::NO_PERMISSION, remark));
        }
        let topics = &self.nodes[node].topics;
        if !topics.contains_key(name) {
            let model = topics.get(&*send.default_topic).filter(|t| t.perm & perm::INHERIT != 0);
            let queues = model.map(|model| model.write_queues.min(send.default_queues));
            let queues = queues.or(name.starts_with(name::RETRY_PREFIX).then_some(1));
            self.put_topic(node, name, Topic::new(queues.ok_or_else(|| no_such_topic(name))?));
        }
        let Topic { read_queues, write_queues, .. } = self.nodes[node].topics[name];
        match u32::try_from(send.queue_id) {
            Ok(id) if id < read_queues.max(write_queues) => Ok(send.queue_id),
            Ok(id) => {
                let remark = format!("request queueId[{id}] is illegal, TopicConfig [{name}]");
                Err(self.bad_parameter(node, remark))
            }
            Err(_) => Ok((self.next_number() % u64::from(write_queues.max(1))) as i32),
        }
    }

    /// Sets the message's offsets and store time.
    pub(crate) fn store(&mut self, master: usize, message: &mut StoredMessage) {
        message.store_timestamp = self.now_ms();
        self.log.append(master, message);
        if let Some(bytes) = self.settings.retention {
            self.log.trim(bytes);
            while self.undecided.first().is_some_and(|&offset| offset < self.log.start()) {
                self.undecided.pop_first();
            }
        }
        self.changed.notify_waiters();
    }

    fn store_single(
        &mut self,
        node: usize,
        mut message: StoredMessage,
    ) -> Result<SendResponse, Refusal> {
        let Node { send_rules, version, topics, .. } = &self.nodes[node];
        send_rules.check_keys(*version, &message)?;
        if let Some(priority) =
            priority(message.properties()).filter(|_| *version > Version::V5_3_3)
        {
            message.queue_id = priority.min(topics[&*message.topic].write_queues as i32 - 1);
        }
        let (is_5x, now_ms, queue_id) = (self.nodes[node].is_5x(), self.now_ms(), message.queue_id);
        if is_5x && message.properties().id().is_none() {
            set(&mut message, UNIQ_KEY, &format!("{:032X}", self.next_number()));
        }
        let properties = message.properties();
        let level = properties.get(DELAY).map_or(Ok(0), str::parse::<i32>);
        let level = level.map_err(|_| Refusal::system("java.lang.NumberFormatException"))?.min(18);
        let is_half = is_half(properties);
        let (mut wait, mut recall_handle) = (None, None);
        if is_half {
            message.sys_flag &= !sys_flag::ROLLBACK;
            park(&mut message, HALF_TOPIC, 0);
        }
        // A delay diverts even a half message, which reaches the half topic when it is due.
        if level > 0 {
            wait = DelayLevel(level as u32).default_duration();
            park(&mut message, LEVEL_TOPIC, level - 1);
        } else if is_5x && let Some(due_ms) = timer(message.properties(), now_ms)? {
            let due_ms = (due_ms - 1) / 1000 * 1000;
            wait = Some(Duration::from_millis((due_ms - now_ms).max(0) as u64));
            let (topic, broker) = (&message.topic, &self.nodes[node].name);
            recall_handle = Some(RecallHandle::new(topic, broker, due_ms + 1, message.id()));
            park(&mut message, TIMER_TOPIC, 0);
        }
        let rules = &self.nodes[node].send_rules;
        if message.body.len() > rules.max_message_size
            || message.wire_properties.len() > MAX_PROPERTY_BYTES
            || is_5x && message.body.is_empty()
        {
            return Err(rules.illegal());
        }
        self.store(node, &mut message);
        if let Some(wait) = wait {
            self.schedule(wait, Chore::Deliver(node, message.commit_log_offset));
        } else if is_half {
            self.undecided.insert(message.commit_log_offset);
        }
        Ok(SendResponse {
            offset_ids: message.offset_id().to_string(),
            queue_id,
            queue_offset: message.queue_offset,
            transaction_id: is_5x.then(|| message.id().into()),
            recall_handle: recall_handle.map(|handle| handle.to_string()),
            ..SendResponse::default()
        })
    }

    /// A member's delay or transaction is ignored. Up to 5.3.3 the envelope's properties override
    /// its own; later releases and DLedger drop them.
    fn store_batch(
        &mut self,
        node: usize,
        envelope: StoredMessage,
    ) -> Result<SendResponse, Refusal> {
        let (is_5x, shared) = (self.nodes[node].is_5x(), envelope.properties());
        let (rules, version) = (&self.nodes[node].send_rules, self.nodes[node].version);
        if envelope.topic.starts_with(name::RETRY_PREFIX) {
            let remark = format!("batch request does not support retry group {}", envelope.topic);
            return Err(Refusal(ResponseCode::MESSAGE_ILLEGAL, remark));
        } else if envelope.body.is_empty()
            || envelope.sys_flag & sys_flag::ROLLBACK != 0
            || shared.get(DELAY).is_some_and(|level| level != "0")
        {
            return Err(rules.illegal());
        }
        let members = batch::decode(&envelope.body)?;
        rules.check_batch(version, envelope.body.len(), members.len())?;
        let added = if rules.dledger || version > Version::V5_3_3 { "" } else { shared.as_str() };
        let (mut ids, mut first) = (Vec::new(), None);
        for batch::Member { flag, body, properties } in members {
            self.nodes[node].send_rules.check_leader(version, ids.len())?;
            let separator = if properties.ends_with('\u{2}') { "" } else { "\u{2}" };
            let mut wire_properties = [&properties, separator, added].concat();
            if wire_properties.len() > MAX_PROPERTY_BYTES {
                self.damaged_records += 1;
                wire_properties.clear();
            }
            let mut message = envelope.clone();
            (message.flag, message.body) = (flag, body);
            message.wire_properties = wire_properties.into();
            self.store(node, &mut message);
            ids.push(message.offset_id().to_string());
            first.get_or_insert(message.queue_offset);
        }
        Ok(SendResponse {
            offset_ids: ids.join(","),
            queue_id: envelope.queue_id,
            queue_offset: first.unwrap_or(0),
            transaction_id: shared.id().filter(|_| is_5x).map(Into::into),
            ..SendResponse::default()
        })
    }

    /// The requester is known only from its heartbeats to this very broker.
    fn push_reply(
        &mut self,
        node: usize,
        request: &Frame,
        send: &SendRequest,
        mut message: StoredMessage,
    ) -> Handled {
        if message.wire_properties.len() > MAX_PROPERTY_BYTES {
            return Err(self.nodes[node].send_rules.illegal());
        }
        self.store(node, &mut message);
        let client = message
            .properties()
            .get(REPLY_TO_CLIENT)
            .ok_or_else(|| Refusal::system("reply message properties[REPLY_TO_CLIENT] is null"))?;
        let mut push = Frame::request(&PushReply {
            producer_group: send.producer_group.to_string(),
            topic: message.topic.to_string(),
            sys_flag: send.sys_flag,
            born_timestamp: send.born_timestamp,
            flag: send.flag,
            properties: send.properties.as_deref().unwrap_or("").into(),
            born_host: Some(message.born_host.to_string()),
            store_host: Some(message.store_host.to_string()),
            store_timestamp: Some(message.store_timestamp),
        });
        push.fields.set("defaultTopic", &send.default_topic);
        push.fields.set("defaultTopicQueueNums", &send.default_queues.to_string());
        push.fields.set("queueId", &send.queue_id.to_string());
        push.fields.set("reconsumeTimes", &message.reconsume_times.to_string());
        (push.opaque, push.body) = (self.next_number() as i32, send.body.clone());

        let Node { links, reply_links, .. } = &mut self.nodes[node];
        let found = reply_links.get(client).and_then(|id| Some((id, links.get_mut(id)?)));
        let (&id, link) = found.ok_or_else(|| {
            Refusal::system(format!("push reply message fail, channel of <{client}> not found."))
        })?;
        let (waiter, ack) = oneshot::channel();
        link.pending.retain(|_, waiter| !waiter.is_closed());
        link.pending.insert(push.opaque, waiter);
        self.nodes[node].write(id, push);
        let queue_id = message.queue_id;
        let done = SendResponse { offset_ids: "0".into(), queue_id, ..SendResponse::default() };
        Ok(Step::Pushed(ack, request.response(ResponseCode::SUCCESS, &done)))
    }

    pub(crate) fn deliver_delayed(&mut self, master: usize, offset: i64) {
        if let Some(mut message) = self.log.get(master, offset).map(unpark) {
            self.store(master, &mut message);
        }
    }

    /// Succeeds for any handle that is not yet due, whether or not its message exists.
    pub(crate) fn recall(&mut self, master: usize, request: &Frame) -> Handled {
        let RecallMessage { topic, recall_handle, .. } = request.parse()?;
        let refuse = |code, why: &str| Err(Refusal(code, format!("recall failed, {why}")));
        if !self.settings.recall {
            return refuse(ResponseCode::NO_PERMISSION, "operation is forbidden");
        } else if !self.nodes[master].topics.contains_key(&topic) {
            return refuse(ResponseCode::TOPIC_NOT_EXIST, &format!("the topic[{topic}] not exist"));
        }
        let handle = URL_SAFE.decode(recall_handle).unwrap_or_default();
        let handle = String::from_utf8_lossy(&handle);
        let ["v1", its_topic, broker, due_ms, id] = handle.splitn(5, ' ').collect::<Vec<_>>()[..]
        else {
            return refuse(ResponseCode::ILLEGAL_OPERATION, "recall handle is invalid");
        };
        if its_topic != topic {
            return refuse(ResponseCode::ILLEGAL_OPERATION, "topic not match");
        } else if broker != self.nodes[master].name {
            return refuse(ResponseCode::ILLEGAL_OPERATION, "broker service not available");
        } else if due_ms.parse().unwrap_or(0) <= self.now_ms() {
            return refuse(ResponseCode::ILLEGAL_OPERATION, "timestamp invalid");
        }
        self.agenda.retain(|_, chore| {
            let Chore::Deliver(_, offset) = *chore else { return true };
            self.log.get(master, offset).is_none_or(|m| m.topic != TIMER_TOPIC || m.id() != id)
        });
        success(request, &RecallResponse { message_id: id.into() })
    }
}

pub(crate) fn is_send(code: RequestCode) -> bool {
    matches!(
        code,
        RequestCode::SEND_MESSAGE
            | RequestCode::SEND_MESSAGE_V2
            | RequestCode::SEND_BATCH_MESSAGE
            | RequestCode::SEND_REPLY_MESSAGE
            | RequestCode::SEND_REPLY_MESSAGE_V2
    )
}

pub(crate) fn is_half(properties: Properties) -> bool {
    properties.get(TRAN_MSG).is_some_and(|value| value.eq_ignore_ascii_case("true"))
}

/// When a timer is due, unless there is none or its time is past.
fn timer(properties: Properties, now_ms: i64) -> Result<Option<i64>, Refusal> {
    let forms = [
        (property::TIMER_DELAY_SEC, now_ms, 1000),
        (property::TIMER_DELAY_MS, now_ms, 1),
        (property::TIMER_DELIVER_MS, 0, 1),
    ];
    let due = forms.into_iter().find_map(|(name, from, unit)| {
        let value = properties.get(name)?.parse::<i64>();
        Some(value.map(|value| value.saturating_mul(unit).saturating_add(from)))
    });
    match due.transpose() {
        Ok(due) if due <= Some(now_ms + MAX_TIMER_MS) => Ok(due.filter(|&due| due > now_ms)),
        _ => Err(Refusal(
            ResponseCode::MESSAGE_ILLEGAL,
            format!(
                "timer message illegal, the delay time should not be bigger than the max delay \
                 {MAX_TIMER_MS}ms"
            ),
        )),
    }
}

/// The priority that picks a message's queue. A message of any other type loses it.
fn priority(properties: Properties) -> Option<i32> {
    use property::{SHARDING_KEY, TIMER_DELAY_MS, TIMER_DELAY_SEC, TIMER_DELIVER_MS};
    let priority = properties.get(property::PRIORITY)?.parse().ok()?;
    let types = [TRAN_MSG, DELAY, TIMER_DELAY_SEC, TIMER_DELAY_MS, TIMER_DELIVER_MS, SHARDING_KEY];
    let has_type = types.into_iter().any(|name| properties.get(name).is_some());
    (priority >= 0 && !has_type).then_some(priority)
}

pub(crate) fn set(message: &mut StoredMessage, name: &str, value: &str) {
    message.wire_properties = message.properties().with(name, value).into();
}

/// Moves a message to an internal topic, noting where it belongs.
pub(crate) fn park(message: &mut StoredMessage, topic: &str, queue_id: i32) {
    let real_topic = std::mem::replace(&mut message.topic, topic.into());
    let real_queue = std::mem::replace(&mut message.queue_id, queue_id);
    set(message, "REAL_TOPIC", &real_topic);
    set(message, "REAL_QID", &real_queue.to_string());
}

pub(crate) fn unpark(message: &StoredMessage) -> StoredMessage {
    let properties = message.properties();
    let mut real = message.clone();
    real.topic = properties.get("REAL_TOPIC").unwrap_or("").into();
    real.queue_id = properties.get("REAL_QID").and_then(|id| id.parse().ok()).unwrap_or(0);
    real
}
