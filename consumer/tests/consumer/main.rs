//! The consumer against the testkit, under paused time.

mod broadcast;
mod brokers;
mod closing;
mod endings;
mod handover;
mod members;
mod memory;
mod observing;
mod offsets;
mod ordering;
mod outages;
mod positions;
mod receiving;
mod retries;
mod rig;
mod simulation;
mod stress;
