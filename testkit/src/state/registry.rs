//! The brokers and routes that one name server knows.

use std::collections::BTreeMap;

use rktmq_protocol::route::{BrokerData, QueueData, TopicRoute};

#[derive(Default)]
pub(crate) struct Registry {
    pub(crate) brokers: BTreeMap<String, BrokerData>,
    /// By topic, then by broker name.
    pub(crate) topics: BTreeMap<String, BTreeMap<String, QueueData>>,
    pub(crate) overrides: BTreeMap<String, Option<TopicRoute>>,
}

impl Registry {
    pub(crate) fn route(&self, topic: &str) -> Option<TopicRoute> {
        if let Some(route) = self.overrides.get(topic) {
            return route.clone();
        }
        let queues = self.topics.get(topic)?;
        Some(TopicRoute {
            queues: queues.values().cloned().collect(),
            brokers: queues.keys().filter_map(|name| self.brokers.get(name)).cloned().collect(),
            ..TopicRoute::default()
        })
    }

    /// Takes a broker out of the routes of the topics that `which` picks.
    pub(crate) fn remove_queues(&mut self, broker: &str, which: impl Fn(&str) -> bool) {
        self.topics.retain(|topic, queues| {
            queues.retain(|name, _| name != broker || !which(topic));
            !queues.is_empty()
        });
    }
}
