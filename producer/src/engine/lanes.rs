//! All of one topic's waiting records, sorted into lanes.
//!
//! A record that may go to any queue waits in a *shared* lane. One that is bound to a queue, by an
//! order key or by choice, waits in that queue's *pinned* lane. A broker may store two requests in
//! either order, so a pinned lane has one request in flight at a time.

use foldhash::HashMap;
use rktmq_protocol::{OrderKey, Queue};

use tokio::time::Instant;

use super::lane::Lane;
use crate::record::Record;

/// Records that have no lane yet, because the topic has no route.
pub(super) const UNPLACED: usize = 0;
/// The shared lanes. Kinds that should not share a request wait apart, so none holds up another.
const PLAIN: usize = 1;
const COMPRESSED: usize = 2;
const TIMERS: usize = 3;
const ALONE: usize = 4;
const SHARED_LANES: usize = 5;
/// An empty lane keeps room for this many records.
const KEPT_CAPACITY: usize = 1024;

/// The queue of a pinned lane.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(super) enum Pin {
    Queue(Queue),
    /// A static topic's queue, which keeps its lane when it moves to another broker.
    Logical(u32),
}

#[derive(Default)]
pub(super) struct Entry {
    pub(super) lane: Lane,
    pub(super) pin: Option<Pin>,
    pub(super) in_flight: bool,
    /// When it last moved, or last waited for a broker that did. Timeouts count from then.
    pub(super) progress_at: Option<Instant>,
    /// It is in [`Lanes::occupied`].
    is_listed: bool,
}

/// An order key is in one lane at a time, even while the topic's queue list changes.
struct KeyState {
    lane: usize,
    /// The key's records that are in that lane or in flight from it.
    live: usize,
    /// Later records that belong in another lane, and wait for those to end.
    parked: Vec<Record>,
}

pub(super) struct Lanes {
    pub(super) all: Vec<Entry>,
    /// The lanes that have had records since [`tidy`](Self::tidy) last ran.
    pub(super) occupied: Vec<usize>,
    pinned: HashMap<Pin, usize>,
    keys: HashMap<OrderKey, KeyState>,
}

impl Lanes {
    pub(super) fn new() -> Self {
        let all: Vec<Entry> = (0..SHARED_LANES).map(|_| Entry::default()).collect();
        Self { all, occupied: Vec::new(), pinned: HashMap::default(), keys: HashMap::default() }
    }

    /// Adds a record behind all that wait for a route.
    pub(super) fn push_unplaced(&mut self, record: Record) {
        self.occupy(UNPLACED).push_back(record);
    }

    pub(super) fn has_unplaced(&self) -> bool {
        self.all[UNPLACED].lane.head().is_some()
    }

    /// Adds a record to the lane of `pin`, or to a shared lane.
    pub(super) fn push(&mut self, mut record: Record, pin: Option<Pin>) {
        let Some(pin) = pin else {
            return self.occupy(shared_lane(&record)).push_back(record);
        };
        let lane: usize = *self.pinned.entry(pin).or_insert_with_key(|pin| {
            self.all.push(Entry { pin: Some(pin.clone()), ..Entry::default() });
            self.all.len() - 1
        });
        if let Some(key) = record.key() {
            let new = || KeyState { lane, live: 0, parked: Vec::new() };
            let state = self.keys.entry(key.clone()).or_insert_with(new);
            if state.lane != lane || !state.parked.is_empty() {
                return state.parked.push(record);
            }
            state.live += 1;
            record.holds_key = true;
        }
        self.occupy(lane).push_back(record);
    }

    /// Puts a record that has had an attempt back at the head of its lane.
    pub(super) fn push_front(&mut self, record: Record, from: usize) {
        let lane = if from < SHARED_LANES { shared_lane(&record) } else { from };
        self.occupy(lane).push_front(record);
    }

