//! Moving rows from the table to their lanes, and the results back.
//!
//! One task does all of this, one statement after another. So a page is never read between a
//! failure and its note in the table.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;
use std::time::Duration;

use rktmq_producer::{Error, ErrorKind, Message, Producer, Route};
use sqlx::Result;
use tokio::sync::Notify;
use tokio::task::{JoinError, JoinSet};
use tokio::time::{Instant, sleep_until};
use tokio_util::sync::CancellationToken;

use super::lane::{Attempt, Destination, Lane};
use super::queues::WholeRoutes;
use super::rows::{Content, Head, QUERY_ROWS, Rows, Unsent};
use crate::sql::{Dialect, Place};

/// No page is read while this much is in memory. A page may add as much again.
const MAX_LOADED_ROWS: usize = 2 * QUERY_ROWS;
const MAX_LOADED_BYTES: usize = 8 << 20;
/// Polling finds the commits of other processes. It is quick while there are any.
const MIN_POLL_INTERVAL: Duration = Duration::from_millis(2);
const MAX_POLL_INTERVAL: Duration = Duration::from_millis(500);
const RETRY_POLL_INTERVAL: Duration = Duration::from_secs(1);
/// How long a relay that is closing goes on starting batches.
const CLOSING_TIME: Duration = Duration::from_secs(5);

/// A lane comes back from its task with the results.
type Finished<DB> = (Lane<DB>, Vec<Head>, Result<Vec<Attempt>>);

struct Slot<DB: Dialect> {
    /// `None` while it sends a batch.
    lane: Option<Lane<DB>>,
    waiting: Vec<(Head, Message)>,
}

/// What is to be written to the table.
#[derive(Default)]
struct Changes {
    sent: Vec<(i64, Place)>,
    failed: Vec<(i64, String, Duration)>,
    held: Vec<i64>,
    discarded: Vec<i64>,
    /// Failed rows that are now sent or discarded.
    resolved: Vec<Head>,
}

pub(super) struct Dispatcher<DB: Dialect> {
    rows: Arc<Rows<DB>>,
    producer: Producer,
    whole_routes: WholeRoutes,
    slots: HashMap<Destination, Slot<DB>>,
    running: JoinSet<Finished<DB>>,
    /// The rows that wait in a slot or are being sent.
    loaded: HashSet<i64>,
    loaded_bytes: usize,
    /// The lane of each loaded key, and its count of rows. A key keeps its lane while it has any,
    /// even if the topic's queues change.
    keys: HashMap<i64, (Destination, usize)>,
    /// Whether the table may have `ready` rows, or `failed` rows that are due, which are not loaded.
    has_ready: bool,
    has_retries: bool,
    is_producer_closed: bool,
}

impl<DB: Dialect> Dispatcher<DB> {
    pub(super) fn new(rows: Arc<Rows<DB>>, producer: Producer) -> Self {
        Self {
            rows,
            producer,
            whole_routes: WholeRoutes::default(),
            slots: HashMap::new(),
            running: JoinSet::new(),
            loaded: HashSet::new(),
            loaded_bytes: 0,
            keys: HashMap::new(),
            has_ready: true,
            has_retries: true,
            is_producer_closed: false,
        }
    }

    /// Sends until `stop` is cancelled, which this does itself if the producer is closed.
    pub(super) async fn run(&mut self, wake: &Notify, stop: &CancellationToken) -> Result<()> {
        let mut poll_interval = MAX_POLL_INTERVAL;
        let mut next_poll = Instant::now() + poll_interval;
        let mut next_retry_poll = Instant::now() + RETRY_POLL_INTERVAL;
        while !self.is_producer_closed {
            let mut is_poll = false;
            // In this order, so that neither results nor the stop wait behind a long backlog.
            tokio::select! {
                biased;
                () = stop.cancelled() => return self.finish().await,
                Some(finished) = self.running.join_next() => self.record(finished).await?,
                () = sleep_until(next_retry_poll) => {}
                () = std::future::ready(()), if self.can_load() => {}
                () = wake.notified() => self.has_ready = true,
                () = sleep_until(next_poll) => (self.has_ready, is_poll) = (true, true),
            }
            if next_retry_poll <= Instant::now() {
                (self.has_retries, next_retry_poll) = (true, Instant::now() + RETRY_POLL_INTERVAL);
            }
            let found = self.load().await?;
            if is_poll {
                poll_interval = match found {
                    0 => MAX_POLL_INTERVAL.min(2 * poll_interval),
                    _ => MIN_POLL_INTERVAL,
                };
                next_poll = Instant::now() + poll_interval;
            }
        }
        tracing::warn!("the relay stops, since its producer is closed");
        stop.cancel();
        Ok(())
    }

