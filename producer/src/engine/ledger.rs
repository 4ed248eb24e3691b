//! Where every record ends: its one result, its permits, and the flushes that wait for it.

use std::mem::replace;
use std::sync::Arc;

use rktmq_client::Error;
use tokio::sync::oneshot;
use tokio::time::Instant;
use tracing::Span;

use crate::builder::Setup;
use crate::receipt::Ack;
use crate::record::{Contents, Listener, Record};
use crate::spent::Spent;
use crate::unread::Unread;
use crate::{Outcome, Receipt, SendError, Sent, Undelivered, telemetry};

struct Flush {
    /// It waits for the records admitted before this one.
    sequence: u64,
    remaining: usize,
    /// Failures that nobody else is sure to hear of. They outlive a flush that is cancelled.
    unheard: Option<Undelivered>,
    /// Its other failures.
    report: Option<Undelivered>,
    listener: oneshot::Sender<Option<Undelivered>>,
}

pub(super) struct Ledger {
    setup: Arc<Setup>,
    /// The time of the engine's current step.
    pub(super) now: Instant,
    /// Records without a result.
    pub(super) live: usize,
    next_sequence: u64,
    /// Permits taken and freed in this step.
    taken: usize,
    freed: usize,
    spent: Vec<Record>,
    flushes: Vec<Flush>,
    /// All failures count for the close from now on.
    pub(super) closing: bool,
}

impl Ledger {
    pub(super) fn new(setup: Arc<Setup>) -> Self {
        Self {
            setup,
            now: Instant::now(),
            live: 0,
            next_sequence: 0,
            taken: 0,
            freed: 0,
            spent: Vec::new(),
            flushes: Vec::new(),
            closing: false,
        }
    }

    pub(super) fn admit(&mut self, record: &mut Contents) {
        (record.admitted, record.sequence) = (self.now, self.next_sequence);
        self.next_sequence += 1;
        self.live += 1;
        self.taken += record.cost as usize;
    }

    pub(super) fn flush(&mut self, listener: oneshot::Sender<Option<Undelivered>>) {
        for cancelled in self.flushes.extract_if(.., |flush| flush.listener.is_closed()) {
            Undelivered::add(&mut self.setup.unreported.lock(), cancelled.unheard);
        }
        let (unheard, report) = match self.closing {
            true => (None, self.setup.unreported.lock().clone()),
            false => (self.setup.unreported.lock().take(), None),
        };
        self.flushes.push(Flush {
            sequence: self.next_sequence,
            remaining: self.live,
            unheard,
            report,
            listener,
        });
    }

    /// `ack` is the broker's answer and the record's place in the request; a one-way send has none.
    pub(super) fn succeed(&mut self, mut record: Record, ack: Option<(&Arc<Ack>, usize)>) {
        let receipt = |id: &crate::MessageId, offset: usize| {
            ack.map(|(ack, index)| Receipt {
                id: id.clone(),
                ack: ack.clone(),
                index: index + offset,
            })
        };
        if telemetry::is_watched(&self.setup, &record.span) {
            for (offset, prepared) in record.messages().enumerate() {
                self.report(&record, prepared, Ok(receipt(prepared.id(), offset).as_ref()));
            }
        }
        self.close_account(&record);
        record.span = Span::none();
        match (replace(&mut record.listener, Listener::Told), receipt(record.first.id(), 0)) {
            (Listener::Receipt(listener), Some(receipt)) => drop(listener.send(Ok(receipt))),
            (Listener::Oneway(listener), _) => drop(listener.send(Ok(()))),
            // Only a record with a one-way listener is sent one-way.
            _ => {}
        }
        if Spent::is_worth_keeping(&record) {
            self.spent.push(record);
        }
    }

    pub(super) fn fail(&mut self, mut record: Record, cause: Error) {
        let history = record.history.take().unwrap_or_default();
        if let Some((ack, index)) = &history.weak {
            return self.succeed(record, Some((ack, *index)));
        }
        let outcome =
            if history.possible_copies > 0 { Outcome::MaybeStored } else { Outcome::NotStored };
        for prepared in record.messages() {
            self.report(&record, prepared, Err((&cause, outcome)));
        }
        let (sequence, count) = (record.sequence, record.len());
        self.close_account(&record);
        let error =
            SendError::new(cause.clone(), outcome, history.attempts, record.first, record.rest);
        let is_awaited = |flush: &Flush| sequence < flush.sequence && !flush.listener.is_closed();
        let is_counted = self.closing || self.flushes.iter().any(is_awaited);
        let error = Unread::new(error, (!is_counted).then(|| self.setup.unreported.clone()));
        let heard = match record.listener {
            Listener::Receipt(listener) => listener.send(Err(error)).is_ok(),
            Listener::Oneway(listener) => listener.send(Err(error)).is_ok(),
            Listener::Told => false,
        };
        let mut needs_keeper = is_counted && !heard && !self.closing;
        for flush in self.flushes.iter_mut().filter(|flush| sequence < flush.sequence) {
            let keeps = !flush.listener.is_closed() && std::mem::take(&mut needs_keeper);
            let report = if keeps { &mut flush.unheard } else { &mut flush.report };
            Undelivered::count(report, &cause, outcome, count);
        }
        if self.closing || needs_keeper {
            Undelivered::count(&mut self.setup.unreported.lock(), &cause, outcome, count);
        }
    }

    /// Gives permits back, once for all of a step's results, and answers flushes.
    pub(super) fn end_step(&mut self) {
        let (taken, freed) = (std::mem::take(&mut self.taken), std::mem::take(&mut self.freed));
        self.setup.meters.buffered(taken as isize - freed as isize);
        self.setup.room.permits.add_permits(freed);
        self.setup.spent.keep(&mut self.spent);
        if self.live == 0 {
            self.setup.spent.clear();
        }
        for flush in self.flushes.extract_if(.., |flush| flush.remaining == 0) {
            let mut report = flush.unheard.clone();
            Undelivered::add(&mut report, flush.report);
            if flush.listener.send(report).is_err() {
                Undelivered::add(&mut self.setup.unreported.lock(), flush.unheard);
            }
        }
    }

    fn close_account(&mut self, record: &Contents) {
        self.live -= 1;
        self.freed += record.cost as usize;
        for flush in self.flushes.iter_mut().filter(|flush| record.sequence < flush.sequence) {
            flush.remaining -= 1;
        }
    }

    fn report(
        &self,
        record: &Contents,
        prepared: &rktmq_protocol::Prepared,
        result: Result<Option<&Receipt>, (&Error, Outcome)>,
    ) {
        let elapsed = self.now - record.admitted;
        let sent = Sent { message: prepared.message(), id: prepared.id(), result, elapsed };
        telemetry::report(&self.setup, &record.span, &sent);
    }
}
