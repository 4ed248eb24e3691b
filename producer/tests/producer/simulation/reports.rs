//! The audit of what flushes and closes reported.

use std::collections::BTreeSet;

use super::book::{Entry, Flush, Moment};

/// Reports are only counts, and an awaited call does not show when it was admitted. So this
/// finds the failures that had to be reported and those that could be. Often the two are equal.
pub(super) fn check(entries: &[Entry], flushes: &[Flush], closed_at: Option<Moment>) {
    let (mut required, mut possible): (BTreeSet<usize>, usize) = (BTreeSet::new(), 0);
    for flush in flushes {
        let (began, ended) = (flush.began.step, flush.ended.step);
        let failed_meanwhile = entries.iter().enumerate().filter(|(_, entry)| {
            entry.failure().is_some_and(|(at, _)| (began..ended).contains(&at.step))
        });
        let Some(reported) = flush.reported else {
            possible += failed_meanwhile.count();
            continue;
        };
        let was_accepted = |entry: &Entry| entry.accepted.is_some_and(|at| at.step < began);
        for entry in entries.iter().filter(|entry| was_accepted(entry)) {
            let has_result = entry.results.first().is_some_and(|told| told.at.step < ended);
            assert!(has_result, "flush: it did not wait for {entry:?}");
        }
        let mut waited_for = 0;
        for (number, entry) in failed_meanwhile {
            // A flush takes effect when the producer's task next runs. What is admitted or fails
            // in that same instant may count as coming before it.
            possible += usize::from(entry.offered.time <= flush.began.time);
            if was_accepted(entry) && entry.results[0].at.time > flush.began.time {
                required.insert(number);
                waited_for += 1;
            }
        }
        // Of the calls that wait for a close, only one gets its report.
        let is_closing = closed_at.is_some_and(|closed| closed.step < ended);
        assert!(is_closing || reported >= waited_for, "flush: {reported} of {waited_for} failures");
    }
    for (number, entry) in entries.iter().enumerate() {
        let (Some(abandoned), Some(_)) = (entry.abandoned, entry.failure()) else { continue };
        possible += usize::from(!required.contains(&number));
        if closed_at.is_some_and(|closed| abandoned.step < closed.step) {
            required.insert(number);
        }
    }
    let reported: usize = flushes.iter().filter_map(|flush| flush.reported).sum();
    let required = required.len();
    assert!(reported >= required, "unreported: {reported} of {required} failures were reported");
    assert!(reported <= possible, "reported twice: {reported} of {possible} failures");
}
