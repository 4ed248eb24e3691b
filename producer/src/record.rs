//! What travels through the producer: one message, or one explicit batch.

use std::sync::Arc;

use rktmq_client::Error;
use rktmq_protocol::{Message, OrderKey, Prepared};
use tokio::time::Instant;
use tracing::Span;

use crate::delivery::Completer;
use crate::receipt::Ack;

/// How the caller sent a message.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Call {
    /// The caller goes on at once, and may read the result much later.
    Enqueued,
    /// The caller waits for the result.
    Awaited,
    /// The caller waits until the message is written.
    Oneway,
}

/// What a caller hands in, after validation.
pub(crate) struct Submission {
    pub(crate) first: Prepared,
    /// The other messages of an explicit batch.
    pub(crate) rest: Box<[Prepared]>,
    pub(crate) call: Call,
    /// `None` unless a subscriber wants it.
    pub(crate) span: Option<Box<Span>>,
    /// It may share a request with other records.
    pub(crate) batchable: bool,
    /// The most bytes that it adds to a request, with its bodies not compressed.
    pub(crate) size: u32,
    /// What it takes of the memory budget.
    pub(crate) cost: u32,
    /// No attempt starts after this.
    pub(crate) start_by: Option<Instant>,
    /// No attempt starts if its broker may have restarted since this time.
    pub(crate) intact_at: Option<Instant>,
}

impl Submission {
    pub(crate) fn message(&self) -> &Message {
        self.first.message()
    }

    pub(crate) fn messages(&self) -> impl Iterator<Item = &Prepared> + Clone {
        std::iter::once(&self.first).chain(&self.rest)
    }

    pub(crate) fn len(&self) -> usize {
        1 + self.rest.len()
    }

    pub(crate) fn key(&self) -> Option<&OrderKey> {
        self.message().ordered_by()
    }

    /// Whether it is an explicit batch in which some message has no keys.
    pub(crate) fn is_keyless_batch(&self) -> bool {
        !self.rest.is_empty() && self.messages().any(|member| !member.message().has_keys())
    }

    /// Its size in a request whose bodies are compressed, if its own body is.
    pub(crate) fn compressed_size(&self) -> Option<usize> {
        let (_, body) = self.first.compressed()?;
        Some(self.size as usize - self.message().body().len() + body.len())
    }

    /// Only an acknowledgement shows that the key's next message cannot overtake this one.
    pub(crate) fn is_oneway(&self) -> bool {
        self.call == Call::Oneway && self.key().is_none()
    }
}

/// A topic, and the part of it that the memory budget counts a record under.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct AccountId {
    pub(crate) topic: u32,
    pub(crate) part: u32,
}

/// A submission that has been admitted. It will get exactly one result.
pub(crate) struct Record {
    /// Boxed, because a record moves from list to list and this is most of its size.
    pub(crate) submission: Box<Submission>,
    /// Its place in the order of admission.
    pub(crate) sequence: u64,
    pub(crate) account: AccountId,
    pub(crate) completer: Completer,
    pub(crate) admitted: Instant,
    /// The timeout counts from here. It moves on while brokers are storing earlier messages.
    pub(crate) clock_start: Instant,
    /// It is counted among its order key's records in a lane.
    pub(crate) holds_key: bool,
    pub(crate) history: Option<Box<History>>,
}

/// Earlier attempts. Most records have none.
#[derive(Default)]
pub(crate) struct History {
    pub(crate) attempts: u32,
    /// The attempts that may have left a copy.
    pub(crate) possible_copies: u32,
    /// The target of the last attempt, to be passed over by the next.
    pub(crate) last_target: usize,
    pub(crate) last_error: Option<Error>,
    /// An attempt has failed, so from now on other messages' progress gains it no time.
    pub(crate) clock_is_fixed: bool,
    /// A receipt with weaker durability, which stands if the resend fails.
    pub(crate) weak: Option<(Arc<Ack>, usize)>,
}

impl Record {
    pub(crate) fn key(&self) -> Option<&OrderKey> {
        self.submission.key()
    }

    /// When its timeout started, given when the brokers that it waits for last made progress.
    pub(crate) fn clock(&self, progress_at: Option<Instant>) -> Instant {
        match &self.history {
            Some(history) if history.clock_is_fixed => self.clock_start,
            _ => progress_at.map_or(self.clock_start, |at| at.max(self.clock_start)),
        }
    }

    /// Notes an attempt that did not give the record its result.
    pub(crate) fn note_attempt(&mut self, target: usize, maybe_stored: bool) -> &mut History {
        let history = self.history.get_or_insert_default();
        history.attempts += 1;
        history.last_target = target;
        history.possible_copies += u32::from(maybe_stored);
        history
    }

    pub(crate) fn last_error(&self) -> Option<&Error> {
        self.history.as_ref()?.last_error.as_ref()
    }

    pub(crate) fn has_failed(&self) -> bool {
        self.history.as_ref().is_some_and(|history| history.clock_is_fixed)
    }

    pub(crate) fn has_weak_receipt(&self) -> bool {
        self.history.as_ref().is_some_and(|history| history.weak.is_some())
    }
}

#[cfg(test)]
impl Record {
    /// A batchable record that nobody waits for.
    pub(crate) fn sample(sequence: u64, message: Message) -> Self {
        let first = Prepared::new(message, "id".into());
        let size = first.size() as u32;
        let (rest, call, now) = (Box::default(), Call::Enqueued, Instant::now());
        let submission = Submission {
            first,
            rest,
            call,
            span: None,
            batchable: true,
            size,
            cost: size,
            start_by: None,
            intact_at: None,
        };
        Self {
            submission: Box::new(submission),
            sequence,
            account: AccountId { topic: 0, part: 0 },
            completer: crate::delivery::Results::new().open(sequence, "id".into()).0,
            admitted: now,
            clock_start: now,
            holds_key: false,
            history: None,
        }
    }
}
