//! The messages of one pull, which stay together until the last of them is finished.

use std::sync::Arc;

use rktmq_client::Error;
use rktmq_protocol::StoredMessage;
use rktmq_protocol::consumer::TopicQueue;

use crate::budget::Charge;

/// The messages of one pull. They are slices of one buffer, so the budget is charged for the whole
/// batch for as long as anyone refers to any of them.
pub(crate) struct Batch {
    pub(crate) queue: Arc<TopicQueue>,
    /// In the order of their offsets.
    pub(crate) records: Vec<Record>,
    pub(crate) _charge: Option<Charge>,
}

pub(crate) struct Record {
    pub(crate) message: StoredMessage,
    /// The hash of its order key.
    pub(crate) key: u64,
    /// Why it cannot be delivered. Such a record becomes a dead letter.
    pub(crate) damage: Option<Box<Error>>,
    /// Whether a broker can find exactly this message by its commit log offset. If not, a retry
    /// must send the message itself.
    pub(crate) is_addressable: bool,
}

impl Record {
    /// How often the message has failed, by the brokers' count.
    pub(crate) fn earlier_attempts(&self) -> u32 {
        self.message.reconsume_times.max(0) as u32
    }
}

#[cfg(test)]
impl Batch {
    /// Empty messages with these offsets and keys.
    pub(crate) fn of(messages: impl IntoIterator<Item = (i64, u64)>) -> Self {
        let record = |(offset, key)| {
            let mut message = StoredMessage::new("t", "");
            message.queue_offset = offset;
            Record { message, key, damage: None, is_addressable: true }
        };
        Self {
            queue: Arc::default(),
            records: messages.into_iter().map(record).collect(),
            _charge: None,
        }
    }
}
