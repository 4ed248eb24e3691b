//! Seeded runs of two relays under paused time.
//!
//! Every run has late commits, rollbacks, timers, and sick destinations. Even seeds have nothing
//! else, and there the healthy topic's messages must be stored promptly. Odd seeds add failed
//! statements, lost leases and deploys. `RKTMQ_SEEDS=100..200` chooses other seeds.

mod table;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use fastrand::Rng;
use rktmq_producer::{Client, Interceptor, Message, Producer, ResponseCode, Sent};
use rktmq_testkit::{Broker, Cluster, Fault};
use tokio::task::JoinSet;
use tokio::time::{Instant, sleep};

use self::table::{State, Table};
use super::{Relay, Settings};
use crate::outbox::wake::Wake;

const KEYS: u32 = 12;
const ROUNDS: usize = 14;
/// On all three brokers, of which the first two fall sick.
const ORDERS: &str = "orders";
/// The same, without order keys. Only the proof of delivery finds its losses.
const UNORDERED: &str = "unordered";
/// Only on the third.
const HEALTHY: &str = "healthy";
/// It does not exist until the end.
const MISSING: &str = "missing";
/// A poll, and the wait for a stalled batch's room.
const PROMPTLY: Duration = Duration::from_millis(1200);
const VERIFY_AFTER: Duration = Duration::from_secs(30);

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Trouble {
    Outage,
    Freeze,
    LostTail,
    Refusal,
    FailedStatements,
    LostLease,
    Deploy,
    DeployInOutage,
    DeployInLostTail,
}

impl Trouble {
    /// Even seeds have the first four.
    const ALL: [Self; 9] = [
        Self::Outage,
        Self::Freeze,
        Self::LostTail,
        Self::Refusal,
        Self::FailedStatements,
        Self::LostLease,
        Self::Deploy,
        Self::DeployInOutage,
        Self::DeployInLostTail,
    ];
}

/// What the application has committed, and when brokers first stored it.
#[derive(Default)]
struct Ledger {
    /// By id.
    committed: BTreeMap<String, (Message, Instant)>,
    stored_at: BTreeMap<String, Instant>,
    is_over: bool,
}

#[derive(Clone, Default)]
struct Shared(Arc<Mutex<Ledger>>);

impl Interceptor for Shared {
    fn after_send(&self, sent: &Sent<'_>) {
        if sent.result.is_ok() {
            self.0
                .lock()
                .unwrap()
                .stored_at
                .entry(sent.id.to_string())
                .or_insert_with(Instant::now);
        }
    }
}

struct Simulation {
    cluster: Cluster,
    table: Table,
    ledger: Shared,
    wake: Arc<Wake>,
    relays: Vec<Relay>,
    random: Rng,
    happened: BTreeSet<Trouble>,
}

#[test]
fn every_guarantee_holds_in_every_run() {
    let seeds = std::env::var("RKTMQ_SEEDS").unwrap_or("0..8".into());
    let (first, end) = seeds.split_once("..").expect("RKTMQ_SEEDS looks like 0..100");
    let seeds = first.parse().unwrap()..end.parse::<u64>().unwrap();
    assert!(!seeds.is_empty(), "RKTMQ_SEEDS names no seed");
    let mut happened = BTreeSet::new();
    for seed in seeds.clone() {
        println!("seed {seed}");
        let mut runtime = tokio::runtime::Builder::new_current_thread();
        let runtime = runtime.enable_time().start_paused(true).build().unwrap();
        happened.extend(runtime.block_on(run(seed)));
    }
    assert!(seeds.count() < 8 || happened == Trouble::ALL.into(), "only {happened:?} happened");
}

