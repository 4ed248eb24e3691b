//! The user's side of the outbox.

use std::fmt;
use std::sync::Arc;
use std::time::{Duration, UNIX_EPOCH};

use rktmq_producer::protocol::IdGenerator;
use rktmq_producer::{InvalidInput, Message, MessageId, Producer};
use sqlx::Pool;
use tokio::sync::Notify;

use super::entry::{self, COLUMNS};
use super::relay::Relay;
use super::rows::{Rows, list};
use super::status::{self, Backlog, FailedMessage};
use crate::sql::Value::Text;
use crate::sql::{Dialect, Row, SqlError, Table, VERIFY_AFTER, millis, short_digest, unindexed};

/// The longest name that leaves room for the suffix `_lease`.
const MAX_TABLE_NAME: usize = 57;

/// Messages that are delivered if and only if a SQL transaction commits, at least once each.
///
/// [`add`](Self::add) writes them to a table, and needs no broker. A [`relay`](Self::relay) sends
/// them afterwards. Keep one `Outbox` for the process; clones share everything.
///
#[cfg_attr(feature = "sqlite", doc = "```")]
#[cfg_attr(not(feature = "sqlite"), doc = "```ignore")]
/// use std::time::Duration;
///
/// use rktmq_transaction::sqlx::SqlitePool;
/// use rktmq_transaction::{Client, Message, Outbox, Producer};
///
/// # #[tokio::main(flavor = "current_thread")]
/// # async fn main() -> Result<(), Box<dyn std::error::Error>> {
/// # let cluster = rktmq_testkit::Cluster::start().await?;
/// # let client = Client::connect(cluster.name_server()).await?;
/// # let folder = tempfile::tempdir()?;
/// # let pool = SqlitePool::connect(&format!("sqlite://{}/db?mode=rwc", folder.path().display())).await?;
/// let outbox = Outbox::new(&pool);
/// outbox.create_table().await?;
/// let producer = Producer::builder(&client, "order-service").build().await?;
/// let relay = outbox.relay(&producer).await?;
///
/// let mut sql = pool.begin().await?;
/// outbox.add(&mut sql, Message::new("orders", "created").order_key("order-42")).await?;
/// let close = Message::new("timeouts", "42").deliver_after(Duration::from_secs(1800));
/// let timer = outbox.add(&mut sql, close).await?;
/// outbox.commit(sql).await?;
///
/// let mut sql = pool.begin().await?;
/// assert!(outbox.cancel(&mut sql, &timer).await?);
/// outbox.commit(sql).await?;
///
/// relay.close().await;
/// assert_eq!(cluster.messages("orders").len(), 1);
/// # Ok(()) }
/// ```
pub struct Outbox<DB: Dialect> {
    table: Table<DB>,
    verify_after: Duration,
    retention: Duration,
    ids: Arc<IdGenerator>,
    /// Tells a relay in this process that there are new rows.
    committed: Arc<Notify>,
}

impl<DB: Dialect> Outbox<DB> {
    /// An outbox in the database that the business transactions run in.
    pub fn new(pool: &Pool<DB>) -> Self {
        Self {
            table: Table::new(pool, "rktmq_outbox"),
            verify_after: VERIFY_AFTER,
            retention: Duration::from_secs(72 * 3600),
            ids: Arc::default(),
            committed: Arc::default(),
        }
    }

    /// The table's name, which may start with a schema and a dot. A second table has this name with
    /// the suffix `_lease`. Each cluster and namespace needs its own tables. Default:
    /// `rktmq_outbox`.
    pub fn table(self, name: impl Into<String>) -> Result<Self, InvalidInput> {
        let table = self.table.named(name.into())?;
        if table.local_name().len() > MAX_TABLE_NAME {
            let rule = format_args!("an outbox's name has at most {MAX_TABLE_NAME} characters");
            return Err(InvalidInput::new("table", rule));
        }
        Ok(Self { table, committed: Arc::default(), ..self })
    }

