//! `cargo xtask bench` and `cargo xtask million`. They need Linux.

mod chart;
mod consume;
mod outbox;
mod process;
mod programs;
mod relay;
mod scenarios;
mod stage;
mod table;
mod targets;
mod wide;

use std::fs;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use bench::Mode;
use bench::load::Flavor;
use bench::read_job::ReadMode;
use bench::sql_job::SqlMode;
use clap::builder::{PossibleValue, PossibleValuesParser, TypedValueParser};
use clap::{Args, Parser, ValueEnum};
use xtask::Server;
use xtask::database::Database;

use crate::consume::ConsumePlan;
use crate::outbox::OutboxPlan;
use crate::programs::{Kind, Program};
use crate::stage::{Network, Stage};
use crate::table::{Plan, Table};
use crate::wide::WidePlan;

#[derive(Parser)]
#[command(bin_name = "cargo xtask")]
enum Task {
    /// Measure rktmq beside other clients, on a fresh cluster.
    Bench(Box<Bench>),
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
    /// Only 128 B, without go, with a shorter backlog, and with 3 s for `verify_after`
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
    #[arg(long, value_delimiter = ',', value_parser = mode_names())]
    modes: Option<Vec<String>>,
    /// Bodies, in bytes [default: 128,1024,65536; 300 for the outbox]
    #[arg(long, value_delimiter = ',', value_parser = clap::value_parser!(u32).range(1..=1 << 20))]
    sizes: Option<Vec<u32>>,
    /// [default: all but pop, wide and outbox; only the table if clients, modes, sizes or the network are chosen]
    #[arg(long, value_delimiter = ',')]
    scenarios: Option<Vec<Scenario>>,
    /// Only the wide scenario's cases whose names hold one of these, such as acl or command
    #[arg(long, value_delimiter = ',')]
    cases: Vec<String>,
    /// The outbox scenario's database
    #[arg(long, default_value_t = Database::Postgres)]
    database: Database,
    /// How often to take each figure
    #[arg(long, default_value = "3", value_parser = clap::value_parser!(u8).range(1..))]
    rounds: u8,
    /// The length of a timed window, which also ends at about 256 MiB
    #[arg(long, default_value = "2", value_parser = millis)]
    seconds: u64,
    /// The seconds of a warm-up run; a JVM repeats it in each mode until its compiler rests
    #[arg(long, default_value = "2", value_parser = millis)]
    warm_up: u64,
    /// The messages in a backlog [default: 2,000,000, or 600,000 with --quick; a quarter of that
    /// for the outbox, and a fifth for pop]
    #[arg(long, value_parser = clap::value_parser!(u64).range(1000..=20_000_000))]
    backlog: Option<u64>,
    /// rktmq's tokio runtime; a second one joins the table as a further client
    #[arg(long, value_delimiter = ',', default_value = "multi")]
    runtime: Vec<Flavor>,
    /// Another build of the program `load`, to join the table under its file name; repeatable
    #[arg(long, value_name = "FILE")]
    baseline: Vec<PathBuf>,
    /// Connect with TLS, which leaves out all clients but rktmq and Java
    #[arg(long, conflicts_with = "sink")]
    tls: bool,
    /// Add this many milliseconds to each round trip to a broker
    #[arg(long, value_name = "MS", value_parser = clap::value_parser!(u64).range(1..=1000))]
    round_trip: Option<u64>,
    /// Measure the table against a process that only acknowledges, in place of the brokers
    #[arg(long)]
    sink: bool,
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
    /// Producers and consumers with many times the usual tasks, messages, queues, topics, keys and members
    Scale,
    /// Every consumer, in the modes drain, drain-one-queue, drain-by-key and tail
    Consume,
    /// Consumers that pop, in the modes pop, pop-far, pop-by-key and pop-lone; runs only when named
    Pop,
    /// Every feature beside Java, and the command; runs only when named
    Wide,
    /// The outbox, the inbox and the transaction log; needs a database, and runs only when named
    Outbox,
}

