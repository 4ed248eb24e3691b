//! The requests of a tap, and the decoding of a pop's answer.

use std::sync::Arc;
use std::time::Duration;

use rktmq_client::link::{Replica, parse};
use rktmq_client::{Error, ErrorKind, Filter};
use rktmq_protocol::consumer::TopicQueue;
use rktmq_protocol::name::RETRY_PREFIX;
use rktmq_protocol::pop::{
    self, ANY_QUEUE, AckAll, Acks, Hidden, Hide, Popped, Store, Watch, Watched,
};
use rktmq_protocol::{Compression, Frame, Records, ResponseCode, StoredMessage};
use tokio::time::Instant;

use super::Context;
use super::leases::{AckBatch, Change, Lot, expiry};
use crate::batch::{BATCH_OVERHEAD, Batch, Record};
use crate::budget::Account;
use crate::prepare;
use crate::retry::Failure;

/// An arriving message ends only one member's wait, and that member may have become busy since it began
/// to wait. So this bounds how long the message waits for another.
const WATCH_TIME: Duration = Duration::from_secs(1);

/// One topic on one broker.
pub(super) struct Outlet {
    pub(super) context: Arc<Context>,
    pub(super) topic: String,
    /// A queue that leads to the broker. The retry topic need not have a route yet.
    pub(super) home: TopicQueue,
    pub(super) account: Arc<Account>,
    pub(super) is_ordered: bool,
    filter: Filter,
    wire_group: String,
    wire_topic: String,
}

/// What a pop has brought.
#[derive(Default)]
pub(super) struct Haul {
    pub(super) lots: Vec<Lot>,
    pub(super) messages: usize,
    pub(super) bytes: usize,
    /// About how many messages are left.
    pub(super) rest: i64,
}

/// A lot's records before they are decompressed.
struct Raw {
    handle: pop::Handle,
    records: Vec<Record>,
    are_wanted: Vec<bool>,
}

impl Outlet {
    pub(super) fn new(context: Arc<Context>, topic: &str, home: TopicQueue) -> Self {
        Self {
            topic: topic.into(),
            home,
            account: context.budget.account(),
            // An unordered pop of the group's retry topic would leave a note whose topic the broker
            // fails to parse. It would then never again retry a message, of any group, whose note
            // lies behind that one. An ordered pop leaves no note.
            is_ordered: context.settings.is_ordered(topic)
                || context.settings.is_retry_topic(topic),
            filter: context.settings.filters[topic].clone(),
            wire_group: context.brokers.wire_name(&context.settings.group),
            wire_topic: context.brokers.wire_name(topic),
            context,
        }
    }

    fn master(&self) -> Result<Replica, Error> {
        self.context.brokers.last_master(&self.home)
    }

    /// Waits a while for a message. A pop could wait too, but it would then take the message even if
    /// this member had since become busy, frozen or closed.
    pub(super) async fn watch(&self) -> Result<Watched, Error> {
        let request = Watch {
            consumer_group: self.wire_group.clone(),
            topic: self.wire_topic.clone(),
            queue_id: ANY_QUEUE,
            poll_ms: WATCH_TIME.as_millis() as i64,
            born_ms: 0,
            ordered: self.is_ordered,
        };
        let (to, deadline) = (self.master()?.address, self.context.brokers.link().deadline());
        let answer =
            self.context.pool.request(&to, Frame::request(&request), deadline + WATCH_TIME);
        parse(&to, &answer.await?)
    }

    pub(super) async fn pop(&self, queue_id: i32, count: u32) -> Result<Haul, Error> {
        let invisible_for = self.context.settings.invisible_for;
        let subscription = (self.filter != Filter::all()).then(|| self.filter.subscription("", 0));
        let request = pop::Pop {
            consumer_group: self.wire_group.clone(),
            topic: self.wire_topic.clone(),
            queue_id,
            max_messages: count,
            invisible_ms: invisible_for.as_millis() as i64,
            expression_type: subscription.as_ref().map(|it| it.expression_type.clone()),
            expression: subscription.map(|it| it.expression),
            ordered: self.is_ordered,
            ..pop::Pop::default()
        };
        let (to, sent_at) = (self.master()?.address, Instant::now());
        // The messages of an answer that is given up stay hidden, so this waits while they are of use.
        let deadline = sent_at + (invisible_for / 2).min(Duration::from_secs(15));
        let mut answer = self.context.pool.request(&to, Frame::request(&request), deadline).await?;
        if answer.response_code() == ResponseCode::POLLING_TIMEOUT {
            answer.code = ResponseCode::SUCCESS.0;
        }
        let header: Popped = parse(&to, &answer)?;
        let lots = header.lots().map_err(|error| Error::new(ErrorKind::BrokenResponse, error))?;
        let mut haul = Haul { rest: header.rest.unwrap_or(0), ..Haul::default() };
        let raw = self.decompress(self.split(lots, Records::new(answer.body))).await;
        for Raw { handle, mut records, are_wanted } in
            raw.into_iter().filter(|it| !it.records.is_empty())
        {
            let queue = TopicQueue {
                topic: self.topic.clone(),
                queue_id: handle.queue_id,
                ..self.home.clone()
            };
            prepare::finish(&self.context, &queue, &mut records);
            let bytes = BATCH_OVERHEAD + records.iter().map(Record::bytes).sum::<usize>();
            haul.messages += records.len();
            haul.bytes += bytes;
            let topic = handle.store.topic(&self.context.settings.group, &self.topic);
            let queue = Arc::new(TopicQueue { topic, ..queue });
            let batch = Batch { queue, records, charge: Some(self.account.charge(bytes)) };
            haul.lots.push(Lot::new(
                batch,
                handle,
                &are_wanted,
                expiry(sent_at, invisible_for),
                Instant::now(),
            ));
        }
        Ok(haul)
    }

