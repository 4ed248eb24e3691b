//! Where every record ends: its one result, its room in the budget, and the flushes that wait for it.

use std::sync::Arc;
use std::task::Waker;

use rktmq_client::Error;
use rktmq_protocol::Prepared;
use tokio::time::Instant;

use crate::delivery::Slot;
use crate::error::{Outcome, SendError};
use crate::failure::Failure;
use crate::intake::FlushSender;
use crate::interceptor::Sent;
use crate::receipt::{Ack, Receipt};
use crate::record::{AccountId, Record};
use crate::shared::Shared;

struct Flush {
    /// It waits for the records with a lower sequence number than this.
    end: u64,
    remaining: u64,
    failures: Vec<Arc<Failure>>,
    sender: FlushSender,
}

pub(super) struct Ledger {
    shared: Arc<Shared>,
    /// How many records have had their results.
    pub(super) settled: u64,
    flushes: Vec<Flush>,
    /// The room and the callers of the results since the last [`publish`](Self::publish).
    freed: Vec<(AccountId, usize)>,
    callers: Vec<Waker>,
}

impl Ledger {
    pub(super) fn new(shared: Arc<Shared>) -> Self {
        Self { shared, settled: 0, flushes: Vec::new(), freed: Vec::new(), callers: Vec::new() }
    }

    /// Starts a flush of all records so far. `admitted` is their number.
    pub(super) fn flush(&mut self, sender: FlushSender, admitted: u64) {
        self.flushes.retain(|flush| !flush.sender.is_closed());
        let remaining = admitted - self.settled;
        self.flushes.push(Flush { end: admitted, remaining, failures: Vec::new(), sender });
    }

    /// `ack` is the broker's answer and the record's place in the request. A one-way send has none.
    pub(super) fn succeed(
        &mut self,
        record: &mut Record,
        ack: Option<(&Arc<Ack>, usize)>,
        now: Instant,
    ) {
        if self.shared.is_observed(record.submission.span.as_deref()) {
            for (offset, member) in record.submission.messages().enumerate() {
                let receipt = ack.map(|(ack, index)| Receipt {
                    id: member.id().clone(),
                    ack: ack.clone(),
                    index: index + offset,
                });
                self.report(record, member, Ok(receipt.as_ref()), now);
            }
            record.submission.span = None;
        }
        self.close_account(record, None);
        let result = ack.map_or(Slot::Written, |(ack, index)| Slot::Stored(ack.clone(), index));
        self.callers.extend(record.completer.complete(result));
    }

    pub(super) fn fail(&mut self, mut record: Record, cause: Error, now: Instant) {
        let history = record.history.take().unwrap_or_default();
        if let Some((ack, index)) = &history.weak {
            return self.succeed(&mut record, Some((ack, *index)), now);
        }
        let outcome =
            if history.possible_copies > 0 { Outcome::MaybeStored } else { Outcome::NotStored };
        for member in record.submission.messages() {
            self.report(&record, member, Err((&cause, outcome)), now);
        }
        let failure =
            Failure::new(cause.clone(), outcome, record.submission.len(), &self.shared.unreported);
        self.close_account(&record, Some(&failure));
        let Record { submission, mut completer, .. } = record;
        drop(submission.span);
        let error =
            SendError::new(cause, outcome, history.attempts, submission.first, submission.rest);
        self.callers.extend(completer.complete(Slot::Failed(error, failure)));
    }

    /// Whether there is anything to [publish](Self::publish).
    pub(super) fn has_news(&self) -> bool {
        !self.freed.is_empty() || self.flushes.first().is_some_and(|flush| flush.remaining == 0)
    }

    /// Gives room back and wakes callers, once for many results. Returns how many it woke.
    pub(super) fn publish(&mut self) -> usize {
        if !self.freed.is_empty() {
            self.shared.intake.release(self.freed.drain(..));
        }
        for flush in self.flushes.extract_if(.., |flush| flush.remaining == 0) {
            // If the flush was cancelled, this drops its failures, and they report themselves.
            let _ = flush.sender.send(flush.failures);
        }
        let woken: usize = self.callers.len();
        for caller in self.callers.drain(..) {
            caller.wake();
        }
        woken
    }

    fn close_account(&mut self, record: &Record, failure: Option<&Arc<Failure>>) {
        self.settled += 1;
        let cost = record.submission.cost as usize;
        match self.freed.last_mut() {
            Some((account, sum)) if *account == record.account => *sum += cost,
            _ => self.freed.push((record.account, cost)),
        }
        for flush in self.flushes.iter_mut().filter(|flush| record.sequence < flush.end) {
            flush.remaining -= 1;
            if !flush.sender.is_closed() {
                flush.failures.extend(failure.cloned());
            }
        }
    }

    fn report(
        &self,
        record: &Record,
        member: &Prepared,
        result: Result<Option<&Receipt>, (&Error, Outcome)>,
        now: Instant,
    ) {
        let elapsed = now - record.admitted;
        let sent = Sent { message: member.message(), id: member.id(), result, elapsed };
        self.shared.report(record.submission.span.as_deref(), &sent);
    }
}
