//! The routes in use, and when each is read again.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use rktmq_remoting::Address;
use tokio::time::Instant;

use crate::client::Shared;
use crate::lookup::Found;
use crate::{Client, Error, Route, lock};

/// The least time between two lookups that failures ask for.
const MIN_INTERVAL: Duration = Duration::from_secs(1);
/// After trouble or a change, a route is read this often for a while, so that a broker that
/// comes back is soon in use again.
const UNSETTLED_INTERVAL: Duration = Duration::from_secs(5);
const UNSETTLED_TIME: Duration = Duration::from_secs(600);
/// Longer than a broker goes on checking a transaction, which needs the route's heartbeats.
const UNUSED_TIME: Duration = Duration::from_secs(1800);

#[derive(Default)]
pub(crate) struct RouteCache(Mutex<BTreeMap<String, Entry>>);

/// Held during a lookup, so that those who wait share its result.
type Gate = Arc<tokio::sync::Mutex<Option<Result<Arc<Route>, Error>>>>;

struct Entry {
    route: Option<Arc<Route>>,
    gate: Gate,
    lookups: u64,
    looked_up_at: Instant,
    due: Instant,
    unsettled_until: Instant,
    doubtful_since: Option<Instant>,
    unused_since: Option<Instant>,
}

impl Entry {
    fn new() -> Self {
        let now = Instant::now();
        Self {
            route: None,
            gate: Gate::default(),
            lookups: 0,
            looked_up_at: now,
            due: now,
            unsettled_until: now,
            doubtful_since: None,
            unused_since: None,
        }
    }

    fn is_looking_up(&self) -> bool {
        Arc::strong_count(&self.gate) > 1
    }

    fn record(
        &mut self,
        found: Result<Found, Error>,
        interval: Duration,
    ) -> Result<Arc<Route>, Error> {
        let now = Instant::now();
        let mut settled = false;
        let result = found.map(|Found { route, doubtful }| {
            self.doubtful_since = doubtful.then(|| self.doubtful_since.unwrap_or(now));
            let same = |old: &Arc<Route>| {
                old.data() == route.data()
                    && old.borrowed == route.borrowed
                    && old.addresses == route.addresses
            };
            settled = !doubtful && !route.borrowed && self.route.as_ref().is_none_or(same);
            self.route.take().filter(same).unwrap_or_else(|| route.into())
        });
        if let Ok(route) = &result {
            self.route = Some(route.clone());
        }
        if !settled {
            self.unsettled_until = now + UNSETTLED_TIME;
        }
        self.lookups += 1;
        self.looked_up_at = now;
        self.due = now
            + if now < self.unsettled_until { UNSETTLED_INTERVAL.min(interval) } else { interval };
        result
    }
}

impl RouteCache {
    /// Every broker address in a route, and whether it is a master's.
    pub(crate) fn brokers(&self) -> BTreeMap<Address, bool> {
        let mut brokers = BTreeMap::new();
        for route in lock(&self.0).values().filter_map(|entry| entry.route.as_ref()) {
            for (&id, address) in route.addresses.values().flatten() {
                *brokers.entry(address.clone()).or_default() |= id == 0;
            }
        }
        brokers
    }

    /// Drops unused routes, keeps the `pinned` ones, and returns the topics to look up now.
    pub(crate) fn sweep(&self, pinned: &[String]) -> Vec<String> {
        let now = Instant::now();
        let mut entries = lock(&self.0);
        for topic in pinned {
            entries.entry(topic.clone()).or_insert_with(Entry::new).unused_since = None;
        }
        entries.retain(|topic, entry| {
            let unused = now - *entry.unused_since.get_or_insert(now);
            let wanted = entry.route.is_some() || pinned.contains(topic);
            entry.is_looking_up() || (wanted && unused < UNUSED_TIME)
        });
        let due = entries.iter().filter(|(_, entry)| entry.due <= now && !entry.is_looking_up());
        due.map(|(topic, _)| topic.clone()).collect()
    }

    pub(crate) fn forget(&self, topic: &str) {
        lock(&self.0).remove(topic);
    }

    fn with<T>(&self, topic: &str, visit: impl FnOnce(&mut Entry) -> T) -> T {
        visit(lock(&self.0).entry(topic.into()).or_insert_with(Entry::new))
    }
}

impl Client {
    /// The route for sending to a topic: from the cache, or from one lookup that all callers
    /// share. From then on it is kept fresh, and it outlives name server trouble.
    ///
    /// If the topic does not exist and brokers create topics, the route is
    /// [borrowed](Route::is_borrowed) from `TBW102`.
    pub async fn route(&self, topic: &str) -> Result<Arc<Route>, Error> {
        match self.cached_route(topic) {
            Some(route) => Ok(route),
            None => self.shared.look_up(topic).await,
        }
    }

    /// The current route if there is one. It is the same `Arc` for as long as nothing changes.
    pub fn cached_route(&self, topic: &str) -> Option<Arc<Route>> {
        let mut entries = lock(&self.shared.routes.0);
        let entry = entries.get_mut(topic)?;
        entry.unused_since = None;
        entry.route.clone()
    }

    /// Reports that a route led to a failure, so that it is read again within a second.
    pub fn suspect_route(&self, topic: &str) {
        if let Some(entry) = lock(&self.shared.routes.0).get_mut(topic) {
            let soonest = entry.looked_up_at + MIN_INTERVAL;
            if soonest < entry.due {
                entry.due = soonest;
                self.shared.wake.notify_one();
            }
        }
    }

    /// What name servers say of a topic now, without the cache and without borrowing.
    pub async fn fetch_route(&self, topic: &str) -> Result<Route, Error> {
        let (server, data) = self.shared.fetch_route(topic).await?;
        Route::new(&self.shared, topic, server, data, false)
    }

    /// The address to dial for one that a broker advertises.
    pub fn broker_address(&self, advertised: &str) -> Result<Address, Error> {
        self.shared.broker_address(advertised)
    }
}

impl Shared {
    pub(crate) async fn look_up(&self, topic: &str) -> Result<Arc<Route>, Error> {
        let (gate, lookups) = self.routes.with(topic, |entry| (entry.gate.clone(), entry.lookups));
        let mut last = gate.lock().await;
        let (is_news, old, doubtful_since) = self.routes.with(topic, |entry| {
            (entry.lookups != lookups, entry.route.clone(), entry.doubtful_since)
        });
        if let Some(result) = last.clone().filter(|_| is_news) {
            return result;
        }
        let in_doubt = doubtful_since.map(|since| since.elapsed()).unwrap_or_default();
        let found = self.find_route(topic, old.as_deref(), in_doubt).await;
        let result =
            self.routes.with(topic, |entry| entry.record(found, self.settings.route_interval));
        match (&result, old) {
            // There may be new brokers to greet.
            (Ok(route), old) if old.as_ref().is_none_or(|old| !Arc::ptr_eq(old, route)) => {
                self.wake.notify_one();
            }
            (Err(error), Some(_)) => tracing::warn!(topic, %error, "keeping the last route"),
            _ => {}
        }
        last.insert(result).clone()
    }
}
