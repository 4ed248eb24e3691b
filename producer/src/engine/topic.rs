//! One topic's waiting records: into which lane each goes, and which requests leave now.

use std::sync::Arc;
use std::time::Duration;

use rktmq_client::{Error, ErrorKind, Route};
use rktmq_protocol::{InvalidInput, Queue};
use tokio::time::Instant;

use super::flight::{Flight, no_timers};
use super::health::Broker;
use super::lane::Lane;
use super::ledger::Ledger;
use super::pinned::Pinned;
use super::targets::{Choice, Targets, Wish};
use crate::builder::Setup;
use crate::interceptor::shielded;
use crate::record::{Contents, Record};

/// The longest that a record waits for a place in a window, so that a distant or slow broker
/// does not double its latency.
const MAX_BATCH_WAIT: Duration = Duration::from_millis(10);
/// How often waiting records look again, since a broker's standing changes with time alone.
const RECHECK: Duration = Duration::from_millis(100);

/// What a topic may use of the engine.
pub(super) struct World<'a> {
    pub(super) setup: &'a Setup,
    pub(super) brokers: &'a mut Vec<Broker>,
    pub(super) ledger: &'a mut Ledger,
    pub(super) now: Instant,
}

pub(super) struct Topic {
    pub(super) name: Arc<str>,
    /// The last route that could be written to.
    route: Option<Arc<Route>>,
    /// Whether that is still the client's route.
    pub(super) routed: bool,
    /// Records without a lane yet, in order.
    pub(super) arrived: Lane,
    /// For any queue. Kinds that cannot share a request wait apart, so none holds up another.
    pub(super) shared: [Lane; 4],
    pub(super) pinned: Pinned,
    pub(super) targets: Targets,
    /// The proxy has said that the topic is FIFO.
    pub(super) fifo: bool,
    /// The newest failure, which explains records that never got an attempt.
    pub(super) problem: Option<(Instant, Error)>,
    /// No waiting record runs out of useful time before this.
    pub(super) expiry: Option<Instant>,
    /// Records without a result, waiting or in flight.
    pub(super) live: usize,
}

impl Topic {
    pub(super) fn new(name: Arc<str>) -> Self {
        Self {
            name,
            route: None,
            routed: false,
            arrived: Lane::default(),
            shared: Default::default(),
            pinned: Pinned::default(),
            targets: Targets::default(),
            fifo: false,
            problem: None,
            expiry: None,
            live: 0,
        }
    }

    pub(super) fn accept(&mut self, record: Record) {
        self.live += 1;
        self.watch_expiry(&record);
        self.arrived.push_back(record);
    }

    pub(super) fn watch_expiry(&mut self, record: &Contents) {
        let expiry = record.deadline() - record.useful_time();
        self.expiry = Some(self.expiry.map_or(expiry, |earliest| earliest.min(expiry)));
    }

    pub(super) fn shared_lane(&mut self, record: &Contents) -> &mut Lane {
        &mut self.shared[match (record.batchable, record.first.compression()) {
            (true, None) => 0,
            (true, Some(_)) => 1,
            (false, _) if record.first.message().has_timer() => 2,
            (false, _) => 3,
        }]
    }

    /// Takes the client's current route, if it can be written to.
    pub(super) fn follow(&mut self, route: Option<Arc<Route>>, world: &mut World<'_>) {
        self.routed =
            self.route.as_ref().zip(route.as_ref()).is_some_and(|(old, new)| Arc::ptr_eq(old, new));
        let Some(route) = route.filter(|route| !self.routed && route.check_writable().is_ok())
        else {
            return;
        };
        self.targets.follow(&route, world.brokers, world.setup.client.id(), world.now);
        let new = route.write_queues();
        if let Some(old) = self.route.as_deref().map(Route::write_queues).filter(|old| *old != new)
        {
            let (topic, before, after) = (&*self.name, old.len(), new.len());
            tracing::warn!(topic, before, after, "the queue list changed, so order keys may move");
            world
                .setup
                .options
                .queue_watcher
                .as_ref()
                .map(|watch| shielded(|| watch(topic, old, new)));
        }
        (self.route, self.routed) = (Some(route), true);
    }

    /// Adds the requests that can leave now to `flights`.
    pub(super) fn dispatch(&mut self, world: &mut World<'_>, flights: &mut Vec<Flight>) {
        let Some(route) = self.route.clone() else { return };
        if self.routed {
            self.place_arrived(&route, world);
        }
        self.dispatch_pinned(&route, world, flights);
        // The lane with the oldest head goes first, so no kind of message starves another.
        let mut open = [self.routed; 4];
        loop {
            let heads = (0..4)
                .filter(|&lane| open[lane])
                .filter_map(|lane| Some((self.shared[lane].head()?.sequence, lane)));
            let Some((_, lane)) = heads.min() else { break };
            open[lane] = self.dispatch_shared(lane, world, flights);
        }
    }

    pub(super) fn has_waiting(&self) -> bool {
        let pinned = self.pinned.lanes.values().map(|pinned| &pinned.lane);
        [&self.arrived]
            .into_iter()
            .chain(&self.shared)
            .chain(pinned)
            .any(|lane| lane.head().is_some())
    }

    /// When to dispatch again if nothing else happens.
    pub(super) fn next_look(&self, now: Instant) -> Instant {
        let ripening =
            self.shared.iter().filter_map(Lane::head).map(|head| head.admitted + MAX_BATCH_WAIT);
        let rests = self.targets.all.iter().map(|target| target.rest_until);
        let times = ripening.chain(rests).filter(|&time| time > now).chain(self.expiry);
        times.fold(now + RECHECK, Instant::min)
    }

