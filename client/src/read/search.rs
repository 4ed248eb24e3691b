//! Finding a time in a queue.

use std::ops::Range;

use rktmq_protocol::Records;
use rktmq_protocol::header::PullResponse;

use crate::error::Error;

/// The first of these offsets whose message was stored after `time`, or else their end. `peek`
/// pulls the one record at an offset.
///
/// This is a binary search by pulls. A 4.9 broker's own search finds any message near the time,
/// on either side of it.
pub async fn first_stored_after<F: Future<Output = Result<(PullResponse, Records), Error>>>(
    offsets: Range<i64>,
    time: i64,
    peek: impl Fn(i64) -> F,
) -> Result<i64, Error> {
    let Range { start: mut low, end: mut high } = offsets;
    while low < high {
        let middle = low + (high - low) / 2;
        let (header, mut records) = peek(middle).await?;
        let is_older = match records.next() {
            Some(Ok(message)) => message.store_timestamp <= time,
            // When in doubt, start earlier.
            Some(Err(damaged)) => damaged.salvaged.is_some_and(|it| it.store_timestamp <= time),
            None => middle < header.min_offset,
        };
        if is_older { low = middle + 1 } else { high = middle }
    }
    Ok(low)
}
