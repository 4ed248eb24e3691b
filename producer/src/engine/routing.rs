//! One topic's route: its brokers, and the queue that it gives each record.

use std::sync::Arc;
use std::time::Duration;

use rktmq_client::link::RouteWatch;
use rktmq_client::{Error, ErrorKind, Route};
use rktmq_protocol::{InvalidInput, Message, Queue};
use slab::Slab;
use tokio::time::Instant;

use super::broker::Broker;
use super::lanes::{Entry, Pin};
use super::spread::Spread;
use super::target::Target;
use super::targets::Targets;
use crate::interceptor::shielded;
use crate::shared::Shared;

/// The pause after a lookup that gave no usable route.
const LOOKUP_PAUSE: Duration = Duration::from_millis(250);

pub(super) struct Routing {
    /// The topic as the user knows it, and with the namespace.
    pub(super) name: Arc<str>,
    pub(super) wire_name: String,
    /// `None` while the topic is known not to exist, so that the client stops looking it up.
    watch: Option<RouteWatch>,
    /// The last route that could be written to.
    route: Option<Arc<Route>>,
    /// Whether that is still the client's route.
    pub(super) is_current: bool,
    pub(super) targets: Targets,
    pub(super) spread: Spread,
    /// The proxy has said that the topic is FIFO.
    pub(super) is_fifo: bool,
    /// When a lookup may start. `None` while one is under way.
    pub(super) lookup_at: Option<Instant>,
    /// Why the last lookup gave no usable route, and when.
    pub(super) last_error: Option<(Instant, Error)>,
}

impl Routing {
    pub(super) fn new(name: &str, shared: &Shared, now: Instant) -> Self {
        Self {
            name: name.into(),
            wire_name: shared.client.link().namespace().wrap(name).into(),
            watch: None,
            route: None,
            is_current: false,
            targets: Targets::default(),
            spread: Spread::new(now),
            is_fifo: false,
            lookup_at: Some(now),
            last_error: None,
        }
    }

    /// Takes the client's latest answer, and returns the route if it is new and can be written to.
    pub(super) fn update(&mut self, shared: &Shared) -> Option<Arc<Route>> {
        let answer = self.watch.as_mut()?.update()?;
        let route = answer.ok().filter(|route| route.check_writable().is_ok());
        self.is_current = route.is_some();
        let (route, old) = (route?, self.route.as_deref().map(Route::write_queues));
        let new = route.write_queues();
        if let Some(old) = old.filter(|old| *old != new) {
            let (topic, before, after) = (&*self.name, old.len(), new.len());
            tracing::warn!(topic, before, after, "the queue list changed, so order keys may move");
            if let Some(watcher) = &shared.settings.queue_watcher {
                shielded(|| watcher(topic, old, new));
            }
        }
        Some(self.route.insert(route).clone())
    }

    /// Starts a lookup if there is no usable route and one is due.
    pub(super) fn look_up(
        &mut self,
        shared: &Shared,
        now: Instant,
    ) -> Option<impl Future<Output = Result<(), Error>> + Send + use<>> {
        self.lookup_at.take_if(|due| !self.is_current && *due <= now)?;
        let link = shared.client.link();
        let watch: Result<RouteWatch, InvalidInput> =
            link.namespace().topic(&self.name).map(|wire| {
                self.wire_name = wire;
                self.watch.get_or_insert_with(|| link.watch_send_route(&self.wire_name)).clone()
            });
        Some(async move {
            let watch = watch?;
            watch.get().await?.check_writable().inspect_err(|_| watch.suspect())
        })
    }

    /// Notes the end of a lookup, and returns its error if waiting cannot help.
    pub(super) fn looked_up(&mut self, result: Result<(), Error>, now: Instant) -> Option<Error> {
        use ErrorKind::{Busy, NameServerUnreachable, NoMaster, Server};
        self.lookup_at = Some(now + LOOKUP_PAUSE);
        let error = result.err()?;
        if matches!(error.kind(), NameServerUnreachable | NoMaster | Busy | Server) {
            self.last_error = Some((now, error));
            return None;
        }
        if self.route.is_none() && error.kind() == ErrorKind::TopicNotFound {
            self.watch = None;
        }
        Some(error)
    }

