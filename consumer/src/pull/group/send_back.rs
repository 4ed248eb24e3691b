//! Hands a failed message back, however long that takes.

use std::sync::Arc;

use tokio::time::{Instant, sleep};

use crate::backoff;
use crate::event::Event;
use crate::pull::backlog::SendBack;
use crate::pull::context::Context;
use crate::retry::{Failed, Target};

/// Of this many attempts, the last sends our own copy to any master. The message's own broker may
/// be unable to write, or may no longer have it. The two ways take turns, in case it is the copy
/// that no broker will accept.
const ROUND: u32 = 4;

/// What became of a send-back.
pub(super) enum Sent {
    Stored(SendBack),
    /// The retry is due, and no broker has taken it.
    GivenUp(SendBack),
}

/// Tries until a broker confirms the copy. Dropping the future leaves the message unfinished.
pub(super) async fn send_back(context: Arc<Context>, item: SendBack) -> Sent {
    let queue = &*item.batch.queue;
    let offset = item.record().message.queue_offset;
    if let Some(error) = item.record().damage.as_deref().filter(|_| !item.is_repeat()) {
        context.events.emit(Event::Damaged { queue: queue.clone(), offset, error: error.clone() });
    }
    let failed = Failed { record: item.record(), queue, target: item.target };
    for attempt in 1_u32.. {
        let ends_round = attempt.is_multiple_of(ROUND);
        let stored = if ends_round {
            failed.store_anywhere(&context).await
        } else {
            failed.store_at_home(&context, item.is_repeat()).await
        };
        let Err(error) = stored else { break };
        let topic = &queue.topic;
        context.brokers.suspect(topic);
        context.events.error(error.context(format!("cannot store a failed message of {topic}")));
        if ends_round && item.gives_up_at.is_some_and(|time| time <= Instant::now()) {
            return Sent::GivenUp(item);
        }
        sleep(backoff(attempt.saturating_add(2))).await;
    }
    if item.target == Target::DeadLetters && !item.is_repeat() {
        context.meters.dead_letter();
        context.events.emit(Event::DeadLettered { queue: queue.clone(), offset });
    }
    Sent::Stored(item)
}
