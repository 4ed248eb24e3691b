//! The client of `cargo xtask bench --scenarios outbox`, with a throwaway database of its own. It
//! reads one [`SqlJob`] a line, and prints one [`Outcome`] a line.

mod drain;
mod transact;

use std::path::Path;

use anyhow::Result;
use bench::sql_job::{SqlJob, SqlMode};
use bench::{Extra, Job, Messages, Mode, Outcome};
use clap::Args;
use rktmq_transaction::sqlx::Pool;
use rktmq_transaction::sqlx::pool::PoolOptions;
use rktmq_transaction::{Client, Message, Outbox, Producer};
use tokio::io::{AsyncBufReadExt, BufReader, Lines, Stdin};

use crate::database::{Database, Instance, Sql, ask, connect};

const CALLERS: u32 = 16;
const ORDER_KEYS: u64 = 1000;

#[derive(Args)]
pub(crate) struct Settings {
    pub(crate) database: Database,
    name_server: String,
}

struct Service<DB: Sql> {
    database: Database,
    pool: Pool<DB>,
    client: Client,
    producer: Producer,
}

/// One job. The driver says "go" when it has noted the process's CPU time.
struct Run<'a, DB: Sql> {
    service: &'a Service<DB>,
    job: SqlJob,
    messages: Messages,
    input: &'a mut Lines<BufReader<Stdin>>,
}

pub(crate) async fn serve<DB: Sql>(settings: Settings) -> Result<()> {
    let instance = Instance::start(settings.database)?;
    connect::<DB>(&instance).await?.close().await;
    // SQLite has one writer, and its other connections would sleep and try again.
    let connections = if settings.database == Database::Sqlite { 1 } else { CALLERS };
    let pool = PoolOptions::<DB>::new().max_connections(connections).connect(&instance.url).await?;
    let client = Client::connect(&settings.name_server).await?;
    let producer = Producer::builder(&client, "bench-sql").build().await?;
    let service = Service { database: settings.database, pool, client, producer };

    let mut input = BufReader::new(tokio::io::stdin()).lines();
    while let Some(line) = input.next_line().await? {
        let job: SqlJob = serde_json::from_str(&line)?;
        let messages = messages(&job.topic, job.size)?;
        let mut run = Run { service: &service, job, messages, input: &mut input };
        let outcome = match run.job.mode {
            SqlMode::RelayWake => transact::wake(&mut run).await?,
            mode if mode.drains() => drain::measure(&mut run).await?,
            _ => transact::measure(&mut run).await?,
        };
        println!("{}", serde_json::to_string::<Outcome>(&outcome)?);
    }
    Ok(())
}

fn messages(topic: &str, size: usize) -> Result<Messages> {
    let job = Job { size, extras: vec![Extra::Json], ..Job::new(Mode::Ordered, topic, 0) };
    Ok(Messages::new(&job, Path::new("."))?)
}

impl<DB: Sql> Run<'_, DB> {
    /// Ends the preparation, and waits for the start of the measurement.
    async fn ready(&mut self) -> Result<()> {
        println!("ready");
        self.input.next_line().await?;
        Ok(())
    }

    fn message(&self, number: u64) -> Message {
        self.messages.build(number).order_key(format!("order-{}", number % ORDER_KEYS))
    }

    async fn outbox(&self, table: &str) -> Result<Outbox<DB>> {
        let outbox = Outbox::new(&self.service.pool).table(table)?;
        outbox.create_table().await?;
        Ok(outbox.verify_after(self.job.verify_after))
    }

    /// So that no job inherits another's dead rows.
    async fn drop_tables(&self) -> Result<()> {
        for table in
            ["orders", "copies", "events", "events_lease", "rktmq_inbox", "rktmq_transactions"]
        {
            ask(&self.service.pool, &format!("DROP TABLE IF EXISTS {table}")).await?;
        }
        Ok(())
    }
}
