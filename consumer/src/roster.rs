//! What a broker knows of the group's members, and whether this member agrees with them.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use rktmq_client::link::{Registration, Replica};
use rktmq_client::{Error, ErrorKind, Filter};
use rktmq_protocol::ResponseCode;
use rktmq_protocol::consumer::{Connections, GetConnections};
use rktmq_protocol::heartbeat::{ConsumeType, MessageModel, Subscription};
use rktmq_protocol::name::RETRY_PREFIX;
use rktmq_protocol::operator::GetRunningInfo;
use tokio::time::{Instant, timeout};

use crate::context::Context;

/// A broker keeps the filter with the highest version. With this one, we can never replace the
/// filter of another member by accident.
pub(crate) const LOWEST_VERSION: i64 = 1;

const RESTATING_PAUSE: Duration = Duration::from_secs(1);
/// A member that is frozen must not hold up another's start for long.
const REPORT_TIME: Duration = Duration::from_secs(1);

/// This member's subscriptions, under wire names.
pub(crate) fn subscriptions(context: &Context, version: i64) -> Vec<Subscription> {
    let wire = |topic: &str| context.brokers.wire_name(topic);
    let filters = context.settings.filters.iter();
    filters.map(|(topic, filter)| filter.subscription(&wire(topic), version)).collect()
}

/// One that pulls is like Java's push consumer, which also reads the retry topic. Brokers may refuse
/// other kinds.
pub(crate) fn consume_type(context: &Context) -> ConsumeType {
    if context.settings.pops { ConsumeType::Pop } else { ConsumeType::Push }
}

pub(crate) fn message_model(context: &Context) -> MessageModel {
    if context.settings.is_broadcast {
        MessageModel::Broadcasting
    } else {
        MessageModel::Clustering
    }
}

pub(crate) struct Roster {
    group: Connections,
    /// The members that use another client than rktmq.
    pub(crate) foreign: BTreeSet<String>,
}

impl Roster {
    /// `None` if the group has no members.
    pub(crate) async fn ask(context: &Context, to: &Replica) -> Result<Option<Self>, Error> {
        let consumer_group = context.settings.group.clone();
        let request = GetConnections { consumer_group, broker_name: to.name() };
        let group = match context.brokers.call(to, request).await {
            Ok(group) if !group.members.is_empty() => group,
            Err(error) if error.code() != Some(ResponseCode::CONSUMER_NOT_ONLINE) => {
                return Err(error);
            }
            _ => return Ok(None),
        };
        // An old broker has no name for our language, so it is read from our own entry.
        let own = group.members.iter().find(|it| it.client_id == context.brokers.client().id());
        let is_foreign = |language: &String| own.is_none_or(|own| own.language != *language);
        let foreign = group.members.iter().filter(|member| is_foreign(&member.language));
        let foreign = foreign.map(|member| member.client_id.clone()).collect();
        Ok(Some(Self { group, foreign }))
    }

    pub(crate) fn ids(&self) -> BTreeSet<String> {
        self.group.members.iter().map(|member| member.client_id.clone()).collect()
    }

    /// Whether only the holder of a queue's lock commits its offset.
    pub(crate) fn respects_locks(&self) -> bool {
        self.foreign.is_empty() && self.ids().len() == self.group.members.len()
    }

    /// Whether the last heartbeat came from one of Java's pull consumers.
    pub(crate) fn has_pull_consumer(&self) -> bool {
        self.group.consume_type == ConsumeType::Pull
    }

    /// The version with which a heartbeat replaces the broker's filters.
    fn next_version(&self) -> i64 {
        let versions = self.group.subscriptions.values().map(|one| one.version);
        versions.max().unwrap_or(0).saturating_add(1)
    }

