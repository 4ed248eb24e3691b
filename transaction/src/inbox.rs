//! The inbox: a table of the messages that a consumer group has handled.

use std::fmt;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use rktmq_producer::protocol::{name, property};
use rktmq_producer::{InvalidInput, StoredMessage};
use sqlx::Pool;
use tokio::time::Instant;

use crate::lock;
use crate::sql::Value::{Int, Text};
use crate::sql::{Dialect, Row, SqlError, Table, digest, hex, millis};

/// The layout of the rows that this release writes. Others are not pruned.
const FORMAT: i64 = 1;
/// The least time between two rounds of pruning that claims start.
const PRUNE_INTERVAL: Duration = Duration::from_secs(60);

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
///     sql.commit().await?;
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
            table: Table::new(pool, "rktmq_inbox"),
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
        self.insert(sql, identity(&self.group, message)?).await
    }

    /// As [`claim`](Self::claim), for a business key such as `"shipment-42"`. Use it when the
    /// sender may announce one event in several messages.
    pub async fn claim_key(
        &self,
        sql: &mut sqlx::Transaction<'_, DB>,
        key: impl AsRef<[u8]>,
    ) -> Result<bool, SqlError> {
        let key = key.as_ref();
        if key.is_empty() {
            return Err(InvalidInput::new("key", "it is empty").into());
        }
        self.insert(sql, digest(&[self.group.as_bytes(), key])).await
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
            match self.table.prune("id", Row::text_key, &condition, &values).await {
                Ok(pruned) if pruned < Table::<DB>::MAX_PRUNED => return Ok(total + pruned),
                Ok(pruned) => total += pruned,
                Err(cause) => return Err(self.table.error(cause)),
            }
        }
    }

    async fn insert(&self, db: &mut DB::Connection, id: [u8; 32]) -> Result<bool, SqlError> {
        name::check_group(&self.group)?;
        self.table.check_open(db).await?;
        let (insert, unless_taken) = DB::SYNTAX.insert_if_new;
        let sql = format!(
            "{insert} <table> (id, format, consumer_group, claimed_ms) \
             VALUES (?, {FORMAT}, ?, <now>){unless_taken}"
        );
        let inserted = self.table.execute_in(db, &sql, &[Text(&hex(&id)), Text(&self.group)]).await;
        let inserted = inserted.map_err(|cause| self.table.error(cause))?;
        self.prune_if_due();
        Ok(inserted > 0)
    }

    /// The table grows only by claims, so they are what starts the pruning.
    fn prune_if_due(&self) {
        if lock(&self.next_pruning).take_if(|next| *next <= Instant::now()).is_none() {
            return;
        }
        let inbox = self.clone();
        tokio::spawn(async move {
            if let Err(error) = inbox.prune().await {
                tracing::warn!(%error, "cannot prune the inbox");
            }
            *lock(&inbox.next_pruning) = Some(Instant::now() + PRUNE_INTERVAL);
        });
    }
}

/// What all copies of a message share, and no other message has.
///
/// The id alone is not enough, since the members of some clients' batches share one. Other
/// properties are left out, since brokers and interceptors change them from copy to copy.
fn identity(group: &str, message: &StoredMessage) -> Result<[u8; 32], InvalidInput> {
    if message.is_compressed() {
        return Err(InvalidInput::new("message", "its body is still compressed; decompress it"));
    }
    let properties = message.properties();
    let is_retry =
        [name::RETRY_PREFIX, name::DLQ_PREFIX].iter().any(|p| message.topic.starts_with(p));
    let topic = match properties.get(property::RETRY_TOPIC) {
        Some(first_topic) if is_retry => first_topic,
        _ => &message.topic,
    };
    let keys: String = properties.keys().collect::<Vec<&str>>().join(" ");
    Ok(digest(&[
        group.as_bytes(),
        topic.as_bytes(),
        message.id().as_bytes(),
        properties.tag().unwrap_or("").as_bytes(),
        keys.as_bytes(),
        &message.body,
    ]))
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

#[cfg(test)]
mod tests {
    use super::*;

    fn copy(topic: &str, body: &str, log_offset: i64, properties: &[(&str, &str)]) -> [u8; 32] {
        let mut message = StoredMessage::new(topic.to_owned(), body.to_owned());
        message.commit_log_offset = log_offset;
        let wire: String = properties.iter().map(|(n, v)| format!("{n}\u{1}{v}\u{2}")).collect();
        message.wire_properties = wire.into();
        identity("shipping", &message).unwrap()
    }

    #[test]
    fn resends_retries_and_dead_letters_are_the_same_message() {
        let first = copy("orders", "paid", 0, &[("UNIQ_KEY", "A"), ("traceparent", "1")]);
        assert_eq!(first, copy("orders", "paid", 90, &[("traceparent", "2"), ("UNIQ_KEY", "A")]));
        let sent_back = [("UNIQ_KEY", "A"), ("RETRY_TOPIC", "orders"), ("ORIGIN_MESSAGE_ID", "X")];
        for topic in ["orders", "%RETRY%shipping", "%DLQ%shipping"] {
            assert_eq!(first, copy(topic, "paid", 180, &sent_back));
        }
    }

    #[test]
    fn members_of_a_batch_without_ids_differ_and_keep_their_identity_in_a_retry() {
        let first = copy("orders", "paid", 0, &[]);
        assert_ne!(first, copy("orders", "paid", 90, &[]));
        let origin = StoredMessage::new("orders", "paid").offset_id().to_string();
        let sent_back = [("RETRY_TOPIC", "orders"), ("ORIGIN_MESSAGE_ID", &origin)];
        assert_eq!(first, copy("%RETRY%shipping", "paid", 180, &sent_back));
    }

    #[test]
    fn messages_that_share_an_id_differ_by_anything_else() {
        let shared = ("UNIQ_KEY", "BATCH");
        let all = [
            copy("orders", "paid", 0, &[shared]),
            copy("orders", "shipped", 0, &[shared]),
            copy("refunds", "paid", 0, &[shared]),
            copy("orders", "paid", 0, &[shared, ("TAGS", "a")]),
            copy("orders", "paid", 0, &[shared, ("KEYS", "a")]),
            copy("orders", "paid", 0, &[("UNIQ_KEY", "MEMBER-1"), shared]),
            copy("orders", "paid", 0, &[("UNIQ_KEY", "MEMBER-2"), shared]),
        ];
        assert_eq!(std::collections::HashSet::from(all).len(), all.len());
    }
}
