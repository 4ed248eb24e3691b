//! The inbox: a table of the messages that a consumer group has handled.

mod identity;

use std::collections::BTreeSet;
use std::fmt;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use rktmq_producer::protocol::{Frame, name};
use rktmq_producer::{InvalidInput, StoredMessage};
use sqlx::Pool;
use tokio::time::Instant;

use self::identity::Identity;
use crate::lock;
use crate::sql::Value::{Int, Text};
use crate::sql::{Dialect, Row, SqlError, SqlValue, Statement, Table, Value, digest, hex, millis};

/// The layout of the rows that this release writes. Others are not pruned.
const FORMAT: i64 = 1;
/// The least time between two rounds of pruning that claims start.
const PRUNE_INTERVAL: Duration = Duration::from_secs(60);
/// The most rows that one statement inserts, within SQLite's limit on arguments.
const MAX_CLAIMED_ROWS: usize = 10_000;

/// Makes a message's effects in a SQL database happen once, however often it is delivered.
///
/// Claim the message in the transaction that has its effects, commit, and then acknowledge it.
/// Keep one `Inbox` for the process; clones share everything.
///
#[cfg_attr(feature = "sqlite", doc = "```")]
#[cfg_attr(not(feature = "sqlite"), doc = "```ignore")]
/// use rktmq_transaction::sqlx::SqlitePool;
/// use rktmq_transaction::{Inbox, StoredMessage};
///
/// # #[tokio::main(flavor = "current_thread")]
/// # async fn main() -> Result<(), Box<dyn std::error::Error>> {
/// # let folder = tempfile::tempdir()?;
/// # let pool = SqlitePool::connect(&format!("sqlite://{}/db?mode=rwc", folder.path().display())).await?;
/// # let message = StoredMessage::new("orders", "paid");
/// let inbox = Inbox::new(&pool, "shipping");
/// inbox.create_table().await?;
///
/// let mut shipments = 0;
/// for _delivery in 0..2 {
///     let mut sql = pool.begin().await?;
///     if inbox.claim(&mut sql, &message).await? {
///         shipments += 1; // The effects go here, as statements on `sql`.
///     }
///     inbox.commit(sql).await?;
/// }
/// assert_eq!(shipments, 1);
/// # Ok(()) }
/// ```
pub struct Inbox<DB: Dialect> {
    table: Table<DB>,
    group: String,
    retention: Duration,
    /// `None` while a round of pruning runs.
    next_pruning: Arc<Mutex<Option<Instant>>>,
}

impl<DB: Dialect> Inbox<DB> {
    /// Makes the inbox of a consumer group. `pool` must lead to the database that your handlers
    /// write to. Groups may share a table, and each group then handles every message once.
    pub fn new(pool: &Pool<DB>, group: impl Into<String>) -> Self {
        Self {
            table: Table::new(pool, "rktmq_inbox", 1),
            group: group.into(),
            retention: Duration::from_secs(7 * 24 * 3600),
            next_pruning: Arc::new(Mutex::new(Some(Instant::now()))),
        }
    }

    /// The table's name, which may start with a schema and a dot. Default: `rktmq_inbox`.
    pub fn table(self, name: impl Into<String>) -> Result<Self, InvalidInput> {
        Ok(Self { table: self.table.named(name.into())?, ..self })
    }

    /// How long a message is remembered. A copy that comes later has its effects again. Default: 7
    /// days, which outlasts the 72 h for which brokers keep a message, and all its retries too.
    pub fn retention(self, retention: Duration) -> Self {
        Self { retention, ..self }
    }

