//! Answers what operators' tools ask of a running member.

use std::sync::Arc;
use std::time::{Duration, SystemTime};

use rktmq_client::link::{Question, epoch_ms};
use rktmq_protocol::consumer::TopicQueue;
use rktmq_protocol::heartbeat::ConsumeType;
use rktmq_protocol::operator::{ConsumeDirectly, ConsumeReport, ConsumeResult, GetMemberOffsets};
use rktmq_protocol::operator::{MemberOffsets, QueueInfo, RunningInfo, SkipMessage};
use rktmq_protocol::{DecodeError, Frame, StoredMessage};
use tokio::time::{Instant, sleep, timeout};

use crate::batch::{Batch, Record};
use crate::outcome::Outcome;
use crate::prepare;
use crate::pull::context::Context;
use crate::roster::{LOWEST_VERSION, subscriptions};

/// A broker waits 10 s for the result of a message that it asked a member to handle.
const HANDLE_TIMEOUT: Duration = Duration::from_secs(9);
const SKIP_POLL: Duration = Duration::from_millis(20);

pub(super) async fn answer(context: Arc<Context>, started_ms: i64, question: Question) {
    match question {
        Question::Offsets(asked, answer) => answer.give(Ok(member_offsets(&context, asked))),
        Question::RunningInfo(answer) => answer.give(Ok(running_info(&context, started_ms))),
        Question::Handle(asked, message, answer) => {
            answer.give(handle_directly(&context, asked, *message).await);
        }
        Question::Skip(asked, answer) => {
            let remark = skip(&context, &asked).await.err().map(String::from);
            let result =
                if remark.is_none() { ConsumeResult::Success } else { ConsumeResult::Later };
            answer.give(Ok(ConsumeReport { result, remark, ..ConsumeReport::default() }));
        }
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
    let is_locked = settings.has_order() && !settings.is_broadcast;
    let mut info = RunningInfo::new(ConsumeType::Push, is_locked, started_ms);
    info.subscriptions = subscriptions(context, LOWEST_VERSION);
    info.properties.insert(RunningInfo::CAN_SKIP.into(), "true".into());
    let unread = Vec::from_iter(context.troubles.unread_brokers()).join(" ");
    info.properties.insert(RunningInfo::UNREAD_BROKERS.into(), unread.into());
    for feed in context.dispatcher.feeds() {
        let status = feed.status();
        let queue = QueueInfo {
            commit_offset: status.offset,
            buffered_min_offset: status.offset,
            buffered_max_offset: feed.state().backlog.pulled_to() - 1,
            buffered_count: status.buffered as i32,
            buffered_mib: (status.buffered_bytes >> 20) as i32,
            locked: is_locked && settings.is_ordered(&feed.queue.topic),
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
    let stored = async {
        while feed.state().backlog.is_sending_back(place) {
            sleep(SKIP_POLL).await;
        }
    };
    let stored = timeout(HANDLE_TIMEOUT, stored).await;
    stored.map_err(|_| "no broker has stored the dead letter yet, and it keeps trying")?;
    if feed.state().backlog.has_ended() {
        return Err("it has stopped reading the queue meanwhile");
    }
    Ok(())
}

/// Gives the application a message that an operator chose. No offset moves, and nothing is retried.
async fn handle_directly(
    context: &Context,
    asked: ConsumeDirectly,
    mut message: StoredMessage,
) -> Result<ConsumeReport, DecodeError> {
    let started = Instant::now();
    let decompress = move || message.decompress(Frame::MAX_BYTES).map(|()| message);
    let mut message = tokio::task::spawn_blocking(decompress).await.map_err(DecodeError::new)??;
    let namespace = context.brokers.link().namespace();
    let queue = TopicQueue {
        topic: namespace.bare(&message.topic),
        broker_name: asked.broker_name.unwrap_or_default(),
        queue_id: message.queue_id as u32,
    };
    prepare::restore_names(context, &mut message, context.settings.is_retry_topic(&queue.topic));

    let records = vec![Record::intact(message)];
    let batch = Batch { queue: Arc::new(queue), records, charge: None };
    let (result, remark) =
        match timeout(HANDLE_TIMEOUT, context.dispatcher.deliver_directly(batch)).await {
            Ok(Ok(Outcome::Ack)) => (ConsumeResult::Success, None),
            Ok(Ok(_)) => (ConsumeResult::Later, None),
            _ => (
                ConsumeResult::Later,
                Some("the application did not settle the message in time".into()),
            ),
        };
    Ok(ConsumeReport {
        ordered: context.settings.has_order(),
        auto_commit: true,
        result,
        remark,
        spent_ms: started.elapsed().as_millis() as i64,
    })
}
