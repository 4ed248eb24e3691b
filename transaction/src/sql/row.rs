//! Reading a query's result on any of the databases.

use std::time::Duration;

use sqlx::Result;

use super::dialect::{Dialect, Value};

/// A row of a query's result. A `NULL` reads as 0 or as empty.
pub(crate) struct Row<DB: Dialect>(pub(super) DB::Row);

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

    /// Reads a key for [`prune`](super::Table::prune).
    pub(crate) fn text_key(&self, column: &str) -> Result<Value<'_>> {
        self.text(column).map(Value::Text)
    }

    /// Reads a key for [`prune`](super::Table::prune).
    pub(crate) fn int_key(&self, column: &str) -> Result<Value<'_>> {
        self.optional_int(column).map(Value::Int)
    }
}
