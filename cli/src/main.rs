//! The `rktmq` command: an operator's tool for Apache RocketMQ, and a stand-in for it.
//!
//! The clients and servers run on the runtime's worker. Input and output block, so they stay on
//! other threads, where a slow pipe delays no request.

mod confirm;
mod connection;
mod consume;
mod dev;
mod doctor;
mod exec;
mod find;
mod group;
mod messages;
mod outbox;
mod output;
mod read;
mod report;
mod send;
mod signal;
mod table;
mod tags;
mod time;
mod topic;

use std::io::{self, Write};
use std::process::ExitCode;

use anyhow::Result;
use clap::{CommandFactory, Parser};
use clap_complete::Shell;

/// Send, find and consume messages, and look after topics and groups, on Apache RocketMQ 4.9 and 5.x.
#[derive(Parser)]
#[command(name = "rktmq", version, after_help = connection::SECRETS)]
enum Command {
    /// Send a file or standard input
    Send(send::Send),
    /// Print a topic's messages, without moving any group's offsets
    Read(read::Read),
    /// Look messages up by key or id
    Find(find::Find),
    /// Join a consumer group, and print or handle its messages
    Consume(consume::Consume),
    /// Inspect, reset or redrive consumer groups
    #[command(subcommand)]
    Group(group::Group),
    /// Create, list, show or delete topics
    #[command(subcommand)]
    Topic(topic::Topic),
    /// Look after an outbox in a SQL database, or run its relay
    #[command(subcommand)]
    Outbox(outbox::OutboxCommand),
    /// Find out why sends fail or a group is not consuming, without storing a message
    Doctor(doctor::Doctor),
    /// Run a stand-in cluster on loopback, and print its messages as they arrive
    Dev(dev::Dev),
    /// Print the completion script for a shell
    Completions {
        /// The shell
        shell: Shell,
    },
}

fn main() -> ExitCode {
    let command = Command::try_parse().unwrap_or_else(|error| without_urls(error).exit());
    match run(command) {
        Ok(status) => status,
        Err(error) if output::is_closed_pipe(&error) => ExitCode::SUCCESS,
        Err(error) => {
            output::note(format_args!("error: {}", output::with_causes(&error)));
            ExitCode::FAILURE
        }
    }
}

/// A usage error quotes the argument, and a URL in the wrong place may hold a password.
fn without_urls(error: clap::Error) -> clap::Error {
    if !error.use_stderr() || !error.to_string().contains("://") {
        return error;
    }
    let problem = "a URL stands where none is expected; name a database with --database";
    Command::command().error(error.kind(), problem)
}

fn run(command: Command) -> Result<ExitCode> {
    let runtime =
        tokio::runtime::Builder::new_multi_thread().worker_threads(1).enable_all().build()?;
    let status = runtime.block_on(async {
        match command {
            Command::Send(send) => send.run().await,
            Command::Read(read) => read.run().await,
            Command::Find(find) => find.run().await,
            Command::Consume(consume) => consume.run().await,
            Command::Group(group) => group.run().await,
            Command::Topic(topic) => topic.run().await,
            Command::Outbox(outbox) => outbox.run().await,
            Command::Doctor(doctor) => doctor.run().await,
            Command::Dev(dev) => dev.run().await,
            Command::Completions { shell } => print_completions(shell),
        }
    });
    // A host name lookup may still hang.
    runtime.shutdown_background();
    status
}

fn print_completions(shell: Shell) -> Result<ExitCode> {
    // The generator would panic on a closed pipe.
    let mut script: Vec<u8> = Vec::new();
    clap_complete::generate(shell, &mut Command::command(), "rktmq", &mut script);
    io::stdout().write_all(&script)?;
    Ok(ExitCode::SUCCESS)
}
