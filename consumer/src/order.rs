//! Which messages must wait for each other.

use std::fmt;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::sync::Arc;

use rktmq_protocol::StoredMessage;

type KeyFunction = dyn Fn(&StoredMessage) -> Option<u64> + Send + Sync;

/// The key of the messages that have none.
pub(crate) const NO_KEY: u64 = 0;

/// Which messages must wait for each other.
///
/// In every order but `None`, the next message of a queue or key is delivered only when the one
/// before it is acked or is a dead letter. The consumer retries a failed message itself instead of
/// handing it back to the broker, and holds the brokers' locks on its queues.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub enum Order {
    /// No message waits for another.
    #[default]
    None,
    /// One message at a time from each queue, as with Java's orderly consumer.
    Queue,
    /// One message at a time for each order key, while the keys of a queue run in parallel.
    ///
    /// The key is the one that rktmq's producer stored, or else the property `__SHARDINGKEY`.
    /// The messages of a queue that have neither are delivered one at a time, in order.
    Key,
    /// As `Key`, with a key of your own, from [`Order::by_key`].
    Custom(CustomKey),
}

/// The function that was given to [`Order::by_key`].
#[derive(Clone)]
pub struct CustomKey(Arc<KeyFunction>);

impl fmt::Debug for CustomKey {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("..")
    }
}

impl Order {
    /// As [`Order::Key`], with the key that the function `key` returns for each message. Senders
    /// must put all messages of one key in one queue. The function runs on the consumer's task and
    /// must not block. If it panics, the message counts as damaged.
    ///
    /// ```
    /// use rktmq_consumer::Order;
    ///
    /// let order = Order::by_key(|message| message.properties().get("account").map(String::from));
    /// ```
    pub fn by_key<K: Hash>(
        key: impl Fn(&StoredMessage) -> Option<K> + Send + Sync + 'static,
    ) -> Self {
        Self::Custom(CustomKey(Arc::new(move |message| key(message).map(hash))))
    }

    pub(crate) fn is_ordered(&self) -> bool {
        !matches!(self, Self::None)
    }

    /// A hash stands for the key. Two keys with one hash only wait for each other needlessly.
    pub(crate) fn key(&self, message: &StoredMessage) -> u64 {
        let key = match self {
            Self::None | Self::Queue => None,
            Self::Key => message.properties().order_key().map(hash),
            Self::Custom(key) => (key.0)(message),
        };
        key.unwrap_or(NO_KEY)
    }
}

fn hash(key: impl Hash) -> u64 {
    let mut hasher = DefaultHasher::new();
    key.hash(&mut hasher);
    hasher.finish()
}
