//! The SQL cases of `cargo xtask bench --scenarios wide`: one business transaction on PostgreSQL,
//! bare or with the transaction log, the outbox or the inbox. It speaks as `bench`'s `load` does.

use std::path::Path;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::{Duration, Instant};

use anyhow::Result;
use bench::{Job, Messages, Mode, Outcome, Tally};
use clap::Args;
use futures_util::future::join_all;
use rktmq_transaction::sqlx::postgres::{PgPool, PgPoolOptions};
use rktmq_transaction::sqlx::{self, Postgres};
use rktmq_transaction::{Client, Inbox, LoggedProducer, Message, Outbox, Producer};
use rktmq_transaction::{StoredMessage, TransactionLog};
use tokio::io::{AsyncBufReadExt, BufReader};

use crate::database::{Database, Instance, ask};
use crate::until;

/// Far below the default, so that a job's cost includes reading its messages back.
const VERIFY_AFTER: Duration = Duration::from_millis(300);

#[derive(Args)]
pub(crate) struct Settings {
    name_server: String,
    /// Ignored: there is one thread.
    #[arg(long)]
    runtime: Option<String>,
}

struct Service {
    pool: PgPool,
    producer: Producer,
    logged: LoggedProducer<Postgres>,
    outbox: Outbox<Postgres>,
    inbox: Inbox<Postgres>,
}

pub(crate) async fn serve(settings: Settings) -> Result<()> {
    let instance = Instance::start(Database::Postgres)?;
    instance.connect::<Postgres>().await?;
    // Room for the relay and the log's own statements.
    let connections = Mode::SqlBare.outstanding() as u32 + 4;
    let pool = PgPoolOptions::new().max_connections(connections).connect(&instance.url).await?;
    ask(&pool, "CREATE TABLE orders (id BIGSERIAL PRIMARY KEY, document BYTEA)").await?;
    let log = TransactionLog::new(&pool).verify_after(VERIFY_AFTER).upkeep_interval(VERIFY_AFTER);
    let (outbox, inbox) =
        (Outbox::new(&pool).verify_after(VERIFY_AFTER), Inbox::new(&pool, "bench"));
    tokio::try_join!(log.create_table(), outbox.create_table(), inbox.create_table())?;

    let client = Client::connect(&settings.name_server).await?;
    let producer = Producer::builder(&client, "bench-sql").build().await?;
    let logged = LoggedProducer::builder(&client, "bench-log", log).build().await?;
    let _relay = outbox.relay(&producer).await?;
    let service = Service { pool, producer, logged, outbox, inbox };
    let mut jobs = BufReader::new(tokio::io::stdin()).lines();
    while let Some(job) = jobs.next_line().await? {
        println!("{}", serde_json::to_string(&service.run(&job.parse()?).await?)?);
    }
    Ok(())
}

impl Service {
    /// The rate is that of the commits. The answer waits until every message has been verified.
    async fn run(&self, job: &Job) -> Result<Outcome> {
        let (messages, tally, offered) =
            (Messages::new(job, Path::new("."))?, Tally::default(), AtomicU64::new(0));
        let started = Instant::now();
        let worker = async |_| {
            while started.elapsed() < Duration::from_millis(job.millis) {
                let (message, began) =
                    (messages.build(offered.fetch_add(1, Relaxed)), Instant::now());
                let result = self.transact(job.mode, message).await;
                tally.record(result, 1, began.elapsed());
            }
        };
        join_all((0..job.width()).map(worker)).await;
        let outcome = tally.outcome(started.elapsed());
        let open = "SELECT id FROM rktmq_outbox UNION ALL \
                    SELECT id FROM rktmq_transactions WHERE state <> 'delivered' LIMIT 1";
        until("the proof of delivery", async || Ok(ask(&self.pool, open).await?.is_empty()))
            .await?;
        Ok(outcome)
    }

    async fn transact(&self, mode: Mode, message: Message) -> Result<()> {
        let half = match mode {
            Mode::SqlLogged => Some(self.logged.begin(message.clone()).await?),
            _ => None,
        };
        let mut sql = self.pool.begin().await?;
        if mode == Mode::SqlInbox {
            let mut received = StoredMessage::new(message.topic(), message.body().clone());
            received.wire_properties =
                message.clone().id(self.producer.new_id()).properties().as_str().into();
            anyhow::ensure!(
                self.inbox.claim(&mut sql, &received).await?,
                "a new message was known"
            );
        }
        let insert = sqlx::query("INSERT INTO orders (document) VALUES ($1)");
        insert.bind(&message.body()[..]).execute(&mut *sql).await?;
        match half {
            Some(half) => drop(half.commit(sql).await?),
            None if mode == Mode::SqlOutbox => {
                self.outbox.add(&mut sql, message).await?;
                self.outbox.commit(sql).await?;
            }
            None => sql.commit().await?,
        }
        Ok(())
    }
}
