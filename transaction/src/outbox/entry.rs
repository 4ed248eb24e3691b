//! A message as a row of the outbox: the table's format.

use std::time::Duration;

use rktmq_producer::protocol::property::{self, DELAY, KEYS, TAGS, TRAN_MSG, UNIQ_KEY};
use rktmq_producer::protocol::property::{TIMER_DELAY_MS, TIMER_DELAY_SEC, TIMER_DELIVER_MS};
use rktmq_producer::{DelayLevel, InvalidInput, Message, OrderKey, Properties, Queue};
use sqlx::Result;

use crate::sql::Value::{self, Bytes, Int, NullBytes, Text};
use crate::sql::{Dialect, Row, Table, millis, short_digest};

/// The layout of the rows that this release writes. Others are left alone.
pub(super) const FORMAT: i64 = 1;
/// The columns that [`read`] needs, besides `properties` and `body`.
pub(super) const COLUMNS: &str = "id, topic, key_type, order_key, broker, queue_id, flag";

const DELAYS: [&str; 4] = [DELAY, TIMER_DELAY_SEC, TIMER_DELAY_MS, TIMER_DELIVER_MS];

/// The statements that create the outbox and, last, its lease.
pub(super) fn schema<DB: Dialect>(table: &Table<DB>) -> String {
    let (name, syntax) = (table.name(), DB::SYNTAX);
    let (serial, blob, options) = (syntax.serial, syntax.blob, syntax.table_options);
    // The relay's usual statements touch neither of these, where the database allows that.
    let (inline, separate) = table.partial_indexes(&[
        ("id", "id", "state = 'timer' OR state = 'cancelled'"),
        ("key", "key_hash, state, seq", "state = 'failed' OR state = 'held'"),
    ]);
    format!(
        "CREATE TABLE IF NOT EXISTS {name} (
    seq         {serial},
    format      BIGINT       NOT NULL,
    id          VARCHAR(128) NOT NULL,
    state       VARCHAR(16)  NOT NULL,
    due_ms      BIGINT       NOT NULL,
    since_ms    BIGINT       NOT NULL,
    topic       VARCHAR(255) NOT NULL,
    key_hash    BIGINT,
    key_type    VARCHAR(16)  NOT NULL,
    order_key   {blob},
    broker      {blob},
    queue_id    BIGINT,
    flag        BIGINT       NOT NULL,
    properties  {blob},
    body        {blob},
    failures    BIGINT       NOT NULL,
    error       {blob},
    sent_broker {blob},
    sent_queue  BIGINT,
    sent_offset BIGINT,
    UNIQUE (state, due_ms, seq){inline}
){options};
{separate}CREATE TABLE IF NOT EXISTS {name}_lease (
    id         BIGINT NOT NULL PRIMARY KEY,
    owner      BIGINT NOT NULL,
    expires_ms BIGINT NOT NULL
){options}"
    )
}

/// When a message may be sent.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Due {
    Now,
    /// Milliseconds from now, by the database's clock.
    After(i64),
    /// Epoch milliseconds.
    At(i64),
}

/// Reports what no broker would accept from the relay, and returns when the message is due.
pub(super) fn check(message: &Message) -> Result<Due, InvalidInput> {
    message.validate()?;
    let properties = message.properties();
    if properties.get(TRAN_MSG).is_some() {
        return Err(InvalidInput::new("message", "the outbox sends no half messages"));
    }
    if message.chosen_queue().is_some_and(|queue| i32::try_from(queue.id).is_err()) {
        return Err(InvalidInput::new("queue", "its id is over 2,147,483,647"));
    }
    for name in DELAYS {
        let Some(text) = properties.get(name) else { continue };
        let number: u64 = text.parse().map_err(|error| InvalidInput::new("delay", error))?;
        return Ok(match name {
            DELAY => {
                // As on a broker, a level past the table counts as its last.
                let level = DelayLevel(number.min(DelayLevel::HOURS_2.0.into()) as u32);
                Due::After(millis(level.default_duration().unwrap_or_default()))
            }
            TIMER_DELAY_SEC => Due::After(millis(Duration::from_secs(number))),
            TIMER_DELAY_MS => Due::After(millis(Duration::from_millis(number))),
            _ => Due::At(millis(Duration::from_millis(number))),
        });
    }
    Ok(Due::Now)
}

