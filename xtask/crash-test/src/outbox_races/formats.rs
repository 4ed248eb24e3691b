//! A released outbox, with a row in every state. Later releases must open this; never edit it.

use anyhow::{Result, ensure};
use rktmq_transaction::{Message, SqlError};

use super::{Stage, TOPIC};
use crate::database::{Database, Sql, ask};

/// `<text>` stands for bytes. The hash is that of the key "a".
const ROWS: &str = "INSERT INTO staged (format, id, state, due_ms, since_ms, topic, key_hash, key_type,
    order_key, broker, queue_id, flag, properties, body, failures, error, sent_broker, sent_queue, sent_offset)
VALUES
(1, 'SENT', 'sent', 1700000000000, 1, 'orders', 7660023723545791928, 'text', <a>, NULL, NULL, 0, <>, <x>, 0, NULL, <broker-a>, 0, 0),
(1, 'FAILED', 'failed', 1700000000000, 1, 'orders', 7660023723545791928, 'text', <a>, NULL, NULL, 0, <>, <x>, 2, <busy>, NULL, NULL, NULL),
(1, 'HELD', 'held', 0, 1, 'orders', 7660023723545791928, 'text', <a>, NULL, NULL, 0, <>, <x>, 0, NULL, NULL, NULL, NULL),
(1, 'READY', 'ready', 0, 1, 'orders', NULL, 'none', NULL, NULL, NULL, -7, <TAGS\u{1}paid\u{2}city\u{1}杭州\u{2}>, <\0x>, 0, NULL, NULL, NULL, NULL),
(1, 'DUE', 'timer', 1700000000000, 1, 'orders', NULL, 'none', NULL, <broker-a>, 0, 0, <>, <x>, 0, NULL, NULL, NULL, NULL),
(1, 'WAITING', 'timer', 9000000000000, 1, 'orders', NULL, 'none', NULL, NULL, NULL, 0, <>, <x>, 0, NULL, NULL, NULL, NULL),
(1, 'CANCELLED', 'cancelled', 1700000000000, 1, 'orders', NULL, 'none', NULL, NULL, NULL, 0, NULL, NULL, 0, NULL, NULL, NULL, NULL),
(1, 'DISCARDED', 'failed', 0, 1, 'orders', -7363666397227409438, 'text', <b>, NULL, NULL, 0, <>, NULL, 1, <illegal>, NULL, NULL, NULL),
(2, 'NEWER', 'ready', 0, 1, 'orders', NULL, 'none', NULL, NULL, NULL, 0, <>, <x>, 0, NULL, NULL, NULL, NULL);
INSERT INTO staged_lease VALUES (1, 77, 1700000000000)";

/// The released tables are migration 1.
fn tables(database: Database) -> &'static str {
    match database {
        Database::Sqlite => {
            include_str!("../../../../transaction/migrations/sqlite/0001_outbox.sql")
        }
        Database::Mariadb | Database::Mysql => {
            include_str!("../../../../transaction/migrations/mysql/0001_outbox.sql")
        }
        Database::Postgres | Database::Pgbouncer => {
            include_str!("../../../../transaction/migrations/postgres/0001_outbox.sql")
        }
    }
}

fn with_literals(database: Database, template: &str) -> String {
    let mut sql = String::new();
    for (index, part) in template.split(['<', '>']).enumerate() {
        let digits: String = part.bytes().map(|byte| format!("{byte:02x}")).collect();
        match index % 2 {
            0 => sql += part,
            _ if database.is_postgres() => sql += &format!("'\\x{digits}'"),
            _ => sql += &format!("X'{digits}'"),
        }
    }
    sql
}

impl<DB: Sql> Stage<'_, DB> {
    pub(super) async fn format_1_opens_whole(&self) -> Result<()> {
        let database = self.instance.database;
        self.relay.close().await;
        ask(&self.pool, "DROP TABLE staged; DROP TABLE staged_lease; DROP TABLE staged_queues")
            .await?;
        ask(&self.pool, &tables(database).replace("rktmq_outbox", "staged")).await?;
        ask(&self.pool, &with_literals(database, ROWS)).await?;
        let refused = self.outbox.relay(&self.producer).await;
        ensure!(matches!(refused, Err(SqlError::NeedsMigration { number: 2, .. })), "{refused:?}");
        let failed = self.outbox.failed(9).await?;
        ensure!(matches!(&failed[..], [one] if one.error == "busy"), "{failed:?}");

        self.outbox.create_table().await?;
        let relay = self.outbox.relay(&self.producer).await?;
        let left = "SELECT id FROM staged ORDER BY seq";
        let is_done = async || Ok(ask(&self.pool, left).await? == ["WAITING", "NEWER"]);
        crate::until("the end of the rows", is_done).await?;
        relay.close().await;

        // The broker does not have the sent message, so that goes first in its key.
        let mut ids = self.ids();
        ensure!(ids.len() == 5 && ids.contains(&"DUE".into()), "{ids:?}");
        ids.retain(|id| id != "DUE" && id != "READY");
        ensure!(ids == ["SENT", "FAILED", "HELD"], "{ids:?}");
        let ready = Message::new(TOPIC, "\0x").tag("paid").property("city", "杭州").flag(-7);
        ensure!(self.arrival(&"READY".into()).await? == ready, "the message changed");
        ensure!(self.outbox.cancel(&mut self.pool.begin().await?, "WAITING").await?, "no timer");
        Ok(())
    }
}
