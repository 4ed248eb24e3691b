//! Places in a queue.

use rktmq_client::Start;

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
