//! What was offered and what came of it, kept apart from the producer's own accounts.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt::Write;
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::Duration;

use rktmq_producer::{ErrorKind, Interceptor, Message, Outcome, Receipt, Sent, Undelivered};
use tokio::time::Instant;

use super::Limits;

#[derive(Clone)]
pub(super) struct Book(Arc<Mutex<Pages>>);

pub(super) struct Pages {
    pub(super) limits: Limits,
    /// By the number that each message carries as its flag, less one.
    pub(super) entries: Vec<Entry>,
    /// The kinds of fault, send and outcome that occurred.
    pub(super) seen: BTreeSet<String>,
    /// The accepted messages without a result, with their bodies' sizes.
    open: BTreeMap<usize, usize>,
    start: Instant,
    steps: u64,
}

#[derive(Debug)]
pub(super) struct Entry {
    pub(super) message: Message,
    /// When `enqueue` returned. The other ways to send do not show their admission.
    pub(super) accepted: Option<Moment>,
    /// Its `enqueue` was dropped before it returned.
    pub(super) withdrawn: bool,
    pub(super) results: Vec<Told>,
}

/// `step` orders what happens at one time.
#[derive(Clone, Copy, Debug)]
pub(super) struct Moment {
    pub(super) time: Duration,
    pub(super) step: u64,
}

#[derive(Debug)]
pub(super) struct Told {
    pub(super) at: Moment,
    pub(super) id: String,
    pub(super) result: Result<Option<Receipt>, (ErrorKind, Outcome)>,
}

impl Book {
    pub(super) fn new(limits: Limits) -> Self {
        let (entries, seen, open) = Default::default();
        Self(Arc::new(Mutex::new(Pages {
            limits,
            entries,
            seen,
            open,
            start: Instant::now(),
            steps: 0,
        })))
    }

    pub(super) fn lock(&self) -> MutexGuard<'_, Pages> {
        self.0.lock().unwrap_or_else(|poisoned| poisoned.into_inner())
    }

    pub(super) fn saw(&self, kind: &str) {
        self.lock().seen.insert(kind.into());
    }

    /// Numbers a message.
    pub(super) fn offer(&self, message: Message) -> (usize, Message) {
        let entries = &mut self.lock().entries;
        let message = message.flag(entries.len() as i32 + 1);
        let (accepted, withdrawn, results) = Default::default();
        entries.push(Entry { message: message.clone(), accepted, withdrawn, results });
        (entries.len() - 1, message)
    }

    pub(super) fn accept(&self, number: usize) {
        let mut pages = self.lock();
        pages.entries[number].accepted = Some(pages.now());
        let size = pages.entries[number].message.body().len();
        pages.open.insert(number, size);
        let (count, bytes, limits) =
            (pages.open.len(), pages.open.values().sum::<usize>(), pages.limits);
        assert!(
            count <= limits.max_messages && bytes <= limits.max_bytes,
            "memory: {count} messages of {bytes} bytes are held under {limits:?}"
        );
    }

    pub(super) fn open(&self) -> Vec<usize> {
        self.lock().open.keys().copied().collect()
    }

    /// The caller must hear what the interceptor heard.
    pub(super) fn check_heard(&self, number: usize, heard: Result<&str, (&str, Outcome)>) {
        let entry = &self.lock().entries[number];
        let told = entry.results.first().map(|told| match &told.result {
            Ok(_) => Ok(&*told.id),
            Err((_, outcome)) => Err((&*told.id, *outcome)),
        });
        assert_eq!(told, Some(heard), "one result: the caller heard another for {entry:?}");
    }

    /// A flush or a close waits for what was `open` when it began, and reports those that failed.
    pub(super) fn check_report(&self, open: &[usize], report: Result<(), Undelivered>) {
        let pages = self.lock();
        let mut failed = 0;
        for entry in open.iter().map(|&number| &pages.entries[number]) {
            let told = entry.results.first();
            let told = told.unwrap_or_else(|| panic!("flush: it did not wait for {entry:?}"));
            failed += usize::from(told.result.is_err());
        }
        let reported = report.map_or_else(|r| r.not_stored + r.maybe_stored, |()| 0);
        assert!(reported >= failed, "flush: it reported {reported} of {failed} failures");
    }

    /// Everything but the ids, which are random.
    pub(super) fn transcript(&self) -> String {
        let mut text = String::new();
        for Entry { message, accepted, results, .. } in &self.lock().entries {
            write!(text, "{} {message:?} {accepted:?}", message.user_flag()).unwrap();
            for Told { at, result, .. } in results {
                let place =
                    |receipt: &Receipt| (receipt.queue().to_string(), receipt.queue_offset());
                let result = result.as_ref().map(|receipt| receipt.as_ref().map(place));
                write!(text, " -> {result:?} {at:?}").unwrap();
            }
            text.push('\n');
        }
        text
    }
}

impl Pages {
    fn now(&mut self) -> Moment {
        self.steps += 1;
        Moment { time: self.start.elapsed(), step: self.steps }
    }
}

/// Only takes notes: the producer would swallow a failed assertion here.
impl Interceptor for Book {
    fn after_send(&self, sent: &Sent<'_>) {
        let Some(number) = (sent.message.user_flag() as usize).checked_sub(1) else { return };
        let mut pages = self.lock();
        let result = match sent.result {
            Ok(receipt) => Ok(receipt.cloned()),
            Err((cause, outcome)) => Err((cause.kind(), outcome)),
        };
        let told = Told { at: pages.now(), id: sent.id.to_string(), result };
        pages.entries[number].results.push(told);
        pages.open.remove(&number);
    }
}
