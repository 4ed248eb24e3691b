//! `cargo xtask outbox-bench`: the outbox on PostgreSQL and real brokers, beside code without it.

use std::collections::HashMap;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use anyhow::{Context, Result};
use clap::{Args, ValueEnum};
use rktmq_transaction::sqlx::postgres::{PgPool, PgPoolOptions};
use rktmq_transaction::sqlx::{self, Postgres};
use rktmq_transaction::{Client, Interceptor, Message, NewTopic, Outbox, Producer, Sent};
use tokio::sync::oneshot;
use tokio::task::JoinSet;
use tokio::time::{Instant, MissedTickBehavior, interval, sleep};
use xtask::{Cluster, Options, Server};

use crate::database::{Database, Instance, ask};

const TOPIC: &str = "orders";
const BODY_BYTES: usize = 256;
const KEYS: u64 = 1000;
const RATE: u32 = 200;
/// The two ways of sending take turns, for this long at a time.
const TURN: Duration = Duration::from_secs(2);

/// Measure the outbox's latency, drain rate and idle load on PostgreSQL.
#[derive(Args)]
pub(crate) struct Settings {
    /// The servers to run on
    #[arg(long, default_values_t = [Server::V5, Server::Proxy])]
    server: Vec<Server>,
    /// What else the table holds
    #[arg(long, value_enum, default_values_t = [Ballast::None, Ballast::Timers, Ballast::Sent])]
    ballast: Vec<Ballast>,
    /// The number of rows in the backlog, and in the ballast
    #[arg(long, default_value_t = 1_000_000, value_parser = clap::value_parser!(u32).range(10_000..))]
    rows: u32,
}

#[derive(Clone, Copy, Debug, ValueEnum)]
enum Ballast {
    None,
    /// Timers that are not due
    Timers,
    /// Rows that were sent, and are not yet to be verified
    Sent,
}

/// Tells the waiting transactions when their messages are stored.
#[derive(Clone, Default)]
struct Waiters(Arc<Mutex<HashMap<String, oneshot::Sender<Instant>>>>);

impl Interceptor for Waiters {
    fn after_send(&self, sent: &Sent<'_>) {
        if sent.result.is_ok()
            && let Some(waiter) = self.0.lock().unwrap().remove(sent.id.as_str())
        {
            let _ = waiter.send(Instant::now());
        }
    }
}

#[derive(Clone)]
struct Bench {
    pool: PgPool,
    outbox: Outbox<Postgres>,
    producer: Producer,
    waiters: Waiters,
    /// Each of the relay's statements takes a connection from the pool once.
    acquisitions: Arc<AtomicU64>,
    rows: u32,
}

pub(crate) async fn run(settings: Settings) -> Result<()> {
    println!(
        "| Server | Ballast | Bare commit and send | Outbox | Ratio | Row by row | Outbox | Ratio \
         | Verified too | Memory | Idle queries |\n|---|---|--:|--:|--:|--:|--:|--:|--:|--:|--:|"
    );
    for &server in &settings.server {
        let cluster = Cluster::start(Options::new(server).benchmark())?;
        let admin =
            Client::builder(cluster.admin_name_server()).request_timeout(Duration::from_secs(30));
        admin.connect().await?.create_topic(NewTopic::new(TOPIC).queues(4)).await?;
        for &ballast in &settings.ballast {
            let instance = Instance::start(Database::Postgres)?;
            let bench = Bench::new(&instance, &cluster, settings.rows).await?;
            match ballast {
                Ballast::None => {}
                Ballast::Timers => bench.fill("timer", i64::MAX).await?,
                Ballast::Sent => bench.fill("sent", i64::MAX).await?,
            }
            // The statistics now say that there is no backlog, as they do when one begins.
            ask(&bench.pool, "VACUUM ANALYZE rktmq_outbox").await?;
            ask(&bench.pool, "CHECKPOINT").await?;
            let (bare, latency, idle) = bench.latency().await?;
            let Drain { row_by_row, rate, verified_rate, mebibytes } = bench.drain().await?;
            println!(
                "| {server} | {ballast:?} | {bare:.2?} | {latency:.2?} | {:.1} | {row_by_row:.0}/s \
                 | {rate:.0}/s | {:.1} | {verified_rate:.0}/s | {mebibytes} MiB | {idle:.1}/s |",
                latency.div_duration_f64(bare),
                rate / row_by_row,
            );
        }
    }
    Ok(())
}

