//! How far a broker is trusted, from its failures and its latency, and when to probe it.

use std::time::Duration;

use tokio::time::Instant;

/// An answer that takes longer is slow. A broker that gives none for longer counts as down.
pub(super) const SLOW: Duration = Duration::from_millis(500);
const PROBE_INTERVAL: Duration = Duration::from_secs(1);
/// A broker that passes probes and fails sends is probed less often: down to every 4 s.
const MAX_DOUBLINGS: u32 = 2;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Health {
    Good,
    /// Slow or busy. It is used when no good broker can take the request now.
    Degraded,
    /// Failing or silent. It is used only when all brokers are.
    Down,
}

pub(super) struct HealthRecord {
    pub(super) health: Health,
    /// When the health was last found to be bad.
    marked_at: Instant,
    /// When it last handled a request without a fault of its own.
    pub(super) worked_at: Instant,
    failures: u32,
    probe_at: Instant,
}

impl HealthRecord {
    pub(super) fn new(now: Instant) -> Self {
        Self { health: Health::Good, marked_at: now, worked_at: now, failures: 0, probe_at: now }
    }

    /// Notes what the end of a request or a dial says of the broker.
    pub(super) fn observe(&mut self, started: Instant, now: Instant, found: Health) {
        if found == Health::Good {
            self.worked_at = now;
        }
        let found = found.max(if now > started + SLOW { Health::Degraded } else { Health::Good });
        if started < self.marked_at {
            // One fault ends many requests, and counts once.
            self.health = self.health.max(found);
        } else if found == Health::Good {
            (self.health, self.failures) = (Health::Good, 0);
        } else {
            (self.health, self.marked_at) = (found, now);
            self.probe_at = now + PROBE_INTERVAL * (1 << self.failures);
            self.failures = MAX_DOUBLINGS.min(self.failures + 1);
        }
    }

    /// Notes that no connection can be made. That costs no message, so the next probe comes soon.
    pub(super) fn unreachable(&mut self, now: Instant) {
        (self.health, self.marked_at, self.probe_at) = (Health::Down, now, now + PROBE_INTERVAL);
    }

    pub(super) fn probe_now(&mut self, now: Instant) {
        self.probe_at = now;
    }

    pub(super) fn wants_probe(&self, now: Instant) -> bool {
        self.health != Health::Good && self.is_probe_due(now)
    }

    pub(super) fn is_probe_due(&self, now: Instant) -> bool {
        self.probe_at <= now
    }

    /// A probe that is answered quickly takes the broker back.
    pub(super) fn probe_answered(&mut self, started: Instant, now: Instant) {
        self.probe_at = now + PROBE_INTERVAL;
        if now <= started + SLOW && started >= self.marked_at {
            self.health = Health::Good;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_answer_to_an_older_request_does_not_undo_a_failure_but_a_probe_does() {
        let start = Instant::now();
        let at = |millis: u64| start + Duration::from_millis(millis);
        let mut record = HealthRecord::new(start);
        record.observe(at(10), at(20), Health::Down);
        record.observe(at(15), at(30), Health::Good);
        assert_eq!(record.health, Health::Down);
        assert!(!record.wants_probe(at(1000)) && record.wants_probe(at(1020)));
        record.probe_answered(at(1020), at(1600));
        assert_eq!(record.health, Health::Down);
        record.probe_answered(at(2600), at(2610));
        assert_eq!(record.health, Health::Good);
        record.observe(at(3000), at(3600), Health::Good);
        assert_eq!(record.health, Health::Degraded);
        assert!(!record.wants_probe(at(5500)) && record.wants_probe(at(5600)));
    }
}
