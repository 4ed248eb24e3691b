//! The task of a member that pops.

use std::collections::BTreeMap;
use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::time::{Duration, SystemTime};

use futures_util::FutureExt;
use futures_util::stream::{FuturesUnordered, StreamExt};
use rktmq_client::link::{Question, epoch_ms};
use rktmq_client::{Error, ErrorKind};
use rktmq_protocol::consumer::TopicQueue;
use tokio::sync::mpsc;
use tokio::time::{Instant, sleep_until};
use tokio_util::task::AbortOnDropHandle;

use super::leases::Leases;
use super::tap::{Answer, Requests, Tap};
use super::{Context, operator, status};
use crate::meters::Figures;
use crate::operator::MAX_REQUESTS;
use crate::{CANCELLING_TIME, CLOSING_TIME, earliest, lock};

/// How often the client's routes are compared with the taps.
const ROUTE_INTERVAL: Duration = Duration::from_secs(1);

pub(super) struct Member {
    context: Arc<Context>,
    taps: BTreeMap<u64, Tap>,
    next_tap: u64,
    /// The tap that is first to be offered the application's appetite.
    first_served: u64,
    requests: Requests,
    routes_at: Instant,
    close: Option<Close>,
}

struct Close {
    /// When the handlers are cancelled.
    by: Instant,
    has_recalled: bool,
    /// The stocks' count of repeats when it began.
    repeats: u64,
}

impl Member {
    pub(super) fn new(context: Arc<Context>) -> Self {
        let mut member = Self {
            context,
            taps: BTreeMap::new(),
            next_tap: 0,
            first_served: 0,
            requests: Requests::new(),
            routes_at: Instant::now(),
            close: None,
        };
        member.follow_routes();
        member
    }

    /// Runs until a deadline for closing arrives, or until all its senders are gone, and then closes.
    pub(super) async fn run(
        mut self,
        mut questions: mpsc::Receiver<Question>,
        mut deadlines: mpsc::UnboundedReceiver<Instant>,
    ) -> Result<(), Error> {
        let (context, started_ms) = (self.context.clone(), epoch_ms(SystemTime::now()));
        let gauges =
            cfg!(feature = "metrics").then(|| tokio::spawn(status::keep_gauges(context.clone())));
        let _gauges = gauges.map(AbortOnDropHandle::new);
        let mut answering = FuturesUnordered::new();
        let mut timer = pin!(sleep_until(Instant::now()));
        loop {
            context.brokers.link().check_open()?;
            let now = Instant::now();
            if self.routes_at <= now {
                self.follow_routes();
            }
            let closes_at = self.follow_close(now);
            self.serve_taps(now);
            if let Some(result) = self.result_of_close(now) {
                return result;
            }
            let of_taps =
                self.taps.values().filter(|tap| !tap.is_resting).map(|tap| tap.wakes_at(now));
            let wake_at = earliest(of_taps.chain([closes_at]))
                .map_or(self.routes_at, |it| it.min(self.routes_at));
            if timer.deadline() != wake_at {
                timer.as_mut().reset(wake_at);
            }
            tokio::select! {
                biased;
                deadline = deadlines.recv(), if self.close.is_none() || !deadlines.is_closed() => {
                    self.close_by(deadline.unwrap_or(Instant::now() + context.settings.drain_timeout));
                }
                Some(question) = questions.recv(), if answering.len() < MAX_REQUESTS => {
                    answering.push(operator::answer(&context, started_ms, question));
                }
                Some(()) = answering.next() => {}
                Some(answer) = self.requests.next() => {
                    self.on_answer(answer);
                    while let Some(Some(answer)) = self.requests.next().now_or_never() {
                        self.on_answer(answer);
                    }
                }
                () = context.dispatcher.demand.notified() => {}
                () = &mut timer => {}
            }
        }
    }

    fn on_answer(&mut self, (number, answer): (u64, Answer)) {
        if let Some(tap) = self.taps.get_mut(&number) {
            tap.on_answer(answer, Instant::now());
        }
    }

    /// The taps take turns at being first, so that no broker's backlog waits for another's.
    fn serve_taps(&mut self, now: Instant) {
        let dispatcher = &self.context.dispatcher;
        let demand = dispatcher.demand();
        let mut unmet = demand.appetite;
        // Each topic's free places for which no message is here or on its way.
        let mut places: BTreeMap<Arc<str>, usize> = BTreeMap::new();
        for tap in self.taps.values_mut().filter(|tap| !tap.is_resting) {
            tap.tend(&self.requests, now);
            let free = places
                .entry(tap.topic.clone())
                .or_insert_with(|| dispatcher.places_for(&tap.topic));
            let useful = tap.supply(now).min(*free);
            *free -= useful;
            unmet = unmet.saturating_sub(useful);
        }
        let (count, first) = (self.taps.len(), self.first_served);
        for numbers in [first..u64::MAX, 0..first] {
            for (number, tap) in self.taps.range_mut(numbers) {
                if !tap.may_refill(demand, unmet) {
                    continue;
                }
                let free = places
                    .entry(tap.topic.clone())
                    .or_insert_with(|| dispatcher.places_for(&tap.topic));
                let asked = tap.refill(&self.requests, demand, unmet.min(*free), count, now);
                if asked > 0 {
                    *free = free.saturating_sub(asked);
                    unmet = unmet.saturating_sub(asked);
                    self.first_served = number + 1;
                }
            }
        }
    }

