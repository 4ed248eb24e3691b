//! What the servers hold: their settings, messages, offsets, members and pending faults. This is
//! the lowest layer, and uses no other folder.

mod fault;
mod leases;
mod locks;
mod log;
mod membership;
mod offsets;
mod read_rules;
mod refusal;
mod registry;
mod send_rules;
mod settings;
mod world;

pub(crate) use fault::Ending;
pub use fault::Fault;
pub(crate) use leases::{Lease, LeaseId, OrderedLease, OrderedLot};
pub(crate) use log::{as_consumed, break_crc, stored_size};
pub(crate) use membership::GroupTable;
pub(crate) use offsets::GroupQueue;
pub(crate) use refusal::{Refusal, no_such_topic};
pub(crate) use settings::Settings;
pub(crate) use world::{CLUSTER_NAME, Chore, Link, Node, Peer, Role, Shared, Topic, World};
