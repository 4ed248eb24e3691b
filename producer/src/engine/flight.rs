//! A send request that waits for its answer.

use std::time::Duration;

use rktmq_protocol::Queue;
use tokio::time::Instant;

use crate::record::Record;

pub(super) struct Flight {
    /// Never empty.
    pub(super) records: Vec<Record>,
    /// Where they came from and are going, as places in the engine's and the topic's lists.
    pub(super) topic: usize,
    pub(super) lane: usize,
    pub(super) target: usize,
    pub(super) queue: Queue,
    /// It is an automatic batch for any queue, of which a broker gets only a few at a time.
    pub(super) is_open_batch: bool,
    /// Order keys travel as the proxy wants them on a FIFO topic.
    pub(super) fifo: bool,
    /// The request carries not the records but their [question](super::question).
    pub(super) is_question: bool,
    pub(super) started: Instant,
    /// How long the broker may take once the request has reached it.
    pub(super) patience: Duration,
    /// The request's size, and the bytes in flight to the broker when it left.
    pub(super) bytes: usize,
    pub(super) load: usize,
    /// How long those bytes were expected to take on the link.
    pub(super) upload_time: Duration,
}

impl Flight {
    /// About how large the answer will be. It has an offset id for each message.
    pub(super) fn answer_bytes(&self) -> usize {
        let messages: usize = self.records.iter().map(|record| record.submission.len()).sum();
        448 + 33 * messages
    }

    pub(super) fn is_oneway(&self) -> bool {
        self.records[0].submission.is_oneway()
    }
}
