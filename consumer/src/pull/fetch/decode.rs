//! From the body of a pull's answer to records that can be delivered.
//!
//! Every record of the answer is kept, as a message or as a damaged record, unless the answer is
//! cut short. Then `next` says so, and the rest is pulled again.

use std::ops::Range;

use bytes::Bytes;
use rktmq_client::{Error, ErrorKind, Filter};
use rktmq_protocol::{Compression, DamagedRecord, Decompressor, Frame, Records, StoredMessage};

use crate::batch::{BATCH_OVERHEAD, RECORD_OVERHEAD, Record};
use crate::order::{NO_KEY, Order};
use crate::pull::progress::Source;
use crate::shielded;

/// One record of a batch topic can hold far more messages than were asked for.
const MAX_RECORDS: usize = 4096;

pub(crate) struct Decoded {
    pub(crate) records: Vec<Record>,
    /// The offset after the last one that `records` accounts for.
    pub(crate) next: i64,
    /// The messages below this offset have expired, as far as the answer covers them.
    pub(crate) expired_to: i64,
    /// How many records the tag filter removed.
    filtered: usize,
    /// The answer and the decompressed bodies.
    payload_bytes: usize,
}

impl Decoded {
    /// Splits an answer that covers `offsets`. It is cut before a message whose compression is
    /// unknown, even if that leaves nothing: such a message is not damaged, and must not be passed.
    pub(crate) fn split(body: Bytes, offsets: Range<i64>, source: Source, filter: &Filter) -> Self {
        let mut decoded = Self {
            records: Vec::with_capacity((body.len() / 128).min(32)),
            next: offsets.end,
            expired_to: offsets.start,
            filtered: 0,
            payload_bytes: body.len(),
        };
        // The lowest offset that the next record can have.
        let mut floor: i64 = offsets.start;
        for found in Records::new(body) {
            if floor == 0 && is_stand_in(&found, source) {
                decoded.expired_to = 1;
                decoded.next = 1;
                break;
            }
            let is_unbounded = found.as_ref().is_err_and(|damaged| damaged.salvaged.is_none());
            if floor > offsets.start && (is_unbounded || decoded.records.len() == MAX_RECORDS) {
                decoded.next = floor;
                break;
            }
            // A record is large, so it goes to its place first and is examined there.
            let record: &mut Record = decoded.records.push_mut(match found {
                Ok(message) if source.holds(&message) => Record::intact(message),
                Ok(message) => Record::misplaced(message),
                Err(damaged) => Record::damaged(damaged),
            });
            let message: &mut StoredMessage = &mut record.message;
            let stated = message.queue_offset.saturating_add(source.delta);
            if message.batch_index.is_some() && stated < offsets.start {
                // A batch that was stored whole comes back whole.
                decoded.records.pop();
                continue;
            }
            // No checksum covers the offset, and a wrong one must not make the message vanish.
            let is_possible = (floor..offsets.end).contains(&stated);
            message.queue_offset = if is_possible { stated } else { floor.min(offsets.end - 1) };
            floor = message.queue_offset + 1;

            if record.damage.is_none() && !filter.accepts(|| message.properties().tag()) {
                decoded.records.pop();
                decoded.filtered += 1;
            } else if record.damage.is_none() && !Compression::can_read(message.sys_flag) {
                decoded.next = message.queue_offset;
                decoded.records.pop();
                break;
            }
            if is_unbounded {
                // Nobody can tell from the bytes where this record ends, but the broker's index can.
                decoded.next = floor;
                break;
            }
        }
        decoded.records.shrink_to_fit();
        decoded
    }

    /// How many messages the broker sent for the offsets up to `next`.
    pub(crate) fn count(&self) -> usize {
        self.records.len() + self.filtered
    }

    /// The memory that the records keep in use.
    pub(crate) fn bytes(&self) -> usize {
        BATCH_OVERHEAD + self.payload_bytes + self.records.capacity() * RECORD_OVERHEAD
    }

    pub(crate) fn is_compressed(&self) -> bool {
        self.records.iter().any(|record| record.damage.is_none() && record.message.is_compressed())
    }

    /// Decompresses bodies until they amount to `max_bytes`, and cuts the answer there.
    pub(crate) fn decompress(&mut self, max_bytes: usize) {
        let mut decompressor = Decompressor::new(Frame::MAX_BYTES, max_bytes.max(1));
        for index in 0..self.records.len() {
            let record = &mut self.records[index];
            if record.damage.is_some() || !record.message.is_compressed() {
                continue;
            }
            if decompressor.is_spent() {
                self.next = record.message.queue_offset;
                self.records.truncate(index);
                self.records.shrink_to_fit();
                return;
            }
            match decompressor.decompress(record.message.clone()) {
                Ok(plain) => {
                    self.payload_bytes += plain.body.len();
                    record.message = plain;
                }
                Err(damaged) => record.damage = Some(damage(&damaged)),
            }
        }
    }
}

impl Record {
    pub(crate) fn intact(message: StoredMessage) -> Self {
        let is_addressable = message.batch_index.is_none();
        Self { message, key: NO_KEY, damage: None, is_addressable }
    }

    /// A record of another queue, which a broken index has listed in this one.
    fn misplaced(message: StoredMessage) -> Self {
        let text = format!(
            "the broker gave a record of queue {} of topic {:?} for it",
            message.queue_id, &*message.topic
        );
        let damage = Some(Box::new(Error::new(ErrorKind::BrokenResponse, text)));
        Self { damage, ..Self::intact(message) }
    }

