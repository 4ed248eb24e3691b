//! The relay's statements.
//!
//! Their only arguments are numbers and hexadecimal bytes, which are written into the text. So
//! they take one round trip, and are planned for the table's size of the moment, which swings
//! between nothing and millions of rows.

use std::collections::HashMap;
use std::fmt::Write;
use std::io;
use std::time::Duration;

use rktmq_producer::{Message, Queue};
use sqlx::Result;

use super::entry::{self, COLUMNS, FORMAT};
use crate::sql::{Dialect, Expected, PAGE, Place, Row, Table, hex, millis, unindexed};

/// The most rows that one query returns.
pub(super) const QUERY_ROWS: usize = 1000;
/// A larger message is left out of the first query for its page, which bounds that query's size.
const SMALL_BYTES: usize = 4096;

/// A row that the relay has read.
pub(super) struct Unsent {
    pub(super) head: Head,
    pub(super) content: Content,
}

/// What the relay needs to know of a row once its message is on its way.
#[derive(Clone, Copy, Debug)]
pub(super) struct Head {
    pub(super) seq: i64,
    /// The hash of the topic and the order key, if there is one.
    pub(super) key: Option<i64>,
    pub(super) failures: i64,
    /// Whether the row is `failed`, so that others may be held behind it.
    pub(super) is_retry: bool,
    pub(super) bytes: usize,
}

pub(super) enum Content {
    Message(Message),
    /// An earlier row of its key has failed.
    Blocked,
    Discarded,
    Damaged(sqlx::Error),
}

/// A row that a broker has acknowledged.
pub(super) struct SentRow {
    pub(super) seq: i64,
    sent_ms: i64,
    pub(super) message: Expected,
}

/// One relay's access to the table.
pub(super) struct Rows<DB: Dialect> {
    pub(super) table: Table<DB>,
    /// This relay's number in the lease.
    pub(super) owner: i64,
    pub(super) verify_after: Duration,
    pub(super) retention: Duration,
}

impl<DB: Dialect> Rows<DB> {
    /// The first rows in `state` that are due, other than those in `skip`, and whether there may
    /// be more. They hold about `max_bytes` at most.
    pub(super) async fn unsent(
        &self,
        state: &str,
        skip: &[i64],
        max_bytes: usize,
    ) -> Result<(Vec<Unsent>, bool)> {
        let size = "LENGTH(body) + LENGTH(properties)";
        let sql = format!(
            "SELECT seq, key_hash, failures, {COLUMNS}, {size} AS size, \
             CASE WHEN {size} <= {SMALL_BYTES} THEN properties END AS properties, \
             CASE WHEN {size} <= {SMALL_BYTES} THEN body END AS body, \
             (SELECT due_ms FROM <table> WHERE state = 'failed' ORDER BY due_ms LIMIT 1) AS any_failed \
             FROM <table> WHERE state = '{state}' AND due_ms <= <now> \
             AND format = {FORMAT} AND seq NOT IN ({}) ORDER BY due_ms, seq LIMIT {QUERY_ROWS}",
            list(skip)
        );
        let rows = self.table.fetch(&sql, &[]).await?;
        let first_failed = self.first_failed(&rows).await?;
        let (mut page, mut large, mut total) = (Vec::new(), HashMap::new(), 0);
        for row in &rows {
            if total >= max_bytes {
                break;
            }
            let size = row.optional_int("size")?;
            let head = Head {
                seq: row.int("seq")?,
                key: row.optional_int("key_hash")?,
                failures: row.int("failures")?,
                is_retry: state == "failed",
                bytes: size.unwrap_or(0) as usize,
            };
            let blocker = head.key.and_then(|key| first_failed.get(&key));
            let content = if blocker.is_some_and(|&seq| seq < head.seq) {
                Content::Blocked
            } else if size.is_none() {
                Content::Discarded
            } else if head.bytes > SMALL_BYTES {
                large.insert(head.seq, page.len());
                total += head.bytes;
                // Replaced below, unless the row is discarded or gone by then.
                Content::Discarded
            } else {
                total += head.bytes;
                content(row)
            };
            page.push(Unsent { head, content });
        }
        if !large.is_empty() {
            let sql = format!(
                "SELECT seq, {COLUMNS}, properties, body FROM <table> \
                 WHERE seq IN ({}) AND body IS NOT NULL",
                list(&large.keys().copied().collect::<Vec<i64>>())
            );
            for row in self.table.fetch(&sql, &[]).await? {
                page[large[&row.int("seq")?]].content = content(&row);
            }
        }
        let has_more = page.len() < rows.len() || rows.len() == QUERY_ROWS;
        Ok((page, has_more))
    }

