//! Where reading starts.

use std::time::SystemTime;

/// A place in every queue of a topic. It says where a new group starts, where a scan begins, or
/// where a reset moves a group.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Start {
    /// At the oldest message that the brokers still hold.
    #[default]
    Earliest,
    /// After the newest message.
    Latest,
    /// At the first message that was stored at this time or later.
    At(SystemTime),
}

/// A time as brokers store it. Anything before 1970 is 0.
pub fn epoch_ms(time: SystemTime) -> i64 {
    let since = time.duration_since(SystemTime::UNIX_EPOCH).unwrap_or_default();
    i64::try_from(since.as_millis()).unwrap_or(i64::MAX)
}
