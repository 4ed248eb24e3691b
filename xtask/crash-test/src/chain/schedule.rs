//! What happens to the processes of each case, and to the cluster that the cases share.

use std::collections::HashSet;
use std::path::Path;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use futures_util::future::try_join_all;
use rktmq_transaction::{Client, Inbox, Message, NewTopic, Outbox, Producer, Queue};
use tokio::time::sleep;
use xtask::{Cluster, Node, Server, commit_log};

use super::audit;
use super::orders::{KEYS, Plan, VERIFY_AFTER};
use crate::database::{Database, Instance, Sql, ask_once, connect, with_dialect};
use crate::process::{Events, Process};
use crate::step::Step;
use crate::until;

const BROKER: Node = Node::Broker(0);
const MARKER_TOPIC: &str = "markers";
const MAX_TAKEOVER: Duration = Duration::from_secs(10);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Side {
    Orders,
    Shipping,
}

pub(crate) async fn run(
    pairs: &[(Instance, Server)],
    cluster: &mut Cluster,
    short: bool,
    beside: Option<&Path>,
) -> Result<()> {
    let admin =
        Client::builder(cluster.admin_name_server()).request_timeout(Duration::from_secs(30));
    let admin = admin.connect().await?;
    admin.create_topic(NewTopic::new(MARKER_TOPIC).queues(1)).await?;
    let mut cases = Vec::new();
    for (instance, server) in pairs {
        cases.push(Case::start(instance, *server, cluster, &admin, beside).await?);
    }
    let result = crash(&mut cases, cluster, &admin, short).await;
    let mut failures = Vec::new();
    for mut case in cases {
        case.processes = Default::default();
        let warnings = case.events.all("warning");
        if let Err(error) = audit::run(&case.title, case.instance, &case.events).await {
            let last = &warnings[warnings.len().saturating_sub(5)..];
            failures.push(format!("{}: {error:#}; the last warnings were {last:#?}", case.title));
        }
    }
    result.with_context(|| failures.join("\n"))?;
    ensure!(failures.is_empty(), "{}", failures.join("\n"));
    Ok(())
}

