//! Seeded runs of a whole group under paused time, audited against every guarantee.
//!
//! Even seeds are planned: members join and leave, and answers are late, short or refused.
//! Odd seeds add crashes, restarts of brokers, resets, lost answers and broken connections. `RKTMQ_SEEDS=100..200`
//! chooses other seeds.

mod audit;
mod journal;

use std::collections::BTreeMap;
use std::sync::Arc;

use fastrand::Rng;
use rktmq_consumer::{Event, Order, Outcome, Received, Start};
use rktmq_testkit::{Fault, Frame, RequestCode};
use tokio::task::JoinSet;
use tokio::time::sleep;
use tokio_util::task::AbortOnDropHandle;

use self::audit::{Entry, Rules, audit};
use self::journal::Journal;
use crate::rig::*;

const MESSAGES: u32 = 400;
const MAX_ATTEMPTS: u32 = 3;
const MAX_BYTES: usize = 100_000;
const RETRY_TOPIC: &str = "%RETRY%shipping";

struct Simulation {
    rig: Rig,
    random: Rng,
    order: Order,
    is_planned: bool,
    journal: Arc<Journal>,
    /// By their numbers, each with the task that receives for it.
    members: BTreeMap<u32, (Member, AbortOnDropHandle<()>)>,
    leaving: JoinSet<()>,
    joins: u32,
    sent: u32,
}

#[test]
fn every_guarantee_holds_in_every_run() {
    let seeds = std::env::var("RKTMQ_SEEDS").unwrap_or("0..18".into());
    let (first, end) = seeds.split_once("..").expect("RKTMQ_SEEDS looks like 0..100");
    for seed in first.parse().unwrap()..end.parse::<u64>().unwrap() {
        let mut runtime = tokio::runtime::Builder::new_current_thread();
        let runtime = runtime.enable_time().start_paused(true).build().unwrap();
        if let Err(broken) = runtime.block_on(async { Simulation::new(seed).await.run().await }) {
            panic!("seed {seed}: {broken}");
        }
    }
}

impl Simulation {
    async fn new(seed: u64) -> Self {
        let cluster = match seed / 6 % 3 {
            2 => masters(2, 2).proxy(),
            version => masters(2, 2).version(VERSIONS[version as usize]),
        };
        let rig = Rig::start(cluster).await;
        Self {
            journal: Arc::new(Journal::new(rig.group.clone())),
            rig,
            random: Rng::with_seed(seed),
            order: [Order::None, Order::Queue, Order::Key][seed as usize / 2 % 3].clone(),
            is_planned: seed.is_multiple_of(2),
            members: BTreeMap::new(),
            leaving: JoinSet::new(),
            joins: 0,
            sent: 0,
        }
    }

    async fn run(mut self) -> Result<(), String> {
        self.join().await;
        for broker in self.rig.cluster.brokers() {
            let (mut random, is_planned) = (self.random.fork(), self.is_planned);
            broker.set_pull_limits(self.random.usize(2..8), 256 << 10);
            broker.script(move |request| choose_fault(&mut random, request, is_planned));
        }
        while self.sent < MESSAGES {
            if self.sent > MESSAGES / 2 && self.rig.queues.len() == 4 {
                self.add_queues();
            }
            for _ in 0..self.random.u32(..40) {
                self.send();
            }
            self.pass(self.random.clone().u64(..1500)).await;
            self.disturb().await;
            self.check_memory().await?;
        }

        for broker in self.rig.cluster.brokers() {
            broker.clear_faults();
        }
        self.join().await;
        // Long enough for a crashed member's locks, and for the whole ladder of retries.
        self.pass(20_000).await;
        sleep(secs(200)).await;
        self.audit()?;
        self.check_division().await?;
        while let Some(left) = self.leaving.join_next().await {
            left.map_err(|error| error.to_string())?;
        }
        Ok(())
    }

    /// Lets time pass, and watches the brokers closely meanwhile.
    async fn pass(&self, millis: u64) {
        for _ in 0..millis.div_ceil(100) {
            sleep(ms(100)).await;
            self.journal.catch_up();
        }
    }

