//! `cargo xtask crash-test`: services that use the transaction log, the outbox and the inbox are
//! killed and frozen, and then their databases are audited. The benchmarks that need SQL run here
//! too, on the same throwaway databases. Needs Linux.

mod chain;
mod database;
mod log;
mod outbox_races;
mod process;
mod sql_load;
mod step;

use std::path::PathBuf;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow, bail, ensure};
use clap::{Parser, Subcommand, ValueEnum};
use futures_util::future::join_all;
use xtask::{Cluster, Options, Server};

use crate::database::{Database, Instance, with_dialect};
use crate::log::schedule::Case;

/// Kill services in mid-transaction, then audit their databases.
#[derive(Parser)]
#[command(bin_name = "cargo xtask crash-test")]
struct Args {
    /// Crash at each step once, instead of hundreds of times in thousands of transactions
    #[arg(long)]
    short: bool,
    /// The server for every database [default: 4.9 for sqlite, proxy for postgres, else 5]
    #[arg(long)]
    server: Option<Server>,
    /// The databases to run on
    #[arg(long, default_values_t = [Database::Sqlite, Database::Mariadb, Database::Postgres])]
    database: Vec<Database>,
    /// The only part to run [default: all]
    #[arg(long)]
    part: Option<Part>,
    /// Only the outbox's races whose names hold this
    #[arg(long, value_name = "TEXT", default_value = "", hide_default_value = true)]
    race: String,
    /// Another build of this program, for one process of each service in the chain, as in a
    /// rolling deploy
    #[arg(long, value_name = "FILE")]
    beside: Option<PathBuf>,
    #[command(subcommand)]
    role: Option<Role>,
}

#[derive(Clone, Copy, PartialEq, Eq, ValueEnum)]
enum Part {
    /// The races that depend on a database's own locks, which need no RocketMQ server
    Races,
    /// An order service with the transaction log
    Log,
    /// Order service, outbox, brokers, consumer, inbox and shipping table
    Chain,
}

#[derive(Subcommand)]
enum Role {
    #[command(hide = true)]
    LogService(log::service::Settings),
    #[command(hide = true)]
    Orders(chain::orders::Settings),
    #[command(hide = true)]
    Shipping(chain::shipping::Settings),
    #[command(hide = true)]
    Serve(sql_load::Settings),
}

/// One thread, since child processes are set to die with the thread that started them.
#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<()> {
    let args = Args::parse();
    match args.role {
        Some(Role::LogService(settings)) => {
            with_dialect!(settings.database, log::service::run(settings))
        }
        Some(Role::Orders(settings)) => {
            with_dialect!(settings.database, chain::orders::run(settings))
        }
        Some(Role::Shipping(settings)) => {
            with_dialect!(settings.database, chain::shipping::run(settings))
        }
        Some(Role::Serve(settings)) => with_dialect!(settings.database, sql_load::serve(settings)),
        None => test(args).await,
    }
}

async fn test(args: Args) -> Result<()> {
    let started = Instant::now();
    let runs = |part: Part| args.part.is_none_or(|only| only == part);
    let mut failures = 0;
    // The cases mostly wait, so those on one release run side by side. A cluster with a proxy
    // can be reached without it too.
    for is_4x in [true, false] {
        let mut pairs: Vec<(Instance, Server)> = Vec::new();
        for &database in &args.database {
            let server = args.server.unwrap_or(default_server(database));
            if (server == Server::V4) == is_4x {
                pairs.push((Instance::start(database)?, server));
            }
        }
        if runs(Part::Races) {
            for (instance, _) in &pairs {
                let database = instance.database;
                with_dialect!(database, log::races::stage(instance))
                    .with_context(|| format!("in the transaction log's races on {database}"))?;
                failures += with_dialect!(database, outbox_races::stage(instance, &args.race))?;
            }
        }
        let server = pairs.iter().map(|(_, server)| *server).max_by_key(|&server| server as u8);
        let Some(server) = server.filter(|_| runs(Part::Log) || runs(Part::Chain)) else {
            continue;
        };
        eprintln!("{:4.0?}: starting server {server}", started.elapsed());
        let mut cluster = Cluster::start(options(server, args.short))?;
        if runs(Part::Log) {
            eprintln!("{:4.0?}: crashing the transaction log", started.elapsed());
            let with_naive = pairs[0].0.database == args.database[0];
            failures += test_log(&pairs, &cluster, args.short, with_naive).await?;
        }
        if runs(Part::Chain) {
            eprintln!("{:4.0?}: crashing the chain", started.elapsed());
            let chain =
                chain::schedule::run(&pairs, &mut cluster, args.short, args.beside.as_deref());
            if let Err(error) = chain.await {
                println!("chain on server {server}: FAILED: {error:#}");
                failures += 1;
            }
        }
    }
    ensure!(failures == 0, "{failures} cases failed");
    eprintln!("{:4.0?}: all cases passed", started.elapsed());
    Ok(())
}

/// Returns how many cases failed.
async fn test_log(
    pairs: &[(Instance, Server)],
    cluster: &Cluster,
    short: bool,
    with_naive: bool,
) -> Result<usize> {
    let spare = Instance::start(Database::Sqlite)?;
    let mut cases: Vec<Case<'_>> = Vec::new();
    for (instance, server) in pairs {
        cases.push(Case { instance, server: *server, short, naive: false });
    }
    if with_naive {
        cases.push(Case { instance: &spare, server: pairs[0].1, short: true, naive: true });
    }
    let run = async |case: &Case<'_>| {
        let result = with_dialect!(case.instance.database, log::schedule::run(case, cluster));
        result.inspect_err(|error| println!("{case}: FAILED: {error:#}"))
    };
    Ok(join_all(cases.iter().map(run)).await.iter().filter(|result| result.is_err()).count())
}

/// Between them, the usual three databases cover every server.
fn default_server(database: Database) -> Server {
    match database {
        Database::Sqlite => Server::V4,
        Database::Postgres => Server::Proxy,
        Database::Mariadb | Database::Mysql | Database::Pgbouncer => Server::V5,
    }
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
