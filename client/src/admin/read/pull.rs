//! Asking one queue for some of its messages.

use std::ops::Range;

use rktmq_protocol::consumer::pull_flag::INLINE_FILTER;
use rktmq_protocol::header::{PullMessage, PullResponse};
use rktmq_protocol::route::{QueueData, perm};
use rktmq_protocol::{DamagedRecord, Queue, Records, StoredMessage};
use rktmq_remoting::Address;

use super::decode::{Pulled, decode};
use crate::admin::listing::Listing;
use crate::error::{Error, ErrorKind};
use crate::filter::Filter;
use crate::link::namespace::READER_GROUP;
use crate::link::routes::Route;
use crate::link::{Link, first_stored_after, pull_header};
use crate::start::{Start, epoch_ms};

/// A 4.9 broker allocates lists as long as a pull asks for. By default it returns 32 at most.
const MAX_PULL_MESSAGES: u32 = 1024;

/// The work behind the client's reading methods, which are documented there.
#[derive(Clone, Copy)]
pub(crate) struct Reader<'a>(pub(crate) &'a Link);

/// The server that answers for a queue.
pub(crate) struct Replica {
    pub(crate) address: Address,
    pub(crate) is_slave: bool,
}

impl Reader<'_> {
    /// The queues that may be read, and an error for each broker with others, which may hold
    /// messages too.
    pub(crate) async fn readable_queues(self, topic: &str) -> Result<Listing<Queue>, Error> {
        self.chosen_queues(topic, |_| true).await
    }

    /// As [`readable_queues`](Self::readable_queues), but it speaks only of the wanted ones.
    pub(crate) async fn chosen_queues(
        self,
        topic: &str,
        is_wanted: impl Fn(&Queue) -> bool,
    ) -> Result<Listing<Queue>, Error> {
        let route = self.0.fetch_route(topic).await?;
        let mut listing = Listing { items: route.read_queues()?, errors: Vec::new() };
        listing.items.retain(&is_wanted);
        // All of a static topic's queues are tried, whatever their brokers list.
        for data in route.data().queues.iter().filter(|_| !route.data().is_static()) {
            let QueueData { broker_name, read_queues, write_queues, .. } = data;
            let is_closed: bool = data.perm & perm::READ == 0;
            let readable: u32 = if is_closed { 0 } else { *read_queues };
            // A route with more queues than this is refused elsewhere, and must not keep us busy.
            let mut unreadable = (readable..*read_queues.max(write_queues)).take(1 << 16);
            if !unreadable.any(|id| is_wanted(&Queue::new(broker_name.as_str(), id))) {
                continue;
            }
            let text = if is_closed {
                format!("cannot read from {broker_name}: no read permission on topic {topic}")
            } else {
                format!(
                    "cannot read all of {broker_name}: topic {topic} has {write_queues} write \
                     queues there, and its read count is {read_queues}"
                )
            };
            listing.fail(Error::new(ErrorKind::Server, text));
        }
        Ok(listing)
    }

    /// The offset among those `held` that a start point stands for.
    pub(crate) async fn offset_of(
        self,
        topic: &str,
        queue: &Queue,
        held: Range<i64>,
        start: Start,
    ) -> Result<i64, Error> {
        match start {
            Start::Earliest => Ok(held.start),
            Start::Latest => Ok(held.end),
            Start::At(time) => self.stored_after(topic, queue, held, epoch_ms(time) - 1).await,
        }
    }

    pub(crate) async fn stored_after(
        self,
        topic: &str,
        queue: &Queue,
        offsets: Range<i64>,
        time: i64,
    ) -> Result<i64, Error> {
        first_stored_after(offsets, time, |offset| self.records(topic, queue, offset, 1)).await
    }

    pub(crate) async fn pull(
        self,
        topic: &str,
        queue: &Queue,
        offset: i64,
        max_messages: u32,
        filter: &Filter,
    ) -> Result<Pulled, Error> {
        let request = self.request(topic, queue, offset, max_messages, filter)?;
        let (header, mut records) = self.send(topic, queue, &request).await?;
        // A batch that was stored whole may hold more, and `decode` takes those as it goes.
        let first: Vec<Result<StoredMessage, DamagedRecord>> =
            records.by_ref().take(request.max_messages as usize).collect();
        let has_compressed = first.iter().flatten().any(StoredMessage::is_compressed);
        let records = first.into_iter().chain(records);
        let mut pulled = if has_compressed {
            // Off the runtime's threads, since a small body may grow to megabytes.
            let decoding = tokio::task::spawn_blocking(move || decode(&request, &header, records));
            decoding.await.map_err(|error| {
                Error::new(ErrorKind::Closed, "decoding a pull was cut short").with_source(error)
            })?
        } else {
            decode(&request, &header, records)
        };
        let wire_topic = self.0.namespace().wrap(topic);
        pulled.messages.retain(|message| is_of_topic(message, &wire_topic));
        for message in &mut pulled.messages {
            self.0.namespace().strip_message(message);
        }
        Ok(pulled)
    }

    /// Records as the broker stores them: compressed, and with their namespace.
    pub(crate) async fn records(
        self,
        topic: &str,
        queue: &Queue,
        offset: i64,
        max_messages: u32,
    ) -> Result<(PullResponse, Records), Error> {
        let request = self.request(topic, queue, offset, max_messages, &Filter::all())?;
        self.send(topic, queue, &request).await
    }

    fn request(
        self,
        topic: &str,
        queue: &Queue,
        offset: i64,
        max_messages: u32,
        filter: &Filter,
    ) -> Result<PullMessage, Error> {
        let subscription = filter.subscription(topic, 0);
        Ok(PullMessage {
            consumer_group: READER_GROUP.into(),
            topic: self.0.namespace().topic(topic)?,
            queue_id: queue.id,
            queue_offset: offset,
            max_messages: max_messages.clamp(1, MAX_PULL_MESSAGES),
            // The filter travels with the pull, so the group needs no heartbeat.
            sys_flag: INLINE_FILTER,
            subscription: Some(subscription.expression),
            expression_type: Some(subscription.expression_type),
            broker_name: Some(queue.broker.to_string()),
            ..PullMessage::default()
        })
    }

    async fn send(
        self,
        topic: &str,
        queue: &Queue,
        request: &PullMessage,
    ) -> Result<(PullResponse, Records), Error> {
        let broker = self.replica(topic, queue).await?.address;
        let response = self.0.pull(&broker, request).await.inspect_err(|_| self.suspect(topic))?;
        Ok((pull_header(&broker, &response)?, Records::new(response.body)))
    }

    /// A broker that fails may have been replaced, so the route is read again soon.
    pub(super) fn suspect(self, topic: &str) {
        self.0.watch_route(&self.0.namespace().wrap(topic)).suspect();
    }

    /// The master, or else a slave.
    pub(crate) async fn replica(self, topic: &str, queue: &Queue) -> Result<Replica, Error> {
        let watch = self.0.watch_route(&self.0.namespace().topic(topic)?);
        let find = |route: &Route| {
            // A static queue may have moved. Its current broker serves all of its history.
            let logical = route.data().is_static().then(|| route.write_queues());
            let queue = logical.and_then(|queues| queues.get(queue.id as usize)).unwrap_or(queue);
            let (id, address) = route.replicas(&queue.broker).next()?;
            Some(Replica { address: address.clone(), is_slave: id != 0 })
        };
        let replica = match find(&*watch.get().await?) {
            Some(replica) => Some(replica),
            None => find(&*watch.refresh().await?),
        };
        replica.ok_or_else(|| {
            let text = format!("the route of topic {topic} has no broker {:?}", queue.broker);
            Error::new(ErrorKind::NoMaster, text)
        })
    }
}

/// Asked for the expired first record of its log, a 4.9 broker gives whatever is first there now.
pub(super) fn is_of_topic(message: &StoredMessage, wire_topic: &str) -> bool {
    message.topic == wire_topic || is_light(wire_topic)
}

/// A light queue lists messages of other topics, which carry their offsets in those.
pub(super) fn is_light(wire_topic: &str) -> bool {
    wire_topic.starts_with("%LMQ%")
}
