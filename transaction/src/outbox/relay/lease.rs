//! The lease that makes one relay the active one.
//!
//! It is a row that expires by the database's clock. A lock would outlive a frozen process, and
//! would not pass through a connection pooler.

use std::hash::{BuildHasher, RandomState};
use std::sync::Arc;
use std::time::Duration;

use sqlx::Result;
use tokio::time::{Instant, sleep, sleep_until};

use super::store::Store;

/// With [`ATTEMPT_INTERVAL`], this is the longest that a takeover waits.
const DURATION: Duration = Duration::from_secs(6);
const RENEWAL_INTERVAL: Duration = Duration::from_secs(2);
const RETRY_PAUSE: Duration = Duration::from_millis(200);
/// How often a waiting relay tries to take the lease.
pub(super) const ATTEMPT_INTERVAL: Duration = Duration::from_secs(1);

pub(super) struct Lease {
    store: Arc<dyn Store>,
    /// New for each term, so that a late statement of an earlier one changes nothing.
    pub(super) owner: i64,
    /// Until when it is certainly ours.
    held_until: Option<Instant>,
}

impl Lease {
    pub(super) fn new(store: Arc<dyn Store>) -> Self {
        Self { store, owner: new_owner(), held_until: None }
    }

    pub(super) fn is_held(&self) -> bool {
        self.held_until.is_some()
    }

    /// Takes the lease, if it is free or still has our last term's owner.
    pub(super) async fn acquire(&mut self) -> Result<()> {
        let (owner, until) = (new_owner(), Instant::now() + DURATION);
        self.held_until = None;
        if self.store.lease(self.owner, owner, DURATION, true).await? {
            self.owner = owner;
            self.held_until = Some(until);
        }
        Ok(())
    }

    /// Renews the lease, and returns as soon as it may be another relay's.
    pub(super) async fn keep(&mut self) {
        while let Some(held_until) = self.held_until {
            let renewal = async {
                sleep_until(held_until - DURATION + RENEWAL_INTERVAL).await;
                let until = Instant::now() + DURATION;
                let is_held = self.store.lease(self.owner, self.owner, DURATION, false).await?;
                Ok::<_, sqlx::Error>(is_held.then_some(until))
            };
            self.held_until = tokio::select! {
                // A process that wakes from a freeze must see the expiry first.
                biased;
                () = sleep_until(held_until) => None,
                renewed = renewal => match renewed {
                    Ok(until) => until,
                    Err(error) => {
                        tracing::debug!(%error, "cannot renew the outbox's lease");
                        sleep(RETRY_PAUSE).await;
                        Some(held_until)
                    }
                },
            };
        }
    }

    /// Lets another relay take over at once.
    pub(super) async fn release(&self) {
        if self.is_held()
            && let Err(error) =
                self.store.lease(self.owner, self.owner, Duration::ZERO, false).await
        {
            tracing::warn!(%error, "cannot release the outbox's lease; it will expire");
        }
    }
}

fn new_owner() -> i64 {
    RandomState::new().hash_one(()) as i64
}
