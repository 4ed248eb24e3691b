//! `cargo xtask chaos`: fails real servers under a default producer's load, then audits the result.

mod audit;
mod load;

use std::process::ExitCode;
use std::thread::sleep;
use std::time::{Duration, Instant};

use anyhow::Result;
use clap::Parser;
use xtask::{Cluster, Node, Options, Server};

use crate::audit::{Outage, Timeline};
use crate::load::{Load, TOPIC};

const CALM: Duration = Duration::from_secs(5);
/// Longer than a send's deadline, and than a broker may take to be back in use.
const PHASE: Duration = Duration::from_secs(15);

/// Kills and restarts a broker, freezes one and restarts the name server under load, then reads
/// everything back with the Java client. Exits with 1 if a figure misses its limit.
#[derive(Parser)]
#[command(bin_name = "cargo xtask chaos")]
struct Args {
    /// The servers to run on
    #[arg(long, default_values_t = [Server::V4, Server::V5])]
    server: Vec<Server>,
    /// Unordered messages a second; a quarter as many ordered ones come on top
    #[arg(long, default_value_t = 400, value_parser = clap::value_parser!(u32).range(400..=10_000))]
    rate: u32,
}

fn main() -> Result<ExitCode> {
    let args = Args::parse();
    let mut all_met = true;
    for server in args.server {
        println!("RocketMQ {} (--server {server})", server.version());
        all_met &= run(server, args.rate)?;
    }
    Ok(if all_met { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}

fn run(server: Server, rate: u32) -> Result<bool> {
    let mut cluster = Cluster::start(Options::new(server))?;
    let load = Load::start(&cluster, rate)?;
    let timeline = break_things(&mut cluster)?;
    let sends = load.stop()?;
    // The last messages become readable a moment after they are acknowledged.
    sleep(Duration::from_secs(2));
    let figures = audit::figures(&sends, &cluster.java().read(TOPIC, 0)?, &timeline);
    figures.iter().for_each(|figure| println!("  {figure}"));
    audit::print_failures(&sends);
    Ok(figures.iter().all(audit::Figure::is_met))
}

fn break_things(cluster: &mut Cluster) -> Result<Timeline> {
    sleep(CALM);
    let killed = outage(cluster, Node::Broker(0), "Killing", Cluster::kill, Cluster::restart)?;
    let frozen = outage(cluster, Node::Broker(1), "Freezing", Cluster::freeze, Cluster::thaw)?;
    // It comes back empty, and stays so until the brokers next register.
    outage(cluster, Node::NameServer, "Killing", Cluster::kill, Cluster::restart)?;
    cluster.wait_registered()?;
    sleep(CALM);
    Ok(Timeline { killed, frozen })
}

type Action = fn(&mut Cluster, Node) -> Result<()>;

fn outage(
    cluster: &mut Cluster,
    node: Node,
    verb: &str,
    fail: Action,
    mend: Action,
) -> Result<Outage> {
    eprintln!("{verb} {node} for {PHASE:?}");
    let start = Instant::now();
    fail(cluster, node)?;
    sleep(PHASE);
    mend(cluster, node)?;
    let end = Instant::now();
    sleep(PHASE);
    Ok(Outage { name: node.to_string(), start, end })
}
