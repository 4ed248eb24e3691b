//! A backlog, emptied by the relay or by a loop that only reads and deletes.

use std::convert::Infallible;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use bench::sql_job::SqlMode;
use bench::{Outcome, Tally};
use rktmq_transaction::sqlx::{Connection, Pool};
use rktmq_transaction::{Message, Outbox, Queue};
use tokio::time::sleep;

use super::{Run, messages};
use crate::database::{Sql, ask};

const TIMERS: u64 = 1_000_000;
const FAILED_ROWS: u64 = 100_000;
const FILLING_BYTES: usize = 128 << 10;
const PAGE_ROWS: usize = 5000;
const PAGE_BYTES: usize = 4 << 20;

pub(super) async fn measure<DB: Sql>(run: &mut Run<'_, DB>) -> Result<Outcome> {
    let (mode, rows, pool) = (run.job.mode, run.job.rows, &run.service.pool);
    run.drop_tables().await?;
    let table = if mode == SqlMode::RelayDrainBallast { "ballasted" } else { "events" };
    let outbox = run.outbox(table).await?;
    if mode == SqlMode::RelayDrainBallast && highest(pool, table).await? == 0 {
        add_ballast(run, &outbox).await?;
    }
    let mut report = DB::Connection::connect_with(&pool.connect_options()).await?;
    if mode == SqlMode::RelayDrainOldSnapshot {
        let level =
            if run.service.database.is_postgres() { "ISOLATION LEVEL REPEATABLE READ" } else { "" };
        DB::ask(&mut report, format!("BEGIN {level}; SELECT id FROM {table}")).await?;
    }
    let before = highest(pool, table).await?;
    add(pool, &outbox, (0..rows).map(|number| run.message(number))).await?;
    if run.service.database.is_postgres() {
        ask(pool, "CHECKPOINT").await?;
    }
    run.ready().await?;

    let time = match mode {
        SqlMode::SelectAndDelete => {
            select_and_delete(pool, PAGE_ROWS.min(PAGE_BYTES / run.job.size)).await?
        }
        _ => relay(run, &outbox, table, before).await?,
    };
    let tally = Tally::default();
    tally.record(Ok::<(), Infallible>(()), rows as u32, Duration::ZERO);
    Ok(tally.outcome(time))
}

async fn highest<DB: Sql>(pool: &Pool<DB>, table: &str) -> Result<i64> {
    let sql = format!("SELECT COALESCE(MAX(seq), 0) FROM {table}");
    DB::numbers(&mut *pool.acquire().await?, sql).await?.pop().context("no row")
}

/// In small steps on a connection of its own, so that this leaves no buffers to count as the relay's.
async fn add<DB: Sql>(
    pool: &Pool<DB>,
    outbox: &Outbox<DB>,
    messages: impl Iterator<Item = Message>,
) -> Result<()> {
    let mut db = pool.acquire().await?.detach();
    let mut sql = db.begin().await?;
    let mut messages = messages.peekable();
    while let Some(next) = messages.peek() {
        let count = (FILLING_BYTES / next.body().len()).max(1);
        outbox.add_all(&mut sql, messages.by_ref().take(count)).await?;
    }
    Ok(sql.commit().await?)
}

/// The failed rows are for a broker that is gone, and are due, so the relay has to deal with them.
async fn add_ballast<DB: Sql>(run: &Run<'_, DB>, outbox: &Outbox<DB>) -> Result<()> {
    let (pool, small) = (&run.service.pool, messages(&run.job.topic, 300)?);
    let lost = |number| small.build(number).order_key(number).queue(Queue::new("gone", 0));
    add(pool, outbox, (0..FAILED_ROWS).map(lost)).await?;
    ask(pool, "UPDATE ballasted SET state = 'failed', failures = 1").await?;
    let timer = |number| small.build(number).deliver_after(Duration::from_secs(86_400));
    add(pool, outbox, (0..TIMERS).map(timer)).await?;
    if run.service.database.is_postgres() {
        // The statistics now say that there is no backlog, as they do when one begins.
        ask(pool, "VACUUM ANALYZE ballasted").await?;
    }
    Ok(())
}

async fn select_and_delete<DB: Sql>(pool: &Pool<DB>, page: usize) -> Result<Duration> {
    let started = Instant::now();
    let mut db = pool.acquire().await?.detach();
    let mut done = 0;
    loop {
        let select = format!("SELECT * FROM events WHERE seq > {done} ORDER BY seq LIMIT {page}");
        let Some(last) = DB::numbers(&mut db, select).await?.pop() else {
            return Ok(started.elapsed());
        };
        DB::ask(&mut db, format!("DELETE FROM events WHERE seq > {done} AND seq <= {last}"))
            .await?;
        done = last;
    }
}

/// Until every row after `before` is deleted, less the wait for `verify_after`.
async fn relay<DB: Sql>(
    run: &Run<'_, DB>,
    outbox: &Outbox<DB>,
    table: &str,
    before: i64,
) -> Result<Duration> {
    let pool = &run.service.pool;
    let last = highest(pool, table).await?;
    let started = Instant::now();
    let relay = outbox.relay(&run.service.producer).await?;
    // The first two questions are cheap, and the third walks over the deleted rows.
    let conditions = [
        format!("seq = {last} AND state <> 'sent'"),
        format!("seq = {last}"),
        format!("seq > {before}"),
    ];
    let mut times: Vec<Duration> = Vec::new();
    for condition in conditions {
        let question = format!("SELECT id FROM {table} WHERE {condition} ORDER BY seq LIMIT 1");
        let mut asked_at = started.elapsed();
        while !ask(pool, &question).await?.is_empty() {
            sleep(Duration::from_millis(20)).await;
            asked_at = started.elapsed();
        }
        times.push(asked_at);
    }
    relay.close().await;
    eprintln!("sent after {:.1?}, and deleted after {:.1?}", times[0], times[2]);
    Ok(times[2] - run.job.verify_after)
}
