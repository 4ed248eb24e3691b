//! From the answer to a pull to its messages.

use std::ops::Range;

use rktmq_protocol::header::{PullMessage, PullResponse};
use rktmq_protocol::{Damage, DamagedRecord, Decompressor, Frame, StoredMessage};

use crate::error::{Error, ErrorKind};

/// The most that one body may decompress to. A pull also ends once its bodies reach this.
pub(super) const MAX_PLAIN_BYTES: usize = Frame::MAX_BYTES;
/// The decompression work of one pull, which counts the bodies that fail too.
const MAX_WORK_BYTES: usize = 4 * MAX_PLAIN_BYTES;

/// What a [pull](crate::Client::pull) found.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Pulled {
    /// The messages in queue order, decompressed. The list is empty at the end of the queue.
    pub messages: Vec<StoredMessage>,
    /// The offset of each record that is damaged or cannot be decompressed, and why. The error's
    /// source is a [`DamagedRecord`], which holds the record's bytes.
    pub unreadable: Vec<(i64, Error)>,
    /// Where to pull next.
    pub next_offset: i64,
    /// The offsets that the queue holds.
    pub offsets: Range<i64>,
}

/// The messages in the answer to `request`, within the limits of one pull.
pub(super) fn decode(
    request: &PullMessage,
    header: &PullResponse,
    records: impl IntoIterator<Item = Result<StoredMessage, DamagedRecord>>,
) -> Pulled {
    let mut pulled = Pulled {
        messages: Vec::new(),
        unreadable: Vec::new(),
        next_offset: header.next_offset,
        offsets: header.min_offset..header.max_offset,
    };
    let delta = header.offset_delta.unwrap_or(0);
    let mut decompressor = Decompressor::new(MAX_PLAIN_BYTES, MAX_WORK_BYTES);
    let (mut expected, mut plain_bytes) = (request.queue_offset, 0);
    for found in records {
        // A batch that was stored whole comes back whole, with members from before the offset.
        let seen = found.as_ref().map_or_else(|damaged| damaged.salvaged.as_deref(), Some);
        if seen.is_some_and(|message| {
            message.batch_index.is_some()
                && message.queue_offset.saturating_add(delta) < request.queue_offset
        }) {
            continue;
        }
        let count = pulled.messages.len() + pulled.unreadable.len();
        if count == request.max_messages as usize
            || plain_bytes >= MAX_PLAIN_BYTES
            || decompressor.is_spent()
        {
            pulled.next_offset = expected;
            break;
        }
        // No checksum covers a record's offset, so one that cannot be right is not believed.
        let place = |stated: Option<i64>| {
            let stated = stated.map(|offset| offset.saturating_add(delta));
            stated.filter(|at| (expected..header.next_offset).contains(at)).unwrap_or(expected)
        };
        match found.and_then(|message| decompressor.decompress(message)) {
            Ok(mut message) => {
                message.queue_id = request.queue_id as i32;
                message.queue_offset = place(Some(message.queue_offset));
                expected = message.queue_offset.saturating_add(1);
                plain_bytes += message.body.len();
                pulled.messages.push(message);
            }
            Err(damaged) => {
                let (offset, kind) = (place(damaged.queue_offset), damaged.kind);
                expected = offset.saturating_add(1);
                pulled.unreadable.push((offset, unreadable(damaged)));
                // These bytes may span several records, and the broker knows where the next is.
                if kind == Damage::Layout {
                    pulled.next_offset = expected;
                    break;
                }
            }
        }
    }
    pulled
}

pub(super) fn unreadable(damaged: DamagedRecord) -> Error {
    let text = match &damaged.salvaged {
        Some(message) => format!("{damaged} (id {:?})", message.id()),
        None => damaged.to_string(),
    };
    Error::new(ErrorKind::BrokenResponse, text).with_source(damaged)
}

#[cfg(test)]
mod tests {
    use std::error::Error as _;

    use rktmq_protocol::{Compression, Records};

    use super::*;

    fn record(offset: i64) -> Vec<u8> {
        let (mut message, mut record) = (StoredMessage::new("orders", "x"), Vec::new());
        message.queue_offset = offset;
        message.encode(&mut record);
        record
    }

    #[test]
    fn every_offset_of_a_damaged_queue_is_read_or_reported() {
        let mut log: Vec<Vec<u8>> = (0..7).map(record).collect();
        log[1][88] ^= 1;
        log[2].fill(0);
        log[4].fill(0);
        log[5] = record(-9);
        let header = PullResponse { next_offset: 7, ..PullResponse::default() };
        let mut request = PullMessage { max_messages: 32, ..PullMessage::default() };
        let (mut read, mut reported) = (Vec::new(), Vec::new());
        while request.queue_offset < 7 {
            let body = log[request.queue_offset as usize..].concat();
            let pulled = decode(&request, &header, Records::new(body.into()));
            read.extend(pulled.messages.iter().map(|message| message.queue_offset));
            reported.extend(pulled.unreadable);
            request.queue_offset = pulled.next_offset;
        }
        assert_eq!(read, [0, 3, 5, 6]);
        assert!(reported.iter().map(|(offset, _)| *offset).eq([1, 2, 4]));
        let damaged: &DamagedRecord = reported[0].1.source().unwrap().downcast_ref().unwrap();
        assert_eq!(damaged.raw, log[1]);
    }

    #[test]
    fn bodies_that_fail_to_decompress_end_a_pull_too() {
        let bomb = Compression::Zlib.compress(&vec![0; MAX_PLAIN_BYTES + 1]).unwrap();
        let (mut message, mut record) = (StoredMessage::new("orders", bomb), Vec::new());
        message.sys_flag = Compression::Zlib.sys_flag();
        message.encode(&mut record);
        let header = PullResponse { next_offset: 256, ..PullResponse::default() };
        let request = PullMessage { max_messages: 256, ..PullMessage::default() };
        let pulled = decode(&request, &header, Records::new(record.repeat(256).into()));
        assert_eq!((pulled.unreadable.len(), pulled.next_offset), (4, 4));
    }
}
