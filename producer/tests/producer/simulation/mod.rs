//! A seeded simulation in virtual time: random senders, faults, route changes, cancellations and
//! closes, on fast and slow links, then an audit of every message against what the brokers hold.
//!
//! `RKTMQ_SIM_SEEDS=10000` runs more seeds, and `RKTMQ_SIM_SEED=n` replays one.

mod audit;
mod book;
mod chaos;
mod keys;
mod reports;
mod senders;

use std::collections::BTreeSet;
use std::panic::catch_unwind;
use std::time::Duration;

use fastrand::Rng;
use futures_util::future::join_all;
use rktmq_producer::{Client, Compression, Encoding, Message, Producer, SendForm};
use rktmq_testkit::{Cluster, Version};
use tokio::time::{sleep, timeout};

use self::Trouble::{Anything, Outages, Slowness};
use self::book::Book;
use self::chaos::Network;
use crate::rig::{GROUP, TOPIC, alive_tasks, client_of, masters, ms, secs};

const SEEDS: u64 = 120;
/// The second does not exist until the brokers create it; behind a proxy it is a FIFO topic.
const TOPICS: [&str; 2] = [TOPIC, "refunds"];

/// What may go wrong in a run. The less that is, the more the audit demands.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Trouble {
    /// Links and brokers are slow, and nothing fails. So no message may fail or be stored twice.
    Slowness,
    /// Requests fail and servers come and go, but nobody changes a topic. So no key may move.
    Outages,
    Anything,
}

/// A run's settings, as far as the senders and the audit need them.
#[derive(Clone, Copy, Debug)]
struct Settings {
    trouble: Trouble,
    timeout: Duration,
    max_messages: usize,
    max_bytes: usize,
    may_duplicate: bool,
    has_large_bodies: bool,
}

#[test]
fn the_guarantees_hold_under_random_faults() {
    let number = |name| std::env::var(name).ok().map(|text| text.parse::<u64>().expect(name));
    if let Some(seed) = number("RKTMQ_SIM_SEED") {
        return drop(run(seed));
    }
    let mut seen = BTreeSet::new();
    let mut failed = Vec::new();
    for seed in 0..number("RKTMQ_SIM_SEEDS").unwrap_or(SEEDS) {
        match catch_unwind(|| run(seed)) {
            Ok(book) => seen.append(&mut book.lock().seen),
            Err(_) => {
                eprintln!("replay this with RKTMQ_SIM_SEED={seed}");
                failed.push(seed);
            }
        }
    }
    assert!(failed.is_empty(), "these seeds failed: {failed:?}");
    let expected = [&chaos::kinds()[..], &senders::KINDS, &audit::KINDS, &keys::KINDS, &ENDINGS];
    let missing: Vec<&str> = expected.concat().into_iter().filter(|k| !seen.contains(*k)).collect();
    assert!(missing.is_empty(), "these never occurred: {missing:?}");
}

#[test]
fn a_seed_replays_exactly() {
    for seed in 0..5 {
        assert!(run(seed).transcript() == run(seed).transcript(), "seed {seed}");
    }
    assert!(run(0).transcript() != run(1).transcript());
}

fn run(seed: u64) -> Book {
    let runtime =
        tokio::runtime::Builder::new_current_thread().enable_time().start_paused(true).build();
    let simulation = async { timeout(secs(1200), simulate(Rng::with_seed(seed))).await };
    runtime.unwrap().block_on(simulation).expect("ends: a send, a flush or a close hangs")
}

fn pick<T: Clone>(rng: &mut Rng, choices: &[T]) -> T {
    choices[rng.usize(..choices.len())].clone()
}

