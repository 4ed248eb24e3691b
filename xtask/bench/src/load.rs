//! The command line of the `load` program.

use std::fmt;
use std::net::Ipv4Addr;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Result, ensure};
use clap::{Args, Parser, ValueEnum};
use nix::time::ClockId;
use rktmq_producer::{Client, ClientBuilder, ClientConfig, NewTopic, Tls};
use serde::{Deserialize, Serialize};
use tokio::runtime::{Builder, Runtime};

use crate::ours::Ours;
use crate::replay::Replay;
use crate::{Job, QUEUES, sink};

/// Sends with rktmq, for the benchmark or under a profiler.
#[derive(Parser)]
enum Command {
    /// Do one job, and print its figures as JSON.
    Run {
        #[command(flatten)]
        target: Target,
        #[command(flatten)]
        job: Job,
        /// First create the topics, with eight queues on each broker
        #[arg(long)]
        create: bool,
    },
    /// Do the jobs on standard input.
    Serve(Target),
    /// Do the jobs on standard input over plain sockets, without a producer.
    Replay(Target),
    /// Print a name server address, and acknowledge whatever is sent there.
    Sink {
        /// When to end
        #[arg(long, default_value_t = 900)]
        seconds: u64,
        /// The host that routes give for the brokers, which listen on 127.0.0.1
        #[arg(long, default_value_t = Ipv4Addr::LOCALHOST)]
        advertise: Ipv4Addr,
        /// How many brokers to stand in for
        #[arg(long, default_value_t = 2, value_parser = clap::value_parser!(u8).range(2..))]
        brokers: u8,
    },
}

#[derive(Args)]
struct Target {
    /// The name server's address
    name_server: String,
    /// The tokio runtime
    #[arg(long, default_value_t = Flavor::Multi)]
    runtime: Flavor,
    /// Use TLS, and expect a certificate for `localhost` from the CA in this PEM file
    #[arg(long, value_name = "FILE")]
    tls_ca: Option<PathBuf>,
}

/// A kind of tokio runtime.
#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
pub enum Flavor {
    /// One worker for each core, as with `#[tokio::main]`
    Multi,
    /// Everything on the main thread
    Current,
}

impl fmt::Display for Flavor {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.to_possible_value().ok_or(fmt::Error)?.get_name())
    }
}

impl Target {
    fn connect(&self) -> Result<(Runtime, Client)> {
        let mut builder = match self.runtime {
            Flavor::Multi => Builder::new_multi_thread(),
            Flavor::Current => Builder::new_current_thread(),
        };
        let runtime = builder.enable_all().build()?;
        let mut client = ClientBuilder::from_config(&config(&self.name_server)?);
        if let Some(file) = &self.tls_ca {
            let tls = Tls::builder().ca_pem(std::fs::read(file)?).server_name("localhost");
            client = client.transport(tls.build()?);
        }
        let client = runtime.block_on(client.connect())?;
        Ok((runtime, client))
    }
}

/// The environment's credentials, namespace and TLS settings, for this name server.
pub fn config(name_server: &str) -> Result<ClientConfig> {
    let mut config = ClientConfig::from_env()?;
    config.name_servers = name_server.into();
    Ok(config)
}

/// What `load run` prints.
#[derive(Serialize, Deserialize)]
pub struct Summary {
    /// How many messages were acknowledged.
    pub acknowledged: u64,
    msgs_per_s: u64,
    cpu_us_per_msg: f64,
    p50_us: u64,
    p99_us: u64,
    /// From `load-counted` only. It includes reallocations, and building the message.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub allocations_per_msg: Option<f64>,
}

/// Runs the program. `allocations` gives their number so far, if they are counted.
pub fn main(allocations: fn() -> Option<usize>) -> Result<()> {
    let jobs = || std::io::stdin().lines().map(|line| line?.parse::<Job>());
    crate::install_recorder()?;
    match Command::parse() {
        Command::Run { target, job, create } => {
            let (runtime, client) = target.connect()?;
            print(&runtime.block_on(run(client, &job, create, allocations))?)?;
        }
        Command::Serve(target) => {
            let (runtime, client) = target.connect()?;
            let mut ours = Ours::new(client);
            for job in jobs() {
                print(&runtime.block_on(ours.run(&job?))?)?;
            }
        }
        Command::Replay(target) => {
            let (runtime, client) = target.connect()?;
            let mut last: Option<Replay> = None;
            for job in jobs() {
                let job = job?;
                let replay = match last.filter(|replay| replay.suits(&job)) {
                    Some(replay) => replay,
                    None => runtime.block_on(Replay::new(&client, &job))?,
                };
                print(&replay.run(&job)?)?;
                last = Some(replay);
            }
        }
        Command::Sink { seconds, advertise, brokers } => {
            println!("{}", sink::start(advertise, brokers)?);
            std::thread::sleep(Duration::from_secs(seconds));
        }
    }
    Ok(())
}

async fn run(
    client: Client,
    job: &Job,
    create: bool,
    allocations: fn() -> Option<usize>,
) -> Result<Summary> {
    for topic in job.topic_names().into_iter().filter(|_| create) {
        client.create_topic(NewTopic::new(topic).queues(QUEUES)).await?;
    }
    let cpu = || ClockId::CLOCK_PROCESS_CPUTIME_ID.now().map(Duration::from);
    let (cpu_before, allocations_before) = (cpu()?, allocations().unwrap_or(0));
    let outcome = Ours::new(client).run(job).await?;
    ensure!(outcome.failed == 0, "{} messages failed", outcome.failed);
    let each = |total: f64| (total / outcome.acknowledged() as f64 * 1e3).round() / 1e3;
    Ok(Summary {
        acknowledged: outcome.acknowledged(),
        msgs_per_s: outcome.rate() as u64,
        cpu_us_per_msg: each((cpu()? - cpu_before).as_secs_f64() * 1e6),
        p50_us: outcome.latency_us(0.5) as u64,
        p99_us: outcome.latency_us(0.99) as u64,
        allocations_per_msg: allocations().map(|now| each((now - allocations_before) as f64)),
    })
}

fn print(value: &impl Serialize) -> Result<()> {
    println!("{}", serde_json::to_string(value)?);
    Ok(())
}
