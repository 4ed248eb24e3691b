//! What must be true before a consumer may join its group.

use std::time::{Duration, SystemTime};

use futures_util::future::join_all;
use futures_util::stream::{FuturesUnordered, StreamExt};
use rktmq_client::link::{GroupEvent, Registration, Replica, Role, epoch_ms};
use rktmq_client::{Error, ErrorKind, Start};
use rktmq_protocol::ResponseCode;
use rktmq_protocol::consumer::{CheckFilter, TopicQueue};
use rktmq_protocol::heartbeat::{ConsumeFrom, ConsumerData};
use tokio::time::{Instant, sleep};

use crate::context::Context;
use crate::roster::{LOWEST_VERSION, Roster, consume_type, message_model, subscriptions};

/// Brokers keep the filter of a member that has just left, until the others have put theirs back.
const SETTLING_TIME: Duration = Duration::from_secs(3);
const SETTLING_PAUSE: Duration = Duration::from_millis(250);

pub(crate) async fn check_subscriptions(context: &Context) -> Result<(), Error> {
    find_topics(context).await?;
    check_sql_filters(context).await?;
    check_mode(context).await?;
    if !context.settings.replace_subscriptions {
        wait_for_agreement(context).await?;
    }
    Ok(())
}

pub(crate) async fn register(
    context: &Context,
    on_event: impl Fn(GroupEvent) + Send + Sync + 'static,
) -> Result<Registration, Error> {
    let settings = &context.settings;
    let registration = context.brokers.link().join(Role::Consumer(heartbeat(context)), on_event)?;
    let servers = context.brokers.all();
    let mut joined = registration.announce(servers.iter().map(|server| &server.address)).await;
    if joined.is_ok() && !settings.replace_subscriptions {
        // Of two members that start together, both may have found the group empty.
        joined = compare_with_members(context).await;
    }
    if joined.is_ok() && settings.pops {
        joined = check_mode(context).await;
    }
    if let Err(error) = joined {
        registration.unregister().await;
        return Err(error);
    }
    Ok(registration)
}

fn heartbeat(context: &Context) -> ConsumerData {
    let replaces = context.settings.replace_subscriptions;
    let version = if replaces { epoch_ms(SystemTime::now()) } else { LOWEST_VERSION };
    ConsumerData {
        group: context.brokers.wire_name(&context.settings.group),
        consume_type: consume_type(context),
        message_model: message_model(context),
        consume_from_where: match context.settings.start {
            Start::Earliest => ConsumeFrom::FirstOffset,
            Start::Latest => ConsumeFrom::LastOffset,
            Start::At(_) => ConsumeFrom::Timestamp,
        },
        subscriptions: subscriptions(context, version),
        unit_mode: false,
    }
}

async fn find_topics(context: &Context) -> Result<(), Error> {
    let Context { settings, brokers, .. } = context;
    let look_up = async |topic: &String| {
        // Another consumer of this client may be keeping the route of a topic that is gone.
        let plain = brokers.link().watch_route(&brokers.wire_name(topic));
        brokers.routes()[topic].refresh().await?;
        plain.get().await
    };
    let lookups: Vec<_> = settings.subscriptions().map(|(topic, _)| look_up(topic)).collect();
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

/// Members that pull and members that pop would move one offset, and repeat each other's messages.
async fn check_mode(context: &Context) -> Result<(), Error> {
    let servers = context.brokers.all();
    let ask = async |to: &Replica| Ok::<_, Error>((to.clone(), Roster::ask(context, to).await?));
    let mut answers: FuturesUnordered<_> = servers.iter().map(ask).collect();
    while let Some(answer) = answers.next().await {
        match answer {
            Ok((to, Some(roster))) => return roster.check_mode(context, &to).await,
            Ok((_, None)) => break,
            // The comparison of subscriptions reports this.
            Err(_) => {}
        }
    }
    Ok(())
}

async fn wait_for_agreement(context: &Context) -> Result<(), Error> {
    let deadline = Instant::now() + SETTLING_TIME;
    loop {
        match compare_with_members(context).await {
            Err(error) if error.kind() == ErrorKind::Invalid && Instant::now() < deadline => {}
            result => return result,
        }
        sleep(SETTLING_PAUSE).await;
    }
}

/// Fails if the group's running members want other messages than this one.
async fn compare_with_members(context: &Context) -> Result<(), Error> {
    let servers = context.brokers.all();
    let mut answers: FuturesUnordered<_> =
        servers.iter().map(|to| Roster::ask(context, to)).collect();
    let mut difference: Option<Error> = None;
    let mut failure: Option<Error> = None;
    // The first broker that has no objection will do, so that one which is down holds nothing up.
    // One that objects may only be keeping the filter of a member that never reached the others.
    while let Some(answer) = answers.next().await {
        match answer {
            Ok(Some(roster)) => match roster.check_agreement(context) {
                Ok(()) => return Ok(()),
                Err(error) => difference = Some(error),
            },
            Ok(None) if difference.is_none() => return Ok(()),
            Ok(None) => {}
            Err(error) => failure = Some(error),
        }
    }
    match difference.or(failure) {
        Some(error) if matches!(error.kind(), ErrorKind::Denied | ErrorKind::Unsupported) => {
            context.events.error(error.context("cannot compare subscriptions with the group's"));
            Ok(())
        }
        Some(error) => Err(error),
        None => Ok(()),
    }
}
