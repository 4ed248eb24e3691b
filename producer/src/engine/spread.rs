//! How large an automatic batch may be, so that a burst reaches all of a topic's queues.
//!
//! A batch goes to one queue, and so to one member of each group. A steady stream evens out by
//! itself, because the queues take turns. So a batch is held to one queue's share of the messages
//! that are waiting or have just left, which only a burst ever reaches.

use std::time::Duration;

use tokio::time::Instant;

/// A message counts as recent for between one and two of these.
const PERIOD: Duration = Duration::from_millis(250);
/// Each part of a burst costs a request.
const MAX_PARTS: usize = 64;

pub(super) struct Spread {
    period_began: Instant,
    /// How many messages have left in this period, and in the one before.
    current: usize,
    previous: usize,
}

impl Spread {
    pub(super) fn new(now: Instant) -> Self {
        Self { period_began: now, current: 0, previous: 0 }
    }

    /// The most messages for the next batch.
    pub(super) fn limit(&mut self, waiting: usize, queues: usize, now: Instant) -> usize {
        let elapsed = now - self.period_began;
        if elapsed >= PERIOD {
            self.previous = if elapsed < 2 * PERIOD { self.current } else { 0 };
            self.current = 0;
            self.period_began = now;
        }
        (self.previous + self.current + waiting).div_ceil(queues.clamp(1, MAX_PARTS))
    }

    pub(super) fn note_sent(&mut self, messages: usize) {
        self.current += messages;
    }
}
