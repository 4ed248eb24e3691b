//! Follows the group's members and the topics' routes, and computes this member's share.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use futures_util::future::{join_all, select_all};
use rktmq_client::link::{Registration, RouteWatch};
use rktmq_client::{Address, Error, ErrorKind};
use rktmq_protocol::consumer::{GetMembers, TopicQueue};
use tokio::sync::{Notify, watch};
use tokio::time::{Instant, sleep, timeout};

use super::join::compare_with_members;
use super::queue_lock::handover_group;
use crate::brokers::Location;
use crate::context::Context;
use crate::{lock, shielded};

/// Brokers give notice of a change, but only as a best effort.
const POLL_INTERVAL: Duration = Duration::from_secs(5);
/// For the proxy, which gives no notice, and after a failure.
const QUICK_POLL_INTERVAL: Duration = Duration::from_secs(1);
/// After a restart, a broker lists only those members that have reconnected yet.
const RECONNECT_TIME: Duration = Duration::from_secs(3);
/// How long a slow name server or broker may hold up a rebalance for a request that can be missed.
const PATIENCE: Duration = Duration::from_secs(1);

/// The queues that this member should read.
#[derive(Clone, Default)]
pub(super) struct Share {
    pub(super) queues: BTreeSet<TopicQueue>,
    pub(super) is_alone: bool,
}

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
    context: &'a Context,
    registration: &'a Registration,
    hints: Arc<Hints>,
    /// Sorted. Empty until a broker has listed this member.
    members: Vec<String>,
    /// When each server last failed to list the members.
    failed_at: BTreeMap<Location, Instant>,
    failures: u32,
    retry_route_due: Instant,
    share: Share,
}

