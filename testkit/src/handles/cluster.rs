//! The cluster as a whole.

use std::{fmt, io};

use rktmq_protocol::consumer::TopicQueue;
use rktmq_protocol::{Message, StoredMessage};
use rktmq_remoting::Transport;
use tokio::task::JoinHandle;

use super::group::Group;
use super::queue_log::QueueLog;
use super::server::{Broker, NameServer, Server};
use crate::handlers::{DISCARD_TOPIC, HALF_TOPIC, LEVEL_TOPIC, TIMER_TOPIC, unpark};
use crate::state::{Role, Settings, Shared, Topic, as_consumed};

/// The queues on each master of a topic that [`Cluster::put`] creates.
const DEFAULT_QUEUES: u32 = 4;

/// Name servers and brokers, which run until this is dropped.
pub struct Cluster {
    shared: Shared,
    name_server: String,
    agenda: JoinHandle<()>,
}

impl Cluster {
    pub(crate) fn launch(settings: Settings) -> io::Result<Self> {
        let entry = if settings.proxy { Role::Proxy } else { Role::NameServer };
        let shared = Shared::new(settings);
        let agenda = tokio::spawn(shared.clone().run_agenda());
        let mut cluster = Self { shared, name_server: String::new(), agenda };
        cluster.all().iter().try_for_each(|server| cluster.shared.listen(server.node))?;
        for name_server in cluster.servers(Role::NameServer) {
            cluster.shared.lock().register_all_with(name_server.node);
        }
        let addresses = cluster.servers(entry).into_iter().map(|s| s.address().to_string());
        cluster.name_server = addresses.collect::<Vec<_>>().join(";");
        Ok(cluster)
    }

    /// What a client connects to: the name servers' addresses joined by `;`, or the proxy's.
    pub fn name_server(&self) -> &str {
        &self.name_server
    }

    /// The transport through which a client reaches the servers. For a cluster
    /// [in memory](crate::Builder::in_memory), it is the only way to reach them, and it refuses
    /// every other address. For any other cluster it is plain TCP.
    pub fn transport(&self) -> impl Transport + Clone + use<> {
        self.shared.clone()
    }

    /// The name servers, in the order of [`name_server`](Self::name_server).
    pub fn name_servers(&self) -> Vec<NameServer> {
        self.servers(Role::NameServer).into_iter().map(NameServer).collect()
    }

    /// The masters, from `broker-a` on.
    pub fn brokers(&self) -> Vec<Broker> {
        self.servers(Role::Master).into_iter().map(Broker).collect()
    }

    /// One master; 0 is `broker-a`.
    ///
    /// # Panics
    /// If there is no such master.
    pub fn broker(&self, index: usize) -> Broker {
        self.brokers().swap_remove(index)
    }

    /// The [slaves](crate::Builder::slaves), in the order of their masters.
    pub fn slaves(&self) -> Vec<Broker> {
        self.servers(Role::Slave).into_iter().map(Broker).collect()
    }

    /// The [proxy](crate::Builder::proxy), if there is one. The requests that it forwards are
    /// recorded on the proxy, and the proxy's faults apply to them, not the brokers' faults.
    pub fn proxy(&self) -> Option<Server> {
        self.servers(Role::Proxy).pop()
    }

    /// Creates a topic with `queues` queues on every master, or replaces its settings.
    pub fn create_topic(&self, topic: &str, queues: u32) {
        self.create_typed_topic(topic, queues, "NORMAL");
    }

    /// Creates a topic as `create_topic` does, with a message type that the proxy enforces:
    /// `NORMAL`, `FIFO`, `DELAY`, `TRANSACTION` or `MIXED`.
    pub fn create_typed_topic(&self, topic: &str, queues: u32, message_type: &str) {
        let config = Topic { message_type: message_type.into(), ..Topic::new(queues) };
        let mut world = self.shared.lock();
        for master in world.with_role(Role::Master) {
            world.put_topic(master, topic, config.clone());
        }
    }

    /// Stores a message as if a producer had sent it, and returns the record. Messages without a
    /// queue or an order key take the queues in turn. A topic that no master has is created.
    ///
    /// # Panics
    /// If a broker would refuse the message.
    pub fn put(&self, message: Message) -> StoredMessage {
        let topic = message.topic();
        if self.shared.lock().read_queues(topic).is_empty() {
            self.create_topic(topic, DEFAULT_QUEUES);
        }
        let mut world = self.shared.lock();
        let mut queues = world.read_queues(topic);
        let queue = if let Some(chosen) = message.chosen_queue() {
            TopicQueue::new(topic, chosen)
        } else if let Some(key) = message.ordered_by() {
            queues.swap_remove(key.index(queues.len()))
        } else {
            let end = |q: &TopicQueue| world.log.bounds(world.master_of(q), topic, q.queue_id).1;
            let stored: i64 = queues.iter().map(end).sum();
            queues.swap_remove(stored as usize % queues.len())
        };
        world.put(&queue, message)
    }

