//! The lease that makes one relay the active one.
//!
//! It is a row that expires by the database's clock. A lock would outlive a frozen process, and
//! would not pass through a connection pooler.

use std::time::Duration;

use sqlx::Result;
use tokio::time::{Instant, sleep, sleep_until};

use crate::sql::{Dialect, Table, millis};

/// With [`ATTEMPT_INTERVAL`], this is the longest that a takeover waits.
const DURATION: Duration = Duration::from_secs(6);
const RENEWAL_INTERVAL: Duration = Duration::from_secs(2);
/// How often a waiting relay tries to take the lease.
pub(super) const ATTEMPT_INTERVAL: Duration = Duration::from_secs(1);

pub(super) struct Lease<DB: Dialect> {
    table: Table<DB>,
    owner: i64,
}

impl<DB: Dialect> Lease<DB> {
    /// Adds the lease's one row, unless it is there.
    pub(super) async fn open(table: Table<DB>, owner: i64) -> Result<Self> {
        let (insert, unless_taken) = DB::SYNTAX.insert_if_new;
        let sql = format!(
            "{insert} <table>_lease (id, owner, expires_ms) VALUES (1, 0, 0){unless_taken}"
        );
        table.execute(&sql, &[]).await?;
        Ok(Self { table, owner })
    }

    /// Takes the lease if it is free, and returns the time until which it is certainly held.
    pub(super) async fn acquire(&self) -> Result<Option<Instant>> {
        // An expiry far ahead means that the database's clock was set back.
        let (owner, too_far) = (self.owner, 2 * millis(DURATION));
        self.extend(&format!(
            "owner = {owner} OR expires_ms < <now> OR expires_ms > <now> + {too_far}"
        ))
        .await
    }

    /// Renews the lease, and returns as soon as it may be another relay's.
    pub(super) async fn keep(&self, mut held_until: Instant) {
        loop {
            let renewal = async {
                sleep(RENEWAL_INTERVAL).await;
                self.extend(&format!("owner = {}", self.owner)).await
            };
            tokio::select! {
                // A process that wakes from a freeze must see the expiry first.
                biased;
                () = sleep_until(held_until) => return,
                renewed = renewal => match renewed {
                    Ok(Some(until)) => held_until = until,
                    Ok(None) => return,
                    Err(error) => tracing::warn!(%error, "cannot renew the outbox's lease"),
                },
            }
        }
    }

    /// Lets another relay take over at once.
    pub(super) async fn release(&self) {
        let sql = format!("UPDATE <table>_lease SET expires_ms = 0 WHERE owner = {}", self.owner);
        if let Err(error) = self.table.execute(&sql, &[]).await {
            tracing::warn!(%error, "cannot release the outbox's lease; it will expire");
        }
    }

    async fn extend(&self, condition: &str) -> Result<Option<Instant>> {
        let until = Instant::now() + DURATION;
        let sql = format!(
            "UPDATE <table>_lease SET owner = {}, expires_ms = <now> + {} WHERE {condition}",
            self.owner,
            millis(DURATION)
        );
        Ok((self.table.execute(&sql, &[]).await? > 0).then_some(until))
    }
}
