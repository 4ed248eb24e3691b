//! The copies of failed messages that a broker has confirmed and may still lose.
//!
//! A broker confirms a send-back before the copy is on its disk or its slave. The message is finished
//! then, but it is kept here until the broker has shown that it outlived the next flush.

use std::collections::VecDeque;
use std::time::Duration;

use tokio::time::Instant;

use crate::pull::backlog::SendBack;

/// By default a broker flushes its log at least every 10 s.
const FLUSH_TIME: Duration = Duration::from_secs(11);
/// It also flushes every half second, if this much is waiting.
const QUICK_FLUSH_BYTES: usize = 16 << 10;
const QUICK_FLUSH_TIME: Duration = Duration::from_secs(2);

#[derive(Default)]
pub(super) struct RecentCopies {
    /// Oldest first, each with the time of its confirmation.
    items: VecDeque<(Instant, SendBack)>,
    /// The bytes of their bodies and properties.
    bytes: usize,
}

impl RecentCopies {
    pub(super) fn push(&mut self, item: SendBack, now: Instant) {
        self.bytes += size(&item);
        self.items.push_back((now, item.into_repeat()));
    }

    /// When the oldest will be safe, if the broker is still running then.
    pub(super) fn next_safe(&self) -> Option<Instant> {
        let (confirmed_at, _) = self.items.front()?;
        let wait = if self.bytes > QUICK_FLUSH_BYTES { QUICK_FLUSH_TIME } else { FLUSH_TIME };
        Some(*confirmed_at + wait)
    }

    /// The broker was running at this time.
    pub(super) fn forget_safe(&mut self, alive_at: Instant) {
        while self.next_safe().is_some_and(|safe_at| safe_at <= alive_at)
            && let Some((_, item)) = self.items.pop_front()
        {
            self.bytes -= size(&item);
        }
    }

    pub(super) fn take_all(&mut self) -> impl Iterator<Item = SendBack> + use<> {
        std::mem::take(self).items.into_iter().map(|(_, item)| item)
    }
}

fn size(item: &SendBack) -> usize {
    let message = &item.record().message;
    message.body.len() + message.wire_properties.len()
}
