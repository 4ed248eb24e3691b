//! What the application decided about a message.

use std::borrow::Cow;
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

/// Why a message failed, if that is known. It goes into the message's dead letter.
pub(crate) type Reason = Option<Cow<'static, str>>;

/// The reason for a message that was held for too long.
pub(crate) const OVERDUE: &str = "it was not settled within the ack_timeout";
pub(crate) const SKIPPED: &str = "an operator skipped it";
