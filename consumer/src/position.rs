//! Places in a queue.

use std::time::SystemTime;

/// Where a group starts in a topic that it has never read.
///
/// A stored offset always wins. A queue that appears later is read from its beginning.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Start {
    /// At the oldest message that the brokers still hold.
    #[default]
    Earliest,
    /// After the newest message.
    Latest,
    /// At the first message that was stored at this time or later.
    At(SystemTime),
}

/// Where to [seek](crate::Consumer::seek). An `i64` or a [`Start`] converts into it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Position {
    /// At this offset.
    Offset(i64),
    /// Where a new group with this setting would start.
    Start(Start),
}

impl From<i64> for Position {
    fn from(offset: i64) -> Self {
        Self::Offset(offset)
    }
}

impl From<Start> for Position {
    fn from(start: Start) -> Self {
        Self::Start(start)
    }
}
