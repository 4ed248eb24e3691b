//! `rktmq consume`.

use std::process::ExitCode;
use std::time::Duration;

use anyhow::Result;
use clap::Args;
use rktmq_consumer::{Consumer, Event, Filter, Order, Received, Start};

use crate::connection::Connection;
use crate::exec;
use crate::messages::MessageOption;
use crate::output::note;
use crate::signal::{Interrupts, output_closed};
use crate::tags::parse_tags;
use crate::time::{TIME_HELP, parse_start};

/// How many rows are written out together at most.
const MAX_UNWRITTEN: u64 = 512;

#[derive(Args)]
#[command(after_help = TIME_HELP)]
pub(crate) struct Consume {
    /// The topic
    #[arg(short, long)]
    topic: String,
    /// The consumer group, whose offsets move past every message that is printed
    #[arg(short, long)]
    group: String,
    /// Where a group that has never read the topic starts: earliest, latest or a TIME
    #[arg(long, default_value = "earliest", value_name = "START", value_parser = parse_start)]
    from: Start,
    /// Only these tags, as 'paid || shipped'
    #[arg(long, value_name = "TAGS", value_parser = parse_tags)]
    tag: Option<Filter>,
    /// Only the messages whose properties meet this SQL92 condition
    #[arg(long, value_name = "EXPR", conflicts_with = "tag")]
    sql: Option<String>,
    /// Keep each queue's order, under the brokers' locks, and retry a failed message in place
    #[arg(long)]
    ordered: bool,
    /// Share all queues with the group's other members, which must pop too; needs 5.x brokers
    #[arg(long)]
    pop: bool,
    /// Stop after N messages
    #[arg(short, long, value_name = "N")]
    count: Option<u64>,
    /// Run CMD for each message in sh, or on Windows in PowerShell, with the body on standard input
    /// and the rest in RKTMQ_MESSAGE_* variables. Exit status 0 acks the message, and any other
    /// retries it
    #[arg(long, value_name = "CMD", conflicts_with = "output")]
    exec: Option<String>,
    #[command(flatten)]
    output: MessageOption,
    #[command(flatten)]
    connection: Connection,
}

impl Consume {
    pub(crate) async fn run(self) -> Result<ExitCode> {
        let client = self.connection.connect().await?;
        let filter = match &self.sql {
            Some(condition) => Filter::sql(condition),
            None => self.tag.clone().unwrap_or_else(Filter::all),
        };
        let builder = Consumer::builder(&client, &self.group)
            .subscribe(&self.topic, filter)
            .start(self.from)
            .order(if self.ordered { Order::Queue } else { Order::None })
            .on_event(|event| {
                if !matches!(event, Event::Assigned { .. } | Event::Revoked { .. }) {
                    note(event);
                }
            });
        let consumer = if self.pop { builder.pop() } else { builder }.build().await?;
        tokio::spawn(close_when_stopped(consumer.clone(), Interrupts::new()?));

        let count = self.count.unwrap_or(u64::MAX);
        let result = match &self.exec {
            Some(command) => exec::run_for_each(&consumer, command, count).await,
            None => print_each(&consumer, self.output, count).await,
        };
        // Nothing that is still unsettled will be settled now.
        let closed = consumer.close_within(Duration::ZERO).await;
        // The consumer has reported its own error as an event.
        result.map(|()| u8::from(closed.is_err()).into())
    }
}

/// Acks each message once its row has been written out.
async fn print_each(consumer: &Consumer, format: MessageOption, mut left: u64) -> Result<()> {
    let (mut output, mut messages) = (format.open(), Vec::<Received>::new());
    while consumer.recv_many(&mut messages, left.min(MAX_UNWRITTEN) as usize).await > 0 {
        let printed = messages.iter().try_for_each(|message| {
            output.print(&message.queue().topic, &message.queue().broker_name, message)
        });
        if let Err(error) = printed.and_then(|()| output.flush()) {
            // A drop would count as a failure of these messages. They stay where they are instead.
            std::mem::forget(messages);
            return Err(error.into());
        }
        left -= messages.len() as u64;
        messages.drain(..).for_each(Received::ack);
    }
    Ok(())
}

/// The first interrupt closes the consumer, as the end of the program that reads our output does.
/// The second ends the process.
async fn close_when_stopped(consumer: Consumer, mut interrupts: Interrupts) {
    tokio::select! {
        _ = interrupts.next() => {}
        () = output_closed() => {}
    }
    tokio::spawn(async move { consumer.close().await });
    std::process::exit(interrupts.next().await.into())
}
