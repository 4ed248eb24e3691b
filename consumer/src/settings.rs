//! A consumer's settings, once they are fixed.

use std::collections::BTreeMap;
use std::time::Duration;

use rktmq_client::{Filter, Start};
use rktmq_protocol::name::RETRY_PREFIX;

use crate::allocation::Allocation;
use crate::interceptor::Interceptor;
use crate::order::Order;

/// The first delivery and the 16 retries that brokers and the Java client allow by default.
const DEFAULT_ATTEMPTS: u32 = 17;

pub(crate) struct Settings {
    pub(crate) group: String,
    /// By topic. A group that shares its queues also reads its retry topic.
    pub(crate) filters: BTreeMap<String, Filter>,
    pub(crate) start: Start,
    pub(crate) order: Order,
    pub(crate) allocation: Allocation,
    pub(crate) is_broadcast: bool,
    pub(crate) max_bytes: usize,
    pub(crate) max_attempts: Option<u32>,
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
            start: Start::default(),
            order: Order::default(),
            allocation: Allocation::default(),
            is_broadcast: false,
            max_bytes: 32 << 20,
            max_attempts: None,
            ack_timeout: Duration::from_secs(15 * 60),
            drain_timeout: Duration::from_secs(10),
            replace_subscriptions: false,
            wait_for_topics: false,
            interceptors: Vec::new(),
        }
    }

    /// The retry topic would break an order, and would repeat a broadcast for every member.
    pub(crate) fn retries_in_place(&self) -> bool {
        self.order.is_ordered() || self.is_broadcast
    }

    pub(crate) fn attempt_limit(&self) -> Option<u32> {
        self.max_attempts.or((!self.retries_in_place()).then_some(DEFAULT_ATTEMPTS))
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
