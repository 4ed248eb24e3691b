//! What a broker knows of the group's members, and whether this member agrees with them.

use std::collections::{BTreeMap, BTreeSet};

use rktmq_client::link::Replica;
use rktmq_client::{Error, ErrorKind, Filter};
use rktmq_protocol::ResponseCode;
use rktmq_protocol::consumer::{Connections, GetConnections};
use rktmq_protocol::heartbeat::{ConsumeType, MessageModel, Subscription};

use crate::context::Context;

/// A broker keeps the filter with the highest version. With this one, we can never replace the
/// filter of another member by accident.
pub(crate) const LOWEST_VERSION: i64 = 1;

/// This member's subscriptions, under wire names.
pub(crate) fn subscriptions(context: &Context, version: i64) -> Vec<Subscription> {
    let wire = |topic: &str| context.brokers.wire_name(topic);
    let filters = context.settings.filters.iter();
    filters.map(|(topic, filter)| filter.subscription(&wire(topic), version)).collect()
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

    /// Whether only the holder of a queue's lock commits its offset.
    pub(crate) fn respects_locks(&self) -> bool {
        let members = &self.group.members;
        let ids: BTreeSet<&String> = members.iter().map(|member| &member.client_id).collect();
        self.foreign.is_empty() && ids.len() == members.len()
    }

    /// Whether the last heartbeat came from one of Java's pull consumers.
    pub(crate) fn has_pull_consumer(&self) -> bool {
        self.group.consume_type == ConsumeType::Pull
    }

    /// The version with which a heartbeat replaces the broker's filters.
    pub(crate) fn next_version(&self) -> i64 {
        let versions = self.group.subscriptions.values().map(|one| one.version);
        versions.max().unwrap_or(0).saturating_add(1)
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
