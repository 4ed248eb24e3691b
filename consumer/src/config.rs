//! A consumer's settings as plain data, from a file or from the environment.

use std::time::Duration;

use rktmq_client::Start;
use rktmq_client::link::env;
use rktmq_protocol::InvalidInput;
use serde::Deserialize;

use crate::ConsumerBuilder;
use crate::order::Order;

/// Settings for [`ConsumerBuilder::config`], each named as its method of the builder.
///
/// It can be deserialized from any format, and no field is required. A time has a unit, as in `30s`.
/// Each field also has an environment variable: its name in capitals, after `RKTMQ_CONSUMER_`.
///
/// ```
/// # use rktmq_consumer::{Client, Consumer, ConsumerConfig, Filter};
/// # async fn example(client: Client) -> Result<(), Box<dyn std::error::Error>> {
/// let file = r#"{ "order": "key", "drain_timeout": "30s" }"#;
/// let consumer = Consumer::builder(&client, "shipping")
///     .subscribe("orders", Filter::all())
///     .config(&serde_json::from_str(file)?)
///     .config(&ConsumerConfig::from_env()?)
///     .build()
///     .await?;
/// # Ok(()) }
/// ```
#[derive(Clone, Debug, Default, PartialEq, Eq, Deserialize)]
#[serde(default, deny_unknown_fields)]
#[non_exhaustive]
pub struct ConsumerConfig {
    /// Where a new group starts.
    pub start: Option<StartName>,
    /// Which messages must wait for each other.
    pub order: Option<OrderName>,
    /// Whether to pop. `false` changes nothing.
    pub pop: Option<bool>,
    /// How long a dead member's popped messages wait.
    #[serde(with = "humantime_serde")]
    pub invisible_for: Option<Duration>,
    /// The most memory for messages.
    pub max_bytes: Option<usize>,
    /// The failed attempts after which a message becomes a dead letter.
    pub max_attempts: Option<u32>,
    /// How long the application may hold a message.
    #[serde(with = "humantime_serde")]
    pub ack_timeout: Option<Duration>,
    /// How long a close or a hand-over waits for unsettled messages.
    #[serde(with = "humantime_serde")]
    pub drain_timeout: Option<Duration>,
    /// Whether to join although the running members have other filters.
    pub replace_subscriptions: Option<bool>,
    /// Whether to wait for topics that do not exist yet.
    pub wait_for_topics: Option<bool>,
    /// The topic for RocketMQ's trace records.
    pub trace_to: Option<String>,
}

/// A [`Start`] that a [`ConsumerConfig`] can name, as `earliest` or `latest`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum StartName {
    /// [`Start::Earliest`]
    Earliest,
    /// [`Start::Latest`]
    Latest,
}

impl From<StartName> for Start {
    fn from(name: StartName) -> Self {
        match name {
            StartName::Earliest => Self::Earliest,
            StartName::Latest => Self::Latest,
        }
    }
}

/// An [`Order`] that a [`ConsumerConfig`] can name, as `none`, `queue` or `key`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum OrderName {
    /// [`Order::None`]
    None,
    /// [`Order::Queue`]
    Queue,
    /// [`Order::Key`]
    Key,
}

impl From<OrderName> for Order {
    fn from(name: OrderName) -> Self {
        match name {
            OrderName::None => Self::None,
            OrderName::Queue => Self::Queue,
            OrderName::Key => Self::Key,
        }
    }
}

impl ConsumerConfig {
    /// Reads the environment variables. An empty one counts as not set.
    pub fn from_env() -> Result<Self, InvalidInput> {
        Ok(Self {
            start: env::choice("RKTMQ_CONSUMER_START")?,
            order: env::choice("RKTMQ_CONSUMER_ORDER")?,
            pop: env::switch("RKTMQ_CONSUMER_POP")?,
            invisible_for: env::duration("RKTMQ_CONSUMER_INVISIBLE_FOR")?,
            max_bytes: env::value("RKTMQ_CONSUMER_MAX_BYTES")?,
            max_attempts: env::value("RKTMQ_CONSUMER_MAX_ATTEMPTS")?,
            ack_timeout: env::duration("RKTMQ_CONSUMER_ACK_TIMEOUT")?,
            drain_timeout: env::duration("RKTMQ_CONSUMER_DRAIN_TIMEOUT")?,
            replace_subscriptions: env::switch("RKTMQ_CONSUMER_REPLACE_SUBSCRIPTIONS")?,
            wait_for_topics: env::switch("RKTMQ_CONSUMER_WAIT_FOR_TOPICS")?,
            trace_to: env::value("RKTMQ_CONSUMER_TRACE_TO")?,
        })
    }
}

impl ConsumerBuilder {
    /// Applies the settings that `config` has, and leaves the others as they are.
    pub fn config(self, config: &ConsumerConfig) -> Self {
        self.maybe(config.start.map(Start::from), Self::start)
            .maybe(config.order.map(Order::from), Self::order)
            .maybe(config.pop.filter(|is_on| *is_on), |builder, _| builder.pop())
            .maybe(config.invisible_for, Self::invisible_for)
            .maybe(config.max_bytes, Self::max_bytes)
            .maybe(config.max_attempts, Self::max_attempts)
            .maybe(config.ack_timeout, Self::ack_timeout)
            .maybe(config.drain_timeout, Self::drain_timeout)
            .maybe(config.replace_subscriptions, Self::replace_subscriptions)
            .maybe(config.wait_for_topics, Self::wait_for_topics)
            .maybe(config.trace_to.clone(), Self::trace_to)
    }

    fn maybe<T>(self, value: Option<T>, set: fn(Self, T) -> Self) -> Self {
        match value {
            Some(value) => set(self, value),
            None => self,
        }
    }
}
