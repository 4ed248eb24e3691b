//! One topic on one broker: when to pop how many messages, and the requests that they need.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;

use futures_util::future::BoxFuture;
use futures_util::stream::FuturesUnordered;
use rktmq_client::{Error, ErrorKind};
use rktmq_protocol::consumer::TopicQueue;
use rktmq_protocol::pop::{ANY_QUEUE, Hidden, MAX_MESSAGES, Watched};
use tokio::time::Instant;

use super::Context;
use super::leases::{AckBatch, Change, Leases, Spot};
use super::pace::Pace;
use super::requests::{Haul, Outlet};
use super::stock::Stock;
use crate::dispatcher::Demand;
use crate::event::Event;
use crate::health::Stage;
use crate::retry::Rules;
use crate::{backoff, earliest};

/// How exactly leases are timed, and the longest that an ack waits for the others of its lot.
const SWEEP_INTERVAL: Duration = Duration::from_millis(100);
const SOON: Duration = Duration::from_millis(2);
/// A broker gives at most 32 messages for each.
const MAX_POPS: usize = 32;
const MAX_CHANGES: usize = 64;
const MAX_ANSWER_BYTES: usize = 1 << 20;
/// Only a pop makes a broker apply a reset, so an idle tap pops this often whatever it hears.
const IDLE_POP_INTERVAL: Duration = Duration::from_secs(5);
/// The pause after so many pops in a row that should have found something, and did not.
const MISS_PAUSES: [u64; 7] = [0, 0, 1, 2, 5, 20, 100];

/// The requests under way, each of which ends with its tap's number.
pub(super) type Requests = FuturesUnordered<BoxFuture<'static, (u64, Answer)>>;

pub(super) enum Answer {
    Watched(Result<Watched, Error>),
    Popped { sent_at: Instant, count: usize, result: Result<Haul, Error> },
    Acked(AckBatch, Result<(), Error>),
    Changed { change: Change, sent_at: Instant, result: Result<Hidden, Error> },
    Copied(Spot),
}

pub(super) struct Tap {
    number: u64,
    pub(super) topic: Arc<str>,
    pub(super) outlet: Arc<Outlet>,
    pub(super) stock: Arc<Stock>,
    /// The queues that it stands for, in the health check.
    pub(super) queues: Vec<TopicQueue>,
    /// Its broker has left the route on purpose, so it only finishes what it has.
    pub(super) is_retired: bool,
    /// It has no message, no timer and no wish to pop ahead. Of many topics most are like that, and the
    /// member passes them over.
    pub(super) is_resting: bool,
    pace: Pace,
    /// About how many messages the broker has left.
    rest: i64,
    /// When each pop under way was sent, and how many messages it asks for.
    pops: VecDeque<(Instant, usize)>,
    last_pop: Instant,
    /// The size of a recent message. Until one has come, a pop asks for one.
    message_bytes: usize,
    misses: usize,
    missed_at: Instant,
    /// Which queue is next, while some are paused.
    turn: usize,
    is_watching: bool,
    failures: u32,
    pauses_until: Instant,
    is_acking: bool,
    ack_failures: u32,
    acks_from: Instant,
    changes: usize,
    waiting_changes: VecDeque<Change>,
    sweep_at: Instant,
    looks_again_at: Option<Instant>,
}

impl Tap {
    pub(super) fn new(number: u64, context: &Arc<Context>, topic: &str, home: TopicQueue) -> Self {
        let (settings, now) = (&context.settings, Instant::now());
        let outlet = Outlet::new(context.clone(), topic, home.clone());
        let retry_in_place = settings.is_ordered(topic);
        let rules =
            Rules { ordered: outlet.is_ordered, retry_in_place, ack_timeout: settings.ack_timeout };
        let leases = Leases::new(rules, settings.invisible_for);
        let (handlers, changed) = (context.handlers.clone(), context.dispatcher.demand.clone());
        Self {
            number,
            topic: topic.into(),
            stock: Arc::new(Stock::new(topic, &home.broker_name, leases, handlers, changed)),
            outlet: Arc::new(outlet),
            queues: Vec::new(),
            is_retired: false,
            is_resting: false,
            pace: Pace::new(now),
            rest: 1,
            pops: VecDeque::new(),
            last_pop: now,
            message_bytes: usize::MAX,
            misses: 0,
            missed_at: now,
            turn: 0,
            is_watching: false,
            failures: 0,
            pauses_until: now,
            is_acking: false,
            ack_failures: 0,
            acks_from: now,
            changes: 0,
            waiting_changes: VecDeque::new(),
            sweep_at: now,
            looks_again_at: None,
        }
    }

