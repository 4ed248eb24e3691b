//! A message as a row of the outbox: the table's format.

use std::time::Duration;

use rktmq_producer::protocol::property::{self, DELAY, KEYS, TAGS, TRAN_MSG, UNIQ_KEY};
use rktmq_producer::protocol::property::{TIMER_DELAY_MS, TIMER_DELAY_SEC, TIMER_DELIVER_MS};
use rktmq_producer::{Bytes, DelayLevel, InvalidInput, Message, OrderKey, Properties, Queue};

use crate::sql::{Dialect, Row, SqlValue, millis, short_digest};

type Damage = Box<dyn std::error::Error + Send + Sync>;

/// The layout of the rows that this release writes. Others are left alone.
pub(super) const FORMAT: i64 = 1;
/// The columns that [`read`] needs, besides `properties` and `body`.
pub(super) const COLUMNS: &str = "id, topic, key_type, order_key, broker, queue_id, flag";

const DELAYS: [&str; 4] = [DELAY, TIMER_DELAY_SEC, TIMER_DELAY_MS, TIMER_DELIVER_MS];

/// The columns of a new row, and an expression for each.
pub(super) const NEW_COLUMNS: &str = "format, failures, state, due_ms, since_ms, id, topic, key_type, \
                                      order_key, broker, queue_id, flag, key_hash, properties, body";

/// Notes among a row's properties. They have no value, so any reader of properties passes them over.
const INTERCEPTED: &str = "RKTMQ_INTERCEPTED\u{1}\u{2}";
const UNSTORED_KEY: &str = "RKTMQ_UNSTORED_KEY\u{1}\u{2}";
/// Comes first if interceptors have changed the topic or the body. A relay that knows nothing of
/// these notes would change them again. This is not UTF-8, so such a relay holds the row's key back.
const REWRITTEN: &[u8] = b"\xFE";

/// A message in the table.
#[derive(Clone, Debug)]
pub(super) struct Entry {
    pub(super) message: Message,
    /// The interceptors have seen it, and must not see it again.
    pub(super) is_intercepted: bool,
}

/// When a message may be sent.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Due {
    Now,
    /// Milliseconds from now, by the database's clock.
    After(i64),
    /// Epoch milliseconds.
    At(i64),
}

/// Reports what no broker would accept from the relay, and returns when the message is due.
fn check(message: &Message) -> Result<Due, InvalidInput> {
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

pub(super) fn new_row<DB: Dialect>() -> String {
    // A time is so many times the database's clock, and so many milliseconds more.
    let since = format!("{}(<now>, ? * <now> + ?)", DB::SYNTAX.greatest);
    format!("{FORMAT}, 0, ?, ? * <now> + ?, {since}, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?")
}

/// The arguments of [`new_row`], for a message that has an id.
pub(super) fn values(entry: &Entry, is_rewritten: bool) -> Result<Vec<SqlValue>, InvalidInput> {
    let message = &entry.message;
    let due = check(message)?;
    let (state, clocks, milliseconds) = match due {
        Due::Now => ("ready", 0, 0),
        Due::After(delay) => ("timer", 1, delay),
        Due::At(time) => ("timer", 0, time),
    };
    let mut properties = message.properties().with(UNIQ_KEY, "");
    if due != Due::Now {
        for name in DELAYS {
            properties = Properties::new(&properties).with(name, "");
        }
    }
    let notes = [
        (is_rewritten, REWRITTEN),
        (entry.is_intercepted, INTERCEPTED.as_bytes()),
        (message.hides_order_key(), UNSTORED_KEY.as_bytes()),
    ];
    let mut stored: Vec<u8> =
        notes.iter().filter(|(holds, _)| *holds).flat_map(|(_, note)| *note).copied().collect();
    stored.extend_from_slice(properties.as_bytes());

    let int = |number: i64| SqlValue::Int(Some(number));
    let bytes = |text: Option<&str>| SqlValue::Bytes(text.map(|text| Bytes::from(text.to_owned())));
    let key = message.ordered_by();
    let queue = message.chosen_queue();
    Ok(vec![
        SqlValue::Text(state.into()),
        int(clocks),
        int(milliseconds),
        int(clocks),
        int(milliseconds),
        SqlValue::Text(message.chosen_id().unwrap_or_default().into()),
        SqlValue::Text(message.topic().into()),
        SqlValue::Text(key.map_or("none", key_type).into()),
        bytes(key.map(OrderKey::as_str)),
        bytes(queue.map(|queue| &*queue.broker)),
        SqlValue::Int(queue.map(|queue| queue.id.into())),
        int(message.user_flag().into()),
        SqlValue::Int(key.map(|key| key_hash(message.topic(), key.as_str().as_bytes()))),
        SqlValue::Bytes(Some(stored.into())),
        SqlValue::Bytes(Some(message.body().clone())),
    ])
}

pub(super) fn key_hash(topic: &str, order_key: &[u8]) -> i64 {
    short_digest(&[topic.as_bytes(), order_key])
}

/// The message in a row, under its id and without its delay. Any program may have written the row,
/// so whatever is not clear is refused.
pub(super) fn read<DB: Dialect>(row: &Row<DB>, body: Vec<u8>) -> Result<Entry, Damage> {
    let flag = i32::try_from(row.int("flag")?).map_err(|_| "its flag has more than 32 bits")?;
    let mut message = Message::new(row.text("topic")?, body).flag(flag);

    let stored = row.bytes("properties")?;
    let properties = str::from_utf8(stored.strip_prefix(REWRITTEN).unwrap_or(&stored));
    let properties = properties.map_err(|_| "its properties are not UTF-8")?;
    if properties.split_terminator('\u{2}').any(|entry| !entry.contains('\u{1}')) {
        return Err("a property has no byte 0x01 between its name and its value".into());
    }
    // A message with any `system_property` is never batched, so that is the last resort.
    for (name, value) in Properties::new(properties).iter() {
        message = match name {
            TAGS => message.tag(value),
            KEYS => message.keys(value.split(' ')),
            _ if property::is_reserved(name) => message.system_property(name, value),
            _ => message.property(name, value),
        };
    }
    let is_intercepted = properties.starts_with(INTERCEPTED);
    let hides_key = properties.trim_start_matches(INTERCEPTED).starts_with(UNSTORED_KEY);

    let key_type = row.text("key_type")?;
    let key = row.utf8("order_key")?;
    if key_type != "none" || !key.is_empty() {
        let problem = || format!("its order key is not of its key_type {key_type:?}");
        let key = read_key(key_type, &key).ok_or_else(problem)?;
        message = if hides_key { message.unstored_order_key(key) } else { message.order_key(key) };
    }
    if let Some(id) = row.optional_int("queue_id")? {
        let id = u32::try_from(id).map_err(|_| "its queue_id is out of range")?;
        let broker = row.utf8("broker")?;
        if broker.is_empty() {
            return Err("it has a queue_id and no broker".into());
        }
        message = message.queue(Queue::new(broker, id));
    }
    let message = message.id(row.text("id")?);
    check(&message)?;
    Ok(Entry { message, is_intercepted })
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
