//! The consumers' scenario: every client in every mode, interleaved.

pub(crate) mod feed;
pub(crate) mod growth;
mod targets;

use std::time::Duration;

use anyhow::{Context, Result, ensure};
use bench::QUEUES;
use bench::read_job::{CLOSE, NO_TIME_LIMIT, ReadJob, ReadMode};
use xtask::Server;

pub(crate) use self::targets::checks;
use crate::process::{Process, Sample};
use crate::programs::{Kind, Program};
use crate::stage::{Network, Stage};
use crate::table::{Row, Table, is_cold, number, warm_up};

const SMALL: u32 = 128;
/// Of their send path. Storing a backlog and the first reads do the rest.
const BROKER_WARM_UP_MILLIS: u64 = 200;
/// Large bodies make a backlog shorter, so that it stays within this.
const MAX_BACKLOG_BYTES: u64 = 512 << 20;
/// One queue is read at about a tenth of the speed of sixteen, so its backlog is that much shorter.
const ONE_QUEUE_SHARE: u64 = 10;
/// Java pops about 2,000 messages a second from distant brokers.
const FAR_SHARE: u64 = 20;
/// In `tail`, a consumer reads for this long before it is measured.
const TAIL_LEAD_IN_MILLIS: u64 = 1000;

pub(crate) struct ConsumePlan {
    pub(crate) modes: Vec<ReadMode>,
    /// For `drain` and `pop`. The other modes use 128 B.
    pub(crate) sizes: Vec<u32>,
    /// The messages in a backlog of small bodies.
    pub(crate) backlog: u64,
    pub(crate) rounds: u8,
    /// The window of `drain-by-key` and `tail`.
    pub(crate) millis: u64,
}

struct Reader {
    kind: Kind,
    process: Process,
}

/// Adds a row to the table for each client, mode and size.
pub(crate) fn measure(
    server: Server,
    programs: &[Program],
    plan: &ConsumePlan,
    table: &mut Table,
) -> Result<()> {
    let mut cells: Vec<(ReadMode, u32)> = Vec::new();
    for &mode in &plan.modes {
        let sizes = if matches!(mode, ReadMode::Drain | ReadMode::Pop) {
            &plan.sizes[..]
        } else {
            &[SMALL]
        };
        cells.extend(sizes.iter().map(|&size| (mode, size)));
    }
    // Processes keep the memory that large bodies took.
    cells.sort_by_key(|&(_, size)| size);
    let stage = Stage::cluster(server, Network::default(), BROKER_WARM_UP_MILLIS)?;
    let mut consumers = Consumers::start(&stage, programs, plan)?;
    for (mode, size) in cells {
        let round_trip = match mode {
            ReadMode::DrainOneQueue => Some(Duration::from_millis(1)),
            ReadMode::PopFar => Some(Duration::from_millis(30)),
            _ => None,
        };
        let rows = if round_trip.is_some() {
            // Brokers advertise the relay from their start, so this takes a second cluster.
            let network = Network { round_trip, ..Network::default() };
            let far = Stage::cluster(server, network, BROKER_WARM_UP_MILLIS)?;
            consumers.measure_cell(&far, mode, size)
        } else {
            consumers.measure_cell(&stage, mode, size)
        };
        table.rows.extend(rows.with_context(|| format!("{mode} at {size} B"))?);
    }
    Ok(())
}

/// Each client keeps one process throughout, and with it a warm JIT compiler.
struct Consumers<'a> {
    plan: &'a ConsumePlan,
    readers: Vec<Reader>,
    jobs_done: u32,
}

impl<'a> Consumers<'a> {
    fn start(stage: &Stage, programs: &[Program], plan: &'a ConsumePlan) -> Result<Self> {
        let mut readers = Vec::new();
        for program in programs {
            readers.push(Reader { kind: program.kind, process: stage.start_consumer(program)? });
        }
        Ok(Self { plan, readers, jobs_done: 0 })
    }