struct Drain {
    /// Rows a second.
    row_by_row: f64,
    rate: f64,
    /// Until the last row has been verified and deleted, with the wait before that.
    verified_rate: f64,
    /// The most that this process held.
    mebibytes: u64,
}

impl Bench {
    async fn new(instance: &Instance, cluster: &Cluster, rows: u32) -> Result<Self> {
        instance.connect::<Postgres>().await?;
        let acquisitions = Arc::new(AtomicU64::new(0));
        let counter = acquisitions.clone();
        let pool = PgPoolOptions::new().before_acquire(move |_, _| {
            counter.fetch_add(1, Relaxed);
            Box::pin(async { Ok(true) })
        });
        let pool = pool.connect(&instance.url).await?;
        ask(&pool, "CREATE TABLE orders (id BIGSERIAL PRIMARY KEY, customer BIGINT)").await?;
        let outbox = Outbox::new(&pool);
        outbox.create_table().await?;
        let (client, waiters) = (Client::connect(cluster.name_server()).await?, Waiters::default());
        let producer = Producer::builder(&client, "bench").interceptor(waiters.clone());
        let producer = producer.timeout(Duration::from_secs(60)).build().await?;
        Ok(Self { pool, outbox, producer, waiters, acquisitions, rows })
    }

    /// Adds rows as `Outbox::add` would, only faster.
    async fn fill(&self, state: &str, due_ms: i64) -> Result<()> {
        let sql = format!(
            "INSERT INTO rktmq_outbox (format, id, state, due_ms, since_ms, topic, key_hash, \
             key_type, order_key, flag, properties, body, failures) \
             SELECT 1, upper(md5('{state}' || n)), '{state}', {due_ms}, 0, '{TOPIC}', n % {KEYS}, \
             'text', convert_to('key-' || n % {KEYS}, 'UTF8'), 0, '', \
             convert_to(repeat(md5(n::TEXT), {BODY_BYTES} / 32), 'UTF8'), 0 \
             FROM generate_series(1, {}) n",
            self.rows
        );
        ask(&self.pool, &sql).await?;
        Ok(())
    }

    /// The median times from `commit` to stored, without and with the outbox, and then the idle
    /// relay's queries a second.
    async fn latency(&self) -> Result<(Duration, Duration, f64)> {
        let relay = self.outbox.relay(&self.producer).await?;
        let (mut bare, mut with_outbox) = (Vec::new(), Vec::new());
        for round in 0..6 {
            // The first round warms up the connections and the JVMs.
            if round == 1 {
                (bare, with_outbox) = (Vec::new(), Vec::new());
            }
            bare.extend(self.turn(false).await?);
            with_outbox.extend(self.turn(true).await?);
        }
        relay.close().await;
        ask(&self.pool, "DELETE FROM rktmq_outbox WHERE sent_broker IS NOT NULL").await?;

        let relay = self.outbox.relay(&self.producer).await?;
        let before = self.acquisitions.load(Relaxed);
        sleep(Duration::from_secs(10)).await;
        let idle = (self.acquisitions.load(Relaxed) - before) as f64 / 10.0;
        relay.close().await;
        Ok((median(bare), median(with_outbox), idle))
    }

    /// Starts transactions at a fixed rate, whether or not the earlier ones have ended.
    async fn turn(&self, uses_outbox: bool) -> Result<Vec<Duration>> {
        let mut ticks = interval(Duration::from_secs(1) / RATE);
        ticks.set_missed_tick_behavior(MissedTickBehavior::Skip);
        let (mut transactions, started) = (JoinSet::new(), Instant::now());
        while started.elapsed() < TURN {
            ticks.tick().await;
            transactions.spawn(self.clone().transact(uses_outbox));
        }
        transactions.join_all().await.into_iter().collect()
    }

