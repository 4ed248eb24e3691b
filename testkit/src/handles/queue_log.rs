//! A handle on the messages of one queue.

use std::fmt;

use rktmq_protocol::consumer::TopicQueue;
use rktmq_protocol::{Message, StoredMessage};

use crate::state::Shared;

/// One queue's stored messages, for staging what a consumer finds there.
///
/// ```
/// use rktmq_testkit::{Cluster, Message};
///
/// # #[tokio::main(flavor = "current_thread")]
/// # async fn main() -> std::io::Result<()> {
/// let cluster = Cluster::builder().topic("orders", 4).start().await?;
/// let queue = cluster.queues("orders").remove(0);
/// for body in ["a", "b", "c"] {
///     queue.put(Message::new("orders", body));
/// }
/// queue.expire_before(2);
/// assert_eq!(queue.bounds(), (2, 3));
/// # Ok(()) }
/// ```
#[derive(Clone)]
pub struct QueueLog {
    pub(crate) shared: Shared,
    pub(crate) master: usize,
    pub(crate) name: TopicQueue,
}

impl QueueLog {
    /// Its topic, broker and number.
    pub fn name(&self) -> &TopicQueue {
        &self.name
    }

    /// Its first offset, and the one after its last.
    pub fn bounds(&self) -> (i64, i64) {
        self.shared.lock().log.bounds(self.master, &self.name.topic, self.name.queue_id)
    }

    /// As [`Cluster::put`](crate::Cluster::put), into this queue.
    ///
    /// # Panics
    /// If the message is for another topic, or if a broker would refuse it.
    pub fn put(&self, message: Message) -> StoredMessage {
        assert_eq!(message.topic(), self.name.topic, "the message is for another topic");
        self.shared.lock().put(&self.name, message)
    }

    /// Stores a record unchecked, such as one without an id or with a broken compressed body.
    /// It gets this queue's topic and number, its offsets and its store time.
    pub fn put_stored(&self, mut message: StoredMessage) -> StoredMessage {
        let mut world = self.shared.lock();
        message.topic = self.name.topic.as_str().into();
        message.queue_id = self.name.queue_id as i32;
        message.store_host = world.nodes[self.master].socket;
        world.store(self.master, &mut message);
        message
    }

    /// Deletes the messages before `offset`, as a broker does when they are old. If that is all of
    /// them, a 4.9 broker goes on reporting the queue's old first offset.
    pub fn expire_before(&self, offset: i64) {
        let TopicQueue { topic, queue_id, .. } = &self.name;
        let is_all = offset >= self.bounds().1;
        let mut world = self.shared.lock();
        if is_all && !world.nodes[self.master].is_5x() {
            world.log.delete_records(self.master, topic, *queue_id);
        } else {
            world.log.keep(self.master, topic, *queue_id, offset..i64::MAX);
        }
    }

    /// Deletes the messages from `offset` on, as happens when a crash loses the end of the log. New
    /// messages then take their offsets.
    pub fn truncate(&self, offset: i64) {
        let TopicQueue { topic, queue_id, .. } = &self.name;
        self.shared.lock().log.keep(self.master, topic, *queue_id, 0..offset);
    }

    /// Makes the record at `offset` fail its CRC check in every pull from the master. If the broker
    /// copies the record, the copy is undamaged.
    ///
    /// # Panics
    /// If there is no such record.
    pub fn damage(&self, offset: i64) {
        let mut world = self.shared.lock();
        let found =
            world.log.read(self.master, &self.name.topic, self.name.queue_id, offset).next();
        let found = found.filter(|message| message.queue_offset == offset);
        let log_offset = found.expect("the queue has this offset").commit_log_offset;
        world.nodes[self.master].read_rules.damaged.insert(log_offset);
    }
}

impl fmt::Debug for QueueLog {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(&self.name, f)
    }
}
