//! The loop that reads rows. It runs one statement after another, while batches fly in other tasks.
//!
//! Rows come from four sources, which get a page each in every round, so none starves another:
//! new rows, a lane that is catching up, rows that have become `ready` behind the cursor, and retries.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;

use sqlx::Result;
use tokio::sync::{Notify, mpsc};
use tokio::task::JoinError;
use tokio::time::{Instant, sleep, sleep_until};
use tokio_util::sync::CancellationToken;

use super::Term;
use super::cursor::Cursor;
use super::flight::Landing;
use super::lane::{Destination, Lane};
use super::lanes::{Lanes, Offered};
use super::poll::Poll;
use super::store::{FIRST_TURN, MAX_ROWS, Selection, SentRow, Turn, Unsent};
use super::topic::Topic;
use crate::sql::Outage;

/// How often routes, blocked keys and failed rows are looked at.
const TENDING_INTERVAL: Duration = Duration::from_secs(1);
/// The pause after a failed statement, and between pages of retries that no lane wanted.
const PAUSE: Duration = Duration::from_millis(200);
/// How long a relay that is closing goes on starting batches.
const CLOSING_TIME: Duration = Duration::from_secs(5);
/// A lane catches up over this many numbers with one query, however few of the rows are its own.
const CATCH_UP_SPAN: i64 = 50_000;
const MIN_PAGE_ROWS: usize = 8;
/// The page in which a lane looks for its one probe.
const PROBING_ROWS: usize = 200;

pub(super) struct Dispatcher {
    term: Arc<Term>,
    lanes: Lanes,
    cursor: Cursor,
    poll: Poll,
    /// Rows that may have become `ready` behind the cursor, lowest first.
    passed: VecDeque<i64>,
    retries_after: Turn,
    retries_at: Instant,
    tending_at: Instant,
    /// With many blocked keys, looking at them all takes a while, and must not fill the time.
    unblocking_from: Instant,
    /// Follows the size of the messages, since MySQL reads a body to tell its length.
    page_rows: usize,
    outage: Outage,
}

impl Dispatcher {
    /// Learns from the table what earlier terms have left.
    pub(super) async fn start(term: Arc<Term>) -> Result<Self> {
        let mut lanes = Lanes::new(term.clone());
        term.store.normalize().await?;
        for (name, list) in term.store.queue_lists().await? {
            let topic = Topic::new(term.producer.client(), &name, list);
            lanes.topics.insert(name.into(), topic);
        }
        let mut after = Some(FIRST_TURN);
        while let Some(turn) = after {
            let rows = term.store.sent(turn, Duration::ZERO).await?;
            after = rows.get(MAX_ROWS - 1).map(SentRow::turn);
            for row in rows.into_iter().filter(|row| row.is_ordered) {
                let broker = Destination::Broker(row.message.place.queue.broker.clone());
                if let Some(tail) = &mut lanes.topic(&row.message.topic).lane(&broker).tail {
                    tail.remember_row(row);
                }
            }
        }
        let now = Instant::now();
        Ok(Self {
            term,
            lanes,
            cursor: Cursor::new(),
            poll: Poll::new(now),
            passed: VecDeque::new(),
            retries_after: FIRST_TURN,
            retries_at: now,
            tending_at: now,
            unblocking_from: now,
            page_rows: 16 * MIN_PAGE_ROWS,
            outage: Outage::default(),
        })
    }

    /// Sends until `stop` is cancelled, which this does itself if the user's producer is closed.
    pub(super) async fn run(
        mut self,
        wake: &Notify,
        mut passed: mpsc::Receiver<Vec<i64>>,
        stop: &CancellationToken,
    ) {
        while !stop.is_cancelled() {
            if self.term.is_producer_closed() {
                tracing::warn!("the relay stops, since its producer is closed");
                stop.cancel();
                break;
            }
            self.round().await;
            let next_round = self.next_round();
            tokio::select! {
                biased;
                () = stop.cancelled() => {}
                Some(numbers) = passed.recv(), if self.passed.is_empty() => self.passed = numbers.into(),
                Some(landing) = self.lanes.flights.join_next() => self.land(landing),
                () = wake.notified() => self.poll.wake(),
                () = wait_until(next_round) => {}
            }
        }
        self.finish().await;
    }

