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
/// A message's properties may leave 1 KiB, and a copy needs some of that for its origin.
const MAX_REASON_BYTES: usize = 400;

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
    let reason = (item.target == Target::DeadLetters).then(|| dead_reason(&item));
    let SendBack { target, attempts, .. } = item;
    let record = item.record();
    let failed = Failed { record, queue, target, attempts, reason: reason.as_deref() };
    for attempt in 1_u32.. {
        let ends_round = attempt.is_multiple_of(ROUND);
        let stored = if ends_round {
            failed.store_anywhere(&context).await
        } else {
            // A dead letter without its reason is better than none.
            let wants_reason = reason.is_some() && attempt % ROUND < ROUND - 1;
            failed.store_at_home(&context, item.is_repeat() || wants_reason).await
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
    if let Some(reason) = reason.filter(|_| !item.is_repeat()) {
        let message = &record.message;
        context.meters.dead_letter(&message.topic);
        context.events.emit(Event::DeadLettered {
            queue: queue.clone(),
            offset,
            id: message.id().into(),
            key: message.main_key().map(String::from),
            reason,
        });
    }
    Sent::Stored(item)
}

/// As a property can hold it: short, and without the bytes that separate properties.
fn dead_reason(item: &SendBack) -> String {
    let damage = item.record().damage.as_ref().map(|error| format!("it is damaged: {error}"));
    let given = damage.as_deref().or(item.reason.as_deref()).filter(|text| !text.is_empty());
    let whole = given.unwrap_or("the application gave no reason");
    whole[..whole.floor_char_boundary(MAX_REASON_BYTES)].replace(char::is_control, " ")
}
