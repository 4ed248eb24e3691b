//! The table, and every statement on it.

use std::time::Duration;
use std::{fmt, io};

use rktmq_producer::{Client, Error, InvalidInput, Message, Properties, Queue, Receipt};
use sqlx::pool::PoolConnection;
use sqlx::{Pool, Result};
use tokio::time::error::Elapsed;
use tokio::time::timeout;

use super::dialect::Value::{self, Bytes, Int, Text};
use super::{Dialect, LogError};

/// The layout of the rows that this release writes. Others are left alone.
const FORMAT: i64 = 1;
const COLUMNS: &str = "id, format, producer_group, state, changed_ms, broker, topic, queue_id, flag, properties, body";

/// Where a [`LoggedProducer`](crate::LoggedProducer) records its messages, and for how long.
///
/// Groups and namespaces may share a table. Clusters may not, and all processes of a group
/// need the same one, on the primary database.
pub struct TransactionLog<DB: Dialect> {
    pool: Pool<DB>,
    table: String,
    pub(super) recover_after: Duration,
    pub(super) retention: Duration,
    pub(super) upkeep_interval: Duration,
}

impl<DB: Dialect> TransactionLog<DB> {
    /// A log in the database that the business transactions run in.
    pub fn new(pool: &Pool<DB>) -> Self {
        Self {
            pool: pool.clone(),
            table: "rktmq_transactions".into(),
            recover_after: Duration::from_secs(120),
            retention: Duration::from_secs(72 * 3600),
            upkeep_interval: Duration::from_secs(10),
        }
    }

    /// The table's name, perhaps after a schema and a dot. Default: `rktmq_transactions`.
    pub fn table(self, name: impl Into<String>) -> Result<Self, InvalidInput> {
        let table = name.into();
        let is_plain = |part: &str| {
            part.starts_with(|first: char| !first.is_ascii_digit())
                && part.len() <= 63
                && part.bytes().all(|byte| byte.is_ascii_alphanumeric() || byte == b'_')
        };
        if !table.splitn(2, '.').all(is_plain) {
            let rule = "give 1 to 63 letters, digits and _, with no digit first";
            return Err(InvalidInput::new("table", rule));
        }
        Ok(Self { table, ..self })
    }

    /// How long a committed message may lack proof of delivery before it is sent again; at least
    /// 1 s. Less than the brokers' check interval makes needless duplicates. Default: 2 min.
    pub fn recover_after(self, recover_after: Duration) -> Self {
        Self { recover_after, ..self }
    }

    /// How long delivered rows and fences stay. Default: 72 h, after which brokers check no more.
    pub fn retention(self, retention: Duration) -> Self {
        Self { retention, ..self }
    }

    /// The pause between rounds of recovery and pruning. Default: 10 s.
    pub fn upkeep_interval(self, upkeep_interval: Duration) -> Self {
        Self { upkeep_interval, ..self }
    }

    /// The statement that creates the table, for a migration tool.
    pub fn schema(&self) -> String {
        let (table, blob, options) = (&self.table, DB::WORDS.blob, DB::WORDS.table_options);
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
        let sql = format!("{}{}", DB::WORDS.before_create, self.schema());
        DB::run(&mut *self.pool.acquire().await?, sql).await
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
        Self { pool: self.pool.clone(), table: self.table.clone(), ..*self }
    }
}

impl<DB: Dialect> fmt::Debug for TransactionLog<DB> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("TransactionLog").field("table", &self.table).finish_non_exhaustive()
    }
}

/// What the database says of a transaction, for good.
pub(super) enum Verdict {
    Committed,
    Delivered,
    Fenced,
}

pub(super) const COMMITTED: &str = "committed";
pub(super) const DELIVERED: &str = "delivered";
pub(super) const FENCED: &str = "fenced";

/// One group's rows. Each call is one short statement at a time, by key where it writes: a
/// process that freezes here holds no lock, and none waits for a range.
pub(super) struct Rows<DB: Dialect> {
    pub(super) log: TransactionLog<DB>,
    group: String,
    /// How long a statement may take.
    limit: Duration,
}

impl<DB: Dialect> Rows<DB> {
    /// The most ids that [`older_than`](Self::older_than) returns.
    pub(super) const PAGE: usize = 100;

    pub(super) fn new(
        log: TransactionLog<DB>,
        client: &Client,
        group: &str,
        limit: Duration,
    ) -> Self {
        let (v1, v2) = client.namespaces();
        Self { log, group: format!("{v2}%{v1}%{group}"), limit }
    }

