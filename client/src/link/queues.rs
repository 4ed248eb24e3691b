//! What consumers and the operator's tools ask of one queue.

use std::collections::BTreeSet;
use std::ops::Range;
use std::sync::Arc;

use rktmq_protocol::consumer::pull_flag::INLINE_FILTER;
use rktmq_protocol::consumer::pull_status::OFFSET_RESET;
use rktmq_protocol::consumer::{CommitOffset, LockQueues, QueryOffset, TopicQueue, UnlockQueues};
use rktmq_protocol::header::{PullMessage, PullResponse};
use rktmq_protocol::{Frame, Records, ResponseCode, StoredMessage};
use rktmq_remoting::Address;

use super::Link;
use super::routes::{Route, RouteWatch};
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
        // A DLedger node has the id -1 from its start until it has a role.
        let (id, address) = route.replicas(broker).min_by_key(|&(id, _)| (id < 0, id))?;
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
    on_reset: Box<dyn Fn(i64) + Send + Sync + 'a>,
    /// The route that led to the server. It is read again soon if the server does not answer.
    pub(crate) route: Option<RouteWatch>,
}

/// These take the user's names.
impl Link {
    /// A handle for asking `at` about a queue, in the name of `group`.
    pub fn queue(&self, at: Replica, group: &str, topic: &str, id: u32) -> RemoteQueue<'_> {
        let wire = |name| self.namespace().wrap(name).into_owned();
        let group = wire(group);
        let topic = wire(topic);
        RemoteQueue { link: self, at, group, topic, id, on_reset: Box::new(drop), route: None }
    }

    /// Takes or renews locks in the name of `holder`, all of one topic. Returns the numbers of
    /// the queues that it has now.
    pub async fn lock(
        &self,
        at: &Replica,
        group: &str,
        holder: &str,
        queues: Vec<TopicQueue>,
    ) -> Result<BTreeSet<u32>, Error> {
        let request = LockQueues { consumer_group: group.into(), client_id: holder.into(), queues };
        let locked = self.call(&at.address, &self.renamed(&request)).await?;
        Ok(locked.queues.iter().map(|queue| queue.queue_id).collect())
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

impl<'a> RemoteQueue<'a> {
    /// A 5.x broker tells of the group's reset in the answer to one pull, and to nobody else. So a
    /// member that reads this queue must listen, since most methods here may pull.
    pub fn on_reset(self, on_reset: impl Fn(i64) + Send + Sync + 'a) -> Self {
        Self { on_reset: Box::new(on_reset), ..self }
    }

    pub(super) fn suspect_route(&self, error: &Error) {
        if let Some(route) = self.route.as_ref().filter(|_| error.code().is_none()) {
            route.suspect();
        }
    }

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

    /// The offset that a start point stands for now. With ACL 2.0 this needs more than the right to
    /// subscribe, so a consumer with default settings must work without it.
    pub async fn find(&self, start: Start) -> Result<i64, Error> {
        match start {
            Start::Latest => self.end().await,
            _ => self.offset_of(self.bounds().await?, start).await,
        }
    }

    /// The offset among those `held` that a start point stands for.
    pub(crate) async fn offset_of(&self, held: Range<i64>, start: Start) -> Result<i64, Error> {
        match start {
            Start::Earliest => Ok(held.start),
            Start::Latest => Ok(held.end),
            Start::At(time) => self.stored_after(held, epoch_ms(time) - 1).await,
        }
    }

    /// The first of these offsets whose message was stored after `time`, or else their end.
    pub(crate) async fn stored_after(&self, offsets: Range<i64>, time: i64) -> Result<i64, Error> {
        self.first_late(offsets, |message| message.store_timestamp > time).await
    }

    /// The first of these offsets whose message `is_late`, or else their end. Every message after a
    /// late one must be late too.
    ///
    /// This is a binary search by pulls. A 4.9 broker's own search finds any message near a time, on
    /// either side of it.
    pub async fn first_late(
        &self,
        offsets: Range<i64>,
        is_late: impl Fn(&StoredMessage) -> bool,
    ) -> Result<i64, Error> {
        let Range { start: mut low, end: mut high } = offsets;
        while low < high {
            let middle = low + (high - low) / 2;
            let (header, mut records) = self.peek(middle).await?;
            let is_early = match records.next() {
                Some(Ok(message)) => !is_late(&message),
                // When in doubt, start earlier.
                Some(Err(damaged)) => damaged.salvaged.is_some_and(|message| !is_late(&message)),
                None => middle < header.min_offset,
            };
            if is_early { low = middle + 1 } else { high = middle }
        }
        Ok(low)
    }

    /// Pulls one record, without a filter. This also makes the broker create the group.
    pub async fn peek(&self, offset: i64) -> Result<(PullResponse, Records), Error> {
        loop {
            let (header, response) = self.pull(offset, 1, &Filter::all()).await?;
            match reset_in(response.response_code(), &response.remark, &header) {
                Some(new_offset) => (self.on_reset)(new_offset),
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
        let response = response.map_err(Error::with_route_hint);
        let response = response.inspect_err(|error| self.suspect_route(error))?;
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

#[cfg(test)]
mod tests {
    use rktmq_protocol::route::{BrokerData, TopicRoute};

    use super::*;
    use crate::link::settings::Settings;

    #[test]
    fn the_master_is_chosen_first_and_a_node_without_a_role_last() {
        for (ids, port) in [(&[-1, 0, 1][..], 10), (&[-1, 2], 12), (&[-1], 9)] {
            let addresses = ids.iter().map(|id| (*id, format!("host:{}", 10 + id))).collect();
            let broker = BrokerData { broker_name: "a".into(), addresses, ..BrokerData::default() };
            let data = TopicRoute { brokers: vec![broker], ..TopicRoute::default() };
            let name_server = "names:9876".parse().unwrap();
            let route = Route::new(&Settings::default(), "orders", name_server, data).unwrap();
            let chosen = Replica::of_broker(&route, "a").unwrap();
            assert_eq!(chosen.address.to_string(), format!("host:{port}"));
            assert_eq!(chosen.is_slave, port != 10);
        }
    }
}
