//! The audit of order keys: their order, their gaps, their pauses and their queues.

use std::collections::BTreeMap;

use rktmq_producer::{ErrorKind, StoredMessage};

use super::book::{Entry, Moment, Resume};
use super::{Settings, Trouble};
use crate::rig::TOPIC;

pub(super) const KINDS: [&str; 5] = [
    "key moved",
    "key refused while paused",
    "key failed while it waited for room",
    "key went on after a resume",
    "key went on after an awaited failure",
];

/// One key's messages in the order of their calls, each with its stored copies.
struct Stream<'a> {
    messages: Vec<(&'a Entry, &'a [StoredMessage])>,
    resumes: Vec<Moment>,
}

pub(super) fn check(
    entries: &[Entry],
    copies: &[Vec<StoredMessage>],
    resumes: &[Resume],
    settings: &Settings,
    saw: &mut impl FnMut(&str),
) {
    let mut keys: BTreeMap<(&str, &str), Vec<_>> = BTreeMap::new();
    for (entry, copies) in entries.iter().zip(copies) {
        if let Some(key) = entry.message.ordered_by() {
            let key = (entry.message.topic(), key.as_str());
            keys.entry(key).or_default().push((entry, &copies[..]));
        }
    }
    for ((topic, key), messages) in keys {
        let applies = |r: &&Resume| r.of.as_ref().is_none_or(|of| of.0 == topic && of.1 == key);
        let resumes = resumes.iter().filter(applies).map(|resume| resume.at).collect();
        let stream = Stream { messages, resumes };
        stream.check_order();
        stream.check_no_gap(saw);
        stream.check_pauses_have_a_cause(saw);
        if stream.has_moved() {
            // The other topic is created by its first messages, and so its queue list grows.
            let may_move = settings.trouble == Trouble::Anything || topic != TOPIC;
            assert!(may_move, "one queue: key {key} moved although its topic did not change");
            saw("key moved");
        }
    }
}

/// When a message failed for a reason of its own, after admission. Such a failure pauses its key.
fn pausing_failure(entry: &Entry) -> Option<Moment> {
    let (at, kind) = entry.failure()?;
    (kind != ErrorKind::EarlierFailed && kind != ErrorKind::Invalid).then_some(at)
}

fn is_acknowledged(entry: &Entry) -> bool {
    entry.results.first().is_some_and(|told| told.result.is_ok())
}

fn is_between(moment: Moment, from: Moment, to: Moment) -> bool {
    from.step < moment.step && moment.step < to.step
}

impl Stream<'_> {
    fn check_order(&self) {
        let mut last = -1;
        for (entry, copies) in self.messages.iter().filter(|(entry, _)| is_acknowledged(entry)) {
            let copy = copies.first();
            let copy = copy.unwrap_or_else(|| panic!("acknowledged: no broker has {entry:?}"));
            // The testkit's brokers share one log, so its offsets order all copies.
            assert!(last < copy.commit_log_offset, "order: {entry:?} overtook");
            last = copy.commit_log_offset;
        }
    }

    /// Whatever follows a failure was offered after the caller chose to go on.
    fn check_no_gap(&self, saw: &mut impl FnMut(&str)) {
        for (index, &(failed, its_copies)) in self.messages.iter().enumerate() {
            let Some(failure) = pausing_failure(failed) else { continue };
            for &(later, copies) in &self.messages[index + 1..] {
                // One request may have stored both, although neither was acknowledged.
                if !is_acknowledged(later) && (copies.is_empty() || !its_copies.is_empty()) {
                    continue;
                }
                if self.was_resumed(failure, later.offered) {
                    saw("key went on after a resume");
                } else if failed.is_awaited && self.awaited_call_failed(failure, later.offered) {
                    saw("key went on after an awaited failure");
                } else {
                    panic!("no gap: {later:?} was stored after the failure of {failed:?}");
                }
            }
        }
    }

    /// A message is held back only by a failure that no resume has answered.
    fn check_pauses_have_a_cause(&self, saw: &mut impl FnMut(&str)) {
        for (index, &(entry, _)) in self.messages.iter().enumerate() {
            let Some((at, ErrorKind::EarlierFailed)) = entry.failure() else { continue };
            let mut failures = self.messages[..index].iter().filter_map(|m| pausing_failure(m.0));
            let has_cause = failures.any(|failure| !self.was_resumed(failure, entry.offered));
            assert!(has_cause, "pause: nothing holds back {entry:?}");
            if !entry.is_awaited && entry.accepted.is_none() {
                let waited = at.time > entry.offered.time;
                saw(if waited { KINDS[2] } else { KINDS[1] });
            }
        }
    }

    fn has_moved(&self) -> bool {
        let copies = self.messages.iter().flat_map(|(_, copies)| *copies);
        let places: Vec<_> = copies.map(|copy| (copy.store_host, copy.queue_id)).collect();
        places.iter().any(|place| *place != places[0])
    }

    fn was_resumed(&self, from: Moment, to: Moment) -> bool {
        self.resumes.iter().any(|&resume| is_between(resume, from, to))
    }

    fn awaited_call_failed(&self, from: Moment, to: Moment) -> bool {
        let mut calls = self.messages.iter().map(|message| message.0).filter(|e| e.is_awaited);
        calls.any(|e| e.failure().is_some() && e.heard.is_some_and(|at| is_between(at, from, to)))
    }
}