    async fn finish(&mut self) {
        let deadline = Instant::now() + CLOSING_TIME;
        self.poll = Poll::new(Instant::now());
        while Instant::now() < deadline && !self.term.is_producer_closed() {
            self.round().await;
            let now = Instant::now();
            let has_more = self.poll.has_more()
                || !self.passed.is_empty()
                || self.next_catch_up(now).is_some();
            if !has_more && self.lanes.all().all(Lane::is_idle) {
                break;
            }
            let next_round = self.next_round();
            tokio::select! {
                biased;
                Some(landing) = self.lanes.flights.join_next() => self.land(landing),
                () = wait_until(next_round.min(deadline)) => {}
            }
        }
        self.lanes.unload();
        while let Some(landing) = self.lanes.flights.join_next().await {
            self.land(landing);
        }
        if let Err(error) = self.lanes.write_notes().await {
            tracing::warn!(%error, "cannot note the last results, so the next relay repeats them");
        }
    }

    fn land(&mut self, landing: Result<Landing, JoinError>) {
        match landing {
            Ok(landing) => {
                // The lost rows may lie in holes, where a lane that catches up would pass them.
                if landing.must_rewind {
                    self.start_over();
                }
                self.lanes.land(landing);
            }
            Err(error) if error.is_panic() => std::panic::resume_unwind(error.into_panic()),
            // The runtime is shutting down.
            Err(_) => {}
        }
    }

    fn start_over(&mut self) {
        self.cursor = Cursor::new();
        self.poll = Poll::new(Instant::now());
    }

    async fn round(&mut self) {
        let result = self.try_round().await;
        if self.outage.watch("use the outbox", result).is_none() {
            // A database that has crashed may have taken notes back, and may use numbers again.
            self.start_over();
            self.page_rows = (self.page_rows / 8).max(MIN_PAGE_ROWS);
            sleep(PAUSE).await;
        }
    }

    async fn try_round(&mut self) -> Result<()> {
        self.move_batches().await?;
        let now = Instant::now();
        if self.tending_at <= now || self.lanes.has_resolved && self.unblocking_from <= now {
            self.lanes.unblock().await?;
            self.unblocking_from = now + 10 * now.elapsed();
            self.tending_at = self.unblocking_from.max(now + TENDING_INTERVAL);
        }
        self.lanes.follow_routes().await?;
        if !self.lanes.has_room(now) {
            return Ok(());
        }
        if self.poll.due_at() <= now {
            self.read_new().await?;
        }
        if let Some((topic, from)) = self.next_catch_up(now) {
            self.catch_up(&topic, from).await?;
        }
        if !self.passed.is_empty() {
            self.read_passed().await?;
        }
        if self.retries_at <= now {
            self.read_retries().await?;
        }
        Ok(())
    }

    /// Runs after each page, so that no lane idles and no failure is unknown to the next page.
    async fn move_batches(&mut self) -> Result<()> {
        while let Some(landing) = self.lanes.flights.try_join_next() {
            self.land(landing);
        }
        self.lanes.take_off();
        if self.lanes.notes.due_at().is_some_and(|due| due <= Instant::now()) {
            self.lanes.write_notes().await?;
            self.lanes.take_off();
        }
        Ok(())
    }

    fn next_round(&self) -> Instant {
        let now = Instant::now();
        let mut times = vec![self.tending_at];
        times.extend(self.lanes.notes.due_at());
        times.extend(self.lanes.has_resolved.then_some(self.unblocking_from));
        times.extend(self.lanes.all().filter_map(|lane| lane.next_change(now)));
        if self.lanes.has_room(now) {
            let has_pages = !self.passed.is_empty() || self.next_catch_up(now).is_some();
            times.extend([self.poll.due_at(), self.retries_at]);
            times.extend(has_pages.then_some(now));
        }
        times.into_iter().min().unwrap_or(now)
    }

    async fn offer(&mut self, rows: &mut Vec<Unsent>) -> Result<Offered> {
        let bytes: usize = rows.iter().map(|row| row.head.bytes).sum();
        if let Some(fitting) = (self.lanes.page_bytes() * rows.len()).checked_div(bytes) {
            self.page_rows = fitting.min(4 * self.page_rows).clamp(MIN_PAGE_ROWS, MAX_ROWS);
        }
        self.lanes.offer(rows).await
    }

    async fn read_new(&mut self) -> Result<()> {
        let mut page = self.cursor.read(&*self.term.store, self.page_rows).await?;
        let offered = self.offer(&mut page.rows).await?;
        let given: Vec<i64> = offered.heads.iter().map(|head| head.seq).collect();
        let has_more = self.cursor.advance(&page, &given);
        self.poll.found(given.len(), has_more);
        self.move_batches().await
    }

