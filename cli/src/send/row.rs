//! A message to send, as one JSON object or one row of CSV.

use std::collections::BTreeMap;
use std::fmt;
use std::str::FromStr;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail, ensure};
use base64::prelude::{BASE64_STANDARD, Engine};
use rktmq_producer::{DelayLevel, Message, OrderKey, Queue};
use serde::de::{self, MapAccess, SeqAccess, Visitor};
use serde::{Deserialize, Deserializer};
use serde_json::value::RawValue;

/// The largest body with every byte escaped, and room for the rest.
pub(super) const MAX_ROW_BYTES: usize = 6 * Message::MAX_BODY_BYTES + (1 << 20);
/// More keys and properties than this cannot fit a message.
const MAX_ENTRIES: usize = Message::MAX_PROPERTY_BYTES / 2;

/// A row to send. The command line's options are one too, without a body.
#[derive(Default, Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct Row {
    pub(super) body: Option<Body>,
    pub(super) body_base64: Option<String>,
    pub(super) id: Option<String>,
    pub(super) tag: Option<String>,
    pub(super) keys: Option<Keys>,
    pub(super) properties: Option<Properties>,
    pub(super) flag: Option<Whole<i32>>,
    pub(super) order_key: Option<Key>,
    pub(super) delay_level: Option<Whole<u32>>,
    pub(super) delay_ms: Option<Whole<u64>>,
    pub(super) priority: Option<Whole<u32>>,
    /// It may hold anything.
    pub(super) meta: Option<Box<RawValue>>,
}

/// What `read` says of the message that a row was made from.
pub(super) struct Origin {
    pub(super) id: String,
    pub(super) queue: Queue,
}

impl Row {
    pub(super) fn parse(line: &str) -> Result<Self> {
        // An array would be read as the fields in order.
        match line.trim_start().chars().next() {
            Some('{') => {}
            Some('[') => bail!("the row is a JSON array, and should be an object"),
            _ => bail!("the row is not a JSON object"),
        }
        serde_json::from_str(line).map_err(|error| {
            // Only a row that has failed pays for learning which of its fields is wrong.
            let mut json = serde_json::Deserializer::from_str(line);
            match serde_path_to_error::deserialize::<_, Self>(&mut json) {
                Err(in_field) => bad_json(&in_field, error.column()),
                Ok(_) => bad_json(&error, error.column()),
            }
        })
    }

    /// What decides the order of a row that is wrong in other ways.
    pub(super) fn order_of(line: &str) -> Self {
        #[derive(Default, Deserialize)]
        struct Order {
            order_key: Option<Key>,
            meta: Option<Box<RawValue>>,
        }
        let line = Some(line).filter(|line| line.trim_start().starts_with('{'));
        let Order { order_key, meta } =
            line.and_then(|line| serde_json::from_str(line).ok()).unwrap_or_default();
        Self { order_key, meta, ..Self::default() }
    }

    pub(super) fn origin(&self) -> Option<Origin> {
        #[derive(Deserialize)]
        struct Meta {
            id: String,
            broker: String,
            queue: u32,
        }
        let Meta { id, broker, queue } = serde_json::from_str(self.meta.as_ref()?.get()).ok()?;
        Some(Origin { id, queue: Queue::new(broker, queue) })
    }

    pub(super) fn with_body(body: &str) -> Self {
        Self { body: Some(Body(body.into())), ..Self::default() }
    }

    /// The row's keys add to those of `defaults`, and all else replaces what they set.
    pub(super) fn into_message(mut self, topic: &str, defaults: &Self) -> Result<Message> {
        let body = match (self.body.take(), &self.body_base64) {
            (Some(Body(bytes)), None) => bytes,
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
        message = self.id.iter().fold(message, Message::id);
        message = self.tag.iter().fold(message, Message::tag);
        if let Some(Keys(keys)) = &self.keys {
            message = message.keys(keys);
        }
        for (name, value) in self.properties.iter().flat_map(|properties| &properties.0) {
            message.set_property(name, value);
        }
        message = self.flag.iter().map(|flag| flag.0).fold(message, Message::flag);
        message = self.order_key.iter().map(|key| &key.0).fold(message, Message::order_key);
        if let Some(Whole(priority)) = self.priority {
            message = message.priority(priority);
        }
        if let Some(Whole(level)) = self.delay_level {
            message = message.delay_level(DelayLevel(level));
        }
        if let Some(Whole(millis)) = self.delay_ms {
            message = message.deliver_after(Duration::from_millis(millis));
        }
        message
    }
}

fn bad_json(error: &impl fmt::Display, column: usize) -> anyhow::Error {
    // Its text may quote much of the row, and ends with a line number that is always 1.
    let text = error.to_string();
    let problem = text.rsplit_once(" at line ").map_or(&*text, |(problem, _)| problem);
    anyhow!("bad JSON row at column {column}: {problem:.300}")
}

/// A whole number. It may be written `1.0`, as pandas does in a column that has gaps.
pub(super) struct Whole<T>(pub(super) T);

impl<T: FromStr> Whole<T> {
    /// This reads the digits, since a float would round those past the 15th. It refuses `1.000`,
    /// which is a thousand in much of Europe.
    pub(super) fn parse(text: &str) -> Result<Self> {
        let digits = text.strip_suffix(".0").or(text.strip_suffix(".00")).unwrap_or(text);
        let number = digits.parse().ok().map(Self);
        number.with_context(|| {
            format!("{text:.64} is not a whole number in plain digits, or is out of range")
        })
    }
}

impl<'de, T: FromStr> Deserialize<'de> for Whole<T> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        Self::parse(<&RawValue>::deserialize(deserializer)?.get()).map_err(de::Error::custom)
    }
}

/// In JSON, a string gives its text. An object or an array gives itself, exactly as it is written.
pub(super) struct Body(pub(super) Vec<u8>);

impl<'de> Deserialize<'de> for Body {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let json: &str = <&RawValue>::deserialize(deserializer)?.get();
        if json.starts_with(['{', '[']) {
            return Ok(Self(json.into()));
        }
        let text: String = serde_json::from_str(json).map_err(|_| {
            de::Error::custom("expected a string, an object or an array as the body")
        })?;
        Ok(Self(text.into()))
    }
}

/// An integer picks the queue that it picks as a Java `Long`.
pub(super) struct Key(pub(super) OrderKey);

impl<'de> Deserialize<'de> for Key {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let json = <&RawValue>::deserialize(deserializer)?.get();
        let key = if let Ok(Whole(number)) = Whole::<i64>::parse(json) {
            number.into()
        } else if let Ok(Whole(number)) = Whole::<u64>::parse(json) {
            number.into()
        } else {
            let text = serde_json::from_str::<String>(json);
            text.map_err(|_| de::Error::custom("expected a string or an integer"))?.into()
        };
        Ok(Self(key))
    }
}

/// A plain list would hold millions of keys before they could be counted.
pub(super) struct Keys(pub(super) Vec<String>);

impl Keys {
    pub(super) fn split(text: &str) -> Result<Self> {
        let keys: Vec<String> =
            text.split_whitespace().take(MAX_ENTRIES + 1).map(Into::into).collect();
        ensure!(keys.len() <= MAX_ENTRIES, "too many keys");
        Ok(Self(keys))
    }
}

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
pub(super) struct Properties(BTreeMap<String, String>);

impl Properties {
    pub(super) fn add(&mut self, name: String, value: String) -> Result<()> {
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
