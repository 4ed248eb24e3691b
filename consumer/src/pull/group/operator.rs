//! Answers what operators' tools ask of a running member.

use std::sync::Arc;
use std::time::{Duration, SystemTime};

use rktmq_client::link::{ServerRequest, epoch_ms};
use rktmq_protocol::consumer::TopicQueue;
use rktmq_protocol::heartbeat::ConsumeType;
use rktmq_protocol::operator::{ConsumeDirectly, ConsumeReport, ConsumeResult, GetMemberOffsets};
use rktmq_protocol::operator::{MemberOffsets, NewOffsets, QueueInfo, RunningInfo};
use rktmq_protocol::{DecodeError, Frame, RequestCode, ResponseCode, StoredMessage};
use tokio::time::{Instant, timeout};

use crate::batch::{Batch, Record};
use crate::context::Context;
use crate::outcome::Outcome;
use crate::roster::{LOWEST_VERSION, subscriptions};

/// A broker waits 10 s for the result of a message that it asked a member to handle.
const HANDLE_TIMEOUT: Duration = Duration::from_secs(9);

/// The new offsets in a reset request, under the user's names.
pub(super) fn new_offsets(
    context: &Context,
    frame: &Frame,
) -> Result<Vec<(TopicQueue, i64)>, DecodeError> {
    let namespace = context.brokers.link().namespace();
    let mut offsets: Vec<(TopicQueue, i64)> =
        frame.parse::<NewOffsets>()?.offsets.into_iter().collect();
    for (queue, _) in &mut offsets {
        queue.topic = namespace.bare(&queue.topic);
    }
    offsets.retain(|(_, offset)| *offset >= 0);
    Ok(offsets)
}

pub(super) async fn answer(context: Arc<Context>, started_ms: i64, request: ServerRequest) {
    let (frame, ok) = (&request.frame, ResponseCode::SUCCESS);
    let response: Result<Frame, DecodeError> = match frame.request_code() {
        RequestCode::GET_CONSUMER_STATUS_FROM_CLIENT => {
            frame.parse().map(|asked| frame.response(ok, &member_offsets(&context, asked)))
        }
        RequestCode::GET_CONSUMER_RUNNING_INFO => {
            Ok(frame.response(ok, &running_info(&context, started_ms)))
        }
        RequestCode::CONSUME_MESSAGE_DIRECTLY => {
            handle_directly(&context, frame).await.map(|report| frame.response(ok, &report))
        }
        _ => Ok(frame.response(ResponseCode::REQUEST_CODE_NOT_SUPPORTED, &())),
    };
    request.respond(response.unwrap_or_else(|error| {
        let mut refusal = frame.response(ResponseCode::SYSTEM_ERROR, &());
        refusal.remark = error.to_string();
        refusal
    }));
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
    let is_locked = settings.order.is_ordered() && !settings.is_broadcast;
    let mut info = RunningInfo::new(ConsumeType::Push, is_locked, started_ms);
    info.subscriptions = subscriptions(context, LOWEST_VERSION);
    for feed in context.dispatcher.feeds() {
        let status = feed.status();
        let queue = QueueInfo {
            commit_offset: status.offset,
            buffered_min_offset: status.offset,
            buffered_max_offset: feed.state().backlog.pulled_to() - 1,
            buffered_count: status.buffered as i32,
            buffered_mib: (status.buffered_bytes >> 20) as i32,
            locked: is_locked,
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

/// Gives the application a message that an operator chose. No offset moves, and nothing is retried.
async fn handle_directly(context: &Context, frame: &Frame) -> Result<ConsumeReport, DecodeError> {
    let (asked, started) = (frame.parse::<ConsumeDirectly>()?, Instant::now());
    let mut messages: Vec<StoredMessage> = frame.parse()?;
    let (Some(mut message), true) = (messages.pop(), messages.is_empty()) else {
        return Err(DecodeError::new("the request does not hold exactly one message"));
    };
    let decompress = move || message.decompress(Frame::MAX_BYTES).map(|()| message);
    let mut message = tokio::task::spawn_blocking(decompress).await.map_err(DecodeError::new)??;
    let namespace = context.brokers.link().namespace();
    let queue = TopicQueue {
        topic: namespace.bare(&message.topic),
        broker_name: asked.broker_name.unwrap_or_default(),
        queue_id: message.queue_id as u32,
    };
    context.restore_names(&queue, &mut message);

    let batch =
        Batch { queue: Arc::new(queue), records: vec![Record::intact(message)], charge: None };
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
        ordered: context.settings.order.is_ordered(),
        auto_commit: true,
        result,
        remark,
        spent_ms: started.elapsed().as_millis() as i64,
    })
}
