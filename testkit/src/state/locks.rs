//! The queue locks that one broker grants.

use std::collections::BTreeMap;
use std::time::Duration;

use rktmq_protocol::consumer::TopicQueue;
use tokio::time::Instant;

/// How long a lock lasts after it was last taken or renewed.
const LIFETIME: Duration = Duration::from_secs(60);

/// A lock belongs to a client id and not to a connection. Pulls and commits never look at it.
#[derive(Default)]
pub(crate) struct Locks {
    /// The holder and the time of its last renewal, by group and queue.
    held: BTreeMap<(String, TopicQueue), (String, Instant)>,
}

impl Locks {
    pub(crate) fn holder(&self, group: &str, queue: &TopicQueue) -> Option<&str> {
        let (holder, renewed) = self.held.get(&(group.into(), queue.clone()))?;
        (renewed.elapsed() <= LIFETIME).then_some(holder)
    }

    pub(crate) fn any_held(&self, group: &str) -> bool {
        self.held.keys().any(|(other, queue)| other == group && self.holder(group, queue).is_some())
    }

    /// Returns whether the client holds the lock now.
    pub(crate) fn lock(&mut self, group: &str, queue: &TopicQueue, client_id: &str) -> bool {
        if self.holder(group, queue).is_some_and(|holder| holder != client_id) {
            return false;
        }
        self.held.insert((group.into(), queue.clone()), (client_id.into(), Instant::now()));
        true
    }

    pub(crate) fn unlock(&mut self, group: &str, queue: &TopicQueue, client_id: &str) {
        if self.holder(group, queue) == Some(client_id) {
            self.held.remove(&(group.into(), queue.clone()));
        }
    }
}
