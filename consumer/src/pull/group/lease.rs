//! When a member may read a queue that the allocation has given it.
//!
//! A group has no leader, so a broker's lock is the only signal that the previous owner has
//! finished and committed. An ordered consumer never reads without it. An unordered one waits for
//! it only for a while, since the price of not waiting is a few repeated messages.

use std::time::Duration;

use tokio::time::Instant;

/// A broker keeps a lock for 60 s, but another member may [evict](super::eviction) this one sooner.
pub(super) const TRUSTED_FOR: Duration = Duration::from_secs(10);
const RENEW_AFTER: Duration = Duration::from_secs(3);
/// Nothing depends on an advisory lock but the next hand-over.
const RENEW_ADVISORY_AFTER: Duration = Duration::from_secs(10);
/// A planned hand-over is usually over within this time, so the lock is asked for often.
const EAGER_FOR: Duration = Duration::from_secs(3);
const EAGER_PAUSE: Duration = Duration::from_millis(100);
const PAUSE: Duration = Duration::from_millis(500);
/// A broker that answers again has worked off its old requests after this time.
const BACKLOG_TIME: Duration = Duration::from_secs(6);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Locking {
    /// Every member reads every queue.
    None,
    /// Wait for the lock for at most this long.
    Advisory(Duration),
    Required,
}

/// What came of asking for the lock.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Answer {
    Granted,
    /// It was granted, but an earlier unlock of ours may still be waiting in the broker.
    Revocable,
    /// It was granted without its guard, which a member that takes us for dead is holding.
    Unguarded,
    /// Another member has it.
    Refused,
    /// There was no answer, or an error that may pass.
    Failed,
    /// Asking again soon is of no use: the broker has no master, or we may not lock.
    Unavailable,
}

pub(super) struct Lease {
    locking: Locking,
    wanted_since: Instant,
    /// When the last request that was granted was sent. The broker granted it no earlier.
    granted_at: Option<Instant>,
    /// The last request got no answer from the broker, which may be restarting.
    is_unconfirmed: bool,
    wait_is_over: bool,
    ask_at: Option<Instant>,
}

impl Lease {
    pub(super) fn new(locking: Locking, now: Instant) -> Self {
        let ask_at = (locking != Locking::None).then_some(now);
        Self {
            locking,
            wanted_since: now,
            granted_at: None,
            is_unconfirmed: false,
            wait_is_over: false,
            ask_at,
        }
    }

    /// When to ask for the lock, or to renew it.
    pub(super) fn ask_at(&self) -> Option<Instant> {
        self.ask_at
    }

    pub(super) fn ask_now(&mut self, now: Instant) {
        self.ask_at = self.ask_at.map(|_| now);
    }

    pub(super) fn answered(&mut self, answer: Answer, asked_at: Instant, now: Instant) {
        let waited = self.waited(now);
        let is_advisory = self.locking != Locking::Required;
        let pause = match answer {
            Answer::Granted | Answer::Unavailable if is_advisory => RENEW_ADVISORY_AFTER,
            Answer::Granted => RENEW_AFTER,
            Answer::Revocable => BACKLOG_TIME,
            Answer::Refused | Answer::Unguarded if waited < EAGER_FOR => EAGER_PAUSE,
            _ => PAUSE,
        };
        self.ask_at = Some(now + pause);
        self.is_unconfirmed = matches!(answer, Answer::Failed | Answer::Unavailable);
        let was_taken = answer == Answer::Refused && self.granted_at.is_some();
        match answer {
            Answer::Granted => self.granted_at = Some(asked_at),
            Answer::Refused => self.granted_at = None,
            Answer::Revocable | Answer::Unguarded | Answer::Failed | Answer::Unavailable => {}
        }
        if let Locking::Advisory(patience) = self.locking {
            self.wait_is_over |=
                matches!(answer, Answer::Granted | Answer::Unavailable) || waited >= patience;
            // The group has gone on without us, so our offset is out of date.
            self.wait_is_over &= !was_taken;
        }
    }

    pub(super) fn may_read(&self, now: Instant) -> bool {
        match self.locking {
            Locking::None => true,
            Locking::Advisory(_) => self.wait_is_over,
            Locking::Required => self.trusted_until().is_some_and(|until| now < until),
        }
    }

    pub(super) fn is_granted(&self) -> bool {
        self.granted_at.is_some()
    }

    /// When reading must stop unless the lock is renewed. `None` if reading does not depend on it.
    pub(super) fn trusted_until(&self) -> Option<Instant> {
        let granted_at = self.granted_at.filter(|_| self.locking == Locking::Required)?;
        Some(granted_at + TRUSTED_FOR)
    }

    /// A broker that restarts forgets its locks, and would give this one to the next member who
    /// asks. So an ordered queue delivers nothing until the broker has confirmed it again.
    pub(super) fn is_suspended(&self) -> bool {
        self.locking == Locking::Required && self.is_unconfirmed
    }

    /// Whether the wait is long enough to tell the user about.
    pub(super) fn is_slow(&self, now: Instant) -> bool {
        self.waited(now) >= EAGER_FOR
    }

    pub(super) fn waited(&self, now: Instant) -> Duration {
        now - self.wanted_since
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const SECOND: Duration = Duration::from_secs(1);

    #[test]
    fn an_ordered_consumer_never_reads_without_the_lock() {
        let start = Instant::now();
        let mut lease = Lease::new(Locking::Required, start);
        for answer in [Answer::Refused, Answer::Unguarded, Answer::Failed, Answer::Unavailable] {
            let now = start + 3600 * SECOND;
            lease.answered(answer, now, now);
            assert!(!lease.may_read(now));
            assert_eq!(lease.ask_at(), Some(now + PAUSE));
        }
    }

    #[test]
    fn a_lock_is_trusted_from_when_it_was_asked_for() {
        let start = Instant::now();
        let mut lease = Lease::new(Locking::Required, start);
        lease.answered(Answer::Granted, start, start + 2 * SECOND);
        lease.answered(Answer::Unguarded, start + 5 * SECOND, start + 5 * SECOND);
        lease.answered(Answer::Failed, start + 6 * SECOND, start + 8 * SECOND);
        assert!(lease.may_read(start + 9 * SECOND) && lease.is_suspended());
        assert!(!lease.may_read(start + 10 * SECOND));
    }

    #[test]
    fn a_refused_renewal_stops_the_reading() {
        let now = Instant::now();
        for locking in [Locking::Required, Locking::Advisory(Duration::ZERO)] {
            let mut lease = Lease::new(locking, now);
            lease.answered(Answer::Granted, now, now);
            lease.answered(Answer::Refused, now, now);
            assert!(!lease.may_read(now));
        }
    }

    #[test]
    fn an_unordered_consumer_waits_only_while_that_can_help() {
        let start = Instant::now();
        let mut lease = Lease::new(Locking::Advisory(15 * SECOND), start);
        for (seconds, answer) in [(0, Answer::Refused), (14, Answer::Failed)] {
            lease.answered(answer, start, start + seconds * SECOND);
            assert!(!lease.may_read(start + seconds * SECOND));
        }
        lease.answered(Answer::Refused, start, start + 15 * SECOND);
        assert!(lease.may_read(start + 15 * SECOND));
        assert!(lease.ask_at().is_some(), "the next hand-over needs the lock");

        let mut lease = Lease::new(Locking::Advisory(15 * SECOND), start);
        lease.answered(Answer::Unavailable, start, start);
        assert!(lease.may_read(start));
    }
}
