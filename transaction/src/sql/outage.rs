//! Logs a failure that lasts as two lines: one for its start, and one for its end.

use std::fmt::Display;

use tokio::time::Instant;

#[derive(Default)]
pub(crate) struct Outage {
    since: Option<Instant>,
    failures: u64,
}

impl Outage {
    /// `work` completes the words "the relay cannot".
    pub(crate) fn failed(&mut self, work: impl Display, error: impl Display) {
        self.failures += 1;
        if self.since.is_none() {
            self.since = Some(Instant::now());
            tracing::warn!(%error, "the relay cannot {work}, and keeps trying");
        }
    }

    pub(crate) fn succeeded(&mut self, work: impl Display) {
        let Self { since, failures } = std::mem::take(self);
        if let Some(since) = since {
            let seconds = since.elapsed().as_secs();
            tracing::info!(failures, seconds, "the relay can {work} again");
        }
    }

    /// Passes on the result's value, if it has one.
    pub(crate) fn watch<T>(&mut self, work: &str, result: sqlx::Result<T>) -> Option<T> {
        match &result {
            Ok(_) => self.succeeded(work),
            Err(error) => self.failed(work, error),
        }
        result.ok()
    }
}
