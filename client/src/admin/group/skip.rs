//! Having a running member make a stuck message a dead letter.

use std::sync::Arc;
use std::time::Duration;

use rktmq_protocol::consumer::TopicQueue;
use rktmq_protocol::operator::{ConsumeReport, ConsumeResult, SkipMessage};
use rktmq_protocol::{Frame, InvalidInput};
use tokio::time::Instant;

use super::lag::lag;
use super::members::{GroupMember, members};
use super::servers::Servers;
use crate::admin::listing::Listing;
use crate::admin::read::{Finder, Found};
use crate::error::{Error, ErrorKind};
use crate::link::Link;
use crate::link::requester::parse;

/// A broker waits 10 s for the member's answer.
const ANSWER_TIME: Duration = Duration::from_secs(12);

/// What a [skip](super::Group::skip) will do.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct SkipPlan {
    /// The topic that holds the message, which is the retry topic for one that has come back.
    pub topic: String,
    /// The message and its queue.
    pub message: Found,
    /// The id of the member that reads that queue.
    pub member: String,
    /// The queue under the member's name for it.
    owned: TopicQueue,
}

pub(super) async fn plan(
    link: &Arc<Link>,
    servers: &Servers<'_>,
    id: &str,
) -> Result<SkipPlan, Error> {
    link.refuse_proxy("reach a group's members").await?;
    let members = members(servers).await?.items;
    if members.is_empty() {
        let text = format!("group {} has no running member to skip a message", servers.group);
        return Err(Error::new(ErrorKind::Unsupported, text));
    }
    let mut failures: Listing<()> = Listing::default();
    let queues = failures.absorb(lag(servers, None, &members).await?);
    let mut is_finished = false;
    for of_topic in queues.chunk_by(|a, b| a.topic == b.topic) {
        let topic: &str = &of_topic[0].topic;
        for message in failures.absorb(Finder::new(link, topic).await?.by_id(id).await?) {
            let Some(queue) = of_topic.iter().find(|it| it.queue == message.queue) else {
                continue;
            };
            if queue.is_popped {
                return plan_for_pop(topic, message, &members);
            } else if queue.offset.is_some_and(|offset| message.queue_offset < offset) {
                is_finished = true;
                continue;
            }
            return plan_for(topic, message, &members);
        }
    }
    failures.complete()?;
    let problem = match is_finished {
        true => format!("group {} has finished that message", servers.group),
        false => format!("no topic of group {} has a message {id:?}", servers.group),
    };
    Err(InvalidInput::new("id", problem).into())
}

fn plan_for(topic: &str, message: Found, members: &[GroupMember]) -> Result<SkipPlan, Error> {
    let queue = &message.queue;
    let owner = members.iter().find_map(|it| Some((it, it.owned(topic, queue)?.clone())));
    let Some((member, owned)) = owner else {
        let text = format!("no member says that it reads {topic} {queue}; try again soon");
        return Err(Error::new(ErrorKind::Busy, text));
    };
    if !member.report.as_ref().is_ok_and(|report| report.can_skip) {
        let text = format!(
            "member {:?} reads {topic} {queue}, and its client cannot skip a message; use a reset",
            member.id
        );
        return Err(Error::new(ErrorKind::Unsupported, text));
    }
    Ok(SkipPlan { topic: topic.into(), message, member: member.id.clone(), owned })
}

/// No broker knows which member has a popped message, and a member names only its oldest.
fn plan_for_pop(topic: &str, message: Found, members: &[GroupMember]) -> Result<SkipPlan, Error> {
    let has_it = |member: &&GroupMember| {
        let oldest = member.report.iter().flat_map(|report| &report.oldest_unfinished).next();
        oldest.is_some_and(|(id, _)| id == message.id())
    };
    let Some(member) = members.iter().find(has_it) else {
        let problem = "no member has it as its oldest unfinished message; doctor names those";
        return Err(InvalidInput::new("id", problem).into());
    };
    let owned = TopicQueue::new(topic, &message.queue);
    Ok(SkipPlan { topic: topic.into(), message, member: member.id.clone(), owned })
}

pub(super) async fn apply(link: &Link, group: &str, plan: &SkipPlan) -> Result<(), Error> {
    let request = SkipMessage {
        consumer_group: group.into(),
        client_id: plan.member.clone(),
        offset_id: plan.message.offset_id().to_string(),
        topic: plan.topic.clone(),
        queue_broker: plan.owned.broker_name.clone(),
        queue_id: plan.owned.queue_id,
        id: plan.message.id().into(),
    };
    let master = link.master(&plan.topic, &plan.message.queue).await?.address;
    let frame = Frame::request(&link.renamed(&request));
    let answer = link.request(&master, frame, Instant::now() + ANSWER_TIME).await?;
    let report: ConsumeReport = parse(&master, &answer)?;
    if report.result == ConsumeResult::Success {
        return Ok(());
    }
    let why = report.remark.unwrap_or_default();
    let text = format!("member {:?} has not skipped it: {}", plan.member, why.escape_debug());
    Err(Error::new(ErrorKind::Busy, text))
}
