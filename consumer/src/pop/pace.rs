//! How many messages a member may pop before anyone has asked for them.
//!
//! Whatever waits here is kept from the other members. So the measure is what the application has
//! just got through, in about the time that a few pops take.

use std::time::Duration;

use tokio::time::Instant;

const MIN_HORIZON: Duration = Duration::from_millis(50);
const MAX_HORIZON: Duration = Duration::from_secs(1);
const MAX_AHEAD: usize = 4096;

/// Counts of messages, since some moment.
#[derive(Clone, Copy, Default)]
pub(super) struct Counts {
    pub(super) delivered: usize,
    /// Those that were settled within the horizon.
    pub(super) quick: usize,
}

pub(super) struct Pace {
    round_trip: Duration,
    period_began: Instant,
    /// The totals at the start of this period, and of the one before.
    marks: [Counts; 2],
}

impl Pace {
    pub(super) fn new(now: Instant) -> Self {
        Self { round_trip: Duration::ZERO, period_began: now, marks: Default::default() }
    }

    pub(super) fn note_round_trip(&mut self, time: Duration) {
        self.round_trip = (3 * self.round_trip + time) / 4;
    }

    pub(super) fn horizon(&self) -> Duration {
        (2 * self.round_trip).clamp(MIN_HORIZON, MAX_HORIZON)
    }

    /// `run` says how many places it has free, so it needs messages ahead only for quick handlers. A
    /// loop over `recv` asks for one at a time, however many it goes on to spawn.
    pub(super) fn ahead(&mut self, totals: Counts, has_runs: bool, now: Instant) -> usize {
        let elapsed = now - self.period_began;
        if elapsed >= self.horizon() {
            let previous = if elapsed < 2 * self.horizon() { self.marks[0] } else { totals };
            self.marks = [totals, previous];
            self.period_began = now;
        }
        let recent = match has_runs {
            true => totals.quick - self.marks[1].quick,
            false => totals.delivered - self.marks[1].delivered,
        };
        recent.min(MAX_AHEAD)
    }
}
