//! The servers, and the check of every job against their offsets.

use std::path::Path;
use std::process::Command;
use std::time::Duration;

use anyhow::{Result, ensure};
use bench::load::Flavor;
use bench::{Job, Mode, QUEUES};
use futures_util::{StreamExt, TryStreamExt, stream};
use rktmq_producer::{Client, NewTopic};
use tempfile::TempDir;
use tokio::runtime::Runtime;
use xtask::{Cluster, Options, Server};

use crate::process::{Process, Sample};
use crate::programs::{self, Kind, Program};

/// The topic of all jobs. They run one at a time.
pub(crate) const TOPIC: &str = "bench";
const WINDOW_BYTES: u64 = 256 << 20;
/// About what a broker stores beside each body.
const RECORD_BYTES: u64 = 200;
/// Brokers acknowledge from their log, and fill queues and indexes behind it.
const CATCH_UP_LIMIT: Duration = Duration::from_secs(60);

/// A job that ends in time, or before it has written too much.
pub(crate) fn window(mode: Mode, size: u32, millis: u64) -> Job {
    let messages = WINDOW_BYTES / (u64::from(size) + RECORD_BYTES);
    Job { size: size as usize, millis, ..Job::new(mode, TOPIC, messages) }
}

/// Dropping it ends the servers and removes what they stored.
pub(crate) struct Stage {
    pub(crate) name_server: String,
    client: Client,
    runtime: Runtime,
    servers: Servers,
}

enum Servers {
    Real(Box<Cluster>),
    Sink { _process: Process, home: TempDir },
}

impl Stage {
    /// Two real brokers, warmed up for `warm_up` milliseconds with batches and as long without.
    pub(crate) fn cluster(server: Server, warm_up: u64) -> Result<Self> {
        let replay = Program::build(Kind::Replay, server, Flavor::Current)?;
        eprintln!("Starting RocketMQ {}", server.version());
        // After the default 200 ms brokers refuse what waits, and we would measure retries.
        let options = Options::new(server).benchmark().property("waitTimeMillsInSendQueue", 5000);
        let cluster = Cluster::start(options)?;
        let stage = Self::new(cluster.name_server(), Servers::Real(cluster.into()))?;
        stage.create(&[TOPIC.into()], QUEUES)?;
        let mut replay = stage.start(&replay)?;
        for mode in [Mode::Unbatched, Mode::Pipelined] {
            stage.measure(&mut replay, &window(mode, 128, warm_up))?;
        }
        Ok(stage)
    }

    pub(crate) fn sink() -> Result<Self> {
        let _process = Process::start("the sink", Command::new(programs::load()?).arg("sink"))?;
        Self::new(_process.line()?.0, Servers::Sink { _process, home: tempfile::tempdir()? })
    }

    fn new(name_server: String, servers: Servers) -> Result<Self> {
        let runtime = Runtime::new()?;
        let client = runtime.block_on(Client::connect(&name_server))?;
        Ok(Self { name_server, client, runtime, servers })
    }

    pub(crate) fn folder(&self) -> &Path {
        match &self.servers {
            Servers::Real(cluster) => cluster.folder(),
            Servers::Sink { home, .. } => home.path(),
        }
    }

    pub(crate) fn create(&self, topics: &[String], queues: u32) -> Result<()> {
        let create = |topic| self.client.create_topic(NewTopic::new(topic).queues(queues));
        let all = stream::iter(topics).map(create).buffer_unordered(8);
        Ok(self.runtime.block_on(all.try_for_each(async |_| Ok(())))?)
    }

    pub(crate) fn start(&self, program: &Program) -> Result<Process> {
        Process::start(&program.name, &mut program.command(&self.name_server, self.folder()))
    }

    pub(crate) fn measure(&self, process: &mut Process, job: &Job) -> Result<Sample> {
        self.audit(job, || process.run(job))
    }

    /// Runs a job, and waits until the queues have grown by all that was acknowledged, so that
    /// the next job finds the brokers at rest.
    pub(crate) fn audit(&self, job: &Job, run: impl FnOnce() -> Result<Sample>) -> Result<Sample> {
        self.check_disk()?;
        let before = self.stored(job)?;
        let sample = run()?;
        let (acknowledged, failed) = (sample.outcome.acknowledged(), sample.outcome.failed);
        let mut stored = self.stored(job)? - before;
        while stored < acknowledged && sample.ended.elapsed() < CATCH_UP_LIMIT {
            std::thread::sleep(Duration::from_millis(50));
            stored = self.stored(job)? - before;
        }
        let account =
            format!("{job}: {acknowledged} acknowledged, {failed} failed, {stored} stored");
        ensure!((1..=stored).contains(&acknowledged), account);
        if failed > 0 || stored != acknowledged {
            eprintln!("warning: {account}");
        }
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
