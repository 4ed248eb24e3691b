//! Real Apache RocketMQ clusters on loopback, for tests, fault injection and benchmarks.
//!
//! Needs a Unix system with JDK 17 or newer and Maven on the `PATH`, and `openssl` for TLS.
//! Everything here blocks.
//!
//! ```no_run
//! use xtask::{Cluster, Node, Options, Server};
//!
//! let mut cluster = Cluster::start(Options::new(Server::V5).property("flushDiskType", "SYNC_FLUSH"))?;
//! cluster.admin(&["updateTopic", "-c", xtask::CLUSTER_NAME, "-t", "orders"])?;
//! println!("NAMESRV_ADDR={}", cluster.name_server());
//! cluster.kill(Node::Broker(0))?;
//! cluster.restart(Node::Broker(0))?;
//! # anyhow::Ok(())
//! ```

mod cluster;
mod command;
pub mod commit_log;
pub mod database;
pub mod fuzz;
pub mod interop;
pub mod java;
mod jvm;
mod server;

pub use cluster::{
    ACCESS_KEY, CLUSTER_NAME, Certificates, Cluster, Node, Options, SECRET_KEY, Scratch, Tls,
    background,
};
pub use command::cargo;
pub use server::{Deployment, Server};
