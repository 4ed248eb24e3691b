//! Handles on single servers.

use std::collections::BTreeSet;
use std::ops::Deref;
use std::sync::{Arc, Mutex};
use std::time::Duration;
use std::{fmt, io};

use rktmq_protocol::route::{TopicRoute, perm};
use rktmq_protocol::{Frame, RequestCode, StoredMessage, Version};
use rktmq_remoting::Address;

use crate::handlers::is_send;
use crate::state::{Chore, Fault, Node, Role, Shared, Topic, as_consumed};

/// How often brokers register with name servers.
const REGISTRATION_INTERVAL: Duration = Duration::from_secs(30);

/// A name server, a broker or the proxy.
#[derive(Clone)]
pub struct Server {
    pub(crate) shared: Shared,
    pub(crate) node: usize,
}

/// A master or a slave. It is also a [`Server`].
#[derive(Clone, Debug)]
pub struct Broker(pub(crate) Server);

/// A name server. It is also a [`Server`].
#[derive(Clone, Debug)]
pub struct NameServer(pub(crate) Server);

impl Server {
    /// Its name, such as `broker-a`. A slave has its master's.
    pub fn name(&self) -> String {
        self.with(|node| node.name.clone())
    }

    /// Where it listens.
    pub fn address(&self) -> Address {
        self.with(|node| node.socket.into())
    }

    /// Makes this server act as a different RocketMQ version from the rest of the cluster.
    pub fn set_version(&self, version: Version) {
        self.with(|node| node.version = version);
    }

    /// Applies these faults to its next sends of any form, one to each request.
    pub fn fail_sends(&self, faults: impl IntoIterator<Item = Fault>) {
        let faults: Vec<_> = faults.into_iter().map(|fault| (None, fault)).collect();
        self.with(|node| node.faults.extend(faults));
    }

    /// Applies these faults to its next requests with this code, one to each.
    pub fn fail_requests(&self, code: RequestCode, faults: impl IntoIterator<Item = Fault>) {
        let faults: Vec<_> = faults.into_iter().map(|fault| (Some(code), fault)).collect();
        self.with(|node| node.faults.extend(faults));
    }

    /// Asks `script` about each request that no listed fault applies to. If the script returns
    /// `None`, the request is served as usual. This replaces any earlier script. The script also
    /// sees heartbeats, and the `GET_MAX_OFFSET` requests with which a producer probes a broker.
    pub fn script(&self, script: impl FnMut(&Frame) -> Option<Fault> + Send + 'static) {
        self.with(|node| node.script.replace(Arc::new(Mutex::new(script))));
    }

    /// A [`script`](Self::script) that is asked only about sends.
    pub fn script_sends(&self, mut script: impl FnMut(&Frame) -> Option<Fault> + Send + 'static) {
        self.script(move |request| is_send(request.request_code()).then(|| script(request))?);
    }

    /// Forgets its script and its listed faults.
    pub fn clear_faults(&self) {
        self.with(|node| (std::mem::take(&mut node.faults), node.script.take()));
    }

    /// Closes its connections. It goes on accepting new ones.
    pub fn disconnect(&self) {
        self.with(Node::close_all);
    }

    /// Suspends the server. It accepts connections, reads and writes nothing, and stays in the
    /// routes.
    pub fn freeze(&self) {
        self.with(|node| node.frozen = true);
    }

    /// Ends a freeze. The server then serves what was sent meanwhile, even on connections that have
    /// since closed.
    pub fn thaw(&self) {
        self.with(|node| node.frozen = false);
        self.shared.lock().changed.notify_waiters();
    }

    /// Kills the server. Its connections close, new ones are refused, and a broker leaves the
    /// routes.
    pub fn stop(&self) {
        self.with(|node| {
            (node.running, node.frozen, node.listener) = (false, false, None);
            node.close_all();
            node.tasks.abort_all();
        });
        self.shared.lock().unregister(self.node);
    }

    /// False from [`stop`](Self::stop) until [`restart`](Self::restart).
    pub fn is_running(&self) -> bool {
        self.with(|node| node.running)
    }

    /// Stops the server if it is running, and starts it on the same address. Fails if that port has
    /// been taken.
    ///
    /// A broker keeps its topics, messages and offsets, and forgets its locks. A name server is
    /// empty until the brokers register: after 30 s, when their topics change, or on
    /// [`Broker::register`].
    pub fn restart(&self) -> io::Result<()> {
        self.stop();
        self.shared.listen(self.node)?;
        let mut world = self.shared.lock();
        match world.nodes[self.node].role {
            Role::Master | Role::Slave => {
                world.forget_volatile_state(self.node);
                world.register(self.node);
            }
            Role::NameServer => {
                world.nodes[self.node].registry = Default::default();
                world.schedule(REGISTRATION_INTERVAL, Chore::Register(self.node));
            }
            Role::Proxy => world.relayed.clear(),
        }
        Ok(())
    }