    fn context(&self) -> &Context {
        &self.outlet.context
    }

    /// Whether it has no message, and none is on its way.
    pub(super) fn is_empty(&self) -> bool {
        self.pops.is_empty() && self.stock.leases().is_empty()
    }

    /// How many messages it has ready or is about to get. A pop that is overdue does not count, so that
    /// a frozen broker does not keep the application from the others.
    pub(super) fn supply(&self, now: Instant) -> usize {
        let fresh = self.pops.iter().filter(|(sent_at, _)| now - *sent_at < self.pace.horizon());
        self.stock.leases().ready() + fresh.map(|(_, count)| count).sum::<usize>()
    }

    /// When it has more to do, if nothing else happens.
    pub(super) fn wakes_at(&self, now: Instant) -> Option<Instant> {
        let sweep = (!self.is_empty()).then_some(self.sweep_at.max(now + SOON));
        earliest([sweep, self.looks_again_at, Some(self.pauses_until).filter(|time| *time > now)])
    }

    fn start<F>(&self, requests: &Requests, request: impl FnOnce(Arc<Outlet>) -> F)
    where
        F: Future<Output = Answer> + Send + 'static,
    {
        let (number, answer) = (self.number, request(self.outlet.clone()));
        requests.push(Box::pin(async move { (number, answer.await) }));
    }

    /// Sends the acks, renewals, retries and dead letters that are due.
    pub(super) fn tend(&mut self, requests: &Requests, now: Instant) {
        let looks_at_all = self.sweep_at <= now;
        if looks_at_all {
            self.sweep_at = now + SWEEP_INTERVAL;
        }
        let may_ack = !self.is_acking && self.acks_from <= now;
        let chores = self
            .stock
            .update(&self.context().dispatcher, |it| it.chores(looks_at_all, may_ack, now));
        // Acks that were given up with their leases are no longer a trouble.
        if self.ack_failures > 0 && !self.is_acking && self.is_empty() {
            self.ack_failures = 0;
            self.set_trouble(Stage::Offset, None);
        }
        self.looks_again_at = chores.has_more_soon.then_some(now + SOON);
        if !chores.acks.entries.is_empty() {
            self.is_acking = true;
            self.start(requests, async |outlet| {
                let result = outlet.ack(&chores.acks).await;
                Answer::Acked(chores.acks, result)
            });
        }
        self.waiting_changes.extend(chores.changes);
        while self.changes < MAX_CHANGES
            && let Some(change) = self.waiting_changes.pop_front()
        {
            if !self.stock.leases().still_needs(&change) {
                continue;
            }
            self.changes += 1;
            self.start(requests, async move |outlet| {
                let result = outlet.change(&change).await;
                Answer::Changed { change, sent_at: now, result }
            });
        }
        for (spot, failure) in chores.copies {
            self.start(requests, async move |outlet| {
                outlet.copy(&failure).await;
                Answer::Copied(spot)
            });
        }
        let events = &self.context().events;
        for (queue, offset) in chores.overdue {
            events.emit(Event::Overdue { queue: (*queue).clone(), offset });
        }
        let mut lost = chores.lost;
        lost.sort();
        lost.dedup();
        for queue in lost {
            events.emit(Event::Lost { queue: (*queue).clone() });
        }
    }

    /// Whether [`refill`](Self::refill) may have anything to do.
    pub(super) fn may_refill(&self, demand: Demand, unmet: usize) -> bool {
        match self.is_resting {
            false => true,
            true if self.rest > 0 => unmet > 0,
            true => demand.appetite > 0 && !self.is_watching,
        }
    }