    pub(super) fn error(&self, cause: sqlx::Error) -> LogError {
        LogError::Database { table: self.log.table.clone(), cause }
    }

    pub(super) async fn check_columns(&self) -> Result<()> {
        self.fetch(&format!("SELECT {COLUMNS} FROM <table> WHERE 1 = 0"), &[]).await.map(drop)
    }

    /// Adds a message's row to the user's transaction. A fence makes this a unique violation.
    pub(super) async fn record(
        &self,
        db: &mut DB::Connection,
        message: &Message,
        half: &Receipt,
    ) -> Result<()> {
        let sql = format!(
            "INSERT INTO <table> ({COLUMNS}) \
             VALUES (?, {FORMAT}, ?, '{COMMITTED}', <now>, ?, ?, ?, ?, ?, ?)"
        );
        let values = [
            Text(half.id().as_str()),
            Text(&self.group),
            Bytes(half.queue().broker.as_bytes()),
            Text(message.topic()),
            Int(message.chosen_queue().map(|queue| queue.id.into())),
            Int(Some(message.user_flag().into())),
            Bytes(message.properties().as_str().as_bytes()),
            Bytes(message.body()),
        ];
        DB::execute(db, self.sql(&sql), &values).await.map(drop)
    }

    /// Finds a transaction's row, or else makes sure that it can never have one. Fails while
    /// another connection is between writing the row and committing it.
    pub(super) async fn decide(&self, id: &str) -> Result<Verdict> {
        if let Some(verdict) = self.find(id).await? {
            return Ok(verdict);
        }
        let fence = format!(
            "INSERT INTO <table> (id, format, producer_group, state, changed_ms) \
             SELECT ?, {FORMAT}, ?, '{FENCED}', <now>{}",
            DB::WORDS.after_fence
        );
        match self.execute(&fence, &[Text(id), Text(&self.group)]).await {
            Ok(_) => {
                tracing::debug!(id, "fenced the transaction");
                Ok(Verdict::Fenced)
            }
            Err(error) if is_taken(&error) => self.find(id).await?.ok_or(error),
            Err(error) => Err(error),
        }
    }

    async fn find(&self, id: &str) -> Result<Option<Verdict>> {
        let sql = "SELECT format, state FROM <table> WHERE id = ?";
        let rows = self.fetch(&format!("{sql}{}", DB::WORDS.after_read), &[Text(id)]).await?;
        let Some(row) = rows.first() else { return Ok(None) };
        Ok(Some(match (DB::int(row, "format")?, &*text::<DB>(row, "state")?) {
            (Some(FORMAT), COMMITTED) => Verdict::Committed,
            (Some(FORMAT), DELIVERED) => Verdict::Delivered,
            (Some(FORMAT), FENCED) => Verdict::Fenced,
            _ => return Err(sqlx::Error::Decode("the row is from a newer release".into())),
        }))
    }

    /// Notes proof of delivery. Without the note, the message is only sent once more.
    pub(super) async fn settle(&self, id: &str) {
        let sql = format!(
            "UPDATE <table> SET state = '{DELIVERED}', changed_ms = <now>, properties = NULL, \
             body = NULL WHERE id = ?"
        );
        if let Err(error) = self.execute(&sql, &[Text(id)]).await {
            tracing::warn!(id, %error, "cannot mark a message as delivered");
        }
    }

    /// The ids of the rows that have been in `state` longest, and for at least `age`.
    pub(super) async fn older_than(&self, state: &str, age: Duration) -> Result<Vec<String>> {
        let sql = format!(
            "SELECT id FROM <table> WHERE producer_group = ? AND state = '{state}' \
             AND changed_ms <= <now> - ? AND format = {FORMAT} ORDER BY changed_ms LIMIT {}",
            Self::PAGE
        );
        let rows = self.fetch(&sql, &[Text(&self.group), millis(age)]).await?;
        rows.iter().map(|row| text::<DB>(row, "id")).collect()
    }

