//! Looks messages up in the brokers' indexes.
//!
//! Each broker indexes its messages by key and by id, with their store times rounded to seconds.
//! A query gives only the newest few up to some time, so it is repeated with earlier times. If one
//! second alone has more matches than a query gives, the queues are read for that second.
//! They are also read for the messages of a compaction topic that have outlived the index.

use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::ops::Range;
use std::sync::Arc;

use rktmq_protocol::header::{QueryMessage, ViewMessage};
use rktmq_protocol::route::BrokerData;
use rktmq_protocol::{Decompressor, Frame, InvalidInput, OffsetId, Queue, Records, Request};
use rktmq_protocol::{ResponseCode, StoredMessage};
use rktmq_remoting::Address;

use super::cursor::{Cursor, MAX_PULLS, Source};
use super::decode::{MAX_PLAIN_BYTES, unreadable};
use super::found::Found;
use super::pull::Reader;
use crate::admin::listing::Listing;
use crate::error::{Error, ErrorKind};
use crate::filter::Filter;
use crate::link::routes::Route;
use crate::link::tasks::concurrently;
use crate::link::{Link, Replica};

/// Brokers give at most 64 by default. An answer with fewer than we ask for is thus complete.
const PAGE: u32 = 32;
/// This many of the largest messages still fit one frame.
const SMALL_PAGE: u32 = 3;
const INDEX_STEP_MS: i64 = 1000;

/// One broker's matches, by store time, queue and offset there. Their places in the log would not
/// do, since pulls of a compaction topic give places in a log of its own.
type Matches = BTreeMap<(i64, i32, i64), StoredMessage>;

/// The work behind the client's `find` methods, which are documented there.
pub(crate) struct Finder {
    source: Arc<Source>,
    route: Route,
}

