//! Reading messages back by queue and offset, without being a consumer.

use std::ops::Range;

use bytes::Bytes;
use rktmq_protocol::header::{GetMaxOffset, GetMinOffset, PullMessage, PullResponse};
use rktmq_protocol::{Compression, Damage, DamagedRecord, DecodeError, Decompressor, Frame};
use rktmq_protocol::{Queue, Records, ResponseCode, StoredMessage, sys_flag};
use rktmq_remoting::Address;

use crate::{Client, Error, ErrorKind};

/// The group that every broker has for its own tools. Its offsets are never committed.
pub(crate) const READER_GROUP: &str = "TOOLS_CONSUMER";
/// The filter travels with the pull, so the group needs no heartbeat.
const WITH_SUBSCRIPTION: i32 = 4;
/// The most that one body may decompress to. A pull also ends once its bodies reach this.
const MAX_PLAIN_BYTES: usize = Frame::MAX_BYTES;
/// The decompression work of one pull, which counts the bodies that fail too.
const MAX_WORK_BYTES: usize = 4 * MAX_PLAIN_BYTES;
/// A 4.9 broker allocates lists as long as a pull asks for. By default it returns 32 at most.
const MAX_PULL_MESSAGES: u32 = 1024;

/// What a [pull](Client::pull) found.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Pulled {
    /// The messages in queue order, decompressed. None at the end of the queue.
    pub messages: Vec<StoredMessage>,
    /// The offset of each record that is damaged or cannot be decompressed, and why. The error's
    /// source is a [`DamagedRecord`], which holds the record's bytes.
    pub unreadable: Vec<(i64, Error)>,
    /// Where to pull next.
    pub next_offset: i64,
    /// The offsets that the queue holds.
    pub offsets: Range<i64>,
}

impl Client {
    /// The queues of a topic that may be read, as name servers list them now.
    pub async fn read_queues(&self, topic: &str) -> Result<Vec<Queue>, Error> {
        let route = self.fetch_route(topic).await?;
        route.data().read_queues().map_err(|error| Error::broken(&route.name_server, error))
    }

    /// The offsets that a queue holds: from its oldest message to after its newest.
    /// A topic or a queue that does not exist is an error.
    pub async fn offsets(&self, topic: &str, queue: &Queue) -> Result<Range<i64>, Error> {
        let broker = self.reader_address(topic, queue).await?;
        let (name, queue_id) = (topic.to_owned(), queue.id);
        let broker_name = Some(queue.broker.to_string());
        let min = GetMinOffset { topic: name.clone(), queue_id, broker_name: broker_name.clone() };
        let max = GetMaxOffset { topic: name, queue_id, broker_name };
        let (min, max) = tokio::join!(self.call(&broker, &min), self.call(&broker, &max));
        let offsets = min?.offset..max?.offset;
        if offsets.end == 0 {
            self.check_queue_exists(topic, queue).await?;
        }
        Ok(offsets)
    }

    /// Brokers give the offsets 0 and 0 for whatever they do not have, but they refuse a pull.
    async fn check_queue_exists(&self, topic: &str, queue: &Queue) -> Result<(), Error> {
        match self.pull(topic, queue, 0, 1).await {
            Ok(_) => return Ok(()),
            Err(error) if error.kind() == ErrorKind::TopicNotFound => return Err(error),
            // A queue that exists may be closed to readers, so the route decides.
            Err(_) => {}
        }
        let route = self.fetch_route(topic).await?;
        let mut listed =
            route.data().queues.iter().filter(|data| data.broker_name == *queue.broker);
        if route.data().is_static()
            || listed.any(|data| queue.id < data.read_queues.max(data.write_queues))
        {
            return Ok(());
        }
        Err(Error::new(ErrorKind::Invalid, format!("topic {topic} has no queue {queue}")))
    }

