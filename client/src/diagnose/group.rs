//! Finding out why a group is not consuming.

use std::collections::{BTreeMap, BTreeSet};
use std::time::{Duration, SystemTime};

use rktmq_protocol::heartbeat::ConsumeType;
use rktmq_protocol::name::RETRY_PREFIX;

use super::{Finding, FindingKind as Kind, Severity};
use crate::error::{Error, ErrorKind};
use crate::group::{GroupMember, MemberReport, QueueLag, Servers, lag, members};

/// Java's consumers commit every 5 s.
const WATCH_TIME: Duration = Duration::from_secs(6);
/// A message that has waited for less may only have a slow handler, or be skipped by a filter.
const STUCK_FOR_CERTAIN: Duration = Duration::from_secs(60);
/// How many queues one finding names.
const MAX_NAMED: usize = 8;

/// A group at one moment.
struct Look {
    members: Vec<GroupMember>,
    queues: Vec<QueueLag>,
    errors: Vec<Error>,
}

impl Look {
    async fn take(servers: &Servers<'_>, topic: Option<&str>) -> Result<Self, Error> {
        let members = members(servers).await?;
        let mut queues = match lag(servers, topic, &members.items).await {
            // The proxy does not know the topics of a group without members.
            Err(error) if error.kind() == ErrorKind::Unsupported => Default::default(),
            queues => queues?,
        };
        let members = queues.absorb(members);
        Ok(Self { members, queues: queues.items, errors: queues.errors })
    }

    /// The queues that the members should be reading. The group may have left other topics for good,
    /// and Java's members take up to 30 s to notice their retry topic.
    fn subscribed<'a>(&'a self, servers: &'a Servers<'_>) -> impl Iterator<Item = &'a QueueLag> {
        self.queues.iter().filter(move |queue| {
            let topic = servers.link.namespace().wrap(&queue.topic);
            servers.online().any(|list| list.subscriptions.contains_key(&*topic))
                && (queue.lag > 0 || !topic.starts_with(RETRY_PREFIX))
        })
    }
}

pub(crate) async fn diagnose_group(
    servers: &Servers<'_>,
    topic: Option<&str>,
) -> Result<Vec<Finding>, Error> {
    let subject = &format!("group {}", servers.group);
    let first = match Look::take(servers, topic).await {
        Err(error) if error.kind() == ErrorKind::GroupNotFound => {
            return Ok(vec![Kind::GroupMissing.about(subject, "no broker has it")]);
        }
        look => look?,
    };
    let mut findings: Vec<Finding> =
        first.errors.iter().map(|error| Kind::ServerError.about(subject, error)).collect();
    for (broker, config) in servers.configs().await.unwrap_or_default() {
        if !config.may_consume {
            findings
                .push(Kind::GroupDisabled.about(subject, format!("may not read from {broker}")));
        }
    }
    let waiting: i64 = first.queues.iter().map(|queue| queue.lag).sum();
    if first.members.is_empty() {
        let detail = format!("has no members, and {waiting} messages are waiting");
        findings.push(Kind::NoMembers.about(subject, detail));
        return Ok(findings);
    }
    findings.extend(of_members(subject, &first, servers.is_proxy));
    let subscribed = servers.online().flat_map(|list| list.subscriptions.keys());
    let subscribed: BTreeSet<String> =
        subscribed.map(|it| servers.link.namespace().bare(it)).collect();
    if let Some(topic) = topic.filter(|topic| !subscribed.contains(*topic)) {
        let detail = format!("no member subscribes to {topic}; they read {subscribed:?}");
        findings.push(Kind::NotSubscribed.about(subject, detail));
    }

    // Broadcasting members store no offsets on the brokers, and with pop no member owns a queue.
    let owns_queues = !servers.is_broadcasting()
        && servers.online().all(|list| list.consume_type != ConsumeType::Pop);
    let is_suspect = |it: &QueueLag| it.lag > 0 || owners(it).is_some_and(|count| count != 1);
    if owns_queues && first.subscribed(servers).any(is_suspect) {
        tokio::time::sleep(WATCH_TIME).await;
        let servers = servers.again().await?;
        findings.extend(of_queues(subject, &first, &Look::take(&servers, topic).await?, &servers));
    }
    if findings.is_empty() {
        let unchecked =
            if servers.is_proxy { "; the proxy does not show who reads which queue" } else { "" };
        let detail = format!("members: {}; lag: {waiting}{unchecked}", first.members.len());
        findings.push(Kind::Healthy.about(subject, detail));
    }
    Ok(findings)
}

