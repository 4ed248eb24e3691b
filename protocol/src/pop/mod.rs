//! Pop, from 5.x: a broker hides the messages that it hands out, and delivers again whatever is not
//! acked in time. Any number of members can share a queue in this way.

mod mode;

use std::fmt::Write;

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use serde::{Deserialize, Serialize};

pub use self::mode::{Assignment, Assignments, GetAssignments, RequestMode, SetRequestMode};
use crate::error::quoted;
use crate::json::json_bodies;
use crate::name::RETRY_PREFIX;
use crate::payload::headers;
use crate::{DecodeError, Request, RequestCode};

/// The most messages that one pop may ask for.
pub const MAX_MESSAGES: u32 = 32;
/// The queue number that stands for all of a topic's queues on one broker.
pub const ANY_QUEUE: i32 = -1;
/// The `revive_queue` of an ordered pop.
pub const ORDERED: i32 = 999;

headers! {
    /// Takes messages and hides them. The answer's body is as for a pull, and code 210 means none.
    Pop: POP_MESSAGE -> Popped {
        /// The group.
        consumer_group: String = "consumerGroup" name,
        /// The topic.
        topic: String = "topic" name,
        /// The queue, or [`ANY_QUEUE`].
        queue_id: i32 = "queueId",
        /// At most [`MAX_MESSAGES`].
        max_messages: u32 = "maxMsgNums",
        /// How long they stay hidden.
        invisible_ms: i64 = "invisibleTime",
        /// How long the broker waits for a message.
        poll_ms: i64 = "pollTime",
        /// When that wait begins. 0 leaves it to the broker's clock.
        born_ms: i64 = "bornTime",
        /// Where a queue without an offset starts: 0 for its beginning, and 1 for near its end.
        init_mode: i32 = "initMode",
        /// `TAG` or `SQL92`.
        expression_type: Option<String> = "expType",
        /// The filter. What it rejects is passed over for the whole group.
        expression: Option<String> = "exp",
        /// Whether a queue gives nothing more until these messages are acked.
        ordered: bool = "order",
    }

    /// What a [`Pop`] has taken. [`lots`](Self::lots) reads its lists.
    Popped {
        /// The broker's time.
        pop_ms: Option<i64> = "popTime",
        /// How long the messages stay hidden.
        invisible_ms: Option<i64> = "invisibleTime",
        /// Where the broker keeps its note of this pop.
        revive_queue: Option<i32> = "reviveQid",
        /// About how many messages are left.
        rest: Option<i64> = "restNum",
        /// Where the reading of each queue began.
        start_offsets: Option<String> = "startOffsetInfo",
        /// The offsets of each queue's messages.
        offsets: Option<String> = "msgOffsetInfo",
        /// How often ordered messages were popped before.
        earlier_pops: Option<String> = "orderCountInfo",
    }

    /// Waits until a [`Pop`] would find something, and takes nothing.
    Watch: NOTIFICATION -> Watched {
        /// The group.
        consumer_group: String = "consumerGroup" name,
        /// The topic.
        topic: String = "topic" name,
        /// The queue, or [`ANY_QUEUE`].
        queue_id: i32 = "queueId",
        /// How long the broker waits.
        poll_ms: i64 = "pollTime",
        /// When that wait begins. 0 leaves it to the broker's clock.
        born_ms: i64 = "bornTime",
        /// Whether to leave out the queues that an ordered pop holds.
        ordered: bool = "order",
    }

    /// How a [`Watch`] ended.
    Watched {
        /// Whether there are messages, before any filter.
        has_messages: bool = "hasMsg",
        /// Too many requests were waiting, so this one has not waited.
        is_full: bool = "pollingFull",
    }

    /// Acks one popped message.
    Ack: ACK_MESSAGE -> () {
        /// The group.
        consumer_group: String = "consumerGroup" name,
        /// The topic that [holds](Store::topic) the message.
        topic: String = "topic" name,
        /// The queue.
        queue_id: u32 = "queueId",
        /// The message's offset there.
        offset: i64 = "offset",
        /// Its [handle](Handle::text).
        handle: String = "extraInfo",
    }

    /// Hides a popped message for a time from now, and voids its old handle.
    Hide: CHANGE_MESSAGE_INVISIBLETIME -> Hidden {
        /// The group.
        consumer_group: String = "consumerGroup" name,
        /// The topic that [holds](Store::topic) the message.
        topic: String = "topic" name,
        /// The queue.
        queue_id: u32 = "queueId",
        /// The message's offset there.
        offset: i64 = "offset",
        /// Its [handle](Handle::text).
        handle: String = "extraInfo",
        /// The time.
        invisible_ms: i64 = "invisibleTime",
        /// Whether its return is not to count as a failure. Brokers before 5.5 count every return.
        is_no_failure: bool = "suspend",
    }

    /// What a [`Hide`] has changed in the message's [`Handle`].
    Hidden {
        /// The broker's time.
        pop_ms: i64 = "popTime",
        /// How long the message stays hidden from then.
        invisible_ms: i64 = "invisibleTime",
        /// Where the broker keeps its note.
        revive_queue: i32 = "reviveQid",
    }
}

