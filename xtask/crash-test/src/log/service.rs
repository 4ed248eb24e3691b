//! One process of the order service. It takes a command on each line of its input, and reports
//! an event on each line of its output.

use std::time::Duration;

use anyhow::{Result, bail};
use clap::Args;
use rktmq_transaction::sqlx::{self, Pool};
use rktmq_transaction::{Client, CommitError, LoggedProducer, Message, ProducerBuilder};
use rktmq_transaction::{StoredMessage, TransactionLog, TransactionProducer, TransactionState};
use tokio::io::{AsyncBufReadExt, BufReader};
use tokio::time::sleep;

use super::hooks::{Hooks, PLANS, Plan};
use crate::database::{Database, Sql, ask};
use crate::step::{ARMED, Crash, LogEvents, Step, arm, parse, reach};

#[derive(Args)]
pub(crate) struct Settings {
    pub(crate) database: Database,
    url: String,
    name_server: String,
    /// Also the group's name.
    topic: String,
    /// Use no log, and a checker for which no order means rollback.
    #[arg(long)]
    naive: bool,
    #[arg(long)]
    die_at: Option<Step>,
}

#[derive(Clone)]
enum Sender<L> {
    Logged(L),
    Naive(TransactionProducer),
}

pub(crate) async fn run<DB: Sql>(settings: Settings) -> Result<()> {
    let Settings { url, name_server, topic, naive, die_at, .. } = settings;
    *ARMED.lock().unwrap() = die_at.map(|step| (step, Crash::Kill));
    tracing::subscriber::set_global_default(LogEvents)?;
    let pool = Pool::<DB>::connect(&url).await?;
    let client = Client::builder(name_server).request_timeout(Duration::from_secs(30));
    let (client, hooked) =
        (client.connect().await?, |plain: ProducerBuilder| plain.interceptor(Hooks));
    let sender = if naive {
        let pool = pool.clone();
        let checker = move |half: StoredMessage| {
            let sql = format!("SELECT name FROM orders WHERE message_id = '{}'", half.id());
            let pool = pool.clone();
            async move {
                let is_missing = ask(&pool, &sql).await?.is_empty();
                if is_missing {
                    // The schedule waits for this as it does for the log's fence.
                    println!("fence {}", half.id());
                }
                Ok(if is_missing { TransactionState::Rollback } else { TransactionState::Commit })
            }
        };
        let builder = TransactionProducer::builder(&client, &topic, checker);
        Sender::Naive(builder.topics([&topic]).producer(hooked).build().await?)
    } else {
        // Rows are pruned so soon that late checks and thawed transactions miss them.
        let log = TransactionLog::new(&pool)
            .verify_after(Duration::from_secs(1))
            .recover_after(Duration::from_secs(3))
            .retention(Duration::from_secs(4))
            .upkeep_interval(Duration::from_millis(500));
        let builder = LoggedProducer::builder(&client, &topic, log);
        Sender::Logged(builder.topics([&topic]).producer(hooked).build().await?)
    };
    println!("ready");

    let mut commands = BufReader::new(tokio::io::stdin()).lines();
    while let Some(command) = commands.next_line().await? {
        match command.split(' ').collect::<Vec<&str>>()[..] {
            ["order", name, plan] => {
                let order =
                    order(sender.clone(), pool.clone(), topic.clone(), name.into(), parse(plan)?);
                tokio::spawn(async {
                    order.await.unwrap_or_else(|error| println!("warning {:?}", error.to_string()));
                });
            }
            ref crash => arm(crash)?,
        }
    }
    Ok(())
}

async fn order<DB: Sql>(
    sender: Sender<LoggedProducer<DB>>,
    pool: Pool<DB>,
    topic: String,
    name: String,
    plan: Plan,
) -> Result<()> {
    let message = Message::new(topic, name.clone());
    let event = match sender {
        Sender::Logged(producer) => {
            let transaction = producer.begin(message).await?;
            let sql = work(&pool, &name, transaction.id().as_str(), plan).await?;
            match plan {
                Plan::Abandon => "rollback",
                Plan::Rollback => {
                    sql.rollback().await?;
                    transaction.rollback().await;
                    "rollback"
                }
                Plan::Commit | Plan::LoseCommit => match transaction.commit(sql).await {
                    Ok(_) => "commit",
                    Err(CommitError::Fenced) => "refusal",
                    Err(CommitError::RolledBack(_)) => "rollback",
                    Err(unknown) => bail!(unknown),
                },
            }
        }
        Sender::Naive(producer) => {
            let transaction = producer.begin(message).await?;
            let sql = work(&pool, &name, transaction.id().as_str(), plan).await?;
            match plan {
                Plan::Abandon => "rollback",
                Plan::Rollback => {
                    sql.rollback().await?;
                    let _ = transaction.rollback().await;
                    "rollback"
                }
                Plan::Commit | Plan::LoseCommit => {
                    sql.commit().await?;
                    let _ = transaction.commit().await;
                    "commit"
                }
            }
        }
    };
    println!("{event} {name}");
    Ok(())
}

/// The business transaction, short of its commit.
async fn work<DB: Sql>(
    pool: &Pool<DB>,
    name: &str,
    id: &str,
    plan: Plan,
) -> Result<sqlx::Transaction<'static, DB>> {
    println!("transaction {name}");
    PLANS.lock().unwrap().insert(id.into(), plan);
    reach(Step::HalfStored, id);
    sleep(Duration::from_millis(fastrand::u64(..30))).await;
    let mut sql = pool.begin().await?;
    DB::ask(&mut sql, format!("INSERT INTO orders VALUES ('{name}', '{id}')")).await?;
    reach(Step::OrderWritten, id);
    Ok(sql)
}
