//! Transactions on the testkit and SQLite.

mod checks;
mod inbox;
mod log;
mod log_delivery;
mod lookups;
mod outbox;
mod outbox_failures;
mod outbox_metrics;
mod protocol;
mod shop;
mod support;
