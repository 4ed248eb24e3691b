//! One process of the order service, with its outbox and relay. It takes a command on each line
//! of its input, and reports an event on each line of its output.

use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use clap::{Args, ValueEnum};
use rktmq_transaction::sqlx::{self, Pool};
use rktmq_transaction::{Client, Interceptor, Message, Outbox, Producer, Sent};
use tokio::io::{AsyncBufReadExt, BufReader};
use tokio::sync::Semaphore;
use tokio::time::{sleep, timeout};

use crate::database::{Database, Sql};
use crate::step::{LogEvents, Step, arm, parse, reach};

/// Few enough that each key is busy.
pub(super) const KEYS: u64 = 12;
/// Only what is younger than this may be cut from a broker's log.
pub(super) const VERIFY_AFTER: Duration = Duration::from_secs(8);
/// Transactions wait for a frozen process's locks, and must not pile up meanwhile.
const MAX_TRANSACTIONS: usize = 4;

#[derive(Args)]
pub(crate) struct Settings {
    pub(crate) database: Database,
    url: String,
    name_server: String,
    topic: String,
}

/// What a transaction does, unless a crash comes first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
#[value(rename_all = "verbatim")]
pub(super) enum Plan {
    Commit,
    /// Commits without waking the relay.
    PlainCommit,
    /// Adds a timer too.
    Timer,
    /// Tries to cancel the newest timer too.
    Cancel,
    Rollback,
    /// The handler is dropped at a random moment.
    Disconnect,
}

struct Service<DB: Sql> {
    pool: Pool<DB>,
    outbox: Outbox<DB>,
    topic: String,
    transactions: Semaphore,
}

struct Acknowledgements;

impl Interceptor for Acknowledgements {
    fn after_send(&self, sent: &Sent<'_>) {
        if sent.result.is_ok() {
            reach(Step::RelayAcknowledged, sent.id.as_str());
        }
    }
}

pub(crate) async fn run<DB: Sql>(settings: Settings) -> Result<()> {
    tracing::subscriber::set_global_default(LogEvents)?;
    let pool = Pool::<DB>::connect(&settings.url).await?;
    let client = Client::builder(settings.name_server).connect_lazy()?;
    let producer =
        Producer::builder(&client, "orders").interceptor(Acknowledgements).build().await?;
    let outbox = Outbox::new(&pool).verify_after(VERIFY_AFTER).retention(Duration::from_secs(2));
    let relay = outbox.relay(&producer).await?;
    tokio::spawn(async move {
        let mut was_active = false;
        loop {
            if relay.is_active() && !was_active {
                println!("active {}", std::process::id());
            }
            was_active = relay.is_active();
            sleep(Duration::from_millis(20)).await;
        }
    });
    let transactions = Semaphore::new(MAX_TRANSACTIONS);
    let service = Arc::new(Service { pool, outbox, topic: settings.topic, transactions });
    println!("ready {}", std::process::id());

    let mut commands = BufReader::new(tokio::io::stdin()).lines();
    while let Some(command) = commands.next_line().await? {
        match command.split(' ').collect::<Vec<&str>>()[..] {
            ["order", name, plan, delay] => {
                let delay = Duration::from_millis(delay.parse()?);
                tokio::spawn(service.clone().handle(name.into(), parse(plan)?, delay));
            }
            ref crash => arm(crash)?,
        }
    }
    Ok(())
}

impl<DB: Sql> Service<DB> {
    async fn handle(self: Arc<Self>, name: String, plan: Plan, delay: Duration) {
        sleep(delay).await;
        let _turn = self.transactions.acquire().await;
        println!("transaction {name}");
        let patience = if plan == Plan::Disconnect { fastrand::u64(..40) } else { 600_000 };
        match timeout(Duration::from_millis(patience), self.transact(&name, plan)).await {
            Ok(Ok(result)) => println!("{result} {name}"),
            Ok(Err(error)) => println!("warning {:?}", error.to_string()),
            Err(_) => println!("disconnect {name}"),
        }
    }

    async fn transact(&self, name: &str, plan: Plan) -> Result<&'static str> {
        let mut sql = self.pool.begin().await?;
        let key = format!("key-{}", fastrand::u64(..KEYS));
        for index in 0..fastrand::u8(1..=3) {
            // The counter's lock orders the key's transactions.
            let counter = format!("WHERE name = '{key}'");
            DB::ask(&mut sql, format!("UPDATE counters SET total = total + 1 {counter}")).await?;
            let query = format!("SELECT CAST(total AS CHAR(20)) FROM counters {counter}");
            let number = DB::ask(&mut sql, query).await?.pop().context("no counter")?;
            let line = format!("{name}.{index} {key} {}", number.trim());
            self.add(&mut sql, Message::new(&self.topic, line).order_key(&key), "event").await?;
        }
        if plan == Plan::Timer {
            let timer = Message::new(&self.topic, format!("{name}.timer - 0"));
            let delay = Duration::from_millis(fastrand::u64(..3000));
            self.add(&mut sql, timer.deliver_after(delay), "timer").await?;
        } else if plan == Plan::Cancel {
            let newest = "SELECT id FROM events WHERE kind = 'timer' ORDER BY n DESC LIMIT 1";
            if let Some(id) = DB::ask(&mut sql, newest.into()).await?.pop()
                && self.outbox.cancel(&mut sql, &id).await?
            {
                DB::ask(
                    &mut sql,
                    format!("UPDATE events SET kind = 'cancelled' WHERE id = '{id}'"),
                )
                .await?;
                reach(Step::TimerCancelled, name);
            }
        }
        reach(Step::EventsAdded, name);
        // Rows with higher numbers commit meanwhile.
        sleep(Duration::from_millis(fastrand::u64(..20))).await;
        match plan {
            Plan::Rollback => return Ok(sql.rollback().await.map(|()| "rollback")?),
            Plan::PlainCommit => sql.commit().await?,
            _ => self.outbox.commit(sql).await?,
        }
        reach(Step::EventsCommitted, name);
        Ok("commit")
    }

    /// Adds a message to the outbox, and to the table that the audit goes by.
    async fn add(
        &self,
        sql: &mut sqlx::Transaction<'_, DB>,
        message: Message,
        kind: &str,
    ) -> Result<()> {
        let line = String::from_utf8(message.body().to_vec())?;
        let id = self.outbox.add(sql, message).await?;
        let insert =
            format!("INSERT INTO events (id, kind, line) VALUES ('{id}', '{kind}', '{line}')");
        DB::ask(sql, insert).await?;
        Ok(())
    }
}
