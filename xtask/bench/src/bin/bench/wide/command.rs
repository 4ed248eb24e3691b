//! The `rktmq` command beside the library, and on a small and a large topic.

use std::fs::File;
use std::io::{BufRead, BufReader, BufWriter, Write};
use std::path::Path;
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use bench::load::Flavor;
use bench::read_job::{ReadJob, ReadMode, counted};
use bench::{Extra, Job, Messages, Mode};
use nix::sys::resource::{UsageWho, getrusage};
use nix::sys::time::TimeValLike;
use xtask::Server;

use super::{WidePlan, interleave};
use crate::consume::{drain, feed};
use crate::process::{Sample, peak_rss_mib};
use crate::programs::{self, Kind, Program};
use crate::stage::{Stage, TOPIC};
use crate::table::{Figure, Row, Table};
use crate::targets::{Check, Goal};

/// The size of the bodies, and how many there are.
const LOADS: [(u32, u64); 2] = [(128, 1_000_000), (8 << 10, 30_000)];
const SMALL_TOPIC: u64 = 1000;
/// A lookup takes milliseconds, so it needs more rounds than the rest.
const LOOKUP_ROUNDS: u8 = 21;

struct Rktmq<'a> {
    stage: &'a Stage,
    file: &'a Path,
}

pub(super) fn measure(stage: &Stage, plan: &WidePlan, table: &mut Table) -> Result<Vec<Check>> {
    let rktmq = Rktmq { stage, file: &programs::executable("rktmq-cli", "rktmq", "")? };
    let mut checks = Vec::new();
    for (size, messages) in LOADS {
        let job = json_job(&format!("command-{size}"), size, messages);
        let mut rows = Vec::from(rktmq.send(&job, plan)?);
        rows.extend(rktmq.read(&job, plan)?);
        for pair in rows.chunks(2) {
            let what = format!("{}, {size} B: throughput ÷ the library's", pair[0].mode);
            checks.push(Check::new(
                what,
                pair[0].rate.median / pair[1].rate.median,
                Goal::AtLeast(0.7),
            ));
        }
        table.rows.extend(rows);
    }
    checks.extend(rktmq.look_up(plan)?);
    Ok(checks)
}

fn json_job(topic: &str, size: u32, messages: u64) -> Job {
    Job {
        size: size as usize,
        extras: vec![Extra::Json],
        ..Job::new(Mode::Enqueue, topic, messages)
    }
}

fn pair(name: &str, size: usize, command: &[Sample], library: &[Sample]) -> [Row; 2] {
    [("rktmq", command), ("library", library)]
        .map(|(client, rounds)| Row::of(client, Kind::Rktmq, name, size as u32, rounds))
}

