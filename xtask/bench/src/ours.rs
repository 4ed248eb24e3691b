//! rktmq, with default settings and through its public API.

use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::{Duration, Instant};

use anyhow::Result;
use rktmq_producer::{Client, Delivery, Message, Producer};
use tokio::task::JoinSet;

use crate::job::{GROUP, Job, Messages, Mode, Outcome, Tally};

const ORDER_KEYS: u64 = 1000;

pub(crate) struct Ours {
    client: Client,
    /// Without batching and with it, each built at its first use.
    producers: [Option<Producer>; 2],
}

impl Ours {
    pub(crate) fn new(client: Client) -> Self {
        Self { client, producers: [None, None] }
    }

    pub(crate) async fn run(&mut self, job: &Job) -> Result<Outcome> {
        let batching = job.mode != Mode::Unbatched;
        let producer = match &mut self.producers[usize::from(batching)] {
            Some(producer) => producer,
            empty => {
                let group = format!("{GROUP}-{batching}");
                empty.insert(
                    Producer::builder(&self.client, group).batching(batching).build().await?,
                )
            }
        };
        let (messages, tally) = (Messages::new(job), Tally::default());
        let started = Instant::now();
        let run = Arc::new(Run {
            job: job.clone(),
            producer: producer.clone(),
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
            Mode::Enqueue => drop(tasks.spawn(run.clone().enqueue_all())),
            _ => drop(tasks.spawn(run.clone().pipeline())),
        }
        tasks.join_all().await;
        Ok(run.tally.outcome(started.elapsed()))
    }
}

struct Run {
    job: Job,
    producer: Producer,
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
