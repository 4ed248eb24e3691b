//! RocketMQ message trace: a record for each send, each end of a transaction and each recall.

use std::fmt::Display;
use std::sync::Arc;

use rktmq_client::link::TraceWriter;
use rktmq_client::{Client, Error};
use rktmq_protocol::OffsetId;
use rktmq_protocol::property::{KEYS, TRAN_MSG};

use crate::epoch_ms;
use crate::interceptor::{Interceptor, Sent};
use crate::meters::Meters;
use crate::receipt::Durability;
use crate::transaction_end::{TransactionEnd, TransactionState};

const ABSENT: &str = TraceWriter::ABSENT;
const DEFAULT_REGION: &str = TraceWriter::DEFAULT_REGION;
const NORMAL: u8 = 0;
const HALF: u8 = 1;
const COMMITTED: u8 = 2;
const DELAYED: u8 = 3;

#[derive(Clone)]
pub(crate) struct Trace {
    pub(crate) writer: Arc<TraceWriter>,
    topic: String,
    /// The traced producer's.
    group: String,
}

impl Trace {
    pub(crate) fn start(client: &Client, group: &str, topic: &str) -> Result<Self, Error> {
        let meters = Meters::new(group);
        let writer = TraceWriter::start(client.link(), topic, move |records, error| {
            meters.dropped_traces(records);
            tracing::debug!(records, "{error}");
        })?;
        Ok(Self { writer: writer.into(), topic: topic.into(), group: group.into() })
    }

    pub(crate) fn recalled(&self, topic: &str, id: &str) {
        let fields: [&dyn Display; 7] =
            [&"Recall", &epoch_ms(), &DEFAULT_REGION, &self.group, &topic, &id, &true];
        self.writer.write(id, None, &fields);
    }
}

impl Interceptor for Trace {
    fn after_send(&self, sent: &Sent<'_>) {
        let Ok(Some(receipt)) = sent.result else { return };
        let (message, response) = (sent.message, &receipt.ack.response);
        if response.trace_on == Some(false) || message.topic() == self.topic {
            return;
        }
        let properties = message.properties();
        let kind = match (properties.get(TRAN_MSG), message.is_delayed()) {
            (Some(_), _) => HALF,
            (None, true) => DELAYED,
            (None, false) => NORMAL,
        };
        let (cost, keys) = (sent.elapsed.as_millis() as i64, properties.get(KEYS));
        let offset_id: Option<OffsetId> = receipt.offset_id();
        let fields: [&dyn Display; 14] = [
            &"Pub",
            &(epoch_ms() - cost),
            &response.region.as_deref().unwrap_or(DEFAULT_REGION),
            &self.group,
            &message.topic(),
            sent.id,
            &properties.tag().unwrap_or(ABSENT),
            &keys.unwrap_or(ABSENT),
            receipt.broker_address(),
            &message.body().len(),
            &cost,
            &kind,
            offset_id.as_ref().map_or(&ABSENT, |id| id),
            &(receipt.durability() == Durability::Ok),
        ];
        self.writer.write(sent.id.as_str(), keys, &fields);
    }

    fn after_end(&self, end: &TransactionEnd<'_>, result: Result<(), &Error>) {
        if result.is_err_and(|error| !error.maybe_sent()) {
            return;
        }
        let keys: Option<&str> = end.properties.get(KEYS);
        let fields: [&dyn Display; 13] = [
            &"EndTransaction",
            &epoch_ms(),
            &DEFAULT_REGION,
            &self.group,
            &end.topic,
            &end.id,
            &end.properties.tag().unwrap_or(ABSENT),
            &keys.unwrap_or(ABSENT),
            end.broker,
            &COMMITTED,
            &end.transaction_id.unwrap_or(end.id),
            &match end.state {
                TransactionState::Commit => "COMMIT_MESSAGE",
                TransactionState::Rollback => "ROLLBACK_MESSAGE",
                TransactionState::Unknown => "UNKNOW",
            },
            &end.from_check,
        ];
        self.writer.write(end.id, keys, &fields);
    }
}
