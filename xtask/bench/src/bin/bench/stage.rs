//! The servers, and the check of every job against their offsets.

use std::fmt;
use std::path::Path;
use std::process::Command;
use std::time::{Duration, SystemTime};

use anyhow::{Context, Result, ensure};
use bench::load::Flavor;
use bench::{Job, Mode, QUEUES};
use futures_util::{StreamExt, TryStreamExt, stream};
use rktmq_producer::protocol::pop::{RequestMode, SetRequestMode};
use rktmq_producer::{Address, Client, Compression, Credentials, NewTopic, Producer, Start, Tls};
use tempfile::TempDir;
use tokio::runtime::{Handle, Runtime};
use xtask::{ACCESS_KEY, Certificates, Cluster, Options, SECRET_KEY, Server};

use crate::process::{Process, Sample};
use crate::programs::{self, Kind, Program};
use crate::relay;

/// The topic of all jobs. They run one at a time.
pub(crate) const TOPIC: &str = "bench";
const NAMESPACE: &str = "shop";
const WINDOW_BYTES: u64 = 256 << 20;
/// About what a broker stores beside each body.
const RECORD_BYTES: u64 = 200;
/// Brokers acknowledge from their log, and fill queues and indexes behind it.
const CATCH_UP_LIMIT: Duration = Duration::from_secs(60);
/// Asking more often would take CPU time from the brokers while they catch up.
const CATCH_UP_POLL: Duration = Duration::from_millis(15);
const TRACE_TOPIC: &str = "RMQ_SYS_TRACE_TOPIC";
const TRACE_RECORD_END: u8 = 2;
/// Longer than any client holds a full batch of trace records back.
const TRACE_QUIET_TIME: Duration = Duration::from_millis(600);

/// What lies between the clients and the brokers. The default is plain loopback.
#[derive(Clone, Copy, Default, PartialEq)]
pub(crate) struct Network {
    pub(crate) tls: bool,
    /// Requests are signed, and topics and groups are in a namespace.
    pub(crate) acl: bool,
    /// Clients go through the 5.x proxy.
    pub(crate) proxy: bool,
    /// What is added to each round trip.
    pub(crate) round_trip: Option<Duration>,
}

impl fmt::Display for Network {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(if self.tls { "TLS" } else { "plain TCP" })?;
        match self.round_trip {
            Some(added) => write!(f, " with {added:?} added to each round trip"),
            None => Ok(()),
        }
    }
}

/// A job that ends in time, or before it has written too much.
pub(crate) fn window(mode: Mode, size: u32, millis: u64) -> Job {
    let messages = WINDOW_BYTES / (u64::from(size) + RECORD_BYTES);
    Job { size: size as usize, millis, ..Job::new(mode, TOPIC, messages) }
}

/// Dropping it ends the servers and removes what they stored.
pub(crate) struct Stage {
    /// For the clients that are measured.
    pub(crate) name_server: String,
    pub(crate) network: Network,
    client: Client,
    runtime: Runtime,
    servers: Servers,
}

enum Servers {
    Real(Box<Cluster>),
    Sink { _process: Process, home: TempDir },
}

impl Servers {
    fn certificates(&self) -> Option<&Certificates> {
        match self {
            Self::Real(cluster) => cluster.certificates(),
            Self::Sink { .. } => None,
        }
    }
}

impl Stage {
    /// Two real brokers, warmed up for `warm_up` milliseconds with batches and as long without.
    pub(crate) fn cluster(server: Server, network: Network, warm_up: u64) -> Result<Self> {
        let is_plain = !(network.tls || network.acl || network.proxy);
        let kind = if is_plain { Kind::Replay } else { Kind::Rktmq };
        let warmer = Program::build(kind, server, Flavor::Current)?;
        eprintln!("Starting RocketMQ {}", server.version());
        // After the default 200 ms brokers refuse what waits, and we would measure retries.
        let mut options = Options::new(if network.proxy { Server::Proxy } else { server })
            .benchmark()
            .property("waitTimeMillsInSendQueue", 5000)
            .property("traceTopicEnable", true);
        if network.acl {
            options = options.acl();
        }
        if network.tls {
            options = options.tls(xtask::Tls::Enforcing);
        }
        if network.round_trip.is_some() {
            options = options.property("brokerIP1", relay::HOST);
        }
        let cluster = Cluster::start(options)?;
        let stage = Self::new(cluster.name_server(), network, Servers::Real(cluster.into()))?;
        stage.create(&[TOPIC.into()], QUEUES)?;
        stage.start_relays(network)?;
        let mut warmer = stage.start(&warmer)?;
        for mode in [Mode::Unbatched, Mode::Pipelined] {
            stage.measure(&mut warmer, &window(mode, 128, warm_up))?;
        }
        Ok(stage)
    }

