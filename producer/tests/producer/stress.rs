//! Many callers on several threads, in real time, that cancel at random. The simulation has one
//! thread, so only this can meet a race between a caller and the producer's task.
//!
//! A seed fixes the settings and each task's choices, but not how the threads interleave.
//! `RKTMQ_STRESS_SEEDS=1000` runs more seeds.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, Mutex};

use fastrand::Rng;
use futures_util::future::join_all;
use rktmq_producer::{Delivery, ErrorKind, Interceptor, Message, Outcome, Producer};
use rktmq_producer::{ResponseCode, SendError, Sent, Undelivered};
use rktmq_testkit::Fault;
use tokio::sync::mpsc;
use tokio::task::yield_now;
use tokio::time::timeout;

use crate::rig::*;

const SEEDS: u64 = 8;
const STREAM_LENGTH: i32 = 150;
/// The topic of the messages that have no key.
const LOOSE: &str = "loose";

/// What the producer's interceptor saw, and what the callers did.
#[derive(Default)]
struct Tally {
    /// By message id: `None` if it was stored.
    results: Mutex<BTreeMap<String, Vec<Option<Outcome>>>>,
    failures: AtomicUsize,
    failures_heard: AtomicUsize,
    failures_reported: AtomicUsize,
}

struct Counter(Arc<Tally>);

impl Interceptor for Counter {
    fn after_send(&self, sent: &Sent<'_>) {
        // A one-way message may be refused without anybody's knowing.
        let outcome = match sent.result {
            Ok(receipt) => receipt.is_none().then_some(Outcome::MaybeStored),
            Err((_, outcome)) => Some(outcome),
        };
        self.0.results.lock().unwrap().entry(sent.id.to_string()).or_default().push(outcome);
        self.0.failures.fetch_add(usize::from(sent.result.is_err()), Relaxed);
    }
}

impl Tally {
    fn hear(&self, error: &SendError) {
        self.failures_heard.fetch_add(error.ids().len(), Relaxed);
    }

    fn report(&self, report: Result<(), Undelivered>) {
        let count = report.map_or_else(|report| report.not_stored + report.maybe_stored, |()| 0);
        self.failures_reported.fetch_add(count, Relaxed);
    }
}

/// Runs `work` to its end, or one time in three drops it after a few turns of the scheduler.
async fn maybe_cancel<T>(rng: &mut Rng, work: impl Future<Output = T>) -> Option<T> {
    if rng.u8(..3) > 0 {
        return Some(work.await);
    }
    let turns = rng.u8(..6);
    let patience = async {
        for _ in 0..turns {
            yield_now().await;
        }
    };
    tokio::select! {
        biased;
        done = work => Some(done),
        () = patience => None,
    }
}

/// Pipelines one key's numbers while another task reads the results. At a failure it resumes at
/// once, without waiting for the followers' results, and goes on from the number that failed.
async fn pipelined_stream(producer: Producer, tally: Arc<Tally>, key: String, mut rng: Rng) {
    let mut next = 0;
    while next < STREAM_LENGTH {
        let (deliveries, mut results) = mpsc::unbounded_channel::<(i32, Delivery)>();
        let reader_tally = tally.clone();
        let reader = tokio::spawn(async move {
            while let Some((number, delivery)) = results.recv().await {
                if let Err(error) = delivery.await {
                    reader_tally.hear(&error);
                    assert_eq!(verdict(&error).0, ErrorKind::Illegal, "{error}");
                    return Some(number);
                }
            }
            None
        });
        let mut is_paused = false;
        while next < STREAM_LENGTH && !is_paused {
            let message = order(&key).order_key(key.as_str()).flag(next);
            match maybe_cancel(&mut rng, producer.enqueue(message)).await {
                Some(Ok(delivery)) => {
                    drop(deliveries.send((next, delivery)));
                    next += 1;
                }
                Some(Err(error)) => {
                    tally.hear(&error);
                    assert_eq!(error.kind(), ErrorKind::EarlierFailed, "{error}");
                    is_paused = true;
                }
                None => {}
            }
        }
        drop(deliveries);
        match reader.await.unwrap() {
            Some(failed) => next = failed,
            None => assert!(!is_paused, "key {key} was paused without a failure"),
        }
        producer.resume(TOPIC, key.as_str());
    }
}

/// Sends one key's numbers one by one, and repeats each until it is stored.
async fn awaited_stream(producer: Producer, tally: Arc<Tally>, key: String) {
    for number in 0..STREAM_LENGTH {
        let message = order(&key).order_key(key.as_str()).flag(number);
        while let Err(error) = producer.send(message.clone()).await {
            tally.hear(&error);
            assert_eq!(error.kind(), ErrorKind::Illegal, "{error}");
        }
    }
}

/// Uses every way to send, `count` times or until the producer is closed.
async fn loose_sends(producer: Producer, tally: Arc<Tally>, count: usize, mut rng: Rng) {
    for _ in 0..count {
        let message = Message::new(LOOSE, noise([10, 10, 100, 3000][rng.usize(..4)]));
        let way = rng.u8(..5);
        let send = async {
            match way {
                0 => producer.send(message).await.map(drop),
                1 => producer.send_batch([message.clone(), message]).await.map(drop),
                2 => producer.send_oneway(message).await.map(drop),
                _ => producer.enqueue(message).await.map(drop),
            }
        };
        if let Some(Err(error)) = maybe_cancel(&mut rng, send).await {
            tally.hear(&error);
            if error.kind() == ErrorKind::Closed {
                return;
            }
        }
    }
}

