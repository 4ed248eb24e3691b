//! Finds the broker of a queue, and makes the consumer's requests other than pulls.
//!
//! Everything here takes the user's names. The namespace goes on as a request leaves.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::{Arc, Mutex};
use std::time::SystemTime;

use bytes::Bytes;
use rktmq_client::link::{Link, RouteWatch, epoch_ms, first_stored_after, is_weak_success};
use rktmq_client::{Address, Client, Error, ErrorKind, Route, Start};
use rktmq_protocol::consumer::pull_flag::INLINE_FILTER;
use rktmq_protocol::consumer::{
    CommitOffset, GetTopicGroups, LockQueues, QueryOffset, TopicQueue, UnlockQueues,
};
use rktmq_protocol::header::{GetMaxOffset, GetMinOffset, PullMessage, PullResponse};
use rktmq_protocol::route::TopicRoute;
use rktmq_protocol::topic_config::{GetTopicConfig, TopicConfig};
use rktmq_protocol::{IdGenerator, Prepared, Queue, Records, Request, ResponseCode};
use rktmq_protocol::{SendRequest, StoredMessage, reply_to};

use crate::lock;
use crate::pull::fetch::{Reply, Verdict};

/// A server, and the broker that it speaks for. The proxy speaks for all of them.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Location {
    pub(crate) broker: Arc<str>,
    pub(crate) is_slave: bool,
    pub(crate) address: Address,
}

impl Location {
    /// For the field `bname`, by which the proxy forwards a request.
    pub(crate) fn name(&self) -> Option<String> {
        Some(self.broker.to_string())
    }
}

pub(crate) struct Brokers {
    client: Client,
    group: String,
    routes: BTreeMap<String, RouteWatch>,
    /// By broker name.
    last_masters: Mutex<BTreeMap<Arc<str>, Location>>,
    /// The queues whose last unlock was not answered, and may still be carried out.
    pub(crate) late_unlocks: Mutex<BTreeSet<TopicQueue>>,
    /// See [`is_compacted`](Self::is_compacted).
    compacted: Mutex<BTreeMap<String, Option<bool>>>,
    ids: IdGenerator,
}

