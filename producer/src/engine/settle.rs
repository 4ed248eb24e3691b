//! What becomes of records after an attempt, or when their time is up: a result or another try.

use std::collections::HashMap;
use std::sync::Arc;

use rktmq_client::{Error, ErrorKind};
use rktmq_protocol::{OrderKey, Queue, ResponseCode};
use tokio::time::Instant;

use super::flight::Flight;
use super::health::{SLOW, Standing};
use super::ledger::Ledger;
use super::topic::{Topic, World};
use super::verdict::{Failure, Next, Verdict};
use crate::Durability;
use crate::receipt::Ack;
use crate::record::{Contents, Record};

/// As many as back-off allows in 10 s. Other messages' successes end a back-off, so one that is
/// stored and then failed every time would otherwise leave hundreds of copies.
const MAX_POSSIBLE_COPIES: u32 = 20;
const MAX_WEAK_COPIES: u32 = 3;

impl Topic {
    pub(super) fn settle(&mut self, mut flight: Flight, verdict: Verdict, world: &mut World<'_>) {
        let target = &mut self.targets.all[flight.target];
        target.open_batches -= usize::from(flight.is_open_batch);
        if let Some(pinned) = flight.lane.as_ref().and_then(|lane| self.pinned.lanes.get_mut(lane))
        {
            pinned.in_flight = false;
        }
        let options = &world.setup.options;
        let fair_time = SLOW.min(options.attempt_timeout).min(options.timeout / 4);
        let was_hasty = flight.deadline < flight.started + fair_time;
        let evidence = match &verdict {
            Verdict::Stored(..) => Some(Standing::Good),
            Verdict::Written => None,
            // One message's haste says nothing of a broker.
            Verdict::Failed(failure) if failure.error.kind() == ErrorKind::Timeout && was_hasty => {
                None
            }
            Verdict::Failed(failure) => Some(failure.evidence),
        };
        world.brokers[target.broker].finish(flight.started, world.now, evidence);
        match verdict {
            Verdict::Written => {
                target.succeed();
                flight
                    .records
                    .into_iter()
                    .for_each(|record| self.succeed(record, None, world.ledger));
            }
            Verdict::Stored(response, durability) => {
                target.succeed();
                let (queue, broker) = (flight.queue.clone(), flight.address.clone());
                let ack = Arc::new(Ack { response, durability, queue, broker });
                let resend = durability != Durability::Ok && world.setup.options.resend_weak;
                let mut again = Vec::new();
                for (index, mut record) in
                    std::mem::take(&mut flight.records).into_iter().enumerate()
                {
                    if resend && note_attempt(&mut record, flight.target, true) < MAX_WEAK_COPIES {
                        record.history().weak = Some((ack.clone(), index));
                        again.push(record);
                    } else {
                        self.succeed(record, Some((&ack, index)), world.ledger);
                    }
                }
                self.requeue(again, flight.lane.as_ref(), world);
            }
            Verdict::Failed(failure) => self.settle_failure(flight, failure, world),
        }
    }

    fn settle_failure(&mut self, flight: Flight, failure: Failure, world: &mut World<'_>) {
        let Failure { error, maybe_stored, next, .. } = failure;
        tracing::debug!(topic = &*self.name, %error, ?next, "an attempt failed");
        let may_repeat =
            !maybe_stored || (world.setup.options.retry_unknown && !flight.records[0].is_oneway());
        let brokers = self.targets.listed().count() as u32;
        let max_attempts = match next {
            Next::Elsewhere => brokers,
            // Waiting does not bring a deleted topic back.
            _ if error.code() == Some(ResponseCode::TOPIC_NOT_EXIST) => 2 * brokers + 1,
            _ => u32::MAX,
        };
        let target = &mut self.targets.all[flight.target];
        let may_retry = match next {
            Next::GiveUp => false,
            Next::Split => flight.records.len() > 1,
            Next::SetFifo(fifo) => {
                let can_help = flight.fifo != fifo
                    && flight.records.iter().any(|record| record.key().is_some());
                self.fifo = if can_help { fifo } else { self.fifo };
                can_help
            }
            Next::NeedTimers => {
                world.brokers[target.broker].note_no_timers(world.now);
                flight.lane.is_none()
            }
            Next::Elsewhere => may_repeat,
            Next::Retry => {
                target.fail(flight.started, world.now);
                world.setup.client.suspect_route(&self.name);
                self.problem = Some((world.now, error.clone()));
                may_repeat
            }
        };
        let (mut again, mut failed) = (Vec::new(), Vec::new());
        for mut record in flight.records {
            let copies = note_attempt(&mut record, flight.target, maybe_stored);
            record.history().last_error = Some(error.clone());
            record.batchable &= next != Next::Split;
            if may_retry && copies < MAX_POSSIBLE_COPIES && record.history().attempts < max_attempts
            {
                again.push(record);
            } else {
                failed.push(record);
            }
        }
        self.requeue(again, flight.lane.as_ref(), world);
        self.fail(failed, Some(&error), world.ledger);
    }

