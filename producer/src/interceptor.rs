//! The user's hooks around sends and transaction ends.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::time::Duration;

use rktmq_client::{Error, ErrorKind};
use rktmq_protocol::{Message, MessageId};

use crate::error::Outcome;
use crate::receipt::Receipt;
use crate::transaction_end::TransactionEnd;

/// An interceptor's reason to stop something.
pub type Refusal = Box<dyn std::error::Error + Send + Sync>;

/// Sees, changes or refuses what a producer sends. Interceptors run in the order they were added.
///
/// The methods must not block. A panic in a `before_` method counts as a refusal, and a panic in an
/// `after_` method is ignored.
///
/// ```
/// use rktmq_producer::{Interceptor, Message, Refusal};
///
/// struct Region;
///
/// impl Interceptor for Region {
///     fn before_send(&self, message: &mut Message) -> Result<(), Refusal> {
///         message.set_property("region", "eu");
///         Ok(())
///     }
/// }
/// ```
#[allow(unused_variables)]
pub trait Interceptor: Send + Sync + 'static {
    /// Runs once for each message, on the caller's task, before it is validated.
    fn before_send(&self, message: &mut Message) -> Result<(), Refusal> {
        Ok(())
    }

    /// Runs once for each message that gets a result, before the caller sees it.
    fn after_send(&self, sent: &Sent<'_>) {}

    /// Runs before the producer tells a broker how a transaction ended. If this refuses, the
    /// decision is not sent, and the broker asks for it later. An interceptor cannot change the
    /// decision, which is the database's, but only the remark for the broker's log.
    fn before_end(&self, end: &TransactionEnd<'_>, remark: &mut String) -> Result<(), Refusal> {
        Ok(())
    }

    /// Runs after a transaction's decision was sent, was refused or could not be sent.
    fn after_end(&self, end: &TransactionEnd<'_>, result: Result<(), &Error>) {}
}

/// A message's result, as an [`Interceptor`] sees it.
#[derive(Debug)]
#[non_exhaustive]
pub struct Sent<'a> {
    /// The message.
    pub message: &'a Message,
    /// Its id.
    pub id: &'a MessageId,
    /// The receipt, or the cause and the outcome of the failure. A one-way message has no receipt.
    pub result: Result<Option<&'a Receipt>, (&'a Error, Outcome)>,
    /// The time since the producer admitted the message to its memory.
    pub elapsed: Duration,
}

#[derive(Clone, Default)]
pub(crate) struct Interceptors(Vec<Arc<dyn Interceptor>>);

impl Interceptors {
    pub(crate) fn push(&mut self, interceptor: impl Interceptor) {
        self.0.push(Arc::new(interceptor));
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub(crate) fn ask(
        &self,
        mut hook: impl FnMut(&dyn Interceptor) -> Result<(), Refusal>,
    ) -> Result<(), Error> {
        let answer = self.0.iter().try_for_each(|interceptor| {
            shielded(|| hook(&**interceptor)).unwrap_or_else(|| Err("it panicked".into()))
        });
        answer.map_err(|why| {
            Error::new(ErrorKind::Intercepted, format!("an interceptor refused: {why}"))
                .with_source(why)
        })
    }

    pub(crate) fn tell(&self, hook: impl Fn(&dyn Interceptor)) {
        for interceptor in &self.0 {
            shielded(|| hook(&**interceptor));
        }
    }
}

/// Runs the user's code, whose panic must not take other messages with it.
pub(crate) fn shielded<T>(code: impl FnOnce() -> T) -> Option<T> {
    catch_unwind(AssertUnwindSafe(code)).ok()
}
