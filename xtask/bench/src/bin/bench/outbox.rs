//! The outbox, the inbox and the transaction log, beside plain SQL that does the least such work.

use std::path::Path;
use std::process::Command;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use bench::Mode;
use bench::sql_job::SqlJob;
use bench::sql_job::SqlMode::{self, *};
use xtask::Server;
use xtask::database::Database;

use crate::process::{Process, Sample};
use crate::programs::{self, Kind};
use crate::stage::{Network, Stage, TOPIC, window};
use crate::table::{Row, Table, size_name};
use crate::targets::{Check, Goal, RATE, ratio};
use crate::wide::take_rounds;

/// The body for which there are targets.
pub(crate) const SMALL: u32 = 300;
const BACKLOG_BYTES: u64 = 512 << 20;
const BROKER_WARM_UP_MILLIS: u64 = 1500;
const MAX_RSS_MIB: f64 = 64.0;
const MAX_WAKE_MILLIS: f64 = 50.0;

/// Each group has a process and a database of its own. Its first mode is its yardstick.
const GROUPS: [&[SqlMode]; 2] = [
    &[SelectAndDelete, RelayDrain, RelayDrainOldSnapshot, RelayDrainBallast, RelayWake],
    &[BareAndInsert, Outbox, Inbox, Logged],
];

pub(crate) struct OutboxPlan {
    pub(crate) database: Database,
    pub(crate) modes: Vec<SqlMode>,
    pub(crate) sizes: Vec<u32>,
    pub(crate) rounds: u8,
    pub(crate) window: Duration,
    pub(crate) backlog: u64,
    pub(crate) verify_after: Duration,
}

pub(crate) fn measure(server: Server, plan: &OutboxPlan, table: &mut Table) -> Result<Vec<Check>> {
    let program = programs::executable("crash-test", "crash-test", "")?;
    for &size in &plan.sizes {
        let stage = Stage::cluster(server, Network::default(), BROKER_WARM_UP_MILLIS)?;
        bench::write_json(stage.folder())?;
        for group in GROUPS {
            let mut modes = group.to_vec();
            modes.retain(|mode| *mode == group[0] || plan.modes.contains(mode));
            if modes.len() > 1 {
                table.rows.extend(measure_group(&stage, &program, plan, &modes, size)?);
            }
        }
    }
    Ok(checks(table, plan.database))
}

fn measure_group(
    stage: &Stage,
    program: &Path,
    plan: &OutboxPlan,
    modes: &[SqlMode],
    size: u32,
) -> Result<Vec<Row>> {
    let mut command = Command::new(program);
    command.args(["serve", &plan.database.to_string(), &stage.name_server]);
    let mut process = Process::start("rktmq", command.current_dir(stage.folder()))?;
    let label = format!("{} {size}", plan.database);
    let mut samples: Vec<Vec<Sample>> = Vec::new();
    // After half messages, a 5.x broker's thread `TransactionalOpBatchService` may spin for good,
    // which would slow the yardstick. So their rounds come last.
    for modes in modes.chunk_by(|_, next| *next != Logged) {
        let names: Vec<String> = modes.iter().map(SqlMode::to_string).collect();
        let names: Vec<&str> = names.iter().map(String::as_str).collect();
        samples.extend(take_rounds(&label, &names, plan.rounds, |at| {
            run(stage, &mut process, plan, modes[at], size).context(modes[at])
        })?);
    }
    process.finish();

    let mut rows = Vec::new();
    for (&mode, rounds) in modes.iter().zip(&samples).skip(1) {
        rows.push(Row::of("rktmq", Kind::Rktmq, mode, size, rounds));
        if mode != RelayWake {
            rows.push(Row::of(&modes[0].to_string(), Kind::Replay, mode, size, &samples[0]));
        }
    }
    Ok(rows)
}

fn run(
    stage: &Stage,
    process: &mut Process,
    plan: &OutboxPlan,
    mode: SqlMode,
    size: u32,
) -> Result<Sample> {
    let job = SqlJob {
        mode,
        topic: TOPIC.into(),
        size: size as usize,
        window: plan.window,
        rows: plan.backlog.min(BACKLOG_BYTES / u64::from(size)),
        verify_after: plan.verify_after,
    };
    process.say(&serde_json::to_string(&job)?)?;
    process.line()?;
    let sample = match mode.stores() {
        true => stage.audit(&window(Mode::Ordered, size, 0), || process.run(&"go"))?,
        false => process.run(&"go")?,
    };
    ensure!(sample.outcome.failed == 0, "{} transactions failed", sample.outcome.failed);
    Ok(sample)
}

fn checks(table: &Table, database: Database) -> Vec<Check> {
    let mut checks = Vec::new();
    for ours in table.rows.iter().filter(|row| row.kind == Kind::Rktmq) {
        let has_targets = database == Database::Postgres && ours.size == SMALL;
        let goal = |goal: Goal| if has_targets { goal } else { Goal::None };
        let what = format!("{}, {}", ours.mode, size_name(ours.size));
        let is = |mode: SqlMode| ours.mode == mode.to_string();
        for (mode, yardstick, least) in [
            (Outbox, BareAndInsert, 0.75),
            (Inbox, BareAndInsert, 0.9),
            (Logged, BareAndInsert, 0.35),
            (RelayDrain, SelectAndDelete, 0.1),
        ] {
            let theirs = table.get(&yardstick.to_string(), mode, ours.size).filter(|_| is(mode));
            checks
                .extend(theirs.and_then(|row| ratio(table, row, RATE, goal(Goal::AtLeast(least)))));
        }
        if let Some(plain) = table.get("rktmq", RelayDrain, ours.size)
            && (is(RelayDrainOldSnapshot) || is(RelayDrainBallast))
        {
            let share = ours.rate.median / plain.rate.median;
            let what = format!("{what}: throughput ÷ {RelayDrain}");
            checks.push(Check::new(what, share, goal(Goal::AtLeast(0.7))));
        }
        if is(RelayWake) {
            let most = goal(Goal::AtMost(MAX_WAKE_MILLIS));
            checks.push(Check::new(format!("{what}: p99, ms"), ours.p99.median / 1e3, most));
        } else if ours.mode.starts_with("relay") {
            let most = Goal::AtMost(MAX_RSS_MIB);
            checks.push(Check::new(format!("{what}: RSS, MiB"), ours.rss.median, most));
        }
    }
    checks
}
