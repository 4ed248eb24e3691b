//! Giving dead letters back to their group.
//!
//! The broker copies each to the group's retry topic, as it does for a consumer that has failed a
//! message. A plain send to that topic would not do: while a group holds locks, a 5.x broker turns
//! such a message straight into a dead letter.
//!
//! Dead letters cannot be deleted. So the progress of redrives is stored as an offset in the dead
//! letter topic, under the group of the operators' tools, and a queue's lock keeps two runs apart.
//!
//! A 4.9 broker keeps that offset when the topic is deleted. So a *mark* is stored beside it, which
//! says how far in the broker's log the letters that were given back reach. The letters of a later
//! topic of that name all lie beyond it.

use std::ops::Range;

use rktmq_protocol::consumer::{SendBack, TopicQueue};
use rktmq_protocol::heartbeat::ConsumeType;
use rktmq_protocol::name::{DLQ_PREFIX, RETRY_PREFIX};
use rktmq_protocol::{DamagedRecord, DelayLevel, Queue, StoredMessage};
use rktmq_remoting::Address;

use super::servers::{Servers, stored_offset};
use crate::admin::listing::Listing;
use crate::admin::read::Reader;
use crate::error::{Error, ErrorKind};
use crate::link::namespace::READER_GROUP;
use crate::link::tasks::concurrently;
use crate::link::{Link, Replica};

/// The lock lasts 60 s, and is renewed after this many messages.
const PAGE: u32 = 8;
/// A queue's mark is stored as the offset of a queue whose number is higher by this much.
const MARK_QUEUES: u32 = 1 << 20;

/// What a [redrive](super::Group::redrive) will give back.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct RedrivePlan {
    /// The group's dead letter topic.
    pub topic: String,
    /// The offsets in each of its queues. Later dead letters are left for the next redrive.
    pub queues: Vec<(Queue, Range<i64>)>,
}

impl RedrivePlan {
    /// How many dead letters there are in all.
    pub fn count(&self) -> i64 {
        self.queues.iter().map(|(_, offsets)| offsets.end - offsets.start).sum()
    }
}

pub(super) async fn plan(servers: &Servers<'_>) -> Result<RedrivePlan, Error> {
    let (link, group) = (servers.link, servers.group);
    servers.check_group_exists().await?;
    if servers.is_broadcasting() {
        let text = format!("group {group} is broadcasting, so its members get no retries");
        return Err(Error::new(ErrorKind::Unsupported, text));
    }
    if uses_pop(servers).await {
        let text = format!("group {group} uses pop, whose members never read a redriven message");
        return Err(Error::new(ErrorKind::Unsupported, text));
    }
    let topic = format!("{DLQ_PREFIX}{group}");
    let queues: Vec<Queue> = match Reader(link).readable_queues(&topic).await {
        // Brokers create it for the first dead letter.
        Err(error) if error.kind() == ErrorKind::TopicNotFound => Vec::new(),
        listed => listed?.complete()?,
    };
    let pending = async |queue: Queue| Ok((queue.clone(), pending(link, &topic, &queue).await?));
    let mut queues = Listing::gather(queues.into_iter().map(pending).collect()).await.complete()?;
    queues.retain(|(_, offsets)| !offsets.is_empty());
    Ok(RedrivePlan { topic, queues })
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

async fn pending(link: &Link, topic: &str, queue: &Queue) -> Result<Range<i64>, Error> {
    let done = stored_offset(link, READER_GROUP, topic, queue).await?.unwrap_or(0);
    let held = Reader(link).bounds(topic, queue).await?;
    if done <= held.start || done > held.end {
        return Ok(held);
    }
    // The first release stored no mark, and its progress is believed.
    let mark = stored_offset(link, READER_GROUP, topic, &mark_queue(queue)).await?;
    if let Some(mark) = mark.filter(|mark| *mark > 0) {
        let (_, mut records) = Reader(link).records(topic, queue, done - 1, 1).await?;
        let last = records.next().and_then(|record| log_offset(record).ok());
        if last.is_some_and(|last| last >= mark) {
            return Ok(held);
        }
    }
    Ok(done..held.end)
}

fn mark_queue(queue: &Queue) -> Queue {
    Queue::new(queue.broker.clone(), queue.id.saturating_add(MARK_QUEUES))
}

fn log_offset(record: Result<StoredMessage, DamagedRecord>) -> Result<i64, DamagedRecord> {
    record.map(|it| it.commit_log_offset).or_else(|it| it.commit_log_offset.ok_or(it))
}

pub(super) async fn apply(link: &Link, group: &str, plan: &RedrivePlan) -> Listing<(Queue, u64)> {
    let topic: &str = &plan.topic;
    let runs = plan.queues.iter().map(|(queue, offsets)| async move {
        let mut run = Run { link, group, topic, queue, count: 0, errors: Vec::new() };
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
        let progress = link.queue(master.clone(), READER_GROUP, topic, queue.id);
        let mark = link.queue(master.clone(), READER_GROUP, topic, mark_queue(queue).id);
        let mut position: Option<i64> = None;
        loop {
            if !link.lock(master, READER_GROUP, TopicQueue::new(topic, queue)).await? {
                let text = "another redrive is running, or was killed in the last minute";
                return Err(Error::new(ErrorKind::Busy, text));
            }
            // Only under the lock is it certain how far the last run got.
            let mut offset = match position {
                Some(offset) => offset,
                None => pending(link, topic, queue).await?.start,
            };
            if offset >= end {
                return Ok(());
            }
            let count = PAGE.min((end - offset).try_into().unwrap_or(PAGE));
            let (header, records) = Reader(link).records(topic, queue, offset, count).await?;
            if header.next_offset <= offset {
                let text = format!("the broker hands out nothing at offset {offset}");
                return Err(Error::new(ErrorKind::BrokenResponse, text));
            }
            for record in records {
                match log_offset(record) {
                    Ok(at) => {
                        self.send_back(&master.address, at).await?;
                        // Before the offset, so that a run which ends between the two only repeats.
                        mark.commit(at.saturating_add(1)).await?;
                    }
                    Err(damaged) => {
                        let text = format!("cannot give back {queue}@{offset}: {damaged}");
                        self.errors.push(Error::new(ErrorKind::BrokenResponse, text));
                    }
                }
                offset += 1;
                progress.commit(offset).await?;
            }
            position = Some(header.next_offset);
        }
    }

    async fn send_back(&mut self, master: &Address, commit_log_offset: i64) -> Result<(), Error> {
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
        self.link.call(master, &self.link.renamed(&request)).await?;
        self.count += 1;
        Ok(())
    }
}
