//! Retries and dead letters.

use rktmq_protocol::consumer::SendBack;
use rktmq_protocol::name::{DLQ_PREFIX, RETRY_PREFIX};
use rktmq_protocol::property::{DELAY, ORIGIN_MESSAGE_ID, RETRY_TOPIC};
use rktmq_protocol::{DelayLevel, Frame, StoredMessage};

use super::send::{LEVEL_TOPIC, park, set};
use super::step::{Handled, success};
use crate::state::{Chore, Refusal, Role, World};

/// A group's limit, for requests that name none.
const DEFAULT_MAX_RETRIES: i32 = 16;
/// The level of a first retry, 10 s. Each further one is a level higher.
const FIRST_LEVEL: i32 = 3;
const LAST_LEVEL: i32 = 18;

impl World {
    /// Copies whatever lies at the offset, without a look at its topic or its id.
    pub(crate) fn send_back(&mut self, node: usize, request: &Frame) -> Handled {
        let back: SendBack = request.parse()?;
        if self.nodes[node].role == Role::Slave {
            return Err(Refusal::system("no master available along with this broker"));
        }
        let (group, offset) = (&back.consumer_group, back.commit_log_offset);
        self.find_or_create_group(node, group)?;
        let retry_topic = format!("{RETRY_PREFIX}{group}");
        self.ensure_topic(node, &retry_topic);
        let failed = self.log.get(node, offset).cloned();
        let failed = failed
            .ok_or_else(|| Refusal::system(format!("look message by offset failed, {offset}")))?;

        let mut copy = failed.clone();
        if failed.properties().get(RETRY_TOPIC).is_none() {
            set(&mut copy, RETRY_TOPIC, &failed.topic);
        }
        if failed.properties().get(ORIGIN_MESSAGE_ID).is_none() {
            set(&mut copy, ORIGIN_MESSAGE_ID, &failed.offset_id().to_string());
        }
        set(&mut copy, "WAIT", "false");
        (copy.topic, copy.queue_id) = (retry_topic.into(), 0);
        copy.reconsume_times = failed.reconsume_times.saturating_add(1);

        let limit = back.max_retries.unwrap_or(DEFAULT_MAX_RETRIES);
        if failed.reconsume_times >= limit || back.delay_level < 0 {
            self.make_dead_letter(node, group, &mut copy);
            self.store(node, &mut copy);
            return success(request, &());
        }
        let level = match back.delay_level {
            0 => FIRST_LEVEL.saturating_add(failed.reconsume_times),
            chosen => chosen,
        };
        let level = level.clamp(1, LAST_LEVEL);
        set(&mut copy, DELAY, &level.to_string());
        park(&mut copy, LEVEL_TOPIC, level - 1);
        self.store(node, &mut copy);
        let wait = DelayLevel(level as u32).default_duration().unwrap_or_default();
        self.schedule(wait, Chore::Deliver(node, copy.commit_log_offset));
        success(request, &())
    }

    /// A plain send to a retry topic becomes a dead letter at its limit. On 5.x it also does
    /// whenever the group holds a lock on this broker.
    pub(crate) fn check_retry_limit(
        &mut self,
        master: usize,
        message: &mut StoredMessage,
        limit: Option<i32>,
    ) -> Result<(), Refusal> {
        let Some(group) = message.topic.strip_prefix(RETRY_PREFIX).map(String::from) else {
            return Ok(());
        };
        self.find_or_create_group(master, &group)?;
        let (node, limit) = (&self.nodes[master], limit.unwrap_or(DEFAULT_MAX_RETRIES));
        let is_dead = if node.is_5x() {
            message.reconsume_times > limit || node.locks.any_held(&group)
        } else {
            message.reconsume_times >= limit
        };
        if is_dead {
            self.make_dead_letter(master, &group, message);
        }
        Ok(())
    }

    fn make_dead_letter(&mut self, master: usize, group: &str, message: &mut StoredMessage) {
        let topic = format!("{DLQ_PREFIX}{group}");
        self.ensure_topic(master, &topic);
        (message.topic, message.queue_id) = (topic.into(), 0);
        set(message, DELAY, "0");
    }
}