    /// Reads up to `max_messages` from `offset` on, without waiting for new ones. It may return
    /// fewer, and never more than 1,024. No consumer group's offsets move.
    ///
    /// ```
    /// # #[tokio::main(flavor = "current_thread")]
    /// # async fn main() -> Result<(), Box<dyn std::error::Error>> {
    /// # let cluster = rktmq_testkit::Cluster::builder().topic("orders", 1).start().await?;
    /// let client = rktmq_client::Client::connect(cluster.name_server()).await?;
    /// for queue in client.read_queues("orders").await? {
    ///     let pulled = client.pull("orders", &queue, 0, 32).await?;
    ///     for message in &pulled.messages {
    ///         println!("{}: {:?}", message.id(), message.body);
    ///     }
    ///     for (offset, error) in &pulled.unreadable {
    ///         eprintln!("cannot read {queue}@{offset}: {error}");
    ///     }
    /// }
    /// # Ok(()) }
    /// ```
    pub async fn pull(
        &self,
        topic: &str,
        queue: &Queue,
        offset: i64,
        max_messages: u32,
    ) -> Result<Pulled, Error> {
        use ResponseCode as Code;
        let broker = self.reader_address(topic, queue).await?;
        let request = PullMessage {
            consumer_group: READER_GROUP.into(),
            topic: topic.into(),
            queue_id: queue.id,
            queue_offset: offset,
            max_messages: max_messages.clamp(1, MAX_PULL_MESSAGES),
            sys_flag: WITH_SUBSCRIPTION,
            subscription: Some("*".into()),
            expression_type: Some("TAG".into()),
            broker_name: Some(queue.broker.to_string()),
            ..PullMessage::default()
        };
        let response = self.shared.call(&broker, Frame::request(&request)).await?;
        let ends = [
            Code::SUCCESS,
            Code::PULL_NOT_FOUND,
            Code::PULL_RETRY_IMMEDIATELY,
            Code::PULL_OFFSET_MOVED,
        ];
        if !ends.contains(&response.response_code()) {
            return Err(Error::from_response(&broker, &response));
        }
        let header: PullResponse =
            response.parse().map_err(|error| Error::broken(&broker, error))?;
        let body = response.body;
        let mut pulled = if Records::new(body.clone()).flatten().any(|found| found.is_compressed())
        {
            // Off the runtime's threads, since a small body may grow to megabytes.
            let decoding = tokio::task::spawn_blocking(move || decode(&request, &header, body));
            decoding.await.map_err(|error| {
                Error::new(ErrorKind::Closed, "decoding a pull was cut short").with_source(error)
            })?
        } else {
            decode(&request, &header, body)
        };
        for message in &mut pulled.messages {
            self.shared.settings.namespace.strip(message);
        }
        Ok(pulled)
    }

    /// The master, or else a slave.
    async fn reader_address(&self, topic: &str, queue: &Queue) -> Result<Address, Error> {
        if self.cached_route(topic).is_none_or(|route| route.is_borrowed()) {
            // Only a sender may borrow a route: here it would show a missing topic as empty.
            self.shared.fetch_route(topic).await?;
        }
        let find = |route: &crate::Route| {
            // A static queue may have moved. Its current broker serves all of its history.
            let logical = route.data().is_static().then(|| route.write_queues());
            let queue = logical.and_then(|queues| queues.get(queue.id as usize)).unwrap_or(queue);
            route.addresses.get(&*queue.broker)?.values().next().cloned()
        };
        let address = match find(&*self.route(topic).await?) {
            Some(address) => Some(address),
            None => find(&*self.shared.look_up(topic).await?),
        };
        address.ok_or_else(|| {
            let text = format!("the route of topic {topic} has no broker {:?}", queue.broker);
            Error::new(ErrorKind::NoMaster, text)
        })
    }
}

