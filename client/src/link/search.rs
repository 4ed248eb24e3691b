//! Finding a point in a queue.

use std::ops::Range;

use rktmq_protocol::header::PullResponse;
use rktmq_protocol::{Records, StoredMessage};

use crate::error::Error;

/// The first of these offsets whose message `is_late`, or else their end. Every message after a
/// late one must be late too. `peek` pulls the one record at an offset.
///
/// This is a binary search by pulls. A 4.9 broker's own search finds any message near a time, on
/// either side of it.
pub async fn first_late<F: Future<Output = Result<(PullResponse, Records), Error>>>(
    offsets: Range<i64>,
    is_late: impl Fn(&StoredMessage) -> bool,
    peek: impl Fn(i64) -> F,
) -> Result<i64, Error> {
    let Range { start: mut low, end: mut high } = offsets;
    while low < high {
        let middle = low + (high - low) / 2;
        let (header, mut records) = peek(middle).await?;
        let is_early = match records.next() {
            Some(Ok(message)) => !is_late(&message),
            // When in doubt, start earlier.
            Some(Err(damaged)) => damaged.salvaged.is_some_and(|message| !is_late(&message)),
            None => middle < header.min_offset,
        };
        if is_early { low = middle + 1 } else { high = middle }
    }
    Ok(low)
}
