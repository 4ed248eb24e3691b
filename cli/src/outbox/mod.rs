//! `rktmq outbox`.

mod database;
mod relay;
mod stuck;

use std::process::ExitCode;

use anyhow::{Result, ensure};
use clap::{Args, Subcommand};
use rktmq_transaction::sqlx::{MySql, Postgres};
use rktmq_transaction::{Dialect, Outbox, Stuck};
use serde::Serialize;

use self::database::{Database, Kind};
use crate::confirm::Confirmation;
use crate::output::{Output, OutputOption, note};
use crate::table::{self, TableRow};

#[derive(Subcommand)]
pub(crate) enum OutboxCommand {
    /// Show how many messages wait, and whether a relay is running
    Status {
        #[command(flatten)]
        output: OutputOption,
        #[command(flatten)]
        database: Database,
    },
    /// List the messages whose last attempt failed, oldest first
    Failed {
        /// The most messages to list
        #[arg(long, default_value_t = 100)]
        limit: u32,
        #[command(flatten)]
        output: OutputOption,
        #[command(flatten)]
        database: Database,
    },
    /// Make the relay try failed messages again now
    Retry {
        #[command(flatten)]
        choice: Choice,
        #[command(flatten)]
        database: Database,
    },
    /// Give failed messages up, and print them as rows that `send --input jsonl` accepts
    Discard {
        #[command(flatten)]
        choice: Choice,
        #[command(flatten)]
        confirmation: Confirmation,
        #[command(flatten)]
        database: Database,
    },
    /// Print the SQL that makes the tables; `--database postgres`, `mysql` or `sqlite` is enough
    Schema {
        /// Leave out the migrations before this one
        #[arg(long, value_name = "NUMBER", default_value_t = 1)]
        from: u32,
        #[command(flatten)]
        database: Database,
    },
    /// Send the outbox's messages, until Ctrl-C
    Relay(Box<relay::RelayCommand>),
}

#[derive(Args)]
#[group(required = true, multiple = false)]
pub(crate) struct Choice {
    /// The failed message with this id
    #[arg(long)]
    id: Option<String>,
    /// This topic's failed messages. If it has any, a discard takes all its other due messages too
    #[arg(short, long)]
    topic: Option<String>,
}

impl Choice {
    fn stuck(&self) -> Stuck<'_> {
        match &self.id {
            Some(id) => Stuck::Id(id),
            None => Stuck::Topic(self.topic.as_deref().unwrap_or_default()),
        }
    }
}

impl OutboxCommand {
    pub(crate) async fn run(self) -> Result<ExitCode> {
        match self.database().kind()? {
            Kind::Postgres => self.run_on::<Postgres>().await?,
            Kind::MySql => self.run_on::<MySql>().await?,
            #[cfg(feature = "sqlite")]
            Kind::Sqlite => self.run_on::<rktmq_transaction::sqlx::Sqlite>().await?,
            #[cfg(not(feature = "sqlite"))]
            Kind::Sqlite => anyhow::bail!("this command was built without its feature `sqlite`"),
        }
        Ok(ExitCode::SUCCESS)
    }

    fn database(&self) -> &Database {
        match self {
            Self::Status { database, .. }
            | Self::Failed { database, .. }
            | Self::Retry { database, .. }
            | Self::Discard { database, .. }
            | Self::Schema { database, .. } => database,
            Self::Relay(relay) => &relay.database,
        }
    }

    async fn run_on<DB: Dialect>(&self) -> Result<()> {
        let outbox: Outbox<DB> = match self {
            Self::Schema { database, .. } => database.unconnected()?,
            _ => self.database().connect().await?,
        };
        match self {
            Self::Status { output, .. } => status(&outbox, &mut output.open()).await,
            Self::Failed { limit, output, .. } => {
                stuck::list(&outbox, *limit, &mut output.open()).await
            }
            Self::Retry { choice, .. } => stuck::retry(&outbox, choice.stuck()).await,
            Self::Discard { choice, confirmation, .. } => {
                stuck::discard(&outbox, choice.stuck(), *confirmation).await
            }
            Self::Schema { from, .. } => schema(&outbox, *from),
            Self::Relay(relay) => relay.run(outbox).await,
        }
    }
}

fn schema<DB: Dialect>(outbox: &Outbox<DB>, from: u32) -> Result<()> {
    let migrations = outbox.migrations();
    ensure!(from as usize <= migrations.len(), "the last migration is {}", migrations.len());
    let mut output = Output::new(false);
    for migration in migrations.iter().filter(|migration| migration.number >= from) {
        for line in format!("-- {}\n{};", migration.file_name, migration.sql).lines() {
            output.text(line)?;
        }
    }
    Ok(output.flush()?)
}

async fn status<DB: Dialect>(outbox: &Outbox<DB>, output: &mut Output) -> Result<()> {
    let backlog = outbox.backlog().await?;
    let row = StatusRow {
        messages: backlog.messages,
        failed: backlog.failed,
        is_capped: backlog.is_capped,
        age_seconds: backlog.age.as_secs(),
        has_relay: outbox.has_active_relay().await?,
    };
    table::print(output, &[row])?;
    if backlog.failed > 0 {
        note("`rktmq outbox failed` tells why messages have failed.");
    }
    Ok(())
}

#[derive(Serialize)]
struct StatusRow {
    messages: u64,
    failed: u64,
    is_capped: bool,
    age_seconds: u64,
    has_relay: bool,
}

impl TableRow for StatusRow {
    const HEADINGS: &'static [&'static str] = &["WAITING", "FAILED", "OLDEST", "RELAY"];

    fn cells(&self) -> Vec<String> {
        let age = std::time::Duration::from_secs(self.age_seconds);
        vec![
            format!("{}{}", self.messages, if self.is_capped { " or more" } else { "" }),
            self.failed.to_string(),
            table::or_dash((self.messages > 0).then(|| humantime::format_duration(age))),
            if self.has_relay { "running" } else { "none" }.into(),
        ]
    }
}
