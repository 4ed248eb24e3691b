//! An order service to copy: an HTTP API that writes to an outbox, and a worker with an inbox.
//!
//! ```sh
//! cargo run --example order_service --features sqlite
//! curl -X PUT  localhost:8080/orders/42           # it closes itself if it stays unpaid
//! curl -X POST localhost:8080/orders/42/payment   # the worker then ships it, once
//! curl localhost:8080/orders/42
//! ```
//!
//! Each request and each message is one SQL transaction. So it may fail, be cancelled at any await
//! or die with the process: all of it happens, or none. `prometheus/alerts.yml` has its alerts.

use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use axum::extract::{Path, State};
use axum::http::StatusCode;
use axum::response::{IntoResponse, Response};
use axum::routing::{get, post};
use axum::{Router, serve};
use clap::Parser;
use metrics_exporter_prometheus::{PrometheusBuilder, PrometheusHandle};
use opentelemetry_sdk::trace::SdkTracerProvider;
use rktmq::opentelemetry::trace::TracerProvider;
use rktmq::sqlx::{self, Decode, Encode, Executor, IntoArguments, Pool, Postgres, Sqlite, Type};
use rktmq::transaction::Dialect;
use rktmq::{
    Client, ClientBuilder, ClientConfig, Consumer, ConsumerConfig, Envelope, ErrorKind, Filter,
    Inbox, Message, Order, Outbox, Producer, ProducerConfig, TraceContext, testkit,
};
use tokio::net::TcpListener;
use tokio::time::{sleep, timeout};
use tokio_util::sync::CancellationToken;
use tracing::{error, info, instrument, warn};
use tracing_subscriber::filter::{EnvFilter, LevelFilter};
use tracing_subscriber::prelude::*;

const TOPIC: &str = "order-events";
const GROUP: &str = "order-service";
/// Fewer than the pool's ten connections, so that the worker leaves some to the API.
const HANDLERS: usize = 6;
const REQUEST_DRAIN_TIME: Duration = Duration::from_secs(10);

const SCHEMA: &str = "
    CREATE TABLE IF NOT EXISTS orders (id BIGINT PRIMARY KEY, state TEXT NOT NULL);
    CREATE TABLE IF NOT EXISTS shipments (order_id BIGINT NOT NULL)";

/// An order service. It also reads RUST_LOG and the RKTMQ_* and OTEL_* variables.
#[derive(Parser)]
struct Settings {
    /// A postgres:// or sqlite:// URL [default: a temporary SQLite file]
    #[arg(long, env, hide_env_values = true, requires = "namesrv_addr")]
    database_url: Option<String>,
    /// The name servers [default: a stand-in cluster in this process]
    #[arg(long, env, requires = "database_url")]
    namesrv_addr: Option<String>,
    /// Where to serve HTTP
    #[arg(long, env, default_value = "127.0.0.1:8080")]
    listen_addr: String,
    /// An order that is still unpaid after this time is closed
    #[arg(long, env, default_value = "30m", value_parser = humantime::parse_duration)]
    time_to_pay: Duration,
}

#[tokio::main]
async fn main() -> Result<()> {
    let settings = Settings::parse();
    let traces = start_tracing()?;

    // A real server never meets a throwaway one, which would swallow its events.
    if let (Some(url), Some(name_servers)) = (&settings.database_url, &settings.namesrv_addr) {
        start(url, name_servers, &settings).await?;
    } else {
        warn!("this is a trial, which keeps nothing; set DATABASE_URL and NAMESRV_ADDR");
        let folder = tempfile::tempdir()?;
        let url = format!("sqlite://{}?mode=rwc", folder.path().join("shop.db").display());
        let stand_in = testkit::Cluster::start().await?;
        start(&url, stand_in.name_server(), &settings).await?;
    }
    if let Err(error) = traces.shutdown() {
        warn!(%error, "the last traces were not exported");
    }
    Ok(())
}

async fn start(database_url: &str, name_servers: &str, settings: &Settings) -> Result<()> {
    let mut config = ClientConfig::from_env()?;
    config.name_servers = name_servers.into();
    let client = ClientBuilder::from_config(&config).connect().await?;
    // Creating needs every broker and an operator's rights, so it is done only if it must be.
    if client.read_queues(TOPIC).await.is_err_and(|it| it.kind() == ErrorKind::TopicNotFound) {
        client.create_topic(TOPIC).await?;
    }
    if database_url.starts_with("sqlite:") {
        let pool: Pool<Sqlite> = Pool::connect(database_url).await?;
        sqlx::query("PRAGMA journal_mode = WAL").execute(&pool).await?;
        Shop::new(pool, settings).run(client, settings).await
    } else {
        let pool: Pool<Postgres> = Pool::connect(database_url).await?;
        Shop::new(pool, settings).run(client, settings).await
    }
}

