//! rktmq's consumer, with default settings, acking each message.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant, UNIX_EPOCH};

use anyhow::{Context, Result};
use bench::load::config;
use bench::read_job::{HANDLER_WAIT, ORDER_KEYS, ReadJob, counted};
use bench::{Outcome, Tally, topic_names};
use rktmq_consumer::{Client, ClientBuilder, Consumer, Filter, Order};
use tokio::sync::Notify;
use tokio::time::{sleep, timeout};

#[derive(Default)]
pub(crate) struct Ours {
    open: Vec<(Client, Consumer)>,
}

impl Ours {
    pub(crate) async fn run(&mut self, job: &ReadJob) -> Result<Outcome> {
        while self.open.len() < job.members {
            self.open.push(join(job).await?);
        }
        let members = Vec::from_iter(self.open.iter().map(|(_, consumer)| consumer.clone()));
        match job.mode {
            mode if mode.is_by_key() || job.members > 1 => drain_with_handlers(members, job).await,
            mode if mode.is_live() => tail(&members[0], job).await,
            _ => drain(&members[0], job).await,
        }
    }

    pub(crate) async fn close(&mut self) -> Result<()> {
        for (client, consumer) in self.open.drain(..) {
            consumer.close().await?;
            client.close().await;
        }
        Ok(())
    }
}

async fn join(job: &ReadJob) -> Result<(Client, Consumer)> {
    let client = ClientBuilder::from_config(&config(&job.name_server)?).connect().await?;
    let order = if job.mode.is_by_key() { Order::Key } else { Order::None };
    let mut builder = Consumer::builder(&client, &job.group).order(order);
    for topic in topic_names(&job.topic, job.topics) {
        builder = builder.subscribe(topic, Filter::all());
    }
    let builder = if job.traces { builder.trace() } else { builder };
    let builder = if job.mode.pops() { builder.pop() } else { builder };
    let consumer = builder.build().await?;
    Ok((client, consumer))
}

async fn drain(consumer: &Consumer, job: &ReadJob) -> Result<Outcome> {
    consumer.recv().await.context("the consumer closed")?.ack();
    let started = Instant::now();
    for _ in 1..job.messages {
        consumer.recv().await.context("the consumer closed")?.ack();
    }
    Ok(counted(job.messages, started.elapsed()))
}

#[derive(Default)]
struct Progress {
    started: OnceLock<Instant>,
    handled: AtomicU64,
    /// Told of the first message, and then of the last.
    changed: Notify,
}

async fn drain_with_handlers(members: Vec<Consumer>, job: &ReadJob) -> Result<Outcome> {
    let progress = Arc::<Progress>::default();
    let (messages, waits) = (job.messages, job.mode.is_by_key());
    let concurrency = ORDER_KEYS as usize / members.len();
    for consumer in members {
        let shared = progress.clone();
        let handler = async move |_| {
            shared.started.get_or_init(|| {
                shared.changed.notify_one();
                Instant::now()
            });
            if waits {
                sleep(HANDLER_WAIT).await;
            }
            if shared.handled.fetch_add(1, Relaxed) + 1 == messages {
                shared.changed.notify_one();
            }
            Ok(())
        };
        // The task ends when the consumer is closed.
        tokio::spawn(async move { consumer.run(concurrency, handler).await });
    }
    progress.changed.notified().await;
    let _ = timeout(Duration::from_millis(job.millis), progress.changed.notified()).await;
    Ok(counted(progress.handled.load(Relaxed), progress.started.wait().elapsed()))
}

async fn tail(consumer: &Consumer, job: &ReadJob) -> Result<Outcome> {
    let (tally, mut first) = (Tally::default(), None::<Instant>);
    loop {
        let message = consumer.recv().await.context("the consumer closed")?;
        let sent = u64::from_be_bytes(*message.body.first_chunk().context("a body has no time")?);
        let latency = UNIX_EPOCH.elapsed()?.saturating_sub(Duration::from_nanos(sent));
        message.ack();
        tally.record(Ok::<(), &str>(()), 1, latency);
        let elapsed = first.get_or_insert_with(Instant::now).elapsed();
        if elapsed >= Duration::from_millis(job.millis) {
            return Ok(tally.outcome(elapsed));
        }
    }
}
