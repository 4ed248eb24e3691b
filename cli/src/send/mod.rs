//! `rktmq send`. One thread reads lines, a task hands them to the producer, and the main thread
//! reports their results in the order of the input.

mod admission;
mod csv;
mod intake;
mod lines;
mod quotes;
mod report;
mod row;
mod source;
mod text;

use std::fs::File;
use std::io::{self, IsTerminal, Read};
use std::path::PathBuf;
use std::process::ExitCode;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use clap::Args;
use indicatif::{ProgressBar, ProgressStyle};
use rktmq_producer::Producer;
use tokio::runtime::Handle;
use tokio::sync::{Notify, Semaphore, mpsc};

use self::admission::{Admission, Event, admit_all};
use self::intake::{Intake, MAX_UNREPORTED_BYTES, ROW_BYTES};
use self::report::Report;
use self::row::{Key, Keys, Properties, Row, Whole};
use self::source::Format;
use crate::connection::Connection;
use crate::output::{OutputOption, note};
use crate::signal::Interrupts;

#[derive(Args)]
pub(crate) struct Send {
    /// The topic
    #[arg(short, long)]
    topic: String,
    /// The file to send [default: standard input]
    file: Option<PathBuf>,
    /// What the input holds
    #[arg(short, long, value_enum, default_value = "lines", value_name = "FORMAT")]
    input: Format,
    /// Give the rows that `read` has printed their old message ids
    #[arg(long)]
    keep_ids: bool,
    /// The tag of every message
    #[arg(long)]
    tag: Option<String>,
    /// A key of every message; may be repeated
    #[arg(long)]
    key: Vec<String>,
    /// A property of every message; may be repeated
    #[arg(long, value_name = "NAME=VALUE")]
    property: Vec<String>,
    /// Keep the messages in order, in the queue that this key picks
    #[arg(long, value_name = "KEY")]
    order_key: Option<String>,
    /// Deliver after this time, such as 90s or 2h; needs 5.x
    #[arg(long, value_name = "TIME", value_parser = humantime::parse_duration)]
    delay: Option<Duration>,
    /// Deliver after one of the broker's delay levels, from 1
    #[arg(long, value_name = "LEVEL", conflicts_with = "delay")]
    delay_level: Option<u32>,
    /// The priority, from 0, in a topic that has priorities
    #[arg(long, value_name = "N")]
    priority: Option<u32>,
    /// The producer group
    #[arg(long, default_value = "rktmq-cli")]
    group: String,
    /// The limit for each message, with all its attempts
    #[arg(long, default_value = "10s", value_name = "TIME", value_parser = humantime::parse_duration)]
    timeout: Duration,
    /// Report only the lines that were not stored
    #[arg(short, long)]
    quiet: bool,
    #[command(flatten)]
    output: OutputOption,
    #[command(flatten)]
    connection: Connection,
}

impl Send {
    pub(crate) async fn run(self) -> Result<ExitCode> {
        let defaults = self.defaults()?;
        let (input, bar) = self.open()?;
        let client = self.connection.connect().await?;
        let producer =
            Producer::builder(&client, &self.group).timeout(self.timeout).build().await?;
        let queues = producer.queues(&self.topic).await.context("nothing was sent")?;
        let is_new_topic = client.route(&self.topic).await?.is_borrowed();

        let room = Arc::new(Semaphore::new(MAX_UNREPORTED_BYTES));
        let stop = Arc::new(Notify::new());
        let status = watch_interrupts(room.clone(), stop.clone())?;
        let (events, rows) = mpsc::unbounded_channel();
        let (admitted, results) = mpsc::channel(MAX_UNREPORTED_BYTES / ROW_BYTES);
        tokio::spawn(admit_all(producer.clone(), self.topic.clone(), rows, admitted));
        let intake = Intake {
            topic: self.topic.clone(),
            format: self.input,
            defaults,
            keeps_ids: self.keep_ids,
            queues: queues.into_iter().collect(),
            room,
            events,
        };
        let (runtime, input) = (Handle::current(), bar.wrap_read(input));
        // It is never joined: nothing can end a read of standard input.
        std::thread::spawn(move || runtime.block_on(intake.run(input)));

        let mut report = Report::new(self.output.open(), bar, self.quiet, stop.clone());
        let ending = collect(results, &stop, &mut report).await;
        // Every failure has been reported with its line.
        let _ = producer.close().await;
        let has_created_topic = is_new_topic && report.has_stored();
        let all_stored = report.finish(ending);
        if has_created_topic {
            note(format_args!("topic {} did not exist, so this send has created it", self.topic));
        }
        Ok(status.get().map_or(u8::from(!all_stored), |status| *status).into())
    }

