//! The state of all servers, behind one lock, and their clock.
//!
//! Only ordered maps and biased selects are used, so that a run in paused time repeats exactly.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::net::{Ipv4Addr, SocketAddr};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, SystemTime};

use rktmq_protocol::consumer::{MembersChanged, TopicQueue};
use rktmq_protocol::header::CheckTransaction;
use rktmq_protocol::route::perm;
use rktmq_protocol::{Encoding, Frame, Language, RequestCode, Version, name};
use tokio::net::TcpListener;
use tokio::runtime::Handle;
use tokio::sync::{Notify, mpsc, oneshot};
use tokio::task::JoinSet;
use tokio::time::Instant;

use super::fault::Fault;
use super::leases::{LeaseId, Leases};
use super::locks::Locks;
use super::log::Log;
use super::membership::Membership;
use super::offsets::Offsets;
use super::read_rules::ReadRules;
use super::registry::Registry;
use super::send_rules::SendRules;
use super::settings::Settings;

pub(crate) const CLUSTER_NAME: &str = "DefaultCluster";

#[derive(Clone)]
pub(crate) struct Shared(Arc<Mutex<World>>);

pub(crate) struct World {
    pub(crate) settings: Settings,
    pub(crate) runtime: Handle,
    pub(crate) nodes: Vec<Node>,
    pub(crate) log: Log,
    /// The log offsets of the half messages that are still to be checked.
    pub(crate) undecided: BTreeSet<i64>,
    /// The checks that the proxy has passed on, by group and transaction id.
    pub(crate) relayed: BTreeMap<(String, String), (Instant, usize, CheckTransaction)>,
    pub(crate) agenda: BTreeMap<(Instant, u64), Chore>,
    pub(crate) damaged_records: usize,
    /// Every offset that a master has stored, by group.
    pub(crate) commits: BTreeMap<String, Vec<(TopicQueue, i64)>>,
    /// Wakes whoever waits in [`Shared::until`].
    pub(crate) changed: Arc<Notify>,
    pub(crate) scheduled: Arc<Notify>,
    counter: u64,
    started: (Instant, i64),
}

pub(crate) enum Chore {
    /// Moves a master's delayed message, by log offset, to its real topic.
    Deliver(usize, i64),
    /// Copies the messages of those of a master's leases that have had no ack.
    Revive(usize, Vec<LeaseId>),
    /// Has the running brokers register with a name server.
    Register(usize),
    CheckTransactions(Duration),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Role {
    NameServer,
    Master,
    Slave,
    Proxy,
}

pub(crate) type Script = Arc<Mutex<dyn FnMut(&Frame) -> Option<Fault> + Send>>;

/// One server.
pub(crate) struct Node {
    pub(crate) role: Role,
    pub(crate) name: String,
    /// The node whose topics and messages it serves: itself, unless it is a slave.
    pub(crate) master: usize,
    pub(crate) version: Version,
    pub(crate) socket: SocketAddr,
    pub(crate) advertised: Option<String>,
    pub(crate) running: bool,
    pub(crate) frozen: bool,
    pub(crate) listener: Option<TcpListener>,
    pub(crate) tasks: JoinSet<()>,
    pub(crate) links: BTreeMap<u64, Link>,
    /// The link for each client's replies.
    pub(crate) reply_links: BTreeMap<String, u64>,
    pub(crate) accepted: usize,
    pub(crate) requests: Vec<Frame>,
    /// Faults for the next requests with a code; without one, for the next sends.
    pub(crate) faults: VecDeque<(Option<RequestCode>, Fault)>,
    pub(crate) script: Option<Script>,
    pub(crate) topics: BTreeMap<String, Topic>,
    pub(crate) registry: Registry,
    pub(crate) send_rules: SendRules,
    pub(crate) read_rules: ReadRules,
    /// The consumer groups that exist here, with or without members.
    pub(crate) groups: BTreeSet<String>,
    pub(crate) membership: Membership,
    pub(crate) offsets: Offsets,
    pub(crate) locks: Locks,
    pub(crate) leases: Leases,
    /// The share of its disk that it reports as used.
    pub(crate) disk_used: f64,
}

#[derive(Clone)]
pub(crate) struct Topic {
    pub(crate) read_queues: u32,
    pub(crate) write_queues: u32,
    pub(crate) perm: i32,
    pub(crate) message_type: String,
}

/// One connection. Dropping it closes the connection.
pub(crate) struct Link {
    pub(crate) outbox: mpsc::UnboundedSender<Frame>,
    pub(crate) client_id: String,
    pub(crate) last_heartbeat: Instant,
    pub(crate) producers: BTreeSet<String>,
    /// The server's own requests that wait for an answer, by opaque.
    pub(crate) pending: BTreeMap<i32, oneshot::Sender<Frame>>,
}

/// Names a connection.
#[derive(Clone, Copy)]
pub(crate) struct Peer {
    pub(crate) node: usize,
    pub(crate) link: u64,
    pub(crate) address: SocketAddr,
}

impl Shared {
    pub(crate) fn new(settings: Settings) -> Self {
        let since_epoch = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_millis() as i64;
        // Timers fall on whole seconds, so the real clock's phase would change a run.
        let phase = if settings.in_memory { since_epoch % 1000 } else { 0 };
        let mut world = World {
            settings: settings.clone(),
            runtime: Handle::current(),
            nodes: Vec::new(),
            log: Log::default(),
            undecided: BTreeSet::new(),
            relayed: BTreeMap::new(),
            agenda: BTreeMap::new(),
            damaged_records: 0,
            commits: BTreeMap::new(),
            changed: Arc::default(),
            scheduled: Arc::default(),
            counter: 0,
            started: (Instant::now(), since_epoch - phase),
        };
        if settings.proxy {
            world.add(Role::Proxy, "proxy".into());
        }
        for index in 0..settings.name_servers {
            world.add(Role::NameServer, format!("name-server-{index}"));
        }
        for index in 0..settings.brokers {
            let name = match ('a'..='z').nth(index) {
                Some(letter) => format!("broker-{letter}"),
                None => format!("broker-z{index}"),
            };
            world.add(Role::Master, name.clone());
            if settings.slaves {
                world.add(Role::Slave, name);
            }
        }
        if let Some(interval) = settings.check_interval {
            world.schedule(interval, Chore::CheckTransactions(interval));
        }
        Self(Arc::new(Mutex::new(world)))
    }

