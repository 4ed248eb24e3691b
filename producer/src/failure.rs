//! Makes sure that somebody hears of every failure.
//!
//! A [`Failure`] is shared by the message's `Delivery` and by each flush that waits for the
//! message. Whoever passes it on to a caller marks it as heard. If the last of them lets go of it
//! unheard, it is added to the producer's [`Unreported`] count, which the next flush or close takes.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};

use rktmq_client::Error;

use crate::error::{Outcome, Undelivered};
use crate::lock;

/// The failures that nobody has heard of.
#[derive(Clone, Default)]
pub(crate) struct Unreported(Arc<Mutex<Option<Undelivered>>>);

impl Unreported {
    /// What a flush returns: the failures that it waited for, and those that nobody has heard of.
    pub(crate) fn report(&self, waited_for: Vec<Arc<Failure>>) -> Result<(), Undelivered> {
        // Marked first, so that none of them can also turn up in the count.
        for failure in &waited_for {
            failure.mark_heard();
        }
        let mut report: Option<Undelivered> = lock(&self.0).take();
        for failure in &waited_for {
            failure.add_to(&mut report);
        }
        report.map_or(Ok(()), Err)
    }
}

/// The failure of one message, or of one explicit batch.
pub(crate) struct Failure {
    cause: Error,
    outcome: Outcome,
    messages: usize,
    heard: AtomicBool,
    unreported: Unreported,
}

impl Failure {
    pub(crate) fn new(
        cause: Error,
        outcome: Outcome,
        messages: usize,
        to: &Unreported,
    ) -> Arc<Self> {
        let (heard, unreported) = (AtomicBool::new(false), to.clone());
        Arc::new(Self { cause, outcome, messages, heard, unreported })
    }

    pub(crate) fn mark_heard(&self) {
        self.heard.store(true, Ordering::Relaxed);
    }

    fn add_to(&self, report: &mut Option<Undelivered>) {
        let new =
            || Undelivered { not_stored: 0, maybe_stored: 0, first_cause: self.cause.clone() };
        let report = report.get_or_insert_with(new);
        match self.outcome {
            Outcome::NotStored => report.not_stored += self.messages,
            Outcome::MaybeStored => report.maybe_stored += self.messages,
        }
    }
}

impl Drop for Failure {
    fn drop(&mut self) {
        if *self.heard.get_mut() {
            return;
        }
        let is_first: bool = {
            let mut report = lock(&self.unreported.0);
            let is_first = report.is_none();
            self.add_to(&mut report);
            is_first
        };
        if is_first {
            tracing::warn!(error = %self.cause, "a message failed, and nobody waits for its result");
        }
    }
}

#[cfg(test)]
mod tests {
    use rktmq_client::ErrorKind;

    use super::*;

    #[test]
    fn a_failure_is_counted_once_whichever_holder_lets_go_last() {
        let unreported = Unreported::default();
        let fail =
            || Failure::new(Error::new(ErrorKind::Busy, ""), Outcome::NotStored, 1, &unreported);
        let count =
            |waited_for| unreported.report(waited_for).err().map_or(0, |all| all.not_stored);

        let (delivery, read) = (fail(), fail());
        let cancelled_flush = delivery.clone();
        read.mark_heard();
        drop((cancelled_flush, read));
        assert_eq!(count(vec![]), 0);
        drop(delivery);
        assert_eq!([count(vec![]), count(vec![])], [1, 0]);

        let delivery = fail();
        assert_eq!(count(vec![delivery.clone()]), 1);
        drop(delivery);
        assert_eq!(count(vec![]), 0);
    }
}
