//! `rktmq read`.

use std::collections::{BTreeMap, BTreeSet};
use std::io;
use std::ops::Range;
use std::process::ExitCode;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Result, ensure};
use clap::Args;
use futures_util::stream::{self, StreamExt};
use rktmq_producer::protocol::route::{QueueData, perm};
use rktmq_producer::{Client, Error, ErrorKind, Queue};

use crate::connection::Connection;
use crate::output::{Output, OutputOption, note};
use crate::row::StoredRow;
use crate::signal::exit_when_stopped;

const PULL_MESSAGES: u32 = 256;
/// How many queues are asked for their offsets at once.
const LOOKUPS: usize = 64;
/// The pause between two looks at a topic that is followed.
const FOLLOW_INTERVAL: Duration = Duration::from_millis(250);

#[derive(Args)]
pub(crate) struct Read {
    /// The topic
    #[arg(short, long)]
    topic: String,
    /// Go on to print new messages, until Ctrl-C
    #[arg(short, long)]
    follow: bool,
    #[command(flatten)]
    output: OutputOption,
    #[command(flatten)]
    connection: Connection,
}

impl Read {
    pub(crate) async fn run(self) -> Result<ExitCode> {
        let mut reader = Reader {
            client: self.connection.connect().await?,
            topic: self.topic,
            output: self.output.open(),
            positions: BTreeMap::new(),
            problems: BTreeSet::new(),
            earlier_problems: BTreeSet::new(),
        };
        if self.follow {
            exit_when_stopped()?;
            return reader.follow().await;
        }
        let queues = reader.queues().await?;
        ensure!(!queues.is_empty(), "topic {} has no queue with read permission", reader.topic);
        reader.catch_up(&queues).await?;
        Ok(u8::from(!reader.problems.is_empty()).into())
    }
}

struct Reader {
    client: Client,
    topic: String,
    output: Output,
    positions: BTreeMap<Queue, i64>,
    /// Of this round and of the one before, so that a lasting problem is told once.
    problems: BTreeSet<String>,
    earlier_problems: BTreeSet<String>,
}

impl Reader {
    async fn follow(&mut self) -> Result<ExitCode> {
        let mut queues = Vec::new();
        loop {
            match self.queues().await {
                Ok(current) => queues = current,
                Err(error) if matches!(error.kind(), ErrorKind::Invalid | ErrorKind::Denied) => {
                    return Err(error.into());
                }
                Err(error) => self.complain(format!("waiting: {error}")),
            }
            self.catch_up(&queues).await?;
            self.earlier_problems = std::mem::take(&mut self.problems);
            tokio::time::sleep(FOLLOW_INTERVAL).await;
        }
    }

    /// The queues that may be read. It complains of the others, which may hold messages too.
    async fn queues(&mut self) -> Result<Vec<Queue>, Error> {
        let route = self.client.fetch_route(&self.topic).await?;
        let route = route.data();
        // All of a static topic's queues are tried, whatever their brokers list.
        for data in route.queues.iter().filter(|_| !route.is_static()) {
            let QueueData { broker_name, read_queues, write_queues, .. } = data;
            if data.perm & perm::READ == 0 {
                self.complain(format!("cannot read from {broker_name}: no read permission"));
            } else if write_queues > read_queues {
                self.complain(format!(
                    "cannot read all of {broker_name}: the topic has {write_queues} write queues \
                     there, and its read count is {read_queues}"
                ));
            }
        }
        route.read_queues().map_err(|error| Error::new(ErrorKind::BrokenResponse, error))
    }

    /// Prints what the queues hold now. All ends are fixed first, so no writer can keep it going.
    async fn catch_up(&mut self, queues: &[Queue]) -> Result<()> {
        let lookups = stream::iter(queues).map(|queue| self.client.offsets(&self.topic, queue));
        let held: Vec<Result<Range<i64>, Error>> = lookups.buffered(LOOKUPS).collect().await;
        let mut failed: BTreeSet<&Arc<str>> = BTreeSet::new();
        for (queue, held) in queues.iter().zip(held) {
            if failed.contains(&queue.broker) {
                continue;
            }
            let result = match held {
                Ok(held) => self.print_queue(queue, held).await?,
                Err(error) => Err(error),
            };
            match result {
                Ok(()) => {}
                Err(error) if error.kind() == ErrorKind::Denied => return Err(error.into()),
                Err(error) => {
                    // A broker that did not answer would cost a timeout for each of its queues.
                    if error.code().is_none() && error.kind() != ErrorKind::BrokenResponse {
                        failed.insert(&queue.broker);
                        self.complain(format!("cannot read from {}: {error}", queue.broker));
                    } else {
                        self.complain(format!("cannot read {queue}: {error}"));
                    }
                }
            }
        }
        Ok(())
    }

    /// The outer error is the output's, and the inner one the broker's.
    async fn print_queue(
        &mut self,
        queue: &Queue,
        held: Range<i64>,
    ) -> io::Result<Result<(), Error>> {
        let mut offset = *self.positions.entry(queue.clone()).or_insert(held.start);
        if offset > held.end {
            self.complain(format!("{queue} went back from offset {offset} to {}", held.end));
            offset = held.end;
            self.positions.insert(queue.clone(), offset);
        }
        while offset < held.end {
            let pulled = match self.client.pull(&self.topic, queue, offset, PULL_MESSAGES).await {
                Ok(pulled) if pulled.next_offset > offset => pulled,
                Ok(_) => {
                    let text = format!("the broker hands out nothing at offset {offset}");
                    return Ok(Err(Error::new(ErrorKind::BrokenResponse, text)));
                }
                Err(error) => return Ok(Err(error)),
            };
            if pulled.messages.is_empty() && pulled.offsets.start > offset {
                let last = pulled.offsets.start - 1;
                self.complain(format!("{queue}@{offset} to {last} expired before they were read"));
            }
            for message in pulled.messages.iter().filter(|found| found.queue_offset < held.end) {
                self.output.print(&StoredRow::new(&queue.broker, message))?;
            }
            self.output.flush()?;
            for (at, error) in pulled.unreadable.iter().filter(|(at, _)| *at < held.end) {
                self.complain(format!("cannot read {queue}@{at}: {error}"));
            }
            offset = pulled.next_offset.min(held.end);
            self.positions.insert(queue.clone(), offset);
        }
        Ok(Ok(()))
    }

    fn complain(&mut self, problem: String) {
        if !self.earlier_problems.contains(&problem) {
            note(&problem);
        }
        self.problems.insert(problem);
    }
}
