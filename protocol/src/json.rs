//! JSON bodies as servers write them. Java writes a map's keys as it writes values, so they may
//! be bare integers, as in `{0:"host:port"}`, or objects, as in `{{"queueId":0}:7}`.

use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::DecodeError;

/// Far more than a real cluster gives. Decoded, `{}` and `""` take many times their size.
const MAX_OBJECTS: usize = 50_000;
const MAX_ITEMS: usize = 500_000;

/// Parses a body whose keys may be integers or objects.
pub(crate) fn parse<T: DeserializeOwned>(body: &[u8], what: &str) -> Result<T, DecodeError> {
    let count = |mark: u8| body.iter().filter(|&&byte| byte == mark).count();
    if count(b'{') > MAX_OBJECTS || count(b',') > MAX_ITEMS {
        return Err(DecodeError::new(format_args!("the {what} body has too many items")));
    }
    serde_json::from_slice(&quote_keys(body))
        .map_err(|error| DecodeError::new(format_args!("the {what} body is broken: {error}")))
}

/// Writes a body, with real objects as the keys of the maps that use [`object_keys`].
pub(crate) fn write<T: Serialize>(value: &T) -> Vec<u8> {
    let text = serde_json::to_vec(value).expect("plain data always serialises");
    let (mut out, mut rest) = (Vec::with_capacity(text.len()), &text[..]);
    while !rest.is_empty() {
        let token;
        (token, rest) = rest.split_at(token_length(rest));
        if token.starts_with(br#""{\""#) && rest.starts_with(b":") {
            let object: String = serde_json::from_slice(token).expect("serde wrote this string");
            out.extend_from_slice(object.as_bytes());
        } else {
            out.extend_from_slice(token);
        }
    }
    out
}

/// Turns each key that is an integer or an object into a string that holds its text.
fn quote_keys(mut rest: &[u8]) -> Vec<u8> {
    let mut out = Vec::with_capacity(rest.len() + 32);
    // Where in `out` the last object began, until it ends. Keys have no objects inside them.
    let mut object_start: Option<usize> = None;
    while !rest.is_empty() {
        let token;
        (token, rest) = rest.split_at(token_length(rest));
        let token_start = out.len();
        out.extend_from_slice(token);
        let key_start = match token[0] {
            b'{' => {
                object_start = Some(token_start);
                None
            }
            b'}' => object_start.take(),
            b'-' | b'0'..=b'9' => Some(token_start),
            _ => None,
        };
        if let Some(start) = key_start.filter(|_| rest.trim_ascii_start().starts_with(b":")) {
            let key = out.split_off(start);
            serde_json::to_writer(&mut out, &String::from_utf8_lossy(&key))
                .expect("a string always serialises");
        }
    }
    out
}

/// The length of the string, the integer or the one other byte with which `text` begins.
fn token_length(text: &[u8]) -> usize {
    match text[0] {
        b'"' => string_length(text),
        b'-' | b'0'..=b'9' => 1 + text[1..].iter().take_while(|b| b.is_ascii_digit()).count(),
        _ => 1,
    }
}

fn string_length(text: &[u8]) -> usize {
    let mut index = 1;
    while index < text.len() && text[index] != b'"' {
        index += if text[index] == b'\\' { 2 } else { 1 };
    }
    text.len().min(index + 1)
}

/// For `#[serde(with)]` on a map whose keys are structs. Serde sees each key as a string of JSON,
/// which [`parse`] and [`write`] turn from and into the object itself.
pub(crate) mod object_keys {
    use std::collections::BTreeMap;

    use serde::de::{DeserializeOwned, Error as _};
    use serde::ser::{Error as _, SerializeMap};
    use serde::{Deserialize, Deserializer, Serialize, Serializer};

    pub(crate) fn serialize<K: Serialize, V: Serialize, S: Serializer>(
        map: &BTreeMap<K, V>,
        serializer: S,
    ) -> Result<S::Ok, S::Error> {
        let mut entries = serializer.serialize_map(Some(map.len()))?;
        for (key, value) in map {
            let key = serde_json::to_string(key).map_err(S::Error::custom)?;
            entries.serialize_entry(&key, value)?;
        }
        entries.end()
    }

    pub(crate) fn deserialize<'de, K, V, D>(deserializer: D) -> Result<BTreeMap<K, V>, D::Error>
    where
        K: DeserializeOwned + Ord,
        V: Deserialize<'de>,
        D: Deserializer<'de>,
    {
        let mut map = BTreeMap::new();
        for (key, value) in BTreeMap::<String, V>::deserialize(deserializer)? {
            map.insert(serde_json::from_str(&key).map_err(D::Error::custom)?, value);
        }
        Ok(map)
    }
}

/// Makes types with serde derives travel as a frame's body.
macro_rules! json_bodies {
    ($($type:ty = $what:literal),*) => {$(
        impl $crate::Payload for $type {
            fn write(&self, frame: &mut $crate::Frame) {
                frame.body = $crate::json::write(self).into();
            }

            fn read(frame: &$crate::Frame) -> Result<Self, $crate::DecodeError> {
                $crate::json::parse(&frame.body, $what)
            }
        }
    )*};
}

pub(crate) use json_bodies;
