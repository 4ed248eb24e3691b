//! The rows that are in memory: from a page to their lanes, on their way, and back as notes.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::sync::Arc;

use rktmq_producer::{Error, ErrorKind};
use sqlx::Result;
use tokio::task::JoinSet;
use tokio::time::Instant;

use super::Term;
use super::flight::{Attempt, Flight, Landing};
use super::lane::{Destination, Job, Lane};
use super::notes::Notes;
use super::store::{Change, Content, Head, MAX_ROWS, QueueList, Selection, Unsent};
use super::topic::Topic;

/// No page is read while this much is moving.
const ROOM_BYTES: usize = 4 << 20;
/// What one page adds at most, apart from its last message.
const PAGE_BYTES: usize = 1 << 20;
/// The room while stalled batches hold much. Nobody can call a batch back, so the next destination
/// that stalls must not get as much.
const NARROW_ROOM_BYTES: usize = 256 << 10;
/// With this much stalled, nothing is read until a batch has timed out.
const MAX_STALLED_BYTES: usize = 24 << 20;

pub(super) struct Lanes {
    term: Arc<Term>,
    pub(super) topics: BTreeMap<Arc<str>, Topic>,
    pub(super) flights: JoinSet<Landing>,
    flight_count: u64,
    /// The rows that wait in a lane, are on their way, or have a result that is not written yet.
    loaded: HashSet<i64>,
    pub(super) notes: Notes,
    /// A failed row is gone, so its key may go on.
    pub(super) has_resolved: bool,
}

/// What came of a page.
pub(super) struct Offered {
    /// Its first rows, which were dealt with. The others must be read again.
    pub(super) heads: Vec<Head>,
    pub(super) taken: usize,
}

impl Lanes {
    pub(super) fn new(term: Arc<Term>) -> Self {
        Self {
            term,
            topics: BTreeMap::new(),
            flights: JoinSet::new(),
            flight_count: 0,
            loaded: HashSet::new(),
            notes: Notes::default(),
            has_resolved: false,
        }
    }

    pub(super) fn topic(&mut self, name: &str) -> &mut Topic {
        if !self.topics.contains_key(name) {
            self.topics.insert(
                name.into(),
                Topic::new(self.term.producer.client(), name, QueueList::default()),
            );
        }
        self.topics.get_mut(name).expect("it was just added")
    }

    pub(super) fn all(&self) -> impl Iterator<Item = &Lane> {
        self.topics.values().flat_map(|topic| topic.lanes.values())
    }

    pub(super) fn is_loaded(&self, seq: i64) -> bool {
        self.loaded.contains(&seq)
    }

    fn room(&self, now: Instant) -> usize {
        match self.all().map(|lane| lane.stalled_bytes(now)).sum() {
            MAX_STALLED_BYTES.. => 0,
            stalled if stalled >= ROOM_BYTES => NARROW_ROOM_BYTES,
            _ => ROOM_BYTES,
        }
    }

    pub(super) fn has_room(&self, now: Instant) -> bool {
        let moving: usize = self.all().map(|lane| lane.bytes() - lane.stalled_bytes(now)).sum();
        moving < self.room(now)
    }

    pub(super) fn page_bytes(&self) -> usize {
        self.room(Instant::now()).clamp(NARROW_ROOM_BYTES, PAGE_BYTES)
    }

    /// Offers the first rows to their lanes, and leaves those in `rows` that were not dealt with.
    /// After an error, none was.
    pub(super) async fn offer(&mut self, rows: &mut Vec<Unsent>) -> Result<Offered> {
        let count = self.fill_in(rows).await?;
        let keys: HashSet<i64> = rows[..count].iter().filter_map(|row| row.head.key).collect();
        let mut first_failed = self.term.store.first_failed(&Vec::from_iter(keys)).await?;

        let now = Instant::now();
        let mut offered = Offered { heads: Vec::with_capacity(count), taken: 0 };
        for row in rows.drain(..count) {
            let head = row.head;
            offered.heads.push(head);
            if !self.loaded.contains(&head.seq) && self.offer_one(row, &mut first_failed, now) {
                self.loaded.insert(head.seq);
                offered.taken += 1;
            }
        }
        Ok(offered)
    }

