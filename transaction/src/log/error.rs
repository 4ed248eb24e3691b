//! What can go wrong with the log.

/// Why [`commit`](crate::LoggedTransaction::commit) failed. Consumers see the message only if the
/// database committed, so [`Unknown`](Self::Unknown) is the only error after which they may still
/// see it.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum CommitError {
    /// A broker asked another process about the message before this commit, and that process rolled
    /// the message back. The SQL transaction is rolled back too, and can be run again.
    #[error(
        "the transaction is rolled back: it ran so long that a broker asked another process about \
         it; run it again"
    )]
    Fenced,
    /// The SQL transaction did not commit, and never will.
    #[error("the transaction is rolled back: {0}")]
    RolledBack(#[source] sqlx::Error),
    /// The SQL transaction had ended before the commit, as after an ignored deadlock, DDL on MySQL,
    /// a cancelled nested `begin` or a lost connection. The message is rolled back, but some of the
    /// work may have committed without it, so check the database before you run the work again.
    #[error(
        "the SQL transaction had already ended, as after an ignored error or DDL; its message is \
         rolled back, but some of its work may have committed"
    )]
    EndedEarly,
    /// The commit failed, and so did asking the database about it. The message will be delivered if
    /// the database did commit, and dropped otherwise.
    #[error("the transaction may have committed, and its message will follow if so: {0}")]
    Unknown(#[source] sqlx::Error),
}

/// A failure to start a [`LoggedProducer`](crate::LoggedProducer), or to maintain its log.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum LogError {
    /// The log's table could not be used.
    #[error(
        "cannot use table {table}: {cause} (if it is missing, call TransactionLog::create_table)"
    )]
    Database {
        /// The table's name.
        table: String,
        /// What the database said.
        #[source]
        cause: sqlx::Error,
    },
    /// A setting was refused, or the cluster failed.
    #[error(transparent)]
    Client(#[from] rktmq_producer::Error),
}
