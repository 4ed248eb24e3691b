//! Where pop cannot work.

use futures_util::stream::{FuturesUnordered, StreamExt};
use rktmq_client::link::Replica;
use rktmq_client::{Error, ErrorKind};
use rktmq_protocol::topic_config::{GetTopicConfig, TopicConfig};
use rktmq_protocol::{Frame, Version};

use crate::context::Context;

fn refusal(cause: impl std::fmt::Display) -> Error {
    Error::new(ErrorKind::Unsupported, format!("{cause}; leave out pop, so that the group pulls"))
}

pub(super) async fn refuse_proxy(context: &Context) -> Result<(), Error> {
    if !context.brokers.link().capabilities().await?.carries_pops() {
        let text = "the 5.x proxy serves pop only over gRPC; connect to the name servers, or leave out pop";
        return Err(Error::new(ErrorKind::Unsupported, text));
    }
    Ok(())
}

/// The first broker of each topic that answers speaks for all, so that one which is down holds
/// nothing up. A broker that differs shows later, in the health check.
pub(super) async fn check_brokers(context: &Context) -> Result<(), Error> {
    for (topic, _) in context.settings.subscriptions() {
        let Ok(route) = context.brokers.route(topic) else { continue };
        if route.data().is_static() {
            return Err(refusal(format_args!("topic {topic} is static, which brokers cannot pop")));
        }
        let masters = route
            .data()
            .brokers
            .iter()
            .filter_map(|it| Replica::of_broker(&route, &it.broker_name));
        let mut answers: FuturesUnordered<_> =
            masters.map(|to| check_topic(context, topic, to)).collect();
        while let Some(answer) = answers.next().await {
            if let Some(verdict) = answer {
                verdict?;
                break;
            }
        }
    }
    Ok(())
}

/// `None` if the broker does not answer.
async fn check_topic(context: &Context, topic: &str, to: Replica) -> Option<Result<(), Error>> {
    let link = context.brokers.link();
    let request = Frame::request(&GetTopicConfig { topic: context.brokers.wire_name(topic) });
    let answer = link.request(&to.address, request, link.deadline()).await.ok()?;
    let version = answer.version;
    if version < Version::V5_1_3 {
        let cause =
            format!("pop needs RocketMQ {}, and {} runs {version}", Version::V5_1_3, to.broker);
        return Some(Err(refusal(cause)));
    }
    // An account may have no right to the topic's settings.
    let attributes = answer.parse::<TopicConfig>().map(|it| it.attributes).unwrap_or_default();
    if attributes.get("queue.type").is_some_and(|kind| kind == "BatchCQ") {
        let cause =
            format!("topic {topic} stores whole batches, whose messages cannot be acked singly");
        return Some(Err(refusal(cause)));
    }
    Some(Ok(()))
}
