//! Finding out why a group is not consuming.

use std::collections::{BTreeMap, BTreeSet};
use std::time::{Duration, SystemTime};

use rktmq_protocol::name::RETRY_PREFIX;

use super::obstacles::Obstacles;
use super::{Finding, FindingKind as Kind, Severity, dead_letters, pop};
use crate::admin::group::{
    Group, GroupMember, GroupRules, MemberReport, QueueLag, Servers, lag, members,
};
use crate::admin::listing::Listing;
use crate::error::{Error, ErrorKind};

/// Java's consumers commit every 5 s.
const WATCH_TIME: Duration = Duration::from_secs(6);
/// A message that has waited for less may only have a slow handler, or be skipped by a filter.
pub(super) const STUCK_FOR_CERTAIN: Duration = Duration::from_secs(60);
/// How many queues one finding names.
const MAX_NAMED: usize = 8;

impl Group {
    /// Explains why the group is not consuming `topic`, or any of its topics if that is `None`.
    ///
    /// If messages are waiting or a queue has no owner, it looks again after 6 s.
    pub async fn diagnose(&self, topic: Option<&str>) -> Result<Vec<Finding>, Error> {
        diagnose_group(&self.servers().await?, topic).await
    }
}

/// A group at one moment.
struct Look {
    members: Vec<GroupMember>,
    queues: Vec<QueueLag>,
    errors: Vec<Error>,
    /// How many messages are waiting, if every queue has told.
    waiting: Option<i64>,
    rules: Listing<GroupRules>,
}

impl Look {
    async fn take(servers: &Servers<'_>, topic: Option<&str>) -> Result<Self, Error> {
        let members = members(servers).await?;
        let queues = match lag(servers, topic, &members.items).await {
            // The group is broadcasting, or the proxy does not know its topics.
            Err(error) if error.kind() == ErrorKind::Unsupported => None,
            queues => Some(queues?),
        };
        let is_whole = |queues: &&Listing<QueueLag>| {
            queues.errors.is_empty() && !queues.items.iter().any(QueueLag::is_beyond_end)
        };
        let whole = queues.as_ref().filter(is_whole);
        let waiting = whole.map(|queues| queues.items.iter().map(QueueLag::waiting).sum());
        let mut queues = queues.unwrap_or_default();
        let members = queues.absorb(members);
        let rules = servers.rules().await;
        Ok(Self { members, queues: queues.items, errors: queues.errors, waiting, rules })
    }

