//! One topic's records, from the moment that the engine takes them until they have their results.

use std::cmp::Reverse;
use std::collections::BinaryHeap;
use std::sync::Arc;
use std::time::Duration;

use foldhash::HashMap;
use rktmq_client::{Error, ErrorKind};
use rktmq_protocol::header::SendResponse;
use rktmq_protocol::{OrderKey, Queue};
use tokio::time::Instant;

use super::context::Context;
use super::flight::Flight;
use super::lane::BatchRules;
use super::lanes::{Lanes, TIMERS, UNPLACED};
use super::retry;
use super::routing::Routing;
use super::target::{Batching, Target};
use super::targets::{Pick, Requirements, Targets, lacks_timers};
use super::verdict::{Next, Verdict};
use crate::receipt::{Ack, Durability};
use crate::record::Record;

/// The longest that a record waits for a batch to grow, so that a distant or slow broker does not
/// double its latency.
const MAX_BATCH_WAIT: Duration = Duration::from_millis(10);
/// How often waiting records look again, since a broker's health changes with time alone.
const RECHECK: Duration = Duration::from_millis(100);
const MAX_WEAK_COPIES: u32 = 3;

pub(super) struct Topic {
    /// Its place in the engine's list and in the memory budget.
    id: usize,
    pub(super) routing: Routing,
    pub(super) targets: Targets,
    pub(super) lanes: Lanes,
    /// Records that could not be placed. They fail before any later one is sent.
    rejected: Vec<(Record, Error)>,
    /// The proxy has said that the topic is FIFO.
    fifo: bool,
    /// It has had a message with an order key.
    pub(super) is_ordered: bool,
    /// No waiting record runs out of time before this.
    expiry: Option<Instant>,
    /// The lanes that may send, by the sequence number of their heads. Kept for its memory.
    turns: BinaryHeap<Reverse<(u64, usize)>>,
}

impl Topic {
    pub(super) fn new(id: usize, name: &str, context: &Context) -> Self {
        Self {
            id,
            routing: Routing::new(name, &context.shared, context.now),
            targets: Targets::default(),
            lanes: Lanes::new(),
            rejected: Vec::new(),
            fifo: false,
            is_ordered: false,
            expiry: None,
            turns: BinaryHeap::new(),
        }
    }

    /// Takes over the client's route if it has changed.
    pub(super) fn follow_route(&mut self, context: &mut Context) {
        let Some(route) = self.routing.update(&context.shared) else { return };
        self.targets.follow(&route, &mut context.brokers, &context.shared.client, context.now);
        context.shared.intake.set_queues(self.id, route.write_queues());
    }

    pub(super) fn accept(&mut self, mut record: Record, context: &Context) {
        (record.admitted, record.clock_start) = (context.now, context.now);
        // A new record's timeout ends after all earlier ones'.
        if self.expiry.is_none() || record.submission.start_by.is_some() {
            self.watch_expiry(&record, context);
        }
        if self.routing.is_current && !self.lanes.has_unplaced() {
            self.place(record, context);
        } else {
            self.lanes.push_unplaced(record);
        }
    }