    /// Fails if some other member pops and this one pulls, or the other way round.
    pub(crate) async fn check_mode(&self, context: &Context, at: &Replica) -> Result<(), Error> {
        let settings = &context.settings;
        let me = context.brokers.client().id();
        let others = || self.group.members.iter().map(|it| &it.client_id).filter(|id| *id != me);
        let says_pop = self.group.consume_type == ConsumeType::Pop;
        // The brokers' record is that of the last heartbeat, and Java's is the same in both modes. So
        // a member of each client is asked, unless all use rktmq and that record already agrees.
        let foreign = others().find(|id| self.foreign.contains(*id));
        let native =
            others().find(|id| !self.foreign.contains(*id)).filter(|_| says_pop || settings.pops);
        let can_ask =
            context.brokers.link().capabilities().await.is_ok_and(|it| it.reaches_members());
        for id in foreign.into_iter().chain(native) {
            let is_native = native == Some(id);
            let reported = if can_ask { pops(context, at, id, is_native).await } else { None };
            let other_pops = reported.or(is_native.then_some(says_pop));
            if other_pops.is_some_and(|it| it != settings.pops) {
                let (theirs, ours) =
                    if settings.pops { ("pulls", "pop") } else { ("pops", "pull") };
                let text = format!(
                    "the running member {id:?} of group {} {theirs}, and this one would {ours}; stop \
                     all members before you change that",
                    settings.group
                );
                return Err(Error::new(ErrorKind::Invalid, text));
            }
        }
        Ok(())
    }

    /// Each member commits past what its own filter rejects, so a difference would be lost.
    pub(crate) fn check_agreement(&self, context: &Context) -> Result<(), Error> {
        let Some(difference) = self.difference(context) else { return Ok(()) };
        let text = format!(
            "the running members of group {} {difference}; use another group, or set \
             replace_subscriptions if the change is meant",
            context.settings.group
        );
        Err(Error::new(ErrorKind::Invalid, text))
    }

    fn difference(&self, context: &Context) -> Option<String> {
        let group = &self.group;
        if group.message_model != message_model(context) {
            return Some(match group.message_model {
                MessageModel::Clustering => {
                    "share their queues, and this one is broadcasting".into()
                }
                MessageModel::Broadcasting => "are broadcasting, and this one is not".into(),
            });
        }
        let wire = |topic: &str| context.brokers.wire_name(topic);
        // Java's pull consumers do not read the retry topic.
        let retry_topic = wire(&context.settings.retry_topic());
        let mut theirs: BTreeMap<&String, &Subscription> = group.subscriptions.iter().collect();
        theirs.remove(&retry_topic);
        let ours: BTreeMap<String, &Filter> =
            context.settings.subscriptions().map(|(topic, filter)| (wire(topic), filter)).collect();
        if !ours.keys().eq(theirs.keys().copied()) {
            return Some(format!(
                "read the topics {:?}, and this one {:?}",
                theirs.keys(),
                ours.keys()
            ));
        }
        let (topic, filter) =
            ours.iter().find(|(topic, ours)| Filter::of(theirs[topic]) != ***ours)?;
        let theirs = &theirs[topic].expression;
        let ours = filter.subscription(topic, 0).expression;
        Some(format!("filter topic {topic} by {theirs:?}, and this one by {ours:?}"))
    }
}

/// Brokers keep one filter for each topic, which may be that of a member who has left. New members
/// would then be refused for ever. So each member puts its own back when it sees another, and what
/// brokers have is soon the filter of some running member.
#[derive(Default)]
pub(crate) struct Restating {
    last: Option<Instant>,
}

impl Restating {
    pub(crate) fn compare(
        &mut self,
        context: &Context,
        registration: &Registration,
        roster: &Roster,
        has_one_left: bool,
    ) {
        let Err(difference) = roster.check_agreement(context) else { return };
        if !has_one_left {
            context.events.error(difference);
        }
        // Other clients pull by the brokers' filter, and would miss messages under ours. And a
        // heartbeat with other topics makes the brokers notify everyone, so it must not answer that.
        let is_due = has_one_left || self.last.is_none_or(|last| last.elapsed() >= RESTATING_PAUSE);
        if roster.foreign.is_empty() && is_due {
            self.last = Some(Instant::now());
            registration.set_subscriptions(subscriptions(context, roster.next_version()));
        }
    }
}

/// `None` if the member does not tell. One of Java's that has no queue yet may do either.
async fn pops(context: &Context, at: &Replica, id: &str, is_native: bool) -> Option<bool> {
    let consumer_group = context.settings.group.clone();
    let request = GetRunningInfo { consumer_group, client_id: id.into(), stacks: false };
    let info = timeout(REPORT_TIME, context.brokers.call(at, request)).await.ok()?.ok()?;
    let pulls = info.queues.keys().any(|queue| !queue.topic.starts_with(RETRY_PREFIX));
    (is_native || pulls || info.pops()).then(|| info.pops())
}
