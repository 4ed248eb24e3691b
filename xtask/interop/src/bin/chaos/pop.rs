//! The run of the groups that pop: rktmq's and Java's read one topic side by side, each with more
//! members than it has queues, while members come and go, are slow, are killed and frozen, and a
//! broker is restarted.

use std::collections::HashSet;
use std::ops::Range;
use std::process::Command;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::thread::sleep;
use std::time::{Duration, Instant};

use anyhow::Result;
use rktmq_consumer::{BoxError, Client, Consumer, Envelope, Filter};
use rktmq_producer::Message;
use tokio::task::spawn_blocking;
use xtask::{Cluster, Deployment, Node, Options, Scratch};

use crate::consumers::audit::missing;
use crate::consumers::delivery::{Deliveries, Delivery, epoch_micros};
use crate::consumers::load::Load;
use crate::consumers::member::{self, CONCURRENCY, HANDLER_MILLIS};
use crate::consumers::process::Member;
use crate::figure::Figure;

pub(crate) const DEPLOYMENTS: [Deployment; 1] = [Deployment::V5];

const TOPIC: &str = "popped";
/// The topic has one queue on each of two brokers.
const MEMBERS: usize = 3;
/// With 240 keys, 600 messages a second.
const KEY_INTERVAL: Duration = Duration::from_millis(400);
/// `ChaosMember.java` has the same.
const INVISIBLE_FOR: Duration = Duration::from_secs(10);
const STEP: Duration = Duration::from_secs(3);
const CATCH_UP_LIMIT: Duration = Duration::from_secs(90);
/// The handlers' milliseconds where the members' shares are measured. Together they are slower than
/// the load, so that each takes what it can.
const QUICK: u64 = 80;
const SLOW: u64 = 800;

/// rktmq's member. It closes when standard input ends.
#[tokio::main]
pub(crate) async fn be_member(millis: u64) -> Result<()> {
    let builder = Consumer::builder(&Client::from_env().await?, format!("{TOPIC}-rktmq"));
    let builder = builder.subscribe(TOPIC, Filter::all()).pop().invisible_for(INVISIBLE_FOR);
    let consumer = builder.build().await?;
    println!("ready");
    let handle = async move |message: Envelope| -> Result<(), BoxError> {
        if let Some(until) = message.text()?.strip_prefix("sick ") {
            println!("sick");
            let left = until.parse::<i64>()? - epoch_micros() / 1000;
            tokio::time::sleep(Duration::from_millis(left.max(0) as u64)).await;
            return Ok(());
        }
        tokio::time::sleep(Duration::from_millis(millis - HANDLER_MILLIS)).await;
        member::handle(message, false).await
    };
    let closing = async {
        spawn_blocking(|| std::io::read_to_string(std::io::stdin())).await??;
        anyhow::Ok(consumer.close().await?)
    };
    tokio::join!(consumer.run(CONCURRENCY, handle), closing).1
}

/// Prints the figures, and returns whether rktmq's met their limits.
pub(crate) fn run(deployment: Deployment) -> Result<bool> {
    let cluster =
        Cluster::start(Options::new(deployment).property("defaultMessageRequestMode", "POP"))?;
    let load = Load::start_on(&cluster, TOPIC, 1, KEY_INTERVAL)?;
    let mut run = Run { cluster, load, groups: Default::default(), home: Scratch::new()? };
    let planned = run.restart_members()?;
    run.outlast_leases()?;
    let shares = run.measure_shares()?;
    let faults_from = epoch_micros();
    run.break_things()?;

    let Run { cluster: _cluster, load, groups, .. } = run;
    let counts = load.stop()?.counts;
    catch_up(&groups, &counts);
    let mut all_met = true;
    for ((name, group), share) in ["rktmq", "java"].into_iter().zip(&groups).zip(shares) {
        println!("  Members of {name} that pop");
        let deliveries = group.deliveries();
        let mut seen: HashSet<(u32, u32)> = HashSet::new();
        let repeats: Vec<&Delivery> =
            deliveries.iter().filter(|it| !seen.insert((it.key, it.number))).collect();
        let early_repeats = repeats.iter().filter(|it| it.handled_micros < faults_from).count();
        for figure in [
            Figure::shown("delivered", seen.len()),
            Figure::zero("lost", missing(&counts, &deliveries)),
            Figure::zero("duplicates before the faults", early_repeats),
            Figure::under(
                "longest pause in joins and closes",
                longest_pause(&deliveries, &planned),
                Duration::from_secs(1),
            ),
            Figure::between(
                "runs of a handler of three leases",
                group.long_runs.load(Relaxed),
                1..=1,
            ),
            Figure::between("percent for a ten times slower member", share, 6..=13),
            Figure::shown("duplicates from the faults", repeats.len() - early_repeats),
        ] {
            let figure = if name == "rktmq" { figure } else { figure.without_limit() };
            println!("    {figure}");
            all_met &= figure.is_met();
        }
    }
    Ok(all_met)
}

