//! A service's SQLite database and its cluster.
//!
//! SQLite works on its own threads and clock, so time runs in these tests, and rows are aged by hand.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::time::Duration;

use anyhow::Result;
use rktmq_testkit::{Builder, Cluster, Fault, Frame, RequestCode, ResponseCode};
use rktmq_transaction::sqlx::sqlite::{SqliteConnectOptions, SqliteJournalMode, SqliteSynchronous};
use rktmq_transaction::sqlx::{self, Sqlite, SqlitePool};
use rktmq_transaction::{
    LoggedProducer, Message, MessageId, Outbox, Producer, Settlement, TransactionLog,
};
use tempfile::TempDir;

use crate::support::*;

pub(crate) struct Shop {
    pub(crate) cluster: Cluster,
    pub(crate) pool: SqlitePool,
    _folder: TempDir,
}

impl Shop {
    pub(crate) async fn new(change: impl FnOnce(Builder) -> Builder) -> Result<Self> {
        let folder = tempfile::tempdir()?;
        let options = SqliteConnectOptions::new()
            .filename(folder.path().join("shop.db"))
            .create_if_missing(true)
            .journal_mode(SqliteJournalMode::Wal)
            .synchronous(SqliteSynchronous::Off);
        let pool = SqlitePool::connect_with(options).await?;
        let shop = Self { cluster: cluster(change).await?, pool, _folder: folder };
        shop.run("CREATE TABLE orders (id INTEGER PRIMARY KEY)").await?;
        shop.log().create_table().await?;
        Ok(shop)
    }

    pub(crate) fn log(&self) -> TransactionLog<Sqlite> {
        TransactionLog::new(&self.pool).upkeep_interval(Duration::MAX)
    }

    /// A new handle, as one more process would have.
    pub(crate) async fn outbox(&self) -> Result<Outbox<Sqlite>> {
        let outbox = Outbox::new(&self.pool);
        outbox.create_table().await?;
        Ok(outbox)
    }

    /// A plain producer on a client of its own.
    pub(crate) async fn producer(&self) -> Result<Producer> {
        Ok(Producer::builder(&client(&self.cluster).await?, "relay").build().await?)
    }

    /// Commits messages in one transaction.
    pub(crate) async fn publish(
        &self,
        outbox: &Outbox<Sqlite>,
        messages: impl IntoIterator<Item = Message>,
    ) -> Result<Vec<MessageId>> {
        let (mut sql, mut ids) = (self.pool.begin().await?, Vec::new());
        for message in messages {
            ids.push(outbox.add(&mut sql, message).await?);
        }
        outbox.commit(sql).await?;
        Ok(ids)
    }

    /// Lets the wait before the search for the sent messages pass, and some minutes more.
    pub(crate) async fn age_sent_rows(&self) -> Result<()> {
        self.run("UPDATE rktmq_outbox SET due_ms = due_ms - 900000 WHERE state = 'sent'").await
    }

    pub(crate) async fn outbox_states(&self) -> Vec<String> {
        self.column("SELECT state FROM rktmq_outbox ORDER BY seq").await
    }

    pub(crate) async fn outbox_is(&self, states: &[&str]) {
        until(&format!("{states:?}"), async || self.outbox_states().await == states).await;
    }

    /// One more process of the service, past its first round of upkeep.
    pub(crate) async fn process(&self) -> Result<LoggedProducer<Sqlite>> {
        let builder = LoggedProducer::builder(&client(&self.cluster).await?, GROUP, self.log());
        let producer = builder.topics([TOPIC]).build().await?;
        tokio::task::yield_now().await;
        producer.upkeep().await?;
        Ok(producer)
    }

    /// A SQL transaction that has added an order.
    pub(crate) async fn work(&self) -> Result<sqlx::Transaction<'static, Sqlite>> {
        let mut sql = self.pool.begin().await?;
        sqlx::query("INSERT INTO orders VALUES (NULL)").execute(&mut *sql).await?;
        Ok(sql)
    }

    /// Commits an order of which the broker does not hear.
    pub(crate) async fn unheard(
        &self,
        producer: &LoggedProducer<Sqlite>,
        message: Message,
    ) -> Result<()> {
        let fault = Fault::error(ResponseCode::SYSTEM_BUSY, "");
        self.cluster.broker(0).fail_requests(RequestCode::END_TRANSACTION, [fault]);
        let settlement = producer.begin(message).await?.commit(self.work().await?).await?;
        assert_eq!(settlement, Settlement::LeftToCheck);
        Ok(())
    }

    pub(crate) async fn run(&self, sql: &'static str) -> Result<()> {
        Ok(sqlx::raw_sql(sql).execute(&self.pool).await.map(drop)?)
    }

    pub(crate) async fn age_rows(&self) -> Result<()> {
        self.run("UPDATE rktmq_transactions SET changed_ms = 0").await
    }

    pub(crate) async fn column(&self, sql: &'static str) -> Vec<String> {
        sqlx::query_scalar(sql).fetch_all(&self.pool).await.unwrap()
    }

    pub(crate) async fn states(&self) -> Vec<String> {
        self.column("SELECT state FROM rktmq_transactions ORDER BY state").await
    }

    /// How many orders there are, and how many messages.
    pub(crate) async fn counts(&self) -> (usize, usize) {
        (self.column("SELECT '' FROM orders").await.len(), bodies(&self.cluster).len())
    }

    pub(crate) async fn sent(&self) {
        until("the note of the commit", async || self.states().await == ["sent"]).await;
    }

    /// Lets the wait for the brokers' flush pass, and expects the one message to be found.
    pub(crate) async fn verify(&self, producer: &LoggedProducer<Sqlite>) -> Result<()> {
        self.sent().await;
        self.age_rows().await?;
        let done = producer.upkeep().await?;
        assert_eq!((done.delivered, done.resent), (1, 0));
        assert!(
            self.column("SELECT id FROM rktmq_transactions WHERE body NOTNULL").await.is_empty()
        );
        Ok(())
    }
}

/// Has the broker refuse every request that holds `body`, while the returned flag is set.
pub(crate) fn refuse(shop: &Shop, body: &'static str) -> Arc<AtomicBool> {
    let is_on = Arc::new(AtomicBool::new(true));
    let flag = is_on.clone();
    shop.cluster.broker(0).script_sends(move |send: &Frame| {
        let is_in = send.body.windows(body.len()).any(|part| part == body.as_bytes());
        (is_in && flag.load(SeqCst)).then(|| Fault::error(ResponseCode::MESSAGE_ILLEGAL, "no"))
    });
    is_on
}