    fn place_arrived(&mut self, route: &Route, world: &mut World<'_>) {
        let is_static = route.data().is_static();
        while let Some(record) = self.arrived.pop_front() {
            match self.queue_for(&record, route, world) {
                Ok(None) => self.shared_lane(&record).push_back(record),
                // A static queue keeps its lane when it moves to another broker.
                Ok(Some(queue)) if is_static => self.pinned.push(&Queue::new("", queue.id), record),
                Ok(Some(queue)) => self.pinned.push(&queue, record),
                Err(invalid) => {
                    world.setup.client.suspect_route(&self.name);
                    self.fail(vec![record], Some(&invalid.into()), world.ledger);
                }
            }
        }
    }

    fn queue_for(
        &self,
        record: &Contents,
        route: &Route,
        world: &World<'_>,
    ) -> Result<Option<Queue>, InvalidInput> {
        let (message, queues) = (record.first.message(), route.write_queues());
        if let Some(queue) = message.chosen_queue() {
            let has_left = self
                .targets
                .find(&queue.broker, world.brokers)
                .is_some_and(|t| !self.targets.is_listed(t));
            let is_logical = route.data().is_static() && (queue.id as usize) < queues.len();
            if !(has_left || is_logical || queues.contains(queue)) {
                let problem =
                    format!("topic {} has no writable queue {:?}", self.name, queue.to_string());
                return Err(InvalidInput::new("queue", problem));
            }
            return Ok(Some(queue.clone()));
        }
        let selected = match &world.setup.options.selector {
            Some(select) => shielded(|| select(message, queues))
                .ok_or_else(|| InvalidInput::new("selector", "it panicked"))?,
            None => None,
        };
        let Some(index) = selected.or_else(|| Some(record.key()?.index(queues.len()))) else {
            return Ok(None);
        };
        let outside = || {
            InvalidInput::new(
                "selector",
                format!("it chose index {index} of {} queues", queues.len()),
            )
        };
        queues.get(index).cloned().map(Some).ok_or_else(outside)
    }

    fn dispatch_pinned(&mut self, route: &Route, world: &mut World<'_>, flights: &mut Vec<Flight>) {
        self.pinned.lanes.retain(|_, pinned| pinned.in_flight || pinned.lane.head().is_some());
        for (lane, pinned) in self.pinned.lanes.iter_mut().filter(|(_, pinned)| !pinned.in_flight) {
            let queue = route
                .write_queues()
                .get(lane.id as usize)
                .filter(|_| lane.broker.is_empty())
                .unwrap_or(lane);
            let Some(index) = self.targets.find(&queue.broker, world.brokers) else {
                let text = format!("queue {queue} of topic {} has no master; start it", self.name);
                self.problem = Some((world.now, Error::new(ErrorKind::NoMaster, text)));
                world.setup.client.suspect_route(&self.name);
                continue;
            };
            let target = &self.targets.all[index];
            if target.rest_until <= world.now && world.brokers[target.broker].has_slot() {
                pinned.in_flight = true;
                let records = pinned.lane.take_request(world.now, self.fifo);
                let flight = new_flight(records, index, queue.clone(), &self.targets, world);
                flights.push(Flight { lane: Some(lane.clone()), fifo: self.fifo, ..flight });
            }
        }
    }

    /// Tells whether the lane moved.
    fn dispatch_shared(
        &mut self,
        lane: usize,
        world: &mut World<'_>,
        flights: &mut Vec<Flight>,
    ) -> bool {
        let (lane, options) = (&mut self.shared[lane], &world.setup.options);
        let Some(head) = lane.head() else { return false };
        let wish = Wish {
            timers: head.first.message().has_timer(),
            urgent: lane.is_ripe() || world.now >= head.admitted + MAX_BATCH_WAIT,
            not_again: head.history.as_ref().map(|history| history.last_target),
            was_cut: head.last_error().is_some_and(|error| error.kind() == ErrorKind::Timeout),
            avoid_bad_brokers: options.avoid_bad_brokers,
        };
        let is_open_batch = head.batchable;
        match self.targets.choose(&wish, world.brokers, world.now) {
            Choice::Wait => return false,
            Choice::Never => {
                let records = lane.take_request(world.now, false);
                let cause = no_timers(format_args!("each broker of topic {} runs 4.x", self.name));
                self.fail(records, Some(&cause), world.ledger);
            }
            Choice::Take { target, queue, has_fallback } => {
                let records = lane.take_request(world.now, false);
                let cut = world.now + options.attempt_timeout.min(records[0].timeout / 2);
                let may_move_on = has_fallback && options.retry_unknown;
                let mut flight = new_flight(records, target, queue, &self.targets, world);
                if may_move_on {
                    flight.deadline = flight.deadline.min(cut);
                }
                self.targets.all[target].open_batches += usize::from(is_open_batch);
                flights.push(Flight { is_open_batch, ..flight });
            }
        }
        true
    }
}

fn new_flight(
    records: Vec<Record>,
    target: usize,
    queue: Queue,
    targets: &Targets,
    world: &mut World<'_>,
) -> Flight {
    world.brokers[targets.all[target].broker].start(world.now);
    Flight {
        deadline: records.iter().map(|record| record.deadline()).min().unwrap_or(world.now),
        records,
        target,
        address: targets.all[target].address.clone(),
        queue,
        lane: None,
        is_open_batch: false,
        fifo: false,
        started: world.now,
    }
}