async fn flushes(producer: Producer, tally: Arc<Tally>, count: usize, mut rng: Rng) {
    for _ in 0..count {
        if let Some(report) = maybe_cancel(&mut rng, producer.flush()).await {
            tally.report(report);
        }
        yield_now().await;
    }
}

async fn stress(seed: u64) {
    let (mut rng, tally) = (Rng::with_seed(seed), Arc::<Tally>::default());
    let (may_duplicate, has_flushes, closes_amid_sends) = (rng.bool(), rng.bool(), rng.bool());
    let (max_messages, batching) = ([3, 16, 200, 65_536][rng.usize(..4)], rng.u8(..4) > 0);
    let rig = Rig::with_client(
        masters(rng.usize(1..=3)).topic(LOOSE, 4),
        // No time limit may run out, however busy the machine is.
        |client| client.request_timeout(secs(600)).connect_timeout(secs(600)),
        |producer| {
            let producer = producer.timeout(secs(600)).attempt_timeout(secs(300));
            let producer = producer.max_messages(max_messages).batching(batching);
            producer.interceptor(Counter(tally.clone()))
        },
    )
    .await;
    for broker in rig.cluster.brokers() {
        let mut rng = rng.fork();
        broker.script_sends(move |_| match rng.u16(..1000) {
            0..40 => Some(Fault::error(ResponseCode::MESSAGE_ILLEGAL, "")),
            40..60 => Some(Fault::reorder(ms(1))),
            60..62 => Some(Fault::busy()),
            62..64 if may_duplicate => Some(Fault::disconnect().after_storing()),
            _ => None,
        });
    }

    let handles = || (rig.producer.clone(), tally.clone());
    let (mut tasks, keys) = (Vec::new(), ["a", "b", "c", "d", "awaited"]);
    for key in keys {
        let (producer, tally) = handles();
        tasks.push(match key {
            "awaited" => tokio::spawn(awaited_stream(producer, tally, key.into())),
            _ => tokio::spawn(pipelined_stream(producer, tally, key.into(), rng.fork())),
        });
        let (producer, tally) = handles();
        tasks.push(tokio::spawn(loose_sends(producer, tally, 100, rng.fork())));
        let (producer, tally) = handles();
        let count = if has_flushes { 10 } else { 0 };
        tasks.push(tokio::spawn(flushes(producer, tally, count, rng.fork())));
    }
    for task in tasks {
        task.await.unwrap();
    }
    let late = (0..if closes_amid_sends { 4 } else { 0 }).map(|_| {
        let (producer, tally) = handles();
        tokio::spawn(loose_sends(producer, tally, 10_000, rng.fork()))
    });
    let late = join_all(late);
    settle().await;
    if let Some(report) = maybe_cancel(&mut rng, rig.producer.close()).await {
        tally.report(report);
    }
    assert!(late.await.iter().all(Result::is_ok));
    tally.report(rig.producer.close().await);
    assert_eq!(rig.producer.buffered_bytes(), 0, "memory: some was never given back");

    check_streams(&rig, &keys, may_duplicate);
    check_results(&rig, &tally, may_duplicate);
    let unheard = tally.failures.load(Relaxed) - tally.failures_heard.load(Relaxed);
    let reported = tally.failures_reported.load(Relaxed);
    // A call that is dropped after the close has ended has nobody to report to.
    assert!(closes_amid_sends || reported >= unheard, "unreported: {reported} of {unheard}");
    // A flush or a close also counts the failures that it waited for and that callers read.
    let is_exact = !has_flushes && !closes_amid_sends;
    assert!(!is_exact || reported == unheard, "reported twice: {reported} of {unheard}");
}

/// Each key's first copies count from 0 without a gap.
fn check_streams(rig: &Rig, keys: &[&str], may_duplicate: bool) {
    let stored = rig.cluster.messages(TOPIC);
    for key in keys {
        let mut numbers: Vec<i32> =
            stored.iter().filter(|message| message.body == key).map(|m| m.flag).collect();
        let mut seen = BTreeSet::new();
        numbers.retain(|number| seen.insert(*number) || !may_duplicate);
        assert!(numbers.iter().copied().eq(0..STREAM_LENGTH), "order: {key} is {numbers:?}");
    }
}

/// Each message has one result, which is true, and no broker has a message without one.
fn check_results(rig: &Rig, tally: &Tally, may_duplicate: bool) {
    let mut copies: BTreeMap<String, usize> = BTreeMap::new();
    for message in [TOPIC, LOOSE].into_iter().flat_map(|topic| rig.cluster.messages(topic)) {
        *copies.entry(message.id().into()).or_default() += 1;
    }
    for (id, results) in tally.results.lock().unwrap().iter() {
        let copies = copies.remove(id).unwrap_or(0);
        let is_true = match results[..] {
            [None] => copies >= 1,
            [Some(Outcome::NotStored)] => copies == 0,
            [Some(Outcome::MaybeStored)] => true,
            _ => false,
        };
        assert!(is_true && (may_duplicate || copies <= 1), "{results:?} with {copies} copies");
    }
    assert!(copies.is_empty(), "these were stored without a result: {copies:?}");
}

#[tokio::test(flavor = "multi_thread", worker_threads = 4)]
async fn the_guarantees_hold_between_threads() {
    let seeds = std::env::var("RKTMQ_STRESS_SEEDS").map_or(SEEDS, |text| text.parse().unwrap());
    assert!(seeds > 0, "RKTMQ_STRESS_SEEDS is 0, so nothing would be tested");
    for seed in 0..seeds {
        let run = timeout(secs(120), tokio::spawn(stress(seed))).await;
        let run = run.unwrap_or_else(|_| panic!("seed {seed} hangs"));
        run.unwrap_or_else(|_| panic!("seed {seed} failed"));
    }
}
