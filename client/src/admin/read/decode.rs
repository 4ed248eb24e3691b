//! From the answer to a pull to its messages.

use std::ops::Range;

use rktmq_protocol::header::PullResponse;
use rktmq_protocol::{DamagedRecord, Decompressor, Frame, StoredMessage};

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

/// Decompresses a pull's records, within the limits of one pull.
pub(super) fn decode(
    records: Vec<Result<StoredMessage, DamagedRecord>>,
    next_offset: i64,
    header: &PullResponse,
) -> Pulled {
    let mut pulled = Pulled {
        messages: Vec::with_capacity(records.len()),
        unreadable: Vec::new(),
        next_offset,
        offsets: header.min_offset..header.max_offset,
    };
    let mut decompressor = Decompressor::new(MAX_PLAIN_BYTES, MAX_WORK_BYTES);
    let mut plain_bytes = 0;
    for found in records {
        let offset = match &found {
            Ok(message) => message.queue_offset,
            Err(damaged) => damaged.queue_offset.unwrap_or_default(),
        };
        if plain_bytes >= MAX_PLAIN_BYTES || decompressor.is_spent() {
            pulled.next_offset = offset;
            break;
        }
        match found.and_then(|message| decompressor.decompress(message)) {
            Ok(message) => {
                plain_bytes += message.body.len();
                pulled.messages.push(message);
            }
            Err(damaged) => pulled.unreadable.push((offset, unreadable(damaged))),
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

    use rktmq_protocol::{Compression, PulledRecords};

    use super::*;

    fn record(offset: i64) -> Vec<u8> {
        let (mut message, mut record) = (StoredMessage::new("orders", "x"), Vec::new());
        message.queue_offset = offset;
        message.encode(&mut record);
        record
    }

    fn pull(body: Vec<u8>, offsets: Range<i64>) -> Pulled {
        let header = PullResponse { next_offset: offsets.end, ..PullResponse::default() };
        let mut records = PulledRecords::new(body.into(), offsets.start, &header);
        let found = records.by_ref().collect();
        decode(found, records.next_offset(), &header)
    }

    #[test]
    fn every_offset_of_a_damaged_queue_is_read_or_reported() {
        let mut log: Vec<Vec<u8>> = (0..7).map(record).collect();
        log[1][88] ^= 1;
        log[2].fill(0);
        log[4].fill(0);
        log[5] = record(-9);
        let (mut read, mut reported) = (Vec::new(), Vec::new());
        let mut offset = 0;
        while offset < 7 {
            let pulled = pull(log[offset as usize..].concat(), offset..7);
            read.extend(pulled.messages.iter().map(|message| message.queue_offset));
            reported.extend(pulled.unreadable);
            offset = pulled.next_offset;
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
        let pulled = pull(record.repeat(256), 0..256);
        assert_eq!((pulled.unreadable.len(), pulled.next_offset), (4, 4));
    }
}
