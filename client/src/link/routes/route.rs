//! A topic's route, ready for use.

use std::collections::{BTreeMap, BTreeSet};

use rktmq_protocol::Queue;
use rktmq_protocol::route::{TopicRoute, perm};
use rktmq_remoting::Address;

use crate::error::{Error, ErrorKind};
use crate::link::settings::Settings;

/// A topic's brokers and queues, at one moment.
#[derive(Clone, Debug)]
pub struct Route {
    /// With the namespace.
    topic: String,
    pub(crate) name_server: Address,
    data: TopicRoute,
    write_queues: Vec<Queue>,
    /// By broker name and id, rewritten for dialling.
    pub(crate) addresses: BTreeMap<String, BTreeMap<i64, Address>>,
    pub(super) borrowed: bool,
    pub(super) absent: BTreeSet<String>,
}

impl Route {
    pub(crate) fn new(
        settings: &Settings,
        topic: &str,
        name_server: Address,
        mut data: TopicRoute,
    ) -> Result<Self, Error> {
        // Name servers list these in any order.
        data.queues.sort_by(|a, b| a.broker_name.cmp(&b.broker_name));
        data.brokers.sort_by(|a, b| a.broker_name.cmp(&b.broker_name));
        let mut addresses: BTreeMap<String, BTreeMap<i64, Address>> = BTreeMap::new();
        for broker in &data.brokers {
            settings.namespace.note_cluster(&broker.cluster);
            let replicas = addresses.entry(broker.broker_name.clone()).or_default();
            for (&id, advertised) in &broker.addresses {
                match settings.broker_address(advertised) {
                    Ok(address) => drop(replicas.insert(id, address)),
                    Err(error) => tracing::warn!(topic, %error, "a broker's address is unusable"),
                }
            }
        }
        let write_queues =
            data.write_queues().map_err(|error| Error::broken(&name_server, error))?;
        let (topic, borrowed, absent) = (topic.into(), false, BTreeSet::new());
        Ok(Self { topic, name_server, data, write_queues, addresses, borrowed, absent })
    }

    /// The queues to send to, in the order that decides where a key goes.
    pub fn write_queues(&self) -> &[Queue] {
        &self.write_queues
    }

    /// The queues to read from, by broker name and id.
    pub fn read_queues(&self) -> Result<Vec<Queue>, Error> {
        self.data.read_queues().map_err(|error| Error::broken(&self.name_server, error))
    }

    /// Every queue that may hold messages, whatever its permission.
    pub(crate) fn all_queues(&self) -> Result<Vec<Queue>, Error> {
        let mut data = self.data.clone();
        for queues in &mut data.queues {
            queues.perm |= perm::READ;
            queues.read_queues = queues.read_queues.max(queues.write_queues);
        }
        data.read_queues().map_err(|error| Error::broken(&self.name_server, error))
    }

    /// The address to dial for that broker's master.
    pub fn master(&self, broker: &str) -> Option<&Address> {
        self.addresses.get(broker)?.get(&0)
    }

    /// The addresses to dial for all masters.
    pub fn masters(&self) -> impl Iterator<Item = &Address> {
        self.addresses.values().filter_map(|replicas| replicas.get(&0))
    }

    /// The id and the address of that broker's master and of each slave. The master's id is 0.
    pub fn replicas(&self, broker: &str) -> impl Iterator<Item = (i64, &Address)> + use<'_> {
        self.addresses.get(broker).into_iter().flatten().map(|(&id, address)| (id, address))
    }

    /// The route in the name servers' own form.
    pub fn data(&self) -> &TopicRoute {
        &self.data
    }

    /// Whether some of the brokers do not have the topic yet, and will create it when they get its
    /// first message.
    pub fn is_borrowed(&self) -> bool {
        self.borrowed
    }

    /// Whether name servers list no master for this broker at the moment. A sender's route keeps
    /// such a broker for a while, at its last address, so that no order key moves. A consumer's
    /// route keeps a broker of which they list no replica.
    pub fn is_absent(&self, broker: &str) -> bool {
        self.absent.contains(broker)
    }

    /// Says why nothing can be sent on this route, if so.
    #[doc(hidden)]
    pub fn check_writable(&self) -> Result<(), Error> {
        if self.write_queues.iter().any(|queue| self.master(&queue.broker).is_some()) {
            return Ok(());
        }
        let mut queues = self.data.queues.iter();
        let is_writable = queues.any(|data| data.perm & perm::WRITE != 0 && data.write_queues > 0);
        let (kind, problem) = if is_writable {
            let remedy = "start the masters, or check their namesrvAddr";
            (ErrorKind::NoMaster, format!("no master with a usable address; {remedy}"))
        } else {
            let remedy = "give the topic and its brokers write permission (perm 6)";
            (ErrorKind::TopicReadOnly, format!("no writable queue; {remedy}"))
        };
        let Self { topic, name_server, .. } = self;
        Err(Error::new(
            kind,
            format!("for topic {topic}, name server {name_server} lists {problem}"),
        ))
    }

    /// Whether the two differ in nothing but the name server that gave them.
    pub(super) fn is_same(&self, other: &Self) -> bool {
        (&self.data, &self.addresses, self.borrowed, &self.absent)
            == (&other.data, &other.addresses, other.borrowed, &other.absent)
    }
}
