//! Whether a dead letter that is given back will come after later messages of its key.
//!
//! Brokers do not index order keys. So the message is looked up by its id, and its queue is read on
//! from there.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;

use bytes::Bytes;
use rktmq_protocol::{Queue, StoredMessage};
use serde::Serialize;

use super::redrive::DeadLetter;
use super::servers::stored_offset;
use crate::admin::listing::Listing;
use crate::admin::read::{Finder, Found, Reader, visit};
use crate::error::Error;
use crate::link::Link;
use crate::link::tasks::concurrently;

/// How far each queue is read.
const MAX_MESSAGES: i64 = 100_000;

/// Whether later messages of a [`DeadLetter`]'s key have gone ahead of it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum Overtaken {
    /// It has no key, or is the newest message of its key.
    No,
    /// The group's offset has passed a later message of its key.
    Yes,
    /// Its key has a later message, which the group may have handled or may handle first.
    Perhaps,
    /// The message has expired from its topic, lies too far back, or could not be looked up.
    Unknown,
}

/// The letters of one queue of the original topic, each with its original.
type Originals<'a> = Vec<(Found, &'a mut DeadLetter)>;

/// A letter that cannot be judged stays unknown, since that must not keep it from its redrive.
pub(super) async fn judge(link: &Arc<Link>, group: &str, letters: &mut [DeadLetter]) {
    let mut by_topic: BTreeMap<String, Vec<&mut DeadLetter>> = BTreeMap::new();
    for letter in letters {
        match letter.key {
            Some(_) => by_topic.entry(letter.topic.clone()).or_default().push(letter),
            None => letter.overtaken = Overtaken::No,
        }
    }
    for (topic, letters) in by_topic {
        let Ok(finder) = Finder::new(link, &topic).await else { continue };
        let lookups = letters.iter().map(|letter| original_of(&finder, &letter.id));
        let places = concurrently(lookups.collect()).await;
        let mut by_queue: BTreeMap<Queue, Originals<'_>> = BTreeMap::new();
        for (letter, original) in letters.into_iter().zip(places) {
            if let Some(original) = original {
                by_queue.entry(original.queue.clone()).or_default().push((original, letter));
            }
        }
        for (queue, mut originals) in by_queue {
            if let Err(error) = judge_queue(link, group, &topic, &queue, &mut originals).await {
                tracing::debug!(topic, %queue, %error, "cannot look for later messages of a key");
            }
            let in_other_queues =
                originals.iter_mut().map(|(it, letter)| judge_key(&finder, it, letter));
            concurrently(in_other_queues.collect()).await;
        }
    }
}

/// Without its body, since a plan may have thousands.
async fn original_of(finder: &Finder, id: &str) -> Option<Found> {
    let mut first = finder.by_id(id).await.ok()?.items.into_iter().next()?;
    first.message.body = Bytes::new();
    first.message.wire_properties = first.wire_properties.as_str().into();
    first.message.topic = first.topic.as_str().into();
    Some(first)
}

/// Only an order key keeps its messages in one queue. The brokers' index has the other keys.
async fn judge_key(finder: &Finder, original: &Found, letter: &mut DeadLetter) {
    let Some(key) = original.keys().next() else { return };
    if original.order_key().is_some() || letter.overtaken != Overtaken::No {
        return;
    }
    let is_later = |other: &Found| {
        other.queue != original.queue && other.store_timestamp >= original.store_timestamp
    };
    letter.overtaken = match finder.by_key(key).await.and_then(Listing::complete) {
        Ok(all) if all.iter().any(is_later) => Overtaken::Perhaps,
        Ok(_) => Overtaken::No,
        Err(_) => Overtaken::Unknown,
    };
}

async fn judge_queue(
    link: &Arc<Link>,
    group: &str,
    topic: &str,
    queue: &Queue,
    originals: &mut Originals<'_>,
) -> Result<(), Error> {
    let finished_to = stored_offset(link, group, topic, queue).await?.unwrap_or(0);
    let end = Reader(link).bounds(topic, queue).await?.end;
    let start = originals.iter().map(|(it, _)| it.queue_offset + 1).min().unwrap_or(end);
    let last = end.min(start.saturating_add(MAX_MESSAGES));

    let place = |letter: &DeadLetter| (letter.id.clone(), (letter.queue.clone(), letter.offset));
    let returning: HashMap<String, (Queue, i64)> = originals.iter().map(|it| place(it.1)).collect();
    let mut open: HashMap<String, Vec<(i64, &mut DeadLetter)>> = HashMap::new();
    for (original, letter) in originals {
        let key = letter.key.clone().unwrap_or_default();
        open.entry(key).or_default().push((original.queue_offset, letter));
    }
    let note = |message: &StoredMessage| {
        let Some(key) = message.main_key() else { return true };
        let Some(of_key) = open.get_mut(key) else { return true };
        let returns_at = returning.get(message.id());
        let is_handled = returns_at.is_none() && message.queue_offset < finished_to;
        // A later message that this redrive gives back after the letter keeps its place.
        let is_overtaken = |(offset, letter): &mut (i64, &mut DeadLetter)| {
            *offset < message.queue_offset
                && returns_at
                    .is_none_or(|(queue, at)| *queue != letter.queue || *at < letter.offset)
        };
        for (_, letter) in of_key.extract_if(.., is_overtaken) {
            letter.overtaken = if is_handled { Overtaken::Yes } else { Overtaken::Perhaps };
        }
        if of_key.is_empty() {
            open.remove(key);
        }
        !open.is_empty()
    };
    visit(link, topic, queue, start..last, note).await?;
    if last == end {
        for (_, letter) in open.into_values().flatten() {
            letter.overtaken = Overtaken::No;
        }
    }
    Ok(())
}
