//! The handle, and the start of a transaction.

use std::fmt::{self, Display};
use std::sync::Arc;

use rktmq_producer::link::Registration;
use rktmq_producer::protocol::Prepared;
use rktmq_producer::protocol::property::{PGROUP, TRAN_MSG};
use rktmq_producer::{Client, Durability, Error, ErrorKind, InvalidInput, Message, MessageId};
use rktmq_producer::{Outcome, Queue, Receipt, SendError};
use rktmq_producer::{StoredMessage, TransactionState};
use tokio::sync::RwLock;

use crate::checks::Checks;
use crate::end::DecisionSender;
use crate::topics::Topics;
use crate::{Checker, CheckerError, Settlement, Transaction, TransactionProducerBuilder};

/// Sends half messages for one group, and answers the brokers' checks. A *half message* is stored,
/// but consumers see it only once it is committed. A *check* is a broker's question about a half
/// message that has no decision yet. Clones share everything.
///
/// It runs until [`close`](Self::close), or until the last clone and transaction are gone.
///
/// ```
/// # use rktmq_transaction::{Client, Message, StoredMessage, TransactionProducer, TransactionState};
/// # async fn is_recorded(_id: &str) -> std::io::Result<bool> { Ok(true) }
/// # #[tokio::main(flavor = "current_thread")]
/// # async fn main() -> Result<(), Box<dyn std::error::Error>> {
/// # let cluster = rktmq_testkit::Cluster::start().await?;
/// # let client = Client::connect(cluster.name_server()).await?;
/// let checker = async |half: StoredMessage| {
///     // Without a record, the local work may still be running in another process.
///     let is_done = is_recorded(half.id()).await?;
///     Ok(if is_done { TransactionState::Commit } else { TransactionState::Unknown })
/// };
/// let producer = TransactionProducer::builder(&client, "order-tx", checker).topics(["orders"]).build().await?;
///
/// let transaction = producer.begin(Message::new("orders", "paid")).await?;
/// // The local work goes here, and records `transaction.id()`.
/// transaction.commit().await?;
/// producer.close().await;
/// # assert_eq!(cluster.messages("orders").len(), 1);
/// # Ok(()) }
/// ```
#[derive(Clone)]
pub struct TransactionProducer {
    pub(crate) inner: Arc<Inner>,
}

pub(crate) struct Inner {
    pub(crate) sender: Arc<DecisionSender>,
    pub(crate) checks: Checks,
    /// `None` once closed.
    registration: RwLock<Option<Registration>>,
    topics: Topics,
}

/// The results of each step of [`TransactionProducer::run`].
#[derive(Debug)]
#[must_use = "the local step may have failed"]
#[non_exhaustive]
pub struct Completion<T, E> {
    /// The half message's receipt.
    pub receipt: Receipt,
    /// The local step's decision; "unknown" if it failed.
    pub state: TransactionState,
    /// The local step's own value or error.
    pub local: Result<T, E>,
    /// The result of sending the decision to the broker. After an error, the checker decides.
    pub settlement: Result<Settlement, Error>,
}

impl TransactionProducer {
    /// Returns a builder for a producer in `group`, which uses this client's routes and heartbeats.
    ///
    /// `checker` gets each half message that a broker asks about, decompressed. Any process in the
    /// group may be asked, even while the transaction still runs in another. So the checker may
    /// answer "rollback" only if the transaction can never commit. An error, a panic or a timeout
    /// means "unknown".
    ///
    /// Each check runs on a clone of `checker`, so an `async move` closure can use what it has
    /// captured, such as a database pool.
    pub fn builder<F, Fut>(
        client: &Client,
        group: impl Into<String>,
        checker: F,
    ) -> TransactionProducerBuilder
    where
        F: FnOnce(StoredMessage) -> Fut + Clone + Send + Sync + 'static,
        Fut: Future<Output = Result<TransactionState, CheckerError>> + Send,
    {
        TransactionProducerBuilder::new(client, group.into(), Checker::new(checker))
    }

    pub(crate) fn start(
        sender: Arc<DecisionSender>,
        checks: Checks,
        registration: Registration,
    ) -> Self {
        let registration = RwLock::new(Some(registration));
        let topics = Topics::new(sender.producer.client(), sender.producer.group());
        Self { inner: Arc::new(Inner { sender, checks, registration, topics }) }
    }

    /// Stores a half message, which consumers cannot see yet.
    ///
    /// If the broker stored it with weaker [`Durability`], this rolls it back and returns an error.
    /// After any error or a cancelled call, skip the local work; the checker may still be asked.
    ///
    /// A message with a delay, a timer or an order key is refused, because a half message appears
    /// whenever its commit arrives. After a crash, that is later than the messages that followed
    /// it. A message with a flag is refused too, because brokers lose the flag when they check.
    pub async fn begin(&self, message: Message) -> Result<Transaction, SendError> {
        if let Err(mistake) = check(&message) {
            let id = self.inner.sender.producer.new_id();
            return Err(SendError::refused(mistake.into(), Prepared::new(message, id)));
        }
        self.send_half(message).await
    }