    /// Takes an overdue message for sending again. Restarting its wait keeps other processes
    /// off it, and lets them have it if this one dies.
    pub(super) async fn claim(&self, id: &str) -> Result<Option<Message>> {
        let waiting = format!("WHERE id = ? AND state = '{COMMITTED}'");
        let claim =
            format!("UPDATE <table> SET changed_ms = <now> {waiting} AND changed_ms <= <now> - ?");
        if self.execute(&claim, &[Text(id), millis(self.log.recover_after)]).await? == 0 {
            return Ok(None);
        }
        let sql = format!("SELECT {COLUMNS} FROM <table> {waiting}");
        let rows = self.fetch(&sql, &[Text(id)]).await?;
        let Some(row) = rows.first() else { return Ok(None) };
        let mut message = Message::new(text::<DB>(row, "topic")?, DB::bytes(row, "body")?)
            .flag(DB::int(row, "flag")?.unwrap_or(0) as i32);
        for (name, value) in Properties::new(&text::<DB>(row, "properties")?).iter() {
            // The transaction is over, and through the proxy this would put off the delivery.
            if name != "CHECK_IMMUNITY_TIME_IN_SECONDS" {
                message = message.system_property(name, value);
            }
        }
        if let Some(queue) = DB::int(row, "queue_id")? {
            message = message.queue(Queue::new(text::<DB>(row, "broker")?, queue as u32));
        }
        Ok(Some(message.id(id)))
    }

    /// Deletes up to a page of rows that were seen as delivered or as fences. Another process
    /// may have pruned a fence since, and its transaction committed after all.
    pub(super) async fn delete(&self, ids: &[String]) -> Result<u64> {
        let Some(last) = ids.last() else { return Ok(0) };
        // Always a whole page of arguments, so that one prepared statement serves.
        let padded = ids.iter().chain(std::iter::repeat(last)).take(Self::PAGE);
        let values: Vec<Value<'_>> = padded.map(|id| Text(id)).collect();
        let marks = vec!["?"; Self::PAGE].join(", ");
        let sql = format!("DELETE FROM <table> WHERE id IN ({marks}) AND state <> '{COMMITTED}'");
        self.execute(&sql, &values).await
    }

    async fn execute(&self, sql: &str, values: &[Value<'_>]) -> Result<u64> {
        let mut lease = Lease(None);
        let db = lease.0.insert(self.log.pool.acquire().await?);
        let answer = timeout(self.limit, DB::execute(db, self.sql(sql), values)).await;
        lease.end(answer)
    }

    async fn fetch(&self, sql: &str, values: &[Value<'_>]) -> Result<Vec<DB::Row>> {
        let mut lease = Lease(None);
        let db = lease.0.insert(self.log.pool.acquire().await?);
        let answer = timeout(self.limit, DB::fetch(db, self.sql(sql), values)).await;
        lease.end(answer)
    }

    fn sql(&self, template: &str) -> String {
        let sql = template.replace("<table>", &self.log.table).replace("<now>", DB::WORDS.now);
        if !DB::WORDS.numbered {
            return sql;
        }
        let number = |(n, part)| if n == 0 { String::from(part) } else { format!("${n}{part}") };
        sql.split('?').enumerate().map(number).collect()
    }
}

/// A connection that goes back to the pool only once it has answered. The pool would wait for a
/// dead one without end, and keep its place taken.
struct Lease<DB: Dialect>(Option<PoolConnection<DB>>);

impl<DB: Dialect> Lease<DB> {
    fn end<T>(mut self, answer: Result<Result<T>, Elapsed>) -> Result<T> {
        let problem = "the database did not answer within the check timeout";
        let answer = answer.map_err(|_| io::Error::new(io::ErrorKind::TimedOut, problem))?;
        self.0 = None;
        answer
    }
}

impl<DB: Dialect> Drop for Lease<DB> {
    fn drop(&mut self) {
        drop(self.0.take().map(PoolConnection::detach));
    }
}

/// False if the user's transaction has ended, so that a row would commit by itself.
pub(super) async fn is_open<DB: Dialect>(db: &mut DB::Connection) -> bool {
    let Some((test, passes_if_open)) = DB::WORDS.open_test else { return true };
    DB::run(db, test.into()).await.is_ok() == passes_if_open
}

/// Whether an insert failed because the id has a row.
pub(super) fn is_taken(error: &sqlx::Error) -> bool {
    error.as_database_error().is_some_and(|error| error.is_unique_violation())
}

fn text<DB: Dialect>(row: &DB::Row, column: &str) -> Result<String> {
    String::from_utf8(DB::bytes(row, column)?).map_err(|error| sqlx::Error::Decode(error.into()))
}

fn millis(time: Duration) -> Value<'static> {
    Int(Some(time.as_millis().try_into().unwrap_or(i64::MAX)))
}
