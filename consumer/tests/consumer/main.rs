//! The consumer against the testkit, under paused time.

mod broadcast;
mod brokers;
mod closing;
mod config;
mod endings;
mod eviction;
mod handlers;
mod handover;
mod health;
mod members;
mod memory;
mod neighbours;
mod observing;
mod offsets;
mod operators;
mod ordering;
mod outages;
mod pop;
mod positions;
mod receiving;
mod retries;
mod rig;
mod simulation;
mod stress;
