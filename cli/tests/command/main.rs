//! Runs the built `rktmq` against the testkit.
//!
//! The ignored tests need more: `peers` needs Java, Maven and Go, and `real` starts Apache's
//! servers. Run them with `cargo test -p rktmq-cli -- --ignored NAME`.
#![cfg(unix)]

mod admin;
mod consume;
mod csv;
mod dead_letters;
mod doctor;
mod figures;
mod input;
mod operator;
mod options;
mod outbox;
mod peers;
mod pop;
mod read;
mod real;
mod send;
mod special;
mod support;
