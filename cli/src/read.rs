//! `rktmq read`.

use std::pin::pin;
use std::process::ExitCode;
use std::time::SystemTime;

use anyhow::{Result, ensure};
use clap::Args;
use futures_util::FutureExt;
use rktmq_producer::{Client, ErrorKind, Filter, Queue, Scan, Start};

use crate::connection::Connection;
use crate::messages::MessageOption;
use crate::output::note;
use crate::signal::exit_when_stopped;
use crate::tags::parse_tags;
use crate::time::{TIME_HELP, parse_start, parse_time};

#[derive(Args)]
#[command(after_help = TIME_HELP)]
pub(crate) struct Read {
    /// The topic
    #[arg(short, long)]
    topic: String,
    /// Begin with the newest N messages, over all queues
    #[arg(long, value_name = "N")]
    last: Option<u64>,
    /// Begin at this time, or at the end with 'latest'
    #[arg(long, value_name = "TIME", value_parser = parse_start)]
    since: Option<Start>,
    /// Leave out the messages that were stored after this time
    #[arg(long, value_name = "TIME", value_parser = parse_time, conflicts_with = "follow")]
    until: Option<SystemTime>,
    /// Only these tags, as 'paid || shipped'
    #[arg(long, value_name = "TAGS", value_parser = parse_tags)]
    tag: Option<Filter>,
    /// Only this queue, as broker-a/3, as 3 on every broker, or as broker-a for all of its queues;
    /// may be repeated
    #[arg(long, value_delimiter = ',')]
    queue: Vec<String>,
    /// Stop after N messages
    #[arg(short, long, value_name = "N")]
    count: Option<u64>,
    /// Go on to print new messages, until Ctrl-C
    #[arg(short, long)]
    follow: bool,
    #[command(flatten)]
    output: MessageOption,
    #[command(flatten)]
    connection: Connection,
}

impl Read {
    pub(crate) async fn run(self) -> Result<ExitCode> {
        let (mut scan, mut output) = (self.scan().await?, self.output.open());
        if self.follow {
            exit_when_stopped()?;
        }
        let limit = self.count.unwrap_or(u64::MAX);
        let mut printed = 0;
        let mut is_whole = true;
        while printed < limit {
            // Rows are written out before any wait, and together when there is none.
            let mut next = pin!(scan.next());
            let found = match next.as_mut().now_or_never() {
                Some(ready) => ready,
                None => {
                    output.flush()?;
                    next.await
                }
            };
            match found {
                None => break,
                Some(Ok(found)) => {
                    output.print(&self.topic, &found.queue.broker, &found)?;
                    printed += 1;
                }
                Some(Err(error)) if error.kind() == ErrorKind::Denied => return Err(error.into()),
                Some(Err(error)) => {
                    output.flush()?;
                    note(error);
                    // With --follow, what could not be read is tried again.
                    is_whole = self.follow;
                }
            }
        }
        output.flush()?;
        if let Some(tags) = self.tag.as_ref().filter(|_| printed == 0 && limit > 0) {
            note(format_args!("no message that was read has the tag {tags}"));
        }
        Ok(u8::from(!is_whole).into())
    }

    async fn scan(&self) -> Result<Scan> {
        if let (Some(Start::At(since)), Some(until)) = (self.since, self.until) {
            ensure!(since <= until, "--since is later than --until");
        }
        let is_part = self.since.is_some() || self.until.is_some() || self.count.is_some();
        let client = self.connection.connect().await?;
        let mut scan = client.scan(&self.topic).by_time(is_part).follow(self.follow);
        scan = scan.since(self.since.unwrap_or_default());
        scan = scan.filter(self.tag.clone().unwrap_or_else(Filter::all));
        if let Some(count) = self.last {
            scan = scan.last(count);
        }
        if let Some(time) = self.until {
            scan = scan.until(time);
        }
        if !self.queue.is_empty() {
            self.check_queues(&client).await?;
            let names = self.queue.clone();
            scan = scan.queues(move |queue| names.iter().any(|name| is_called(queue, name)));
        }
        Ok(scan.start().await?)
    }

    /// With --follow, a queue may still appear.
    async fn check_queues(&self, client: &Client) -> Result<()> {
        let queues = match client.describe_topic(&self.topic).await {
            Ok(info) if info.queues.errors.is_empty() => info.queues.items,
            // The scan meets the same failure, and reports it.
            _ => return Ok(()),
        };
        for name in &self.queue {
            if !queues.iter().any(|it| is_called(&it.queue, name)) {
                let problem = format!("topic {} has no queue {name:?}", self.topic);
                ensure!(self.follow, problem);
                note(format_args!("waiting: {problem}"));
            }
        }
        Ok(())
    }
}

fn is_called(queue: &Queue, name: &str) -> bool {
    name == queue.to_string() || name == &*queue.broker || name.parse() == Ok(queue.id)
}
