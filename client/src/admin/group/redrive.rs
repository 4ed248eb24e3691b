//! Giving dead letters back to their group.
//!
//! The broker copies each to the group's retry topic, as it does for a consumer that has failed a
//! message. A plain send to that topic would not do: while a group holds locks, a 5.x broker turns
//! such a message straight into a dead letter. A queue's lock keeps two runs apart.

use std::collections::BTreeSet;
use std::ops::Range;
use std::sync::Arc;

use rktmq_protocol::consumer::{SendBack, TopicQueue};
use rktmq_protocol::heartbeat::ConsumeType;
use rktmq_protocol::name::RETRY_PREFIX;
use rktmq_protocol::property::RETRY_TOPIC;
use rktmq_protocol::{DelayLevel, Queue, StoredMessage};
use serde::Serialize;

use super::dead_letters::{Pending, log_offset, topic_of};
use super::overtaken::{self, Overtaken};
use super::servers::Servers;
use crate::admin::listing::Listing;
use crate::admin::read::{Reader, visit};
use crate::error::{Error, ErrorKind};
use crate::link::namespace::READER_GROUP;
use crate::link::tasks::concurrently;
use crate::link::{Link, Replica};

/// The lock lasts 60 s, and is renewed after this many messages.
const PAGE: u32 = 8;
/// A plan for all dead letters describes this many of each queue, and a choice may have no more.
const MAX_LETTERS: usize = 1000;

/// What a [redrive](super::Group::redrive) will give back.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct RedrivePlan {
    /// The group's dead letter topic.
    pub topic: String,
    /// The offsets in each of its queues among which the letters lie. Later dead letters are left for
    /// the next redrive.
    pub queues: Vec<(Queue, Range<i64>)>,
    /// The letters. A plan for all of them lists only the first 1,000 of each queue.
    pub letters: Vec<DeadLetter>,
    /// How many letters each of the `queues` gives back.
    pub counts: Vec<i64>,
    is_choice: bool,
}

impl RedrivePlan {
    /// How many dead letters there are in all.
    pub fn count(&self) -> i64 {
        self.counts.iter().sum()
    }
}

/// One message of a [`RedrivePlan`].
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct DeadLetter {
    /// Its id.
    pub id: String,
    /// The topic that it was first sent to.
    pub topic: String,
    /// Its order key, or else its first key.
    pub key: Option<String>,
    /// Why it was given up. Only rktmq's consumers say.
    pub reason: Option<String>,
    /// Whether it will come after later messages of its key.
    pub overtaken: Overtaken,
    /// Its queue in the dead letter topic.
    pub queue: Queue,
    /// Its offset there.
    pub offset: i64,
}

impl DeadLetter {
    pub(crate) fn new(link: &Link, queue: &Queue, letter: &StoredMessage) -> Self {
        Self {
            id: letter.id().into(),
            topic: link.namespace().bare(letter.property(RETRY_TOPIC).unwrap_or(&letter.topic)),
            key: letter.main_key().map(String::from),
            reason: letter.dead_reason().map(String::from),
            overtaken: Overtaken::Unknown,
            queue: queue.clone(),
            offset: letter.queue_offset,
        }
    }
}

pub(super) type Choice<'a> = &'a (dyn Fn(&StoredMessage) -> bool + Sync);

pub(super) async fn plan(
    link: &Arc<Link>,
    servers: &Servers<'_>,
    choice: Option<Choice<'_>>,
) -> Result<RedrivePlan, Error> {
    let group = servers.group;
    servers.check_group_exists().await?;
    if servers.is_broadcasting() {
        let text = format!("group {group} is broadcasting, so its members get no retries");
        return Err(Error::new(ErrorKind::Unsupported, text));
    }
    if uses_pop(servers).await {
        let text = format!("group {group} uses pop, whose members never read a redriven message");
        return Err(Error::new(ErrorKind::Unsupported, text));
    }
    let topic = topic_of(group);
    let mut plan = RedrivePlan {
        topic: topic.clone(),
        queues: Vec::new(),
        letters: Vec::new(),
        counts: Vec::new(),
        is_choice: choice.is_some(),
    };
    for pending in Pending::all(link, &topic).await? {
        let letters = letters_of(link, &topic, &pending, choice).await?;
        let count = if plan.is_choice { letters.len() as i64 } else { pending.count() };
        if count > 0 {
            plan.queues.push((pending.queue, pending.offsets));
            plan.counts.push(count);
            plan.letters.extend(letters);
        }
    }
    overtaken::judge(link, group, &mut plan.letters).await;
    Ok(plan)
}

async fn letters_of(
    link: &Arc<Link>,
    topic: &str,
    pending: &Pending<'_>,
    choice: Option<Choice<'_>>,
) -> Result<Vec<DeadLetter>, Error> {
    let mut offsets = pending.offsets.clone();
    if choice.is_none() {
        offsets.end = offsets.end.min(offsets.start + MAX_LETTERS as i64);
    }
    let given_back = pending.given_back();
    let mut letters: Vec<DeadLetter> = Vec::new();
    let note = |letter: &StoredMessage| {
        if !given_back.contains(&letter.commit_log_offset) && choice.is_none_or(|it| it(letter)) {
            letters.push(DeadLetter::new(link, &pending.queue, letter));
        }
        letters.len() <= MAX_LETTERS
    };
    visit(link, topic, &pending.queue, offsets, note).await?;
    if letters.len() > MAX_LETTERS {
        let text = format!("over {MAX_LETTERS} dead letters match; choose fewer, or all");
        return Err(Error::new(ErrorKind::Invalid, text));
    }
    Ok(letters)
}

