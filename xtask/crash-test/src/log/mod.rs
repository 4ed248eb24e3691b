//! The transaction log: two processes of an order service are killed and frozen at every step of
//! a transaction. Then the official Java client reads the topic, and that is compared with the
//! database.

mod audit;
mod hooks;
pub(crate) mod races;
pub(crate) mod schedule;
pub(crate) mod service;
