//! The outbox: messages are rows that commit with the user's work, and a relay sends them.
//!
//! A row's states:
//!
//! ```text
//! timer --> ready --> sent --> deleted, once it is found on its broker
//!   |       ^ | |      |
//!   |    held-+ +--> failed <-- the broker lost it
//!   v                  |
//! cancelled            +--> sent, at a later attempt
//! ```
//!
//! Three rules keep the order of a key:
//! - The relay always reads `ready` rows from the lowest number on. It keeps no cursor, so a
//!   transaction that commits late is not skipped.
//! - A row behind a `failed` row of its key becomes `held`, out of the way of other keys. All of
//!   a key's held rows are released before its failed row is marked as sent.
//! - A message goes to a queue only while the one before it is known to be there still. See `lane`.
//!
//! The lease only avoids duplicates. A relay that has lost it can send nothing out of order, and
//! its statements change nothing.

mod dispatch;
mod entry;
mod handle;
mod lane;
mod lease;
mod queues;
mod relay;
mod rows;
mod status;
mod upkeep;

pub use handle::Outbox;
pub use relay::Relay;
pub use status::{Backlog, FailedMessage};