    /// Reads the large messages that lanes want, and returns how many rows fit a page.
    async fn fill_in(&mut self, rows: &mut [Unsent]) -> Result<usize> {
        let term = self.term.clone();
        let now = Instant::now();
        let page_bytes = self.page_bytes();
        let mut wanted: HashMap<i64, usize> = HashMap::new();
        let mut bytes = 0;
        let mut count = 0;
        while let Some(Unsent { head, content }) = rows.get(count).filter(|_| bytes < page_bytes) {
            if let Content::Outline(entry) = content {
                let topic = self.topic(entry.message.topic());
                // A selector must see the whole message.
                let is_wanted = term.producer.has_selector()
                    || topic
                        .place(&entry.message, &term.producer)
                        .is_ok_and(|(to, _)| topic.lane(&to).wants(head, now));
                if is_wanted && !self.loaded.contains(&head.seq) {
                    wanted.insert(head.seq, count);
                    bytes += head.bytes;
                }
            } else {
                bytes += head.bytes;
            }
            count += 1;
        }
        if !wanted.is_empty() {
            let numbers: Vec<i64> = wanted.keys().copied().collect();
            for row in term.store.unsent(Selection::Whole(&numbers), MAX_ROWS).await? {
                let index = wanted[&row.head.seq];
                rows[index] = row;
            }
        }
        Ok(count)
    }

    /// Returns whether the row is loaded now.
    fn offer_one(
        &mut self,
        row: Unsent,
        first_failed: &mut HashMap<i64, i64>,
        now: Instant,
    ) -> bool {
        let Unsent { head, content } = row;
        let term = self.term.clone();
        let refusal = match content {
            Content::Discarded => {
                self.notes.discarded(head);
                self.has_resolved = true;
                return true;
            }
            Content::Damaged(text) => Error::new(ErrorKind::Invalid, text),
            Content::Outline(entry) => {
                let topic = self.topic(entry.message.topic());
                if let Ok((destination, _)) = topic.place(&entry.message, &term.producer) {
                    topic.lane(&destination).leave(&head);
                }
                return false;
            }
            Content::Whole(entry) => {
                let topic = self.topic(entry.message.topic());
                match topic.place(&entry.message, &term.producer) {
                    Ok((destination, queue)) => {
                        let blocker = head.key.and_then(|key| first_failed.get(&key).copied());
                        return topic.lane(&destination).offer(
                            Job { head, entry, queue },
                            blocker,
                            now,
                        );
                    }
                    Err(invalid) => invalid.into(),
                }
            }
        };
        // The note is written before the next page is read, so only this page must be told.
        if let Some(key) = head.key {
            let first = first_failed.entry(key).or_insert(head.seq);
            *first = head.seq.min(*first);
        }
        self.notes.refused(head, &refusal);
        true
    }

    /// Starts each batch that may start, and leaves the rows behind a stalled one to the table.
    pub(super) fn take_off(&mut self) {
        let now = Instant::now();
        for (name, topic) in &mut self.topics {
            for (destination, lane) in &mut topic.lanes {
                // An audit goes by the table, which must first have every acknowledgement.
                let needs_audit = lane.tail.as_ref().is_some_and(|tail| tail.needs_audit);
                if lane.is_stalled(now) {
                    forget(&mut self.loaded, lane.unload());
                } else if needs_audit && self.notes.due_at().is_some() {
                    continue;
                }
                self.flight_count += 1;
                let Some(jobs) = lane.take_off(self.flight_count, now) else { continue };
                let flight = Flight {
                    term: self.term.clone(),
                    topic: name.clone(),
                    destination: destination.clone(),
                    number: self.flight_count,
                    tail: lane.tail.take_if(|_| matches!(destination, Destination::Broker(_))),
                    started: now,
                };
                self.flights.spawn(flight.fly(jobs));
            }
        }
    }

