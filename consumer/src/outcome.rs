//! What the application decided about a message.

use std::time::Duration;

/// How a message was settled.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Outcome {
    /// The message is done.
    Ack,
    /// The message should be delivered again. Dropping a message means this too.
    Retry,
    /// The message should be delivered again after this delay.
    RetryAfter(Duration),
    /// The message should go to the group's dead letters.
    DeadLetter,
}
