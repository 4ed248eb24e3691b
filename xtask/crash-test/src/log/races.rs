//! What depends on a database's own locks and types, staged step by step on the testkit.

use std::time::Duration;

use anyhow::{Context, Result, ensure};
use futures_util::FutureExt;
use futures_util::future::try_join_all;
use rktmq_testkit::{Cluster, Fault, RequestCode};
use rktmq_transaction::sqlx::Connection;
use rktmq_transaction::{Client, CommitError, LoggedProducer, Message, TransactionLog};

use crate::database::{Database, Instance, Sql, ask, connect};
use crate::until;

pub(crate) async fn stage<DB: Sql>(instance: &Instance) -> Result<()> {
    let (pool, database) = (&connect::<DB>(instance).await?, instance.database);
    let log = TransactionLog::new(pool).table("staged")?.upkeep_interval(Duration::MAX);
    try_join_all((0..8).map(|_| log.create_table())).await.context("processes start together")?;

    let cluster = Cluster::builder().in_memory().brokers(1).topic("orders", 1).start().await?;
    let client = Client::builder(cluster.name_server()).transport(cluster.transport());
    let builder = LoggedProducer::builder(&client.connect().await?, "staged", log);
    let producer =
        builder.topics(["orders"]).check_timeout(Duration::from_secs(40)).build().await?;
    let (broker, copies) = (cluster.broker(0), || cluster.messages("orders").len());
    let ends = || broker.requests_of(RequestCode::END_TRANSACTION);

    // Another process has written its row, and is frozen before the commit.
    let id = producer.begin(Message::new("orders", "slow")).await?.id().clone();
    let mut frozen = pool.begin().await?;
    let row = "INSERT INTO staged (id, format, producer_group, state, changed_ms, broker, topic)";
    DB::ask(
        &mut frozen,
        format!(
            "{row} VALUES ('{id}', 1, '%%staged', 'committed', 9000000000000, 'broker-a', 'orders')"
        ),
    )
    .await?;
    cluster.check_transactions();
    until("an answer", async || Ok(!ends().is_empty())).await?;
    let remark = &ends()[0].remark;
    ensure!(remark.contains("lock") || remark.contains("Lock"), "a blocked check said {remark:?}");
    ensure!((cluster.half_messages().len(), copies()) == (1, 0), "a blocked check decided");
    frozen.commit().await?;
    cluster.check_transactions();
    let unproved = "SELECT id FROM staged WHERE state = 'committed'";
    until("its delivery", async || Ok(ask(pool, unproved).await?.is_empty())).await?;
    ensure!(copies() == 1, "the frozen transaction's message is not delivered");

    // The database has ended the transaction, as after a deadlock, and the service goes on.
    let mut aborted = pool.begin().await?;
    let abort = if database.is_postgres() { "SELECT 1 / 0" } else { "ROLLBACK" };
    let _ = DB::ask(&mut aborted, abort.into()).await;
    let result = producer.begin(Message::new("orders", "aborted")).await?.commit(aborted).await;
    // Only PostgreSQL refuses all work after an abort.
    let is_right = match database.is_postgres() {
        true => matches!(result, Err(CommitError::RolledBack(_))),
        false => matches!(result, Err(CommitError::EndedEarly)),
    };
    ensure!(is_right, "after an abort: {result:?}");

    let mut ended = pool.begin().await?;
    DB::ask(&mut ended, "ROLLBACK".into()).await?;
    let result = producer.begin(Message::new("orders", "ended")).await?.commit(ended).await;
    ensure!(matches!(result, Err(CommitError::EndedEarly)), "after a ROLLBACK: {result:?}");

    // When the start of a savepoint is cancelled, sqlx rolls back the whole transaction.
    if database != Database::Sqlite {
        let mut ended = pool.begin().await?;
        // The database may answer before the first poll has returned.
        while Connection::begin(&mut *ended).now_or_never().is_some() {}
        let result = producer.begin(Message::new("orders", "ended")).await?.commit(ended).await;
        ensure!(matches!(result, Err(CommitError::EndedEarly)), "after a cancellation: {result:?}");
    }

    // The largest message comes back from its row unchanged, to one of two that want it.
    let body: Vec<u8> = (0..=255).cycle().take(Message::MAX_BODY_BYTES).collect();
    let message = Message::new("orders", body).tag("支付").key("a'b").property("p", "\0🦀\\");
    broker.fail_requests(RequestCode::END_TRANSACTION, [Fault::busy()]);
    producer.begin(message.clone()).await?.commit(pool.begin().await?).await?;
    let log = TransactionLog::new(pool).table("staged")?;
    let client = Client::builder(cluster.name_server()).transport(cluster.transport());
    let rival = LoggedProducer::builder(&client.connect().await?, "staged", log).build().await?;
    ask(pool, "UPDATE staged SET changed_ms = 0").await?;
    tokio::try_join!(producer.upkeep(), rival.upkeep())?;
    ensure!(copies() == 2, "recovery sent {} copies", copies() - 1);
    ensure!(cluster.messages("orders")[1].to_message() == message, "recovery changed the message");
    ask(pool, "UPDATE staged SET changed_ms = 0").await?;
    producer.upkeep().await?;
    let states = ask(pool, "SELECT state FROM staged").await?;
    ensure!(states == ["delivered"], "verification and pruning left {states:?}");
    Ok(())
}