    /// Waits for the lanes, so that they read their results and resume their keys. Their rows
    /// stay as they are, and are sent again.
    pub(super) async fn abandon(mut self) {
        while self.running.join_next().await.is_some() {}
    }

    async fn finish(&mut self) -> Result<()> {
        let deadline = Instant::now() + CLOSING_TIME;
        self.has_ready = true;
        loop {
            let has_time = Instant::now() < deadline && !self.is_producer_closed;
            if has_time && self.can_load() {
                self.load().await?;
                continue;
            }
            if !has_time {
                for slot in self.slots.values_mut() {
                    slot.waiting.clear();
                }
            }
            match self.running.join_next().await {
                Some(finished) => self.record(finished).await?,
                None => return Ok(()),
            }
        }
    }

    fn has_room(&self) -> bool {
        self.loaded.len() < MAX_LOADED_ROWS && self.loaded_bytes < MAX_LOADED_BYTES
    }

    fn can_load(&self) -> bool {
        (self.has_ready || self.has_retries) && self.has_room()
    }

    /// Reads a page of each kind that is wanted, and returns how many `ready` rows there were.
    async fn load(&mut self) -> Result<usize> {
        let mut found = 0;
        if self.has_retries && self.has_room() {
            // One page a second, and more only as they succeed, so that an outage stays cheap.
            self.has_retries = false;
            self.load_page("failed").await?;
        }
        if self.has_ready && self.has_room() {
            self.has_ready = false;
            found = self.load_page("ready").await?;
        }
        Ok(found)
    }

    async fn load_page(&mut self, state: &str) -> Result<usize> {
        let loaded: Vec<i64> = self.loaded.iter().copied().collect();
        let (page, has_more) = self.rows.unsent(state, &loaded, MAX_LOADED_BYTES).await?;
        self.has_ready |= has_more && state == "ready";
        let count = page.len();
        let mut changes = Changes::default();
        let mut routes: HashMap<String, Result<Arc<Route>, Error>> = HashMap::new();
        let mut failed_keys: HashSet<i64> = HashSet::new();
        for Unsent { head, content } in page {
            match content {
                _ if head.key.is_some_and(|key| failed_keys.contains(&key)) => {
                    self.has_ready = true
                }
                Content::Blocked => {
                    changes.held.push(head.seq);
                    self.has_retries |= head.is_retry;
                }
                Content::Discarded => {
                    changes.discarded.push(head.seq);
                    changes.resolved.push(head);
                }
                Content::Damaged(error) => {
                    let error = format!("the row is damaged: {error}");
                    changes.failed.push((
                        head.seq,
                        error,
                        pause(ErrorKind::Invalid, head.failures),
                    ));
                    failed_keys.extend(head.key);
                }
                Content::Message(message) => {
                    match self.destination(head, &message, &mut routes).await? {
                        Ok(destination) => self.push(destination, head, message),
                        Err(error) => {
                            self.fail(head, &error, &mut changes);
                            failed_keys.extend(head.key);
                        }
                    }
                }
            }
        }
        self.write(changes).await?;
        self.start_lanes();
        Ok(count)
    }

    /// `routes` keeps each topic's route for the page. The outer error is the database's.
    async fn destination(
        &mut self,
        head: Head,
        message: &Message,
        routes: &mut HashMap<String, Result<Arc<Route>, Error>>,
    ) -> Result<Result<Destination, Error>> {
        // The topic goes into statements, and the row may have been edited by hand.
        if let Err(invalid) = message.validate() {
            return Ok(Err(invalid.into()));
        }
        let topic = message.topic().to_owned();
        let (Some(key), Some(order_key)) = (head.key, message.ordered_by()) else {
            return Ok(Ok(Destination { topic, queue: None }));
        };
        if let Some((destination, _)) = self.keys.get(&key) {
            return Ok(Ok(destination.clone()));
        }
        if let Some(queue) = message.chosen_queue() {
            return Ok(Ok(Destination { topic, queue: Some(queue.clone()) }));
        }
        if !routes.contains_key(&topic) {
            let route = self.whole_routes.get(&topic, self.producer.client(), &self.rows).await?;
            routes.insert(topic.clone(), route);
        }
        Ok(routes[&topic].clone().map(|route| {
            let queues = route.write_queues();
            Destination { topic, queue: queues.get(order_key.index(queues.len())).cloned() }
        }))
    }

    fn push(&mut self, destination: Destination, head: Head, message: Message) {
        self.loaded.insert(head.seq);
        self.loaded_bytes += head.bytes;
        if let Some(key) = head.key {
            self.keys.entry(key).or_insert_with(|| (destination.clone(), 0)).1 += 1;
        }
        let slot = self.slots.entry(destination).or_insert_with_key(|destination| {
            let lane = Lane::new(destination.clone(), self.rows.clone(), self.producer.clone());
            Slot { lane: Some(lane), waiting: Vec::new() }
        });
        slot.waiting.push((head, message));
    }

