//! The producer against the testkit, in memory and in paused time.

mod absent_brokers;
mod access;
mod batch_rules;
mod batches;
mod config;
mod delays;
mod faults;
mod identity;
mod isolation;
mod membership;
mod memory;
#[cfg(feature = "metrics")]
mod meters;
mod observing;
mod ordering;
mod outcomes;
mod paused_keys;
mod proxy;
mod replaced_masters;
mod reply_path;
mod reporting;
mod requests;
mod rig;
mod shutdown;
mod simulation;
mod slow;
mod stress;
mod trace;
