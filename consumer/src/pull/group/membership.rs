//! Follows the group's members and the topics' routes, and publishes this member's share.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use futures_util::future::{join_all, select_all};
use rktmq_client::link::{Registration, Replica, RouteWatch};
use rktmq_client::{Address, Error, ErrorKind};
use rktmq_protocol::consumer::{GetMembers, TopicQueue};
use tokio::sync::{Notify, watch};
use tokio::time::{Instant, sleep, timeout};
use tokio_util::task::TaskTracker;

use super::eviction::Eviction;
use super::queue_lock::handover_group;
use super::share::{Members, Share};
use crate::health::Stage;
use crate::lock;
use crate::pull::context::Context;
use crate::roster::{Restating, Roster};

/// Brokers give notice of a change, but only as a best effort.
const POLL_INTERVAL: Duration = Duration::from_secs(5);
/// For the proxy, which gives no notice, and after a failure.
const QUICK_POLL_INTERVAL: Duration = Duration::from_secs(1);
/// After a restart, a broker lists only those members that have reconnected yet.
const RECONNECT_TIME: Duration = Duration::from_secs(3);
/// How long a slow name server or broker may hold up a rebalance for a request that can be missed.
const PATIENCE: Duration = Duration::from_secs(1);

/// What the client's tasks tell the membership.
#[derive(Default)]
pub(super) struct Hints {
    /// The members may have changed.
    pub(super) notice: Notify,
    /// Each server that has accepted the group, and when it last did so on a new connection.
    joined: Mutex<BTreeMap<Address, Option<Instant>>>,
}

impl Hints {
    /// Returns whether the server had accepted the group before.
    pub(super) fn note_joined(&self, server: Address) -> bool {
        let mut joined = lock(&self.joined);
        let is_again = joined.contains_key(&server);
        joined.insert(server, is_again.then(Instant::now));
        self.notice.notify_one();
        is_again
    }

    fn rejoined_at(&self, server: &Address) -> Option<Instant> {
        lock(&self.joined).get(server).copied().flatten()
    }
}

pub(super) struct Membership<'a> {
    context: &'a Arc<Context>,
    registration: &'a Registration,
    hints: Arc<Hints>,
    members: Members,
    evictions: TaskTracker,
    /// Tells the evictions who is in the group.
    listed: watch::Sender<Vec<String>>,
    /// When each server last failed to list the members.
    failed_at: BTreeMap<Replica, Instant>,
    failures: u32,
    retry_route_due: Instant,
    filters: Restating,
}

impl<'a> Membership<'a> {
    pub(super) fn new(
        context: &'a Arc<Context>,
        registration: &'a Registration,
        hints: Arc<Hints>,
        evictions: TaskTracker,
    ) -> Self {
        Self {
            context,
            registration,
            hints,
            members: Members::default(),
            evictions,
            listed: watch::Sender::default(),
            failed_at: BTreeMap::new(),
            failures: 0,
            retry_route_due: Instant::now(),
            filters: Restating::default(),
        }
    }

    /// Publishes the share after every look at the group, until the client is closed.
    pub(super) async fn follow(mut self, shares: &watch::Sender<Share>) -> Error {
        let (context, link) = (self.context, self.context.brokers.link());
        let mut routes: Vec<RouteWatch> = context.brokers.routes().values().cloned().collect();
        loop {
            if let Err(closed) = link.check_open() {
                return closed;
            }
            let listing = self.ask_for_members().await;
            let mut gone: Vec<String> = Vec::new();
            if let Some((_, ids)) = listing.as_ref().filter(|(_, ids)| *ids != self.members.ids) {
                // All members must divide the same queues, and all see this change at once.
                let _ = timeout(PATIENCE, join_all(routes.iter().map(RouteWatch::refresh))).await;
                gone = std::mem::replace(&mut self.members.ids, ids.clone());
                gone.retain(|id| !ids.contains(id));
                self.listed.send_replace(ids.clone());
                self.evict(&gone);
                self.check_ids();
            }
            self.publish(shares);
            if let Some((Some(server), _)) = &listing {
                let (_, roster) = tokio::join!(
                    timeout(PATIENCE, self.unlock_for(&gone)),
                    timeout(PATIENCE, Roster::ask(context, server))
                );
                if let Ok(Ok(Some(roster))) = roster {
                    self.filters.compare(context, self.registration, &roster, !gone.is_empty());
                    self.note_clients(&roster, shares);
                }
            }
            self.look_for_retry_queues();

            let gets_notices = listing.is_some()
                && matches!(timeout(PATIENCE, link.capabilities()).await, Ok(Ok(it)) if it.notifies_members());
            tokio::select! {
                biased;
                () = self.hints.notice.notified() => {}
                _ = select_all(routes.iter_mut().map(|route| Box::pin(route.changed()))) => {}
                () = sleep(if gets_notices { POLL_INTERVAL } else { QUICK_POLL_INTERVAL }) => {}
            }
            for route in &mut routes {
                route.update();
            }
        }
    }

    fn publish(&self, shares: &watch::Sender<Share>) {
        let next = shares.borrow().next(self.context, &self.members);
        shares.send_replace(next);
    }

