//! All groups of a cluster.

use std::collections::BTreeMap;

use rktmq_protocol::consumer::{GetAllGroups, GetProgress};
use rktmq_protocol::name;

use super::servers::Server;
use crate::error::Error;
use crate::link::Link;
use crate::listing::Listing;

/// A consumer group in a few figures, from [`Client::groups`](crate::Client::groups).
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct GroupSummary {
    /// Its name.
    pub name: String,
    /// How many members are connected.
    pub members: usize,
    /// How many messages lie at or after its offsets, retries included.
    pub lag: i64,
    /// The topics in which it has offsets, sorted, without its retry topic.
    pub topics: Vec<String>,
}

pub(crate) async fn list(link: &Link) -> Result<Listing<GroupSummary>, Error> {
    link.refuse_proxy("list groups").await?;
    let (servers, mut listing) = (Server::all(link).await?, Listing::default());
    let names_on = |server| names_on(link, server);
    let tables = listing.absorb(Listing::gather(servers.iter().map(names_on).collect()).await);
    let questions = tables
        .iter()
        .flat_map(|(server, names)| names.iter().map(move |name| summary_on(link, server, name)));

    let mut groups: BTreeMap<String, GroupSummary> = BTreeMap::new();
    for part in listing.absorb(Listing::gather(questions.collect()).await) {
        let whole = groups.entry(part.name.clone()).or_default();
        // A member connects to every broker of its topics.
        (whole.name, whole.members) = (part.name, whole.members.max(part.members));
        whole.lag += part.lag;
        whole.topics.extend(part.topics);
        whole.topics.sort();
        whole.topics.dedup();
    }
    listing.items = groups.into_values().collect();
    Ok(listing)
}

async fn names_on<'a>(link: &Link, server: &'a Server) -> Result<(&'a Server, Vec<String>), Error> {
    let all = server.call(link, &GetAllGroups {}).await?.groups.into_keys();
    let of_users = all.filter(|group| !name::is_system_group(group));
    Ok((server, of_users.filter_map(|group| link.namespace().strip(&group)).collect()))
}

async fn summary_on(link: &Link, server: &Server, group: &str) -> Result<GroupSummary, Error> {
    let request = GetProgress { consumer_group: group.into(), topic: None };
    let (connections, progress) =
        tokio::try_join!(server.connections(link, group), server.call(link, &request))?;
    let members = connections.members.len();
    let mut summary = GroupSummary { name: group.into(), members, ..GroupSummary::default() };
    for (queue, offsets) in progress.queues {
        summary.lag += offsets.broker_offset.saturating_sub(offsets.consumer_offset).max(0);
        if !queue.topic.starts_with(name::RETRY_PREFIX) {
            summary.topics.push(link.namespace().bare(&queue.topic));
        }
    }
    Ok(summary)
}