impl Brokers {
    pub(crate) fn new<'a>(
        client: &Client,
        group: &str,
        topics: impl Iterator<Item = &'a String>,
    ) -> Result<Self, Error> {
        let link: &Link = client.link();
        let mut routes: BTreeMap<String, RouteWatch> = BTreeMap::new();
        for topic in topics {
            routes.insert(topic.clone(), link.watch_read_route(&link.namespace().topic(topic)?));
        }
        Ok(Self {
            client: client.clone(),
            group: group.into(),
            routes,
            last_masters: Mutex::default(),
            late_unlocks: Mutex::default(),
            compacted: Mutex::default(),
            ids: IdGenerator::new(),
        })
    }

    pub(crate) fn client(&self) -> &Client {
        &self.client
    }

    pub(crate) fn link(&self) -> &Link {
        self.client.link()
    }

    pub(crate) fn wire_name(&self, name: &str) -> String {
        self.link().namespace().wrap(name).into_owned()
    }

    /// By topic.
    pub(crate) fn routes(&self) -> &BTreeMap<String, RouteWatch> {
        &self.routes
    }

    pub(crate) fn route(&self, topic: &str) -> Result<Arc<Route>, Error> {
        self.routes.get(topic).and_then(RouteWatch::current).unwrap_or_else(|| {
            Err(Error::new(ErrorKind::TopicNotFound, format!("topic {topic} has no route yet")))
        })
    }

    /// Has the topic's route read again soon.
    pub(crate) fn suspect(&self, topic: &str) {
        if let Some(route) = self.routes.get(topic) {
            route.suspect();
        }
    }

    /// The readable queues that name servers list, with or without a master, under the names that
    /// Java gives them.
    pub(crate) fn queues(&self, topic: &str) -> Result<Vec<TopicQueue>, Error> {
        let route = self.route(topic)?;
        let mut queues: Vec<Queue> = route.read_queues()?;
        if let Some(name) = static_broker_name(route.data()) {
            for queue in &mut queues {
                queue.broker = name.clone();
            }
        }
        queues.retain(|queue| !route.is_absent(&queue.broker));
        Ok(queues.iter().map(|queue| TopicQueue::new(topic, queue)).collect())
    }

    /// Whether name servers have stopped listing the queue's broker for its topic.
    pub(crate) fn is_absent(&self, queue: &TopicQueue) -> bool {
        self.route(&queue.topic).is_ok_and(|route| route.is_absent(&queue.broker_name))
    }

    /// The master of each listed broker of each topic, or else a slave.
    pub(crate) fn all(&self) -> BTreeSet<Location> {
        let mut locations: BTreeSet<Location> = BTreeSet::new();
        for route in self.routes.keys().filter_map(|topic| self.route(topic).ok()) {
            let names = route.data().brokers.iter().map(|broker| &broker.broker_name);
            let listed = names.filter(|name| !route.is_absent(name));
            locations.extend(listed.filter_map(|name| best_replica(&route, name)));
        }
        locations
    }

    /// The queue's master, or a slave if it has none.
    pub(crate) fn locate(&self, queue: &TopicQueue) -> Result<Location, Error> {
        let route = self.route(&queue.topic)?;
        let location = if route.data().is_static() {
            let leader = route.write_queues().get(queue.queue_id as usize);
            leader.and_then(|leader| best_replica(&route, &leader.broker))
        } else {
            best_replica(&route, &queue.broker_name)
        };
        location.ok_or_else(|| no_master(&queue.broker_name))
    }

    pub(crate) fn master(&self, queue: &TopicQueue) -> Result<Location, Error> {
        let location = self.locate(queue)?;
        if location.is_slave {
            return Err(no_master(&location.broker));
        }
        lock(&self.last_masters).insert(location.broker.clone(), location.clone());
        Ok(location)
    }

    /// The queue's master, or else its last one, which may have left the route and still be running.
    pub(crate) fn last_master(&self, queue: &TopicQueue) -> Result<Location, Error> {
        let last = || lock(&self.last_masters).get(&*queue.broker_name).cloned();
        self.master(queue).or_else(|error| last().ok_or(error))
    }

    pub(crate) async fn call<R: Request>(
        &self,
        to: &Location,
        mut request: R,
    ) -> Result<R::Response, Error> {
        request.rename(&|name| *name = self.wire_name(name));
        self.link().call(&to.address, &request).await
    }

    /// The group's offset, or `None` if the master is sure that there is none.
    pub(crate) async fn stored_offset(&self, queue: &TopicQueue) -> Result<Option<i64>, Error> {
        let to = self.locate(queue)?;
        let request = QueryOffset {
            consumer_group: self.group.clone(),
            topic: queue.topic.clone(),
            queue_id: queue.queue_id,
            zero_if_not_found: Some(false),
            broker_name: to.name(),
        };
        match self.call(&to, request).await {
            Ok(stored) if stored.offset >= 0 => Ok(Some(stored.offset)),
            Err(error) if error.code() != Some(ResponseCode::QUERY_NOT_FOUND) => Err(error),
            // A slave copies its master's offsets only every few seconds.
            _ if to.is_slave => Err(no_master(&to.broker)),
            _ => Ok(None),
        }
    }

    /// A 4.9 broker that has no offset for a young or empty queue claims that it has offset 0.
    /// This tells whether such an answer can be true. If the broker will not say, it may be.
    pub(crate) async fn may_have_offsets(&self, queue: &TopicQueue) -> Result<bool, Error> {
        match self.call(&self.master(queue)?, GetTopicGroups { topic: queue.topic.clone() }).await {
            Ok(groups) => Ok(groups.names.contains(&self.wire_name(&self.group))),
            Err(error) if matches!(error.kind(), ErrorKind::Denied | ErrorKind::Unsupported) => {
                Ok(true)
            }
            Err(error) => Err(error),
        }
    }

    /// Whether this is a compaction topic. `None` if we may not ask, or the proxy is in the way.
    pub(crate) async fn is_compacted(
        &self,
        topic: &str,
        to: &Location,
    ) -> Result<Option<bool>, Error> {
        if let Some(&known) = lock(&self.compacted).get(topic) {
            return Ok(known);
        }
        let answer = match self.call(to, GetTopicConfig { topic: topic.into() }).await {
            Ok(config) => {
                let policy = config.attributes.get(TopicConfig::CLEANUP_POLICY);
                Some(policy.is_some_and(|policy| policy == "COMPACTION"))
            }
            // 4.9 has no compaction.
            Err(error) if error.kind() == ErrorKind::Unsupported && !self.link().may_be_proxy() => {
                Some(false)
            }
            Err(error) if error.code().is_some() && error.kind() != ErrorKind::Busy => None,
            Err(error) => return Err(error),
        };
        lock(&self.compacted).insert(topic.into(), answer);
        Ok(answer)
    }

    /// Only a master will do, because a slave overwrites its offsets with the master's.
    pub(crate) async fn commit(&self, queue: &TopicQueue, offset: i64) -> Result<(), Error> {
        let to = self.last_master(queue)?;
        let request = CommitOffset {
            consumer_group: self.group.clone(),
            topic: queue.topic.clone(),
            queue_id: queue.queue_id,
            offset,
            broker_name: to.name(),
        };
        self.call(&to, request).await.map_err(|error| self.master(queue).err().unwrap_or(error))
    }

    /// Takes or renews the queue's lock under this group name, and tells whether that worked.
    pub(crate) async fn lock(&self, group: &str, queue: &TopicQueue) -> Result<bool, Error> {
        let request = LockQueues {
            consumer_group: group.into(),
            client_id: self.client.id().into(),
            queues: vec![queue.clone()],
        };
        Ok(!self.call(&self.master(queue)?, request).await?.queues.is_empty())
    }

    /// Frees the locks that `holder` has on these queues, which must all be at `to`.
    pub(crate) async fn unlock(
        &self,
        to: &Location,
        group: &str,
        holder: &str,
        queues: Vec<TopicQueue>,
    ) -> Result<(), Error> {
        let request =
            UnlockQueues { consumer_group: group.into(), client_id: holder.into(), queues };
        self.call(to, request).await
    }

    /// The offset that a start point stands for now. With ACL 2.0 this needs more than the right to
    /// subscribe, so a consumer with default settings must work without it.
    pub(crate) async fn find(&self, queue: &TopicQueue, start: Start) -> Result<i64, Error> {
        let to = self.locate(queue)?;
        let (topic, queue_id, broker_name) = (queue.topic.clone(), queue.queue_id, to.name());
        let first = self.call(&to, GetMinOffset { topic: topic.clone(), queue_id, broker_name });
        let end = self.call(&to, GetMaxOffset { topic, queue_id, broker_name: to.name() });
        match start {
            Start::Earliest => Ok(first.await?.offset.max(0)),
            Start::Latest => Ok(end.await?.offset.max(0)),
            Start::At(time) => {
                let offsets = first.await?.offset.max(0)..end.await?.offset;
                // A seek overrides any reset that these pulls hear of, and a new group has none.
                let peek = |offset| self.peek(queue, offset, drop);
                first_stored_after(offsets, epoch_ms(time) - 1, peek).await
            }
        }
    }

    /// Pulls one record, without a filter. This also makes the broker create the group. A 5.x broker
    /// may answer with news of a reset instead, which it gives to nobody else.
    pub(crate) async fn peek(
        &self,
        queue: &TopicQueue,
        offset: i64,
        on_reset: impl Fn(i64),
    ) -> Result<(PullResponse, Records), Error> {
        let to = self.locate(queue)?;
        let request = PullMessage {
            consumer_group: self.wire_name(&self.group),
            topic: self.wire_name(&queue.topic),
            queue_id: queue.queue_id,
            queue_offset: offset,
            max_messages: 1,
            sys_flag: INLINE_FILTER,
            subscription: Some("*".into()),
            expression_type: Some("TAG".into()),
            broker_name: to.name(),
            ..PullMessage::default()
        };
        loop {
            let mut response = self.link().pull(&to.address, &request).await?;
            let reply = Reply::take(&to.address, offset, &mut response)?;
            match reply.verdict {
                Verdict::Reset(new_offset) => on_reset(new_offset),
                _ => return Ok((reply.header, Records::new(reply.body))),
            }
        }
    }

    /// Every broker of the cluster knows the requester, so the request's own broker will do.
    pub(crate) async fn reply(
        &self,
        queue: &TopicQueue,
        request: &StoredMessage,
        body: Bytes,
    ) -> Result<(), Error> {
        let now_ms = epoch_ms(SystemTime::now());
        let reply = Prepared::new(reply_to(request, body)?, self.ids.next(now_ms));
        let to = self.master(queue)?;
        let reply_queue = Queue::new(to.broker.clone(), 0);
        self.send(&to, SendRequest::new(&self.group, &reply_queue, now_ms, [&reply])?).await
    }

    pub(crate) async fn send(&self, to: &Location, request: SendRequest<'_>) -> Result<(), Error> {
        match self.call(to, request).await {
            Err(error) if !is_weak_success(&error) => Err(error),
            _ => Ok(()),
        }
    }
}

fn best_replica(route: &Route, broker: &str) -> Option<Location> {
    let (id, address) = route.replicas(broker).next()?;
    Some(Location { broker: broker.into(), is_slave: id != 0, address: address.clone() })
}

/// The name under which Java sorts and locks the queues of a static topic.
fn static_broker_name(route: &TopicRoute) -> Option<Arc<str>> {
    let mapping = route.mappings.as_ref().filter(|_| route.is_static())?.values().next()?;
    Some(match mapping.scope.as_str() {
        "" | "__global__" => "__syslo__global__".into(),
        scope => format!("__syslo__{scope}").into(),
    })
}

fn no_master(broker: &str) -> Error {
    let text = format!("broker {broker:?} has no master; start it, or check its namesrvAddr");
    Error::new(ErrorKind::NoMaster, text)
}