    /// Pops what the application will soon take. `unmet` is the part of its appetite that no tap covers
    /// yet, and that this topic may have. Returns how many messages it has asked for.
    pub(super) fn refill(
        &mut self,
        requests: &Requests,
        demand: Demand,
        unmet: usize,
        taps: usize,
        now: Instant,
    ) -> usize {
        let mut leases = self.stock.leases();
        leases.horizon = self.pace.horizon();
        let ahead = self.pace.ahead(leases.counts, demand.has_runs, now);
        let has_timer = now < self.pauses_until || self.looks_again_at.is_some();
        let is_busy = !self.pops.is_empty() || self.is_acking || self.ack_failures > 0;
        self.is_resting = ahead == 0 && leases.is_empty() && !has_timer && !is_busy;
        if leases.is_draining || leases.is_paused || self.is_retired || now < self.pauses_until {
            return 0;
        }
        let open_queues: Option<Vec<u32>> = (!leases.paused_queues.is_empty()).then(|| {
            let ids = self.queues.iter().map(|queue| queue.queue_id);
            ids.filter(|id| !leases.paused_queues.contains(id)).collect()
        });
        drop(leases);
        if open_queues.as_ref().is_some_and(Vec::is_empty) {
            return 0;
        }
        let wanted = ahead.saturating_sub(self.supply(now)).max(unmet);
        let is_wanted = wanted > 0 || demand.appetite > 0;
        if self.rest <= 0 && self.pops.is_empty() && !self.is_watching && is_wanted {
            self.is_watching = true;
            self.start(requests, async |outlet| Answer::Watched(outlet.watch().await));
        }

        let max_bytes = (self.context().settings.max_bytes / 16).min(MAX_ANSWER_BYTES);
        let most = (max_bytes / self.message_bytes).clamp(1, MAX_MESSAGES as usize);
        let mut asked = 0;
        while asked < wanted && self.pops.len() < MAX_POPS && self.expected() < self.rest {
            let count = most.min(wanted - asked);
            let bytes = count.saturating_mul(self.message_bytes).min(max_bytes);
            // A small pop costs a broker as much as a whole one, so it waits for those under way.
            let is_worthwhile = count == most || self.pops.is_empty() || unmet > asked;
            if !is_worthwhile || !self.outlet.account.room(bytes, taps).is_enough() {
                break;
            }
            self.turn = self.turn.wrapping_add(1);
            let queue_id =
                open_queues.as_ref().map_or(ANY_QUEUE, |ids| ids[self.turn % ids.len()] as i32);
            let reservation = self.outlet.account.charge(bytes);
            self.start(requests, async move |outlet| {
                let result = outlet.pop(queue_id, count as u32).await;
                drop(reservation);
                Answer::Popped { sent_at: now, count, result }
            });
            self.pops.push_back((now, count));
            self.last_pop = now;
            self.is_resting = false;
            asked += count;
        }
        asked
    }

    /// How many messages the pops under way ask for.
    fn expected(&self) -> i64 {
        self.pops.iter().map(|(_, count)| *count as i64).sum()
    }