async fn run(seed: u64) -> BTreeSet<Trouble> {
    let cluster = Cluster::builder().in_memory().brokers(3).auto_create(false).topic(ORDERS, 2);
    let cluster = cluster.topic(UNORDERED, 2).start().await.unwrap();
    cluster.broker(2).create_topic(HEALTHY, 2);
    let mut random = Rng::with_seed(seed);
    let mut it = Simulation {
        cluster,
        table: Table::new(random.fork()),
        ledger: Shared::default(),
        wake: Arc::default(),
        relays: Vec::new(),
        random,
        happened: BTreeSet::new(),
    };
    for _ in 0..2 {
        it.start_relay().await;
    }
    let mut writers = JoinSet::new();
    for key in 0..KEYS {
        writers.spawn(write(
            key,
            it.table.clone(),
            it.ledger.clone(),
            it.wake.clone(),
            it.random.fork(),
        ));
    }
    sleep(Duration::from_secs(2)).await;
    let is_calm = seed.is_multiple_of(2);
    for _ in 0..ROUNDS {
        let trouble = Trouble::ALL[it.random.usize(..if is_calm { 4 } else { Trouble::ALL.len() })];
        println!("{trouble:?}");
        if it.cause(trouble).await {
            it.happened.insert(trouble);
        }
        it.pass(3000).await;
    }
    it.ledger.0.lock().unwrap().is_over = true;
    writers.join_all().await;
    it.cluster.create_topic(MISSING, 1);
    sleep(Duration::from_secs(240)).await;

    let left = it.table.data.lock().unwrap().rows.clone();
    assert!(left.is_empty(), "{} rows are left, such as {:?}", left.len(), left.first_key_value());
    it.audit(is_calm);
    it.happened
}

/// One key's transactions, each of which begins when the last has ended.
async fn write(key: u32, table: Table, ledger: Shared, wake: Arc<Wake>, mut random: Rng) {
    for number in 0.. {
        if ledger.0.lock().unwrap().is_over {
            return;
        }
        let topic = match key {
            0 | 1 => HEALTHY,
            2 => MISSING,
            3 => UNORDERED,
            _ => ORDERS,
        };
        let padding = " ".repeat(if random.u32(..50) == 0 { 300_000 } else { 0 });
        let id = format!("{key:02}-{number:06}");
        let mut message = Message::new(topic, format!("{id}{padding}")).id(&id);
        let delay = (topic == ORDERS && random.u32(..10) == 0)
            .then(|| Duration::from_millis(random.u64(..5000)));
        if delay.is_none() && topic != UNORDERED && random.u32(..5) > 0 {
            message = message.order_key(key);
        }
        let seq = table.add(message.clone(), delay);
        let longest = if random.u32(..30) == 0 { 4000 } else { 20 };
        sleep(Duration::from_millis(random.u64(..longest))).await;
        let commits = random.u32(..10) > 0;
        table.end(seq, commits);
        if commits {
            ledger.0.lock().unwrap().committed.insert(id, (message, Instant::now()));
            if random.bool() {
                wake.relay.notify_one();
            }
        }
        let longest = if random.bool() { 1 } else { 1000 };
        sleep(Duration::from_millis(random.u64(..longest))).await;
    }
}

impl Simulation {
    async fn pass(&mut self, most_millis: u64) {
        sleep(Duration::from_millis(self.random.u64(..most_millis))).await;
    }

    /// On a new client, as in a new process.
    async fn start_relay(&mut self) {
        let client =
            Client::builder(self.cluster.name_server()).transport(self.cluster.transport());
        let producer = Producer::builder(&client.connect().await.unwrap(), "relay");
        let producer = producer.interceptor(self.ledger.clone()).build().await.unwrap();
        let settings = Settings { verify_after: VERIFY_AFTER, retention: Duration::ZERO };
        let store = Arc::new(self.table.clone());
        let relay =
            Relay::spawn(store, settings, producer, self.wake.clone(), |_| std::future::pending());
        self.relays.push(relay.await.unwrap());
    }

    async fn deploy(&mut self) {
        for relay in std::mem::take(&mut self.relays) {
            relay.close().await;
            self.start_relay().await;
        }
    }

    /// Returns whether it has had its effect.
    async fn cause(&mut self, trouble: Trouble) -> bool {
        let broker = self.cluster.broker(self.random.usize(..2));
        match trouble {
            Trouble::Outage | Trouble::DeployInOutage => {
                broker.stop();
                if trouble == Trouble::DeployInOutage {
                    self.deploy().await;
                }
                self.pass(20_000).await;
                broker.restart().unwrap();
            }
            Trouble::Freeze => {
                broker.freeze();
                self.pass(15_000).await;
                broker.thaw();
            }
            Trouble::LostTail => return self.lose_tail(&broker, false).await,
            Trouble::DeployInLostTail => return self.lose_tail(&broker, true).await,
            Trouble::Refusal => return self.refuse(&broker).await,
            Trouble::FailedStatements => {
                let before = self.table.data.lock().unwrap().failures;
                self.table.data.lock().unwrap().failure_rate = self.random.u32(1..40);
                self.pass(8000).await;
                let mut data = self.table.data.lock().unwrap();
                data.failure_rate = 0;
                return data.failures > before;
            }
            // Its holder goes on until its next renewal, beside the relay that takes it.
            Trouble::LostLease => self.table.data.lock().unwrap().lease = (0, 0),
            Trouble::Deploy => self.deploy().await,
        }
        true
    }

