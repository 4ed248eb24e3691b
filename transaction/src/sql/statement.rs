//! A statement for the user's own database driver.

use rktmq_producer::Bytes;

use super::dialect::Value;

/// An SQL statement and its arguments, to run with any driver. It is written for the database that
/// its [`Outbox`](crate::Outbox) or [`Inbox`](crate::Inbox) was made for.
#[derive(Clone, Debug, PartialEq, Eq)]
#[must_use = "nothing happens until you run it"]
pub struct Statement {
    pub(crate) sql: String,
    pub(crate) values: Vec<SqlValue>,
    pub(crate) id: String,
}

/// An argument of a [`Statement`]. `None` is `NULL`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum SqlValue {
    /// A `BIGINT`.
    Int(Option<i64>),
    /// A `VARCHAR`.
    Text(String),
    /// A `BYTEA` or a `BLOB`.
    Bytes(Option<Bytes>),
}

impl Statement {
    /// The text, with `$1`, `$2` and so on for PostgreSQL's arguments, and `?` for the others'.
    pub fn sql(&self) -> &str {
        &self.sql
    }

    /// The arguments, in their order.
    pub fn values(&self) -> &[SqlValue] {
        &self.values
    }

    /// The id of the message that it adds or claims.
    pub fn id(&self) -> &str {
        &self.id
    }
}

impl SqlValue {
    pub(crate) fn as_value(&self) -> Value<'_> {
        match self {
            Self::Int(number) => Value::Int(*number),
            Self::Text(text) => Value::Text(text),
            Self::Bytes(Some(bytes)) => Value::Bytes(bytes),
            Self::Bytes(None) => Value::NullBytes,
        }
    }
}