    /// They get messages at once, long before the members learn of them.
    fn add_queues(&mut self) {
        self.rig.cluster.create_topic(TOPIC, 3);
        let added =
            self.rig.cluster.queues(TOPIC).into_iter().filter(|queue| queue.name().queue_id == 2);
        self.rig.queues.extend(added);
    }

    fn send(&mut self) {
        let (number, index) = (self.sent, self.random.usize(..self.rig.queues.len()));
        let key = 10 * index as u32 + self.random.u32(..3);
        let queue = &self.rig.queues[index];
        let message =
            numbered(number).order_key(key.to_string()).property("padding", "x".repeat(1000));
        let spot = (queue.name().clone(), queue.put(message).queue_offset);
        let is_damaged = self.random.u32(..100) == 0;
        if is_damaged {
            queue.damage(spot.1);
        }
        let lane = match self.order {
            Order::None => None,
            Order::Queue => Some(index as u32),
            _ => Some(key),
        };
        self.journal.write(Entry::Sent { number, spot, lane, is_damaged });
        self.sent += 1;
    }

    async fn disturb(&mut self) {
        let chosen = self.random.choice(Vec::from_iter(self.members.keys().copied()));
        match (self.random.u32(..if self.is_planned { 5 } else { 10 }), chosen) {
            (0 | 1, _) | (_, None) if self.members.len() < 4 => self.join().await,
            (2 | 3, Some(number)) => {
                let (member, receiver) = self.members.remove(&number).unwrap();
                let is_planned = self.is_planned;
                self.leaving.spawn(async move {
                    let closed = member.close().await;
                    assert!(closed.is_ok() || !is_planned, "{closed:?}");
                    receiver.await.unwrap();
                });
            }
            (5, Some(number)) => {
                self.members.remove(&number).unwrap().0.cut_off();
                self.journal.write(Entry::Crashed { member: number });
            }
            (6, _) => {
                let queue = &self.rig.queues[self.random.usize(..self.rig.queues.len())];
                let offset = self.random.i64(0..=queue.bounds().1);
                self.journal.write(Entry::Reset((queue.name().clone(), offset)));
                self.rig.group.reset_queue(queue.name(), offset);
            }
            (7, _) => self.rig.cluster.broker(self.random.usize(..2)).disconnect(),
            (8, _) => {
                let broker = self.rig.cluster.broker(self.random.usize(..2));
                broker.stop();
                self.pass(self.random.clone().u64(1000..8000)).await;
                broker.restart().unwrap();
            }
            _ => {}
        }
    }

    async fn join(&mut self) {
        self.joins += 1;
        let (number, journal) = (self.joins, self.journal.clone());
        let id = format!("{}-{number}", self.random.alphabetic());
        let joined = self.rig.join(&id, |consumer| {
            consumer
                .subscribe(TOPIC, rktmq_consumer::Filter::all())
                // The first member finds the topic empty, so every message must be read.
                .start(Start::Latest)
                .order(self.order.clone())
                .max_attempts(MAX_ATTEMPTS)
                .max_bytes(MAX_BYTES)
                .ack_timeout(secs(2))
                .drain_timeout(secs(40))
                .on_event(move |event| {
                    if let Event::Damaged { queue, offset, .. } = event {
                        journal.write(Entry::ReportedDamage((queue.clone(), *offset)));
                    }
                })
        });
        // A fault may hit the join itself.
        let Ok(member) = joined.await else { return };
        let (consumer, journal, mut random) =
            (member.consumer.clone(), self.journal.clone(), self.random.fork());
        let receiver = tokio::spawn(async move {
            let mut handlers = JoinSet::new();
            while let Some(message) = consumer.recv().await {
                let spot = (message.queue().clone(), message.queue_offset);
                let (of, attempt) = (crate::rig::number(&message), message.attempt());
                journal.write(Entry::Delivered { member: number, number: of, spot, attempt });
                handlers.spawn(handle(number, message, journal.clone(), random.fork()));
            }
            handlers.join_all().await;
        });
        self.members.insert(number, (member, AbortOnDropHandle::new(receiver)));
    }

