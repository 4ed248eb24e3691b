//! Sending one batch at a time to one destination.
//!
//! A broker can acknowledge message 1 of a key, crash, and come back without it. Message 2 must
//! not be stored then, since 1 would be sent again after it. So a lane for ordered messages
//! remembers the last one that its queue acknowledged, and sends only while that is known to be
//! there still. Only the tail of a log gets lost, so all earlier messages are then there too.
//!
//! That knowledge ends when the producer's connection to the broker breaks or fails, and at the
//! latest after [`FENCE`], which covers a restart that the proxy hides. The producer starts no
//! attempt after either. Under load each acknowledgement renews the knowledge; an idle lane reads
//! the message back first.

use std::collections::HashSet;
use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use rktmq_producer::{Delivery, Error, ErrorKind, Message, OrderKey, Outcome};
use rktmq_producer::{Producer, Queue, SendError};
use tokio::time::Instant;

use super::rows::{Head, QUERY_ROWS, Rows};
use crate::sql::{Dialect, Expected, Place, Proof, Verifier};

const FENCE: Duration = Duration::from_secs(2);

/// A topic's messages without an order key, or its ordered messages for one queue.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(super) struct Destination {
    pub(super) topic: String,
    pub(super) queue: Option<Queue>,
}

/// What came of one message of a batch.
pub(super) enum Attempt {
    Sent(Place),
    Failed(Error),
    /// It is not at fault. Its row stays as it is, and is read again.
    Skipped,
}

pub(super) struct Lane<DB: Dialect> {
    pub(super) destination: Destination,
    rows: Arc<Rows<DB>>,
    producer: Producer,
    /// False until the table has been asked what earlier relays sent to the queue.
    is_audited: bool,
    /// The last ordered message that the queue acknowledged, and when.
    last: Option<(Expected, Instant)>,
    /// When `last` was known to be on its broker.
    confirmed_at: Option<Instant>,
}

impl<DB: Dialect> Lane<DB> {
    pub(super) fn new(destination: Destination, rows: Arc<Rows<DB>>, producer: Producer) -> Self {
        Self { destination, rows, producer, is_audited: false, last: None, confirmed_at: None }
    }

    /// Returns what came of each message, in their order. Of one key, at most the first that is
    /// not sent has failed, and all after it are skipped.
    pub(super) async fn send(&mut self, batch: Vec<(Head, Message)>) -> sqlx::Result<Vec<Attempt>> {
        let mut fence: Option<Range<Instant>> = None;
        if let Some(queue) = self.destination.queue.clone() {
            match self.confirm(&queue).await? {
                Proof::Found | Proof::Unreadable => {
                    fence = self.confirmed_at.map(|confirmed| confirmed..confirmed + FENCE);
                }
                // The batch was read before the audit, so it may belong behind lost messages.
                Proof::Lost => return Ok(batch.iter().map(|_| Attempt::Skipped).collect()),
                Proof::Unknown(error) => {
                    let mut keys = HashSet::new();
                    let attempt = |(head, _): &(Head, Message)| match keys.insert(head.key) {
                        true => Attempt::Failed(error.clone()),
                        false => Attempt::Skipped,
                    };
                    return Ok(batch.iter().map(attempt).collect());
                }
            }
        }
        let started = Instant::now();
        let admitted = self.enqueue(batch, fence).await;
        Ok(self.collect(admitted, started).await)
    }

    /// Makes sure that the queue has its last message. `Lost` means that there was an audit.
    async fn confirm(&mut self, queue: &Queue) -> sqlx::Result<Proof> {
        // Half of the time is left for the batch to start.
        if self.confirmed_at.is_some_and(|confirmed| confirmed.elapsed() < FENCE / 2) {
            return Ok(Proof::Found);
        }
        self.confirmed_at = None;
        let proof = match &mut self.last {
            _ if !self.is_audited => Proof::Lost,
            None => Proof::Found,
            Some((message, sent_at)) => {
                message.age = sent_at.elapsed();
                let mut verifier = Verifier::new(self.producer.client());
                verifier.verify(std::slice::from_ref(message)).await.remove(0)
            }
        };
        match proof {
            Proof::Found | Proof::Unreadable => self.confirmed_at = Some(Instant::now()),
            Proof::Lost => return self.audit(queue).await,
            Proof::Unknown(_) => {}
        }
        Ok(proof)
    }

