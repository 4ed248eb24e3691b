//! What `send` prints: a result for each row, and a summary.

use std::fmt;
use std::io;
use std::ops::RangeInclusive;
use std::pin::pin;
use std::sync::Arc;
use std::time::Instant;

use anyhow::{Error, Result};
use futures_util::FutureExt;
use indicatif::ProgressBar;
use rktmq_producer::{Durability, ErrorKind, Outcome, Receipt, SendError};
use serde::Serialize;
use tokio::sync::Notify;
use tokio::task::unconstrained;

use crate::output::{Output, note};

/// How many runs of failed lines the summary names.
const MAX_RUNS: usize = 20;
/// How many results are printed together at most.
const MAX_UNPRINTED: usize = 256;
const HELD_BACK: &str = "an earlier line with its order key failed; send both again, in order";

#[derive(Serialize)]
struct LineResult {
    line: u64,
    #[serde(flatten)]
    status: Status,
}

#[derive(Serialize)]
#[serde(tag = "status", rename_all = "snake_case")]
enum Status {
    Stored { id: String, durability: &'static str, broker: String, queue: u32, offset: i64 },
    NotStored { id: Option<String>, error: String },
    MaybeStored { id: String, error: String },
}

impl fmt::Display for LineResult {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "line {}: ", self.line)?;
        match &self.status {
            Status::Stored { id, durability, broker, queue, offset } => {
                write!(f, "stored {broker}/{queue}@{offset} {id}")?;
                if *durability == "ok" { Ok(()) } else { write!(f, " ({durability})") }
            }
            Status::NotStored { error, .. } => write!(f, "not stored: {error}"),
            Status::MaybeStored { id, error } => write!(f, "maybe stored as {id}: {error}"),
        }
    }
}

pub(super) struct Report {
    output: Output,
    bar: ProgressBar,
    quiet: bool,
    unprinted: Vec<LineResult>,
    /// Why standard output takes no more.
    output_error: Option<io::Error>,
    /// Told of that, since an endless input would otherwise go on unseen.
    stop: Arc<Notify>,
    started: Instant,
    last_line: u64,
    stored: u64,
    weakly_stored: u64,
    not_stored: LineSet,
    maybe_stored: LineSet,
}

impl Report {
    pub(super) fn new(output: Output, bar: ProgressBar, quiet: bool, stop: Arc<Notify>) -> Self {
        Self {
            output,
            bar,
            quiet,
            unprinted: Vec::new(),
            output_error: None,
            stop,
            started: Instant::now(),
            last_line: 0,
            stored: 0,
            weakly_stored: 0,
            not_stored: LineSet::default(),
            maybe_stored: LineSet::default(),
        }
    }

    /// Awaits `future`. Results are printed before any wait, and together when there is none.
    pub(super) async fn wait_for<T>(&mut self, future: impl Future<Output = T>) -> T {
        let mut future = pin!(unconstrained(future));
        if let Some(ready) = future.as_mut().now_or_never() {
            return ready;
        }
        self.print();
        future.await
    }

    pub(super) fn sent(&mut self, line: u64, result: &Result<Receipt, SendError>) {
        let status = match result {
            Ok(receipt) => {
                self.weakly_stored += u64::from(receipt.durability() != Durability::Ok);
                Status::Stored {
                    id: receipt.id().as_str().into(),
                    durability: receipt.durability().name(),
                    broker: String::from(&*receipt.queue().broker),
                    queue: receipt.queue().id,
                    offset: receipt.queue_offset(),
                }
            }
            Err(failure) => {
                let id: String = failure.id().to_string();
                let error: String = match failure.kind() {
                    // The producer's own remedy is a call that the command's user cannot make.
                    ErrorKind::EarlierFailed => HELD_BACK.into(),
                    _ => failure.cause().to_string(),
                };
                match failure.outcome() {
                    Outcome::NotStored => Status::NotStored { id: Some(id), error },
                    Outcome::MaybeStored => Status::MaybeStored { id, error },
                }
            }
        };
        self.add(line, status);
    }

