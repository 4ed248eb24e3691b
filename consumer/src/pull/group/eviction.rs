//! Frees the ordered queues of an rktmq member that has left the group without unlocking them.
//!
//! That a broker no longer lists a member proves nothing, since it may only have lost a connection.
//! So the proof is made of locks:
//!
//! 1. A member renews each queue's lock together with a *guard*, a second lock that is its own. It
//!    reads for [`TRUSTED_FOR`] after the last request that got both, and then cancels its handlers.
//! 2. A survivor takes the guards away and holds them for longer than that. Whether the member is
//!    dead, frozen or cut off, it has now stopped, and it cannot start again without its guards.
//! 3. The survivor unlocks the queues in the member's name, and gives the guards back.
//!
//! Only members that keep rule 1 lock under a name that ends in [`GUARDED_HOLDER`], and a broker frees
//! a lock only for its holder's name. So the locks of Java's members, and of earlier releases, stay.

use std::sync::Arc;
use std::time::Duration;

use rktmq_client::Error;
use rktmq_client::link::Replica;
use rktmq_protocol::consumer::{GUARDED_HOLDER, TopicQueue};
use tokio::sync::watch;
use tokio::time::{Instant, timeout};

use super::lease::TRUSTED_FOR;
use crate::pull::context::Context;

/// The time for the last message that the member delivered, and for clocks that differ in speed.
const MARGIN: Duration = Duration::from_secs(3);
/// Between two attempts.
const PAUSE: Duration = Duration::from_secs(3);
/// An attempt that begins later ends no sooner than the locks run out.
const WORTHWHILE: Duration = Duration::from_secs(40);

/// The eviction of one member from the queues of one topic on one master.
pub(super) struct Eviction {
    pub(super) context: Arc<Context>,
    pub(super) master: Replica,
    pub(super) queues: Vec<TopicQueue>,
    pub(super) member: String,
    /// The name under which it holds the guards. No other eviction has it, even of this survivor.
    pub(super) name: String,
}

impl Eviction {
    /// Gives up if the member is listed again, or if `members` closes.
    pub(super) async fn run(self, mut members: watch::Receiver<Vec<String>>) {
        let began = Instant::now();
        // Another survivor may have the guards, and close before it has finished.
        while !self.attempt(&mut members).await
            && began.elapsed() < WORTHWHILE
            && !self.is_called_off(&mut members, PAUSE).await
        {}
    }

    /// Returns whether there is nothing more to do.
    async fn attempt(&self, members: &mut watch::Receiver<Vec<String>>) -> bool {
        let (link, group) = (self.context.brokers.link(), &self.context.settings.group);
        let has_stopped = self.wait_until_stopped(members).await.unwrap_or(false);
        let holder = self.holder();
        let unlock = || link.unlock(&self.master, group, &holder, self.queues.clone());
        if has_stopped && unlock().await.is_err() {
            // The unlock may yet be carried out, so the member must not get its guards back.
            return true;
        }
        // A guard that stays behind keeps a living member waiting, so this tries twice.
        let give_back = || link.unlock(&self.master, group, &self.name, self.guards());
        if give_back().await.is_err() {
            let _ = give_back().await;
        }
        has_stopped
    }

    async fn is_called_off(
        &self,
        members: &mut watch::Receiver<Vec<String>>,
        within: Duration,
    ) -> bool {
        timeout(within, members.wait_for(|ids| ids.contains(&self.member))).await.is_ok()
    }

    /// Whether it is certain that the member has stopped reading.
    async fn wait_until_stopped(
        &self,
        members: &mut watch::Receiver<Vec<String>>,
    ) -> Result<bool, Error> {
        let (link, group) = (self.context.brokers.link(), &self.context.settings.group);
        link.unlock(&self.master, group, &self.holder(), self.guards()).await?;
        if !self.take_guards().await? || self.is_called_off(members, TRUSTED_FOR + MARGIN).await {
            return Ok(false);
        }
        // A broker that has restarted meanwhile may have given them back to the member.
        self.take_guards().await
    }

    async fn take_guards(&self) -> Result<bool, Error> {
        let (link, group) = (self.context.brokers.link(), &self.context.settings.group);
        let held = link.lock(&self.master, group, &self.name, self.guards()).await?;
        Ok(held.len() == self.queues.len())
    }

    fn guards(&self) -> Vec<TopicQueue> {
        self.queues.iter().map(|queue| queue.guard(&self.member)).collect()
    }

    fn holder(&self) -> String {
        format!("{}{GUARDED_HOLDER}", self.member)
    }
}
