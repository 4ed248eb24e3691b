//! What must be true before a consumer may join its group.

use std::collections::BTreeMap;
use std::time::SystemTime;

use futures_util::future::{join_all, select_ok};
use futures_util::stream::{self, StreamExt, TryStreamExt};
use rktmq_client::link::{GroupEvent, Registration, Role, epoch_ms};
use rktmq_client::{Error, ErrorKind, Filter, Start};
use rktmq_protocol::ResponseCode;
use rktmq_protocol::consumer::{CheckFilter, Connections, GetConnections, TopicQueue};
use rktmq_protocol::heartbeat::{
    ConsumeFrom, ConsumeType, ConsumerData, MessageModel, Subscription,
};

use crate::brokers::Location;
use crate::context::Context;

/// How many queues are asked at once about their start points.
const START_REQUESTS: usize = 16;

pub(super) async fn join(
    context: &Context,
    on_event: impl Fn(GroupEvent) + Send + Sync + 'static,
) -> Result<Registration, Error> {
    let settings = &context.settings;
    find_topics(context).await?;
    check_sql_filters(context).await?;
    check_offset_store(context).await?;
    if !settings.replace_subscriptions {
        compare_with_members(context).await?;
    }
    if settings.start != Start::Earliest {
        for (topic, _) in settings.subscriptions() {
            store_start_points(context, topic).await?;
        }
    }

    let registration = context.brokers.link().join(Role::Consumer(heartbeat(context)), on_event)?;
    let servers = context.brokers.all();
    let mut joined = registration.announce(servers.iter().map(|server| &server.address)).await;
    if joined.is_ok() && !settings.replace_subscriptions {
        // Of two members that start together, both may have found the group empty.
        joined = compare_with_members(context).await;
    }
    if let Err(error) = joined {
        registration.unregister().await;
        return Err(error);
    }
    Ok(registration)
}

/// The group's subscriptions, under wire names.
pub(super) fn subscriptions(context: &Context) -> Vec<Subscription> {
    // A broker keeps the filter with the highest version. With the lowest one, we can never replace
    // the filter of another member by accident.
    let version =
        if context.settings.replace_subscriptions { epoch_ms(SystemTime::now()) } else { 1 };
    let wire = |topic: &str| context.brokers.wire_name(topic);
    let filters = context.settings.filters.iter();
    filters.map(|(topic, filter)| filter.subscription(&wire(topic), version)).collect()
}

fn heartbeat(context: &Context) -> ConsumerData {
    ConsumerData {
        group: context.brokers.wire_name(&context.settings.group),
        // As Java's push consumer, which also reads the retry topic. Brokers may refuse other kinds.
        consume_type: ConsumeType::Push,
        message_model: message_model(context),
        consume_from_where: match context.settings.start {
            Start::Earliest => ConsumeFrom::FirstOffset,
            Start::Latest => ConsumeFrom::LastOffset,
            Start::At(_) => ConsumeFrom::Timestamp,
        },
        subscriptions: subscriptions(context),
        unit_mode: false,
    }
}

fn message_model(context: &Context) -> MessageModel {
    if context.settings.is_broadcast {
        MessageModel::Broadcasting
    } else {
        MessageModel::Clustering
    }
}

async fn find_topics(context: &Context) -> Result<(), Error> {
    let (settings, routes) = (&context.settings, context.brokers.routes());
    let lookups = settings.subscriptions().map(|(topic, _)| routes[topic].refresh());
    for found in join_all(lookups).await {
        match found {
            Err(error) if !settings.wait_for_topics || error.kind() != ErrorKind::TopicNotFound => {
                return Err(error);
            }
            _ => {}
        }
    }
    Ok(())
}

/// A store that cannot be opened would otherwise leave the consumer running with nothing to read.
async fn check_offset_store(context: &Context) -> Result<(), Error> {
    let topics = context.settings.filters.keys();
    let mut queues = topics.flat_map(|topic| context.brokers.queues(topic).unwrap_or_default());
    if context.settings.is_broadcast
        && let Some(queue) = queues.next()
    {
        context.load_offset(&queue).await?;
    }
    Ok(())
}

/// A filter that a broker refuses would otherwise show only as an error on every pull.
async fn check_sql_filters(context: &Context) -> Result<(), Error> {
    let brokers = &context.brokers;
    for (topic, filter) in context.settings.subscriptions().filter(|(_, filter)| filter.is_sql()) {
        let queues: Vec<TopicQueue> = brokers.queues(topic).unwrap_or_default();
        let Some(to) = queues.iter().find_map(|queue| brokers.master(queue).ok()) else { continue };
        let request = CheckFilter {
            client_id: brokers.client().id().into(),
            consumer_group: context.settings.group.clone(),
            subscription: filter.subscription(topic, 1),
        };
        if let Err(error) = brokers.call(&to, request).await
            && error.code().is_some()
        {
            let remedy = match error.code() {
                Some(ResponseCode::SYSTEM_ERROR) => " (brokers need enablePropertyFilter=true)",
                _ => "",
            };
            return Err(
                error.context(format!("cannot use the SQL filter on topic {topic}{remedy}"))
            );
        }
    }
    Ok(())
}