fn of_members(subject: &str, look: &Look, is_proxy: bool) -> Vec<Finding> {
    let mut findings: Vec<Finding> = Vec::new();
    for same in look.members.chunk_by(|a, b| a.id == b.id).filter(|same| same.len() > 1) {
        let addresses: Vec<&str> = same.iter().map(|member| member.address.as_str()).collect();
        let detail =
            format!("the members at {} have one id, {}", addresses.join(" and "), same[0].id);
        findings.push(Kind::RepeatedClientId.about(subject, detail));
    }
    let mut by_settings: BTreeMap<String, Vec<&str>> = BTreeMap::new();
    for member in &look.members {
        match &member.report {
            Ok(report) => by_settings.entry(settings(report)).or_default().push(&member.id),
            Err(_) if is_proxy => {}
            Err(error) => findings.push(Kind::SilentMember.about(subject, error)),
        }
    }
    if by_settings.len() > 1 {
        let sides = by_settings.iter().map(|(what, ids)| format!("{} {what}", ids.join(", ")));
        let detail = format!("its members disagree: {}", sides.collect::<Vec<String>>().join("; "));
        findings.push(Kind::MembersDisagree.about(subject, detail));
    }
    findings
}

/// What members must agree on, in words. Java's pull consumers do not read the retry topic.
fn settings(report: &MemberReport) -> String {
    let filters = report.filters.iter().filter(|(topic, _)| !topic.starts_with(RETRY_PREFIX));
    let topics: Vec<String> =
        filters.map(|(topic, filter)| format!("{topic} ({filter})")).collect();
    format!("reads {}{}", topics.join(" and "), if report.is_ordered { " in order" } else { "" })
}

/// Only what both looks show counts, since a rebalance or a commit may be under way at either.
fn of_queues(subject: &str, first: &Look, second: &Look, servers: &Servers<'_>) -> Vec<Finding> {
    let earlier: BTreeMap<_, &QueueLag> =
        first.queues.iter().map(|it| ((&it.topic, &it.queue), it)).collect();
    let (mut unowned, mut shared, mut stuck) = (Vec::new(), Vec::new(), Vec::new());
    for now in second.subscribed(servers) {
        let Some(before) = earlier.get(&(&now.topic, &now.queue)) else { continue };
        if owners(before) == Some(0) && owners(now) == Some(0) {
            unowned.push(now);
        } else if owners(before) > Some(1) && owners(now) > Some(1) {
            shared.push(now);
        } else if before.lag > 0 && now.lag > 0 && position(before) == position(now) {
            stuck.push(now);
        }
    }
    let mut findings: Vec<Finding> = Vec::new();
    if !unowned.is_empty() {
        let detail = format!("no member reads {}", names(&unowned));
        findings.push(Kind::QueueWithoutOwner.about(subject, detail));
    }
    if !shared.is_empty() {
        let detail = format!("several members read {}", names(&shared));
        findings.push(Kind::QueueWithSeveralOwners.about(subject, detail));
    }
    let now = SystemTime::now();
    let age = |it: &QueueLag| it.oldest_waiting.and_then(|at| now.duration_since(at).ok());
    if let Some(worst) = stuck.iter().max_by_key(|it| age(it)) {
        let (age, offset) = (age(worst).unwrap_or_default(), position(worst));
        let owner = worst
            .owners
            .iter()
            .flatten()
            .next()
            .map(|id| format!(" on member {id}"))
            .unwrap_or_default();
        let detail = format!(
            "its offset has not moved for {WATCH_TIME:?} in {}; the message {} {}@{offset} has \
             waited {} s{owner}",
            names(&stuck),
            worst.topic,
            worst.queue,
            age.as_secs(),
        );
        let mut finding = Kind::StuckOffset.about(subject, detail);
        if age < STUCK_FOR_CERTAIN {
            finding.severity = Severity::Warning;
        }
        findings.push(finding);
    }
    findings
}

fn position(queue: &QueueLag) -> i64 {
    queue.offset.unwrap_or(queue.held.start)
}

fn owners(queue: &QueueLag) -> Option<usize> {
    queue.owners.as_ref().map(Vec::len)
}

fn names(queues: &[&QueueLag]) -> String {
    let named = queues.iter().take(MAX_NAMED).map(|it| format!("{} {}", it.topic, it.queue));
    let named: String = named.collect::<Vec<String>>().join(", ");
    match queues.len().saturating_sub(MAX_NAMED) {
        0 => named,
        more => format!("{named} and {more} more"),
    }
}