async fn simulate(mut rng: Rng) -> Book {
    let cluster = masters(rng.usize(1..=3))
        .name_servers(rng.usize(1..=2))
        .version(pick(&mut rng, &[Version::V4_9_8, Version::V5_3_3]))
        .auto_create(true);
    let cluster = match rng.u8(..6) {
        0 => cluster.slaves(),
        1 => cluster.version(Version::V5_3_3).proxy(),
        _ => cluster,
    };
    let cluster = cluster.start().await.unwrap();
    if cluster.proxy().is_some() {
        cluster.create_typed_topic(TOPICS[1], 4, "FIFO");
    }

    let (retry_unknown, resend_weak) = (rng.u8(..4) > 0, rng.u8(..4) == 0);
    let trouble = pick(&mut rng, &[Slowness, Outages, Anything, Anything]);
    let settings = Settings {
        trouble,
        timeout: secs(if trouble == Slowness { 10 } else { pick(&mut rng, &[2, 10, 10]) }),
        max_messages: pick(&mut rng, &[8, 40, 65_536]),
        max_bytes: pick(&mut rng, &[30_000, 1 << 20, 32 << 20]),
        may_duplicate: trouble != Slowness && (retry_unknown || resend_weak),
        has_large_bodies: rng.u8(..if trouble == Slowness { 2 } else { 5 }) == 0,
    };
    let book = Book::new(settings);
    let network = Network::new(&cluster, &book, rng.fork());
    let client = client_of(&cluster)
        .transport(network.clone())
        .client_id(rng.u32(..).to_string())
        .encoding(pick(&mut rng, &[Encoding::Binary, Encoding::Json]))
        .connect_lazy()
        .unwrap();
    let producer = Producer::builder(&client, GROUP)
        .timeout(settings.timeout)
        .max_messages(settings.max_messages)
        .max_bytes(settings.max_bytes)
        // Large bodies are noise, and trying to compress them would take most of the run's time.
        .compression((!settings.has_large_bodies).then_some(Compression::Zlib))
        .retry_unknown(retry_unknown)
        .resend_weak(resend_weak)
        .batching(rng.u8(..4) > 0)
        .avoid_bad_brokers(rng.u8(..4) > 0)
        .send_form(pick(&mut rng, &[SendForm::V2, SendForm::V2, SendForm::V1]))
        .interceptor(book.clone());
    let producer = producer.build().await.unwrap();

    if trouble == Outages {
        // Only a running producer knows the brokers that later go missing.
        producer.send(Message::new(TOPIC, "hello").order_key("hello")).await.unwrap();
        network.start_faults();
    } else if trouble == Anything {
        network.start_faults();
    }

    let (chaos_rng, ending_rng) = (rng.fork(), rng.fork());
    let senders = (0..rng.usize(1..=4))
        .map(|index| tokio::spawn(senders::run(index, producer.clone(), book.clone(), rng.fork())));
    let senders = join_all(senders);
    let senders = async { senders.await.into_iter().flat_map(Result::unwrap).collect::<Vec<_>>() };
    let (ending, kept) = (pick(&mut rng, &ENDINGS), producer.clone());
    let life = async {
        let (awaiting, ()) =
            tokio::join!(biased; senders, interrupt(ending, kept, &book, ending_rng));
        if ending == DROP {
            drop(producer);
            return (awaiting, None);
        }
        (awaiting, Some(producer))
    };
    let (awaiting, producer) = tokio::select! {
        biased;
        done = life => done,
        () = chaos::run(&cluster, &book, chaos_rng) => unreachable!("it never ends"),
    };
    book.saw(ending);
    if let Some(producer) = producer {
        if ending == CLOSE_WHEN_WELL {
            chaos::heal(&cluster, &network);
            recover(&producer).await;
        }
        close(&producer, &book, secs(200)).await;
        assert_eq!(producer.buffered_bytes(), 0, "permits: some were never given back");
    }
    join_all(awaiting).await.into_iter().for_each(Result::unwrap);
    shut_down(client, cluster, &network, &book, ending).await;
    book
}

const CLOSE_WHEN_WELL: &str = "close after recovery";
const CLOSE: &str = "close amid sends";
const CLOSE_SOON: &str = "close with a short limit";
const CLOSE_CLIENT: &str = "close of the client first";
const DROP: &str = "drop of the last handle";
const ENDINGS: [&str; 5] = [CLOSE_WHEN_WELL, CLOSE, CLOSE_SOON, CLOSE_CLIENT, DROP];

async fn interrupt(ending: &str, producer: Producer, book: &Book, mut rng: Rng) {
    sleep(ms(rng.u64(..15_000))).await;
    match ending {
        CLOSE => close(&producer, book, secs(200)).await,
        CLOSE_SOON => close(&producer, book, ms(rng.u64(..300))).await,
        CLOSE_CLIENT => {
            let began = book.begin_close();
            producer.client().close().await;
            sleep(ms(1)).await;
            book.end_flush(began, None);
        }
        _ => {}
    }
}

async fn close(producer: &Producer, book: &Book, limit: Duration) {
    let flush = book.begin_close();
    let report = timeout(limit + ms(5), producer.close_within(limit)).await;
    book.end_flush(flush, Some(report.expect("close: it outlasted its limit")));
}

/// Once all servers are well, so is the producer.
async fn recover(producer: &Producer) {
    sleep(secs(45)).await;
    // Only a request can find out that a server has stopped reading one connection.
    for _ in 0..3 {
        join_all((0..28).map(|key| producer.send(Message::new(TOPIC, "x").order_key(key)))).await;
    }
    for topic in TOPICS {
        let message = Message::new(topic, "well");
        for message in [message.clone().order_key("well"), message] {
            producer.send(message).await.expect("recovery: a send failed on healthy servers");
        }
    }
}

async fn shut_down(client: Client, cluster: Cluster, network: &Network, book: &Book, ending: &str) {
    if ending == DROP {
        drop(client);
        while book.has_open_messages() {
            sleep(secs(1)).await;
        }
        sleep(secs(60)).await;
    } else {
        client.close().await;
    }
    assert_eq!(network.open_streams(), 0, "tasks: a connection is left");
    // What slow links, frozen brokers and slow brokers still hold may yet be stored.
    chaos::thaw(&cluster);
    sleep(secs(200)).await;
    if std::env::var_os("RKTMQ_SIM_SEED").is_some() {
        println!("{:?}, {ending}\n{}", book.settings(), book.transcript());
    }
    audit::run(book, &cluster);
    drop(cluster);
    sleep(secs(1)).await;
    assert_eq!(alive_tasks(), 0, "tasks: some are left");
}