    pub(super) fn land(&mut self, Landing { flight, attempts, .. }: Landing) {
        let Flight { topic, destination, number, tail, started, .. } = flight;
        let work = format!("send to topic {topic}{destination}");
        let now = Instant::now();
        let topic = self.topics.get_mut(&topic).expect("no topic is ever removed");
        let lane = topic.lane(&destination);
        lane.land(number);
        lane.tail = tail.or(lane.tail.take());

        let has_sent = attempts.iter().any(|(_, attempt)| matches!(attempt, Attempt::Sent(_)));
        if has_sent {
            lane.succeed();
            lane.outage.succeeded(&work);
        }
        let mut is_complete = true;
        for (head, attempt) in attempts {
            is_complete &= matches!(attempt, Attempt::Sent(_));
            match attempt {
                Attempt::Sent(place) => {
                    self.has_resolved |= head.is_retry;
                    self.notes.sent(head, place, started, now);
                }
                Attempt::Refused(error) => {
                    lane.block(head.key, head.seq);
                    self.notes.refused(head, &error);
                }
                Attempt::Failed(error) => {
                    lane.block(head.key, head.seq);
                    self.notes.failed(head, &error);
                    if !has_sent {
                        lane.trip(head.is_retry, now);
                        lane.outage.failed(&work, &error);
                    }
                }
                Attempt::Skipped => {
                    lane.leave(&head);
                    self.loaded.remove(&head.seq);
                }
            }
        }
        // What waits may follow a message that was not sent.
        if !is_complete {
            forget(&mut self.loaded, lane.unload());
        }
    }

    pub(super) async fn write_notes(&mut self) -> Result<()> {
        if self.notes.due_at().is_some() {
            forget(&mut self.loaded, self.notes.write(&self.term).await?);
        }
        Ok(())
    }

    /// Leaves every row that is not on its way to the table.
    pub(super) fn unload(&mut self) {
        for lane in self.topics.values_mut().flat_map(|topic| topic.lanes.values_mut()) {
            forget(&mut self.loaded, lane.unload());
        }
    }

    /// Lets the keys go on whose failed row is gone, whoever has removed it.
    pub(super) async fn unblock(&mut self) -> Result<()> {
        self.write_notes().await?;
        for lane in self.topics.values_mut().flat_map(|topic| topic.lanes.values_mut()) {
            let keys: Vec<i64> = lane.blocked.keys().copied().collect();
            for keys in keys.chunks(MAX_ROWS) {
                let first_failed = self.term.store.first_failed(keys).await?;
                for key in keys {
                    let blocker = lane.blocked[key];
                    if first_failed.get(key).is_none_or(|&first| first > blocker) {
                        lane.blocked.remove(key);
                        lane.rewind(blocker);
                    }
                }
            }
        }
        self.has_resolved = false;
        Ok(())
    }

    /// Moves each topic to its route's list of queues, once none of its rows is on its way.
    pub(super) async fn follow_routes(&mut self) -> Result<()> {
        for (name, topic) in &mut self.topics {
            let new = topic.new_queues();
            if let Some(has_begun) = topic.unnoted_absence() {
                self.term.change(Change::Absence { topic: name, has_begun }).await?;
                topic.is_absence_noted = has_begun;
            }
            for lane in topic.lanes.values_mut() {
                lane.is_held = new.is_some();
                if lane.is_held {
                    forget(&mut self.loaded, lane.unload());
                }
            }
            let Some(new) = new.filter(|_| topic.lanes.values().all(Lane::is_idle)) else {
                continue;
            };
            if new.is_lasting {
                self.term.change(Change::Queues { topic: name, queues: &new.queues }).await?;
            }
            topic.adopt(new.queues);
        }
        Ok(())
    }
}

fn forget(loaded: &mut HashSet<i64>, numbers: Vec<i64>) {
    for seq in numbers {
        loaded.remove(&seq);
    }
}
