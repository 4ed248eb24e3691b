//! The launcher and the Java peer on real servers. Run after changing either, or a pinned version:
//! `cargo test -p xtask --test servers -- --ignored --test-threads 1`.

mod cluster;
mod peer;

use std::time::Instant;

use anyhow::Result;
use xtask::{CLUSTER_NAME, Cluster, Options, Server};

/// Declares each function of a `Server` as one ignored test for every server.
macro_rules! on_every_server {
    ($($test:ident),*) => {$(
        mod $test {
            crate::on_every_server!(@one $test v4 V4);
            crate::on_every_server!(@one $test v5 V5);
            crate::on_every_server!(@one $test proxy Proxy);
        }
    )*};
    (@one $test:ident $name:ident $server:ident) => {
        #[test]
        #[ignore = "starts real servers"]
        fn $name() -> anyhow::Result<()> {
            super::$test(xtask::Server::$server)
        }
    };
}
use on_every_server;

fn start(options: Options) -> Result<Cluster> {
    let started = Instant::now();
    let cluster = Cluster::start(options)?;
    eprintln!("started in {:.1?}", started.elapsed());
    Ok(cluster)
}

/// Creates a topic with two queues on each master, and waits for its route.
fn create_topic(cluster: &Cluster, topic: &str) -> Result<()> {
    let mut args = vec!["updateTopic", "-c", CLUSTER_NAME, "-t", topic, "-r", "2", "-w", "2"];
    if cluster.server() != Server::V4 {
        args.extend(["-a", "+message.type=NORMAL"]);
    }
    cluster.admin(&args)?;
    for _ in 0..50 {
        let route = cluster.admin(&["topicRoute", "-t", topic]).unwrap_or_default();
        if cluster.brokers().iter().all(|broker| route.contains(broker)) {
            return Ok(());
        }
    }
    anyhow::bail!("{topic} got no route")
}
