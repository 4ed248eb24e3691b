//! The outbox: messages are rows that commit with the user's work, and a relay sends them.
//!
//! A row's states:
//!
//! ```text
//!              +--------------+ the broker lost it
//!              v              |
//! timer --> ready ---------> sent --> deleted, once it is found on its broker
//!   |          |              ^
//!   v          +--> failed ---+ at a later attempt
//! cancelled
//! ```
//!
//! The table may also have `held` rows, which a relay treats as `ready`.

mod cancel;
mod entry;
mod handle;
mod relay;
mod schema;
mod status;
mod stuck;
mod wake;

pub use handle::Outbox;
pub use relay::Relay;
pub use schema::Migration;
pub use status::Backlog;
pub use stuck::{FailedMessage, Stuck};
