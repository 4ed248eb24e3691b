//! Hands the messages of all queues to the application, one queue after another.
//!
//! It asks a feed only to give its next message, to settle one, or to pause.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::pin::pin;
use std::sync::{Arc, Mutex};

use rktmq_protocol::consumer::TopicQueue;
use tokio::sync::{Notify, oneshot};
use tokio_util::task::task_tracker::TaskTrackerToken;

use crate::batch::Batch;
use crate::lock;
use crate::outcome::{Outcome, Reason};
use crate::places::Places;
use crate::pull::{Feed, Ticket};

/// The dispatcher's lock may be held while a feed's is taken, and never the other way round.
#[derive(Default)]
pub(crate) struct Dispatcher {
    state: Mutex<State>,
    /// Wakes one receiver, which wakes the next if it leaves messages behind.
    arrival: Notify,
}

#[derive(Default)]
struct State {
    feeds: BTreeMap<TopicQueue, Arc<Feed>>,
    /// The feeds that may have a message to deliver.
    turns: VecDeque<Arc<Feed>>,
    places: Places,
    /// Messages that an operator wants handled, outside any queue.
    direct: VecDeque<(Batch, oneshot::Sender<Outcome>)>,
    all_paused: bool,
    paused: BTreeSet<TopicQueue>,
    handed_out: u64,
    is_closed: bool,
}

/// A message for the application.
pub(crate) struct Handout {
    pub(crate) batch: Arc<Batch>,
    pub(crate) index: usize,
    pub(crate) attempt: u32,
    pub(crate) number: u64,
    pub(crate) origin: Origin,
}

/// Who hears how a message was settled.
pub(crate) enum Origin {
    Queue { feed: Arc<Feed>, ticket: Ticket, has_place: bool },
    Operator(oneshot::Sender<Outcome>),
}

impl Origin {
    /// For a handler: what its source waits for before it unlocks, and what cancels the handler.
    pub(crate) fn enlist(&self) -> Option<(TaskTrackerToken, impl Future<Output = ()>)> {
        match self {
            Self::Queue { feed, ticket, .. } => {
                Some((feed.handlers.token(), feed.recalled(*ticket)))
            }
            Self::Operator(_) => None,
        }
    }
}

impl Dispatcher {
    /// Waits for the next message; `None` once closed. Cancel safe.
    pub(crate) async fn next(&self) -> Option<Handout> {
        // A loop over a full buffer would otherwise never let commits and lock renewals run.
        tokio::task::coop::consume_budget().await;
        if let Some(handout) = self.try_next() {
            return Some(handout);
        }
        loop {
            let mut arrival = pin!(self.arrival.notified());
            arrival.as_mut().enable();
            let (handout, has_more, is_closed) = {
                let mut state = lock(&self.state);
                (state.take(), !state.turns.is_empty() || !state.direct.is_empty(), state.is_closed)
            };
            if has_more {
                self.arrival.notify_one();
            }
            if handout.is_some() || is_closed {
                return handout;
            }
            arrival.await;
        }
    }

    pub(crate) fn try_next(&self) -> Option<Handout> {
        lock(&self.state).take()
    }

    pub(crate) fn settle(&self, origin: Origin, outcome: Outcome, reason: Reason) {
        match origin {
            Origin::Operator(report) => drop(report.send(outcome)),
            Origin::Queue { feed, ticket, has_place } => {
                if has_place {
                    let state = &mut *lock(&self.state);
                    state.turns.extend(state.places.give_back(&feed));
                    self.arrival.notify_one();
                }
                if feed.settle(ticket, outcome, reason) {
                    self.give_turn(feed);
                }
            }
        }
    }

    /// Adds or removes the places of a call of `run`.
    pub(crate) fn resize_places(&self, change: i128) {
        let state = &mut *lock(&self.state);
        state.turns.extend(state.places.resize(change));
        self.arrival.notify_one();
    }

    pub(crate) fn give_turn(&self, feed: Arc<Feed>) {
        lock(&self.state).turns.push_back(feed);
        self.arrival.notify_one();
    }

