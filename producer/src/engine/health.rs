//! How far each broker is trusted, from its failures, its latency and its silence.

use std::sync::Arc;
use std::time::Duration;

use rktmq_client::Address;
use tokio::time::Instant;

/// Far below the 10,000 requests that a broker queues for all its clients.
const MAX_IN_FLIGHT: usize = 1024;
/// An answer that takes longer is slow, and a broker that gives none for longer is overdue.
pub(super) const SLOW: Duration = Duration::from_millis(500);
const PROBE_INTERVAL: Duration = Duration::from_secs(1);
/// A broker that passes probes and fails sends is tried less often: down to every 4 s.
const MAX_STRIKES: u32 = 2;
/// How long "it is a 4.x broker" is believed without asking the connection again.
const VERSION_MEMORY: Duration = Duration::from_secs(1);

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Standing {
    Good,
    /// Slow or busy: used when no good broker can take the request now.
    Strained,
    /// Failing or silent: used only when all are.
    Down,
}

pub(super) struct Broker {
    pub(super) name: Arc<str>,
    pub(super) address: Address,
    pub(super) in_flight: usize,
    /// The last answer, or the first request after a pause.
    heard_at: Instant,
    /// The last request that it handled without a fault of its own.
    pub(super) worked_at: Instant,
    pub(super) marked: Standing,
    marked_at: Instant,
    strikes: u32,
    /// `None` while a probe is under way.
    probe_at: Option<Instant>,
    lacks_timers_until: Instant,
}

impl Broker {
    pub(super) fn new(name: Arc<str>, address: Address, now: Instant) -> Self {
        Self {
            name,
            address,
            in_flight: 0,
            heard_at: now,
            worked_at: now,
            marked: Standing::Good,
            marked_at: now,
            strikes: 0,
            probe_at: Some(now),
            lacks_timers_until: now,
        }
    }

    pub(super) fn standing(&self, now: Instant) -> Standing {
        let is_overdue = self.in_flight > 0 && now > self.heard_at + SLOW;
        if is_overdue { Standing::Down } else { self.marked }
    }

    pub(super) fn has_slot(&self) -> bool {
        self.in_flight < MAX_IN_FLIGHT
    }

    pub(super) fn lacks_timers(&self, now: Instant) -> bool {
        now < self.lacks_timers_until
    }

    pub(super) fn note_no_timers(&mut self, now: Instant) {
        self.lacks_timers_until = now + VERSION_MEMORY;
    }

    pub(super) fn start(&mut self, now: Instant) {
        if self.in_flight == 0 {
            self.heard_at = now;
        }
        self.in_flight += 1;
    }

    /// `evidence` is what the request's end says of the broker; a one-way request says nothing.
    pub(super) fn finish(&mut self, started: Instant, now: Instant, evidence: Option<Standing>) {
        self.in_flight -= 1;
        let Some(evidence) = evidence else { return };
        self.heard_at = now;
        if evidence == Standing::Good {
            self.worked_at = now;
        }
        let by_latency = if now > started + SLOW { Standing::Strained } else { Standing::Good };
        let evidence = evidence.max(by_latency);
        if started < self.marked_at {
            // One fault ends many requests; it counts once.
            self.marked = self.marked.max(evidence);
        } else if evidence == Standing::Good {
            (self.marked, self.strikes) = (Standing::Good, 0);
        } else {
            (self.marked, self.marked_at) = (evidence, now);
            self.probe_at = self.probe_at.map(|_| now + PROBE_INTERVAL * (1 << self.strikes));
            self.strikes = MAX_STRIKES.min(self.strikes + 1);
        }
    }

    /// Whether to probe it now; if so, [`probed`](Self::probed) must follow.
    pub(super) fn begin_probe(&mut self, now: Instant) -> bool {
        self.marked != Standing::Good && self.probe_at.take_if(|at| *at <= now).is_some()
    }

    pub(super) fn probed(&mut self, started: Instant, now: Instant, answered: bool) {
        self.probe_at = Some(now + PROBE_INTERVAL);
        if answered && now <= started + SLOW && started >= self.marked_at {
            self.marked = Standing::Good;
        }
    }
}
