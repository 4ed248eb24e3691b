//! The producer's one task. It owns the connections to brokers, so a request goes from a lane
//! into a connection's buffer, and its answer back to the ledger, without leaving the task.
//!
//! Each step reads answers, publishes results, takes new records and lets each topic that is due
//! send. The other modules here are told the time, and only [`broker`] does I/O.

mod broker;
mod context;
mod dispatch;
mod doubts;
mod flight;
mod health;
mod lane;
mod lanes;
mod ledger;
mod question;
mod retry;
mod routing;
mod spread;
mod target;
mod targets;
mod timeouts;
mod topic;
mod verdict;
mod window;

use std::collections::BTreeSet;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{self, Poll, Waker};
use std::time::Duration;

use futures_util::future::{BoxFuture, FutureExt};
use futures_util::stream::{FuturesUnordered, StreamExt};
use rktmq_client::{Error, ErrorKind};
use slab::Slab;
use tokio::time::{Instant, Sleep, sleep};

use self::broker::BrokerEvent;
use self::context::Context;
use self::doubts::Ended;
use self::ledger::Ledger;
use self::topic::Topic;
use crate::intake::Handover;
use crate::shared::Shared;

/// A topic is forgotten after between one and two of these without a message.
const SWEEP_INTERVAL: Duration = Duration::from_secs(900);
/// After a burst, the list that records arrive in keeps room for this many.
const KEPT_CAPACITY: usize = 2048;

/// What the engine waits for besides its connections.
enum Event {
    LookedUp(usize, Result<(), Error>),
    /// The lookup for a topic's doubts, which began at this time, has ended.
    Checked(usize, Instant),
    ClientClosed,
}

/// A topic, and when it needs attention.
struct Entry {
    topic: Topic,
    /// `Some` exactly while the topic is in [`Engine::active`].
    due: Option<Instant>,
    /// It has had a message since the last sweep.
    is_used: bool,
}

pub(crate) struct Engine {
    context: Context,
    handover: Handover,
    /// Each is at the place that the memory budget gave it.
    topics: Vec<Option<Entry>>,
    /// The topics that have waiting records.
    active: Vec<usize>,
    /// A broker has changed in a way that any topic may be waiting for.
    all_are_due: bool,
    events: FuturesUnordered<BoxFuture<'static, Event>>,
    timer: Pin<Box<Sleep>>,
    sweep_at: Instant,
}

impl Engine {
    pub(crate) fn new(shared: Arc<Shared>) -> Self {
        let (now, ledger, closed) =
            (Instant::now(), Ledger::new(shared.clone()), shared.client.link().closed());
        let events: FuturesUnordered<BoxFuture<'static, Event>> = FuturesUnordered::new();
        events.push(Box::pin(async {
            closed.await;
            Event::ClientClosed
        }));
        Self {
            context: Context { shared, brokers: Slab::new(), ledger, now },
            handover: Handover::default(),
            topics: Vec::new(),
            active: Vec::new(),
            all_are_due: false,
            events,
            timer: Box::pin(sleep(SWEEP_INTERVAL)),
            sweep_at: now + SWEEP_INTERVAL,
        }
    }

    /// Is ready, with the time limit of the close, when the producer is closed and every record
    /// has its result.
    pub(crate) fn poll(&mut self, cx: &mut task::Context<'_>) -> Poll<Instant> {
        loop {
            self.context.now = Instant::now();
            self.poll_brokers(cx);
            self.poll_events(cx);
            if self.context.ledger.publish() > 1 {
                // Many callers are about to send their next messages. Letting them all run first
                // makes one batch of those. Tokio's `yield_now` would also poll the sockets.
                cx.waker().wake_by_ref();
                return Poll::Pending;
            }
            self.take_records(cx.waker());
            let close_at: Option<Instant> = self.handover.close_at;
            if close_at.is_some_and(|limit| limit <= self.context.now) {
                self.abandon();
            }
            if let Some(limit) = close_at
                && self.context.ledger.settled == self.handover.admitted
            {
                return Poll::Ready(limit);
            }
            // What a topic has sent or dialled is only acted on when the brokers are polled again.
            let has_advanced = self.advance();
            if !has_advanced
                && !self.context.ledger.has_news()
                && self.timer.as_mut().poll(cx).is_pending()
            {
                return Poll::Pending;
            }
        }
    }

