//! What the outbox and the inbox owe to a database's own locks and types, staged on the testkit.

use std::time::Duration;

use anyhow::{Context, Result, ensure};
use futures_util::future::try_join_all;
use rktmq_testkit::{Cluster, Fault, ResponseCode};
use rktmq_transaction::sqlx::Pool;
use rktmq_transaction::sqlx::pool::PoolOptions;
use rktmq_transaction::{Client, Inbox, Message, MessageId, Outbox, Producer, SqlError};
use tokio::time::timeout;

use crate::database::{Database, Instance, Sql, ask};
use crate::until;

const TOPIC: &str = "orders";
const HOUR: Duration = Duration::from_secs(3600);

struct Stage<DB: Sql> {
    pool: Pool<DB>,
    outbox: Outbox<DB>,
    cluster: Cluster,
}

pub(crate) async fn stage<DB: Sql>(instance: &Instance) -> Result<()> {
    let pool = instance.connect::<DB>().await?;
    let schema = match instance.database {
        Database::Sqlite => "main",
        Database::Mariadb | Database::Mysql => "shop",
        Database::Postgres | Database::Pgbouncer => "public",
    };
    let outbox = Outbox::new(&pool).table(format!("{schema}.staged_outbox"))?;
    let outbox = outbox.verify_after(Duration::from_millis(100)).retention(Duration::ZERO);
    let inbox = Inbox::new(&pool, "staged").table(format!("{schema}.staged_inbox"))?;
    try_join_all((0..8).map(|_| outbox.create_table()))
        .await
        .context("processes start together")?;
    try_join_all((0..8).map(|_| inbox.create_table())).await.context("processes start together")?;

    let cluster = Cluster::builder().in_memory().brokers(1).topic(TOPIC, 1).start().await?;
    let client = Client::builder(cluster.name_server()).transport(cluster.transport());
    let producer = Producer::builder(&client.connect().await?, "staged").build().await?;
    let relay = outbox.relay(&producer).await?;
    let stage = Stage { pool, outbox, cluster };

    stage.every_byte_arrives().await.context("every byte arrives")?;
    stage.a_refusal_holds_its_key().await.context("a refusal holds its key")?;
    stage.an_ended_transaction_takes_nothing(&inbox).await.context("an ended transaction")?;
    // SQLite has one writer at a time.
    if instance.database != Database::Sqlite {
        stage.an_open_transaction_holds_up_nothing().await.context("an open transaction")?;
        stage.a_timer_newer_than_the_snapshot_is_cancelled().await.context("a new timer")?;
        stage.cancellations_do_not_deadlock().await.context("two cancellations")?;
    }
    stage.claims_at_once_have_one_winner(&inbox).await.context("claims at once")?;
    stage.has_states(&[]).await.context("pruning")?;
    relay.close().await;
    if matches!(instance.database, Database::Mariadb | Database::Mysql) {
        stage
            .a_stray_transaction_is_ended(instance, &producer)
            .await
            .context("a cancelled begin")?;
    }
    Ok(())
}

impl<DB: Sql> Stage<DB> {
    async fn publish(&self, message: Message) -> Result<MessageId> {
        let mut sql = self.pool.begin().await?;
        let id = self.outbox.add(&mut sql, message).await?;
        self.outbox.commit(sql).await?;
        Ok(id)
    }

    async fn arrival(&self, id: &MessageId) -> Result<Message> {
        let find =
            || self.cluster.messages(TOPIC).into_iter().find(|copy| copy.id() == id.as_str());
        until("a message", async || Ok(find().is_some())).await?;
        Ok(find().context("it is gone")?.to_message())
    }

    async fn has_states(&self, states: &[&str]) -> Result<()> {
        let query = "SELECT state FROM staged_outbox ORDER BY seq";
        until(&format!("{states:?}"), async || Ok(ask(&self.pool, query).await? == states)).await
    }

    async fn every_byte_arrives(&self) -> Result<()> {
        for size in [256, Message::MAX_BODY_BYTES] {
            let body: Vec<u8> = (0..=255).cycle().take(size).collect();
            let message =
                Message::new(TOPIC, body).tag("支付").key("a'b").property("p", "\0🦀\\").flag(-1);
            let id = self.publish(message.clone().deliver_at(std::time::UNIX_EPOCH)).await?;
            ensure!(self.arrival(&id).await? == message, "the message changed");
        }
        self.has_states(&[]).await
    }

    async fn a_refusal_holds_its_key(&self) -> Result<()> {
        let refusal = Fault::error(ResponseCode::MESSAGE_ILLEGAL, "不行'?");
        self.cluster
            .broker(0)
            .script_sends(move |send| (send.body == "bad").then(|| refusal.clone()));
        let keyed = |body: &'static str| Message::new(TOPIC, body).order_key("键\0'");
        let bad = self.publish(keyed("bad")).await?;
        self.has_states(&["failed"]).await?;
        let follower = self.publish(keyed("follower")).await?;
        self.has_states(&["failed", "held"]).await?;

        let (backlog, failed) = (self.outbox.backlog().await?, self.outbox.failed(9).await?);
        ensure!(
            (backlog.messages, backlog.failed) == (2, 1) && !backlog.age.is_zero(),
            "{backlog:?}"
        );
        ensure!(failed[0].message == Some(keyed("bad").id(&bad)), "{failed:?}");
        ensure!(failed[0].error.contains("不行'?"), "{failed:?}");
        ensure!(self.outbox.retry(&bad).await? && self.outbox.discard(&bad).await?, "not found");
        self.arrival(&follower).await?;
        self.has_states(&[]).await
    }

