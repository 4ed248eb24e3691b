//! The workers' run: two ordered groups read one topic side by side, rktmq's by key and Java's with
//! its orderly listener, while handlers hang, members come and go, and a master dies.

mod alarms;
pub(crate) mod member;
mod report;

use std::process::Command;
use std::thread::sleep;
use std::time::{Duration, Instant};

use anyhow::Result;
use rktmq_producer::{Message, Queue};
use xtask::{Cluster, Deployment, Node, Options, Scratch};

use self::alarms::Alarms;
use self::report::Case;
use crate::consumers::audit::{missing, out_of_order};
use crate::consumers::delivery::{Deliveries, epoch_micros};
use crate::consumers::load::Load;
use crate::consumers::member::HANDLER_MILLIS;
use crate::consumers::process::Member;
use crate::figure::Figure;

pub(crate) const DEPLOYMENTS: [Deployment; 2] = [Deployment::V4, Deployment::V5];

const TOPIC: &str = "workers";
/// With 240 keys, 120 messages a second.
const KEY_INTERVAL: Duration = Duration::from_secs(2);
/// Longer than a dead member's locks last, with a rebalance of Java's on top.
const CATCH_UP_LIMIT: Duration = Duration::from_secs(150);
/// A look of `doctor`'s that began in an outage has ended after this time.
const ALARMS_END: Duration = Duration::from_secs(8);

/// The longest waits: without a hand-over, with one that takes the whole drain timeout, and after a kill.
const PROMPT: Duration = Duration::from_secs(2);
const DRAIN: Duration = Duration::from_secs(12);
const EVICTION: Duration = Duration::from_secs(15);

const STUCK: &[&str] = &["oldest_unfinished_seconds", "stuck_offset"];
const UNREAD: &[&str] = &["queue_without_owner", "another member holds its lock"];
const DEAD: &str = "broker-b";

/// Prints the figures, and returns whether rktmq's met their limits.
pub(crate) fn run(deployment: Deployment) -> Result<bool> {
    let cluster = Cluster::start(Options::new(deployment))?;
    let load = Load::start(&cluster, TOPIC, KEY_INTERVAL)?;
    let mut run = Run {
        cluster,
        load,
        ours: Group::default(),
        javas: Group::default(),
        alarms: Alarms::default(),
        cases: Vec::new(),
        home: Scratch::new()?,
    };
    run.start_members()?;
    run.start_members()?;
    let doctor = run.alarms.add_doctor(run.cluster.name_server(), TOPIC, member::group(TOPIC))?;
    run.follow_schedule()?;
    drop(doctor);

    let Run { cluster: _cluster, load, ours, javas, alarms, cases, .. } = run;
    let counts = load.stop()?.counts;
    catch_up([&ours, &javas], &counts);
    let (ours, javas) = (ours.deliveries.of_group(true), javas.deliveries.of_group(true));
    println!("  Workers");
    let mut all_met = true;
    for case in &cases {
        all_met &= case.print(&ours, &javas, &alarms);
    }
    for figure in [
        Figure::zero("lost", missing(&counts, &ours)),
        Figure::zero("first deliveries out of order", out_of_order(&ours)),
        Figure::shown("deliveries", ours.len()),
        Figure::shown("deliveries with Java", javas.len()),
        Figure::shown("messages", counts.iter().sum::<u32>()),
    ] {
        println!("    {figure}");
        all_met &= figure.is_met();
    }
    Ok(all_met)
}

#[derive(Default)]
struct Group {
    /// Oldest first.
    members: Vec<Member>,
    deliveries: Deliveries,
}

struct Run {
    cluster: Cluster,
    load: Load,
    ours: Group,
    javas: Group,
    alarms: Alarms,
    cases: Vec<Case>,
    /// For the files of Java's members.
    home: Scratch,
}

