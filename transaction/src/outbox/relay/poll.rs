//! When to look for new rows.

use std::time::Duration;

use tokio::time::Instant;

/// Polling finds the commits that wake nobody. It is quick while there are any.
const MIN_INTERVAL: Duration = Duration::from_millis(2);
const MAX_INTERVAL: Duration = Duration::from_millis(500);
/// While commits keep coming, rows gather for a moment, so that they share statements and requests.
const PAUSE_PER_ROW: Duration = Duration::from_micros(400);
const MAX_PAUSE: Duration = Duration::from_millis(40);

pub(super) struct Poll {
    due_at: Instant,
    not_before: Instant,
    interval: Duration,
    is_woken: bool,
    has_more: bool,
}

impl Poll {
    pub(super) fn new(now: Instant) -> Self {
        Self {
            due_at: now,
            not_before: now,
            interval: MAX_INTERVAL,
            is_woken: false,
            has_more: true,
        }
    }

    pub(super) fn due_at(&self) -> Instant {
        self.due_at
    }

    /// Whether the last look left rows unread.
    pub(super) fn has_more(&self) -> bool {
        self.has_more
    }

    pub(super) fn wake(&mut self) {
        self.is_woken = true;
        self.due_at = self.due_at.min(self.not_before);
    }

    pub(super) fn found(&mut self, rows: usize, has_more: bool) {
        let now = Instant::now();
        if !std::mem::take(&mut self.is_woken) {
            self.interval =
                if rows > 0 { MIN_INTERVAL } else { MAX_INTERVAL.min(2 * self.interval) };
        }
        self.has_more = has_more;
        self.not_before = now + MAX_PAUSE.min(PAUSE_PER_ROW * rows.saturating_sub(1) as u32);
        self.due_at = if has_more { now } else { self.not_before.max(now + self.interval) };
    }
}
