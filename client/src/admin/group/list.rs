//! All groups of a cluster.

use std::collections::BTreeSet;

use rktmq_protocol::consumer::{GetAllGroups, GetProgress, Progress, QueueProgress, TopicQueue};
use rktmq_protocol::heartbeat::{ConsumeType, MessageModel};
use rktmq_protocol::name;
use serde::Serialize;

use super::dead_letters::{Pending, topic_of};
use super::lag::beyond_end;
use super::pop_retries;
use super::servers::Server;
use crate::admin::listing::Listing;
use crate::error::Error;
use crate::link::Link;
use crate::link::tasks::concurrently;

/// A consumer group in a few figures, from [`Client::groups`](crate::Client::groups).
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct GroupSummary {
    /// Its name.
    pub name: String,
    /// How many members are connected.
    pub members: usize,
    /// How many messages lie at or after its offsets, retries included.
    pub lag: i64,
    /// The topics that it reads or in which it has offsets, sorted, without its retry topic.
    pub topics: Vec<String>,
    /// How many of its dead letters wait for a redrive, or `None` if they could not be counted.
    pub dead_letters: Option<i64>,
    /// Whether `members` may be too low, because a broker did not answer.
    pub is_members_unknown: bool,
    /// Whether `lag` may be too low: a broker did not answer, an offset is beyond the end of its
    /// queue, or the group is broadcasting.
    pub is_lag_unknown: bool,
}

pub(crate) async fn list(link: &Link) -> Result<Listing<GroupSummary>, Error> {
    link.refuse_proxy("list groups").await?;
    let servers = Server::all(link).await?;
    let mut listing = Listing::default();
    let questions = servers.iter().map(|server| names_on(link, server));
    let tables = listing.absorb(Listing::gather(questions.collect()).await);
    let is_partial = tables.len() < servers.len();
    // Messages also wait on a broker that lacks the group, so each is asked about every group.
    let answering: Vec<&Server> = tables.iter().map(|(server, _)| *server).collect();
    let names: BTreeSet<&String> = tables.iter().flat_map(|(_, names)| names).collect();
    let questions = names.into_iter().map(|name| summary(link, &answering, name));
    for one in concurrently(questions.collect()).await {
        for mut summary in listing.absorb(one) {
            summary.is_members_unknown |= is_partial;
            summary.is_lag_unknown |= is_partial;
            summary.dead_letters.take_if(|_| is_partial);
            listing.items.push(summary);
        }
    }
    Ok(listing)
}

async fn names_on<'a>(link: &Link, server: &'a Server) -> Result<(&'a Server, Vec<String>), Error> {
    let all = server.call(link, &GetAllGroups {}).await?.groups.into_keys();
    let of_users = all.filter(|group| !name::is_system_group(group));
    Ok((server, of_users.filter_map(|group| link.namespace().strip(&group)).collect()))
}

/// One summary, with whatever kept it from being whole.
async fn summary(link: &Link, servers: &[&Server], group: &str) -> Listing<GroupSummary> {
    let mut listing = Listing::default();
    let questions = servers.iter().map(|server| server.connections(link, group));
    let mut online = listing.absorb(Listing::gather(questions.collect()).await);
    online.retain(|list| !list.members.is_empty());
    let mut summary = GroupSummary {
        name: group.into(),
        // A member connects to every broker of its topics.
        members: online.iter().map(|list| list.members.len()).max().unwrap_or(0),
        is_members_unknown: !listing.errors.is_empty(),
        ..GroupSummary::default()
    };
    let subscribed = online.iter().flat_map(|list| list.subscriptions.keys());
    let mut topics: BTreeSet<String> = subscribed.map(|it| link.namespace().bare(it)).collect();

    let is_broadcasting = online.iter().any(|it| it.message_model == MessageModel::Broadcasting);
    if !is_broadcasting {
        let pops = online.iter().any(|it| it.consume_type == ConsumeType::Pop);
        let questions = servers.iter().map(|server| progress(link, server, group, &topics, pops));
        let answers = listing.absorb(Listing::gather(questions.collect()).await);
        for (queue, offsets) in answers.into_iter().flat_map(|progress| progress.queues) {
            let topic = link.namespace().bare(&queue.topic);
            match offsets.broker_offset.saturating_sub(offsets.consumer_offset) {
                ..0 => listing.fail(beyond_end(group, &topic, &queue.broker_name)),
                lag => summary.lag = summary.lag.saturating_add(lag),
            }
            topics.insert(topic);
        }
    }
    summary.is_lag_unknown = is_broadcasting || !listing.errors.is_empty();
    summary.topics = topics.into_iter().filter(|it| !it.starts_with(name::RETRY_PREFIX)).collect();
    // An account may have the right to list groups, and none to read their dead letters.
    let dead_letters = topic_of(group);
    let pending = Pending::all(link, &dead_letters).await;
    summary.dead_letters = pending.ok().map(|queues| queues.iter().map(Pending::count).sum());
    listing.items.push(summary);
    listing
}

/// Unasked, a broker leaves out the topics in which the group has stored no offset there.
async fn progress(
    link: &Link,
    server: &Server,
    group: &str,
    subscribed: &BTreeSet<String>,
    pops: bool,
) -> Result<Progress, Error> {
    let mut request = GetProgress { consumer_group: group.into(), topic: None };
    let mut progress = server.call(link, &request).await?;
    for topic in subscribed {
        let wire_name = link.namespace().wrap(topic);
        if progress.queues.keys().all(|queue| queue.topic != wire_name) {
            request.topic = Some(topic.clone());
            progress.queues.extend(server.call(link, &request).await?.queues);
        }
        let retries = if pops {
            pop_retries::on_broker(link, server, group, topic).await?
        } else {
            Vec::new()
        };
        for (name, queue) in retries {
            let remote = link.queue(server.replica()?, group, &name, queue.id);
            let consumer_offset = remote.stored_offset().await?.unwrap_or(0);
            let offsets = QueueProgress {
                consumer_offset,
                broker_offset: remote.end().await?,
                ..QueueProgress::default()
            };
            progress.queues.insert(TopicQueue::new(&link.namespace().wrap(&name), &queue), offsets);
        }
    }
    Ok(progress)
}
