//! One broker as one topic uses it: its queues, its back-off, and what may be batched for it.

use std::time::Duration;

use rktmq_client::{Error, ErrorKind};
use rktmq_protocol::{Queue, Version};
use tokio::time::Instant;

use super::health::SLOW;
use crate::record::Submission;

const FIRST_BACKOFF: Duration = Duration::from_millis(20);
/// The back-off doubles up to 640 ms.
const MAX_DOUBLINGS: u32 = 5;

/// What is known of messages without keys. A compaction topic refuses such a message alone. In a
/// batch it acknowledges the message and later discards it. No route shows a topic's kind.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Keyless {
    Unknown,
    Refused,
    Stored,
}

/// How a batchable record may travel to a broker.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Batching {
    /// In a batch, which records without keys may or may not join.
    Allowed {
        keyless: bool,
    },
    /// Alone, because the answer will tell whether batches are safe.
    Trial,
    Never,
}

pub(super) struct Target {
    /// Its place among the producer's brokers. A new master has a new one.
    pub(super) broker: usize,
    /// Empty once it has left the route.
    pub(super) queues: Vec<Queue>,
    /// The route keeps it only so that order keys stay where they are.
    pub(super) is_absent: bool,
    /// Some route has listed another server that could become its master. That stays true, since a
    /// replica that has left may be back and elected before the next lookup.
    pub(super) has_replicas: bool,
    pub(super) next_queue: usize,
    /// When it is next due a request, on the clock of [`Targets`](super::targets::Targets).
    pub(super) turn: u64,
    pub(super) open_batches: usize,
    pub(super) backoff_until: Instant,
    failures: u32,
    /// The newest failure, which explains records that never got an attempt.
    pub(super) last_error: Option<(Instant, Error)>,
    /// When the broker last made progress without failing this topic.
    pub(super) progress_at: Option<Instant>,
    keyless: Keyless,
    /// Until then, other records wait for the answer to a trial instead of going alone too.
    trial_until: Option<Instant>,
}

impl Target {
    pub(super) fn new(broker: usize, next_queue: usize, turn: u64, now: Instant) -> Self {
        Self {
            broker,
            queues: Vec::new(),
            is_absent: false,
            has_replicas: false,
            next_queue,
            turn,
            open_batches: 0,
            backoff_until: now,
            failures: 0,
            last_error: None,
            progress_at: None,
            keyless: Keyless::Unknown,
            trial_until: None,
        }
    }

    /// `version` is the broker's release, if it has answered on this connection.
    pub(super) fn batching(&self, head: &Submission, version: Option<Version>) -> Batching {
        let Some(version) = version else { return Batching::Trial };
        // Before 4.9.0, a DLedger store refuses a batch or may give it wrong offsets.
        if version < Version::V4_9_0 {
            return Batching::Never;
        }
        let keyless = version < Version::V5_0_0 || self.keyless == Keyless::Stored;
        match self.keyless {
            _ if keyless || head.message().has_keys() => Batching::Allowed { keyless },
            Keyless::Unknown => Batching::Trial,
            _ => Batching::Never,
        }
    }

    /// Whether this is an explicit batch that a compaction topic would acknowledge and then lose a
    /// part of, and this topic may be one. No member can go ahead as a trial, so the broker is asked.
    pub(super) fn must_ask(&self, head: &Submission, version: Option<Version>) -> bool {
        self.keyless != Keyless::Stored
            && version.is_none_or(|version| version >= Version::V5_0_0)
            && head.is_keyless_batch()
    }

    /// Notes the broker's answer to that question.
    pub(super) fn allow_keyless(&mut self) {
        self.keyless = Keyless::Stored;
    }

    pub(super) fn start_trial(&mut self, now: Instant) {
        self.trial_until.get_or_insert(now + SLOW);
    }

    /// A slow broker is waited for only once. After that, records go singly until it answers.
    pub(super) fn awaits_trial(&self, now: Instant) -> bool {
        self.trial_until.is_some_and(|until| now < until)
    }

    /// Notes the broker's final answer to a request of only this message.
    pub(super) fn learn(&mut self, single: &Submission, was_stored: bool) {
        if single.rest.is_empty() && !single.message().has_keys() {
            self.keyless = if was_stored { Keyless::Stored } else { Keyless::Refused };
        }
    }

    /// Notes that the broker has dealt with a request.
    pub(super) fn answered(&mut self, now: Instant) {
        (self.failures, self.trial_until, self.progress_at) = (0, None, Some(now));
    }

    /// Backs off, once for all the requests that one fault ends.
    pub(super) fn failed(&mut self, error: &Error, started: Instant, now: Instant) {
        self.last_error = Some((now, error.clone()));
        self.trial_until.take_if(|_| error.kind() != ErrorKind::Timeout);
        if started >= self.backoff_until {
            self.backoff_until = now + FIRST_BACKOFF * (1 << self.failures);
            self.failures = MAX_DOUBLINGS.min(self.failures + 1);
        }
    }

    /// Counts the broker's progress, on any topic, unless it is failing this one. The upload that
    /// follows a single quick fault still counts, since no answer can clear the fault before it ends.
    pub(super) fn note_progress(&mut self, at: Option<Instant>, is_uploading: bool) {
        let was_silent: bool =
            self.last_error.as_ref().is_some_and(|(_, error)| error.kind() == ErrorKind::Timeout);
        if self.failures == 0 || (self.failures == 1 && is_uploading && !was_silent) {
            self.progress_at = self.progress_at.max(at);
        }
    }
}

#[cfg(test)]
mod tests {
    use rktmq_protocol::Message;

    use super::*;
    use crate::record::Record;

    #[test]
    fn batches_wait_for_the_release_and_on_5_x_for_a_stored_message_without_keys() {
        let keyless = Record::sample(0, Message::new("t", "x")).submission;
        let keyed = Record::sample(0, Message::new("t", "x").key("k")).submission;
        let (mut target, v5) = (Target::new(0, 0, 0, Instant::now()), Some(Version::V5_3_3));
        assert_eq!(target.batching(&keyed, None), Batching::Trial);
        assert_eq!(target.batching(&keyed, Some(Version(373))), Batching::Never);
        assert_eq!(
            target.batching(&keyless, Some(Version::V4_9_8)),
            Batching::Allowed { keyless: true }
        );
        assert_eq!(target.batching(&keyed, v5), Batching::Allowed { keyless: false });
        target.learn(&keyed, true);
        assert_eq!(target.batching(&keyless, v5), Batching::Trial);
        target.learn(&keyless, false);
        assert_eq!(target.batching(&keyless, v5), Batching::Never);
        target.learn(&keyless, true);
        assert_eq!(target.batching(&keyless, v5), Batching::Allowed { keyless: true });
    }
}
