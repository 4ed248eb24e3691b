//! Every client in every mode at every size, interleaved.

use std::fmt::{self, Write};

use anyhow::{Context, Result};
use bench::Mode;
use serde::Serialize;

use crate::process::{Process, Sample};
use crate::programs::{Kind, Program};
use crate::stage::{Stage, window};

/// A short run before each window wakes the client's threads and fills its caches.
pub(crate) const LEAD_IN_MILLIS: u64 = 150;
const MAX_WARM_UPS: usize = 15;

pub(crate) struct Plan {
    pub(crate) modes: Vec<Mode>,
    pub(crate) sizes: Vec<u32>,
    pub(crate) rounds: u8,
    pub(crate) millis: u64,
    pub(crate) warm_up: u64,
}

/// The median of some rounds, and half their range as a share of it.
#[derive(Clone, Copy)]
pub(crate) struct Figure {
    pub(crate) median: f64,
    spread: f64,
}

impl Figure {
    pub(crate) fn of<T>(rounds: &[T], value: impl Fn(&T) -> f64) -> Self {
        let mut values: Vec<f64> = rounds.iter().map(value).collect();
        values.sort_by(f64::total_cmp);
        let last = values.len() - 1;
        let median = values[last / 2].midpoint(values[last.div_ceil(2)]);
        Self { median, spread: (values[last] - values[0]) / 2.0 / median }
    }
}

impl fmt::Display for Figure {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        // A mode without latencies reports them as next to nothing.
        if self.median < 1e-9 {
            return f.write_str("-");
        }
        write!(f, "{} ±{:.0}%", number(self.median), self.spread * 100.0)
    }
}

/// At least three digits, with thousands set apart.
pub(crate) fn number(value: f64) -> String {
    match value {
        ..1.0 => format!("{value:.3}"),
        ..10.0 => format!("{value:.2}"),
        ..100.0 => format!("{value:.1}"),
        _ => {
            let digits = format!("{value:.0}");
            let groups = digits.as_bytes().rchunks(3).rev().map(String::from_utf8_lossy);
            groups.collect::<Vec<_>>().join(",")
        }
    }
}

pub(crate) fn size_name(bytes: u32) -> String {
    if bytes.is_multiple_of(1024) { format!("{} KiB", bytes / 1024) } else { format!("{bytes} B") }
}

pub(crate) struct Row {
    pub(crate) client: String,
    pub(crate) kind: Kind,
    pub(crate) mode: String,
    pub(crate) size: u32,
    pub(crate) rate: Figure,
    pub(crate) readable: Figure,
    pub(crate) cpu: Figure,
    pub(crate) p50: Figure,
    pub(crate) p99: Figure,
    pub(crate) rss: Figure,
    pub(crate) traced: Option<Figure>,
    /// Its JIT compiler rested in most rounds.
    is_settled: bool,
}

impl Row {
    pub(crate) fn of(
        client: &str,
        kind: Kind,
        mode: impl fmt::Display,
        size: u32,
        rounds: &[Sample],
    ) -> Self {
        Self {
            client: client.into(),
            kind,
            mode: mode.to_string(),
            size,
            rate: Figure::of(rounds, |sample| sample.outcome.rate()),
            readable: Figure::of(rounds, Sample::readable_rate),
            cpu: Figure::of(rounds, |sample| sample.cpu_us_per_msg),
            p50: Figure::of(rounds, |sample| sample.outcome.latency_us(0.5)),
            p99: Figure::of(rounds, |sample| sample.outcome.latency_us(0.99)),
            rss: Figure::of(rounds, |sample| sample.rss_mib),
            traced: rounds[0]
                .traced
                .map(|_| Figure::of(rounds, |sample| sample.traced.unwrap_or(0.0))),
            is_settled: 2 * rounds.iter().filter(|sample| is_cold(sample)).count() < rounds.len(),
        }
    }

    /// The client's name, with a warning if its figures flatter the others.
    pub(crate) fn label(&self) -> String {
        if self.is_settled { self.client.clone() } else { format!("{}, unsettled", self.client) }
    }
}

#[derive(Serialize)]
struct JsonRow<'a> {
    client: &'a str,
    mode: String,
    body_bytes: u32,
    msgs_per_s: u64,
    readable_per_s: u64,
    cpu_us_per_msg: f64,
    p50_us: u64,
    p99_us: u64,
    rss_mib: f64,
    settled: bool,
}

#[derive(Default)]
pub(crate) struct Table {
    pub(crate) rows: Vec<Row>,
}

