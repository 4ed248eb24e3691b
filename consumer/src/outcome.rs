//! What the application decided about a message.

use std::time::Duration;

/// How a message was settled.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Outcome {
    /// It is done.
    Ack,
    /// It should come again. Dropping a message means this too.
    Retry,
    /// It should come again after this delay.
    RetryAfter(Duration),
    /// It should go to the group's dead letters.
    DeadLetter,
}
