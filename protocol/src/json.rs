//! JSON bodies as servers write them.

use serde::de::DeserializeOwned;

use crate::DecodeError;

/// Far more than a real cluster gives. Decoded, `{}` and `""` take many times their size.
const MAX_OBJECTS: usize = 50_000;
const MAX_ITEMS: usize = 500_000;

/// Parses a body that may have bare integers as keys, as in `{0:"host:port"}`.
pub(crate) fn parse<T: DeserializeOwned>(body: &[u8], what: &str) -> Result<T, DecodeError> {
    let count = |mark: u8| body.iter().filter(|&&byte| byte == mark).count();
    if count(b'{') > MAX_OBJECTS || count(b',') > MAX_ITEMS {
        return Err(DecodeError::new(format_args!("the {what} body has too many items")));
    }
    serde_json::from_slice(&quote_integer_keys(body))
        .map_err(|error| DecodeError::new(format_args!("the {what} body is broken: {error}")))
}

/// Splits the text into strings, integers and the rest, and quotes each integer before a colon.
fn quote_integer_keys(mut rest: &[u8]) -> Vec<u8> {
    let mut out = Vec::with_capacity(rest.len() + 32);
    while let Some(&first) = rest.first() {
        let is_integer = first == b'-' || first.is_ascii_digit();
        let length = match first {
            b'"' => string_length(rest),
            _ if is_integer => 1 + rest[1..].iter().take_while(|b| b.is_ascii_digit()).count(),
            _ => 1,
        };
        let token;
        (token, rest) = rest.split_at(length);
        let is_key = is_integer && rest.trim_ascii_start().starts_with(b":");
        let quote: &[u8] = if is_key { b"\"" } else { b"" };
        [quote, token, quote].iter().for_each(|part| out.extend_from_slice(part));
    }
    out
}

fn string_length(text: &[u8]) -> usize {
    let mut index = 1;
    while index < text.len() && text[index] != b'"' {
        index += if text[index] == b'\\' { 2 } else { 1 };
    }
    text.len().min(index + 1)
}

/// Makes types with serde derives travel as a frame's body.
macro_rules! json_bodies {
    ($($type:ty = $what:literal),*) => {$(
        impl $crate::Payload for $type {
            fn write(&self, frame: &mut $crate::Frame) {
                frame.body = serde_json::to_vec(self).expect("plain data always serialises").into();
            }

            fn read(frame: &$crate::Frame) -> Result<Self, $crate::DecodeError> {
                $crate::json::parse(&frame.body, $what)
            }
        }
    )*};
}

pub(crate) use json_bodies;
