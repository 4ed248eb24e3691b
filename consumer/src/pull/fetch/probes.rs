//! When a reader must ask something before it pulls on. A probe is a pull of one record, whose
//! answer is examined and never delivered.
//!
//! A queue's log can change under its reader: a broker crashes and loses its tail, or an operator
//! deletes the topic and makes it again. If senders fill the offsets before the next pull, that pull
//! succeeds and skips their messages. So the [`Mark`] is checked:
//!
//! - after a break, or any time in which we were not listening;
//! - after a long poll that found nothing, since the new log may be exactly as long as the old one;
//! - when the queue has grown, unless the new record [vouches](Mark::vouches_for) for itself.

use std::time::Duration;

use tokio::time::Instant;

use crate::pull::progress::Mark;

/// Under a filter, the mark may lie this far behind the position. A break has that much read again.
const MAX_UNMARKED: i64 = 4096;
/// No broker restarts, and no topic is made again and filled, in less time than this.
const UNWATCHED_TIME: Duration = Duration::from_secs(3);
/// How long the group's right to read the topic is taken for granted.
const ACCESS_TIME: Duration = Duration::from_secs(5);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Probe {
    /// Is the marked record still there?
    Check(Mark),
    /// Which record lies just before the position?
    TakeMark,
    /// Has an operator forbidden the topic to the group? A 5.x broker looks only for a pull that
    /// carries no filter of its own, and all our other pulls do.
    Access,
}

/// Why the mark must be checked. Nothing is pulled or delivered until it has been.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Doubt {
    /// The topic may have been made again.
    Replaced,
    /// The log may also have lost its end. So the offsets after the mark, which held nothing for
    /// this consumer, may hold something now.
    Shortened,
}

pub(super) struct Probes {
    mark: Option<Mark>,
    doubt: Option<Doubt>,
    /// The highest end of the queue that needs no further check.
    trusted_end: i64,
    /// When the broker last answered.
    heard_at: Instant,
    can_be_forbidden: bool,
    granted_at: Option<Instant>,
    /// Numbers the probes, so that a late answer is not taken for the next one's.
    count: u64,
    is_waiting: bool,
}

impl Probes {
    pub(super) fn new(mark: Option<Mark>, now: Instant) -> Self {
        Self {
            mark,
            doubt: None,
            trusted_end: 0,
            heard_at: now,
            can_be_forbidden: false,
            granted_at: None,
            count: 0,
            is_waiting: false,
        }
    }

    pub(super) fn mark(&self) -> Option<Mark> {
        self.mark
    }

    pub(super) fn set_mark(&mut self, mark: Mark) {
        self.mark = Some(mark);
    }

    /// The probe that the position needs, and its offset.
    pub(super) fn of_position(&self, position: i64) -> Option<(Probe, i64)> {
        match self.mark {
            Some(mark) if self.doubt.is_some() => Some((Probe::Check(mark), mark.offset)),
            Some(mark) if position - mark.offset <= MAX_UNMARKED => None,
            _ if position > 0 => Some((Probe::TakeMark, position - 1)),
            _ => None,
        }
    }

    pub(super) fn is_in_doubt(&self) -> bool {
        self.doubt.is_some()
    }

    pub(super) fn doubt(&mut self, doubt: Doubt) {
        if self.mark.is_some() {
            self.doubt = self.doubt.max(Some(doubt));
        }
    }

    /// Doubts an answer that may be of another log. `first` is its first record.
    pub(super) fn examine(&mut self, first: Option<Mark>, queue_end: i64) {
        let is_vouched = self.mark.zip(first).is_some_and(|(mark, first)| mark.vouches_for(&first));
        if queue_end > self.trusted_end && !is_vouched {
            self.doubt(Doubt::Replaced);
        }
        // One check covers this end, although its own answer may name an earlier one, as it does in
        // a static topic's older part.
        self.trusted_end = self.trusted_end.max(queue_end);
    }

    /// The log has the mark, and ends at `queue_end`. Returns what was doubted.
    pub(super) fn confirm(&mut self, queue_end: i64) -> Option<Doubt> {
        if self.doubt == Some(Doubt::Shortened) || queue_end > self.trusted_end {
            self.trusted_end = queue_end;
        }
        self.doubt.take()
    }

    pub(super) fn heard(&mut self, now: Instant) {
        self.heard_at = now;
    }

    pub(super) fn is_unwatched(&self, now: Instant) -> bool {
        now >= self.heard_at + UNWATCHED_TIME
    }

    pub(super) fn needs_access(&self, now: Instant) -> bool {
        self.can_be_forbidden && self.granted_at.is_none_or(|time| now >= time + ACCESS_TIME)
    }

    pub(super) fn forget_access(&mut self, can_be_forbidden: bool) {
        self.can_be_forbidden = can_be_forbidden;
        self.granted_at = None;
    }

    pub(super) fn grant_access(&mut self, now: Instant) {
        self.granted_at = Some(now);
    }

    /// The id of the next probe, or of the one that is in flight.
    pub(super) fn id(&self) -> u64 {
        self.count
    }

    pub(super) fn sent(&mut self) {
        self.is_waiting = true;
    }

    pub(super) fn is_waiting(&self) -> bool {
        self.is_waiting
    }

    /// The probe in flight is answered or given up. What it was to find out stays due until then.
    pub(super) fn stop_waiting(&mut self) {
        self.is_waiting = false;
        self.count += 1;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn one_check_is_enough_even_if_its_answer_names_an_earlier_end() {
        let mut probes = Probes::new(Some(Mark::blank(9999)), Instant::now());
        probes.examine(None, 10_002);
        assert_eq!(probes.confirm(10_000), Some(Doubt::Replaced));
        probes.examine(None, 10_002);
        assert!(!probes.is_in_doubt());
    }
}
