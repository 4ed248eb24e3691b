//! A producer with default settings, offered messages at a fixed rate whatever happens.

use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use anyhow::Result;
use rktmq_producer::{Client, Message, MessageId, Producer, SendError};
use tokio::runtime::Runtime;
use tokio::task::JoinSet;
use tokio::time::sleep_until;
use xtask::Cluster;

pub(crate) const TOPIC: &str = "chaos";
/// Two for each queue.
const KEYS: u32 = 48;
/// How long a key's sender goes on offering after a failure, as one that reads its results late
/// would. The producer must store none of that.
const LATE_READER: Duration = Duration::from_secs(1);
/// How long a key's sender may go on sending again once the load has stopped.
const CATCH_UP_LIMIT: Duration = Duration::from_secs(60);

/// A message's place in the stream of its order key.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Place {
    pub(crate) key: u32,
    pub(crate) number: u32,
}

/// What became of one call to `enqueue`.
pub(crate) struct Sent {
    pub(crate) id: MessageId,
    /// Several calls have the same place if the first ones failed.
    pub(crate) place: Option<Place>,
    /// When it was due to be sent, so that a stall of the load itself counts too.
    pub(crate) offered: Instant,
    pub(crate) ended: Instant,
    /// The broker that acknowledged it.
    pub(crate) result: Result<Arc<str>, SendError>,
}

pub(crate) struct Load {
    runtime: Runtime,
    sender: Sender,
    streams: JoinSet<Vec<Sent>>,
}

impl Load {
    /// Creates the topic and connects.
    pub(crate) fn connect(cluster: &Cluster) -> Result<Self> {
        let runtime = Runtime::new()?;
        let producer = runtime.block_on(async {
            let admin = Client::builder(cluster.admin_name_server());
            let admin = admin.request_timeout(Duration::from_secs(30)).connect().await?;
            admin.create_topic(TOPIC).await?;
            let client = Client::connect(cluster.name_server()).await?;
            Producer::builder(&client, "chaos").build().await
        })?;
        let sender = Sender { producer, stopped: Arc::default() };
        Ok(Self { runtime, sender, streams: JoinSet::new() })
    }

    /// Offers this many unordered messages a second, and a quarter as many ordered ones.
    pub(crate) fn start(&mut self, unordered_rate: u32) {
        let _context = self.runtime.enter();
        let now = Instant::now();
        let interval = Duration::from_secs(1) / unordered_rate;
        self.streams.spawn(self.sender.clone().offer_unordered(now, interval));
        for key in 0..KEYS {
            let start = now + interval * 4 * key;
            self.streams.spawn(self.sender.clone().offer_key(key, start, interval * 4 * KEYS));
        }
    }

    /// Waits for all results, and returns them in the order offered.
    pub(crate) fn stop(self) -> Result<Vec<Sent>> {
        self.sender.stopped.get_or_init(Instant::now);
        let streams = self.runtime.block_on(self.streams.join_all());
        self.runtime.block_on(self.sender.producer.close())?;
        let mut sends: Vec<Sent> = streams.into_iter().flatten().collect();
        sends.sort_by_key(|sent| sent.offered);
        Ok(sends)
    }
}

#[derive(Clone)]
struct Sender {
    producer: Producer,
    /// No message that is due after this is offered.
    stopped: Arc<OnceLock<Instant>>,
}

impl Sender {
    async fn offer_unordered(self, start: Instant, interval: Duration) -> Vec<Sent> {
        let mut results = JoinSet::new();
        let mut due = start;
        while self.wait_until(due).await {
            results.spawn(self.enqueue(None, due).await);
            due += interval;
        }
        results.join_all().await
    }

    /// Sends a key's messages as a careful application would: after a failure it resumes the key
    /// and starts again from the first message that failed.
    async fn offer_key(self, key: u32, start: Instant, interval: Duration) -> Vec<Sent> {
        let mut sends: Vec<Sent> = Vec::new();
        let mut number = 0;
        loop {
            let failed_at: Arc<OnceLock<Instant>> = Arc::default();
            let mut results = JoinSet::new();
            while !is_older(&failed_at, LATE_READER)
                && self.wait_until(start + interval * number).await
            {
                let result =
                    self.enqueue(Some(Place { key, number }), start + interval * number).await;
                let failed_at = failed_at.clone();
                results.spawn(async move {
                    let sent = result.await;
                    if sent.result.is_err() {
                        failed_at.get_or_init(Instant::now);
                    }
                    sent
                });
                number += 1;
            }
            let round = results.join_all().await;
            let failed = round.iter().filter(|sent| sent.result.is_err());
            let first_failed = failed.filter_map(|sent| sent.place).map(|place| place.number).min();
            sends.extend(round);
            match first_failed {
                Some(first) if !is_older(&self.stopped, CATCH_UP_LIMIT) => number = first,
                _ => return sends,
            }
            self.producer.resume(TOPIC, key as i32);
        }
    }

    /// Tells whether a message that is due then is still to be offered.
    async fn wait_until(&self, due: Instant) -> bool {
        sleep_until(due.into()).await;
        self.stopped.get().is_none_or(|&stopped| due < stopped)
    }

    /// Enqueues one message, and returns the future of its result.
    async fn enqueue(
        &self,
        place: Option<Place>,
        offered: Instant,
    ) -> impl Future<Output = Sent> + use<> {
        let mut message = Message::new(TOPIC, vec![b'x'; 128]);
        if let Some(place) = place {
            message = message.order_key(place.key as i32);
        }
        let admitted = self.producer.enqueue(message).await;
        async move {
            let (id, result) = match admitted {
                Ok(delivery) => (delivery.id().clone(), delivery.await),
                Err(error) => (error.id().clone(), Err(error)),
            };
            let result = result.map(|receipt| receipt.queue().broker.clone());
            Sent { id, place, offered, ended: Instant::now(), result }
        }
    }
}

fn is_older(event: &OnceLock<Instant>, age: Duration) -> bool {
    event.get().is_some_and(|time| time.elapsed() > age)
}
