//! The producer's one task. It waits for commands, answers and one timer, and hands them to
//! the other modules here, which do no I/O and are told the time.

mod flight;
mod health;
mod lane;
mod ledger;
mod pinned;
mod settle;
mod targets;
mod topic;
mod verdict;

use std::collections::HashMap;
use std::future::poll_fn;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::Duration;

use futures_util::future::BoxFuture;
use futures_util::stream::{FuturesUnordered, StreamExt};
use rktmq_client::{Error, ErrorKind, Registration};
use slab::Slab;
use tokio::sync::{mpsc, oneshot};
use tokio::time::{Instant, Sleep, sleep, timeout_at};

use self::flight::Flight;
use self::health::{Broker, Standing};
use self::ledger::Ledger;
use self::topic::{Topic, World};
use self::verdict::Verdict;
use crate::builder::Setup;
use crate::record::Record;
use crate::{MAX_WAIT, Undelivered};

/// The pause after a lookup that gave no usable route.
const LOOKUP_PAUSE: Duration = Duration::from_millis(250);
/// A topic is forgotten after between one and two of these without a message.
const SWEEP_INTERVAL: Duration = Duration::from_secs(900);
/// The most that trace records add to a close.
const TRACE_DRAIN: Duration = Duration::from_secs(3);

pub(crate) enum Command {
    Send(Record),
    Flush(oneshot::Sender<Option<Undelivered>>),
    /// With the time at which to fail what is left.
    Close(Instant),
}

enum Event {
    Landed { flight: usize, verdict: Verdict },
    LookedUp { topic: usize, result: Result<(), Error> },
    Probed { broker: usize, started: Instant, answered: bool },
}

/// A topic, and when it needs attention.
struct Entry {
    topic: Topic,
    /// `Some` exactly while the topic is in [`Engine::active`].
    look_at: Option<Instant>,
    /// `None` while a lookup is under way.
    lookup_at: Option<Instant>,
    used: bool,
}

pub(crate) struct Engine {
    setup: Arc<Setup>,
    intake: mpsc::UnboundedReceiver<Command>,
    intake_ended: bool,
    close_at: Option<Instant>,
    ledger: Ledger,
    topics: Slab<Entry>,
    index_of: HashMap<Arc<str>, usize>,
    /// Most messages go where the last one went.
    last_index: usize,
    /// The topics that have waiting records.
    active: Vec<usize>,
    brokers: Vec<Broker>,
    /// A broker that had no free request slot has one again, which any topic may be waiting for.
    slot_freed: bool,
    /// Each with its topic.
    flights: Slab<(usize, Flight)>,
    io: FuturesUnordered<BoxFuture<'static, Event>>,
    timer: Pin<Box<Sleep>>,
    sweep_at: Instant,
}

impl Engine {
    pub(crate) fn new(setup: Arc<Setup>, intake: mpsc::UnboundedReceiver<Command>) -> Self {
        Self {
            ledger: Ledger::new(setup.clone()),
            setup,
            intake,
            intake_ended: false,
            close_at: None,
            topics: Slab::new(),
            index_of: HashMap::new(),
            last_index: 0,
            active: Vec::new(),
            brokers: Vec::new(),
            slot_freed: false,
            flights: Slab::new(),
            io: FuturesUnordered::new(),
            timer: Box::pin(sleep(SWEEP_INTERVAL)),
            sweep_at: Instant::now() + SWEEP_INTERVAL,
        }
    }

    pub(crate) async fn run(mut self, registration: Option<Registration>) {
        let (mut commands, mut events, mut departures) = (Vec::new(), Vec::new(), Vec::new());
        while !(self.intake_ended && self.ledger.live == 0) {
            poll_fn(|cx| self.poll_work(cx, &mut commands, &mut events)).await;
            if !commands.is_empty() && self.ledger.live > 0 {
                // One answer wakes many callers, and the first of them wakes this task. Letting
                // the others run first makes one batch of their messages.
                let_others_run().await;
                poll_fn(|cx| {
                    Poll::Ready(self.poll_work(cx, &mut commands, &mut events).is_ready())
                })
                .await;
            }
            self.ledger.now = Instant::now();
            // Commands first: a failure must find every message that was admitted behind it.
            commands.drain(..).for_each(|command| self.on_command(command));
            events.drain(..).for_each(|event| self.on_event(event));
            if self.close_at.is_some_and(|at| at <= self.ledger.now) {
                self.abandon();
            }
            self.advance(&mut departures);
            self.ledger.end_step();
            // Until now the intake could bring a shorter close, or a caller that had its permits.
            if self.ledger.closing && self.ledger.live == 0 {
                self.intake.close();
            }
        }
        self.io.clear();
        let close_at = self.close_at.unwrap_or(Instant::now() + MAX_WAIT);
        if let Some(trace) = &self.setup.trace {
            Box::pin(trace.close_within(TRACE_DRAIN.min(close_at - Instant::now()))).await;
        }
        if let Some(registration) = registration {
            let _ = timeout_at(close_at, registration.unregister()).await;
        }
    }

