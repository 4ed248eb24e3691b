//! The cluster that a test runs on: a fresh testkit, or real servers that all tests share.

use std::collections::BTreeMap;
use std::fmt::Debug;
use std::sync::{Arc, OnceLock};

use anyhow::{Context, Result, anyhow, bail, ensure};
use rktmq_consumer::{Consumer, ConsumerBuilder, Filter};
use rktmq_producer::protocol::consumer::GetProgress;
use rktmq_producer::{
    Client, ClientBuilder, Credentials, Message, MessageType, NewTopic, Producer,
};
use rktmq_producer::{ProducerBuilder, StoredMessage, Tcp, Tls, TlsBuilder, Transport};
use rktmq_testkit::Version;
use rktmq_testkit::protocol::name::TRACE_TOPIC;
use xtask::interop::Target;
use xtask::java::{Java, Received};
use xtask::{ACCESS_KEY, Certificates, Deployment, Options, SECRET_KEY, Server};

use super::{PATIENCE, Tap, pipeline, until};

/// The pinned releases, which the testkit acts as.
const V4_9_7: Version = Version(407);
const V5_5_1: Version = Version(515);

/// How the servers are set. Each real cluster takes seconds to start, so there are few.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Profile {
    /// Two masters with `Options::for_tests`: the cluster that xtask started.
    Open,
    /// One master with ACL, trace and no auto-creation. Real servers also demand mutual TLS.
    Locked,
    /// One master without auto-creation, recall or trace. A real one also demands TLS, waits for
    /// a missing slave, and takes no timers and no bodies over 64 KiB.
    Strict,
}

pub(crate) struct Site {
    /// The generation: 4.9.2 counts as `V4` here, and DLedger as `V5`.
    pub(crate) server: Server,
    pub(crate) deployment: Deployment,
    /// What clients connect to: the proxy, if there is one.
    pub(crate) name_server: String,
    /// The name server itself.
    pub(crate) admin_name_server: String,
    /// A client of the name server itself.
    pub(crate) admin: Client,
    /// Shows what the clients from [`client_builder`](Self::client_builder) wrote.
    pub(crate) tap: Tap,
    profile: Profile,
    backend: Backend,
}

enum Backend {
    Testkit(rktmq_testkit::Cluster),
    Real(Box<Java>, Option<&'static Certificates>),
}

impl Site {
    /// The queues that each broker has of a [`topic`](Self::topic).
    pub(crate) const QUEUES: u32 = 4;

    pub(crate) async fn testkit(deployment: Deployment, profile: Profile) -> Result<Self> {
        let builder = rktmq_testkit::Cluster::builder();
        let builder = match deployment.server() {
            Server::V4 => builder.version(V4_9_7),
            Server::V5 => builder.version(V5_5_1),
            Server::Proxy => builder.version(V5_5_1).proxy(),
        };
        let builder = match profile {
            Profile::Open => builder.recall(true),
            Profile::Locked => builder
                .brokers(1)
                .auto_create(false)
                .topic(TRACE_TOPIC, 1)
                .account(ACCESS_KEY, SECRET_KEY),
            Profile::Strict => builder.brokers(1).auto_create(false),
        };
        let cluster = builder.start().await?;
        let target = Target {
            deployment,
            name_server: cluster.name_server().into(),
            admin_name_server: cluster.name_servers()[0].address().to_string(),
        };
        Self::new(target, profile, Backend::Testkit(cluster)).await
    }

    pub(crate) async fn real(deployment: Deployment, profile: Profile) -> Result<Self> {
        static OWN: [OnceLock<Result<xtask::Cluster>>; 3] = [const { OnceLock::new() }; _];
        let target = Target::from_env()?;
        let running = target.deployment;
        ensure!(running == deployment, "this test is for {deployment}, not {running}");
        let options = Options::new(deployment).brokers(1).property("autoCreateTopicEnable", false);
        let options = match profile {
            Profile::Open => {
                let backend = Backend::Real(target.java().into(), None);
                return Self::new(target, profile, backend).await;
            }
            Profile::Locked => options.acl().tls(xtask::Tls::Mutual).for_tests(),
            Profile::Strict => options
                .tls(xtask::Tls::Enforcing)
                .property("brokerRole", "SYNC_MASTER")
                .property("totalReplicas", 2)
                .property("inSyncReplicas", 2)
                .property("slaveTimeout", 50)
                .property("timerWheelEnable", false)
                .property("maxMessageSize", 64 << 10),
        };
        let cluster = OWN[profile as usize].get_or_init(|| xtask::Cluster::start(options));
        let cluster = cluster.as_ref().map_err(|error| anyhow!("{error:#}"))?;
        let (name_server, admin_name_server) = (cluster.name_server(), cluster.admin_name_server());
        let backend = Backend::Real(cluster.java().into(), cluster.certificates());
        Self::new(Target { deployment, name_server, admin_name_server }, profile, backend).await
    }

