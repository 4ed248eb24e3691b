//! rktmq's consumer, with default settings, acking each message.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant, UNIX_EPOCH};

use anyhow::{Context, Result};
use bench::load::config;
use bench::read_job::{HANDLER_WAIT, ORDER_KEYS, ReadJob, counted};
use bench::{Outcome, Tally};
use rktmq_consumer::{Client, ClientBuilder, Consumer, Filter, Order};
use tokio::sync::Notify;
use tokio::time::{sleep, timeout};

#[derive(Default)]
pub(crate) struct Ours {
    open: Option<(Client, Consumer)>,
}

impl Ours {
    pub(crate) async fn run(&mut self, job: &ReadJob) -> Result<Outcome> {
        let consumer = match &self.open {
            Some((_, consumer)) => consumer.clone(),
            None => {
                let client =
                    ClientBuilder::from_config(&config(&job.name_server)?).connect().await?;
                let order = if job.mode.is_by_key() { Order::Key } else { Order::None };
                let builder = Consumer::builder(&client, &job.group).order(order);
                let builder = if job.traces { builder.trace() } else { builder };
                let builder = if job.mode.pops() { builder.pop() } else { builder };
                let consumer = builder.subscribe(&job.topic, Filter::all()).build().await?;
                self.open.insert((client, consumer)).1.clone()
            }
        };
        match job.mode {
            mode if mode.is_by_key() => drain_by_key(consumer, job).await,
            mode if mode.is_live() => tail(&consumer, job).await,
            _ => drain(&consumer, job).await,
        }
    }

    pub(crate) async fn close(&mut self) -> Result<()> {
        if let Some((client, consumer)) = self.open.take() {
            consumer.close().await?;
            client.close().await;
        }
        Ok(())
    }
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

async fn drain_by_key(consumer: Consumer, job: &ReadJob) -> Result<Outcome> {
    let (progress, messages) = (Arc::<Progress>::default(), job.messages);
    let shared = progress.clone();
    // The task ends when the consumer is closed.
    tokio::spawn(async move {
        let handler = async move |_| {
            shared.started.get_or_init(|| {
                shared.changed.notify_one();
                Instant::now()
            });
            sleep(HANDLER_WAIT).await;
            if shared.handled.fetch_add(1, Relaxed) + 1 == messages {
                shared.changed.notify_one();
            }
            Ok(())
        };
        consumer.run(ORDER_KEYS as usize, handler).await
    });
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
