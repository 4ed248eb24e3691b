//! Reads a topic in rounds. A round fixes a range in each queue and reads those ranges, so no
//! writer can keep it going. Only a scan that follows has more than one round.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet, BinaryHeap, VecDeque};
use std::fmt;
use std::ops::Range;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use rktmq_protocol::Queue;

use super::cursor::{Cursor, MAX_PULLS, Source};
use super::found::Found;
use super::newest::keep_newest;
use super::pull::Reader;
use crate::admin::listing::Listing;
use crate::error::{Error, ErrorKind};
use crate::link::tasks::concurrently;
use crate::start::{Start, epoch_ms};

/// The pause between two rounds.
const FOLLOW_INTERVAL: Duration = Duration::from_millis(250);
/// The pulls in flight for each queue, when all queues are read side by side.
const MERGED_PULLS: usize = 2;

type QueueTest = Box<dyn Fn(&Queue) -> bool + Send + Sync>;

/// See [`ScanBuilder`](super::ScanBuilder).
#[derive(Default)]
pub(super) struct Selection {
    pub(super) since: Start,
    pub(super) until: Option<SystemTime>,
    pub(super) last: Option<u64>,
    pub(super) queues: Option<QueueTest>,
    pub(super) by_time: bool,
    pub(super) follow: bool,
}

/// A topic's messages, from [`Client::scan`](crate::Client::scan).
pub struct Scan {
    source: Arc<Source>,
    selection: Selection,
    /// Where the next round begins in each queue that has been listed.
    resume: BTreeMap<Queue, Resume>,
    cursors: Vec<Cursor>,
    /// Indexes of `cursors`. Each is in at most one of these three: its turn has not come, its
    /// next message must be waited for, or its next message has this store time.
    unopened: Range<usize>,
    unfilled: Vec<usize>,
    heads: BinaryHeap<Reverse<(i64, usize)>>,
    problems: Problems,
}

#[derive(Clone, Copy)]
enum Resume {
    Offset(i64),
    /// The queue could not be asked for its offsets.
    At(Start),
}

impl Scan {
    pub(super) async fn start(source: Source, selection: Selection) -> Result<Self, Error> {
        let mut scan = Self {
            source: Arc::new(source),
            selection,
            resume: BTreeMap::new(),
            cursors: Vec::new(),
            unopened: 0..0,
            unfilled: Vec::new(),
            heads: BinaryHeap::new(),
            problems: Problems::default(),
        };
        // A broker that is away now may come back with old messages. A new topic has none.
        let mut from_now = Start::At(SystemTime::now());
        if let Err(error) = scan.begin_round().await {
            if error.kind() == ErrorKind::TopicNotFound {
                from_now = Start::Earliest;
            }
            let is_final = matches!(error.kind(), ErrorKind::Invalid | ErrorKind::Denied);
            if is_final || !scan.selection.follow {
                return Err(error);
            }
            scan.problems.add(error.context("waiting"));
        }
        // These two speak of what was there at the start.
        if scan.selection.last.take().is_some() || scan.selection.since == Start::Latest {
            scan.selection.since = from_now;
        }
        Ok(scan)
    }

    /// The next message, or `None` at the end. It is cancel safe.
    ///
    /// An error names something that could not be read: a broker, a queue or a record. Call this
    /// again to get the rest. With `follow` on, a scan reports a lasting problem only once.
    pub async fn next(&mut self) -> Option<Result<Found, Error>> {
        loop {
            if let Some(problem) = self.problems.unreported.pop_front() {
                return Some(Err(problem));
            }
            if let Some(&index) = self.unfilled.last() {
                self.fill(index).await;
                self.unfilled.pop();
            } else if let Some(Reverse((_, index))) = self.heads.pop() {
                let cursor = &mut self.cursors[index];
                let message = cursor.messages.pop_front().expect("a head has a message");
                match cursor.messages.front() {
                    Some(next) => self.heads.push(Reverse((next.store_timestamp, index))),
                    None => self.unfilled.push(index),
                }
                return Some(Ok(Found { queue: cursor.queue.clone(), message }));
            } else if let Some(index) = self.unopened.next() {
                self.unfilled.push(index);
            } else if self.selection.follow {
                // Boxed, so that the future of each message stays small.
                if let Err(closed) = Box::pin(self.next_round()).await {
                    self.selection.follow = false;
                    return Some(Err(closed));
                }
            } else {
                return None;
            }
        }
    }

    async fn fill(&mut self, index: usize) {
        let cursor = &mut self.cursors[index];
        if self.problems.silent_brokers.contains(&cursor.queue.broker) {
            return;
        }
        let result = cursor.fill().await;
        for gap in cursor.gaps.drain(..) {
            self.problems.add(gap);
        }
        if let Err(error) = result {
            self.problems.queue_failed(&cursor.queue, error);
        }
        self.heads.extend(cursor.messages.front().map(|it| Reverse((it.store_timestamp, index))));
    }

