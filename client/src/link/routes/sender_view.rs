//! A sender's view of a route. It differs from the name servers' answer in two ways.
//!
//! - **Absent brokers keep their place.** An order key picks its queue by position in the list, so
//!   dropping a broker that restarts or holds an election would move the keys of all the others.
//! - **A topic that does not exist borrows a route** from `TBW102`, the template from which brokers
//!   create a topic at its first message.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use rktmq_protocol::SendRequest;
use rktmq_protocol::name::AUTO_CREATE_TOPIC;
use rktmq_protocol::route::{QueueData, TopicRoute, perm};
use rktmq_remoting::Address;
use tokio::time::Instant;

use super::route::Route;
use crate::error::{Error, ErrorKind};
use crate::link::membership::Membership;
use crate::link::name_servers::NameServers;
use crate::link::settings::Settings;

/// An absence that lasts this long is taken to be for good.
pub(super) const LASTING: Duration = Duration::from_secs(600);

/// What the view may ask.
#[derive(Clone, Copy)]
pub(super) struct Sources<'a> {
    pub(super) settings: &'a Settings,
    pub(super) name_servers: &'a NameServers,
    pub(super) membership: &'a Membership,
}

#[derive(Default)]
pub(super) struct SenderView {
    last: Option<Arc<Route>>,
    absences: Absences,
    denial: Denial,
}

/// Since when name servers have said that the whole topic does not exist.
#[derive(Default)]
pub(super) struct Denial(Option<Instant>);

impl Denial {
    /// Notes one more denial. The topic's brokers may only be down, or the name servers may have
    /// just restarted, so it counts when it has lasted and none of the last masters answers.
    pub(super) fn is_believed(&mut self, last: &Route, membership: &Membership) -> bool {
        let since = *self.0.get_or_insert_with(Instant::now);
        since.elapsed() >= LASTING && !last.masters().any(|to| membership.is_answering(to))
    }
}

impl SenderView {
    /// Whether the route is expected to change soon.
    pub(super) fn is_provisional(&self) -> bool {
        self.last.as_ref().is_some_and(|route| route.borrowed || !route.absent.is_empty())
    }

    /// How long the broker that left last has been absent.
    pub(super) fn latest_absence(&self) -> Option<Duration> {
        self.absences.since.values().max().map(Instant::elapsed)
    }

    /// Whether the last update found a broker missing that [`prepare`](Self::prepare) had not asked about.
    pub(super) fn has_new_absence(&self) -> bool {
        self.absences.has_new
    }

    /// Must precede each lookup of the route. A broker that is registered *before* a lookup and
    /// missing from its answer has lost the topic on purpose. Asked the other way round, a broker
    /// that came back in between would look the same.
    pub(super) async fn prepare(&mut self, sources: Sources<'_>) {
        self.absences.registered.clear();
        self.absences.has_new = false;
        // The proxy lists no brokers, so behind it every absence has to last.
        if !self.absences.since.is_empty()
            && sources.name_servers.capabilities().await.is_ok_and(|it| it.shows_brokers())
            && let Ok((server, cluster)) = sources.name_servers.cluster_info_and_server().await
        {
            self.absences.registered_with = Some(server);
            // A slave may register first, and brings no queues.
            let masters = cluster.brokers.into_iter().filter(|(_, data)| data.master().is_some());
            self.absences.registered.extend(masters.map(|(name, _)| name));
        }
    }

    /// The view that follows from the name servers' latest answer.
    pub(super) async fn update(
        &mut self,
        topic: &str,
        answer: &Result<Arc<Route>, Error>,
        sources: Sources<'_>,
    ) -> Result<Arc<Route>, Error> {
        let route = match answer {
            Ok(plain) => self.of_existing(topic, plain, sources).await,
            Err(error) if error.kind() == ErrorKind::TopicNotFound => {
                self.of_missing(topic, error, sources).await
            }
            Err(error) => Err(error.clone()),
        };
        match &route {
            Ok(route) => self.last = Some(route.clone()),
            Err(error) if error.kind() == ErrorKind::TopicNotFound => *self = Self::default(),
            Err(_) => {}
        }
        route
    }

