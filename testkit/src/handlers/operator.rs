//! Operators' requests: resets, and questions that a broker relays to a member.

use std::time::Duration;

use rktmq_protocol::consumer::{CreateGroup, DeleteGroup};
use rktmq_protocol::operator::{
    ConsumeDirectly, GetRunningInfo, GroupAccess, InvokeReset, NewOffsets, ResetOffsets,
    UpdateGroupAccess,
};
use rktmq_protocol::{Frame, OffsetId, Payload, ResponseCode};
use tokio::sync::oneshot;
use tokio::time::timeout;

use super::step::{Handled, Step, success};
use crate::state::{GroupQueue, Refusal, World, no_such_topic};

/// How long a broker waits for a member's answer.
const RELAY_TIMEOUT: Duration = Duration::from_secs(10);

impl World {
    pub(crate) fn invoke_reset(&mut self, master: usize, request: &Frame) -> Handled {
        let reset: InvokeReset = request.parse()?;
        let (topic, group, is_5x) =
            (&reset.topic, &reset.consumer_group, self.nodes[master].is_5x());
        if !self.nodes[master].topics.contains_key(topic) {
            return Err(no_such_topic(topic));
        } else if is_5x && !self.has_group(master, group) {
            let remark = format!("Group {group} does not exist");
            return Err(Refusal(ResponseCode::SUBSCRIPTION_GROUP_NOT_EXIST, remark));
        }
        let only_queue = reset.queue_id.and_then(|id| u32::try_from(id).ok()).filter(|_| is_5x);
        let mut new = NewOffsets::default();
        let config = &self.nodes[master].topics[topic];
        // 4.9 leaves out the queues that are only read.
        for id in 0..if is_5x { config.read_queues } else { config.write_queues } {
            let queue = self.nodes[master].topic_queue(topic, id);
            let mut offset = match (only_queue, reset.offset) {
                (Some(only), _) if only != id => continue,
                (Some(_), Some(offset)) if offset >= 0 => offset,
                _ => self.offset_for_reset(master, topic, id, reset.timestamp),
            };
            let (min, max) = self.listed_bounds(master, topic, id);
            if is_5x && !(min..=max + 1).contains(&offset) {
                return Err(Refusal::system(format!(
                    "Target offset {offset} not in consume queue range [{min}-{max}]"
                )));
            } else if !is_5x {
                let stored = self.stored_offset(master, &GroupQueue::new(group, topic, id));
                let stored = stored.ok_or_else(|| {
                    Refusal::system(format!("THe consumer group <{group}> not exist"))
                })?;
                offset = if reset.force { offset } else { offset.min(stored) };
            }
            new.offsets.insert(queue, offset);
        }
        if !is_5x && self.nodes[master].membership.group(group).is_none() {
            let remark = format!("Consumer not online, so can not reset offset, Group: {group}");
            return Err(Refusal(ResponseCode::CONSUMER_NOT_ONLINE, remark));
        }
        self.reset(master, group, topic, reset.timestamp, &new);
        success(request, &new)
    }

    pub(crate) fn update_group_access(&mut self, master: usize, request: &Frame) -> Handled {
        let UpdateGroupAccess { consumer_group, topic, readable } = request.parse()?;
        let forbidden = &mut self.nodes[master].read_rules.forbidden;
        let pair = (consumer_group, topic);
        match readable {
            Some(true) => drop(forbidden.remove(&pair)),
            Some(false) => drop(forbidden.insert(pair.clone())),
            None => {}
        }
        success(request, &GroupAccess { readable: !forbidden.contains(&pair) })
    }

    pub(crate) fn create_group(&mut self, master: usize, request: &Frame) -> Handled {
        let group = request.parse::<CreateGroup>()?.consumer_group;
        self.nodes[master].read_rules.disabled.remove(&group);
        self.nodes[master].groups.insert(group);
        success(request, &())
    }

