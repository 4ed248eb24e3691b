//! The handle, and the ways to send.

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use rktmq_client::{Client, Error, Reply};
use rktmq_protocol::{InvalidInput, Message, MessageId, OrderKey, Prepared, Queue};
use rktmq_protocol::{RecallHandle, StoredMessage, reply_to};

use crate::builder::ProducerBuilder;
use crate::delivery::Delivery;
use crate::error::{Outcome, SendError, Undelivered};
use crate::pipeline::Pipeline;
use crate::receipt::Receipt;
use crate::record::Call;
use crate::request::{RequestError, Requests};
use crate::trace::Trace;
use crate::transaction_end::TransactionEnd;
use crate::{MAX_WAIT, control};

/// Sends messages for one group. Clones share everything.
///
/// Every way to send is cancel safe. A message is *admitted* once it has room in the producer's
/// memory. If you drop the future before then, nothing is sent. If you drop it later, the send goes
/// on.
///
/// Call [`close`](Self::close) before the program ends. If you only drop the last clone, its
/// messages are sent for as long as the runtime lasts, and nobody waits for them.
///
/// ```
/// # use rktmq_producer::{Client, Message, Producer};
/// # #[tokio::main(flavor = "current_thread")]
/// # async fn main() -> Result<(), Box<dyn std::error::Error>> {
/// # let cluster = rktmq_testkit::Cluster::start().await?;
/// # let client = Client::connect(cluster.name_server()).await?;
/// let producer = Producer::builder(&client, "order-service").build().await?;
///
/// let clone = producer.clone();
/// let task = tokio::spawn(async move { clone.send(Message::new("orders", "paid")).await });
/// task.await??;
///
/// producer.close().await?;
/// # assert_eq!(cluster.messages("orders").len(), 1);
/// # Ok(()) }
/// ```
#[derive(Clone)]
pub struct Producer {
    inner: Arc<Inner>,
}

struct Inner {
    pipeline: Pipeline,
    requests: Requests,
    trace: Option<Trace>,
}

impl Producer {
    /// Returns a builder for a producer. `group` names the sending service, and need not be created
    /// on the brokers.
    pub fn builder(client: &Client, group: impl Into<String>) -> ProducerBuilder {
        ProducerBuilder::new(client, group.into())
    }

    pub(crate) fn new(pipeline: Pipeline, trace: Option<Trace>) -> Self {
        let requests = Requests::new(pipeline.shared.settings.max_requests);
        Self { inner: Arc::new(Inner { pipeline, requests, trace }) }
    }

    /// Sends a message and waits for its result.
    ///
    /// ```
    /// # use rktmq_producer::{Client, Message, Producer};
    /// # #[tokio::main(flavor = "current_thread")]
    /// # async fn main() -> Result<(), Box<dyn std::error::Error>> {
    /// # let cluster = rktmq_testkit::Cluster::start().await?;
    /// # let client = Client::connect(cluster.name_server()).await?;
    /// # let producer = Producer::builder(&client, "order-service").build().await?;
    /// let receipt = producer.send(Message::new("orders", "paid")).await?;
    /// assert_eq!(cluster.messages("orders")[0].id(), receipt.id().as_str());
    /// # Ok(()) }
    /// ```
    pub async fn send(&self, message: Message) -> Result<Receipt, SendError> {
        let submission = self.pipeline().prepare(message, Vec::new(), Call::Awaited)?;
        let receipt: Option<Receipt> = self.pipeline().send(submission).await?;
        Ok(receipt.expect("only a one-way message has no receipt"))
    }

    /// Takes a message as soon as there is room for it in memory, and returns a [`Delivery`] to
    /// await for its result.
    ///
    /// Messages with one order key are stored in the order in which their `enqueue` calls returned.
    /// If one of them fails, its key is paused until you call [`resume`](Self::resume).
    ///
    /// ```
    /// # use rktmq_producer::{Client, Message, Producer};
    /// # #[tokio::main(flavor = "current_thread")]
    /// # async fn main() -> Result<(), Box<dyn std::error::Error>> {
    /// # let cluster = rktmq_testkit::Cluster::start().await?;
    /// # let client = Client::connect(cluster.name_server()).await?;
    /// # let producer = Producer::builder(&client, "order-service").build().await?;
    /// let mut deliveries = Vec::new();
    /// for step in ["created", "paid", "shipped"] {
    ///     deliveries.push(producer.enqueue(Message::new("orders", step).order_key(42)).await?);
    /// }
    /// for delivery in deliveries {
    ///     delivery.await?;
    /// }
    /// # Ok(()) }
    /// ```
    pub async fn enqueue(&self, message: Message) -> Result<Delivery, SendError> {
        let submission = self.pipeline().prepare(message, Vec::new(), Call::Enqueued)?;
        self.pipeline().admit(submission).await
    }