/// Such a group, as every group of gRPC clients is, has a retry topic for each of its topics.
async fn uses_pop(servers: &Servers<'_>) -> bool {
    if servers.online().next().is_some() {
        return servers.online().all(|list| list.consume_type == ConsumeType::Pop);
    }
    let retry_topic = format!("{RETRY_PREFIX}{}", servers.group);
    let topics: Vec<String> = servers.topics().await.map(|found| found.items).unwrap_or_default();
    let is_for_pop = |topic: &String| {
        topic.strip_prefix(&retry_topic).is_some_and(|it| it.starts_with(['_', '+']))
    };
    topics.iter().any(is_for_pop) && !topics.contains(&retry_topic)
}

pub(super) async fn apply(link: &Link, group: &str, plan: &RedrivePlan) -> Listing<(Queue, u64)> {
    let topic: &str = &plan.topic;
    let runs = plan.queues.iter().map(|(queue, offsets)| async move {
        let chosen = plan.letters.iter().filter(|it| it.queue == *queue).map(|it| it.offset);
        let chosen = plan.is_choice.then(|| chosen.collect());
        let mut run = Run { link, group, topic, queue, chosen, count: 0, errors: Vec::new() };
        let result = run.under_lock(offsets.end).await;
        run.errors.extend(result.err().map(|it| it.context(format_args!("stopped in {queue}"))));
        run
    });
    let mut listing: Listing<(Queue, u64)> = Listing::default();
    for run in concurrently(runs.collect()).await {
        listing.items.push((run.queue.clone(), run.count));
        listing.errors.extend(run.errors);
    }
    listing
}

/// The redrive of one queue.
struct Run<'a> {
    link: &'a Link,
    group: &'a str,
    topic: &'a str,
    queue: &'a Queue,
    /// The offsets of the letters to give back, if not all.
    chosen: Option<BTreeSet<i64>>,
    count: u64,
    errors: Vec<Error>,
}

impl Run<'_> {
    async fn under_lock(&mut self, end: i64) -> Result<(), Error> {
        let master = self.link.master(self.topic, self.queue).await?;
        let result = self.give_back(&master, end).await;
        let queues = vec![TopicQueue::new(self.topic, self.queue)];
        // If this fails, the lock runs out by itself.
        let _ = self.link.unlock(&master, READER_GROUP, &self.link.settings.id, queues).await;
        result
    }

    async fn give_back(&mut self, master: &Replica, end: i64) -> Result<(), Error> {
        let Self { link, topic, queue, .. } = *self;
        self.lock(master).await?;
        // Only under the lock is it certain how far the last run got.
        let mut pending = Pending::read(link, topic, queue.clone()).await?;
        let given_back = pending.given_back();
        let mut offset = pending.offsets.start;
        while let Some(next) = self.next_from(offset).filter(|next| *next < end) {
            offset = next;
            let page = if self.chosen.is_some() { 1 } else { PAGE };
            let count = page.min((end - offset).try_into().unwrap_or(PAGE));
            let (header, records) = Reader(link).records(topic, queue, offset, count).await?;
            if header.next_offset <= offset {
                let text = format!("the broker hands out nothing at offset {offset}");
                return Err(Error::new(ErrorKind::BrokenResponse, text));
            }
            for (record, offset) in records.zip(offset..) {
                let at = log_offset(record).inspect_err(|damaged| {
                    let text = format!("cannot give back {queue}@{offset}: {damaged}");
                    self.errors.push(Error::new(ErrorKind::BrokenResponse, text));
                });
                let at = at.ok();
                let new = at.filter(|at| !given_back.contains(at));
                if let Some(at) = new {
                    self.send_back(master, at).await?;
                }
                match new {
                    _ if self.chosen.is_none() => pending.pass(master, offset, at).await?,
                    Some(at) => pending.pick(master, at).await?,
                    None => {}
                }
            }
            offset = header.next_offset;
            self.lock(master).await?;
        }
        Ok(())
    }

    fn next_from(&self, offset: i64) -> Option<i64> {
        self.chosen.as_ref().map_or(Some(offset), |chosen| chosen.range(offset..).next().copied())
    }

    async fn lock(&self, master: &Replica) -> Result<(), Error> {
        let queues = vec![TopicQueue::new(self.topic, self.queue)];
        if self.link.lock(master, READER_GROUP, &self.link.settings.id, queues).await?.is_empty() {
            let text = "another redrive is running, or was killed in the last minute";
            return Err(Error::new(ErrorKind::Busy, text));
        }
        Ok(())
    }

    async fn send_back(&mut self, master: &Replica, commit_log_offset: i64) -> Result<(), Error> {
        let request = SendBack {
            commit_log_offset,
            consumer_group: self.group.into(),
            // The shortest. With 0, the broker would pick one by the count of failures.
            delay_level: DelayLevel::SECONDS_1.0 as i32,
            message_id: None,
            topic: Some(self.topic.into()),
            unit_mode: false,
            max_retries: Some(i32::MAX),
            broker_name: Some(self.queue.broker.to_string()),
        };
        self.link.call(&master.address, &self.link.renamed(&request)).await?;
        self.count += 1;
        Ok(())
    }
}
