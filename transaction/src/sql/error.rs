//! What can go wrong with the outbox and the inbox.

use rktmq_producer::{Error, InvalidInput};

/// A failure of an [`Outbox`](crate::Outbox) or an [`Inbox`](crate::Inbox).
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum SqlError {
    /// A message or a setting was refused. The SQL transaction is as it was before the call.
    #[error(transparent)]
    Invalid(#[from] InvalidInput),
    /// An interceptor refused the message. The SQL transaction is as it was before the call.
    #[error(transparent)]
    Intercepted(Error),
    /// The database lacks a [migration](crate::Outbox::migrations) that this version needs.
    #[error(
        "table {table} needs migration {number}: call Outbox::create_table, or run the statements \
         of `rktmq outbox schema --from {number}` ({cause})"
    )]
    NeedsMigration {
        /// The outbox's name.
        table: String,
        /// The first migration to apply.
        number: u32,
        /// What the database said.
        #[source]
        cause: sqlx::Error,
    },
    /// The SQL transaction had already ended, as after an ignored deadlock, DDL on MySQL, a
    /// `ROLLBACK` statement or a cancelled nested `begin`. The call wrote nothing.
    #[error(
        "the SQL transaction had already ended, as after an ignored error or DDL; some of its work \
         may have committed"
    )]
    EndedEarly,
    /// The database failed, or refused a statement.
    #[error("cannot use table {table}: {cause}")]
    Database {
        /// The table's name.
        table: String,
        /// What the database said.
        #[source]
        cause: sqlx::Error,
    },
    /// The commit failed. If only its answer was lost, the transaction has committed, and its
    /// messages are delivered.
    #[error("the commit failed: {0}")]
    Commit(#[source] sqlx::Error),
}