    pub(crate) fn sink(network: Network, brokers: usize) -> Result<Self> {
        ensure!(!network.tls, "the sink has no TLS");
        let mut sink = Command::new(programs::load()?);
        sink.arg("sink").arg(format!("--brokers={brokers}"));
        if network.round_trip.is_some() {
            sink.arg(format!("--advertise={}", relay::HOST));
        }
        let _process = Process::start("the sink", &mut sink)?;
        let name_server = _process.line()?.0;
        let servers = Servers::Sink { _process, home: tempfile::tempdir()? };
        let stage = Self::new(name_server, network, servers)?;
        stage.start_relays(network)?;
        Ok(stage)
    }

    fn new(name_server: String, network: Network, servers: Servers) -> Result<Self> {
        // Our own questions go round any relay or proxy.
        let direct = match &servers {
            Servers::Real(cluster) => cluster.admin_name_server(),
            Servers::Sink { .. } => name_server.clone(),
        };
        let mut client = Client::builder(direct)
            .rewrite_addresses(|address| Address::new("127.0.0.1", address.port()))
            .request_timeout(CATCH_UP_LIMIT);
        if let Some(certificates) = servers.certificates() {
            let tls = Tls::builder().ca_pem(std::fs::read(&certificates.ca)?);
            client = client.transport(tls.server_name("localhost").build()?);
        }
        if network.acl {
            client =
                client.credentials(Credentials::new(ACCESS_KEY, SECRET_KEY)).namespace(NAMESPACE);
        }
        let runtime = Runtime::new()?;
        let client = runtime.block_on(client.connect())?;
        Ok(Self { name_server, network, client, runtime, servers })
    }

    fn start_relays(&self, network: Network) -> Result<()> {
        let Some(round_trip) = network.round_trip else { return Ok(()) };
        let route = self.runtime.block_on(self.client.route(TOPIC))?;
        for broker in ["broker-a", "broker-b"] {
            let address = route.master(broker).context("a broker has no master")?;
            relay::start(address.port(), round_trip).context("cannot start a relay")?;
        }
        Ok(())
    }

    pub(crate) fn folder(&self) -> &Path {
        match &self.servers {
            Servers::Real(cluster) => cluster.folder(),
            Servers::Sink { home, .. } => home.path(),
        }
    }

    pub(crate) fn runtime(&self) -> &Handle {
        self.runtime.handle()
    }

    /// A producer in the harness's own process, which goes round any relay.
    pub(crate) fn producer(&self, compression: Compression, batches: bool) -> Result<Producer> {
        let builder = Producer::builder(&self.client, "harness").timeout(CATCH_UP_LIMIT);
        Ok(self.runtime.block_on(builder.compression(compression).batching(batches).build())?)
    }

    pub(crate) fn create(&self, topics: &[String], queues: u32) -> Result<()> {
        let create = |topic| self.client.create_topic(NewTopic::new(topic).queues(queues));
        let all = stream::iter(topics).map(create).buffer_unordered(8);
        Ok(self.runtime.block_on(all.try_for_each(async |_| Ok(())))?)
    }

    pub(crate) fn tell_java_to_pop(&self, group: &str, topic: &str) -> Result<()> {
        let request = SetRequestMode {
            consumer_group: group.into(),
            topic: topic.into(),
            mode: RequestMode::Pop,
        };
        self.runtime.block_on(async {
            let route = self.client.route(topic).await?;
            for broker in ["broker-a", "broker-b"] {
                self.client
                    .call(route.master(broker).context("a broker has no master")?, &request)
                    .await?;
            }
            Ok(())
        })
    }

    pub(crate) fn start(&self, program: &Program) -> Result<Process> {
        let certificates = self.servers.certificates();
        self.spawn(program, program.command(&self.name_server, self.folder(), certificates))
    }