    /// Lets a paused order key take messages again.
    ///
    /// When an [enqueued](Self::enqueue) message fails, every later message of its key in that
    /// topic fails with [`EarlierFailed`](crate::ErrorKind::EarlierFailed), so that the key's
    /// stream has no gap. Stop sending messages with the key, resume it, and send its failed
    /// messages again.
    ///
    /// ```
    /// # use rktmq_producer::{Client, ErrorKind, Message, Producer, ResponseCode};
    /// # use rktmq_testkit::{Cluster, Fault};
    /// # #[tokio::main(flavor = "current_thread")]
    /// # async fn main() -> Result<(), Box<dyn std::error::Error>> {
    /// # let cluster = Cluster::builder().brokers(1).topic("orders", 4).start().await?;
    /// # let client = Client::connect(cluster.name_server()).await?;
    /// # let producer = Producer::builder(&client, "order-service").build().await?;
    /// # cluster.broker(0).fail_sends([Fault::error(ResponseCode::MESSAGE_ILLEGAL, "refused")]);
    /// let step = |body: &'static str| Message::new("orders", body).order_key(42);
    /// assert!(producer.enqueue(step("paid")).await?.await.is_err());
    /// let held_back = producer.enqueue(step("shipped")).await.unwrap_err();
    /// assert_eq!(held_back.kind(), ErrorKind::EarlierFailed);
    ///
    /// producer.resume("orders", 42);
    /// producer.send(step("paid")).await?;
    /// producer.send(step("shipped")).await?;
    /// # Ok(()) }
    /// ```
    pub fn resume(&self, topic: &str, key: impl Into<OrderKey>) {
        self.pipeline().shared.intake.resume(topic, &key.into());
    }

    /// Pauses an order key until [`resume`](Self::resume), as a failure of its next message would.
    ///
    /// Use it when you cannot produce a key's next message, so that no later one is stored after
    /// the gap. Messages that were admitted before this call are still sent.
    pub fn pause(&self, topic: &str, key: impl Into<OrderKey>) {
        self.pipeline().shared.intake.pause_key(topic, &key.into());
    }

    /// [Resumes](Self::resume) every paused order key.
    pub fn resume_all(&self) {
        self.pipeline().shared.intake.resume_all();
    }

    /// Sends a message and waits only until it is written to a connection. You do not learn whether
    /// the broker stored it. If the message has an order key, this still waits for the broker's
    /// answer, to keep the order.
    ///
    /// ```
    /// # use rktmq_producer::{Client, Message, Producer};
    /// # #[tokio::main(flavor = "current_thread")]
    /// # async fn main() -> Result<(), Box<dyn std::error::Error>> {
    /// # let cluster = rktmq_testkit::Cluster::start().await?;
    /// # let client = Client::connect(cluster.name_server()).await?;
    /// # let producer = Producer::builder(&client, "order-service").build().await?;
    /// let id = producer.send_oneway(Message::new("clicks", "/checkout")).await?;
    /// # assert_eq!(cluster.follow().next().await.1.id(), id.as_str());
    /// # Ok(()) }
    /// ```
    pub async fn send_oneway(&self, message: Message) -> Result<MessageId, SendError> {
        let submission = self.pipeline().prepare(message, Vec::new(), Call::Oneway)?;
        let id: MessageId = submission.first.id().clone();
        self.pipeline().send(submission).await.map(|_| id)
    }

