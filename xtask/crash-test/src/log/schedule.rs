//! What happens to the two processes of one case.

use std::fmt;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use rktmq_transaction::sqlx::Pool;
use rktmq_transaction::{Client, MessageType, NewTopic, TransactionLog};
use tokio::time::sleep;
use xtask::{Cluster, Server};

use super::audit;
use super::hooks::Plan;
use crate::database::{Instance, Sql, ask, connect};
use crate::process::{Events, Process};
use crate::step::Step;
use crate::until;

/// Where brokers put the half messages that they give up on.
const DISCARD_TOPIC: &str = "TRANS_CHECK_MAX_TIME_TOPIC";
/// Time for a few checks of each half message.
const SOME_CHECKS: Duration = Duration::from_secs(2);

pub(crate) struct Case<'a> {
    pub(crate) instance: &'a Instance,
    pub(crate) server: Server,
    pub(crate) short: bool,
    /// Whether the service does without the log, so that the audit must fail.
    pub(crate) naive: bool,
}

impl Case<'_> {
    fn database(&self) -> String {
        self.instance.database.to_string()
    }

    /// Whether the run has been as hard as it must be.
    fn is_enough(&self, events: &Events) -> bool {
        let least = [("transaction", 1000), ("kill", 100), ("commit", 500), ("rollback", 100)];
        self.short || least.iter().all(|(event, least)| events.count(event) >= *least)
    }
}

impl fmt::Display for Case<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let checker = if self.naive { ", naive checker" } else { "" };
        write!(f, "transaction log, {} on server {}{checker}", self.database(), self.server)
    }
}

pub(crate) async fn run<DB: Sql>(case: &Case<'_>, cluster: &Cluster) -> Result<()> {
    let pool = connect::<DB>(case.instance).await?;
    if !case.naive {
        TransactionLog::new(&pool).create_table().await?;
    }
    ask(&pool, "CREATE TABLE orders (name VARCHAR(32) PRIMARY KEY, message_id VARCHAR(64))")
        .await?;

    let topic = format!("orders-{}{}", case.database(), if case.naive { "-naive" } else { "" });
    let admin =
        Client::builder(cluster.admin_name_server()).request_timeout(Duration::from_secs(30));
    let admin = admin.connect().await?;
    admin
        .create_topic(NewTopic::new(&topic).queues(2).message_type(MessageType::Transaction))
        .await?;
    let name_server = match case.server {
        Server::Proxy => cluster.name_server(),
        _ => cluster.admin_name_server(),
    };
    let mut args = vec![case.database(), case.instance.url.clone(), name_server, topic.clone()];
    args.extend(case.naive.then(|| "--naive".into()));

    let events = Events::default();
    let mut run = Run { case, admin, args, events: events.clone(), pair: [None, None], orders: 0 };
    let result = run.crash(&pool).await;
    drop(run);
    let warnings = events.all("warning");
    let last = &warnings[warnings.len().saturating_sub(5)..];
    result.with_context(|| format!("the last warnings were {last:#?}"))?;
    audit::run(case, &pool, cluster.java(), topic, &events).await
}

struct Run<'a> {
    case: &'a Case<'a>,
    admin: Client,
    args: Vec<String>,
    events: Events,
    /// The first is the next victim.
    pair: [Option<Process>; 2],
    orders: u64,
}

