//! Everything that the brokers have stored, in the order that it came.

use std::collections::{BTreeMap, VecDeque};
use std::ops::Range;
use std::sync::Arc;

use bytes::Bytes;
use rktmq_protocol::StoredMessage;
use tokio::sync::Notify;

/// The bytes of a stored message besides its body, topic and properties.
const OVERHEAD: usize = 91;
/// Where a record keeps its body's CRC.
const CRC: Range<usize> = 8..12;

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
    /// Wakes the long polls of this queue.
    arrivals: Arc<Notify>,
}

impl Log {
    /// Gives the message its two offsets, and stores a copy.
    pub(crate) fn append(&mut self, master: usize, message: &mut StoredMessage) {
        let key = (master, message.topic.to_string(), message.queue_id);
        let queue = self.queues.entry(key).or_default();
        message.queue_offset = queue.first + queue.log_offsets.len() as i64;
        message.commit_log_offset = self.end;
        queue.log_offsets.push_back(self.end);
        queue.arrivals.notify_waiters();
        self.end += stored_size(message) as i64;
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

    /// Deletes the messages of one queue whose offsets are outside `kept`.
    pub(crate) fn keep(&mut self, master: usize, topic: &str, queue: u32, kept: Range<i64>) {
        let Some(index) = self.queues.get_mut(&(master, topic.into(), queue as i32)) else {
            return;
        };
        let length = index.log_offsets.len() as i64;
        let position = |offset: i64| offset.saturating_sub(index.first).clamp(0, length) as usize;
        let (start, end) = (position(kept.start), position(kept.end));
        let mut deleted: Vec<i64> = index.log_offsets.drain(..start).collect();
        deleted.extend(index.log_offsets.drain(end.saturating_sub(start)..));
        index.first += start as i64;
        self.records.retain(|r| deleted.binary_search(&r.message.commit_log_offset).is_err());
    }

    /// Deletes all messages of one queue, and leaves its index as it is.
    pub(crate) fn delete_records(&mut self, master: usize, topic: &str, queue: u32) {
        self.records.retain(|Record { master: holder, message }| {
            *holder != master || message.topic != topic || message.queue_id != queue as i32
        });
    }

    pub(crate) fn arrivals(&mut self, master: usize, topic: &str, queue: u32) -> Arc<Notify> {
        self.queues.entry((master, topic.into(), queue as i32)).or_default().arrivals.clone()
    }

    pub(crate) fn newest(&self) -> Option<&Record> {
        self.records.back()
    }

    pub(crate) fn delete_topic(&mut self, master: usize, topic: &str) {
        self.records.retain(|record| record.master != master || record.message.topic != topic);
        // Long polls outlive the topic, and wait for their offsets in the next one of that name.
        for ((holder, name, _), index) in &mut self.queues {
            if *holder == master && name == topic {
                index.first = 0;
                index.log_offsets.clear();
            }
        }
    }

    pub(crate) fn start(&self) -> i64 {
        self.records.front().map_or(self.end, |record| record.message.commit_log_offset)
    }

    pub(crate) fn since(&self, offset: i64) -> impl DoubleEndedIterator<Item = &Record> {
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

    /// The log offsets in a queue's index, from position `from` on.
    pub(crate) fn index(
        &self,
        master: usize,
        topic: &str,
        queue: u32,
        from: i64,
    ) -> impl Iterator<Item = i64> {
        let queue = self.queues.get(&(master, topic.into(), queue as i32)).into_iter();
        queue.flat_map(move |queue| {
            let skipped = from.saturating_sub(queue.first).max(0) as usize;
            queue.log_offsets.iter().skip(skipped).copied()
        })
    }

    /// A queue's messages from position `from` on.
    pub(crate) fn read(
        &self,
        master: usize,
        topic: &str,
        queue: u32,
        from: i64,
    ) -> impl Iterator<Item = &StoredMessage> {
        self.index(master, topic, queue, from).filter_map(move |offset| self.get(master, offset))
    }

    /// What a pull gets for an entry of an index. For the expired record at the very start of its
    /// log, a broker reads whatever is first there now.
    pub(crate) fn follow(&self, master: usize, offset: i64) -> Option<&StoredMessage> {
        match offset {
            0 => self.since(0).find(|record| record.master == master).map(|first| &first.message),
            _ => self.get(master, offset),
        }
    }
}

pub(crate) fn stored_size(message: &StoredMessage) -> usize {
    OVERHEAD + message.body.len() + message.topic.len() + message.wire_properties.len()
}

/// A body that cannot be decompressed stays as it is, and its `sys_flag` says so.
pub(crate) fn as_consumed(record: &Record) -> StoredMessage {
    let mut message = record.message.clone();
    let _ = message.decompress(64 << 20);
    message
}

/// Makes the record at the start of `records` fail its CRC check.
pub(crate) fn break_crc(records: &mut [u8]) {
    records[CRC.end - 1] ^= 1;
}