    /// Sends messages in one request, to be stored side by side in one queue or not at all.
    ///
    /// The messages must have the same topic, order key and queue, no delay, and at most 4 MiB in
    /// all. They are not compressed. If you only want speed, [`enqueue`](Self::enqueue) is as fast.
    /// A compaction topic refuses the whole batch if one of its messages has no key.
    ///
    /// ```
    /// # use rktmq_producer::{Client, Message, Producer};
    /// # #[tokio::main(flavor = "current_thread")]
    /// # async fn main() -> Result<(), Box<dyn std::error::Error>> {
    /// # let cluster = rktmq_testkit::Cluster::start().await?;
    /// # let client = Client::connect(cluster.name_server()).await?;
    /// # let producer = Producer::builder(&client, "order-service").build().await?;
    /// let entries = ["debit 10", "credit 10"].map(|entry| Message::new("ledger", entry));
    /// let receipts = producer.send_batch(entries).await?;
    /// assert_eq!(receipts[0].queue(), receipts[1].queue());
    /// # Ok(()) }
    /// ```
    pub async fn send_batch(
        &self,
        messages: impl IntoIterator<Item = Message>,
    ) -> Result<Vec<Receipt>, SendError> {
        let mut messages = messages.into_iter();
        let Some(first) = messages.next() else {
            let cause: Error = InvalidInput::new("batch", "it is empty").into();
            return Err(SendError::without_message(cause, Outcome::NotStored, self.new_id()));
        };
        let submission = self.pipeline().prepare(first, messages.collect(), Call::Awaited)?;
        let ids: Vec<MessageId> = submission.messages().map(|member| member.id().clone()).collect();
        let receipt: Option<Receipt> = self.pipeline().send(submission).await?;
        let Receipt { ack, index, .. } = receipt.expect("only a one-way message has no receipt");
        let receipt_of = |(id, index)| Receipt { id, ack: ack.clone(), index };
        Ok(ids.into_iter().zip(index..).map(receipt_of).collect())
    }

    /// Sends a message and waits for a consumer's reply. `timeout` covers both steps. If you drop
    /// the future, the request stops counting towards `max_requests` at once. The 5.x proxy carries
    /// no replies.
    ///
    /// A consumer from `rktmq-consumer` answers by calling `reply` on the message. The example of
    /// that method shows both sides.
    ///
    /// ```no_run
    /// # use std::time::Duration;
    /// # use rktmq_producer::{Message, Producer, RequestError};
    /// # async fn example(producer: Producer) -> Result<(), RequestError> {
    /// let question = Message::new("prices", "sku-7");
    /// let reply = producer.request(question, Duration::from_secs(3)).await?;
    /// println!("it costs {:?}", reply.body());
    /// # Ok(()) }
    /// ```
    pub async fn request(
        &self,
        message: Message,
        timeout: Duration,
    ) -> Result<Reply, RequestError> {
        self.inner.requests.send(self.pipeline(), message, timeout.min(MAX_WAIT)).await
    }

    /// Answers a received request with this body. Success means that the requester's client has
    /// it. For a reply with properties, see [`reply_to`].
    pub async fn reply(
        &self,
        request: &StoredMessage,
        body: impl Into<Bytes>,
    ) -> Result<Receipt, SendError> {
        let body: Bytes = body.into();
        let reply = reply_to(request, body.clone()).map_err(|cause| {
            SendError::refused(cause.into(), Prepared::new(Message::new("", body), self.new_id()))
        })?;
        self.send(reply).await
    }

    /// Withdraws a timer message that is not due yet, and returns its id. This needs 5.x brokers
    /// with the setting `recallMessageEnable`. Success means that the broker has stored the
    /// withdrawal.
    ///
    /// ```
    /// # use std::time::Duration;
    /// # use rktmq_producer::{Client, Message, Producer};
    /// # #[tokio::main(flavor = "current_thread")]
    /// # async fn main() -> Result<(), Box<dyn std::error::Error>> {
    /// # let cluster = rktmq_testkit::Cluster::builder().recall(true).start().await?;
    /// # let client = Client::connect(cluster.name_server()).await?;
    /// # let producer = Producer::builder(&client, "order-service").build().await?;
    /// let reminder = Message::new("reminders", "42").deliver_after(Duration::from_secs(1800));
    /// let receipt = producer.send(reminder).await?;
    ///
    /// let handle = receipt.recall_handle().ok_or("the broker allows no recall")?;
    /// assert_eq!(&producer.recall("reminders", &handle).await?, receipt.id());
    /// # Ok(()) }
    /// ```
    pub async fn recall(&self, topic: &str, handle: &RecallHandle) -> Result<MessageId, Error> {
        let id: MessageId = control::recall(&self.pipeline().shared, topic, handle).await?;
        if let Some(trace) = &self.inner.trace {
            trace.recalled(topic, id.as_str());
        }
        Ok(id)
    }