    /// The number of the first failed row of each key on a page.
    ///
    /// As a subquery, this would be planned by statistics from before an outage, and could read
    /// all failed rows for every row of the page.
    async fn first_failed(&self, page: &[Row<DB>]) -> Result<HashMap<i64, i64>> {
        let mut keys: Vec<i64> = Vec::new();
        for row in page {
            if row.optional_int("any_failed")?.is_some() {
                keys.extend(row.optional_int("key_hash")?);
            }
        }
        if keys.is_empty() {
            return Ok(HashMap::new());
        }
        let sql = format!(
            "SELECT key_hash, MIN(seq) AS seq FROM <table> \
             WHERE key_hash IN ({}) AND state = 'failed' GROUP BY key_hash",
            list(&keys)
        );
        let rows = self.table.fetch(&sql, &[]).await?;
        rows.iter().map(|row| Ok((row.int("key_hash")?, row.int("seq")?))).collect()
    }

    pub(super) async fn mark_sent(&self, sent: &[(i64, Place)]) -> Result<()> {
        let mut queues: HashMap<&Queue, Vec<(i64, i64)>> = HashMap::new();
        for (seq, place) in sent {
            queues.entry(&place.queue).or_default().push((*seq, place.offset));
        }
        let mut statements = Vec::new();
        for (queue, rows) in queues {
            // The database walks the `CASE` for each row, so it must stay short.
            for page in rows.chunks(PAGE) {
                let mut offsets = String::new();
                for (seq, offset) in page {
                    let _ = write!(offsets, " WHEN {seq} THEN {offset}");
                }
                let numbers: Vec<i64> = page.iter().map(|(seq, _)| *seq).collect();
                statements.push(format!(
                    "<update> SET state = 'sent', due_ms = <now>, sent_broker = {}, \
                     sent_queue = {}, sent_offset = CASE seq{offsets} END WHERE seq IN ({})",
                    literal::<DB>(&queue.broker),
                    queue.id,
                    list(&numbers)
                ));
            }
        }
        self.change(statements).await
    }

    /// Notes each row's error, and how long it waits for its next attempt.
    pub(super) async fn mark_failed(&self, failed: &[(i64, String, Duration)]) -> Result<()> {
        let mut alike: HashMap<(&str, Duration), Vec<i64>> = HashMap::new();
        for (seq, error, pause) in failed {
            alike.entry((error, *pause)).or_default().push(*seq);
        }
        let statement = |((error, pause), numbers): ((&str, Duration), Vec<i64>)| {
            format!(
                "<update> SET state = 'failed', failures = failures + 1, error = {}, \
                 due_ms = CASE WHEN body IS NULL THEN 0 ELSE <now> + {} END WHERE seq IN ({})",
                literal::<DB>(error),
                millis(pause),
                list(&numbers)
            )
        };
        self.change(alike.into_iter().map(statement).collect()).await
    }

    pub(super) async fn hold(&self, rows: &[i64]) -> Result<()> {
        self.change_rows("<update> SET state = 'held', due_ms = 0", rows, None).await
    }

