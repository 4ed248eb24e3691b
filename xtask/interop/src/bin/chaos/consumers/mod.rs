//! The consumers' run: three member processes are restarted, killed and frozen under load, and a
//! broker is restarted. rktmq's members go through it first, and then Java's.

pub(crate) mod audit;
pub(crate) mod delivery;
pub(crate) mod load;
pub(crate) mod member;
pub(crate) mod process;

use std::collections::BTreeMap;
use std::process::Command;
use std::thread::sleep;
use std::time::{Duration, Instant};

use anyhow::Result;
use clap::{Args, ValueEnum};
use xtask::{Cluster, Deployment, Node, Options, Scratch};

use self::audit::Marks;
use self::delivery::{Deliveries, epoch_micros};
use self::load::Load;
use self::member::HANDLER_MILLIS;
use self::process::Member;
use crate::figure::Figure;

pub(crate) const DEPLOYMENTS: [Deployment; 3] = [Deployment::V4, Deployment::V5, Deployment::Proxy];

const MEMBERS: usize = 3;
/// With 240 keys, 1,200 messages a second.
const KEY_INTERVAL: Duration = Duration::from_millis(200);
/// The time between two steps of the schedule.
const STEP: Duration = Duration::from_secs(4);
/// Longer than a dead member's locks last, with a rebalance of Java's on top.
const CATCH_UP_LIMIT: Duration = Duration::from_secs(150);

#[derive(Args)]
pub(crate) struct Settings {
    /// Whose consumers to run; only rktmq's figures have limits
    #[arg(long, value_delimiter = ',', default_value = "rktmq,java")]
    clients: Vec<Kind>,
    /// How long a member stays frozen. It stops trusting its locks after 30 s, and brokers drop
    /// it after 120 s
    #[arg(long, value_name = "SECONDS", default_value_t = 35, value_parser = clap::value_parser!(u64).range(1..=300))]
    freeze: u64,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, ValueEnum)]
enum Kind {
    Rktmq,
    Java,
}

/// Prints the figures, and returns whether rktmq's met their limits.
pub(crate) fn run(deployment: Deployment, settings: &Settings) -> Result<bool> {
    let mut cluster = Cluster::start(Options::new(deployment))?;
    let mut all_met = true;
    let mut repeats: BTreeMap<(Kind, bool), usize> = BTreeMap::new();
    for &kind in &settings.clients {
        let name = if kind == Kind::Rktmq { "rktmq" } else { "java" };
        let topic = format!("chaos-{name}");
        let mut run = Run::new(&mut cluster, kind, &topic)?;
        let load = Load::start(run.cluster, &topic, KEY_INTERVAL)?;
        let marks = run.follow_schedule(&load, Duration::from_secs(settings.freeze))?;
        let sent = load.stop()?;
        run.catch_up(&sent.counts);
        for member in run.members {
            member.stop()?;
        }

        let pause_limit = Duration::from_secs(if deployment == Deployment::Proxy { 5 } else { 1 });
        let rate = audit::rate(&sent);
        println!("  Consumers of {name}\n      {rate}");
        all_met &= rate.is_met();
        for ordered in [false, true] {
            println!("    {}", if ordered { "In order:" } else { "Unordered:" });
            let deliveries = run.deliveries.of_group(ordered);
            repeats.insert((kind, ordered), audit::repeats_from_faults(&deliveries, marks));
            for figure in audit::figures(&sent, &deliveries, ordered, marks, pause_limit) {
                let figure = if kind == Kind::Rktmq { figure } else { figure.without_limit() };
                println!("      {figure}");
                all_met &= figure.is_met();
            }
        }
    }
    for (ordered, name) in [(false, "unordered"), (true, "in order")] {
        if let Some(&ours) = repeats.get(&(Kind::Rktmq, ordered))
            && let Some(&javas) = repeats.get(&(Kind::Java, ordered))
        {
            let figure = Figure::at_most(name, ours, javas);
            println!("  Our duplicates from the faults, against Java's\n      {figure}");
            all_met &= figure.is_met();
        }
    }
    Ok(all_met)
}

struct Run<'a> {
    cluster: &'a mut Cluster,
    kind: Kind,
    topic: &'a str,
    members: Vec<Member>,
    deliveries: Deliveries,
    /// For the files of Java's members.
    home: Scratch,
}

impl<'a> Run<'a> {
    fn new(cluster: &'a mut Cluster, kind: Kind, topic: &'a str) -> Result<Self> {
        let (members, deliveries) = (Vec::new(), Deliveries::default());
        Ok(Self { cluster, kind, topic, members, deliveries, home: Scratch::new()? })
    }

    /// Members are replaced oldest first, so each of the three is restarted once.
    fn follow_schedule(&mut self, load: &Load, freeze: Duration) -> Result<Marks> {
        self.start_member()?;
        self.catch_up(&load.counts());
        sleep(STEP);

        let planned_from = epoch_micros();
        for _ in 1..MEMBERS {
            self.start_member()?;
            sleep(STEP);
        }
        for _ in 0..MEMBERS {
            self.members.remove(0).stop()?;
            sleep(STEP);
            self.start_member()?;
            sleep(STEP);
        }
        // What the planned restarts delay or repeat must not be put down to the faults.
        self.catch_up(&load.counts());

        let faults_from = epoch_micros();
        self.members.remove(0).kill();
        sleep(STEP);
        self.start_member()?;
        sleep(STEP);

        self.members[0].set_frozen(true)?;
        sleep(freeze);
        self.members[0].set_frozen(false)?;
        sleep(STEP);

        let killed = Instant::now();
        self.cluster.kill(Node::Broker(0))?;
        self.cluster.restart(Node::Broker(0))?;
        eprintln!("The broker took {:.0?} to restart", killed.elapsed());
        sleep(2 * STEP);
        Ok(Marks { planned_from, faults_from })
    }

    fn start_member(&mut self) -> Result<()> {
        let name_server = self.cluster.name_server();
        let mut command = match self.kind {
            Kind::Rktmq => {
                let mut command = Command::new(std::env::current_exe()?);
                command.env("NAMESRV_ADDR", name_server).args(["--member", self.topic]);
                command
            }
            Kind::Java => {
                let java = self.cluster.java().name_server(name_server);
                let mut command = java.command(self.home.path(), "ChaosMember")?;
                command.args([self.topic, &HANDLER_MILLIS.to_string()]);
                command
            }
        };
        let on_remark = |line: String| eprintln!("a member said: {line}");
        self.members.push(Member::start(&mut command, self.deliveries.clone(), on_remark)?);
        Ok(())
    }

    /// Waits until both groups have had these messages. The audit reports any that never come.
    fn catch_up(&self, counts: &[u32]) {
        let began = Instant::now();
        let is_behind = |ordered| audit::missing(counts, &self.deliveries.of_group(ordered)) > 0;
        while (is_behind(false) || is_behind(true)) && began.elapsed() < CATCH_UP_LIMIT {
            sleep(Duration::from_secs(1));
        }
    }
}
