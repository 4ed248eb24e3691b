//! Statements for many rows, another driver's transactions, and other processes' commits.

use anyhow::{Result, ensure};
use rktmq_transaction::sqlx::postgres::PgListener;
use rktmq_transaction::{Message, Outbox, SqlValue, Statement, StoredMessage};
use tokio_postgres::types::ToSql;
use tokio_postgres::{NoTls, Transaction};

use super::{HOUR, Stage, TOPIC};
use crate::database::{Sql, ask};
use crate::until;

/// Runs one of our statements with tokio-postgres, and returns how many rows it changed.
async fn execute(sql: &Transaction<'_>, statement: &Statement) -> Result<u64> {
    let values = statement.values().iter().map(|value| -> Box<dyn ToSql + Sync> {
        match value {
            SqlValue::Int(number) => Box::new(*number),
            SqlValue::Text(text) => Box::new(text.as_str()),
            SqlValue::Bytes(bytes) => Box::new(bytes.as_deref()),
        }
    });
    let values: Vec<Box<dyn ToSql + Sync>> = values.collect();
    Ok(sql.execute_raw(statement.sql(), values.iter().map(|value| &**value)).await?)
}

impl<DB: Sql> Stage<'_, DB> {
    pub(super) async fn many_messages_are_added_and_claimed_at_once(&self) -> Result<()> {
        let mut sql = self.pool.begin().await?;
        let small = vec![Message::new(TOPIC, "x").order_key("a"); 2500];
        let large = vec![Message::new(TOPIC, vec![0; Message::MAX_BODY_BYTES]).order_key("a"); 5];
        let ids = self.outbox.add_all(&mut sql, [small, large].concat()).await?;
        self.outbox.commit(sql).await?;
        self.has_states(&[]).await?;
        ensure!(self.ids().iter().eq(ids.iter().map(|id| id.as_str())), "they are out of order");

        let stored: Vec<StoredMessage> = self.cluster.messages(TOPIC);
        let mut sql = self.pool.begin().await?;
        ensure!(self.inbox.claim_all(&mut sql, &stored[..2000]).await? == [true; 2000], "known");
        let fresh = self.inbox.claim_all(&mut sql, &stored[1998..2002]).await?;
        ensure!(fresh == [false, false, true, true], "{fresh:?}");
        Ok(self.inbox.commit(sql).await?)
    }

    pub(super) async fn another_driver_adds_and_claims(&self) -> Result<()> {
        let (mut client, connection) = tokio_postgres::connect(&self.instance.url, NoTls).await?;
        tokio::spawn(connection);
        let message = Message::new(TOPIC, &b"\0\xFF"[..]).tag("支付").property("p", "'?").flag(-1);
        let insert = self.outbox.statement(message.clone())?;
        let timer = self.outbox.statement(message.clone().order_key(7).deliver_after(HOUR))?;
        for commits in [false, true] {
            let sql = client.transaction().await?;
            ensure!(execute(&sql, &insert).await? + execute(&sql, &timer).await? == 2, "no rows");
            if commits { sql.commit().await? } else { sql.rollback().await? }
        }
        self.outbox.wake();
        ensure!(self.arrival(&insert.id().into()).await? == message, "the message changed");
        self.has_states(&["timer"]).await?;

        let [stored] = &self.cluster.messages(TOPIC)[..] else { anyhow::bail!("{:?}", self.ids()) };
        for expected in [1, 0] {
            let sql = client.transaction().await?;
            let changed = execute(&sql, &self.inbox.statement(stored)).await?;
            ensure!(changed == expected, "a claim changed {changed} rows");
            sql.commit().await?;
        }
        ensure!(!self.inbox.claim(&mut self.pool.begin().await?, stored).await?, "the two differ");
        Ok(())
    }

    /// The benchmark's mode `relay-wake` has the time that this takes.
    pub(super) async fn commits_notify_a_relay_elsewhere(&self) -> Result<()> {
        let listeners = "SELECT query FROM pg_stat_activity WHERE query = 'LISTEN \"staged\"'";
        until("the relay's LISTEN", async || Ok(!ask(&self.pool, listeners).await?.is_empty()))
            .await?;
        let mut listener = PgListener::connect(&self.instance.url).await?;
        listener.listen("staged").await?;

        let elsewhere = Outbox::new(&self.pool).table("staged")?;
        for _ in 0..1000 {
            elsewhere.wake();
        }
        tokio::time::timeout(HOUR / 60, listener.recv()).await??;
        ask(&self.pool, "NOTIFY staged, 'last'").await?;
        let mut notices = 1;
        while listener.recv().await?.payload() != "last" {
            notices += 1;
        }
        ensure!(notices <= 2, "commits at one moment made {notices} notices");
        Ok(())
    }
}