struct Shop<DB: Dialect> {
    pool: Pool<DB>,
    outbox: Outbox<DB>,
    inbox: Inbox<DB>,
    time_to_pay: Duration,
}

// A service that has one database names it, and needs none of these bounds.
impl<DB: Dialect> Shop<DB>
where
    for<'c> &'c mut DB::Connection: Executor<'c, Database = DB>,
    DB::Arguments: IntoArguments<DB>,
    i64: Type<DB> + for<'q> Encode<'q, DB>,
    String: Type<DB> + for<'r> Decode<'r, DB>,
    usize: sqlx::ColumnIndex<DB::Row>,
{
    fn new(pool: Pool<DB>, settings: &Settings) -> Arc<Self> {
        let outbox = Outbox::new(&pool);
        let inbox = Inbox::new(&pool, GROUP);
        Arc::new(Self { pool, outbox, inbox, time_to_pay: settings.time_to_pay })
    }

    /// Serves until Ctrl-C or SIGTERM.
    async fn run(self: Arc<Self>, client: Client, settings: &Settings) -> Result<()> {
        let stop = CancellationToken::new();
        let on_signal = stop.clone();
        ctrlc::set_handler(move || on_signal.cancel())?;
        // The recorder must be there before the producer and the consumer are built.
        let metrics = start_metrics()?;

        // On PostgreSQL, one of two processes that make a table at once fails.
        if sqlx::raw_sql(SCHEMA).execute(&self.pool).await.is_err() {
            sqlx::raw_sql(SCHEMA).execute(&self.pool).await?;
        }
        self.outbox.create_table().await?;
        self.inbox.create_table().await?;

        let producer = Producer::builder(&client, GROUP)
            .interceptor(TraceContext)
            .config(&ProducerConfig::from_env()?)
            .build()
            .await?;
        let relay = self.outbox.relay(&producer).await?;
        let consumer = Consumer::builder(&client, GROUP)
            .subscribe(TOPIC, Filter::tags(["paid", "overdue"]))
            .order(Order::Key)
            .config(&ConsumerConfig::from_env()?)
            .build()
            .await?;

        let worker = consumer.clone();
        let routes = Router::new()
            .route("/orders/{id}", get(Self::show).put(Self::create))
            .route("/orders/{id}/payment", post(Self::pay))
            .route("/ready", get(move |State(shop)| Self::ready(shop, worker)))
            .route("/metrics", get(async move || metrics.render()))
            .with_state(self.clone());
        let listener = TcpListener::bind(&settings.listen_addr).await?;
        info!("listening on http://{}", listener.local_addr()?);
        let api = serve(listener, routes).with_graceful_shutdown(stop.clone().cancelled_owned());
        let api = tokio::spawn(api.into_future());

        // Things close in the order in which messages flow.
        let working = consumer.run_with(HANDLERS, |event| self.handle(event));
        let stopping = async {
            stop.cancelled().await;
            let (answered, closed) =
                tokio::join!(timeout(REQUEST_DRAIN_TIME, api), consumer.close());
            // A slow client or a slow handler is no reason for a deploy to fail.
            if answered.is_err() {
                warn!("some requests were not answered");
            }
            if let Err(error) = closed {
                warn!(%error, "some events will be delivered again");
            }
        };
        tokio::join!(working, stopping);
        relay.close().await;
        producer.close().await?;
        client.close().await;
        Ok(())
    }

    /// Needs no broker, and is safe to repeat.
    #[instrument(skip(shop))]
    async fn create(State(shop): State<Arc<Self>>, Path(id): Path<i64>) -> Answer<StatusCode> {
        let mut sql = shop.pool.begin().await?;
        let insert = "INSERT INTO orders VALUES ($1, 'unpaid') ON CONFLICT DO NOTHING RETURNING id";
        if !Self::changes(&mut sql, insert, id).await? {
            return Ok(StatusCode::OK);
        }
        let timer = event("overdue", id).id(timer_id(id)).deliver_after(shop.time_to_pay);
        shop.outbox.add_all(&mut sql, [event("created", id), timer]).await?;
        shop.outbox.commit(sql).await?;
        Ok(StatusCode::CREATED)
    }

    /// Is safe to repeat too.
    #[instrument(skip(shop))]
    async fn pay(State(shop): State<Arc<Self>>, Path(id): Path<i64>) -> Answer<StatusCode> {
        let mut sql = shop.pool.begin().await?;
        let pay =
            "UPDATE orders SET state = 'paid' WHERE id = $1 AND state = 'unpaid' RETURNING id";
        if !Self::changes(&mut sql, pay, id).await? {
            return Ok(match Self::state(&mut sql, id).await?.as_deref() {
                Some("paid" | "shipped") => StatusCode::OK,
                Some("closed") => StatusCode::CONFLICT,
                _ => StatusCode::NOT_FOUND,
            });
        }
        // If it is too late for this, the worker finds the order paid and leaves it alone.
        shop.outbox.cancel(&mut sql, timer_id(id)).await?;
        shop.outbox.add(&mut sql, event("paid", id)).await?;
        shop.outbox.commit(sql).await?;
        Ok(StatusCode::OK)
    }

    async fn show(State(shop): State<Arc<Self>>, Path(id): Path<i64>) -> Answer<Response> {
        let state = Self::state(&mut *shop.pool.acquire().await?, id).await?;
        Ok(state.ok_or(StatusCode::NOT_FOUND).into_response())
    }

    /// The API needs only the database. If a dead broker failed this check, it would fail in every
    /// process at once, so the worker's trouble is only told.
    async fn ready(shop: Arc<Self>, worker: Consumer) -> Answer<String> {
        timeout(Duration::from_secs(2), sqlx::query("SELECT 1").execute(&shop.pool)).await??;
        Ok(match worker.check_health().await {
            Ok(()) => "ready".into(),
            Err(error) => format!("ready, but the worker is not: {error}"),
        })
    }

    /// The claim, the effects and the events that follow commit together. After an error, the event
    /// comes again before any later one of its order.
    async fn handle(&self, message: Envelope) -> Result<()> {
        // A malformed event can never succeed.
        let id: i64 = message.json().inspect_err(|_| message.dead_letter())?;
        let mut sql = self.pool.begin().await?;
        if !self.inbox.claim(&mut sql, &message).await? {
            return Ok(());
        }
        let ship = "UPDATE orders SET state = 'shipped' WHERE id = $1 RETURNING id";
        let close =
            "UPDATE orders SET state = 'closed' WHERE id = $1 AND state = 'unpaid' RETURNING id";
        if message.tag() == Some("paid") && Self::changes(&mut sql, ship, id).await? {
            sqlx::query("INSERT INTO shipments VALUES ($1)").bind(id).execute(&mut *sql).await?;
            self.outbox.add(&mut sql, event("shipped", id)).await?;
        }
        if message.tag() == Some("overdue") && Self::changes(&mut sql, close, id).await? {
            self.outbox.add(&mut sql, event("closed", id)).await?;
        }
        Ok(self.outbox.commit(sql).await?)
    }

    async fn state(sql: &mut DB::Connection, id: i64) -> Result<Option<String>> {
        let select = sqlx::query_scalar("SELECT state FROM orders WHERE id = $1").bind(id);
        Ok(select.fetch_optional(sql).await?)
    }

    /// Whether the statement has changed the order. That locks its row, which keeps its events in order.
    async fn changes(sql: &mut DB::Connection, statement: &'static str, id: i64) -> Result<bool> {
        Ok(sqlx::query(statement).bind(id).fetch_optional(sql).await?.is_some())
    }
}

