//! `cargo xtask`: development tasks.

use std::os::unix::process::CommandExt;

use anyhow::{Context, Result};
use clap::{Args, Parser, Subcommand};
use xtask::{Server, background, cargo, interop};

/// Development tasks on real Apache RocketMQ servers.
#[derive(Parser)]
#[command(bin_name = "cargo xtask")]
enum Task {
    /// Start or stop a cluster that stays in the background.
    #[command(subcommand)]
    Cluster(ClusterTask),
    /// Run the interop suite on fresh clusters.
    Interop {
        /// The only server to run on [default: all]
        #[arg(long)]
        server: Option<Server>,
        /// A test name filter, and other arguments for the test binary
        #[arg(last = true)]
        test_args: Vec<String>,
    },
    /// Kill and freeze servers under load, then audit what was stored.
    Chaos(Forwarded),
    /// Kill a service in mid-transaction, then audit its database against the broker.
    CrashTest(Forwarded),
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

    /// Becomes a subcommand of the `bench` crate's program.
    fn measure(self, task: &str) -> Result<()> {
        let mut cargo = cargo();
        cargo.args(["run", "--release", "-p", "bench", "--bin", "bench", "--", task]);
        Err(cargo.args(self.args).exec()).context("cannot run cargo")
    }
}

#[derive(Subcommand)]
enum ClusterTask {
    /// Start a name server and two masters on loopback, and print NAMESRV_ADDR.
    Up {
        /// The server to start
        #[arg(long, default_value_t = Server::V5)]
        server: Server,
    },
    /// Stop what `up` started, and delete its data.
    Down {
        /// The only server to stop [default: all]
        #[arg(long)]
        server: Option<Server>,
    },
}

fn main() -> Result<()> {
    match Task::parse() {
        Task::Cluster(task) => cluster(task),
        Task::Interop { server, test_args } => interop::run(&one_or_all(server), &test_args),
        Task::Chaos(args) => args.run("interop", "chaos"),
        Task::CrashTest(args) => args.run("crash-test", "crash-test"),
        Task::Bench(args) => args.measure("bench"),
        Task::Million(args) => args.measure("million"),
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
            for server in one_or_all(server) {
                let outcome = if background::down(server)? { "stopped" } else { "was not up" };
                eprintln!("Server {server} {outcome}");
            }
        }
    }
    Ok(())
}

fn one_or_all(server: Option<Server>) -> Vec<Server> {
    server.map_or(Server::ALL.to_vec(), |server| vec![server])
}
