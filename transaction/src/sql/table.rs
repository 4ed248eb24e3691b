//! Running statements on one of the crate's tables.
//!
//! Outside a user's transaction, every statement commits by itself and writes only by primary
//! key. So a process that freezes holds no lock, and no statement waits for a range of rows.

use std::io;
use std::time::Duration;

use rktmq_producer::InvalidInput;
use sqlx::pool::PoolConnection;
use sqlx::{Connection, Pool, Result};
use tokio::time::timeout;

use super::dialect::{Dialect, Value};
use super::error::SqlError;

/// How many rows one statement changes by their keys.
pub(crate) const PAGE: usize = 100;

/// A table's name, and the pool that reaches it.
///
/// Statements are templates: `?` is an argument, `<table>` the name, `<now>` the database's clock
/// in epoch milliseconds, and `<update>` and `<delete>` begin a change by primary key.
pub(crate) struct Table<DB: Dialect> {
    pool: Pool<DB>,
    name: String,
    /// How long a statement on the pool may take.
    limit: Duration,
}

impl<DB: Dialect> Table<DB> {
    /// Ends a round of pruning, so that its caller gets back to its other work.
    pub(crate) const MAX_PRUNED: u64 = 100_000;

    pub(crate) fn new(pool: &Pool<DB>, name: &str) -> Self {
        Self { pool: pool.clone(), name: name.into(), limit: Duration::from_secs(10) }
    }

    /// Takes a name from the user. It goes into statements unquoted, so it must be plain.
    pub(crate) fn named(self, name: String) -> Result<Self, InvalidInput> {
        let is_plain = |part: &str| {
            part.starts_with(|first: char| !first.is_ascii_digit())
                && part.len() <= 63
                && part.bytes().all(|byte| byte.is_ascii_alphanumeric() || byte == b'_')
        };
        if !name.splitn(2, '.').all(is_plain) {
            let rule = "give 1 to 63 letters, digits and _, with no digit first";
            return Err(InvalidInput::new("table", rule));
        }
        Ok(Self { name, ..self })
    }

    pub(crate) fn limited(self, limit: Duration) -> Self {
        Self { limit, ..self }
    }

    pub(crate) fn name(&self) -> &str {
        &self.name
    }

    /// The name without its schema.
    pub(crate) fn local_name(&self) -> &str {
        self.name.rsplit('.').next().unwrap_or_default()
    }

    pub(crate) fn error(&self, cause: sqlx::Error) -> SqlError {
        SqlError::Database { table: self.name.clone(), cause }
    }

    /// The SQL for indexes, each given as its name, its columns and the rows that need it. Returns
    /// what ends the table's list of columns, and the statements that follow the table's.
    pub(crate) fn partial_indexes(&self, indexes: &[(&str, &str, &str)]) -> (String, String) {
        let (mut inline, mut separate) = (String::new(), String::new());
        for (name, columns, condition) in indexes {
            match DB::SYNTAX.create_index {
                Some(create) => {
                    let create =
                        create.replace("<index>", name).replace("<local>", self.local_name());
                    separate += &format!("{} ({columns}) WHERE {condition};\n", self.sql(&create));
                }
                None => inline += &format!(",\n    INDEX ({columns})"),
            }
        }
        (inline, separate)
    }

    /// Fails unless a statement on `db` would be part of the user's transaction.
    pub(crate) async fn check_open(&self, db: &mut DB::Connection) -> Result<(), SqlError> {
        match is_open::<DB>(db).await {
            Ok(true) => Ok(()),
            Ok(false) => Err(SqlError::EndedEarly),
            Err(aborted) => Err(self.error(aborted)),
        }
    }

    /// Runs `CREATE TABLE IF NOT EXISTS` statements. Processes may do so at the same time.
    pub(crate) async fn create(&self, schema: &str) -> Result<()> {
        let sql = format!("{}{schema}", DB::SYNTAX.before_create);
        DB::execute(&mut *self.pool.acquire().await?, sql, &[]).await.map(drop)
    }

    /// Fails unless the table exists and has these columns.
    pub(crate) async fn check_columns(&self, columns: &str) -> Result<()> {
        self.fetch(&format!("SELECT {columns} FROM <table> WHERE 1 = 0"), &[]).await.map(drop)
    }

