//! `cargo xtask crash-test`: two processes of an order service are killed and frozen at every
//! step of a transaction. Then the official Java client reads the topic, and it is compared with
//! the database. Needs Linux.

mod audit;
mod database;
mod process;
mod races;
mod schedule;
mod service;
mod step;

use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow, bail, ensure};
use clap::{Parser, Subcommand};
use futures_util::future::join_all;
use xtask::{Cluster, Options, Server};

use crate::database::{Database, Instance, with_dialect};
use crate::schedule::Case;

/// Each database's server, unless one is given. Between them they cover all.
const PAIRS: [(Database, Server); 3] = [
    (Database::Sqlite, Server::V4),
    (Database::Mariadb, Server::V5),
    (Database::Postgres, Server::Proxy),
];

/// Kill a service in mid-transaction, then audit its database against the broker.
#[derive(Parser)]
#[command(bin_name = "cargo xtask crash-test")]
struct Args {
    /// Crash at each step once, instead of 100 times in 1,000 transactions
    #[arg(long)]
    short: bool,
    /// The server for every database [default: 4.9 for sqlite, 5 for mariadb, proxy for postgres]
    #[arg(long)]
    server: Option<Server>,
    /// The only database to run on [default: all]
    #[arg(long)]
    database: Option<Database>,
    /// Only stage the races that depend on the database, which needs no RocketMQ server
    #[arg(long)]
    staged: bool,
    #[command(subcommand)]
    role: Option<Role>,
}

#[derive(Subcommand)]
enum Role {
    #[command(hide = true)]
    Service(service::Settings),
}

/// One thread, since child processes are set to die with the thread that started them.
#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<()> {
    let args = Args::parse();
    if let Some(Role::Service(settings)) = args.role {
        return with_dialect!(settings.database, service::run(settings));
    }
    let started = Instant::now();
    for (database, _) in PAIRS {
        if args.database.is_none_or(|only| only == database) {
            let instance = Instance::start(database)?;
            with_dialect!(database, races::stage(&instance))
                .with_context(|| format!("in the staged races on {database:?}"))?;
            println!("{database:?}: the staged races passed");
        }
    }
    if args.staged {
        return Ok(());
    }
    let mut cases = Vec::new();
    for (database, server) in PAIRS {
        if args.database.is_none_or(|only| only == database) {
            let (instance, server) = (Instance::start(database)?, args.server.unwrap_or(server));
            cases.push(Case { instance, server, short: args.short, naive: false });
        }
    }
    let (instance, server) = (Instance::start(Database::Sqlite)?, cases[0].server);
    cases.push(Case { instance, server, short: true, naive: true });

    let mut failures = 0;
    // The cases mostly wait, so those on one release run side by side. A cluster with a proxy
    // can be reached without it too.
    for is_4x in [true, false] {
        let cases: Vec<&Case> =
            cases.iter().filter(|c| (c.server == Server::V4) == is_4x).collect();
        let Some(server) = cases.iter().map(|case| case.server).max_by_key(|&s| s as u8) else {
            continue;
        };
        eprintln!("{:4.0?}: starting server {server}", started.elapsed());
        let cluster = Cluster::start(options(server, args.short))?;
        eprintln!("{:4.0?}: crashing", started.elapsed());
        let run = async |case: &Case| {
            let result = with_dialect!(case.instance.database, schedule::run(case, &cluster));
            result.inspect_err(|error| println!("{case}: FAILED: {error:#}")).is_err()
        };
        failures += join_all(cases.into_iter().map(run)).await.iter().filter(|&&bad| bad).count();
    }
    ensure!(failures == 0, "{failures} of {} cases failed", cases.len());
    eprintln!("{:4.0?}: all cases passed", started.elapsed());
    Ok(())
}

/// Brokers that give up on a half message after about 3 s, instead of many minutes.
fn options(server: Server, short: bool) -> Options {
    Options::new(server)
        .for_tests()
        .brokers(if short { 1 } else { 2 })
        .property("autoCreateTopicEnable", false)
        .property("transactionCheckInterval", 400)
        .property("transactionTimeOut", 400)
        .property("transactionCheckMax", 6)
}

/// Asks until `probe` is true. An error counts as "not yet".
async fn until(what: &str, mut probe: impl AsyncFnMut() -> Result<bool>) -> Result<()> {
    let deadline = Instant::now() + Duration::from_secs(90);
    loop {
        match probe().await {
            Ok(true) => return Ok(()),
            _ if Instant::now() < deadline => tokio::time::sleep(Duration::from_millis(50)).await,
            Ok(false) => bail!("waited in vain for {what}"),
            Err(error) => return Err(anyhow!("waited in vain for {what}: {error:#}")),
        }
    }
}
