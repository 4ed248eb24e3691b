//! Failures that no caller has looked at, kept for the next flush or the close.

use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use crate::{SendError, Undelivered};

#[derive(Clone, Debug, Default)]
pub(crate) struct Unreported(Arc<Mutex<Option<Undelivered>>>);

impl Unreported {
    pub(crate) fn lock(&self) -> MutexGuard<'_, Option<Undelivered>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

/// A failure on its way to the caller. Dropped there unread, it reports itself.
#[derive(Debug)]
pub(crate) struct Unread {
    error: Option<SendError>,
    /// `None` if a flush or the close has counted it already.
    report_to: Option<Unreported>,
}

impl Unread {
    pub(crate) fn new(error: SendError, report_to: Option<Unreported>) -> Self {
        Self { error: Some(error), report_to }
    }

    pub(crate) fn read(mut self) -> SendError {
        self.error.take().expect("only reading takes the error")
    }
}

impl Drop for Unread {
    fn drop(&mut self) {
        let (Some(error), Some(report_to)) = (&self.error, &self.report_to) else { return };
        if report_to.lock().is_none() {
            tracing::warn!(%error, "a message failed, and nobody waits for its result");
        }
        Undelivered::count(
            &mut report_to.lock(),
            error.cause(),
            error.outcome(),
            error.ids().len(),
        );
    }
}