/// Which topic a popped message lies in. A pop reads the group's retry topic for the topic too.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Store {
    /// The topic that was asked for.
    #[default]
    #[serde(rename = "0")]
    Topic,
    /// `%RETRY%<group>_<topic>`, which brokers use by default.
    #[serde(rename = "1")]
    RetryV1,
    /// `%RETRY%<group>+<topic>`, which they use with `enableRetryTopicV2`.
    #[serde(rename = "2")]
    RetryV2,
}

impl Store {
    /// Both forms of the retry topic.
    pub const RETRIES: [Self; 2] = [Self::RetryV1, Self::RetryV2];

    /// Its name, for a group that pops `topic`.
    pub fn topic(self, group: &str, topic: &str) -> String {
        match self {
            Self::Topic => topic.into(),
            Self::RetryV1 => format!("{RETRY_PREFIX}{group}_{topic}"),
            Self::RetryV2 => format!("{RETRY_PREFIX}{group}+{topic}"),
        }
    }

    /// The topic whose retries `name` holds, if it is such a topic of this group.
    pub fn retried_topic<'a>(group: &str, name: &'a str) -> Option<&'a str> {
        name.strip_prefix(RETRY_PREFIX)?.strip_prefix(group)?.strip_prefix(['_', '+'])
    }

    fn parse(mark: &str) -> Option<Self> {
        [Self::Topic, Self::RetryV1, Self::RetryV2].get(mark.parse::<usize>().ok()?).copied()
    }
}

/// By this a broker finds its note of the messages that one pop took from one queue.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Handle {
    /// Which topic the queue is of.
    #[serde(rename = "r")]
    pub store: Store,
    /// The queue.
    #[serde(rename = "q")]
    pub queue_id: u32,
    /// Where the reading began. Under a filter it may lie before the first message.
    #[serde(rename = "so")]
    pub start_offset: i64,
    /// The broker's time.
    #[serde(rename = "pt")]
    pub pop_ms: i64,
    /// How long the messages stay hidden from then.
    #[serde(rename = "it")]
    pub invisible_ms: i64,
    /// Where the broker keeps the note.
    #[serde(rename = "rq")]
    pub revive_queue: i32,
}

impl Handle {
    /// As an [`Ack`] or a [`Hide`] gives it for the message at `offset`.
    pub fn text(&self, broker: &str, offset: i64) -> String {
        let Self { store, queue_id, start_offset, pop_ms, invisible_ms, revive_queue } = *self;
        let mark = store as u8;
        format!(
            "{start_offset} {pop_ms} {invisible_ms} {revive_queue} {mark} {broker} {queue_id} {offset}"
        )
    }

    /// Reads what [`text`](Self::text) writes.
    pub fn parse(text: &str) -> Option<Self> {
        let mut words = text.split(' ');
        Some(Self {
            start_offset: words.next()?.parse().ok()?,
            pop_ms: words.next()?.parse().ok()?,
            invisible_ms: words.next()?.parse().ok()?,
            revive_queue: words.next()?.parse().ok()?,
            store: Store::parse(words.next()?)?,
            queue_id: words.nth(1)?.parse().ok()?,
        })
    }