    /// Runs a statement in the user's transaction, and returns how many rows it changed.
    pub(crate) async fn execute_in(
        &self,
        db: &mut DB::Connection,
        template: &str,
        values: &[Value<'_>],
    ) -> Result<u64> {
        DB::execute(db, self.sql(template), values).await
    }

    /// Runs a query in the user's transaction.
    pub(crate) async fn fetch_in(
        &self,
        db: &mut DB::Connection,
        template: &str,
        values: &[Value<'_>],
    ) -> Result<Vec<Row<DB>>> {
        Ok(DB::fetch(db, self.sql(template), values).await?.into_iter().map(Row).collect())
    }

    /// Runs a statement on the pool, and returns how many rows it changed.
    pub(crate) async fn execute(&self, template: &str, values: &[Value<'_>]) -> Result<u64> {
        let mut busy = BusyConnection(None);
        let db = busy.0.insert(self.pool.acquire().await?);
        let statement = async {
            end_stray_transaction::<DB>(db).await?;
            self.execute_in(db, template, values).await
        };
        let answer = timeout(self.limit, statement).await;
        busy.finish(answer.map_err(|_| self.timed_out())?)
    }

    /// Runs a query on the pool.
    pub(crate) async fn fetch(&self, template: &str, values: &[Value<'_>]) -> Result<Vec<Row<DB>>> {
        let mut busy = BusyConnection(None);
        let db = busy.0.insert(self.pool.acquire().await?);
        let statement = async {
            end_stray_transaction::<DB>(db).await?;
            self.fetch_in(db, template, values).await
        };
        let answer = timeout(self.limit, statement).await;
        busy.finish(answer.map_err(|_| self.timed_out())?)
    }

    /// Runs a statement for any number of keys, a [`PAGE`] at a time. `<keys>` stands for the
    /// list, and must come before the template's other arguments.
    pub(crate) async fn execute_for(
        &self,
        template: &str,
        keys: &[Value<'_>],
        values: &[Value<'_>],
    ) -> Result<u64> {
        let template = template.replace("<keys>", &["?"; PAGE].join(", "));
        let mut changed = 0;
        for page in keys.chunks(PAGE) {
            // A short page repeats a key, so that one prepared statement serves every length.
            let mut arguments = page.to_vec();
            arguments.resize(PAGE, page[0]);
            arguments.extend_from_slice(values);
            changed += self.execute(&template, &arguments).await?;
        }
        Ok(changed)
    }

    /// Deletes the rows that meet `condition`, and returns how many. `key` is the primary key's
    /// column, and `read_key` reads it.
    pub(crate) async fn prune(
        &self,
        key: &str,
        read_key: for<'a> fn(&'a Row<DB>, &str) -> Result<Value<'a>>,
        condition: &str,
        values: &[Value<'_>],
    ) -> Result<u64> {
        let select = format!("SELECT {key} FROM <table> WHERE {condition} LIMIT {PAGE}");
        // The condition is repeated: another process may have replaced a row in between.
        let delete = format!("<delete> WHERE {key} IN (<keys>) AND {}", unindexed(condition));
        let mut pruned = 0;
        for _ in 0..Self::MAX_PRUNED / PAGE as u64 {
            let rows = self.fetch(&select, values).await?;
            let keys: Vec<Value<'_>> =
                rows.iter().map(|row| read_key(row, key)).collect::<Result<_>>()?;
            pruned += self.execute_for(&delete, &keys, values).await?;
            if keys.len() < PAGE {
                break;
            }
        }
        Ok(pruned)
    }

    fn sql(&self, template: &str) -> String {
        let sql = template
            .replace("<update>", DB::SYNTAX.update)
            .replace("<delete>", DB::SYNTAX.delete)
            .replace("<table>", &self.name)
            .replace("<now>", DB::SYNTAX.now);
        if !DB::SYNTAX.numbered {
            return sql;
        }
        let number = |(n, part)| if n == 0 { String::from(part) } else { format!("${n}{part}") };
        sql.split('?').enumerate().map(number).collect()
    }

    fn timed_out(&self) -> io::Error {
        let problem = format!("the database did not answer within {:?}", self.limit);
        io::Error::new(io::ErrorKind::TimedOut, problem)
    }
}

impl<DB: Dialect> Clone for Table<DB> {
    fn clone(&self) -> Self {
        Self { pool: self.pool.clone(), name: self.name.clone(), limit: self.limit }
    }
}

/// A row of a query's result. A `NULL` reads as 0 or as empty.
pub(crate) struct Row<DB: Dialect>(DB::Row);

impl<DB: Dialect> Row<DB> {
    pub(crate) fn optional_int(&self, column: &str) -> Result<Option<i64>> {
        DB::int(&self.0, column)
    }

    pub(crate) fn int(&self, column: &str) -> Result<i64> {
        Ok(self.optional_int(column)?.unwrap_or(0))
    }

    /// Reads milliseconds. A negative number is zero.
    pub(crate) fn duration(&self, column: &str) -> Result<Duration> {
        Ok(Duration::from_millis(self.int(column)?.max(0) as u64))
    }

    pub(crate) fn bytes(&self, column: &str) -> Result<Vec<u8>> {
        DB::bytes(&self.0, column)
    }

    /// Reads a column of bytes that holds UTF-8.
    pub(crate) fn utf8(&self, column: &str) -> Result<String> {
        String::from_utf8(self.bytes(column)?).map_err(|error| sqlx::Error::Decode(error.into()))
    }

    /// Reads a `VARCHAR` column.
    pub(crate) fn text(&self, column: &str) -> Result<&str> {
        DB::text(&self.0, column)
    }

    /// Reads a key for [`Table::prune`].
    pub(crate) fn text_key(&self, column: &str) -> Result<Value<'_>> {
        self.text(column).map(Value::Text)
    }

    /// Reads a key for [`Table::prune`].
    pub(crate) fn int_key(&self, column: &str) -> Result<Value<'_>> {
        self.optional_int(column).map(Value::Int)
    }
}

/// A connection that goes back to the pool only once it has answered. The pool would wait for a
/// dead one without end, and keep its place taken.
struct BusyConnection<DB: Dialect>(Option<PoolConnection<DB>>);

impl<DB: Dialect> BusyConnection<DB> {
    fn finish<T>(mut self, answer: T) -> T {
        self.0 = None;
        answer
    }
}

impl<DB: Dialect> Drop for BusyConnection<DB> {
    fn drop(&mut self) {
        drop(self.0.take().map(PoolConnection::detach));
    }
}

async fn end_stray_transaction<DB: Dialect>(db: &mut DB::Connection) -> Result<()> {
    if let Some(statement) = DB::SYNTAX.end_stray_transaction {
        DB::execute(db, statement.into(), &[]).await?;
    }
    Ok(())
}

/// False if the user's transaction has ended, so that a statement would commit by itself.
/// An error means that it is still open and can only roll back.
pub(crate) async fn is_open<DB: Dialect>(db: &mut DB::Connection) -> Result<bool> {
    // This knows only what sqlx did, such as its rollback when a nested `begin` is cancelled.
    // About a deadlock, DDL or a `ROLLBACK` statement, the database must be asked.
    if !db.is_in_transaction() {
        return Ok(false);
    }
    let (test, passes_if_open) = DB::SYNTAX.open_test;
    // A test that passes only outside a transaction begins one. A savepoint marks that as ours,
    // so that it is not taken for the user's the next time.
    if !passes_if_open && DB::execute(db, "ROLLBACK TO rktmq_ended".into(), &[]).await.is_ok() {
        return Ok(false);
    }
    match DB::execute(db, test.into(), &[]).await {
        Ok(_) if passes_if_open => Ok(true),
        Ok(_) => DB::execute(db, "SAVEPOINT rktmq_ended".into(), &[]).await.map(|_| false),
        Err(error) if is_aborted(&error) => Err(error),
        Err(_) => Ok(!passes_if_open),
    }
}

/// PostgreSQL's `in_failed_sql_transaction`.
fn is_aborted(error: &sqlx::Error) -> bool {
    error.as_database_error().and_then(|error| error.code()).is_some_and(|code| code == "25P02")
}

/// A condition in a form that no index serves. Statistics about a queue are always out of date,
/// so a planner may otherwise walk a million rows of one state to find those of a few keys.
pub(crate) fn unindexed(condition: &str) -> String {
    format!("CASE WHEN {condition} THEN 1 ELSE 0 END = 1")
}

/// A duration as a number that can be added to any clock.
pub(crate) fn millis(time: Duration) -> i64 {
    time.as_millis().min(i64::MAX as u128 / 2) as i64
}
