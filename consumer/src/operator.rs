//! What a member tells operators' tools, whether it pulls or pops.

use std::sync::Arc;
use std::time::Duration;

use rktmq_protocol::consumer::TopicQueue;
use rktmq_protocol::operator::{ConsumeDirectly, ConsumeReport, ConsumeResult, RunningInfo};
use rktmq_protocol::{DecodeError, Frame, StoredMessage};
use tokio::time::{Instant, sleep, timeout};

use crate::batch::{Batch, Record};
use crate::context::Context;
use crate::outcome::Outcome;
use crate::prepare;
use crate::roster::{LOWEST_VERSION, consume_type, subscriptions};

/// More of the brokers' requests than this are dropped. Operators send few.
pub(crate) const MAX_REQUESTS: usize = 256;
/// A broker waits 10 s for the result of a message that it asked a member to handle.
const HANDLE_TIMEOUT: Duration = Duration::from_secs(9);
const SKIP_POLL: Duration = Duration::from_millis(20);

/// All but its queues.
pub(crate) fn running_info(context: &Context, started_ms: i64) -> RunningInfo {
    let is_ordered = context.settings.has_order() && !context.settings.is_broadcast;
    let mut info = RunningInfo::new(consume_type(context), is_ordered, started_ms);
    info.subscriptions = subscriptions(context, LOWEST_VERSION);
    info.properties.insert(RunningInfo::CAN_SKIP.into(), "true".into());
    let unread = Vec::from_iter(context.troubles.unread_brokers()).join(" ");
    info.properties.insert(RunningInfo::UNREAD_BROKERS.into(), unread.into());
    info
}

/// Waits until the dead letter of a skipped message is no longer on its way.
pub(crate) async fn wait_for_dead_letter(
    is_on_its_way: impl Fn() -> bool,
) -> Result<(), &'static str> {
    let stored = async {
        while is_on_its_way() {
            sleep(SKIP_POLL).await;
        }
    };
    let stored = timeout(HANDLE_TIMEOUT, stored).await;
    stored.map_err(|_| "no broker has stored the dead letter yet, and it keeps trying")
}

/// The error says what stands in the way.
pub(crate) fn skip_report(skipped: Result<(), &str>) -> ConsumeReport {
    let result = if skipped.is_ok() { ConsumeResult::Success } else { ConsumeResult::Later };
    ConsumeReport { result, remark: skipped.err().map(String::from), ..ConsumeReport::default() }
}

/// Gives the application a message that an operator chose. No offset moves, and nothing is retried.
pub(crate) async fn handle_directly(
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
