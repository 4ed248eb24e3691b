//! How far behind an outbox is.

use std::time::Duration;

use serde::Serialize;
use sqlx::Result;

use crate::sql::{Dialect, Table};

/// The committed messages that are due, and that no broker has acknowledged.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct Backlog {
    /// How many there are. Timers count once they are due.
    pub messages: u64,
    /// How many of them have [failed](crate::Outbox::failed), and wait for another attempt.
    pub failed: u64,
    /// How long the oldest has waited; zero if there is none.
    pub age: Duration,
    /// Counting stopped at [`MAX_COUNTED`](Self::MAX_COUNTED) rows of one state, so there may be more.
    pub is_capped: bool,
}

impl Backlog {
    /// Keeps the count quick, however long the backlog is.
    pub const MAX_COUNTED: u64 = 250_000;
}

pub(super) async fn backlog<DB: Dialect>(table: &Table<DB>) -> Result<Backlog> {
    let count = |(state, condition): (&str, &str)| {
        format!(
            "SELECT '{state}' AS state, COUNT(*) AS total, <now> - MIN(since_ms) AS age_ms FROM \
             (SELECT since_ms FROM {} WHERE state = '{state}'{condition} \
             ORDER BY due_ms, seq LIMIT {}) AS oldest",
            DB::SYNTAX.by_state,
            Backlog::MAX_COUNTED
        )
    };
    let kinds = [
        ("ready", ""),
        ("held", ""),
        ("failed", " AND body IS NOT NULL"),
        ("timer", " AND due_ms <= <now>"),
    ];
    let sql = format!("{}{}", DB::SYNTAX.by_index, kinds.map(count).join(" UNION ALL "));
    let mut backlog = Backlog::default();
    for row in table.fetch(&sql, &[]).await? {
        let total = row.int("total")? as u64;
        backlog.messages += total;
        backlog.is_capped |= total == Backlog::MAX_COUNTED;
        backlog.age = backlog.age.max(row.duration("age_ms")?);
        if row.text("state")? == "failed" {
            backlog.failed = total;
        }
    }
    Ok(backlog)
}

pub(super) async fn has_active_relay<DB: Dialect>(table: &Table<DB>) -> Result<bool> {
    let holders = table.fetch("SELECT owner FROM <table>_lease WHERE expires_ms > <now>", &[]);
    Ok(!holders.await?.is_empty())
}

/// Keeps the backlog's gauges up to date. Every relay does so, since a gauge that only the active
/// one set would go stale in the others.
#[cfg(feature = "metrics")]
pub(super) async fn report_metrics<DB: Dialect>(table: &Table<DB>) -> std::convert::Infallible {
    let label = [("table", table.name().to_owned())];
    let mut outage = crate::sql::Outage::default();
    loop {
        let backlog = outage.watch("measure the outbox's backlog", backlog(table).await);
        let set = |name: &'static str, figure: fn(Backlog) -> f64| {
            metrics::gauge!(name, &label).set(backlog.map_or(f64::NAN, figure));
        };
        set("rktmq_outbox_backlog_messages", |backlog| backlog.messages as f64);
        set("rktmq_outbox_failed_messages", |backlog| backlog.failed as f64);
        set("rktmq_outbox_backlog_age_seconds", |backlog| backlog.age.as_secs_f64());
        tokio::time::sleep(Duration::from_secs(10)).await;
    }
}

#[cfg(not(feature = "metrics"))]
pub(super) async fn report_metrics<DB: Dialect>(_: &Table<DB>) -> std::convert::Infallible {
    std::future::pending().await
}
