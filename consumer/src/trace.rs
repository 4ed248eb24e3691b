//! RocketMQ message trace: one record when a message is delivered, and one when it is settled.

use std::fmt::Display;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use rktmq_client::link::{TraceWriter, epoch_ms};
use rktmq_protocol::property::{KEYS, MSG_REGION, TRACE_ON};
use rktmq_protocol::{IdGenerator, MessageId, StoredMessage};

use crate::interceptor::{Delivered, Interceptor};
use crate::outcome::Outcome;

pub(crate) struct Tracer {
    writer: Arc<TraceWriter>,
    group: String,
    /// With a delivery's number, it makes the id that links the two records.
    id: MessageId,
}

impl Tracer {
    pub(crate) fn new(writer: Arc<TraceWriter>, group: &str) -> Self {
        let id: MessageId = IdGenerator::new().next(epoch_ms(SystemTime::now()));
        Self { writer, group: group.into(), id }
    }
}

/// What the records say of a message.
struct Subject<'a> {
    id: &'a str,
    keys: Option<&'a str>,
    region: &'a str,
}

impl<'a> Subject<'a> {
    /// `None` if the message's broker has turned trace off.
    fn of(message: &'a StoredMessage) -> Option<Self> {
        let mut subject =
            Self { id: message.id(), keys: None, region: TraceWriter::DEFAULT_REGION };
        for (name, value) in message.properties().iter() {
            match name {
                KEYS => subject.keys = Some(value),
                MSG_REGION => subject.region = value,
                TRACE_ON if value == "false" => return None,
                _ => {}
            }
        }
        Some(subject)
    }
}

impl Interceptor for Tracer {
    fn on_receive(&self, delivered: &Delivered<'_>) {
        let Some(Subject { id, keys, region }) = Subject::of(delivered.message) else { return };
        let fields: [&dyn Display; 8] = [
            &"SubBefore",
            &epoch_ms(SystemTime::now()),
            &region,
            &self.group,
            &format_args!("{}{:X}", self.id, delivered.number),
            &id,
            &(delivered.attempt - 1),
            &keys.unwrap_or(TraceWriter::ABSENT),
        ];
        self.writer.write(id, keys, &fields);
    }

    fn on_settle(&self, delivered: &Delivered<'_>, outcome: Outcome, elapsed: Duration) {
        let Some(Subject { id, keys, .. }) = Subject::of(delivered.message) else { return };
        let (success, result) =
            if outcome == Outcome::Ack { ("true", "0") } else { ("false", "4") };
        let fields: [&dyn Display; 9] = [
            &"SubAfter",
            &format_args!("{}{:X}", self.id, delivered.number),
            &id,
            &(elapsed.as_millis().min(i32::MAX as u128) as i32),
            &success,
            &keys.unwrap_or(TraceWriter::ABSENT),
            &result,
            &epoch_ms(SystemTime::now()),
            &self.group,
        ];
        self.writer.write(id, keys, &fields);
    }
}
