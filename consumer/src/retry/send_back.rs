//! Has a broker store a failed message's copy, however many tries that takes.

use std::sync::Arc;

use rktmq_protocol::consumer::TopicQueue;
use tokio::time::{Instant, sleep};

use super::Target;
use super::copy::Failed;
use crate::backoff;
use crate::batch::{Batch, Record};
use crate::context::Context;
use crate::event::Event;
use crate::outcome::Reason;

/// Every so many attempts, the message itself is sent, and to any master that takes it: its own may
/// be unable to write, or may no longer have it. The two ways take turns, in case it is the copy
/// that no broker will accept.
const ROUND: u32 = 4;
/// A message's properties may leave 1 KiB, and a copy needs some of that for its origin.
const MAX_REASON_BYTES: usize = 400;

/// A message that is finished only once a broker has stored its copy.
pub(crate) struct Failure {
    pub(crate) batch: Arc<Batch>,
    pub(crate) index: usize,
    pub(crate) target: Target,
    pub(crate) reason: Reason,
    /// How often the message has been delivered.
    pub(crate) attempts: u32,
    /// If no broker has taken a retry by the time that it is due, it is made in place.
    pub(crate) gives_up_at: Option<Instant>,
    /// A copy was stored before, and is in doubt.
    pub(crate) is_repeat: bool,
}

impl Failure {
    pub(crate) fn record(&self) -> &Record {
        &self.batch.records[self.index]
    }

    /// Returns whether the copy is stored. `home` is a queue that leads to the message's broker.
    pub(crate) async fn store(&self, context: &Context, home: &TopicQueue) -> bool {
        let Self { target, attempts, is_repeat, .. } = *self;
        let (queue, record) = (&*self.batch.queue, self.record());
        let offset = record.message.queue_offset;
        if let Some(error) = record.damage.as_deref().filter(|_| !is_repeat) {
            context.events.emit(Event::Damaged {
                queue: queue.clone(),
                offset,
                error: error.clone(),
            });
        }
        let reason = (target == Target::DeadLetters).then(|| self.dead_reason());
        let failed = Failed { record, queue: home, target, attempts, reason: reason.as_deref() };
        for attempt in 1_u32.. {
            let ends_round = attempt.is_multiple_of(ROUND);
            let stored = if ends_round {
                failed.store_anywhere(context).await
            } else {
                // A dead letter without its reason is better than none.
                let wants_reason = reason.is_some() && attempt % ROUND < ROUND - 1;
                failed.store_at_home(context, is_repeat || wants_reason).await
            };
            let Err(error) = stored else { break };
            let topic = &home.topic;
            context.brokers.suspect(topic);
            context.events.error(error.context(format!("cannot hand back a message of {topic}")));
            if ends_round && self.gives_up_at.is_some_and(|time| time <= Instant::now()) {
                return false;
            }
            sleep(backoff(attempt.saturating_add(2))).await;
        }
        if let Some(reason) = reason.filter(|_| !is_repeat) {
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
        true
    }

    /// As a property can hold it: short, and without the bytes that separate properties.
    fn dead_reason(&self) -> String {
        let damage = self.record().damage.as_ref().map(|error| format!("it is damaged: {error}"));
        let given = damage.as_deref().or(self.reason.as_deref()).filter(|text| !text.is_empty());
        let whole = given.unwrap_or("the application gave no reason");
        whole[..whole.floor_char_boundary(MAX_REASON_BYTES)].replace(char::is_control, " ")
    }
}