impl Table {
    /// Each client keeps one process throughout, and with it a warm JIT compiler.
    pub(crate) fn measure(&mut self, stage: &Stage, all: &[Program], plan: &Plan) -> Result<()> {
        let mut processes: Vec<Process> =
            all.iter().map(|program| stage.start(program)).collect::<Result<_>>()?;
        for &size in &plan.sizes {
            let of_mode = |&mode| {
                (0..all.len()).filter(move |&at| all[at].kind.has(mode)).map(move |at| (mode, at))
            };
            let cells: Vec<(Mode, usize)> = plan.modes.iter().flat_map(of_mode).collect();
            let mut run = |(mode, at): (Mode, usize), millis| {
                let sample = stage.measure(&mut processes[at], &window(mode, size, millis));
                sample.with_context(|| format!("{} {mode} {size}", all[at].name))
            };
            eprintln!("Warming up at {}", size_name(size));
            // Backwards, so that the slow modes come last and find their code compiled.
            for &cell in cells.iter().rev().filter(|(_, at)| all[*at].kind.is_java()) {
                let millis = if size == plan.sizes[0] { plan.warm_up } else { plan.warm_up / 4 };
                warm_up(|| run(cell, millis))?;
            }
            let mut samples: Vec<Vec<Sample>> = cells.iter().map(|_| Vec::new()).collect();
            for round in 1..=plan.rounds {
                let mut order: Vec<usize> = (0..cells.len()).collect();
                // So that no client always inherits the same one's dirty pages and garbage.
                if round % 2 == 0 {
                    order.reverse();
                }
                for index in order {
                    let (mode, at) = cells[index];
                    run(cells[index], LEAD_IN_MILLIS)?;
                    let sample = run(cells[index], plan.millis)?;
                    let (rate, cpu) =
                        (number(sample.outcome.rate()), number(sample.cpu_us_per_msg));
                    let (name, note) =
                        (&all[at].name, if is_cold(&sample) { " (cold JIT)" } else { "" });
                    eprintln!(
                        "{round}: {size:5} {mode:10} {name:14} {rate:>9}/s {cpu:>6} µs{note}"
                    );
                    samples[index].push(sample);
                }
            }
            for (&(mode, at), rounds) in cells.iter().zip(&samples) {
                self.rows.push(Row::of(&all[at].name, all[at].kind, mode, size, rounds));
            }
        }
        Ok(())
    }

    pub(crate) fn get(&self, client: &str, mode: impl fmt::Display, size: u32) -> Option<&Row> {
        let mode = mode.to_string();
        self.rows.iter().find(|row| (&*row.client, &row.mode, row.size) == (client, &mode, size))
    }

    pub(crate) fn json_lines(&self) -> Result<String> {
        let rounded = |figure: Figure| (figure.median * 100.0).round() / 100.0;
        let line = |row: &Row| {
            let object = JsonRow {
                client: &row.client,
                mode: row.mode.clone(),
                body_bytes: row.size,
                msgs_per_s: row.rate.median.round() as u64,
                readable_per_s: row.readable.median.round() as u64,
                cpu_us_per_msg: rounded(row.cpu),
                p50_us: row.p50.median.round() as u64,
                p99_us: row.p99.median.round() as u64,
                rss_mib: rounded(row.rss),
                settled: row.is_settled,
            };
            Ok(serde_json::to_string(&object)? + "\n")
        };
        self.rows.iter().map(line).collect()
    }

    /// One section for each size, whose heading begins with `title`.
    pub(crate) fn markdown(&self, title: &str) -> String {
        let mut text = String::new();
        for rows in self.rows.chunk_by(|a, b| a.size == b.size) {
            let head = [
                "Mode",
                "Client",
                "msg/s",
                "readable/s",
                "CPU µs/msg",
                "p50 µs",
                "p99 µs",
                "RSS MiB",
            ];
            let cells = rows.iter().map(|row| {
                let [rate, readable, cpu, p50, p99] =
                    [row.rate, row.readable, row.cpu, row.p50, row.p99].map(|f| f.to_string());
                [
                    row.mode.clone(),
                    row.label(),
                    rate,
                    readable,
                    cpu,
                    p50,
                    p99,
                    number(row.rss.median),
                ]
            });
            let _ = write!(
                text,
                "\n### {title}{}\n\n{}",
                size_name(rows[0].size),
                grid(head, 2, cells)
            );
        }
        text
    }
}

/// Whether the JIT compiler worked for over a twentieth of the job. It takes longer on a slow or
/// busy machine, where a fixed warm-up would flatter us.
pub(crate) fn is_cold(sample: &Sample) -> bool {
    sample.outcome.jit_nanos * 20 > sample.outcome.nanos
}

/// Repeats a job until a JIT compiler has rested in it twice, since it works in bursts.
pub(crate) fn warm_up(mut run: impl FnMut() -> Result<Sample>) -> Result<()> {
    let mut quiet_runs = 0;
    for _ in 0..MAX_WARM_UPS {
        let sample = run()?;
        quiet_runs += usize::from(!is_cold(&sample));
        if quiet_runs == 2 || sample.outcome.jit_nanos == 0 {
            break;
        }
    }
    Ok(())
}

/// A Markdown table that lines up in a terminal too. The first `left` columns are text.
pub(crate) fn grid<const N: usize>(
    head: [&str; N],
    left: usize,
    rows: impl Iterator<Item = [String; N]>,
) -> String {
    let mut rows: Vec<[String; N]> = [head.map(String::from)].into_iter().chain(rows).collect();
    let width = |at: usize| rows.iter().map(|row| row[at].chars().count()).max().unwrap_or(0);
    let widths: [usize; N] = std::array::from_fn(width);
    let rule = |at: usize| "-".repeat(widths[at] - 1) + if at < left { "-" } else { ":" };
    rows.insert(1, std::array::from_fn(rule));
    let cell = |(at, text): (usize, &String)| match widths[at] {
        width if at < left => format!("| {text:width$} "),
        width => format!("| {text:>width$} "),
    };
    rows.iter().map(|row| row.iter().enumerate().map(cell).collect::<String>() + "|\n").collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_figure_is_the_median_with_half_the_range() {
        let figure = |values: &[f64]| Figure::of(values, |value| *value).to_string();
        assert_eq!(figure(&[1.3e6, 0.9e6, 1e6]), "1,000,000 ±20%");
        assert_eq!(figure(&[3.0, 1.0]), "2.00 ±50%");
        assert_eq!(figure(&[42.0]), "42.0 ±0%");
    }
}
