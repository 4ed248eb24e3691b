//! The retry topics that brokers keep for a group that pops, one for each of its topics.

use rktmq_protocol::name::RETRY_PREFIX;
use rktmq_protocol::pop::Store;
use rktmq_protocol::{Queue, Version};

use super::dead_letters::log_offset;
use super::lag::queues_of;
use super::members::{GroupMember, members};
use super::redrive::{page_at, send_back};
use super::servers::{Server, Servers, stored_offset};
use crate::admin::listing::Listing;
use crate::admin::read::Reader;
use crate::error::{Error, ErrorKind};
use crate::link::Link;

/// The topic whose retries `name` holds, if it is such a topic of this group.
pub(super) fn first_topic(link: &Link, group: &str, name: &str) -> Option<String> {
    Store::retried_topic(group, name).map(|wire_topic| link.namespace().bare(wire_topic))
}

/// The retry queues of `topic` on one broker.
///
/// Brokers leave them out of their report on a group with members, and give them a route only after
/// some seconds. The group's offset shows them, and also tells them from the retry topic of a group
/// whose name happens to be the same.
pub(super) async fn on_broker(
    link: &Link,
    server: &Server,
    group: &str,
    topic: &str,
) -> Result<Vec<(String, Queue)>, Error> {
    let mut found: Vec<(String, Queue)> = Vec::new();
    if topic.starts_with(RETRY_PREFIX) {
        return Ok(found);
    }
    let (wire_topic, namespace) = (link.namespace().wrap(topic), link.namespace());
    for store in Store::RETRIES {
        let name = namespace.bare(&store.topic(&namespace.wrap(group), &wire_topic));
        // From 5.4, a broker may keep a retry queue for each priority.
        for id in 0.. {
            let offset = link.queue(server.replica()?, group, &name, id).stored_offset().await?;
            // A 4.9 broker says 0 for none.
            if offset.is_none() || server.version(link, group).await? < Version::V5_0_0 {
                break;
            }
            found.push((name.clone(), Queue::new(server.name.as_str(), id)));
        }
    }
    Ok(found)
}

/// The retry queues that go with these queues. An account that has no right to them could not retry a
/// popped message, so a failure counts only for a group that pops.
pub(super) async fn beside(
    servers: &Servers<'_>,
    queues: &[(String, Queue)],
) -> Listing<(String, Queue)> {
    let mut listing: Listing<(String, Queue)> = Listing::default();
    if !servers.capabilities.carries_pops() {
        return listing;
    }
    let ask = async |same: &[(String, Queue)]| {
        let (topic, queue) = &same[0];
        let server = Server::of(servers.link, topic, queue).await?;
        on_broker(servers.link, &server, servers.group, topic).await
    };
    let by_broker = queues.chunk_by(|a, b| a.0 == b.0 && a.1.broker == b.1.broker);
    let mut answers = Listing::gather(by_broker.map(ask).collect()).await;
    if !servers.pops() {
        answers.errors.clear();
    }
    listing.items = listing.absorb(answers).concat();
    listing
}

pub(super) async fn hand_over(
    servers: &Servers<'_>,
) -> Result<Listing<(String, Queue, u64)>, Error> {
    let (link, group) = (servers.link, servers.group);
    link.refuse_proxy("reach the retries of a group that has popped").await?;
    let members = members(servers).await?.complete()?;
    if members.iter().any(GroupMember::pops_unordered) {
        let text =
            format!("the members of group {group} pop, and so get these retries by themselves");
        return Err(Error::new(ErrorKind::Busy, text));
    }
    let mut listing: Listing<(String, Queue, u64)> = Listing::default();
    for (topic, queue) in listing.absorb(queues_of(servers, None).await?) {
        let is_read = members.iter().any(|member| member.pops(servers, &topic, &queue));
        if Store::retried_topic(group, &topic).is_some() && !is_read {
            let mut count = 0;
            if let Err(error) = hand_over_queue(link, group, &topic, &queue, &mut count).await {
                listing.fail(error.context(format_args!("stopped in {topic} {queue}")));
            }
            listing.items.push((topic, queue, count));
        }
    }
    Ok(listing)
}

/// The offset follows each copy, so a run that is cut short repeats at most one.
async fn hand_over_queue(
    link: &Link,
    group: &str,
    topic: &str,
    queue: &Queue,
    count: &mut u64,
) -> Result<(), Error> {
    let master = Reader(link).replica(topic, queue).await?;
    let held = Reader(link).bounds(topic, queue).await?;
    let mut offset = stored_offset(link, group, topic, queue).await?.unwrap_or(0).max(held.start);
    while offset < held.end {
        let (next_offset, records) = page_at(link, topic, queue, offset, 32).await?;
        for (record, offset) in records.zip(offset..) {
            let at = log_offset(record)
                .map_err(|damaged| Error::new(ErrorKind::BrokenResponse, damaged))?;
            send_back(link, &master, group, topic, at).await?;
            *count += 1;
            link.queue(master.clone(), group, topic, queue.id).commit(offset + 1).await?;
        }
        offset = next_offset;
    }
    Ok(())
}
