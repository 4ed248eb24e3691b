//! How the places of `run` are shared among topics.
//!
//! One topic may take three quarters of them. Handlers cannot be taken back, so the rest must stay
//! free even while no other topic has a message.
//!
//! A message of the retry topic may be of any topic, so it counts against each. Such messages may take
//! only half of the places, which leaves every topic a quarter.

use std::collections::HashMap;

use rktmq_protocol::name::RETRY_PREFIX;

use crate::source::Source;

#[derive(Default)]
pub(crate) struct Places {
    /// The concurrency of all calls of `run` together, if the consumer has several topics.
    total: u128,
    /// How many are taken by each topic, and by the retry topic.
    topics: HashMap<String, u128>,
    retries: u128,
    /// The sources whose turn came while their topics had their fill.
    parked: Vec<Source>,
}

impl Places {
    pub(crate) fn are_limited(&self) -> bool {
        self.total > 0
    }

    /// Returns the sources that may now have their turn.
    pub(crate) fn resize(&mut self, change: i128) -> impl Iterator<Item = Source> {
        self.total = self.total.saturating_add_signed(change);
        self.parked.drain(..)
    }

    /// How many more the topic may take.
    pub(crate) fn left_for(&self, topic: &str) -> u128 {
        let for_a_topic = (self.total * 3 / 4).max(1).saturating_sub(self.retries);
        if !topic.starts_with(RETRY_PREFIX) {
            return for_a_topic.saturating_sub(self.topics.get(topic).copied().unwrap_or(0));
        }
        let fullest = self.topics.values().copied().max().unwrap_or(0);
        let for_retries = (self.total / 2).max(1).saturating_sub(self.retries);
        for_retries.min(for_a_topic.saturating_sub(fullest))
    }

    /// Takes a place for the source's next message, or else keeps the source until one is free.
    pub(crate) fn take(&mut self, source: &Source) -> bool {
        let has_room = self.left_for(source.topic()) > 0;
        if has_room {
            *self.taken_by(source.topic()) += 1;
        } else {
            self.parked.push(source.clone());
        }
        has_room
    }

    /// Returns the sources that may now have their turn.
    pub(crate) fn give_back(&mut self, topic: &str) -> impl Iterator<Item = Source> + use<'_> {
        *self.taken_by(topic) -= 1;
        self.parked.drain(..)
    }

    fn taken_by(&mut self, topic: &str) -> &mut u128 {
        if topic.starts_with(RETRY_PREFIX) {
            return &mut self.retries;
        }
        if !self.topics.contains_key(topic) {
            self.topics.insert(topic.into(), 0);
        }
        self.topics.get_mut(topic).expect("it has just been added")
    }
}
