//! `cargo xtask`: development tasks.

use std::os::unix::process::CommandExt;

use anyhow::{Context, Result};
use clap::{Args, Parser, Subcommand, ValueEnum};
use xtask::{Deployment, background, cargo, fuzz, interop};

/// Development tasks on real Apache RocketMQ servers.
#[derive(Parser)]
#[command(bin_name = "cargo xtask")]
enum Task {
    /// Start or stop a cluster that stays in the background.
    #[command(subcommand)]
    Cluster(ClusterTask),
    /// Run the interop suite on fresh clusters.
    Interop {
        /// The servers to run on
        #[arg(long, default_values_t = interop::DEFAULT_DEPLOYMENTS)]
        server: Vec<Deployment>,
        /// A test name filter, and other arguments for the test binary
        #[arg(last = true)]
        test_args: Vec<String>,
    },
    /// Kill and freeze servers under load, then audit what was stored.
    Chaos(Forwarded),
    /// Kill a service in mid-transaction, then audit its database against the broker.
    CrashTest(Forwarded),
    /// Feed the decoders coverage-guided random input. Needs cargo-fuzz and a C++ compiler.
    Fuzz {
        /// The targets to run, one after another [default: all]
        targets: Vec<fuzz::Target>,
        /// How long to run each
        #[arg(long, default_value_t = 180, value_parser = clap::value_parser!(u32).range(1..))]
        seconds: u32,
    },
    /// Measure rktmq beside other clients.
    Bench(Forwarded),
    /// Send a million messages, and report the rate, CPU time and memory.
    Million(Forwarded),
}

#[derive(Args)]
#[command(disable_help_flag = true)]
struct Forwarded {
    /// Arguments for the task's own program; `--help` lists them
    #[arg(trailing_var_arg = true, allow_hyphen_values = true)]
    args: Vec<String>,
}

impl Forwarded {
    /// Becomes a package's program, so signals and the exit code are its own.
    fn run(self, package: &str, program: &str) -> Result<()> {
        let mut cargo = cargo();
        cargo.args(["run", "-p", package, "--bin", program, "--"]);
        Err(cargo.args(self.args).exec()).context("cannot run cargo")
    }

    /// Becomes a subcommand of a package's optimised program.
    fn measure(self, package: &str, task: &str) -> Result<()> {
        let mut cargo = cargo();
        cargo.args(["run", "--release", "-p", package, "--bin", package, "--", task]);
        Err(cargo.args(self.args).exec()).context("cannot run cargo")
    }
}

#[derive(Subcommand)]
enum ClusterTask {
    /// Start a name server and two masters on loopback, and print NAMESRV_ADDR.
    Up {
        /// The server to start
        #[arg(long, default_value_t = Deployment::V5)]
        server: Deployment,
    },
    /// Stop what `up` started, and delete its data.
    Down {
        /// The only server to stop [default: all]
        #[arg(long)]
        server: Option<Deployment>,
    },
}

fn main() -> Result<()> {
    match Task::parse() {
        Task::Cluster(task) => cluster(task),
        Task::Interop { server, test_args } => interop::run(&server, &test_args),
        Task::Chaos(args) => args.run("interop", "chaos"),
        Task::CrashTest(args) => args.run("crash-test", "crash-test"),
        Task::Fuzz { targets, seconds } => {
            let all = fuzz::Target::value_variants();
            fuzz::run(if targets.is_empty() { all } else { &targets }, seconds)
        }
        Task::Bench(args) => args.measure("bench", "bench"),
        Task::Million(args) => args.measure("bench", "million"),
    }
}

fn cluster(task: ClusterTask) -> Result<()> {
    match task {
        ClusterTask::Up { server } => {
            let (name_server, folder) = background::up(server)?;
            eprintln!("RocketMQ {} is up; logs are in {}", server.version(), folder.display());
            println!("NAMESRV_ADDR={name_server}");
        }
        ClusterTask::Down { server } => {
            let all = Deployment::value_variants().to_vec();
            for server in server.map_or(all, |server| vec![server]) {
                let outcome = if background::down(server)? { "stopped" } else { "was not up" };
                eprintln!("Server {server} {outcome}");
            }
        }
    }
    Ok(())
}
