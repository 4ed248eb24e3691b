//! `cargo xtask bench` and `cargo xtask million`. They need Linux.

mod chart;
mod process;
mod programs;
mod scenarios;
mod stage;
mod table;
mod targets;

use std::fs;
use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use bench::Mode;
use bench::load::Flavor;
use clap::builder::{PossibleValuesParser, TypedValueParser};
use clap::{Args, Parser, ValueEnum};
use xtask::Server;

use crate::programs::{Kind, Program};
use crate::stage::Stage;
use crate::table::{Plan, Table};

#[derive(Parser)]
#[command(bin_name = "cargo xtask")]
enum Task {
    /// Measure rktmq beside other clients, on a fresh cluster.
    Bench(Bench),
    /// Send a million messages through `enqueue`; fail unless all are stored within 64 MiB.
    Million {
        #[command(flatten)]
        on: On,
        /// The tokio runtime
        #[arg(long, default_value_t = Flavor::Multi)]
        runtime: Flavor,
    },
}

#[derive(Args)]
struct On {
    /// The server to start
    #[arg(long, default_value = "5", value_parser = PossibleValuesParser::new(["4.9", "5"])
        .try_map(|name| Server::from_str(&name, false)))]
    server: Server,
}

#[derive(Args)]
struct Bench {
    #[command(flatten)]
    on: On,
    /// Only rktmq and java, at 128 B
    #[arg(long)]
    quick: bool,
    /// Print the table as one object a line; the targets then go to standard error
    #[arg(long)]
    json: bool,
    /// Also write results.md and chart.svg into this folder
    #[arg(long, value_name = "FOLDER")]
    write: Option<PathBuf>,
    /// [default: all but rocketmq-client-rust, which takes long to build]
    #[arg(long, value_delimiter = ',')]
    clients: Option<Vec<Kind>>,
    /// [default: all]
    #[arg(long, value_delimiter = ',')]
    modes: Option<Vec<Mode>>,
    /// Bodies, in bytes [default: 128,1024,65536]
    #[arg(long, value_delimiter = ',', value_parser = clap::value_parser!(u32).range(1..=1 << 20))]
    sizes: Option<Vec<u32>>,
    /// [default: all; only the table with --quick, --clients, --modes or --sizes]
    #[arg(long, value_delimiter = ',')]
    scenarios: Option<Vec<Scenario>>,
    /// How often to take each figure
    #[arg(long, default_value = "3", value_parser = clap::value_parser!(u8).range(1..))]
    rounds: u8,
    /// The length of a timed window, which also ends at about 256 MiB
    #[arg(long, default_value = "2", value_parser = millis)]
    seconds: u64,
    /// The seconds of a warm-up run; a JVM repeats it in each mode until its compiler rests
    #[arg(long, default_value = "2", value_parser = millis)]
    warm_up: u64,
    /// rktmq's tokio runtime; a second one joins the table as a further client
    #[arg(long, value_delimiter = ',', default_value = "multi")]
    runtime: Vec<Flavor>,
    /// An earlier copy of target/release/load, to join the table as the client `baseline`
    #[arg(long, value_name = "FILE")]
    baseline: Option<PathBuf>,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum Scenario {
    /// Every client, mode and size
    Table,
    /// From process start to the first acknowledgement
    Start,
    /// rktmq against a process that only acknowledges
    Sink,
    /// Allocations and system calls per message, against the sink; needs perf
    Counts,
    /// 10,000 tasks, ten times the messages, and 1,000 topics
    Scale,
}

fn millis(seconds: &str) -> Result<u64> {
    let seconds: f64 = seconds.parse()?;
    ensure!((0.01..=120.0).contains(&seconds), "give 0.01 to 120 seconds");
    Ok((seconds * 1e3) as u64)
}

fn main() -> Result<()> {
    match Task::parse() {
        Task::Bench(bench) => bench.run(),
        Task::Million { on, runtime } => scenarios::million(on.server, runtime),
    }
}

impl Bench {
    fn plan(&self) -> Result<Plan> {
        let sizes = if self.quick { vec![128] } else { vec![128, 1 << 10, 64 << 10] };
        let mut sizes = self.sizes.clone().unwrap_or(sizes);
        // Processes keep the memory that large bodies took.
        sizes.sort();
        let modes = self.modes.clone().unwrap_or(Mode::COMPARED.into());
        ensure!(!modes.contains(&Mode::Enqueue), "only rktmq has the mode `enqueue`");
        Ok(Plan { modes, sizes, rounds: self.rounds, millis: self.seconds, warm_up: self.warm_up })
    }