    /// Gives each record its place in the header's lists, which have the body's order. The records cannot
    /// tell: by default a broker gives a retry the name of its first topic.
    fn split(&self, lots: Vec<pop::Lot>, records: Records) -> Vec<Raw> {
        let mut records = records.peekable();
        let mut all: Vec<Raw> = Vec::with_capacity(lots.len());
        for pop::Lot { mut handle, messages } in lots {
            // A broker marks any topic as a retry topic by its name, even the one that was asked for.
            if self.context.settings.is_retry_topic(&self.topic) {
                handle.store = Store::Topic;
            }
            let capacity = messages.len();
            let mut raw = Raw {
                handle,
                records: Vec::with_capacity(capacity),
                are_wanted: Vec::with_capacity(capacity),
            };
            let mut has_hole = false;
            // Earlier pops are no attempts: a message may only have waited for its key.
            for (offset, _) in messages {
                let is_there = |found: &Result<_, _>| {
                    found.as_ref().map_or(true, |it: &StoredMessage| {
                        it.queue_offset == offset && it.queue_id as u32 == handle.queue_id
                    })
                };
                let found = records
                    .next_if(is_there)
                    .map(|it| it.map_or_else(Record::damaged, Record::intact));
                let readable = found
                    .filter(|it| it.damage.is_some() || Compression::can_read(it.message.sys_flag));
                // It comes again when its lease runs out, and in order nothing may pass it.
                let Some(mut record) = readable else {
                    self.report_unread(
                        offset,
                        "is missing from its answer, or in an unknown compression format",
                    );
                    has_hole = true;
                    continue;
                };
                if has_hole && self.is_ordered {
                    continue;
                }
                record.message.queue_offset = offset;
                if handle.store != Store::Topic {
                    record.message.topic = self.wire_topic.as_str().into();
                }
                // Brokers compare only the hashes of tags.
                let is_wanted =
                    record.damage.is_some() || self.filter.accepts(|| record.message.tag());
                raw.are_wanted.push(is_wanted);
                raw.records.push(record);
            }
            all.push(raw);
        }
        all
    }

    /// What would take the answer over the whole budget is left to come again, in smaller pops.
    async fn decompress(&self, mut all: Vec<Raw>) -> Vec<Raw> {
        if !all.iter().flat_map(|raw| &raw.records).any(Record::is_compressed) {
            return all;
        }
        let mut room = self.context.settings.max_bytes;
        let pool = self.context.bodies.clone();
        let job = tokio::task::spawn_blocking(move || {
            for raw in &mut all {
                let (done, added) = if room > 0 {
                    prepare::decompress(&mut raw.records, room, &pool)
                } else {
                    (0, 0)
                };
                raw.records.truncate(done);
                room = room.saturating_sub(added);
            }
            all
        });
        job.await.unwrap_or_default()
    }

    fn report_unread(&self, offset: i64, problem: &str) {
        let text =
            format!("offset {offset} of {} on {} {problem}", self.topic, self.home.broker_name);
        self.context.events.error(Error::new(ErrorKind::BrokenResponse, text));
    }

    pub(super) async fn ack(&self, batch: &AckBatch) -> Result<(), Error> {
        let acks = batch.entries.iter().map(|(handle, offsets)| {
            Acks::new(&self.wire_group, &self.wire_topic, *handle, offsets.iter().copied())
        });
        let request = AckAll { broker_name: self.home.broker_name.clone(), acks: acks.collect() };
        match self.context.brokers.link().call(&self.master()?.address, &request).await {
            // An ordered queue has gone on without one of them. The others were taken.
            Err(error) if error.code() == Some(ResponseCode::MESSAGE_ILLEGAL) => Ok(()),
            result => result,
        }
    }

    pub(super) async fn change(&self, change: &Change) -> Result<Hidden, Error> {
        let Change { handle, offset, .. } = *change;
        let request = Hide {
            consumer_group: self.wire_group.clone(),
            topic: handle.store.topic(&self.wire_group, &self.wire_topic),
            queue_id: handle.queue_id,
            offset,
            handle: handle.text(&self.home.broker_name, offset),
            invisible_ms: change.hide_for.as_millis() as i64,
            is_no_failure: change.is_no_failure,
        };
        let answer = self.context.brokers.link().call(&self.master()?.address, &request).await;
        answer.map_err(|error| match request.topic.strip_prefix(RETRY_PREFIX) {
            // Access control takes the rest of a retry topic's name for that of a group.
            Some(group) if error.kind() == ErrorKind::Denied => error.context(format_args!(
                "the account needs the right to subscribe as the group {group}"
            )),
            _ => error,
        })
    }

    pub(super) async fn copy(&self, failure: &Failure) {
        failure.store(&self.context, &self.home).await;
    }
}
