//! The little SQL that the test runs on all databases.

use std::str::FromStr;

use anyhow::{Context, Result};
use rktmq_transaction::Dialect;
use rktmq_transaction::sqlx::pool::PoolOptions;
use rktmq_transaction::sqlx::{self, AssertSqlSafe, Connection, Executor, Pool, Row};
pub(crate) use xtask::database::{Database, Instance};

use crate::until;

/// Awaits a generic function with the sqlx type for a [`Database`].
macro_rules! with_dialect {
    (@ $dialect:ty, [$($function:ident)::+], $($argument:expr),*) => {
        $($function)::+::<$dialect>($($argument),*).await
    };
    ($database:expr, $($function:ident)::+($($argument:expr),*)) => {{
        use rktmq_transaction::sqlx::{MySql, Postgres, Sqlite};
        match $database {
            Database::Sqlite => with_dialect!(@ Sqlite, [$($function)::+], $($argument),*),
            Database::Mariadb | Database::Mysql => with_dialect!(@ MySql, [$($function)::+], $($argument),*),
            Database::Postgres | Database::Pgbouncer => with_dialect!(@ Postgres, [$($function)::+], $($argument),*),
        }
    }};
}
pub(crate) use with_dialect;

pub(crate) trait Sql: Dialect {
    /// Runs a statement, and returns its first column, which must be text.
    fn ask(
        db: &mut Self::Connection,
        sql: String,
    ) -> impl Future<Output = sqlx::Result<Vec<String>>> + Send;

    /// Runs a prepared statement whose one argument is `body`.
    fn insert(
        db: &mut Self::Connection,
        sql: String,
        body: &[u8],
    ) -> impl Future<Output = sqlx::Result<()>> + Send;

    /// Runs a prepared query, and returns its first column, which must be a `BIGINT`.
    fn numbers(
        db: &mut Self::Connection,
        sql: String,
    ) -> impl Future<Output = sqlx::Result<Vec<i64>>> + Send;
}

macro_rules! sql {
    ($($database:ty),*) => {$(
        impl Sql for $database {
            async fn ask(db: &mut Self::Connection, sql: String) -> sqlx::Result<Vec<String>> {
                let rows = db.fetch_all(sqlx::raw_sql(AssertSqlSafe(sql))).await?;
                rows.iter().map(|row| row.try_get_unchecked(0)).collect()
            }

            async fn insert(db: &mut Self::Connection, sql: String, body: &[u8]) -> sqlx::Result<()> {
                sqlx::query(AssertSqlSafe(sql)).bind(body).execute(db).await.map(drop)
            }

            async fn numbers(db: &mut Self::Connection, sql: String) -> sqlx::Result<Vec<i64>> {
                sqlx::query_scalar(AssertSqlSafe(sql)).fetch_all(db).await
            }
        }
    )*};
}
sql!(sqlx::Sqlite, sqlx::MySql, sqlx::Postgres);

pub(crate) async fn ask<DB: Sql>(pool: &Pool<DB>, sql: &str) -> sqlx::Result<Vec<String>> {
    DB::ask(&mut *pool.acquire().await?, sql.into()).await
}

/// Runs a statement on a connection of its own, as [`Sql::ask`] does.
pub(crate) async fn ask_once(instance: &Instance, sql: &str) -> Result<Vec<String>> {
    async fn once<DB: Sql>(url: &str, sql: &str) -> sqlx::Result<Vec<String>> {
        let mut db = DB::Connection::connect(url).await?;
        let rows = DB::ask(&mut db, sql.into()).await?;
        db.close().await.map(|()| rows)
    }
    with_dialect!(instance.database, once(&instance.url, sql)).with_context(|| sql.to_owned())
}

/// Waits for the server, and makes a pool with the default settings.
pub(crate) async fn connect<DB: Sql>(instance: &Instance) -> Result<Pool<DB>> {
    let options = <DB::Connection as Connection>::Options::from_str(&instance.url)?;
    let ready = until("the database", async || {
        DB::Connection::connect_with(&options).await?.close().await?;
        Ok(true)
    });
    ready.await.with_context(|| instance.log())?;
    let pool = PoolOptions::new().connect_lazy_with(options);
    if instance.database == Database::Sqlite {
        ask(&pool, "PRAGMA journal_mode = WAL").await?;
    }
    Ok(pool)
}
