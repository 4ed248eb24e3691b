//! The last messages that a lane's broker acknowledged.
//!
//! A broker can acknowledge message 1 of a key, crash, and come back without it. Message 2 must
//! not be stored then, since 1 would be sent again after it. So a lane for a broker sends only while
//! its last batch is known to be there still. A broker has one log and loses only its end, so all
//! earlier messages are then there too.
//!
//! That knowledge ends when the producer's connection to the broker breaks or fails, and at the
//! latest after [`FENCE`], which covers a restart that the proxy hides. The producer starts no
//! attempt after either. Under load each acknowledgement renews the knowledge; an idle lane reads
//! the messages back first.

use std::collections::BTreeMap;
use std::ops::Range;
use std::time::Duration;

use rktmq_producer::{Client, Error};
use tokio::time::{Instant, sleep};

use super::Term;
use super::store::{Change, FIRST_TURN, MAX_ROWS, SentRow, Version};
use crate::sql::{Expected, Proof, Verifier};

/// No broker restarts in less time.
pub(super) const FENCE: Duration = Duration::from_secs(2);
/// The pause before another look at a queue whose index is behind.
const INDEX_PAUSE: Duration = Duration::from_millis(200);

pub(super) struct Tail {
    /// By queue, with the time of the acknowledgement.
    last: BTreeMap<u32, (Expected, Instant)>,
    /// When they were known to be on the broker.
    confirmed_at: Option<Instant>,
    /// A request to the broker has failed since.
    has_broken: bool,
    /// One of them is gone, and the table does not say yet how much more.
    pub(super) needs_audit: bool,
    verifier: Verifier,
}

/// Whether a batch may go.
pub(super) enum Clearance {
    /// Its attempts must start within this time.
    Go(Range<Instant>),
    /// Not yet, and no row is at fault.
    Wait,
    /// Rows that were sent before may be `ready` again, and must go first.
    Rewind,
    Failed(Error),
}

impl Tail {
    pub(super) fn new(client: &Client) -> Self {
        Self {
            last: BTreeMap::new(),
            confirmed_at: None,
            has_broken: false,
            needs_audit: false,
            verifier: Verifier::new(client),
        }
    }

    /// Keeps the message, unless it knows a later one in its queue.
    pub(super) fn remember(&mut self, message: Expected, at: Instant) {
        let queue = message.place.queue.id;
        if self.last.get(&queue).is_none_or(|(last, _)| last.place.offset < message.place.offset) {
            self.last.insert(queue, (message, at));
        }
    }

    pub(super) fn remember_row(&mut self, row: SentRow) {
        let now = Instant::now();
        self.remember(row.message, now.checked_sub(row.age).unwrap_or(now));
    }

    /// The broker has acknowledged these, of a batch that started at this time.
    pub(super) fn renew(&mut self, messages: impl Iterator<Item = Expected>, started: Instant) {
        self.last.clear();
        for message in messages {
            self.remember(message, Instant::now());
        }
        self.confirmed_at = Some(started);
    }

    pub(super) fn doubt(&mut self) {
        self.confirmed_at = None;
        self.has_broken = true;
    }

    /// The broker has so many `queues` of the topic. One that was removed cannot be asked.
    pub(super) async fn clear(
        &mut self,
        term: &Term,
        topic: &str,
        broker: &str,
        queues: u32,
    ) -> Clearance {
        self.last.retain(|&id, _| id < queues);
        if self.needs_audit {
            return self.audit(term, topic, broker, queues).await;
        }
        // Half of the time is left for the batch to start.
        if let Some(at) = self.confirmed_at.filter(|at| at.elapsed() < FENCE / 2) {
            return Clearance::Go(at..at + FENCE);
        }
        let messages: Vec<&Expected> = self.last.values().map(|(message, _)| message).collect();
        self.verifier.begin_round();
        let proofs = self.verifier.verify(&messages).await;
        let mut is_indexing = false;
        for (proof, (_, sent_at)) in proofs.into_iter().zip(self.last.values()) {
            match proof {
                // Where nobody can look, waiting would not help.
                Proof::Found | Proof::Unreadable | Proof::GivenUp => {}
                Proof::BeyondEnd
                    if !self.has_broken && sent_at.elapsed() < term.settings.verify_after =>
                {
                    is_indexing = true;
                }
                Proof::BeyondEnd | Proof::Lost => self.needs_audit = true,
                Proof::Unknown(error) => return Clearance::Failed(error),
            }
        }
        if self.needs_audit {
            return Clearance::Wait;
        } else if is_indexing {
            sleep(INDEX_PAUSE).await;
            return Clearance::Wait;
        }
        let now = Instant::now();
        self.confirmed_at = Some(now);
        self.has_broken = false;
        Clearance::Go(now..now + FENCE)
    }

    /// Looks for all of the lane's `sent` rows, and makes those `ready` that are gone.
    async fn audit(&mut self, term: &Term, topic: &str, broker: &str, queues: u32) -> Clearance {
        self.last.clear();
        self.verifier.begin_round();
        let mut after = FIRST_TURN;
        loop {
            let Ok(mut rows) = term.store.sent(after, Duration::ZERO).await else {
                return pause().await;
            };
            let next = rows.get(MAX_ROWS - 1).map(SentRow::turn);
            rows.retain(|row| {
                let queue = &row.message.place.queue;
                row.message.topic == topic && *queue.broker == *broker && queue.id < queues
            });
            let proofs =
                self.verifier.verify(&Vec::from_iter(rows.iter().map(|row| &row.message))).await;
            let mut lost: Vec<Version> = Vec::new();
            for (row, proof) in rows.into_iter().zip(proofs) {
                match proof {
                    Proof::Lost | Proof::BeyondEnd => lost.push(row.version),
                    Proof::Unknown(error) => return Clearance::Failed(error),
                    Proof::Found | Proof::Unreadable | Proof::GivenUp => self.remember_row(row),
                }
            }
            if term.mark_lost(Change::Lost(&lost), lost.len()).await.is_err() {
                return pause().await;
            }
            let Some(next) = next else { break };
            after = next;
        }
        self.needs_audit = false;
        self.confirmed_at = None;
        Clearance::Rewind
    }
}

/// The database has failed, which the dispatcher's own statements will report.
async fn pause() -> Clearance {
    sleep(INDEX_PAUSE).await;
    Clearance::Wait
}
