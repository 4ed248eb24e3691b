//! Order keys, hashed as Java hashes them.

use std::sync::Arc;

/// What keeps messages in order: a string or an integer.
///
/// A key picks the queue that Java's `SelectMessageQueueByHash` picks for the same `String`,
/// `Integer` (`i32`) or `Long` (`i64`, `u32`, `u64`). So `42` and `"42"` are different keys.
///
/// ```
/// assert_eq!(rktmq_protocol::OrderKey::from("order-42").index(8), 5);
/// ```
#[derive(Clone, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct OrderKey {
    hash: i32,
    text: Arc<str>,
}

impl OrderKey {
    /// The key as text.
    pub fn as_str(&self) -> &str {
        &self.text
    }

    /// The position that this key picks in a list of `queues` queues; 0 if there are none.
    pub fn index(&self, queues: usize) -> usize {
        (self.hash.unsigned_abs() as usize).checked_rem(queues).unwrap_or(0)
    }
}

pub(crate) fn java_hash(text: &str) -> i32 {
    text.encode_utf16().fold(0, |hash: i32, unit| hash.wrapping_mul(31).wrapping_add(unit.into()))
}

impl From<&str> for OrderKey {
    fn from(text: &str) -> Self {
        Self { hash: java_hash(text), text: text.into() }
    }
}

impl From<&OrderKey> for OrderKey {
    fn from(key: &OrderKey) -> Self {
        key.clone()
    }
}

impl From<&String> for OrderKey {
    fn from(text: &String) -> Self {
        text.as_str().into()
    }
}

impl From<String> for OrderKey {
    fn from(text: String) -> Self {
        text.as_str().into()
    }
}

impl From<i32> for OrderKey {
    fn from(number: i32) -> Self {
        Self { hash: number, text: itoa::Buffer::new().format(number).into() }
    }
}

macro_rules! long_keys {
    ($($int:ty),*) => {$(
        impl From<$int> for OrderKey {
            fn from(number: $int) -> Self {
                let bits = number as u64;
                Self { hash: (bits ^ bits >> 32) as i32, text: itoa::Buffer::new().format(number).into() }
            }
        }
    )*};
}

long_keys!(i64, u32, u64);
