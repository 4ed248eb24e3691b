//! The producer's memory budget, shared so that one stuck destination cannot take all of it.
//!
//! Each topic has an account for its unordered messages and one for each of its queues. Any
//! account may fill the first three quarters of the budget. The last quarter is open only to an
//! account that holds no more than would be left free, so one that is stuck never gets there.

use std::sync::Arc;

use foldhash::HashMap;
use rktmq_protocol::{InvalidInput, Message, Queue, name};
use slab::Slab;

use crate::record::AccountId;

/// The account of a topic's messages that may go to any queue.
const ANY_QUEUE: usize = 0;
/// The account of those that need one queue, while it is not known which.
const UNKNOWN_QUEUE: usize = 1;
const FIRST_QUEUE: usize = 2;

/// Both bounds as one number of bytes: a message costs its size, but at least its share of the
/// bytes under the limit on the count.
#[derive(Clone, Copy)]
pub(crate) struct Limits {
    pub(crate) capacity: usize,
    pub(crate) least_cost: usize,
}

impl Limits {
    pub(crate) fn new(max_bytes: usize, max_messages: usize) -> Self {
        let share = max_bytes / max_messages;
        // Whole shares keep the count exact. No message is as small as 64 bytes.
        let capacity = if share >= 64 { share * max_messages } else { max_bytes };
        Self { capacity, least_cost: share }
    }
}

#[derive(Default)]
pub(super) struct Account {
    held: usize,
    /// The callers who wait for room in this account hold this in turn, and so keep their order.
    line: Option<Arc<tokio::sync::Mutex<()>>>,
}

impl Account {
    pub(super) fn line(&mut self) -> Arc<tokio::sync::Mutex<()>> {
        self.line.get_or_insert_default().clone()
    }

    pub(super) fn has_waiters(&self) -> bool {
        self.line.as_ref().is_some_and(|line| Arc::strong_count(line) > 1)
    }

    pub(super) fn is_empty(&self) -> bool {
        self.held == 0
    }
}

struct Topic {
    name: Arc<str>,
    /// The list that order keys index; empty until the producer's task has a route.
    queues: Vec<Queue>,
    accounts: Vec<Account>,
}

pub(super) struct Budget {
    capacity: usize,
    pub(super) used: usize,
    /// Room that is being kept for large messages, which a stream of small ones would starve.
    pub(super) reserved: usize,
    /// The producer's task knows each topic by its place here.
    topics: Slab<Topic>,
    by_name: HashMap<Arc<str>, usize>,
    /// Most messages go where the last one went.
    last_topic: usize,
}

impl Budget {
    pub(super) fn new(capacity: usize) -> Self {
        let (topics, by_name) = Default::default();
        Self { capacity, used: 0, reserved: 0, topics, by_name, last_topic: 0 }
    }

    /// The account for a message. This checks a topic's name when it first sees it.
    pub(super) fn account_for(&mut self, message: &Message) -> Result<AccountId, InvalidInput> {
        if self.topics.get(self.last_topic).is_none_or(|last| *last.name != *message.topic()) {
            self.last_topic = self.topic_named(message.topic())?;
        }
        let topic = &mut self.topics[self.last_topic];
        let queue: Option<usize> = match (message.chosen_queue(), message.ordered_by()) {
            (Some(chosen), _) => topic.queues.iter().position(|queue| queue == chosen),
            (None, Some(_)) if topic.queues.is_empty() => None,
            (None, Some(key)) => Some(key.index(topic.queues.len())),
            (None, None) => {
                return Ok(AccountId { topic: self.last_topic as u32, part: ANY_QUEUE as u32 });
            }
        };
        let part = queue.map_or(UNKNOWN_QUEUE, |index| FIRST_QUEUE + index);
        if part >= topic.accounts.len() {
            topic.accounts.resize_with(part + 1, Account::default);
        }
        Ok(AccountId { topic: self.last_topic as u32, part: part as u32 })
    }

    pub(super) fn account(&mut self, id: AccountId) -> &mut Account {
        &mut self.topics[id.topic as usize].accounts[id.part as usize]
    }

    /// Takes `cost` if it fits. A caller who has reserved room need not leave any for others.
    pub(super) fn try_take(&mut self, id: AccountId, cost: usize, has_reserved: bool) -> bool {
        let after = self.used + cost + if has_reserved { 0 } else { self.reserved };
        let fits = after <= self.capacity / 4 * 3 || after + self.account(id).held <= self.capacity;
        if fits {
            self.used += cost;
            self.account(id).held += cost;
        }
        fits
    }

    pub(super) fn release(&mut self, id: AccountId, cost: usize) {
        self.used -= cost;
        self.account(id).held -= cost;
    }

    pub(super) fn set_queues(&mut self, topic: usize, queues: &[Queue]) {
        self.topics[topic].queues = queues.to_vec();
    }

    /// Forgets each topic that has no messages and that `may_forget` lets go of.
    pub(super) fn forget_topics(&mut self, mut may_forget: impl FnMut(usize) -> bool) {
        let is_idle = |account: &Account| account.is_empty() && !account.has_waiters();
        self.topics.retain(|id, topic| !(topic.accounts.iter().all(is_idle) && may_forget(id)));
        self.by_name.retain(|_, id| self.topics.contains(*id));
    }

    fn topic_named(&mut self, name: &str) -> Result<usize, InvalidInput> {
        if let Some(&id) = self.by_name.get(name) {
            return Ok(id);
        }
        name::check_writable_topic(name)?;
        let name: Arc<str> = name.into();
        let accounts: Vec<Account> = vec![Account::default()];
        let id = self.topics.insert(Topic { name: name.clone(), queues: Vec::new(), accounts });
        self.by_name.insert(name, id);
        Ok(id)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Takes 1,000 bytes at a time for each account in turn until none gets more.
    fn fill(budget: &mut Budget, accounts: &[AccountId]) {
        while accounts.iter().filter(|&&id| budget.try_take(id, 1000, false)).count() > 0 {}
    }

    #[test]
    fn stuck_queues_leave_room_for_the_rest_of_their_topic() {
        for (stuck, left) in [(1, 250_000), (8, 100_000), (64, 14_000)] {
            let mut budget = Budget::new(1_000_000);
            let any = budget.account_for(&Message::new("orders", "x")).unwrap();
            let queues: Vec<Queue> = (0..stuck).map(|id| Queue::new("a", id)).collect();
            budget.set_queues(any.topic as usize, &queues);
            let keyed = (0..stuck).map(|key| Message::new("orders", "x").order_key(key));
            let keyed: Vec<AccountId> = keyed.map(|m| budget.account_for(&m).unwrap()).collect();
            fill(&mut budget, &keyed);
            assert!(budget.try_take(any, left, false), "{stuck} stuck queues hold {}", budget.used);
        }
    }

    #[test]
    fn an_empty_account_may_take_the_whole_budget_but_never_more() {
        let mut budget = Budget::new(1000);
        let id = budget.account_for(&Message::new("orders", "x")).unwrap();
        assert!(!budget.try_take(id, 1001, false) && budget.try_take(id, 1000, false));
        budget.forget_topics(|_| true);
        budget.release(id, 1000);
        budget.forget_topics(|_| true);
        assert!(budget.topics.is_empty() && budget.by_name.is_empty());
    }
}
