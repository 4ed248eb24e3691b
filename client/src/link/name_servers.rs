//! Asking name servers. They share no state, so any may be dead, hung, empty or behind:
//! each question goes to all of them at once.

use std::collections::{BTreeMap, BTreeSet};
use std::panic::AssertUnwindSafe;
use std::sync::{Arc, Mutex, OnceLock};
use std::time::Duration;

use futures_util::future::{FutureExt, join_all};
use futures_util::stream::{FuturesUnordered, StreamExt};
use rktmq_protocol::header::{GetClusterInfo, GetRoute};
use rktmq_protocol::name::AUTO_CREATE_TOPIC;
use rktmq_protocol::route::{ClusterInfo, TopicRoute};
use rktmq_protocol::{Frame, InvalidInput, Request};
use rktmq_remoting::Address;
use tokio::time::{Instant, timeout, timeout_at};

use super::capabilities::Capabilities;
use crate::error::{Error, ErrorKind};
use crate::link::requester::{Requester, parse};
use crate::lock;

/// How long the other servers get once one has given a good answer.
const GRACE: Duration = Duration::from_millis(200);
/// How long a server that failed to answer is asked, but not waited for.
const SUSPICION: Duration = Duration::from_secs(30);
/// How long host names' records are used.
const RESOLVE_INTERVAL: Duration = Duration::from_secs(5);
#[cfg(feature = "discovery")]
const DISCOVERY_INTERVAL: Duration = Duration::from_secs(120);

pub(crate) enum Source {
    List(Vec<Address>),
    #[cfg(feature = "discovery")]
    Discovery(crate::link::discovery::Discovery),
}

pub(crate) fn parse_list(list: &str) -> Result<Vec<Address>, InvalidInput> {
    let entries = list.split(|c: char| c == ';' || c == ',' || c.is_whitespace());
    let addresses = entries.filter(|entry| !entry.is_empty()).map(str::parse);
    let addresses: Vec<Address> = addresses.collect::<Result<_, _>>()?;
    if addresses.is_empty() {
        return Err(InvalidInput::new("name servers", "give at least one host:port"));
    }
    Ok(addresses)
}

pub(crate) struct NameServers {
    source: Source,
    requester: Arc<Requester>,
    known: tokio::sync::Mutex<Known>,
    /// The servers that failed to answer, and when.
    suspects: Mutex<BTreeMap<Address, Instant>>,
    capabilities: OnceLock<Capabilities>,
}

#[derive(Default)]
struct Known {
    /// Each listed address, with the servers behind it.
    records: BTreeMap<Address, Vec<Address>>,
    resolved_at: Option<Instant>,
    #[cfg(feature = "discovery")]
    discovered_at: Option<Instant>,
}

impl Known {
    fn servers(&self) -> BTreeSet<Address> {
        self.records.values().flatten().cloned().collect()
    }
}

/// When to stop waiting for the remaining servers.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Until {
    AnyAnswer,
    /// One server's "no" proves nothing: it may have just restarted.
    Success,
    All,
}

pub(crate) type Answers<T> = Vec<(Address, Result<T, Error>)>;

impl NameServers {
    pub(crate) fn new(source: Source, requester: Arc<Requester>) -> Self {
        let (known, suspects, capabilities) = Default::default();
        Self { source, requester, known, suspects, capabilities }
    }

    /// A topic's route, from the server that knows most of its masters.
    pub(crate) async fn route(&self, topic: &str) -> Result<(Address, TopicRoute), Error> {
        let context = |error: Error| error.context(format_args!("no route for topic {topic}"));
        let request = GetRoute { topic: topic.into() };
        let answers = self.ask(&request, Until::Success).await.map_err(context)?;
        let named = |(server, answer): &(Address, _)| match was_answered(answer) {
            true => server.to_string(),
            false => format!("{server} without an answer"),
        };
        let asked: Vec<String> = answers.iter().map(named).collect();
        let masters = |route: &TopicRoute| route.brokers.iter().filter_map(|b| b.master()).count();
        fullest(answers, masters).map_err(|error| {
            if error.kind() != ErrorKind::TopicNotFound {
                return context(error);
            }
            let asked = asked.join(", ");
            let text = format!("topic {topic} does not exist (asked name server {asked})");
            Error::new(ErrorKind::TopicNotFound, text)
        })
    }

