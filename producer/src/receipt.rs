//! What a successful send tells.

use std::fmt;
use std::sync::Arc;

use rktmq_client::Address;
use rktmq_protocol::header::SendResponse;
use rktmq_protocol::{MessageId, OffsetId, Queue, RecallHandle};
use serde::ser::{Serialize, SerializeStruct, Serializer};

/// How safely a broker has stored a message. In every case, the broker has the message.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Durability {
    /// The message is stored as safely as the broker's settings ask.
    Ok,
    /// The broker flushes before it answers, but did not get the message to disk in time.
    FlushDiskTimeout,
    /// The master replicates before it answers, but did not hear from its slave in time.
    FlushSlaveTimeout,
    /// The master should replicate before it answers, but has no slave.
    SlaveNotAvailable,
}

impl Durability {
    /// The name in snake case, such as `flush_disk_timeout`, for logs and reports.
    pub fn name(self) -> &'static str {
        match self {
            Self::Ok => "ok",
            Self::FlushDiskTimeout => "flush_disk_timeout",
            Self::FlushSlaveTimeout => "flush_slave_timeout",
            Self::SlaveNotAvailable => "slave_not_available",
        }
    }
}

/// A broker's answer, shared by all messages of the request.
pub(crate) struct Ack {
    pub(crate) response: SendResponse,
    pub(crate) durability: Durability,
    pub(crate) queue: Queue,
    pub(crate) broker: Address,
}

/// A broker's confirmation that it has stored a message.
///
/// It serializes as `id`, `durability`, `queue`, `queue_offset`, `offset_id` and `recall_handle`.
///
/// ```
/// # use rktmq_producer::{Client, Durability, Message, Producer};
/// # #[tokio::main(flavor = "current_thread")]
/// # async fn main() -> Result<(), Box<dyn std::error::Error>> {
/// # let cluster = rktmq_testkit::Cluster::start().await?;
/// # let client = Client::connect(cluster.name_server()).await?;
/// # let producer = Producer::builder(&client, "order-service").build().await?;
/// let receipt = producer.send(Message::new("orders", "paid")).await?;
/// println!("{} is at {} in queue {}", receipt.id(), receipt.queue_offset(), receipt.queue());
/// if receipt.durability() != Durability::Ok {
///     eprintln!("a crash of the broker could lose it: {}", receipt.durability().name());
/// }
/// # Ok(()) }
/// ```
#[derive(Clone)]
pub struct Receipt {
    pub(crate) id: MessageId,
    pub(crate) ack: Arc<Ack>,
    /// The message's place in the request.
    pub(crate) index: usize,
}

impl Receipt {
    /// The id that consumers see.
    pub fn id(&self) -> &MessageId {
        &self.id
    }

    /// How safely the message is stored.
    pub fn durability(&self) -> Durability {
        self.ack.durability
    }

    /// The queue that holds the message.
    pub fn queue(&self) -> &Queue {
        &self.ack.queue
    }

    /// The message's position in its queue. For a delayed or transactional message, this is a
    /// position in the broker's internal topic instead. It is -1 if the broker cannot tell yet, as
    /// while a static topic's queue is moving.
    pub fn queue_offset(&self) -> i64 {
        match self.ack.response.queue_offset {
            ..0 => -1,
            first => first.saturating_add(self.index as i64),
        }
    }

    /// The message's place in the broker's commit log, which holds the messages of all its topics.
    /// The receipt for a reply has none.
    pub fn offset_id(&self) -> Option<OffsetId> {
        // One broker's offset ids are all of one length.
        let all = &self.ack.response.offset_ids;
        let length = all.find(',').unwrap_or(all.len());
        all.get(self.index * (length + 1)..)?.get(..length)?.parse().ok()
    }

    /// The address of the broker, or of the proxy in front of it.
    pub fn broker_address(&self) -> &Address {
        &self.ack.broker
    }

    /// The handle with which you can [recall](crate::Producer::recall) a timer message.
    pub fn recall_handle(&self) -> Option<RecallHandle> {
        self.ack.response.recall_handle.as_ref()?.parse().ok()
    }

    /// The id under which a 5.x broker knows a half message's transaction.
    pub fn transaction_id(&self) -> Option<&str> {
        self.ack.response.transaction_id.as_deref()
    }
}

impl Serialize for Receipt {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let mut fields = serializer.serialize_struct("Receipt", 6)?;
        fields.serialize_field("id", &self.id)?;
        fields.serialize_field("durability", self.durability().name())?;
        fields.serialize_field("queue", self.queue())?;
        fields.serialize_field("queue_offset", &self.queue_offset())?;
        fields.serialize_field("offset_id", &self.offset_id())?;
        fields.serialize_field("recall_handle", &self.recall_handle())?;
        fields.end()
    }
}

impl fmt::Debug for Receipt {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Receipt")
            .field("id", &self.id)
            .field("durability", &self.durability())
            .field("queue", &format_args!("{}", self.queue()))
            .field("queue_offset", &self.queue_offset())
            .finish()
    }
}