/// The events of one order arrive in the order in which they were added.
fn event(kind: &str, id: i64) -> Message {
    Message::new(TOPIC, id.to_string()).tag(kind).key(id.to_string()).order_key(id)
}

fn timer_id(order: i64) -> String {
    format!("overdue-{order}")
}

type Answer<T> = Result<T, Unavailable>;

/// A failed request. The log gets its cause, and the caller may try again.
struct Unavailable(anyhow::Error);

impl<E: Into<anyhow::Error>> From<E> for Unavailable {
    fn from(error: E) -> Self {
        Self(error.into())
    }
}

impl IntoResponse for Unavailable {
    fn into_response(self) -> Response {
        error!("a request failed: {:#}", self.0);
        StatusCode::SERVICE_UNAVAILABLE.into_response()
    }
}

/// Logs as `RUST_LOG` says. One trace runs from a request through the outbox to the worker.
fn start_tracing() -> Result<SdkTracerProvider> {
    let mut provider = SdkTracerProvider::builder();
    if std::env::var_os("OTEL_EXPORTER_OTLP_ENDPOINT").is_some() {
        let exporter = opentelemetry_otlp::SpanExporter::builder().with_http().build()?;
        provider = provider.with_batch_exporter(exporter);
    }
    let provider = provider.build();
    let spans = rktmq::tracing_opentelemetry::layer().with_tracer(provider.tracer(GROUP));
    let log_filter = EnvFilter::try_from_default_env().unwrap_or_else(|_| "info".into());
    tracing_subscriber::registry()
        .with(spans.with_filter(LevelFilter::INFO))
        .with(tracing_subscriber::fmt::layer().with_filter(log_filter))
        .try_init()?;
    Ok(provider)
}

fn start_metrics() -> Result<PrometheusHandle> {
    let metrics = PrometheusBuilder::new().install_recorder()?;
    let recorder = metrics.clone();
    // Without this, histograms would grow while nobody scrapes them.
    tokio::spawn(async move {
        loop {
            sleep(Duration::from_secs(5)).await;
            recorder.run_upkeep();
        }
    });
    Ok(metrics)
}
