//! Reading messages back by queue and offset, without being a consumer.

use std::ops::Range;

use bytes::Bytes;
use rktmq_protocol::header::{GetMaxOffset, GetMinOffset, PullMessage, PullResponse};
use rktmq_protocol::{Damage, DamagedRecord, Decompressor, Frame};
use rktmq_protocol::{Queue, Records, ResponseCode, StoredMessage};
use rktmq_remoting::Address;

use crate::error::{Error, ErrorKind};
use crate::link::Link;
use crate::namespace::READER_GROUP;
use crate::routes::Route;

/// The filter travels with the pull, so the group needs no heartbeat.
const WITH_SUBSCRIPTION: i32 = 4;
/// The most that one body may decompress to. A pull also ends once its bodies reach this.
const MAX_PLAIN_BYTES: usize = Frame::MAX_BYTES;
/// The decompression work of one pull, which counts the bodies that fail too.
const MAX_WORK_BYTES: usize = 4 * MAX_PLAIN_BYTES;
/// A 4.9 broker allocates lists as long as a pull asks for. By default it returns 32 at most.
const MAX_PULL_MESSAGES: u32 = 1024;

/// What a [pull](crate::Client::pull) found.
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

/// The work behind the client's reading methods, which are documented there.
pub(crate) struct Reader<'a>(pub(crate) &'a Link);

impl Reader<'_> {
    pub(crate) async fn read_queues(&self, topic: &str) -> Result<Vec<Queue>, Error> {
        self.0.fetch_route(topic).await?.read_queues()
    }

    pub(crate) async fn offsets(&self, topic: &str, queue: &Queue) -> Result<Range<i64>, Error> {
        let broker = self.reader_address(topic, queue).await?;
        let (name, queue_id) = (self.0.namespace().topic(topic)?, queue.id);
        let broker_name = Some(queue.broker.to_string());
        let min = GetMinOffset { topic: name.clone(), queue_id, broker_name: broker_name.clone() };
        let max = GetMaxOffset { topic: name, queue_id, broker_name };
        let (min, max) = tokio::join!(self.0.call(&broker, &min), self.0.call(&broker, &max));
        let offsets =
            min.and_then(|min| Ok(min.offset..max?.offset)).inspect_err(|_| self.suspect(topic))?;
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
        let route = self.0.fetch_route(topic).await?;
        let mut listed =
            route.data().queues.iter().filter(|data| data.broker_name == *queue.broker);
        if route.data().is_static()
            || listed.any(|data| queue.id < data.read_queues.max(data.write_queues))
        {
            return Ok(());
        }
        Err(Error::new(ErrorKind::Invalid, format!("topic {topic} has no queue {queue}")))
    }

    pub(crate) async fn pull(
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
            topic: self.0.namespace().topic(topic)?,
            queue_id: queue.id,
            queue_offset: offset,
            max_messages: max_messages.clamp(1, MAX_PULL_MESSAGES),
            sys_flag: WITH_SUBSCRIPTION,
            subscription: Some("*".into()),
            expression_type: Some("TAG".into()),
            broker_name: Some(queue.broker.to_string()),
            ..PullMessage::default()
        };
        let response = self
            .0
            .request(&broker, Frame::request(&request), self.0.deadline())
            .await
            .inspect_err(|_| self.suspect(topic))?;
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
            self.0.namespace().strip_message(message);
        }
        Ok(pulled)
    }

    /// A broker that fails may have been replaced, so the route is read again soon.
    fn suspect(&self, topic: &str) {
        self.0.watch_route(&self.0.namespace().wrap(topic)).suspect();
    }

    /// The master, or else a slave.
    async fn reader_address(&self, topic: &str, queue: &Queue) -> Result<Address, Error> {
        let watch = self.0.watch_route(&self.0.namespace().topic(topic)?);
        let find = |route: &Route| {
            // A static queue may have moved. Its current broker serves all of its history.
            let logical = route.data().is_static().then(|| route.write_queues());
            let queue = logical.and_then(|queues| queues.get(queue.id as usize)).unwrap_or(queue);
            route.replicas(&queue.broker).next().map(|(_, address)| address.clone())
        };
        let address = match find(&*watch.get().await?) {
            Some(address) => Some(address),
            None => find(&*watch.refresh().await?),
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

#[cfg(test)]
mod tests {
    use std::error::Error as _;

    use rktmq_protocol::Compression;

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
