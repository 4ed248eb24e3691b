//! The connections that carry requests to the handlers, and the ways in which they fail or slow
//! down. It uses `handlers` and `state`.

mod network;
mod slow_link;
mod tamper;

pub use slow_link::SlowLink;
