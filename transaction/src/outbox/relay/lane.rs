//! What the relay knows of one destination. There is no I/O here.
//!
//! A lane takes the rows that it is offered, unless it is sick. Then it only remembers the number
//! of the first that it left in the table, and catches up from there when it is well again.
//!
//! The order of a key rests on one rule: a row that is neither loaded nor sent lies at or after
//! `behind`, or its key is `blocked` by a failed row before it. A lane takes no row past such a one.

use std::collections::HashMap;
use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use rktmq_producer::Queue;
use tokio::time::Instant;

use super::store::Head;
use super::tail::Tail;
use crate::outbox::entry::Entry;
use crate::sql::Outage;

/// A batch that takes longer gives up its room, and the rows behind it go back to the table.
const STALL_TIME: Duration = Duration::from_millis(500);
/// What a message costs in memory beyond its bytes.
const ROW_BYTES: usize = 1024;
/// How many stalled batches without an order a topic may have, and how much in them, before its
/// rows wait. The next batch may well go to another broker.
const MAX_UNORDERED_FLIGHTS: usize = 4;
const MAX_UNORDERED_BYTES: usize = 4 << 20;

/// Where some of a topic's messages go.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Destination {
    /// To any queue, in any order.
    Anywhere,
    /// To certain queues of this broker, one batch after another.
    Broker(Arc<str>),
    /// To a queue that cannot be picked until the topic's route is known.
    Unrouted,
}

impl fmt::Display for Destination {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Broker(name) => write!(f, " on {name}"),
            Self::Anywhere | Self::Unrouted => Ok(()),
        }
    }
}

pub(super) struct Job {
    pub(super) head: Head,
    pub(super) entry: Entry,
    pub(super) queue: Option<Queue>,
}

/// After a failure, lets one row through at a time: the first at once, and then at most every 4 s.
#[derive(Default)]
struct Breaker {
    failures: u32,
    open_until: Option<Instant>,
}

struct Flight {
    number: u64,
    stalls_at: Instant,
    bytes: usize,
}

pub(super) struct Lane {
    waiting: Vec<Job>,
    waiting_bytes: usize,
    flights: Vec<Flight>,
    max_flights: usize,
    /// The lowest number that it may have left in the table.
    pub(super) behind: Option<i64>,
    pub(super) caught_up_at: Instant,
    /// For each key whose rows it has left in the table, the failed row that they wait for.
    pub(super) blocked: HashMap<i64, i64>,
    /// One for `ready` rows and one for `failed` rows, so that a few bad rows stop no others.
    breakers: [Breaker; 2],
    /// The topic's queues are about to change.
    pub(super) is_held: bool,
    /// `None` while a batch has it.
    pub(super) tail: Option<Tail>,
    pub(super) outage: Outage,
}

impl Lane {
    pub(super) fn new(destination: &Destination, tail: Tail) -> Self {
        Self {
            waiting: Vec::new(),
            waiting_bytes: 0,
            flights: Vec::new(),
            max_flights: if *destination == Destination::Anywhere {
                MAX_UNORDERED_FLIGHTS
            } else {
                1
            },
            behind: None,
            caught_up_at: Instant::now(),
            blocked: HashMap::new(),
            breakers: Default::default(),
            is_held: false,
            tail: Some(tail),
            outage: Outage::default(),
        }
    }

    pub(super) fn is_idle(&self) -> bool {
        self.waiting.is_empty() && self.flights.is_empty()
    }

    pub(super) fn is_stalled(&self, now: Instant) -> bool {
        let is_full = self.flights.len() == self.max_flights
            || self.stalled_bytes(now) >= MAX_UNORDERED_BYTES;
        is_full && self.flights.iter().all(|one| one.stalls_at <= now)
    }

    /// Whether it takes a single row at most.
    pub(super) fn is_probing(&self) -> bool {
        self.breakers[0].failures > 0
    }

    pub(super) fn has_room(&self, is_retry: bool, now: Instant) -> bool {
        let is_let_through = |until: Instant| until <= now && self.is_idle();
        let breaker = &self.breakers[usize::from(is_retry)];
        !self.is_held && !self.is_stalled(now) && breaker.open_until.is_none_or(is_let_through)
    }

