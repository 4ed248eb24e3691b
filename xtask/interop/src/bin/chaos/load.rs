//! A producer with default settings, offered messages at a fixed rate whatever happens.

use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::Result;
use rktmq_producer::{Client, Message, MessageId, Producer, SendError};
use tokio::runtime::Runtime;
use tokio::sync::oneshot;
use tokio::task::{JoinHandle, JoinSet};
use xtask::Cluster;

pub(crate) const TOPIC: &str = "chaos";
/// Every fifth message has an order key.
const ORDERED_EVERY: u32 = 5;
const KEYS: u32 = 32;

/// What became of one message.
pub(crate) struct Sent {
    pub(crate) id: MessageId,
    pub(crate) key: Option<u32>,
    /// When it was due to be sent, so that a stall of the load itself counts too.
    pub(crate) offered: Instant,
    pub(crate) ended: Instant,
    /// The broker that acknowledged it.
    pub(crate) result: Result<Arc<str>, SendError>,
}

pub(crate) struct Load {
    runtime: Runtime,
    stop: oneshot::Sender<()>,
    task: JoinHandle<Result<Vec<Sent>>>,
}

impl Load {
    pub(crate) fn start(cluster: &Cluster, unordered_rate: u32) -> Result<Self> {
        let runtime = Runtime::new()?;
        let producer = runtime.block_on(async {
            let admin = Client::builder(cluster.admin_name_server());
            admin
                .request_timeout(Duration::from_secs(30))
                .connect()
                .await?
                .create_topic(TOPIC)
                .await?;
            let client = Client::connect(cluster.name_server()).await?;
            Producer::builder(&client, "chaos").build().await
        })?;
        let pause = Duration::from_secs(1) * (ORDERED_EVERY - 1) / (ORDERED_EVERY * unordered_rate);
        let (stop, stopped) = oneshot::channel();
        Ok(Self { task: runtime.spawn(offer(producer, pause, stopped)), runtime, stop })
    }

    /// Waits for all results, and returns them in the order offered.
    pub(crate) fn stop(self) -> Result<Vec<Sent>> {
        drop(self.stop);
        self.runtime.block_on(self.task)?
    }
}

async fn offer(
    producer: Producer,
    pause: Duration,
    mut stopped: oneshot::Receiver<()>,
) -> Result<Vec<Sent>> {
    let mut ticks = tokio::time::interval(pause);
    let mut results = JoinSet::new();
    for number in 0_u32.. {
        let offered = tokio::select! {
            due = ticks.tick() => due.into_std(),
            _ = &mut stopped => break,
        };
        let key = number.is_multiple_of(ORDERED_EVERY).then_some(number % KEYS);
        let message = Message::new(TOPIC, format!("{number:128}"));
        let delivery = producer.enqueue(key.into_iter().fold(message, Message::order_key)).await?;
        results.spawn(async move {
            let id = delivery.id().clone();
            let result = delivery.await.map(|receipt| receipt.queue().broker.clone());
            Sent { id, key, offered, ended: Instant::now(), result }
        });
    }
    let mut sends = results.join_all().await;
    producer.close().await?;
    sends.sort_by_key(|sent| sent.offered);
    Ok(sends)
}