    /// Takes everything that is ready, so that one step serves many messages.
    fn poll_work(
        &mut self,
        cx: &mut Context<'_>,
        commands: &mut Vec<Command>,
        events: &mut Vec<Event>,
    ) -> Poll<()> {
        let mut ready = false;
        if !self.intake_ended
            && let Poll::Ready(count) = self.intake.poll_recv_many(cx, commands, usize::MAX)
        {
            (ready, self.intake_ended) = (true, count == 0);
        }
        while let Poll::Ready(Some(event)) = self.io.poll_next_unpin(cx) {
            events.push(event);
        }
        if ready || !events.is_empty() { Poll::Ready(()) } else { self.timer.as_mut().poll(cx) }
    }

    fn on_command(&mut self, command: Command) {
        match command {
            Command::Send(mut record) => {
                self.ledger.admit(&mut record);
                let index = self.index_for(record.first.message().topic());
                self.topics[index].topic.accept(record);
                self.touch(index);
            }
            Command::Flush(listener) => self.ledger.flush(listener),
            Command::Close(at) => {
                self.ledger.closing = true;
                self.close_at = Some(self.close_at.map_or(at, |earlier| earlier.min(at)));
            }
        }
    }

    fn on_event(&mut self, event: Event) {
        let now = self.ledger.now;
        match event {
            Event::Landed { flight, verdict } => {
                let (index, flight) = self.flights.remove(flight);
                let topic = &mut self.topics[index].topic;
                let broker = topic.targets.all[flight.target].broker;
                let before = self.brokers[broker].marked;
                self.slot_freed |= !self.brokers[broker].has_slot();
                let mut world = World {
                    setup: &self.setup,
                    brokers: &mut self.brokers,
                    ledger: &mut self.ledger,
                    now,
                };
                topic.settle(flight, verdict, &mut world);
                self.report_standing(broker, before);
                self.touch(index);
            }
            Event::LookedUp { topic: index, result } => {
                let entry = &mut self.topics[index];
                entry.lookup_at = Some(now + LOOKUP_PAUSE);
                match result {
                    Err(error) if may_pass(&error) => entry.topic.problem = Some((now, error)),
                    Err(error) => entry.topic.fail_waiting(false, &error, &mut self.ledger),
                    Ok(()) => {}
                }
                self.touch(index);
            }
            Event::Probed { broker, started, answered } => {
                let before = self.brokers[broker].marked;
                self.brokers[broker].probed(started, now, answered);
                self.report_standing(broker, before);
            }
        }
    }

    /// Lets each topic that is due expire, look up and send, then sets the timer.
    fn advance(&mut self, departures: &mut Vec<Flight>) {
        let now = self.ledger.now;
        let mut active = std::mem::take(&mut self.active);
        // When brokers run out of slots, topics take turns at being first.
        if active.len() > 1 {
            active.rotate_left(1);
        }
        let slot_freed = std::mem::take(&mut self.slot_freed);
        let mut wake_at = self.sweep_at.min(self.close_at.unwrap_or(self.sweep_at));
        active.retain(|&index| {
            if slot_freed || self.topics[index].look_at.is_some_and(|at| at <= now) {
                self.advance_topic(index, departures);
            }
            self.topics[index].look_at.inspect(|&at| wake_at = wake_at.min(at)).is_some()
        });
        self.active = active;
        if self.sweep_at <= now {
            self.sweep();
        }
        if wake_at < self.timer.deadline() || self.timer.deadline() <= now {
            self.timer.as_mut().reset(wake_at);
        }
    }

    fn advance_topic(&mut self, index: usize, departures: &mut Vec<Flight>) {
        let (now, client) = (self.ledger.now, &self.setup.client);
        let entry = &mut self.topics[index];
        let topic = &mut entry.topic;
        topic.expire(now, &mut self.ledger);
        if !topic.has_waiting() {
            entry.look_at = None;
            return;
        }
        let mut world =
            World { setup: &self.setup, brokers: &mut self.brokers, ledger: &mut self.ledger, now };
        topic.follow(client.cached_route(&topic.name), &mut world);
        topic.dispatch(&mut world, departures);
        entry.look_at = topic.has_waiting().then(|| topic.next_look(now));

        if !topic.routed && entry.lookup_at.take_if(|at| *at <= now).is_some() {
            let (client, name) = (client.clone(), topic.name.clone());
            self.io.push(Box::pin(async move {
                let result = client.route(&name).await.and_then(|route| {
                    route.check_writable().inspect_err(|_| client.suspect_route(&name))
                });
                Event::LookedUp { topic: index, result }
            }));
        }
        for mut flight in departures.drain(..) {
            self.setup.meters.request(flight.records.len() + flight.records[0].rest.len());
            let verdict = flight.launch(&self.setup);
            let flight = self.flights.insert((index, flight));
            self.io.push(Box::pin(async move { Event::Landed { flight, verdict: verdict.await } }));
        }
        if self.setup.options.avoid_bad_brokers {
            self.probe(index);
        }
    }