    /// As [`begin`](Self::begin), for a message that is already accepted.
    pub(crate) async fn send_half(&self, message: Message) -> Result<Transaction, SendError> {
        let Inner { sender, checks, .. } = &*self.inner;
        let id = message.chosen_id().map_or_else(|| sender.producer.new_id(), MessageId::from);
        let failed = |cause: Error, outcome| {
            SendError::refused(cause, Prepared::new(message.clone(), id.clone()))
                .with_outcome(outcome)
        };
        let refused = |cause: InvalidInput| failed(cause.into(), Outcome::NotStored);
        // Before the send, since a check can overtake the receipt.
        let open = checks.open(id.as_str());
        let problem = "it is in use by a transaction that is still open";
        let open = open.ok_or_else(|| refused(InvalidInput::new("id", problem)))?;
        // If this fails, the send does too or gets by, and the client keeps trying.
        let _ = self.announce(message.topic(), false).await;

        let half = message.clone().id(&id).system_property(TRAN_MSG, "true");
        let group = self.client().link().namespace().wrap(self.group());
        let sent = sender.producer.send(half.system_property(PGROUP, &group)).await;
        let receipt = sent.map_err(|error| failed(error.cause().clone(), error.outcome()))?;
        let cause = match receipt.durability() {
            _ if *receipt.id() != id => {
                Error::new(ErrorKind::Intercepted, "an interceptor changed a half message's id")
            }
            Durability::Ok => {
                return Ok(Transaction { producer: self.clone(), message, receipt, open });
            }
            weak => Error::new(
                ErrorKind::Server,
                format_args!(
                    "{} could lose the half message ({weak:?}), so it is rolled back; check the \
                     broker's disk and slave",
                    receipt.queue().broker
                ),
            ),
        };
        let (remark, error) = (cause.to_string(), failed(cause, Outcome::MaybeStored));
        let transaction = Transaction { producer: self.clone(), message, receipt, open };
        let _ = transaction.end(TransactionState::Rollback, remark).await;
        Err(error)
    }

    /// Stores a half message, runs `local`, and tells the broker what `local` decided.
    ///
    /// `local` runs only if the half message is safely stored. An error from `local` means
    /// "unknown", since a commit can report a failure after it took effect. The error's text goes
    /// to the broker's log.
    ///
    /// ```
    /// # use rktmq_transaction::{Client, Message, TransactionProducer, TransactionState};
    /// # #[tokio::main(flavor = "current_thread")]
    /// # async fn main() -> Result<(), Box<dyn std::error::Error>> {
    /// # let cluster = rktmq_testkit::Cluster::start().await?;
    /// # let client = Client::connect(cluster.name_server()).await?;
    /// # let checker = async |_| Ok(TransactionState::Unknown);
    /// # let producer = TransactionProducer::builder(&client, "order-tx", checker).build().await?;
    /// let local = async |_receipt| "42".parse::<u32>().map(|order| (TransactionState::Commit, order));
    /// let done = producer.run(Message::new("orders", "paid"), local).await?;
    /// assert_eq!((done.state, done.local), (TransactionState::Commit, Ok(42)));
    /// # Ok(()) }
    /// ```
    pub async fn run<T, E: Display, Fut>(
        &self,
        message: Message,
        local: impl FnOnce(Receipt) -> Fut,
    ) -> Result<Completion<T, E>, SendError>
    where
        Fut: Future<Output = Result<(TransactionState, T), E>>,
    {
        let transaction = self.begin(message).await?;
        let receipt = transaction.receipt().clone();
        let (state, remark, local) = match local(receipt.clone()).await {
            Ok((state, value)) => (state, String::new(), Ok(value)),
            Err(error) => (TransactionState::Unknown, error.to_string(), Err(error)),
        };
        let settlement = transaction.end(state, remark).await;
        Ok(Completion { receipt, state, local, settlement })
    }

    /// Finishes the checks that are running, refuses new messages on all clones, and leaves the
    /// group. Open transactions can still be ended, as long as the client is open.
    pub async fn close(&self) {
        let Inner { sender, checks, registration, topics } = &*self.inner;
        topics.clear();
        checks.stop().await;
        // Each `begin` reports its own failure.
        let _ = sender.producer.close().await;
        let mut registration = registration.write().await;
        if let Some(registration) = registration.take() {
            registration.unregister().await;
        }
    }

    /// The queues of a topic, for [`Message::queue`].
    pub async fn queues(&self, topic: &str) -> Result<Vec<Queue>, Error> {
        self.inner.sender.producer.queues(topic).await
    }

    /// The client that this producer is built on.
    pub fn client(&self) -> &Client {
        self.inner.sender.producer.client()
    }

    /// The group's name.
    pub fn group(&self) -> &str {
        self.inner.sender.producer.group()
    }

    /// Keeps the topic's brokers told of the group from now on, however long it sends nothing.
    pub(crate) async fn announce(&self, topic: &str, is_named: bool) -> Result<(), Error> {
        match &*self.inner.registration.read().await {
            Some(registration) => self.inner.topics.add(topic, is_named, registration).await,
            None => Ok(()),
        }
    }
}

fn check(message: &Message) -> Result<(), InvalidInput> {
    message.validate()?;
    if message.is_delayed() {
        let problem =
            "a transactional message can have no delay or timer; brokers would mishandle it";
        return Err(InvalidInput::new("delay", problem));
    }
    if message.ordered_by().is_some() {
        let problem = "transactional messages keep no order, since a check may commit one after \
                       its successors; to only pick the queue, use Message::queue";
        return Err(InvalidInput::new("order key", problem));
    }
    if message.user_flag() != 0 {
        let problem = "brokers lose it when they check a transaction; use a property instead";
        return Err(InvalidInput::new("flag", problem));
    }
    Ok(())
}

impl fmt::Debug for TransactionProducer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("TransactionProducer").field("group", &self.group()).finish_non_exhaustive()
    }
}
