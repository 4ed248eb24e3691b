//! A handle on a consumer group.

use std::collections::BTreeMap;
use std::{fmt, io};

use rktmq_protocol::consumer::{GUARDED_HOLDER, TopicQueue};
use rktmq_protocol::heartbeat::Subscription;
use rktmq_protocol::name::{DLQ_PREFIX, RETRY_PREFIX};
use rktmq_protocol::operator::{
    ConsumeDirectly, ConsumeReport, GetMemberOffsets, GetRunningInfo, MemberOffsets, NewOffsets,
    RunningInfo,
};
use rktmq_protocol::pop::Store;
use rktmq_protocol::{Frame, Payload, Queue, ResponseCode, StoredMessage};

use crate::handlers::{LEVEL_TOPIC, members_answer, unpark};
use crate::state::{GroupQueue, GroupTable, Refusal, Role, Shared, World, as_consumed};

/// What the brokers know of one consumer group, and what an operator can do to it.
///
/// Names are those on the wire, with any namespace. Methods that take a queue panic if no master
/// has its broker's name.
///
/// ```
/// use rktmq_testkit::{Cluster, Message, Queue, TopicQueue};
///
/// # #[tokio::main(flavor = "current_thread")]
/// # async fn main() -> std::io::Result<()> {
/// let cluster = Cluster::builder().brokers(1).topic("orders", 1).start().await?;
/// cluster.put(Message::new("orders", "paid"));
/// let group = cluster.group("shipping");
/// assert_eq!(group.lag("orders"), 1);
///
/// group.set_offset(&TopicQueue::new("orders", &Queue::new("broker-a", 0)), 1);
/// group.caught_up("orders").await;
/// # Ok(()) }
/// ```
#[derive(Clone)]
pub struct Group {
    pub(crate) shared: Shared,
    pub(crate) name: String,
}

impl Group {
    /// Creates the group on every master, as `mqadmin updateSubGroup` does. Only a cluster without
    /// [automatic groups](crate::Builder::auto_create_groups) needs this.
    pub fn create(&self) {
        let mut world = self.shared.lock();
        for master in world.with_role(Role::Master) {
            world.nodes[master].groups.insert(self.name.clone());
        }
    }

    /// Its members' ids on the first server that knows any, sorted. A member is a connection, so
    /// an id may be there twice.
    pub fn members(&self) -> Vec<String> {
        let mut ids = self.table(GroupTable::ids);
        ids.sort();
        ids
    }

    /// The group's subscriptions by topic, from the same server as its `members`.
    pub fn subscriptions(&self) -> BTreeMap<String, Subscription> {
        self.table(|table| table.subscriptions.clone())
    }

    /// The offset that is stored for one queue.
    pub fn offset(&self, queue: &TopicQueue) -> Option<i64> {
        let world = self.shared.lock();
        world.stored_offset(world.master_of(queue), &self.place(queue))
    }

    /// The offsets that are stored for a topic's queues.
    pub fn offsets(&self, topic: &str) -> BTreeMap<Queue, i64> {
        let queues = self.shared.lock().read_queues(topic);
        queues.iter().filter_map(|queue| Some((queue.queue(), self.offset(queue)?))).collect()
    }

    /// Stores an offset as an earlier member would have, and tells nobody.
    pub fn set_offset(&self, queue: &TopicQueue, offset: i64) {
        let mut world = self.shared.lock();
        let master = world.master_of(queue);
        world.nodes[master].groups.insert(self.name.clone());
        world.store_offset(master, self.place(queue), offset);
    }

    /// Every offset that a master has stored for the group, oldest first. A cluster with
    /// [retention](crate::Builder::retention) keeps no such list.
    pub fn commits(&self) -> Vec<(TopicQueue, i64)> {
        self.shared.lock().commits.get(&self.name).cloned().unwrap_or_default()
    }

    /// How many of a topic's messages lie at or after the stored offsets. For a group that pops, those
    /// without an ack and those that wait for a retry count too.
    pub fn lag(&self, topic: &str) -> i64 {
        self.lag_in(&self.shared.lock(), topic)
    }

    /// Waits until the [`lag`](Self::lag) is 0: each message is acked or sent back, and committed.
    pub async fn caught_up(&self, topic: &str) {
        self.shared.until(|world| (self.lag_in(world, topic) == 0).then_some(())).await;
    }

    /// The client that holds a queue's lock under this group's name, unless it has expired.
    pub fn lock_holder(&self, queue: &TopicQueue) -> Option<String> {
        let world = self.shared.lock();
        let holder = world.nodes[world.master_of(queue)].locks.holder(&self.name, queue)?;
        Some(holder.strip_suffix(GUARDED_HOLDER).unwrap_or(holder).into())
    }

    /// The copies that were stored for a retry, oldest first, whether or not they are due.
    pub fn retries(&self) -> Vec<StoredMessage> {
        let (topic, world) = (format!("{RETRY_PREFIX}{}", self.name), self.shared.lock());
        let mut copies = Vec::new();
        for record in world.log.since(0) {
            let message = &record.message;
            // A delayed copy is stored twice, and counts where it waits.
            let was_delayed = message.properties().get("REAL_TOPIC") == Some(&topic);
            if was_delayed && message.topic == LEVEL_TOPIC {
                copies.push(unpark(&as_consumed(record)));
            } else if !was_delayed && message.topic == topic {
                copies.push(as_consumed(record));
            }
        }
        copies
    }

