//! Finding a time in a queue.

use std::ops::Range;

use rktmq_protocol::Records;
use rktmq_protocol::header::PullResponse;

use crate::error::Error;

/// The first of these offsets whose message was stored after `time`, or else their end.
pub async fn first_stored_after<F: Future<Output = Result<(PullResponse, Records), Error>>>(
    offsets: Range<i64>,
    time: i64,
    peek: impl Fn(i64) -> F,
) -> Result<i64, Error> {
    crate::link::first_late(offsets, |message| message.store_timestamp > time, peek).await
}
