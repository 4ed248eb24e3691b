//! What rktmq aims for, beside what was measured.

use bench::Mode;

use crate::programs::Kind;
use crate::table::{Figure, Row, Table, grid, number, size_name};

/// For each mode, at 128 B against Java: the least throughput, the most CPU time as the
/// denominator of a fraction, and the most latency.
const AGAINST_JAVA: [(Mode, f64, f64, f64); 5] = [
    (Mode::Pipelined, 6.0, 8.0, 0.5),
    (Mode::Concurrent, 3.0, 8.0, 1.0),
    (Mode::Ordered, 5.0, 8.0, 1.0),
    (Mode::Unbatched, 1.0, 3.0, 1.0),
    (Mode::Single, 1.0, 2.0, 1.0),
];

#[derive(Clone, Copy)]
pub(crate) enum Goal {
    AtLeast(f64),
    AtMost(f64),
    /// A figure for comparison only.
    None,
}

pub(crate) struct Check {
    what: String,
    value: f64,
    goal: Goal,
}

impl Check {
    pub(crate) fn new(what: impl Into<String>, value: f64, goal: Goal) -> Self {
        Self { what: what.into(), value, goal }
    }

    fn cells(&self) -> [String; 4] {
        let verdict = |is_met| if is_met { "met" } else { "missed" };
        let (goal, verdict) = match self.goal {
            Goal::AtLeast(least) => (format!("≥ {}", number(least)), verdict(self.value >= least)),
            Goal::AtMost(most) => (format!("≤ {}", number(most)), verdict(self.value <= most)),
            Goal::None => (String::new(), ""),
        };
        [self.what.clone(), number(self.value), goal, verdict.into()]
    }
}

/// The targets that the table has the figures for.
pub(crate) fn of_table(table: &Table) -> Vec<Check> {
    type Column = (&'static str, fn(&Row) -> Figure);
    const RATE: Column = ("throughput", |row| row.rate);
    let mut checks = Vec::new();
    let mut compare = |mode, size, other: &str, (name, column): Column, goal| {
        if let Some((ours, theirs)) =
            table.get("rktmq", mode, size).zip(table.get(other, mode, size))
        {
            let what = format!("{mode}, {}: {name} ÷ {other}", size_name(size));
            checks.push(Check::new(what, column(ours).median / column(theirs).median, goal));
        }
    };
    for (mode, rate, cpu, latency) in AGAINST_JAVA {
        let percentile: Column =
            if mode == Mode::Single { ("p50", |row| row.p50) } else { ("p99", |row| row.p99) };
        compare(mode, 128, "java", RATE, Goal::AtLeast(rate));
        compare(mode, 128, "java", ("CPU", |row| row.cpu), Goal::AtMost(1.0 / cpu));
        compare(mode, 128, "java", percentile, Goal::AtMost(latency));
    }
    compare(Mode::Pipelined, 128, "java-autobatch", RATE, Goal::AtLeast(1.0));
    for cell in table.rows.chunk_by(|a, b| (a.mode, a.size) == (b.mode, b.size)) {
        let (mode, size) = (cell[0].mode, cell[0].size);
        let peers = cell.iter().filter(|row| !matches!(row.kind, Kind::Rktmq | Kind::Replay));
        if let Some(best) = peers.max_by(|a, b| a.rate.median.total_cmp(&b.rate.median)) {
            compare(
                mode,
                size,
                &best.client,
                ("throughput (best peer)", RATE.1),
                Goal::AtLeast(1.0),
            );
        }
        if mode == Mode::Pipelined {
            compare(mode, size, "replay", RATE, Goal::AtLeast(0.7));
        }
    }
    if let Some(ours) = table.get("rktmq", Mode::Pipelined, 128) {
        checks.push(Check::new("pipelined, 128 B: RSS, MiB", ours.rss.median, Goal::AtMost(20.0)));
    }
    checks
}

pub(crate) fn markdown(checks: &[Check]) -> String {
    let head = ["Figure", "Measured", "Target", "Result"];
    format!("\n### Targets\n\n{}", grid(head, 1, checks.iter().map(Check::cells)))
}