    /// The topic and the number of the lane that is behind and has waited longest for a page.
    fn next_catch_up(&self, now: Instant) -> Option<(Arc<str>, i64)> {
        let topics = self.lanes.topics.iter();
        let lanes =
            topics.flat_map(|(name, topic)| topic.lanes.values().map(move |lane| (name, lane)));
        let able = lanes.filter(|(_, lane)| lane.behind.is_some() && lane.has_room(false, now));
        let (name, lane) = able.min_by_key(|(_, lane)| lane.caught_up_at)?;
        Some((name.clone(), lane.behind?))
    }

    /// Reads a page of the topic for all its lanes that are able to go on from there.
    async fn catch_up(&mut self, name: &str, from: i64) -> Result<()> {
        let now = Instant::now();
        let mut limit = self.page_rows.min(PROBING_ROWS);
        let mut joining: Vec<(Destination, i64)> = Vec::new();
        for (destination, lane) in &mut self.lanes.topic(name).lanes {
            if let Some(behind) =
                lane.behind.filter(|&behind| behind >= from && lane.has_room(false, now))
            {
                joining.push((destination.clone(), behind));
                lane.behind = None;
                lane.caught_up_at = now;
                limit = if lane.is_probing() { limit } else { self.page_rows };
            }
        }
        let result = self.read_behind(name, from, limit).await;
        let next = *result.as_ref().unwrap_or(&Some(from));
        if let Some(next) = next {
            for (destination, behind) in joining {
                self.lanes.topic(name).lane(&destination).rewind(next.max(behind));
            }
        }
        result?;
        self.move_batches().await
    }

    /// Returns where to go on, unless it has reached the cursor.
    async fn read_behind(&mut self, topic: &str, from: i64, limit: usize) -> Result<Option<i64>> {
        let position = self.cursor.position();
        let Some(&first) = self.term.store.ready(from..position, 1).await?.first() else {
            return Ok(None);
        };
        let end = position.min(first.saturating_add(CATCH_UP_SPAN));
        let mut rows =
            self.term.store.unsent(Selection::Ready(first..end, Some(topic)), limit).await?;
        let next = rows.get(limit - 1).map_or(end, |last| last.head.seq + 1);
        rows.retain(|row| self.cursor.has_passed(row.head.seq));
        self.offer(&mut rows).await?;
        let next = rows.first().map_or(next, |left| left.head.seq);
        Ok((next < position).then_some(next))
    }

    async fn read_passed(&mut self) -> Result<()> {
        let count = self.passed.len().min(self.page_rows);
        let mut numbers: Vec<i64> = self.passed.range(..count).copied().collect();
        numbers.retain(|&seq| self.cursor.has_passed(seq) && !self.lanes.is_loaded(seq));
        let mut rows = match numbers.is_empty() {
            true => Vec::new(),
            false => self.term.store.unsent(Selection::Among(&numbers), count).await?,
        };
        self.offer(&mut rows).await?;
        let done = rows
            .first()
            .map_or(count, |left| self.passed.partition_point(|&seq| seq < left.head.seq));
        self.passed.drain(..done);
        // The cursor gives out the rest.
        self.poll.wake();
        self.move_batches().await
    }

    async fn read_retries(&mut self) -> Result<()> {
        let limit = self.page_rows.min(MAX_ROWS / 4);
        let mut rows =
            self.term.store.unsent(Selection::Retries(self.retries_after), limit).await?;
        let mut next = rows.get(limit - 1).map(|last| (last.head.due_ms, last.head.seq));
        rows.retain(|row| self.cursor.has_reached(row.head.seq));
        let offered = self.offer(&mut rows).await?;
        if !rows.is_empty() {
            next = offered.heads.last().map(|last| (last.due_ms, last.seq));
        }
        let pause = match next {
            None => TENDING_INTERVAL,
            Some(_) if offered.taken > 1 => Duration::ZERO,
            Some(_) => PAUSE,
        };
        self.retries_after = next.unwrap_or(FIRST_TURN);
        self.retries_at = Instant::now() + pause;
        self.move_batches().await
    }
}

/// A timer would round a time that has come up to its next tick.
async fn wait_until(time: Instant) {
    if time <= Instant::now() { tokio::task::yield_now().await } else { sleep_until(time).await }
}