    pub(crate) fn start_consumer(&self, program: &Program) -> Result<Process> {
        let certificates = self.servers.certificates();
        let mut command = program.bare_command(&self.name_server, self.folder(), certificates);
        if let Some(certificates) = certificates {
            command.env("RKTMQ_TLS_CA", &certificates.ca).env("RKTMQ_TLS_SERVER_NAME", "localhost");
        }
        self.spawn(program, command)
    }

    fn spawn(&self, program: &Program, mut command: Command) -> Result<Process> {
        if self.network.acl {
            command.env("RKTMQ_ACCESS_KEY", ACCESS_KEY).env("RKTMQ_SECRET_KEY", SECRET_KEY);
            command.env("RKTMQ_NAMESPACE", NAMESPACE);
        }
        Process::start(&program.name, &mut command)
    }

    pub(crate) fn measure(&self, process: &mut Process, job: &Job) -> Result<Sample> {
        self.audit(job, || process.run(job))
    }

    /// Runs a job, and waits until the queues have grown by all that was acknowledged, so that
    /// the next job finds the brokers at rest. That wait is the sample's `catch_up`.
    pub(crate) fn audit(&self, job: &Job, run: impl FnOnce() -> Result<Sample>) -> Result<Sample> {
        self.check_disk()?;
        let before = self.stored(job)?;
        let mut sample = run()?;
        let (acknowledged, failed) = (sample.outcome.acknowledged(), sample.outcome.failed);
        let mut stored = self.stored(job)? - before;
        while stored < acknowledged && sample.ended.elapsed() < CATCH_UP_LIMIT {
            std::thread::sleep(CATCH_UP_POLL);
            stored = self.stored(job)? - before;
        }
        sample.catch_up = sample.ended.elapsed();
        let account =
            format!("{job}: {acknowledged} acknowledged, {failed} failed, {stored} stored");
        ensure!((1..=stored).contains(&acknowledged), account);
        if failed > 0 || stored != acknowledged {
            eprintln!("warning: {account}");
        }
        Ok(sample)
    }

    /// Runs a job that writes `records` trace records for each message, and counts those that arrive.
    /// Clients drop them under load, and so save work.
    pub(crate) fn count_traces(
        &self,
        records: u64,
        run: impl FnOnce() -> Result<Sample>,
    ) -> Result<Sample> {
        let started = SystemTime::now();
        let mut sample = run()?;
        let topic = Job::new(Mode::Enqueue, TRACE_TOPIC, 0);
        loop {
            let before = self.stored(&topic)?;
            std::thread::sleep(TRACE_QUIET_TIME);
            if self.stored(&topic)? == before {
                break;
            }
        }
        let stored = self.runtime.block_on(async {
            let mut scan = self.client.scan(TRACE_TOPIC).since(Start::At(started)).start().await?;
            let mut stored = 0;
            while let Some(batch) = scan.next().await.transpose()? {
                stored += batch.body.iter().filter(|byte| **byte == TRACE_RECORD_END).count();
            }
            anyhow::Ok(stored)
        })?;
        sample.traced = Some(stored as f64 / (records * sample.outcome.acknowledged()) as f64);
        Ok(sample)
    }

    /// The sum of the offsets of the job's queues.
    pub(crate) fn stored(&self, job: &Job) -> Result<u64> {
        let of_topic = async |topic: String| {
            let mut sum = 0;
            for queue in self.client.read_queues(&topic).await? {
                sum += self.client.offsets(&topic, &queue).await?.end as u64;
            }
            anyhow::Ok(sum)
        };
        let sums = stream::iter(job.topic_names()).map(of_topic).buffer_unordered(32);
        self.runtime.block_on(sums.try_fold(0, async |total, sum| Ok(total + sum)))
    }

    /// Brokers delete messages from 85% of the disk, and refuse writes from 90%.
    fn check_disk(&self) -> Result<()> {
        let disk = nix::sys::statvfs::statvfs(self.folder())?;
        let used = disk.blocks() - disk.blocks_free();
        ensure!(
            used * 100 < (used + disk.blocks_available()) * 84,
            "the disk of {} is nearly full; free some, or set TMPDIR",
            self.folder().display()
        );
        Ok(())
    }
}