    /// The handle of the message at `offset` after a [`Hide`]. An ordered one keeps its own.
    pub fn after(self, hidden: &Hidden, offset: i64) -> Self {
        if self.revive_queue == ORDERED {
            return self;
        }
        let Hidden { pop_ms, invisible_ms, revive_queue } = *hidden;
        Self { start_offset: offset, pop_ms, invisible_ms, revive_queue, ..self }
    }
}

/// The messages that one pop took from one queue.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Lot {
    /// Their handle.
    pub handle: Handle,
    /// Each one's offset, and how often an ordered pop has taken it before.
    pub messages: Vec<(i64, u32)>,
}

impl Popped {
    /// The header for these lots, which are of one pop.
    pub fn of(lots: &[Lot], rest: i64) -> Self {
        let mut lists: [Vec<String>; 3] = Default::default();
        for Lot { handle, messages } in lots {
            let (mark, queue) = (handle.store as u8, handle.queue_id);
            let mut offsets = format!("{mark} {queue} ");
            for (offset, earlier) in messages {
                let _ = write!(offsets, "{offset},");
                if handle.revive_queue == ORDERED {
                    lists[2].push(format!("{mark} qo{queue}%{offset} {earlier}"));
                }
            }
            offsets.pop();
            lists[0].push(format!("{mark} {queue} {}", handle.start_offset));
            lists[1].push(offsets);
        }
        let [start_offsets, offsets, earlier_pops] = lists.map(|list| Some(list.join(";")));
        let handle = lots.first().map(|lot| lot.handle).unwrap_or_default();
        Self {
            pop_ms: Some(handle.pop_ms),
            invisible_ms: Some(handle.invisible_ms),
            revive_queue: Some(handle.revive_queue),
            rest: Some(rest),
            start_offsets,
            offsets,
            earlier_pops,
        }
    }

    /// The lots, in the order in which the body has their records.
    pub fn lots(&self) -> Result<Vec<Lot>, DecodeError> {
        let lot = |(start, offsets): (&str, &str)| {
            self.lot(start, offsets).ok_or_else(|| {
                DecodeError::new(format_args!("a pop has the bad offsets {}", quoted(offsets)))
            })
        };
        entries(&self.start_offsets).zip(entries(&self.offsets)).map(lot).collect()
    }

    fn lot(&self, start: &str, offsets: &str) -> Option<Lot> {
        let (place, start_offset) = start.rsplit_once(' ')?;
        let (mark, queue) = place.split_once(' ')?;
        let handle = Handle {
            store: Store::parse(mark)?,
            queue_id: queue.parse().ok()?,
            start_offset: start_offset.parse().ok()?,
            pop_ms: self.pop_ms?,
            invisible_ms: self.invisible_ms?,
            revive_queue: self.revive_queue?,
        };
        let mut messages = Vec::with_capacity(MAX_MESSAGES as usize);
        for offset in offsets.strip_prefix(place)?.strip_prefix(' ')?.split(',') {
            let offset: i64 = offset.parse().ok()?;
            offset.checked_sub(handle.start_offset).filter(|it| (0..MAX_SPAN).contains(it))?;
            messages.push((offset, 0));
        }
        for entry in entries(&self.earlier_pops) {
            let Some(of_offset) = entry.strip_prefix(&format!("{mark} qo{queue}%")) else {
                continue;
            };
            let (offset, count) = of_offset.split_once(' ')?;
            let offset: i64 = offset.parse().ok()?;
            if let Some(message) = messages.iter_mut().find(|message| message.0 == offset) {
                message.1 = count.parse().ok()?;
            }
        }
        Some(Lot { handle, messages })
    }
}

/// An ack has a bit for each offset from its handle's start. No broker reads nearly this far for one pop.
const MAX_SPAN: i64 = 1 << 20;

fn entries(list: &Option<String>) -> impl Iterator<Item = &str> {
    list.as_deref().unwrap_or_default().split(';').filter(|entry| !entry.is_empty())
}

