//! The messages of the consumers' run. Each key's are numbered, and stored in that order.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU32, Ordering::Relaxed};
use std::time::Duration;

use anyhow::Result;
use rktmq_producer::{Client, Message, NewTopic, Producer};
use tokio::runtime::Runtime;
use tokio::task::JoinSet;
use tokio::time::{Instant, sleep, sleep_until};
use xtask::Cluster;

const KEYS: u32 = 240;
/// With that many keys, 1,200 messages a second.
const KEY_INTERVAL: Duration = Duration::from_millis(200);
const QUEUES_ON_EACH_BROKER: u32 = 8;

/// What brokers have acknowledged.
pub(super) struct Sent {
    /// For each key, the messages numbered from 0 up to this.
    pub(super) counts: Vec<u32>,
    pub(super) elapsed: Duration,
}

pub(super) struct Load {
    runtime: Runtime,
    senders: JoinSet<()>,
    shared: Arc<Shared>,
}

struct Shared {
    producer: Producer,
    topic: String,
    started: Instant,
    counts: Vec<AtomicU32>,
    stopped: AtomicBool,
}

impl Load {
    /// Creates the topic and starts sending.
    pub(super) fn start(cluster: &Cluster, topic: &str) -> Result<Self> {
        let runtime = Runtime::new()?;
        let producer = runtime.block_on(async {
            let admin = Client::builder(cluster.admin_name_server());
            let admin = admin.request_timeout(Duration::from_secs(30)).connect().await?;
            admin.create_topic(NewTopic::new(topic).queues(QUEUES_ON_EACH_BROKER)).await?;
            let client = Client::connect(cluster.name_server()).await?;
            Producer::builder(&client, "chaos").build().await
        })?;
        let shared = Arc::new(Shared {
            producer,
            topic: topic.into(),
            started: Instant::now(),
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
    pub(super) fn counts(&self) -> Vec<u32> {
        self.shared.counts.iter().map(|count| count.load(Relaxed)).collect()
    }

    pub(super) fn stop(mut self) -> Result<Sent> {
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
            (&self.counts[key as usize], self.started + KEY_INTERVAL * key / KEYS);
        while !self.stopped.load(Relaxed) {
            let number = count.load(Relaxed);
            sleep_until(first_due + KEY_INTERVAL * number).await;
            let message =
                Message::new(&self.topic, format!("{key} {number}")).order_key(key as i32);
            match self.producer.send(message).await {
                Ok(_) => count.store(number + 1, Relaxed),
                Err(_) => sleep(KEY_INTERVAL).await,
            }
        }
    }
}