/// The messages in the answer to `request`, within the limits of one pull.
fn decode(request: &PullMessage, header: &PullResponse, body: Bytes) -> Pulled {
    let mut pulled = Pulled {
        messages: Vec::new(),
        unreadable: Vec::new(),
        next_offset: header.next_offset,
        offsets: header.min_offset..header.max_offset,
    };
    let delta = header.offset_delta.unwrap_or(0);
    let mut decompressor = Decompressor::new(MAX_PLAIN_BYTES, MAX_WORK_BYTES);
    let (mut expected, mut plain_bytes) = (request.queue_offset, 0);
    for found in Records::new(body) {
        // A batch that was stored whole comes back whole, with members from before the offset.
        let seen = found.as_ref().map_or_else(|damaged| damaged.salvaged.as_deref(), Some);
        if seen.is_some_and(|message| {
            message.batch_index.is_some()
                && message.queue_offset.saturating_add(delta) < request.queue_offset
        }) {
            continue;
        }
        let count = pulled.messages.len() + pulled.unreadable.len();
        if count == request.max_messages as usize
            || plain_bytes >= MAX_PLAIN_BYTES
            || decompressor.is_spent()
        {
            pulled.next_offset = expected;
            break;
        }
        // No checksum covers a record's offset, so one that cannot be right is not believed.
        let place = |stated: Option<i64>| {
            let stated = stated.map(|offset| offset.saturating_add(delta));
            stated.filter(|at| (expected..header.next_offset).contains(at)).unwrap_or(expected)
        };
        match found.and_then(|message| decompressor.decompress(message)) {
            Ok(mut message) => {
                message.queue_id = request.queue_id as i32;
                message.queue_offset = place(Some(message.queue_offset));
                expected = message.queue_offset.saturating_add(1);
                plain_bytes += message.body.len();
                pulled.messages.push(message);
            }
            Err(damaged) => {
                let (offset, kind) = (place(damaged.queue_offset), damaged.kind);
                expected = offset.saturating_add(1);
                pulled.unreadable.push((offset, unreadable(damaged)));
                // These bytes may span several records, and the broker knows where the next is.
                if kind == Damage::Layout {
                    pulled.next_offset = expected;
                    break;
                }
            }
        }
    }
    pulled
}

fn unreadable(damaged: DamagedRecord) -> Error {
    let text = match &damaged.salvaged {
        Some(message) => format!("{damaged} (id {:?})", message.id()),
        None => damaged.to_string(),
    };
    Error::new(ErrorKind::BrokenResponse, text).with_source(damaged)
}

/// Off the runtime's threads, since a small body may grow to megabytes.
pub(crate) async fn decompress(sys_flag: i32, body: Bytes) -> Result<Bytes, DecodeError> {
    if sys_flag & sys_flag::COMPRESSED == 0 {
        return Ok(body);
    }
    let task = tokio::task::spawn_blocking(move || {
        Compression::decompress(sys_flag, &body, MAX_PLAIN_BYTES)
    });
    task.await.map_err(DecodeError::new)?
}

#[cfg(test)]
mod tests {
    use std::error::Error as _;

    use super::*;

    fn record(offset: i64) -> Vec<u8> {
        let (mut message, mut record) = (StoredMessage::new("orders", "x"), Vec::new());
        message.queue_offset = offset;
        message.encode(&mut record);
        record
    }

    #[test]
    fn every_offset_of_a_damaged_queue_is_read_or_reported() {
        let mut log: Vec<Vec<u8>> = (0..7).map(record).collect();
        log[1][88] ^= 1;
        log[2].fill(0);
        log[4].fill(0);
        log[5] = record(-9);
        let header = PullResponse { next_offset: 7, ..PullResponse::default() };
        let mut request = PullMessage { max_messages: 32, ..PullMessage::default() };
        let (mut read, mut reported) = (Vec::new(), Vec::new());
        while request.queue_offset < 7 {
            let body = log[request.queue_offset as usize..].concat();
            let pulled = decode(&request, &header, body.into());
            read.extend(pulled.messages.iter().map(|message| message.queue_offset));
            reported.extend(pulled.unreadable);
            request.queue_offset = pulled.next_offset;
        }
        assert_eq!(read, [0, 3, 5, 6]);
        assert!(reported.iter().map(|(offset, _)| *offset).eq([1, 2, 4]));
        let damaged: &DamagedRecord = reported[0].1.source().unwrap().downcast_ref().unwrap();
        assert_eq!(damaged.raw, log[1]);
    }

    #[test]
    fn bodies_that_fail_to_decompress_end_a_pull_too() {
        let bomb = Compression::Zlib.compress(&vec![0; MAX_PLAIN_BYTES + 1]).unwrap();
        let (mut message, mut record) = (StoredMessage::new("orders", bomb), Vec::new());
        message.sys_flag = Compression::Zlib.sys_flag();
        message.encode(&mut record);
        let header = PullResponse { next_offset: 256, ..PullResponse::default() };
        let request = PullMessage { max_messages: 256, ..PullMessage::default() };
        let pulled = decode(&request, &header, record.repeat(256).into());
        assert_eq!((pulled.unreadable.len(), pulled.next_offset), (4, 4));
    }
}