    pub(super) fn unsent(&mut self, line: u64, error: &Error) {
        self.add(line, Status::NotStored { id: None, error: format!("{error:#}") });
    }

    pub(super) fn has_stored(&self) -> bool {
        self.stored > 0
    }

    /// Prints the summary, and tells whether all is well. `ending` is how the input ended.
    pub(super) fn finish(mut self, ending: Result<()>) -> bool {
        self.print();
        self.bar.finish_and_clear();
        let lost = self.output_error.filter(|error| error.kind() != io::ErrorKind::BrokenPipe);
        lost.iter().for_each(|error| note(format_args!("error: cannot print results: {error}")));
        let mut summary = format!("{} stored", self.stored);
        if self.weakly_stored > 0 {
            summary += &format!(" ({} with weaker durability)", self.weakly_stored);
        }
        let failed = [(&self.not_stored, "not stored"), (&self.maybe_stored, "maybe stored")];
        for (lines, status) in failed.iter().filter(|(lines, _)| lines.count > 0) {
            summary += &format!(", {} {status} ({lines})", lines.count);
        }
        note(format_args!("{summary} in {:.2} s", self.started.elapsed().as_secs_f64()));
        if let Err(reason) = &ending {
            let next = self.last_line + 1;
            note(format_args!("{reason:#}: line {next} and any after it were not stored"));
        }
        ending.is_ok() && lost.is_none() && failed.iter().all(|(lines, _)| lines.count == 0)
    }

    fn add(&mut self, line: u64, status: Status) {
        self.last_line = line;
        match status {
            Status::Stored { .. } => self.stored += 1,
            Status::NotStored { .. } => self.not_stored.add(line),
            Status::MaybeStored { .. } => self.maybe_stored.add(line),
        }
        if !(self.quiet && matches!(status, Status::Stored { .. })) {
            self.unprinted.push(LineResult { line, status });
        }
        if self.unprinted.len() >= MAX_UNPRINTED {
            self.print();
        }
    }

    /// Failures go to standard error in text, and also when standard output is gone.
    fn print(&mut self) {
        let Self { output, unprinted, output_error, .. } = self;
        if unprinted.is_empty() {
            return;
        }
        let is_hidden = self.bar.is_hidden();
        let mut print = || {
            for result in unprinted.drain(..) {
                let is_failure = !matches!(result.status, Status::Stored { .. });
                if output_error.is_none() {
                    *output_error = match is_failure && !output.is_json() {
                        true => output.flush().err(),
                        false => output.print(&result).err(),
                    };
                }
                if is_failure && (!output.is_json() || output_error.is_some()) {
                    note(&result);
                }
            }
            *output_error = output_error.take().or_else(|| output.flush().err());
        };
        if is_hidden {
            print()
        } else {
            self.bar.suspend(print)
        }
        if self.output_error.is_some() {
            self.stop.notify_one();
        }
    }
}

/// Counts line numbers, and keeps the first runs of them.
#[derive(Default)]
struct LineSet {
    count: u64,
    runs: Vec<RangeInclusive<u64>>,
}

impl LineSet {
    fn add(&mut self, line: u64) {
        self.count += 1;
        if let Some(run) = self.runs.last_mut().filter(|run| run.end() + 1 == line) {
            *run = *run.start()..=line;
        } else if self.runs.len() <= MAX_RUNS {
            self.runs.push(line..=line);
        }
    }
}

impl fmt::Display for LineSet {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let show = |run: &RangeInclusive<u64>| match run.start() == run.end() {
            true => run.start().to_string(),
            false => format!("{}-{}", run.start(), run.end()),
        };
        let runs: Vec<String> = self.runs.iter().take(MAX_RUNS).map(show).collect();
        let more = if self.runs.len() > MAX_RUNS { " and more" } else { "" };
        write!(f, "line{} {}{more}", if self.count == 1 { "" } else { "s" }, runs.join(", "))
    }
}
