//! A consumer's settings, once they are fixed.

use std::collections::BTreeMap;
use std::num::NonZeroU32;
use std::time::Duration;

use rktmq_client::{Filter, Start};
use rktmq_protocol::name::RETRY_PREFIX;

use crate::allocation::Allocation;
use crate::interceptor::Interceptor;
use crate::order::Order;

/// The first delivery and the 16 retries that brokers and the Java client allow by default.
const DEFAULT_ATTEMPTS: u32 = 17;

/// How one topic's messages are delivered.
#[derive(Clone, Default)]
pub(crate) struct Handling {
    pub(crate) order: Order,
    pub(crate) max_attempts: Option<u32>,
}

pub(crate) struct Settings {
    pub(crate) group: String,
    /// By topic. A group that shares its queues also reads its retry topic.
    pub(crate) filters: BTreeMap<String, Filter>,
    /// By topic, for those that the user subscribed to.
    pub(crate) handling: BTreeMap<String, Handling>,
    /// What the builder says. The retry topic may hold messages of any topic.
    pub(crate) default_handling: Handling,
    pub(crate) start: Start,
    pub(crate) allocation: Allocation,
    pub(crate) is_broadcast: bool,
    pub(crate) pops: bool,
    pub(crate) invisible_for: Duration,
    pub(crate) max_bytes: usize,
    pub(crate) ack_timeout: Duration,
    pub(crate) drain_timeout: Duration,
    pub(crate) replace_subscriptions: bool,
    pub(crate) wait_for_topics: bool,
    pub(crate) interceptors: Vec<Box<dyn Interceptor>>,
}

impl Settings {
    pub(crate) fn new(group: String) -> Self {
        Self {
            group,
            filters: BTreeMap::new(),
            handling: BTreeMap::new(),
            default_handling: Handling::default(),
            start: Start::default(),
            allocation: Allocation::default(),
            is_broadcast: false,
            pops: false,
            invisible_for: Duration::from_secs(30),
            max_bytes: 32 << 20,
            ack_timeout: Duration::from_secs(15 * 60),
            drain_timeout: Duration::from_secs(10),
            replace_subscriptions: false,
            wait_for_topics: false,
            interceptors: Vec::new(),
        }
    }

    pub(crate) fn handling_of(&self, topic: &str) -> &Handling {
        self.handling.get(topic).unwrap_or(&self.default_handling)
    }

    pub(crate) fn has_order(&self) -> bool {
        self.handling.values().any(|handling| handling.order.is_ordered())
    }

    /// Whether the topic's queues are read in order, under locks. The retry topic is if any topic is.
    pub(crate) fn is_ordered(&self, topic: &str) -> bool {
        self.handling.get(topic).map_or_else(|| self.has_order(), |it| it.order.is_ordered())
    }

    /// The retry topic would break an order, and would repeat a broadcast for every member. One
    /// ordered topic decides for all: while a group holds any lock, a 5.x broker turns whatever is
    /// sent to its retry topic into a dead letter.
    pub(crate) fn retries_in_place(&self) -> bool {
        self.has_order() || self.is_broadcast
    }

    pub(crate) fn attempt_limit(&self, handling: &Handling) -> Option<NonZeroU32> {
        let has_default = !handling.order.is_ordered() && !self.is_broadcast;
        handling.max_attempts.or(has_default.then_some(DEFAULT_ATTEMPTS)).and_then(NonZeroU32::new)
    }

    pub(crate) fn retry_topic(&self) -> String {
        format!("{RETRY_PREFIX}{}", self.group)
    }

    pub(crate) fn is_retry_topic(&self, topic: &str) -> bool {
        topic.strip_prefix(RETRY_PREFIX) == Some(&self.group)
    }

    /// The topics that the user subscribed to.
    pub(crate) fn subscriptions(&self) -> impl Iterator<Item = (&String, &Filter)> {
        self.filters.iter().filter(|(topic, _)| !self.is_retry_topic(topic))
    }
}
