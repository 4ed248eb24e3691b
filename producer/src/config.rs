//! A producer's settings as plain data, from a file or from the environment.

use std::time::Duration;

use rktmq_client::link::env;
use rktmq_protocol::{Compression, InvalidInput};
use serde::Deserialize;

use crate::ProducerBuilder;

/// Settings for [`ProducerBuilder::config`], each named as its method of the builder.
///
/// It can be deserialized from any format, and no field is required. A time has a unit, as in `30s`.
/// Each field also has an environment variable: its name in capitals, after `RKTMQ_PRODUCER_`.
///
/// ```
/// # use rktmq_producer::{Client, Producer, ProducerConfig};
/// # async fn example(client: Client) -> Result<(), Box<dyn std::error::Error>> {
/// let file = r#"{ "timeout": "30s", "compression": "none" }"#;
/// let producer = Producer::builder(&client, "order-service")
///     .config(&serde_json::from_str(file)?)
///     .config(&ProducerConfig::from_env()?)
///     .build()
///     .await?;
/// # Ok(()) }
/// ```
#[derive(Clone, Debug, Default, PartialEq, Eq, Deserialize)]
#[serde(default, deny_unknown_fields)]
#[non_exhaustive]
pub struct ProducerConfig {
    /// How long a message may wait for a route, a connection and its attempts.
    #[serde(with = "humantime_serde")]
    pub timeout: Option<Duration>,
    /// How long to wait for one broker when another could take the message.
    #[serde(with = "humantime_serde")]
    pub attempt_timeout: Option<Duration>,
    /// The most bytes of messages that have no result yet.
    pub max_bytes: Option<usize>,
    /// The most messages that have no result yet.
    pub max_messages: Option<usize>,
    /// Whether waiting messages may share a request.
    pub batching: Option<bool>,
    /// The format for large bodies.
    pub compression: Option<CompressionName>,
    /// The smallest body to compress.
    pub compress_from: Option<usize>,
    /// Whether to send again what may already be stored.
    pub retry_unknown: Option<bool>,
    /// Whether to send again what was stored with weaker durability.
    pub resend_weak: Option<bool>,
    /// Whether to avoid a broker that fails or is slow.
    pub avoid_bad_brokers: Option<bool>,
    /// The most requests that wait for a reply.
    pub max_requests: Option<usize>,
    /// The topic for RocketMQ's trace records.
    pub trace_to: Option<String>,
}

/// A [`Compression`] that a [`ProducerConfig`] can name, as `none`, `zlib`, `lz4` or `zstd`. The last
/// two need their features.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum CompressionName {
    /// No compression.
    None,
    /// [`Compression::Zlib`]
    Zlib,
    /// [`Compression::Lz4`]
    #[cfg(feature = "lz4")]
    Lz4,
    /// [`Compression::Zstd`]
    #[cfg(feature = "zstd")]
    Zstd,
}

impl From<CompressionName> for Option<Compression> {
    fn from(name: CompressionName) -> Self {
        match name {
            CompressionName::None => None,
            CompressionName::Zlib => Some(Compression::Zlib),
            #[cfg(feature = "lz4")]
            CompressionName::Lz4 => Some(Compression::Lz4),
            #[cfg(feature = "zstd")]
            CompressionName::Zstd => Some(Compression::Zstd),
        }
    }
}

impl ProducerConfig {
    /// Reads the environment variables. An empty one counts as not set.
    pub fn from_env() -> Result<Self, InvalidInput> {
        Ok(Self {
            timeout: env::duration("RKTMQ_PRODUCER_TIMEOUT")?,
            attempt_timeout: env::duration("RKTMQ_PRODUCER_ATTEMPT_TIMEOUT")?,
            max_bytes: env::value("RKTMQ_PRODUCER_MAX_BYTES")?,
            max_messages: env::value("RKTMQ_PRODUCER_MAX_MESSAGES")?,
            batching: env::switch("RKTMQ_PRODUCER_BATCHING")?,
            compression: env::choice("RKTMQ_PRODUCER_COMPRESSION")?,
            compress_from: env::value("RKTMQ_PRODUCER_COMPRESS_FROM")?,
            retry_unknown: env::switch("RKTMQ_PRODUCER_RETRY_UNKNOWN")?,
            resend_weak: env::switch("RKTMQ_PRODUCER_RESEND_WEAK")?,
            avoid_bad_brokers: env::switch("RKTMQ_PRODUCER_AVOID_BAD_BROKERS")?,
            max_requests: env::value("RKTMQ_PRODUCER_MAX_REQUESTS")?,
            trace_to: env::value("RKTMQ_PRODUCER_TRACE_TO")?,
        })
    }
}

impl ProducerBuilder {
    /// Applies the settings that `config` has, and leaves the others as they are.
    pub fn config(self, config: &ProducerConfig) -> Self {
        self.maybe(config.timeout, Self::timeout)
            .maybe(config.attempt_timeout, Self::attempt_timeout)
            .maybe(config.max_bytes, Self::max_bytes)
            .maybe(config.max_messages, Self::max_messages)
            .maybe(config.batching, Self::batching)
            .maybe(config.compression.map(Option::<Compression>::from), Self::compression)
            .maybe(config.compress_from, Self::compress_from)
            .maybe(config.retry_unknown, Self::retry_unknown)
            .maybe(config.resend_weak, Self::resend_weak)
            .maybe(config.avoid_bad_brokers, Self::avoid_bad_brokers)
            .maybe(config.max_requests, Self::max_requests)
            .maybe(config.trace_to.clone(), Self::trace_to)
    }

    fn maybe<T>(self, value: Option<T>, set: fn(Self, T) -> Self) -> Self {
        match value {
            Some(value) => set(self, value),
            None => self,
        }
    }
}
