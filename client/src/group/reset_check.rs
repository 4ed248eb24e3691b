//! Seeing that running members have followed a 5.x broker's reset.
//!
//! The broker tells of a reset once, in its answer to the next pull of the queue. That may be the
//! long poll of a member that has given the queue up or has died, and then the owner never learns
//! of it. So only the owner's own report shows that a reset took effect.

use std::collections::BTreeMap;
use std::time::Duration;

use rktmq_protocol::operator::QueueInfo;
use tokio::time::{Instant, sleep};

use super::members::running_info;
use super::reset::OffsetMove;
use super::servers::{Server, stored_offset};
use crate::error::Error;
use crate::link::Link;
use crate::listing::concurrently;

/// Clients have a pull held for up to 20 s, and a broker may answer it 5 s late.
const LONGEST_POLL: Duration = Duration::from_secs(30);
const LOOK_INTERVAL: Duration = Duration::from_millis(500);

/// Who reads each queue of one topic on one broker, by the queue's number.
#[derive(Default)]
pub(super) struct Owners {
    pub(super) of: BTreeMap<u32, Owner>,
    /// The members that gave no report.
    silent: Vec<String>,
}

pub(super) struct Owner {
    pub(super) id: String,
    state: QueueInfo,
}

pub(super) async fn owners(
    link: &Link,
    master: &Server,
    group: &str,
    topic: &str,
) -> Result<Owners, Error> {
    let members = master.connections(link, group).await?.members;
    let questions = members.iter().map(|it| running_info(link, master, group, &it.client_id));
    let reports = concurrently(questions.collect()).await;
    let topic = link.namespace().wrap(topic);
    let mut owners = Owners::default();
    for (member, report) in members.into_iter().zip(reports) {
        let Ok(report) = report else {
            owners.silent.push(member.client_id);
            continue;
        };
        for (queue, state) in report.queues {
            if queue.topic == topic && queue.broker_name == master.name && !state.dropped {
                owners.of.insert(queue.queue_id, Owner { id: member.client_id.clone(), state });
            }
        }
    }
    Ok(owners)
}

/// Takes each move out of `moves` when its owner has followed, until every long poll that was held
/// at the start has ended. `before` is from before the reset. A queue without a known owner there
/// leaves nothing to wait for.
pub(super) async fn wait(
    link: &Link,
    master: &Server,
    group: &str,
    before: &Owners,
    moves: &mut Vec<OffsetMove>,
) {
    moves.retain(|it| {
        before.of.get(&it.queue.id).is_some_and(|old| old.state.commit_offset != it.to)
    });
    let deadline = Instant::now() + LONGEST_POLL;
    while !moves.is_empty() && Instant::now() < deadline {
        sleep(LOOK_INTERVAL).await;
        let Ok(now) = owners(link, master, group, &moves[0].topic).await else { continue };
        for planned in std::mem::take(moves) {
            let old = &before.of[&planned.queue.id];
            let has_followed = match now.of.get(&planned.queue.id) {
                Some(new) if new.id == old.id => {
                    has_moved(link, group, &planned, &old.state, &new.state).await
                }
                // The next owner starts from the stored offset.
                _ => !now.silent.contains(&old.id),
            };
            if !has_followed {
                moves.push(planned);
            }
        }
    }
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
