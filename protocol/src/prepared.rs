//! A message on its way to the wire.

use bytes::Bytes;

use crate::{Compression, InvalidInput, Message, MessageId, batch, id, name};

/// A message with what stays fixed across attempts to send it: its id and its compressed body.
#[derive(Clone, Debug)]
pub struct Prepared {
    message: Message,
    id: MessageId,
    compressed: Option<Box<(Compression, Bytes)>>,
}

impl Prepared {
    /// Fixes the id: the message's own if it has one, otherwise `fresh_id`.
    pub fn new(message: Message, fresh_id: MessageId) -> Self {
        let id = message.chosen_id().map_or(fresh_id, MessageId::from);
        Self { message, id, compressed: None }
    }

    /// Sends `body`, which [`Compression::compress`] made from the message's, in its place.
    pub fn set_compressed(&mut self, format: Compression, body: Bytes) {
        self.compressed = Some(Box::new((format, body)));
    }

    /// The message as it was given.
    pub fn message(&self) -> &Message {
        &self.message
    }

    /// Gives the message back.
    pub fn into_message(self) -> Message {
        self.message
    }

    /// The id.
    pub fn id(&self) -> &MessageId {
        &self.id
    }

    /// What [`set_compressed`](Self::set_compressed) set.
    pub fn compressed(&self) -> Option<(Compression, &Bytes)> {
        self.compressed.as_deref().map(|(format, body)| (*format, body))
    }

    /// The most bytes that the message adds to a batch, with its body not compressed.
    pub fn size(&self) -> usize {
        batch::OVERHEAD + self.message.body().len() + self.property_bytes()
    }

    /// Why a broker would treat this message differently in a batch, if it would.
    pub fn batch_obstacle(&self) -> Option<&'static str> {
        if self.message.is_interpreted() {
            Some("brokers ignore a delay, a transaction and other system properties in a batch")
        } else if self.message.topic().starts_with(name::RETRY_PREFIX) {
            Some("retry topics take no batches")
        } else if self.property_bytes() > batch::MAX_PROPERTY_BYTES {
            Some("a member's properties are over 16 KiB")
        } else {
            None
        }
    }

    /// Checks everything but the topic.
    pub fn validate_content(&self) -> Result<(), InvalidInput> {
        self.message.validate_content()?;
        self.id.given().map_or(Ok(()), id::check)
    }

    /// Checks that these messages are valid and can travel in one request.
    pub fn validate_together<'a>(
        messages: impl IntoIterator<Item = &'a Self>,
    ) -> Result<(), InvalidInput> {
        let refuse = |problem: &str| Err(InvalidInput::new("batch", problem));
        let mut messages = messages.into_iter();
        let Some(first) = messages.next() else { return refuse("it is empty") };
        name::check_writable_topic(first.message.topic())?;
        first.validate_content()?;
        let mut size: usize = first.size();
        for other in messages {
            size += other.size();
            if other.message.topic() != first.message.topic() {
                return refuse("its messages have different topics");
            }
            other.validate_content()?;
            if let Some(obstacle) = first.batch_obstacle().or(other.batch_obstacle()) {
                return refuse(obstacle);
            } else if size > batch::MAX_BYTES {
                return refuse("it is over the 4 MiB limit");
            }
        }
        Ok(())
    }

    fn property_bytes(&self) -> usize {
        let key = self.message.ordered_by().map_or(0, |key| key.as_str().len());
        let id = self.id.given().map_or(0, str::len);
        // Room for a generated id, the two names and their separators.
        self.message.properties().as_str().len() + key + id + 64
    }
}
