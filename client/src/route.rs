//! A topic's route, ready for use.

use std::collections::BTreeMap;
use std::panic::{AssertUnwindSafe, catch_unwind};

use rktmq_protocol::Queue;
use rktmq_protocol::route::{TopicRoute, perm};
use rktmq_remoting::Address;

use crate::client::Shared;
use crate::{Error, ErrorKind, lock};

/// Where a topic lives, at one moment.
#[derive(Debug)]
pub struct Route {
    /// With the namespace.
    wire_topic: String,
    pub(crate) name_server: Address,
    data: TopicRoute,
    write_queues: Vec<Queue>,
    /// By broker name and id, rewritten for dialling.
    pub(crate) addresses: BTreeMap<String, BTreeMap<i64, Address>>,
    pub(crate) borrowed: bool,
}

impl Route {
    pub(crate) fn new(
        shared: &Shared,
        topic: &str,
        name_server: Address,
        mut data: TopicRoute,
        borrowed: bool,
    ) -> Result<Self, Error> {
        // Name servers list these in any order.
        data.queues.sort_by(|a, b| a.broker_name.cmp(&b.broker_name));
        data.brokers.sort_by(|a, b| a.broker_name.cmp(&b.broker_name));
        let clusters = data.brokers.iter().map(|broker| broker.cluster.clone());
        lock(&shared.settings.namespace.clusters).extend(clusters);
        let addresses = data.brokers.iter().map(|broker| {
            let dialable = broker.addresses.iter().filter_map(|(&id, advertised)| {
                let address = shared.broker_address(advertised);
                address.inspect_err(|error| tracing::warn!(topic, %error)).ok().map(|to| (id, to))
            });
            (broker.broker_name.clone(), dialable.collect())
        });
        Ok(Self {
            wire_topic: shared.settings.namespace.wrap(topic).into_owned(),
            write_queues: data
                .write_queues()
                .map_err(|error| Error::broken(&name_server, error))?,
            addresses: addresses.collect(),
            name_server,
            data,
            borrowed,
        })
    }

    /// The queues to send to, in the order that decides where a key goes.
    pub fn write_queues(&self) -> &[Queue] {
        &self.write_queues
    }

    /// The address to dial for that broker's master.
    pub fn master(&self, broker: &str) -> Option<&Address> {
        self.addresses.get(broker)?.get(&0)
    }

    /// The route as name servers describe it.
    pub fn data(&self) -> &TopicRoute {
        &self.data
    }

    /// Whether some of the brokers have yet to create the topic, at its first message.
    pub fn is_borrowed(&self) -> bool {
        self.borrowed
    }

    /// Says why nothing can be sent on this route, if so.
    pub fn check_writable(&self) -> Result<(), Error> {
        if self.write_queues.iter().any(|queue| self.master(&queue.broker).is_some()) {
            return Ok(());
        }
        let mut queues = self.data.queues.iter();
        let (kind, problem) = if queues
            .any(|data| data.perm & perm::WRITE != 0 && data.write_queues > 0)
        {
            (
                ErrorKind::NoMaster,
                "no master with a usable address; start the masters, or check their namesrvAddr",
            )
        } else {
            (
                ErrorKind::TopicReadOnly,
                "no writable queue; give the topic and its brokers write permission (perm 6)",
            )
        };
        let Self { wire_topic, name_server, .. } = self;
        Err(Error::new(
            kind,
            format!("for topic {wire_topic}, name server {name_server} lists {problem}"),
        ))
    }
}

impl Shared {
    pub(crate) fn broker_address(&self, advertised: &str) -> Result<Address, Error> {
        let address: Address = advertised.parse()?;
        // This runs on the client's and the producers' tasks, which must outlive the user's panic.
        catch_unwind(AssertUnwindSafe(|| (self.settings.rewrite)(&address))).map_err(|_| {
            Error::new(ErrorKind::Invalid, format!("the address rewriter panicked on {address}"))
        })
    }
}
