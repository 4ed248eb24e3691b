//! The servers that may know a group, and the questions that go to all of them.

use std::collections::BTreeSet;

use rktmq_protocol::consumer::{
    Connections, GetAllGroups, GetConnections, GetProgress, GroupConfig, Progress,
};
use rktmq_protocol::heartbeat::{ConsumeType, MessageModel};
use rktmq_protocol::route::BrokerData;
use rktmq_protocol::{Frame, Queue, Request, ResponseCode, Version};
use rktmq_remoting::Address;

use crate::admin::listing::Listing;
use crate::admin::read::Reader;
use crate::error::{Error, ErrorKind};
use crate::link::{Capabilities, Link, Replica};

/// A master, or a proxy.
#[derive(Clone)]
pub(crate) struct Server {
    pub(crate) name: String,
    address: Result<Address, Error>,
}

impl Server {
    /// Every master of every cluster, or else the proxies.
    pub(super) async fn all(link: &Link) -> Result<Vec<Self>, Error> {
        if !link.capabilities().await?.shows_brokers() {
            let proxies = link.name_servers.current().await?.into_iter();
            return Ok(proxies.map(|at| Self { name: at.to_string(), address: Ok(at) }).collect());
        }
        let brokers = link.name_servers.cluster_info().await?.brokers;
        Ok(brokers.values().map(|broker| Self::new(link, broker)).collect())
    }

    pub(super) fn new(link: &Link, broker: &BrokerData) -> Self {
        Self { name: broker.broker_name.clone(), address: link.master_of(broker) }
    }

    /// The master of a queue.
    pub(super) async fn of(link: &Link, topic: &str, queue: &Queue) -> Result<Self, Error> {
        Ok(Self {
            name: queue.broker.to_string(),
            address: Ok(link.master(topic, queue).await?.address),
        })
    }

    /// The response, whatever its code. `request` has the user's names.
    pub(super) async fn ask(
        &self,
        link: &Link,
        request: &(impl Request + Clone),
    ) -> Result<Frame, Error> {
        link.request(&self.address()?, Frame::request(&link.renamed(request)), link.deadline())
            .await
    }

    pub(super) fn address(&self) -> Result<Address, Error> {
        self.address.clone()
    }

    pub(super) fn replica(&self) -> Result<Replica, Error> {
        Ok(Replica { broker: self.name.as_str().into(), is_slave: false, address: self.address()? })
    }

    /// `request` has the user's names.
    pub(super) async fn call<R: Request + Clone>(
        &self,
        link: &Link,
        request: &R,
    ) -> Result<R::Response, Error> {
        let answer = link.call(&self.address()?, &link.renamed(request)).await;
        answer.map_err(|error| error.context(format_args!("cannot ask {}", self.name)))
    }

    /// Its release, which every answer shows. The question is one that the account may ask.
    pub(super) async fn version(&self, link: &Link, group: &str) -> Result<Version, Error> {
        let request = GetConnections { consumer_group: group.into(), broker_name: None };
        Ok(self.ask(link, &request).await?.version)
    }

    /// A group without members has an empty list.
    pub(super) async fn connections(&self, link: &Link, group: &str) -> Result<Connections, Error> {
        let request = GetConnections { consumer_group: group.into(), broker_name: None };
        match self.call(link, &request).await {
            Err(error) if error.code() == Some(ResponseCode::CONSUMER_NOT_ONLINE) => {
                Ok(Connections::default())
            }
            answer => answer,
        }
    }
}

/// What one broker allows a group.
pub(crate) struct GroupRules {
    pub(crate) broker: String,
    /// `None` if the broker does not have the group.
    pub(crate) config: Option<GroupConfig>,
    /// The topics that an operator has forbidden the group to read.
    pub(crate) forbidden: Vec<String>,
}

/// One look at a group.
pub(crate) struct Servers<'a> {
    pub(crate) link: &'a Link,
    pub(crate) group: &'a str,
    pub(crate) capabilities: Capabilities,
    all: Vec<Server>,
    /// What each server that answered says of the group's members.
    pub(crate) connections: Listing<(Server, Connections)>,
}

impl<'a> Servers<'a> {
    pub(super) async fn find(link: &'a Link, group: &'a str) -> Result<Self, Error> {
        link.namespace().group(group)?;
        let all = Server::all(link).await?;
        let ask =
            async |server: &Server| Ok((server.clone(), server.connections(link, group).await?));
        let connections = Listing::gather(all.iter().map(ask).collect()).await;
        if connections.items.is_empty() {
            connections.clone().complete()?;
        }
        Ok(Self { link, group, capabilities: link.capabilities().await?, all, connections })
    }

