//! The relay: it waits for the lease, and sends rows for as long as it has that, which is a *term*.
//!
//! | File | Job |
//! |---|---|
//! | `dispatch`, `cursor`, `poll` | Which rows are read next |
//! | `lanes`, `lane`, `topic` | Which destination takes a row, and which rows stay in the table |
//! | `flight`, `tail` | Sending one batch, without passing a message that a broker has lost |
//! | `notes`, `upkeep` | Writing results; timers and the proof of delivery |
//! | `store`, `rows`, `changes` | The database |
//!
//! Three rules keep the order of a key, each stated in its file: `cursor` gives rows out in the order
//! of their commits, a `lane` takes none past an unsent one, and its `tail` sends none past a lost one.
//!
//! The lease only avoids duplicates. A relay that has lost it can send nothing out of order, and
//! its statements change nothing. Nothing is remembered from one term to the next.

mod changes;
mod cursor;
mod dispatch;
mod flight;
mod lane;
mod lanes;
mod lease;
mod notes;
mod poll;
mod rows;
#[cfg(test)]
mod simulation;
mod store;
mod tail;
mod topic;
mod upkeep;

use std::convert::Infallible;
use std::fmt;
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

use rktmq_producer::{Interception, Producer};
use tokio::sync::{mpsc, watch};
use tokio::time::sleep;
use tokio_util::sync::{CancellationToken, DropGuard};

use self::dispatch::Dispatcher;
use self::lease::{ATTEMPT_INTERVAL, Lease};
use self::rows::Rows;
use self::store::{Change, Store};
use super::status;
use super::wake::Wake;
use crate::sql::{Dialect, Outage, Table};

/// One for the dispatcher, and two for the upkeep. The lease and the listener have their own.
const CONNECTIONS: u32 = 3;

#[derive(Clone, Copy)]
pub(super) struct Settings {
    pub(super) verify_after: Duration,
    pub(super) retention: Duration,
}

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
        table: &Table<DB>,
        settings: Settings,
        producer: &Producer,
        wake: Arc<Wake>,
    ) -> sqlx::Result<Self> {
        let rows = Rows { table: table.apart(CONNECTIONS), lease: table.apart(1) };
        rows.open_lease().await?;
        let table = rows.table.clone();
        let woken = wake.clone();
        let beside = async move |is_active| {
            tokio::select! {
                never = status::report_metrics(&table) => never,
                never = listen(&table, &woken, is_active) => never,
            }
        };
        Self::spawn(Arc::new(rows), settings, producer.clone(), wake, beside).await
    }

    /// `beside` runs for as long as the relay does, and is told when that is active.
    async fn spawn<F: Future<Output = Infallible> + Send + 'static>(
        store: Arc<dyn Store>,
        settings: Settings,
        producer: Producer,
        wake: Arc<Wake>,
        beside: impl FnOnce(watch::Receiver<bool>) -> F,
    ) -> sqlx::Result<Self> {
        let mut lease = Lease::new(store.clone());
        lease.acquire().await?;
        let (active, is_active) = watch::channel(lease.is_held());
        let stop = CancellationToken::new();
        let beside = beside(is_active.clone());
        let task = Task { store, settings, producer, wake, stop: stop.clone(), active };
        tokio::spawn(async move {
            tokio::select! {
                () = task.run(lease) => {}
                never = beside => match never {},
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

/// Passes other processes' notices on, while this relay is the active one.
async fn listen<DB: Dialect>(
    table: &Table<DB>,
    wake: &Wake,
    mut is_active: watch::Receiver<bool>,
) -> Infallible {
    while is_active.wait_for(|&is_active| is_active).await.is_ok() {
        let table = table.apart(1);
        let listening = async {
            while let Err(error) =
                async { DB::listen(table.pool()?, table.local_name(), &wake.relay).await }.await
            {
                tracing::debug!(%error, "cannot listen for commits, so the relay only polls");
                sleep(ATTEMPT_INTERVAL).await;
            }
            std::future::pending::<()>().await;
        };
        tokio::select! {
            () = listening => {}
            _ = is_active.wait_for(|&is_active| !is_active) => {}
        }
    }
    std::future::pending().await
}

struct Task {
    store: Arc<dyn Store>,
    settings: Settings,
    producer: Producer,
    wake: Arc<Wake>,
    stop: CancellationToken,
    active: watch::Sender<bool>,
}

impl Task {
    async fn run(&self, mut lease: Lease) {
        let mut outage = Outage::default();
        loop {
            if lease.is_held() {
                self.active.send_replace(true);
                self.wake.active_relays.fetch_add(1, SeqCst);
                self.serve_term(&mut lease).await;
                self.wake.active_relays.fetch_sub(1, SeqCst);
                self.active.send_replace(false);
            }
            if self.stop.run_until_cancelled(sleep(ATTEMPT_INTERVAL)).await.is_none() {
                return lease.release().await;
            }
            outage.watch("ask for the outbox's lease", lease.acquire().await);
        }
    }

    /// Returns when the relay is stopped or the lease is lost.
    async fn serve_term(&self, lease: &mut Lease) {
        let Ok(producer) = self.producer.twin() else { return };
        tracing::info!("this relay is now the active one");
        let term = Arc::new(Term {
            store: self.store.clone(),
            owner: lease.owner,
            settings: self.settings,
            interception: producer.interception(),
            producer,
            users_producer: self.producer.clone(),
        });
        tokio::select! {
            biased;
            () = lease.keep() => tracing::warn!("this relay has lost its lease"),
            () = self.work(&term) => {}
        }
        // What is still on its way stays in the table, and is sent again.
        let _ = term.producer.close_within(Duration::ZERO).await;
    }

    async fn work(&self, term: &Arc<Term>) {
        let mut outage = Outage::default();
        let dispatcher = loop {
            match outage.watch("read the outbox", Dispatcher::start(term.clone()).await) {
                Some(dispatcher) => break dispatcher,
                None if self.stop.is_cancelled() => return,
                None => sleep(ATTEMPT_INTERVAL).await,
            }
        };
        let (passed, numbers) = mpsc::channel(1);
        tokio::select! {
            biased;
            never = upkeep::start_timers(term, &passed) => match never {},
            never = upkeep::verify(term, &passed) => match never {},
            never = upkeep::sweep(term, &passed) => match never {},
            () = dispatcher.run(&self.wake.relay, numbers, &self.stop) => {}
        }
    }
}

/// What all work of one term shares.
struct Term {
    store: Arc<dyn Store>,
    owner: i64,
    settings: Settings,
    /// The relay's own, so that neither it nor the user's waits for the other, or reports for it.
    producer: Producer,
    interception: Interception,
    users_producer: Producer,
}

impl Term {
    fn is_producer_closed(&self) -> bool {
        self.users_producer.is_closed() || self.producer.client().link().check_open().is_err()
    }

    async fn change(&self, change: Change<'_>) -> sqlx::Result<()> {
        self.store.change(self.owner, change).await
    }

    /// Makes a change for so many messages that were not found.
    async fn mark_lost(&self, change: Change<'_>, count: usize) -> sqlx::Result<()> {
        let fate = match change {
            Change::Parked(_) => "wait for `rktmq outbox retry` or `discard`",
            _ => "are sent again",
        };
        self.change(change).await?;
        if count > 0 {
            tracing::warn!(count, "messages were not found on their broker, and {fate}");
        }
        Ok(())
    }
}