/// Fails if the group's running members want other messages than this one. Each member commits
/// past what its own filter rejects, so the difference would be lost.
pub(super) async fn compare_with_members(context: &Context) -> Result<(), Error> {
    let servers = context.brokers.all();
    if servers.is_empty() {
        return Ok(());
    }
    // The first broker to answer will do, so that one which is down holds nothing up.
    let group = match select_ok(servers.iter().map(|to| Box::pin(describe(context, to)))).await {
        Ok((Some(group), _)) => group,
        Ok((None, _)) => return Ok(()),
        Err(error) if matches!(error.kind(), ErrorKind::Denied | ErrorKind::Unsupported) => {
            context.events.error(error.context("cannot compare subscriptions with the group's"));
            return Ok(());
        }
        Err(error) => return Err(error),
    };
    match difference(context, &group) {
        None => Ok(()),
        Some(difference) => {
            let text = format!(
                "the running members of group {} {difference}; use another group, or set \
                 replace_subscriptions if the change is meant",
                context.settings.group
            );
            Err(Error::new(ErrorKind::Invalid, text))
        }
    }
}

/// `None` if the group has no members.
async fn describe(context: &Context, to: &Location) -> Result<Option<Connections>, Error> {
    let request =
        GetConnections { consumer_group: context.settings.group.clone(), broker_name: to.name() };
    match context.brokers.call(to, request).await {
        Ok(group) => Ok(Some(group).filter(|group| !group.members.is_empty())),
        Err(error) if error.code() == Some(ResponseCode::CONSUMER_NOT_ONLINE) => Ok(None),
        Err(error) => Err(error),
    }
}

fn difference(context: &Context, group: &Connections) -> Option<String> {
    if group.message_model != message_model(context) {
        return Some(match group.message_model {
            MessageModel::Clustering => "share their queues, and this one is broadcasting".into(),
            MessageModel::Broadcasting => "are broadcasting, and this one is not".into(),
        });
    }
    let wire = |topic: &str| context.brokers.wire_name(topic);
    // Java's pull consumers do not read the retry topic, which harms nobody.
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
    let (topic, filter) = ours.iter().find(|(topic, ours)| Filter::of(theirs[topic]) != ***ours)?;
    let (theirs, ours) = (&theirs[topic].expression, filter.subscription(topic, 0).expression);
    Some(format!("filter topic {topic} by {theirs:?}, and this one by {ours:?}"))
}

/// Whether the group has stored an offset for any of these queues.
async fn has_offsets(context: &Context, queues: &[TopicQueue]) -> Result<bool, Error> {
    let brokers = &context.brokers;
    let has_offset = |queue: TopicQueue| async move {
        Ok::<bool, Error>(match context.load_offset(&queue).await? {
            Some(0) if !context.settings.is_broadcast => brokers.may_have_offsets(&queue).await,
            stored => stored.is_some(),
        })
    };
    let mut answers =
        stream::iter(queues.to_vec()).map(has_offset).buffer_unordered(START_REQUESTS);
    let mut failure: Option<Error> = None;
    while let Some(answer) = answers.next().await {
        match answer {
            Ok(true) => return Ok(true),
            Ok(false) => {}
            Err(error) => failure = Some(error),
        }
    }
    failure.map_or(Ok(false), |error| Err(error.context("cannot tell whether the group is new")))
}

/// Applies the start rule, if the group has never read the topic, by storing an offset for every
/// queue. From then on, a queue without an offset can only be a new one.
async fn store_start_points(context: &Context, topic: &str) -> Result<(), Error> {
    let (brokers, start) = (&context.brokers, context.settings.start);
    let queues: Vec<TopicQueue> = brokers.queues(topic).unwrap_or_default();
    if has_offsets(context, &queues).await? {
        return Ok(());
    }

    // All points are found before any is stored, so that a failure seldom leaves some without one.
    let find = |queue: TopicQueue| async move {
        let offset = brokers.find(&queue, start).await?;
        // A 5.x broker accepts no commit for a group that it has not yet created.
        brokers.peek(&queue, offset).await?;
        Ok::<(TopicQueue, i64), Error>((queue, offset))
    };
    let points: Vec<(TopicQueue, i64)> = stream::iter(queues.clone())
        .map(find)
        .buffer_unordered(START_REQUESTS)
        .try_collect()
        .await?;
    // A member that started at the same time may have stored earlier points, and begun to read.
    if has_offsets(context, &queues).await? {
        return Ok(());
    }
    let store = |(queue, offset): (TopicQueue, i64)| async move {
        context.store_offset(&queue, offset).await
    };
    stream::iter(points).map(store).buffer_unordered(START_REQUESTS).try_collect().await
}