    /// How long after an acknowledgement the relay verifies that the broker has the message. Keep
    /// it well above the time that brokers may take to flush and replicate. Default: 30 s.
    pub fn verify_after(self, verify_after: Duration) -> Self {
        Self { verify_after, ..self }
    }

    /// How long the row of a cancelled timer stays. Default: 72 h.
    pub fn retention(self, retention: Duration) -> Self {
        Self { retention, ..self }
    }

    /// The statements that create the tables, for a migration tool.
    pub fn schema(&self) -> String {
        entry::schema(&self.table)
    }

    /// Creates the tables unless they exist. Processes may do so at the same time.
    pub async fn create_table(&self) -> sqlx::Result<()> {
        // On PostgreSQL, even `CREATE INDEX IF NOT EXISTS` would lock out every writer.
        if self.check_tables().await.is_ok() {
            return Ok(());
        }
        self.table.create(&self.schema()).await
    }

    /// Starts sending the outbox's messages through `producer`, until the [`Relay`] is closed or
    /// dropped. Any number of processes may run a relay. Only one relay sends, and if it fails,
    /// another takes over within 10 s.
    pub async fn relay(&self, producer: &Producer) -> Result<Relay, SqlError> {
        self.check_tables().await.map_err(|cause| self.table.error(cause))?;
        let rows = Rows {
            table: self.table.clone(),
            owner: short_digest(&[self.new_id().as_str().as_bytes()]),
            verify_after: self.verify_after,
            retention: self.retention,
        };
        let relay = Relay::start(rows, producer.clone(), self.committed.clone()).await;
        relay.map_err(|cause| self.table.error(cause))
    }

    /// Adds a message to the outbox in the transaction `sql`, and returns the id that every copy of
    /// the message will have.
    ///
    /// For one topic and order key, brokers store the first copies of the messages in the order in
    /// which they were added, unless their transactions overlap. A message with a delay of any kind
    /// waits in the table, holds up no other, and is then sent as a plain message.
    pub async fn add(
        &self,
        sql: &mut sqlx::Transaction<'_, DB>,
        message: Message,
    ) -> Result<MessageId, SqlError> {
        let id = message.chosen_id().map_or_else(|| self.new_id(), MessageId::from);
        let message = message.id(&id);
        let due = entry::check(&message)?;
        self.table.check_open(sql).await?;
        let inserted = entry::insert(&self.table, sql, &message, due).await;
        inserted.map_err(|cause| self.table.error(cause))?;
        Ok(id)
    }

    /// Commits `sql`, and wakes this process's relay. After a plain `sql.commit()`, the relay
    /// finds the messages within half a second.
    pub async fn commit(&self, mut sql: sqlx::Transaction<'_, DB>) -> Result<(), SqlError> {
        // Databases answer the `COMMIT` of a transaction that they have rolled back with success.
        self.table.check_open(&mut sql).await?;
        sql.commit().await.map_err(SqlError::Commit)?;
        self.committed.notify_one();
        Ok(())
    }

    /// Cancels a delayed message, as a part of `sql`. Returns true if the message will never be
    /// sent once `sql` commits. Returns false if it is too late, or if no delayed message has this
    /// id.
    pub async fn cancel(
        &self,
        sql: &mut sqlx::Transaction<'_, DB>,
        id: impl AsRef<str>,
    ) -> Result<bool, SqlError> {
        self.table.check_open(sql).await?;
        self.cancel_timer(sql, id.as_ref()).await.map_err(|cause| self.table.error(cause))
    }

    /// How many messages are waiting to be sent, and how long the oldest has waited.
    pub async fn backlog(&self) -> Result<Backlog, SqlError> {
        status::backlog(&self.table).await.map_err(|cause| self.table.error(cause))
    }

    /// Up to `limit` messages whose last attempt failed, oldest first. The relay keeps trying
    /// each, at least once a minute, until it is stored or [discarded](Self::discard).
    pub async fn failed(&self, limit: u32) -> Result<Vec<FailedMessage>, SqlError> {
        status::failed(&self.table, limit).await.map_err(|cause| self.table.error(cause))
    }

