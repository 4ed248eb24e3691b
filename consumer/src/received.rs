//! A message in the application's hands.

use std::fmt;
use std::ops::Deref;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use rktmq_client::Error;
use rktmq_protocol::StoredMessage;
use rktmq_protocol::consumer::TopicQueue;
use tokio::time::Instant;
use tracing::Span;

use crate::batch::Batch;
use crate::context::Context;
use crate::dispatcher::{Handout, Origin};
use crate::interceptor::Delivered;
use crate::outcome::Outcome;
use crate::{MAX_WAIT, shielded, telemetry};

/// A message with what is known about its delivery. It dereferences to [`StoredMessage`].
///
/// This is what the handler of [`run`](crate::Consumer::run) gets. An envelope cannot settle the
/// message, since the handler's result does that. It counts towards the consumer's `max_bytes`
/// until it is dropped.
#[derive(Clone)]
pub struct Envelope {
    context: Arc<Context>,
    batch: Arc<Batch>,
    index: usize,
    attempt: u32,
}

impl Envelope {
    /// The queue that the message was read from.
    ///
    /// For a message that came through the retry topic, this is a queue of that topic, while the
    /// message's own `topic` is the one that it was first sent to.
    pub fn queue(&self) -> &TopicQueue {
        &self.batch.queue
    }

    /// Which attempt this is, counting from 1. An ordered or broadcasting consumer counts its
    /// retries in memory, so the count starts again when the queue goes to another member.
    pub fn attempt(&self) -> u32 {
        self.attempt
    }

    /// Answers a request message with this body. Success means that the requester's client has the
    /// reply. The request must still be settled. The 5.x proxy carries no replies.
    ///
    /// ```
    /// # use std::time::Duration;
    /// # use rktmq_consumer::{Client, Consumer, Filter};
    /// # use rktmq_producer::{Message, Producer};
    /// # #[tokio::main(flavor = "current_thread")]
    /// # async fn main() -> Result<(), Box<dyn std::error::Error>> {
    /// # let cluster = rktmq_testkit::Cluster::builder().topic("prices", 2).start().await?;
    /// # let client = Client::connect(cluster.name_server()).await?;
    /// # let producer = Producer::builder(&client, "shop").build().await?;
    /// let consumer = Consumer::builder(&client, "pricing").subscribe("prices", Filter::all());
    /// let consumer = consumer.build().await?;
    /// tokio::spawn(async move {
    ///     consumer.run(16, async |request| Ok(request.reply("19.99").await?)).await;
    /// });
    ///
    /// let reply = producer.request(Message::new("prices", "sku-7"), Duration::from_secs(3)).await?;
    /// assert_eq!(reply.body(), "19.99");
    /// # Ok(()) }
    /// ```
    pub async fn reply(&self, body: impl Into<Bytes>) -> Result<(), Error> {
        self.context.brokers.reply(self.queue(), self, body.into()).await
    }
}

impl AsRef<StoredMessage> for Envelope {
    fn as_ref(&self) -> &StoredMessage {
        self
    }
}

impl Deref for Envelope {
    type Target = StoredMessage;

    fn deref(&self) -> &StoredMessage {
        &self.batch.records[self.index].message
    }
}

impl fmt::Debug for Envelope {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Envelope")
            .field("queue", self.queue())
            .field("attempt", &self.attempt)
            .field("message", &**self)
            .finish()
    }
}

/// A message that must be *settled* by a call to `ack`, `retry`, `retry_after` or `dead_letter`. It
/// dereferences to [`StoredMessage`].
///
/// Settling does not wait and cannot fail: the consumer tells the broker in the background.
/// Dropping the message, as a panic does, means [`retry`](Self::retry).
///
/// ```
/// # use std::time::Duration;
/// # use rktmq_consumer::Received;
/// fn handle(message: Received) {
///     match std::str::from_utf8(&message.body) {
///         Ok("not yet") => message.retry_after(Duration::from_secs(60)),
///         Ok(_) => message.ack(),
///         Err(_) => message.dead_letter(),
///     }
/// }
/// ```
#[must_use = "a message that is dropped without an ack is retried"]
pub struct Received {
    envelope: Envelope,
    /// `None` once the message is settled.
    origin: Option<Origin>,
    number: u64,
    span: Span,
    /// `None` if nobody wants to know how long the application took.
    since: Option<Instant>,
}

