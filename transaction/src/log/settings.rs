//! The log's settings and schema.

use std::fmt;
use std::time::Duration;

use rktmq_producer::{Error, InvalidInput};
use sqlx::{Pool, Result};

use crate::sql::{Dialect, Table, VERIFY_AFTER};

/// For checks and upkeep, which wait for none of the user's.
const CONNECTIONS: u32 = 4;

/// Where a [`LoggedProducer`](crate::LoggedProducer) records its messages, and for how long.
///
/// Groups and namespaces may share a table, but clusters may not. All processes of a group must use
/// the same table, on the primary database.
///
#[cfg_attr(feature = "sqlite", doc = "```")]
#[cfg_attr(not(feature = "sqlite"), doc = "```ignore")]
/// # use std::time::Duration;
/// # use rktmq_transaction::sqlx::SqlitePool;
/// # use rktmq_transaction::{Client, LoggedProducer, TransactionLog};
/// # #[tokio::main(flavor = "current_thread")]
/// # async fn main() -> Result<(), Box<dyn std::error::Error>> {
/// # let cluster = rktmq_testkit::Cluster::start().await?;
/// # let client = Client::connect(cluster.name_server()).await?;
/// # let folder = tempfile::tempdir()?;
/// # let pool = SqlitePool::connect(&format!("sqlite://{}/db?mode=rwc", folder.path().display())).await?;
/// let log = TransactionLog::new(&pool).table("order_messages")?.recover_after(Duration::from_secs(300));
/// log.create_table().await?;
/// let producer = LoggedProducer::builder(&client, "order-tx", log).topics(["orders"]).build().await?;
/// # producer.close().await;
/// # Ok(()) }
/// ```
pub struct TransactionLog<DB: Dialect> {
    pub(super) table: Table<DB>,
    pub(super) verify_after: Duration,
    pub(super) recover_after: Duration,
    pub(super) retention: Duration,
    pub(super) upkeep_interval: Duration,
}

impl<DB: Dialect> TransactionLog<DB> {
    /// A log in the database that the business transactions run in.
    pub fn new(pool: &Pool<DB>) -> Self {
        Self {
            table: Table::new(pool, "rktmq_transactions", CONNECTIONS),
            verify_after: VERIFY_AFTER,
            recover_after: Duration::from_secs(120),
            retention: Duration::from_secs(72 * 3600),
            upkeep_interval: Duration::from_secs(10),
        }
    }

    /// The table's name, which may start with a schema and a dot. Default: `rktmq_transactions`.
    pub fn table(self, name: impl Into<String>) -> Result<Self, InvalidInput> {
        Ok(Self { table: self.table.named(name.into())?, ..self })
    }

    /// How long after a commit the producer verifies that the broker has the message. Keep it well
    /// above the time that brokers may take to flush and replicate. Default: 30 s.
    pub fn verify_after(self, verify_after: Duration) -> Self {
        Self { verify_after, ..self }
    }

    /// How long a committed message may wait for a check before it is sent again; at least 1 s. A
    /// value below the brokers' check interval causes needless duplicates. Default: 2 min.
    pub fn recover_after(self, recover_after: Duration) -> Self {
        Self { recover_after, ..self }
    }

    /// How long the table keeps the rows of delivered messages, and the *fences* that stop a
    /// rolled-back message's transaction from committing. Default: 72 h, since brokers check no
    /// older message.
    pub fn retention(self, retention: Duration) -> Self {
        Self { retention, ..self }
    }

    /// The pause between rounds of verification, recovery and pruning. Default: 10 s.
    pub fn upkeep_interval(self, upkeep_interval: Duration) -> Self {
        Self { upkeep_interval, ..self }
    }

    /// The statement that creates the table, for a migration tool.
    pub fn schema(&self) -> String {
        let (table, blob, options) = (self.table.name(), DB::SYNTAX.blob, DB::SYNTAX.table_options);
        // The second key is the index for upkeep, in the one form that all three take inline.
        format!(
            "CREATE TABLE IF NOT EXISTS {table} (
    id             VARCHAR(128) NOT NULL PRIMARY KEY,
    format         BIGINT       NOT NULL,
    producer_group VARCHAR(512) NOT NULL,
    state          VARCHAR(16)  NOT NULL,
    changed_ms     BIGINT       NOT NULL,
    broker         {blob},
    topic          VARCHAR(255),
    queue_id       BIGINT,
    flag           BIGINT,
    properties     {blob},
    body           {blob},
    UNIQUE (producer_group, state, changed_ms, id)
){options}"
        )
    }

    /// Creates the table unless it exists. Processes may do so at the same time.
    pub async fn create_table(&self) -> Result<()> {
        self.table.create(&self.schema()).await
    }

    pub(super) fn check_settings(&self) -> Result<(), Error> {
        if self.recover_after < Duration::from_secs(1) {
            return Err(InvalidInput::new("recover after", "it must be at least 1 s").into());
        }
        if self.upkeep_interval.is_zero() {
            return Err(InvalidInput::new("upkeep interval", "it must be above 0").into());
        }
        Ok(())
    }
}

impl<DB: Dialect> Clone for TransactionLog<DB> {
    fn clone(&self) -> Self {
        Self { table: self.table.clone(), ..*self }
    }
}

impl<DB: Dialect> fmt::Debug for TransactionLog<DB> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("TransactionLog").field("table", &self.table.name()).finish_non_exhaustive()
    }
}
