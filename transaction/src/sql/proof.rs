//! Proof of delivery: finding a message on its broker, well after the broker stored it.
//!
//! By default a broker acknowledges from memory, and flushes and replicates afterwards. So a power
//! cut or a failover can take the tail of its log, acknowledged or not. The queue's offsets are
//! then used again, so only the message's id shows that it survived.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;
use std::time::Duration;

use futures_util::stream::{self, StreamExt};
use rktmq_producer::{Client, Error, ErrorKind, Queue, ResponseCode};

/// The default wait before a message is looked for. Brokers flush at least every 10 s.
pub(crate) const VERIFY_AFTER: Duration = Duration::from_secs(30);
/// A message whose broker still cannot be read at this age counts as lost.
pub(crate) const GIVE_UP_AFTER: Duration = Duration::from_secs(600);
/// The most messages that a broker returns for one pull, by default.
const PULL_SIZE: i64 = 32;
/// How many queues are read at once.
const READERS: usize = 8;

/// Where a broker is said to have stored a message.
#[derive(Clone, Debug, PartialEq, Eq)]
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
    /// How long ago it was stored.
    pub(crate) age: Duration,
}

/// What came of looking for a message.
#[derive(Clone, Debug)]
pub(crate) enum Proof {
    Found,
    /// It must be sent again.
    Lost,
    /// The broker does not let this client look, so there will never be a proof.
    Unreadable,
    /// The broker could not be asked. Look again later.
    Unknown(Error),
}

/// One round of looking for messages.
pub(crate) struct Verifier<'a> {
    client: &'a Client,
    /// Brokers that failed to answer in this round, which are not waited for again.
    unreachable: HashMap<Arc<str>, Error>,
}

impl<'a> Verifier<'a> {
    pub(crate) fn new(client: &'a Client) -> Self {
        Self { client, unreachable: HashMap::new() }
    }

    /// Returns a proof for each message, in their order.
    pub(crate) async fn verify(&mut self, messages: &[Expected]) -> Vec<Proof> {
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
            for index in indexes {
                let message = &messages[index];
                proofs[index] = match &result {
                    Ok(found) if found.contains(&index) => Proof::Found,
                    Ok(_) => Proof::Lost,
                    Err(error) if is_unreadable(error) => Proof::Unreadable,
                    Err(_) if message.age >= GIVE_UP_AFTER => Proof::Lost,
                    Err(error) => Proof::Unknown(error.clone()),
                };
                if let Err(error) = &result
                    && matches!(error.kind(), ErrorKind::BrokerUnreachable | ErrorKind::Timeout)
                {
                    self.unreachable.insert(message.place.queue.broker.clone(), error.clone());
                }
            }
        }
        proofs
    }

    /// Looks for the messages at `indexes`, all of one queue. Gives those back with the result.
    async fn search(
        &self,
        messages: &[Expected],
        mut indexes: Vec<usize>,
    ) -> (Vec<usize>, Result<HashSet<usize>, Error>) {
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
        messages: &[Expected],
        mut wanted: Vec<usize>,
    ) -> Result<HashSet<usize>, Error> {
        let Expected { topic, place: Place { queue, .. }, .. } = &messages[wanted[0]];
        let (mut found, mut next, mut end) = (HashSet::new(), 0, i64::MAX);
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
                    found.insert(index);
                }
                let is_passed = *is_exact && place.offset < pulled.next_offset;
                !is_here && !is_passed
            });
            // What arrives during the search is not chased.
            end = end.min(pulled.offsets.end);
            next = pulled.next_offset;
            if next <= from || next >= end {
                break;
            }
        }
        Ok(found)
    }
}

/// Whether the account, or the permission of the topic or the broker, forbids reading.
pub(crate) fn is_unreadable(error: &Error) -> bool {
    error.kind() == ErrorKind::Denied || error.code() == Some(ResponseCode::NO_PERMISSION)
}