    /// All brokers, from the server that knows most.
    pub(crate) async fn cluster_info(&self) -> Result<ClusterInfo, Error> {
        Ok(self.cluster_info_and_server().await?.1)
    }

    /// The list of brokers, and the name server that gave it.
    pub(crate) async fn cluster_info_and_server(&self) -> Result<(Address, ClusterInfo), Error> {
        let answers = self.ask(&GetClusterInfo {}, Until::Success).await?;
        fullest(answers, |info| info.brokers.len())
    }

    /// Checks that a name server or a proxy answers.
    pub(crate) async fn probe(&self) -> Result<(), Error> {
        let request = GetRoute { topic: AUTO_CREATE_TOPIC.into() };
        let answers = self.ask(&request, Until::AnyAnswer).await?;
        let serves_none = |(_, answer): &(Address, Result<TopicRoute, Error>)| {
            answer.as_ref().is_err_and(|error| error.kind() == ErrorKind::Unsupported)
        };
        if answers.iter().all(serves_none) {
            let text = format!(
                "{} serves no routes, so it is probably a broker; give a name server's address",
                answers[0].0
            );
            return Err(Error::new(ErrorKind::NameServerUnreachable, text));
        }
        Ok(())
    }

    /// `None` until [`capabilities`](Self::capabilities) has had its answer.
    pub(crate) fn known_capabilities(&self) -> Option<Capabilities> {
        self.capabilities.get().copied()
    }

    /// The proxy gives routes as a name server does, but refuses to list the brokers.
    pub(crate) async fn capabilities(&self) -> Result<Capabilities, Error> {
        if let Some(known) = self.known_capabilities() {
            return Ok(known);
        }
        let is_proxy = match self.cluster_info().await {
            Ok(_) => false,
            Err(error) if error.kind() == ErrorKind::Unsupported => {
                self.probe().await.map(|()| true)?
            }
            Err(error) => return Err(error),
        };
        Ok(*self.capabilities.get_or_init(|| Capabilities { is_proxy }))
    }

    /// The answers in address order. Fails if no server answered at all.
    pub(crate) async fn ask<R: Request>(
        &self,
        request: &R,
        until: Until,
    ) -> Result<Answers<R::Response>, Error> {
        let answers = self.gather(request, until).await?;
        if answers.iter().any(|(_, answer)| was_answered(answer)) {
            return Ok(answers);
        }
        let causes = answers.iter().filter_map(|(_, answer)| answer.as_ref().err());
        let error = unreachable(causes.map(Error::to_string).collect::<Vec<String>>().join("; "));
        Err(match answers.into_iter().find_map(|(_, answer)| answer.err()) {
            Some(first) => error.with_source(first),
            None => error,
        })
    }

    /// As [`ask`](Self::ask), but it does not mind if no server answers.
    pub(crate) async fn gather<R: Request>(
        &self,
        request: &R,
        until: Until,
    ) -> Result<Answers<R::Response>, Error> {
        self.requester.check_open()?;
        let mut unanswered = self.current().await?;
        let (frame, deadline) = (Frame::request(request), self.requester.deadline());
        let ask = |server: Address| {
            let frame = frame.clone();
            async move {
                let response = self.requester.request(&server, frame, deadline).await;
                (server, response)
            }
        };
        let mut asked: FuturesUnordered<_> = unanswered.iter().cloned().map(ask).collect();
        let mut answers: Answers<R::Response> = Vec::new();
        let mut grace: Option<Instant> = None;
        let suspects = &self.suspects;
        lock(suspects).retain(|_, since| since.elapsed() < SUSPICION);
        while let Some((server, response)) = match grace {
            Some(end) => timeout_at(end, asked.next()).await.unwrap_or(None),
            None => asked.next().await,
        } {
            let answer = response.and_then(|response| parse(&server, &response));
            let answer = answer.map_err(|error| match error.kind() {
                ErrorKind::BrokerUnreachable => error.with_kind(ErrorKind::NameServerUnreachable),
                _ => error,
            });
            let enough = match until {
                Until::AnyAnswer => was_answered(&answer),
                Until::Success => answer.is_ok(),
                Until::All => false,
            };
            let mut suspects = lock(suspects);
            match was_answered(&answer) {
                true => suspects.remove(&server),
                false => suspects.insert(server.clone(), Instant::now()),
            };
            unanswered.remove(&server);
            answers.push((server, answer));
            grace = grace.or_else(|| enough.then(|| Instant::now() + GRACE));
            if grace.is_some() && unanswered.iter().all(|server| suspects.contains_key(server)) {
                break;
            }
        }
        for server in unanswered {
            lock(suspects).entry(server).or_insert_with(Instant::now);
        }
        answers.sort_by(|a, b| a.0.cmp(&b.0));
        Ok(answers)
    }

