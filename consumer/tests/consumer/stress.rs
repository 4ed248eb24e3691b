//! Receivers on several threads, in real time, that are cancelled at random. The simulation has one
//! thread, so only this can meet a race between the application and the consumer's tasks.
//!
//! A seed fixes the settings and each task's choices, but not how the threads interleave.
//! `RKTMQ_STRESS_SEEDS=100..200` chooses other seeds.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::{Arc, Mutex};

use fastrand::Rng;
use futures_util::StreamExt;
use rktmq_consumer::{BoxError, Consumer, Envelope, Order, Received, StoredMessage};
use tokio::task::{JoinSet, yield_now};
use tokio::time::{sleep, timeout};

use crate::rig::*;

const MESSAGES: u32 = 3000;
const QUEUES: u32 = 4;
/// A multiple of the queues, so that each key stays in one.
const KEYS: u32 = 40;
const AT_A_RETRY: &str = "waits for its next attempt";

/// What the handlers of all members have done.
#[derive(Default)]
struct Tally {
    /// How many keys or queues there are, if each must keep its order.
    lanes: Option<u32>,
    running: BTreeSet<u32>,
    acks: BTreeMap<u32, u32>,
    /// A queue was handed over behind a message that waited for its next attempt.
    may_repeat: bool,
    cancelled_waits: u32,
    cancelled_handlers: u32,
    /// A panic in a handler would only count as its failure.
    broken: Vec<String>,
}

/// A handler, from its start until it is dropped.
struct Call {
    tally: Arc<Mutex<Tally>>,
    number: u32,
    is_acked: bool,
}

impl Call {
    fn begin(shared: &Arc<Mutex<Tally>>, message: &StoredMessage) -> Self {
        let (mut tally, number) = (shared.lock().unwrap(), number(message));
        if let Some(lanes) = tally.lanes {
            if !tally.running.insert(number % lanes) {
                tally.broken.push(format!("{number} ran beside another of its key"));
            }
            if number >= lanes && !tally.acks.contains_key(&(number - lanes)) {
                tally.broken.push(format!("{number} overtook its key"));
            }
        }
        Self { tally: shared.clone(), number, is_acked: false }
    }

    async fn work(mut self, random: &mut Rng) {
        for _ in 0..random.u32(..3) {
            yield_now().await;
        }
        self.is_acked = true;
    }
}

impl Drop for Call {
    fn drop(&mut self) {
        let mut tally = self.tally.lock().unwrap();
        if let Some(lanes) = tally.lanes {
            tally.running.remove(&(self.number % lanes));
        }
        match self.is_acked {
            true => *tally.acks.entry(self.number).or_default() += 1,
            false => tally.cancelled_handlers += 1,
        }
    }
}

/// Gives up on a future after a few turns of the scheduler.
async fn impatiently<T>(random: &mut Rng, future: impl Future<Output = T>) -> Option<T> {
    let turns = random.u32(..20);
    let patience = async {
        for _ in 0..turns {
            yield_now().await;
        }
    };
    tokio::select! {
        biased;
        output = future => Some(output),
        () = patience => None,
    }
}

async fn receive(consumer: Consumer, tally: Arc<Mutex<Tally>>, mut random: Rng) {
    let mut stream = consumer.stream();
    loop {
        let mut messages: Vec<Received> = Vec::new();
        let way = random.u32(..3);
        let receiving = async {
            match way {
                0 => messages.extend(consumer.recv().await),
                1 => messages.extend(stream.next().await),
                _ => drop(consumer.recv_many(&mut messages, 8).await),
            }
        };
        match impatiently(&mut random, receiving).await {
            Some(()) if messages.is_empty() => return,
            Some(()) => {}
            None => {
                tally.lock().unwrap().cancelled_waits += 1;
                sleep(ms(1)).await;
            }
        }
        for message in messages {
            let call = Call::begin(&tally, &message);
            if random.u32(..50) == 0 {
                drop(call);
                message.retry_after(ms(1));
            } else {
                call.work(&mut random).await;
                message.ack();
            }
        }
    }
}

