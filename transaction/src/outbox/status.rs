//! What an operator can learn about an outbox.

use std::time::Duration;

use rktmq_producer::{Message, MessageId};
use sqlx::Result;

use super::entry::{self, COLUMNS, FORMAT};
use crate::sql::{Dialect, Table};

/// The committed messages that are due, and that no broker has acknowledged.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Backlog {
    /// How many there are. Timers count once they are due.
    pub messages: u64,
    /// How many of them have [failed](crate::Outbox::failed), and wait for another attempt.
    pub failed: u64,
    /// How long the oldest has waited; zero if there is none.
    pub age: Duration,
}

/// A message whose last attempt failed. Later messages of its order key wait for it.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct FailedMessage {
    /// The id that [`add`](crate::Outbox::add) returned.
    pub id: MessageId,
    /// The message, unless its row is damaged.
    pub message: Option<Message>,
    /// How many attempts have failed.
    pub failures: u64,
    /// Why the last attempt failed.
    pub error: String,
}

pub(super) async fn backlog<DB: Dialect>(table: &Table<DB>) -> Result<Backlog> {
    let count = |condition: &str| {
        format!(
            "SELECT state, COUNT(*) AS total, <now> - MIN(since_ms) AS age_ms FROM <table> \
             WHERE {condition} GROUP BY state"
        )
    };
    let unsent = count("state IN ('ready', 'failed', 'held') AND body IS NOT NULL");
    let due = count("state = 'timer' AND due_ms <= <now>");
    let mut backlog = Backlog::default();
    for row in table.fetch(&format!("{unsent} UNION ALL {due}"), &[]).await? {
        let total = row.int("total")? as u64;
        backlog.messages += total;
        backlog.age = backlog.age.max(row.duration("age_ms")?);
        if row.text("state")? == "failed" {
            backlog.failed = total;
        }
    }
    Ok(backlog)
}

pub(super) async fn failed<DB: Dialect>(
    table: &Table<DB>,
    limit: u32,
) -> Result<Vec<FailedMessage>> {
    let sql = format!(
        "SELECT {COLUMNS}, properties, body, failures, error FROM <table> \
         WHERE state = 'failed' AND body IS NOT NULL AND format = {FORMAT} \
         ORDER BY since_ms, seq LIMIT {limit}"
    );
    let mut messages = Vec::new();
    for row in table.fetch(&sql, &[]).await? {
        messages.push(FailedMessage {
            id: row.text("id")?.into(),
            message: entry::read(&row).ok(),
            failures: row.int("failures")? as u64,
            error: row.utf8("error")?,
        });
    }
    Ok(messages)
}

/// Keeps the backlog's gauges up to date. Every relay does so, since a gauge that only the active
/// one set would go stale in the others.
#[cfg(feature = "metrics")]
pub(super) async fn report_metrics<DB: Dialect>(table: &Table<DB>) -> std::convert::Infallible {
    let label = [("table", table.name().to_owned())];
    loop {
        match backlog(table).await {
            Ok(Backlog { messages, failed, age }) => {
                metrics::gauge!("rktmq_outbox_backlog_messages", &label).set(messages as f64);
                metrics::gauge!("rktmq_outbox_failed_messages", &label).set(failed as f64);
                metrics::gauge!("rktmq_outbox_backlog_age_seconds", &label).set(age);
            }
            Err(error) => tracing::warn!(%error, "cannot measure the outbox's backlog"),
        }
        tokio::time::sleep(Duration::from_secs(10)).await;
    }
}

#[cfg(not(feature = "metrics"))]
pub(super) async fn report_metrics<DB: Dialect>(_: &Table<DB>) -> std::convert::Infallible {
    std::future::pending().await
}
