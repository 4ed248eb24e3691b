//! Running statements on one of the crate's tables, on connections of our own.
//!
//! The user's pool is a fair queue, so a busy application would starve whatever waited in it.
//! Outside a user's transaction, every statement commits by itself and writes only by primary
//! key. So a process that freezes holds no lock, and no statement waits for a range of rows.

use std::io;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use rktmq_producer::InvalidInput;
use sqlx::pool::PoolConnection;
use sqlx::{Pool, Result};
use tokio::time::timeout;

use super::dialect::{Dialect, Value};
use super::error::SqlError;
use super::row::Row;
use super::unindexed;

/// How many rows one statement changes by their keys.
pub(crate) const PAGE: usize = 100;

/// A table's name, and the way to its database.
///
/// Statements are templates: `?` is an argument, `<table>` the name and `<local>` the same without
/// its schema, `<now>` the database's clock in epoch milliseconds, and `<update>` and `<delete>`
/// begin a change by primary key.
pub(crate) struct Table<DB: Dialect> {
    users_pool: Pool<DB>,
    own_pool: Arc<OnceLock<Pool<DB>>>,
    connections: u32,
    /// Its connections are never idle for long, so they need no test before each use.
    is_busy: bool,
    name: String,
    /// How long a statement of our own may take.
    limit: Duration,
}

impl<DB: Dialect> Table<DB> {
    /// Ends a round of pruning, so that its caller gets back to its other work.
    pub(crate) const MAX_PRUNED: u64 = 100_000;

    /// It opens up to `connections` of its own, as it needs them.
    pub(crate) fn new(pool: &Pool<DB>, name: &str, connections: u32) -> Self {
        Self {
            users_pool: pool.clone(),
            own_pool: Arc::default(),
            connections,
            is_busy: false,
            name: name.into(),
            limit: Duration::from_secs(10),
        }
    }

    /// The same table on other connections, for work that goes on all the time.
    pub(crate) fn apart(&self, connections: u32) -> Self {
        Self { own_pool: Arc::default(), connections, is_busy: true, ..self.clone() }
    }

    /// Our connections have the user's options and hooks, so a `search_path` or a role applies.
    pub(crate) fn pool(&self) -> Result<&Pool<DB>> {
        let options = self.users_pool.connect_options();
        if self.users_pool.is_closed() {
            return Err(sqlx::Error::PoolClosed);
        } else if DB::is_in_memory(&options) {
            return Ok(&self.users_pool);
        }
        let pool = self.own_pool.get_or_init(|| {
            let settings = self.users_pool.options().clone().min_connections(0);
            let settings = settings.max_connections(self.connections).acquire_timeout(self.limit);
            let tests = settings.get_test_before_acquire() && !self.is_busy;
            settings.test_before_acquire(tests).connect_lazy_with((*options).clone())
        });
        if pool.num_idle() == 0 {
            // A new connection needs the current password.
            pool.set_connect_options((*options).clone());
        }
        Ok(pool)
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
                    let create = create.replace("<index>", name);
                    separate += &format!("{} ({columns}) WHERE {condition};\n", self.sql(&create));
                }
                None => inline += &format!(",\n    INDEX ({columns})"),
            }
        }
        (inline, separate)
    }

    /// Runs `CREATE TABLE IF NOT EXISTS` statements. Processes may do so at the same time.
    pub(crate) async fn create(&self, schema: &str) -> Result<()> {
        let sql = format!("{}{schema}", DB::SYNTAX.before_create);
        DB::execute(&mut *self.users_pool.acquire().await?, sql, &[]).await.map(drop)
    }

    /// Fails unless the table exists and has these columns.
    pub(crate) async fn check_columns(&self, columns: &str) -> Result<()> {
        self.fetch(&format!("SELECT {columns} FROM <table> WHERE 1 = 0"), &[]).await.map(drop)
    }

    /// Runs a statement, and returns how many rows it changed.
    pub(crate) async fn execute(&self, template: &str, values: &[Value<'_>]) -> Result<u64> {
        let mut busy = BusyConnection(None);
        let db = busy.0.insert(self.pool()?.acquire().await?);
        let answer = timeout(self.limit, self.execute_in(db, template, values)).await;
        busy.finish(answer.map_err(|_| self.timed_out())?)
    }

    pub(crate) async fn fetch(&self, template: &str, values: &[Value<'_>]) -> Result<Vec<Row<DB>>> {
        let mut busy = BusyConnection(None);
        let db = busy.0.insert(self.pool()?.acquire().await?);
        let answer = timeout(self.limit, self.fetch_in(db, template, values)).await;
        busy.finish(answer.map_err(|_| self.timed_out())?)
    }

    /// Runs a statement for any number of keys, a [`PAGE`] at a time. `<keys>` stands for the
    /// list, and must come after the template's other arguments.
    pub(crate) async fn execute_for(
        &self,
        template: &str,
        values: &[Value<'_>],
        keys: &[Value<'_>],
    ) -> Result<u64> {
        let template = template.replace("<keys>", &["?"; PAGE].join(", "));
        let mut changed = 0;
        for page in keys.chunks(PAGE) {
            // A short page repeats a key, so that one prepared statement serves every length.
            let mut arguments = [values, page].concat();
            arguments.resize(values.len() + PAGE, page[0]);
            changed += self.execute(&template, &arguments).await?;
        }
        Ok(changed)
    }

    /// Deletes the rows that meet `condition`, and returns how many. `key` is the primary key's
    /// column, and `read_key` reads it. An index has those rows in the order of the column `time`.
    pub(crate) async fn prune(
        &self,
        key: &str,
        read_key: for<'a> fn(&'a Row<DB>, &str) -> Result<Value<'a>>,
        time: &str,
        condition: &str,
        values: &[Value<'_>],
    ) -> Result<u64> {
        let select = format!(
            "SELECT {key}, {time} FROM <table> WHERE {condition} AND {time} >= ? \
             ORDER BY {time} LIMIT {PAGE}"
        );
        // The condition is repeated: another process may have replaced a row in between.
        let delete = format!("<delete> WHERE {} AND {key} IN (<keys>)", unindexed(condition));
        let mut pruned = 0;
        // Deleted rows may stay in the index for long, so no page walks over the last one's.
        let mut from = i64::MIN;
        for _ in 0..Self::MAX_PRUNED / PAGE as u64 {
            let rows = self.fetch(&select, &[values, &[Value::Int(Some(from))]].concat()).await?;
            let keys: Vec<Value<'_>> =
                rows.iter().map(|row| read_key(row, key)).collect::<Result<_>>()?;
            let deleted = self.execute_for(&delete, values, &keys).await?;
            pruned += deleted;
            // Fewer means that no more are left, or that another process is doing the same.
            match rows.last() {
                Some(last) if deleted == PAGE as u64 => from = last.int(time)?,
                _ => break,
            }
        }
        Ok(pruned)
    }

    pub(crate) fn sql(&self, template: &str) -> String {
        let sql = template
            .replace("<update>", DB::SYNTAX.update)
            .replace("<delete>", DB::SYNTAX.delete)
            .replace("<table>", &self.name)
            .replace("<local>", self.local_name())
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
        Self {
            users_pool: self.users_pool.clone(),
            own_pool: self.own_pool.clone(),
            name: self.name.clone(),
            ..*self
        }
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