    /// Makes every row that waits behind these failed rows `ready`.
    pub(super) async fn release(&self, heads: &[Head]) -> Result<()> {
        let keys: Vec<i64> = heads.iter().filter_map(|head| head.key).collect();
        let own: Vec<i64> = heads.iter().map(|head| head.seq).collect();
        if keys.is_empty() {
            return Ok(());
        }
        let sql = format!(
            "SELECT seq FROM <table> WHERE key_hash IN ({}) AND (state = 'failed' OR state = 'held') \
             AND seq NOT IN ({}) ORDER BY key_hash, state, seq LIMIT {QUERY_ROWS}",
            list(&keys),
            list(&own)
        );
        loop {
            let rows = self.numbers(&sql).await?;
            self.change_rows("<update> SET state = 'ready', due_ms = 0", &rows, None).await?;
            if rows.len() < QUERY_ROWS {
                return Ok(());
            }
        }
    }

    pub(super) async fn delete_discarded(&self, rows: &[i64]) -> Result<()> {
        self.change_rows("<delete>", rows, Some("body IS NULL")).await
    }

    /// Makes a page of due timers `ready`. Returns how many, and whether there may be more.
    pub(super) async fn start_timers(&self) -> Result<(usize, bool)> {
        let sql = format!(
            "SELECT seq FROM <table> WHERE state = 'timer' AND due_ms <= <now> \
             AND format = {FORMAT} ORDER BY due_ms, seq LIMIT {QUERY_ROWS}"
        );
        let mut due = self.numbers(&sql).await?;
        let is_full = due.len() == QUERY_ROWS;
        if let Some(unlocked) = DB::SYNTAX.select_unlocked
            && !due.is_empty()
        {
            // A transaction that is cancelling one timer must not hold up the others.
            due = self.numbers(&unlocked.replace("<keys>", &list(&due))).await?;
        }
        if !due.is_empty() {
            // This one change is flushed. If a crash took it back, `cancel` could succeed for a
            // timer that has been sent.
            let start = format!(
                "<update> SET state = 'ready', due_ms = 0 WHERE seq IN ({}) AND {}",
                list(&due),
                unindexed("state = 'timer'")
            );
            self.table.execute(&start, &[]).await?;
        }
        Ok((due.len(), is_full && !due.is_empty()))
    }

    /// The next rows after `previous` that have been `sent` long enough to be looked for.
    pub(super) async fn unverified(&self, previous: Option<&SentRow>) -> Result<Vec<SentRow>> {
        let (time, seq) = previous.map_or((-1, 0), |row| (row.sent_ms, row.seq));
        self.sent(&format!(
            "due_ms <= <now> - {} AND due_ms >= {time} AND (due_ms > {time} OR seq > {seq}) \
             ORDER BY due_ms, seq LIMIT {QUERY_ROWS}",
            millis(self.verify_after)
        ))
        .await
    }

    /// The ordered messages that were last sent to a queue, newest first. `topic` is a valid name.
    pub(super) async fn last_sent(
        &self,
        topic: &str,
        queue: &Queue,
        limit: usize,
    ) -> Result<Vec<SentRow>> {
        self.sent(&format!(
            "topic = '{topic}' AND sent_broker = {} AND sent_queue = {} AND key_type <> 'none' \
             ORDER BY due_ms DESC, sent_offset DESC LIMIT {limit}",
            literal::<DB>(&queue.broker),
            queue.id
        ))
        .await
    }

    /// A broker, other than those `present`, that has acknowledged ordered messages of the topic
    /// which are not verified yet. `topic` is a valid name.
    pub(super) async fn absent_holder(
        &self,
        topic: &str,
        present: &[&str],
    ) -> Result<Option<String>> {
        let others: Vec<String> = present.iter().map(|broker| literal::<DB>(broker)).collect();
        let condition = format!(
            "topic = '{topic}' AND key_type <> 'none' AND broker IS NULL \
             AND sent_broker NOT IN ({}) LIMIT 1",
            others.join(", ")
        );
        let row = self.sent(&condition).await?.pop();
        Ok(row.map(|row| row.message.place.queue.broker.to_string()))
    }

    pub(super) async fn delete_delivered(&self, rows: &[i64]) -> Result<()> {
        self.change_rows("<delete>", rows, Some("state = 'sent'")).await
    }

