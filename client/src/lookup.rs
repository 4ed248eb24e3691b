//! Working out a topic's next route from the name servers' answers and its last one.

use std::time::Duration;

use rktmq_protocol::SendRequest;
use rktmq_protocol::header::{GetClusterInfo, GetRoute};
use rktmq_protocol::name::{self, AUTO_CREATE_TOPIC};
use rktmq_protocol::route::{ClusterInfo, QueueData, TopicRoute, perm};
use rktmq_remoting::Address;

use crate::client::Shared;
use crate::name_servers::{Until, fullest, was_answered};
use crate::{Error, ErrorKind, Route};

/// Brokers register every 30 s, so a restarted name server knows them all within this.
const REGISTRATION_TIME: Duration = Duration::from_secs(60);
/// How long a route is kept when name servers deny the topic and its brokers are all down.
/// Borrowing sooner would create an existing topic on unrelated brokers.
const OUTAGE_TIME: Duration = Duration::from_secs(600);

pub(crate) struct Found {
    pub(crate) route: Route,
    /// The route holds something that name servers no longer list.
    pub(crate) doubtful: bool,
}

impl Shared {
    /// What name servers say now, with no cache and no borrowing.
    pub(crate) async fn fetch_route(&self, topic: &str) -> Result<(Address, TopicRoute), Error> {
        let wire_topic = self.settings.namespace.wrap(topic);
        name::check_readable_topic(topic)?;
        name::check_readable_topic(&wire_topic)?;
        let context = |error: Error| error.context(format_args!("no route for topic {wire_topic}"));
        let request = GetRoute { topic: topic.into() };
        let answers = self.ask_name_servers(&request, Until::Success).await.map_err(context)?;
        let named = |(server, answer): &(Address, _)| match was_answered(answer) {
            true => server.to_string(),
            false => format!("{server} without an answer"),
        };
        let asked: Vec<String> = answers.iter().map(named).collect();
        let masters = |route: &TopicRoute| route.brokers.iter().filter_map(|b| b.master()).count();
        fullest(answers, masters).map_err(|error| match error.kind() {
            ErrorKind::TopicNotFound => {
                let asked = asked.join(", ");
                let text = format!(
                    "topic {wire_topic} does not exist (asked name server {asked}); create it, \
                     and check the namespace and that its brokers run"
                );
                Error::new(ErrorKind::TopicNotFound, text)
            }
            _ => context(error),
        })
    }

    /// `in_doubt` is for how long `old` has been [doubtful](Found::doubtful).
    pub(crate) async fn find_route(
        &self,
        topic: &str,
        old: Option<&Route>,
        in_doubt: Duration,
    ) -> Result<Found, Error> {
        let settled = old.filter(|old| !old.borrowed);
        let (server, mut data) = match (self.fetch_route(topic).await, settled) {
            (Ok(found), _) => found,
            (Err(error), _) if error.kind() != ErrorKind::TopicNotFound => return Err(error),
            (Err(_), Some(old)) if in_doubt < OUTAGE_TIME || self.reaches_any(old) => {
                let route =
                    Route::new(self, topic, old.name_server.clone(), old.data().clone(), false)?;
                return Ok(Found { route, doubtful: true });
            }
            (Err(not_found), _) => {
                let (server, data) = match self.fetch_template(topic).await? {
                    // The proxy lends the route too, but passes no send to a missing topic.
                    Some(template) if !self.is_behind_proxy().await => template,
                    _ => return Err(not_found),
                };
                let route = Route::new(self, topic, server, data, true)?;
                return Ok(Found { route, doubtful: false });
            }
        };
        let (mut borrowed, mut doubtful) = (false, false);
        if let Some(old) = settled.filter(|_| in_doubt < REGISTRATION_TIME) {
            doubtful = self.keep_forgotten_brokers(old, &mut data).await;
        } else if old.is_some_and(Route::is_borrowed) {
            // Only a broker that gets a message creates the topic, so all must go on getting some.
            let template =
                self.fetch_template(topic).await?.map(|found| found.1).unwrap_or_default();
            borrowed = add_missing(&mut data, &template, |_| true);
        }
        Ok(Found { route: Route::new(self, topic, server, data, borrowed)?, doubtful })
    }

    /// The route that a topic will have once brokers create it; `None` if none would.
    async fn fetch_template(&self, topic: &str) -> Result<Option<(Address, TopicRoute)>, Error> {
        if self.settings.namespace.is_system_topic(topic) {
            return Ok(None);
        }
        let (server, mut template) = match self.fetch_route(AUTO_CREATE_TOPIC).await {
            Ok(found) => found,
            Err(error) if matches!(error.kind(), ErrorKind::TopicNotFound | ErrorKind::Denied) => {
                return Ok(None);
            }
            Err(error) => return Err(error),
        };
        template
            .queues
            .retain(|data| data.perm & perm::INHERIT != 0 && data.perm & perm::WRITE != 0);
        for data in &mut template.queues {
            data.write_queues = data.write_queues.min(SendRequest::AUTO_CREATE_QUEUES);
            data.read_queues = data.write_queues;
        }
        Ok((!template.queues.is_empty()).then_some((server, template)))
    }

    /// A restarted name server learns of brokers one by one. Dropping the others meanwhile would
    /// move order keys, so a broker stays if it is connected and unknown to name servers.
    async fn keep_forgotten_brokers(&self, old: &Route, data: &mut TopicRoute) -> bool {
        let connected =
            |name: &str| old.master(name).is_some_and(|to| self.pool.registered(to).is_some());
        if !add_missing(&mut data.clone(), old.data(), connected) {
            return false;
        }
        let known = match self.fetch_cluster_info().await {
            // A connection to the proxy says nothing of the brokers behind it.
            Err(error) if error.kind() == ErrorKind::Unsupported => return false,
            info => info.unwrap_or_default().brokers,
        };
        // A slave may register first, and brings no queues.
        let is_known = |name: &str| known.get(name).is_some_and(|broker| broker.master().is_some());
        add_missing(data, old.data(), |name| connected(name) && !is_known(name))
    }

    pub(crate) async fn fetch_cluster_info(&self) -> Result<ClusterInfo, Error> {
        let answers = self.ask_name_servers(&GetClusterInfo {}, Until::Success).await?;
        Ok(fullest(answers, |info| info.brokers.len())?.1)
    }

    /// The proxy is known by what it refuses.
    async fn is_behind_proxy(&self) -> bool {
        self.fetch_cluster_info().await.is_err_and(|error| error.kind() == ErrorKind::Unsupported)
    }

    fn reaches_any(&self, route: &Route) -> bool {
        let mut addresses = route.addresses.values().flat_map(|broker| broker.values());
        addresses.any(|address| self.pool.registered(address).is_some())
    }
}

/// Copies the wanted brokers that `route` lacks from `other`, and tells whether there were any.
fn add_missing(route: &mut TopicRoute, other: &TopicRoute, wanted: impl Fn(&str) -> bool) -> bool {
    let is_missing = |data: &&QueueData| route.broker(&data.broker_name).is_none();
    let missing = other.queues.iter().filter(is_missing).filter(|data| wanted(&data.broker_name));
    let missing: Vec<&QueueData> = missing.collect();
    for data in &missing {
        route.brokers.extend(other.broker(&data.broker_name).cloned());
        route.queues.push((*data).clone());
        if let Some(mapping) = other.mappings.as_ref().and_then(|all| all.get(&data.broker_name)) {
            route
                .mappings
                .get_or_insert_default()
                .insert(data.broker_name.clone(), mapping.clone());
        }
    }
    !missing.is_empty()
}
