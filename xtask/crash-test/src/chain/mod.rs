//! The whole chain: order service, outbox, brokers, consumer, inbox and shipping table. Two
//! processes on each side are killed and frozen, and a broker goes down and loses the tail of its
//! log. Then the shipping table is compared with the order service's.
//!
//! An event is one line of text: its name, its order key, and its number among that key's events.

mod audit;
pub(crate) mod orders;
pub(crate) mod schedule;
pub(crate) mod shipping;
