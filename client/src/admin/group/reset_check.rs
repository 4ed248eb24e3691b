//! Seeing that running members have followed a 5.x broker's reset.
//!
//! The broker tells of a reset once, in its answer to the next pull of the queue. That may be the
//! long poll of a member that has given the queue up or has died, and then the owner never learns
//! of it. So only the owner's own report shows that a reset took effect.

use std::collections::BTreeMap;
use std::time::Duration;

use rktmq_protocol::consumer::TopicQueue;
use rktmq_protocol::operator::QueueInfo;
use tokio::time::{Instant, sleep};

use super::members::running_info;
use super::reset::OffsetMove;
use super::servers::{Server, stored_offset};
use crate::error::Error;
use crate::link::Link;
use crate::link::tasks::concurrently;

/// Clients have a pull held for up to 20 s, and a broker may answer it 5 s late.
const LONGEST_POLL: Duration = Duration::from_secs(30);
const LOOK_INTERVAL: Duration = Duration::from_millis(500);

/// The queues that a member reads, under the user's names.
type Queues = BTreeMap<TopicQueue, QueueInfo>;

/// What the members were reading before a reset.
///
/// A member gets one question at a time, for all topics and brokers. Java's answers on the few
/// threads that also take in its own responses, so several at once can stall and disconnect it.
pub(super) struct Owners<'a> {
    link: &'a Link,
    group: &'a str,
    members: Vec<Owner<'a>>,
}

struct Owner<'a> {
    id: &'a str,
    /// A broker to which it is connected.
    broker: &'a Server,
    before: Queues,
}

impl<'a> Owners<'a> {
    /// `members` has a broker for each client id. One that gives no report is left out.
    pub(super) async fn ask(
        link: &'a Link,
        group: &'a str,
        members: BTreeMap<&'a str, &'a Server>,
    ) -> Self {
        let ask = async |(id, broker)| {
            let before = queues_of(link, broker, group, id).await.ok()?;
            Some(Owner { id, broker, before })
        };
        let answers = concurrently(members.into_iter().map(ask).collect()).await;
        Self { link, group, members: answers.into_iter().flatten().collect() }
    }

    /// Waits until the owners have followed these moves, or every long poll that is held now has
    /// ended. Returns the moves that were not followed, each with its owner's id.
    pub(super) async fn wait(&self, moves: &[OffsetMove]) -> Vec<(&'a str, OffsetMove)> {
        let deadline = Instant::now() + LONGEST_POLL;
        let waits = self.members.iter().map(|owner| self.wait_for(owner, moves, deadline));
        concurrently(waits.collect()).await.into_iter().flatten().collect()
    }

    async fn wait_for(
        &self,
        owner: &Owner<'a>,
        moves: &[OffsetMove],
        deadline: Instant,
    ) -> Vec<(&'a str, OffsetMove)> {
        let Self { link, group, .. } = *self;
        let mut unmoved: Vec<(&OffsetMove, &QueueInfo)> =
            moves.iter().filter_map(|it| Some((it, owner.before.get(&name_of(it))?))).collect();
        unmoved.retain(|(planned, old)| old.commit_offset != planned.to);
        let mut is_last_look = false;
        while !unmoved.is_empty() && !is_last_look {
            sleep(LOOK_INTERVAL).await;
            is_last_look = Instant::now() >= deadline;
            let now = match queues_of(link, owner.broker, group, owner.id).await {
                Ok(now) => now,
                Err(_) if self.has_left(owner).await => Queues::new(),
                Err(_) => continue,
            };
            for (planned, old) in std::mem::take(&mut unmoved) {
                // If it has given the queue up, the next owner starts from the stored offset.
                if let Some(new) = now.get(&name_of(planned))
                    && !has_moved(link, group, planned, old, new).await
                {
                    unmoved.push((planned, old));
                }
            }
        }
        unmoved.into_iter().map(|(planned, _)| (owner.id, planned.clone())).collect()
    }

    async fn has_left(&self, owner: &Owner<'_>) -> bool {
        let list = owner.broker.connections(self.link, self.group).await;
        list.is_ok_and(|list| list.members.iter().all(|member| member.client_id != owner.id))
    }
}

fn name_of(planned: &OffsetMove) -> TopicQueue {
    TopicQueue::new(&planned.topic, &planned.queue)
}

async fn queues_of(link: &Link, broker: &Server, group: &str, id: &str) -> Result<Queues, Error> {
    let all = running_info(link, broker, group, id).await?.queues;
    let mut kept = Queues::new();
    for (queue, state) in all.into_iter().filter(|(_, state)| !state.dropped) {
        kept.insert(TopicQueue { topic: link.namespace().bare(&queue.topic), ..queue }, state);
    }
    Ok(kept)
}

async fn has_moved(
    link: &Link,
    group: &str,
    planned: &OffsetMove,
    old: &QueueInfo,
    new: &QueueInfo,
) -> bool {
    if planned.to > old.commit_offset {
        return new.commit_offset >= planned.to;
    }
    if new.commit_offset < old.commit_offset {
        return true;
    }
    // Between two looks, a member may go back and read all again. Java's then has a new record of
    // the queue, in which both times are new. A lock's renewal or a message changes only one.
    if old.last_lock_timestamp != 0 {
        return new.last_lock_timestamp != old.last_lock_timestamp
            && new.last_consume_timestamp != old.last_consume_timestamp;
    }
    // A member that gives no such time commits only when its position has changed.
    let stored = stored_offset(link, group, &planned.topic, &planned.queue).await;
    stored.is_ok_and(|stored| stored != Some(planned.to))
}