    pub(super) fn on_answer(&mut self, answer: Answer, now: Instant) {
        let (outlet, stock) = (self.outlet.clone(), self.stock.clone());
        let dispatcher = &outlet.context.dispatcher;
        self.is_resting = false;
        match answer {
            Answer::Watched(result) => {
                self.is_watching = false;
                let watched = match result {
                    Ok(watched) => watched,
                    Err(error) => return self.on_failure(error, now),
                };
                // Only a pop shows that a failure is over.
                let is_due = self.failures > 0 || now - self.last_pop >= IDLE_POP_INTERVAL;
                if watched.has_messages || watched.is_full || is_due {
                    self.rest = self.rest.max(1);
                }
            }
            Answer::Popped { sent_at, count, result } => {
                let index = self.pops.iter().position(|pop| *pop == (sent_at, count));
                self.pops.remove(index.unwrap_or(0));
                let haul = match result {
                    Ok(haul) => haul,
                    Err(error) => return self.on_failure(error, now),
                };
                if std::mem::take(&mut self.failures) > 0 {
                    self.set_trouble(Stage::Pull, None);
                }
                self.pace.note_round_trip(now - sent_at);
                self.on_haul(&haul, sent_at, now);
                stock.update(dispatcher, |leases| {
                    haul.lots.into_iter().for_each(|lot| leases.add(lot))
                });
            }
            Answer::Acked(batch, result) => {
                self.is_acking = false;
                stock.leases().on_acked(batch, result.is_ok());
                self.note_ack(result, now);
            }
            Answer::Changed { change, sent_at, result } => {
                self.changes -= 1;
                let hidden =
                    result.map_err(|error| self.report("keep or give back a message of", error));
                stock.leases().on_changed(change, hidden.ok(), sent_at, now);
            }
            Answer::Copied(spot) => stock.update(dispatcher, |leases| leases.on_copied(spot)),
        }
    }

    fn on_haul(&mut self, haul: &Haul, sent_at: Instant, now: Instant) {
        let has_passed_some = haul.rest < self.rest - 1;
        self.rest = haul.rest;
        if let Some(size) = haul.bytes.checked_div(haul.messages) {
            // It follows larger messages at once, and smaller ones step by step.
            self.message_bytes = size.max(self.message_bytes.min(4 * size) / 2).max(1);
            self.misses = 0;
            self.pauses_until = now;
        } else if !has_passed_some && sent_at >= self.missed_at {
            // Another member was first, or is reading those queues at this moment. Pops that were under
            // way together count as one miss.
            self.missed_at = now;
            let pause = MISS_PAUSES[self.misses.min(MISS_PAUSES.len() - 1)];
            self.pauses_until = now + Duration::from_millis(pause);
            self.misses += 1;
        }
    }

    /// Of a pop or a watch.
    fn on_failure(&mut self, error: Error, now: Instant) {
        // The next request is a watch, which takes nothing that a sick broker could lose.
        self.rest = 0;
        self.failures = self.failures.saturating_add(1);
        self.pauses_until = now + backoff(self.failures);
        let context = self.context();
        context.brokers.suspect(&self.outlet.home.topic);
        let is_missing = error.kind() == ErrorKind::TopicNotFound;
        // A broker makes the retry topic when it first hears of the group.
        let is_harmless = is_missing && context.settings.is_retry_topic(&self.outlet.topic);
        // A single failure is routine: servers close connections and ask clients to reconnect.
        if !is_harmless && (self.failures > 1 || error.kind() == ErrorKind::Timeout) {
            self.set_trouble(Stage::Pull, Some(&error));
            self.report("pop from", error);
        }
        self.is_retired |= is_missing && !self.context().brokers.is_listed(&self.outlet.home);
    }

    fn note_ack(&mut self, result: Result<(), Error>, now: Instant) {
        let Err(error) = result else {
            if std::mem::take(&mut self.ack_failures) > 0 {
                self.set_trouble(Stage::Offset, None);
            }
            // The acks have freed an ordered queue, of which no watch is told.
            if self.outlet.is_ordered {
                self.rest = self.rest.max(self.expected() + 1);
                if self.failures == 0 {
                    self.pauses_until = now;
                }
            }
            return;
        };
        self.ack_failures = self.ack_failures.saturating_add(1);
        self.acks_from = now + backoff(self.ack_failures);
        if self.ack_failures > 1 {
            self.set_trouble(Stage::Offset, Some(&error));
            self.report("ack messages of", error);
        }
    }

    fn report(&self, action: &str, error: Error) {
        self.context()
            .events
            .error(error.context(format_args!("cannot {action} topic {}", self.outlet.topic)));
    }

    fn set_trouble(&self, stage: Stage, error: Option<&Error>) {
        for queue in &self.queues {
            self.context().troubles.set(Some(queue), stage, error.cloned());
        }
    }
}
