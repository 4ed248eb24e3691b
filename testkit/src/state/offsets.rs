//! The offsets that one broker stores for its groups.

use std::collections::{BTreeMap, BTreeSet};

use rktmq_protocol::consumer::AllOffsets;

/// A group's place in one queue of a broker.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct GroupQueue {
    pub(crate) group: String,
    pub(crate) topic: String,
    pub(crate) queue_id: u32,
}

impl GroupQueue {
    pub(crate) fn new(group: &str, topic: &str, queue_id: u32) -> Self {
        Self { group: group.into(), topic: topic.into(), queue_id }
    }
}

#[derive(Default)]
pub(crate) struct Offsets {
    stored: BTreeMap<GroupQueue, i64>,
    /// The resets of a 5.x broker that no pull has reported yet.
    resets: BTreeMap<GroupQueue, i64>,
}

impl Offsets {
    pub(crate) fn get(&self, place: &GroupQueue) -> Option<i64> {
        self.resets.get(place).or(self.stored.get(place)).copied()
    }

    /// The last write wins, even if it goes backwards.
    pub(crate) fn set(&mut self, place: GroupQueue, offset: i64) {
        self.stored.insert(place, offset);
    }

    /// The topics in which a group has an offset.
    pub(crate) fn topics(&self, group: &str) -> BTreeSet<String> {
        let places = self.stored.keys().filter(|place| place.group == group);
        places.map(|place| place.topic.clone()).collect()
    }

    pub(crate) fn groups(&self, topic: &str) -> BTreeSet<String> {
        let places = self.stored.keys().filter(|place| place.topic == topic);
        places.map(|place| place.group.clone()).collect()
    }

    pub(crate) fn all(&self) -> AllOffsets {
        let mut all = AllOffsets::default();
        for (GroupQueue { group, topic, queue_id }, &offset) in &self.stored {
            let queues = all.offsets.entry(format!("{topic}@{group}")).or_default();
            queues.insert(*queue_id as i32, offset);
        }
        all
    }

    pub(crate) fn delete_topic(&mut self, topic: &str) {
        self.stored.retain(|place, _| place.topic != topic);
        self.resets.retain(|place, _| place.topic != topic);
    }

    pub(crate) fn delete_group(&mut self, group: &str) {
        self.stored.retain(|place, _| place.group != group);
    }

    pub(crate) fn begin_reset(&mut self, place: GroupQueue, offset: i64) {
        self.resets.insert(place, offset);
    }

    pub(crate) fn is_resetting(&self, place: &GroupQueue) -> bool {
        self.resets.contains_key(place)
    }

    pub(crate) fn take_reset(&mut self, place: &GroupQueue) -> Option<i64> {
        self.resets.remove(place)
    }

    /// They live in the broker's memory only.
    pub(crate) fn forget_resets(&mut self) {
        self.resets.clear();
    }
}