    /// The requests that the server has read, oldest first, including those that a fault applied
    /// to.
    pub fn requests(&self) -> Vec<Frame> {
        self.with(|node| node.requests.clone())
    }

    /// Those of its [`requests`](Self::requests) that have this code.
    pub fn requests_of(&self, code: RequestCode) -> Vec<Frame> {
        self.requests_where(|other| other == code)
    }

    /// Those of its [`requests`](Self::requests) that are sends of any form.
    pub fn sends(&self) -> Vec<Frame> {
        self.requests_where(is_send)
    }

    /// How many connections it has now.
    pub fn connections(&self) -> usize {
        self.with(|node| node.links.len())
    }

    /// How many connections it has ever accepted.
    pub fn connections_accepted(&self) -> usize {
        self.with(|node| node.accepted)
    }

    /// The producer groups that heartbeats have registered on its open connections, sorted.
    pub fn producer_groups(&self) -> Vec<String> {
        let groups: BTreeSet<String> = self
            .with(|node| node.links.values().flat_map(|link| &link.producers).cloned().collect());
        groups.into_iter().collect()
    }

    /// The consumer groups that heartbeats have registered on its open connections, sorted.
    pub fn consumer_groups(&self) -> Vec<String> {
        self.with(|node| node.membership.names())
    }

    fn requests_where(&self, wanted: impl Fn(RequestCode) -> bool) -> Vec<Frame> {
        let is_wanted = |request: &&Frame| wanted(request.request_code());
        self.with(|node| node.requests.iter().filter(is_wanted).cloned().collect())
    }

    fn with<T>(&self, action: impl FnOnce(&mut Node) -> T) -> T {
        action(&mut self.shared.lock().nodes[self.node])
    }
}

impl Broker {
    /// The topic's messages on this broker, as [`Cluster::messages`](crate::Cluster::messages).
    pub fn messages(&self, topic: &str) -> Vec<StoredMessage> {
        let (master, world) = (self.master(), self.shared.lock());
        let records = world.log.since(0).filter(|r| r.master == master && r.message.topic == topic);
        records.map(as_consumed).collect()
    }

    /// The names of its topics, sorted.
    pub fn topics(&self) -> Vec<String> {
        let master = self.master();
        self.shared.lock().nodes[master].topics.keys().cloned().collect()
    }

    /// Creates a topic on this broker alone, or replaces its settings.
    pub fn create_topic(&self, topic: &str, queues: u32) {
        let master = self.master();
        self.shared.lock().put_topic(master, topic, Topic::new(queues));
    }

    /// Deletes a topic and its messages from this broker, and the broker from the topic's route.
    pub fn delete_topic(&self, topic: &str) {
        let (master, name, mut world) = (self.master(), self.name(), self.shared.lock());
        world.delete_topic(master, topic);
        for node in &mut world.nodes {
            node.registry.remove_queues(&name, |other| other == topic);
        }
    }

    /// Marks a topic's queues as read-only in routes, or as writable again. Like a real broker,
    /// it stores what it is sent all the same.
    ///
    /// # Panics
    /// If it does not have the topic.
    pub fn set_read_only(&self, topic: &str, read_only: bool) {
        let (master, mut world) = (self.master(), self.shared.lock());
        let old = world.nodes[master].topics.get(topic).expect("the broker has the topic").clone();
        let perm = if read_only { old.perm & !perm::WRITE } else { old.perm | perm::WRITE };
        world.put_topic(master, topic, Topic { perm, ..old });
    }

    /// Sets its `maxMessageSize`, the limit for a body and for a whole batch; 4 MiB by default.
    pub fn set_max_message_size(&self, bytes: usize) {
        self.with(|node| node.send_rules.max_message_size = bytes);
    }

    /// Sets the share of its disk that it reports as used, from 0 to 1. It goes on storing.
    pub fn set_disk_used(&self, share: f64) {
        self.with(|node| node.disk_used = share);
    }

    /// Makes the broker treat batches as DLedger, RocketMQ's Raft-based store, does: it words its
    /// size limit differently, and before 4.8.0 it refuses every batch.
    pub fn use_dledger(&self) {
        self.with(|node| node.send_rules.dledger = true);
    }

