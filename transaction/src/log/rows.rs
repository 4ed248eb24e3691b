//! The log's rows, and every statement on them.

use std::time::Duration;

use rktmq_producer::{Client, Message, Properties, Queue, Receipt};
use sqlx::Result;

use super::{LogError, TransactionLog};
use crate::sql::Value::{self, Bytes, Int, Text};
use crate::sql::{Dialect, Expected, PAGE, Place, Row, Table, millis};

/// The layout of the rows that this release writes. Others are left alone.
const FORMAT: i64 = 1;
const COLUMNS: &str = "id, format, producer_group, state, changed_ms, broker, topic, queue_id, flag, properties, body";
/// In a `sent` row, this separates the broker's name from the queue and the offset after it.
const SEPARATOR: char = '\u{1}';

/// What the database says of a transaction, for good.
pub(super) enum State {
    /// It has committed. `broker` got its half message.
    Committed {
        broker: String,
    },
    /// A broker has also been told, and the message is still to be found there.
    Sent {
        broker: String,
    },
    Delivered,
    Fenced,
}

/// A message that a broker was told to deliver.
pub(super) struct SentRow {
    pub(super) message: Expected,
    changed_ms: i64,
}

/// A committed message that no broker has delivered.
pub(super) struct OverdueRow {
    pub(super) id: String,
    /// Its topic, and its broker if it has chosen a queue.
    pub(super) destination: (String, Option<Vec<u8>>),
    changed_ms: i64,
}

/// One group's rows.
pub(super) struct Rows<DB: Dialect> {
    pub(super) log: TransactionLog<DB>,
    table: Table<DB>,
    group: String,
}

impl<DB: Dialect> Rows<DB> {
    /// The most rows that [`sent`](Self::sent) returns.
    pub(super) const SENT_PAGE: usize = 1000;

    /// `limit` is how long a statement may take.
    pub(super) fn new(
        log: TransactionLog<DB>,
        client: &Client,
        group: &str,
        limit: Duration,
    ) -> Self {
        let (v1, v2) = (&client.link().namespace().v1, &client.link().namespace().v2);
        Self { table: log.table.clone().limited(limit), log, group: format!("{v2}%{v1}%{group}") }
    }

    pub(super) fn error(&self, cause: sqlx::Error) -> LogError {
        LogError::Database { table: self.table.name().into(), cause }
    }

    pub(super) async fn check_columns(&self) -> Result<()> {
        self.table.check_columns(COLUMNS).await
    }

    /// Adds a message's row to the user's transaction, unless that has ended. A fence makes this a
    /// unique violation.
    pub(super) async fn record(
        &self,
        db: &mut DB::Connection,
        message: &Message,
        half: &Receipt,
    ) -> Result<bool> {
        let row = format!("?, {FORMAT}, ?, 'committed', <now>, ?, ?, ?, ?, ?, ?");
        let values = [
            Text(half.id().as_str()),
            Text(&self.group),
            Bytes(half.queue().broker.as_bytes()),
            Text(message.topic()),
            Int(message.chosen_queue().map(|queue| queue.id.into())),
            Int(Some(message.user_flag().into())),
            Bytes(message.properties().as_str().as_bytes()),
            Bytes(message.body()),
        ];
        self.table.insert_if_open(db, COLUMNS, &row, &values).await
    }

    /// Finds a transaction's row, or else makes sure that it can never have one. Fails while
    /// another connection is between writing the row and committing it.
    pub(super) async fn decide(&self, id: &str) -> Result<State> {
        if let Some(state) = self.find(id).await? {
            return Ok(state);
        }
        let fence = format!(
            "INSERT INTO <table> (id, format, producer_group, state, changed_ms) \
             SELECT ?, {FORMAT}, ?, 'fenced', <now>{}",
            DB::SYNTAX.after_fence
        );
        match self.table.execute(&fence, &[Text(id), Text(&self.group)]).await {
            Ok(_) => {
                tracing::debug!(id, "fenced the transaction");
                Ok(State::Fenced)
            }
            Err(error) if is_taken(&error) => self.find(id).await?.ok_or(error),
            Err(error) => Err(error),
        }
    }