    fn place(&mut self, record: Record, context: &Context) {
        self.is_ordered |= record.key().is_some();
        match self.routing.pin_for(record.submission.message(), &self.targets, &context.shared) {
            Ok(pin) => self.lanes.push(record, pin),
            Err(invalid) => self.rejected.push((record, invalid.into())),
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
            self.watch_expiry(&record, context);
            self.place(record, context);
        }
        if !self.rejected.is_empty() {
            self.routing.suspect();
            let rejected = std::mem::take(&mut self.rejected);
            self.fail(rejected, context);
        }
        self.note_progress(context);
        self.expire(context);
        self.dispatch(context);
        self.probe(context);
        self.lanes.tidy();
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

    /// The lane with the oldest head goes first, so that none starves the others of a window.
    fn dispatch(&mut self, context: &mut Context) {
        for index in 0..self.lanes.occupied.len() {
            self.queue_turn(self.lanes.occupied[index]);
        }
        while let Some(Reverse((_, lane))) = self.turns.pop() {
            let has_moved = match self.lanes.all[lane].pin {
                Some(_) => self.dispatch_pinned(lane, context),
                None => self.routing.is_current && self.dispatch_shared(lane, context),
            };
            if has_moved {
                self.queue_turn(lane);
            }
        }
    }

    fn queue_turn(&mut self, lane: usize) {
        let entry = &self.lanes.all[lane];
        if let Some(head) = entry.lane.head().filter(|_| lane != UNPLACED && !entry.in_flight) {
            self.turns.push(Reverse((head.sequence, lane)));
        }
    }

    fn dispatch_pinned(&mut self, lane: usize, context: &mut Context) -> bool {
        let Some((index, queue)) = self.pinned_target(lane) else {
            let text = format!("a queue of topic {} has no master; start it", self.routing.name);
            self.routing.last_error = Some((context.now, Error::new(ErrorKind::NoMaster, text)));
            self.routing.suspect();
            return false;
        };
        let (target, queue) = (&self.targets.all[index], queue.clone());
        if context.now < target.backoff_until
            || !context.brokers[target.broker].has_room(context.now)
            || !self.prepare_broker(lane, index, &queue, context)
        {
            return false;
        }
        let broker = &context.brokers[self.targets.all[index].broker];
        if lacks_timers(broker) && self.head_has_timer(lane) {
            self.fail_timer(lane, format!("{} runs 4.x", broker.address), context);
        } else {
            self.launch(lane, index, queue, false, context);
        }
        true
    }

    fn dispatch_shared(&mut self, lane: usize, context: &mut Context) -> bool {
        let (waiting, settings) = (&self.lanes.all[lane].lane, &context.shared.settings);
        let Some(head) = waiting.head() else { return false };
        let is_urgent = waiting.is_full() || context.now >= head.admitted + MAX_BATCH_WAIT;
        let needs = Requirements { head, is_urgent, avoid_bad_brokers: settings.avoid_bad_brokers };
        match self.targets.pick(&needs, &context.brokers, context.now) {
            Pick::Wait => return false,
            Pick::NoTimers => {
                self.fail_timer(
                    lane,
                    format!("each broker of topic {} runs 4.x", self.routing.name),
                    context,
                );
            }
            Pick::Target { index, has_fallback } => {
                let may_move_on = has_fallback && settings.retry_unknown;
                let any_queue: Queue = self.targets.all[index].queues[0].clone();
                if !self.prepare_broker(lane, index, &any_queue, context) {
                    return false;
                }
                let queue = self.targets.take_turn(index);
                self.launch(lane, index, queue, may_move_on, context);
            }
        }
        true
    }

    /// Whether a target's broker can be sent the lane's head now. If not, this starts what is
    /// missing: a dial, or the probe that tells a timer the broker's release.
    fn prepare_broker(
        &self,
        lane: usize,
        target: usize,
        queue: &Queue,
        context: &mut Context,
    ) -> bool {
        let broker = &mut context.brokers[self.targets.all[target].broker];
        if !broker.ready(context.now) {
            return false;
        }
        if broker.version.is_none() && self.head_has_timer(lane) {
            broker.probe(&self.routing.wire_name, queue, context.shared.client.link(), context.now);
            return false;
        }
        true
    }

    /// Sends the head of a lane, with as many records as may join it. With `may_move_on`, a silent
    /// broker is given up early.
    fn launch(
        &mut self,
        lane: usize,
        index: usize,
        queue: Queue,
        may_move_on: bool,
        context: &mut Context,
    ) {
        let (now, settings) = (context.now, &context.shared.settings);
        let progress_at = self.lanes.all[lane].progress_at;
        let (entry, target) = (&mut self.lanes.all[lane], &mut self.targets.all[index]);
        let broker = &mut context.brokers[target.broker];
        let Some(head) = entry.lane.head() else { return };
        let (is_pinned, is_batchable) = (entry.pin.is_some(), head.submission.batchable);
        let head_clock = head.clock(progress_at);
        let mut rules: Option<BatchRules> = None;
        match target.batching(&head.submission, broker.version) {
            Batching::Allowed { keyless } if is_batchable => {
                let latest_clock = head_clock + (head_clock + settings.timeout - now);
                let (max_bytes, one_key) = (broker.window.limit(), self.fifo && is_pinned);
                rules = Some(BatchRules { max_bytes, keyless, one_key, latest_clock });
            }
            Batching::Trial if is_batchable => target.start_trial(now),
            _ => {}
        }
        let mut records: Vec<Record> = entry.lane.take_request(rules);
        let mut oldest_clock: Instant = head_clock;
        for record in &mut records {
            record.clock_start = record.clock(progress_at);
            oldest_clock = oldest_clock.min(record.clock_start);
        }
        let mut patience: Duration = oldest_clock + settings.timeout - now;
        if may_move_on {
            patience = patience.min(settings.attempt_timeout).min(settings.timeout / 2);
        }
        let is_open_batch = rules.is_some() && !is_pinned;
        (entry.in_flight, target.open_batches) =
            (is_pinned, target.open_batches + usize::from(is_open_batch));
        context.shared.meters.request(records.len() + records[0].submission.rest.len());
        let flight = Flight {
            records,
            topic: self.id,
            lane,
            target: index,
            queue,
            is_open_batch,
            fifo: self.fifo && is_pinned,
            started: now,
            patience,
            bytes: 0,
            load: 0,
            upload_time: Duration::ZERO,
        };
        if let Some((flight, error)) = broker.send(flight, &self.routing.wire_name, &context.shared)
        {
            let from: usize = target.broker;
            self.settle(flight, Verdict::of_error(error), from, context);
        }
    }

    /// Only brokers that a topic would use are probed, so one that is gone for good costs nothing.
    fn probe(&self, context: &mut Context) {
        for target in self.targets.listed() {
            let (broker, link) =
                (&mut context.brokers[target.broker], context.shared.client.link());
            if broker.wants_probe(context.shared.settings.avoid_bad_brokers, context.now) {
                broker.probe(&self.routing.wire_name, &target.queues[0], link, context.now);
            }
        }
    }

    /// Gives the records of a request that has ended their results, or another attempt.
    pub(super) fn settle(
        &mut self,
        mut flight: Flight,
        verdict: Verdict,
        broker: usize,
        context: &mut Context,
    ) {
        let (now, lane) = (context.now, flight.lane);
        self.lanes.all[lane].in_flight = false;
        let target = &mut self.targets.all[flight.target];
        target.open_batches -= usize::from(flight.is_open_batch);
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
            Next::SetFifo(fifo) if retry::changes_keys(&flight, fifo) => self.fifo = fifo,
            _ => {}
        }
        let (elapsed, brokers) = (now - flight.started, self.targets.listed().count() as u32);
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

    /// Notes that no request can reach one of the producer's brokers.
    pub(super) fn unreachable(&mut self, broker: usize, error: &Error, now: Instant) {
        for target in self.targets.all.iter_mut().filter(|target| target.broker == broker) {
            target.failed(error, now, now);
            self.routing.suspect();
        }
    }

    /// Puts records back at the head of their lane, in their order.
    fn requeue(&mut self, records: Vec<Record>, lane: usize, context: &Context) {
        for record in records.into_iter().rev() {
            context.shared.meters.retried(record.submission.len());
            self.watch_expiry(&record, context);
            self.lanes.push_front(record, lane);
        }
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

    fn fail_timer(&mut self, lane: usize, reason: String, context: &mut Context) {
        let text = format!(
            "timers need 5.x, and {reason}, which would deliver at once; use a delay level"
        );
        if let Some(head) = self.lanes.all[lane].lane.pop_front() {
            self.fail(vec![(head, Error::new(ErrorKind::Unsupported, text))], context);
        }
    }

    /// Fails the records that have too little time left for an attempt.
    fn expire(&mut self, context: &mut Context) {
        if self.expiry.is_none_or(|expiry| context.now < expiry) {
            return;
        }
        let settings = &context.shared.settings;
        let mut late: Vec<(Record, Error)> = Vec::new();
        self.expiry = None;
        for lane in self.lanes.occupied.clone() {
            let progress_at = self.lanes.all[lane].progress_at;
            // Records that will be late in a moment go too, so that this scan stays rare.
            let soon = context.now + 2 * settings.least_useful_time();
            let mut records: Vec<Record> = Vec::new();
            self.lanes.all[lane].lane.extract(&mut records, |record| {
                record.clock(progress_at) + settings.timeout <= soon
                    || record.submission.start_by.is_some_and(|limit| limit <= context.now)
            });
            let expiries =
                self.lanes.all[lane].lane.iter().map(|record| expiry(record, progress_at, context));
            self.expiry = expiries.chain(self.expiry).min();
            for record in records {
                let error = self.why_late(lane, &record, context);
                late.push((record, error));
            }
        }
        self.fail(late, context);
    }

    fn watch_expiry(&mut self, record: &Record, context: &Context) {
        let expiry = expiry(record, None, context);
        self.expiry = Some(self.expiry.map_or(expiry, |earliest| earliest.min(expiry)));
    }

    /// The record's own last error, or else the newest one that has kept its lane from moving.
    fn why_late(&self, lane: usize, record: &Record, context: &Context) -> Error {
        let of_targets =
            self.targets_of(lane, context).filter_map(|target| target.last_error.as_ref());
        let newest = of_targets.chain(&self.routing.last_error).max_by_key(|(at, _)| *at);
        let of_lane = newest.filter(|(at, _)| *at >= record.admitted).map(|(_, error)| error);
        record.last_error().or(of_lane).cloned().unwrap_or_else(|| {
            let waited = context.now - record.admitted;
            let mut brokers =
                self.targets_of(lane, context).map(|target| &context.brokers[target.broker]);
            if let Some(dialling) = brokers.find(|broker| broker.dial_wait_end().is_some()) {
                let text =
                    format!("it waited {waited:.1?} for a connection to {}", dialling.address);
                return Error::new(ErrorKind::BrokerUnreachable, text);
            }
            let reason = if self.routing.is_current { "a broker to take it" } else { "a route" };
            let text = format!("it waited {waited:.1?} for {reason}; check the servers' health");
            Error::new(ErrorKind::Timeout, text)
        })
    }

    /// Stops the clock of each lane that only waits for its turn at a broker that is making progress.
    fn note_progress(&mut self, context: &Context) {
        if !self.routing.is_current {
            return;
        }
        for target in &mut self.targets.all {
            target.note_progress(context.brokers[target.broker].progress_at(context.now));
        }
        for index in 0..self.lanes.occupied.len() {
            let lane: usize = self.lanes.occupied[index];
            let entry = &self.lanes.all[lane];
            // A pinned lane whose own request hangs or fails gains nothing from other lanes' answers.
            let is_stuck = entry.pin.is_some()
                && (entry.in_flight || entry.lane.head().is_some_and(Record::has_failed));
            let is_uploading =
                |target: &&Target| context.brokers[target.broker].is_uploading(context.now);
            let targets =
                self.targets_of(lane, context).filter(|target| !is_stuck || is_uploading(target));
            let progress_at = targets.map(|target| target.progress_at).max().max(entry.progress_at);
            self.lanes.all[lane].progress_at = progress_at;
        }
    }

    /// The targets that could take a lane's records.
    fn targets_of(&self, lane: usize, context: &Context) -> impl Iterator<Item = &Target> {
        let is_pinned = self.lanes.all[lane].pin.is_some();
        let pinned = self.pinned_target(lane).map(|(index, _)| &self.targets.all[index]);
        let can_take = move |target: &&Target| {
            !is_pinned && !(lane == TIMERS && lacks_timers(&context.brokers[target.broker]))
        };
        self.targets.listed().filter(can_take).chain(pinned)
    }

    fn pinned_target(&self, lane: usize) -> Option<(usize, &Queue)> {
        let queue = self.routing.queue_of(self.lanes.all[lane].pin.as_ref()?)?;
        Some((self.targets.find(&queue.broker)?, queue))
    }

    fn head_has_timer(&self, lane: usize) -> bool {
        self.lanes.all[lane].lane.head().is_some_and(|head| head.submission.message().has_timer())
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
        let backoffs = self.targets.all.iter().map(|target| target.backoff_until);
        let dials = self
            .targets
            .all
            .iter()
            .filter_map(|target| context.brokers[target.broker].dial_wait_end());
        let times = batches.chain(backoffs).chain(dials).filter(|&time| time > context.now);
        times.chain(self.expiry).fold(context.now + RECHECK, Instant::min)
    }
}

/// When it becomes too late for a record's next attempt.
fn expiry(record: &Record, progress_at: Option<Instant>, context: &Context) -> Instant {
    let settings = &context.shared.settings;
    let expiry = record.clock(progress_at) + settings.timeout - settings.least_useful_time();
    record.submission.start_by.map_or(expiry, |limit| limit.min(expiry))
}
