//! The `load` program, and the conversation that `cargo xtask bench` has with every client.
//!
//! Each client is a process of its own. It reads one [`Job`] a line from standard input, does
//! it, and prints one [`Outcome`] a line. The programs in `peers/` do the same. Consumers get the
//! lines of [`read_job`].

mod job;
pub mod load;
mod ours;
pub mod read_job;
mod replay;
mod sink;

pub use job::{Job, Mode, Outcome, QUEUES, Tally};
pub use replay::Frames;
