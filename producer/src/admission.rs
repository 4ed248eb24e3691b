//! From a caller's message to a record that holds room. All of this runs on the caller's task.

use std::time::Duration;

use rktmq_client::{Error, ErrorKind};
use rktmq_protocol::{Compression, InvalidInput, Message, Prepared, SendRequest};
use tokio::sync::{Semaphore, SemaphorePermit};

use crate::engine::Command;
use crate::record::{Contents, Listener, Record};
use crate::{Outcome, Producer, SendError, Sent, epoch_ms, telemetry};

/// Compressing less takes about as long as handing it to another thread.
const INLINE_COMPRESSION_BYTES: usize = 16 << 10;

/// Both memory bounds in one queue of callers: a message costs its size, but at least its share
/// of the bytes under the count limit.
pub(crate) struct Room {
    pub(crate) permits: Semaphore,
    pub(crate) capacity: usize,
    share: usize,
}

impl Room {
    /// What a semaphore can hold and hand out at once.
    pub(crate) const MAX: usize =
        if usize::BITS > 32 { u32::MAX as usize } else { Semaphore::MAX_PERMITS };

    pub(crate) fn new(max_bytes: usize, max_messages: usize) -> Self {
        let share = max_bytes / max_messages;
        // Whole shares keep the count exact. No message is as small as 64 bytes.
        let capacity = if share >= 64 { share * max_messages } else { max_bytes };
        Self { permits: Semaphore::new(capacity), capacity, share }
    }

    pub(crate) fn used(&self) -> usize {
        self.capacity - self.permits.available_permits()
    }
}

impl Producer {
    /// Checks the messages and fixes their ids.
    pub(crate) fn prepare(
        &self,
        first: Message,
        rest: Vec<Message>,
        listener: Listener,
    ) -> Result<Record, SendError> {
        let (setup, now_ms) = (&self.inner.setup, epoch_ms());
        let span = telemetry::span(setup, &first, 1 + rest.len());
        let mut verdict = Ok(());
        let mut prepare = |mut message: Message| {
            if verdict.is_ok() && !setup.options.interceptors.0.is_empty() {
                let _entered = span.enter();
                verdict = setup.options.interceptors.ask(|hook| hook.before_send(&mut message));
            }
            Prepared::new(message, self.inner.ids.next(now_ms))
        };
        let (first, rest) =
            (prepare(first), rest.into_iter().map(prepare).collect::<Vec<Prepared>>());
        let mut record = setup.spent.boxed(Contents {
            batchable: setup.options.batching
                && rest.is_empty()
                && first.batch_obstacle().is_none(),
            first,
            rest,
            listener,
            span,
            cost: 0,
            wire_size: 0,
            pinned: false,
            // The producer's task sets these two, and reads the clock once for many records.
            admitted: self.inner.started,
            sequence: 0,
            timeout: setup.options.timeout,
            history: None,
        });
        // Nobody would hear that a batch of one-way messages was refused.
        record.batchable &= !record.is_oneway();
        record.wire_size = record.messages().map(Prepared::wire_size).sum();
        match verdict.and_then(|()| Ok(self.check(&mut record)?)) {
            Ok(()) => Ok(record),
            Err(cause) => Err(self.refuse(*record, cause)),
        }
    }

    fn check(&self, record: &mut Contents) -> Result<(), InvalidInput> {
        SendRequest::check(record.messages())?;
        let first = record.first.message();
        let goes_elsewhere = |other: &Message| {
            other.ordered_by() != first.ordered_by() || other.chosen_queue() != first.chosen_queue()
        };
        if record.rest.iter().map(Prepared::message).any(goes_elsewhere) {
            return Err(InvalidInput::new(
                "batch",
                "its messages have different order keys or queues",
            ));
        }
        let room = &self.inner.setup.room;
        let cost: usize =
            record.messages().map(|message| message.wire_size().max(room.share)).sum();
        if cost > room.capacity {
            let problem = "it can never fit the producer's max_bytes and max_messages";
            return Err(InvalidInput::new(
                "size",
                format_args!("at {} bytes {problem}", record.wire_size),
            ));
        }
        record.cost = cost as u32;
        Ok(())
    }

    /// Compresses, waits for room and hands the record to the producer's task. Nothing is sent
    /// or held if this is dropped before it ends.
    pub(crate) async fn admit(&self, mut record: Record) -> Result<(), SendError> {
        let options = &self.inner.setup.options;
        let is_large = record.first.message().body().len() >= options.compress_from;
        // One flag covers all of a batch, and compression may not help each member.
        if let Some(format) = options.compression.filter(|_| is_large && record.rest.is_empty()) {
            Box::pin(self.compress(&mut record, format)).await;
        }
        let room = self.inner.setup.room.permits.acquire_many(record.cost).await;
        self.hand_over(record, room.ok())
    }

    /// As [`admit`](Self::admit), but it neither compresses nor waits.
    pub(crate) fn try_admit(&self, record: Record) -> Result<(), SendError> {
        let room = self.inner.setup.room.permits.try_acquire_many(record.cost);
        self.hand_over(record, room.ok())
    }

    fn hand_over(
        &self,
        record: Record,
        room: Option<SemaphorePermit<'_>>,
    ) -> Result<(), SendError> {
        let refused = |record: Record| {
            self.refuse(*record, Error::new(ErrorKind::Closed, "the producer is closed"))
        };
        let Some(room) = room else { return Err(refused(record)) };
        match self.inner.commands.send(Command::Send(record)) {
            Err(tokio::sync::mpsc::error::SendError(Command::Send(record))) => Err(refused(record)),
            _ => {
                // The ledger gives the permits back with the result.
                room.forget();
                Ok(())
            }
        }
    }

    async fn compress(&self, record: &mut Contents, format: Compression) {
        let body = record.first.message().body().clone();
        let packed = if Compression::looks_futile(&body) {
            None
        } else if body.len() < INLINE_COMPRESSION_BYTES {
            format.compress(&body)
        } else {
            let _turn = self.inner.compressors.acquire().await;
            tokio::task::spawn_blocking(move || format.compress(&body)).await.unwrap_or(None)
        };
        if let Some(packed) = packed {
            // The plain body is kept as well, to be handed back after a failure.
            let held = (record.wire_size + packed.len()).min(self.inner.setup.room.capacity);
            record.cost = record.cost.max(held as u32);
            record.first.set_compressed(format, packed);
            record.wire_size = record.first.wire_size();
        }
    }

    pub(crate) fn refuse(&self, record: Contents, cause: Error) -> SendError {
        let failure = Err((&cause, Outcome::NotStored));
        for prepared in record.messages() {
            let (message, id) = (prepared.message(), prepared.id());
            let sent = Sent { message, id, result: failure, elapsed: Duration::ZERO };
            telemetry::report(&self.inner.setup, &record.span, &sent);
        }
        SendError::new(cause, Outcome::NotStored, 0, record.first, record.rest)
    }
}