    fn measure_cell(&mut self, stage: &Stage, mode: ReadMode, size: u32) -> Result<Vec<Row>> {
        let job = self.prepare(stage, mode, size)?;
        let mut order: Vec<usize> = (0..self.readers.len()).collect();
        order.retain(|&at| self.readers[at].kind.reads(mode));
        // The first runs also warm up the brokers.
        for &at in &order {
            warm_up(|| self.run(stage, at, &job))?;
        }
        let mut samples: Vec<Vec<Sample>> = self.readers.iter().map(|_| Vec::new()).collect();
        for round in 1..=self.plan.rounds {
            for &at in &order {
                let sample = self.run(stage, at, &job)?;
                let (rate, cpu) = (number(sample.outcome.rate()), number(sample.cpu_us_per_msg));
                let name = &self.readers[at].process.name;
                let note = if is_cold(&sample) { " (cold JIT)" } else { "" };
                eprintln!("{round}: {size:5} {mode:15} {name:15} {rate:>9}/s {cpu:>6} µs{note}");
                samples[at].push(sample);
            }
            // So that no client always follows the same one.
            order.reverse();
        }
        let mut rows: Vec<Row> = Vec::new();
        for (reader, rounds) in self.readers.iter().zip(samples).filter(|pair| !pair.1.is_empty()) {
            let row = Row::of(&reader.kind.name(), reader.kind, mode, size, &rounds);
            // `java-tuned` is whichever of its two forms does better.
            match rows.iter_mut().find(|other| other.kind == row.kind) {
                Some(other) if is_better(&row, other, mode) => *other = row,
                Some(_) => {}
                None => rows.push(row),
            }
        }
        Ok(rows)
    }

    /// Stores a mode's backlog, and returns the job that reads it.
    fn prepare(&self, stage: &Stage, mode: ReadMode, size: u32) -> Result<ReadJob> {
        let backlog = self.plan.backlog.min(MAX_BACKLOG_BYTES / u64::from(size));
        let (messages, millis) = match mode {
            ReadMode::Drain | ReadMode::Pop => (backlog, NO_TIME_LIMIT),
            ReadMode::DrainOneQueue => (backlog.div_ceil(ONE_QUEUE_SHARE), NO_TIME_LIMIT),
            ReadMode::PopFar => (backlog.div_ceil(FAR_SHARE), NO_TIME_LIMIT),
            ReadMode::DrainByKey | ReadMode::PopByKey => (backlog.div_ceil(2), self.plan.millis),
            ReadMode::Tail | ReadMode::PopLone => (1 << 40, self.plan.millis),
        };
        let topic = format!("{mode}-{size}");
        if !mode.is_live() {
            eprintln!("Storing {} messages for {mode}", number(messages as f64));
            feed::backlog(stage, &topic, mode, size, messages)?;
        }
        Ok(ReadJob { millis, ..ReadJob::new(mode, &stage.name_server, &topic, messages) })
    }

    /// Has one client do the job in a new group.
    fn run(&mut self, stage: &Stage, at: usize, job: &ReadJob) -> Result<Sample> {
        self.jobs_done += 1;
        let name = format!("read-{}", self.jobs_done);
        let (process, mut job) = (&mut self.readers[at].process, job.clone());
        job.group = name.clone();
        if job.mode.is_live() {
            // A new group reads a young topic from its start, so each job has its own.
            job.topic = name;
            stage.create(&[job.topic.clone()], QUEUES)?;
        }
        if job.mode.pops() {
            stage.tell_java_to_pop(&job.group, &job.topic)?;
        }
        if !job.mode.is_live() {
            return drain(process, &job);
        }
        let interval = Duration::from_micros(if job.mode == ReadMode::Tail { 200 } else { 20_000 });
        let feed = feed::Steady::start(stage, &job.topic, SMALL, interval)?;
        process.run(&ReadJob { millis: TAIL_LEAD_IN_MILLIS, ..job.clone() })?;
        let sample = process.run(&job)?;
        feed.stop()?;
        close(process).map(|()| sample)
    }
}

/// Has a client read a backlog, and close its consumer.
pub(crate) fn drain(process: &mut Process, job: &ReadJob) -> Result<Sample> {
    let sample = process.run(job)?;
    close(process)?;
    let handled = sample.outcome.acknowledged();
    let is_whole = job.millis != NO_TIME_LIMIT || handled >= job.messages;
    ensure!(is_whole, "{} read {handled} of {} messages", process.name, job.messages);
    Ok(sample)
}

fn close(process: &mut Process) -> Result<()> {
    process.say(&CLOSE)?;
    let (line, _) = process.line()?;
    ensure!(line == CLOSE, "{} said: {line:.500}", process.name);
    Ok(())
}

fn is_better(row: &Row, other: &Row, mode: ReadMode) -> bool {
    match mode {
        _ if mode.is_live() => row.p99.median < other.p99.median,
        _ => row.rate.median > other.rate.median,
    }
}
