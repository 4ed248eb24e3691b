//! What rktmq aims for, beside what was measured.

use bench::Mode;

use crate::programs::Kind;
use crate::table::{Figure, Row, Table, grid, number, size_name};

/// A figure of the table, with its name.
pub(crate) type Column = (&'static str, fn(&Row) -> Figure);

pub(crate) const RATE: Column = ("throughput", |row| row.rate);
const READABLE: Column = ("readable", |row| row.readable);
pub(crate) const CPU: Column = ("CPU", |row| row.cpu);
pub(crate) const P99: Column = ("p99", |row| row.p99);

/// rktmq's figure as a ratio to another client's, at 128 B on real brokers over plain loopback.
const AGAINST_PEERS: [(Mode, Column, &str, Goal); 14] = [
    (Mode::Pipelined, RATE, "java-autobatch", Goal::AtLeast(1.5)),
    (Mode::Pipelined, CPU, "java-autobatch", Goal::AtMost(0.5)),
    (Mode::Pipelined, RATE, "replay", Goal::AtLeast(0.7)),
    (Mode::Pipelined, READABLE, "replay", Goal::AtLeast(0.95)),
    (Mode::Pipelined, RATE, "java", Goal::None),
    (Mode::Pipelined, CPU, "java", Goal::None),
    (Mode::Concurrent, RATE, "java", Goal::AtLeast(6.0)),
    (Mode::Concurrent, CPU, "java", Goal::AtMost(1.0 / 16.0)),
    (Mode::Ordered, RATE, "java", Goal::AtLeast(15.0)),
    (Mode::Ordered, CPU, "java", Goal::AtMost(1.0 / 40.0)),
    (Mode::Unbatched, RATE, "java", Goal::AtLeast(1.5)),
    (Mode::Unbatched, CPU, "java", Goal::AtMost(0.25)),
    (Mode::Single, RATE, "java", Goal::AtLeast(1.5)),
    (Mode::Single, CPU, "java", Goal::AtMost(0.25)),
];

/// At any size and on any network, rktmq must be no worse than an earlier build of itself.
const AGAINST_BASELINE: [(Column, Goal); 3] =
    [(RATE, Goal::AtLeast(1.0)), (CPU, Goal::None), (P99, Goal::AtMost(1.0))];

const MAX_RSS_MIB: f64 = 20.0;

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

/// The targets that the table has the figures for. Unless it `is_standard`, which means real
/// brokers over plain loopback, the ratios to other clients are only shown.
pub(crate) fn of_table(table: &Table, is_standard: bool) -> Vec<Check> {
    let mut checks = Vec::new();
    for (mode, column, peer, goal) in AGAINST_PEERS {
        if let Some(theirs) = table.get(peer, mode, 128) {
            checks.extend(ratio(
                table,
                theirs,
                column,
                if is_standard { goal } else { Goal::None },
            ));
        }
    }
    let ours = table.rows.iter().filter(|row| row.client == "rktmq" && row.size == 128);
    if let Some(rss) = ours.map(|row| row.rss.median).reduce(f64::max) {
        checks.push(Check::new("128 B: the largest RSS, MiB", rss, Goal::AtMost(MAX_RSS_MIB)));
    }
    for theirs in table.rows.iter().filter(|row| row.kind == Kind::Rktmq && row.client != "rktmq") {
        for (column, goal) in AGAINST_BASELINE {
            checks.extend(ratio(table, theirs, column, goal));
        }
    }
    checks
}

/// rktmq's figure in the same mode and size, divided by theirs.
pub(crate) fn ratio(
    table: &Table,
    theirs: &Row,
    (name, column): Column,
    goal: Goal,
) -> Option<Check> {
    let ours = table.get("rktmq", &theirs.mode, theirs.size)?;
    let what = format!("{}, {}: {name} ÷ {}", ours.mode, size_name(ours.size), theirs.label());
    Some(Check::new(what, column(ours).median / column(theirs).median, goal))
}

pub(crate) fn markdown(checks: &[Check]) -> String {
    let head = ["Figure", "Measured", "Target", "Result"];
    format!("\n### Targets\n\n{}", grid(head, 1, checks.iter().map(Check::cells)))
}
