//! What consumers and the operator's tools ask of one queue.

use std::ops::Range;
use std::sync::Arc;

use rktmq_protocol::consumer::pull_flag::INLINE_FILTER;
use rktmq_protocol::consumer::pull_status::OFFSET_RESET;
use rktmq_protocol::consumer::{CommitOffset, LockQueues, QueryOffset, TopicQueue, UnlockQueues};
use rktmq_protocol::header::{PullMessage, PullResponse};
use rktmq_protocol::{Frame, Records, ResponseCode};
use rktmq_remoting::Address;

use super::Link;
use super::routes::Route;
use super::search::first_late;
use crate::error::{Error, ErrorKind};
use crate::filter::Filter;
use crate::start::{Start, epoch_ms};

/// A 4.9 broker allocates lists as long as a pull asks for. By default it returns 32 at most.
const MAX_PULL_MESSAGES: u32 = 1024;

/// A server, and the broker that it speaks for. The proxy speaks for all of them.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Replica {
    /// The broker's name.
    pub broker: Arc<str>,
    /// The broker has no master.
    pub is_slave: bool,
    /// The address to dial.
    pub address: Address,
}

impl Replica {
    /// The broker's master, or else a slave.
    pub fn of_broker(route: &Route, broker: &str) -> Option<Self> {
        let (id, address) = route.replicas(broker).next()?;
        Some(Self { broker: broker.into(), is_slave: id != 0, address: address.clone() })
    }

    /// The same for a queue. A static one may have moved, and its leader serves all its history.
    pub fn of_queue(route: &Route, broker: &str, id: u32) -> Option<Self> {
        let leader = route.write_queues().get(id as usize).filter(|_| route.data().is_static());
        Self::of_broker(route, leader.map_or(broker, |queue| &queue.broker))
    }

    /// For the field `bname`, by which the proxy forwards a request.
    pub fn name(&self) -> Option<String> {
        Some(self.broker.to_string())
    }
}

/// One queue on one server, as one group sees it. Its names are wire names.
pub struct RemoteQueue<'a> {
    pub(super) link: &'a Link,
    pub(crate) at: Replica,
    group: String,
    pub(super) topic: String,
    pub(super) id: u32,
}

/// These take the user's names.
impl Link {
    /// A handle for asking `at` about a queue, in the name of `group`.
    pub fn queue(&self, at: Replica, group: &str, topic: &str, id: u32) -> RemoteQueue<'_> {
        let wire = |name| self.namespace().wrap(name).into_owned();
        RemoteQueue { link: self, at, group: wire(group), topic: wire(topic), id }
    }

    /// Takes or renews a queue's lock, and tells whether that worked.
    pub async fn lock(&self, at: &Replica, group: &str, queue: TopicQueue) -> Result<bool, Error> {
        let client_id = self.settings.id.clone();
        let request = LockQueues { consumer_group: group.into(), client_id, queues: vec![queue] };
        Ok(!self.call(&at.address, &self.renamed(&request)).await?.queues.is_empty())
    }

    /// Frees the locks that the client `holder` has on these queues.
    pub async fn unlock(
        &self,
        at: &Replica,
        group: &str,
        holder: &str,
        queues: Vec<TopicQueue>,
    ) -> Result<(), Error> {
        let request =
            UnlockQueues { consumer_group: group.into(), client_id: holder.into(), queues };
        self.call(&at.address, &self.renamed(&request)).await
    }
}

