//! The messages of the consumers' and the workers' runs. Each key's are numbered, and stored in that order.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU32, Ordering::Relaxed};
use std::time::Duration;

use anyhow::Result;
use rktmq_producer::{Client, Message, NewTopic, Producer, Receipt};
use tokio::runtime::Runtime;
use tokio::task::JoinSet;
use tokio::time::{Instant, sleep, sleep_until};
use xtask::Cluster;

const KEYS: u32 = 240;
const QUEUES_ON_EACH_BROKER: u32 = 8;

/// What brokers have acknowledged.
pub(crate) struct Sent {
    /// For each key, the messages numbered from 0 up to this.
    pub(crate) counts: Vec<u32>,
    pub(crate) elapsed: Duration,
}

pub(crate) struct Load {
    runtime: Runtime,
    senders: JoinSet<()>,
    shared: Arc<Shared>,
}

struct Shared {
    producer: Producer,
    topic: String,
    started: Instant,
    /// The time between two messages of one key.
    interval: Duration,
    counts: Vec<AtomicU32>,
    stopped: AtomicBool,
}

impl Load {
    /// Creates the topic and starts sending.
    pub(crate) fn start(cluster: &Cluster, topic: &str, interval: Duration) -> Result<Self> {
        Self::start_on(cluster, topic, QUEUES_ON_EACH_BROKER, interval)
    }

    /// The same, with so many queues on each broker.
    pub(crate) fn start_on(
        cluster: &Cluster,
        topic: &str,
        queues: u32,
        interval: Duration,
    ) -> Result<Self> {
        let runtime = Runtime::new()?;
        let producer = runtime.block_on(async {
            let admin = Client::builder(cluster.admin_name_server());
            let admin = admin.request_timeout(Duration::from_secs(30)).connect().await?;
            admin.create_topic(NewTopic::new(topic).queues(queues)).await?;
            let client = Client::connect(cluster.name_server()).await?;
            Producer::builder(&client, "chaos").build().await
        })?;
        let shared = Arc::new(Shared {
            producer,
            topic: topic.into(),
            started: Instant::now(),
            interval,
            counts: (0..KEYS).map(|_| AtomicU32::new(0)).collect(),
            stopped: AtomicBool::new(false),
        });
        let mut senders = JoinSet::new();
        for key in 0..KEYS {
            senders.spawn_on(shared.clone().send_key(key), runtime.handle());
        }
        Ok(Self { runtime, senders, shared })
    }

    /// As [`Sent::counts`], so far.
    pub(crate) fn counts(&self) -> Vec<u32> {
        self.shared.counts.iter().map(|count| count.load(Relaxed)).collect()
    }

    /// Sends one more message, which is not counted.
    pub(crate) fn send(&self, message: Message) -> Result<Receipt> {
        Ok(self.runtime.block_on(self.shared.producer.send(message))?)
    }

    pub(crate) fn stop(mut self) -> Result<Sent> {
        let elapsed = self.shared.started.elapsed();
        self.shared.stopped.store(true, Relaxed);
        self.runtime.block_on(std::mem::take(&mut self.senders).join_all());
        self.runtime.block_on(self.shared.producer.close())?;
        Ok(Sent { counts: self.counts(), elapsed })
    }
}

impl Shared {
    /// Sends a message until it is acknowledged, and only then the next. After an outage it makes
    /// up for the lost time.
    async fn send_key(self: Arc<Self>, key: u32) {
        let (count, first_due) =
            (&self.counts[key as usize], self.started + self.interval * key / KEYS);
        while !self.stopped.load(Relaxed) {
            let number = count.load(Relaxed);
            sleep_until(first_due + self.interval * number).await;
            let message =
                Message::new(&self.topic, format!("{key} {number}")).order_key(key as i32);
            match self.producer.send(message).await {
                Ok(_) => count.store(number + 1, Relaxed),
                Err(_) => sleep(self.interval).await,
            }
        }
    }
}
