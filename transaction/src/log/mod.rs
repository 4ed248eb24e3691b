//! The transaction log: a table that makes the database the one judge of each message.
//!
//! Three rules give the guarantee:
//! - A message is committed only if its row is, and the row commits with the user's work.
//! - A check that finds no row inserts a fence under the same key, so at most one of them exists.
//! - A row keeps its message, which is sent again and again, until there is proof of delivery.
//!
//! The third holds whatever the brokers were told before. So a fence that is pruned or lost, and
//! a clock that is wrong, can cost a delay or a duplicate but no message.

mod answer;
mod dialect;
mod error;
mod producer;
mod table;
mod upkeep;

pub use dialect::Dialect;
pub use error::{CommitError, LogError};
pub use producer::{LoggedProducer, LoggedTransaction};
pub use sqlx;
pub use table::TransactionLog;
pub use upkeep::Upkeep;
