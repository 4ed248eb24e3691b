//! Giving dead letters back to their group.
//!
//! The broker copies each to the group's retry topic, as it does for a consumer that has failed a
//! message. A plain send to that topic would not do: while a group holds locks, a 5.x broker turns
//! such a message straight into a dead letter. A queue's lock keeps two runs apart.

use std::collections::BTreeSet;
use std::ops::Range;
use std::sync::Arc;

use rktmq_protocol::consumer::{SendBack, TopicQueue};
use rktmq_protocol::name::RETRY_PREFIX;
use rktmq_protocol::pop::Store;
use rktmq_protocol::property::RETRY_TOPIC;
use rktmq_protocol::{DelayLevel, Queue, Records, StoredMessage};
use serde::Serialize;

use super::dead_letters::{Pending, log_offset, topic_of};
use super::overtaken::{self, Overtaken};
use super::pop_retries::first_topic;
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
    pub(crate) fn new(link: &Link, group: &str, queue: &Queue, letter: &StoredMessage) -> Self {
        let topic = link.namespace().bare(letter.property(RETRY_TOPIC).unwrap_or(&letter.topic));
        Self {
            id: letter.id().into(),
            topic: first_topic(link, group, &topic).unwrap_or(topic),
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
    if is_of_grpc(servers).await {
        let text =
            format!("group {group} is one of gRPC clients, which never read a redriven message");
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
        let letters = letters_of(link, group, &topic, &pending, choice).await?;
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
    group: &str,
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
            letters.push(DeadLetter::new(link, group, &pending.queue, letter));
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

/// Such clients pop, and unlike rktmq's and Java's members they do not read the group's own retry topic.
async fn is_of_grpc(servers: &Servers<'_>) -> bool {
    let retry_topic = format!("{RETRY_PREFIX}{}", servers.group);
    if servers.online().next().is_some() {
        let wire_name = servers.link.namespace().wrap(&retry_topic);
        return servers.pops()
            && servers.online().all(|it| !it.subscriptions.contains_key(&*wire_name));
    }
    let topics: Vec<String> = servers.topics().await.map(|found| found.items).unwrap_or_default();
    let is_for_pop = |topic: &String| Store::retried_topic(servers.group, topic).is_some();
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
            let (next_offset, records) = page_at(link, topic, queue, offset, count).await?;
            for (record, offset) in records.zip(offset..) {
                let at = log_offset(record).inspect_err(|damaged| {
                    let text = format!("cannot give back {queue}@{offset}: {damaged}");
                    self.errors.push(Error::new(ErrorKind::BrokenResponse, text));
                });
                let at = at.ok();
                let new = at.filter(|at| !given_back.contains(at));
                if let Some(at) = new {
                    send_back(link, master, self.group, topic, at).await?;
                    self.count += 1;
                }
                match new {
                    _ if self.chosen.is_none() => pending.pass(master, offset, at).await?,
                    Some(at) => pending.pick(master, at).await?,
                    None => {}
                }
            }
            offset = next_offset;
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
}

/// Some records from `offset` on, with the offset that follows them.
pub(super) async fn page_at(
    link: &Link,
    topic: &str,
    queue: &Queue,
    offset: i64,
    count: u32,
) -> Result<(i64, Records), Error> {
    let (header, records) = Reader(link).records(topic, queue, offset, count).await?;
    if header.next_offset <= offset {
        let text = format!("the broker hands out nothing at offset {offset}");
        return Err(Error::new(ErrorKind::BrokenResponse, text));
    }
    Ok((header.next_offset, records))
}

/// Has the broker copy a message of `topic` to the group's retry topic.
pub(super) async fn send_back(
    link: &Link,
    master: &Replica,
    group: &str,
    topic: &str,
    commit_log_offset: i64,
) -> Result<(), Error> {
    let request = SendBack {
        commit_log_offset,
        consumer_group: group.into(),
        // The shortest. With 0, the broker would pick one by the count of failures.
        delay_level: DelayLevel::SECONDS_1.0 as i32,
        message_id: None,
        topic: Some(topic.into()),
        unit_mode: false,
        max_retries: Some(i32::MAX),
        broker_name: Some(master.broker.to_string()),
    };
    link.call(&master.address, &link.renamed(&request)).await
}
