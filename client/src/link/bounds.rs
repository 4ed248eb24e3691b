//! Where a queue begins and ends.
//!
//! The first offset that a broker lists can be wrong in both directions, so pulls decide it:
//!
//! - On 5.x it is too high once a compaction topic has outlived the commit log.
//! - On 4.9 it is too low once all of a queue's messages have expired, also after new ones arrive.

use std::ops::Range;

use rktmq_protocol::header::{GetMaxOffset, GetMinOffset, OffsetResponse};
use rktmq_protocol::{Frame, StoredMessage, Version};

use super::queues::RemoteQueue;
use super::requester::parse;
use crate::error::{Error, ErrorKind};

/// What a broker's index says of a queue.
pub(crate) struct Listed {
    pub(crate) offsets: Range<i64>,
    pub(crate) is_5x: bool,
}

/// What a pull gets at an offset.
#[derive(PartialEq)]
enum Entry {
    Held,
    Expired,
    Unclear,
}

impl RemoteQueue<'_> {
    /// The offsets that pulls get. With ACL 2.0 this needs more than the right to subscribe.
    pub async fn bounds(&self) -> Result<Range<i64>, Error> {
        let listed = self.listed().await?;
        Ok(self.first_served(&listed).await?..listed.offsets.end)
    }

    /// The offset that the next message will have.
    pub async fn end(&self) -> Result<i64, Error> {
        let topic = self.topic.clone();
        let request = GetMaxOffset { topic, queue_id: self.id, broker_name: self.at.name() };
        let answer = self.link.call(&self.at.address, &request).await;
        Ok(answer.inspect_err(|error| self.suspect_route(error))?.offset.max(0))
    }

    pub(crate) async fn listed(&self) -> Result<Listed, Error> {
        let topic = self.topic.clone();
        let request = GetMinOffset { topic, queue_id: self.id, broker_name: self.at.name() };
        let first =
            self.link.request(&self.at.address, Frame::request(&request), self.link.deadline());
        let (answer, end) = tokio::join!(first, self.end());
        let answer = answer?;
        let first: OffsetResponse = parse(&self.at.address, &answer)?;
        Ok(Listed { offsets: first.offset.max(0)..end?, is_5x: answer.version >= Version::V5_0_0 })
    }

    /// The first offset that pulls get.
    pub(crate) async fn first_served(&self, listed: &Listed) -> Result<i64, Error> {
        let first = if listed.is_5x {
            self.first_compacted(&listed.offsets).await
        } else {
            self.first_unexpired(&listed.offsets).await
        };
        let Err(error) = first else { return first };
        // "Busy" is how a 5.x slave refuses all pulls. From a master it will pass.
        let will_pass = error.kind() == ErrorKind::Busy && !self.at.is_slave;
        if will_pass || error.code().is_none() {
            return Err(error);
        }
        // Whoever may not pull has no other figure, and cannot miss a message by it.
        Ok(listed.offsets.start)
    }

    /// A compaction topic is pulled from a log of its own, and only the answer to a pull tells where
    /// that begins.
    async fn first_compacted(&self, listed: &Range<i64>) -> Result<i64, Error> {
        if listed.start == 0 {
            return Ok(0);
        }
        // At the end, so that the answer carries no message.
        let (header, _) = self.peek(listed.end).await?;
        // A broker says 0 and 0 for a log that it has not opened.
        if header.max_offset == 0 {
            return Ok(listed.start);
        }
        Ok(header.min_offset.clamp(0, listed.start))
    }

    async fn first_unexpired(&self, listed: &Range<i64>) -> Result<i64, Error> {
        if listed.is_empty()
            || is_light(&self.topic)
            || self.entry(listed.start).await? == Entry::Held
        {
            return Ok(listed.start);
        }
        let Range { start: mut low, end: mut high } = *listed;
        while low < high {
            let middle = low + (high - low) / 2;
            match self.entry(middle).await? {
                Entry::Expired => low = middle + 1,
                // When in doubt, start earlier.
                Entry::Held | Entry::Unclear => high = middle,
            }
        }
        Ok(low)
    }

    async fn entry(&self, offset: i64) -> Result<Entry, Error> {
        let (header, mut records) = self.peek(offset).await?;
        let message = match records.next() {
            Some(Ok(message)) => message,
            None if header.next_offset > offset => return Ok(Entry::Expired),
            _ => return Ok(Entry::Unclear),
        };
        // A broker passes over expired messages, and gives the next that it holds.
        let is_held = is_of_topic(&message, &self.topic)
            && message.queue_id as u32 == self.id
            && message.queue_offset <= offset;
        Ok(if is_held { Entry::Held } else { Entry::Expired })
    }
}

/// Asked for the expired first record of its log, a 4.9 broker gives whatever is first there now.
pub(crate) fn is_of_topic(message: &StoredMessage, wire_topic: &str) -> bool {
    message.topic == wire_topic || is_light(wire_topic)
}

/// A light queue lists messages of other topics, which carry their offsets in those.
fn is_light(wire_topic: &str) -> bool {
    wire_topic.starts_with("%LMQ%")
}