/// Acks any number of popped messages of one broker, from 5.1.3. Success proves little: a broker also
/// gives it for an ack that comes too late.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct AckAll {
    /// The broker, exactly as it names itself.
    pub broker_name: String,
    /// Each costs the broker one write.
    pub acks: Vec<Acks>,
}

/// The acks for some messages with one handle.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Acks {
    /// The group.
    #[serde(rename = "c")]
    pub consumer_group: String,
    /// The topic that was popped, whichever holds the messages.
    #[serde(rename = "t")]
    pub topic: String,
    /// The handle.
    #[serde(flatten)]
    pub handle: Handle,
    /// In base64, a bit for each offset from the handle's start, the lowest bit of a byte first.
    #[serde(rename = "b")]
    bits: String,
}

impl Acks {
    /// An offset that the handle cannot cover is left out.
    pub fn new(
        group: &str,
        topic: &str,
        handle: Handle,
        offsets: impl IntoIterator<Item = i64>,
    ) -> Self {
        let mut bits: Vec<u8> = Vec::new();
        for bit in offsets.into_iter().map(|offset| offset.saturating_sub(handle.start_offset)) {
            if (0..MAX_SPAN).contains(&bit) {
                let byte = bit as usize / 8;
                bits.resize(bits.len().max(byte + 1), 0);
                bits[byte] |= 1 << (bit % 8);
            }
        }
        Self {
            consumer_group: group.into(),
            topic: topic.into(),
            handle,
            bits: BASE64_STANDARD.encode(bits),
        }
    }

    /// The offsets that it acks.
    pub fn offsets(&self) -> Vec<i64> {
        let bits = BASE64_STANDARD.decode(&self.bits).unwrap_or_default();
        let set = (0..bits.len() * 8).filter(|bit| bits[bit / 8] & 1 << (bit % 8) != 0);
        set.map(|bit| self.handle.start_offset.saturating_add(bit as i64)).collect()
    }
}

impl Request for AckAll {
    type Response = ();

    fn code(&self) -> RequestCode {
        RequestCode::BATCH_ACK_MESSAGE
    }

    fn rename(&mut self, rename: &dyn Fn(&mut String)) {
        for acks in &mut self.acks {
            rename(&mut acks.consumer_group);
            rename(&mut acks.topic);
        }
    }
}

json_bodies!(AckAll = "acks");

#[cfg(test)]
mod tests {
    use super::*;

    fn popped(starts: &str, offsets: &str, counts: &str) -> Popped {
        Popped {
            pop_ms: Some(7),
            invisible_ms: Some(30_000),
            revive_queue: Some(ORDERED),
            rest: Some(0),
            start_offsets: Some(starts.into()),
            offsets: Some(offsets.into()),
            earlier_pops: Some(counts.into()),
        }
    }

    #[test]
    fn the_lists_of_an_answer_become_lots() {
        let lots = popped("0 3 99;1 0 7", "0 3 100,108;1 0 7", "0 qo3%108 2;0 3 0").lots().unwrap();
        assert_eq!(lots[0].messages, [(100, 0), (108, 2)]);
        assert_eq!(lots[0].handle.text("b", 108), "99 7 30000 999 0 b 3 108");
        assert_eq!(Handle::parse("7 7 30000 999 1 b 0 7"), Some(lots[1].handle));
        assert_eq!(Popped::of(&lots, 0).lots().unwrap(), lots);
        for offsets in ["0 3 x", "0 4 100", "0 3 98", "0 3 99999999999", "0 3"] {
            assert!(popped("0 3 99", offsets, "").lots().is_err(), "{offsets}");
        }
    }

    #[test]
    fn acks_are_written_as_brokers_read_them() {
        let handle = popped("2 3 99", "2 3 100", "").lots().unwrap()[0].handle;
        let acks = Acks::new("g", "t", handle, [100, 108]);
        let json =
            r#"{"c":"g","t":"t","r":"2","q":3,"so":99,"pt":7,"it":30000,"rq":999,"b":"AgI="}"#;
        assert_eq!(serde_json::to_string(&acks).unwrap(), json);
        assert_eq!(acks.offsets(), [100, 108]);
    }
}
