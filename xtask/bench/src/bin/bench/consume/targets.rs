//! What rktmq's consumer aims for.

use bench::read_job::ReadMode;

use super::SMALL;
use crate::programs::Kind;
use crate::table::Table;
use crate::targets::{CPU, Check, Column, Goal, P99, RATE, ratio};

/// rktmq's figure as a ratio to another client's, at 128 B.
const AGAINST_PEERS: [(ReadMode, Column, &str, Goal); 12] = [
    (ReadMode::Drain, RATE, "java-tuned", Goal::AtLeast(2.0)),
    (ReadMode::Drain, CPU, "java-tuned", Goal::AtMost(0.25)),
    (ReadMode::Drain, RATE, "replay", Goal::None),
    (ReadMode::DrainOneQueue, RATE, "java-tuned", Goal::AtLeast(4.0)),
    (ReadMode::DrainByKey, RATE, "java", Goal::AtLeast(10.0)),
    (ReadMode::Tail, P99, "java", Goal::AtMost(1.0)),
    (ReadMode::Tail, P99, "java-tuned", Goal::None),
    (ReadMode::Pop, RATE, "java-tuned", Goal::AtLeast(4.0)),
    (ReadMode::Pop, CPU, "java-tuned", Goal::AtMost(0.125)),
    (ReadMode::Pop, RATE, "replay", Goal::AtLeast(0.8)),
    (ReadMode::PopFar, RATE, "java-tuned", Goal::None),
    (ReadMode::PopLone, P99, "java-tuned", Goal::None),
];

/// A drain may fill the consumer's default budget of 32 MiB, and have as much again for the rest of the
/// process. A member that pops takes little ahead.
const MAX_RSS_MIB: [(ReadMode, f64); 2] = [(ReadMode::Drain, 64.0), (ReadMode::Pop, 32.0)];

/// The targets that the table has the figures for.
pub(crate) fn checks(table: &Table) -> Vec<Check> {
    let mut checks = Vec::new();
    for (mode, column, peer, goal) in AGAINST_PEERS {
        if let Some(theirs) = table.get(peer, mode, SMALL) {
            checks.extend(ratio(table, theirs, column, goal));
        }
    }
    for (mode, most) in MAX_RSS_MIB {
        if let Some(ours) = table.get("rktmq", mode, SMALL) {
            checks.push(Check::new(
                format!("{mode}, 128 B: RSS, MiB"),
                ours.rss.median,
                Goal::AtMost(most),
            ));
        }
    }
    for theirs in &table.rows {
        if theirs.size != SMALL && !matches!(theirs.kind, Kind::Rktmq | Kind::Replay) {
            checks.extend(ratio(table, theirs, RATE, Goal::AtLeast(2.0)));
        }
    }
    checks
}