    fn unload(&mut self, head: Head) {
        self.loaded.remove(&head.seq);
        self.loaded_bytes -= head.bytes;
        if let Some(key) = head.key
            && let Some((_, count)) = self.keys.get_mut(&key)
        {
            *count -= 1;
            if *count == 0 {
                self.keys.remove(&key);
            }
        }
    }

    fn start_lanes(&mut self) {
        for slot in self.slots.values_mut() {
            if !slot.waiting.is_empty()
                && let Some(mut lane) = slot.lane.take()
            {
                let batch = std::mem::take(&mut slot.waiting);
                self.running.spawn(async move {
                    let heads: Vec<Head> = batch.iter().map(|(head, _)| *head).collect();
                    let attempts = lane.send(batch).await;
                    (lane, heads, attempts)
                });
            }
        }
    }

    /// Writes the results of this batch, and of all others that have finished.
    async fn record(&mut self, first: Result<Finished<DB>, JoinError>) -> Result<()> {
        let mut changes = Changes::default();
        let mut next = Some(first);
        while let Some(finished) = next {
            let (lane, heads, attempts) = finished.map_err(std::io::Error::from)?;
            let mut is_complete = true;
            for (head, attempt) in heads.into_iter().zip(attempts?) {
                self.unload(head);
                is_complete &= matches!(attempt, Attempt::Sent(_));
                match attempt {
                    Attempt::Sent(place) => {
                        changes.sent.push((head.seq, place));
                        changes.resolved.extend(head.is_retry.then_some(head));
                    }
                    Attempt::Failed(error) => self.fail(head, &error, &mut changes),
                    // An audit skips its batch, and may have left lost rows to be sent first.
                    Attempt::Skipped => (self.has_ready, self.has_retries) = (true, true),
                }
            }
            self.give_back(lane, is_complete);
            next = self.running.try_join_next();
        }
        self.write(changes).await?;
        self.start_lanes();
        Ok(())
    }

    fn give_back(&mut self, lane: Lane<DB>, is_complete: bool) {
        let Some(slot) = self.slots.get_mut(&lane.destination) else { return };
        let is_ordered = lane.destination.queue.is_some();
        slot.lane = Some(lane);
        // What waits may follow a message that was not sent. The table knows, so it is read again.
        if is_ordered && !is_complete {
            for (head, _) in std::mem::take(&mut slot.waiting) {
                self.unload(head);
                self.has_ready = true;
            }
        }
    }

    fn fail(&mut self, head: Head, error: &Error, changes: &mut Changes) {
        match error.kind() {
            ErrorKind::Closed => self.is_producer_closed = true,
            kind => changes.failed.push((head.seq, error.to_string(), pause(kind, head.failures))),
        }
    }

    async fn write(&mut self, changes: Changes) -> Result<()> {
        self.rows.hold(&changes.held).await?;
        if !changes.resolved.is_empty() {
            // Before the failed rows change, or a crash would leave the others held for ever.
            self.rows.release(&changes.resolved).await?;
            (self.has_ready, self.has_retries) = (true, true);
        }
        if let Some((_, error, _)) = changes.failed.first() {
            let count = changes.failed.len();
            tracing::warn!(count, error, "cannot send messages; Outbox::failed lists them");
        }
        self.rows.mark_failed(&changes.failed).await?;
        self.rows.delete_discarded(&changes.discarded).await?;
        self.rows.mark_sent(&changes.sent).await
    }
}

/// The wait before the next attempt, after one more failure than `failures`.
///
/// No refusal is final: an operator can create a topic, grant a permission or raise a limit.
fn pause(kind: ErrorKind, failures: i64) -> Duration {
    use ErrorKind::{Denied, Illegal, Intercepted, Invalid, TopicNotFound, Unsupported};
    let longest = match kind {
        Invalid | Illegal | Unsupported | Intercepted | Denied | TopicNotFound => 60,
        _ => 4,
    };
    Duration::from_secs((1 << failures.clamp(0, 6)).min(longest))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_outage_is_retried_sooner_than_a_refusal() {
        let pauses =
            |kind| [0, 1, 2, 3, 6, i64::MAX].map(|failures| pause(kind, failures).as_secs());
        assert_eq!(pauses(ErrorKind::BrokerUnreachable), [1, 2, 4, 4, 4, 4]);
        assert_eq!(pauses(ErrorKind::Illegal), [1, 2, 4, 8, 60, 60]);
    }
}
