//! Proof of delivery: finding a message on its broker, well after the broker stored it.
//!
//! By default a broker acknowledges from memory, and flushes and replicates afterwards. So a power
//! cut or a failover can take the tail of its log, acknowledged or not. The queue's offsets are
//! then used again, so only the message's id shows that it survived.

use std::collections::{HashMap, HashSet};
use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use futures_util::stream::{self, StreamExt};
use rktmq_producer::{Client, Error, ErrorKind, Queue, ResponseCode};
use tokio::time::Instant;

/// The default wait before a message is looked for. Brokers flush at least every 10 s.
pub(crate) const VERIFY_AFTER: Duration = Duration::from_secs(30);
/// How long looks at a queue must have failed before they are given up.
const GIVE_UP_AFTER: Duration = Duration::from_secs(600);
/// The most messages that a broker returns for one pull, by default.
const PULL_SIZE: i64 = 32;
/// How many queues are read at once. Each may bring a message of 4 MiB.
const READERS: usize = 4;

/// Where a broker is said to have stored a message.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Place {
    pub(crate) queue: Queue,
    /// Negative if the broker would not tell.
    pub(crate) offset: i64,
}

/// A message that should be on a broker.
#[derive(Clone, Debug)]
pub(crate) struct Expected {
    pub(crate) topic: String,
    pub(crate) id: String,
    pub(crate) place: Place,
    /// False if the message may also lie anywhere after its place.
    pub(crate) is_exact: bool,
}

/// What came of looking for a message.
#[derive(Clone, Debug)]
pub(crate) enum Proof {
    /// It is there, or has been there for so long that it has expired.
    Found,
    Lost,
    /// The queue ends before it. It is lost, unless the broker's index is only behind.
    BeyondEnd,
    /// The broker does not let this client look, so there will never be a proof.
    Unreadable,
    /// The broker could not be asked. Look again later.
    Unknown(Error),
    /// The broker could not be asked for a long time.
    GivenUp,
}

/// The first and the latest of some failed looks in a row.
struct Trouble {
    since: Instant,
    latest: Instant,
    is_denial: bool,
}

/// Looks for messages, and remembers for how long that has failed.
pub(crate) struct Verifier {
    client: Client,
    /// A denial may pass, as that of an expired token does. It is believed after this time.
    denial_time: Duration,
    troubles: HashMap<(String, Queue), Trouble>,
    /// Brokers that failed to answer in this round, which are not waited for again.
    unreachable: HashMap<Arc<str>, Error>,
}

impl Verifier {
    /// For the last look at a message, after which the database forgets it.
    pub(crate) fn patient(client: &Client, verify_after: Duration) -> Self {
        Self {
            denial_time: verify_after.saturating_mul(10).min(GIVE_UP_AFTER),
            ..Self::new(client)
        }
    }

    pub(crate) fn new(client: &Client) -> Self {
        Self {
            client: client.clone(),
            denial_time: Duration::ZERO,
            troubles: HashMap::new(),
            unreachable: HashMap::new(),
        }
    }

    pub(crate) fn begin_round(&mut self) {
        self.unreachable.clear();
        self.troubles.retain(|_, trouble| trouble.latest.elapsed() < GIVE_UP_AFTER);
    }

    /// Returns a proof for each message, in their order.
    pub(crate) async fn verify(&mut self, messages: &[&Expected]) -> Vec<Proof> {
        let mut proofs = vec![Proof::Unreadable; messages.len()];
        let mut queues: HashMap<(&str, &Queue), Vec<usize>> = HashMap::new();
        for (index, message) in messages.iter().enumerate() {
            if message.place.offset >= 0 {
                queues.entry((&message.topic, &message.place.queue)).or_default().push(index);
            }
        }
        let mut searches = Vec::new();
        for indexes in queues.into_values() {
            searches.push(self.search(messages, indexes));
        }
        let results: Vec<_> = stream::iter(searches).buffer_unordered(READERS).collect().await;
        for (indexes, result) in results {
            let first = messages[indexes[0]];
            let queue = (first.topic.clone(), first.place.queue.clone());
            match result {
                Ok(sighting) => {
                    self.troubles.remove(&queue);
                    for index in indexes {
                        proofs[index] = sighting.proof(index, messages[index].place.offset);
                    }
                }
                Err(error) => {
                    let proof = self.judge_failure(queue, error);
                    for index in indexes {
                        proofs[index] = proof.clone();
                    }
                }
            }
        }
        proofs
    }

