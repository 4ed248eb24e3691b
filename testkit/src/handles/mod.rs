//! The public types through which a test starts, steers and inspects a cluster. This is the top
//! layer, which no other folder uses.

mod builder;
mod cluster;
mod group;
mod queue_log;
mod server;

pub use builder::Builder;
pub use cluster::{Arrivals, Cluster};
pub use group::Group;
pub use queue_log::QueueLog;
pub use server::{Broker, NameServer, Server};
