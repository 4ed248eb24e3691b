//! rktmq, with default settings and through its public API.

use std::collections::{BTreeMap, VecDeque};
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::{Duration, Instant};

use anyhow::Result;
use rktmq_consumer::{Consumer, Filter};
use rktmq_producer::{Client, DelayLevel, Delivery, Message, Producer};
use rktmq_transaction::{TransactionProducer, TransactionState};
use tokio::task::JoinSet;

use crate::codec;
use crate::job::{Extra, GROUP, Job, Mode, Outcome, Tally};
use crate::messages::Messages;

const ORDER_KEYS: u64 = 1000;
const BATCH_MESSAGES: usize = 32;
const REPLY_LIMIT: Duration = Duration::from_secs(30);

/// Each part is built at its first use.
pub(crate) struct Ours {
    client: Client,
    /// By whether they batch, and by their extras.
    producers: BTreeMap<(bool, Vec<Extra>), Producer>,
    transactional: Option<TransactionProducer>,
    responder: Option<Consumer>,
}

impl Ours {
    pub(crate) fn new(client: Client) -> Self {
        Self { client, producers: BTreeMap::new(), transactional: None, responder: None }
    }

    pub(crate) async fn run(&mut self, job: &Job) -> Result<Outcome> {
        match job.mode {
            Mode::Encode | Mode::Decode => return codec::run(job),
            Mode::Request if self.responder.is_none() => self.start_responder(job).await?,
            Mode::Transaction if self.transactional.is_none() => {
                let checker = async |_| Ok(TransactionState::Commit);
                let builder =
                    TransactionProducer::builder(&self.client, "bench-transaction", checker);
                self.transactional = Some(builder.build().await?);
            }
            _ => {}
        }
        let producer = self.producer(job).await?;
        let (messages, tally) = (Messages::new(job, Path::new("."))?, Tally::default());
        let started = Instant::now();
        let run = Arc::new(Run {
            job: job.clone(),
            producer,
            transactional: self.transactional.clone(),
            messages,
            tally,
            offered: AtomicU64::new(0),
            deadline: started + Duration::from_millis(job.millis),
        });
        let mut tasks = JoinSet::new();
        match job.mode {
            Mode::Single | Mode::Concurrent => {
                (0..job.width()).for_each(|_| drop(tasks.spawn(run.clone().send_each())));
            }
            Mode::Oneway | Mode::Batch | Mode::Request | Mode::Transaction => {
                (0..job.width()).for_each(|_| drop(tasks.spawn(run.clone().call_each())));
            }
            Mode::Enqueue => drop(tasks.spawn(run.clone().enqueue_all())),
            _ => drop(tasks.spawn(run.clone().pipeline())),
        }
        tasks.join_all().await;
        Ok(run.tally.outcome(started.elapsed()))
    }

    async fn producer(&mut self, job: &Job) -> Result<Producer> {
        let key = (job.mode != Mode::Unbatched, job.extras.clone());
        if !self.producers.contains_key(&key) {
            let builder =
                Producer::builder(&self.client, format!("{GROUP}-{}", self.producers.len()));
            let builder = builder.batching(key.0).compression(job.compression());
            let builder = if job.has(Extra::Trace) { builder.trace() } else { builder };
            self.producers.insert(key.clone(), builder.build().await?);
        }
        Ok(self.producers[&key].clone())
    }

    async fn start_responder(&mut self, job: &Job) -> Result<()> {
        let builder =
            Consumer::builder(&self.client, "responder").subscribe(&job.topic, Filter::all());
        let (consumer, width) =
            (self.responder.insert(builder.build().await?).clone(), job.width());
        tokio::spawn(async move {
            consumer
                .run(width, async |request| Ok(request.reply(request.body.clone()).await?))
                .await
        });
        Ok(())
    }
}

struct Run {
    job: Job,
    producer: Producer,
    transactional: Option<TransactionProducer>,
    messages: Messages,
    tally: Tally,
    offered: AtomicU64,
    deadline: Instant,
}

impl Run {
    fn next(&self, now: Instant) -> Option<Message> {
        let number = self.offered.fetch_add(1, Relaxed);
        (number < self.job.messages && now < self.deadline).then(|| {
            let message = self.messages.build(number);
            match self.job.mode {
                Mode::Ordered => message.order_key((number % ORDER_KEYS) as i32),
                Mode::Delayed => message.delay_level(DelayLevel::SECONDS_1),
                _ => message,
            }
        })
    }

    async fn send_each(self: Arc<Self>) {
        let mut now = Instant::now();
        while let Some(message) = self.next(now) {
            let result = self.producer.send(message).await;
            let offered = std::mem::replace(&mut now, Instant::now());
            self.tally.record(result, 1, now - offered);
        }
    }

    async fn call_each(self: Arc<Self>) {
        let mut now = Instant::now();
        while let Some(message) = self.next(now) {
            let (result, count): (Result<()>, usize) = match (self.job.mode, &self.transactional) {
                (Mode::Batch, _) => {
                    let more = std::iter::from_fn(|| self.next(now)).take(BATCH_MESSAGES - 1);
                    let batch: Vec<Message> = [message].into_iter().chain(more).collect();
                    let count = batch.len();
                    (done(self.producer.send_batch(batch).await), count)
                }
                (Mode::Request, _) => (done(self.producer.request(message, REPLY_LIMIT).await), 1),
                (Mode::Transaction, Some(producer)) => match producer.begin(message).await {
                    Ok(transaction) => (done(transaction.commit().await), 1),
                    refused => (done(refused), 1),
                },
                _ => (done(self.producer.send_oneway(message).await), 1),
            };
            let offered = std::mem::replace(&mut now, Instant::now());
            self.tally.record(result, count as u32, now - offered);
        }
    }

    /// Awaits deliveries oldest first, the cheapest way for a user. A result that overtakes an
    /// older one is seen late, which counts against our latency and our window.
    async fn pipeline(self: Arc<Self>) {
        let width = self.job.width();
        let mut window = VecDeque::with_capacity(width);
        let mut now = Instant::now();
        while let Some(message) = self.next(now) {
            match self.producer.enqueue(message).await {
                Ok(delivery) => window.push_back((now, delivery)),
                refused => self.tally.record(refused, 1, Duration::ZERO),
            }
            let is_full = window.len() == width;
            now = match window.pop_front_if(|_| is_full) {
                Some(oldest) => self.settle(oldest).await,
                None => Instant::now(),
            };
        }
        for offer in window {
            self.settle(offer).await;
        }
    }

    async fn settle(&self, (offered, delivery): (Instant, Delivery)) -> Instant {
        let result = delivery.await;
        let now = Instant::now();
        self.tally.record(result, 1, now - offered);
        now
    }

    /// Keeps no deliveries: `flush` vouches for all of them.
    async fn enqueue_all(self: Arc<Self>) {
        let mut admitted = 0;
        while let Some(message) = self.next(Instant::now()) {
            match self.producer.enqueue(message).await {
                Ok(_) => admitted += 1,
                refused => self.tally.record(refused, 1, Duration::ZERO),
            }
        }
        self.tally.record(self.producer.flush().await, admitted, Duration::ZERO);
    }
}

fn done<T>(result: Result<T, impl Into<anyhow::Error>>) -> Result<()> {
    result.map(drop).map_err(Into::into)
}
