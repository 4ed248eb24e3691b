//! Reading messages without being a consumer. No group's offsets move.
//!
//! - `pull` asks one queue for its offsets or for some messages.
//! - `cursor` reads a range of one queue, with several pulls in flight.
//! - `scan` reads a topic through a cursor for each queue, and `newest` finds its last messages.
//! - `find` asks the brokers' indexes for a key or an id.

mod cursor;
mod decode;
mod find;
mod found;
mod newest;
mod pull;
mod scan;
mod scan_builder;

pub(crate) use cursor::visit;
pub use decode::Pulled;
pub(crate) use find::Finder;
pub use found::Found;
pub(crate) use pull::Reader;
pub use scan::Scan;
pub use scan_builder::ScanBuilder;
