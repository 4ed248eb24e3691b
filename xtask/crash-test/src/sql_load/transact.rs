//! Business transactions, with the outbox, the inbox, the transaction log or one more insert.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use bench::sql_job::SqlMode;
use bench::{Outcome, Tally};
use futures_util::future::join_all;
use rktmq_transaction::{Inbox, Interceptor, LoggedProducer, Message, Outbox, Producer, Sent};
use rktmq_transaction::{StoredMessage, TransactionLog};
use tokio::sync::Notify;
use tokio::time::sleep;

use super::{CALLERS, Run};
use crate::database::{Sql, ask};

const LEAD_IN: Duration = Duration::from_secs(1);
/// Long enough for the relay to fall back to its slowest polling.
const IDLE_TIME: Duration = Duration::from_millis(700);
const WAKES: u64 = 15;

enum Means<DB: Sql> {
    Insert,
    Outbox(Outbox<DB>),
    Inbox(Inbox<DB>),
    Log(LoggedProducer<DB>),
}

/// Where messages are verified, the load first runs for `verify_after`. So the measured window has
/// to verify as many as it adds.
pub(super) async fn measure<DB: Sql>(run: &mut Run<'_, DB>) -> Result<Outcome> {
    let (service, verify_after) = (run.service, run.job.verify_after);
    run.drop_tables().await?;
    let columns = format!("id {}, body {}", service.database.serial(), service.database.blob());
    for table in ["orders", "copies"] {
        ask(&service.pool, &format!("CREATE TABLE {table} ({columns})")).await?;
    }
    let mut relay = None;
    let means = match run.job.mode {
        SqlMode::Outbox => {
            let outbox = run.outbox("events").await?;
            relay = Some(outbox.relay(&service.producer).await?);
            Means::Outbox(outbox)
        }
        SqlMode::Inbox => {
            let inbox = Inbox::new(&service.pool, "bench");
            inbox.create_table().await?;
            Means::Inbox(inbox)
        }
        SqlMode::Logged => {
            // The default is a third of the default `verify_after`. A shorter one spreads the same
            // work evenly, so that a window has its share.
            let log = TransactionLog::new(&service.pool).verify_after(verify_after);
            let log = log.upkeep_interval(verify_after / 60);
            log.create_table().await?;
            Means::Log(LoggedProducer::builder(&service.client, "bench-log", log).build().await?)
        }
        _ => Means::Insert,
    };
    let lead_in = if run.job.mode.stores() { verify_after + LEAD_IN } else { LEAD_IN };
    load(run, &means, lead_in).await?;
    run.ready().await?;
    let outcome = load(run, &means, run.job.window).await?;

    if let Some(relay) = relay {
        relay.close().await;
    }
    if let Means::Log(producer) = means {
        producer.close().await;
    }
    Ok(outcome)
}

/// The time ends when the relay has sent everything.
async fn load<DB: Sql>(run: &Run<'_, DB>, means: &Means<DB>, time: Duration) -> Result<Outcome> {
    let tally = Tally::default();
    let offered = AtomicU64::new(0);
    let started = Instant::now();
    let caller = async |_| {
        while started.elapsed() < time {
            let message = run.message(offered.fetch_add(1, Relaxed));
            let began = Instant::now();
            let result = transact(run, means, message).await;
            tally.record(result, 1, began.elapsed());
        }
    };
    join_all((0..CALLERS).map(caller)).await;
    if let Means::Outbox(outbox) = means {
        while outbox.backlog().await?.messages > 0 {
            sleep(Duration::from_millis(10)).await;
        }
    }
    Ok(tally.outcome(started.elapsed()))
}

async fn transact<DB: Sql>(run: &Run<'_, DB>, means: &Means<DB>, message: Message) -> Result<()> {
    let service = run.service;
    let body = message.body().clone();
    let argument = if service.database.is_postgres() { "$1" } else { "?" };
    let insert = |table: &str| format!("INSERT INTO {table} (body) VALUES ({argument})");
    let half = match means {
        Means::Log(producer) => {
            Some(producer.begin(Message::new(message.topic(), body.clone())).await?)
        }
        _ => None,
    };
    let mut sql = service.pool.begin().await?;
    if let Means::Inbox(inbox) = means {
        let mut received = StoredMessage::new(message.topic(), body.clone());
        received.wire_properties = format!("UNIQ_KEY\u{1}{}", service.producer.new_id()).into();
        ensure!(inbox.claim(&mut sql, &received).await?, "a new message was known");
    }
    DB::insert(&mut sql, insert("orders"), &body).await?;
    match (means, half) {
        (Means::Outbox(outbox), _) => {
            outbox.add(&mut sql, message).await?;
            outbox.commit(sql).await?;
        }
        (Means::Inbox(inbox), _) => inbox.commit(sql).await?,
        (_, Some(half)) => drop(half.commit(sql).await?),
        (_, None) => {
            DB::insert(&mut sql, insert("copies"), &body).await?;
            sql.commit().await?;
        }
    }
    Ok(())
}

struct Stored(Arc<Notify>);

impl Interceptor for Stored {
    fn after_send(&self, _: &Sent<'_>) {
        self.0.notify_one();
    }
}

/// The time from the start of a lone commit until a broker has its message. The relay belongs to
/// another `Outbox`, so only the database can wake it, as in another process.
pub(super) async fn wake<DB: Sql>(run: &mut Run<'_, DB>) -> Result<Outcome> {
    run.drop_tables().await?;
    let stored = Arc::new(Notify::new());
    let producer = Producer::builder(&run.service.client, "bench-wake");
    let producer = producer.interceptor(Stored(stored.clone())).build().await?;
    let relay = run.outbox("events").await?.relay(&producer).await?;
    let outbox = run.outbox("events").await?;
    run.ready().await?;

    let tally = Tally::default();
    let started = Instant::now();
    for number in 0..WAKES {
        sleep(IDLE_TIME).await;
        let mut sql = run.service.pool.begin().await?;
        outbox.add(&mut sql, run.message(number)).await?;
        let began = Instant::now();
        let result = outbox.commit(sql).await;
        stored.notified().await;
        tally.record(result, 1, began.elapsed());
    }
    relay.close().await;
    Ok(tally.outcome(started.elapsed()))
}