    fn poll_brokers(&mut self, cx: &mut task::Context<'_>) {
        for index in 0..self.context.brokers.capacity() {
            while let Some(broker) = self.context.brokers.get_mut(index) {
                let (shared, now) = (&self.context.shared, self.context.now);
                let (health, had_room) = (broker.record.health, broker.has_room(now));
                let Poll::Ready(event) = broker.poll(cx, shared, now) else { break };
                if broker.record.health != health {
                    let (name, health) = (&*broker.name, broker.record.health);
                    tracing::info!(broker = name, ?health, "a broker's health changed");
                    shared.meters.broker(name, health as u8);
                }
                self.all_are_due |= !had_room;
                self.on_broker_event(index, event);
            }
        }
    }

    fn on_broker_event(&mut self, broker: usize, event: BrokerEvent) {
        match event {
            BrokerEvent::Ended(flight, verdict) => self.settle(Ended { flight, verdict, broker }),
            BrokerEvent::Unreachable(error) => {
                for &id in &self.active {
                    let Some(entry) = &mut self.topics[id] else { continue };
                    entry.topic.routing.unreachable(broker, &error, self.context.now);
                }
                self.all_are_due = true;
            }
            BrokerEvent::Changed => self.all_are_due = true,
        }
    }

    fn settle(&mut self, ended: Ended) {
        let id = ended.flight.topic;
        let now = self.context.now;
        let Some(entry) = &mut self.topics[id] else { return };
        if entry.topic.is_in_doubt(&ended, &self.context) {
            entry.topic.doubts.hold(ended);
            return schedule(entry, id, &mut self.active, now);
        }
        entry.topic.settle(ended, &mut self.context);
        if !entry.topic.lanes.occupied.is_empty() {
            schedule(entry, id, &mut self.active, now);
        }
    }

    fn poll_events(&mut self, cx: &mut task::Context<'_>) {
        while let Poll::Ready(Some(event)) = self.events.poll_next_unpin(cx) {
            match event {
                Event::ClientClosed => self.context.shared.intake.end(),
                Event::Checked(id, started) => {
                    let Some(entry) = &mut self.topics[id] else { continue };
                    entry.topic.follow_route(&mut self.context);
                    // A broker that woke after this lookup began is held again, for the next one.
                    for ended in entry.topic.doubts.release(started) {
                        self.settle(ended);
                    }
                }
                Event::LookedUp(id, result) => {
                    let Some(entry) = &mut self.topics[id] else { continue };
                    if let Some(error) = entry.topic.routing.looked_up(result, self.context.now) {
                        entry.topic.fail_waiting(false, &error, &mut self.context);
                    }
                    schedule(entry, id, &mut self.active, self.context.now);
                }
            }
        }
    }

    fn take_records(&mut self, task: &Waker) {
        let (context, used_before) = (&mut self.context, self.handover.used);
        context.shared.intake.take(&mut self.handover, task);
        context.shared.meters.buffered(self.handover.used as isize - used_before as isize);
        for sender in self.handover.flushes.drain(..) {
            context.ledger.flush(sender, self.handover.admitted);
        }
        let mut last_id: Option<usize> = None;
        for record in self.handover.records.drain(..) {
            let id = record.account.topic as usize;
            if id >= self.topics.len() {
                self.topics.resize_with(id + 1, || None);
            }
            let entry = self.topics[id].get_or_insert_with(|| {
                let topic = Topic::new(id, record.submission.message().topic(), context);
                Entry { topic, due: None, is_used: true }
            });
            if last_id.replace(id) != Some(id) {
                entry.is_used = true;
                // A closed producer may be losing its runtime, without which no broker can be added.
                if self.handover.close_at.is_none() {
                    entry.topic.follow_route(context);
                }
                schedule(entry, id, &mut self.active, context.now);
            }
            entry.topic.accept(record, context);
        }
        self.handover.records.shrink_to(KEPT_CAPACITY);
    }

