//! A message that was read outside any consumer group.

use std::ops::Deref;

use rktmq_protocol::{Queue, StoredMessage};

/// A message with the queue that holds it. It dereferences to [`StoredMessage`].
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Found {
    /// The queue.
    pub queue: Queue,
    /// The message, decompressed.
    pub message: StoredMessage,
}

impl Deref for Found {
    type Target = StoredMessage;

    fn deref(&self) -> &StoredMessage {
        &self.message
    }
}