    async fn of_existing(
        &mut self,
        topic: &str,
        plain: &Arc<Route>,
        sources: Sources<'_>,
    ) -> Result<Arc<Route>, Error> {
        self.denial = Denial::default();
        let Some(last) = &self.last else { return Ok(plain.clone()) };
        let (mut data, mut borrowed) = (plain.data().clone(), false);
        if last.borrowed {
            // Only a broker that gets a message creates the topic, so all must go on getting some.
            let template = fetch_template(topic, sources).await?;
            let template: TopicRoute = template.map(|(_, template)| template).unwrap_or_default();
            for queues in &template.queues {
                if data.broker(&queues.broker_name).is_none() {
                    copy_broker(&queues.broker_name, &template, &mut data);
                    borrowed = true;
                }
            }
        }
        // A name server that has just restarted lacks brokers that the others list.
        if self.absences.registered_with.as_ref() != Some(&plain.name_server) {
            self.absences.registered.clear();
        }
        let absent = self.absences.keep(last.data(), &mut data, Instant::now());
        if !borrowed && absent.is_empty() {
            return Ok(plain.clone());
        }
        let mut route = Route::new(sources.settings, topic, plain.name_server.clone(), data)?;
        (route.borrowed, route.absent) = (borrowed, absent);
        Ok(route.into())
    }

    async fn of_missing(
        &mut self,
        topic: &str,
        not_found: &Error,
        sources: Sources<'_>,
    ) -> Result<Arc<Route>, Error> {
        // Borrowing too soon would create an existing topic on unrelated brokers.
        if let Some(last) = self.last.as_ref().filter(|last| !last.borrowed)
            && !self.denial.is_believed(last, sources.membership)
        {
            return Ok(last.clone());
        }
        let Some((server, mut data)) = fetch_template(topic, sources).await? else {
            return Err(not_found
                .clone()
                .with_remedy("create it, or check its name and its brokers"));
        };
        let absent = match self.last.as_ref().filter(|last| last.borrowed) {
            Some(last) => self.absences.keep(last.data(), &mut data, Instant::now()),
            None => BTreeSet::new(),
        };
        let mut route = Route::new(sources.settings, topic, server, data)?;
        (route.borrowed, route.absent) = (true, absent);
        Ok(route.into())
    }
}

/// The route that a topic will have once brokers create it; `None` if none would.
async fn fetch_template(
    topic: &str,
    sources: Sources<'_>,
) -> Result<Option<(Address, TopicRoute)>, Error> {
    if sources.settings.namespace.is_system_topic(topic) {
        return Ok(None);
    }
    let (server, mut template) = match sources.name_servers.route(AUTO_CREATE_TOPIC).await {
        Ok(found) => found,
        Err(error) if matches!(error.kind(), ErrorKind::TopicNotFound | ErrorKind::Denied) => {
            return Ok(None);
        }
        Err(error) => return Err(error),
    };
    template.queues.retain(|data| data.perm & perm::INHERIT != 0 && data.perm & perm::WRITE != 0);
    for data in &mut template.queues {
        data.write_queues = data.write_queues.min(SendRequest::AUTO_CREATE_QUEUES);
        data.read_queues = data.write_queues;
    }
    if template.queues.is_empty() || !sources.name_servers.capabilities().await?.creates_topics() {
        return Ok(None);
    }
    Ok(Some((server, template)))
}

/// Tells a broker that is away for a while from one that has been taken out on purpose.
#[derive(Default)]
struct Absences {
    since: BTreeMap<String, Instant>,
    /// The brokers that had a master just before the latest lookup.
    registered: BTreeSet<String>,
    /// The name server that said so.
    registered_with: Option<Address>,
    /// Those that were registered and yet missing from the last answer.
    suspects: BTreeSet<String>,
    has_new: bool,
}

impl Absences {
    /// Copies the absent brokers from `old` into `new`, and returns their names.
    fn keep(&mut self, old: &TopicRoute, new: &mut TopicRoute, now: Instant) -> BTreeSet<String> {
        let earlier = std::mem::take(&mut self.since);
        let suspects: BTreeSet<String> = std::mem::take(&mut self.suspects);
        for queues in old.queues.iter().filter(|queues| is_writable(queues)) {
            let name: &String = &queues.broker_name;
            let Some(old_master) = master(old, name) else { continue };
            let new_queues = new.queues.iter().find(|queues| queues.broker_name == *name);
            let is_absent = match (new_queues, master(new, name)) {
                // It may have stopped since it was seen registered, so this must show twice.
                (None, _) if self.registered.contains(name) => {
                    self.suspects.insert(name.clone());
                    self.has_new |= !suspects.contains(name);
                    !suspects.contains(name)
                }
                (None, _) => true,
                (Some(_), None) => true,
                // A slave that stands in for its master is listed as the master, but read-only.
                (Some(queues), Some(master)) => !is_writable(queues) && master != old_master,
            };
            let since = earlier.get(name).copied().unwrap_or(now);
            if is_absent && now - since < LASTING {
                copy_broker(name, old, new);
                self.has_new |= !earlier.contains_key(name);
                self.since.insert(name.clone(), since);
            }
        }
        self.since.keys().cloned().collect()
    }
}

