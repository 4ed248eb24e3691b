//! `rktmq group`.

mod change;
mod dead_letters;
mod show;

use std::process::ExitCode;
use std::time::Duration;

use anyhow::{Result, ensure};
use clap::{Args, Subcommand};
use rktmq_producer::Start;

use self::dead_letters::Choice;
use crate::confirm::Confirmation;
use crate::connection::Connection;
use crate::output::OutputOption;
use crate::time::{TIME_HELP, parse_start};

/// Each refresh asks every member and every queue.
const MIN_WATCH_INTERVAL: Duration = Duration::from_millis(100);

#[derive(Subcommand)]
pub(crate) enum Group {
    /// List the consumer groups, with their members, lag and dead letters
    List(Options),
    /// Show a group's members, and the queues that each reads
    Members(Named),
    /// Show how far a group is behind in each queue
    Lag {
        /// Only this topic [default: all of the group's]
        #[arg(short, long)]
        topic: Option<String>,
        /// Refresh at this interval, until Ctrl-C
        #[arg(short, long, value_name = "INTERVAL", num_args = 0..=1, default_missing_value = "2s")]
        #[arg(value_parser = parse_interval)]
        watch: Option<Duration>,
        #[command(flatten)]
        named: Named,
    },
    /// Move a group's offsets, to read messages again or to skip them
    #[command(after_help = TIME_HELP)]
    Reset {
        /// Only this topic [default: all of the group's, but not its retries]
        #[arg(short, long)]
        topic: Option<String>,
        /// earliest, latest or a TIME
        #[arg(long, value_name = "START", value_parser = parse_start)]
        to: Start,
        #[command(flatten)]
        named: Named,
        #[command(flatten)]
        confirmation: Confirmation,
    },
    /// Give a group's dead letters back to it
    Redrive {
        #[command(flatten)]
        named: Named,
        #[command(flatten)]
        choice: Choice,
        /// Give back no dead letters, but the retries of a group that has gone from pop to pull
        #[arg(long, conflicts_with_all = ["ids", "keys"])]
        pop_retries: bool,
        #[command(flatten)]
        confirmation: Confirmation,
    },
    /// Make one stuck message a dead letter of a running rktmq group
    Skip {
        #[command(flatten)]
        named: Named,
        /// The message's id, as doctor and the member's log show it
        #[arg(long)]
        id: String,
        #[command(flatten)]
        confirmation: Confirmation,
    },
    /// Create a group, for brokers that do not do so by themselves
    Create {
        #[command(flatten)]
        named: Named,
        /// The cluster, if name servers know several
        #[arg(long)]
        cluster: Option<String>,
    },
    /// Delete a group with its offsets, retries and dead letters
    Delete {
        #[command(flatten)]
        named: Named,
        /// The cluster, if name servers know several
        #[arg(long)]
        cluster: Option<String>,
        #[command(flatten)]
        confirmation: Confirmation,
    },
}

#[derive(Args)]
pub(crate) struct Options {
    #[command(flatten)]
    output: OutputOption,
    #[command(flatten)]
    connection: Connection,
}

#[derive(Args)]
pub(crate) struct Named {
    /// The consumer group
    #[arg(short, long)]
    group: String,
    #[command(flatten)]
    options: Options,
}

fn parse_interval(text: &str) -> Result<Duration> {
    let interval = humantime::parse_duration(text)?;
    ensure!(interval >= MIN_WATCH_INTERVAL, "the shortest interval is {MIN_WATCH_INTERVAL:?}");
    Ok(interval)
}

impl Group {
    pub(crate) async fn run(self) -> Result<ExitCode> {
        let (Self::List(options)
        | Self::Members(Named { options, .. })
        | Self::Lag { named: Named { options, .. }, .. }
        | Self::Reset { named: Named { options, .. }, .. }
        | Self::Redrive { named: Named { options, .. }, .. }
        | Self::Skip { named: Named { options, .. }, .. }
        | Self::Create { named: Named { options, .. }, .. }
        | Self::Delete { named: Named { options, .. }, .. }) = &self;
        let (client, output) = (options.connection.connect().await?, &mut options.output.open());
        match &self {
            Self::List(_) => show::list(&client, output).await,
            Self::Members(named) => show::members(&client.group(&named.group), output).await,
            Self::Lag { named, topic, watch } => {
                let (group, topic) = (client.group(&named.group), topic.as_deref());
                match watch {
                    Some(interval) => show::watch_lag(&group, topic, *interval, output).await,
                    None => show::lag(&group, topic, output).await,
                }
            }
            Self::Reset { named, topic, to, confirmation } => {
                let group = client.group(&named.group);
                change::reset(&group, topic.as_deref(), *to, *confirmation, output).await
            }
            Self::Redrive { named, pop_retries: true, confirmation, .. } => {
                let group = client.group(&named.group);
                dead_letters::redrive_pop_retries(&group, *confirmation, output).await
            }
            Self::Redrive { named, choice, confirmation, .. } => {
                let group = client.group(&named.group);
                dead_letters::redrive(&group, choice, *confirmation, output).await
            }
            Self::Skip { named, id, confirmation } => {
                dead_letters::skip(&client.group(&named.group), id, *confirmation, output).await
            }
            Self::Create { named, cluster } => {
                change::create(&client.group(&named.group), cluster.as_deref(), output).await
            }
            Self::Delete { named, cluster, confirmation } => {
                let group = client.group(&named.group);
                change::delete(&group, cluster.as_deref(), *confirmation, output).await
            }
        }
    }
}
