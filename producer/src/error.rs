//! What a failed send tells.

use std::fmt;

use rktmq_client::{Error, ErrorKind};
use rktmq_protocol::{Message, MessageId, Prepared};

/// What became of a message whose send failed.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Outcome {
    /// No broker has the message. Sending it again cannot make a duplicate.
    NotStored,
    /// A broker may have the message. Send it again [under the same id](Message::id), so that
    /// consumers can drop a duplicate.
    MaybeStored,
}

/// A failed send: the cause, the outcome, and the message itself.
///
/// ```
/// # use rktmq_producer::{Client, Message, Outcome, Producer, ResponseCode};
/// # use rktmq_testkit::{Cluster, Fault};
/// # #[tokio::main(flavor = "current_thread")]
/// # async fn main() -> Result<(), Box<dyn std::error::Error>> {
/// # let cluster = Cluster::builder().brokers(1).topic("orders", 4).start().await?;
/// # let client = Client::connect(cluster.name_server()).await?;
/// # let producer = Producer::builder(&client, "order-service").build().await?;
/// # cluster.broker(0).fail_sends([Fault::error(ResponseCode::MESSAGE_ILLEGAL, "refused")]);
/// if let Err(error) = producer.send(Message::new("orders", "paid")).await {
///     match error.outcome() {
///         Outcome::NotStored => eprintln!("no broker has it: {}", error.cause()),
///         Outcome::MaybeStored => eprintln!("a broker may have it: {}", error.cause()),
///     }
///     // Under the same id, consumers can tell that a second copy is a duplicate.
///     let id = error.id().clone();
///     let message = error.into_message().ok_or("the message is lost")?;
///     producer.send(message.id(&id)).await?;
/// }
/// # assert_eq!(cluster.messages("orders").len(), 1);
/// # Ok(()) }
/// ```
pub struct SendError(Box<Details>);

struct Details {
    cause: Error,
    outcome: Outcome,
    attempts: u32,
    /// Never empty.
    ids: Vec<MessageId>,
    messages: Vec<Message>,
}

impl SendError {
    pub(crate) fn new(
        cause: Error,
        outcome: Outcome,
        attempts: u32,
        first: Prepared,
        rest: Box<[Prepared]>,
    ) -> Self {
        let split = |prepared: Prepared| (prepared.id().clone(), prepared.into_message());
        let (ids, messages) = std::iter::once(first).chain(rest).map(split).unzip();
        Self(Box::new(Details { cause, outcome, attempts, ids, messages }))
    }

    pub(crate) fn without_message(cause: Error, outcome: Outcome, id: MessageId) -> Self {
        Self(Box::new(Details { cause, outcome, attempts: 0, ids: vec![id], messages: Vec::new() }))
    }

    /// The error for a message that was never sent, for crates that build on the producer.
    #[doc(hidden)]
    pub fn refused(cause: Error, message: Prepared) -> Self {
        Self::new(cause, Outcome::NotStored, 0, message, Box::default())
    }

    /// The same error with another outcome, for crates that build on the producer.
    #[doc(hidden)]
    pub fn with_outcome(mut self, outcome: Outcome) -> Self {
        self.0.outcome = outcome;
        self
    }

    /// Why the send failed. After retries, this is why the last attempt failed.
    pub fn kind(&self) -> ErrorKind {
        self.0.cause.kind()
    }

    /// Whether a broker may have the message. All messages of one `send_batch` share one outcome.
    pub fn outcome(&self) -> Outcome {
        self.0.outcome
    }

    /// The cause, with any response code.
    pub fn cause(&self) -> &Error {
        &self.0.cause
    }

    /// The id that every attempt used. After `send_batch`, this is the first message's id.
    pub fn id(&self) -> &MessageId {
        &self.0.ids[0]
    }

    /// The id of each of [`messages`](Self::messages).
    pub fn ids(&self) -> &[MessageId] {
        &self.0.ids
    }

    /// The message, or all messages of a `send_batch`. The slice is empty only if the batch was
    /// empty or the producer's task panicked.
    pub fn messages(&self) -> &[Message] {
        &self.0.messages
    }

    /// Hands back the message, or the first message of a `send_batch`.
    pub fn into_message(self) -> Option<Message> {
        self.into_messages().into_iter().next()
    }

    /// Hands back all [`messages`](Self::messages).
    pub fn into_messages(self) -> Vec<Message> {
        self.0.messages
    }
}

impl fmt::Display for SendError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Details { cause, outcome, attempts, ids, .. } = &*self.0;
        match ids.len() {
            1 => write!(f, "message {}", self.id())?,
            count => write!(f, "the batch of {count} from message {}", self.id())?,
        }
        f.write_str(match outcome {
            Outcome::NotStored => " was not stored",
            Outcome::MaybeStored => " may have been stored",
        })?;
        if *attempts > 1 {
            write!(f, " in {attempts} attempts")?;
        }
        write!(f, ": {cause}")
    }
}

impl fmt::Debug for SendError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "SendError({:?}, {:?}: {self})", self.kind(), self.outcome())
    }
}

impl std::error::Error for SendError {
    fn source(&self) -> Option<&(dyn std::error::Error + 'static)> {
        std::error::Error::source(self.cause())
    }
}

/// The messages that failed while a flush or a close waited for them, and earlier ones whose
/// [`Delivery`](crate::Delivery) was dropped unread.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Undelivered {
    /// How many of them are certainly not stored.
    pub not_stored: usize,
    /// How many of them a broker may have stored.
    pub maybe_stored: usize,
    /// Why the first one failed.
    pub first_cause: Error,
}

impl fmt::Display for Undelivered {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { not_stored, maybe_stored, first_cause } = self;
        write!(f, "{not_stored} messages were not stored and {maybe_stored} may have been; ")?;
        write!(f, "the first: {first_cause}")
    }
}

impl std::error::Error for Undelivered {
    fn source(&self) -> Option<&(dyn std::error::Error + 'static)> {
        std::error::Error::source(&self.first_cause)
    }
}