    pub(crate) fn delete_group(&mut self, master: usize, request: &Frame) -> Handled {
        let DeleteGroup { consumer_group, remove_offsets, clean_offsets } = request.parse()?;
        let node = &mut self.nodes[master];
        node.groups.remove(&consumer_group);
        let with_offsets = if node.is_5x() { clean_offsets } else { remove_offsets };
        if with_offsets {
            node.offsets.delete_group(&consumer_group);
        }
        success(request, &())
    }

    /// The time -1 stands for the queue's end.
    pub(crate) fn offset_for_reset(&self, master: usize, topic: &str, queue: u32, ms: i64) -> i64 {
        match ms {
            -1 => self.log.bounds(master, topic, queue).1,
            _ => self.offset_at(master, topic, queue, ms),
        }
    }

    /// 5.x stores the offsets and tells each queue's next pull. 4.9 stores nothing and tells the
    /// members; if there are none, `mqadmin` commits the offsets itself.
    pub(crate) fn reset(
        &mut self,
        master: usize,
        group: &str,
        topic: &str,
        timestamp: i64,
        new: &NewOffsets,
    ) {
        let node = &self.nodes[master];
        if let Some(table) = node.membership.group(group).filter(|_| !node.is_5x()) {
            let header =
                ResetOffsets { topic: topic.into(), consumer_group: group.into(), timestamp };
            let mut frame = Frame::request(&header).oneway();
            new.write(&mut frame);
            for &link in table.members.keys() {
                node.write(link, frame.clone());
            }
            return;
        }
        for (queue, &offset) in &new.offsets {
            let place = GroupQueue::new(group, topic, queue.queue_id);
            if self.nodes[master].is_5x() {
                self.nodes[master].offsets.begin_reset(place.clone(), offset);
            }
            self.store_offset(master, place, offset);
        }
    }

    pub(crate) fn relay_running_info(&mut self, node: usize, request: &Frame) -> Handled {
        let GetRunningInfo { consumer_group, client_id, .. } = request.parse()?;
        Ok(Step::Relayed(self.ask_member(node, &consumer_group, &client_id, request.clone())?))
    }

    pub(crate) fn relay_message(&mut self, node: usize, request: &Frame) -> Handled {
        let direct: ConsumeDirectly = request.parse()?;
        let id = direct.offset_id.as_deref().and_then(|id| id.parse::<OffsetId>().ok());
        let message = id.and_then(|id| self.log.get(self.nodes[node].master, id.commit_log_offset));
        let message = message.ok_or_else(|| Refusal::system("can not find the message"))?;
        // Fields that the broker does not know are passed on too.
        let mut frame = request.clone();
        frame.fields.set("brokerName", &self.nodes[node].name);
        vec![message.clone()].write(&mut frame);
        let client_id = direct.client_id.unwrap_or_default();
        Ok(Step::Relayed(self.ask_member(node, &direct.consumer_group, &client_id, frame)?))
    }

    pub(crate) fn ask_member(
        &mut self,
        node: usize,
        group: &str,
        client_id: &str,
        mut request: Frame,
    ) -> Result<oneshot::Receiver<Frame>, Refusal> {
        request.opaque = self.next_number() as i32;
        let node = &mut self.nodes[node];
        let id = node.membership.group(group).and_then(|table| table.link_of(client_id));
        let Some((id, link)) = id.and_then(|id| Some((id, node.links.get_mut(&id)?))) else {
            return Err(Refusal::system(format!(
                "The Consumer <{group}> <{client_id}> not online"
            )));
        };
        let (waiter, answer) = oneshot::channel();
        link.pending.retain(|_, waiter| !waiter.is_closed());
        link.pending.insert(request.opaque, waiter);
        node.write(id, request);
        Ok(answer)
    }
}

pub(crate) async fn members_answer(answer: oneshot::Receiver<Frame>) -> Result<Frame, Refusal> {
    match timeout(RELAY_TIMEOUT, answer).await {
        Ok(Ok(answer)) => Ok(answer),
        Ok(Err(_)) => Err(Refusal::system("the consumer's connection closed")),
        Err(_) => Err(Refusal::new(ResponseCode::CONSUME_MSG_TIMEOUT, "the consumer timed out")),
    }
}
