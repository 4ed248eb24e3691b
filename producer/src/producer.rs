//! The handle, and the ways to send.

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use rktmq_client::{Client, Error, Registration};
use rktmq_protocol::{IdGenerator, InvalidInput, Message, MessageId, Queue};
use tokio::sync::{Mutex, OnceCell, Semaphore, mpsc, oneshot};
use tokio::task::JoinHandle;
use tokio::time::Instant;

use crate::builder::Setup;
use crate::engine::{Command, Engine};
use crate::receipt::read_result;
use crate::record::{Listener, Record};
use crate::{Delivery, MAX_WAIT, Outcome, ProducerBuilder, Receipt, SendError, Undelivered};

/// How many large bodies a producer compresses at once.
const COMPRESSORS: usize = 4;

/// Sends messages for one group. Clones share everything.
///
/// Every way to send is cancel safe: a future dropped before admission sends nothing, and after
/// admission the send goes on. Dropping the last clone starts the drain that
/// [`close`](Self::close) waits for, which lasts only as long as the runtime.
#[derive(Clone)]
pub struct Producer {
    pub(crate) inner: Arc<Inner>,
}

pub(crate) struct Inner {
    pub(crate) setup: Arc<Setup>,
    pub(crate) commands: mpsc::UnboundedSender<Command>,
    pub(crate) ids: IdGenerator,
    pub(crate) started: Instant,
    pub(crate) compressors: Semaphore,
    pub(crate) requests: Semaphore,
    /// Set once the cluster is known to carry replies.
    pub(crate) carries_replies: OnceCell<()>,
    task: Mutex<Option<JoinHandle<()>>>,
}

impl Producer {
    /// Starts the settings for a producer in `group`, on this client's connections and routes.
    pub fn builder(client: &Client, group: impl Into<String>) -> ProducerBuilder {
        ProducerBuilder::new(client, group.into())
    }

    pub(crate) fn start(setup: Arc<Setup>, registration: Option<Registration>) -> Self {
        let (commands, intake) = mpsc::unbounded_channel();
        let task = tokio::spawn(Engine::new(setup.clone(), intake).run(registration));
        let inner = Inner {
            commands,
            ids: IdGenerator::new(),
            started: Instant::now(),
            compressors: Semaphore::new(COMPRESSORS),
            requests: Semaphore::new(setup.options.max_requests),
            carries_replies: OnceCell::new(),
            task: Mutex::new(Some(task)),
            setup,
        };
        Self { inner: inner.into() }
    }

    /// Sends a message and waits for its result.
    pub async fn send(&self, message: Message) -> Result<Receipt, SendError> {
        self.enqueue(message).await?.await
    }

    /// Admits a message, waiting only for room, and returns its result to come. Messages with
    /// one order key are stored in the order in which their `enqueue`s ended.
    pub async fn enqueue(&self, message: Message) -> Result<Delivery, SendError> {
        let (record, delivery) = self.prepare_delivery(message, Vec::new())?;
        self.admit(record).await.map(|()| delivery)
    }

    /// Sends a message and waits only until it is written to a connection. Nothing tells whether
    /// the broker stored it. With an order key it still waits for the broker, to keep the order.
    pub async fn send_oneway(&self, message: Message) -> Result<MessageId, SendError> {
        let (listener, written) = oneshot::channel();
        let record = self.prepare(message, Vec::new(), Listener::Oneway(listener))?;
        let id = record.first.id().clone();
        self.admit(record).await?;
        read_result(written.await, &id).map(|()| id)
    }

