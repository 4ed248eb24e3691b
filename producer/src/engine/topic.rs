//! One topic's records, from the moment that the engine takes them until they have their results.

use std::sync::Arc;
use std::time::Duration;

use foldhash::HashMap;
use rktmq_client::Error;
use rktmq_protocol::OrderKey;
use rktmq_protocol::header::SendResponse;
use tokio::time::Instant;

use super::context::Context;
use super::dispatch::{Dispatch, MAX_BATCH_WAIT, Turns};
use super::doubts::{Doubts, Ended};
use super::flight::Flight;
use super::lanes::{Lanes, UNPLACED};
use super::retry;
use super::routing::Routing;
use super::timeouts::Timeouts;
use super::verdict::{Next, Verdict};
use crate::receipt::{Ack, Durability};
use crate::record::Record;

/// How often waiting records look again, since a broker's health changes with time alone.
const RECHECK: Duration = Duration::from_millis(100);
const MAX_WEAK_COPIES: u32 = 3;

pub(super) struct Topic {
    /// Its place in the engine's list and in the memory budget.
    id: usize,
    pub(super) routing: Routing,
    pub(super) lanes: Lanes,
    pub(super) doubts: Doubts,
    timeouts: Timeouts,
    /// Records that can never be sent. They fail before any later one of their key is sent.
    rejected: Vec<(Record, Error)>,
    /// It has had a message with an order key.
    pub(super) is_ordered: bool,
    turns: Turns,
}

impl Topic {
    pub(super) fn new(id: usize, name: &str, context: &Context) -> Self {
        Self {
            id,
            routing: Routing::new(name, &context.shared, context.now),
            lanes: Lanes::new(),
            doubts: Doubts::default(),
            timeouts: Timeouts::default(),
            rejected: Vec::new(),
            is_ordered: false,
            turns: Turns::new(),
        }
    }

    /// Takes over the client's route if it has changed.
    pub(super) fn follow_route(&mut self, context: &mut Context) {
        let Some(route) = self.routing.update(&context.shared) else { return };
        self.routing.targets.follow(
            &route,
            &mut context.brokers,
            &context.shared.client,
            context.now,
        );
        context.shared.intake.set_queues(self.id, route.write_queues());
    }

    pub(super) fn accept(&mut self, mut record: Record, context: &Context) {
        (record.admitted, record.clock_start) = (context.now, context.now);
        // A new record's timeout ends after all earlier ones'.
        if self.timeouts.earliest.is_none() || record.submission.start_by.is_some() {
            self.timeouts.watch(&record, &context.shared.settings);
        }
        if self.routing.is_current && !self.lanes.has_unplaced() {
            self.place(record, context);
        } else {
            self.lanes.push_unplaced(record);
        }
    }

    fn place(&mut self, record: Record, context: &Context) {
        self.is_ordered |= record.key().is_some();
        match self.routing.pin_for(record.submission.message(), &context.shared) {
            Ok(pin) => self.lanes.push(record, pin),
            Err(invalid) => {
                self.routing.suspect();
                self.rejected.push((record, invalid.into()));
            }
        }
    }

    /// Fails what is late and sends what can leave. Returns when to call this again, if any record
    /// still waits.
    pub(super) fn advance(&mut self, context: &mut Context) -> Option<Instant> {
        self.follow_route(context);
        self.leave_dropped_queues();
        while self.routing.is_current
            && let Some(record) = self.lanes.all[UNPLACED].lane.pop_front()
        {
            self.timeouts.watch(&record, &context.shared.settings);
            self.place(record, context);
        }
        let mut failed = std::mem::take(&mut self.rejected);
        failed.extend(self.timeouts.take_late(&mut self.lanes, &mut self.routing, context));
        if !failed.is_empty() {
            self.fail(failed, context);
        }
        let Self { routing, lanes, doubts, rejected, .. } = self;
        Dispatch { topic: self.id, routing, lanes, doubts, rejected, context }.run(&mut self.turns);
        self.lanes.tidy();
        if !self.rejected.is_empty() {
            return Some(context.now);
        }
        (!self.lanes.occupied.is_empty()).then(|| self.next_look(context))
    }