async fn crash(
    cases: &mut [Case<'_>],
    cluster: &mut Cluster,
    admin: &Client,
    short: bool,
) -> Result<()> {
    // The full form's three rounds add up to over 100 kills on each side.
    let (rounds, cycles) = if short { (1, 1) } else { (3, 5) };
    for round in 1..=rounds {
        try_join_all(cases.iter_mut().map(|case| case.crash(cycles, round * 700, short))).await?;
        if !short {
            outage(cases, cluster).await.context("in an outage")?;
        }
        lose_tail(cases, cluster, admin, round == 2)
            .await
            .context("when the broker lost its tail")?;
    }
    try_join_all(cases.iter_mut().map(Case::drain)).await.map(drop)
}

/// The broker is down for a while, and everything else goes on.
async fn outage(cases: &mut [Case<'_>], cluster: &mut Cluster) -> Result<()> {
    for case in cases.iter_mut() {
        case.feed(60, Duration::from_secs(12));
        case.events.add("outage");
    }
    sleep(Duration::from_secs(1)).await;
    cluster.kill(BROKER)?;
    sleep(Duration::from_secs(5)).await;
    cluster.restart(BROKER)
}

/// The broker dies under load, and comes back without messages that it had acknowledged, while
/// later messages of their keys wait for it.
async fn lose_tail(
    cases: &mut [Case<'_>],
    cluster: &mut Cluster,
    admin: &Client,
    is_read: bool,
) -> Result<()> {
    try_join_all(cases.iter_mut().map(Case::wait_until_sent)).await?;
    // A tail that nobody has read tests the outbox. One that has been read tests the consumer,
    // which finds other messages at the offsets that it has passed.
    if !is_read {
        for case in cases.iter_mut() {
            case.kill(Side::Shipping, 0);
            case.kill(Side::Shipping, 1);
        }
    }
    let producer =
        Producer::builder(admin, "markers").timeout(Duration::from_secs(60)).build().await?;
    let marker = Message::new(MARKER_TOPIC, "cut here").queue(Queue::new(BROKER.to_string(), 0));
    let tail = loop {
        let started = Instant::now();
        let tail = producer.send(marker.clone()).await?.offset_id().context("no offset id")?;
        for case in cases.iter_mut() {
            case.feed(10, Duration::ZERO);
        }
        sleep(Duration::from_secs(1)).await;
        try_join_all(cases.iter_mut().map(Case::wait_until_sent)).await?;
        // On a busy machine, a part of the tail may have been verified by now.
        if started.elapsed() < VERIFY_AFTER - Duration::from_secs(2) {
            break tail.commit_log_offset;
        }
    };
    producer.close().await?;
    for case in cases.iter_mut() {
        case.feed(40, Duration::from_secs(4));
        case.events.add("outage");
    }
    sleep(Duration::from_millis(300)).await;
    cluster.kill(BROKER)?;
    let killed = Instant::now();
    commit_log::cut(cluster, BROKER, tail as u64)?;
    cluster.restart(BROKER)?;
    eprintln!("the broker came back without its tail after {:.1?}", killed.elapsed());
    try_join_all(cases.iter_mut().map(Case::wait_until_sent)).await?;
    try_join_all(cases.iter_mut().map(Case::restart)).await.map(drop)
}

struct Case<'a> {
    title: String,
    instance: &'a Instance,
    /// The program of each side's second process, if that is another build.
    beside: Option<&'a Path>,
    args: Vec<String>,
    events: Events,
    /// Two for each [`Side`].
    processes: [[Option<Process>; 2]; 2],
    orders: u64,
}

impl<'a> Case<'a> {
    async fn start(
        instance: &'a Instance,
        server: Server,
        cluster: &Cluster,
        admin: &Client,
        beside: Option<&'a Path>,
    ) -> Result<Self> {
        let database = instance.database;
        with_dialect!(database, create_tables(instance))?;
        let topic = format!("events-{database}");
        admin.create_topic(NewTopic::new(&topic).queues(2)).await?;
        let name_server = match server {
            Server::Proxy => cluster.name_server(),
            _ => cluster.admin_name_server(),
        };
        let mut case = Self {
            title: format!("chain, {database} on server {server}"),
            instance,
            beside,
            args: vec![database.to_string(), instance.url.clone(), name_server, topic],
            events: Events::default(),
            processes: Default::default(),
            orders: 0,
        };
        case.restart().await?;
        Ok(case)
    }

    /// Crashes at every step `cycles` times, and goes on to `transactions` in the full form.
    async fn crash(&mut self, cycles: usize, transactions: usize, short: bool) -> Result<()> {
        use Step::*;
        for _ in 0..cycles {
            for step in [EventsAdded, EventsCommitted, TimerCancelled, RelayAcknowledged] {
                self.kill_at(Side::Orders, step).await?;
            }
            for step in [MessageClaimed, ShipmentWritten, ShipmentCommitted] {
                self.kill_at(Side::Shipping, step).await?;
            }
            for side in [[Side::Orders, Side::Shipping]; 4].concat() {
                self.feed(4, Duration::from_millis(100));
                sleep(Duration::from_millis(fastrand::u64(..150))).await;
                self.kill(side, fastrand::usize(..2));
                self.restart().await?;
                if short && side == Side::Shipping {
                    break;
                }
            }
        }
        self.freeze_relay().await.context("when the relay froze")?;
        self.freeze(Side::Orders, EventsAdded).await?;
        self.freeze(Side::Shipping, ShipmentWritten).await?;
        while !short && self.events.count("transaction") < transactions {
            self.feed(10, Duration::from_millis(500));
            sleep(Duration::from_millis(500)).await;
        }
        Ok(())
    }

    /// Arms both processes, since only one may be the relay or have the queue, and feeds them
    /// until one has crashed. Returns that one's index.
    async fn crash_at(
        &mut self,
        side: Side,
        crash: &str,
        event: &str,
        step: Step,
    ) -> Result<usize> {
        let before = self.events.count(event);
        for process in self.processes[side as usize].iter_mut().flatten() {
            process.tell(&format!("{crash} {step:?}"));
        }
        let mut fed: Option<Instant> = None;
        let mut victim: Option<usize> = None;
        until(&format!("{event} at {step:?}"), async || {
            if fed.is_none_or(|fed| fed.elapsed() > Duration::from_millis(500)) {
                fed = Some(Instant::now());
                self.feed(4, Duration::from_millis(100));
            }
            let processes = &self.processes[side as usize];
            victim = processes
                .iter()
                .position(|process| process.as_ref().is_some_and(Process::has_halted));
            Ok(victim.is_some() && self.events.count(event) > before)
        })
        .await?;
        let victim = victim.context("no victim")?;
        if let Some(other) = &mut self.processes[side as usize][1 - victim] {
            other.tell("disarm");
            // It may have reached the step too.
            sleep(Duration::from_millis(100)).await;
            other.thaw()?;
        }
        Ok(victim)
    }

    async fn kill_at(&mut self, side: Side, step: Step) -> Result<()> {
        let victim = self.crash_at(side, "kill", "dying", step).await?;
        self.kill(side, victim);
        self.restart().await
    }

    /// Stops a process in mid-transaction for a while, with its locks.
    async fn freeze(&mut self, side: Side, step: Step) -> Result<()> {
        self.crash_at(side, "freeze", "freezing", step).await?;
        self.feed(10, Duration::from_secs(2));
        sleep(Duration::from_secs(2)).await;
        self.thaw(side)
    }

    /// Stops the active relay between an acknowledgement and its note, until the other takes over.
    async fn freeze_relay(&mut self) -> Result<()> {
        // Time for a relay whose lease was ended by the last restart to notice that.
        sleep(Duration::from_secs(4)).await;
        let victim =
            self.crash_at(Side::Orders, "freeze", "freezing", Step::RelayAcknowledged).await?;
        let frozen = Instant::now();
        let other = self.processes[0][1 - victim].as_ref().context("no process")?.id().to_string();
        if self.instance.database == Database::Sqlite {
            // The frozen process may have SQLite's one write lock, and then nobody can take over.
            sleep(Duration::from_secs(8)).await;
        } else {
            until("a takeover", async || Ok(self.events.all("active").last() == Some(&other)))
                .await?;
            self.events.add(&format!("takeover {}", frozen.elapsed().as_millis()));
            ensure!(frozen.elapsed() < MAX_TAKEOVER, "the takeover took {:?}", frozen.elapsed());
        }
        self.feed(10, Duration::from_secs(1));
        sleep(Duration::from_millis(500)).await;
        self.thaw(Side::Orders)
    }

    fn thaw(&self, side: Side) -> Result<()> {
        self.processes[side as usize].iter().flatten().try_for_each(Process::thaw)
    }

    fn kill(&mut self, side: Side, index: usize) {
        self.processes[side as usize][index] = None;
        self.events.add(&format!("kill-{side:?}"));
    }

    /// Replaces the dead.
    async fn restart(&mut self) -> Result<()> {
        for (side, role) in [(Side::Orders, "orders"), (Side::Shipping, "shipping")] {
            for index in 0..2 {
                let mut args = self.args.clone();
                args.extend((side == Side::Shipping).then(|| format!("{}-{index}", self.args[3])));
                let program = self.beside.filter(|_| index == 1);
                let slot = &mut self.processes[side as usize][index];
                // A service fails to start while its broker does, or while the database is locked.
                until(&format!("the {role} service to start"), async || {
                    if slot.as_ref().is_none_or(Process::has_halted) {
                        *slot = Some(Process::start(program, role, &args, &self.events)?);
                    }
                    let id = slot.as_ref().context("no process")?.id().to_string();
                    Ok(self.events.all("ready").contains(&id))
                })
                .await?;
            }
        }
        // Ending the lease spares a wait for each dead relay. If its owner lives, there are two
        // active relays for a while, which must do no harm either.
        let _ = ask_once(self.instance, "UPDATE rktmq_outbox_lease SET expires_ms = 0").await;
        Ok(())
    }

    /// Gives each process of the order service some orders, spread over `period`.
    fn feed(&mut self, each: usize, period: Duration) {
        for process in self.processes[Side::Orders as usize].iter_mut().flatten() {
            for _ in 0..each {
                let plan = match fastrand::u8(..20) {
                    0..6 => Plan::Commit,
                    6..8 => Plan::PlainCommit,
                    8..13 => Plan::Timer,
                    13..16 => Plan::Cancel,
                    16..18 => Plan::Rollback,
                    _ => Plan::Disconnect,
                };
                self.orders += 1;
                let delay = fastrand::u128(..=period.as_millis());
                process.tell(&format!("order order-{} {plan:?} {delay}", self.orders));
            }
        }
    }

    async fn wait_until_sent(&mut self) -> Result<()> {
        self.wait_for_no_rows("state IN ('ready', 'failed', 'held')").await
    }

    async fn wait_for_no_rows(&self, condition: &str) -> Result<()> {
        let rows = format!("SELECT id FROM rktmq_outbox WHERE {condition}");
        until(&format!("the end of {condition}"), async || {
            sleep(Duration::from_millis(150)).await;
            Ok(ask_once(self.instance, &rows).await?.is_empty())
        })
        .await
    }

    /// Waits until every row is verified or pruned, and every event has had its effects.
    async fn drain(&mut self) -> Result<()> {
        self.wait_for_no_rows("1 = 1").await?;
        let due: HashSet<String> = ask_once(self.instance, audit::DUE).await?.into_iter().collect();
        for table in ["shipments", "naive_shipments"] {
            until(&format!("all {table}"), async || {
                sleep(Duration::from_millis(500)).await;
                let shipped = ask_once(self.instance, &format!("SELECT line FROM {table}")).await?;
                Ok(due.is_subset(&shipped.into_iter().collect()))
            })
            .await?;
        }
        Ok(())
    }
}

async fn create_tables<DB: Sql>(instance: &Instance) -> Result<()> {
    let pool = connect::<DB>(instance).await?;
    Outbox::new(&pool).create_table().await?;
    Inbox::new(&pool, "any").create_table().await?;
    let serial = instance.database.serial();
    let counters: Vec<String> = (0..KEYS).map(|key| format!("('key-{key}', 0)")).collect();
    ask_once(instance, &format!(
            "CREATE TABLE counters (name VARCHAR(16) PRIMARY KEY, total BIGINT);
             INSERT INTO counters VALUES {};
             CREATE TABLE events (n {serial}, id VARCHAR(32) UNIQUE, kind VARCHAR(16), line VARCHAR(64));
             CREATE TABLE shipments (n {serial}, line VARCHAR(64));
             CREATE TABLE naive_shipments (n {serial}, line VARCHAR(64))",
            counters.join(", ")
        ))
        .await
        .map(drop)
}