    /// Reads the route again now. [`update`](Self::update) then has the answer.
    pub(super) fn refresh(&self) -> impl Future<Output = ()> + Send + use<> {
        let watch = self.watch.clone();
        async move {
            if let Some(watch) = watch {
                let _ = watch.refresh().await;
            }
        }
    }

    /// Has the route read again soon.
    pub(super) fn suspect(&self) {
        if let Some(watch) = &self.watch {
            watch.suspect();
        }
    }

    /// The queue that a message is bound to, if any. The route must be current.
    pub(super) fn pin_for(
        &self,
        message: &Message,
        shared: &Shared,
    ) -> Result<Option<Pin>, InvalidInput> {
        let Some(route) = &self.route else { return Ok(None) };
        let queues: &[Queue] = route.write_queues();
        let pin = |queue: &Queue| match route.data().is_static() {
            true => Some(Pin::Logical(queue.id)),
            false => Some(Pin::Queue(queue.clone())),
        };
        if let Some(queue) = message.chosen_queue() {
            // A broker that has left the route may be back in time, and must judge the queue itself.
            let targets = &self.targets;
            let has_left = targets
                .find(&queue.broker)
                .is_some_and(|index| targets.all[index].queues.is_empty());
            let is_logical = route.data().is_static() && (queue.id as usize) < queues.len();
            if !(has_left || is_logical || queues.contains(queue)) {
                let problem =
                    format!("topic {} has no writable queue {:?}", self.name, queue.to_string());
                return Err(InvalidInput::new("queue", problem));
            }
            return Ok(pin(queue));
        }
        Ok(shared.settings.select(message, queues)?.and_then(pin))
    }

    /// The most messages for the next automatic batch that may go to any queue.
    pub(super) fn batch_limit(&mut self, waiting: usize, now: Instant) -> usize {
        let queues = self.route.as_ref().map_or(1, |route| route.write_queues().len());
        self.spread.limit(waiting, queues, now)
    }

    /// Whether the name servers no longer list a pinned lane's queue as writable.
    pub(super) fn has_dropped(&self, pin: &Pin) -> bool {
        let (Some(route), Pin::Queue(queue)) = (&self.route, pin) else { return false };
        !self.is_current || !route.write_queues().contains(queue)
    }

    /// The target and the queue that a pinned lane's records go to now.
    pub(super) fn pinned_target<'a>(&'a self, entry: &'a Entry) -> Option<(usize, &'a Queue)> {
        let queue: &Queue = match entry.pin.as_ref()? {
            Pin::Queue(queue) => queue,
            Pin::Logical(id) => self.route.as_ref()?.write_queues().get(*id as usize)?,
        };
        Some((self.targets.find(&queue.broker)?, queue))
    }

    /// The targets that could take a lane's records.
    pub(super) fn targets_of(
        &self,
        entry: &Entry,
        brokers: &Slab<Broker>,
    ) -> impl Iterator<Item = &Target> {
        let pinned = self.pinned_target(entry).map(|(index, _)| &self.targets.all[index]);
        let is_shared = entry.pin.is_none();
        let has_timer = entry.lane.head().is_some_and(|head| head.submission.message().has_timer());
        let can_take = move |target: &&Target| {
            is_shared && !(has_timer && brokers[target.broker].lacks_timers())
        };
        self.targets.listed().filter(can_take).chain(pinned)
    }

    /// Notes that no request can reach one of the producer's brokers.
    pub(super) fn unreachable(&mut self, broker: usize, error: &Error, now: Instant) {
        if let Some(target) = self.targets.all.iter_mut().find(|target| target.broker == broker) {
            target.failed(error, now, now);
            self.suspect();
        }
    }

    /// Notes that an order topic or a static topic lists a queue whose broker has never had a master.
    pub(super) fn note_masterless_queue(&mut self, now: Instant) {
        let text = format!("a queue of topic {} has no master; start it", self.name);
        self.last_error = Some((now, Error::new(ErrorKind::NoMaster, text)));
        self.suspect();
    }
}
