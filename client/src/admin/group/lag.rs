//! How far a group is behind.

use std::collections::BTreeMap;
use std::ops::Range;
use std::time::{Duration, SystemTime};

use rktmq_protocol::consumer::TopicQueue;
use rktmq_protocol::pop::Store;
use rktmq_protocol::{Queue, StoredMessage};
use serde::Serialize;

use super::members::GroupMember;
use super::pop_retries;
use super::servers::{Servers, stored_offset};
use crate::admin::listing::Listing;
use crate::admin::read::Reader;
use crate::error::{Error, ErrorKind};

/// A group's progress in one queue.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct QueueLag {
    /// The topic.
    pub topic: String,
    /// The queue.
    pub queue: Queue,
    /// The offset of the first message that the group has not finished, or `None` if the group has
    /// stored no offset.
    pub offset: Option<i64>,
    /// The offsets that the queue holds. If they start after `offset`, unread messages have expired.
    pub held: Range<i64>,
    /// How many messages lie at or after `offset`, whether or not the group's filter wants them. If
    /// the offset [is beyond the end](Self::is_beyond_end), this is all that the queue holds.
    pub lag: i64,
    /// When the oldest of those was stored. This is also `None` if that message cannot be read, as
    /// by an account that may not pull as the group `TOOLS_CONSUMER`.
    pub oldest_waiting: Option<SystemTime>,
    /// That message's id.
    pub oldest_id: Option<String>,
    /// The ids of the members that say they read the queue. There should be exactly one, unless
    /// they pop. This is `None` if no member says so and some members could not be asked, as behind
    /// the proxy.
    pub owners: Option<Vec<String>>,
    /// Whether members pop from the queue, which any number of them may do.
    pub is_popped: bool,
}

impl QueueLag {
    /// How many messages of the `lag` have expired, so that the group will never get them.
    pub fn expired(&self) -> i64 {
        self.offset.map_or(0, |offset| (self.held.start - offset).max(0))
    }

    /// How many messages of the `lag` the group can still get.
    pub fn waiting(&self) -> i64 {
        self.lag - self.expired()
    }

    /// Whether the group's offset is one that the queue has not reached. It then belongs to an
    /// earlier topic of this name or to messages that a crash cut off, and says nothing of what
    /// the group has read.
    pub fn is_beyond_end(&self) -> bool {
        self.offset.is_some_and(|offset| offset > self.held.end)
    }
}

pub(super) fn beyond_end(group: &str, topic: &str, broker: &str) -> Error {
    let text = format!(
        "group {group} has an offset beyond the end of a queue of {topic} on {broker}, so it may \
         skip messages; reset it to the earliest message or to a time"
    );
    Error::new(ErrorKind::Server, text)
}

pub(crate) async fn lag(
    servers: &Servers<'_>,
    topic: Option<&str>,
    members: &[GroupMember],
) -> Result<Listing<QueueLag>, Error> {
    servers.refuse_broadcasting()?;
    let mut listing: Listing<QueueLag> = Listing::default();
    let queues = listing.absorb(queues_of(servers, topic).await?);
    let popped = popped_offsets(servers, members).await;
    let questions = queues.iter().map(|(topic, queue)| {
        let popped = popped.get(&TopicQueue::new(&servers.link.namespace().wrap(topic), queue));
        of_queue(servers, topic, queue, members, popped.copied())
    });
    listing.items = listing.absorb(Listing::gather(questions.collect()).await);
    Ok(listing)
}

/// How far each queue has been popped without an order. A broker that keeps its leases in RocksDB
/// stores the offset of the last pop's first message.
async fn popped_offsets(
    servers: &Servers<'_>,
    members: &[GroupMember],
) -> BTreeMap<TopicQueue, i64> {
    if !members.iter().any(GroupMember::pops_unordered) {
        return BTreeMap::new();
    }
    let queues = servers.progress().await.items.into_iter().flat_map(|progress| progress.queues);
    queues.map(|(queue, offsets)| (queue, offsets.pull_offset)).collect()
}

