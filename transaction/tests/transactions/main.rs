//! Transactions on the testkit and SQLite.

mod checks;
mod log;
mod log_delivery;
mod lookups;
mod protocol;
mod shop;
mod support;
