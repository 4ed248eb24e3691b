//! All that differs between the databases.

use sqlx::{AssertSqlSafe, Database, Executor, Row};

/// A database that can hold this crate's tables: SQLite, MySQL, MariaDB or PostgreSQL.
pub trait Dialect: Database + Sealed {}

impl<DB: Database + Sealed> Dialect for DB {}

pub(crate) use sealed::Value;
use sealed::{Sealed, Syntax};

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
    pub struct Syntax {
        /// Whether arguments are `$1`, `$2` and so on instead of `?`.
        pub numbered: bool,
        /// The database's clock, in epoch milliseconds.
        pub now: &'static str,
        pub blob: &'static str,
        /// The beginnings of statements that change rows by primary key.
        pub update: &'static str,
        pub delete: &'static str,
        /// Makes `CREATE TABLE IF NOT EXISTS` safe for processes that start together.
        pub before_create: &'static str,
        pub table_options: &'static str,
        /// Keeps a check's read from seeing a row that is not committed yet.
        pub after_read: &'static str,
        /// Keeps a fence from holding a connection while it waits for a frozen transaction.
        pub after_fence: &'static str,
        /// A statement, and whether it succeeds if a transaction is open or if none is.
        pub open_test: (&'static str, bool),
    }

    /// The calls that sqlx has no generic bounds for, short of naming them all at every use.
    pub trait Sealed: Database {
        const SYNTAX: Syntax;

        /// Returns how many rows changed. Without `values`, `sql` may hold several statements,
        /// and is not prepared.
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

        fn text<'a>(row: &'a Self::Row, column: &str) -> Result<&'a str>;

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
            const SYNTAX: Syntax = $words;

            async fn execute(
                db: &mut Self::Connection,
                sql: String,
                values: &[Value<'_>],
            ) -> sqlx::Result<u64> {
                let done = match values {
                    [] => db.execute(AssertSqlSafe(sql)).await?,
                    _ => query!(sql, values).execute(db).await?,
                };
                Ok(done.rows_affected())
            }

            async fn fetch(
                db: &mut Self::Connection,
                sql: String,
                values: &[Value<'_>],
            ) -> sqlx::Result<Vec<Self::Row>> {
                match values {
                    [] => db.fetch_all(AssertSqlSafe(sql)).await,
                    _ => query!(sql, values).fetch_all(db).await,
                }
            }

            fn int(row: &Self::Row, column: &str) -> sqlx::Result<Option<i64>> {
                row.try_get(column)
            }

            // Unchecked, since MySQL reports text with a binary collation as bytes.
            fn text<'a>(row: &'a Self::Row, column: &str) -> sqlx::Result<&'a str> {
                row.try_get_unchecked::<Option<&str>, _>(column).map(Option::unwrap_or_default)
            }

            fn bytes(row: &Self::Row, column: &str) -> sqlx::Result<Vec<u8>> {
                row.try_get_unchecked::<Option<Vec<u8>>, _>(column).map(Option::unwrap_or_default)
            }
        }
    };
}

// A fence waits for the one write lock, up to the connection's busy timeout.
#[cfg(feature = "sqlite-unbundled")]
dialect!(
    sqlx_sqlite::Sqlite,
    Syntax {
        numbered: false,
        now: "CAST((julianday('now') - 2440587.5) * 86400000 AS INTEGER)",
        blob: "BLOB",
        update: "UPDATE <table>",
        delete: "DELETE FROM <table>",
        before_create: "",
        table_options: "",
        after_read: "",
        after_fence: "",
        open_test: ("BEGIN", false),
    }
);

// The read fails at once on a row that is being written, so the fence does not get to wait.
#[cfg(feature = "mysql")]
dialect!(
    sqlx::MySql,
    Syntax {
        numbered: false,
        now: "(TIMESTAMPDIFF(MICROSECOND, '1970-01-01', UTC_TIMESTAMP(3)) DIV 1000)",
        blob: "LONGBLOB",
        // On a small table the optimizer would scan, and wait for every row that is being written.
        update: "UPDATE <table> FORCE INDEX (PRIMARY)",
        delete: "DELETE <table> FROM <table> FORCE INDEX (PRIMARY)",
        before_create: "",
        table_options: " ENGINE = InnoDB CHARACTER SET ascii COLLATE ascii_bin",
        after_read: " FOR UPDATE NOWAIT",
        after_fence: "",
        open_test: ("SAVEPOINT rktmq; RELEASE SAVEPOINT rktmq", true),
    }
);

// Both locks and the time limit end with their statement, so they suit a connection pooler.
#[cfg(feature = "postgres")]
dialect!(
    sqlx::Postgres,
    Syntax {
        numbered: true,
        now: "(EXTRACT(EPOCH FROM statement_timestamp()) * 1000)::BIGINT",
        blob: "BYTEA",
        update: "UPDATE <table>",
        delete: "DELETE FROM <table>",
        before_create: "SELECT pg_advisory_xact_lock(hashtext('rktmq'));",
        table_options: "",
        after_read: "",
        after_fence: " WHERE set_config('lock_timeout', '1s', true) IS NOT NULL",
        open_test: ("SAVEPOINT rktmq; RELEASE SAVEPOINT rktmq", true),
    }
);