/// Adds the row of a message that has an id and has passed [`check`].
pub(super) async fn insert<DB: Dialect>(
    table: &Table<DB>,
    db: &mut DB::Connection,
    message: &Message,
    due: Due,
) -> Result<()> {
    let (state, due_ms, since_ms, times) = match due {
        Due::Now => ("ready", "0", "<now>", vec![]),
        Due::After(delay) => ("timer", "<now> + ?", "<now> + ?", vec![delay; 2]),
        Due::At(time) => ("timer", "?", "CASE WHEN ? > <now> THEN ? ELSE <now> END", vec![time; 3]),
    };
    let sql = format!(
        "INSERT INTO <table> (format, state, failures, due_ms, since_ms, {COLUMNS}, key_hash, \
         properties, body) \
         VALUES ({FORMAT}, '{state}', 0, {due_ms}, {since_ms}, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?)"
    );
    let mut properties = message.properties().with(UNIQ_KEY, "");
    if due != Due::Now {
        for name in DELAYS {
            properties = Properties::new(&properties).with(name, "");
        }
    }
    let (key, queue) = (message.ordered_by(), message.chosen_queue());
    let mut values: Vec<Value<'_>> = times.into_iter().map(|time| Int(Some(time))).collect();
    values.extend([
        Text(message.chosen_id().unwrap_or_default()),
        Text(message.topic()),
        Text(key.map_or("none", key_type)),
        key.map_or(NullBytes, |key| Bytes(key.as_str().as_bytes())),
        queue.map_or(NullBytes, |queue| Bytes(queue.broker.as_bytes())),
        Int(queue.map(|queue| queue.id.into())),
        Int(Some(message.user_flag().into())),
        Int(key.map(|key| short_digest(&[message.topic().as_bytes(), key.as_str().as_bytes()]))),
        Bytes(properties.as_bytes()),
        Bytes(message.body()),
    ]);
    table.execute_in(db, &sql, &values).await.map(drop)
}

/// The message in a row, under its id and without its delay.
pub(super) fn read<DB: Dialect>(row: &Row<DB>) -> Result<Message> {
    let mut message =
        Message::new(row.text("topic")?, row.bytes("body")?).flag(row.int("flag")? as i32);
    // A message with any `system_property` is never batched, so that is the last resort.
    for (name, value) in Properties::new(&row.utf8("properties")?).iter() {
        message = match name {
            TAGS => message.tag(value),
            KEYS => value.split(' ').fold(message, Message::key),
            _ if property::is_reserved(name) => message.system_property(name, value),
            _ => message.property(name, value),
        };
    }
    if row.text("key_type")? != "none" {
        let key = read_key(row.text("key_type")?, &row.utf8("order_key")?);
        let damaged = || sqlx::Error::Decode("the order key is not of its type".into());
        message = message.order_key(key.ok_or_else(damaged)?);
    }
    if let Some(queue) = row.optional_int("queue_id")? {
        message = message.queue(Queue::new(row.utf8("broker")?, queue as u32));
    }
    Ok(message.id(row.text("id")?))
}

/// Keys with the same text pick different queues if their types differ, as in Java.
fn key_type(key: &OrderKey) -> &'static str {
    for name in ["int", "long"] {
        if read_key(name, key.as_str()).as_ref() == Some(key) {
            return name;
        }
    }
    "text"
}

fn read_key(key_type: &str, text: &str) -> Option<OrderKey> {
    match key_type {
        "text" => Some(text.into()),
        "int" => text.parse::<i32>().ok().map(OrderKey::from),
        "long" if text.starts_with('-') => text.parse::<i64>().ok().map(OrderKey::from),
        "long" => text.parse::<u64>().ok().map(OrderKey::from),
        _ => None,
    }
}

#[cfg(test)]
mod tests {
    use std::time::UNIX_EPOCH;

    use super::*;

    #[test]
    fn an_order_key_keeps_its_queue() {
        let keys: [OrderKey; 9] = [
            "42".into(),
            "+42".into(),
            "订单".into(),
            42.into(),
            (-42).into(),
            (-42_i64).into(),
            u32::MAX.into(),
            u64::MAX.into(),
            i64::MIN.into(),
        ];
        for key in keys {
            assert_eq!(read_key(key_type(&key), key.as_str()), Some(key));
        }
    }

    #[test]
    fn every_kind_of_delay_is_a_timer() {
        let message = || Message::new("orders", "x");
        let year = Duration::from_secs(365 * 86_400);
        for (message, due) in [
            (message(), Due::Now),
            (message().delay_level(DelayLevel::SECONDS_5), Due::After(5000)),
            (message().delay_level(DelayLevel(99)), Due::After(7_200_000)),
            (message().deliver_after(year), Due::After(31_536_000_000)),
            (message().deliver_at(UNIX_EPOCH + year), Due::At(31_536_000_000)),
            (message().system_property(TIMER_DELAY_SEC, "3"), Due::After(3000)),
        ] {
            assert_eq!(check(&message).unwrap(), due);
        }
    }
}
