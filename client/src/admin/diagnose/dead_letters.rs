//! Whether a group's dead letters are growing.

use std::time::{Duration, SystemTime};

use rktmq_protocol::StoredMessage;

use super::{Finding, FindingKind as Kind};
use crate::admin::group::dead_letters::{Pending, topic_of};
use crate::admin::read::Reader;
use crate::error::Error;
use crate::link::Link;
use crate::start::Start;

const RECENT_MINUTES: u64 = 5;

/// Older dead letters are no news, so they give no finding by themselves.
pub(super) async fn finding(
    link: &Link,
    subject: &str,
    group: &str,
) -> Result<Option<Finding>, Error> {
    let topic = topic_of(group);
    let since = SystemTime::now() - Duration::from_mins(RECENT_MINUTES);
    let mut waiting: i64 = 0;
    let mut recent: i64 = 0;
    let mut newest: Vec<StoredMessage> = Vec::new();
    for pending in Pending::all(link, &topic).await?.iter().filter(|it| it.count() > 0) {
        let remote = Reader(link).queue(&topic, &pending.queue).await?;
        let first = remote.find(Start::At(since)).await?.max(pending.offsets.start);
        waiting += pending.count();
        recent += (pending.offsets.end - first).clamp(0, pending.count());
        newest.extend(remote.peek(pending.offsets.end - 1).await?.1.flatten());
    }
    if recent == 0 {
        return Ok(None);
    }
    let mut detail = format!(
        "has {recent} new dead letters in {RECENT_MINUTES} minutes, and {waiting} wait in {topic}"
    );
    if let Some(letter) = newest.iter().max_by_key(|letter| letter.store_timestamp) {
        detail += &format!("; the newest is {}", letter.id());
        detail.extend(letter.dead_reason().map(|reason| format!(": {reason}")));
    }
    Ok(Some(Kind::DeadLetters.about(subject, detail)))
}
