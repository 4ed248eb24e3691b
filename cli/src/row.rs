//! A message as one JSON object: what `send --input jsonl` takes, and `read` and `dev` print.

use std::collections::BTreeMap;
use std::fmt;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail, ensure};
use base64::prelude::{BASE64_STANDARD, Engine};
use rktmq_producer::protocol::property::{self, KEYS, TAGS};
use rktmq_producer::{DelayLevel, Message, StoredMessage};
use serde::de::{self, IgnoredAny, MapAccess, SeqAccess, Visitor};
use serde::{Deserialize, Deserializer, Serialize};

/// The largest body with every byte escaped, and room for the rest.
pub(crate) const MAX_ROW_BYTES: usize = 6 * Message::MAX_BODY_BYTES + (1 << 20);
/// More keys and properties than this cannot fit a message.
const MAX_ENTRIES: usize = Message::MAX_PROPERTY_BYTES / 2;

/// A row to send. The command line's options are one too, without a body.
#[derive(Default, Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct Row {
    pub(crate) body: Option<String>,
    pub(crate) body_base64: Option<String>,
    pub(crate) tag: Option<String>,
    pub(crate) keys: Option<Keys>,
    pub(crate) properties: Option<Properties>,
    pub(crate) flag: Option<i32>,
    pub(crate) order_key: Option<String>,
    pub(crate) delay_level: Option<u32>,
    pub(crate) delay_ms: Option<u64>,
    #[serde(rename = "meta")]
    pub(crate) _meta: Option<IgnoredAny>,
}

impl Row {
    pub(crate) fn parse(line: &str) -> Result<Self> {
        // An array would be read as the fields in order.
        ensure!(line.trim_start().starts_with('{'), "the row is not a JSON object");
        serde_json::from_str(line).map_err(|error| {
            // Its text may quote much of the row, and ends with a line number that is always 1.
            let text = error.to_string();
            let problem = text.rsplit_once(" at line ").map_or(&*text, |(problem, _)| problem);
            anyhow!("bad JSON row at column {}: {problem:.300}", error.column())
        })
    }

    /// The order key of a row that may be wrong in other ways.
    pub(crate) fn order_key_in(line: &str) -> Option<String> {
        #[derive(Deserialize)]
        struct Keyed {
            order_key: String,
        }
        let line = Some(line).filter(|line| line.trim_start().starts_with('{'))?;
        serde_json::from_str(line).ok().map(|row: Keyed| row.order_key)
    }

    pub(crate) fn with_body(body: &str) -> Self {
        Self { body: Some(body.into()), ..Self::default() }
    }

    /// The row's keys add to those of `defaults`, and all else replaces what they set.
    pub(crate) fn into_message(mut self, topic: &str, defaults: &Self) -> Result<Message> {
        let body = match (self.body.take(), &self.body_base64) {
            (Some(text), None) => text.into_bytes(),
            (None, Some(code)) => BASE64_STANDARD.decode(code).context("invalid body_base64")?,
            (None, None) => bail!("the row needs body or body_base64"),
            (Some(_), Some(_)) => bail!("the row has both body and body_base64"),
        };
        ensure!(
            self.delay_level.is_none() || self.delay_ms.is_none(),
            "the row has both delay_level and delay_ms"
        );
        let message = self.apply(defaults.apply(Message::new(topic, body)));
        message.validate()?;
        Ok(message)
    }

    fn apply(&self, mut message: Message) -> Message {
        message = self.tag.iter().fold(message, Message::tag);
        message = self.keys.iter().flat_map(|keys| &keys.0).fold(message, Message::key);
        for (name, value) in self.properties.iter().flat_map(|properties| &properties.0) {
            message.set_property(name, value);
        }
        message = self.flag.into_iter().fold(message, Message::flag);
        message = self.order_key.iter().fold(message, Message::order_key);
        message = self.delay_level.map(DelayLevel).into_iter().fold(message, Message::delay_level);
        self.delay_ms.map(Duration::from_millis).into_iter().fold(message, Message::deliver_after)
    }
}