    /// Makes the broker store only the first `members` messages of the next batch that has more,
    /// and answer "busy". A DLedger leader does that when it loses its leadership midway. Later
    /// sends are served as usual.
    pub fn lose_leadership_in_batch(&self, members: usize) {
        self.with(|node| node.send_rules.deposed_after = Some(members));
    }

    /// Gives a topic the cleanup policy `COMPACTION`. From 5.1.0 the broker then refuses a single
    /// message without keys, and still accepts one inside a batch. Nothing is compacted here.
    pub fn use_compaction(&self, topic: &str) {
        self.with(|node| node.send_rules.compacted.insert(topic.into()));
    }

    /// Makes the broker acknowledge the topic's messages with the offset -1 from now on, as a real
    /// one does while a static topic's queue is being moved to it.
    pub fn start_remapping(&self, topic: &str) {
        self.with(|node| node.send_rules.remapping.insert(topic.into()));
    }

    /// Forbids an [account](crate::Builder::account) to publish to a topic. Like real brokers
    /// before 5.1.0, this broker does not check a request with the code `SEND_BATCH_MESSAGE`.
    pub fn deny(&self, access_key: &str, topic: &str) {
        self.with(|node| node.send_rules.denied.insert((access_key.into(), topic.into())));
    }

    /// Forbids an [account](crate::Builder::account) to pull as a consumer group.
    pub fn deny_group(&self, access_key: &str, group: &str) {
        self.with(|node| node.read_rules.denied.insert((access_key.into(), group.into())));
    }

    /// Creates a consumer group on this broker alone, or sets its `consumeEnable` there.
    pub fn set_group_enabled(&self, group: &str, enabled: bool) {
        self.with(|node| {
            node.groups.insert(group.into());
            if enabled {
                node.read_rules.disabled.remove(group);
            } else {
                node.read_rules.disabled.insert(group.into());
            }
        });
    }

    /// Makes it report `offset` as the first of a queue, while pulls still serve the earlier
    /// messages. A real broker does so once a compaction topic has outlived its commit log.
    pub fn outlive_commit_log(&self, topic: &str, queue: u32, offset: i64) {
        self.with(|node| node.read_rules.first_listed.insert((topic.into(), queue), offset));
    }

    /// Sets how much one pull returns: 32 messages and 256 KiB by default. A real broker gives only
    /// 8 messages and 64 KiB from an old backlog.
    pub fn set_pull_limits(&self, messages: usize, bytes: usize) {
        self.with(|node| {
            (node.read_rules.max_pull_messages, node.read_rules.max_pull_bytes) = (messages, bytes);
        });
    }

    /// Whether it tells a group's members when the group changes; on by default.
    pub fn set_notices(&self, notices: bool) {
        self.with(|node| node.read_rules.notices = notices);
    }

    /// Whether a 5.x slave serves pulls; off by default. A 4.9 slave always does.
    pub fn set_slave_reads(&self, slave_reads: bool) {
        self.with(|node| node.read_rules.slave_reads = slave_reads);
    }

    /// Registers under another address than the one it listens on, as a wrong `brokerIP1` does.
    pub fn advertise(&self, address: &str) {
        self.with(|node| node.advertised = Some(address.into()));
        self.register();
    }

    /// Registers the broker with the name servers now. Call it after [`stop`](Server::stop) to
    /// simulate a crash that the name servers have not noticed.
    pub fn register(&self) {
        self.shared.lock().register(self.node);
    }

    /// Removes the broker from the routes. It goes on serving requests.
    pub fn unregister(&self) {
        self.shared.lock().unregister(self.node);
    }

    fn master(&self) -> usize {
        self.with(|node| node.master)
    }
}

impl NameServer {
    /// The route that it would give now.
    pub fn route(&self, topic: &str) -> Option<TopicRoute> {
        self.with(|node| node.registry.route(topic))
    }

    /// Makes the name server give this route, whatever brokers register. With `None`, it says that
    /// there is no such topic. Use this to simulate name servers that disagree, order topics and
    /// static topics.
    pub fn set_route(&self, topic: &str, route: Option<TopicRoute>) {
        self.with(|node| node.registry.overrides.insert(topic.into(), route));
    }

    /// Undoes [`set_route`](Self::set_route).
    pub fn reset_route(&self, topic: &str) {
        self.with(|node| node.registry.overrides.remove(topic));
    }
}

impl Deref for Broker {
    type Target = Server;

    fn deref(&self) -> &Server {
        &self.0
    }
}

impl Deref for NameServer {
    type Target = Server;

    fn deref(&self) -> &Server {
        &self.0
    }
}

impl fmt::Debug for Server {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} at {}", self.name(), self.address())
    }
}