    /// A test that panicked under the lock must still be able to drop its cluster.
    pub(crate) fn lock(&self) -> MutexGuard<'_, World> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Asks `probe` now, and again whenever a message, an offset or an ack is stored or a server thaws.
    pub(crate) async fn until<T>(&self, mut probe: impl FnMut(&mut World) -> Option<T>) -> T {
        let changed = self.lock().changed.clone();
        loop {
            let change = changed.notified();
            if let Some(found) = probe(&mut self.lock()) {
                return found;
            }
            change.await;
        }
    }
}

impl World {
    fn add(&mut self, role: Role, name: String) {
        let (index, settings) = (self.nodes.len(), &self.settings);
        let port = if index == 0 { settings.port } else { 0 };
        let socket = if settings.in_memory {
            // On loopback and closed, in case a client dials it without the cluster's transport.
            (Ipv4Addr::from_bits(0x7F00_4D01 + index as u32), port.max(1)).into()
        } else {
            (Ipv4Addr::LOCALHOST, port).into()
        };
        let mut topics = BTreeMap::new();
        if role == Role::Master {
            topics.extend(settings.topics.iter().map(|(name, n)| (name.clone(), Topic::new(*n))));
            topics.insert(format!("{CLUSTER_NAME}{}", name::REPLY_TOPIC_SUFFIX), Topic::new(1));
            if settings.auto_create {
                let perm = perm::READ | perm::WRITE | perm::INHERIT;
                topics.insert(name::AUTO_CREATE_TOPIC.into(), Topic { perm, ..Topic::new(8) });
            }
        }
        self.nodes.push(Node {
            role,
            name,
            master: if role == Role::Slave { index - 1 } else { index },
            version: settings.version,
            socket,
            advertised: None,
            running: false,
            frozen: false,
            listener: None,
            tasks: JoinSet::new(),
            links: BTreeMap::new(),
            reply_links: BTreeMap::new(),
            accepted: 0,
            requests: Vec::new(),
            faults: VecDeque::new(),
            script: None,
            topics,
            registry: Registry::default(),
            send_rules: SendRules::default(),
            read_rules: ReadRules::default(),
            groups: BTreeSet::new(),
            membership: Membership::default(),
            offsets: Offsets::default(),
            locks: Locks::default(),
            leases: Leases::default(),
            disk_used: 0.0,
        });
    }

    pub(crate) fn with_role(&self, role: Role) -> Vec<usize> {
        (0..self.nodes.len()).filter(|&node| self.nodes[node].role == role).collect()
    }