impl<'a> Membership<'a> {
    pub(super) fn new(
        context: &'a Context,
        registration: &'a Registration,
        hints: Arc<Hints>,
    ) -> Self {
        Self {
            context,
            registration,
            hints,
            members: Vec::new(),
            failed_at: BTreeMap::new(),
            failures: 0,
            retry_route_due: Instant::now(),
            share: Share::default(),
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
            let members: Option<Vec<String>> = self.ask_for_members().await;
            let is_known = members.is_some();
            let before: Option<Vec<String>> = match members {
                Some(members) if members != self.members => {
                    // All members must divide the same queues, and all see this change at once.
                    let _ =
                        timeout(PATIENCE, join_all(routes.iter().map(RouteWatch::refresh))).await;
                    Some(std::mem::replace(&mut self.members, members))
                }
                _ => None,
            };
            self.allocate();
            shares.send_replace(self.share.clone());
            if let Some(before) = before.filter(|_| !context.settings.is_broadcast) {
                let checks = async { tokio::join!(self.unlock_for(before), self.check_members()) };
                let _ = timeout(PATIENCE, checks).await;
            }
            self.look_for_retry_queues();

            let gets_notices =
                is_known && matches!(timeout(PATIENCE, link.is_proxy()).await, Ok(Ok(false)));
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

    /// `None` if no broker gives a list that can be trusted. The last one then stays in force.
    async fn ask_for_members(&mut self) -> Option<Vec<String>> {
        let context = self.context;
        if context.settings.is_broadcast {
            return Some(vec![context.brokers.client().id().into()]);
        }
        // Ask the server that has been well for longest.
        let mut servers: Vec<Location> = context.brokers.all().into_iter().collect();
        self.failed_at.retain(|server, _| servers.contains(server));
        servers.sort_by_cached_key(|to| {
            (to.is_slave, self.failed_at.get(to).copied().max(self.hints.rejoined_at(&to.address)))
        });
        let mut failure: Option<Error> = None;
        for to in servers {
            match self.ask(&to).await {
                Ok(members) => {
                    self.failures = 0;
                    let rejoined_at = self.hints.rejoined_at(&to.address);
                    if rejoined_at.is_none_or(|time| time.elapsed() >= RECONNECT_TIME) {
                        return Some(members);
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
            context.events.error(error.context("cannot list the group's members"));
        }
        None
    }

    async fn ask(&self, to: &Location) -> Result<Vec<String>, Error> {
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

    fn allocate(&mut self) {
        let Context { settings, brokers, events, .. } = self.context;
        let mut share: BTreeSet<TopicQueue> = BTreeSet::new();
        let has_twin: bool =
            self.members.iter().filter(|id| *id == brokers.client().id()).count() > 1;
        for topic in settings.filters.keys() {
            // Members with one id read the same queues, so each retry would double the copies.
            if has_twin && settings.is_retry_topic(topic) {
                continue;
            }
            let queues: Vec<TopicQueue> = brokers.queues(topic).unwrap_or_else(|error| {
                // A retry topic comes into being only when a broker first needs it.
                if !settings.is_retry_topic(topic) {
                    events.error(error);
                }
                Vec::new()
            });
            if settings.is_broadcast {
                share.extend(queues);
                continue;
            }
            let (me, members) = (brokers.client().id(), self.members.clone());
            match shielded(|| settings.allocation.share(me, members, queues)) {
                Some(queues) => share.extend(queues),
                None => {
                    events.error(Error::new(ErrorKind::Invalid, "the custom allocation panicked"));
                    share.extend(
                        self.share.queues.iter().filter(|had| had.topic == *topic).cloned(),
                    );
                }
            }
        }
        self.share = Share { queues: share, is_alone: self.members.len() == 1 };
    }

    /// Frees the hand-over locks of those who have left, in case they crashed. An ordered group's
    /// locks must run out instead: their holder may only be cut off, and still be at work.
    async fn unlock_for(&self, earlier_members: Vec<String>) {
        let Context { settings, brokers, .. } = self.context;
        let gone = Vec::from_iter(earlier_members.iter().filter(|id| !self.members.contains(id)));
        if gone.is_empty() || settings.order.is_ordered() {
            return;
        }
        let mut by_master: BTreeMap<Location, Vec<TopicQueue>> = BTreeMap::new();
        for queue in
            settings.filters.keys().flat_map(|topic| brokers.queues(topic).unwrap_or_default())
        {
            if let Ok(master) = brokers.master(&queue) {
                by_master.entry(master).or_default().push(queue);
            }
        }
        let group = handover_group(&settings.group);
        let mut unlocks = Vec::new();
        for (master, queues) in &by_master {
            unlocks
                .extend(gone.iter().map(|id| brokers.unlock(master, &group, id, queues.clone())));
        }
        // After a failure, the next owner stops waiting for the lock by itself.
        join_all(unlocks).await;
    }

    /// Reports members that cannot work with this one.
    async fn check_members(&self) {
        let events = &self.context.events;
        if let Some([id, _]) = self.members.windows(2).find(|pair| pair[0] == pair[1]) {
            let text = format!(
                "the id {id:?} is listed twice in the group, so some queues have no reader and \
                 retries wait; if this lasts, give each client its own id"
            );
            events.error(Error::new(ErrorKind::Invalid, text));
        }
        if self.members.len() > 1
            && let Err(error) = compare_with_members(self.context).await
            && error.kind() == ErrorKind::Invalid
        {
            events.error(error);
        }
    }

    /// A broker creates its part of the retry topic at a heartbeat or at a send-back from any
    /// member, and tells nobody.
    fn look_for_retry_queues(&mut self) {
        let (brokers, topic) = (&self.context.brokers, self.context.settings.retry_topic());
        let route = brokers.route(&topic).ok();
        let has_queues =
            |to: &Location| route.as_ref().is_some_and(|r| r.data().broker(&to.broker).is_some());
        if self.retry_route_due <= Instant::now() && !brokers.all().iter().all(has_queues) {
            brokers.suspect(&topic);
            self.retry_route_due = Instant::now() + POLL_INTERVAL;
        }
    }
}