/// The first calls of `run` are dropped with their handlers, whose messages are then retried.
async fn run(consumer: Consumer, tally: Arc<Mutex<Tally>>, mut random: Rng) {
    let handler = move |message: Envelope| {
        let call = Call::begin(&tally, &message);
        async move {
            call.work(&mut Rng::with_seed(number(&message).into())).await;
            Ok::<(), BoxError>(())
        }
    };
    for _ in 0..3 {
        sleep(ms(random.u64(..10))).await;
        impatiently(&mut random, consumer.run(4, handler.clone())).await;
    }
    consumer.run(4, handler).await;
}

/// Uses the rest of the consumer's methods meanwhile.
async fn meddle(consumer: Consumer, may_pause: bool, mut random: Rng) {
    loop {
        match random.u32(..if may_pause { 3 } else { 2 }) {
            0 => drop(impatiently(&mut random, consumer.commit()).await),
            1 => drop(impatiently(&mut random, consumer.status()).await),
            _ => {
                consumer.pause();
                yield_now().await;
                consumer.resume();
            }
        }
        sleep(ms(random.u64(..5))).await;
    }
}

async fn stress(seed: u64) -> Tally {
    let mut random = Rng::with_seed(seed);
    let (order, lanes) = match seed % 3 {
        0 => (Order::None, None),
        1 => (Order::Queue, Some(QUEUES)),
        _ => (Order::Key, Some(KEYS)),
    };
    let rig = Rig::start(masters(2, QUEUES / 2)).await;
    let tally = Arc::new(Mutex::new(Tally { lanes, ..Tally::default() }));
    let max_bytes = random.choice([30_000, 1 << 20]).unwrap();
    // A paused member hands a queue over at once, and so repeats what has overtaken another key.
    let may_pause = !matches!(order, Order::Key);
    let (mut receivers, mut meddlers) = (JoinSet::new(), JoinSet::new());
    let mut members: Vec<Member> = Vec::new();

    // Each third of the messages meets a hand-over.
    for (third, id) in (0..).zip(["b", "a", "c"]) {
        for number in third * MESSAGES / 3..(third + 1) * MESSAGES / 3 {
            let message = numbered(number).order_key((number % KEYS).to_string());
            rig.queues[(number % QUEUES) as usize].put(message);
        }
        let member = rig.member_with(id, |it| it.order(order.clone()).max_bytes(max_bytes)).await;
        for _ in 0..3 {
            receivers.spawn(receive(member.consumer.clone(), tally.clone(), random.fork()));
        }
        receivers.spawn(run(member.consumer.clone(), tally.clone(), random.fork()));
        meddlers.spawn(meddle(member.consumer.clone(), may_pause, random.fork()));
        members.push(member);
        sleep(ms(random.u64(..30))).await;
    }
    meddlers.shutdown().await;
    for member in &members {
        member.resume();
    }
    if let Err(error) = members[0].close().await {
        assert!(error.to_string().ends_with(AT_A_RETRY), "{error}");
        tally.lock().unwrap().may_repeat = true;
    }
    within(secs(60), || rig.group.lag(TOPIC) == 0).await;
    for member in &members[1..] {
        member.close().await.unwrap();
    }
    let has_repeats = |it: &Member| it.saw(|event| event.to_string().ends_with(AT_A_RETRY));
    tally.lock().unwrap().may_repeat |= members.iter().any(has_repeats);
    receivers.join_all().await;
    let tally = std::mem::take(&mut *tally.lock().unwrap());
    // Without an order, a failed message waits in the broker for longer than the test runs.
    let mut finished = BTreeSet::from_iter(rig.group.retries().iter().map(number));
    finished.extend(tally.acks.keys());
    assert_eq!(finished.len(), MESSAGES as usize);
    tally
}

#[tokio::test(flavor = "multi_thread", worker_threads = 4)]
async fn the_guarantees_hold_between_threads() {
    for seed in seeds("RKTMQ_STRESS_SEEDS", 0..3) {
        let run = timeout(secs(120), tokio::spawn(stress(seed))).await;
        let run = run.unwrap_or_else(|_| panic!("seed {seed} hangs"));
        let tally = run.unwrap_or_else(|_| panic!("seed {seed} failed"));
        assert_eq!(tally.broken, [""; 0], "seed {seed}");
        let repeated = Vec::from_iter(tally.acks.iter().filter(|(_, acks)| **acks > 1));
        assert!(repeated.is_empty() || tally.may_repeat, "seed {seed}: {repeated:?}");
        assert!(tally.cancelled_waits > 0 && tally.cancelled_handlers > 0, "seed {seed}");
    }
}