    /// A record whose fields cannot be found is kept as a message with its raw bytes as the body.
    fn damaged(damaged: DamagedRecord) -> Self {
        let damage = Some(damage(&damaged));
        if let Some(message) = damaged.salvaged {
            return Self { damage, ..Self::intact(*message) };
        }
        let mut message = StoredMessage::new("", damaged.raw);
        message.queue_offset = damaged.queue_offset.unwrap_or(-1);
        Self { message, key: NO_KEY, damage, is_addressable: false }
    }

    pub(crate) fn find_key(&mut self, order: &Order) {
        // The user's function must not see a body that is broken or still compressed.
        if self.damage.is_some() && matches!(order, Order::Custom(_)) {
            return;
        }
        match shielded(|| order.key(&self.message)) {
            Some(key) => self.key = key,
            None => {
                let text = "the function that was given to Order::by_key panicked";
                self.damage = Some(Box::new(Error::new(ErrorKind::Invalid, text)));
            }
        }
    }
}

/// Asked for the very first record of its log after that has expired, a 4.9 broker sends as many
/// bytes from the start of its oldest file. They are another message, or a part of one.
fn is_stand_in(found: &Result<StoredMessage, DamagedRecord>, source: Source) -> bool {
    match found {
        Ok(message) => !source.holds(message),
        Err(damaged) => {
            damaged.salvaged.is_none()
                && damaged.commit_log_offset.is_some_and(|at| at > 0)
                && damaged.queue_offset != Some(0)
        }
    }
}

fn damage(damaged: &DamagedRecord) -> Box<Error> {
    // The record itself would keep its bytes alive for as long as anyone keeps the error.
    let cause = rktmq_protocol::DecodeError::from(damaged.clone());
    Box::new(Error::new(ErrorKind::BrokenResponse, &cause).with_source(cause))
}

#[cfg(test)]
mod tests {
    use rktmq_protocol::header::PullResponse;

    use super::*;

    fn record(offset: i64, change: impl FnOnce(&mut StoredMessage)) -> Vec<u8> {
        let mut message = StoredMessage::new("t", "body");
        message.queue_offset = offset;
        change(&mut message);
        let mut bytes = Vec::new();
        message.encode(&mut bytes);
        bytes
    }

    fn plain(offset: i64) -> Vec<u8> {
        record(offset, |_| {})
    }

    fn split(records: &[Vec<u8>], offsets: Range<i64>) -> Decoded {
        let source = Source::new("t", 0, &PullResponse::default());
        Decoded::split(records.concat().into(), offsets, source, &Filter::all())
    }

    /// Each record's offset, and whether it is intact.
    fn found(decoded: &Decoded) -> Vec<(i64, bool)> {
        decoded.records.iter().map(|one| (one.message.queue_offset, one.damage.is_none())).collect()
    }

    #[test]
    fn a_bad_checksum_or_compression_hides_no_neighbour() {
        let mut bad_checksum = plain(1);
        bad_checksum[88] ^= 1;
        let not_zlib = record(2, |message| message.sys_flag = Compression::Zlib.sys_flag());
        let mut decoded = split(&[plain(0), bad_checksum, not_zlib, plain(3)], 0..4);
        decoded.decompress(1 << 20);
        assert_eq!(found(&decoded), [(0, true), (1, false), (2, false), (3, true)]);
        assert_eq!(decoded.next, 4);
    }

    #[test]
    fn after_an_unreadable_record_the_rest_is_pulled_again() {
        let garbage = vec![7; 200];
        let before = split(&[plain(0), garbage.clone(), plain(2)], 0..3);
        assert_eq!((found(&before), before.next), (vec![(0, true)], 1));
        let at = split(&[garbage.clone(), plain(2)], 1..3);
        assert_eq!((found(&at), at.next), (vec![(1, false)], 2));
        assert_eq!(at.records[0].message.body, garbage);
    }

    #[test]
    fn a_record_with_an_impossible_offset_takes_the_expected_one() {
        let decoded = split(&[plain(5), plain(900), plain(-3)], 5..8);
        assert_eq!(found(&decoded), [(5, true), (6, true), (7, true)]);
    }

    #[test]
    fn a_record_of_another_queue_is_never_intact() {
        let foreign = |offset| {
            record(offset, |message| {
                message.topic = "other".into();
                message.commit_log_offset = 1 << 20;
            })
        };
        assert_eq!(found(&split(&[plain(5), foreign(6)], 5..7)), [(5, true), (6, false)]);
        for stand_in in [foreign(7), foreign(7)[..95].to_vec()] {
            let decoded = split(&[stand_in], 0..800);
            assert_eq!((found(&decoded), decoded.expired_to, decoded.next), (vec![], 1, 1));
        }
    }

    #[test]
    fn decompression_stops_at_its_limit_and_says_where() {
        let packed = |offset| {
            record(offset, |message| {
                message.body = Compression::Zlib.compress(&[0; 100_000]).unwrap();
                message.sys_flag = Compression::Zlib.sys_flag();
            })
        };
        let mut decoded = split(&[packed(0), packed(1), packed(2), packed(3)], 0..4);
        decoded.decompress(150_000);
        assert_eq!((found(&decoded), decoded.next), (vec![(0, true), (1, true)], 2));
        assert!(decoded.bytes() > 200_000);
    }
}
