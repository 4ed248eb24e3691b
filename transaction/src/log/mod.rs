//! The transaction log: a table that makes the database the one judge of each message.
//!
//! Three rules give the guarantee:
//! - A message is committed only if its row is, and the row commits with the user's work.
//! - A check that finds no row inserts a fence under the same key, so at most one of them exists.
//! - A row keeps its message, which is sent again and again, until it is found on a broker.
//!
//! The third holds whatever the brokers were told before. So a fence that is pruned or lost, and
//! a clock that is wrong, can cost a delay or a duplicate but no message.

mod commit;
mod error;
mod producer;
mod rows;
mod settings;
mod upkeep;

pub use error::{CommitError, LogError};
pub use producer::{LoggedProducer, LoggedTransaction, Unfinished};
pub use settings::TransactionLog;
pub use upkeep::Upkeep;
