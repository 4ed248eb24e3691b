//! Where a queue begins and ends.
//!
//! The first offset that a broker lists can be wrong in both directions, so pulls decide it:
//!
//! - On 5.x it is too high once a compaction topic has outlived the commit log.
//! - On 4.9 it is too low once all of a queue's messages have expired, also after new ones arrive.

use std::ops::Range;

use rktmq_protocol::header::{GetMaxOffset, GetMinOffset, OffsetResponse};
use rktmq_protocol::{Frame, Queue, Version};

use super::pull::{Reader, is_light, is_of_topic};
use crate::error::{Error, ErrorKind};
use crate::link::requester::parse;

/// What a broker's index says of a queue.
pub(crate) struct Listed {
    pub(crate) offsets: Range<i64>,
    pub(super) is_5x: bool,
}

/// What a pull gets at an offset.
#[derive(PartialEq)]
enum Entry {
    Held,
    Expired,
    Unclear,
}

impl Reader<'_> {
    pub(crate) async fn offsets(self, topic: &str, queue: &Queue) -> Result<Range<i64>, Error> {
        let offsets = self.bounds(topic, queue).await?;
        if offsets.end == 0 {
            self.check_queue_exists(topic, queue).await?;
        }
        Ok(offsets)
    }

    /// As [`offsets`](Self::offsets), for a queue that a route lists.
    pub(crate) async fn bounds(self, topic: &str, queue: &Queue) -> Result<Range<i64>, Error> {
        let listed = self.listed(topic, queue).await?;
        Ok(self.first_served(topic, queue, &listed).await?..listed.offsets.end)
    }

    pub(crate) async fn listed(self, topic: &str, queue: &Queue) -> Result<Listed, Error> {
        let broker = self.replica(topic, queue).await?.address;
        let name = self.0.namespace().topic(topic)?;
        let queue_id = queue.id;
        let broker_name = Some(queue.broker.to_string());
        let min = GetMinOffset { topic: name.clone(), queue_id, broker_name: broker_name.clone() };
        let max = GetMaxOffset { topic: name, queue_id, broker_name };
        let min = self.0.request(&broker, Frame::request(&min), self.0.deadline());
        let (min, max) = tokio::join!(min, self.0.call(&broker, &max));
        let listed = min.and_then(|answer| {
            let min: OffsetResponse = parse(&broker, &answer)?;
            let offsets = min.offset.max(0)..max?.offset.max(0);
            Ok(Listed { offsets, is_5x: answer.version >= Version::V5_0_0 })
        });
        listed.inspect_err(|_| self.suspect(topic))
    }

    /// The first offset that pulls get.
    pub(super) async fn first_served(
        self,
        topic: &str,
        queue: &Queue,
        listed: &Listed,
    ) -> Result<i64, Error> {
        let first = if listed.is_5x {
            self.first_compacted(topic, queue, &listed.offsets).await
        } else {
            self.first_unexpired(topic, queue, &listed.offsets).await
        };
        let Err(error) = first else { return first };
        // "Busy" is how a 5.x slave refuses all pulls. From a master it will pass.
        let will_pass =
            error.kind() == ErrorKind::Busy && !self.replica(topic, queue).await?.is_slave;
        if will_pass || error.code().is_none() {
            return Err(error);
        }
        // Whoever may not pull has no other figure, and cannot miss a message by it.
        Ok(listed.offsets.start)
    }

    /// A compaction topic is pulled from a log of its own, and only the answer to a pull tells where
    /// that begins.
    async fn first_compacted(
        self,
        topic: &str,
        queue: &Queue,
        listed: &Range<i64>,
    ) -> Result<i64, Error> {
        if listed.start == 0 {
            return Ok(0);
        }
        // At the end, so that the answer carries no message.
        let (header, _) = self.records(topic, queue, listed.end, 1).await?;
        // A broker says 0 and 0 for a log that it has not opened.
        if header.max_offset == 0 {
            return Ok(listed.start);
        }
        Ok(header.min_offset.clamp(0, listed.start))
    }

    async fn first_unexpired(
        self,
        topic: &str,
        queue: &Queue,
        listed: &Range<i64>,
    ) -> Result<i64, Error> {
        if listed.is_empty()
            || is_light(topic)
            || self.entry(topic, queue, listed.start).await? == Entry::Held
        {
            return Ok(listed.start);
        }
        let Range { start: mut low, end: mut high } = *listed;
        while low < high {
            let middle = low + (high - low) / 2;
            match self.entry(topic, queue, middle).await? {
                Entry::Expired => low = middle + 1,
                // When in doubt, start earlier.
                Entry::Held | Entry::Unclear => high = middle,
            }
        }
        Ok(low)
    }

    async fn entry(self, topic: &str, queue: &Queue, offset: i64) -> Result<Entry, Error> {
        let (header, mut records) = self.records(topic, queue, offset, 1).await?;
        let message = match records.next() {
            Some(Ok(message)) => message,
            None if header.next_offset > offset => return Ok(Entry::Expired),
            _ => return Ok(Entry::Unclear),
        };
        // A broker passes over expired messages, and gives the next that it holds.
        let is_held = is_of_topic(&message, &self.0.namespace().wrap(topic))
            && message.queue_id as u32 == queue.id
            && message.queue_offset <= offset;
        Ok(if is_held { Entry::Held } else { Entry::Expired })
    }

    /// Brokers give the offsets 0 and 0 for whatever they do not have, but they refuse a pull.
    async fn check_queue_exists(self, topic: &str, queue: &Queue) -> Result<(), Error> {
        match self.records(topic, queue, 0, 1).await {
            Ok(_) => return Ok(()),
            Err(error) if error.kind() == ErrorKind::TopicNotFound => return Err(error),
            // A queue that exists may be closed to readers, so the route decides.
            Err(_) => {}
        }
        let route = self.0.fetch_route(topic).await?;
        let mut listed =
            route.data().queues.iter().filter(|data| data.broker_name == *queue.broker);
        if route.data().is_static()
            || listed.any(|data| queue.id < data.read_queues.max(data.write_queues))
        {
            return Ok(());
        }
        Err(Error::new(ErrorKind::Invalid, format!("topic {topic} has no queue {queue}")))
    }
}
