//! A message on its way to the wire.

use bytes::Bytes;

use crate::property::{self, SHARDING_KEY, UNIQ_KEY};
use crate::{Compression, InvalidInput, Message, MessageId, OrderKey, batch, id, name};

/// A message with what stays fixed across attempts to send it: its id and its compressed body.
#[derive(Clone, Debug)]
pub struct Prepared {
    message: Message,
    id: MessageId,
    compressed: Option<Box<(Compression, Bytes)>>,
    fifo: bool,
}

impl Prepared {
    /// Fixes the id: the message's own if it has one, otherwise `fresh_id`.
    pub fn new(message: Message, fresh_id: MessageId) -> Self {
        let id = message.chosen_id().map_or(fresh_id, MessageId::from);
        Self { message, id, compressed: None, fifo: false }
    }

    /// Sends `body`, which [`Compression::compress`] made from the message's, in its place.
    pub fn set_compressed(&mut self, format: Compression, body: Bytes) {
        self.compressed = Some(Box::new((format, body)));
    }

    /// Whether to send the order key as `__SHARDINGKEY`. The 5.x proxy demands that on a FIFO
    /// topic, and refuses it on a normal one.
    pub fn set_fifo(&mut self, fifo: bool) {
        self.fifo = fifo;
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

    /// The format of the body on the wire.
    pub fn compression(&self) -> Option<Compression> {
        self.compressed.as_ref().map(|compressed| compressed.0)
    }

    /// The body on the wire.
    pub fn wire_body(&self) -> &Bytes {
        self.compressed.as_ref().map_or(self.message.body(), |compressed| &compressed.1)
    }

    /// The most bytes that the message adds to a batch.
    pub fn wire_size(&self) -> usize {
        batch::OVERHEAD + self.wire_body().len() + self.property_bytes()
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
    pub(crate) fn validate_content(&self) -> Result<(), InvalidInput> {
        self.message.validate_content()?;
        self.id.given().map_or(Ok(()), id::check)
    }

    fn property_bytes(&self) -> usize {
        let key = self.message.ordered_by().map_or(0, |key| key.as_str().len());
        let id = self.id.given().map_or(0, str::len);
        // Room for a generated id, the two names and their separators.
        self.message.properties().as_str().len() + key + id + 64
    }

    pub(crate) fn sharding_key(&self) -> Option<&str> {
        self.message.ordered_by().filter(|_| self.fifo).map(OrderKey::as_str)
    }

    pub(crate) fn write_properties(&self, out: &mut String) {
        out.push_str(self.message.properties().as_str());
        if self.message.chosen_id().is_none() {
            property::append(out, UNIQ_KEY, self.id.as_str());
        }
        property::append(out, SHARDING_KEY, self.sharding_key().unwrap_or_default());
    }
}