    async fn new(target: Target, profile: Profile, backend: Backend) -> Result<Self> {
        let Target { deployment, name_server, admin_name_server } = target;
        let server = deployment.server();
        let transport = || -> Result<Arc<dyn Transport>> {
            Ok(match backend {
                Backend::Real(_, Some(files)) => Arc::new(trusting(files)?.build()?),
                _ => Arc::new(Tcp),
            })
        };
        let admin = configure(&admin_name_server, profile, Tap::new(transport()?));
        let (admin, tap) = (admin.connect().await?, Tap::new(transport()?));
        Ok(Self {
            server,
            deployment,
            name_server,
            admin_name_server,
            admin,
            tap,
            profile,
            backend,
        })
    }

    /// A client's settings, with what this cluster demands and patient time limits.
    pub(crate) fn client_builder(&self) -> ClientBuilder {
        configure(&self.name_server, self.profile, self.tap.clone())
    }

    pub(crate) async fn client(&self) -> Result<Client> {
        Ok(self.client_builder().connect().await?)
    }

    /// A producer's settings, in a new group. It is too patient to make duplicates.
    pub(crate) fn producer_on(&self, client: &Client) -> ProducerBuilder {
        let builder = Producer::builder(client, self.name("group"));
        builder.timeout(PATIENCE).attempt_timeout(PATIENCE)
    }

    /// A producer on a new client.
    pub(crate) async fn producer(&self) -> Result<Producer> {
        Ok(self.producer_on(&self.client().await?).build().await?)
    }

    /// The largest body that brokers take by default. Before 4.9.4 their limit of 4 MiB covers
    /// the whole stored record.
    pub(crate) fn max_body_bytes(&self) -> usize {
        match self.deployment {
            Deployment::V492 | Deployment::V452 => Message::MAX_BODY_BYTES - 1024,
            _ => Message::MAX_BODY_BYTES,
        }
    }

    /// Whether a producer batches on its own here. It does not for brokers before 4.9.0.
    pub(crate) fn gets_automatic_batches(&self) -> bool {
        self.deployment != Deployment::V452
    }

    /// A name that no other test uses.
    pub(crate) fn name(&self, prefix: &str) -> String {
        format!("{prefix}-{:012x}", fastrand::u64(..1 << 48))
    }

    /// A new topic for plain messages, on every master.
    pub(crate) async fn topic(&self) -> Result<String> {
        self.typed_topic(MessageType::Normal).await
    }

    pub(crate) async fn typed_topic(&self, kind: MessageType) -> Result<String> {
        let name = self.name("topic");
        let topic = NewTopic::new(&name).queues(Self::QUEUES).message_type(kind);
        self.admin.create_topic(topic).await?;
        Ok(name)
    }

    /// Waits until a topic has `count` messages, and fails if it has more. They are sorted by
    /// broker, queue and offset. On real servers the reader is the official Java client.
    pub(crate) async fn read(&self, topic: &str, count: usize) -> Result<Vec<Received>> {
        let messages = self.read_at_least(topic, count).await?;
        ensure!(messages.len() == count, "{topic} has {} messages, not {count}", messages.len());
        Ok(messages)
    }

    pub(crate) async fn read_at_least(&self, topic: &str, count: usize) -> Result<Vec<Received>> {
        let Backend::Testkit(cluster) = &self.backend else {
            let topic = topic.to_owned();
            return self.ask_java(move |java| java.read(&topic, count)).await;
        };
        let stored = async || {
            let of = |broker: rktmq_testkit::Broker| {
                broker.messages(topic).into_iter().map(move |m| received(broker.name(), m))
            };
            Ok(cluster.brokers().into_iter().flat_map(of).collect::<Vec<Received>>())
        };
        let mut messages = until("messages", stored, |found| found.len() >= count).await?;
        messages.sort_by_key(|message| (message.broker.clone(), message.queue, message.offset));
        Ok(messages)
    }

    /// A consumer's settings, on a new client, for the whole of one topic.
    pub(crate) async fn consumer(&self, group: &str, topic: &str) -> Result<ConsumerBuilder> {
        Ok(Consumer::builder(&self.client().await?, group).subscribe(topic, Filter::all()))
    }