    /// The master that a queue names.
    pub(crate) fn master_of(&self, queue: &TopicQueue) -> usize {
        let holds = |node: &Node| node.role == Role::Master && node.name == queue.broker_name;
        self.nodes.iter().position(holds).expect("the cluster has the queue's broker")
    }

    /// A topic's queues on all masters.
    pub(crate) fn read_queues(&self, topic: &str) -> Vec<TopicQueue> {
        self.nodes.iter().flat_map(|node| node.read_queues(topic)).collect()
    }

    /// Drops what a broker keeps only in memory, and has its slave copy its offsets again.
    pub(crate) fn forget_volatile_state(&mut self, broker: usize) {
        self.nodes[broker].locks = Locks::default();
        self.nodes[broker].offsets.forget_resets();
        for node in &mut self.nodes {
            if node.role == Role::Slave && node.master == broker {
                node.offsets = Offsets::default();
            }
        }
    }

    pub(crate) fn link(&mut self, peer: Peer) -> Option<&mut Link> {
        self.nodes[peer.node].links.get_mut(&peer.link)
    }

    /// Epoch milliseconds, moving with tokio's clock.
    pub(crate) fn now_ms(&self) -> i64 {
        self.started.1 + self.age().as_millis() as i64
    }

    pub(crate) fn age(&self) -> Duration {
        self.started.0.elapsed()
    }

    pub(crate) fn next_number(&mut self) -> u64 {
        self.counter += 1;
        self.counter
    }

    /// Runs a task until the node stops.
    pub(crate) fn spawn(&mut self, node: usize, task: impl Future<Output = ()> + Send + 'static) {
        let tasks = &mut self.nodes[node].tasks;
        while tasks.try_join_next().is_some() {}
        tasks.spawn_on(task, &self.runtime);
    }

    pub(crate) fn schedule(&mut self, wait: Duration, chore: Chore) {
        let number = self.next_number();
        self.agenda.insert((Instant::now() + wait, number), chore);
        self.scheduled.notify_one();
    }
}

impl Node {
    pub(crate) fn is_5x(&self) -> bool {
        self.version >= Version::V5_0_0
    }

    pub(crate) fn route_address(&self) -> String {
        self.advertised.clone().unwrap_or_else(|| self.socket.to_string())
    }

    pub(crate) fn topic_queue(&self, topic: &str, queue_id: u32) -> TopicQueue {
        TopicQueue { topic: topic.into(), broker_name: self.name.clone(), queue_id }
    }

    pub(crate) fn read_queues(&self, topic: &str) -> Vec<TopicQueue> {
        let count = self.topics.get(topic).map_or(0, |config| config.read_queues);
        (0..count).map(|id| self.topic_queue(topic, id)).collect()
    }

    /// The proxy tells nobody, and 5.x tells no broadcasting group.
    pub(crate) fn notify_members(&self, group: &str) {
        let Some(table) = self.membership.group(group) else { return };
        let is_silent = self.role == Role::Proxy || self.is_5x() && table.is_broadcasting();
        if is_silent || !self.read_rules.notices {
            return;
        }
        let notice = Frame::request(&MembersChanged { consumer_group: group.into() }).oneway();
        for &link in table.members.keys() {
            self.write(link, notice.clone());
        }
    }

    pub(crate) fn leave_group(&mut self, link: u64, group: &str) {
        self.membership.leave(link, group);
        self.notify_members(group);
    }

    pub(crate) fn close_all(&mut self) {
        self.links.clear();
        self.membership = Membership::default();
    }

    /// A client loses its replies with any of its connections, even if it has a newer one.
    pub(crate) fn close(&mut self, link: u64) {
        if let Some(link) = self.links.remove(&link).filter(|link| !link.producers.is_empty()) {
            self.reply_links.remove(&link.client_id);
        }
        for group in self.membership.groups_of(link) {
            self.leave_group(link, &group);
        }
    }

    /// Sends a frame as this server, if the connection is still there.
    pub(crate) fn write(&self, link: u64, mut frame: Frame) {
        (frame.language, frame.version) = (Language::JAVA, self.version);
        if self.is_5x() || !frame.is_response() {
            frame.encoding = Encoding::Json;
        }
        if let Some(link) = self.links.get(&link) {
            let _ = link.outbox.send(frame);
        }
    }
}

impl Topic {
    pub(crate) fn new(queues: u32) -> Self {
        let (perm, message_type) = (perm::READ | perm::WRITE, "NORMAL".into());
        Self { read_queues: queues, write_queues: queues, perm, message_type }
    }
}