    /// Sends messages in one request, to be stored side by side in one queue or not at all.
    ///
    /// They need the same topic, order key and queue, no delay, and 4 MiB in all; they are not
    /// compressed. For speed alone, [`enqueue`](Self::enqueue) does as well.
    pub async fn send_batch(
        &self,
        messages: impl IntoIterator<Item = Message>,
    ) -> Result<Vec<Receipt>, SendError> {
        let mut rest: Vec<Message> = messages.into_iter().collect();
        if rest.is_empty() {
            let cause = InvalidInput::new("batch", "it is empty").into();
            return Err(SendError::without_message(cause, Outcome::NotStored, self.new_id()));
        }
        let (record, delivery) = self.prepare_delivery(rest.remove(0), rest)?;
        let ids: Vec<MessageId> = record.messages().map(|message| message.id().clone()).collect();
        self.admit(record).await?;
        let Receipt { ack, index, .. } = delivery.await?;
        Ok(ids
            .into_iter()
            .zip(index..)
            .map(|(id, index)| Receipt { id, ack: ack.clone(), index })
            .collect())
    }

    /// Waits until every message admitted so far has its result.
    pub async fn flush(&self) -> Result<(), Undelivered> {
        let (listener, flushed) = oneshot::channel();
        let _ = self.inner.commands.send(Command::Flush(listener));
        match flushed.await {
            Ok(report) => report.map_or(Ok(()), Err),
            // A close is under way, or over.
            Err(_) => self.ended().await,
        }
    }

    /// Stops intake for all clones, waits for every admitted message, and leaves the group.
    /// Messages take at most the [`timeout`](ProducerBuilder::timeout); trace records and a broker
    /// that does not answer the goodbye may add 3 s each. A second call succeeds.
    pub async fn close(&self) -> Result<(), Undelivered> {
        self.close_within(MAX_WAIT).await
    }

    /// As [`close`](Self::close), but messages without a result after `limit` fail.
    pub async fn close_within(&self, limit: Duration) -> Result<(), Undelivered> {
        self.inner.setup.room.permits.close();
        let _ = self.inner.commands.send(Command::Close(Instant::now() + limit.min(MAX_WAIT)));
        self.ended().await
    }

    /// The queues that a topic's messages may go to, in the order that order keys index.
    pub async fn queues(&self, topic: &str) -> Result<Vec<Queue>, Error> {
        let route = self.client().route(topic).await?;
        route.check_writable().map(|()| route.write_queues().to_vec())
    }

    /// A fresh id, for a message whose id must be known [before it is sent](Message::id).
    pub fn new_id(&self) -> MessageId {
        self.inner.ids.next(crate::epoch_ms())
    }

    /// How much of [`max_bytes`](ProducerBuilder::max_bytes) is taken. A small message takes
    /// `max_bytes / max_messages`.
    pub fn buffered_bytes(&self) -> usize {
        self.inner.setup.room.used()
    }

    /// How many [trace](ProducerBuilder::trace) records found no room or could not be sent.
    pub fn dropped_traces(&self) -> u64 {
        self.inner.setup.trace.as_ref().map_or(0, |trace| trace.dropped())
    }

    /// The client that this producer is built on.
    pub fn client(&self) -> &Client {
        &self.inner.setup.client
    }

    /// The group's name.
    pub fn group(&self) -> &str {
        &self.inner.setup.group
    }

    pub(crate) fn prepare_delivery(
        &self,
        first: Message,
        rest: Vec<Message>,
    ) -> Result<(Record, Delivery), SendError> {
        let (listener, result) = oneshot::channel();
        let record = self.prepare(first, rest, Listener::Receipt(listener))?;
        let delivery = Delivery { id: record.first.id().clone(), result };
        Ok((record, delivery))
    }

    /// Waits for the task to end. Only the first caller gets its report.
    async fn ended(&self) -> Result<(), Undelivered> {
        let mut task = self.inner.task.lock().await;
        let Some(running) = task.as_mut() else { return Ok(()) };
        // However it ended, it has accounted for what it held.
        let _ = running.await;
        *task = None;
        self.inner.setup.unreported.lock().take().map_or(Ok(()), Err)
    }
}

impl fmt::Debug for Producer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Producer").field("group", &self.group()).finish_non_exhaustive()
    }
}
