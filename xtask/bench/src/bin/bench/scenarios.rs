//! The measurements beside the table. All use 128 B bodies.

use std::fs;
use std::process::{Command, Stdio};

use anyhow::{Context, Result, ensure};
use bench::load::{Flavor, Summary};
use bench::{Job, Mode};
use xtask::Server;

use crate::process::Sample;
use crate::programs::{self, Kind, Program};
use crate::stage::{Network, Stage, TOPIC};
use crate::table::{Figure, LEAD_IN_MILLIS, Plan, number};
use crate::targets::{Check, Goal};

/// The producer's default budget of 32 MiB, and as much again for the rest of the process.
const MAX_RSS_MIB: f64 = 64.0;

/// From before the process is started until it reports its first acknowledgement.
pub(crate) fn start(stage: &Stage, programs: &[Program], plan: &Plan) -> Result<Vec<Check>> {
    let job = Job::new(Mode::Single, TOPIC, 1);
    let programs: Vec<&Program> =
        programs.iter().filter(|p| !matches!(p.kind, Kind::Replay | Kind::JavaAutobatch)).collect();
    let mut times = vec![Vec::new(); programs.len()];
    for _ in 0..plan.rounds {
        for (program, times) in programs.iter().zip(&mut times) {
            stage.audit(&job, || {
                let mut process = stage.start(program)?;
                let sample = process.run(&job)?;
                times.push((sample.ended - process.started).as_secs_f64() * 1e3);
                Ok(sample)
            })?;
        }
    }
    let check = |(program, times): (&&Program, Vec<f64>)| {
        let goal = if program.kind == Kind::Rktmq { Goal::AtMost(20.0) } else { Goal::None };
        let what = format!("{}: start to first acknowledgement, ms", program.name);
        Check::new(what, Figure::of(&times, |time| *time).median, goal)
    };
    Ok(programs.iter().zip(times).map(check).collect())
}

pub(crate) fn sink(ours: &Program, plan: &Plan) -> Result<Vec<Check>> {
    let stage = Stage::sink(Network::default(), 2)?;
    let job = Job { millis: plan.millis, ..Job::new(Mode::Pipelined, TOPIC, 1 << 30) };
    let rounds = interleave(&stage, ours, &[job], plan)?.remove(0);
    let per_core = Figure::of(&rounds, |sample| 1e6 / sample.cpu_us_per_msg).median;
    let rate = Figure::of(&rounds, |sample| sample.outcome.rate()).median;
    Ok(vec![
        Check::new("sink: messages a second of client CPU", per_core, Goal::None),
        Check::new("sink: messages a second", rate, Goal::None),
    ])
}

/// Counts over a whole process, with enough messages that its start does not show.
pub(crate) fn counts(runtime: Flavor) -> Result<Vec<Check>> {
    let (load, stage) = (programs::sibling("load-counted")?, Stage::sink(Network::default(), 2)?);
    let report = stage.folder().join("perf");
    let mut checks = Vec::new();
    for mode in Mode::COMPARED {
        let messages = if mode == Mode::Single { 20_000 } else { 200_000 };
        let mut perf = Command::new("perf");
        perf.args(["stat", "-x,", "-e", "raw_syscalls:sys_enter", "-o"]).args([&report, &load]);
        perf.args(["run", &stage.name_server, &format!("--runtime={runtime}")]);
        perf.args([format!("--mode={mode}"), format!("--messages={messages}")]);
        let output = perf.stderr(Stdio::inherit()).output().context("cannot run `perf`")?;
        ensure!(output.status.success(), "`perf stat` failed; tracepoints usually need root");
        let summary: Summary = serde_json::from_slice(&output.stdout)?;
        let allocations = summary.allocations_per_msg.context("no allocations were counted")?;
        let calls = fs::read_to_string(&report)?;
        let calls = calls.lines().find_map(|line| line.split_once(',')?.0.parse::<f64>().ok());
        let calls = calls.context("perf counted no system calls")? / summary.acknowledged as f64;
        for (what, count) in [("allocations", allocations), ("system calls", calls)] {
            checks.push(Check::new(format!("sink, {mode}: {what} per message"), count, Goal::None));
        }
    }
    Ok(checks)
}

