//! One topic's lanes, and the list of queues from which an order key picks its own.
//!
//! A running client keeps an absent broker's queues in that list, so that no key moves. One that
//! starts during the absence has never seen them. So the list is kept in the database, and a relay
//! holds on to it for as long as a running client would.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use rktmq_producer::link::RouteWatch;
use rktmq_producer::{Client, InvalidInput, Message, Producer, Queue, Route};
use tokio::time::Instant;

use super::lane::{Destination, Lane};
use super::store::QueueList;
use super::tail::Tail;

/// An absence that lasts this long is taken to be for good.
const LASTING: Duration = Duration::from_secs(600);

pub(super) struct Topic {
    client: Client,
    route: RouteWatch,
    /// Empty until a message needs it.
    queues: Vec<Queue>,
    /// The brokers of the stored list that this client has not seen yet.
    unseen: BTreeSet<Arc<str>>,
    unseen_until: Instant,
    /// The database knows when that began, so relays that run only briefly get to its end too.
    pub(super) is_absence_noted: bool,
    pub(super) lanes: BTreeMap<Destination, Lane>,
}

/// A list that is to replace the topic's.
pub(super) struct NewQueues {
    pub(super) queues: Vec<Queue>,
    /// The queues of a topic that brokers have yet to create are not worth keeping.
    pub(super) is_lasting: bool,
}

impl Topic {
    pub(super) fn new(client: &Client, name: &str, stored: QueueList) -> Self {
        let link = client.link();
        Self {
            client: client.clone(),
            route: link.watch_send_route(&link.namespace().wrap(name)),
            unseen: stored.queues.iter().map(|queue| queue.broker.clone()).collect(),
            unseen_until: Instant::now()
                + LASTING.saturating_sub(stored.absent_for.unwrap_or_default()),
            is_absence_noted: stored.absent_for.is_some(),
            queues: stored.queues,
            lanes: BTreeMap::new(),
        }
    }

    pub(super) fn lane(&mut self, destination: &Destination) -> &mut Lane {
        let new = || Lane::new(destination, Tail::new(&self.client));
        self.lanes.entry(destination.clone()).or_insert_with(new)
    }

    /// Where the message goes. The producer is asked once, and the message is pinned to its answer.
    pub(super) fn place(
        &self,
        message: &Message,
        producer: &Producer,
    ) -> Result<(Destination, Option<Queue>), InvalidInput> {
        let queue = match message.chosen_queue() {
            Some(queue) => Some(queue),
            None if message.ordered_by().is_none() && !producer.has_selector() => None,
            None if self.queues.is_empty() => return Ok((Destination::Unrouted, None)),
            None => producer.select(message, &self.queues)?,
        };
        let destination =
            queue.map_or(Destination::Anywhere, |queue| Destination::Broker(queue.broker.clone()));
        Ok((destination, queue.cloned()))
    }

    /// The route's list, if the topic should change to it.
    pub(super) fn new_queues(&mut self) -> Option<NewQueues> {
        if self.queues.is_empty() && !self.lanes.contains_key(&Destination::Unrouted) {
            return None;
        }
        let route = self.route.current()?.ok()?;
        self.see(&route);
        if !self.unseen.is_empty() && Instant::now() < self.unseen_until {
            return None;
        }
        let queues = route.write_queues();
        let is_new = !queues.is_empty() && queues != self.queues;
        is_new.then(|| NewQueues { queues: queues.to_vec(), is_lasting: !route.is_borrowed() })
    }

    fn see(&mut self, route: &Route) {
        self.unseen.retain(|broker| route.master(broker).is_none());
    }

    /// Whether a broker is unseen, if the database says otherwise.
    pub(super) fn unnoted_absence(&mut self) -> Option<bool> {
        if self.unseen.is_empty() {
            return self.is_absence_noted.then_some(false);
        }
        self.see(&*self.route.current()?.ok()?);
        (!self.unseen.is_empty() && !self.is_absence_noted).then_some(true)
    }

    /// Changes the list while no lane has a row loaded. Any row that waits in the table may now be
    /// any lane's.
    pub(super) fn adopt(&mut self, queues: Vec<Queue>) {
        let mut first_left: Option<i64> = None;
        for lane in self.lanes.values_mut() {
            let left = lane.blocked.drain().map(|(_, seq)| seq).chain(lane.behind);
            first_left = left.chain(first_left).min();
        }
        self.lanes.remove(&Destination::Unrouted);
        self.lane(&Destination::Anywhere);
        for queue in &queues {
            self.lane(&Destination::Broker(queue.broker.clone()));
        }
        for lane in self.lanes.values_mut() {
            lane.behind = first_left;
            lane.is_held = false;
        }
        self.unseen.clear();
        self.queues = queues;
    }
}
