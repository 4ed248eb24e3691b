//! The thread that turns the input into messages.

use std::collections::HashSet;
use std::io::Read;
use std::sync::Arc;

use anyhow::{Context, Error, Result};
use rktmq_producer::{Message, OrderKey, Queue};
use tokio::sync::{Semaphore, mpsc};

use super::admission::Event;
use super::row::{Origin, Row};
use super::source::{Format, Item, Source};

/// The most bytes between reading and reporting. The producer's own bound is not enough when the
/// output is not read, since a failure holds its message until it is printed.
pub(super) const MAX_UNREPORTED_BYTES: usize = 16 << 20;
/// The least that a row counts as.
pub(super) const ROW_BYTES: usize = 1 << 10;

pub(super) enum Parsed {
    Message(Message),
    /// With the order key whose later rows must not be sent.
    Malformed(Error, Option<OrderKey>),
}

pub(super) struct Intake {
    pub(super) topic: String,
    pub(super) format: Format,
    pub(super) defaults: Row,
    pub(super) keeps_ids: bool,
    /// The topic's queues at the start.
    pub(super) queues: HashSet<Queue>,
    /// One permit for each of [`MAX_UNREPORTED_BYTES`]. Closed to stop the intake.
    pub(super) room: Arc<Semaphore>,
    pub(super) events: mpsc::UnboundedSender<Event<Parsed>>,
}

impl Intake {
    pub(super) async fn run(self, input: impl Read + 'static) {
        if let Some(end) = self.take_in(input).await.transpose() {
            let _ = self.events.send(Event::End(end));
        }
    }

    /// `None` if it was told to stop.
    async fn take_in(&self, input: impl Read + 'static) -> Result<Option<()>> {
        let mut source = Source::open(input, self.format)?;
        while let Some(Item { line, row, error }) = source.next()? {
            let origin: Option<Origin> = row.origin();
            let own_key = row.order_key.as_ref().or(self.defaults.order_key.as_ref());
            let own_key: Option<OrderKey> = own_key.map(|key| key.0.clone());
            // Java's senders keep an order by their choice of queue, and store no key. So a copy
            // keeps the order of the queue that it was read from.
            let picks_queue =
                own_key.is_some() || row.priority.is_some() || self.defaults.priority.is_some();
            let queue: Option<&Queue> =
                origin.as_ref().map(|it| &it.queue).filter(|_| !picks_queue);
            let message = error.map_or_else(|| self.message(row, origin.as_ref(), queue), Err);
            let parsed = match message {
                Ok(message) => Parsed::Message(message),
                Err(error) => Parsed::Malformed(error, own_key.or_else(|| queue.map(key_of))),
            };
            if self.pass_on(line, parsed).await.is_none() {
                return Ok(None);
            }
        }
        Ok(Some(()))
    }

    fn message(
        &self,
        mut row: Row,
        origin: Option<&Origin>,
        queue: Option<&Queue>,
    ) -> Result<Message> {
        if self.keeps_ids && row.id.is_none() {
            row.id =
                Some(origin.context("--keep-ids needs rows that read has printed")?.id.clone());
        }
        let mut message = row.into_message(&self.topic, &self.defaults)?;
        if let Some(queue) = queue {
            message = message.unstored_order_key(key_of(queue));
            if self.queues.contains(queue) {
                message = message.queue(queue.clone());
            }
        }
        Ok(message)
    }

    async fn pass_on(&self, line: u64, row: Parsed) -> Option<()> {
        let bytes: usize = match &row {
            Parsed::Message(message) => message.body().len() + message.properties().as_str().len(),
            Parsed::Malformed(..) => 0,
        };
        let permits = bytes.clamp(ROW_BYTES, MAX_UNREPORTED_BYTES) as u32;
        let room = self.room.clone().acquire_many_owned(permits).await.ok()?;
        self.events.send(Event::Row(line, row, room)).ok()
    }
}

fn key_of(queue: &Queue) -> OrderKey {
    queue.to_string().into()
}