    /// Resolves the list again when it is stale, and closes servers that have left it.
    pub(crate) async fn current(&self) -> Result<BTreeSet<Address>, Error> {
        let mut known = self.known.lock().await;
        if known.resolved_at.is_some_and(|at| at.elapsed() < RESOLVE_INTERVAL) {
            return Ok(known.servers());
        }
        let listed: Vec<Address> = match &self.source {
            Source::List(list) => list.clone(),
            #[cfg(feature = "discovery")]
            Source::Discovery(discovery) => self.discover(discovery, &mut known).await?,
        };
        let resolved = join_all(listed.iter().map(|address| self.resolve(address))).await;
        let before = known.servers();
        let mut earlier = std::mem::take(&mut known.records);
        for (address, servers) in listed.into_iter().zip(resolved) {
            // Without records, the dial tries the name itself and reports what is wrong with it.
            let servers = servers.or_else(|| earlier.remove(&address));
            known.records.insert(address.clone(), servers.unwrap_or_else(|| vec![address]));
        }
        known.resolved_at = Some(Instant::now());
        let servers = known.servers();
        for gone in before.difference(&servers) {
            self.requester.pool.disconnect(gone);
        }
        Ok(servers)
    }

    async fn resolve(&self, address: &Address) -> Option<Vec<Address>> {
        if address.ip().is_some() {
            return None;
        }
        let lookup = AssertUnwindSafe(self.requester.settings.transport.resolve(address.host()))
            .catch_unwind();
        let ips =
            timeout(self.requester.settings.connect_timeout, lookup).await.ok()?.ok()?.ok()?;
        (!ips.is_empty()).then(|| ips.into_iter().map(|ip| address.resolved_to(ip)).collect())
    }

    /// The last list outlives trouble at the endpoint.
    #[cfg(feature = "discovery")]
    async fn discover(
        &self,
        discovery: &crate::link::discovery::Discovery,
        known: &mut Known,
    ) -> Result<Vec<Address>, Error> {
        if known.records.is_empty()
            || known.discovered_at.is_none_or(|at| at.elapsed() >= DISCOVERY_INTERVAL)
        {
            let fetched = discovery.fetch(self.requester.settings.request_timeout).await;
            known.discovered_at = Some(Instant::now());
            match fetched {
                Ok(list) => return Ok(list),
                Err(error) if known.records.is_empty() => return Err(unreachable(error)),
                Err(error) => tracing::warn!(error, "keeping the last name server list"),
            }
        }
        Ok(known.records.keys().cloned().collect())
    }
}

pub(crate) fn was_answered<T>(answer: &Result<T, Error>) -> bool {
    let Err(error) = answer else { return true };
    error.code().is_some() || error.kind() == ErrorKind::BrokenResponse
}

fn unreachable(causes: String) -> Error {
    let remedy = "check the name server addresses, that the servers run, and whether they need TLS";
    let text = format!("no name server answered ({causes}); {remedy}");
    Error::new(ErrorKind::NameServerUnreachable, text)
}

/// The good answer that `size` rates highest, with its server; or else the most telling error.
pub(crate) fn fullest<T>(
    answers: Answers<T>,
    size: impl Fn(&T) -> usize,
) -> Result<(Address, T), Error> {
    let rank = |answer: &Result<T, Error>| match answer {
        Ok(value) => 3 + size(value),
        // A server that is confused may know the topic, so its word outranks a "no".
        Err(error) if error.kind() == ErrorKind::TopicNotFound => 1,
        Err(_) if was_answered(answer) => 2,
        Err(_) => 0,
    };
    let best = answers.into_iter().rev().max_by_key(|(_, answer)| rank(answer));
    let (server, answer) = best.ok_or_else(|| unreachable("none is listed".into()))?;
    Ok((server, answer?))
}
