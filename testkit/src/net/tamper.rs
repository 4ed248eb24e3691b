//! Changes to the records in a pull's answer, for staging faults.

use std::ops::Range;

use rktmq_protocol::Frame;

use crate::state::break_crc;

/// Where a record keeps its queue offset.
const QUEUE_OFFSET: Range<usize> = 20..28;

pub(crate) fn damage_record(mut answer: Frame, index: usize) -> Frame {
    if let Some(start) = record_start(&answer.body, index) {
        let mut body = answer.body.to_vec();
        break_crc(&mut body[start..]);
        answer.body = body.into();
    }
    answer
}

/// Ends the answer after `count` records, as a broker does that has reached one of its limits.
pub(crate) fn keep_records(mut answer: Frame, count: usize) -> Frame {
    if let Some(start) = record_start(&answer.body, count) {
        let next = answer.body[start..][QUEUE_OFFSET].try_into().expect("the range has 8 bytes");
        answer.fields.set("nextBeginOffset", &i64::from_be_bytes(next).to_string());
        answer.body.truncate(start);
    }
    answer
}

/// `None` if there are not that many records, or if the body holds something else.
fn record_start(records: &[u8], index: usize) -> Option<usize> {
    let size_at = |start: usize| {
        let size = u32::from_be_bytes(*records.get(start..)?.first_chunk()?) as usize;
        (QUEUE_OFFSET.end..=records.len() - start).contains(&size).then_some(size)
    };
    let mut start = 0;
    for _ in 0..index {
        start += size_at(start)?;
    }
    size_at(start).map(|_| start)
}