    /// The same group, a moment later.
    pub(crate) async fn again(&self) -> Result<Self, Error> {
        Self::find(self.link, self.group).await
    }

    /// The lists of the servers to which members are connected.
    pub(crate) fn online(&self) -> impl Iterator<Item = &Connections> {
        self.connections.items.iter().map(|(_, list)| list).filter(|list| !list.members.is_empty())
    }

    pub(crate) fn is_broadcasting(&self) -> bool {
        self.online().any(|list| list.message_model == MessageModel::Broadcasting)
    }

    /// Whether the last member that was heard from is one of rktmq's or of gRPC's that pops. Java's do
    /// not say.
    pub(crate) fn pops(&self) -> bool {
        self.online().any(|list| list.consume_type == ConsumeType::Pop)
    }

    /// For work on the offsets that brokers store.
    pub(super) fn refuse_broadcasting(&self) -> Result<(), Error> {
        if self.is_broadcasting() {
            let group = self.group;
            let text =
                format!("group {group} is broadcasting, so each member keeps its own offsets");
            return Err(Error::new(ErrorKind::Unsupported, text));
        }
        Ok(())
    }

    /// Whether name servers list a broker of this name.
    pub(crate) fn lists(&self, broker: &str) -> bool {
        self.all.iter().any(|server| server.name == broker)
    }

    /// Whether every server has said which members are connected to it.
    pub(crate) fn knows_all_members(&self) -> bool {
        self.connections.errors.is_empty()
    }

    /// What each broker allows the group. The proxy does not tell, and an account may lack the right
    /// to ask.
    pub(crate) async fn rules(&self) -> Listing<GroupRules> {
        let namespace = self.link.namespace();
        let wire_name = namespace.wrap(self.group);
        let ask = async |server: &Server| {
            let table = server.call(self.link, &GetAllGroups {}).await?;
            Ok(GroupRules {
                broker: server.name.clone(),
                config: table.groups.get(&*wire_name).cloned(),
                forbidden: table
                    .forbidden_topics(&wire_name)
                    .map(|it| namespace.bare(it))
                    .collect(),
            })
        };
        Listing::gather(self.all.iter().map(ask).collect()).await
    }

    /// Brokers answer most questions about a misspelt group as they would for an idle one.
    pub(super) async fn check_group_exists(&self) -> Result<(), Error> {
        let is_nowhere = |all: Vec<GroupRules>| all.iter().all(|rules| rules.config.is_none());
        if self.online().next().is_none() && self.rules().await.complete().is_ok_and(is_nowhere) {
            let text = format!("no broker has a group {}; check its name", self.group);
            return Err(Error::new(ErrorKind::GroupNotFound, text));
        }
        Ok(())
    }

    /// What each broker has stored for the group.
    pub(super) async fn progress(&self) -> Listing<Progress> {
        let request = GetProgress { consumer_group: self.group.into(), topic: None };
        let questions = self.all.iter().map(|server| server.call(self.link, &request));
        Listing::gather(questions.collect()).await
    }

    /// The topics to which members subscribe, or in which the group has an offset.
    pub(super) async fn topics(&self) -> Result<Listing<String>, Error> {
        let mut listing: Listing<String> = Listing::default();
        let mut names: BTreeSet<String> =
            self.online().flat_map(|list| list.subscriptions.keys()).cloned().collect();
        if self.capabilities.shows_brokers() {
            for progress in listing.absorb(self.progress().await) {
                names.extend(progress.queues.into_keys().map(|queue| queue.topic));
            }
        } else if names.is_empty() {
            let text = "the 5.x proxy cannot list the topics of a group without members; name one";
            return Err(Error::new(ErrorKind::Unsupported, text));
        }
        listing.items = names.iter().map(|name| self.link.namespace().bare(name)).collect();
        Ok(listing)
    }
}

/// A group's offset in a queue, if it has one.
pub(super) async fn stored_offset(
    link: &Link,
    group: &str,
    topic: &str,
    queue: &Queue,
) -> Result<Option<i64>, Error> {
    let remote = link.queue(Reader(link).replica(topic, queue).await?, group, topic, queue.id);
    match remote.stored_offset().await? {
        // A 4.9 slave may say 0 for none. A consumer then only repeats, but a report would be false.
        Some(0) if remote.at.is_slave => Err(remote.slave_may_not_know()),
        offset => Ok(offset),
    }
}