/// The modes of producers, of consumers and of the outbox scenario.
fn mode_names() -> PossibleValuesParser {
    let sending = Mode::COMPARED.iter().map(Mode::to_possible_value);
    let reading = ReadMode::value_variants().iter().map(ReadMode::to_possible_value);
    let with_sql = SqlMode::value_variants().iter().map(SqlMode::to_possible_value);
    let names: Vec<PossibleValue> = sending.chain(reading).chain(with_sql).flatten().collect();
    PossibleValuesParser::new(names)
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
        let modes = self.modes_among(&Mode::COMPARED);
        Ok(Plan { modes, sizes, rounds: self.rounds, millis: self.seconds, warm_up: self.warm_up })
    }

    fn modes_among<M: Copy + ToString>(&self, all: &[M]) -> Vec<M> {
        let is_chosen =
            |mode: &M| self.modes.as_ref().is_none_or(|m| m.contains(&mode.to_string()));
        all.iter().copied().filter(is_chosen).collect()
    }

    fn read_modes(&self, pops: bool) -> Vec<ReadMode> {
        let mut modes = self.modes_among(ReadMode::value_variants());
        modes.retain(|mode| mode.pops() == pops);
        modes
    }

    fn consume(&self, pops: bool, plan: &Plan, table: &mut Table) -> Result<()> {
        let is_plain = !self.tls && !self.sink && self.round_trip.is_none();
        ensure!(is_plain, "consumers are measured without --tls, --sink and --round-trip");
        let plan = ConsumePlan {
            modes: self.read_modes(pops),
            sizes: plan.sizes.clone(),
            backlog: self.backlog.unwrap_or(self.usual_backlog() / if pops { 5 } else { 1 }),
            rounds: plan.rounds,
            millis: plan.millis,
        };
        ensure!(!plan.modes.is_empty(), "--modes names no mode of consumers");
        let mut usual = vec![Kind::Rktmq, Kind::Java, Kind::JavaTuned, Kind::Go, Kind::Replay];
        usual.retain(|&kind| !(self.quick && kind == Kind::Go));
        usual.retain(|&kind| !(pops && matches!(kind, Kind::Go | Kind::Java)));
        let mut programs = Vec::new();
        for &kind in self.clients.as_ref().unwrap_or(&usual) {
            programs.extend(Program::consumers(
                kind,
                self.on.server,
                self.runtime[0],
                self.quick,
                pops,
            )?);
        }
        consume::measure(self.on.server, &programs, &plan, table)
    }

    fn usual_backlog(&self) -> u64 {
        if self.quick { 600_000 } else { 2_000_000 }
    }

    fn outbox_plan(&self) -> OutboxPlan {
        OutboxPlan {
            database: self.database,
            modes: self.modes_among(SqlMode::value_variants()),
            sizes: self.sizes.clone().unwrap_or(vec![outbox::SMALL]),
            rounds: self.rounds,
            window: Duration::from_millis(self.seconds),
            backlog: self.backlog.unwrap_or(self.usual_backlog() / 4),
            verify_after: Duration::from_secs(if self.quick { 3 } else { 30 }),
        }
    }

    fn programs(&self) -> Result<Vec<Program>> {
        let mut usual = vec![Kind::Rktmq, Kind::Java, Kind::JavaAutobatch, Kind::Go, Kind::Replay];
        usual.retain(|&kind| !(self.quick && kind == Kind::Go) && (!self.tls || kind.has_tls()));
        let kinds = self.clients.as_ref().unwrap_or(&usual);
        let can_connect = !self.tls || kinds.iter().all(|kind| kind.has_tls());
        ensure!(can_connect, "only rktmq, java and java-autobatch can be measured with --tls");
        let build = |kind| Program::build(kind, self.on.server, self.runtime[0]);
        let mut programs: Vec<Program> = kinds.iter().copied().map(build).collect::<Result<_>>()?;
        for &runtime in &self.runtime[1..] {
            programs.push(Program::ours(&format!("rktmq-{runtime}"), &programs::load()?, runtime));
        }
        for file in &self.baseline {
            let name = file.file_name().unwrap_or_default().to_string_lossy();
            let is_new = programs.iter().all(|program| program.name != name);
            ensure!(is_new, "there is already a client called {name}; rename the baseline");
            let path = fs::canonicalize(file)
                .with_context(|| format!("cannot find {}", file.display()))?;
            programs.push(Program::ours(&name, &path, self.runtime[0]));
        }
        Ok(programs)
    }

    fn run(self) -> Result<()> {
        if cfg!(debug_assertions) {
            eprintln!("warning: this is a debug build, so its figures mean nothing");
        }
        let network = Network {
            tls: self.tls,
            round_trip: self.round_trip.map(Duration::from_millis),
            ..Network::default()
        };
        let is_standard = network == Network::default() && !self.sink;
        let is_narrowed = !is_standard
            || self.quick
            || self.clients.is_some()
            || self.modes.is_some()
            || self.sizes.is_some();
        let (plan, runtime) = (self.plan()?, self.runtime[0]);
        let names_mode = |pops: bool| self.modes.is_some() && !self.read_modes(pops).is_empty();
        let wants = |scenario| match (&self.scenarios, scenario) {
            (Some(chosen), _) => chosen.contains(&scenario),
            (None, Scenario::Table) => !plan.modes.is_empty(),
            (None, Scenario::Consume) => names_mode(false) || !is_narrowed,
            (None, Scenario::Pop) => names_mode(true),
            (None, Scenario::Wide | Scenario::Outbox) => false,
            (None, _) => !is_narrowed,
        };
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
        if compares || wants(Scenario::Scale) {
            let stage = if self.sink {
                Stage::sink(network, 2)?
            } else {
                Stage::cluster(self.on.server, network, 2 * plan.warm_up)?
            };
            take(Scenario::Table, &mut || {
                table
                    .measure(&stage, &programs, &plan)
                    .map(|()| targets::of_table(&table, is_standard))
            });
            take(Scenario::Start, &mut || scenarios::start(&stage, &programs, &plan));
            take(Scenario::Scale, &mut || scenarios::scale(&stage, &ours, &plan));
            let pops: &[bool] =
                if self.on.server == Server::V5 { &[false, true] } else { &[false] };
            take(Scenario::Scale, &mut || consume::growth::measure(&stage, pops, plan.rounds));
        }
        let mut consumers = Table::default();
        for (scenario, pops) in [(Scenario::Consume, false), (Scenario::Pop, true)] {
            take(scenario, &mut || {
                let mut own = Table::default();
                let result = self.consume(pops, &plan, &mut own).map(|()| consume::checks(&own));
                consumers.rows.extend(own.rows);
                result
            });
        }
        let (mut features, mut failed_cases) = (Table::default(), Vec::new());
        take(Scenario::Wide, &mut || {
            ensure!(
                is_standard && self.on.server == Server::V5,
                "the wide scenario sets up its own 5.x servers"
            );
            let large_topic = if self.quick { 1_000_000 } else { 10_000_000 };
            let plan = WidePlan {
                cases: self.cases.clone(),
                rounds: self.rounds,
                millis: self.seconds,
                large_topic,
            };
            wide::measure(&plan, &mut features, &mut failed_cases)
        });
        let mut with_sql = Table::default();
        take(Scenario::Outbox, &mut || {
            outbox::measure(self.on.server, &self.outbox_plan(), &mut with_sql)
        });
        failures.extend(failed_cases);

        let on_brokers = compares
            || [
                Scenario::Wide,
                Scenario::Scale,
                Scenario::Consume,
                Scenario::Pop,
                Scenario::Outbox,
            ]
            .into_iter()
            .any(wants);
        let servers = if on_brokers && !self.sink {
            format!("Two RocketMQ {} brokers", self.on.server.version())
        } else {
            "A sink".to_owned()
        };
        let cores = std::thread::available_parallelism()?;
        let setting = format!(
            "{servers} and the client on {cores} cores, over {network}; tokio runtime: \
             {runtime}. Medians of {} rounds; ± is half their range.\n",
            plan.rounds
        );
        let targets = targets::markdown(&checks);
        let tables = [
            table.markdown(""),
            consumers.markdown("Consuming "),
            wide::markdown(&features),
            with_sql.markdown(&format!("On {}, ", self.database)),
        ];
        let markdown = format!("{setting}{}{targets}", tables.concat());
        if self.json {
            for table in [&table, &consumers, &features, &with_sql] {
                print!("{}", table.json_lines()?);
            }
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