    fn judge_failure(&mut self, queue: (String, Queue), error: Error) -> Proof {
        if matches!(error.kind(), ErrorKind::BrokerUnreachable | ErrorKind::Timeout) {
            self.unreachable.insert(queue.1.broker.clone(), error.clone());
        }
        let now = Instant::now();
        let is_denial = is_unreadable(&error);
        let earlier = self.troubles.get(&queue).filter(|trouble| trouble.is_denial == is_denial);
        let since = earlier.map_or(now, |trouble| trouble.since);
        self.troubles.insert(queue, Trouble { since, latest: now, is_denial });
        match now - since {
            time if is_denial && time >= self.denial_time => Proof::Unreadable,
            time if time >= GIVE_UP_AFTER => Proof::GivenUp,
            _ => Proof::Unknown(error),
        }
    }

    /// Looks for the messages at `indexes`, all of one queue. Gives those back with the result.
    async fn search(
        &self,
        messages: &[&Expected],
        mut indexes: Vec<usize>,
    ) -> (Vec<usize>, Result<Sighting, Error>) {
        indexes.sort_by_key(|&index| messages[index].place.offset);
        let result = match self.unreachable.get(&messages[indexes[0]].place.queue.broker) {
            Some(error) => Err(error.clone()),
            None => self.read_queue(messages, indexes.clone()).await,
        };
        (indexes, result)
    }

    /// Reads forwards, skipping the stretches where nothing is wanted, and returns what it found.
    async fn read_queue(
        &self,
        messages: &[&Expected],
        mut wanted: Vec<usize>,
    ) -> Result<Sighting, Error> {
        let Expected { topic, place: Place { queue, .. }, .. } = messages[wanted[0]];
        let mut sighting = Sighting { found: HashSet::new(), offsets: i64::MAX..i64::MAX };
        let mut next = 0;
        while let Some(&first) = wanted.first() {
            let from = next.max(messages[first].place.offset);
            let nearby = wanted.partition_point(|&i| messages[i].place.offset - from < PULL_SIZE);
            let last = &messages[wanted[nearby - 1]];
            let count = if last.is_exact { last.place.offset - from + 1 } else { PULL_SIZE };
            let pulled = self.client.pull(topic, queue, from, count as u32).await?;
            let offsets: HashMap<i64, &str> =
                pulled.messages.iter().map(|copy| (copy.queue_offset, copy.id())).collect();
            let ids: HashSet<&str> = offsets.values().copied().collect();
            wanted.retain(|&index| {
                let Expected { id, place, is_exact, .. } = &messages[index];
                let is_here = match is_exact {
                    true => offsets.get(&place.offset) == Some(&id.as_str()),
                    false => ids.contains(id.as_str()),
                };
                if is_here {
                    sighting.found.insert(index);
                }
                let is_passed = *is_exact && place.offset < pulled.next_offset;
                !is_here && !is_passed
            });
            // What arrives during the search is not chased.
            let end = sighting.offsets.end.min(pulled.offsets.end);
            sighting.offsets = sighting.offsets.start.min(pulled.offsets.start)..end;
            next = pulled.next_offset;
            if next <= from || next >= end {
                break;
            }
        }
        Ok(sighting)
    }
}

/// What a search saw in one queue.
struct Sighting {
    found: HashSet<usize>,
    /// The offsets that the queue holds.
    offsets: Range<i64>,
}

impl Sighting {
    fn proof(&self, index: usize, offset: i64) -> Proof {
        if self.found.contains(&index) || offset < self.offsets.start {
            Proof::Found
        } else if offset >= self.offsets.end {
            Proof::BeyondEnd
        } else {
            Proof::Lost
        }
    }
}

/// Whether the account, or the permission of the topic or the broker, forbids reading.
pub(crate) fn is_unreadable(error: &Error) -> bool {
    error.kind() == ErrorKind::Denied || error.code() == Some(ResponseCode::NO_PERMISSION)
}
