//! How a test chooses a cluster's settings and starts it.

use std::time::Duration;
use std::{fmt, io};

use rktmq_protocol::Version;

use super::cluster::Cluster;
use crate::state::Settings;

/// Settings for a [`Cluster`]. The default is one name server and two 5.x masters on loopback.
#[derive(Clone, Default)]
#[must_use]
pub struct Builder(Settings);

impl Cluster {
    /// Starts one name server and two 5.x masters on loopback, with auto-creation on.
    pub async fn start() -> io::Result<Self> {
        Self::builder().start().await
    }

    /// Returns a builder for a cluster that differs from the default.
    pub fn builder() -> Builder {
        Builder::default()
    }
}

impl Builder {
    /// The number of name servers.
    pub fn name_servers(self, name_servers: usize) -> Self {
        Self(Settings { name_servers, ..self.0 })
    }

    /// The number of masters, named `broker-a`, `broker-b` and so on.
    pub fn brokers(self, brokers: usize) -> Self {
        Self(Settings { brokers, ..self.0 })
    }

    /// Gives each master a slave, which refuses writes. On 5.x it also refuses pulls, until
    /// [`Broker::set_slave_reads`](crate::Broker::set_slave_reads).
    pub fn slaves(self) -> Self {
        Self(Settings { slaves: true, ..self.0 })
    }

    /// Puts a 5.x proxy in front, and makes [`Cluster::name_server`] its address.
    ///
    /// The proxy checks each send against the topic's [type](Cluster::create_typed_topic), so
    /// topics must exist first. It drops a commit or a rollback unless it has just relayed a check
    /// for that transaction. It keeps its own list of a consumer group's members, and never tells
    /// them of a change.
    pub fn proxy(self) -> Self {
        Self(Settings { proxy: true, ..self.0 })
    }

    /// The release that the servers act as, such as [`Version::V4_9_8`].
    pub fn version(self, version: Version) -> Self {
        Self(Settings { version, ..self.0 })
    }

    /// Uses pipes in place of sockets, so the client needs [`Cluster::transport`]. On a
    /// current-thread runtime with paused time, the cluster then behaves the same in every run.
    pub fn in_memory(self) -> Self {
        Self(Settings { in_memory: true, ..self.0 })
    }

    /// The port of the first address in [`Cluster::name_server`]. The system picks all others.
    pub fn port(self, port: u16) -> Self {
        Self(Settings { port, ..self.0 })
    }

    /// Whether a broker creates a topic at the first message that it gets for it; on by default.
    /// The other brokers do not learn of the topic.
    pub fn auto_create(self, auto_create: bool) -> Self {
        Self(Settings { auto_create, ..self.0 })
    }

    /// Whether a broker creates a consumer group when it first hears of it; on by default.
    /// Otherwise pulls are refused until [`Group::create`](crate::Group::create).
    pub fn auto_create_groups(self, auto_create_groups: bool) -> Self {
        Self(Settings { auto_create_groups, ..self.0 })
    }

    /// Whether brokers apply SQL92 filters or refuse them; on by default. A real broker needs
    /// `enablePropertyFilter=true`.
    pub fn sql_filters(self, sql_filters: bool) -> Self {
        Self(Settings { sql_filters, ..self.0 })
    }

    /// Whether 5.x brokers let timer messages be recalled; off by default, as on real ones.
    pub fn recall(self, recall: bool) -> Self {
        Self(Settings { recall, ..self.0 })
    }

    /// Starts with this topic on every master, with `queues` queues on each.
    pub fn topic(mut self, topic: &str, queues: u32) -> Self {
        self.0.topics.push((topic.into(), queues));
        self
    }

    /// Adds an account. Once there is an account, brokers and the proxy verify the signature of
    /// every request.
    pub fn account(mut self, access_key: &str, secret_key: &str) -> Self {
        self.0.accounts.insert(access_key.into(), secret_key.into());
        self
    }

    /// How long a connection may send nothing before it is closed; 120 s by default.
    pub fn idle_timeout(self, idle_timeout: Duration) -> Self {
        Self(Settings { idle_timeout, ..self.0 })
    }

    /// How often a half message is checked before it is discarded; 15 by default.
    pub fn max_checks(self, max_checks: u32) -> Self {
        Self(Settings { max_checks, ..self.0 })
    }

    /// Checks half messages of 6 s and older at this interval. By default they are checked only
    /// when you call [`Cluster::check_transactions`].
    pub fn check_interval(self, interval: Duration) -> Self {
        Self(Settings { check_interval: Some(interval), ..self.0 })
    }

    /// Keeps only about `bytes` of the newest messages, counting delayed and half ones, and records
    /// no [requests](crate::Server::requests). Use it for a cluster that runs for a long time.
    pub fn retention(self, bytes: usize) -> Self {
        Self(Settings { retention: Some(bytes), ..self.0 })
    }

    /// Starts the servers on the current runtime. Fails if a port cannot be bound, or if there is
    /// no name server.
    pub async fn start(self) -> io::Result<Cluster> {
        if self.0.name_servers == 0 {
            let problem = "a cluster needs a name server";
            return Err(io::Error::new(io::ErrorKind::InvalidInput, problem));
        }
        Cluster::launch(self.0)
    }
}

/// Leaves out the accounts.
impl fmt::Debug for Builder {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Builder")
            .field("name_servers", &self.0.name_servers)
            .field("brokers", &self.0.brokers)
            .field("version", &self.0.version)
            .finish_non_exhaustive()
    }
}
