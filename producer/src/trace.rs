//! RocketMQ message trace. Each record is a message for a second, small pipeline on the same
//! client, which bounds, batches and drains them like any others.

use std::fmt::Display;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use rktmq_client::{Client, Error};
use rktmq_protocol::property::TRAN_MSG;
use rktmq_protocol::{Message, Properties, name};

use crate::epoch_ms;
use crate::interceptor::{Interceptor, Sent};
use crate::meters::Meters;
use crate::pipeline::Pipeline;
use crate::receipt::Durability;
use crate::record::Call;
use crate::settings::Settings;
use crate::transaction_end::{TransactionEnd, TransactionState};

const GROUP: &str = "_INNER_TRACE_PRODUCER";
const MAX_BYTES: usize = 4 << 20;
const MAX_RECORDS: usize = 8192;
const DEFAULT_REGION: &str = "DefaultRegion";
/// What Java writes for a tag or keys that are not there.
const ABSENT: &str = "null";
const NORMAL: u8 = 0;
const HALF: u8 = 1;
const COMMITTED: u8 = 2;
const DELAYED: u8 = 3;

#[derive(Clone)]
pub(crate) struct Trace {
    pipeline: Arc<Pipeline>,
    topic: String,
    /// The traced producer's.
    group: String,
    dropped: Dropped,
}

#[derive(Clone)]
struct Dropped(Arc<AtomicU64>, Meters);

impl Interceptor for Dropped {
    fn after_send(&self, sent: &Sent<'_>) {
        if sent.result.is_err() {
            self.0.fetch_add(1, Ordering::Relaxed);
            self.1.dropped_trace();
        }
    }
}

impl Trace {
    pub(crate) fn start(client: &Client, group: &str, topic: &str) -> Result<Self, Error> {
        name::check_writable_topic(topic).map_err(|error| Error::from(error).context("trace"))?;
        let dropped = Dropped(Arc::default(), Meters::new(group));
        let mut settings =
            Settings { max_bytes: MAX_BYTES, max_messages: MAX_RECORDS, ..Settings::default() };
        settings.interceptors.push(dropped.clone());
        let pipeline = Pipeline::start(client.clone(), GROUP.into(), settings, async |_| {})?;
        Ok(Self { pipeline: pipeline.into(), topic: topic.into(), group: group.into(), dropped })
    }

    pub(crate) fn dropped(&self) -> u64 {
        self.dropped.0.load(Ordering::Relaxed)
    }

    pub(crate) async fn close_within(&self, limit: Duration) {
        let _ = self.pipeline.close_within(limit).await;
    }

    pub(crate) fn recalled(&self, topic: &str, id: &str) {
        let fields: [&dyn Display; 7] =
            [&"Recall", &epoch_ms(), &DEFAULT_REGION, &self.group, &topic, &id, &true];
        self.write(id, Properties::new(""), &fields);
    }

    /// The record can be found by the id and the keys of the message that it is about.
    fn write(&self, id: &str, traced: Properties<'_>, fields: &[&dyn Display]) {
        let fields: Vec<String> = fields.iter().map(ToString::to_string).collect();
        let message = Message::new(&self.topic, fields.join("\u{1}") + "\u{2}").key(id);
        let message = traced.keys().fold(message, Message::key);
        if let Ok(submission) = self.pipeline.prepare(message, Vec::new(), Call::Enqueued) {
            let _ = self.pipeline.admit_now(submission);
        }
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
        let cost = sent.elapsed.as_millis() as i64;
        let fields: [&dyn Display; 14] = [
            &"Pub",
            &(epoch_ms() - cost),
            &response.region.as_deref().unwrap_or(DEFAULT_REGION),
            &self.group,
            &message.topic(),
            sent.id,
            &properties.tag().unwrap_or(ABSENT),
            &keys(properties),
            receipt.broker_address(),
            &message.body().len(),
            &cost,
            &kind,
            &receipt.offset_id().map_or(ABSENT.into(), |id| id.to_string()),
            &(receipt.durability() == Durability::Ok),
        ];
        self.write(sent.id.as_str(), properties, &fields);
    }

    fn after_end(&self, end: &TransactionEnd<'_>, result: Result<(), &Error>) {
        if result.is_err_and(|error| !error.maybe_sent()) {
            return;
        }
        let fields: [&dyn Display; 13] = [
            &"EndTransaction",
            &epoch_ms(),
            &DEFAULT_REGION,
            &self.group,
            &end.topic,
            &end.id,
            &end.properties.tag().unwrap_or(ABSENT),
            &keys(end.properties),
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
        self.write(end.id, end.properties, &fields);
    }
}

fn keys(properties: Properties<'_>) -> &str {
    properties.get(rktmq_protocol::property::KEYS).unwrap_or(ABSENT)
}
