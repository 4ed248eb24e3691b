//! `rktmq send`. One thread reads lines and hands them to the producer; the main thread reports
//! their results in the order of the input.

use std::fs::File;
use std::io::{self, IsTerminal, Read};
use std::path::PathBuf;
use std::process::ExitCode;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use anyhow::{Context, Error, Result, bail};
use clap::{Args, ValueEnum};
use indicatif::{ProgressBar, ProgressStyle};
use rktmq_producer::{Delivery, Message, Producer, SendError};
use tokio::runtime::Handle;
use tokio::sync::{Notify, OwnedSemaphorePermit, Semaphore, mpsc};

use crate::connection::Connection;
use crate::lines::Lines;
use crate::output::{OutputOption, note};
use crate::report::Report;
use crate::row::{Keys, MAX_ROW_BYTES, Properties, Row};
use crate::signal::Interrupts;

/// Ctrl-C also ends the program that writes our input, maybe in mid-line. So a last line without
/// a newline waits this long for the signal.
const SIGNAL_TIME: Duration = Duration::from_millis(50);
/// The most bytes between reading and reporting. The producer's own bound is not enough when the
/// output is not read, since a failure holds its message until it is printed.
const MAX_UNREPORTED_BYTES: usize = 16 << 20;
/// The least that a row counts as.
const ROW_BYTES: usize = 1 << 10;

#[derive(Clone, Copy, ValueEnum)]
enum Input {
    /// Each line is a body
    Lines,
    /// Each line is a JSON object: body or body_base64, and optionally tag, keys, properties, flag,
    /// order_key, delay_level or delay_ms
    Jsonl,
}

#[derive(Args)]
pub(crate) struct Send {
    /// The topic
    #[arg(short, long)]
    topic: String,
    /// The file to send [default: standard input]
    file: Option<PathBuf>,
    /// What a line holds
    #[arg(short, long, value_enum, default_value = "lines", value_name = "FORMAT")]
    input: Input,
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

enum Event {
    Row(u64, Admission, OwnedSemaphorePermit),
    End(io::Result<()>),
}

enum Admission {
    Accepted(Delivery),
    Refused(SendError),
    Malformed(Error),
}

impl Send {
    pub(crate) async fn run(self) -> Result<ExitCode> {
        let defaults = self.defaults()?;
        let (input, bar) = self.open()?;
        let client = self.connection.connect().await?;
        let producer =
            Producer::builder(&client, &self.group).timeout(self.timeout).build().await?;
        producer.queues(&self.topic).await.context("nothing was sent")?;

        let room = Arc::new(Semaphore::new(MAX_UNREPORTED_BYTES));
        let stop = Arc::new(Notify::new());
        let status = watch_interrupts(room.clone(), stop.clone())?;
        let (events, results) = mpsc::channel(MAX_UNREPORTED_BYTES / ROW_BYTES);
        let Self { topic, input: format, .. } = self;
        let intake = Intake { topic, format, defaults, producer: producer.clone(), room, events };
        let (runtime, input) = (Handle::current(), bar.wrap_read(input));
        // It is never joined: nothing can end a read of standard input.
        std::thread::spawn(move || runtime.block_on(intake.run(input)));

        let mut report = Report::new(self.output.open(), bar, self.quiet, stop.clone());
        let ending = collect(results, &stop, &mut report).await;
        // Every failure has been reported with its line.
        let _ = producer.close().await;
        let all_stored = report.finish(ending);
        Ok(status.get().map_or(u8::from(!all_stored), |status| *status).into())
    }

    fn defaults(&self) -> Result<Row> {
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
            order_key: self.order_key.clone(),
            delay_level: self.delay_level,
            delay_ms: self.delay.map(|delay| delay.as_millis().try_into().unwrap_or(u64::MAX)),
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
    mut results: mpsc::Receiver<Event>,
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

struct Intake {
    topic: String,
    format: Input,
    defaults: Row,
    producer: Producer,
    /// One permit for each of [`MAX_UNREPORTED_BYTES`]. Closed to stop the intake.
    room: Arc<Semaphore>,
    events: mpsc::Sender<Event>,
}

impl Intake {
    async fn run(self, input: impl Read + 'static) {
        if let Some(end) = self.take_in(input).await.transpose() {
            let _ = self.events.send(Event::End(end)).await;
        }
    }

    /// `None` if it was told to stop.
    async fn take_in(&self, input: impl Read + 'static) -> io::Result<Option<()>> {
        let limit = match self.format {
            Input::Lines => Message::MAX_BODY_BYTES,
            Input::Jsonl => MAX_ROW_BYTES,
        };
        let mut lines = Lines::new(input, limit)?;
        while let Some(line) = lines.next()? {
            if line.is_blank() {
                continue;
            } else if line.is_unfinished {
                tokio::time::sleep(SIGNAL_TIME).await;
            }
            let text = line.text.as_ref().ok().copied();
            let message = line.text.map_err(Error::msg).and_then(|text| self.message(text));
            if message.is_err() {
                self.pause_key_of(text);
            }
            if self.admit(line.number, message).await.is_none() {
                return Ok(None);
            }
        }
        Ok(Some(()))
    }

    fn message(&self, text: &str) -> Result<Message> {
        let row = match self.format {
            Input::Lines => Row::with_body(text),
            Input::Jsonl => Row::parse(text)?,
        };
        row.into_message(&self.topic, &self.defaults)
    }

    /// A malformed row has the order key that it names, if that can be read, or else the option's.
    fn pause_key_of(&self, text: Option<&str>) {
        let own = text.filter(|_| matches!(self.format, Input::Jsonl)).and_then(Row::order_key_in);
        if let Some(key) = own.as_ref().or(self.defaults.order_key.as_ref()) {
            self.producer.pause(&self.topic, key.as_str());
        }
    }

    async fn admit(&self, line: u64, message: Result<Message>) -> Option<()> {
        let size = |message: &Message| message.body().len() + message.properties().as_str().len();
        let bytes = message.as_ref().map_or(0, size).clamp(ROW_BYTES, MAX_UNREPORTED_BYTES);
        let room = self.room.clone().acquire_many_owned(bytes as u32).await.ok()?;
        // A closed channel waits for its reserved slots, so no message is sent and not reported.
        let slot = self.events.reserve().await.ok()?;
        let admission = match message {
            Ok(message) => self.enqueue(message).await,
            Err(error) => Admission::Malformed(error),
        };
        slot.send(Event::Row(line, admission, room));
        Some(())
    }

    async fn enqueue(&self, message: Message) -> Admission {
        match self.producer.enqueue(message).await {
            Ok(delivery) => Admission::Accepted(delivery),
            Err(error) => {
                // The producer pauses a key by itself only for a message that it has admitted.
                if let Some(key) = error.messages().first().and_then(Message::ordered_by) {
                    self.producer.pause(&self.topic, key.clone());
                }
                Admission::Refused(error)
            }
        }
    }
}