    async fn transact(self, uses_outbox: bool) -> Result<Duration> {
        let customer = fastrand::u64(..KEYS);
        let message =
            Message::new(TOPIC, vec![b'x'; BODY_BYTES]).order_key(format!("key-{customer}"));
        let mut sql = self.pool.begin().await?;
        let insert = sqlx::query("INSERT INTO orders (customer) VALUES ($1)").bind(customer as i64);
        insert.execute(&mut *sql).await?;
        if !uses_outbox {
            let started = Instant::now();
            sql.commit().await?;
            self.producer.send(message).await?;
            return Ok(started.elapsed());
        }
        let id = self.outbox.add(&mut sql, message).await?;
        let (waiter, stored) = oneshot::channel();
        self.waiters.0.lock().unwrap().insert(id.to_string(), waiter);
        let started = Instant::now();
        self.outbox.commit(sql).await?;
        Ok(stored.await? - started)
    }

    async fn drain(&self) -> Result<Drain> {
        self.fill("ready", 0).await?;
        ask(&self.pool, "CHECKPOINT").await?;
        let (one_by_one, row_by_row) = self.drain_row_by_row().await?;
        let rows = f64::from(self.rows - one_by_one);

        let (started, mut mebibytes) = (Instant::now(), 0);
        let relay = self.outbox.relay(&self.producer).await?;
        let mut rates = Vec::new();
        for states in [&["ready", "failed", "held"][..], &["sent"]] {
            while self.has_rows(states).await? {
                mebibytes = mebibytes.max(resident_mebibytes()?);
                sleep(Duration::from_millis(200)).await;
            }
            rates.push(rows / started.elapsed().as_secs_f64());
        }
        relay.close().await;
        Ok(Drain { row_by_row, rate: rates[0], verified_rate: rates[1], mebibytes })
    }

    /// The simplest relay, for a few seconds. Returns its count of rows, and its rate.
    async fn drain_row_by_row(&self) -> Result<(u32, f64)> {
        let (started, mut count) = (Instant::now(), 0);
        while started.elapsed() < Duration::from_secs(5) && count < self.rows / 2 {
            let next = "SELECT seq, order_key, body FROM rktmq_outbox WHERE state = 'ready' \
                        ORDER BY due_ms, seq LIMIT 1";
            let (seq, key, body): (i64, Vec<u8>, Vec<u8>) =
                sqlx::query_as(next).fetch_one(&self.pool).await?;
            self.producer
                .send(Message::new(TOPIC, body).order_key(String::from_utf8(key)?))
                .await?;
            sqlx::query("DELETE FROM rktmq_outbox WHERE seq = $1")
                .bind(seq)
                .execute(&self.pool)
                .await?;
            count += 1;
        }
        Ok((count, f64::from(count) / started.elapsed().as_secs_f64()))
    }

    /// Leaves out the ballast.
    async fn has_rows(&self, states: &[&str]) -> Result<bool> {
        for state in states {
            let sql = format!(
                "SELECT state FROM rktmq_outbox WHERE state = '{state}' AND due_ms < {} \
                 ORDER BY due_ms DESC, seq DESC LIMIT 1",
                i64::MAX
            );
            if !ask(&self.pool, &sql).await?.is_empty() {
                return Ok(true);
            }
        }
        Ok(false)
    }
}

fn median(mut times: Vec<Duration>) -> Duration {
    times.sort();
    times[times.len() / 2]
}

fn resident_mebibytes() -> Result<u64> {
    let status = std::fs::read_to_string("/proc/self/status")?;
    let line = status.lines().find_map(|line| line.strip_prefix("VmRSS:")).context("no VmRSS")?;
    Ok(line.trim().trim_end_matches(" kB").parse::<u64>()? >> 10)
}
