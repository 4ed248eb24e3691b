//! A topic's brokers: whose turn it is, and who rests after a failure.

use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::time::Duration;

use rktmq_client::{Address, Route};
use rktmq_protocol::Queue;
use tokio::time::Instant;

use super::health::{Broker, Standing};

/// How many automatic batches a broker has at once before the next one waits to grow.
const WINDOW: usize = 2;
/// Brokers take turns until one has this many more requests in flight than another.
const LOAD_STEP: usize = 64;
const FIRST_REST: Duration = Duration::from_millis(20);
/// The rest doubles up to 640 ms.
const MAX_STRIKES: u32 = 5;
/// One pass over all queues, on the clock that orders turns.
const ROUND: u64 = 720_720 << 12;

/// One broker, as one topic uses it.
pub(super) struct Target {
    /// An index into the producer's brokers.
    pub(super) broker: usize,
    /// The last one known; it outlives the broker's place in the route.
    pub(super) address: Address,
    /// Empty once it has left the route.
    queues: Vec<Queue>,
    next_queue: usize,
    turn: u64,
    pub(super) open_batches: usize,
    pub(super) rest_until: Instant,
    strikes: u32,
}

impl Target {
    /// Backs off, once for all the requests that one fault ends.
    pub(super) fn fail(&mut self, started: Instant, now: Instant) {
        if started >= self.rest_until {
            self.rest_until = now + FIRST_REST * (1 << self.strikes);
            self.strikes = MAX_STRIKES.min(self.strikes + 1);
        }
    }

    pub(super) fn succeed(&mut self) {
        self.strikes = 0;
    }
}

/// What the request at a lane's head needs of a broker.
pub(super) struct Wish {
    pub(super) timers: bool,
    /// Goes now even if every window is full.
    pub(super) urgent: bool,
    pub(super) not_again: Option<usize>,
    /// Its last attempt ran out of time.
    pub(super) was_cut: bool,
    pub(super) avoid_bad_brokers: bool,
}

pub(super) enum Choice {
    Take {
        target: usize,
        queue: Queue,
        has_fallback: bool,
    },
    Wait,
    /// Every broker is too old for the message.
    Never,
}

#[derive(Default)]
pub(super) struct Targets {
    /// Never shrinks, so that records and flights can hold indexes.
    pub(super) all: Vec<Target>,
    clock: u64,
}

impl Targets {
    /// `seed` spreads the first messages of many short-lived producers over the queues.
    pub(super) fn follow(
        &mut self,
        route: &Route,
        brokers: &mut Vec<Broker>,
        seed: &str,
        now: Instant,
    ) {
        self.all.iter_mut().for_each(|target| target.queues.clear());
        for queue in route.write_queues() {
            let Some(address) = route.master(&queue.broker) else { continue };
            let broker = brokers
                .iter()
                .position(|broker| broker.name == queue.broker)
                .unwrap_or_else(|| {
                    brokers.push(Broker::new(queue.broker.clone(), address.clone(), now));
                    brokers.len() - 1
                });
            let index =
                self.all.iter().position(|target| target.broker == broker).unwrap_or_else(|| {
                    let start =
                        BuildHasherDefault::<DefaultHasher>::new().hash_one((seed, &queue.broker));
                    self.all.push(Target {
                        broker,
                        address: address.clone(),
                        queues: Vec::new(),
                        next_queue: (start >> 48) as usize,
                        turn: self.clock + start % 1024,
                        open_batches: 0,
                        rest_until: now,
                        strikes: 0,
                    });
                    self.all.len() - 1
                });
            brokers[broker].address = address.clone();
            self.all[index].address = address.clone();
            self.all[index].queues.push(queue.clone());
        }
    }

    pub(super) fn find(&self, name: &str, brokers: &[Broker]) -> Option<usize> {
        self.all.iter().position(|target| &*brokers[target.broker].name == name)
    }

    pub(super) fn is_listed(&self, index: usize) -> bool {
        !self.all[index].queues.is_empty()
    }

    /// The brokers in the route, each with one of its queues.
    pub(super) fn listed(&self) -> impl Iterator<Item = (usize, &Queue)> {
        self.all.iter().filter_map(|target| Some((target.broker, target.queues.first()?)))
    }

    /// Among equals, a broker gets a turn for each of its queues, and uses them in turn.
    pub(super) fn choose(&mut self, wish: &Wish, brokers: &[Broker], now: Instant) -> Choice {
        let able = self.all.iter().enumerate().filter_map(|(index, target)| {
            let broker = &brokers[target.broker];
            let standing =
                if wish.avoid_bad_brokers { broker.standing(now) } else { Standing::Good };
            let is_able = !(target.queues.is_empty() || (wish.timers && broker.lacks_timers(now)));
            is_able.then_some((index, target, broker, standing))
        });
        let count = able.clone().count();
        if count == 0 {
            return Choice::Never;
        }
        let up = able.clone().filter(|&(.., standing)| standing != Standing::Down).count();
        let best = able
            .filter(|&(.., standing)| up == 0 || standing != Standing::Down)
            .filter(|(_, target, broker, _)| target.rest_until <= now && broker.has_slot())
            .min_by_key(|&(index, target, broker, standing)| {
                let (is_repeat, is_full) =
                    (wish.not_again == Some(index), target.open_batches >= WINDOW);
                // Of two that look down, one has mostly just paused.
                let outage = (standing == Standing::Down).then(|| now - broker.worked_at);
                (is_repeat, standing, outage, is_full, broker.in_flight / LOAD_STEP, target.turn)
            });
        let Some((index, ..)) = best.filter(|best| wish.urgent || best.1.open_batches < WINDOW)
        else {
            return Choice::Wait;
        };
        let target = &mut self.all[index];
        // A broker that was passed over does not make up for it.
        self.clock = self.clock.max(target.turn);
        target.turn = self.clock + ROUND / target.queues.len() as u64;
        target.next_queue = (target.next_queue + 1) % target.queues.len();
        Choice::Take {
            target: index,
            queue: target.queues[target.next_queue].clone(),
            // When all look down, one may be back soon; but all may just be slow to flush.
            has_fallback: up > 1 || (up == 0 && count > 1 && !wish.was_cut),
        }
    }
}
