//! The user's hooks around each delivery.

use std::time::Duration;

use rktmq_protocol::StoredMessage;
use rktmq_protocol::consumer::TopicQueue;

use crate::outcome::Outcome;

/// Sees each message as it is delivered and as it is settled. Interceptors run in the order in
/// which they were added, on the application's task.
///
/// The methods must not block. A panic in one of them is ignored.
///
/// ```
/// use std::time::Duration;
/// use rktmq_consumer::{Delivered, Interceptor, Outcome};
///
/// struct Audit;
///
/// impl Interceptor for Audit {
///     fn on_settle(&self, delivered: &Delivered<'_>, outcome: Outcome, elapsed: Duration) {
///         println!("{}: {outcome:?} after {elapsed:?}", delivered.message.id());
///     }
/// }
/// ```
#[allow(unused_variables)]
pub trait Interceptor: Send + Sync + 'static {
    /// Runs just before the application gets a message.
    fn on_receive(&self, delivered: &Delivered<'_>) {}

    /// Runs when the application settles or drops the message. `elapsed` is the time since the
    /// application got it.
    fn on_settle(&self, delivered: &Delivered<'_>, outcome: Outcome, elapsed: Duration) {}
}

/// One delivery of a message, as an [`Interceptor`] sees it.
#[derive(Debug)]
#[non_exhaustive]
pub struct Delivered<'a> {
    /// The message.
    pub message: &'a StoredMessage,
    /// The queue that it was read from.
    pub queue: &'a TopicQueue,
    /// Which attempt this is, counting from 1.
    pub attempt: u32,
    /// A number that no other delivery of the same consumer has.
    pub number: u64,
}