    /// Goes back through the queue's sent rows, and marks them as lost until one is found.
    async fn audit(&mut self, queue: &Queue) -> sqlx::Result<Proof> {
        self.is_audited = false;
        let mut limit: usize = 1;
        loop {
            let page = self.rows.last_sent(&self.destination.topic, queue, limit).await?;
            let messages: Vec<Expected> = page.iter().map(|row| row.message.clone()).collect();
            let proofs = Verifier::new(self.producer.client()).verify(&messages).await;
            let mut lost = Vec::new();
            for (row, proof) in page.iter().zip(proofs) {
                match proof {
                    Proof::Lost => lost.push(row.seq),
                    Proof::Unknown(_) => return Ok(proof),
                    Proof::Found | Proof::Unreadable => {}
                }
            }
            if lost.is_empty() {
                let now = Instant::now();
                self.last = messages.into_iter().next().map(|message| (message, now));
                (self.is_audited, self.confirmed_at) = (true, Some(now));
                return Ok(Proof::Lost);
            }
            self.rows.mark_lost(&lost).await?;
            limit = QUERY_ROWS;
        }
    }

    async fn enqueue(
        &self,
        batch: Vec<(Head, Message)>,
        fence: Option<Range<Instant>>,
    ) -> Vec<Admitted> {
        let mut refused_keys: HashSet<i64> = HashSet::new();
        let mut admitted = Vec::with_capacity(batch.len());
        for (head, message) in batch {
            let (id, order_key) =
                (message.chosen_id().map(String::from), message.ordered_by().cloned());
            // A message that is refused here pauses nothing in the producer.
            let delivery = match fence.clone() {
                _ if head.key.is_some_and(|key| refused_keys.contains(&key)) => None,
                Some(fence) => Some(self.producer.enqueue_fenced(message, fence).await),
                None => Some(self.producer.enqueue(message).await),
            };
            if let Some(Err(_)) = delivery {
                refused_keys.extend(head.key);
            }
            admitted.push(Admitted {
                key: head.key,
                id: id.unwrap_or_default(),
                order_key,
                delivery,
            });
        }
        admitted
    }

    async fn collect(&mut self, admitted: Vec<Admitted>, started: Instant) -> Vec<Attempt> {
        let mut attempts = Vec::with_capacity(admitted.len());
        let mut stopped_keys: HashSet<i64> = HashSet::new();
        let mut paused_keys: HashSet<OrderKey> = HashSet::new();
        let mut unstarted: Vec<usize> = Vec::new();
        let mut last: Option<(String, Place)> = None;
        for Admitted { key, id, order_key, delivery } in admitted {
            let result = match delivery {
                None => {
                    attempts.push(Attempt::Skipped);
                    continue;
                }
                Some(Err(refusal)) => Err(refusal),
                Some(Ok(delivery)) => delivery.await.inspect_err(|error| {
                    // A key that another user of the producer has paused is theirs to resume.
                    if error.kind() != ErrorKind::EarlierFailed {
                        paused_keys.extend(order_key);
                    }
                }),
            };
            attempts.push(match result {
                _ if key.is_some_and(|key| stopped_keys.contains(&key)) => Attempt::Skipped,
                Ok(receipt) => {
                    // If an interceptor has changed the id, there is nothing to look for.
                    let offset =
                        if receipt.id().as_str() == id { receipt.queue_offset() } else { -1 };
                    let place = Place { queue: receipt.queue().clone(), offset };
                    if last.as_ref().is_none_or(|(_, last)| last.offset <= offset) {
                        last = Some((id, place.clone()));
                    }
                    Attempt::Sent(place)
                }
                Err(error) => {
                    stopped_keys.extend(key);
                    if (error.kind(), error.outcome()) == (ErrorKind::Timeout, Outcome::NotStored) {
                        unstarted.push(attempts.len());
                    }
                    Attempt::Failed(error.cause().clone())
                }
            });
        }
        // Only now: a key that was resumed earlier would let a follower pass the failure.
        for key in paused_keys {
            self.producer.resume(&self.destination.topic, key);
        }
        if let Some((id, place)) = last {
            // The broker is storing messages, and the batch was only too long for its fence.
            for index in unstarted {
                attempts[index] = Attempt::Skipped;
            }
            let topic = self.destination.topic.clone();
            let message = Expected { topic, id, place, is_exact: true, age: Duration::ZERO };
            (self.last, self.confirmed_at) = (Some((message, started)), Some(started));
        }
        if !stopped_keys.is_empty() {
            self.confirmed_at = None;
        }
        attempts
    }
}

/// A message that has been offered to the producer.
struct Admitted {
    key: Option<i64>,
    id: String,
    order_key: Option<OrderKey>,
    /// `None` if an earlier message of its key was refused.
    delivery: Option<Result<Delivery, SendError>>,
}