/// A plain list would hold millions of keys before they could be counted.
pub(crate) struct Keys(pub(crate) Vec<String>);

impl<'de> Deserialize<'de> for Keys {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_seq(Self(Vec::new()))
    }
}

impl<'de> Visitor<'de> for Keys {
    type Value = Self;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a sequence of strings")
    }

    fn visit_seq<A: SeqAccess<'de>>(mut self, mut keys: A) -> Result<Self, A::Error> {
        while let Some(key) = keys.next_element()? {
            if self.0.len() == MAX_ENTRIES {
                return Err(de::Error::custom("too many keys"));
            }
            self.0.push(key);
        }
        Ok(self)
    }
}

/// A plain map would drop all but the last value of a name without a word.
#[derive(Default)]
pub(crate) struct Properties(BTreeMap<String, String>);

impl Properties {
    pub(crate) fn add(&mut self, name: String, value: String) -> Result<()> {
        ensure!(!self.0.contains_key(&name), "duplicate property {name:?}");
        ensure!(self.0.len() < MAX_ENTRIES, "too many properties");
        self.0.insert(name, value);
        Ok(())
    }
}

impl<'de> Deserialize<'de> for Properties {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_map(Self::default())
    }
}

impl<'de> Visitor<'de> for Properties {
    type Value = Self;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("properties as an object of strings")
    }

    fn visit_map<A: MapAccess<'de>>(mut self, mut map: A) -> Result<Self, A::Error> {
        while let Some((name, value)) = map.next_entry()? {
            self.add(name, value).map_err(de::Error::custom)?;
        }
        Ok(self)
    }
}

/// A stored message, as a [`Row`] that would send it again.
#[derive(Serialize)]
pub(crate) struct StoredRow<'a> {
    #[serde(flatten)]
    body: Body<'a>,
    #[serde(skip_serializing_if = "Option::is_none")]
    tag: Option<&'a str>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    keys: Vec<&'a str>,
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    properties: BTreeMap<&'a str, &'a str>,
    #[serde(skip_serializing_if = "Option::is_none")]
    flag: Option<i32>,
    #[serde(skip_serializing_if = "Option::is_none")]
    order_key: Option<&'a str>,
    meta: Meta<'a>,
}

#[derive(Serialize)]
enum Body<'a> {
    #[serde(rename = "body")]
    Text(&'a str),
    #[serde(rename = "body_base64")]
    Base64(String),
}

#[derive(Serialize)]
struct Meta<'a> {
    id: &'a str,
    topic: &'a str,
    broker: &'a str,
    queue: i32,
    offset: i64,
    born_ms: i64,
    stored_ms: i64,
    properties: BTreeMap<&'a str, &'a str>,
}

impl<'a> StoredRow<'a> {
    pub(crate) fn new(broker: &'a str, message: &'a StoredMessage) -> Self {
        let all = message.properties();
        let (reserved, properties) = (all.iter())
            .filter(|(name, _)| ![TAGS, KEYS].contains(name))
            .partition(|(name, _)| property::is_reserved(name));
        let as_base64 = |_| Body::Base64(BASE64_STANDARD.encode(&message.body));
        Self {
            body: str::from_utf8(&message.body).map_or_else(as_base64, Body::Text),
            tag: all.tag(),
            keys: all.keys().collect(),
            properties,
            flag: (message.flag != 0).then_some(message.flag),
            order_key: all.order_key(),
            meta: Meta {
                id: message.id(),
                topic: &message.topic,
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
        let Meta { id, topic, broker, queue, offset, .. } = self.meta;
        write!(f, "{topic} {broker}/{queue}@{offset} {id}")?;
        self.tag.iter().try_for_each(|tag| write!(f, " tag={tag}"))?;
        self.keys.iter().try_for_each(|key| write!(f, " key={key}"))?;
        self.properties.iter().try_for_each(|(name, value)| write!(f, " {name}={value}"))?;
        match &self.body {
            Body::Text(text) => write!(f, ": {text}"),
            Body::Base64(code) => write!(f, " (base64): {code}"),
        }
    }
}
