//! Seeded runs of a whole group under paused time, audited against every guarantee.
//!
//! Even seeds are planned, and may repeat nothing: members join and leave, filters change, name
//! servers restart, and answers are late, short or refused. Odd seeds add all that
//! [`Disturbance`] lists, lost answers, and handlers that outlast their queues.
//! Each seed runs once with members that pull, and once with members that pop.
//! `RKTMQ_SEEDS=100..200` chooses other seeds.

mod audit;
mod disturbances;
mod journal;
mod members;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use fastrand::Rng;
use rktmq_consumer::{Order, TopicQueue};
use rktmq_testkit::{Queue, Version};
use tokio::task::JoinSet;
use tokio::time::sleep;

use self::audit::{Entry, Rules, audit};
use self::disturbances::{Disturbance, choose_fault};
use self::journal::Journal;
use self::members::Running;
use crate::rig::*;

const MESSAGES: u32 = 400;
const MAX_ATTEMPTS: u32 = 3;
const MAX_BYTES: usize = 100_000;
const RETRY_TOPIC: &str = "%RETRY%shipping";
/// So many seeds have each kind of run, of order and of cluster once.
const ALL_KINDS: u64 = 18;
/// What the members must have lived through, besides each [`Disturbance`].
const EFFECTS: [&str; 7] = [
    "a cancelled handler",
    "a damaged record",
    "a lost lock",
    "a new topic",
    "a reset",
    "an overdue message",
    "a feed that ended under a handler",
];

/// A member that pops has no position of its own.
const ONLY_WITH_PULL: [&str; 3] = ["Seek", "a new topic", "a reset"];

struct Simulation {
    rig: Rig,
    random: Rng,
    order: Order,
    pops: bool,
    is_planned: bool,
    /// Some messages have a tag that no member wants.
    has_noise: bool,
    journal: Arc<Journal>,
    /// By their numbers.
    members: BTreeMap<u32, Running>,
    leaving: JoinSet<()>,
    joins: u32,
    sent: u32,
}

#[test]
fn every_guarantee_holds_in_every_run() {
    simulate(false);
}

#[test]
fn every_guarantee_holds_in_every_run_that_pops() {
    simulate(true);
}

fn simulate(pops: bool) {
    let seeds = seeds("RKTMQ_SEEDS", 0..ALL_KINDS);
    let mut happened = BTreeSet::new();
    for seed in seeds.clone() {
        println!("seed {seed}");
        let mut runtime = tokio::runtime::Builder::new_current_thread();
        let runtime = runtime.enable_time().start_paused(true).build().unwrap();
        match runtime.block_on(async { Simulation::new(seed, pops).await.run().await }) {
            Ok(notes) => happened.extend(notes),
            Err(broken) => panic!("seed {seed}: {broken}"),
        }
    }
    if seeds.count() as u64 >= ALL_KINDS {
        let disturbances = Disturbance::ALL.map(|one| format!("{one:?}"));
        let wanted = disturbances.into_iter().chain(EFFECTS.map(String::from));
        let is_possible = |one: &String| !pops || !ONLY_WITH_PULL.contains(&one.as_str());
        let missing =
            Vec::from_iter(wanted.filter(is_possible).filter(|one| !happened.contains(one)));
        assert!(missing.is_empty(), "no run had {missing:?}");
    }
}

impl Simulation {
    async fn new(seed: u64, pops: bool) -> Self {
        let cluster = match seed / 6 % 3 {
            _ if pops => masters(2, 2).version(Version::V5_5_0),
            2 => masters(2, 2).proxy(),
            version => masters(2, 2).version(VERSIONS[version as usize]),
        };
        let rig = Rig::start(cluster).await;
        let mut random = Rng::with_seed(seed);
        Self {
            journal: Arc::new(Journal::new(rig.group.clone())),
            rig,
            has_noise: random.bool(),
            random,
            order: [Order::None, Order::Queue, Order::Key][seed as usize / 2 % 3].clone(),
            pops,
            is_planned: seed.is_multiple_of(2),
            members: BTreeMap::new(),
            leaving: JoinSet::new(),
            joins: 0,
            sent: 0,
        }
    }

    /// Returns what has happened.
    async fn run(mut self) -> Result<BTreeSet<String>, String> {
        self.join(false).await?;
        for broker in self.rig.cluster.brokers() {
            let (mut random, is_planned) = (self.random.fork(), self.is_planned);
            broker.set_pull_limits(self.random.usize(2..8), 256 << 10);
            broker.script(move |request| choose_fault(&mut random, request, is_planned));
        }
        while self.sent < MESSAGES {
            if self.sent > MESSAGES / 2 && self.rig.queues.len() == 4 {
                self.add_queues();
            }
            self.send_some();
            self.pass_up_to(1500).await;
            self.disturb().await;
            self.check_memory().await?;
        }

        for broker in self.rig.cluster.brokers() {
            broker.clear_faults();
            broker.register();
        }
        self.roll_back_canaries().await;
        self.join(false).await?;
        // Long enough for a crashed member's locks, and for the whole ladder of retries.
        self.pass(20_000).await;
        sleep(secs(if self.is_planned { 200 } else { 600 })).await;
        self.audit()?;
        if !self.pops {
            self.check_division().await?;
        }
        while let Some(left) = self.leaving.join_next().await {
            left.map_err(|error| error.to_string())?;
        }
        Ok(self.journal.notes())
    }

    /// Lets time pass, and watches the brokers closely meanwhile.
    async fn pass(&self, millis: u64) {
        for _ in 0..millis.div_ceil(100) {
            sleep(ms(100)).await;
            self.journal.catch_up();
        }
    }

    async fn pass_up_to(&mut self, millis: u64) {
        let millis = self.random.u64(..millis);
        self.pass(millis).await;
    }

    /// They get messages at once, long before the members learn of them.
    fn add_queues(&mut self) {
        self.rig.cluster.create_topic(TOPIC, 3);
        let added =
            self.rig.cluster.queues(TOPIC).into_iter().filter(|queue| queue.name().queue_id == 2);
        self.rig.queues.extend(added);
    }

    fn send_some(&mut self) {
        for _ in 0..self.random.u32(..40) {
            self.send();
        }
    }

    fn send(&mut self) {
        let (number, index) = (self.sent, self.random.usize(..self.rig.queues.len()));
        let key = 10 * index as u32 + self.random.u32(..3);
        let queue = &self.rig.queues[index];
        if self.has_noise && self.random.bool() {
            queue.put(numbered(u32::MAX).tag("unwanted"));
        }
        let message = numbered(number).tag("paid").order_key(key.to_string());
        let stored = queue.put(message.property("padding", "x".repeat(1000)));
        let spot = (queue.name().clone(), stored.queue_offset);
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

    async fn check_memory(&self) -> Result<(), String> {
        for Running { member, .. } in self.members.values() {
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
        let mut members = Vec::from_iter(self.members.values().map(|running| &running.member));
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
            let queue = TopicQueue::new(RETRY_TOPIC, &Queue::new(broker.name(), 0));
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
            pops: self.pops,
            is_planned: self.is_planned,
            max_attempts: MAX_ATTEMPTS,
            max_wait,
            retry_queues,
        };
        audit(&self.journal.entries(), &rules)
    }
}
