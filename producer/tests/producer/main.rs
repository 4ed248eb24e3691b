//! The producer against the testkit, in memory and in paused time.

mod access;
mod batches;
mod delays;
mod faults;
mod identity;
mod memory;
#[cfg(feature = "metrics")]
mod meters;
mod observing;
mod ordering;
mod outcomes;
mod proxy;
mod requests;
mod rig;
mod shutdown;
mod simulation;
mod trace;
