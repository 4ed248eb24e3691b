//! Messages for Apache RocketMQ 4.9 and 5.x that stay consistent with a database.
//!
//! | Type | Gives |
//! |---|---|
//! | `Outbox` | Any messages, also ordered and delayed ones, if and only if a SQL transaction commits |
//! | `Inbox` | Each received message's effects in a SQL database once |
//! | `LoggedProducer` | One transactional message, if and only if a SQL transaction commits |
//! | [`TransactionProducer`] | One transactional message, with any kind of local transaction |
//!
//! The first three come with the features `sqlite`, `mysql` (MariaDB too) and `postgres`, which
//! also re-export `sqlx`.
//!
//! [`TransactionProducer`] is RocketMQ's two-phase protocol, with a checker of your own:
//!
//! ```
//! use rktmq_transaction::{Client, Message, StoredMessage, TransactionProducer, TransactionState};
//!
//! # #[tokio::main(flavor = "current_thread")]
//! # async fn main() -> Result<(), Box<dyn std::error::Error>> {
//! let cluster = rktmq_testkit::Cluster::start().await?; // or a real address list
//! let client = Client::connect(cluster.name_server()).await?;
//!
//! // Brokers ask this about transactions whose end they did not hear.
//! let checker = async |_half: StoredMessage| Ok(TransactionState::Unknown);
//! let producer = TransactionProducer::builder(&client, "order-tx", checker).topics(["orders"]).build().await?;
//!
//! let transaction = producer.begin(Message::new("orders", "paid")).await?;
//! assert!(cluster.messages("orders").is_empty());
//! // The local work goes here.
//! transaction.commit().await?;
//! assert_eq!(cluster.messages("orders").len(), 1);
//! producer.close().await;
//! # Ok(()) }
//! ```
//!
//! The protocol leaves two gaps. A broker may ask one process while the transaction still runs in
//! another, and a broker gives up on a group that is down for long. `LoggedProducer` closes both
//! gaps with a table in your database, and needs no checker.
//!
//! This crate re-exports the public names of `rktmq-producer`, and passes on its features: `tls`,
//! `discovery`, `lz4`, `zstd`, `metrics` and `opentelemetry`.

mod builder;
mod checks;
mod end;
#[cfg(any(feature = "mysql", feature = "postgres", feature = "sqlite-unbundled"))]
mod inbox;
#[cfg(any(feature = "mysql", feature = "postgres", feature = "sqlite-unbundled"))]
mod log;
#[cfg(any(feature = "mysql", feature = "postgres", feature = "sqlite-unbundled"))]
mod outbox;
mod producer;
#[cfg(any(feature = "mysql", feature = "postgres", feature = "sqlite-unbundled"))]
mod sql;
mod topics;
mod transaction;

use std::sync::{Mutex, MutexGuard, PoisonError};

pub use builder::TransactionProducerBuilder;
pub use checks::{Checker, CheckerError};
pub use end::Settlement;
pub use producer::{Completion, TransactionProducer};
pub use rktmq_producer::*;
pub use transaction::Transaction;
#[cfg(any(feature = "mysql", feature = "postgres", feature = "sqlite-unbundled"))]
pub use {
    inbox::Inbox,
    log::{
        CommitError, LogError, LoggedProducer, LoggedTransaction, TransactionLog, Unfinished,
        Upkeep,
    },
    outbox::{Backlog, FailedMessage, Migration, Outbox, Relay, Stuck},
    sql::{Dialect, SqlError, SqlValue, Statement},
    sqlx,
};

/// Every table here is whole between any two statements, so a panic elsewhere spoils none.
fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