    async fn an_ended_transaction_takes_nothing(&self, inbox: &Inbox<DB>) -> Result<()> {
        let ended = async || {
            let mut sql = self.pool.begin().await?;
            DB::ask(&mut sql, "ROLLBACK".into()).await.map(|_| sql)
        };
        let added = self.outbox.add(&mut ended().await?, Message::new(TOPIC, "ended")).await;
        let claimed = inbox.claim_key(&mut ended().await?, "ended").await;
        let committed = self.outbox.commit(ended().await?).await;
        for result in [added.map(drop), claimed.map(drop), committed] {
            ensure!(matches!(result, Err(SqlError::EndedEarly)), "{result:?}");
        }
        Ok(())
    }

    async fn an_open_transaction_holds_up_nothing(&self) -> Result<()> {
        let timer = || Message::new(TOPIC, "timer").deliver_after(HOUR);
        let (locked, free) = (self.publish(timer()).await?, self.publish(timer()).await?);
        let soon = self.publish(timer().deliver_after(Duration::from_secs(3))).await?;
        let mut slow = self.pool.begin().await?;
        let late = self.outbox.add(&mut slow, Message::new(TOPIC, "late")).await?;
        ensure!(self.outbox.cancel(&mut slow, &locked).await?, "too late to cancel");
        // This cancellation is still open when its timer is due, and is then rolled back.
        let mut undecided = self.pool.begin().await?;
        self.outbox.cancel(&mut undecided, &soon).await?;
        timeout(Duration::from_secs(30), self.outbox.create_table()).await??;

        self.arrival(&self.publish(Message::new(TOPIC, "overtakes")).await?).await?;
        self.arrival(&self.publish(timer().deliver_after(Duration::from_secs(3))).await?).await?;
        undecided.rollback().await?;
        ensure!(self.outbox.cancel(&mut slow, &free).await?, "too late to cancel");
        slow.commit().await?;
        self.arrival(&late).await?;
        self.arrival(&soon).await?;
        self.has_states(&[]).await
    }

    async fn a_timer_newer_than_the_snapshot_is_cancelled(&self) -> Result<()> {
        let mut sql = self.pool.begin().await?;
        DB::ask(&mut sql, "SELECT id FROM staged_outbox".into()).await?;
        let id = self.publish(Message::new(TOPIC, "timer").deliver_after(HOUR)).await?;
        ensure!(self.outbox.cancel(&mut sql, &id).await?, "it was not found");
        sql.commit().await?;
        self.has_states(&[]).await
    }

    async fn cancellations_do_not_deadlock(&self) -> Result<()> {
        let timer = || Message::new(TOPIC, "timer").deliver_after(HOUR);
        let ids = [self.publish(timer()).await?, self.publish(timer()).await?];
        let mut both = [self.pool.begin().await?, self.pool.begin().await?];
        for (sql, id) in both.iter_mut().zip(&ids) {
            ensure!(self.outbox.cancel(sql, id).await?, "too late to cancel");
            ensure!(self.outbox.cancel(sql, id).await?, "no longer cancelled");
            ensure!(!self.outbox.cancel(sql, "未\0").await?, "no such id");
        }
        for sql in &mut both {
            timeout(Duration::from_secs(30), self.outbox.add(sql, Message::new(TOPIC, "paid")))
                .await??;
        }
        for sql in both {
            self.outbox.commit(sql).await?;
        }
        self.has_states(&[]).await
    }

    async fn a_stray_transaction_is_ended(
        &self,
        instance: &Instance,
        producer: &Producer,
    ) -> Result<()> {
        // This leaves the pool's one connection as a cancelled `begin` does.
        let pool = PoolOptions::<DB>::new().max_connections(1).connect(&instance.url).await?;
        ask(&pool, "BEGIN").await?;
        let relay = Outbox::new(&pool).table("staged_outbox")?.relay(producer).await?;
        self.arrival(&self.publish(Message::new(TOPIC, "seen")).await?).await?;
        self.has_states(&["sent"]).await?;
        relay.close().await;
        Ok(())
    }

    async fn claims_at_once_have_one_winner(&self, inbox: &Inbox<DB>) -> Result<()> {
        for (key, first_commits) in [("committed", true), ("rolled back", false)] {
            let (mut first, mut second) = (self.pool.begin().await?, self.pool.begin().await?);
            ensure!(inbox.claim_key(&mut first, key).await?, "the first claim failed");
            let end_first = async {
                tokio::time::sleep(Duration::from_millis(200)).await;
                if first_commits { first.commit().await } else { first.rollback().await }
            };
            let (is_new, ended) = tokio::join!(inbox.claim_key(&mut second, key), end_first);
            ended?;
            ensure!(is_new? != first_commits, "the wrong answer after the first was {key}");
            ensure!(inbox.claim_key(&mut second, format!("after {key}")).await?, "it cannot go on");
            second.commit().await?;
        }
        ensure!(inbox.prune().await? == 0, "young rows were pruned");
        ensure!(inbox.clone().retention(Duration::ZERO).prune().await? == 4, "old rows were kept");
        Ok(())
    }
}
