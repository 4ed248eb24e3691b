//! What goes to the Java client and comes back. Its enums keep their Java names, as text.

use std::collections::BTreeMap;

use base64::prelude::{BASE64_STANDARD, Engine};
use serde::de::Error;
use serde::{Deserialize, Deserializer, Serialize, Serializer};

/// A message as a Java application sees it.
#[derive(Clone, Debug, Default, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Received {
    /// The topic, without the client's namespace.
    pub topic: String,
    /// The body, decompressed.
    #[serde(deserialize_with = "from_base64")]
    pub body: Vec<u8>,
    /// The tag.
    pub tag: Option<String>,
    /// The keys.
    pub keys: Vec<String>,
    /// All properties, also those that the broker and the consumer add.
    pub properties: BTreeMap<String, String>,
    /// The id that the producer gave it. Empty in a reply.
    #[serde(default)]
    pub id: String,
    /// The id that the broker gave it. Empty in a reply.
    #[serde(default)]
    pub offset_id: String,
    /// The broker's name. Empty in a reply or the result of a query.
    #[serde(default)]
    pub broker: String,
    /// The queue's id on that broker.
    pub queue: u32,
    /// The offset in that queue.
    pub offset: u64,
    /// The application's flag.
    pub flag: i32,
    /// The system flag, with its compression and transaction bits.
    pub sys_flag: i32,
    /// When it was sent, in milliseconds since the epoch.
    pub born_millis: u64,
    /// When it was stored, in milliseconds since the epoch.
    pub store_millis: u64,
}

/// A message for the Java producer.
#[derive(Clone, Debug, Default, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Outgoing {
    /// The topic.
    pub topic: String,
    /// The body, which Java compresses from 4 KiB unless it is in a batch.
    #[serde(serialize_with = "to_base64")]
    pub body: Vec<u8>,
    /// The tag.
    pub tag: Option<String>,
    /// The keys.
    pub keys: Vec<String>,
    /// Properties. System ones, such as `DELAY`, are allowed.
    pub properties: BTreeMap<String, String>,
    /// Makes [`send`](super::Java::send) pick the queue with `SelectMessageQueueByHash`.
    pub hash_key: Option<HashKey>,
}

impl Outgoing {
    /// A message with nothing but a topic and a body.
    pub fn new(topic: impl Into<String>, body: impl Into<Vec<u8>>) -> Self {
        Self { topic: topic.into(), body: body.into(), ..Self::default() }
    }
}

/// The argument of `SelectMessageQueueByHash`, whose hash depends on its Java type.
#[derive(Clone, Debug, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum HashKey {
    /// A `String`.
    String(String),
    /// An `Integer`.
    Int32(i32),
    /// A `Long`.
    Int64(i64),
}

/// The Java producer's receipt for one message.
#[derive(Clone, Debug, PartialEq, Eq, Deserialize)]
pub struct Sent {
    /// The id that the producer gave it.
    pub id: String,
    /// `SEND_OK`, or the way in which durability was weaker.
    pub status: String,
    /// The broker's name.
    pub broker: String,
    /// The queue's id on that broker.
    pub queue: u32,
    /// The offset in that queue.
    pub offset: u64,
}

/// An entry of a broker's connection listing.
#[derive(Clone, Debug, PartialEq, Eq, Deserialize)]
pub struct Connection {
    /// The broker's address.
    pub broker: String,
    /// Who is connected.
    pub client: ClientInfo,
    /// What the broker knows of the group, if it is a consumer group.
    pub consumer: Option<ConsumerInfo>,
}

/// A client as a broker knows it.
#[derive(Clone, Debug, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct ClientInfo {
    /// The id in its heartbeats.
    pub client_id: String,
    /// Its end of the connection.
    pub client_addr: String,
    /// Such as `JAVA` or `RUST`.
    pub language: String,
    /// The version number in its frames.
    pub version: i32,
}

/// A consumer group as a broker knows it.
#[derive(Clone, Debug, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct ConsumerInfo {
    /// Such as `CONSUME_PASSIVELY`.
    pub consume_type: String,
    /// `CLUSTERING` or `BROADCASTING`.
    pub message_model: String,
    /// Such as `CONSUME_FROM_FIRST_OFFSET`.
    pub consume_from_where: String,
    /// The filter expression for each topic.
    pub subscriptions: BTreeMap<String, String>,
}

/// A decoded trace record. Fields that its kind lacks hold Java's defaults.
#[derive(Clone, Debug, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct TraceRecord {
    /// Such as `Pub`, `EndTransaction` or `Recall`.
    pub trace_type: String,
    /// Milliseconds since the epoch.
    pub time_stamp: u64,
    /// The region.
    pub region_id: String,
    /// The producer group.
    pub group_name: String,
    /// The topic.
    pub topic: String,
    /// The id that the producer gave the message.
    pub msg_id: String,
    /// The id that the broker gave it.
    pub offset_msg_id: String,
    /// The tag.
    pub tags: String,
    /// The keys, joined by spaces.
    pub keys: String,
    /// The broker's address.
    pub store_host: String,
    /// The body's length in bytes.
    pub body_length: usize,
    /// How many milliseconds the send took.
    pub cost_time: u32,
    /// Such as `Normal_Msg` or `Trans_Msg_Half`.
    pub msg_type: Option<String>,
    /// Whether it succeeded.
    pub is_success: bool,
    /// The transaction's id.
    pub transaction_id: Option<String>,
    /// `COMMIT_MESSAGE`, `ROLLBACK_MESSAGE` or `UNKNOW`.
    pub transaction_state: Option<String>,
    /// Whether a broker's check ended the transaction.
    pub from_transaction_check: bool,
}

fn to_base64<S: Serializer>(bytes: &[u8], serializer: S) -> Result<S::Ok, S::Error> {
    serializer.serialize_str(&BASE64_STANDARD.encode(bytes))
}

fn from_base64<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Vec<u8>, D::Error> {
    BASE64_STANDARD.decode(String::deserialize(deserializer)?).map_err(Error::custom)
}
