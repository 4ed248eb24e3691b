//! The `rktmq` command: sends to, reads from and diagnoses Apache RocketMQ, or stands in for it.
//!
//! The clients and servers run on the runtime's worker. Input and output block, so they stay on
//! other threads, where a slow pipe delays no request.

mod connection;
mod dev;
mod doctor;
mod lines;
mod output;
mod read;
mod report;
mod row;
mod send;
mod signal;
mod topic;

use std::process::ExitCode;

use anyhow::Result;
use clap::Parser;

/// Send to, read from and diagnose Apache RocketMQ 4.9 and 5.x.
#[derive(Parser)]
#[command(name = "rktmq", version, after_help = connection::SECRETS)]
enum Command {
    /// Send a file or standard input, one message a line
    Send(send::Send),
    /// Print a topic's messages, without moving any consumer's offsets
    Read(read::Read),
    /// Create, list, show or delete topics
    #[command(subcommand)]
    Topic(topic::Topic),
    /// Find out why sends fail, without storing a message
    Doctor(doctor::Doctor),
    /// Run a stand-in cluster on loopback, and print its messages as they arrive
    Dev(dev::Dev),
}

fn main() -> ExitCode {
    match run(Command::parse()) {
        Ok(status) => status,
        Err(error) if output::is_closed_pipe(&error) => ExitCode::SUCCESS,
        Err(error) => {
            output::note(format_args!("error: {}", output::with_causes(&error)));
            ExitCode::FAILURE
        }
    }
}

fn run(command: Command) -> Result<ExitCode> {
    let runtime =
        tokio::runtime::Builder::new_multi_thread().worker_threads(1).enable_all().build()?;
    let status = runtime.block_on(async {
        match command {
            Command::Send(send) => send.run().await,
            Command::Read(read) => read.run().await,
            Command::Topic(topic) => topic.run().await.map(|()| ExitCode::SUCCESS),
            Command::Doctor(doctor) => doctor.run().await,
            Command::Dev(dev) => dev.run().await,
        }
    });
    // A host name lookup may still hang.
    runtime.shutdown_background();
    status
}
