//! A stored record that cannot be handed out as a message.

use bytes::Bytes;

use crate::{DecodeError, StoredMessage};

/// What is wrong with a record.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Damage {
    /// Its lengths or its marker are wrong. The bytes may then span more than one queue offset.
    Layout,
    /// Its body does not match its CRC.
    Checksum,
    /// Its topic or its properties are not UTF-8. The body is intact.
    Encoding,
    /// Its body cannot be decompressed, or is too large when it is.
    Compression,
}

/// A record that cannot be decoded, with all that is known of it.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{error}")]
#[non_exhaustive]
pub struct DamagedRecord {
    /// What is wrong.
    pub kind: Damage,
    /// Its position in its queue, unless its header is unreadable.
    pub queue_offset: Option<i64>,
    /// Its byte position in the broker's commit log, unless its header is unreadable.
    pub commit_log_offset: Option<i64>,
    /// The record's bytes. For a member of a batch that was stored whole, these are the member's.
    pub raw: Bytes,
    /// The message as far as it can be read: its body as stored, and U+FFFD in place of text
    /// that is not UTF-8. There is none when the layout is damaged.
    pub salvaged: Option<Box<StoredMessage>>,
    error: DecodeError,
}

impl DamagedRecord {
    /// A record whose fields could all be found.
    pub(crate) fn of(message: StoredMessage, kind: Damage, raw: Bytes, error: DecodeError) -> Self {
        Self {
            kind,
            queue_offset: Some(message.queue_offset),
            commit_log_offset: Some(message.commit_log_offset),
            raw,
            salvaged: Some(Box::new(message)),
            error,
        }
    }

    /// `offsets` are the queue offset and the commit log offset.
    pub(crate) fn of_layout(offsets: Option<(i64, i64)>, raw: Bytes, error: DecodeError) -> Self {
        let (queue_offset, commit_log_offset) = offsets.unzip();
        Self { kind: Damage::Layout, queue_offset, commit_log_offset, raw, salvaged: None, error }
    }
}

impl From<DamagedRecord> for DecodeError {
    fn from(damaged: DamagedRecord) -> Self {
        damaged.error
    }
}