    fn is_blocked(&self, head: &Head) -> bool {
        head.key.and_then(|key| self.blocked.get(&key)).is_some_and(|&blocker| blocker < head.seq)
    }

    pub(super) fn wants(&self, head: &Head, now: Instant) -> bool {
        let is_next = self.behind.is_none_or(|behind| head.seq < behind);
        is_next && !self.is_blocked(head) && self.has_room(head.is_retry, now)
    }

    /// Returns whether it took the row. `first_failed` is the first failed row of its key.
    pub(super) fn offer(&mut self, job: Job, first_failed: Option<i64>, now: Instant) -> bool {
        if let Some(blocker) = first_failed.filter(|&seq| seq < job.head.seq) {
            self.block(job.head.key, blocker);
        }
        if !self.wants(&job.head, now) {
            self.leave(&job.head);
            return false;
        }
        self.waiting_bytes += job.head.bytes + ROW_BYTES;
        self.waiting.push(job);
        true
    }

    /// The row stays in the table. A failed one comes up again by itself, and a blocked one when its
    /// key goes on.
    pub(super) fn leave(&mut self, head: &Head) {
        if !head.is_retry && !self.is_blocked(head) {
            self.rewind(head.seq);
        }
    }

    pub(super) fn rewind(&mut self, seq: i64) {
        self.behind = Some(self.behind.map_or(seq, |behind| behind.min(seq)));
    }

    pub(super) fn block(&mut self, key: Option<i64>, failed: i64) {
        if let Some(key) = key {
            let blocker = self.blocked.entry(key).or_insert(failed);
            *blocker = failed.min(*blocker);
        }
    }

    /// Leaves the rows that wait to the table, and returns their numbers.
    pub(super) fn unload(&mut self) -> Vec<i64> {
        self.waiting_bytes = 0;
        let heads: Vec<Head> = self.waiting.drain(..).map(|job| job.head).collect();
        for head in &heads {
            self.leave(head);
        }
        heads.iter().map(|head| head.seq).collect()
    }

    /// The next batch, if it may start. It is in flight under this number.
    pub(super) fn take_off(&mut self, number: u64, now: Instant) -> Option<Vec<Job>> {
        let is_free = self.flights.len() < self.max_flights
            && self.flights.iter().all(|one| one.stalls_at <= now);
        if self.waiting.is_empty() || !is_free {
            return None;
        }
        let bytes = std::mem::take(&mut self.waiting_bytes);
        self.flights.push(Flight { number, stalls_at: now + STALL_TIME, bytes });
        Some(std::mem::take(&mut self.waiting))
    }

    pub(super) fn land(&mut self, number: u64) {
        self.flights.retain(|flight| flight.number != number);
    }

    pub(super) fn succeed(&mut self) {
        self.breakers = Default::default();
    }

    /// The destination, and not the row, is at fault.
    pub(super) fn trip(&mut self, is_retry: bool, now: Instant) {
        let breaker = &mut self.breakers[usize::from(is_retry)];
        let seconds = [0, 1, 2, 4][breaker.failures.min(3) as usize];
        breaker.failures = breaker.failures.saturating_add(1);
        breaker.open_until = Some(now + Duration::from_secs(seconds));
    }

    /// The memory of its rows.
    pub(super) fn bytes(&self) -> usize {
        self.waiting_bytes + self.flights.iter().map(|flight| flight.bytes).sum::<usize>()
    }

    pub(super) fn stalled_bytes(&self, now: Instant) -> usize {
        let stalled = self.flights.iter().filter(|flight| flight.stalls_at <= now);
        stalled.map(|flight| flight.bytes).sum()
    }

    /// When it changes by itself.
    pub(super) fn next_change(&self, now: Instant) -> Option<Instant> {
        let probe_at = self.breakers[0].open_until.filter(|_| self.behind.is_some());
        self.flights
            .iter()
            .map(|flight| flight.stalls_at)
            .chain(probe_at)
            .filter(|&at| at > now)
            .min()
    }
}