/// The longest time in which a group handled nothing.
fn longest_pause(deliveries: &[Delivery], times: &Range<i64>) -> Option<Duration> {
    let pairs = deliveries.windows(2).filter(|pair| times.contains(&pair[1].handled_micros));
    let longest = pairs.map(|pair| pair[1].handled_micros - pair[0].handled_micros).max();
    longest.map(|micros| Duration::from_micros(micros as u64))
}

#[derive(Default)]
struct Group {
    /// Oldest first.
    members: Vec<Member>,
    /// Those of each member that has ever joined.
    deliveries: Vec<Deliveries>,
    long_runs: Arc<AtomicU64>,
}

impl Group {
    fn deliveries(&self) -> Vec<Delivery> {
        let mut all: Vec<Delivery> =
            self.deliveries.iter().flat_map(|it| it.of_group(false)).collect();
        all.sort_by_key(|delivery| delivery.handled_micros);
        all
    }

    fn start(&mut self, command: &mut Command) -> Result<()> {
        let (deliveries, long_runs) = (Deliveries::default(), self.long_runs.clone());
        let on_remark = move |line: String| match &*line {
            "sick" => drop(long_runs.fetch_add(1, Relaxed)),
            _ => eprintln!("a member said: {line}"),
        };
        self.members.push(Member::start(command, deliveries.clone(), on_remark)?);
        self.deliveries.push(deliveries);
        Ok(())
    }
}

struct Run {
    cluster: Cluster,
    load: Load,
    /// rktmq's, and Java's.
    groups: [Group; 2],
    /// For the files of Java's members.
    home: Scratch,
}

impl Run {
    /// Returns when that was.
    fn restart_members(&mut self) -> Result<Range<i64>> {
        self.start_members(HANDLER_MILLIS)?;
        catch_up(&self.groups, &self.load.counts());
        let began = epoch_micros();
        for _ in 1..MEMBERS {
            self.start_members(HANDLER_MILLIS)?;
        }
        for _ in 0..MEMBERS {
            self.stop_members()?;
            sleep(STEP);
            self.start_members(HANDLER_MILLIS)?;
        }
        Ok(began..epoch_micros())
    }

    fn outlast_leases(&self) -> Result<()> {
        let until = epoch_micros() / 1000 + 3 * INVISIBLE_FOR.as_millis() as i64;
        self.load.send(Message::new(TOPIC, format!("sick {until}")))?;
        sleep(3 * INVISIBLE_FOR + 2 * STEP);
        Ok(())
    }

    /// The slow member's share of each group's work, in percent.
    fn measure_shares(&mut self) -> Result<[u64; 2]> {
        self.start_members(QUICK)?;
        self.start_members(SLOW)?;
        for _ in 0..MEMBERS {
            self.stop_members()?;
        }
        sleep(STEP);
        let began = epoch_micros();
        sleep(4 * STEP);
        let shares = self.groups.each_ref().map(|group| {
            let count = |all: &Deliveries| {
                all.of_group(false).iter().filter(|it| it.handled_micros >= began).count()
            };
            let counts: Vec<usize> = group.deliveries.iter().rev().take(2).map(count).collect();
            (100 * counts[0] / (counts[0] + counts[1]).max(1)) as u64
        });
        for _ in 0..MEMBERS {
            self.start_members(HANDLER_MILLIS)?;
        }
        self.stop_members()?;
        self.stop_members()?;
        catch_up(&self.groups, &self.load.counts());
        Ok(shares)
    }

    fn break_things(&mut self) -> Result<()> {
        for group in &mut self.groups {
            group.members.remove(0).kill();
        }
        self.start_members(HANDLER_MILLIS)?;
        for is_frozen in [true, false] {
            for group in &mut self.groups {
                group.members[0].set_frozen(is_frozen)?;
            }
            sleep(if is_frozen { 2 * INVISIBLE_FOR } else { STEP });
        }
        self.cluster.kill(Node::Broker(0))?;
        self.cluster.restart(Node::Broker(0))?;
        sleep(3 * STEP);
        Ok(())
    }

    /// One more in each group, whose handlers take so long.
    fn start_members(&mut self, millis: u64) -> Result<()> {
        let (name_server, millis) = (self.cluster.name_server(), millis.to_string());
        let mut java = self
            .cluster
            .java()
            .name_server(&name_server)
            .command(self.home.path(), "ChaosMember")?;
        self.groups[1].start(java.args([TOPIC, &millis, "pop"]))?;
        let mut ours = Command::new(std::env::current_exe()?);
        self.groups[0].start(ours.env("NAMESRV_ADDR", name_server).args(["--popper", &millis]))
    }

    /// The oldest of each group.
    fn stop_members(&mut self) -> Result<()> {
        self.groups.iter_mut().try_for_each(|group| group.members.remove(0).stop())
    }
}

/// Waits until the groups have had these messages. The report counts any that never come.
fn catch_up(groups: &[Group], counts: &[u32]) {
    let began = Instant::now();
    while groups.iter().any(|it| missing(counts, &it.deliveries()) > 0)
        && began.elapsed() < CATCH_UP_LIMIT
    {
        sleep(Duration::from_secs(1));
    }
}