    /// Has a tap for each topic on each of its brokers, and one for the group's retry topic on each of
    /// those. Redrives come through that, and so do the retries from a time when the group pulled.
    fn follow_routes(&mut self) {
        self.routes_at = Instant::now() + ROUTE_INTERVAL;
        let context = self.context.clone();
        let (settings, brokers) = (&context.settings, &context.brokers);
        let mut listed: BTreeMap<(String, String), (TopicQueue, Vec<TopicQueue>)> = BTreeMap::new();
        for (topic, _) in settings.subscriptions() {
            let queues = brokers.queues(topic).map_err(|error| context.events.error(error));
            for home in queues.unwrap_or_default() {
                let retry =
                    TopicQueue { topic: settings.retry_topic(), queue_id: 0, ..home.clone() };
                let retry_key = (retry.topic.clone(), home.broker_name.clone());
                listed.entry(retry_key).or_insert((home.clone(), vec![retry]));
                let key = (topic.clone(), home.broker_name.clone());
                listed.entry(key).or_insert((home.clone(), Vec::new())).1.push(home);
            }
        }
        for tap in self.taps.values_mut() {
            let home = &tap.outlet.home;
            if let Some((_, queues)) =
                listed.remove(&(tap.stock.topic.clone(), tap.stock.broker.clone()))
            {
                for gone in tap.queues.iter().filter(|queue| !queues.contains(queue)) {
                    context.troubles.forget(gone);
                }
                tap.queues = queues;
                tap.is_retired = false;
            } else if brokers.is_listed(home)
                || brokers.is_absent(home) && !brokers.was_writable(home)
            {
                // It is closed to readers, or was made read-only and has left. Any other broker that has
                // left is asked until it is back, and fails the health check meanwhile.
                tap.is_retired = true;
            }
        }
        for (_, tap) in self.taps.extract_if(.., |_, tap| tap.is_retired && tap.is_empty()) {
            forget(&context, &tap);
        }
        for ((topic, _), (home, queues)) in listed {
            let mut tap = Tap::new(self.next_tap, &context, &topic, home);
            tap.queues = queues;
            self.taps.insert(self.next_tap, tap);
            self.next_tap += 1;
        }
        let stocks = Vec::from_iter(self.taps.values().map(|tap| tap.stock.clone()));
        let before = std::mem::replace(&mut *lock(&context.stocks), stocks.clone());
        if !stocks.iter().map(Arc::as_ptr).eq(before.iter().map(Arc::as_ptr)) {
            context.restrict(&stocks);
        }
    }

    fn close_by(&mut self, by: Instant) {
        let repeats = self.repeats();
        let close = self.close.get_or_insert(Close { by, has_recalled: false, repeats });
        close.by = close.by.min(by);
        self.context.is_draining.store(true, SeqCst);
        self.context.restrict(&self.context.stocks());
    }

    fn repeats(&self) -> u64 {
        self.taps.values().map(|tap| tap.stock.leases().repeats).sum()
    }

    /// Takes the step of a close that is due, and tells when the next one is.
    fn follow_close(&mut self, now: Instant) -> Option<Instant> {
        let close = self.close.as_mut()?;
        if now < close.by {
            return Some(close.by);
        }
        let are_cancelled = self.context.handlers.is_empty() || now >= close.by + CANCELLING_TIME;
        let step: fn(&mut Leases) = match std::mem::replace(&mut close.has_recalled, true) {
            false => Leases::recall_all,
            true if are_cancelled => Leases::abandon_unsettled,
            true => |_| {},
        };
        for tap in self.taps.values() {
            tap.stock.update(&self.context.dispatcher, step);
        }
        Some(now + Duration::from_millis(5))
    }

    /// `None` while there is no close, or it is not over.
    fn result_of_close(&self, now: Instant) -> Option<Result<(), Error>> {
        let close = self.close.as_ref()?;
        let text = if self.taps.values().all(Tap::is_empty) {
            if self.repeats() <= close.repeats {
                return Some(Ok(()));
            }
            "some messages will be delivered again, since one was not settled in time or waits for its next attempt"
        } else if now >= close.by + CLOSING_TIME {
            "the brokers did not confirm the last acks in time"
        } else {
            return None;
        };
        Some(Err(Error::new(ErrorKind::Timeout, text)))
    }
}

impl Drop for Member {
    fn drop(&mut self) {
        for tap in self.taps.values() {
            forget(&self.context, tap);
        }
    }
}

fn forget(context: &Context, tap: &Tap) {
    for queue in &tap.queues {
        context.troubles.forget(queue);
        context.meters.queue(queue, Figures::default());
    }
}
