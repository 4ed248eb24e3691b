//! An order service with an outbox and an inbox.
//!
//! Creating an order also sets a timer that closes it if it stays unpaid. Paying cancels that
//! timer, and a paid order is shipped once. Every handler is one SQL transaction, so it may be
//! cancelled at any await, and the process may die at any moment: all of it happens, or none.

use std::time::Duration;

use anyhow::{Context, Result, ensure};
use rktmq::sqlx::sqlite::{SqliteConnectOptions, SqliteJournalMode};
use rktmq::sqlx::{self, Sqlite, SqlitePool};
use rktmq::{
    Client, Consumer, Envelope, Filter, Inbox, Message, Order, Outbox, Producer, StoredMessage,
};
use tokio::time::{sleep, timeout};

const TOPIC: &str = "order-events";
const GROUP: &str = "order-service";
/// A shop would allow half an hour.
const TIME_TO_PAY: Duration = Duration::from_secs(2);

const SCHEMA: &str = "
    CREATE TABLE orders (id TEXT PRIMARY KEY, state TEXT NOT NULL, timer TEXT NOT NULL);
    CREATE TABLE shipments (order_id TEXT NOT NULL)";

#[derive(Clone)]
struct Service {
    pool: SqlitePool,
    outbox: Outbox<Sqlite>,
    inbox: Inbox<Sqlite>,
}

impl Service {
    async fn open(pool: SqlitePool) -> Result<Self> {
        let (outbox, inbox) = (Outbox::new(&pool), Inbox::new(&pool, GROUP));
        outbox.create_table().await?;
        inbox.create_table().await?;
        sqlx::raw_sql(SCHEMA).execute(&pool).await?;
        Ok(Self { pool, outbox, inbox })
    }

    async fn create(&self, order: &str) -> Result<()> {
        let mut sql = self.pool.begin().await?;
        self.outbox.add(&mut sql, event("created", order)).await?;
        let timer =
            self.outbox.add(&mut sql, event("overdue", order).deliver_after(TIME_TO_PAY)).await?;
        let insert = sqlx::query("INSERT INTO orders VALUES (?, 'unpaid', ?)");
        insert.bind(order).bind(timer.as_str()).execute(&mut *sql).await?;
        Ok(self.outbox.commit(sql).await?)
    }

    async fn pay(&self, order: &str) -> Result<()> {
        let mut sql = self.pool.begin().await?;
        let update =
            "UPDATE orders SET state = 'paid' WHERE id = ? AND state = 'unpaid' RETURNING timer";
        let timer: Option<String> =
            sqlx::query_scalar(update).bind(order).fetch_optional(&mut *sql).await?;
        let timer = timer.with_context(|| format!("{order} cannot be paid"))?;
        // If it is too late for this, `handle` finds the order paid and leaves it alone.
        self.outbox.cancel(&mut sql, &timer).await?;
        self.outbox.add(&mut sql, event("paid", order)).await?;
        Ok(self.outbox.commit(sql).await?)
    }

    /// The claim, the effects and the events that follow from them commit together.
    async fn handle(&self, message: &StoredMessage) -> Result<()> {
        let (kind, order) = (message.properties().tag(), str::from_utf8(&message.body)?);
        let mut sql = self.pool.begin().await?;
        if !self.inbox.claim(&mut sql, message).await? {
            println!("{order}: a duplicate is dropped");
            return Ok(());
        }
        match kind {
            Some("paid") => {
                sqlx::query("INSERT INTO shipments VALUES (?)")
                    .bind(order)
                    .execute(&mut *sql)
                    .await?;
                self.outbox.add(&mut sql, event("shipped", order)).await?;
            }
            Some("overdue") => {
                let close = "UPDATE orders SET state = 'closed' WHERE id = ? AND state = 'unpaid'";
                if sqlx::query(close).bind(order).execute(&mut *sql).await?.rows_affected() > 0 {
                    self.outbox.add(&mut sql, event("closed", order)).await?;
                }
            }
            _ => {}
        }
        self.outbox.commit(sql).await?;
        println!("{order}: {}", kind.unwrap_or("an event without a tag"));
        Ok(())
    }

    async fn count(&self, query: &'static str) -> Result<i64> {
        Ok(sqlx::query_scalar(query).fetch_one(&self.pool).await?)
    }
}

/// The events of one order arrive in the order in which they were added.
fn event(kind: &str, order: &str) -> Message {
    Message::new(TOPIC, order.to_owned()).tag(kind).order_key(order)
}

#[tokio::main]
async fn main() -> Result<()> {
    let folder = tempfile::tempdir()?;
    let database = SqliteConnectOptions::new().filename(folder.path().join("shop.db"));
    let database = database.create_if_missing(true).journal_mode(SqliteJournalMode::Wal);
    let service = Service::open(SqlitePool::connect_with(database).await?).await?;

    // Taking orders needs no broker.
    service.create("order-1").await?;
    service.create("order-2").await?;
    service.pay("order-1").await?;

    let (name_servers, _testkit) = examples::name_servers().await?;
    let client = Client::connect(name_servers).await?;
    client.create_topic(TOPIC).await?;
    let producer = Producer::builder(&client, GROUP).build().await?;
    let relay = service.outbox.relay(&producer).await?;
    let consumer = Consumer::builder(&client, GROUP).subscribe(TOPIC, Filter::all());
    let consumer = consumer.order(Order::Key).build().await?;

    let handler = service.clone();
    let handling = consumer.run(4, async move |message: Envelope| {
        handler.handle(&message).await?;
        // Brokers may deliver a message twice. This shows what happens then.
        if message.properties().tag() == Some("paid") {
            handler.handle(&message).await?;
        }
        Ok(())
    });
    let watching = async {
        // Three events for each order.
        while service.count("SELECT COUNT(*) FROM rktmq_inbox").await? < 6 {
            sleep(Duration::from_millis(50)).await;
        }
        relay.close().await;
        anyhow::Ok(consumer.close().await?)
    };
    let handling = async {
        handling.await;
        Ok(())
    };
    let finishing = async { tokio::try_join!(handling, watching) };
    timeout(Duration::from_secs(60), finishing).await.context("the events did not arrive")??;
    producer.close().await?;

    if let Err(error) = service.pay("order-2").await {
        println!("{error}: it is closed");
    }
    ensure!(service.count("SELECT COUNT(*) FROM shipments").await? == 1, "not shipped once");
    Ok(())
}