    /// The feed has no message yet.
    pub(crate) fn add(&self, feed: &Arc<Feed>) {
        let mut state = lock(&self.state);
        feed.set_paused(state.is_paused(&feed.queue));
        state.feeds.insert(TopicQueue::clone(&feed.queue), feed.clone());
    }

    pub(crate) fn remove(&self, feed: &Arc<Feed>) {
        let mut state = lock(&self.state);
        state.feeds.remove(&feed.queue);
        state.turns.retain(|other| !Arc::ptr_eq(other, feed));
    }

    pub(crate) fn feed(&self, queue: &TopicQueue) -> Option<Arc<Feed>> {
        lock(&self.state).feeds.get(queue).cloned()
    }

    pub(crate) fn feeds(&self) -> Vec<Arc<Feed>> {
        lock(&self.state).feeds.values().cloned().collect()
    }

    pub(crate) fn feed_count(&self) -> usize {
        lock(&self.state).feeds.len()
    }

    /// The number that the next delivery will have, if a message is ready for it.
    pub(crate) fn untaken(&self) -> Option<u64> {
        let state = lock(&self.state);
        (!state.turns.is_empty()).then_some(state.handed_out)
    }

    /// Delivers a batch of one message outside any queue.
    pub(crate) fn deliver_directly(&self, batch: Batch) -> oneshot::Receiver<Outcome> {
        let (report, outcome) = oneshot::channel();
        let mut state = lock(&self.state);
        state.direct.retain(|(_, report)| !report.is_closed());
        state.direct.push_back((batch, report));
        self.arrival.notify_one();
        outcome
    }

    /// Pauses or resumes one queue, or the consumer as a whole.
    pub(crate) fn set_paused(&self, queue: Option<&TopicQueue>, paused: bool) {
        let mut state = lock(&self.state);
        match queue {
            None => state.all_paused = paused,
            Some(queue) if paused => drop(state.paused.insert(queue.clone())),
            Some(queue) => drop(state.paused.remove(queue)),
        }
        let resumed =
            state.feeds.values().filter(|feed| feed.set_paused(state.is_paused(&feed.queue)));
        let resumed: Vec<Arc<Feed>> = resumed.cloned().collect();
        state.turns.extend(resumed);
        self.arrival.notify_one();
    }

    pub(crate) fn close(&self) {
        let mut state = lock(&self.state);
        state.feeds.clear();
        state.turns.clear();
        state.is_closed = true;
        state.direct.clear();
        self.arrival.notify_waiters();
    }
}

impl State {
    fn is_paused(&self, queue: &TopicQueue) -> bool {
        self.all_paused || self.paused.contains(queue)
    }

    fn take(&mut self) -> Option<Handout> {
        let number = self.handed_out;
        let handout = self.take_direct(number).or_else(|| self.take_queued(number))?;
        self.handed_out += 1;
        Some(handout)
    }

    fn take_direct(&mut self, number: u64) -> Option<Handout> {
        while let Some((batch, report)) = self.direct.pop_front() {
            // An operator who was told that nothing happened must not be proved wrong later.
            if !report.is_closed() {
                let (attempt, origin) =
                    (batch.records[0].earlier_attempts() + 1, Origin::Operator(report));
                return Some(Handout { batch: Arc::new(batch), index: 0, attempt, number, origin });
            }
        }
        None
    }

    fn take_queued(&mut self, number: u64) -> Option<Handout> {
        while let Some(feed) = self.turns.pop_front() {
            let has_place = self.places.are_limited();
            if has_place && !self.places.take(&feed) {
                continue;
            }
            let (taken, needs_turn) = feed.take();
            if needs_turn {
                self.turns.push_back(feed.clone());
            }
            if has_place && taken.is_none() {
                self.turns.extend(self.places.give_back(&feed));
            }
            if let Some(taken) = taken {
                return Some(Handout {
                    batch: taken.batch,
                    index: taken.index,
                    attempt: taken.ticket.attempt,
                    number,
                    origin: Origin::Queue { feed, ticket: taken.ticket, has_place },
                });
            }
        }
        None
    }
}
