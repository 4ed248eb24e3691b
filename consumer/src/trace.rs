//! RocketMQ message trace: one record when a message is delivered, and one when it is settled.
//!
//! Records are a best effort. They wait in a bounded queue, and are dropped if it is full or if
//! no broker takes them.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::{Duration, SystemTime};

use rktmq_client::link::{RouteWatch, epoch_ms};
use rktmq_client::{Client, Error, ErrorKind};
use rktmq_protocol::property::{KEYS, MSG_REGION, TRACE_ON};
use rktmq_protocol::{IdGenerator, Message, MessageId, Prepared, SendRequest, name};
use tokio::sync::{mpsc, oneshot};

use crate::interceptor::{Delivered, Interceptor};
use crate::outcome::Outcome;

const GROUP: &str = "_INNER_TRACE_PRODUCER";
const MAX_WAITING: usize = 8192;
/// The most records in one message.
const MAX_RECORDS: usize = 128;
/// Brokers find records by a message's keys, which must fit into its properties.
const MAX_KEY_BYTES: usize = 16 << 10;
/// What Java writes for keys that are not there.
const ABSENT: &str = "null";

struct TraceRecord {
    text: String,
    /// The id and the keys of the message that it is about, joined by spaces.
    keys: String,
}

/// Makes the records.
pub(crate) struct Tracer {
    group: String,
    /// With a delivery's number, it makes the id that links the two records.
    id: MessageId,
    records: mpsc::Sender<TraceRecord>,
    dropped: Arc<AtomicU64>,
}

/// Sends them.
pub(crate) struct TraceWriter {
    client: Client,
    topic: String,
    route: RouteWatch,
    ids: IdGenerator,
    records: mpsc::Receiver<TraceRecord>,
    dropped: Arc<AtomicU64>,
    turn: usize,
}

pub(crate) fn start(
    client: &Client,
    group: &str,
    topic: &str,
) -> Result<(Tracer, TraceWriter), Error> {
    name::check_writable_topic(topic).map_err(|error| Error::from(error).context("trace"))?;
    let topic: String = client.link().namespace().topic(topic)?;
    let ((sender, records), ids) = (mpsc::channel(MAX_WAITING), IdGenerator::new());
    let dropped: Arc<AtomicU64> = Arc::default();
    let id = ids.next(epoch_ms(SystemTime::now()));
    let tracer = Tracer { group: group.into(), id, records: sender, dropped: dropped.clone() };
    let route = client.link().watch_send_route(&topic);
    let writer =
        TraceWriter { client: client.clone(), topic, route, ids, records, dropped, turn: 0 };
    Ok((tracer, writer))
}

impl Tracer {
    fn write(&self, delivered: &Delivered<'_>, fields: &[&str]) {
        let (message, properties) = (delivered.message, delivered.message.properties());
        if properties.get(TRACE_ON) == Some("false") {
            return;
        }
        let keys = format!("{} {}", message.id(), properties.get(KEYS).unwrap_or_default());
        if self
            .records
            .try_send(TraceRecord { text: fields.join("\u{1}") + "\u{2}", keys })
            .is_err()
        {
            self.dropped.fetch_add(1, Ordering::Relaxed);
        }
    }

    fn link_id(&self, delivered: &Delivered<'_>) -> String {
        format!("{}{:X}", self.id, delivered.number)
    }
}

impl Interceptor for Tracer {
    fn on_receive(&self, delivered: &Delivered<'_>) {
        let properties = delivered.message.properties();
        let fields: [&str; 8] = [
            "SubBefore",
            &epoch_ms(SystemTime::now()).to_string(),
            properties.get(MSG_REGION).unwrap_or("DefaultRegion"),
            &self.group,
            &self.link_id(delivered),
            delivered.message.id(),
            &(delivered.attempt - 1).to_string(),
            properties.get(KEYS).unwrap_or(ABSENT),
        ];
        self.write(delivered, &fields);
    }

    fn on_settle(&self, delivered: &Delivered<'_>, outcome: Outcome, elapsed: Duration) {
        let (success, result) =
            if outcome == Outcome::Ack { ("true", "0") } else { ("false", "4") };
        let fields: [&str; 9] = [
            "SubAfter",
            &self.link_id(delivered),
            delivered.message.id(),
            &elapsed.as_millis().min(i32::MAX as u128).to_string(),
            success,
            delivered.message.properties().get(KEYS).unwrap_or(ABSENT),
            result,
            &epoch_ms(SystemTime::now()).to_string(),
            &self.group,
        ];
        self.write(delivered, &fields);
    }
}

impl TraceWriter {
    /// Sends records until `stop` says so, and then those that wait.
    pub(crate) async fn run(mut self, mut stop: oneshot::Receiver<()>, report: impl Fn(Error)) {
        let mut records: Vec<TraceRecord> = Vec::new();
        loop {
            tokio::select! {
                biased;
                _ = &mut stop, if !self.records.is_closed() => self.records.close(),
                count = self.records.recv_many(&mut records, MAX_RECORDS) => {
                    if count == 0 {
                        return;
                    }
                    if let Err(error) = self.send(&std::mem::take(&mut records)).await {
                        report(error.context("trace records were dropped"));
                    }
                    if self.dropped.swap(0, Ordering::Relaxed) > 0 {
                        let text = "trace records were dropped, because they came too fast";
                        report(Error::new(ErrorKind::Busy, text));
                    }
                }
            }
        }
    }

    async fn send(&mut self, mut records: &[TraceRecord]) -> Result<(), Error> {
        while !records.is_empty() {
            let (mut count, mut key_bytes) = (1, records[0].keys.len());
            while count < records.len() && key_bytes + records[count].keys.len() <= MAX_KEY_BYTES {
                key_bytes += records[count].keys.len();
                count += 1;
            }
            self.send_message(&records[..count]).await?;
            records = &records[count..];
        }
        Ok(())
    }

    async fn send_message(&mut self, records: &[TraceRecord]) -> Result<(), Error> {
        let body: String = records.iter().map(|record| record.text.as_str()).collect();
        let mut keys: Vec<&str> =
            records.iter().flat_map(|one| one.keys.split_whitespace()).collect();
        keys.sort_unstable();
        keys.dedup();
        let message = keys.into_iter().fold(Message::new(&self.topic, body), Message::key);
        let now_ms = epoch_ms(SystemTime::now());
        let message = Prepared::new(message, self.ids.next(now_ms));

        let route = self.route.get().await?;
        route.check_writable()?;
        let mut queues =
            route.write_queues().iter().cycle().skip(self.turn % route.write_queues().len());
        self.turn += 1;
        let target = queues.find_map(|queue| Some((queue, route.master(&queue.broker)?)));
        let (queue, master) = target.expect("a writable route has a queue with a master");
        let request = SendRequest::new(GROUP, queue, now_ms, [&message])?;
        self.client.link().call(master, &request).await.map(drop)
    }
}
