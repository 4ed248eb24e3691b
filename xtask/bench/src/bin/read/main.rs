//! Consumes with rktmq or over plain sockets, doing the jobs on standard input.

mod ours;
mod replay;
mod replay_pop;

use anyhow::Result;
use bench::load::Flavor;
use bench::read_job::{CLOSE, ReadJob};
use clap::Parser;
use tokio::runtime::Builder;

use crate::ours::Ours;

/// Does the consumers' jobs on standard input; `cargo xtask bench` starts it.
#[derive(Parser)]
struct Args {
    /// Pull or pop over plain sockets, without a consumer
    #[arg(long)]
    replay: bool,
    /// The tokio runtime
    #[arg(long, default_value_t = Flavor::Multi)]
    runtime: Flavor,
}

fn main() -> Result<()> {
    let args = Args::parse();
    bench::install_recorder()?;
    let mut builder = match args.runtime {
        Flavor::Multi => Builder::new_multi_thread(),
        Flavor::Current => Builder::new_current_thread(),
    };
    let runtime = builder.enable_all().build()?;
    let mut ours = Ours::default();
    for line in std::io::stdin().lines() {
        let line = line?;
        if line == CLOSE {
            runtime.block_on(ours.close())?;
            println!("{CLOSE}");
            continue;
        }
        let job: ReadJob = line.parse()?;
        let outcome = if args.replay && job.mode.pops() {
            replay_pop::drain(&runtime.block_on(replay_pop::masters(&job))?, &job)?
        } else if args.replay {
            replay::drain(runtime.block_on(replay::brokers(&job))?)?
        } else {
            runtime.block_on(ours.run(&job))?
        };
        println!("{}", serde_json::to_string(&outcome)?);
    }
    Ok(())
}