#[derive(Clone, Copy)]
enum Wanted<'a> {
    Key(&'a str),
    Id(&'a str),
}

impl Finder {
    pub(crate) async fn new(link: &Arc<Link>, topic: &str) -> Result<Self, Error> {
        link.refuse_proxy("look messages up").await?;
        let route = link.fetch_route(topic).await?;
        let source = Source { link: link.clone(), topic: topic.into(), filter: Filter::all() };
        Ok(Self { source: Arc::new(source), route })
    }

    pub(crate) async fn by_key(&self, key: &str) -> Result<Listing<Found>, Error> {
        check("key", key)?;
        Ok(self.on_each_broker(Wanted::Key(key)).await)
    }

    pub(crate) async fn by_id(&self, id: &str) -> Result<Listing<Found>, Error> {
        check("id", id)?;
        Ok(self.on_each_broker(Wanted::Id(id)).await)
    }

    async fn on_each_broker(&self, wanted: Wanted<'_>) -> Listing<Found> {
        let brokers = self.route.data().brokers.iter();
        let mut all: Listing<Found> = Listing::default();
        for found in concurrently(brokers.map(|it| self.on_broker(it, wanted)).collect()).await {
            let items = all.absorb(found);
            all.items.extend(items);
        }
        all.items.sort_by_key(|found| found.store_timestamp);
        all
    }

    async fn on_broker(&self, broker: &BrokerData, wanted: Wanted<'_>) -> Listing<Found> {
        let (name, mut listing) = (broker.broker_name.as_str(), Listing::default());
        let mut matches = Matches::new();
        if let Err(error) = self.search(broker, wanted, &mut matches).await {
            listing.fail(error.context(format_args!("cannot search {name}")));
        }
        let mut decompressor = Decompressor::new(MAX_PLAIN_BYTES, usize::MAX);
        for message in in_log_order(matches) {
            let queue = Queue::new(name, message.queue_id as u32);
            let place = format!("cannot read {queue}@{}", message.queue_offset);
            match decompressor.decompress(message) {
                Ok(mut message) => {
                    self.source.link.namespace().strip_message(&mut message);
                    listing.items.push(Found { queue, message });
                }
                Err(damaged) => listing.fail(unreadable(damaged).context(place)),
            }
        }
        listing
    }

    async fn search(
        &self,
        broker: &BrokerData,
        wanted: Wanted<'_>,
        matches: &mut Matches,
    ) -> Result<(), Error> {
        let Some(Replica { address, .. }) = &Replica::of_broker(&self.route, &broker.broker_name)
        else {
            return Err(Error::new(ErrorKind::NoMaster, "it has no usable address"));
        };
        if let Wanted::Id(id) = wanted
            && let Ok(offset_id) = id.parse::<OffsetId>()
            && broker.addresses.values().any(|advertised| may_be(advertised, offset_id.host))
        {
            keep(matches, self.view(address, offset_id).await?);
        }
        self.query(address, &broker.broker_name, wanted, matches).await?;
        for queue in self.queues_on(&broker.broker_name)? {
            keep(matches, self.read_unlisted(queue, wanted).await?);
        }
        Ok(())
    }

    /// The matches among the messages that pulls still get, and the commit log no longer holds.
    async fn read_unlisted(
        &self,
        queue: Queue,
        wanted: Wanted<'_>,
    ) -> Result<Vec<StoredMessage>, Error> {
        let remote = Reader(&self.source.link).queue(&self.source.topic, &queue).await?;
        let listed = match remote.listed().await {
            // Only 5.x has compaction topics.
            Ok(listed) if !listed.is_5x => return Ok(Vec::new()),
            // An account may have the right to search, and none to ask for offsets.
            Err(error) if error.kind() == ErrorKind::Denied => return Ok(Vec::new()),
            listed => listed?,
        };
        let first = remote.first_served(&listed).await?;
        self.read_range(queue, first..listed.offsets.start, wanted).await
    }

    async fn read_range(
        &self,
        queue: Queue,
        offsets: Range<i64>,
        wanted: Wanted<'_>,
    ) -> Result<Vec<StoredMessage>, Error> {
        let mut cursor = Cursor::new(&self.source, queue, offsets, MAX_PULLS);
        cursor.collect(|message| wanted.is_in(&message).then_some(message)).await
    }

    fn queues_on(&self, broker: &str) -> Result<Vec<Queue>, Error> {
        let mut queues = self.route.all_queues()?;
        queues.retain(|queue| *queue.broker == *broker);
        Ok(queues)
    }

    /// The message at an offset id, if it is one of this topic.
    async fn view(&self, broker: &Address, id: OffsetId) -> Result<Vec<StoredMessage>, Error> {
        let (Source { link, topic, .. }, commit_log_offset) = (&*self.source, id.commit_log_offset);
        let topic = link.namespace().topic(topic)?;
        let request = ViewMessage { commit_log_offset, topic: Some(topic.clone()) };
        let response = link.request(broker, Frame::request(&request), link.deadline()).await?;
        if response.response_code() != ResponseCode::SUCCESS {
            let error = Error::from_response(broker, &response);
            // It has no other code for an offset at which no message starts.
            return if error.kind() == ErrorKind::Server { Ok(Vec::new()) } else { Err(error) };
        }
        // A delayed or half message waits in one of the broker's own topics.
        let is_it = |message: &StoredMessage| {
            message.offset_id() == id
                && (message.topic == topic
                    || message.properties().get("REAL_TOPIC") == Some(&topic))
        };
        Ok(Records::new(response.body).flatten().filter(is_it).collect())
    }

    async fn query(
        &self,
        address: &Address,
        broker: &str,
        wanted: Wanted<'_>,
        matches: &mut Matches,
    ) -> Result<(), Error> {
        let Source { link, topic, .. } = &*self.source;
        let (Wanted::Key(key) | Wanted::Id(key)) = wanted;
        let mut request = QueryMessage {
            topic: link.namespace().topic(topic)?,
            key: key.into(),
            max_messages: PAGE,
            begin_timestamp: 0,
            end_timestamp: i64::MAX,
        };
        loop {
            let mut page = match self.ask(address, &request).await {
                // An answer that is larger than a frame may be ends its connection.
                Err(error)
                    if error.kind() == ErrorKind::ConnectionLost
                        && request.max_messages > SMALL_PAGE =>
                {
                    request.max_messages = SMALL_PAGE;
                    continue;
                }
                page => page?,
            };
            let oldest = page.iter().map(|message| message.store_timestamp).min();
            let oldest = oldest.filter(|_| page.len() >= request.max_messages as usize);
            // The index compares only hashes.
            page.retain(|message| message.topic == request.topic && wanted.is_in(message));
            keep(matches, page);
            let Some(oldest) = oldest else { return Ok(()) };
            if oldest < request.end_timestamp {
                request.end_timestamp = oldest;
            } else if oldest - INDEX_STEP_MS < request.end_timestamp {
                // The last end brought no earlier message, so its second holds more than a page.
                keep(matches, self.read_around(broker, oldest, wanted).await?);
                request.end_timestamp -= INDEX_STEP_MS;
            } else {
                let text = "it ignores a query's time range, so older messages cannot be found";
                return Err(Error::new(ErrorKind::BrokenResponse, text));
            }
        }
    }

    async fn ask(
        &self,
        broker: &Address,
        request: &impl Request,
    ) -> Result<Vec<StoredMessage>, Error> {
        let link = &self.source.link;
        let response = link.request(broker, Frame::request(request), link.deadline()).await?;
        match response.response_code() {
            ResponseCode::SUCCESS => response.parse().map_err(|error| Error::broken(broker, error)),
            ResponseCode::QUERY_NOT_FOUND => Ok(Vec::new()),
            _ => Err(Error::from_response(broker, &response)),
        }
    }

    /// The matches on one broker that were stored within a step of the index from `time`.
    async fn read_around(
        &self,
        broker: &str,
        time: i64,
        wanted: Wanted<'_>,
    ) -> Result<Vec<StoredMessage>, Error> {
        let (reader, topic) = (Reader(&self.source.link), &self.source.topic);
        let mut found: Vec<StoredMessage> = Vec::new();
        for queue in self.queues_on(broker)? {
            let remote = reader.queue(topic, &queue).await?;
            let held = remote.bounds().await?;
            let after = |time: i64| remote.stored_after(held.clone(), time);
            let range = after(time - INDEX_STEP_MS).await?..after(time + INDEX_STEP_MS).await?;
            found.extend(self.read_range(queue, range, wanted).await?);
        }
        Ok(found)
    }
}

impl Wanted<'_> {
    fn is_in(self, message: &StoredMessage) -> bool {
        match self {
            Self::Key(key) => message.properties().keys().any(|other| other == key),
            // Some brokers index the members of a Java batch under the batch's id.
            Self::Id(id) => message.id() == id || message.properties().id() == Some(id),
        }
    }
}

fn keep(matches: &mut Matches, messages: Vec<StoredMessage>) {
    for message in messages {
        matches.insert((message.store_timestamp, message.queue_id, message.queue_offset), message);
    }
}

fn in_log_order(matches: Matches) -> Vec<StoredMessage> {
    let place = |it: &StoredMessage| (it.store_timestamp, it.commit_log_offset, it.batch_index);
    let mut messages: Vec<StoredMessage> = matches.into_values().collect();
    messages.sort_by_key(place);
    // The index and pulls number a static topic's queues differently.
    messages.dedup_by(|a, b| place(a) == place(b) && a.id() == b.id());
    messages
}

/// Whether a broker that advertises this address may write `host` into its offset ids. Only
/// addresses from the route are ever dialled, whatever an id says.
fn may_be(advertised: &str, host: SocketAddr) -> bool {
    advertised.parse::<Address>().is_ok_and(|address| {
        address.port() == host.port() && address.ip().is_none_or(|ip| ip == host.ip())
    })
}

fn check(field: &str, text: &str) -> Result<(), InvalidInput> {
    if text.is_empty() || text.contains(' ') {
        return Err(InvalidInput::new(field, "it is empty or has a space, so no message has it"));
    }
    Ok(())
}
