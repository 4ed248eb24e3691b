//! Reading messages back by queue and offset, without being a consumer.

use std::ops::Range;

use bytes::Bytes;
use rktmq_protocol::header::{GetMaxOffset, GetMinOffset, PullMessage, PullResponse};
use rktmq_protocol::{Compression, DecodeError, Frame, Queue, ResponseCode};
use rktmq_protocol::{StoredMessage, sys_flag};
use rktmq_remoting::Address;

use crate::{Client, Error, ErrorKind};

/// The group that every broker has for its own tools. Its offsets are never committed.
pub(crate) const READER_GROUP: &str = "TOOLS_CONSUMER";
/// The filter travels with the pull, so the group needs no heartbeat.
const WITH_SUBSCRIPTION: i32 = 4;
/// The most that one body may decompress to. A pull also ends once its bodies reach this.
const MAX_PLAIN_BYTES: usize = Frame::MAX_BYTES;

/// What a [pull](Client::pull) found.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Pulled {
    /// The messages in queue order, decompressed. None at the end of the queue.
    pub messages: Vec<StoredMessage>,
    /// The offset of each message whose body could not be decompressed, and why.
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
    pub async fn offsets(&self, topic: &str, queue: &Queue) -> Result<Range<i64>, Error> {
        let broker = self.reader_address(topic, queue).await?;
        let (topic, queue_id) = (topic.to_owned(), queue.id);
        let broker_name = Some(queue.broker.to_string());
        let min = GetMinOffset { topic: topic.clone(), queue_id, broker_name: broker_name.clone() };
        let max = GetMaxOffset { topic, queue_id, broker_name };
        let (min, max) = tokio::join!(self.call(&broker, &min), self.call(&broker, &max));
        Ok(min?.offset..max?.offset)
    }

    /// Reads up to `max_messages` from `offset` on, without waiting for new ones. Brokers may
    /// return fewer. No consumer group's offsets move.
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
            max_messages: max_messages.clamp(1, i32::MAX as u32),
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
        let broken = |error: DecodeError| Error::broken(&broker, error);
        let header: PullResponse = response.parse().map_err(broken)?;
        let mut pulled = Pulled {
            messages: Vec::new(),
            unreadable: Vec::new(),
            next_offset: header.next_offset,
            offsets: header.min_offset..header.max_offset,
        };
        let mut plain_bytes = 0;
        for mut message in StoredMessage::decode_all(&response.body).map_err(broken)? {
            message.queue_id = queue.id as i32;
            message.queue_offset =
                message.queue_offset.saturating_add(header.offset_delta.unwrap_or(0));
            if plain_bytes >= MAX_PLAIN_BYTES {
                pulled.next_offset = message.queue_offset;
                break;
            }
            // A batch that was stored whole comes back whole.
            if message.queue_offset < offset {
                continue;
            }
            match decompress(message.sys_flag, message.body.clone()).await {
                Ok(body) => {
                    plain_bytes += body.len();
                    message.body = body;
                    message.sys_flag &= !(sys_flag::COMPRESSED | sys_flag::CODEC_MASK);
                    self.shared.settings.namespace.strip(&mut message);
                    pulled.messages.push(message);
                }
                Err(error) => {
                    let error = Error::new(ErrorKind::BrokenResponse, error);
                    pulled.unreadable.push((message.queue_offset, error));
                }
            }
        }
        Ok(pulled)
    }

    /// The master, or else a slave.
    async fn reader_address(&self, topic: &str, queue: &Queue) -> Result<Address, Error> {
        if self.cached_route(topic).is_none() {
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