    fn programs(&self) -> Result<Vec<Program>> {
        let all = [Kind::Rktmq, Kind::Java, Kind::JavaAutobatch, Kind::Go, Kind::Replay];
        let kinds = self.clients.as_deref().unwrap_or(if self.quick { &all[..2] } else { &all });
        let build = |kind| Program::build(kind, self.on.server, self.runtime[0]);
        let mut programs: Vec<Program> = kinds.iter().copied().map(build).collect::<Result<_>>()?;
        for &runtime in &self.runtime[1..] {
            programs.push(Program::ours(&format!("rktmq-{runtime}"), programs::load()?, runtime));
        }
        if let Some(file) = &self.baseline {
            let file = fs::canonicalize(file).context("cannot find the baseline")?;
            programs.push(Program::ours("baseline", &file, self.runtime[0]));
        }
        Ok(programs)
    }

    fn run(self) -> Result<()> {
        let is_narrowed =
            self.quick || self.clients.is_some() || self.modes.is_some() || self.sizes.is_some();
        let wants = |scenario| match &self.scenarios {
            Some(chosen) => chosen.contains(&scenario),
            None => scenario == Scenario::Table || !is_narrowed,
        };
        let (plan, runtime) = (self.plan()?, self.runtime[0]);
        let compares = wants(Scenario::Table) || wants(Scenario::Start);
        let programs = if compares { self.programs()? } else { Vec::new() };
        let ours = Program::build(Kind::Rktmq, self.on.server, runtime)?;

        let (mut table, mut checks, mut failures) = (Table::default(), Vec::new(), Vec::new());
        // A scenario that fails must not cost the figures of the others.
        let mut take =
            |scenario, run: &mut dyn FnMut() -> Result<Vec<targets::Check>>| match wants(scenario)
                .then(run)
            {
                Some(Ok(more)) => checks.extend(more),
                Some(Err(error)) => failures.push(format!("{error:#}")),
                None => {}
            };
        take(Scenario::Sink, &mut || scenarios::sink(&ours, &plan));
        take(Scenario::Counts, &mut || scenarios::counts(runtime));
        let mut servers = "A sink".to_owned();
        if compares || wants(Scenario::Scale) {
            servers = format!("Two RocketMQ {} brokers", self.on.server.version());
            let stage = Stage::cluster(self.on.server, 2 * plan.warm_up)?;
            take(Scenario::Table, &mut || {
                table.measure(&stage, &programs, &plan).map(|()| targets::of_table(&table))
            });
            take(Scenario::Start, &mut || scenarios::start(&stage, &programs, &plan));
            take(Scenario::Scale, &mut || scenarios::scale(&stage, &ours, &plan));
        }

        let cores = std::thread::available_parallelism()?;
        let setting = format!(
            "{servers} and the client on {cores} cores; tokio runtime: \
             {runtime}. Medians of {} rounds; ± is half their range.\n",
            plan.rounds
        );
        let targets = targets::markdown(&checks);
        let markdown = format!("{setting}{}{targets}", table.markdown());
        if self.json {
            print!("{}", table.json_lines()?);
            eprint!("{targets}");
        } else {
            print!("{markdown}");
        }
        if let Some(folder) = &self.write {
            fs::create_dir_all(folder)?;
            fs::write(folder.join("results.md"), markdown)?;
            if let Some(svg) = chart::draw(&table) {
                fs::write(folder.join("chart.svg"), svg)?;
            }
        }
        ensure!(failures.is_empty(), "{}", failures.join("\n"));
        Ok(())
    }
}