    /// A queue that has been taken out of the route on purpose finishes what it has, if it still
    /// can. Once it refuses, its waiting records follow their keys to the new queues.
    fn leave_dropped_queues(&mut self) {
        for index in 0..self.lanes.occupied.len() {
            let lane: usize = self.lanes.occupied[index];
            let entry = &self.lanes.all[lane];
            if !entry.in_flight
                && entry.lane.head().is_some_and(Record::has_failed)
                && entry.pin.as_ref().is_some_and(|pin| self.routing.has_dropped(pin))
            {
                self.lanes.unpin(lane);
            }
        }
    }

    /// Whether this is an acknowledgement that must wait among the [doubts](super::doubts).
    pub(super) fn is_in_doubt(&self, ended: &Ended, context: &Context) -> bool {
        let target = &self.routing.targets.all[ended.flight.target];
        matches!(ended.verdict, Verdict::Stored(..))
            && self.doubts.cover(&context.brokers[ended.broker], target)
    }

    /// Gives the records of a request that has ended their results, or another attempt.
    pub(super) fn settle(&mut self, ended: Ended, context: &mut Context) {
        let Ended { mut flight, mut verdict, broker } = ended;
        let (now, lane) = (context.now, flight.lane);
        self.lanes.all[lane].in_flight = false;
        let target = &mut self.routing.targets.all[flight.target];
        target.open_batches -= usize::from(flight.is_open_batch);
        if target.broker != broker && matches!(verdict, Verdict::Stored(..)) {
            verdict = Verdict::of_replaced_master(&context.brokers[broker].address);
        }
        if verdict.is_final() {
            target.answered(now);
            self.lanes.all[lane].progress_at = Some(now);
        }
        if let [single] = &flight.records[..]
            && verdict.is_final()
            && !flight.is_oneway()
        {
            target.learn(&single.submission, matches!(verdict, Verdict::Stored(..)));
        }
        let failure = match verdict {
            Verdict::Written => return context.ledger.succeed(&mut flight.records[0], None, now),
            Verdict::NeedsNoKeys => {
                target.allow_keyless();
                return self.put_back(flight.records.remove(0), lane, context);
            }
            Verdict::Stored(response, durability) => {
                return self.acknowledge(flight, response, durability, broker, context);
            }
            Verdict::Failed(failure) => failure,
        };
        tracing::debug!(topic = &*self.routing.name, error = %failure.error, next = ?failure.next, "an attempt failed");
        match failure.next {
            Next::Retry => {
                target.failed(&failure.error, flight.started, now);
                self.routing.suspect();
            }
            Next::SetFifo(fifo) if retry::changes_keys(&flight, fifo) => {
                self.routing.is_fifo = fifo
            }
            _ => {}
        }
        let (elapsed, brokers) =
            (now - flight.started, self.routing.targets.listed().count() as u32);
        let (again, failed) =
            retry::sort_out(flight, &failure, elapsed, brokers, &context.shared.settings);
        self.requeue(again, lane, context);
        self.fail(
            failed.into_iter().map(|record| (record, failure.error.clone())).collect(),
            context,
        );
    }

    fn acknowledge(
        &mut self,
        flight: Flight,
        response: SendResponse,
        durability: Durability,
        broker: usize,
        context: &mut Context,
    ) {
        let Flight { mut records, mut queue, lane, target, .. } = flight;
        // A broker moves a message with a priority to that priority's queue.
        queue.id = u32::try_from(response.queue_id).unwrap_or(queue.id);
        let broker = context.brokers[broker].address.clone();
        let ack = Arc::new(Ack { response, durability, queue, broker });
        let resend = durability != Durability::Ok && context.shared.settings.resend_weak;
        for (index, record) in records.iter_mut().enumerate() {
            if resend {
                let history = record.note_attempt(target, true);
                (history.weak, history.clock_is_fixed) = (Some((ack.clone(), index)), true);
                if history.possible_copies < MAX_WEAK_COPIES {
                    continue;
                }
            }
            self.lanes.release(record);
            context.ledger.succeed(record, Some((&ack, index)), context.now);
        }
        if resend {
            records.retain(|record| !record.completer.is_done());
            self.requeue(records, lane, context);
        }
    }