    /// The broker dies, and comes back without what it stored in its last seconds.
    async fn lose_tail(&mut self, broker: &Broker, deploys: bool) -> bool {
        let queues = [ORDERS, UNORDERED].into_iter().flat_map(|topic| self.cluster.queues(topic));
        let queues = queues.filter(|log| log.name().broker_name == broker.name());
        let ends = Vec::from_iter(queues.map(|log| (log.bounds().1, log)));
        self.pass(5000).await;
        broker.stop();
        let has_lost = ends.iter().any(|(end, log)| log.bounds().1 > *end);
        for (end, log) in &ends {
            log.truncate(*end);
        }
        sleep(Duration::from_secs(3)).await;
        if deploys {
            self.deploy().await;
        }
        broker.restart().unwrap();
        // Others may use the offsets again.
        for (_, log) in ends.iter().filter(|_| self.random.bool()) {
            for _ in 0..10 {
                log.put(Message::new(&log.name().topic, "another sender's"));
            }
        }
        has_lost
    }

    /// The broker finds messages illegal for a while, and an operator gives one of them up.
    async fn refuse(&mut self, broker: &Broker) -> bool {
        let mut random = self.random.fork();
        broker.script_sends(move |_| {
            (random.u32(..3) > 0).then(|| Fault::error(ResponseCode::MESSAGE_ILLEGAL, "no"))
        });
        self.pass(6000).await;
        broker.clear_faults();
        let mut data = self.table.data.lock().unwrap();
        let is_refused =
            |row: &table::Row| row.state == State::Failed && row.message.topic() == ORDERS;
        let Some((&seq, row)) = data.rows.iter_mut().find(|(_, row)| is_refused(row)) else {
            return false;
        };
        self.ledger
            .0
            .lock()
            .unwrap()
            .committed
            .get_mut(row.message.chosen_id().unwrap())
            .unwrap()
            .0 = Message::default();
        row.is_discarded = true;
        // The operator may also use SQL.
        if self.random.bool() {
            data.rows.remove(&seq);
        }
        true
    }

    fn audit(&self, is_calm: bool) {
        let ledger = self.ledger.0.lock().unwrap();
        let mut seen: BTreeSet<String> = BTreeSet::new();
        // By key: its queue, and its last message.
        let mut keys = BTreeMap::new();
        for broker in self.cluster.brokers() {
            for stored in [ORDERS, UNORDERED, HEALTHY, MISSING]
                .into_iter()
                .flat_map(|topic| broker.messages(topic))
            {
                if stored.body == "another sender's" {
                    continue;
                }
                let id = stored.id().to_owned();
                let (message, _) =
                    ledger.committed.get(&id).unwrap_or_else(|| panic!("{id} was rolled back"));
                let Some(key) = message.ordered_by().filter(|_| !seen.contains(&id)) else {
                    seen.insert(id);
                    continue;
                };
                let queue = (broker.name(), stored.queue_id);
                if let Some((last_queue, last)) =
                    keys.insert(key.as_str(), (queue.clone(), id.clone()))
                {
                    assert_eq!(queue, last_queue, "the key of {id} has moved");
                    assert!(last < id, "{id} came after {last}");
                }
                seen.insert(id);
            }
        }
        for (id, (message, committed_at)) in &ledger.committed {
            let is_discarded = *message == Message::default();
            assert!(is_discarded || seen.contains(id), "{id} was lost");
            if is_calm && message.topic() == HEALTHY {
                let wait = ledger.stored_at[id] - *committed_at;
                assert!(wait < PROMPTLY, "the healthy message {id} waited for {wait:?}");
            }
        }
    }
}
