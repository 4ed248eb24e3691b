//! Recovery and pruning. Every process of a group runs both.

use std::error::Error;
use std::sync::Arc;

use futures_util::stream::{self, StreamExt};
use tokio::sync::Mutex;
use tokio::time::sleep;

use super::answer::check_provable;
use super::table::{COMMITTED, DELIVERED, FENCED, Rows};
use super::{Dialect, LogError};
use crate::{Settlement, TransactionProducer};

/// How many messages are sent again at once. Each may take one of the pool's connections.
const RESENDS: usize = 4;
/// Ends a round of recovery that would otherwise meet its own messages again.
const MAX_PAGES: usize = 100;

/// What one round of [upkeep](crate::LoggedProducer::upkeep) did.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Upkeep {
    /// How many committed messages were sent again.
    pub resent: u64,
    /// How many could not be. They are logged, and tried again later.
    pub failed: u64,
    /// How many delivered rows and fences were deleted.
    pub pruned: u64,
}

pub(super) struct Keeper<DB: Dialect> {
    pub(super) producer: TransactionProducer,
    pub(super) rows: Arc<Rows<DB>>,
    /// Held for a round.
    pub(super) turn: Mutex<()>,
}

impl<DB: Dialect> Keeper<DB> {
    pub(super) async fn run(self: Arc<Self>) {
        loop {
            if let Err(error) = self.round().await {
                tracing::warn!(%error, "cannot keep up the transaction log");
            }
            sleep(self.rows.log.upkeep_interval).await;
        }
    }

    pub(super) async fn round(&self) -> Result<Upkeep, LogError> {
        let _turn = self.turn.lock().await;
        let mut done = Upkeep::default();
        let result = async {
            self.recover(&mut done).await?;
            self.prune(&mut done).await
        };
        result.await.map(|()| done).map_err(|cause| self.rows.error(cause))
    }

    async fn recover(&self, done: &mut Upkeep) -> sqlx::Result<()> {
        for _ in 0..MAX_PAGES {
            let ids = self.rows.older_than(COMMITTED, self.rows.log.recover_after).await?;
            // Through the proxy, each new half message would only add to the checks.
            let checks = &self.producer.inner.checks;
            if !ids.is_empty() && checks.overflowed_within(self.rows.log.recover_after) {
                tracing::warn!("recovery waits while checks are dropped; raise check_backlog");
                break;
            }
            let is_last = ids.len() < Rows::<DB>::PAGE;
            let resend = |id: String| async move { (self.resend(&id).await, id) };
            let mut resends = stream::iter(ids).map(resend).buffer_unordered(RESENDS);
            while let Some((result, id)) = resends.next().await {
                match result {
                    Ok(resent) => done.resent += u64::from(resent),
                    Err(error) => {
                        tracing::warn!(id, %error, "cannot send a committed message again");
                        done.failed += 1;
                    }
                }
            }
            if is_last || done.failed > 0 {
                break;
            }
        }
        Ok(())
    }

    /// As a half message, since a transaction topic behind the proxy takes no other kind.
    /// False if another process got there first.
    async fn resend(&self, id: &str) -> Result<bool, Box<dyn Error + Send + Sync>> {
        let Some(message) = self.rows.claim(id).await? else { return Ok(false) };
        tracing::trace!(id, "claimed the row");
        check_provable(&self.producer.inner.ender, message.topic()).await?;
        let transaction = self.producer.begin(message).await?;
        tracing::trace!(id, "stored a new half message");
        if transaction.commit().await? == Settlement::Confirmed {
            self.rows.settle(id).await;
        }
        tracing::info!(id, "sent a committed message again");
        Ok(true)
    }

    async fn prune(&self, done: &mut Upkeep) -> sqlx::Result<()> {
        for state in [DELIVERED, FENCED] {
            for _ in 0..10 * MAX_PAGES {
                let ids = self.rows.older_than(state, self.rows.log.retention).await?;
                done.pruned += self.rows.delete(&ids).await?;
                if ids.len() < Rows::<DB>::PAGE {
                    break;
                }
            }
        }
        Ok(())
    }
}
