//! Transactions on the testkit and SQLite.

mod checks;
mod inbox;
mod log;
mod log_delivery;
mod lookups;
mod outbox;
mod outbox_failures;
mod outbox_isolation;
mod outbox_metrics;
mod outbox_order;
mod outbox_proof;
mod outbox_rows;
mod outbox_tools;
mod protocol;
mod shop;
mod support;