impl Rktmq<'_> {
    /// Rows of JSON with a tag and a key each, against `enqueue` of the same messages.
    fn send(&self, job: &Job, plan: &WidePlan) -> Result<[Row; 2]> {
        let job = &Job { topic: TOPIC.into(), ..job.clone() };
        let (bodies, path) =
            (Messages::new(job, self.stage.folder())?, self.stage.folder().join("rows"));
        let mut file = BufWriter::new(File::create(&path)?);
        for number in 0..job.messages {
            let body = str::from_utf8(bodies.body(number))?;
            writeln!(
                file,
                "{}",
                serde_json::json!({ "body": body, "tag": "tag", "keys": [number.to_string()] })
            )?;
        }
        file.flush()?;
        let mut library =
            self.stage.start(&Program::build(Kind::Rktmq, Server::V5, Flavor::Multi)?)?;
        let words = format!("send --topic {TOPIC} --input jsonl --output json rows");
        let samples =
            interleave("command-send", &["rktmq", "library"], plan.rounds, |at| match at {
                0 => self.stage.audit(job, || self.run(&words, job.messages)),
                _ => self.stage.measure(&mut library, job),
            })?;
        Ok(pair("command-send", job.size, &samples[0], &samples[1]))
    }

    /// The command is timed from its start to its end, and the library from its first message.
    fn read(&self, job: &Job, plan: &WidePlan) -> Result<Vec<Row>> {
        feed::fill(self.stage, job)?;
        let Job { topic, messages, .. } = job;
        let mut library =
            self.stage.start_consumer(&Program::wide_consumer(Kind::Rktmq, false)?)?;
        let mut runs = 0;
        let samples = interleave("command", &["read", "consume", "library"], plan.rounds, |at| {
            runs += 1;
            let group = format!("{topic}-{runs}");
            match at {
                0 => self.run(&format!("read --topic {topic} --output json"), *messages),
                1 => self.run(
                    &format!("consume -t {topic} -g {group} --count {messages} -o json"),
                    *messages,
                ),
                _ => {
                    let job =
                        ReadJob::new(ReadMode::Drain, &self.stage.name_server, topic, *messages);
                    drain(&mut library, &ReadJob { group, ..job })
                }
            }
        })?;
        let rows = [("command-read", 0), ("command-consume", 1)];
        Ok(rows
            .into_iter()
            .flat_map(|(name, at)| pair(name, job.size, &samples[at], &samples[2]))
            .collect())
    }

    fn look_up(&self, plan: &WidePlan) -> Result<Vec<Check>> {
        let sizes = [SMALL_TOPIC, plan.large_topic];
        for messages in sizes {
            feed::fill(self.stage, &json_job(&format!("lookup-{messages}"), 128, messages))?;
        }
        let mut checks = Vec::new();
        for (words, lines) in [("read --last 10", 10), ("find --key 777", 1)] {
            let samples = interleave(words, &["small", "large"], LOOKUP_ROUNDS, |at| {
                self.run(&format!("{words} --topic lookup-{}", sizes[at]), lines)
            })?;
            let millis =
                |at: usize| Figure::of(&samples[at], |it| it.outcome.nanos as f64 / 1e6).median;
            let (what, large) = (format!("rktmq {words}"), plan.large_topic);
            checks.extend([
                Check::new(format!("{what}: ms on {SMALL_TOPIC} messages"), millis(0), Goal::None),
                Check::new(
                    format!("{what}: on {large} ÷ on {SMALL_TOPIC}"),
                    millis(1) / millis(0),
                    Goal::AtMost(2.0),
                ),
            ]);
        }
        Ok(checks)
    }

    /// Runs the command to its end, and checks how many lines it prints into a pipe.
    fn run(&self, words: &str, expected_lines: u64) -> Result<Sample> {
        let mut command = Command::new(self.file);
        command.args(words.split(' ')).current_dir(self.stage.folder());
        command
            .env("NAMESRV_ADDR", &self.stage.name_server)
            .stdout(Stdio::piped())
            .stderr(Stdio::null());
        let (cpu_before, started) = (cpu_of_children()?, Instant::now());
        let mut child = command.spawn()?;
        let mut output =
            BufReader::with_capacity(1 << 16, child.stdout.take().expect("it is piped"));
        let (mut lines, mut rss_mib) = (0, 0.0);
        while output.skip_until(b'\n')? > 0 {
            lines += 1;
            // The figure is gone with the process, so it is taken shortly before the end.
            if lines == expected_lines * 9 / 10 {
                rss_mib = peak_rss_mib(child.id()).unwrap_or(0.0);
            }
        }
        let (status, ended) = (child.wait()?, Instant::now());
        ensure!(
            status.success() && lines == expected_lines,
            "`rktmq {words}` gave {lines} lines and {status}"
        );
        let cpu_us_per_msg = (cpu_of_children()? - cpu_before).as_secs_f64() * 1e6 / lines as f64;
        Ok(Sample {
            outcome: counted(lines, ended - started),
            ended,
            cpu_us_per_msg,
            rss_mib,
            catch_up: Duration::ZERO,
            traced: None,
        })
    }
}

/// Of those that have ended.
fn cpu_of_children() -> Result<Duration> {
    let usage = getrusage(UsageWho::RUSAGE_CHILDREN)?;
    Ok(Duration::from_micros((usage.user_time() + usage.system_time()).num_microseconds() as u64))
}
