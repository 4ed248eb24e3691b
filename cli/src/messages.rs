//! How `read`, `find`, `consume` and `dev` print a message. Its JSON is a row that `send` accepts.

use std::{fmt, io};

use base64::prelude::{BASE64_STANDARD, Engine};
use clap::{Args, ValueEnum};
use rktmq_producer::protocol::property::{self, KEYS, ORDER_KEY, RETRY_TOPIC, SHARDING_KEY, TAGS};
use rktmq_producer::{Properties, StoredMessage};
use serde::{Serialize, Serializer};

use crate::output::Output;
use crate::time::Utc;

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum Format {
    /// A line for people
    Text,
    /// One JSON object a line, which `send --input jsonl` accepts
    Json,
    /// Each body and a newline
    Body,
}

#[derive(Args, Clone, Copy)]
#[command(next_help_heading = None)]
pub(crate) struct MessageOption {
    /// How to print each message
    #[arg(short, long, value_enum, default_value = "text", value_name = "FORMAT")]
    output: Format,
}

impl MessageOption {
    pub(crate) fn open(self) -> MessageOutput {
        MessageOutput { format: self.output, output: Output::new(self.output == Format::Json) }
    }
}

pub(crate) struct MessageOutput {
    format: Format,
    output: Output,
}

impl MessageOutput {
    /// `topic` is the one whose queue holds the message. A consumer gives a retry its first topic.
    pub(crate) fn print(
        &mut self,
        topic: &str,
        broker: &str,
        message: &StoredMessage,
    ) -> io::Result<()> {
        match self.format {
            Format::Body => self.output.bytes(&message.body),
            _ => self.output.print(&StoredRow::new(topic, broker, message)),
        }
    }

    pub(crate) fn flush(&mut self) -> io::Result<()> {
        self.output.flush()
    }
}

/// What a sender has put into a message, in the fields of a row that `send` accepts.
#[derive(Serialize)]
pub(crate) struct Content<'a> {
    #[serde(skip_serializing_if = "Option::is_none")]
    body: Option<&'a str>,
    #[serde(skip_serializing_if = "Option::is_none")]
    body_base64: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    tag: Option<&'a str>,
    #[serde(skip_serializing_if = "Keys::is_empty")]
    keys: Keys<'a>,
    #[serde(skip_serializing_if = "Entries::is_empty")]
    properties: Entries<'a>,
    #[serde(skip_serializing_if = "Option::is_none")]
    flag: Option<i32>,
}

impl<'a> Content<'a> {
    /// Also returns the reserved properties. This looks through the properties once, since it runs
    /// for every message.
    pub(crate) fn split(body: &'a [u8], all: Properties<'a>, flag: i32) -> (Self, Entries<'a>) {
        let text = str::from_utf8(body).ok();
        let mut content = Self {
            body: text,
            body_base64: text.is_none().then(|| BASE64_STANDARD.encode(body)),
            tag: None,
            keys: Keys(""),
            properties: Entries::default(),
            flag: Some(flag).filter(|flag| *flag != 0),
        };
        let mut reserved = Entries::default();
        for (name, value) in all.iter() {
            match name {
                TAGS => content.tag = Some(value),
                KEYS => content.keys = Keys(value),
                _ if property::is_reserved(name) => reserved.set(name, value),
                _ => content.properties.set(name, value),
            }
        }
        (content, reserved)
    }
}

#[derive(Serialize)]
struct StoredRow<'a> {
    #[serde(flatten)]
    content: Content<'a>,
    #[serde(skip_serializing_if = "Option::is_none")]
    order_key: Option<&'a str>,
    meta: Meta<'a>,
}

#[derive(Serialize)]
struct Meta<'a> {
    id: &'a str,
    topic: &'a str,
    #[serde(skip_serializing_if = "Option::is_none")]
    original_topic: Option<&'a str>,
    #[serde(skip_serializing_if = "Option::is_none")]
    failures: Option<i32>,
    #[serde(skip_serializing_if = "Option::is_none")]
    reason: Option<&'a str>,
    broker: &'a str,
    queue: i32,
    offset: i64,
    born_ms: i64,
    stored_ms: i64,
    properties: Entries<'a>,
}

impl<'a> StoredRow<'a> {
    fn new(topic: &'a str, broker: &'a str, message: &'a StoredMessage) -> Self {
        let (content, reserved) = Content::split(&message.body, message.properties(), message.flag);
        Self {
            content,
            order_key: reserved.get(ORDER_KEY).or_else(|| reserved.get(SHARDING_KEY)),
            meta: Meta {
                id: message.id(),
                topic,
                original_topic: reserved.get(RETRY_TOPIC).filter(|first| *first != topic),
                failures: Some(message.reconsume_times).filter(|count| *count > 0),
                reason: reserved.get(property::DEAD_REASON),
                broker,
                queue: message.queue_id,
                offset: message.queue_offset,
                born_ms: message.born_timestamp,
                stored_ms: message.store_timestamp,
                properties: reserved,
            },
        }
    }
}

impl fmt::Display for StoredRow<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Meta { id, topic, broker, queue, offset, stored_ms, .. } = self.meta;
        write!(f, "{} {topic} {broker}/{queue}@{offset} {id}", Utc(stored_ms))?;
        self.meta
            .original_topic
            .iter()
            .try_for_each(|first| write!(f, " original_topic={first}"))?;
        self.meta.failures.iter().try_for_each(|count| write!(f, " failures={count}"))?;
        self.meta.reason.iter().try_for_each(|reason| write!(f, " reason={reason:?}"))?;
        self.content.tag.iter().try_for_each(|tag| write!(f, " tag={tag}"))?;
        self.content.keys.iter().try_for_each(|key| write!(f, " key={key}"))?;
        self.order_key.iter().try_for_each(|key| write!(f, " order_key={key}"))?;
        self.content
            .properties
            .0
            .iter()
            .try_for_each(|(name, value)| write!(f, " {name}={value}"))?;
        match &self.content.body_base64 {
            Some(code) => write!(f, " (base64): {code}"),
            None => write!(f, ": {}", self.content.body.unwrap_or_default()),
        }
    }
}

/// Joined by spaces, as they are stored.
struct Keys<'a>(&'a str);

impl Keys<'_> {
    fn iter(&self) -> impl Iterator<Item = &str> {
        self.0.split(' ').filter(|key| !key.is_empty())
    }

    fn is_empty(&self) -> bool {
        self.iter().next().is_none()
    }
}

impl Serialize for Keys<'_> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_seq(self.iter())
    }
}

/// Properties, sorted by name. There are few, so a list is cheaper than a map.
#[derive(Default)]
pub(crate) struct Entries<'a>(Vec<(&'a str, &'a str)>);

impl<'a> Entries<'a> {
    fn set(&mut self, name: &'a str, value: &'a str) {
        match self.0.binary_search_by_key(&name, |entry| entry.0) {
            Ok(index) => self.0[index].1 = value,
            Err(index) => self.0.insert(index, (name, value)),
        }
    }

    fn get(&self, name: &str) -> Option<&'a str> {
        self.0.iter().find(|entry| entry.0 == name).map(|entry| entry.1)
    }

    fn is_empty(&self) -> bool {
        self.0.is_empty()
    }
}

impl Serialize for Entries<'_> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_map(self.0.iter().copied())
    }
}