    /// Only brokers that a topic would use are probed, so one that is gone for good costs nothing.
    fn probe(&mut self, index: usize) {
        let (topic, started) = (&self.topics[index].topic, self.ledger.now);
        for (broker, queue) in topic.targets.listed() {
            if self.brokers[broker].begin_probe(started) {
                let address = &self.brokers[broker].address;
                let is_proxied = self.brokers.iter().filter(|b| b.address == *address).count() > 1;
                let behind_proxy = is_proxied.then_some((&*topic.name, queue));
                let answered = flight::probe(&self.setup.client, address, behind_proxy);
                self.io.push(Box::pin(async move {
                    Event::Probed { broker, started, answered: answered.await }
                }));
            }
        }
    }

    fn index_for(&mut self, name: &str) -> usize {
        if self.topics.get(self.last_index).is_none_or(|entry| &*entry.topic.name != name) {
            self.last_index = self.index_of.get(name).copied().unwrap_or_else(|| {
                let name: Arc<str> = name.into();
                let (topic, lookup_at) = (Topic::new(name.clone()), Some(self.ledger.now));
                let index =
                    self.topics.insert(Entry { topic, look_at: None, lookup_at, used: true });
                self.index_of.insert(name, index);
                index
            });
        }
        self.last_index
    }

    /// Has the topic looked at in this step.
    fn touch(&mut self, index: usize) {
        let entry = &mut self.topics[index];
        entry.used = true;
        if entry.look_at.replace(self.ledger.now).is_none() {
            self.active.push(index);
        }
    }

    fn sweep(&mut self) {
        self.sweep_at = self.ledger.now + SWEEP_INTERVAL;
        self.topics.retain(|_, entry| {
            std::mem::take(&mut entry.used) || entry.topic.live > 0 || entry.lookup_at.is_none()
        });
        self.index_of.retain(|_, index| self.topics.contains(*index));
    }

    /// Fails everything that has no result yet.
    fn abandon(&mut self) {
        let cause =
            Error::new(ErrorKind::Closed, "the producer was closed before a broker answered");
        self.io.clear();
        self.topics
            .iter_mut()
            .for_each(|(_, entry)| entry.topic.fail_waiting(true, &cause, &mut self.ledger));
        for (index, mut flight) in self.flights.drain() {
            for record in &mut flight.records {
                settle::note_attempt(record, flight.target, true);
            }
            self.topics[index].topic.fail(flight.records, Some(&cause), &mut self.ledger);
        }
        self.topics
            .iter_mut()
            .for_each(|(_, entry)| entry.topic.fail_waiting(true, &cause, &mut self.ledger));
    }

    fn report_standing(&self, broker: usize, before: Standing) {
        let Broker { name, marked, .. } = &self.brokers[broker];
        if *marked != before {
            tracing::info!(broker = &**name, standing = ?marked, "a broker's standing changed");
            self.setup.meters.broker(name, *marked as u8);
        }
    }
}

/// A runtime that shuts down drops the task. Its messages still get their results.
impl Drop for Engine {
    fn drop(&mut self) {
        self.setup.room.permits.close();
        self.intake.close();
        self.ledger.closing = true;
        while let Ok(command) = self.intake.try_recv() {
            self.on_command(command);
        }
        self.abandon();
        self.ledger.end_step();
    }
}

/// Goes to the back of the run queue. Tokio's `yield_now` would also poll the sockets.
async fn let_others_run() {
    let mut yielded = false;
    poll_fn(|cx| {
        if std::mem::replace(&mut yielded, true) {
            return Poll::Ready(());
        }
        cx.waker().wake_by_ref();
        Poll::Pending
    })
    .await;
}

/// Whether a lookup may well succeed within a message's deadline.
fn may_pass(error: &Error) -> bool {
    use ErrorKind::{Busy, NameServerUnreachable, NoMaster, Server};
    matches!(error.kind(), NameServerUnreachable | NoMaster | Busy | Server)
}