impl RemoteQueue<'_> {
    /// The group's offset, or `None` if the master is sure that there is none. A 4.9 broker says 0
    /// for a young queue without one.
    pub async fn stored_offset(&self) -> Result<Option<i64>, Error> {
        let request = QueryOffset {
            consumer_group: self.group.clone(),
            topic: self.topic.clone(),
            queue_id: self.id,
            zero_if_not_found: Some(false),
            broker_name: self.at.name(),
        };
        match self.link.call(&self.at.address, &request).await {
            Ok(stored) if stored.offset >= 0 => Ok(Some(stored.offset)),
            Err(error) if error.code() != Some(ResponseCode::QUERY_NOT_FOUND) => Err(error),
            _ if self.at.is_slave => Err(self.slave_may_not_know()),
            _ => Ok(None),
        }
    }

    /// A slave copies its master's offsets only every few seconds.
    pub(crate) fn slave_may_not_know(&self) -> Error {
        let text = format!(
            "broker {:?} has no master, and its slave may not have copied the group's offset",
            self.at.broker
        );
        Error::new(ErrorKind::NoMaster, text)
    }

    /// Stores the group's offset. Ask only a master, since a slave overwrites its own.
    pub async fn commit(&self, offset: i64) -> Result<(), Error> {
        let request = CommitOffset {
            consumer_group: self.group.clone(),
            topic: self.topic.clone(),
            queue_id: self.id,
            offset,
            broker_name: self.at.name(),
        };
        self.link.call(&self.at.address, &request).await
    }

    /// The offset among those `held` that a start point stands for.
    pub async fn offset_of(&self, held: Range<i64>, start: Start) -> Result<i64, Error> {
        match start {
            Start::Earliest => Ok(held.start),
            Start::Latest => Ok(held.end),
            Start::At(time) => self.stored_after(held, epoch_ms(time) - 1).await,
        }
    }

    /// The first of these offsets whose message was stored after `time`, or else their end.
    pub(crate) async fn stored_after(&self, offsets: Range<i64>, time: i64) -> Result<i64, Error> {
        let peek = |offset| self.peek(offset, drop);
        first_late(offsets, |message| message.store_timestamp > time, peek).await
    }

    /// Pulls one record, without a filter. This also makes the broker create the group. A 5.x broker
    /// may first answer with news of the group's reset, which it gives to nobody else.
    pub async fn peek(
        &self,
        offset: i64,
        on_reset: impl Fn(i64),
    ) -> Result<(PullResponse, Records), Error> {
        loop {
            let (header, response) = self.pull(offset, 1, &Filter::all()).await?;
            match reset_in(response.response_code(), &response.remark, &header) {
                Some(new_offset) => on_reset(new_offset),
                None => return Ok((header, Records::new(response.body))),
            }
        }
    }

    /// One pull, which does not wait for new messages.
    pub(crate) async fn pull(
        &self,
        offset: i64,
        max_messages: u32,
        filter: &Filter,
    ) -> Result<(PullResponse, Frame), Error> {
        let subscription = filter.subscription(&self.topic, 0);
        let request = PullMessage {
            consumer_group: self.group.clone(),
            topic: self.topic.clone(),
            queue_id: self.id,
            queue_offset: offset,
            max_messages: pull_size(max_messages),
            // The filter travels with the pull, so the group needs no heartbeat.
            sys_flag: INLINE_FILTER,
            subscription: Some(subscription.expression),
            expression_type: Some(subscription.expression_type),
            broker_name: self.at.name(),
            ..PullMessage::default()
        };
        let (link, server) = (self.link, &self.at.address);
        let frame = Frame::request(&request);
        // The answer may be so large that the proxy would discard others on the same connection.
        let response = if link.assumed_capabilities().may_discard_answers() {
            link.requester.clone().request_alone(server.clone(), frame).await
        } else {
            link.requester.request(server, frame, link.deadline()).await
        };
        let response = response.map_err(Error::with_route_hint)?;
        Ok((pull_header(server, &response)?, response))
    }
}

pub(crate) fn pull_size(wanted: u32) -> u32 {
    wanted.clamp(1, MAX_PULL_MESSAGES)
}

/// The offset to which an operator has moved the group, if the answer to a pull tells of that.
pub fn reset_in(code: ResponseCode, remark: &str, header: &PullResponse) -> Option<i64> {
    let is_reset = code == ResponseCode::PULL_OFFSET_MOVED && remark == OFFSET_RESET;
    // An offset past the end would be taken for a sign that the queue is another one.
    is_reset.then(|| header.next_offset.min(header.max_offset))
}

/// The header of a pull's response, if its code is one that tells about the queue.
pub fn pull_header(broker: &Address, response: &Frame) -> Result<PullResponse, Error> {
    use ResponseCode as Code;
    const ANSWERS: [Code; 4] = [
        Code::SUCCESS,
        Code::PULL_NOT_FOUND,
        Code::PULL_RETRY_IMMEDIATELY,
        Code::PULL_OFFSET_MOVED,
    ];
    if !ANSWERS.contains(&response.response_code()) {
        return Err(Error::from_response(broker, response));
    }
    response.parse().map_err(|error| Error::broken(broker, error))
}
