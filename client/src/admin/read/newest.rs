//! Finds where the newest messages of a topic begin in each of its queues.
//!
//! The queues are merged backwards by store time until enough messages have been counted. Only
//! their offsets are kept, so any number fits in memory, and a scan then reads them forwards.

use std::collections::BinaryHeap;
use std::ops::Range;
use std::sync::Arc;

use rktmq_protocol::Queue;

use super::cursor::{Cursor, MAX_PULLS, Source};
use crate::error::Error;
use crate::link::tasks::concurrently;

const MAX_WINDOW: i64 = 4096;

/// One queue, read backwards a window at a time.
struct Tail<'a> {
    source: &'a Arc<Source>,
    queue: &'a Queue,
    unread: Range<i64>,
    window: i64,
    /// The store time and the offset of each message that has been read and not counted.
    waiting: Vec<(i64, i64)>,
    failure: Option<Error>,
}

impl Tail<'_> {
    /// The store time of the newest message that has not been counted.
    async fn next_time(&mut self) -> Option<i64> {
        while self.waiting.is_empty() && !self.unread.is_empty() && self.failure.is_none() {
            let Range { start, end } = self.unread;
            let window = start.max(end - self.window)..end;
            (self.unread.end, self.window) = (window.start, MAX_WINDOW.min(2 * self.window));
            let mut cursor = Cursor::new(self.source, self.queue.clone(), window, MAX_PULLS);
            match cursor.collect(|found| Some((found.store_timestamp, found.queue_offset))).await {
                Ok(waiting) => self.waiting = waiting,
                Err(error) => self.failure = Some(error),
            }
        }
        self.waiting.last().map(|(time, _)| *time)
    }
}

/// Narrows the ranges to the newest `count` messages among them. Returns the queues that failed
/// on the way, whose older messages could not be counted.
pub(super) async fn keep_newest(
    source: &Arc<Source>,
    ranges: &mut [(Queue, Range<i64>)],
    count: u64,
) -> Vec<(Queue, Error)> {
    let window = count.div_ceil(ranges.len().max(1) as u64).min(MAX_WINDOW as u64) as i64;
    let mut tails: Vec<Tail<'_>> = Vec::new();
    for (queue, offsets) in ranges.iter_mut() {
        let unread = if count == 0 { 0..0 } else { offsets.clone() };
        tails.push(Tail { source, queue, unread, window, waiting: Vec::new(), failure: None });
    }
    let times = concurrently(tails.iter_mut().map(Tail::next_time).collect()).await;
    let mut heads: BinaryHeap<(i64, usize)> =
        times.into_iter().zip(0..).filter_map(|(time, index)| Some((time?, index))).collect();

    let mut starts: Vec<Option<i64>> = vec![None; tails.len()];
    for left in (0..count).rev() {
        let Some((_, index)) = heads.pop() else { break };
        starts[index] = tails[index].waiting.pop().map(|(_, offset)| offset);
        if left > 0 {
            heads.extend(tails[index].next_time().await.map(|time| (time, index)));
        }
    }
    let failures: Vec<(Queue, Error)> =
        tails.into_iter().filter_map(|tail| Some((tail.queue.clone(), tail.failure?))).collect();
    for ((_, offsets), start) in ranges.iter_mut().zip(starts) {
        offsets.start = start.unwrap_or(offsets.end);
    }
    failures
}
