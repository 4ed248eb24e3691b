//! A client's process, measured from outside in the same way for every language.

use std::fmt::Display;
use std::fs;
use std::io::{BufRead, BufReader, Write};
use std::process::{Child, Command, Stdio};
use std::sync::mpsc::{self, Receiver};
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use bench::Outcome;
use nix::time::clock_getcpuclockid;
use nix::unistd::Pid;

const SILENCE_LIMIT: Duration = Duration::from_secs(240);

/// Dropping it kills the process.
pub(crate) struct Process {
    pub(crate) name: String,
    pub(crate) started: Instant,
    child: Child,
    lines: Receiver<(String, Instant)>,
}

/// One job's figures.
pub(crate) struct Sample {
    pub(crate) outcome: Outcome,
    pub(crate) ended: Instant,
    /// User and system time of all threads.
    pub(crate) cpu_us_per_msg: f64,
    /// The peak during the job.
    pub(crate) rss_mib: f64,
    /// How long after the job's end the brokers' queues held all its messages. The stage sets it.
    pub(crate) catch_up: Duration,
    /// The share of its trace records that brokers have. The stage sets it.
    pub(crate) traced: Option<f64>,
}

impl Sample {
    /// Messages a second, from the first offer until the last message could be read.
    pub(crate) fn readable_rate(&self) -> f64 {
        let elapsed = Duration::from_nanos(self.outcome.nanos) + self.catch_up;
        self.outcome.acknowledged() as f64 / elapsed.as_secs_f64()
    }
}

impl Process {
    pub(crate) fn start(name: &str, command: &mut Command) -> Result<Self> {
        let started = Instant::now();
        let child = command.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn();
        let mut child = child.with_context(|| format!("cannot start {name}"))?;
        let output = BufReader::new(child.stdout.take().expect("standard output is piped"));
        let (sender, lines) = mpsc::channel();
        std::thread::spawn(move || {
            let mut lines = output.lines().map_while(Result::ok);
            lines.try_for_each(|line| sender.send((line, Instant::now())))
        });
        Ok(Self { name: name.into(), started, child, lines })
    }

    /// The next line of output, and when it came.
    pub(crate) fn line(&self) -> Result<(String, Instant)> {
        let line = self.lines.recv_timeout(SILENCE_LIMIT);
        line.with_context(|| format!("{} ended or hangs", self.name))
    }

    pub(crate) fn say(&mut self, line: &impl Display) -> Result<()> {
        let input = self.child.stdin.as_mut().expect("standard input is piped");
        let sent = input.write_all(format!("{line}\n").as_bytes());
        sent.with_context(|| format!("{} has ended", self.name))
    }

    /// Ends its input, and lets it clean up.
    pub(crate) fn finish(mut self) {
        drop(self.child.stdin.take());
        let _ = self.child.wait();
    }

    /// Has the client do a producer's or a consumer's job.
    pub(crate) fn run(&mut self, job: &impl Display) -> Result<Sample> {
        let id = self.child.id();
        let clock = clock_getcpuclockid(Pid::from_raw(id as i32))?;
        // Resets the peak, VmHWM, to the present size.
        fs::write(format!("/proc/{id}/clear_refs"), "5")?;
        let before = Duration::from(clock.now()?);
        self.say(job)?;
        let (line, ended) = self.line()?;
        let cpu = Duration::from(clock.now()?) - before;

        let rss_mib = peak_rss_mib(id)?;
        let outcome: Outcome = serde_json::from_str(&line)
            .with_context(|| format!("{} said: {line:.500}", self.name))?;
        let cpu_us_per_msg = cpu.as_secs_f64() * 1e6 / outcome.acknowledged() as f64;
        Ok(Sample {
            outcome,
            ended,
            cpu_us_per_msg,
            rss_mib,
            catch_up: Duration::ZERO,
            traced: None,
        })
    }
}

pub(crate) fn peak_rss_mib(process: u32) -> Result<f64> {
    let status = fs::read_to_string(format!("/proc/{process}/status"))?;
    let peak = status.lines().find_map(|line| line.strip_prefix("VmHWM:")?.strip_suffix("kB"));
    Ok(peak.context("the kernel tells no peak RSS")?.trim().parse::<f64>()? / 1024.0)
}

impl Drop for Process {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}
