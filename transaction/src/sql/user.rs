//! Running statements in the user's transaction.

use sqlx::{Connection, Result};

use super::dialect::{Dialect, Value};
use super::error::SqlError;
use super::row::Row;
use super::table::Table;

impl<DB: Dialect> Table<DB> {
    /// Returns how many rows the statement changed.
    pub(crate) async fn execute_in(
        &self,
        db: &mut DB::Connection,
        template: &str,
        values: &[Value<'_>],
    ) -> Result<u64> {
        DB::execute(db, self.sql(template), values).await
    }

    pub(crate) async fn fetch_in(
        &self,
        db: &mut DB::Connection,
        template: &str,
        values: &[Value<'_>],
    ) -> Result<Vec<Row<DB>>> {
        Ok(DB::fetch(db, self.sql(template), values).await?.into_iter().map(Row).collect())
    }

    /// Inserts one row, unless the transaction has ended. `row` has an expression for each column.
    pub(crate) async fn insert_if_open(
        &self,
        db: &mut DB::Connection,
        columns: &str,
        row: &str,
        values: &[Value<'_>],
    ) -> Result<bool> {
        // Most transactions have written something by now, and then the insert can tell by itself.
        if let Some(has_written) = DB::SYNTAX.has_written.filter(|_| db.is_in_transaction()) {
            let insert =
                format!("INSERT INTO <table> ({columns}) SELECT {row} WHERE {has_written}");
            if self.execute_in(db, &insert, values).await? > 0 {
                return Ok(true);
            }
        }
        if !is_open::<DB>(db).await? {
            return Ok(false);
        }
        self.execute_in(db, &format!("INSERT INTO <table> ({columns}) VALUES ({row})"), values)
            .await?;
        Ok(true)
    }

    /// Fails unless a statement on `db` would be part of the user's transaction.
    pub(crate) async fn check_open(&self, db: &mut DB::Connection) -> Result<(), SqlError> {
        match is_open::<DB>(db).await {
            Ok(true) => Ok(()),
            Ok(false) => Err(SqlError::EndedEarly),
            Err(cause) => Err(self.error(cause)),
        }
    }

    /// Databases answer the `COMMIT` of a transaction that they have rolled back with success.
    pub(crate) async fn commit(&self, mut sql: sqlx::Transaction<'_, DB>) -> Result<(), SqlError> {
        self.check_open(&mut sql).await?;
        sql.commit().await.map_err(SqlError::Commit)
    }
}

/// False if the user's transaction has ended, so that a statement would commit by itself.
/// An error means that the database has failed, or that the transaction can only roll back.
async fn is_open<DB: Dialect>(db: &mut DB::Connection) -> Result<bool> {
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
        Err(error) if error.as_database_error().is_some_and(DB::SYNTAX.answers_open_test) => {
            Ok(!passes_if_open)
        }
        Err(error) => Err(error),
    }
}
