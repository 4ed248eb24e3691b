//! What was offered and what came of it, kept apart from the producer's own accounts.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt::Write;
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::Duration;

use rktmq_producer::{ErrorKind, Interceptor, Message, Outcome, Receipt, Sent, Undelivered};
use tokio::time::Instant;

use super::Settings;

#[derive(Clone)]
pub(super) struct Book(Arc<Mutex<Pages>>);

pub(super) struct Pages {
    pub(super) settings: Settings,
    /// By the number that each message carries as its flag, less one.
    pub(super) entries: Vec<Entry>,
    /// The kinds of fault, send and outcome that occurred.
    pub(super) seen: BTreeSet<String>,
    pub(super) resumes: Vec<Resume>,
    /// The flushes and closes that ran to their end.
    pub(super) flushes: Vec<Flush>,
    /// When a broker gave an answer that splits a batch or has a message sent again at once.
    pub(super) repeats: Vec<Moment>,
    /// When a server got a probe, or a send that it would fail.
    pub(super) answers: Vec<Moment>,
    /// When the first close began.
    pub(super) closed_at: Option<Moment>,
    /// The accepted messages without a result, with their bodies' sizes.
    open: BTreeMap<usize, usize>,
    start: Instant,
    steps: u64,
}

#[derive(Debug)]
pub(super) struct Entry {
    pub(super) message: Message,
    /// Whether its call waits for the result, as all but `enqueue` do.
    pub(super) is_awaited: bool,
    pub(super) offered: Moment,
    /// When `enqueue` returned. The other ways to send do not show their admission.
    pub(super) accepted: Option<Moment>,
    /// Its `enqueue` was dropped before it returned.
    pub(super) withdrawn: bool,
    /// When its delivery, or its awaited call, was dropped without a result being read.
    pub(super) abandoned: Option<Moment>,
    /// When the caller read its result.
    pub(super) heard: Option<Moment>,
    pub(super) results: Vec<Told>,
}

pub(super) struct Resume {
    pub(super) at: Moment,
    /// The topic and the key; `None` for all.
    pub(super) of: Option<(String, String)>,
}

pub(super) struct Flush {
    pub(super) began: Moment,
    pub(super) ended: Moment,
    /// `None` for the close of the client, which ends the producer at a moment of its own and
    /// leaves the report to the next flush or close.
    pub(super) reported: Option<usize>,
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
    pub(super) fn new(settings: Settings) -> Self {
        let (entries, seen, resumes, flushes, repeats, answers, closed_at, open) =
            Default::default();
        Self(Arc::new(Mutex::new(Pages {
            settings,
            entries,
            seen,
            resumes,
            flushes,
            repeats,
            answers,
            closed_at,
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

    pub(super) fn settings(&self) -> Settings {
        self.lock().settings
    }

    /// Numbers a message.
    pub(super) fn offer(&self, message: Message, is_awaited: bool) -> (usize, Message) {
        let mut pages = self.lock();
        let (number, offered) = (pages.entries.len(), pages.now());
        let message = message.flag(number as i32 + 1);
        pages.entries.push(Entry {
            message: message.clone(),
            is_awaited,
            offered,
            accepted: None,
            withdrawn: false,
            abandoned: None,
            heard: None,
            results: Vec::new(),
        });
        (number, message)
    }

    pub(super) fn note_repeat(&self) {
        let mut pages = self.lock();
        let now = pages.now();
        pages.repeats.push(now);
    }

    pub(super) fn note_answer(&self) {
        let mut pages = self.lock();
        let now = pages.now();
        pages.answers.push(now);
    }

    pub(super) fn abandon(&self, number: usize) {
        let mut pages = self.lock();
        pages.entries[number].abandoned = Some(pages.now());
    }

    pub(super) fn resume(&self, of: Option<(String, String)>) {
        let mut pages = self.lock();
        let at = pages.now();
        pages.resumes.push(Resume { at, of });
    }

    pub(super) fn accept(&self, number: usize) {
        let mut pages = self.lock();
        pages.entries[number].accepted = Some(pages.now());
        let size = pages.entries[number].message.body().len();
        pages.open.insert(number, size);
        let (count, bytes, settings) =
            (pages.open.len(), pages.open.values().sum::<usize>(), pages.settings);
        assert!(
            count <= settings.max_messages && bytes <= settings.max_bytes,
            "memory: {count} messages of {bytes} bytes are held under {settings:?}"
        );
    }

    pub(super) fn has_open_messages(&self) -> bool {
        !self.lock().open.is_empty()
    }

    /// The caller must hear what the interceptor heard.
    pub(super) fn check_heard(&self, number: usize, heard: Result<&str, (&str, Outcome)>) {
        let mut pages = self.lock();
        pages.entries[number].heard = Some(pages.now());
        let entry = &pages.entries[number];
        let told = entry.results.first().map(|told| match &told.result {
            Ok(_) => Ok(&*told.id),
            Err((_, outcome)) => Err((&*told.id, *outcome)),
        });
        assert_eq!(told, Some(heard), "one result: the caller heard another for {entry:?}");
    }

    pub(super) fn begin_flush(&self) -> Moment {
        self.lock().now()
    }

    pub(super) fn begin_close(&self) -> Moment {
        let now = self.begin_flush();
        self.lock().closed_at.get_or_insert(now);
        now
    }

    pub(super) fn end_flush(&self, began: Moment, report: Option<Result<(), Undelivered>>) {
        let mut pages = self.lock();
        let count = |report: Undelivered| report.not_stored + report.maybe_stored;
        let reported = report.map(|report| report.map_or_else(count, |()| 0));
        let ended = pages.now();
        pages.flushes.push(Flush { began, ended, reported });
    }

    /// Everything but the ids, which are random.
    pub(super) fn transcript(&self) -> String {
        let (pages, mut text) = (self.lock(), String::new());
        for Entry { message, accepted, results, .. } in &pages.entries {
            write!(text, "{} {message:?} {accepted:?}", message.user_flag()).unwrap();
            for Told { at, result, .. } in results {
                let place =
                    |receipt: &Receipt| (receipt.queue().to_string(), receipt.queue_offset());
                let result = result.as_ref().map(|receipt| receipt.as_ref().map(place));
                write!(text, " -> {result:?} {at:?}").unwrap();
            }
            text.push('\n');
        }
        for Resume { at, of } in &pages.resumes {
            writeln!(text, "resume of {of:?} {at:?}").unwrap();
        }
        for Flush { began, ended, reported } in &pages.flushes {
            writeln!(text, "flush from {began:?} to {ended:?} reported {reported:?}").unwrap();
        }
        text
    }
}

impl Entry {
    /// When it failed, and why.
    pub(super) fn failure(&self) -> Option<(Moment, ErrorKind)> {
        let told = self.results.first()?;
        Some((told.at, told.result.as_ref().err()?.0))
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