impl Received {
    pub(crate) fn new(context: &Arc<Context>, handout: Handout) -> Self {
        let Handout { batch, index, attempt, number, origin } = handout;
        let interceptors = &context.settings.interceptors;
        let is_timed = cfg!(feature = "metrics") || !interceptors.is_empty();
        let mut received = Self {
            envelope: Envelope { context: context.clone(), batch, index, attempt },
            origin: Some(origin),
            number,
            span: Span::none(),
            since: is_timed.then(Instant::now),
        };
        let delivered = received.delivered();
        for interceptor in interceptors {
            shielded(|| interceptor.on_receive(&delivered));
        }
        let client_id: &str = context.brokers.client().id();
        received.span = telemetry::span(client_id, &context.settings.group, &delivered);
        received
    }

    /// Marks the message as done. The group's offset may now move past it.
    pub fn ack(mut self) {
        self.settle(Outcome::Ack);
    }

    /// Marks the message as failed, so that it is delivered again until its
    /// [attempts](crate::ConsumerBuilder::max_attempts) are used up.
    ///
    /// The broker delivers it again after 10 s, then 30 s, and so on up to 2 h. An ordered or
    /// broadcasting consumer retries it *in place*: the consumer keeps the message, and delivers it
    /// again after 1 s.
    pub fn retry(mut self) {
        self.settle(Outcome::Retry);
    }

    /// As [`retry`](Self::retry), after this delay.
    ///
    /// The delay is exact for a retry in place. Otherwise it is rounded up to one of the brokers'
    /// default delay levels, and is at most 2 h.
    pub fn retry_after(mut self, delay: Duration) {
        self.settle(Outcome::RetryAfter(delay.min(MAX_WAIT)));
    }

    /// Gives up a message that can never succeed. It goes to the topic `%DLQ%<group>`.
    pub fn dead_letter(mut self) {
        self.settle(Outcome::DeadLetter);
    }

    /// See [`Envelope::queue`].
    pub fn queue(&self) -> &TopicQueue {
        self.envelope.queue()
    }

    /// See [`Envelope::attempt`].
    pub fn attempt(&self) -> u32 {
        self.envelope.attempt()
    }

    /// See [`Envelope::reply`].
    pub async fn reply(&self, body: impl Into<Bytes>) -> Result<(), Error> {
        self.envelope.reply(body).await
    }

    /// The message's `tracing` span, at debug level, which lasts until the message is settled.
    /// [`run`](crate::Consumer::run) enters it for you.
    pub fn span(&self) -> &Span {
        &self.span
    }

    pub(crate) fn envelope(&self) -> Envelope {
        self.envelope.clone()
    }

    pub(crate) fn origin(&self) -> Option<&Origin> {
        self.origin.as_ref()
    }

    fn delivered(&self) -> Delivered<'_> {
        Delivered {
            message: self,
            queue: self.queue(),
            attempt: self.attempt(),
            number: self.number,
        }
    }

    fn settle(&mut self, outcome: Outcome) {
        let Some(origin) = self.origin.take() else { return };
        let context: &Context = &self.envelope.context;
        telemetry::record_outcome(&self.span, outcome);
        // Before the next message of the key can appear, so that interceptors see the same order.
        if let Some(since) = self.since {
            let (delivered, elapsed) = (self.delivered(), since.elapsed());
            context.meters.settled(outcome, elapsed);
            for interceptor in &context.settings.interceptors {
                shielded(|| interceptor.on_settle(&delivered, outcome, elapsed));
            }
        }
        context.dispatcher.settle(origin, outcome);
    }
}

impl Drop for Received {
    fn drop(&mut self) {
        self.settle(Outcome::Retry);
    }
}

impl AsRef<StoredMessage> for Received {
    fn as_ref(&self) -> &StoredMessage {
        self
    }
}

impl Deref for Received {
    type Target = StoredMessage;

    fn deref(&self) -> &StoredMessage {
        &self.envelope
    }
}

impl fmt::Debug for Received {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Received").field(&self.envelope).finish()
    }
}
