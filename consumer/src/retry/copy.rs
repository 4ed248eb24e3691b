//! Stores a failed message in the group's retry topic or among its dead letters.

use std::sync::Arc;
use std::time::Duration;

use rktmq_client::{Error, ErrorKind};
use rktmq_protocol::consumer::SendBack as SendBackRequest;
use rktmq_protocol::name::AUTO_CREATE_TOPIC;
use rktmq_protocol::property::{DELAY, KEYS, ORIGIN_MESSAGE_ID, RETRY_TOPIC, TRAN_MSG, UNIQ_KEY};
use rktmq_protocol::{Compression, DelayLevel, SendRequest, StoredMessage, sys_flag};
use tokio::time::{Instant, sleep};

use crate::backoff;
use crate::brokers::Location;
use crate::context::Context;
use crate::event::Event;
use crate::pull::backlog::{SendBack, Target};

/// Of this many attempts, the last sends our own copy to any master. The message's own broker may
/// be unable to write, or may no longer have it. The two ways take turns, in case it is the copy
/// that no broker will accept.
const ROUND: u32 = 4;
/// A copy of a larger body is compressed, since it may have been too large to send otherwise.
const COMPRESS_FROM: usize = 64 << 10;
/// The brokers' ladder of retries starts at this delay level.
const FIRST_RETRY_LEVEL: i32 = 3;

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
    for attempt in 1_u32.. {
        let ends_round = attempt.is_multiple_of(ROUND);
        let stored = if ends_round {
            store_anywhere(&context, &item).await
        } else {
            store_at_home(&context, &item, item.is_repeat()).await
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

async fn store_at_home(context: &Context, item: &SendBack, as_copy: bool) -> Result<(), Error> {
    store(context, item, &context.brokers.master(&item.batch.queue)?, as_copy).await
}

/// Fails with the error of the message's own broker.
async fn store_anywhere(context: &Context, item: &SendBack) -> Result<(), Error> {
    let Err(error) = store_at_home(context, item, true).await else { return Ok(()) };
    for to in context.brokers.all() {
        let is_other_master = !to.is_slave && *to.broker != *item.batch.queue.broker_name;
        if is_other_master && store(context, item, &to, true).await.is_ok() {
            return Ok(());
        }
    }
    Err(error)
}

async fn store(
    context: &Context,
    item: &SendBack,
    to: &Location,
    as_copy: bool,
) -> Result<(), Error> {
    let (brokers, record) = (&context.brokers, item.record());
    check_retry_queues(context, to)?;
    let is_limited: bool = brokers.link().may_be_proxy();
    let _turn = if is_limited { context.send_back_turns.acquire().await.ok() } else { None };
    if as_copy || !is_found_by_offset(context, item, to).await? {
        return brokers.send(to, copy(context, item, to).await).await;
    }
    let request = SendBackRequest {
        commit_log_offset: record.message.commit_log_offset,
        consumer_group: context.settings.group.clone(),
        delay_level: match item.target {
            Target::Retry(delay) => delay.map_or(0, level_for),
            Target::DeadLetters => -1,
        },
        message_id: Some(record.message.id().into()),
        topic: Some(record.message.topic.to_string()),
        unit_mode: false,
        // The limit on attempts has been applied already.
        max_retries: Some(i32::MAX),
        broker_name: to.name(),
    };
    brokers.call(to, request).await
}

/// Whether the broker can make the copy itself. It takes whatever lies at the record's commit log
/// offset, without a look at the topic.
async fn is_found_by_offset(
    context: &Context,
    item: &SendBack,
    to: &Location,
) -> Result<bool, Error> {
    let (record, queue) = (item.record(), &*item.batch.queue);
    let properties = record.message.properties();
    // A static topic's older messages may lie on another broker than the one that leads it now.
    let is_static = *to.broker != *queue.broker_name;
    // Some brokers add a batch's id to each member's, and their own copy would keep only the batch's.
    let has_two_ids = properties.id().is_some_and(|id| id != record.message.id());
    if is_static || has_two_ids || !record.is_addressable {
        return Ok(false);
    }
    // A compaction topic's records have their offsets in a log of its own. They need keys.
    let is_compacted = context.brokers.is_compacted(&queue.topic, to).await?;
    Ok(!is_compacted.unwrap_or_else(|| properties.get(KEYS).is_some()))
}

/// For a group without retry queues, a broker confirms every send-back and stores nothing.
fn check_retry_queues(context: &Context, to: &Location) -> Result<(), Error> {
    let Ok(route) = context.brokers.route(&context.settings.retry_topic()) else { return Ok(()) };
    let mut queues = route.data().queues.iter();
    if queues.any(|data| data.broker_name == *to.broker && data.read_queues == 0) {
        let text = format!(
            "the group has no retry queue on broker {:?}; set its retryQueueNums and the queue \
             counts of its retry topic to 1",
            to.broker
        );
        return Err(Error::new(ErrorKind::Unsupported, text));
    }
    Ok(())
}

/// The message as a send to the retry topic, with what a broker's own copy would have.
async fn copy(context: &Context, item: &SendBack, to: &Location) -> SendRequest<'static> {
    let message: &StoredMessage = &item.record().message;
    let first_topic =
        if message.topic.is_empty() { &item.batch.queue.topic } else { &*message.topic };
    let (level, max_retries) = match item.target {
        Target::Retry(Some(delay)) => (level_for(delay), i32::MAX),
        Target::Retry(None) => {
            (FIRST_RETRY_LEVEL.saturating_add(message.reconsume_times), i32::MAX)
        }
        // The broker turns a message that is over its limit into a dead letter.
        Target::DeadLetters => (0, 0),
    };

    let replaced = [DELAY, ORIGIN_MESSAGE_ID, RETRY_TOPIC, TRAN_MSG, UNIQ_KEY];
    let mut properties = String::new();
    let mut add = |name: &str, value: &str| properties.extend([name, "\u{1}", value, "\u{2}"]);
    for (name, value) in message.properties().iter() {
        if !replaced.contains(&name) && !name.starts_with("TIMER_") && !name.starts_with("INNER_") {
            add(name, value);
        }
    }
    let offset_id = message.offset_id().to_string();
    add(ORIGIN_MESSAGE_ID, message.properties().get(ORIGIN_MESSAGE_ID).unwrap_or(&offset_id));
    add(RETRY_TOPIC, &context.brokers.wire_name(first_topic));
    add(UNIQ_KEY, message.id());
    if level > 0 {
        add(DELAY, &level.to_string());
    }

    let mut body = message.body.clone();
    let mut flags = message.sys_flag & (sys_flag::COMPRESSED | sys_flag::CODEC_MASK);
    if !message.is_compressed() && body.len() >= COMPRESS_FROM {
        let plain = body.clone();
        let packing = tokio::task::spawn_blocking(move || Compression::Zlib.compress(&plain));
        if let Ok(Some(packed)) = packing.await {
            (body, flags) = (packed, Compression::Zlib.sys_flag());
        }
    }
    SendRequest {
        // Access control checks a send to a retry topic against this group.
        producer_group: context.settings.group.clone().into(),
        topic: context.settings.retry_topic().into(),
        default_topic: AUTO_CREATE_TOPIC.into(),
        default_queues: 1,
        sys_flag: flags,
        born_timestamp: message.born_timestamp,
        flag: message.flag,
        properties: Some(properties.into()),
        reconsume_times: Some(message.reconsume_times.max(0).saturating_add(1)),
        max_reconsume_times: Some(max_retries),
        broker_name: to.name().map(Into::into),
        body,
        ..SendRequest::default()
    }
}

/// The first default delay level that is at least as long as `delay`, or else the last.
fn level_for(delay: Duration) -> i32 {
    let last = DelayLevel::HOURS_2.0;
    let level = (1..last).find(|&level| DelayLevel(level).default_duration() >= Some(delay));
    level.unwrap_or(last) as i32
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_delay_is_rounded_up_to_a_level() {
        let seconds = [0, 1, 2, 10, 61, 7200, 100_000];
        assert_eq!(seconds.map(Duration::from_secs).map(level_for), [1, 1, 2, 3, 6, 18, 18]);
    }
}