    /// Advances each topic that is due, sets the timer, and tells whether any was due.
    fn advance(&mut self) -> bool {
        let (context, all_are_due) = (&mut self.context, std::mem::take(&mut self.all_are_due));
        let now: Instant = context.now;
        // When brokers have no room for all of them, topics take turns at being first.
        if all_are_due && self.active.len() > 1 {
            self.active.rotate_left(1);
        }
        let mut wake_at: Instant =
            self.sweep_at.min(self.handover.close_at.unwrap_or(self.sweep_at));
        let mut has_advanced = false;
        self.active.retain(|&id| {
            let Some(Entry { topic, due, .. }) = &mut self.topics[id] else { return false };
            if all_are_due || due.is_some_and(|due| due <= now) {
                (*due, has_advanced) = (topic.advance(context), true);
                if due.is_some()
                    && let Some(lookup) = topic.routing.look_up(&context.shared, now)
                {
                    self.events.push(Box::pin(async move { Event::LookedUp(id, lookup.await) }));
                }
                if let Some(lookup) = topic.doubts.look_up(&topic.routing) {
                    self.events.push(Box::pin(lookup.map(move |()| Event::Checked(id, now))));
                }
            }
            wake_at = wake_at.min(due.unwrap_or(wake_at));
            due.is_some()
        });
        if self.sweep_at <= now {
            self.sweep();
        }
        if wake_at < self.timer.deadline() || self.timer.deadline() <= now {
            self.timer.as_mut().reset(wake_at);
        }
        has_advanced
    }

    /// Forgets the topics that are no longer used, and the brokers that only they had.
    fn sweep(&mut self) {
        self.sweep_at = self.context.now + SWEEP_INTERVAL;
        let mut forgotten: Vec<Entry> = Vec::new();
        self.context.shared.intake.sweep(|id| {
            let Some(place) = self.topics.get_mut(id) else { return true };
            // An ordered topic keeps its route, or a broker that is absent later would move its keys.
            let is_kept = |entry: &mut Entry| {
                let Topic { routing, doubts, is_ordered, .. } = &entry.topic;
                let is_busy =
                    entry.due.is_some() || routing.lookup_at.is_none() || !doubts.is_idle();
                entry.is_used || is_busy || (*is_ordered && routing.is_current)
            };
            forgotten.extend(place.take_if(|entry| !is_kept(entry)));
            place.is_none()
        });
        let mut in_use: BTreeSet<usize> = BTreeSet::new();
        for entry in self.topics.iter_mut().flatten() {
            entry.is_used = false;
            entry.topic.follow_route(&mut self.context);
            entry.topic.lanes.shrink();
            in_use.extend(entry.topic.routing.targets.all.iter().map(|target| target.broker));
            in_use.extend(entry.topic.doubts.held.iter().map(|ended| ended.broker));
        }
        self.context
            .brokers
            .retain(|index, broker| in_use.contains(&index) || broker.in_flight > 0);
    }

    /// Fails everything that has no result yet.
    fn abandon(&mut self) {
        let cause =
            Error::new(ErrorKind::Closed, "the producer was closed before a broker answered");
        // Waiting records go first, so that they get this cause and not that of a paused key.
        self.fail_waiting(&cause);
        let brokers = self.context.brokers.iter_mut();
        let mut flights: Vec<_> = brokers.flat_map(|(_, broker)| broker.abandon()).collect();
        for entry in self.topics.iter_mut().flatten() {
            flights.extend(entry.topic.doubts.held.drain(..).map(|ended| ended.flight));
        }
        for flight in flights {
            let Some(entry) = &mut self.topics[flight.topic] else { continue };
            let mut failed = Vec::new();
            for mut record in flight.records {
                record.note_attempt(flight.target, !flight.is_question);
                failed.push((record, cause.clone()));
            }
            entry.topic.fail(failed, &mut self.context);
        }
        // A record with a weak receipt has not failed, so others may have been parked behind it.
        self.fail_waiting(&cause);
    }

    fn fail_waiting(&mut self, cause: &Error) {
        for entry in self.topics.iter_mut().flatten() {
            entry.topic.fail_waiting(true, cause, &mut self.context);
        }
    }
}

/// Has a topic advanced in this step.
fn schedule(entry: &mut Entry, id: usize, active: &mut Vec<usize>, now: Instant) {
    if entry.due.replace(now).is_none() {
        active.push(id);
    }
}

/// A runtime that shuts down drops the task. Its messages still get their results.
impl Drop for Engine {
    fn drop(&mut self) {
        self.context.shared.intake.end();
        self.take_records(Waker::noop());
        self.abandon();
        self.context.ledger.publish();
        self.context.shared.meters.buffered(-(self.handover.used as isize));
    }
}