    fn defaults(&self) -> Result<Row> {
        ensure!(!self.keep_ids || self.input == Format::Jsonl, "--keep-ids needs --input jsonl");
        let mut properties = Properties::default();
        for pair in &self.property {
            let split = pair.split_once('=');
            let (name, value) = split.with_context(|| format!("{pair:?} is not NAME=VALUE"))?;
            properties.add(name.into(), value.into())?;
        }
        let defaults = Row {
            tag: self.tag.clone(),
            keys: Some(Keys(self.key.clone())),
            properties: Some(properties),
            order_key: self.order_key.as_ref().map(|key| Key(key.into())),
            delay_level: self.delay_level.map(Whole),
            delay_ms: self
                .delay
                .map(|delay| Whole(delay.as_millis().try_into().unwrap_or(u64::MAX))),
            priority: self.priority.map(Whole),
            ..Row::default()
        };
        // A bad option is one error, not one for each line.
        Row::with_body("-").into_message(&self.topic, &defaults)?;
        Ok(defaults)
    }

    /// The bar shows only if standard error is a terminal.
    fn open(&self) -> Result<(Box<dyn Read + std::marker::Send>, ProgressBar)> {
        let Some(path) = self.file.as_ref().filter(|path| path.as_os_str() != "-") else {
            let typed = io::stdin().is_terminal();
            let bar = if typed { ProgressBar::hidden() } else { progress_bar(None) };
            return Ok((Box::new(io::stdin()), bar));
        };
        let file = File::open(path).with_context(|| format!("cannot open {}", path.display()))?;
        let metadata = file.metadata()?;
        Ok((Box::new(file), progress_bar(metadata.is_file().then_some(metadata.len()))))
    }
}

fn progress_bar(size: Option<u64>) -> ProgressBar {
    let (bar, template) = match size {
        Some(size) => (ProgressBar::new(size), "{wide_bar} {bytes}/{total_bytes}, {eta} left"),
        None => (ProgressBar::no_length(), "{spinner} {bytes}, {bytes_per_sec}"),
    };
    bar.with_style(ProgressStyle::with_template(template).expect("the template is valid"))
}

/// The first interrupt stops the intake and sets the exit status. The second ends the process.
fn watch_interrupts(room: Arc<Semaphore>, stop: Arc<Notify>) -> Result<Arc<OnceLock<u8>>> {
    let (mut interrupts, status) = (Interrupts::new()?, Arc::new(OnceLock::new()));
    let first = status.clone();
    tokio::spawn(async move {
        let _ = first.set(interrupts.next().await);
        // The main thread may be stuck in a write, and must not be the one to stop the intake.
        room.close();
        stop.notify_one();
        let second = interrupts.next().await;
        // Standard error may be stuck too.
        let warn = || note("interrupted again: lines without a result may have been stored");
        let _ =
            tokio::time::timeout(Duration::from_secs(1), tokio::task::spawn_blocking(warn)).await;
        std::process::exit(second.into())
    });
    Ok(status)
}

/// Reports every row that was taken in. Fails if that was not all of the input.
async fn collect(
    mut results: mpsc::Receiver<Event<Admission>>,
    stop: &Notify,
    report: &mut Report,
) -> Result<()> {
    loop {
        let next = async {
            tokio::select! {
                biased;
                () = stop.notified() => {
                    results.close();
                    results.recv().await
                }
                event = results.recv() => event,
            }
        };
        match report.wait_for(next).await {
            Some(Event::Row(line, admission, _room)) => match admission {
                Admission::Accepted(delivery) => {
                    let result = report.wait_for(delivery).await;
                    report.sent(line, &result);
                }
                Admission::Refused(error) => report.sent(line, &Err(error)),
                Admission::Malformed(error) => report.unsent(line, &error),
            },
            Some(Event::End(end)) => return end.context("cannot read the input"),
            None => bail!("stopped early"),
        }
    }
}
