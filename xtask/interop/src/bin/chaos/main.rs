//! `cargo xtask chaos`: fails real servers under a default producer's load, and consumers under
//! theirs, then audits the results.

mod audit;
mod consumers;
mod faults;
mod figure;
mod load;
mod pop;
mod workers;

use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::process::ExitCode;
use std::thread::sleep;
use std::time::Duration;

use anyhow::{Result, ensure};
use clap::{Parser, ValueEnum};
use tracing_subscriber::filter::LevelFilter;
use xtask::{Cluster, Deployment, Options};

use crate::figure::Figure;
use crate::load::{Load, TOPIC};

const DEPLOYMENTS: [Deployment; 5] = [
    Deployment::V4,
    Deployment::V5,
    Deployment::Dledger,
    Deployment::Controller,
    Deployment::Proxy,
];

/// Kills a master, freezes one and restarts the name server under load, then reads everything
/// back with the Java client. Then restarts, kills and freezes the members of a consumer group.
/// Then measures how long healthy keys wait for sick neighbours, and whether monitoring says why.
/// Then does the like to groups that pop.
/// Exits with 1 if a figure misses its limit.
#[derive(Parser)]
#[command(bin_name = "cargo xtask chaos")]
struct Args {
    /// The servers to run on
    #[arg(long, default_values_t = DEPLOYMENTS)]
    server: Vec<Deployment>,
    /// Unordered messages a second; a quarter as many ordered ones come on top
    #[arg(long, default_value_t = 400, value_parser = clap::value_parser!(u32).range(400..=10_000))]
    rate: u32,
    /// Keep the producer's and the servers' logs in this folder
    #[arg(long, value_name = "FOLDER")]
    logs: Option<PathBuf>,
    /// Run only this part. The consumers' runs on 4.9, 5 and the proxy, the workers' on 4.9 and 5, and pop on 5
    #[arg(long)]
    only: Option<Part>,
    #[command(flatten)]
    consumers: consumers::Settings,
    /// Be a member that reads this topic; the consumers' part starts these
    #[arg(long, hide = true)]
    member: Option<String>,
    /// The same, for the workers' part
    #[arg(long, hide = true)]
    worker: Option<String>,
    /// Be a member that pops, with handlers of so many milliseconds
    #[arg(long, hide = true)]
    popper: Option<u64>,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum Part {
    Producer,
    Consumers,
    Workers,
    Pop,
}

fn main() -> Result<ExitCode> {
    let args = Args::parse();
    if let Some(topic) = &args.member {
        return consumers::member::run(topic).map(|()| ExitCode::SUCCESS);
    }
    if let Some(topic) = &args.worker {
        return workers::member::run(topic).map(|()| ExitCode::SUCCESS);
    }
    if let Some(millis) = args.popper {
        return pop::be_member(millis).map(|()| ExitCode::SUCCESS);
    }
    if let Some(folder) = &args.logs {
        fs::create_dir_all(folder)?;
        let file = File::create(folder.join("producer.log"))?;
        tracing_subscriber::fmt().with_max_level(LevelFilter::DEBUG).with_writer(file).init();
    }
    let (mut all_met, mut ran_any) = (true, false);
    for &deployment in &args.server {
        let is_wanted = |part: Part| args.only.is_none_or(|only| only == part);
        let has_producer = is_wanted(Part::Producer);
        let has_consumers =
            is_wanted(Part::Consumers) && consumers::DEPLOYMENTS.contains(&deployment);
        let has_workers = is_wanted(Part::Workers) && workers::DEPLOYMENTS.contains(&deployment);
        let has_pop = is_wanted(Part::Pop) && pop::DEPLOYMENTS.contains(&deployment);
        if has_producer || has_consumers || has_workers || has_pop {
            println!("RocketMQ {} (--server {deployment})", deployment.version());
            ran_any = true;
        }
        if has_producer {
            all_met &= run_producer(deployment, &args)?;
        }
        if has_consumers {
            all_met &= consumers::run(deployment, &args.consumers)?;
        }
        if has_workers {
            all_met &= workers::run(deployment)?;
        }
        if has_pop {
            all_met &= pop::run(deployment)?;
        }
    }
    ensure!(ran_any, "that part does not run on these servers; see --help");
    Ok(if all_met { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}

fn run_producer(deployment: Deployment, args: &Args) -> Result<bool> {
    // Brokers give 32 messages to a pull by default, which makes reading them back slow.
    let options = Options::new(deployment).property("maxTransferCountOnMessageInMemory", 1024);
    let mut cluster = Cluster::start(options.brokers(faults::BROKERS))?;
    let is_met = run(&mut cluster, args.rate);
    if let Some(folder) = &args.logs {
        copy_logs(&cluster, &folder.join(deployment.to_string()))?;
    }
    is_met
}

fn run(cluster: &mut Cluster, rate: u32) -> Result<bool> {
    let mut load = Load::connect(cluster)?;
    cluster.wait_replicated()?;
    load.start(rate);
    let timeline = faults::break_things(cluster)?;
    let sends = load.stop()?;
    faults::mend_name_server(cluster)?;
    // The last messages become readable a moment after they are acknowledged.
    sleep(Duration::from_secs(2));
    let stored = cluster.java().read(TOPIC, 0)?;

    let mut figures = audit::results(&sends, &stored);
    figures.extend(audit::order(&sends, &stored));
    figures.extend(audit::service(&sends, &timeline));
    for figure in &figures {
        println!("  {figure}");
    }
    audit::print_failures(&sends);
    Ok(figures.iter().all(Figure::is_met))
}

fn copy_logs(cluster: &Cluster, folder: &Path) -> Result<()> {
    fs::create_dir_all(folder)?;
    for entry in fs::read_dir(cluster.folder())? {
        let entry = entry?;
        if entry.file_type()?.is_file() {
            fs::copy(entry.path(), folder.join(entry.file_name()))?;
        }
    }
    Ok(())
}
