//! Everything that the brokers have stored, in the order that it came.

use std::collections::{BTreeMap, VecDeque};

use bytes::Bytes;
use rktmq_protocol::StoredMessage;

/// The bytes of a stored message besides its body, topic and properties.
const OVERHEAD: usize = 91;

/// One commit log for all brokers, so that an offset names a record in the whole cluster.
#[derive(Default)]
pub(crate) struct Log {
    records: VecDeque<Record>,
    queues: BTreeMap<(usize, String, i32), QueueIndex>,
    end: i64,
}

pub(crate) struct Record {
    pub(crate) master: usize,
    pub(crate) message: StoredMessage,
}

#[derive(Default)]
struct QueueIndex {
    first: i64,
    log_offsets: VecDeque<i64>,
}

impl Log {
    /// Gives the message its two offsets, and stores a copy.
    pub(crate) fn append(&mut self, master: usize, message: &mut StoredMessage) {
        let key = (master, message.topic.to_string(), message.queue_id);
        let queue = self.queues.entry(key).or_default();
        message.queue_offset = queue.first + queue.log_offsets.len() as i64;
        message.commit_log_offset = self.end;
        queue.log_offsets.push_back(self.end);
        let text = message.topic.len() + message.wire_properties.len();
        self.end += (OVERHEAD + message.body.len() + text) as i64;
        // A slice would keep a connection's whole read buffer alive.
        let mut copy = message.clone();
        copy.body = Bytes::copy_from_slice(&message.body);
        self.records.push_back(Record { master, message: copy });
    }

    /// Drops the oldest records until at most `bytes` are left, or only the newest record.
    pub(crate) fn trim(&mut self, bytes: usize) {
        while self.records.len() > 1 && (self.end - self.start()) as usize > bytes {
            let Record { master, message } = self.records.pop_front().expect("there are two");
            let queue =
                self.queues.entry((master, message.topic.into(), message.queue_id)).or_default();
            if queue.log_offsets.pop_front_if(|at| *at == message.commit_log_offset).is_some() {
                queue.first += 1;
            }
        }
    }

    pub(crate) fn delete_topic(&mut self, master: usize, topic: &str) {
        self.records.retain(|record| record.master != master || record.message.topic != topic);
        self.queues.retain(|key, _| key.0 != master || key.1 != topic);
    }

    pub(crate) fn start(&self) -> i64 {
        self.records.front().map_or(self.end, |record| record.message.commit_log_offset)
    }

    pub(crate) fn since(&self, offset: i64) -> impl Iterator<Item = &Record> {
        let before = |record: &Record| record.message.commit_log_offset < offset;
        self.records.range(self.records.partition_point(before)..)
    }

    pub(crate) fn get(&self, master: usize, offset: i64) -> Option<&StoredMessage> {
        let Record { master: holder, message } = self.since(offset).next()?;
        (*holder == master && message.commit_log_offset == offset).then_some(message)
    }

    /// A queue's first position, and the one after its last.
    pub(crate) fn bounds(&self, master: usize, topic: &str, queue: u32) -> (i64, i64) {
        let queue = self.queues.get(&(master, topic.into(), queue as i32));
        queue.map_or((0, 0), |queue| (queue.first, queue.first + queue.log_offsets.len() as i64))
    }

    /// A queue's messages from position `from` on.
    pub(crate) fn read(
        &self,
        master: usize,
        topic: &str,
        queue: u32,
        from: i64,
    ) -> impl Iterator<Item = &StoredMessage> {
        let queue = self.queues.get(&(master, topic.into(), queue as i32)).into_iter();
        let offsets = queue.flat_map(move |queue| {
            queue.log_offsets.iter().skip(from.saturating_sub(queue.first).max(0) as usize)
        });
        offsets.filter_map(move |&offset| self.get(master, offset))
    }
}
