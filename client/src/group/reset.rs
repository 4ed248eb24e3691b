//! Moving a group's offsets.
//!
//! Storing new offsets is enough for a group without members. Running members would overwrite them,
//! so the broker is then asked to tell those. A 5.x broker takes an offset for each queue. A 4.9
//! broker takes only a time, for all its queues at once, and refuses if no member is connected.

use rktmq_protocol::consumer::CommitOffset;
use rktmq_protocol::heartbeat::ConsumeType;
use rktmq_protocol::name::RETRY_PREFIX;
use rktmq_protocol::operator::InvokeReset;
use rktmq_protocol::{Queue, ResponseCode, Version};
use rktmq_remoting::Address;

use super::lag::queues_of;
use super::servers::{Servers, stored_offset};
use crate::error::{Error, ErrorKind};
use crate::link::Link;
use crate::listing::{Listing, concurrently};
use crate::read::Reader;
use crate::start::{Start, epoch_ms};

/// What a [reset](super::Group::reset) will do.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct ResetPlan {
    /// One move for each queue, sorted.
    pub moves: Vec<OffsetMove>,
    to: Start,
}

/// A change of a group's offset in one queue.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct OffsetMove {
    /// The topic.
    pub topic: String,
    /// The queue.
    pub queue: Queue,
    /// The offset when the plan was made, unless the group had none.
    pub from: Option<i64>,
    /// The offset of the next message that the group will get.
    pub to: i64,
}

pub(super) async fn plan(
    servers: &Servers<'_>,
    topic: Option<&str>,
    to: Start,
) -> Result<ResetPlan, Error> {
    let (link, group) = (servers.link, servers.group);
    link.refuse_proxy("reset a group").await?;
    servers.check_group_exists().await?;
    if servers.is_broadcasting() {
        let text = format!("group {group} is broadcasting, so each member keeps its own offsets");
        return Err(Error::new(ErrorKind::Unsupported, text));
    }
    for (server, list) in &servers.connections.items {
        let pulls_by_itself = !list.members.is_empty() && list.consume_type == ConsumeType::Pull;
        if pulls_by_itself && server.version(link, group).await? < Version::V5_0_0 {
            let text = format!(
                "group {group} has pull consumers, which ignore a 4.x broker's reset; stop them first"
            );
            return Err(Error::new(ErrorKind::Unsupported, text));
        }
    }
    let mut queues = queues_of(servers, topic).await?.complete()?;
    queues.retain(|(name, _)| topic.is_some() || !name.starts_with(RETRY_PREFIX));
    if queues.is_empty() {
        let text = format!("group {group} has not read any topic yet; name one");
        return Err(Error::new(ErrorKind::Invalid, text));
    }
    for of_topic in queues.chunk_by(|a, b| a.0 == b.0) {
        let topic = &of_topic[0].0;
        // Brokers would take the offsets for those of their own, physical queues.
        if link.fetch_route(topic).await?.data().is_static() {
            let text = format!("topic {topic} is static; move its offsets by a consumer's seek");
            return Err(Error::new(ErrorKind::Unsupported, text));
        }
    }
    let moves = queues.into_iter().map(|(topic, queue)| async move {
        let from = stored_offset(link, group, &topic, &queue).await?;
        let held = Reader(link).bounds(&topic, &queue).await?;
        let to = Reader(link).offset_of(&topic, &queue, held, to).await?;
        Ok(OffsetMove { topic, queue, from, to })
    });
    Ok(ResetPlan { moves: Listing::gather(moves.collect()).await.complete()?, to })
}

pub(super) async fn apply(link: &Link, group: &str, plan: &ResetPlan) -> Listing<OffsetMove> {
    let parts =
        plan.moves.chunk_by(|a, b| (&a.topic, &a.queue.broker) == (&b.topic, &b.queue.broker));
    let results = concurrently(parts.map(|moves| on_broker(link, group, moves, plan.to)).collect());
    let mut listing: Listing<OffsetMove> = Listing::default();
    for result in results.await {
        match result {
            Ok(moves) => listing.items.extend(moves),
            Err(error) => listing.fail(error),
        }
    }
    listing
}

/// `planned` are the moves in one topic on one broker.
async fn on_broker(
    link: &Link,
    group: &str,
    planned: &[OffsetMove],
    to: Start,
) -> Result<Vec<OffsetMove>, Error> {
    let OffsetMove { topic, queue, .. } = &planned[0];
    let work = async {
        let master = link.master(topic, queue).await?;
        for OffsetMove { queue, to, .. } in planned {
            commit(link, &master, group, topic, queue, *to).await?;
        }
        tell_members(link, &master, group, planned, to).await
    };
    work.await.map_err(|error| {
        error.context(format_args!("cannot finish the reset of {topic} on {}", queue.broker))
    })
}

async fn tell_members(
    link: &Link,
    master: &Address,
    group: &str,
    planned: &[OffsetMove],
    to: Start,
) -> Result<Vec<OffsetMove>, Error> {
    let timestamp: i64 = match to {
        Start::Earliest => 0,
        Start::Latest => -1,
        // 4.9 picks any message of the nearest time, so the time itself could skip some.
        Start::At(time) => (epoch_ms(time) - 1).max(0),
    };
    let mut made: Vec<OffsetMove> = planned.to_vec();
    for OffsetMove { topic, queue, to, .. } in planned {
        let request = InvokeReset {
            topic: topic.clone(),
            consumer_group: group.into(),
            timestamp,
            force: true,
            queue_id: Some(queue.id as i32),
            offset: Some(*to),
        };
        let offsets = match link.call(master, &link.renamed(&request)).await {
            Ok(answer) => answer.offsets,
            Err(error) if error.code() == Some(ResponseCode::CONSUMER_NOT_ONLINE) => break,
            Err(error) => return Err(error),
        };
        for (queue, offset) in &offsets {
            if let Some(known) = made.iter_mut().find(|known| known.queue.id == queue.queue_id) {
                known.to = *offset;
            }
        }
        // It has gone by the time, and has reset all its queues.
        if offsets.len() != 1 {
            break;
        }
    }
    Ok(made)
}

pub(super) async fn commit(
    link: &Link,
    master: &Address,
    group: &str,
    topic: &str,
    queue: &Queue,
    offset: i64,
) -> Result<(), Error> {
    let request = CommitOffset {
        consumer_group: group.into(),
        topic: topic.into(),
        queue_id: queue.id,
        offset,
        broker_name: Some(queue.broker.to_string()),
    };
    link.call(master, &link.renamed(&request)).await
}
