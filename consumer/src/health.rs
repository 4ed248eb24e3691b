//! What keeps a member from doing its share at the moment.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Mutex;

use rktmq_client::{Error, ErrorKind};
use rktmq_protocol::consumer::TopicQueue;

use crate::context::Context;
use crate::lock;
use crate::meters::UnreadQueues;

/// A kind of request. Its trouble lasts until such a request succeeds.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Stage {
    Members,
    /// Name servers have stopped listing the queue's broker, and the queue was given up for that.
    Route,
    Pull,
    Lock,
    Offset,
}

/// The last failures, by queue. Without a queue, it is the whole member that is in trouble.
type Failures = BTreeMap<(Option<TopicQueue>, Stage), Error>;

pub(crate) struct Troubles {
    failures: Mutex<Failures>,
    gauge: UnreadQueues,
}

impl Troubles {
    pub(crate) fn new(group: &str) -> Self {
        Self { failures: Mutex::default(), gauge: UnreadQueues::new(group) }
    }

    pub(crate) fn set(&self, queue: Option<&TopicQueue>, stage: Stage, error: Option<Error>) {
        if error.is_none() && lock(&self.failures).is_empty() {
            return;
        }
        let key = (queue.cloned(), stage);
        self.change(|failures| match error {
            Some(error) => drop(failures.insert(key, error)),
            None => drop(failures.remove(&key)),
        });
    }

    /// This member makes no more requests for the queue.
    pub(crate) fn forget(&self, queue: &TopicQueue) {
        for stage in [Stage::Pull, Stage::Lock, Stage::Offset] {
            self.set(Some(queue), stage, None);
        }
    }

    pub(crate) fn unread_brokers(&self) -> BTreeSet<String> {
        let failures = lock(&self.failures);
        failures.keys().filter_map(|(queue, _)| Some(queue.as_ref()?.broker_name.clone())).collect()
    }

    pub(crate) fn has(&self, queue: &TopicQueue, stage: Stage) -> bool {
        lock(&self.failures).contains_key(&(Some(queue.clone()), stage))
    }

    fn change(&self, change: impl FnOnce(&mut Failures)) {
        let mut failures = lock(&self.failures);
        let before = count_queues(&failures) as isize;
        change(&mut failures);
        self.gauge.add(count_queues(&failures) as isize - before);
    }
}

impl Drop for Troubles {
    fn drop(&mut self) {
        self.change(Failures::clear);
    }
}

fn count_queues(failures: &Failures) -> usize {
    BTreeSet::from_iter(failures.keys().filter_map(|(queue, _)| queue.as_ref())).len()
}

/// The work behind [`Consumer::check_health`](crate::Consumer::check_health).
pub(crate) fn check(context: &Context) -> Result<(), Error> {
    for (topic, _) in context.settings.subscriptions() {
        match context.brokers.route(topic) {
            Err(error)
                if context.settings.wait_for_topics && error.kind() == ErrorKind::TopicNotFound => {
            }
            route => drop(route?),
        }
    }
    let failures = lock(&context.troubles.failures);
    let Some(((queue, _), error)) = failures.first_key_value() else { return Ok(()) };
    Err(match (queue, count_queues(&failures)) {
        (None, _) => error.clone(),
        (Some(queue), 1) => error.clone().context(format!("cannot work on {queue}")),
        (Some(queue), count) => {
            error.clone().context(format!("cannot work on {count} queues, such as {queue}"))
        }
    })
}