    /// The members' ids, and a server that knows more of them. `None` if no broker gives a list
    /// that can be trusted. The last one then stays in force.
    async fn ask_for_members(&mut self) -> Option<(Option<Replica>, Vec<String>)> {
        let context = self.context;
        let mut servers: Vec<Replica> = context.brokers.all().into_iter().collect();
        if context.settings.is_broadcast {
            return Some((servers.pop(), vec![context.brokers.client().id().into()]));
        }
        // Ask the server that has been well for longest.
        self.failed_at.retain(|server, _| servers.contains(server));
        servers.sort_by_cached_key(|to| {
            (to.is_slave, self.failed_at.get(to).copied().max(self.hints.rejoined_at(&to.address)))
        });
        let mut failure: Option<Error> = None;
        for to in servers {
            match self.ask(&to).await {
                Ok(members) => {
                    self.failures = 0;
                    context.troubles.set(None, Stage::Members, None);
                    let rejoined_at = self.hints.rejoined_at(&to.address);
                    if rejoined_at.is_none_or(|time| time.elapsed() >= RECONNECT_TIME) {
                        return Some((Some(to), members));
                    }
                }
                Err(error) => {
                    self.failed_at.insert(to, Instant::now());
                    failure = Some(error);
                }
            }
        }
        let error = failure?;
        self.failures += 1;
        if self.failures > 1 {
            let error = error.context("cannot list the group's members");
            context.troubles.set(None, Stage::Members, Some(error.clone()));
            context.events.error(error);
        }
        None
    }

    async fn ask(&self, to: &Replica) -> Result<Vec<String>, Error> {
        let (brokers, group) = (&self.context.brokers, &self.context.settings.group);
        let request = GetMembers { consumer_group: group.clone(), broker_name: to.name() };
        match brokers.call(to, request).await {
            Ok(mut members) if members.ids.iter().any(|id| id == brokers.client().id()) => {
                members.ids.sort();
                return Ok(members.ids);
            }
            // An empty group is answered with an error.
            Err(error) if error.kind() != ErrorKind::Server => return Err(error),
            _ => self.registration.confirm(&to.address).await?,
        }
        let text = format!(
            "{} accepts this member's heartbeat but does not list it; create the group {group} \
             there, or set the broker's autoCreateSubscriptionGroup",
            to.address
        );
        Err(Error::new(ErrorKind::Server, text))
    }

    /// Begins to free the ordered queues of those who have left, in case they crashed.
    fn evict(&self, gone: &[String]) {
        for member in gone {
            for (master, queues) in self.queues_by_master(true) {
                let name = self.context.brokers.unique_name();
                let context = self.context.clone();
                let eviction = Eviction { context, master, queues, member: member.clone(), name };
                self.evictions.spawn(eviction.run(self.listed.subscribe()));
            }
        }
    }

    /// The queues of each ordered topic, or of each unordered one, on each of its masters.
    fn queues_by_master(&self, ordered: bool) -> Vec<(Replica, Vec<TopicQueue>)> {
        let (settings, brokers) = (&self.context.settings, &self.context.brokers);
        let mut all: Vec<(Replica, Vec<TopicQueue>)> = Vec::new();
        for topic in settings.filters.keys().filter(|it| settings.is_ordered(it) == ordered) {
            let mut by_master: BTreeMap<Replica, Vec<TopicQueue>> = BTreeMap::new();
            for queue in brokers.queues(topic).unwrap_or_default() {
                if let Ok(master) = brokers.master(&queue) {
                    by_master.entry(master).or_default().push(queue);
                }
            }
            all.extend(by_master);
        }
        all
    }

    /// Frees their hand-over locks. That needs no proof, since the price of a mistake is a few
    /// repeated messages.
    async fn unlock_for(&self, gone: &[String]) {
        let settings = &self.context.settings;
        let brokers = &self.context.brokers;
        if gone.is_empty() {
            return;
        }
        let by_master = self.queues_by_master(false);
        let group = handover_group(&settings.group);
        let unlock_at = async |master: &Replica, queues: &Vec<TopicQueue>| {
            // A member that one broker does not list may yet be reading at another.
            let Ok(listed) = self.ask(master).await else { return };
            let gone = gone.iter().filter(|id| !listed.contains(id));
            // After a failure, the next owner stops waiting for the lock by itself.
            join_all(gone.map(|id| brokers.link().unlock(master, &group, id, queues.clone())))
                .await;
        };
        let unlocks: Vec<_> = by_master.iter().map(|(to, queues)| unlock_at(to, queues)).collect();
        join_all(unlocks).await;
    }

    fn check_ids(&self) {
        if let Some([id, _]) = self.members.ids.windows(2).find(|pair| pair[0] == pair[1]) {
            let text = format!(
                "the id {id:?} is listed twice in the group, so some queues have no reader and \
                 retries wait; if this lasts, give each client its own id"
            );
            self.context.events.error(Error::new(ErrorKind::Invalid, text));
        }
    }

    /// Takes note of the members that use other clients.
    fn note_clients(&mut self, roster: &Roster, shares: &watch::Sender<Share>) {
        if self.members.foreign != roster.foreign {
            self.members.foreign = roster.foreign.clone();
            self.publish(shares);
        }
        let settings = &self.context.settings;
        if roster.has_pull_consumer()
            && !settings.retries_in_place()
            && self.members.may_strand_retries(self.context)
        {
            let text = "a pull consumer of another client is in the group and does not read its \
                        share of the retry topic, so failed messages may not come back; give it \
                        its own group, or use Java's client 4.9.4 or newer";
            self.context.events.error(Error::new(ErrorKind::Invalid, text));
        }
    }

    /// A broker creates its part of the retry topic at a heartbeat or at a send-back from any
    /// member, and tells nobody.
    fn look_for_retry_queues(&mut self) {
        let (brokers, topic) = (&self.context.brokers, self.context.settings.retry_topic());
        let route = brokers.route(&topic).ok();
        let has_queues =
            |to: &Replica| route.as_ref().is_some_and(|r| r.data().broker(&to.broker).is_some());
        if self.retry_route_due <= Instant::now() && !brokers.all().iter().all(has_queues) {
            brokers.suspect(&topic);
            self.retry_route_due = Instant::now() + POLL_INTERVAL;
        }
    }
}