    /// A topic's queues, by broker and number.
    pub fn queues(&self, topic: &str) -> Vec<QueueLog> {
        let world = self.shared.lock();
        let handle = |name: TopicQueue| QueueLog {
            shared: self.shared.clone(),
            master: world.master_of(&name),
            name,
        };
        world.read_queues(topic).into_iter().map(handle).collect()
    }

    /// A consumer group, which need not exist yet.
    pub fn group(&self, name: &str) -> Group {
        Group { shared: self.shared.clone(), name: name.into() }
    }

    /// What a consumer of the topic could read now, decompressed, in the order it was stored.
    /// Delayed messages appear when they are due, and a transactional message appears once for each
    /// commit.
    pub fn messages(&self, topic: &str) -> Vec<StoredMessage> {
        let world = self.shared.lock();
        world.log.since(0).filter(|record| record.message.topic == topic).map(as_consumed).collect()
    }

    /// Follows the messages of all topics, from the oldest that is still stored.
    pub fn follow(&self) -> Arrivals {
        Arrivals { shared: self.shared.clone(), offset: 0 }
    }

    /// Makes the running brokers check each undecided half message now, whatever its age, and
    /// returns how many checks went out. The answers come later.
    ///
    /// A check goes to a connection whose heartbeats named the group. It changes the half message's
    /// offsets, and counts towards [the limit](crate::Builder::max_checks) even if nobody can be
    /// asked.
    pub fn check_transactions(&self) -> usize {
        self.shared.lock().check_transactions(0)
    }

    /// The half messages that are still to be checked, under their real topics.
    pub fn half_messages(&self) -> Vec<StoredMessage> {
        let world = self.shared.lock();
        let records = world.undecided.iter().filter_map(|&offset| world.log.since(offset).next());
        records.map(|record| unpark(&as_consumed(record))).collect()
    }

    /// The half messages that were given up after their last check, under their real topics.
    pub fn discarded_messages(&self) -> Vec<StoredMessage> {
        self.messages(DISCARD_TOPIC).iter().map(unpark).collect()
    }

    /// How many batch members were acknowledged with more properties than a record can hold.
    /// Each would have damaged a real broker's commit log; here it only loses its properties.
    pub fn damaged_records(&self) -> usize {
        self.shared.lock().damaged_records
    }

    fn all(&self) -> Vec<Server> {
        let nodes = 0..self.shared.lock().nodes.len();
        nodes.map(|node| Server { shared: self.shared.clone(), node }).collect()
    }

    fn servers(&self, role: Role) -> Vec<Server> {
        let nodes = self.shared.lock().with_role(role).into_iter();
        nodes.map(|node| Server { shared: self.shared.clone(), node }).collect()
    }
}

impl Drop for Cluster {
    fn drop(&mut self) {
        self.agenda.abort();
        for server in self.all() {
            server.stop();
            // A script may hold a handle, which would keep the cluster's memory for good.
            server.clear_faults();
        }
    }
}

impl fmt::Debug for Cluster {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Cluster").field(&self.all()).finish()
    }
}

/// Messages as consumers would get them; see [`Cluster::follow`].
pub struct Arrivals {
    shared: Shared,
    offset: i64,
}

impl Arrivals {
    /// Waits for the next message, and gives it with its broker's name. Skips what
    /// [retention](crate::Builder::retention) has dropped meanwhile. Cancel safe.
    pub async fn next(&mut self) -> (String, StoredMessage) {
        let internal = [HALF_TOPIC, DISCARD_TOPIC, LEVEL_TOPIC, TIMER_TOPIC];
        let next = self.shared.until(|world| {
            let record = world.log.since(self.offset).find(|record| {
                self.offset = record.message.commit_log_offset + 1;
                !internal.contains(&&*record.message.topic)
            })?;
            Some((world.nodes[record.master].name.clone(), as_consumed(record)))
        });
        next.await
    }
}

impl fmt::Debug for Arrivals {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Arrivals").field("offset", &self.offset).finish_non_exhaustive()
    }
}