    /// Notes that a record has its result. If it was its key's last in a lane, the key's parked
    /// records become unplaced.
    pub(super) fn release(&mut self, record: &Record) {
        let Some(key) = record.key().filter(|_| record.holds_key) else { return };
        let Some(state) = self.keys.get_mut(key) else { return };
        state.live -= 1;
        if state.live > 0 {
            return;
        }
        let parked: Vec<Record> =
            self.keys.remove(key).map(|state| state.parked).unwrap_or_default();
        // They are older than any unplaced record of their key, and have waited for progress.
        for mut later in parked.into_iter().rev() {
            later.clock_start = Instant::now();
            self.occupy(UNPLACED).push_front(later);
        }
    }

    /// Makes the records of a pinned lane unplaced again, except those that chose their queue.
    /// No request of the lane may be in flight.
    pub(super) fn unpin(&mut self, lane: usize) {
        let mut records: Vec<Record> = Vec::new();
        self.all[lane]
            .lane
            .extract(&mut records, |record| record.submission.message().chosen_queue().is_none());
        for record in &mut records {
            record.clock_start = record.clock(self.all[lane].progress_at);
            self.release(record);
            record.holds_key = false;
            // Its failures were the old queue's, and it now waits its turn in another.
            if let Some(history) = &mut record.history {
                history.clock_is_fixed = false;
            }
        }
        for record in records.into_iter().rev() {
            self.occupy(UNPLACED).push_front(record);
        }
    }

    /// Takes the unwanted records out of every lane. `unwanted` is also given each record's lane.
    pub(super) fn extract(
        &mut self,
        mut unwanted: impl FnMut(usize, &Record) -> bool,
    ) -> Vec<Record> {
        let mut out: Vec<Record> = Vec::new();
        for &index in &self.occupied {
            self.all[index].lane.extract(&mut out, |record| unwanted(index, record));
        }
        out
    }

    /// Takes out the records of `key` that are parked and came after this sequence number.
    pub(super) fn extract_parked(&mut self, key: &OrderKey, after: u64, out: &mut Vec<Record>) {
        if let Some(state) = self.keys.get_mut(key) {
            out.extend(state.parked.extract_if(.., |record| record.sequence > after));
        }
    }

    /// Takes the empty lanes off the list of occupied ones.
    pub(super) fn tidy(&mut self) {
        self.occupied.retain(|&index| {
            let entry = &mut self.all[index];
            entry.is_listed = entry.lane.head().is_some();
            if !entry.is_listed {
                entry.lane.shrink(KEPT_CAPACITY);
            }
            entry.is_listed
        });
    }

    /// Frees the memory of a topic that has gone quiet.
    pub(super) fn shrink(&mut self) {
        for entry in &mut self.all {
            entry.lane.shrink(0);
        }
        self.keys.shrink_to_fit();
    }

    fn occupy(&mut self, index: usize) -> &mut Lane {
        let entry = &mut self.all[index];
        if !std::mem::replace(&mut entry.is_listed, true) {
            self.occupied.push(index);
        }
        &mut entry.lane
    }
}

fn shared_lane(record: &Record) -> usize {
    let submission = &record.submission;
    match (submission.batchable, submission.first.compressed()) {
        (true, None) => PLAIN,
        (true, Some(_)) => COMPRESSED,
        (false, _) if submission.message().has_timer() => TIMERS,
        (false, _) => ALONE,
    }
}

#[cfg(test)]
mod tests {
    use rktmq_protocol::Message;

    use super::*;

    #[test]
    fn a_key_that_moves_waits_until_its_old_lane_is_done_with_it() {
        let mut lanes = Lanes::new();
        for (sequence, queue) in [(0, 0), (1, 1), (2, 0)] {
            let record = Record::sample(sequence, Message::new("t", "x").order_key(7));
            lanes.push(record, Some(Pin::Logical(queue)));
        }
        let first = lanes.extract(|_, _| true);
        assert_eq!(first.iter().map(|record| record.sequence).collect::<Vec<_>>(), [0]);
        lanes.release(&first[0]);
        let freed = lanes.all[UNPLACED].lane.iter().map(|record| record.sequence);
        assert_eq!(freed.collect::<Vec<_>>(), [1, 2]);
        assert!(lanes.keys.is_empty());
    }
}
