//! Finds the broker of a queue, and makes requests of it.
//!
//! Everything here takes the user's names. The namespace goes on as a request leaves.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::{Arc, Mutex};
use std::time::SystemTime;

use bytes::Bytes;
use rktmq_client::link::{Capabilities, Link, RemoteQueue, Replica, RouteWatch};
use rktmq_client::link::{epoch_ms, is_weak_success, no_master};
use rktmq_client::{Client, Error, ErrorKind, Route};
use rktmq_protocol::consumer::TopicQueue;
use rktmq_protocol::name::RETRY_PREFIX;
use rktmq_protocol::route::{TopicRoute, perm};
use rktmq_protocol::topic_config::{GetTopicConfig, TopicConfig};
use rktmq_protocol::{IdGenerator, Prepared, Queue, Request, SendRequest, StoredMessage, reply_to};

use crate::lock;

pub(crate) struct Brokers {
    client: Client,
    group: String,
    routes: BTreeMap<String, RouteWatch>,
    /// By broker name.
    last_masters: Mutex<BTreeMap<Arc<str>, Replica>>,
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

    pub(crate) fn capabilities(&self) -> Capabilities {
        self.link().assumed_capabilities()
    }

    pub(crate) fn wire_name(&self, name: &str) -> String {
        self.link().namespace().wrap(name).into_owned()
    }

    /// A text that no other call returns, in any process.
    pub(crate) fn unique_name(&self) -> String {
        self.ids.next(epoch_ms(SystemTime::now())).to_string()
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

    /// Whether they list that broker for the topic now.
    pub(crate) fn is_listed(&self, queue: &TopicQueue) -> bool {
        let route = self.route(&queue.topic);
        route.is_ok_and(|it| it.data().broker(&queue.broker_name).is_some())
            && !self.is_absent(queue)
    }

    /// Whether producers could send to the queue when its broker was last listed.
    pub(crate) fn was_writable(&self, queue: &TopicQueue) -> bool {
        let Ok(route) = self.route(&queue.topic) else { return false };
        let mut on_broker =
            route.data().queues.iter().filter(|it| it.broker_name == queue.broker_name);
        // A group's retry topic is not made read-only with the others.
        !queue.topic.starts_with(RETRY_PREFIX) && on_broker.any(|it| it.perm & perm::WRITE != 0)
    }

    /// The master of each listed broker of each topic, or else a slave.
    pub(crate) fn all(&self) -> BTreeSet<Replica> {
        let mut locations: BTreeSet<Replica> = BTreeSet::new();
        for route in self.routes.keys().filter_map(|topic| self.route(topic).ok()) {
            let names = route.data().brokers.iter().map(|broker| &broker.broker_name);
            let listed = names.filter(|name| !route.is_absent(name));
            locations.extend(listed.filter_map(|name| Replica::of_broker(&route, name)));
        }
        locations
    }

    /// The queue's master, or a slave if it has none.
    pub(crate) fn locate(&self, queue: &TopicQueue) -> Result<Replica, Error> {
        let route = self.route(&queue.topic)?;
        let location = Replica::of_queue(&route, &queue.broker_name, queue.queue_id);
        location.ok_or_else(|| no_master(&queue.broker_name))
    }

    pub(crate) fn master(&self, queue: &TopicQueue) -> Result<Replica, Error> {
        let location = self.locate(queue)?;
        if location.is_slave {
            return Err(no_master(&location.broker));
        }
        lock(&self.last_masters).insert(location.broker.clone(), location.clone());
        Ok(location)
    }

    /// The queue's master, or else its last one, which may have left the route and still be running.
    pub(crate) fn last_master(&self, queue: &TopicQueue) -> Result<Replica, Error> {
        let last = || lock(&self.last_masters).get(&*queue.broker_name).cloned();
        self.master(queue).or_else(|error| last().ok_or(error))
    }

    /// The queue on this server, as the group sees it.
    pub(crate) fn queue_at(&self, at: Replica, queue: &TopicQueue) -> RemoteQueue<'_> {
        self.link().queue(at, &self.group, &queue.topic, queue.queue_id)
    }

    /// The same on its master, or on a slave if it has none.
    pub(crate) fn queue(&self, queue: &TopicQueue) -> Result<RemoteQueue<'_>, Error> {
        Ok(self.queue_at(self.locate(queue)?, queue))
    }

    pub(crate) async fn call<R: Request>(
        &self,
        to: &Replica,
        mut request: R,
    ) -> Result<R::Response, Error> {
        request.rename(&|name| *name = self.wire_name(name));
        self.link().call(&to.address, &request).await
    }

    /// Whether this is a compaction topic. `None` if we may not ask, or the proxy is in the way.
    pub(crate) async fn is_compacted(
        &self,
        topic: &str,
        to: &Replica,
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
            Err(error)
                if error.kind() == ErrorKind::Unsupported
                    && self.capabilities().shows_brokers() =>
            {
                Some(false)
            }
            Err(error) if error.code().is_some() && error.kind() != ErrorKind::Busy => None,
            Err(error) => return Err(error),
        };
        lock(&self.compacted).insert(topic.into(), answer);
        Ok(answer)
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

    pub(crate) async fn send(&self, to: &Replica, request: SendRequest<'_>) -> Result<(), Error> {
        match self.call(to, request).await {
            Err(error) if !is_weak_success(&error) => Err(error),
            _ => Ok(()),
        }
    }
}

/// The name under which Java sorts and locks the queues of a static topic.
fn static_broker_name(route: &TopicRoute) -> Option<Arc<str>> {
    let mapping = route.mappings.as_ref().filter(|_| route.is_static())?.values().next()?;
    Some(match mapping.scope.as_str() {
        "" | "__global__" => "__syslo__global__".into(),
        scope => format!("__syslo__{scope}").into(),
    })
}
