//! Records bound to one queue. A broker may store two requests in either order, so each queue
//! has one in flight; and an order key is on one queue at a time.

use std::collections::{BTreeMap, HashMap};

use rktmq_protocol::{OrderKey, Queue};

use super::lane::Lane;
use crate::record::{Contents, Record};

#[derive(Default)]
pub(super) struct PinnedLane {
    pub(super) lane: Lane,
    pub(super) in_flight: bool,
}

struct Pin {
    queue: Queue,
    /// The key's records in that queue's lane or in flight.
    live: usize,
    /// Later records that are due elsewhere, and wait for those to end.
    parked: Vec<Record>,
}

#[derive(Default)]
pub(super) struct Pinned {
    pub(super) lanes: BTreeMap<Queue, PinnedLane>,
    pins: HashMap<OrderKey, Pin>,
}

impl Pinned {
    pub(super) fn push(&mut self, queue: &Queue, mut record: Record) {
        if let Some(key) = record.key() {
            let new = || Pin { queue: queue.clone(), live: 0, parked: Vec::new() };
            let pin = self.pins.entry(key.clone()).or_insert_with(new);
            if pin.queue != *queue || !pin.parked.is_empty() {
                return pin.parked.push(record);
            }
            pin.live += 1;
            record.pinned = true;
        }
        match self.lanes.get_mut(queue) {
            Some(pinned) => pinned.lane.push_back(record),
            None => self.lanes.entry(queue.clone()).or_default().lane.push_back(record),
        }
    }

    /// Notes that a record has its result, and returns those that may now be placed again.
    pub(super) fn release(&mut self, record: &Contents) -> Vec<Record> {
        let Some(key) = record.key().filter(|_| record.pinned) else { return Vec::new() };
        let is_last = self.pins.get_mut(key).is_some_and(|pin| {
            pin.live -= 1;
            pin.live == 0
        });
        is_last.then(|| self.pins.remove(key)).flatten().map(|pin| pin.parked).unwrap_or_default()
    }

    pub(super) fn unpark(&mut self, key: &OrderKey) -> Vec<Record> {
        self.pins.get_mut(key).map(|pin| std::mem::take(&mut pin.parked)).unwrap_or_default()
    }

    pub(super) fn extract(
        &mut self,
        out: &mut Vec<Record>,
        unwanted: &mut impl FnMut(&Contents) -> bool,
    ) {
        self.lanes.values_mut().for_each(|pinned| pinned.lane.extract(out, unwanted));
    }
}
