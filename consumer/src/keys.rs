//! One message at a time for each key of a queue.

use std::collections::hash_map::{Entry, HashMap};
use std::collections::{BTreeSet, VecDeque};

/// How many messages may wait for their keys before the search for a free key stops. A hand-over
/// must first finish all messages that later ones have overtaken, so this bounds its length.
const MAX_WAITING: usize = 1024;

/// A `Place` names a message.
#[derive(Default)]
pub(crate) struct Keys<Place> {
    /// Each key that has an unfinished message, with the messages that wait behind it.
    busy: HashMap<u64, VecDeque<Place>>,
    /// The keys that are busy with a message of an earlier feed.
    held: BTreeSet<u64>,
    waiting: usize,
    /// A slow message has blocked the search for a while, so the limit is off.
    is_stuck: bool,
}

impl<Place> Keys<Place> {
    /// Whether to look at more messages.
    pub(crate) fn has_room(&self) -> bool {
        self.waiting < MAX_WAITING || self.is_stuck
    }

    /// Lets the other keys of the queue pass a slow one, as far as memory allows.
    pub(crate) fn lift_limit(&mut self) {
        self.is_stuck = true;
    }

    /// The slow message has finished.
    pub(crate) fn restore_limit(&mut self) {
        self.is_stuck = false;
    }

    /// Whether the message may be delivered now. If not, [`release`](Self::release) returns it
    /// when its turn comes.
    pub(crate) fn claim(&mut self, key: u64, place: Place) -> bool {
        match self.busy.entry(key) {
            Entry::Vacant(free) => {
                free.insert(VecDeque::new());
                true
            }
            Entry::Occupied(mut busy) => {
                busy.get_mut().push_back(place);
                self.waiting += 1;
                false
            }
        }
    }

    /// Keeps these keys busy, and returns the messages whose turn has come because their key is no
    /// longer among them. No key may be added once messages have been claimed.
    pub(crate) fn hold(&mut self, keys: BTreeSet<u64>) -> Vec<Place> {
        let before = std::mem::take(&mut self.held);
        let freed = before.difference(&keys).filter_map(|&key| self.release(key)).collect();
        for &key in &keys {
            self.busy.entry(key).or_default();
        }
        self.held = keys;
        freed
    }

    /// The key's current message is finished. Returns its next one.
    pub(crate) fn release(&mut self, key: u64) -> Option<Place> {
        let Entry::Occupied(mut busy) = self.busy.entry(key) else { return None };
        let Some(next) = busy.get_mut().pop_front() else {
            busy.remove();
            return None;
        };
        self.waiting -= 1;
        Some(next)
    }
}