    /// Fails only if the client has been closed.
    async fn next_round(&mut self) -> Result<(), Error> {
        for cursor in self.cursors.drain(..) {
            self.resume.insert(cursor.queue, Resume::Offset(cursor.position));
        }
        tokio::time::sleep(FOLLOW_INTERVAL).await;
        self.source.link.check_open()?;
        self.problems.begin_round();
        if let Err(error) = self.begin_round().await {
            self.problems.add(error.context("waiting"));
            // Brokers go on without their name servers.
            self.open(self.resume.keys().cloned().collect()).await;
        }
        Ok(())
    }

    async fn begin_round(&mut self) -> Result<(), Error> {
        let Source { link, topic, .. } = &*self.source;
        let is_wanted =
            |queue: &Queue| self.selection.queues.as_ref().is_none_or(|test| test(queue));
        let Listing { items: queues, errors } =
            Reader(link).chosen_queues(topic, is_wanted).await?;
        if queues.is_empty() {
            let (kind, problem) = if self.selection.queues.is_some() && errors.is_empty() {
                (ErrorKind::Invalid, "none of the chosen queues")
            } else {
                (ErrorKind::Server, "no queue with read permission")
            };
            return Err(Error::new(kind, format!("topic {topic} has {problem}")));
        }
        for error in errors {
            self.problems.add(error);
        }
        self.open(queues).await;
        Ok(())
    }

    async fn open(&mut self, queues: Vec<Queue>) {
        let started = SystemTime::now();
        let found = concurrently(queues.iter().map(|queue| self.range(queue)).collect()).await;
        let mut ranges: Vec<(Queue, Range<i64>)> = Vec::new();
        for (queue, range) in queues.into_iter().zip(found) {
            match range {
                Ok(Range { start, end }) if start > end => {
                    let text = format!("{queue} went back from offset {start} to {end}");
                    self.problems.add(Error::new(ErrorKind::Server, text));
                    ranges.push((queue, end..end));
                }
                Ok(range) => ranges.push((queue, range)),
                Err(error) => {
                    self.problems.queue_failed(&queue, error);
                    let Selection { since, last, .. } = self.selection;
                    let is_from_end = last.is_some() || since == Start::Latest;
                    let start = if is_from_end { Start::At(started) } else { since };
                    self.resume.entry(queue).or_insert(Resume::At(start));
                }
            }
        }
        if let Some(count) = self.selection.last {
            for (queue, error) in keep_newest(&self.source, &mut ranges, count).await {
                self.problems.queue_failed(&queue, error);
            }
        }

        let depth = if self.selection.by_time { MERGED_PULLS } else { MAX_PULLS };
        for (queue, range) in ranges {
            self.cursors.push(Cursor::new(&self.source, queue, range, depth));
        }
        self.unopened = 0..self.cursors.len();
        if self.selection.by_time {
            self.unfilled.extend(&mut self.unopened);
            for cursor in &mut self.cursors {
                cursor.ask();
            }
        }
    }

    /// What this round is to read of a queue.
    async fn range(&self, queue: &Queue) -> Result<Range<i64>, Error> {
        let remote = Reader(&self.source.link).queue(&self.source.topic, queue).await?;
        let start = match self.resume.get(queue).unwrap_or(&Resume::At(self.selection.since)) {
            // A scan that follows has no `until`.
            Resume::Offset(offset) => return Ok(*offset..remote.end().await?),
            Resume::At(start) => *start,
        };
        let mut held = remote.bounds().await?;
        if let Some(until) = self.selection.until {
            held.end = remote.stored_after(held.clone(), epoch_ms(until)).await?;
        }
        Ok(remote.offset_of(held.clone(), start).await?..held.end)
    }
}

impl fmt::Debug for Scan {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Scan").field("topic", &self.source.topic).finish_non_exhaustive()
    }
}

/// What could not be read. A problem that lasts from round to round is reported once.
#[derive(Default)]
struct Problems {
    unreported: VecDeque<Error>,
    this_round: BTreeSet<String>,
    last_round: BTreeSet<String>,
    /// These did not answer in this round, and would cost a timeout for each of their queues.
    silent_brokers: BTreeSet<Arc<str>>,
}

impl Problems {
    fn begin_round(&mut self) {
        self.last_round = std::mem::take(&mut self.this_round);
        self.silent_brokers.clear();
    }

    fn add(&mut self, error: Error) {
        let text = error.to_string();
        if !self.last_round.contains(&text) && !self.this_round.contains(&text) {
            self.unreported.push_back(error);
        }
        self.this_round.insert(text);
    }

    fn queue_failed(&mut self, queue: &Queue, error: Error) {
        if error.code().is_some() || error.kind() == ErrorKind::BrokenResponse {
            self.add(error.context(format_args!("cannot read {queue}")));
        } else if self.silent_brokers.insert(queue.broker.clone()) {
            self.add(error.context(format_args!("cannot read from {}", queue.broker)));
        }
    }
}