    async fn find(&self, id: &str) -> Result<Option<State>> {
        let sql = "SELECT format, state, broker FROM <table> WHERE id = ?";
        let sql = format!("{sql}{}", DB::SYNTAX.after_read);
        let rows = self.table.fetch(&sql, &[Text(id)]).await?;
        let Some(row) = rows.first() else { return Ok(None) };
        Ok(Some(match (row.int("format")?, row.text("state")?) {
            (FORMAT, "committed") => State::Committed { broker: row.utf8("broker")? },
            (FORMAT, "sent") => State::Sent { broker: read_place(row)?.queue.broker.to_string() },
            (FORMAT, "delivered") => State::Delivered,
            (FORMAT, "fenced") => State::Fenced,
            _ => return Err(sqlx::Error::Decode("the row is from a newer release".into())),
        }))
    }

    /// Notes where to look for some messages. Without the note, they are only sent once more.
    pub(super) async fn mark_sent(&self, ids: &[&str], place: &Place) -> Result<()> {
        let Place { queue, offset } = place;
        let place = format!("{}{SEPARATOR}{}{SEPARATOR}{offset}", queue.broker, queue.id);
        let sql = "<update> SET state = 'sent', changed_ms = <now>, broker = ? \
                   WHERE CASE WHEN state IN ('committed', 'sent') THEN 1 END = 1 AND id IN (<keys>)";
        let ids: Vec<Value<'_>> = ids.iter().copied().map(Text).collect();
        self.table.execute_for(sql, &[Bytes(place.as_bytes())], &ids).await.map(drop)
    }

    /// The next rows after `previous` that have been `sent` long enough to be looked for.
    pub(super) async fn sent(&self, previous: Option<&SentRow>) -> Result<Vec<SentRow>> {
        let sql = format!(
            "SELECT id, topic, broker, changed_ms FROM <table> \
             WHERE producer_group = ? AND state = 'sent' AND format = {FORMAT} \
             AND changed_ms <= <now> - ? AND changed_ms >= ? AND (changed_ms > ? OR id > ?) \
             ORDER BY changed_ms, id LIMIT {}",
            Self::SENT_PAGE
        );
        let (time, id) = previous.map_or((-1, ""), |row| (row.changed_ms, &row.message.id));
        let (age, time) = (Int(Some(millis(self.log.verify_after))), Int(Some(time)));
        let mut page = Vec::new();
        for row in self.table.fetch(&sql, &[Text(&self.group), age, time, time, Text(id)]).await? {
            let message = Expected {
                topic: row.text("topic")?.into(),
                id: row.text("id")?.into(),
                place: read_place(&row)?,
                is_exact: false,
            };
            page.push(SentRow { message, changed_ms: row.int("changed_ms")? });
        }
        Ok(page)
    }

    /// Drops the messages of rows whose delivery is proven.
    pub(super) async fn mark_delivered(&self, ids: &[&str]) -> Result<u64> {
        let sql = "<update> SET state = 'delivered', changed_ms = <now>, properties = NULL, \
                   body = NULL WHERE state = 'sent' AND id IN (<keys>)";
        let ids: Vec<Value<'_>> = ids.iter().copied().map(Text).collect();
        self.table.execute_for(sql, &[], &ids).await
    }

    /// Makes a row overdue for recovery, unless it has been sent again since it was read.
    pub(super) async fn mark_lost(&self, row: &SentRow) -> Result<()> {
        let sql = "<update> SET state = 'committed', changed_ms = 0, broker = ? \
                   WHERE id = ? AND state = 'sent' AND changed_ms = ?";
        let broker = Bytes(row.message.place.queue.broker.as_bytes());
        let values = [broker, Text(&row.message.id), Int(Some(row.changed_ms))];
        self.table.execute(sql, &values).await.map(drop)
    }

