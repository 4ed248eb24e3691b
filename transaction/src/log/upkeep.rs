//! Verification, recovery and pruning. Every process of a group runs all three.

use std::collections::{HashMap, HashSet};
use std::error::Error;
use std::sync::Arc;

use futures_util::stream::{self, StreamExt};
use rktmq_producer::{ErrorKind, SendError};
use tokio::sync::Mutex;
use tokio::time::sleep;

use super::LogError;
use super::commit::{Committer, check_provable};
use super::rows::{OverdueRow, Rows, SentRow};
use crate::sql::{Dialect, Expected, PAGE, Proof, Verifier};
use crate::{TransactionProducer, lock};

/// How many messages are sent again at once.
const RESENDS: usize = 4;
/// Ends a round of recovery that would otherwise meet its own messages again.
const MAX_RESENDS: u64 = 10_000;

/// What one round of [upkeep](crate::LoggedProducer::upkeep) did.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Upkeep {
    /// How many rows were marked as delivered.
    pub delivered: u64,
    /// How many committed messages were sent again.
    pub resent: u64,
    /// How many committed messages could not be sent again. They are logged, and tried again later.
    pub failed: u64,
    /// How many delivered rows and fences were deleted.
    pub pruned: u64,
}

pub(super) struct Maintenance<DB: Dialect> {
    pub(super) producer: TransactionProducer,
    pub(super) committer: Arc<Committer<DB>>,
    /// Held for a round.
    pub(super) verifier: Mutex<Verifier>,
}

impl<DB: Dialect> Maintenance<DB> {
    pub(super) fn rows(&self) -> &Rows<DB> {
        &self.committer.rows
    }

    pub(super) async fn run(self: Arc<Self>) {
        let rounds = async {
            loop {
                if let Err(error) = self.round().await {
                    tracing::warn!(%error, "cannot keep up the transaction log");
                }
                sleep(self.rows().log.upkeep_interval).await;
            }
        };
        tokio::join!(rounds, self.committer.keep_writing_places());
    }

    pub(super) async fn round(&self) -> Result<Upkeep, LogError> {
        let mut verifier = self.verifier.lock().await;
        self.committer.write_places().await;
        let mut done = Upkeep::default();
        let result = async {
            self.verify(&mut verifier, &mut done).await?;
            self.recover(&mut done).await?;
            self.committer.write_places().await;
            done.pruned = self.rows().prune().await?;
            Ok(())
        };
        result.await.map(|()| done).map_err(|cause| self.rows().error(cause))
    }

    /// Looks for the messages that brokers were told to deliver. Recovery gets those that are lost.
    async fn verify(&self, verifier: &mut Verifier, done: &mut Upkeep) -> sqlx::Result<()> {
        verifier.begin_round();
        let mut confirmed_topics: HashMap<String, bool> = HashMap::new();
        let mut previous: Option<SentRow> = None;
        loop {
            let mut page = self.rows().sent(previous.as_ref()).await?;
            let messages: Vec<&Expected> = page.iter().map(|row| &row.message).collect();
            let mut delivered: Vec<&str> = Vec::new();
            for (row, proof) in page.iter().zip(verifier.verify(&messages).await) {
                let Expected { id, topic, .. } = &row.message;
                if matches!(proof, Proof::Unreadable) && !confirmed_topics.contains_key(topic) {
                    tracing::warn!(
                        topic,
                        "cannot verify deliveries; let the account read the topic"
                    );
                    // A broker's confirmation is then the best proof there is. The proxy's is none.
                    let is_confirmed = check_provable(&self.producer.inner.sender, topic).await;
                    confirmed_topics.insert(topic.clone(), is_confirmed.is_ok());
                }
                match proof {
                    Proof::Found => delivered.push(id),
                    Proof::Unreadable if confirmed_topics[topic] => delivered.push(id),
                    Proof::Lost | Proof::BeyondEnd | Proof::GivenUp | Proof::Unreadable => {
                        tracing::warn!(id, "a committed message was not found on its broker");
                        self.rows().mark_lost(row).await?;
                    }
                    Proof::Unknown(error) => tracing::debug!(id, %error, "cannot verify it yet"),
                }
            }
            done.delivered += self.rows().mark_delivered(&delivered).await?;
            if page.len() < Rows::<DB>::SENT_PAGE {
                return Ok(());
            }
            previous = page.pop();
        }
    }

    /// A destination that fails is left out for the rest of the round, and the others go on.
    async fn recover(&self, done: &mut Upkeep) -> sqlx::Result<()> {
        let failed = std::sync::Mutex::new(HashSet::new());
        let mut previous: Option<OverdueRow> = None;
        loop {
            let mut page = self.rows().overdue(previous.as_ref()).await?;
            // Through the proxy, each new half message would only add to the checks.
            let checks = &self.producer.inner.checks;
            if !page.is_empty() && checks.overflowed_within(self.rows().log.recover_after) {
                tracing::warn!("recovery waits while checks are dropped; raise check_backlog");
                return Ok(());
            }
            let resend = async |row: &OverdueRow| {
                if lock(&failed).contains(&row.destination) {
                    return Some(false);
                }
                let error = match self.resend(&row.id).await {
                    Ok(is_resent) => return Some(is_resent),
                    Err(error) => error,
                };
                tracing::warn!(id = row.id, %error, "cannot send a committed message again");
                if !is_its_own_fault(&*error) {
                    lock(&failed).insert(row.destination.clone());
                }
                None
            };
            let resends: Vec<_> = page.iter().map(resend).collect();
            let results: Vec<Option<bool>> =
                stream::iter(resends).buffer_unordered(RESENDS).collect().await;
            for result in results {
                done.resent += u64::from(result == Some(true));
                done.failed += u64::from(result.is_none());
            }
            if page.len() < PAGE || done.resent + done.failed >= MAX_RESENDS {
                return Ok(());
            }
            previous = page.pop();
        }
    }

    /// As a half message, since a transaction topic behind the proxy takes no other kind.
    /// False if another process got there first.
    async fn resend(&self, id: &str) -> Result<bool, Box<dyn Error + Send + Sync>> {
        let Some(message) = self.rows().claim(id).await? else { return Ok(false) };
        tracing::trace!(id, "claimed the row");
        check_provable(&self.producer.inner.sender, message.topic()).await?;
        // Not `begin`, which refuses the flag that a row of an earlier release may have.
        let half = self.producer.send_half(message).await?;
        tracing::trace!(id, "stored a new half message");
        self.rows().set_broker(id, &half.receipt().queue().broker).await?;
        self.committer.commit(half).await?;
        tracing::info!(id, "sent a committed message again");
        Ok(true)
    }
}

fn is_its_own_fault(error: &(dyn Error + 'static)) -> bool {
    let kind = error.downcast_ref::<SendError>().map(SendError::kind);
    matches!(kind, Some(ErrorKind::Invalid | ErrorKind::Illegal | ErrorKind::Intercepted))
}
