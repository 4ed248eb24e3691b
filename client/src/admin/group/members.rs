//! Who is in a group, and what each member says of itself.

use std::collections::BTreeMap;
use std::time::Duration;

use rktmq_protocol::consumer::{Member, TopicQueue};
use rktmq_protocol::heartbeat::ConsumeType;
use rktmq_protocol::operator::{GetRunningInfo, PopQueue, QueueInfo, RunningInfo};
use rktmq_protocol::{Queue, ResponseCode, Version};

use super::pop_retries::first_topic;
use super::servers::{Server, Servers};
use crate::admin::listing::Listing;
use crate::error::{Error, ErrorKind};
use crate::filter::Filter;
use crate::link::Link;
use crate::link::namespace::Namespace;
use crate::link::tasks::concurrently;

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
    /// The queues from which it pops, sorted. Other members may pop from them too.
    pub popped: Vec<PopQueue>,
    /// Whether it has left out the queues that it reads, as most of Java's pull consumers do.
    pub hides_queues: bool,
    /// Whether it reads in order, under the brokers' locks.
    pub is_ordered: bool,
    /// Whether it can [skip](super::Group::skip) a message.
    pub can_skip: bool,
    /// The brokers of the queues that it should read and cannot. Only rktmq's members say.
    pub unread_brokers: Vec<String>,
    /// The id of its oldest unfinished message, and the time since that was first delivered. Only
    /// rktmq's members say, and only if they pop.
    pub oldest_unfinished: Option<(String, Duration)>,
}

impl GroupMember {
    /// The member's name for this queue, if it owns it.
    pub(super) fn owned(&self, topic: &str, queue: &Queue) -> Option<&TopicQueue> {
        self.report.iter().flat_map(|report| &report.queues).find(|owned| {
            (owned.topic.as_str(), owned.queue_id) == (topic, queue.id)
                && (*owned.broker_name == *queue.broker
                    || owned.broker_name.starts_with(STATIC_BROKER))
        })
    }

    pub(super) fn pops_unordered(&self) -> bool {
        self.report.as_ref().is_ok_and(|report| !report.popped.is_empty() && !report.is_ordered)
    }

    /// The brokers from which it reads, or should.
    pub(crate) fn brokers(&self) -> impl Iterator<Item = &String> {
        let names = self.report.iter().flat_map(|report| {
            let owned = report.queues.iter().map(|queue| &queue.broker_name);
            let popped = report.popped.iter().map(|queue| &queue.broker_name);
            owned.chain(popped).chain(&report.unread_brokers)
        });
        names.filter(|name| !name.starts_with(STATIC_BROKER))
    }

    /// An unordered pop of a topic also reads the group's retries of it.
    pub(super) fn pops(&self, servers: &Servers<'_>, topic: &str, queue: &Queue) -> bool {
        let retried = first_topic(servers.link, servers.group, topic);
        let retried = retried.filter(|_| self.report.as_ref().is_ok_and(|it| !it.is_ordered));
        self.report.iter().flat_map(|report| &report.popped).any(|popped| {
            let has_id = u32::try_from(popped.queue_id).ok().is_none_or(|id| id == queue.id);
            *popped.broker_name == *queue.broker
                && (popped.topic == topic && has_id || Some(&popped.topic) == retried.as_ref())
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

async fn report(servers: &Servers<'_>, broker: &Server, id: &str) -> Result<MemberReport, Error> {
    if !servers.capabilities.reaches_members() {
        let text = "the 5.x proxy does not ask members which queues they read";
        return Err(Error::new(ErrorKind::Unsupported, text));
    }
    let info = running_info(servers.link, broker, servers.group, id).await?;
    let has_pull = servers.online().any(|list| list.consume_type == ConsumeType::Pull);
    Ok(MemberReport::new(info, has_pull, servers.link.namespace()))
}

/// The broker passes the question on to the member, and the member's answer back as it is.
pub(super) async fn running_info(
    link: &Link,
    broker: &Server,
    group: &str,
    id: &str,
) -> Result<RunningInfo, Error> {
    let request =
        GetRunningInfo { consumer_group: group.into(), client_id: id.into(), stacks: false };
    let asked = async {
        let answer = broker.ask(link, &request).await?;
        if answer.response_code() != ResponseCode::SUCCESS {
            return Err(Error::from_response(&broker.address()?, &answer));
        }
        if answer.body.is_empty() {
            let text = "its answer is empty, as that of a Go client is in its first 20 s";
            return Err(Error::new(ErrorKind::BrokenResponse, text));
        }
        answer.parse().map_err(|it| Error::new(ErrorKind::BrokenResponse, &it).with_source(it))
    };
    asked.await.map_err(|error| {
        error.context(format_args!("member {id:?} gives no report through {}", broker.name))
    })
}

impl MemberReport {
    fn new(info: RunningInfo, group_has_pull: bool, namespace: &Namespace) -> Self {
        let is_ordered = info.is_ordered();
        let can_skip = info.properties.contains_key(RunningInfo::CAN_SKIP);
        let unread = info.properties.get(RunningInfo::UNREAD_BROKERS).and_then(|it| it.as_str());
        let unread_brokers = unread.unwrap_or("").split_whitespace().map(String::from).collect();
        let text = |name: &str| info.properties.get(name)?.as_str();
        let seconds = text(RunningInfo::OLDEST_SECONDS).and_then(|it| it.parse().ok());
        let oldest_id = text(RunningInfo::OLDEST_ID).map(String::from);
        let oldest_unfinished = oldest_id.zip(seconds.map(Duration::from_secs));
        let filters =
            info.subscriptions.iter().map(|it| (namespace.bare(&it.topic), Filter::of(it)));
        let queues: Vec<TopicQueue> = kept(info.queues)
            .map(|queue| TopicQueue { topic: namespace.bare(&queue.topic), ..queue })
            .collect();
        let popped: Vec<PopQueue> = kept(info.popped)
            .map(|queue| PopQueue { topic: namespace.bare(&queue.topic), ..queue })
            .collect();
        let hides_queues = group_has_pull && queues.is_empty() && popped.is_empty();
        Self {
            filters: filters.collect(),
            queues,
            popped,
            hides_queues,
            is_ordered,
            can_skip,
            unread_brokers,
            oldest_unfinished,
        }
    }
}

/// The queues that a member is not giving up.
fn kept<Q>(table: BTreeMap<Q, QueueInfo>) -> impl Iterator<Item = Q> {
    table.into_iter().filter(|(_, state)| !state.dropped).map(|(queue, _)| queue)
}