/// The queues of `topic`, or else of all the group's topics, with those that hold their popped retries.
pub(super) async fn queues_of(
    servers: &Servers<'_>,
    topic: Option<&str>,
) -> Result<Listing<(String, Queue)>, Error> {
    let mut listing: Listing<(String, Queue)> = Listing::default();
    let topics: Vec<String> = match topic {
        Some(topic) => vec![topic.into()],
        None => listing.absorb(servers.topics().await?),
    };
    let is_found_later =
        |name: &String| topic.is_none() && Store::retried_topic(servers.group, name).is_some();
    for name in topics.into_iter().filter(|name| !is_found_later(name)) {
        match Reader(servers.link).readable_queues(&name).await {
            Ok(queues) => {
                let queues = listing.absorb(queues);
                listing.items.extend(queues.into_iter().map(|queue| (name.clone(), queue)));
            }
            Err(error) if topic.is_some() => return Err(error),
            // It was deleted, or it is a retry topic that has had no message yet.
            Err(error) if error.kind() == ErrorKind::TopicNotFound => {}
            Err(error) => listing.fail(error),
        }
    }
    let retries = pop_retries::beside(servers, &listing.items).await;
    let retries = listing.absorb(retries);
    listing.items.extend(retries);
    Ok(listing)
}

async fn of_queue(
    servers: &Servers<'_>,
    topic: &str,
    queue: &Queue,
    members: &[GroupMember],
    popped: Option<i64>,
) -> Result<QueueLag, Error> {
    let reader = Reader(servers.link);
    let context = |error: Error| error.context(format_args!("cannot ask {}", queue.broker));
    // In this order, so that a busy group's offset is never past the end.
    let offset = stored_offset(servers.link, servers.group, topic, queue).await.map_err(context)?;
    let offset = offset.map(|stored| stored.max(popped.unwrap_or(0)));
    let held = reader.bounds(topic, queue).await.map_err(context)?;
    let next = offset.filter(|offset| *offset <= held.end).unwrap_or(held.start);
    let oldest = match next.max(held.start) {
        oldest if oldest < held.end => message_at(reader, topic, queue, oldest).await,
        _ => None,
    };

    let pops = |member: &GroupMember| member.pops(servers, topic, queue);
    let owners = members.iter().filter(|it| it.owned(topic, queue).is_some() || pops(it));
    let owners: Vec<String> = owners.map(|member| member.id.clone()).collect();
    let tells = |member: &GroupMember| member.report.as_ref().is_ok_and(|it| !it.hides_queues);
    let is_known = !owners.is_empty() || servers.knows_all_members() && members.iter().all(tells);
    Ok(QueueLag {
        topic: topic.into(),
        queue: queue.clone(),
        offset,
        lag: (held.end - next).max(0),
        held,
        oldest_waiting: oldest.as_ref().and_then(store_time),
        oldest_id: oldest.map(|message| message.id().into()),
        owners: is_known.then_some(owners),
        is_popped: members.iter().any(pops),
    })
}

/// The first message at or after `offset`.
///
/// This pulls as the tools' group, even for an account that may not: a pull under the group's own
/// name would take a waiting reset away from the queue's owner.
async fn message_at(
    reader: Reader<'_>,
    topic: &str,
    queue: &Queue,
    offset: i64,
) -> Option<StoredMessage> {
    let (_, mut records) = reader.records(topic, queue, offset, 1).await.ok()?;
    records.next()?.map_or_else(|damaged| damaged.salvaged.map(|it| *it), Some)
}

fn store_time(message: &StoredMessage) -> Option<SystemTime> {
    let since_epoch = Duration::from_millis(message.store_timestamp.max(0) as u64);
    SystemTime::UNIX_EPOCH.checked_add(since_epoch)
}