impl Run<'_> {
    async fn crash<DB: Sql>(&mut self, pool: &Pool<DB>) -> Result<()> {
        use Step::*;
        let naive = self.case.naive;
        let has = |step: &Step| !naive || !matches!(step, RowWritten | CheckFenced);
        self.restart().await?;
        for cycle in 0.. {
            let order = [HalfStored, OrderWritten, RowWritten, SqlCommitted, BrokerTold];
            let check = [CheckFenced, CheckFoundRow, CheckAnswered];
            for step in order.into_iter().chain(check).filter(has) {
                self.kill_at(step).await?;
                self.restart().await?;
            }
            for _ in 0..4 {
                self.feed(8);
                sleep(Duration::from_millis(fastrand::u64(..60))).await;
                self.kill(0);
                self.restart().await?;
            }
            if cycle % 3 == 0 {
                // Had the other process's rollback no fence, this commit would be lost.
                self.freeze(OrderWritten, Some(SqlCommitted)).await?;
                if naive {
                    // No outage, which would beat any checker.
                    self.mislead_the_checker().await?;
                } else {
                    self.freeze(RowWritten, None).await?;
                    self.run_into_a_fence().await?;
                    self.outage().await?;
                }
            }
            if self.case.is_enough(&self.events) {
                break;
            }
        }
        sleep(SOME_CHECKS).await;
        let unproved = "SELECT id FROM rktmq_transactions WHERE state IN ('committed', 'sent')";
        until("all deliveries", async || Ok(naive || ask(pool, unproved).await?.is_empty())).await
    }

    async fn kill_at(&mut self, step: Step) -> Result<()> {
        let before = self.events.count("dying");
        self.tell(0, &format!("kill {step:?}"));
        self.feed_until("dying", before).await.with_context(|| format!("at {step:?}"))?;
        self.kill(0);
        Ok(())
    }

    /// Stops the victim in mid-transaction, while the other process goes on and is asked.
    async fn freeze(&mut self, step: Step, then_die_at: Option<Step>) -> Result<()> {
        let (freezes, deaths) = (self.events.count("freezing"), self.events.count("dying"));
        let then = then_die_at.map(|step| format!(" {step:?}")).unwrap_or_default();
        self.tell(0, &format!("freeze {step:?}{then}"));
        // Several, as the brokers may happen to ask only the frozen process about one.
        (0..4).for_each(|_| self.order(0, Plan::Commit));
        self.feed_until("freezing", freezes).await?;
        self.feed(2);
        // A busy broker takes longer to check, and may ask only the frozen process.
        let id = self.events.all("freezing").pop().context("no last words")?;
        let wants_fence = step == Step::HalfStored;
        let thaw_at = Instant::now() + SOME_CHECKS * if wants_fence { 4 } else { 1 };
        while Instant::now() < thaw_at && !self.events.all("fence").contains(&id) {
            sleep(Duration::from_millis(50)).await;
        }
        self.pair[0].as_ref().context("no victim")?.thaw()?;
        if then_die_at.is_some() {
            self.feed_until("dying", deaths).await?;
            self.kill(0);
        }
        self.restart().await
    }

    /// The race takes some luck, so this goes on until the other process has rolled back several
    /// frozen transactions.
    async fn mislead_the_checker(&mut self) -> Result<()> {
        for _ in 0..30 {
            self.freeze(Step::OrderWritten, Some(Step::SqlCommitted)).await?;
            let (frozen, fenced) = (self.events.all("freezing"), self.events.all("fence"));
            if frozen.iter().filter(|id| fenced.contains(id)).count() >= 5 {
                break;
            }
        }
        Ok(())
    }

    async fn run_into_a_fence(&mut self) -> Result<()> {
        let before = self.events.count("refusal");
        for _ in 0..10 {
            self.freeze(Step::HalfStored, None).await?;
            sleep(Duration::from_millis(500)).await;
            if self.events.count("refusal") > before {
                break;
            }
        }
        ensure!(self.events.count("refusal") > before, "no commit ran into a fence");
        Ok(())
    }

    /// Leaves a committed order with nobody to ask until the broker gives up on it. Then
    /// recovery, its only hope, is killed too.
    async fn outage(&mut self) -> Result<()> {
        self.kill(1);
        self.kill_at(Step::SqlCommitted).await?;
        let id = self.events.all("dying").pop().context("no last words")?;
        until("the broker to give up", async || {
            sleep(Duration::from_millis(400)).await;
            self.is_discarded(&id).await
        })
        .await?;
        self.events.add(&format!("outage {id}"));
        for step in [Step::RecoveryClaimed, Step::RecoveryStoredHalf] {
            let args = [&self.args[..], &[format!("--die-at={step:?}")]].concat();
            let before = self.events.count("dying");
            self.pair[0] = Some(Process::start(None, "log-service", &args, &self.events)?);
            self.wait_for("dying", before).await.with_context(|| format!("at {step:?}"))?;
            self.kill(0);
        }
        self.restart().await
    }

    async fn is_discarded(&self, id: &str) -> Result<bool> {
        for queue in self.admin.read_queues(DISCARD_TOPIC).await? {
            let mut offset = 0;
            loop {
                let pulled = self.admin.pull(DISCARD_TOPIC, &queue, offset, 32).await?;
                if pulled.messages.iter().any(|half| half.id() == id) {
                    return Ok(true);
                } else if pulled.next_offset <= offset {
                    break;
                }
                offset = pulled.next_offset;
            }
        }
        Ok(false)
    }

    fn kill(&mut self, index: usize) {
        self.pair[index] = None;
        self.events.add("kill");
    }

    /// Replaces the dead, and makes the other process the next victim.
    async fn restart(&mut self) -> Result<()> {
        for index in 0..2 {
            if self.pair[index].is_none() {
                let before = self.events.count("ready");
                self.pair[index] =
                    Some(Process::start(None, "log-service", &self.args, &self.events)?);
                self.wait_for("ready", before).await?;
            }
        }
        self.pair.swap(0, 1);
        Ok(())
    }

    /// Keeps the service busy until there are more than `before` of an event.
    async fn feed_until(&mut self, event: &str, before: usize) -> Result<()> {
        let mut fed: Option<Instant> = None;
        until(event, async || {
            if fed.is_none_or(|fed| fed.elapsed() > Duration::from_millis(500)) {
                fed = Some(Instant::now());
                self.feed(4);
            }
            Ok(self.events.count(event) > before)
        })
        .await
    }

    async fn wait_for(&mut self, event: &str, before: usize) -> Result<()> {
        let mut check = || self.pair.iter_mut().flatten().try_for_each(Process::check);
        until(event, async || Ok(check().is_err() || self.events.count(event) > before)).await?;
        check()
    }

    /// Gives each process some orders.
    fn feed(&mut self, each: usize) {
        for index in (0..2).cycle().take(2 * each) {
            let plan = match fastrand::u8(..20) {
                0..12 => Plan::Commit,
                12..15 => Plan::LoseCommit,
                15..18 => Plan::Rollback,
                _ => Plan::Abandon,
            };
            self.order(index, plan);
        }
    }

    fn order(&mut self, index: usize, plan: Plan) {
        self.orders += 1;
        self.tell(index, &format!("order order-{} {plan:?}", self.orders));
    }

    fn tell(&mut self, index: usize, command: &str) {
        self.pair[index].iter_mut().for_each(|process| process.tell(command));
    }
}