    /// Has messages sent again at once, before anything else of their keys.
    pub(super) async fn mark_lost(&self, rows: &[i64]) -> Result<()> {
        if !rows.is_empty() {
            tracing::warn!(count = rows.len(), "messages were not found on their broker");
        }
        let change = format!(
            "<update> SET state = 'failed', due_ms = 0, failures = failures + 1, error = {}",
            literal::<DB>("a broker acknowledged the message, but it was not found there later")
        );
        self.change_rows(&change, rows, Some("state = 'sent'")).await
    }

    /// Deletes the cancelled timers that are past their retention.
    pub(super) async fn prune(&self) -> Result<u64> {
        let condition = format!(
            "state = 'cancelled' AND due_ms <= <now> - {} AND format = {FORMAT}",
            millis(self.retention)
        );
        self.table.prune("seq", Row::int_key, &condition, &[]).await
    }

    async fn sent(&self, condition: &str) -> Result<Vec<SentRow>> {
        let sql = format!(
            "SELECT seq, id, topic, sent_broker, sent_queue, sent_offset, due_ms, \
             <now> - due_ms AS age_ms FROM <table> \
             WHERE state = 'sent' AND format = {FORMAT} AND {condition}"
        );
        let mut page = Vec::new();
        for row in self.table.fetch(&sql, &[]).await? {
            let queue = Queue::new(row.utf8("sent_broker")?, row.int("sent_queue")? as u32);
            let message = Expected {
                topic: row.text("topic")?.into(),
                id: row.text("id")?.into(),
                place: Place { queue, offset: row.int("sent_offset")? },
                is_exact: true,
                age: row.duration("age_ms")?,
            };
            page.push(SentRow { seq: row.int("seq")?, sent_ms: row.int("due_ms")?, message });
        }
        Ok(page)
    }

    async fn numbers(&self, sql: &str) -> Result<Vec<i64>> {
        self.table.fetch(sql, &[]).await?.iter().map(|row| row.int("seq")).collect()
    }

    async fn change_rows(&self, change: &str, rows: &[i64], only_if: Option<&str>) -> Result<()> {
        if rows.is_empty() {
            return Ok(());
        }
        let mut statement = format!("{change} WHERE seq IN ({})", list(rows));
        if let Some(condition) = only_if {
            statement = format!("{statement} AND {}", unindexed(condition));
        }
        self.change(vec![statement]).await
    }

    /// Runs statements that end in a `WHERE` clause. Fails if this relay no longer has the lease.
    async fn change(&self, statements: Vec<String>) -> Result<()> {
        if statements.is_empty() {
            return Ok(());
        }
        // If a crash of the database takes these changes back, messages are only sent again.
        let mut sql = String::from(DB::SYNTAX.without_flush);
        let owner = self.owner;
        for statement in statements {
            let _ = write!(
                sql,
                "{statement} AND EXISTS (SELECT 1 FROM <table>_lease WHERE owner = {owner});"
            );
        }
        // Its callers would otherwise read the same rows again, and repeat their work.
        if self.table.execute(&sql, &[]).await? == 0 && !self.has_lease().await? {
            return Err(io::Error::other("another relay has taken the lease").into());
        }
        Ok(())
    }

    async fn has_lease(&self) -> Result<bool> {
        let sql = format!("SELECT owner FROM <table>_lease WHERE owner = {}", self.owner);
        Ok(!self.table.fetch(&sql, &[]).await?.is_empty())
    }
}

fn content<DB: Dialect>(row: &Row<DB>) -> Content {
    entry::read(row).map_or_else(Content::Damaged, Content::Message)
}

/// Numbers for `IN (..)`. SQL has no empty list, and no row has the number -1.
pub(super) fn list(numbers: &[i64]) -> String {
    let Some((first, rest)) = numbers.split_first() else { return "-1".into() };
    let mut list = first.to_string();
    for number in rest {
        let _ = write!(list, ",{number}");
    }
    list
}

/// Text as a literal for a column of bytes.
fn literal<DB: Dialect>(text: &str) -> String {
    let (before, after) = DB::SYNTAX.hex_literal;
    format!("{before}{}{after}", hex(text.as_bytes()))
}
