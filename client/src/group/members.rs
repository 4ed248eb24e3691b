//! Who is in a group, and what each member says of itself.

use std::collections::BTreeMap;

use rktmq_protocol::consumer::{Member, TopicQueue};
use rktmq_protocol::operator::{GetRunningInfo, RunningInfo};
use rktmq_protocol::{Queue, Version};

use super::servers::{Server, Servers};
use crate::error::{Error, ErrorKind};
use crate::filter::Filter;
use crate::listing::{Listing, concurrently};
use crate::namespace::Namespace;

/// Members give this, and then a scope, as the broker of a static topic's queues.
const STATIC_BROKER: &str = "__syslo__";

/// One connection of a consumer group.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct GroupMember {
    /// Its client id. Two members with one id is a fault.
    pub id: String,
    /// Where it connects from.
    pub address: String,
    /// The language of its client, such as `JAVA` or `RUST`.
    pub language: String,
    /// The RocketMQ release that it announces.
    pub version: Version,
    /// What it says of itself, or why it could not be asked.
    pub report: Result<MemberReport, Error>,
}

/// What a member is reading.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct MemberReport {
    /// Its filter for each topic.
    pub filters: BTreeMap<String, Filter>,
    /// The queues that it owns, sorted.
    pub queues: Vec<TopicQueue>,
    /// Whether it reads in order, under the brokers' locks.
    pub is_ordered: bool,
}

impl GroupMember {
    pub(super) fn owns(&self, topic: &str, queue: &Queue) -> bool {
        self.report.iter().flat_map(|report| &report.queues).any(|owned| {
            (owned.topic.as_str(), owned.queue_id) == (topic, queue.id)
                && (*owned.broker_name == *queue.broker
                    || owned.broker_name.starts_with(STATIC_BROKER))
        })
    }
}

pub(crate) async fn members(servers: &Servers<'_>) -> Result<Listing<GroupMember>, Error> {
    servers.check_group_exists().await?;
    // A member connects to many brokers. The one with most connections of an id shows any repeat.
    let mut by_id: BTreeMap<&str, (&Server, Vec<&Member>)> = BTreeMap::new();
    for (server, list) in &servers.connections.items {
        let mut here: BTreeMap<&str, Vec<&Member>> = BTreeMap::new();
        for member in &list.members {
            here.entry(&member.client_id).or_default().push(member);
        }
        for (id, same) in here {
            if by_id.get(id).is_none_or(|(_, known)| known.len() < same.len()) {
                by_id.insert(id, (server, same));
            }
        }
    }
    let questions = by_id.iter().map(|(id, (server, _))| report(servers, server, id));
    let reports = concurrently(questions.collect()).await;

    let mut listing = Listing { items: Vec::new(), errors: servers.connections.errors.clone() };
    for ((_, same), report) in by_id.into_values().zip(reports) {
        listing.items.extend(same.into_iter().map(|member| GroupMember {
            id: member.client_id.clone(),
            address: member.address.clone(),
            language: member.language.clone(),
            version: Version(member.version),
            report: report.clone(),
        }));
    }
    Ok(listing)
}

/// The broker passes the question on to the member.
async fn report(servers: &Servers<'_>, broker: &Server, id: &str) -> Result<MemberReport, Error> {
    if servers.is_proxy {
        let text = "the 5.x proxy does not ask members which queues they read";
        return Err(Error::new(ErrorKind::Unsupported, text));
    }
    let request = GetRunningInfo {
        consumer_group: servers.group.into(),
        client_id: id.into(),
        stacks: false,
    };
    match broker.call(servers.link, &request).await {
        Ok(info) => Ok(MemberReport::new(info, servers.link.namespace())),
        Err(error) => Err(error.context(format_args!("member {id:?} gives no report"))),
    }
}

impl MemberReport {
    fn new(info: RunningInfo, namespace: &Namespace) -> Self {
        let is_ordered = info.is_ordered();
        let filters =
            info.subscriptions.iter().map(|it| (namespace.bare(&it.topic), Filter::of(it)));
        let owned = info.queues.into_iter().filter(|(_, state)| !state.dropped);
        let bare = |(queue, _): (TopicQueue, _)| TopicQueue {
            topic: namespace.bare(&queue.topic),
            ..queue
        };
        Self { filters: filters.collect(), queues: owned.map(bare).collect(), is_ordered }
    }
}
