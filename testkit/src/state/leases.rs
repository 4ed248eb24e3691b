//! The messages that one broker has hidden for the members that popped them.

use std::collections::{BTreeMap, BTreeSet};

use rktmq_protocol::pop::Handle;

use super::offsets::GroupQueue;

/// What an ack must match. Two leases that agree in all of it are one to a broker.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct LeaseId {
    pub(crate) place: GroupQueue,
    pub(crate) offset: i64,
    start_offset: i64,
    pop_ms: i64,
}

impl LeaseId {
    pub(crate) fn new(place: GroupQueue, offset: i64, handle: &Handle) -> Self {
        Self { place, offset, start_offset: handle.start_offset, pop_ms: handle.pop_ms }
    }
}

pub(crate) struct Lease {
    /// The topic that was popped, whichever holds the message.
    pub(crate) topic: String,
    pub(crate) until_ms: i64,
    /// Whether the message's return counts as a failed attempt.
    pub(crate) counts: bool,
}

/// The last ordered pop of a queue.
pub(crate) struct OrderedLot {
    pub(crate) pop_ms: i64,
    pub(crate) messages: BTreeMap<i64, OrderedLease>,
}

pub(crate) struct OrderedLease {
    pub(crate) earlier_pops: u32,
    /// `None` once it is acked.
    pub(crate) until_ms: Option<i64>,
}

impl OrderedLot {
    pub(crate) fn blocks(&self, now_ms: i64) -> bool {
        self.messages.values().any(|lease| lease.until_ms > Some(now_ms))
    }

    /// The first offset without an ack.
    pub(crate) fn next_offset(&self) -> i64 {
        let unacked = self.messages.iter().find(|(_, lease)| lease.until_ms.is_some());
        let end = self.messages.last_key_value().map_or(0, |(offset, _)| offset + 1);
        unacked.map_or(end, |(offset, _)| *offset)
    }
}

/// They are stored, and so outlast a restart.
#[derive(Default)]
pub(crate) struct Leases {
    pub(crate) unordered: BTreeMap<LeaseId, Lease>,
    pub(crate) ordered: BTreeMap<GroupQueue, OrderedLot>,
    /// Each group and topic whose Java members are told to pop.
    pub(crate) popping: BTreeSet<(String, String)>,
    /// No lease that runs out is revived any more.
    pub(crate) is_jammed: bool,
    pops: u64,
}

impl Leases {
    /// Counts a pop. The count stands in for a real broker's random choices.
    pub(crate) fn next_turn(&mut self) -> u64 {
        self.pops += 1;
        self.pops
    }

    /// How many of a topic's messages are hidden from a group, whose offsets have passed them.
    pub(crate) fn hidden(&self, group: &str, topic: &str) -> usize {
        let leases = self.unordered.iter();
        leases.filter(|(id, lease)| id.place.group == group && lease.topic == topic).count()
    }
}
