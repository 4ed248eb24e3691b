//! Joining and leaving groups. Brokers learn of both only from heartbeats and unregistering.

use std::fmt;
use std::sync::Arc;

use futures_util::future::join_all;
use futures_util::stream::{FuturesUnordered, StreamExt};
use rktmq_protocol::header::UnregisterClient;
use rktmq_protocol::heartbeat::{ConsumerData, Subscription};
use rktmq_protocol::{Frame, Version, name};
use rktmq_remoting::Address;
use tokio::time::timeout;

use crate::client::{Shared, parse};
use crate::name_servers::GRACE;
use crate::tables::{Group, Role};
use crate::{Check, Client, Error, ErrorKind, lock};

/// A place in the client's heartbeats. Dropping it leaves the group.
pub struct Registration {
    client: Client,
    /// `None` once it has left.
    group: Option<Group>,
    /// It was the group's last, so brokers were told.
    told_brokers: bool,
}

impl Client {
    /// Joins a producer group. Producers do this themselves.
    pub fn register_producer(&self, group: &str) -> Result<Registration, Error> {
        self.register(Group::Producer(group.into()), Role::Producer)
    }

    /// Joins a producer group, and hands its transaction checks to `on_check`. That runs on a
    /// connection's task, so it must only queue them.
    pub fn register_transaction_producer(
        &self,
        group: &str,
        on_check: impl Fn(Check) + Send + Sync + 'static,
    ) -> Result<Registration, Error> {
        self.register(Group::Producer(group.into()), Role::TransactionProducer(Arc::new(on_check)))
    }

    /// Joins a consumer group on all brokers of its topics, slaves included. For building a
    /// consumer: in a clustering group, the other members leave some queues to this one.
    pub fn register_consumer(&self, consumer: ConsumerData) -> Result<Registration, Error> {
        self.register(Group::Consumer(consumer.group.clone()), Role::Consumer(consumer))
    }

    fn register(&self, group: Group, role: Role) -> Result<Registration, Error> {
        self.shared.check_open()?;
        let (Group::Producer(name) | Group::Consumer(name)) = &group;
        name::check_group(name)?;
        name::check_group(&self.shared.settings.namespace.wrap(name))?;
        lock(&self.shared.tables).join(&group, role)?;
        self.shared.wake.notify_one();
        Ok(Registration { client: self.clone(), group: Some(group), told_brokers: false })
    }

    /// Sends a broker a heartbeat now, and returns its release. Some group must be registered.
    pub async fn heartbeat(&self, broker: &Address) -> Result<Version, Error> {
        self.shared.heartbeat(broker).await
    }

    /// A broker's release, if it has accepted a heartbeat on the current connection.
    pub fn broker_version(&self, broker: &Address) -> Option<Version> {
        self.shared.pool.registered(broker)
    }

    /// Makes sure that the masters of a topic can reach this client. One that is slow or down
    /// is not waited for, as long as another knows the client.
    pub async fn introduce(&self, topic: &str) -> Result<(), Error> {
        self.greet_masters(topic, false).await
    }

    async fn greet_masters(&self, topic: &str, again: bool) -> Result<(), Error> {
        let route = self.route(topic).await?;
        let mut masters: Vec<&Address> =
            route.addresses.values().filter_map(|broker| broker.get(&0)).collect();
        if !again && masters.iter().any(|master| self.broker_version(master).is_some()) {
            let unanswering = &lock(&self.shared.tables).unanswering;
            masters.retain(|master| {
                !unanswering.contains(master) || self.broker_version(master).is_some()
            });
        }
        let greet = async |master: &Address| match self.broker_version(master) {
            Some(version) if !again => Ok(version),
            _ => self.heartbeat(master).await,
        };
        let mut greetings: FuturesUnordered<_> = masters.into_iter().map(greet).collect();
        let mut result = route.check_writable();
        while let Some(greeted) = greetings.next().await {
            result = greeted.map(drop);
            if result.is_ok() {
                let _ = timeout(GRACE, greetings.count()).await;
                break;
            }
        }
        result
    }
}

impl Registration {
    /// Tells a topic's masters of this group now, and keeps them told although nothing is sent,
    /// also after a failure here.
    pub async fn announce(&self, topic: &str) -> Result<(), Error> {
        name::check_topic(topic)?;
        self.group.iter().for_each(|group| lock(&self.client.shared.tables).pin(group, topic));
        self.client.greet_masters(topic, true).await
    }

    /// Replaces a consumer's subscriptions.
    pub fn set_subscriptions(&self, subscriptions: Vec<Subscription>) {
        let shared = &self.client.shared;
        if let Some(group) = &self.group {
            lock(&shared.tables).set_consumer(group, |data| data.subscriptions = subscriptions);
            shared.wake.notify_one();
        }
    }

    /// Leaves the group, and waits until brokers know.
    pub async fn unregister(mut self) {
        if let Some(told) = self.leave() {
            told.await;
        }
    }

    fn leave(&mut self) -> Option<impl Future<Output = ()> + Send + use<>> {
        let shared = &self.client.shared;
        let group = self.group.take().filter(|group| lock(&shared.tables).leave(group))?;
        self.told_brokers = true;
        Some(shared.unregister(&group))
    }
}

impl Drop for Registration {
    fn drop(&mut self) {
        if self.leave().is_some() || self.told_brokers {
            self.client.shared.restore_replies();
        }
    }
}

impl fmt::Debug for Registration {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Registration").field(&self.group).finish()
    }
}

impl Shared {
    /// `None` when both tables are empty.
    pub(crate) fn heartbeat_frame(&self) -> Option<Frame> {
        let tables = lock(&self.tables);
        tables.concerns(true).then(|| Frame::request(&tables.heartbeat(&self.settings.id)))
    }

    pub(crate) async fn heartbeat(&self, broker: &Address) -> Result<Version, Error> {
        self.check_open()?;
        let empty = || Error::new(ErrorKind::Invalid, "a heartbeat needs a registered group");
        let response = self.call(broker, self.heartbeat_frame().ok_or_else(empty)?).await?;
        parse(broker, &response).map(|()| response.version)
    }

    /// Queues the requests at once. A broker without a connection has forgotten the group already.
    pub(crate) fn unregister(&self, group: &Group) -> impl Future<Output = ()> + Send + use<> {
        // Slaves too: a heartbeat for a consumer also names the producer groups.
        let knowing = self.routes.brokers().into_keys().filter(|to| self.pool.is_open(to));
        let frame = self.unregister_frame(group);
        let told = join_all(knowing.map(|to| self.send(&to, frame.clone(), self.deadline())));
        async move { drop(told.await) }
    }

    pub(crate) fn unregister_frame(&self, group: &Group) -> Frame {
        let (producer_group, consumer_group) = match group.clone() {
            Group::Producer(name) => (Some(name), None),
            Group::Consumer(name) => (None, Some(name)),
        };
        let client_id = self.settings.id.clone();
        Frame::request(&UnregisterClient { client_id, producer_group, consumer_group })
    }

    /// A broker forgets where a client's replies go when any one of its producer groups leaves,
    /// or any one of its connections closes.
    pub(crate) fn restore_replies(&self) {
        let mut tables = lock(&self.tables);
        tables.reply_doubts += 1;
        tables.revision += 1;
        self.wake.notify_one();
    }
}
