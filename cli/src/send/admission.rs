//! The task that hands messages to the producer. It compresses one while the next is being read.

use anyhow::{Error, Result};
use rktmq_producer::{Delivery, Message, Producer, SendError};
use tokio::sync::{OwnedSemaphorePermit, mpsc};

use super::intake::Parsed;

/// What the reader of the input, and then this task, pass on.
pub(super) enum Event<T> {
    /// With its line, and its share of the bytes that may be unreported.
    Row(u64, T, OwnedSemaphorePermit),
    End(Result<()>),
}

pub(super) enum Admission {
    Accepted(Delivery),
    Refused(SendError),
    Malformed(Error),
}

pub(super) async fn admit_all(
    producer: Producer,
    topic: String,
    mut rows: mpsc::UnboundedReceiver<Event<Parsed>>,
    results: mpsc::Sender<Event<Admission>>,
) {
    while let Some(event) = rows.recv().await {
        // A closed channel waits for its reserved slots, so no message is sent and not reported.
        let Ok(slot) = results.reserve().await else { return };
        slot.send(match event {
            // An interrupt also stops the rows that have been read ahead.
            Event::Row(_, _, room) if room.semaphore().is_closed() => return,
            Event::Row(line, row, room) => {
                Event::Row(line, admit(&producer, &topic, row).await, room)
            }
            Event::End(end) => Event::End(end),
        });
    }
}

/// The producer pauses a key by itself only for a message that it has admitted.
async fn admit(producer: &Producer, topic: &str, row: Parsed) -> Admission {
    let (key, failure) = match row {
        Parsed::Malformed(error, key) => (key, Admission::Malformed(error)),
        Parsed::Message(message) => match producer.enqueue(message).await {
            Ok(delivery) => return Admission::Accepted(delivery),
            Err(error) => {
                let key = error.messages().first().and_then(Message::ordered_by).cloned();
                (key, Admission::Refused(error))
            }
        },
    };
    if let Some(key) = key {
        producer.pause(topic, key);
    }
    failure
}
