//! All that differs between the databases.

use sqlx::{AssertSqlSafe, Database, Row};

/// A database that can hold a [`TransactionLog`](crate::TransactionLog): SQLite, MySQL 8,
/// MariaDB 10.3 or PostgreSQL, or later ones.
pub trait Dialect: Database + Sealed {}

impl<DB: Database + Sealed> Dialect for DB {}

pub(crate) use sealed::{Sealed, Value, Words};

mod sealed {
    use sqlx::{Database, Result};

    /// A statement's argument.
    #[derive(Clone, Copy)]
    pub enum Value<'a> {
        Int(Option<i64>),
        Text(&'a str),
        Bytes(&'a [u8]),
    }

    /// A database's own SQL.
    pub struct Words {
        /// Whether arguments are `$1`, `$2` and so on instead of `?`.
        pub numbered: bool,
        /// The database's clock, in epoch milliseconds.
        pub now: &'static str,
        pub blob: &'static str,
        /// Makes `CREATE TABLE IF NOT EXISTS` safe for processes that start together.
        pub before_create: &'static str,
        pub table_options: &'static str,
        /// Keeps a check's read from seeing a row that is not committed yet.
        pub after_read: &'static str,
        /// Keeps a fence from holding a connection while it waits for a frozen transaction.
        pub after_fence: &'static str,
        /// For a database that goes on in autocommit after it aborts a transaction: a statement,
        /// and whether it succeeds while the transaction is still open.
        pub open_test: Option<(&'static str, bool)>,
    }

    /// The calls that sqlx has no generic bounds for, short of naming them all at every use.
    pub trait Sealed: Database {
        const WORDS: Words;

        /// Runs statements without arguments.
        fn run(db: &mut Self::Connection, sql: String) -> impl Future<Output = Result<()>> + Send;

        /// Returns how many rows changed.
        fn execute(
            db: &mut Self::Connection,
            sql: String,
            values: &[Value<'_>],
        ) -> impl Future<Output = Result<u64>> + Send;

        fn fetch(
            db: &mut Self::Connection,
            sql: String,
            values: &[Value<'_>],
        ) -> impl Future<Output = Result<Vec<Self::Row>>> + Send;

        fn int(row: &Self::Row, column: &str) -> Result<Option<i64>>;

        /// Reads text too, which MySQL may report as binary.
        fn bytes(row: &Self::Row, column: &str) -> Result<Vec<u8>>;
    }
}

macro_rules! query {
    ($sql:expr, $values:expr) => {
        $values.iter().fold(sqlx::query(AssertSqlSafe($sql)), |query, value| match *value {
            Value::Int(number) => query.bind(number),
            Value::Text(text) => query.bind(text),
            Value::Bytes(bytes) => query.bind(bytes),
        })
    };
}

macro_rules! dialect {
    ($database:ty, $words:expr) => {
        impl Sealed for $database {
            const WORDS: Words = $words;

            async fn run(db: &mut Self::Connection, sql: String) -> sqlx::Result<()> {
                sqlx::Executor::execute(db, sqlx::raw_sql(AssertSqlSafe(sql))).await.map(drop)
            }

            async fn execute(
                db: &mut Self::Connection,
                sql: String,
                values: &[Value<'_>],
            ) -> sqlx::Result<u64> {
                Ok(query!(sql, values).execute(db).await?.rows_affected())
            }

            async fn fetch(
                db: &mut Self::Connection,
                sql: String,
                values: &[Value<'_>],
            ) -> sqlx::Result<Vec<Self::Row>> {
                query!(sql, values).fetch_all(db).await
            }

            fn int(row: &Self::Row, column: &str) -> sqlx::Result<Option<i64>> {
                row.try_get(column)
            }

            fn bytes(row: &Self::Row, column: &str) -> sqlx::Result<Vec<u8>> {
                row.try_get_unchecked::<Option<Vec<u8>>, _>(column).map(Option::unwrap_or_default)
            }
        }
    };
}

// A fence waits for the one write lock, up to the connection's busy timeout.
#[cfg(feature = "sqlite")]
dialect!(
    sqlx::Sqlite,
    Words {
        numbered: false,
        now: "CAST((julianday('now') - 2440587.5) * 86400000 AS INTEGER)",
        blob: "BLOB",
        before_create: "",
        table_options: "",
        after_read: "",
        after_fence: "",
        open_test: Some(("BEGIN", false)),
    }
);

// The read fails at once on a row that is being written, so the fence does not get to wait.
#[cfg(feature = "mysql")]
dialect!(
    sqlx::MySql,
    Words {
        numbered: false,
        now: "(TIMESTAMPDIFF(MICROSECOND, '1970-01-01', UTC_TIMESTAMP(3)) DIV 1000)",
        blob: "LONGBLOB",
        before_create: "",
        table_options: " ENGINE = InnoDB CHARACTER SET ascii COLLATE ascii_bin",
        after_read: " FOR UPDATE NOWAIT",
        after_fence: "",
        open_test: Some(("SAVEPOINT rktmq; RELEASE SAVEPOINT rktmq", true)),
    }
);

// Both locks and the time limit end with their statement, so they suit a connection pooler.
#[cfg(feature = "postgres")]
dialect!(
    sqlx::Postgres,
    Words {
        numbered: true,
        now: "(EXTRACT(EPOCH FROM statement_timestamp()) * 1000)::BIGINT",
        blob: "BYTEA",
        before_create: "SELECT pg_advisory_xact_lock(hashtext('rktmq'));",
        table_options: "",
        after_read: "",
        after_fence: " WHERE set_config('lock_timeout', '1s', true) IS NOT NULL",
        open_test: None,
    }
);
