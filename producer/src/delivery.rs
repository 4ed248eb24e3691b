//! How a result gets from the producer's task to the caller.
//!
//! Messages that are admitted one after another share one [`Results`], so a message needs no
//! channel of its own.

use std::fmt;
use std::mem::replace;
use std::pin::Pin;
use std::sync::{Arc, Mutex};
use std::task::{Context, Poll, Waker};

use rktmq_client::{Error, ErrorKind};
use rktmq_protocol::MessageId;

use crate::error::{Outcome, SendError};
use crate::failure::Failure;
use crate::lock;
use crate::receipt::{Ack, Receipt};

/// How many messages share one [`Results`].
pub(crate) const CHUNK: usize = 64;

pub(crate) enum Slot {
    Waiting(Option<Waker>),
    /// With the message's place in the request.
    Stored(Arc<Ack>, usize),
    /// A one-way message has been written.
    Written,
    Failed(SendError, Arc<Failure>),
    /// One side has let go: the result has been read or is not wanted, or none will come.
    Closed,
}

/// The results of [`CHUNK`] consecutive messages.
pub(crate) struct Results(Mutex<[Slot; CHUNK]>);

impl Results {
    pub(crate) fn new() -> Arc<Self> {
        Arc::new(Self(Mutex::new([const { Slot::Waiting(None) }; CHUNK])))
    }

    /// The two ends of the slot for the message with this sequence number.
    pub(crate) fn open(self: &Arc<Self>, sequence: u64, id: MessageId) -> (Completer, Delivery) {
        let completer = Completer { results: Some(self.clone()), index: index_of(sequence) };
        (completer, Delivery { id, results: Some(self.clone()), sequence })
    }
}

fn index_of(sequence: u64) -> usize {
    (sequence % CHUNK as u64) as usize
}

/// The producer's end of a slot.
pub(crate) struct Completer {
    /// `None` once the result is in.
    results: Option<Arc<Results>>,
    index: usize,
}

impl Completer {
    pub(crate) fn is_done(&self) -> bool {
        self.results.is_none()
    }

    /// Stores the result, and returns the waker of the caller who waits for it.
    pub(crate) fn complete(&mut self, result: Slot) -> Option<Waker> {
        let results = self.results.take()?;
        let mut slots = lock(&results.0);
        let Slot::Waiting(waker) = &mut slots[self.index] else { return None };
        let waker = waker.take();
        slots[self.index] = result;
        waker
    }
}

/// Only a panic of the producer's task drops a record without a result.
impl Drop for Completer {
    fn drop(&mut self) {
        if let Some(waker) = self.complete(Slot::Closed) {
            waker.wake();
        }
    }
}

/// A future for the result of a message that the producer has accepted. Dropping it does not stop
/// the send; a failure is then reported by [`flush`](crate::Producer::flush) or
/// [`close`](crate::Producer::close).
///
/// ```
/// # use rktmq_producer::{Client, Message, Producer};
/// # #[tokio::main(flavor = "current_thread")]
/// # async fn main() -> Result<(), Box<dyn std::error::Error>> {
/// # let cluster = rktmq_testkit::Cluster::start().await?;
/// # let client = Client::connect(cluster.name_server()).await?;
/// # let producer = Producer::builder(&client, "order-service").build().await?;
/// let delivery = producer.enqueue(Message::new("orders", "paid")).await?;
/// let id = delivery.id().clone(); // known before a broker has answered
/// let receipt = delivery.await?;
/// assert_eq!(receipt.id(), &id);
/// # Ok(()) }
/// ```
pub struct Delivery {
    id: MessageId,
    /// `None` once the result has been read.
    results: Option<Arc<Results>>,
    pub(crate) sequence: u64,
}

impl Delivery {
    /// The message's id.
    pub fn id(&self) -> &MessageId {
        &self.id
    }

    /// The receipt, which a one-way message lacks.
    pub(crate) fn poll_result(
        &mut self,
        cx: &mut Context<'_>,
    ) -> Poll<Result<Option<Receipt>, SendError>> {
        let mut result = Slot::Closed;
        if let Some(results) = &self.results {
            let slot = &mut lock(&results.0)[index_of(self.sequence)];
            if let Slot::Waiting(waker) = slot {
                if !waker.as_ref().is_some_and(|waker| waker.will_wake(cx.waker())) {
                    *waker = Some(cx.waker().clone());
                }
                return Poll::Pending;
            }
            result = replace(slot, Slot::Closed);
        }
        self.results = None;
        Poll::Ready(match result {
            Slot::Stored(ack, index) => Ok(Some(Receipt { id: self.id.clone(), ack, index })),
            Slot::Written => Ok(None),
            Slot::Failed(error, failure) => {
                failure.mark_heard();
                Err(error)
            }
            Slot::Waiting(_) | Slot::Closed => Err(self.lost()),
        })
    }

    fn lost(&self) -> SendError {
        let cause = Error::new(ErrorKind::Closed, "the producer's task ended without a result");
        SendError::without_message(cause, Outcome::MaybeStored, self.id.clone())
    }
}

impl Future for Delivery {
    type Output = Result<Receipt, SendError>;

    fn poll(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Self::Output> {
        // Users never get the `Delivery` of a one-way message.
        self.poll_result(cx).map(|result| result?.ok_or_else(|| self.lost()))
    }
}

impl Drop for Delivery {
    fn drop(&mut self) {
        if let Some(results) = &self.results {
            let unread: Slot =
                replace(&mut lock(&results.0)[index_of(self.sequence)], Slot::Closed);
            drop(unread);
        }
    }
}

impl fmt::Debug for Delivery {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Delivery").field("id", &self.id).finish_non_exhaustive()
    }
}
