//! The relay's task: waiting for the lease, and working while it has that.

use std::fmt;
use std::sync::Arc;

use rktmq_producer::Producer;
use tokio::sync::{Notify, watch};
use tokio::time::{Instant, sleep};
use tokio_util::sync::{CancellationToken, DropGuard};

use super::dispatch::Dispatcher;
use super::lease::{ATTEMPT_INTERVAL, Lease};
use super::rows::Rows;
use super::{status, upkeep};
use crate::sql::Dialect;

/// Sends an [`Outbox`](crate::Outbox)'s messages, while it holds the outbox's lease. The lease is a
/// row in the database, which only one relay holds at a time.
///
/// It runs until it is closed or dropped, or until it finds its producer closed. It outlasts
/// failures of the database and the brokers, and logs them as warnings.
#[must_use = "a dropped relay stops"]
pub struct Relay {
    stop: CancellationToken,
    _stop_on_drop: DropGuard,
    /// Closed when the task has ended.
    is_active: watch::Receiver<bool>,
}

impl Relay {
    pub(super) async fn start<DB: Dialect>(
        rows: Rows<DB>,
        producer: Producer,
        wake: Arc<Notify>,
    ) -> sqlx::Result<Self> {
        let lease = Lease::open(rows.table.clone(), rows.owner).await?;
        let held_until = lease.acquire().await?;
        let (active, is_active) = watch::channel(held_until.is_some());
        let stop = CancellationToken::new();
        let task = Task { rows: rows.into(), producer, wake, lease, stop: stop.clone(), active };
        tokio::spawn(async move {
            tokio::select! {
                () = task.run(held_until) => {}
                never = status::report_metrics(&task.rows.table) => match never {},
            }
        });
        Ok(Self { _stop_on_drop: stop.clone().drop_guard(), stop, is_active })
    }

    /// Whether this relay is the one that sends.
    pub fn is_active(&self) -> bool {
        *self.is_active.borrow()
    }

    /// Goes on sending what is ready for up to 5 s, waits for the results, and hands the lease on.
    /// What is left stays in the table for the next relay. Close the producer afterwards.
    pub async fn close(&self) {
        self.stop.cancel();
        let mut is_active = self.is_active.clone();
        while is_active.changed().await.is_ok() {}
    }
}

impl fmt::Debug for Relay {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Relay").field("is_active", &self.is_active()).finish_non_exhaustive()
    }
}

struct Task<DB: Dialect> {
    rows: Arc<Rows<DB>>,
    producer: Producer,
    wake: Arc<Notify>,
    lease: Lease<DB>,
    stop: CancellationToken,
    active: watch::Sender<bool>,
}

impl<DB: Dialect> Task<DB> {
    async fn run(&self, mut held_until: Option<Instant>) {
        loop {
            if let Some(until) = held_until {
                self.active.send_replace(true);
                self.work(until).await;
                self.active.send_replace(false);
            }
            if self.stop.run_until_cancelled(sleep(ATTEMPT_INTERVAL)).await.is_none() {
                break;
            }
            held_until = self.lease.acquire().await.unwrap_or_else(|error| {
                tracing::warn!(%error, "cannot ask for the outbox's lease");
                None
            });
        }
        if held_until.is_some() {
            self.lease.release().await;
        }
    }

    /// Returns when the relay is stopped, the lease is lost, or the database fails. Nothing is
    /// remembered from one call to the next: the table alone says what is to be done.
    async fn work(&self, held_until: Instant) {
        let table = self.rows.table.name();
        tracing::info!(table, "this relay is now the active one");
        let mut dispatcher = Dispatcher::new(self.rows.clone(), self.producer.clone());
        tokio::select! {
            biased;
            () = self.lease.keep(held_until) => tracing::warn!(table, "this relay has lost its lease"),
            result = dispatcher.run(&self.wake, &self.stop) => if let Err(error) = result {
                tracing::warn!(table, %error, "cannot use the outbox; the relay starts over");
            },
            never = upkeep::start_timers(&self.rows, &self.wake) => match never {},
            never = upkeep::verify_and_prune(&self.rows, self.producer.client()) => match never {},
        }
        dispatcher.abandon().await;
    }
}