    /// Puts records back at the head of their lane, in their order.
    fn requeue(&mut self, records: Vec<Record>, pinned: Option<&Queue>, world: &World<'_>) {
        for record in records.into_iter().rev() {
            world.setup.meters.retried(record.len());
            self.watch_expiry(&record);
            match pinned {
                Some(queue) => {
                    self.pinned.lanes.entry(queue.clone()).or_default().lane.push_front(record)
                }
                None => self.shared_lane(&record).push_front(record),
            }
        }
    }

    /// Fails the records that have too little time left for an attempt.
    pub(super) fn expire(&mut self, now: Instant, ledger: &mut Ledger) {
        if self.expiry.is_none_or(|expiry| now < expiry) {
            return;
        }
        let mut earliest: Option<Instant> = None;
        // Those that are nearly there go too, which keeps these scans rare.
        let late = self.extract(true, |record| {
            let expiry = record.deadline() - record.useful_time();
            let is_late = expiry <= now + record.useful_time();
            if !is_late {
                earliest = Some(earliest.map_or(expiry, |earliest| earliest.min(expiry)));
            }
            is_late
        });
        self.expiry = earliest;
        self.fail(late, None, ledger);
    }

    /// Fails all waiting records; those bound to a queue only with `pinned_too`.
    pub(super) fn fail_waiting(&mut self, pinned_too: bool, cause: &Error, ledger: &mut Ledger) {
        // Each round may free records that were parked behind it.
        while let records = self.extract(pinned_too, |_| true)
            && !records.is_empty()
        {
            self.fail(records, Some(cause), ledger);
        }
    }

    /// Fails records, and with them the later waiting messages of their order keys, which must
    /// not overtake. Without a `cause`, their time ran out.
    pub(super) fn fail(
        &mut self,
        records: Vec<Record>,
        cause: Option<&Error>,
        ledger: &mut Ledger,
    ) {
        let mut broken: HashMap<OrderKey, u64> = HashMap::new();
        for record in records {
            if let Some(key) = record.key().filter(|_| !record.has_weak_receipt()) {
                broken.entry(key.clone()).or_insert(record.sequence);
                let parked = self.pinned.unpark(key);
                self.place_again(parked);
            }
            let cause = cause.cloned().unwrap_or_else(|| self.why_late(&record));
            self.release(&record);
            ledger.fail(record, cause);
        }
        if broken.is_empty() {
            return;
        }
        let follows = |record: &Contents| {
            record
                .key()
                .and_then(|key| broken.get(key))
                .is_some_and(|&failed| record.sequence > failed)
        };
        let text = "an earlier message with its order key failed; send both again, in order";
        let held_back = Error::new(ErrorKind::EarlierFailed, text);
        let mut followers = Vec::new();
        self.pinned.extract(&mut followers, &mut &follows);
        self.arrived.extract(&mut followers, &mut &follows);
        for record in followers {
            self.release(&record);
            ledger.fail(record, held_back.clone());
        }
    }

    fn why_late(&self, record: &Contents) -> Error {
        let topics = self
            .problem
            .as_ref()
            .filter(|(at, _)| *at >= record.admitted)
            .map(|problem| &problem.1);
        record.last_error().or(topics).cloned().unwrap_or_else(|| {
            let waited_for =
                if self.routed { "a broker to answer earlier messages" } else { "a route" };
            let text = format!(
                "it waited {:?} for {waited_for}; check the servers' health",
                record.timeout
            );
            Error::new(ErrorKind::Timeout, text)
        })
    }

    fn succeed(&mut self, record: Record, ack: Option<(&Arc<Ack>, usize)>, ledger: &mut Ledger) {
        self.release(&record);
        ledger.succeed(record, ack);
    }

    fn release(&mut self, record: &Contents) {
        self.live -= 1;
        if record.pinned {
            let parked = self.pinned.release(record);
            self.place_again(parked);
        }
    }

    /// Parked records are older than any of their key that have arrived since.
    fn place_again(&mut self, parked: Vec<Record>) {
        for record in parked.into_iter().rev() {
            self.watch_expiry(&record);
            self.arrived.push_front(record);
        }
    }

    fn extract(
        &mut self,
        pinned_too: bool,
        mut unwanted: impl FnMut(&Contents) -> bool,
    ) -> Vec<Record> {
        let mut out = Vec::new();
        if pinned_too {
            self.pinned.extract(&mut out, &mut unwanted);
        }
        self.shared
            .iter_mut()
            .chain([&mut self.arrived])
            .for_each(|lane| lane.extract(&mut out, &mut unwanted));
        out
    }
}

/// Returns how many copies there may now be.
pub(super) fn note_attempt(record: &mut Contents, target: usize, maybe_stored: bool) -> u32 {
    let history = record.history();
    history.attempts += 1;
    history.last_target = target;
    history.possible_copies += u32::from(maybe_stored);
    history.possible_copies
}