    /// Tells a broker what became of a half message, once: each commit delivers a copy.
    /// A commit or rollback waits for the broker's answer. "Unknown" gets none.
    #[doc(hidden)]
    pub async fn end_transaction(&self, end: TransactionEnd<'_>) -> Result<(), Error> {
        control::end_transaction(&self.pipeline().shared, end).await
    }

    /// Waits until every message admitted so far has its result. The error counts the failures among
    /// them, and earlier ones whose [`Delivery`] was dropped unread.
    ///
    /// ```
    /// # use rktmq_producer::{Client, Message, Producer};
    /// # #[tokio::main(flavor = "current_thread")]
    /// # async fn main() -> Result<(), Box<dyn std::error::Error>> {
    /// # let cluster = rktmq_testkit::Cluster::start().await?;
    /// # let client = Client::connect(cluster.name_server()).await?;
    /// # let producer = Producer::builder(&client, "order-service").build().await?;
    /// for number in 0..1000 {
    ///     producer.enqueue(Message::new("orders", number.to_string())).await?;
    /// }
    /// producer.flush().await?;
    /// assert_eq!(cluster.messages("orders").len(), 1000);
    /// # Ok(()) }
    /// ```
    pub async fn flush(&self) -> Result<(), Undelivered> {
        self.pipeline().flush().await
    }

    /// Refuses new messages on all clones, waits for the admitted ones, and leaves the group.
    ///
    /// It waits for as long as brokers are storing the messages, and for the
    /// [`timeout`](ProducerBuilder::timeout) if they are not. Sending the last trace records may
    /// add 3 s, and so may a broker that does not answer the request to leave the group. A second
    /// call succeeds.
    ///
    /// ```
    /// # use rktmq_producer::{Client, Message, Producer};
    /// # #[tokio::main(flavor = "current_thread")]
    /// # async fn main() -> Result<(), Box<dyn std::error::Error>> {
    /// # let cluster = rktmq_testkit::Cluster::start().await?;
    /// # let client = Client::connect(cluster.name_server()).await?;
    /// # let producer = Producer::builder(&client, "order-service").build().await?;
    /// producer.enqueue(Message::new("orders", "paid")).await?;
    /// if let Err(undelivered) = producer.close().await {
    ///     eprintln!("{} messages were not stored", undelivered.not_stored);
    /// }
    /// # assert_eq!(cluster.messages("orders").len(), 1);
    /// # Ok(()) }
    /// ```
    pub async fn close(&self) -> Result<(), Undelivered> {
        self.close_within(MAX_WAIT).await
    }

    /// As [`close`](Self::close), but messages without a result after `limit` fail.
    pub async fn close_within(&self, limit: Duration) -> Result<(), Undelivered> {
        self.pipeline().close_within(limit).await
    }

    /// The queues that a topic's messages may go to. An order key's hash is an index into this list.
    pub async fn queues(&self, topic: &str) -> Result<Vec<Queue>, Error> {
        let route = self.client().route(topic).await?;
        route.check_writable().map(|()| route.write_queues().to_vec())
    }

    /// A fresh id, for a message whose id must be known [before it is sent](Message::id).
    pub fn new_id(&self) -> MessageId {
        self.pipeline().new_id()
    }

    /// How much of [`max_bytes`](ProducerBuilder::max_bytes) is taken. Each message counts for at
    /// least `max_bytes / max_messages`.
    pub fn buffered_bytes(&self) -> usize {
        self.pipeline().shared.intake.used()
    }

    /// How many [trace](ProducerBuilder::trace) records found no room or could not be sent.
    pub fn dropped_traces(&self) -> u64 {
        self.inner.trace.as_ref().map_or(0, |trace| trace.writer.dropped())
    }

    /// The client that this producer is built on.
    pub fn client(&self) -> &Client {
        &self.pipeline().shared.client
    }

    /// The group's name.
    pub fn group(&self) -> &str {
        &self.pipeline().shared.group
    }

    pub(crate) fn pipeline(&self) -> &Pipeline {
        &self.inner.pipeline
    }
}

impl fmt::Debug for Producer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Producer").field("group", &self.group()).finish_non_exhaustive()
    }
}