    /// Up to a [`PAGE`] of committed messages after `previous` that have waited too long.
    pub(super) async fn overdue(&self, previous: Option<&OverdueRow>) -> Result<Vec<OverdueRow>> {
        let sql = format!(
            "SELECT id, topic, broker, queue_id, changed_ms FROM <table> \
             WHERE producer_group = ? AND state = 'committed' AND format = {FORMAT} \
             AND changed_ms <= <now> - ? AND changed_ms >= ? AND (changed_ms > ? OR id > ?) \
             ORDER BY changed_ms, id LIMIT {PAGE}"
        );
        let (time, id) = previous.map_or((-1, ""), |row| (row.changed_ms, &row.id));
        let (age, time) = (Int(Some(millis(self.log.recover_after))), Int(Some(time)));
        let mut page = Vec::new();
        for row in self.table.fetch(&sql, &[Text(&self.group), age, time, time, Text(id)]).await? {
            let broker = row.optional_int("queue_id")?.map(|_| row.bytes("broker")).transpose()?;
            let destination = (row.text("topic")?.into(), broker);
            page.push(OverdueRow {
                id: row.text("id")?.into(),
                destination,
                changed_ms: row.int("changed_ms")?,
            });
        }
        Ok(page)
    }

    /// Takes an overdue message for sending again. Restarting its wait keeps other processes
    /// off it, and lets them have it if this one dies.
    pub(super) async fn claim(&self, id: &str) -> Result<Option<Message>> {
        let waiting = "WHERE id = ? AND state = 'committed'";
        let claim =
            format!("<update> SET changed_ms = <now> {waiting} AND changed_ms <= <now> - ?");
        let values = [Text(id), Int(Some(millis(self.log.recover_after)))];
        if self.table.execute(&claim, &values).await? == 0 {
            return Ok(None);
        }
        let sql = format!("SELECT {COLUMNS} FROM <table> {waiting}");
        let rows = self.table.fetch(&sql, &[Text(id)]).await?;
        let Some(row) = rows.first() else { return Ok(None) };
        let mut message =
            Message::new(row.text("topic")?, row.bytes("body")?).flag(row.int("flag")? as i32);
        for (name, value) in Properties::new(&row.utf8("properties")?).iter() {
            // The transaction is over, and through the proxy this would put off the delivery.
            if name != "CHECK_IMMUNITY_TIME_IN_SECONDS" {
                message = message.system_property(name, value);
            }
        }
        if let Some(queue) = row.optional_int("queue_id")? {
            message = message.queue(Queue::new(row.utf8("broker")?, queue as u32));
        }
        Ok(Some(message.id(id)))
    }

    /// Notes which broker got a new half message. A check through the proxy does not say.
    pub(super) async fn set_broker(&self, id: &str, broker: &str) -> Result<()> {
        let sql = "<update> SET broker = ? WHERE id = ? AND state = 'committed'";
        self.table.execute(sql, &[Bytes(broker.as_bytes()), Text(id)]).await.map(drop)
    }

    /// How many rows are in a state.
    pub(super) async fn count(&self, state: &str) -> Result<u64> {
        let sql = "SELECT COUNT(*) AS total FROM <table> WHERE producer_group = ? AND state = ?";
        let rows = self.table.fetch(sql, &[Text(&self.group), Text(state)]).await?;
        Ok(rows.first().ok_or(sqlx::Error::RowNotFound)?.int("total")? as u64)
    }

    /// Deletes the delivered rows and the fences that are past their retention.
    pub(super) async fn prune(&self) -> Result<u64> {
        let condition = format!(
            "producer_group = ? AND state = ? AND changed_ms <= <now> - ? AND format = {FORMAT}"
        );
        let mut pruned = 0;
        for state in ["delivered", "fenced"] {
            let values = [Text(&self.group), Text(state), Int(Some(millis(self.log.retention)))];
            pruned +=
                self.table.prune("id", Row::text_key, "changed_ms", &condition, &values).await?;
        }
        Ok(pruned)
    }
}

/// Whether an insert failed because the id has a row.
pub(super) fn is_taken(error: &sqlx::Error) -> bool {
    error.as_database_error().is_some_and(|error| error.is_unique_violation())
}

fn read_place<DB: Dialect>(row: &Row<DB>) -> Result<Place> {
    let text = row.utf8("broker")?;
    let mut parts = text.rsplitn(3, SEPARATOR);
    let mut read = || {
        let (offset, queue) = (parts.next()?.parse().ok()?, parts.next()?.parse().ok()?);
        Some(Place { queue: Queue::new(parts.next()?, queue), offset })
    };
    read().ok_or_else(|| sqlx::Error::Decode("a sent row names no queue and offset".into()))
}