impl Run {
    fn follow_schedule(&mut self) -> Result<()> {
        self.recover()?;
        self.case("Slow handlers, of 20 s", PROMPT, STUCK, |run| {
            run.sicken(20)?;
            pause(20)
        })?;
        self.recover()?;

        let hang_ends = Instant::now() + Duration::from_secs(90);
        self.case("Hung handlers", PROMPT, STUCK, |run| {
            run.sicken(90)?;
            pause(15)
        })?;
        self.case("A scale-out, with those hung", DRAIN, STUCK, |run| {
            run.start_members()?;
            pause(15)
        })?;
        self.case("A rolling restart, with those hung", DRAIN, STUCK, |run| {
            for _ in 0..2 {
                run.stop_members()?;
                pause(2)?;
                run.start_members()?;
                pause(12)?;
            }
            sleep(hang_ends.saturating_duration_since(Instant::now()));
            Ok(())
        })?;
        self.recover()?;

        self.case("A killed member", EVICTION, UNREAD, |run| {
            run.ours.members.remove(0).kill();
            run.javas.members.remove(0).kill();
            pause(20)
        })?;
        self.recover()?;

        self.case("A dead master, for 45 s", PROMPT, &[DEAD], |run| {
            run.cluster.kill(Node::Broker(1))?;
            pause(45)
        })?;
        self.cluster.restart(Node::Broker(1))?;
        self.recover()
    }

    fn case(
        &mut self,
        name: &'static str,
        limit: Duration,
        causes: &'static [&'static str],
        stage: impl FnOnce(&mut Self) -> Result<()>,
    ) -> Result<()> {
        let began = epoch_micros();
        stage(self)?;
        let dead_broker = causes.contains(&DEAD).then_some(DEAD);
        self.cases.push(Case { name, times: began..epoch_micros(), limit, causes, dead_broker });
        Ok(())
    }

    /// Waits until both groups are well, and then watches a healthy stretch.
    fn recover(&mut self) -> Result<()> {
        sleep(2 * KEY_INTERVAL);
        catch_up([&self.ours, &self.javas], &self.load.counts());
        sleep(ALARMS_END);
        self.case("A healthy stretch", PROMPT, &[], |_| pause(10))
    }

    /// Gives half of the queues a message whose handler ends in so many seconds from now.
    fn sicken(&self, seconds: i64) -> Result<()> {
        let until = epoch_micros() / 1000 + seconds * 1000;
        for broker in ["broker-a", "broker-b"] {
            for id in [0, 3, 4, 7] {
                let message = Message::new(TOPIC, format!("sick {until}")).order_key("sick");
                self.load.send(message.queue(Queue::new(broker, id)))?;
            }
        }
        Ok(())
    }

    /// One more in each group. Java's goes first, since it takes seconds to start.
    fn start_members(&mut self) -> Result<()> {
        let name_server = self.cluster.name_server();
        let java = self.cluster.java().name_server(&name_server);
        let mut command = java.command(self.home.path(), "ChaosMember")?;
        command.args([TOPIC, &HANDLER_MILLIS.to_string(), "ordered"]);
        let on_remark = |line: String| eprintln!("a Java member said: {line}");
        self.javas.members.push(Member::start(
            &mut command,
            self.javas.deliveries.clone(),
            on_remark,
        )?);

        let mut command = Command::new(std::env::current_exe()?);
        command.env("NAMESRV_ADDR", name_server).args(["--worker", TOPIC]);
        let alarms = self.alarms.clone();
        let on_remark = move |line: String| alarms.push(line);
        self.ours.members.push(Member::start(
            &mut command,
            self.ours.deliveries.clone(),
            on_remark,
        )?);
        Ok(())
    }

    /// The oldest of each group.
    fn stop_members(&mut self) -> Result<()> {
        let java = self.javas.members.remove(0);
        let stopping = std::thread::spawn(move || java.stop());
        self.ours.members.remove(0).stop()?;
        stopping.join().expect("stopping does not panic")
    }
}

fn pause(seconds: u64) -> Result<()> {
    sleep(Duration::from_secs(seconds));
    Ok(())
}

/// Waits until the groups have had these messages. The report counts any that never come.
fn catch_up(groups: [&Group; 2], counts: &[u32]) {
    let began = Instant::now();
    let is_behind = |group: &&Group| missing(counts, &group.deliveries.of_group(true)) > 0;
    while groups.iter().any(is_behind) && began.elapsed() < CATCH_UP_LIMIT {
        sleep(Duration::from_secs(1));
    }
}
