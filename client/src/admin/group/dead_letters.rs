//! Which of a group's dead letters still wait for a redrive.
//!
//! Dead letters cannot be deleted. So the progress of redrives is stored as offsets of the dead
//! letter topic, under the group of the operators' tools, and partly for queues that do not exist:
//!
//! | Offset | Meaning |
//! |---|---|
//! | The queue's own | Every letter before it has been given back. |
//! | The *mark* | How far those letters reach in the broker's log. A 4.9 broker keeps a deleted topic's offsets, and the letters of a later topic of that name all lie beyond the mark. |
//! | The *slots* | Each holds the commit log offset, plus 1, of a letter that was given back ahead of its turn. The first empty slot ends the list. A slot is used again once its letter has been passed. |

use std::collections::BTreeSet;
use std::ops::Range;

use rktmq_protocol::name::DLQ_PREFIX;
use rktmq_protocol::{DamagedRecord, Queue, StoredMessage};

use super::servers::stored_offset;
use crate::admin::listing::Listing;
use crate::admin::read::Reader;
use crate::error::{Error, ErrorKind};
use crate::link::namespace::READER_GROUP;
use crate::link::{Link, Replica};

/// A queue's mark is stored under a number that is higher by this much.
const MARK_QUEUES: u32 = 1 << 20;
/// Its slots begin at twice that, this far apart. Brokers give the topic one queue.
const SLOT_STEP: u32 = 1 << 10;

pub(crate) fn topic_of(group: &str) -> String {
    format!("{DLQ_PREFIX}{group}")
}

/// One queue of a dead letter topic.
pub(crate) struct Pending<'a> {
    link: &'a Link,
    topic: &'a str,
    pub(crate) queue: Queue,
    /// The letters that no redrive has passed, including those in `slots`.
    pub(crate) offsets: Range<i64>,
    /// Their values, or `None` for one that can be used again.
    slots: Vec<Option<i64>>,
}

impl<'a> Pending<'a> {
    /// All queues of the topic, which brokers create for the first dead letter.
    pub(crate) async fn all(link: &'a Link, topic: &'a str) -> Result<Vec<Self>, Error> {
        let queues: Vec<Queue> = match Reader(link).readable_queues(topic).await {
            Err(error) if error.kind() == ErrorKind::TopicNotFound => Vec::new(),
            listed => listed?.complete()?,
        };
        let reads = queues.into_iter().map(|queue| Self::read(link, topic, queue));
        Listing::gather(reads.collect()).await.complete()
    }

    pub(super) async fn read(link: &'a Link, topic: &'a str, queue: Queue) -> Result<Self, Error> {
        let mut pending = Self { link, topic, queue, offsets: 0..0, slots: Vec::new() };
        let done = pending.stored(0).await?.unwrap_or(0);
        pending.offsets = Reader(link).bounds(topic, &pending.queue).await?;
        if pending.offsets.start < done && done <= pending.offsets.end {
            // The first release stored no mark, and its progress is believed.
            let mark = pending.stored(MARK_QUEUES).await?;
            if mark.is_none() || pending.log_offset_at(done - 1).await? < mark {
                pending.offsets.start = done;
            }
        }
        pending.read_slots().await?;
        Ok(pending)
    }

    async fn read_slots(&mut self) -> Result<(), Error> {
        while let Some(value) = self.stored(slot_number(self.slots.len())).await? {
            self.slots.push(Some(value));
        }
        if !self.slots.is_empty() {
            let first = match self.offsets.is_empty() {
                true => i64::MAX,
                false => self.log_offset_at(self.offsets.start).await?.unwrap_or(0),
            };
            for slot in &mut self.slots {
                slot.take_if(|value| *value <= first);
            }
        }
        Ok(())
    }

    /// How many letters wait.
    pub(crate) fn count(&self) -> i64 {
        (self.offsets.end - self.offsets.start - self.slots.iter().flatten().count() as i64).max(0)
    }

    /// The commit log offsets of the letters among `offsets` that have been given back.
    pub(crate) fn given_back(&self) -> BTreeSet<i64> {
        self.slots.iter().flatten().map(|value| value - 1).collect()
    }

    /// Stores that all letters up to this one are dealt with. A damaged one has no `log_offset`.
    pub(super) async fn pass(
        &self,
        at: &Replica,
        offset: i64,
        log_offset: Option<i64>,
    ) -> Result<(), Error> {
        // The mark goes first, so that a run which ends between the two only repeats.
        if let Some(log_offset) = log_offset {
            self.store(at, MARK_QUEUES, log_offset.saturating_add(1)).await?;
        }
        self.store(at, 0, offset + 1).await
    }

    /// Stores that a later letter has been given back.
    pub(super) async fn pick(&mut self, at: &Replica, log_offset: i64) -> Result<(), Error> {
        let slot = self.slots.iter().position(Option::is_none).unwrap_or_else(|| {
            self.slots.push(None);
            self.slots.len() - 1
        });
        let value = log_offset.saturating_add(1);
        self.slots[slot] = Some(value);
        self.store(at, slot_number(slot), value).await
    }

    /// A 4.9 broker says 0 for an offset that it does not have.
    async fn stored(&self, number: u32) -> Result<Option<i64>, Error> {
        let queue = Queue::new(self.queue.broker.clone(), self.queue.id.saturating_add(number));
        let offset = stored_offset(self.link, READER_GROUP, self.topic, &queue).await?;
        Ok(offset.filter(|offset| *offset > 0))
    }

    async fn store(&self, at: &Replica, number: u32, value: i64) -> Result<(), Error> {
        let id = self.queue.id.saturating_add(number);
        self.link.queue(at.clone(), READER_GROUP, self.topic, id).commit(value).await
    }

    async fn log_offset_at(&self, offset: i64) -> Result<Option<i64>, Error> {
        let (_, mut records) =
            Reader(self.link).records(self.topic, &self.queue, offset, 1).await?;
        Ok(records.next().and_then(|record| log_offset(record).ok()))
    }
}

fn slot_number(slot: usize) -> u32 {
    (slot as u32).saturating_mul(SLOT_STEP).saturating_add(2 * MARK_QUEUES)
}

pub(super) fn log_offset(
    record: Result<StoredMessage, DamagedRecord>,
) -> Result<i64, DamagedRecord> {
    record.map(|it| it.commit_log_offset).or_else(|it| it.commit_log_offset.ok_or(it))
}