    async fn check_memory(&self) -> Result<(), String> {
        for (member, _) in self.members.values() {
            let bytes: usize =
                member.status().await.iter().map(|status| status.buffered_bytes).sum();
            if bytes > MAX_BYTES {
                return Err(format!("a member holds {bytes} bytes"));
            }
        }
        Ok(())
    }

    /// In the end, the members in the order of their ids hold even runs of the sorted queues.
    async fn check_division(&self) -> Result<(), String> {
        let mut members = Vec::from_iter(self.members.values().map(|(member, _)| member));
        members.sort_by_key(|member| member.client.id());
        let mut shares = Vec::new();
        for member in members {
            shares.push(member.queues().await);
        }
        let mut queues = Vec::from_iter(self.rig.queues.iter().map(|queue| queue.name().clone()));
        queues.sort();
        let sizes = Vec::from_iter(shares.iter().map(Vec::len));
        let is_even = sizes.is_sorted_by(|a, b| a >= b) && sizes[0] - sizes[sizes.len() - 1] <= 1;
        if shares.concat() == queues && is_even {
            Ok(())
        } else {
            Err(format!("bad shares: {shares:?}"))
        }
    }

    fn audit(&self) -> Result<(), String> {
        let mut retry_queues = BTreeMap::new();
        for broker in self.rig.cluster.brokers() {
            let queue = rktmq_consumer::TopicQueue::new(
                RETRY_TOPIC,
                &rktmq_testkit::Queue::new(broker.name(), 0),
            );
            for copy in broker.messages(RETRY_TOPIC) {
                retry_queues.insert(
                    (queue.clone(), copy.queue_offset),
                    (number(&copy), copy.reconsume_times),
                );
            }
        }
        // A new queue waits for the next look at the route, and then perhaps for a hand-over.
        let max_wait = (self.is_planned && matches!(self.order, Order::None)).then_some(secs(40));
        let rules = Rules {
            is_planned: self.is_planned,
            max_attempts: MAX_ATTEMPTS,
            max_wait,
            retry_queues,
        };
        audit(&self.journal.entries(), &rules)
    }
}

async fn handle(member: u32, message: Received, journal: Arc<Journal>, mut random: Rng) {
    let (number, spot) = (number(&message), (message.queue().clone(), message.queue_offset));
    sleep(ms(random.u64(..400))).await;
    let outcome = match random.u32(..100) {
        // Some messages can never succeed.
        _ if number % 101 == 50 => Outcome::Retry,
        0 => {
            journal.write(Entry::Leaked { member, number });
            return sleep(secs(20)).await;
        }
        1 => Outcome::DeadLetter,
        2..5 => Outcome::Retry,
        5..8 => Outcome::RetryAfter(ms(500)),
        _ => Outcome::Ack,
    };
    journal.write(Entry::Settled { member, number, spot, outcome });
    match outcome {
        Outcome::Ack => message.ack(),
        Outcome::DeadLetter => message.dead_letter(),
        Outcome::RetryAfter(delay) => message.retry_after(delay),
        _ => drop(message),
    }
}

fn choose_fault(random: &mut Rng, request: &Frame, is_planned: bool) -> Option<Fault> {
    let is_pull = request.request_code() == RequestCode::PULL_MESSAGE;
    let is_send_back = request.request_code() == RequestCode::CONSUMER_SEND_MSG_BACK;
    match random.u32(..100) {
        0..15 if is_pull => Some(Fault::short(random.usize(1..3))),
        15..20 if is_pull || is_send_back => Some(Fault::busy()),
        20..25 => Some(Fault::delay(ms(random.u64(..800)))),
        25..30 => Some(Fault::reorder(ms(random.u64(..800)))),
        30..60 if is_send_back => Some(Fault::reorder(ms(random.u64(..2000)))),
        _ if is_planned => None,
        60 => Some(Fault::hang()),
        61 => Some(Fault::hang().after_storing()),
        62 => Some(Fault::disconnect().after_storing()),
        63 => Some(Fault::reorder(secs(5))),
        64 => Some(Fault::busy()),
        _ => None,
    }
}