    fn obstacles(&self) -> Obstacles<'_> {
        Obstacles { rules: &self.rules.items, queues: &self.queues }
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

async fn diagnose_group(servers: &Servers<'_>, topic: Option<&str>) -> Result<Vec<Finding>, Error> {
    let subject = &format!("group {}", servers.group);
    let first = match Look::take(servers, topic).await {
        Err(error) if error.kind() == ErrorKind::GroupNotFound => {
            return Ok(vec![Kind::GroupMissing.about(subject, "no broker has it")]);
        }
        look => look?,
    };
    let mut findings: Vec<Finding> = first.errors.iter().map(|it| of_error(subject, it)).collect();
    let dead_letters = dead_letters::finding(servers.link, subject, servers.group).await;
    let has_counted_dead_letters = dead_letters.is_ok();
    findings.extend(dead_letters.ok().flatten());
    if first.members.is_empty() {
        findings.extend(first.obstacles().findings(subject, topic, &[]));
        let place = if servers.knows_all_members() { "" } else { " on the brokers that answered" };
        let waiting = first.waiting.map_or("an unknown number of".into(), |it| it.to_string());
        let detail = format!("has no members{place}, and {waiting} messages are waiting");
        findings.push(Kind::NoMembers.about(subject, detail));
        return Ok(findings);
    }
    findings.extend(of_members(subject, &first, servers.capabilities.reaches_members()));
    let used: BTreeSet<&String> = first.members.iter().flat_map(GroupMember::brokers).collect();
    findings.extend(used.into_iter().filter(|name| !servers.lists(name)).map(|name| {
        let detail = format!("had queues on {name}, which name servers no longer list");
        Kind::BrokerMissing.about(subject, detail)
    }));
    let subscribed = servers.online().flat_map(|list| list.subscriptions.keys());
    let subscribed: BTreeSet<String> =
        subscribed.map(|it| servers.link.namespace().bare(it)).collect();
    if let Some(topic) = topic.filter(|topic| !subscribed.contains(*topic)) {
        let detail = format!("no member subscribes to {topic}; they read {subscribed:?}");
        findings.push(Kind::NotSubscribed.about(subject, detail));
    }

    findings.extend(pop::findings(subject, servers, &first.members, &first.queues));

    let is_suspect = |it: &QueueLag| {
        let is_misowned =
            !it.is_popped && !servers.pops() && owners(it).is_some_and(|count| count != 1);
        first.obstacles().block(it) || it.waiting() > 0 || is_misowned
    };
    if first.subscribed(servers).any(is_suspect) {
        tokio::time::sleep(WATCH_TIME).await;
        let servers = servers.again().await?;
        let second = Look::take(&servers, topic).await?;
        if first.errors.is_empty() {
            findings.extend(second.errors.iter().map(|error| of_error(subject, error)));
        }
        let mut wanted: Vec<&QueueLag> = second.subscribed(&servers).collect();
        findings.extend(second.obstacles().findings(subject, topic, &wanted));
        wanted.retain(|it| !second.obstacles().block(it));
        findings.extend(of_queues(subject, &first, &wanted, servers.pops()));
    } else {
        findings.extend(first.obstacles().findings(subject, topic, &[]));
    }
    if findings.is_empty() {
        let lag = first.waiting.map_or("unknown".into(), |it| it.to_string());
        let mut detail = format!("members: {}; lag: {lag}", first.members.len());
        if !has_counted_dead_letters {
            detail.push_str("; its dead letters could not be counted");
        }
        findings.push(Kind::Healthy.about(subject, detail));
    }
    let unchecked = match (servers.capabilities.shows_brokers(), first.rules.errors.is_empty()) {
        (false, _) => "; the proxy does not show who reads which queue, or the group's settings",
        (true, false) => "; the group's settings on the brokers could not be read",
        (true, true) => "",
    };
    for finding in
        findings.iter_mut().filter(|it| [Kind::Healthy, Kind::StuckOffset].contains(&it.kind))
    {
        finding.detail.push_str(unchecked);
    }
    Ok(findings)
}

/// The kind decides the remedy, so it must fit the error's cause.
fn of_error(subject: &str, error: &Error) -> Finding {
    let kind = match error.kind() {
        ErrorKind::Denied => Kind::CredentialsRefused,
        ErrorKind::NoMaster => Kind::NoMaster,
        ErrorKind::BrokerUnreachable => Kind::BrokerUnreachable,
        ErrorKind::Timeout => Kind::Hung,
        // No server has answered so: it is the route that shuts readers out.
        ErrorKind::Server if error.code().is_none() => Kind::UnreadQueues,
        _ => Kind::ServerError,
    };
    kind.about(subject, error)
}

fn of_members(subject: &str, look: &Look, reaches_members: bool) -> Vec<Finding> {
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
            Err(_) if !reaches_members => {}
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
    let verb = if report.popped.is_empty() { "reads" } else { "pops" };
    format!("{verb} {}{}", topics.join(" and "), if report.is_ordered { " in order" } else { "" })
}

/// Only what both looks show counts, since a rebalance or a commit may be under way at either.
fn of_queues(subject: &str, first: &Look, second: &[&QueueLag], pops: bool) -> Vec<Finding> {
    let earlier: BTreeMap<_, &QueueLag> =
        first.queues.iter().map(|it| ((&it.topic, &it.queue), it)).collect();
    let is_ordered = first.members.iter().flat_map(|it| &it.report).any(|report| report.is_ordered);
    let is_shared = !is_ordered && (pops || second.iter().any(|queue| queue.is_popped));
    // An unordered pop may leave any queue for later, as it does those of low priority.
    let has_moved = |now: &&QueueLag| {
        earlier.get(&(&now.topic, &now.queue)).is_some_and(|it| position(it) != position(now))
    };
    let is_put_off = is_shared && second.iter().any(has_moved);
    let (mut unowned, mut shared, mut stuck) = (Vec::new(), Vec::new(), Vec::new());
    for &now in second {
        let Some(before) = earlier.get(&(&now.topic, &now.queue)) else { continue };
        let is_still =
            before.waiting() > 0 && now.waiting() > 0 && position(before) == position(now);
        if pops || now.is_popped {
            stuck.extend((is_still && !is_put_off).then_some(now));
        } else if owners(before) == Some(0) && owners(now) == Some(0) {
            unowned.push(now);
        } else if owners(before) > Some(1) && owners(now) > Some(1) {
            shared.push(now);
        } else if is_still {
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
    let age =
        |it: &QueueLag| it.oldest_waiting.map(|at| now.duration_since(at).unwrap_or_default());
    if let Some(worst) = stuck.iter().max_by_key(|it| age(it)) {
        let age = age(worst);
        let waited = age.map_or("for an unknown time".into(), |age| format!("{} s", age.as_secs()));
        let owner = worst.owners.iter().flatten().next().filter(|_| !worst.is_popped);
        let owner = owner.map(|id| format!(" on member {id}")).unwrap_or_default();
        // No member has that message, and their handlers may only be slow.
        let id = worst.oldest_id.as_ref().filter(|_| !is_shared);
        let id = id.map(|id| format!("; its id is {id}")).unwrap_or_default();
        let detail = format!(
            "its offset has not moved for {WATCH_TIME:?} in {}; the message {} {}@{} has \
             waited {waited}{owner}{id}",
            names(&stuck),
            worst.topic,
            worst.queue,
            position(worst),
        );
        let mut finding = Kind::StuckOffset.about(subject, detail);
        if is_shared || age.is_none_or(|age| age < STUCK_FOR_CERTAIN) {
            finding.severity = Severity::Warning;
        }
        findings.push(finding);
    }
    findings
}

fn position(queue: &QueueLag) -> i64 {
    queue.offset.unwrap_or(0).max(queue.held.start)
}

fn owners(queue: &QueueLag) -> Option<usize> {
    queue.owners.as_ref().map(Vec::len)
}

pub(super) fn names(queues: &[&QueueLag]) -> String {
    let named = queues.iter().take(MAX_NAMED).map(|it| format!("{} {}", it.topic, it.queue));
    let named: String = named.collect::<Vec<String>>().join(", ");
    match queues.len().saturating_sub(MAX_NAMED) {
        0 => named,
        more => format!("{named} and {more} more"),
    }
}
