//! An order service whose events follow its database, also when it crashes in between.

use std::time::Duration;

use rktmq_testkit::{Cluster, Fault, RequestCode};
use rktmq_transaction::sqlx::{self, Sqlite, SqlitePool};
use rktmq_transaction::{Client, LoggedProducer, Message, TransactionLog};

const TOPIC: &str = "orders";

struct Service {
    pool: SqlitePool,
    producer: LoggedProducer<Sqlite>,
}

impl Service {
    async fn start(database: &str, name_servers: &str) -> anyhow::Result<Self> {
        let pool = SqlitePool::connect(database).await?;
        let orders =
            "CREATE TABLE IF NOT EXISTS orders (id INT PRIMARY KEY, cents INT CHECK (cents > 0))";
        sqlx::query(orders).execute(&pool).await?;
        let log = TransactionLog::new(&pool);
        log.create_table().await?;

        let client = Client::connect(name_servers).await?;
        let builder = LoggedProducer::builder(&client, "order-service", log);
        Ok(Self { pool, producer: builder.topics([TOPIC]).build().await? })
    }

    /// An early return rolls back the SQL, and the broker's check then drops the message.
    async fn place(&self, id: i64, cents: i64) -> anyhow::Result<()> {
        let event = Message::new(TOPIC, format!("order {id} is placed")).key(format!("order-{id}"));
        let transaction = self.producer.begin(event).await?;
        let mut sql = self.pool.begin().await?;
        let insert = sqlx::query("INSERT INTO orders VALUES (?, ?)").bind(id).bind(cents);
        insert.execute(&mut *sql).await?;
        transaction.commit(sql).await?;
        Ok(())
    }
}

#[tokio::main]
async fn main() -> anyhow::Result<()> {
    let cluster = Cluster::builder().brokers(1).topic(TOPIC, 4).start().await?;
    let folder = tempfile::tempdir()?;
    let database = format!("sqlite://{}/shop.db?mode=rwc", folder.path().display());
    let service = Service::start(&database, cluster.name_server()).await?;

    service.place(1, 1999).await?;
    if let Err(error) = service.place(2, -5).await {
        println!("order 2 is refused: {error}");
    }
    // Order 3 commits, but the broker does not hear of it, and then the service goes down.
    cluster.broker(0).fail_requests(RequestCode::END_TRANSACTION, [Fault::busy()]);
    service.place(3, 450).await?;
    service.producer.close().await;
    show("before the restart", &service, &cluster).await?;

    let service = Service::start(&database, cluster.name_server()).await?;
    // A real broker asks by itself, within about a minute.
    cluster.check_transactions();
    while !cluster.half_messages().is_empty() {
        tokio::time::sleep(Duration::from_millis(10)).await;
    }
    show("after the broker's check", &service, &cluster).await?;
    service.producer.close().await;
    Ok(())
}

async fn show(when: &str, service: &Service, cluster: &Cluster) -> anyhow::Result<()> {
    let orders: Vec<i64> =
        sqlx::query_scalar("SELECT id FROM orders").fetch_all(&service.pool).await?;
    let events: Vec<_> = cluster.messages(TOPIC).into_iter().map(|event| event.body).collect();
    println!("{when}: the database has {orders:?}, and consumers see {events:?}");
    Ok(())
}