    /// Makes the relay try a [failed](Self::failed) message again now. Returns false if no failed
    /// message has this id.
    pub async fn retry(&self, id: impl AsRef<str>) -> Result<bool, SqlError> {
        let changed = self.change_failed(id.as_ref(), "due_ms = 0").await;
        changed.map_err(|cause| self.table.error(cause))
    }

    /// Gives up a [failed](Self::failed) message, so that its order key goes on without it. An
    /// earlier attempt, or one that is under way, may still have stored it. Returns false if no
    /// failed message has this id.
    pub async fn discard(&self, id: impl AsRef<str>) -> Result<bool, SqlError> {
        // The relay deletes a row without a body, after it has released the rows behind it.
        let changed = self.change_failed(id.as_ref(), "due_ms = 0, body = NULL").await;
        changed.map_err(|cause| self.table.error(cause))
    }

    fn new_id(&self) -> MessageId {
        self.ids.next(millis(UNIX_EPOCH.elapsed().unwrap_or_default()))
    }

    async fn check_tables(&self) -> sqlx::Result<()> {
        self.table.check_columns(&format!("seq, format, state, {COLUMNS}")).await?;
        self.table.fetch("SELECT owner FROM <table>_lease WHERE 1 = 0", &[]).await.map(drop)
    }

    async fn cancel_timer(&self, db: &mut DB::Connection, id: &str) -> sqlx::Result<bool> {
        if !is_possible_id(id) {
            return Ok(false);
        }
        let change =
            "<update> SET state = 'cancelled', due_ms = <now>, properties = NULL, body = NULL";
        let waiting = "(state = 'timer' OR state = 'cancelled')";
        if !DB::SYNTAX.locks_gaps {
            let sql = format!("{change} WHERE id = ? AND {waiting}");
            return Ok(self.table.execute_in(db, &sql, &[Text(id)]).await? > 0);
        }
        // An update by id would lock the gap where the next ids go. Two transactions that each
        // cancel a message and add one would then deadlock.
        let sql = format!("SELECT seq FROM <table> WHERE id = ? AND {}", unindexed(waiting));
        let mut rows = self.table.fetch_in(db, &sql, &[Text(id)]).await?;
        if rows.is_empty() {
            // The transaction's snapshot may be older than the timer. An update sees past it.
            rows = self.table.fetch(&sql, &[Text(id)]).await?;
        }
        if rows.is_empty() {
            return Ok(false);
        }
        let sql = format!("{change} WHERE seq IN ({}) AND {waiting}", numbers(&rows)?);
        Ok(self.table.execute_in(db, &sql, &[]).await? > 0)
    }

    async fn change_failed(&self, id: &str, change: &str) -> sqlx::Result<bool> {
        if !is_possible_id(id) {
            return Ok(false);
        }
        let failed = "state = 'failed' AND body IS NOT NULL";
        let sql = format!("SELECT seq FROM <table> WHERE id = ? AND {failed}");
        let rows = self.table.fetch(&sql, &[Text(id)]).await?;
        if rows.is_empty() {
            return Ok(false);
        }
        let sql = format!("<update> SET {change} WHERE seq IN ({}) AND {failed}", numbers(&rows)?);
        Ok(self.table.execute(&sql, &[]).await? > 0)
    }
}

/// Some databases fail a comparison with other text, and with it the user's transaction.
fn is_possible_id(id: &str) -> bool {
    id.bytes().all(|byte| byte.is_ascii_graphic())
}

fn numbers<DB: Dialect>(rows: &[Row<DB>]) -> sqlx::Result<String> {
    let numbers: Vec<i64> = rows.iter().map(|row| row.int("seq")).collect::<sqlx::Result<_>>()?;
    Ok(list(&numbers))
}

impl<DB: Dialect> Clone for Outbox<DB> {
    fn clone(&self) -> Self {
        let (ids, committed) = (self.ids.clone(), self.committed.clone());
        Self { table: self.table.clone(), ids, committed, ..*self }
    }
}

impl<DB: Dialect> fmt::Debug for Outbox<DB> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Outbox").field("table", &self.table.name()).finish_non_exhaustive()
    }
}
