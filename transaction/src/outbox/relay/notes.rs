//! Results that are not in the table yet. They stay here until a statement has succeeded.

use std::time::Duration;

use rktmq_producer::{Error, ErrorKind};
use sqlx::Result;
use tokio::time::Instant;

use super::Term;
use super::store::{Change, Failure, Head, MAX_ROWS, Version};
use super::tail::FENCE;
use crate::sql::Place;

/// Under load, this gathers many acknowledgements for one statement.
const GATHERING_TIME: Duration = Duration::from_millis(50);
/// Refusals are logged as one line in this time.
const REPORT_INTERVAL: Duration = Duration::from_secs(10);

#[derive(Default)]
pub(super) struct Notes {
    sent: Vec<(Version, Place)>,
    failed: Vec<Failure>,
    discarded: Vec<Version>,
    /// When the first of the batches in `sent` started.
    first_start: Option<Instant>,
    due_at: Option<Instant>,
    /// The messages that were refused for the first time since the last line in the log.
    refusals: u64,
    reported_at: Option<Instant>,
}

impl Notes {
    pub(super) fn due_at(&self) -> Option<Instant> {
        self.due_at
    }

    pub(super) fn sent(&mut self, head: Head, place: Place, started: Instant, now: Instant) {
        self.sent.push((head.version(), place));
        self.first_start = Some(self.first_start.map_or(started, |first| first.min(started)));
        // Other rows may wait for a failed one.
        let is_urgent = head.is_retry || self.sent.len() >= MAX_ROWS / 2;
        self.write_by(if is_urgent { now } else { now + GATHERING_TIME });
    }

    /// No refusal is final: an operator can create a topic, grant a permission or raise a limit.
    pub(super) fn failed(&mut self, head: Head, error: &Error) {
        use ErrorKind::{Denied, Illegal, Intercepted, Invalid, TopicNotFound, Unsupported};
        let longest = match error.kind() {
            Invalid | Illegal | Unsupported | Intercepted | Denied | TopicNotFound => 60,
            _ => 4,
        };
        let pause = Duration::from_secs((1 << head.failures.clamp(0, 6)).min(longest));
        self.failed.push(Failure { head, error: error.to_string(), pause });
        self.write_by(Instant::now());
    }

    /// A failure that is the message's own.
    pub(super) fn refused(&mut self, head: Head, error: &Error) {
        self.failed(head, error);
        self.refusals += u64::from(!head.is_retry);
        if self.refusals > 0 && self.reported_at.is_none_or(|at| at.elapsed() >= REPORT_INTERVAL) {
            let count = std::mem::take(&mut self.refusals);
            tracing::warn!(count, %error, "messages were refused; `rktmq outbox failed` lists them");
            self.reported_at = Some(Instant::now());
        }
    }

    pub(super) fn discarded(&mut self, head: Head) {
        self.discarded.push(head.version());
        self.write_by(Instant::now());
    }

    fn write_by(&mut self, time: Instant) {
        self.due_at = Some(self.due_at.map_or(time, |due| due.min(time)));
    }

    /// Returns the numbers of the rows.
    pub(super) async fn write(&mut self, term: &Term) -> Result<Vec<i64>> {
        term.change(Change::Failed(&self.failed)).await?;
        term.change(Change::Discarded(&self.discarded)).await?;
        for rows in self.sent.chunks(MAX_ROWS) {
            let is_run = self.first_start.is_some_and(|start| start.elapsed() < FENCE);
            term.change(Change::Sent { rows, is_run }).await?;
        }

        self.first_start = None;
        self.due_at = None;
        let sent = self.sent.drain(..).map(|(row, _)| row.seq);
        let failed = self.failed.drain(..).map(|failure| failure.head.seq);
        Ok(sent.chain(failed).chain(self.discarded.drain(..).map(|row| row.seq)).collect())
    }
}