    /// Sends these bodies to a topic's queues in turn.
    pub(crate) async fn send(&self, topic: &str, bodies: &[String]) -> Result<()> {
        let (producer, queues) = (self.producer().await?, self.admin.read_queues(topic).await?);
        let places = bodies.iter().zip(queues.into_iter().cycle());
        let messages = places.map(|(body, queue)| Message::new(topic, body.clone()).queue(queue));
        pipeline(&producer, messages).await.map(drop)
    }

    /// The offsets that the masters hold for a group, by broker and queue; 0 where there is none.
    pub(crate) async fn stored_offsets(&self, group: &str, topic: &str) -> Result<Vec<i64>> {
        let request = GetProgress { consumer_group: group.into(), topic: Some(topic.into()) };
        let (route, mut queues) = (self.admin.fetch_route(topic).await?, BTreeMap::new());
        for broker in &route.data().brokers {
            let master = route.master(&broker.broker_name).context("a broker has no master")?;
            queues.extend(self.admin.call(master, &request).await?.queues);
        }
        Ok(queues.values().map(|queue| queue.consumer_offset).collect())
    }

    /// Waits until a group has `count` dead letters, and returns their bodies, sorted.
    pub(crate) async fn dead_letters(&self, group: &str, count: usize) -> Result<Vec<String>> {
        let letters = self.read(&format!("%DLQ%{group}"), count).await?.into_iter();
        let mut bodies: Vec<String> =
            letters.map(|letter| String::from_utf8(letter.body)).collect::<Result<_, _>>()?;
        bodies.sort();
        Ok(bodies)
    }

    /// Uses the official Java client, which is on the name server itself, off this thread.
    pub(crate) async fn java<T: Send + 'static>(
        &self,
        call: impl FnOnce(Java) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let Backend::Real(java, _) = &self.backend else {
            bail!("Java needs real servers: declare this test with real_only!");
        };
        let java = Java::clone(java);
        tokio::task::spawn_blocking(move || call(java)).await?
    }

    /// As [`java`](Self::java), for a call that may be repeated: `mqadmin` has fixed time
    /// limits, which a busy machine can exceed.
    pub(crate) async fn ask_java<T: Debug + Send + 'static>(
        &self,
        call: impl FnOnce(Java) -> Result<T> + Clone + Send + 'static,
    ) -> Result<T> {
        until("Java's answer", async || self.java(call.clone()).await, |_| true).await
    }

    /// Runs `mqadmin` with these words.
    pub(crate) async fn mqadmin(&self, line: String) -> Result<String> {
        self.ask_java(move |java| java.admin(&line.split(' ').collect::<Vec<&str>>())).await
    }

    /// The files of a cluster that demands TLS.
    pub(crate) fn certificates(&self) -> Result<&Certificates> {
        match self.backend {
            Backend::Real(_, Some(files)) => Ok(files),
            _ => bail!("this cluster has no TLS"),
        }
    }

    /// The testkit, unless the servers are real.
    pub(crate) fn kit(&self) -> Option<&rktmq_testkit::Cluster> {
        match &self.backend {
            Backend::Testkit(cluster) => Some(cluster),
            Backend::Real(..) => None,
        }
    }
}

fn configure(name_server: &str, profile: Profile, tap: Tap) -> ClientBuilder {
    let builder = Client::builder(name_server).transport(tap);
    let builder = builder.connect_timeout(PATIENCE).request_timeout(PATIENCE);
    match profile {
        Profile::Locked => builder.credentials(Credentials::new(ACCESS_KEY, SECRET_KEY)),
        _ => builder,
    }
}

/// TLS settings that a cluster with these certificates accepts.
fn trusting(files: &Certificates) -> Result<TlsBuilder> {
    let read = |path| std::fs::read(path).context("cannot read a certificate");
    let tls = Tls::builder().ca_pem(read(&files.ca)?).server_name("localhost");
    Ok(tls.identity_pem(read(&files.client_cert)?, read(&files.client_key)?))
}

fn received(broker: String, message: StoredMessage) -> Received {
    let properties = message.properties();
    Received {
        topic: message.topic.to_string(),
        body: message.body.to_vec(),
        tag: properties.tag().map(Into::into),
        keys: properties.keys().map(Into::into).collect(),
        properties: properties.iter().map(|(name, value)| (name.into(), value.into())).collect(),
        id: message.id().into(),
        offset_id: message.offset_id().to_string(),
        broker,
        queue: message.queue_id as u32,
        offset: message.queue_offset as u64,
        flag: message.flag,
        sys_flag: message.sys_flag,
        born_millis: message.born_timestamp as u64,
        store_millis: message.store_timestamp as u64,
    }
}
