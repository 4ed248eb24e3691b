//! The thread that turns the input into messages and hands them to the producer.

use std::collections::HashSet;
use std::io::Read;
use std::sync::Arc;

use anyhow::{Context, Error, Result};
use rktmq_producer::{Delivery, Message, OrderKey, Producer, Queue, SendError};
use tokio::sync::{OwnedSemaphorePermit, Semaphore, mpsc};

use super::row::{Origin, Row};
use super::source::{Format, Item, Source};

/// The most bytes between reading and reporting. The producer's own bound is not enough when the
/// output is not read, since a failure holds its message until it is printed.
pub(super) const MAX_UNREPORTED_BYTES: usize = 16 << 20;
/// The least that a row counts as.
pub(super) const ROW_BYTES: usize = 1 << 10;

pub(super) enum Event {
    Row(u64, Admission, OwnedSemaphorePermit),
    End(Result<()>),
}

pub(super) enum Admission {
    Accepted(Delivery),
    Refused(SendError),
    Malformed(Error),
}

pub(super) struct Intake {
    pub(super) topic: String,
    pub(super) format: Format,
    pub(super) defaults: Row,
    pub(super) keeps_ids: bool,
    /// The topic's queues at the start.
    pub(super) queues: HashSet<Queue>,
    pub(super) producer: Producer,
    /// One permit for each of [`MAX_UNREPORTED_BYTES`]. Closed to stop the intake.
    pub(super) room: Arc<Semaphore>,
    pub(super) events: mpsc::Sender<Event>,
}

impl Intake {
    pub(super) async fn run(self, input: impl Read + 'static) {
        if let Some(end) = self.take_in(input).await.transpose() {
            let _ = self.events.send(Event::End(end)).await;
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
            if message.is_err()
                && let Some(key) = own_key.or_else(|| queue.map(key_of))
            {
                self.producer.pause(&self.topic, key);
            }
            if self.admit(line, message).await.is_none() {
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

    async fn admit(&self, line: u64, message: Result<Message>) -> Option<()> {
        let size = |message: &Message| message.body().len() + message.properties().as_str().len();
        let bytes = message.as_ref().map_or(0, size).clamp(ROW_BYTES, MAX_UNREPORTED_BYTES);
        let room = self.room.clone().acquire_many_owned(bytes as u32).await.ok()?;
        // A closed channel waits for its reserved slots, so no message is sent and not reported.
        let slot = self.events.reserve().await.ok()?;
        let admission = match message {
            Ok(message) => self.enqueue(message).await,
            Err(error) => Admission::Malformed(error),
        };
        slot.send(Event::Row(line, admission, room));
        Some(())
    }

    async fn enqueue(&self, message: Message) -> Admission {
        match self.producer.enqueue(message).await {
            Ok(delivery) => Admission::Accepted(delivery),
            Err(error) => {
                // The producer pauses a key by itself only for a message that it has admitted.
                if let Some(key) = error.messages().first().and_then(Message::ordered_by) {
                    self.producer.pause(&self.topic, key.clone());
                }
                Admission::Refused(error)
            }
        }
    }
}

fn key_of(queue: &Queue) -> OrderKey {
    queue.to_string().into()
}
