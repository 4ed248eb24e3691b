//! How far a group is behind.

use std::ops::Range;
use std::time::{Duration, SystemTime};

use rktmq_protocol::Queue;
use rktmq_protocol::heartbeat::ConsumeType;

use super::members::GroupMember;
use super::servers::{Servers, stored_offset};
use crate::error::{Error, ErrorKind};
use crate::listing::Listing;
use crate::read::Reader;

/// A group's progress in one queue.
#[derive(Clone, Debug, PartialEq, Eq)]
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
    /// How many messages lie at or after `offset`, whether or not the group's filter wants them.
    pub lag: i64,
    /// When the oldest of those was stored.
    pub oldest_waiting: Option<SystemTime>,
    /// The ids of the members that say they read the queue. There should be exactly one. This is
    /// `None` if no member says so and some members could not be asked, as behind the proxy.
    pub owners: Option<Vec<String>>,
}

pub(crate) async fn lag(
    servers: &Servers<'_>,
    topic: Option<&str>,
    members: &[GroupMember],
) -> Result<Listing<QueueLag>, Error> {
    let mut listing: Listing<QueueLag> = Listing::default();
    let queues = listing.absorb(queues_of(servers, topic).await?);
    let questions = queues.iter().map(|(topic, queue)| of_queue(servers, topic, queue, members));
    listing.items = listing.absorb(Listing::gather(questions.collect()).await);
    Ok(listing)
}

/// The queues of `topic`, or else of all the group's topics.
pub(super) async fn queues_of(
    servers: &Servers<'_>,
    topic: Option<&str>,
) -> Result<Listing<(String, Queue)>, Error> {
    let mut listing: Listing<(String, Queue)> = Listing::default();
    let topics: Vec<String> = match topic {
        Some(topic) => vec![topic.into()],
        None => listing.absorb(servers.topics().await?),
    };
    for name in topics {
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
    Ok(listing)
}

async fn of_queue(
    servers: &Servers<'_>,
    topic: &str,
    queue: &Queue,
    members: &[GroupMember],
) -> Result<QueueLag, Error> {
    let reader = Reader(servers.link);
    let context = |error: Error| error.context(format_args!("cannot ask {}", queue.broker));
    // In this order, so that a busy group's offset is never past the end.
    let offset = stored_offset(servers.link, servers.group, topic, queue).await.map_err(context)?;
    let held = reader.bounds(topic, queue).await.map_err(context)?;
    let next: i64 = offset.unwrap_or(held.start);

    let mut oldest_waiting: Option<SystemTime> = None;
    if next < held.end {
        let (_, mut records) =
            reader.records(topic, queue, next.max(held.start), 1).await.map_err(context)?;
        let oldest = records.next().and_then(|record| match record {
            Ok(message) => Some(message),
            Err(damaged) => damaged.salvaged.map(|message| *message),
        });
        let since_epoch = oldest.map(|it| Duration::from_millis(it.store_timestamp.max(0) as u64));
        oldest_waiting = since_epoch.and_then(|since| SystemTime::UNIX_EPOCH.checked_add(since));
    }
    let owners = members.iter().filter(|member| member.owns(topic, queue));
    let owners: Vec<String> = owners.map(|member| member.id.clone()).collect();
    // Most of Java's pull consumers list no queues, whatever they read.
    let has_pull = servers.online().any(|list| list.consume_type == ConsumeType::Pull);
    let tells = |member: &GroupMember| {
        member.report.as_ref().is_ok_and(|report| !has_pull || !report.queues.is_empty())
    };
    let is_known = !owners.is_empty() || members.iter().all(tells);
    Ok(QueueLag {
        topic: topic.into(),
        queue: queue.clone(),
        offset,
        lag: (held.end - next).max(0),
        held,
        oldest_waiting,
        owners: is_known.then_some(owners),
    })
}