pub(crate) fn scale(stage: &Stage, ours: &Program, plan: &Plan) -> Result<Vec<Check>> {
    let job = |mode, messages| Job::new(mode, TOPIC, messages);
    let tasks = Job { outstanding: Some(10_000), ..job(Mode::Concurrent, 200_000) };
    let topics = Job { topics: 1000, ..Job::new(Mode::Pipelined, "many", 100_000) };
    let names = topics.topic_names();
    stage.create(&["wide".into()], 10 * bench::QUEUES)?;
    let queues = Job::new(Mode::Ordered, "wide", 200_000);
    let pairs = [
        ("160 queues in order", "16", [queues, job(Mode::Ordered, 200_000)]),
        ("10,000 tasks", "64", [tasks, job(Mode::Concurrent, 200_000)]),
        ("2,000,000 messages", "200,000", [2_000_000, 200_000].map(|n| job(Mode::Pipelined, n))),
        ("1,000 topics", "unbatched", [topics, job(Mode::Unbatched, 100_000)]),
    ];
    let mut checks = Vec::new();
    for (large, small, jobs) in pairs {
        eprintln!("Measuring {large}");
        if jobs[0].topics > 1 {
            // One queue on each broker, as each queue is a mapped file.
            stage.create(&names, 1)?;
        }
        let rounds = interleave(stage, ours, &jobs, plan)?;
        let cpu = |at: usize| Figure::of(&rounds[at], |sample| sample.cpu_us_per_msg).median;
        let rss = rounds[0].iter().map(|sample| sample.rss_mib).fold(0.0, f64::max);
        checks.extend([
            Check::new(format!("{large}: CPU ÷ {small}"), cpu(0) / cpu(1), Goal::AtMost(1.5)),
            Check::new(format!("{large}: RSS, MiB"), rss, Goal::AtMost(MAX_RSS_MIB)),
        ]);
    }
    Ok(checks)
}

/// Each job's rounds, from a warm process of its own.
fn interleave(
    stage: &Stage,
    ours: &Program,
    jobs: &[Job],
    plan: &Plan,
) -> Result<Vec<Vec<Sample>>> {
    let mut processes = Vec::new();
    for job in jobs {
        let mut process = stage.start(ours)?;
        // It takes a message to each topic to look up all routes.
        stage.measure(&mut process, &Job { messages: 4 * job.topics as u64, ..job.clone() })?;
        stage.measure(&mut process, &Job { millis: LEAD_IN_MILLIS, ..job.clone() })?;
        processes.push((process, Vec::new()));
    }
    for _ in 0..plan.rounds {
        for (job, (process, samples)) in jobs.iter().zip(&mut processes) {
            samples.push(stage.measure(process, job)?);
        }
    }
    Ok(processes.into_iter().map(|(_, samples)| samples).collect())
}

/// The brokers are warm; the client is a new process, measured from its start.
pub(crate) fn million(server: Server, runtime: Flavor) -> Result<()> {
    const MESSAGES: u64 = 1_000_000;
    let ours = Program::build(Kind::Rktmq, server, runtime)?;
    let stage = Stage::cluster(server, Network::default(), 3000)?;
    let job = Job::new(Mode::Enqueue, "million", MESSAGES);
    stage.create(&job.topic_names(), bench::QUEUES)?;
    let sample = stage.audit(&job, || stage.start(&ours)?.run(&job))?;
    // A duplicate would still be on its way to a queue when the sum first reaches a million.
    std::thread::sleep(std::time::Duration::from_secs(1));
    let (acknowledged, stored) = (sample.outcome.acknowledged(), stage.stored(&job)?);
    let [rate, cpu, rss] =
        [sample.outcome.rate(), sample.cpu_us_per_msg, sample.rss_mib].map(number);
    println!("RocketMQ {}: {acknowledged} acknowledged, {stored} stored", server.version());
    println!("{} msg/s became readable", number(sample.readable_rate()));
    println!("{rate} msg/s, {cpu} µs of client CPU per message, {rss} MiB peak RSS");
    ensure!([acknowledged, stored] == [MESSAGES; 2], "the counts must both be {MESSAGES}");
    ensure!(sample.rss_mib < MAX_RSS_MIB, "the peak RSS must be under {MAX_RSS_MIB} MiB");
    Ok(())
}
