//! What travels through the pipeline: one message, or one explicit batch.

use std::sync::Arc;
use std::time::Duration;

use rktmq_client::Error;
use rktmq_protocol::{OrderKey, Prepared};
use tokio::sync::oneshot;
use tokio::time::Instant;
use tracing::Span;

use crate::Receipt;
use crate::receipt::Ack;
use crate::unread::Unread;

/// Boxed, so that the queues it passes through move a pointer.
pub(crate) type Record = Box<Contents>;

pub(crate) struct Contents {
    pub(crate) first: Prepared,
    /// The other messages of an explicit batch.
    pub(crate) rest: Vec<Prepared>,
    pub(crate) listener: Listener,
    pub(crate) span: Span,
    /// The permits that it holds.
    pub(crate) cost: u32,
    pub(crate) wire_size: usize,
    /// May share a request with other records.
    pub(crate) batchable: bool,
    /// Counted in its order key's pin.
    pub(crate) pinned: bool,
    /// Its place in the order of admission.
    pub(crate) sequence: u64,
    pub(crate) admitted: Instant,
    pub(crate) timeout: Duration,
    pub(crate) history: Option<Box<History>>,
}

/// Who waits for the result.
pub(crate) enum Listener {
    Receipt(oneshot::Sender<Result<Receipt, Unread>>),
    Oneway(oneshot::Sender<Result<(), Unread>>),
    /// The result is out.
    Told,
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
    /// A receipt with weaker durability, which stands if the resend fails.
    pub(crate) weak: Option<(Arc<Ack>, usize)>,
}

impl Contents {
    pub(crate) fn messages(&self) -> impl Iterator<Item = &Prepared> + Clone {
        std::iter::once(&self.first).chain(&self.rest)
    }

    pub(crate) fn len(&self) -> usize {
        1 + self.rest.len()
    }

    pub(crate) fn key(&self) -> Option<&OrderKey> {
        self.first.message().ordered_by()
    }

    pub(crate) fn deadline(&self) -> Instant {
        self.admitted + self.timeout
    }

    /// An attempt with less time than this would only turn "not stored" into "maybe stored".
    pub(crate) fn useful_time(&self) -> Duration {
        Duration::from_millis(50).min(self.timeout / 20)
    }

    /// Only an acknowledgement shows that the key's next message cannot overtake this one.
    pub(crate) fn is_oneway(&self) -> bool {
        matches!(self.listener, Listener::Oneway(_)) && self.key().is_none()
    }

    pub(crate) fn history(&mut self) -> &mut History {
        self.history.get_or_insert_default()
    }

    pub(crate) fn last_error(&self) -> Option<&Error> {
        self.history.as_ref()?.last_error.as_ref()
    }

    pub(crate) fn has_weak_receipt(&self) -> bool {
        self.history.as_ref().is_some_and(|history| history.weak.is_some())
    }
}
