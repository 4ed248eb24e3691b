//! The messages that consumers are measured on. The harness sends them itself.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::thread::JoinHandle;
use std::time::{Duration, Instant, UNIX_EPOCH};

use anyhow::{Result, ensure};
use bench::read_job::{ORDER_KEYS, ReadMode};
use bench::{Job, Messages, Mode, QUEUES};
use rktmq_producer::{Compression, Message, Queue};

use crate::stage::Stage;

const READABLE_LIMIT: Duration = Duration::from_secs(120);

/// Bodies are random, so that they stay uncompressed.
pub(super) fn message(topic: &str, number: u64, size: u32, start: &[u8]) -> Message {
    let mut body = vec![0; size as usize];
    fastrand::Rng::with_seed(number).fill(&mut body);
    body[..start.len()].copy_from_slice(start);
    Message::new(topic, body).tag("tag").key(number.to_string())
}

/// Creates a topic, fills it, and waits until all of it can be read.
pub(super) fn backlog(
    stage: &Stage,
    topic: &str,
    mode: ReadMode,
    size: u32,
    messages: u64,
) -> Result<()> {
    stage.create(&[topic.into()], if mode == ReadMode::DrainOneQueue { 1 } else { QUEUES })?;
    store(stage, &Job::new(Mode::Enqueue, topic, messages), |number| {
        let message = message(topic, number, size, &[]);
        match mode {
            _ if mode.is_by_key() => message.order_key((number % ORDER_KEYS) as i32),
            ReadMode::DrainOneQueue => message.queue(Queue::new("broker-a", 0)),
            _ => message.queue(in_turn(number, QUEUES)),
        }
    })
}

/// As [`backlog`] for the mode `drain`, with the messages of a producer's job.
pub(crate) fn fill(stage: &Stage, job: &Job) -> Result<()> {
    stage.create(&job.topic_names(), QUEUES)?;
    let messages = Messages::new(job, stage.folder())?;
    // 100 is the period of mixed sizes, whose large bodies would otherwise share four queues.
    store(stage, job, |number| messages.build(number).queue(in_turn(number + number / 100, QUEUES)))
}

/// Queues of equal length keep every client busy on all of them to the end.
pub(super) fn in_turn(number: u64, queues: u32) -> Queue {
    let broker = if number.is_multiple_of(2) { "broker-a" } else { "broker-b" };
    Queue::new(broker, (number / 2) as u32 % queues)
}

pub(super) fn store(stage: &Stage, job: &Job, build: impl Fn(u64) -> Message) -> Result<()> {
    let producer = stage.producer(job.compression(), job.mode != Mode::Unbatched)?;
    stage.runtime().block_on(async {
        for number in 0..job.messages {
            drop(producer.enqueue(build(number)).await?);
        }
        anyhow::Ok(producer.close().await?)
    })?;
    let began = Instant::now();
    while stage.stored(job)? < job.messages {
        ensure!(began.elapsed() < READABLE_LIMIT, "the backlog did not become readable");
        std::thread::sleep(Duration::from_millis(100));
    }
    Ok(())
}

/// A sender that keeps its rate whatever the consumer does, and stamps each body with the time.
pub(super) struct Steady {
    stopped: Arc<AtomicBool>,
    thread: JoinHandle<Result<()>>,
}

impl Steady {
    pub(super) fn start(stage: &Stage, topic: &str, size: u32, interval: Duration) -> Result<Self> {
        let (producer, runtime) =
            (stage.producer(Compression::Zlib, true)?, stage.runtime().clone());
        let (stopped, topic) = (Arc::<AtomicBool>::default(), topic.to_owned());
        let is_stopped = stopped.clone();
        // Tokio's timers have whole milliseconds, so a thread sets the pace.
        let thread = std::thread::spawn(move || {
            let (mut due, mut number) = (Instant::now(), 0);
            while !is_stopped.load(Relaxed) {
                std::thread::sleep(due.saturating_duration_since(Instant::now()));
                let now = (UNIX_EPOCH.elapsed()?.as_nanos() as u64).to_be_bytes();
                drop(runtime.block_on(producer.enqueue(message(&topic, number, size, &now)))?);
                due += interval;
                number += 1;
            }
            Ok(runtime.block_on(producer.close())?)
        });
        Ok(Self { stopped, thread })
    }

    pub(super) fn stop(self) -> Result<()> {
        self.stopped.store(true, Relaxed);
        self.thread.join().expect("the sender panicked")
    }
}
