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
        NullBytes,
    }

    /// A database's own SQL.
    pub struct Syntax {
        /// Whether arguments are `$1`, `$2` and so on instead of `?`.
        pub numbered: bool,
        /// The database's clock, in epoch milliseconds.
        pub now: &'static str,
        pub blob: &'static str,
        /// What stands before and after the hexadecimal digits of a literal of bytes.
        pub hex_literal: (&'static str, &'static str),
        /// A primary key that counts up, and never uses a number again.
        pub serial: &'static str,
        /// The start of the statement that makes the index `<index>`, if the database has partial
        /// indexes. `<local>` is the table's name without its schema.
        pub create_index: Option<&'static str>,
        /// The start and the end of an insert that does nothing if its key is taken.
        pub insert_if_new: (&'static str, &'static str),
        /// Those outbox rows among `<keys>` that no transaction has locked, if rows have locks.
        pub select_unlocked: Option<&'static str>,
        /// Whether a change that finds its rows by another index locks the gaps around them.
        pub locks_gaps: bool,
        /// Lets the statements after it commit without waiting for the disk.
        pub without_flush: &'static str,
        /// The beginnings of statements that change rows by primary key.
        pub update: &'static str,
        pub delete: &'static str,
        /// Ends a transaction that a connection from the pool may still be in.
        pub end_stray_transaction: Option<&'static str>,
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
            Value::NullBytes => query.bind(None::<&[u8]>),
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

            // Unchecked, since some of PostgreSQL's functions return 32 bits.
            fn int(row: &Self::Row, column: &str) -> sqlx::Result<Option<i64>> {
                row.try_get_unchecked(column)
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
        hex_literal: ("X'", "'"),
        serial: "INTEGER PRIMARY KEY AUTOINCREMENT",
        create_index: Some("CREATE INDEX IF NOT EXISTS <table>_<index> ON <local>"),
        insert_if_new: ("INSERT INTO", " ON CONFLICT DO NOTHING"),
        select_unlocked: None,
        locks_gaps: false,
        without_flush: "",
        update: "UPDATE <table>",
        delete: "DELETE FROM <table>",
        end_stray_transaction: None,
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
        hex_literal: ("X'", "'"),
        serial: "BIGINT NOT NULL AUTO_INCREMENT PRIMARY KEY",
        create_index: None,
        insert_if_new: ("INSERT IGNORE INTO", ""),
        select_unlocked: Some(
            "SELECT seq FROM <table> FORCE INDEX (PRIMARY) WHERE seq IN (<keys>) FOR UPDATE SKIP LOCKED"
        ),
        locks_gaps: true,
        without_flush: "",
        // On a small table the optimizer would scan, and wait for every row that is being written.
        update: "UPDATE <table> FORCE INDEX (PRIMARY)",
        delete: "DELETE <table> FROM <table> FORCE INDEX (PRIMARY)",
        // If `begin` is cancelled, sqlx returns the connection to the pool with its transaction
        // open. Our statements would then read an old snapshot, and keep their locks. Whatever ran
        // in that transaction was meant to commit by itself, and the next `BEGIN` would commit it.
        end_stray_transaction: Some("COMMIT"),
        before_create: "",
        table_options: " ENGINE = InnoDB CHARACTER SET ascii COLLATE ascii_bin",
        after_read: " FOR UPDATE NOWAIT",
        after_fence: "",
        open_test: ("SAVEPOINT rktmq; RELEASE SAVEPOINT rktmq", true),
    }
);

// Every lock and setting here ends with its statement, which suits a connection pooler.
#[cfg(feature = "postgres")]
dialect!(
    sqlx::Postgres,
    Syntax {
        numbered: true,
        now: "(EXTRACT(EPOCH FROM statement_timestamp()) * 1000)::BIGINT",
        blob: "BYTEA",
        hex_literal: ("decode('", "', 'hex')"),
        serial: "BIGINT GENERATED BY DEFAULT AS IDENTITY PRIMARY KEY",
        create_index: Some("CREATE INDEX IF NOT EXISTS <local>_<index> ON <table>"),
        insert_if_new: ("INSERT INTO", " ON CONFLICT DO NOTHING"),
        select_unlocked: Some(
            "SELECT seq FROM <table> WHERE seq IN (<keys>) FOR UPDATE SKIP LOCKED"
        ),
        locks_gaps: false,
        without_flush: "SET LOCAL synchronous_commit = off;",
        update: "UPDATE <table>",
        delete: "DELETE FROM <table>",
        end_stray_transaction: None,
        before_create: "SELECT pg_advisory_xact_lock(hashtext('rktmq'));",
        table_options: "",
        after_read: "",
        after_fence: " WHERE set_config('lock_timeout', '1s', true) IS NOT NULL",
        open_test: ("SAVEPOINT rktmq; RELEASE SAVEPOINT rktmq", true),
    }
);
