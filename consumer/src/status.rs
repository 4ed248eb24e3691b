//! How far a member has come in a queue.

use std::time::Duration;

use rktmq_protocol::consumer::TopicQueue;
use serde::Serialize;

/// How far this member has come in one of its queues, from [`status`](crate::Consumer::status).
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct QueueStatus {
    /// The queue.
    pub queue: TopicQueue,
    /// The offset of the oldest unfinished message. The next commit stores this.
    pub offset: i64,
    /// The offset that is known to be stored, if any.
    pub committed: Option<i64>,
    /// The offset after the queue's newest message.
    pub end: i64,
    /// The distance from `offset` to `end`. It includes messages that the filter will leave out.
    pub lag: u64,
    /// How many messages have been pulled and are not finished.
    pub buffered: usize,
    /// How much of the consumer's `max_bytes` this queue is using.
    pub buffered_bytes: usize,
    /// How many messages the application has received and not settled.
    pub unsettled: usize,
    /// How long the application has had the oldest unsettled message, to within a second.
    pub oldest_unsettled: Option<Duration>,
    /// The same, but through all of a message's retries in place and the pauses between them.
    pub oldest_unfinished: Option<Duration>,
    /// Whether delivery is paused.
    pub paused: bool,
}

impl QueueStatus {
    /// For a queue of which nothing is known or held.
    pub(crate) fn idle(queue: TopicQueue, paused: bool) -> Self {
        Self {
            queue,
            offset: 0,
            committed: None,
            end: 0,
            lag: 0,
            buffered: 0,
            buffered_bytes: 0,
            unsettled: 0,
            oldest_unsettled: None,
            oldest_unfinished: None,
            paused,
        }
    }
}