    /// Its dead letters, oldest first.
    pub fn dead_letters(&self) -> Vec<StoredMessage> {
        let (topic, world) = (format!("{DLQ_PREFIX}{}", self.name), self.shared.lock());
        world.log.since(0).filter(|record| record.message.topic == topic).map(as_consumed).collect()
    }

    /// Moves the group to a store time in epoch milliseconds, or to the end if `to_ms` is -1, as
    /// `mqadmin resetOffsetByTime` does. A 4.9 broker tells the members and stores nothing. A 5.x
    /// broker stores the offsets, and reports the reset in its answer to the next pull of each
    /// queue.
    pub fn reset(&self, topic: &str, to_ms: i64) {
        let mut world = self.shared.lock();
        for master in world.with_role(Role::Master) {
            let mut new = NewOffsets::default();
            for queue in world.nodes[master].read_queues(topic) {
                let offset = world.offset_for_reset(master, topic, queue.queue_id, to_ms);
                new.offsets.insert(queue, offset);
            }
            world.reset(master, &self.name, topic, to_ms, &new);
        }
    }

    /// As [`reset`](Self::reset), for one queue and to an offset.
    pub fn reset_queue(&self, queue: &TopicQueue, offset: i64) {
        let mut world = self.shared.lock();
        let master = world.master_of(queue);
        let new = NewOffsets { offsets: [(queue.clone(), offset)].into() };
        world.reset(master, &self.name, &queue.topic, 0, &new);
    }

    /// Asks a member what it is doing, as `mqadmin consumerStatus` does. Fails if no master knows
    /// the member, if it refuses, or if it takes over 10 s.
    pub async fn running_info(&self, client_id: &str) -> io::Result<RunningInfo> {
        let (consumer_group, stacks) = (self.name.clone(), false);
        let request = GetRunningInfo { consumer_group, client_id: client_id.into(), stacks };
        self.ask(client_id, Frame::request(&request)).await
    }

    /// Asks a member for its offsets in a topic. Fails in the same cases as
    /// [`running_info`](Self::running_info).
    pub async fn member_offsets(&self, client_id: &str, topic: &str) -> io::Result<MemberOffsets> {
        let request = GetMemberOffsets { topic: topic.into(), consumer_group: self.name.clone() };
        self.ask(client_id, Frame::request(&request)).await
    }

    /// Has a member handle a stored message again, as `mqadmin queryMsgById` does with a group.
    /// Fails in the same cases as [`running_info`](Self::running_info).
    pub async fn consume_directly(
        &self,
        client_id: &str,
        message: &StoredMessage,
    ) -> io::Result<ConsumeReport> {
        let broker_name = {
            let world = self.shared.lock();
            let holder = world.nodes.iter().find(|node| node.socket == message.store_host);
            holder.map(|node| node.name.clone())
        };
        let mut frame = Frame::request(&ConsumeDirectly {
            consumer_group: self.name.clone(),
            client_id: Some(client_id.into()),
            offset_id: Some(message.offset_id().to_string()),
            broker_name,
            topic: Some(message.topic.to_string()),
        });
        vec![message.clone()].write(&mut frame);
        self.ask(client_id, frame).await
    }

    async fn ask<P: Payload>(&self, client_id: &str, request: Frame) -> io::Result<P> {
        let waiting = {
            let mut world = self.shared.lock();
            let mut masters = world.with_role(Role::Master).into_iter();
            masters.find_map(|node| {
                world.ask_member(node, &self.name, client_id, request.clone()).ok()
            })
        };
        let waiting = waiting.ok_or_else(|| {
            io::Error::other(format!("no master lists {client_id} in the group {}", self.name))
        })?;
        let answer = members_answer(waiting).await;
        let answer = answer.map_err(|Refusal(_, remark)| io::Error::other(remark))?;
        if answer.response_code() != ResponseCode::SUCCESS {
            let (code, remark) = (answer.response_code(), answer.remark);
            return Err(io::Error::other(format!("the member answered {code}: {remark}")));
        }
        answer.parse().map_err(io::Error::other)
    }

    fn lag_in(&self, world: &World, topic: &str) -> i64 {
        let hidden = world.nodes.iter().map(|node| node.leases.hidden(&self.name, topic));
        let mut lag = hidden.sum::<usize>() as i64;
        let retries = world.read_queues(&Store::RetryV1.topic(&self.name, topic));
        for queue in world.read_queues(topic).into_iter().chain(retries) {
            let master = world.master_of(&queue);
            let (min, max) = world.log.bounds(master, &queue.topic, queue.queue_id);
            let offset = world.stored_offset(master, &self.place(&queue)).unwrap_or(min);
            lag += max - offset.clamp(min, max);
        }
        lag
    }

    fn table<T: Default>(&self, read: impl FnOnce(&GroupTable) -> T) -> T {
        let world = self.shared.lock();
        let table = world.nodes.iter().find_map(|node| node.membership.group(&self.name));
        table.map(read).unwrap_or_default()
    }

    fn place(&self, queue: &TopicQueue) -> GroupQueue {
        GroupQueue::new(&self.name, &queue.topic, queue.queue_id)
    }
}

impl fmt::Debug for Group {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Group").field(&self.name).finish()
    }
}