    /// Puts records back at the head of their lane, in their order.
    fn requeue(&mut self, records: Vec<Record>, lane: usize, context: &Context) {
        for record in records.into_iter().rev() {
            context.shared.meters.retried(record.submission.len());
            self.put_back(record, lane, context);
        }
    }

    fn put_back(&mut self, record: Record, lane: usize, context: &Context) {
        self.timeouts.watch(&record, &context.shared.settings);
        self.lanes.push_front(record, lane);
    }

    /// Fails records. The later messages of their order keys fail too, since they must not
    /// overtake, and the keys are paused before any caller can see a result.
    pub(super) fn fail(&mut self, mut failed: Vec<(Record, Error)>, context: &mut Context) {
        let mut first_failed: HashMap<OrderKey, u64> = HashMap::default();
        let breaks_key = |record: &&Record| record.key().is_some() && !record.has_weak_receipt();
        for record in failed.iter().map(|(record, _)| record).filter(breaks_key) {
            let Some(key) = record.key() else { continue };
            let first = first_failed.entry(key.clone()).or_insert(record.sequence);
            *first = record.sequence.min(*first);
        }
        if !first_failed.is_empty() {
            let mut followers: Vec<Record> = self.lanes.extract(|_, record| {
                record
                    .key()
                    .and_then(|key| first_failed.get(key))
                    .is_some_and(|&first| record.sequence > first)
            });
            for (key, &first) in &first_failed {
                self.lanes.extract_parked(key, first, &mut followers);
            }
            let (intake, name) = (&context.shared.intake, &self.routing.name);
            let all = failed.iter().map(|(record, _)| record).chain(&followers);
            for mut untaken in intake.pause(name, all.filter(breaks_key)) {
                untaken.admitted = context.now;
                followers.push(untaken);
            }
            for record in followers {
                let Some(error) = record.key().map(|key| intake.held_back(name, key)) else {
                    continue;
                };
                failed.push((record, error));
            }
        }
        for (record, error) in failed {
            self.lanes.release(&record);
            context.ledger.fail(record, error, context.now);
        }
    }

    /// Fails every waiting record. Those in pinned lanes fail only with `pinned_too`.
    pub(super) fn fail_waiting(&mut self, pinned_too: bool, cause: &Error, context: &mut Context) {
        let is_pinned: Vec<bool> = self.lanes.all.iter().map(|entry| entry.pin.is_some()).collect();
        let records = self.lanes.extract(|lane, _| pinned_too || !is_pinned[lane]);
        let mut failed: Vec<(Record, Error)> = std::mem::take(&mut self.rejected);
        failed.extend(records.into_iter().map(|record| (record, cause.clone())));
        self.fail(failed, context);
    }

    /// When to advance again if nothing else happens.
    fn next_look(&self, context: &Context) -> Instant {
        let shared = self
            .lanes
            .occupied
            .iter()
            .map(|&lane| &self.lanes.all[lane])
            .filter(|entry| entry.pin.is_none());
        let batches = shared.filter_map(|entry| Some(entry.lane.head()?.admitted + MAX_BATCH_WAIT));
        let backoffs = self.routing.targets.all.iter().map(|target| target.backoff_until);
        let dials = self
            .routing
            .targets
            .all
            .iter()
            .filter_map(|target| context.brokers[target.broker].dial_wait_end());
        let times = batches.chain(backoffs).chain(dials).filter(|&time| time > context.now);
        times.chain(self.timeouts.earliest).fold(context.now + RECHECK, Instant::min)
    }
}