    /// The statement that creates the table, for a migration tool.
    pub fn schema(&self) -> String {
        format!(
            "CREATE TABLE IF NOT EXISTS {} (
    id             VARCHAR(64)  NOT NULL PRIMARY KEY,
    format         BIGINT       NOT NULL,
    consumer_group VARCHAR(255) NOT NULL,
    claimed_ms     BIGINT       NOT NULL,
    UNIQUE (consumer_group, claimed_ms, id)
){}",
            self.table.name(),
            DB::SYNTAX.table_options
        )
    }

    /// Creates the table unless it exists. Processes may do so at the same time.
    pub async fn create_table(&self) -> sqlx::Result<()> {
        self.table.create(&self.schema()).await
    }

    /// Records in the transaction `sql` that the message is handled. Returns false if it was
    /// handled before; `sql` can go on either way. If another open transaction has claimed the
    /// message, this waits for that transaction to end.
    ///
    /// Two deliveries are one message if they have the same original topic, id, body, tag and keys.
    pub async fn claim(
        &self,
        sql: &mut sqlx::Transaction<'_, DB>,
        message: &StoredMessage,
    ) -> Result<bool, SqlError> {
        Ok(self.claim_all(sql, [message]).await? == [true])
    }

    /// As [`claim`](Self::claim) for each message, with one statement for up to 10,000. It takes
    /// `&messages` for a list of received or stored messages. Of two copies in the list, only the
    /// first can be new.
    ///
    #[cfg_attr(feature = "sqlite", doc = "```")]
    #[cfg_attr(not(feature = "sqlite"), doc = "```ignore")]
    /// # use rktmq_transaction::sqlx::SqlitePool;
    /// # use rktmq_transaction::{Inbox, StoredMessage};
    /// # #[tokio::main(flavor = "current_thread")]
    /// # async fn main() -> Result<(), Box<dyn std::error::Error>> {
    /// # let folder = tempfile::tempdir()?;
    /// # let pool = SqlitePool::connect(&format!("sqlite://{}/db?mode=rwc", folder.path().display())).await?;
    /// # let inbox = Inbox::new(&pool, "shipping");
    /// # inbox.create_table().await?;
    /// # let paid = StoredMessage::new("orders", "paid");
    /// # let shipped = StoredMessage::new("orders", "shipped");
    /// let messages = vec![paid.clone(), shipped, paid];
    ///
    /// let mut sql = pool.begin().await?;
    /// let are_new = inbox.claim_all(&mut sql, &messages).await?;
    /// assert_eq!(are_new, [true, true, false]);
    /// // The effects of the new messages go here, as statements on `sql`.
    /// inbox.commit(sql).await?;
    /// # Ok(()) }
    /// ```
    pub async fn claim_all(
        &self,
        sql: &mut sqlx::Transaction<'_, DB>,
        messages: impl IntoIterator<Item = impl AsRef<StoredMessage>>,
    ) -> Result<Vec<bool>, SqlError> {
        let identities =
            messages.into_iter().map(|message| Identity::of(&self.group, message.as_ref()));
        let identities: Vec<Identity> = identities.collect::<Result<_, _>>()?;
        let mut new_rows =
            self.insert(sql, identities.iter().flat_map(Identity::rows).collect()).await?;
        Ok(identities.iter().map(|identity| identity.is_new(&mut new_rows)).collect())
    }

    /// The statement that [claims](Self::claim) a message, for a transaction of any database driver.
    /// If it changes exactly one row, the message was not handled before. It also starts the
    /// pruning, if it is called inside a tokio runtime.
    pub fn statement(&self, message: &StoredMessage) -> Statement {
        let mut plain = message.clone();
        // A body that cannot be decompressed is the same in every copy too.
        let _ = plain.decompress(Frame::MAX_BYTES);
        let row = Identity::content(&self.group, &plain);
        self.prune_if_due();
        Statement {
            sql: self.table.sql(&insert::<DB>(1)),
            values: vec![SqlValue::Text(row), SqlValue::Text(self.group.clone())],
            id: message.id().into(),
        }
    }

    /// Commits `sql`. Unlike `sql.commit()`, it fails if the database has rolled the transaction
    /// back, as PostgreSQL does after an error that the handler ignored.
    pub async fn commit(&self, sql: sqlx::Transaction<'_, DB>) -> Result<(), SqlError> {
        self.table.commit(sql).await
    }

    /// As [`claim`](Self::claim), for a business key such as `"shipment-42"`. Use it when the
    /// sender may announce one event in several messages.
    ///
    #[cfg_attr(feature = "sqlite", doc = "```")]
    #[cfg_attr(not(feature = "sqlite"), doc = "```ignore")]
    /// # use rktmq_transaction::sqlx::SqlitePool;
    /// # use rktmq_transaction::Inbox;
    /// # #[tokio::main(flavor = "current_thread")]
    /// # async fn main() -> Result<(), Box<dyn std::error::Error>> {
    /// # let folder = tempfile::tempdir()?;
    /// # let pool = SqlitePool::connect(&format!("sqlite://{}/db?mode=rwc", folder.path().display())).await?;
    /// # let inbox = Inbox::new(&pool, "shipping");
    /// # inbox.create_table().await?;
    /// let mut sql = pool.begin().await?;
    /// assert!(inbox.claim_key(&mut sql, "shipment-42").await?);
    /// inbox.commit(sql).await?;
    ///
    /// let mut sql = pool.begin().await?;
    /// assert!(!inbox.claim_key(&mut sql, "shipment-42").await?);
    /// inbox.commit(sql).await?;
    /// # Ok(()) }
    /// ```
    pub async fn claim_key(
        &self,
        sql: &mut sqlx::Transaction<'_, DB>,
        key: impl AsRef<[u8]>,
    ) -> Result<bool, SqlError> {
        let key = key.as_ref();
        if key.is_empty() {
            return Err(InvalidInput::new("key", "it is empty").into());
        }
        let row = hex(&digest(&[self.group.as_bytes(), key]));
        Ok(!self.insert(sql, BTreeSet::from([&*row])).await?.is_empty())
    }

    /// Deletes the group's rows that are past their [retention](Self::retention), and returns how
    /// many. `claim` and `claim_key` also start this in the background, at most once a minute.
    pub async fn prune(&self) -> Result<u64, SqlError> {
        name::check_group(&self.group)?;
        let condition =
            format!("consumer_group = ? AND claimed_ms <= <now> - ? AND format = {FORMAT}");
        let values = [Text(&self.group), Int(Some(millis(self.retention)))];
        let mut total = 0;
        loop {
            match self.table.prune("id", Row::text_key, "claimed_ms", &condition, &values).await {
                Ok(pruned) if pruned < Table::<DB>::MAX_PRUNED => return Ok(total + pruned),
                Ok(pruned) => total += pruned,
                Err(cause) => return Err(self.table.error(cause)),
            }
        }
    }

    /// Returns those of the rows that were not there. They are sorted, so that two transactions
    /// cannot each wait for a row of the other.
    async fn insert(
        &self,
        db: &mut DB::Connection,
        rows: BTreeSet<&str>,
    ) -> Result<BTreeSet<String>, SqlError> {
        name::check_group(&self.group)?;
        self.table.check_open(db).await?;
        let mut new_rows = BTreeSet::new();
        for page in Vec::from_iter(rows).chunks(MAX_CLAIMED_ROWS) {
            new_rows
                .extend(self.insert_page(db, page).await.map_err(|cause| self.table.error(cause))?);
        }
        self.prune_if_due();
        Ok(new_rows)
    }

    async fn insert_page(
        &self,
        db: &mut DB::Connection,
        rows: &[&str],
    ) -> sqlx::Result<Vec<String>> {
        let values: Vec<Value<'_>> =
            rows.iter().flat_map(|row| [Text(row), Text(&self.group)]).collect();
        let sql = insert::<DB>(rows.len());
        if rows.len() > 1 && DB::SYNTAX.has_returning {
            let new_rows = self.table.fetch_in(db, &format!("{sql} RETURNING id"), &values).await?;
            return new_rows.iter().map(|row| row.text("id").map(String::from)).collect();
        } else if rows.len() > 1 {
            // The count tells only whether all were new, which is the usual case.
            self.table.execute_in(db, "SAVEPOINT rktmq_claims", &[]).await?;
            if self.table.execute_in(db, &sql, &values).await? == rows.len() as u64 {
                return Ok(rows.iter().map(ToString::to_string).collect());
            }
            self.table.execute_in(db, "ROLLBACK TO rktmq_claims", &[]).await?;
        }
        let mut new_rows = Vec::new();
        for (row, values) in rows.iter().zip(values.chunks(2)) {
            if self.table.execute_in(db, &insert::<DB>(1), values).await? == 1 {
                new_rows.push(row.to_string());
            }
        }
        Ok(new_rows)
    }

    /// The table grows only by claims, so they are what starts the pruning.
    fn prune_if_due(&self) {
        let Ok(runtime) = tokio::runtime::Handle::try_current() else { return };
        if lock(&self.next_pruning).take_if(|next| *next <= Instant::now()).is_none() {
            return;
        }
        let inbox = self.clone();
        runtime.spawn(async move {
            if let Err(error) = inbox.prune().await {
                tracing::warn!(%error, "cannot prune the inbox");
            }
            *lock(&inbox.next_pruning) = Some(Instant::now() + PRUNE_INTERVAL);
        });
    }
}

fn insert<DB: Dialect>(rows: usize) -> String {
    format!(
        "INSERT INTO <table> (id, format, consumer_group, claimed_ms) VALUES {}{}",
        vec![format!("(?, {FORMAT}, ?, <now>)"); rows].join(", "),
        DB::SYNTAX.unless_taken.replace("<column>", "claimed_ms")
    )
}

impl<DB: Dialect> Clone for Inbox<DB> {
    fn clone(&self) -> Self {
        Self {
            table: self.table.clone(),
            group: self.group.clone(),
            retention: self.retention,
            next_pruning: self.next_pruning.clone(),
        }
    }
}

impl<DB: Dialect> fmt::Debug for Inbox<DB> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Inbox")
            .field("table", &self.table.name())
            .field("group", &self.group)
            .finish_non_exhaustive()
    }
}
