//! Answers what operators' tools ask of a member that pulls.

use std::sync::Arc;
use std::time::SystemTime;

use rktmq_client::link::{Question, epoch_ms};
use rktmq_protocol::consumer::TopicQueue;
use rktmq_protocol::operator::{
    GetMemberOffsets, MemberOffsets, QueueInfo, RunningInfo, SkipMessage,
};

use crate::operator::{self, handle_directly, skip_report, wait_for_dead_letter};
use crate::pull::context::Context;

pub(super) async fn answer(context: Arc<Context>, started_ms: i64, question: Question) {
    match question {
        Question::Offsets(asked, answer) => answer.give(Ok(member_offsets(&context, asked))),
        Question::RunningInfo(answer) => answer.give(Ok(running_info(&context, started_ms))),
        Question::Handle(asked, message, answer) => {
            answer.give(handle_directly(&context, asked, *message).await);
        }
        Question::Skip(asked, answer) => answer.give(Ok(skip_report(skip(&context, &asked).await))),
    }
}

fn wire_queue(context: &Context, queue: &TopicQueue) -> TopicQueue {
    TopicQueue { topic: context.brokers.wire_name(&queue.topic), ..queue.clone() }
}

fn member_offsets(context: &Context, asked: GetMemberOffsets) -> MemberOffsets {
    let mut answer = MemberOffsets::default();
    for feed in context.dispatcher.feeds() {
        let queue = wire_queue(context, &feed.queue);
        if queue.topic == asked.topic {
            answer.offsets.insert(queue, feed.state().backlog.offset());
        }
    }
    answer
}

fn running_info(context: &Context, started_ms: i64) -> RunningInfo {
    let (settings, now_ms) = (&context.settings, epoch_ms(SystemTime::now()));
    let mut info = operator::running_info(context, started_ms);
    for feed in context.dispatcher.feeds() {
        let status = feed.status();
        let queue = QueueInfo {
            commit_offset: status.offset,
            buffered_min_offset: status.offset,
            buffered_max_offset: feed.state().backlog.pulled_to() - 1,
            buffered_count: status.buffered as i32,
            buffered_mib: (status.buffered_bytes >> 20) as i32,
            locked: !settings.is_broadcast && settings.is_ordered(&feed.queue.topic),
            // `group reset` sees by this that the queue was begun again.
            last_lock_timestamp: epoch_ms(feed.began),
            // mqadmin calls a queue blocked when this is over a minute ago.
            last_consume_timestamp: now_ms
                - status.oldest_unsettled.unwrap_or_default().as_millis() as i64,
            ..QueueInfo::default()
        };
        info.queues.insert(wire_queue(context, &status.queue), queue);
    }
    info
}

/// Returns once the dead letter is stored, or says what stands in the way.
async fn skip(context: &Context, asked: &SkipMessage) -> Result<(), &'static str> {
    let queue = TopicQueue {
        topic: context.brokers.link().namespace().bare(&asked.topic),
        broker_name: asked.queue_broker.clone(),
        queue_id: asked.queue_id,
    };
    let feed = context.dispatcher.feed(&queue).ok_or("it is not reading the queue")?;
    let place = feed.skip(&asked.id)?;
    wait_for_dead_letter(|| feed.state().backlog.is_sending_back(place)).await?;
    if feed.state().backlog.has_ended() {
        return Err("it has stopped reading the queue meanwhile");
    }
    Ok(())
}