fn is_writable(queues: &QueueData) -> bool {
    queues.perm & perm::WRITE != 0
}

fn master<'a>(route: &'a TopicRoute, broker: &str) -> Option<&'a str> {
    route.broker(broker)?.master()
}

/// Replaces what `to` says of one broker with what `from` says.
pub(super) fn copy_broker(name: &str, from: &TopicRoute, to: &mut TopicRoute) {
    to.brokers.retain(|broker| broker.broker_name != name);
    to.brokers.extend(from.broker(name).cloned());
    to.queues.retain(|queues| queues.broker_name != name);
    to.queues.extend(from.queues.iter().filter(|queues| queues.broker_name == name).cloned());
    if let Some(mapping) = from.mappings.as_ref().and_then(|all| all.get(name)) {
        to.mappings.get_or_insert_default().insert(name.into(), mapping.clone());
    }
}

#[cfg(test)]
mod tests {
    use rktmq_protocol::route::BrokerData;

    use super::*;

    /// Each broker's name, permission, replica id and address.
    fn route(brokers: &[(&str, i32, i64, &str)]) -> TopicRoute {
        let mut route = TopicRoute::default();
        for &(name, perm, id, address) in brokers {
            let (broker_name, addresses) = (name.to_owned(), [(id, address.into())].into());
            let queues = QueueData { write_queues: 1, perm, ..QueueData::default() };
            route.queues.push(QueueData { broker_name: broker_name.clone(), ..queues });
            route.brokers.push(BrokerData { broker_name, addresses, ..BrokerData::default() });
        }
        route
    }

    const A: (&str, i32, i64, &str) = ("a", 6, 0, "a:1");
    const B: (&str, i32, i64, &str) = ("b", 6, 0, "b:1");

    #[test]
    fn a_broker_keeps_its_queues_while_it_is_away_but_not_after_a_deliberate_change() {
        for (case, mut new, registered, queues) in [
            ("gone", route(&[B]), "", 2),
            ("only a slave", route(&[("a", 6, 1, "a:2"), B]), "", 2),
            ("a slave stands in", route(&[("a", 4, 0, "a:2"), B]), "", 2),
            ("drained", route(&[("a", 4, 0, "a:1"), B]), "", 1),
            ("topic deleted there", route(&[B]), "a", 1),
        ] {
            let mut absences =
                Absences { registered: [registered.into()].into(), ..Default::default() };
            absences.keep(&route(&[A, B]), &mut new.clone(), Instant::now());
            let absent = absences.keep(&route(&[A, B]), &mut new, Instant::now());
            assert_eq!(
                (new.write_queues().unwrap().len(), absent.len()),
                (queues, queues - 1),
                "{case}"
            );
        }
    }

    #[test]
    fn a_broker_that_stops_just_after_it_was_seen_registered_is_absent() {
        let mut absences = Absences { registered: ["a".into()].into(), ..Default::default() };
        assert_eq!(absences.keep(&route(&[A, B]), &mut route(&[B]), Instant::now()).len(), 1);
    }

    #[test]
    fn only_an_unbroken_absence_becomes_lasting() {
        let (mut absences, start, full) = (Absences::default(), Instant::now(), route(&[A, B]));
        let mut absent_at = |seconds: u64, mut new: TopicRoute| {
            absences.keep(&full, &mut new, start + Duration::from_secs(seconds)).len()
        };
        assert_eq!(absent_at(0, route(&[B])), 1);
        assert_eq!(absent_at(500, full.clone()), 0);
        assert_eq!([700, 1299, 1300].map(|at| absent_at(at, route(&[B]))), [1, 1, 0]);
    }
}
