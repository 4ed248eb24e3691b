//! An rktmq consumer that runs in the background and notes what it gets.

use std::sync::{Arc, Mutex};
use std::time::Duration;

use anyhow::Result;
use rktmq_consumer::{Consumer, ConsumerBuilder, Event, Received, StoredMessage, TopicQueue};

use super::until;

/// One delivery.
#[derive(Clone, Debug)]
pub(crate) struct Seen {
    pub(crate) message: StoredMessage,
    pub(crate) queue: TopicQueue,
    pub(crate) attempt: u32,
}

impl Seen {
    pub(crate) fn body(&self) -> &str {
        str::from_utf8(&self.message.body).unwrap()
    }
}

pub(crate) struct Reader {
    pub(crate) consumer: Consumer,
    seen: Arc<Mutex<Vec<Seen>>>,
    events: Arc<Mutex<Vec<Event>>>,
}

impl Reader {
    /// It acks everything.
    pub(crate) async fn start(builder: ConsumerBuilder) -> Result<Self> {
        Self::settling(builder, Received::ack).await
    }

    /// It fails the first `failures` attempts of the messages with this tag, each for a second.
    pub(crate) async fn failing(
        builder: ConsumerBuilder,
        tag: &str,
        failures: u32,
    ) -> Result<Self> {
        let tag = tag.to_owned();
        Self::settling(builder, move |message| {
            if message.properties().tag() == Some(&tag) && message.attempt() <= failures {
                message.retry_after(Duration::from_secs(1));
            } else {
                message.ack();
            }
        })
        .await
    }

    pub(crate) async fn settling(
        builder: ConsumerBuilder,
        settle: impl Fn(Received) + Send + 'static,
    ) -> Result<Self> {
        let (seen, events) =
            (Arc::<Mutex<Vec<Seen>>>::default(), Arc::<Mutex<Vec<Event>>>::default());
        let (noted_events, noted) = (events.clone(), seen.clone());
        let builder = builder.on_event(move |event| {
            // The test harness shows these if the test fails.
            println!("{event}");
            noted_events.lock().unwrap().push(event.clone());
        });
        let consumer = builder.build().await?;
        let receiver = consumer.clone();
        tokio::spawn(async move {
            while let Some(received) = receiver.recv().await {
                let (message, queue) = (StoredMessage::clone(&received), received.queue().clone());
                noted.lock().unwrap().push(Seen { message, queue, attempt: received.attempt() });
                settle(received);
            }
        });
        Ok(Self { consumer, seen, events })
    }

    pub(crate) fn seen(&self) -> Vec<Seen> {
        self.seen.lock().unwrap().clone()
    }

    pub(crate) fn events(&self) -> Vec<Event> {
        self.events.lock().unwrap().clone()
    }

    /// Waits for at least this many deliveries.
    pub(crate) async fn wait_for(&self, count: usize) -> Result<Vec<Seen>> {
        let what = format!("{count} deliveries");
        until(&what, async || Ok(self.seen.lock().unwrap().len()), |&n| n >= count).await?;
        Ok(self.seen())
    }

    /// The queues of a topic that it reads now, sorted.
    pub(crate) async fn queues(&self, topic: &str) -> Vec<TopicQueue> {
        let all = self.consumer.status().await.into_iter().map(|status| status.queue);
        let mut queues: Vec<TopicQueue> = all.filter(|queue| queue.topic == topic).collect();
        queues.sort();
        queues
    }

    pub(crate) async fn wait_for_queues(
        &self,
        topic: &str,
        count: usize,
    ) -> Result<Vec<TopicQueue>> {
        let what = format!("{count} queues");
        until(&what, async || Ok(self.queues(topic).await), |queues| queues.len() == count).await
    }

    /// Waits for `count` deliveries, closes, and returns the bodies of all that came, sorted.
    pub(crate) async fn finish(&self, count: usize) -> Result<Vec<String>> {
        self.wait_for(count).await?;
        self.consumer.close().await?;
        let mut bodies: Vec<String> = self.seen().iter().map(|seen| seen.body().into()).collect();
        bodies.sort();
        Ok(bodies)
    }
}

/// Bodies that sort as their numbers do.
pub(crate) fn numbers(range: std::ops::Range<usize>) -> Vec<String> {
    range.map(|number| format!("{number:05}")).collect()
}
