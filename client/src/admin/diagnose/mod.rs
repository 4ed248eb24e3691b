//! Finding out why sends fail, without sending.

mod dead_letters;
mod finding;
mod group;
mod obstacles;
mod pop;
mod probe;

use std::collections::{BTreeMap, BTreeSet};

use futures_util::future::join_all;
use rktmq_protocol::header::{GetClusterInfo, GetMaxOffset, GetRoute};
use rktmq_protocol::heartbeat::{Heartbeat, ProducerData};
use rktmq_protocol::name::{self, AUTO_CREATE_TOPIC};
use rktmq_protocol::operator::GetBrokerStatus;
use rktmq_protocol::route::{BrokerData, QueueData, TopicRoute, perm};
use rktmq_protocol::{ResponseCode, Version};
use rktmq_remoting::Address;

use self::FindingKind as Kind;
pub use self::finding::{Finding, FindingKind, Severity};
use self::probe::{Probe, Refusal};
use crate::error::{Error, ErrorKind};
use crate::link::Link;

/// With authorization on, 5.5 refuses a heartbeat that names no group.
const GROUP: &str = "rktmq-diagnosis";

/// By default a broker refuses writes when this share of its disk is used. From 85% it already
/// deletes messages before their time.
const DISK_FULL: f64 = 0.90;
const DISK_NEARLY_FULL: f64 = 0.80;

/// What one name server, or one proxy, says.
struct View {
    server: Address,
    version: Version,
    /// By name. `None` from the proxy, which does not list them.
    brokers: Option<BTreeMap<String, BrokerData>>,
    route: Option<TopicRoute>,
}

/// The work behind [`Client::diagnose`](crate::Client::diagnose).
pub(crate) struct Diagnosis<'a>(pub(crate) &'a Link);

impl Diagnosis<'_> {
    pub(crate) async fn diagnose(&self, topic: Option<&str>) -> Result<Vec<Finding>, Error> {
        self.0.check_open()?;
        let topic = topic.map(|topic| self.0.namespace().wrap(topic));
        let topic = topic.as_deref();
        topic.map_or(Ok(()), name::check_writable_topic)?;
        let servers = match self.0.name_servers.current().await {
            Ok(servers) => servers,
            Err(error) => return Ok(vec![Kind::NoNameServers.about("name servers", error)]),
        };
        let probe = Probe::new(self.0);
        let (mut findings, mut views) = (Vec::new(), Vec::new());
        for view in join_all(servers.iter().map(|server| probe.view(server, topic))).await {
            findings.push(view.as_ref().map_or_else(Finding::clone, View::finding));
            views.extend(view.ok());
        }
        // Clients follow the name server that knows most.
        let Some(fullest) = views.iter().rev().max_by_key(|view| view.size()) else {
            return Ok(findings);
        };
        findings.extend(agreement(&views, topic));
        let known = fullest.brokers.as_ref();
        if known.is_some_and(BTreeMap::is_empty) {
            findings.push(Kind::NoBrokers.about("brokers", "name servers know none"));
        }
        match (topic, &fullest.route) {
            (Some(topic), Some(route)) => {
                findings.extend(writability(topic, route));
                findings.extend(unread_queues(topic, route));
            }
            (Some(topic), None) => findings.push(probe.missing_topic(topic, fullest).await),
            (None, _) => {}
        }
        let mut brokers: Vec<&BrokerData> = match &fullest.route {
            Some(route) if topic.is_some() || known.is_none() => route.brokers.iter().collect(),
            _ => known.into_iter().flat_map(BTreeMap::values).collect(),
        };
        brokers.sort_by_key(|broker| &broker.broker_name);
        let masterless = brokers.iter().filter(|broker| broker.master().is_none());
        findings.extend(masterless.map(|broker| {
            Kind::NoMaster.about(format!("broker {}", broker.broker_name), "has no master")
        }));
        findings.extend(match known {
            Some(_) => probe.brokers(&brokers).await,
            None => probe.behind_proxy(&brokers, topic.unwrap_or(AUTO_CREATE_TOPIC)).await,
        });
        Ok(findings)
    }
}

impl View {
    fn finding(&self) -> Finding {
        let Self { server, version, .. } = self;
        match &self.brokers {
            Some(brokers) => Kind::Healthy.about(
                format_args!("name server {server}"),
                format_args!("RocketMQ {version}; brokers: {}", brokers.len()),
            ),
            None => Kind::Proxy.about(
                format_args!("proxy {server}"),
                format_args!(
                    "RocketMQ {version}; it holds sends to the topic's message type, and serves no \
                     topic admin or replies"
                ),
            ),
        }
    }

    fn size(&self) -> (Option<usize>, Option<usize>) {
        let masters = |route: &TopicRoute| route.brokers.iter().flat_map(|b| b.master()).count();
        (self.route.as_ref().map(masters), self.brokers.as_ref().map(BTreeMap::len))
    }

    /// What name servers should agree on, in words. Each proxy gives its own address.
    fn claims(&self, topic: Option<&str>) -> BTreeSet<String> {
        let brokers = self.brokers.iter().flatten().flat_map(|(name, broker)| {
            broker.addresses.iter().map(move |(id, at)| format!("{name} (id {id}) at {at}"))
        });
        let queues = topic.into_iter().zip(&self.route).flat_map(|(topic, route)| {
            route.queues.iter().map(move |QueueData { broker_name, write_queues, perm, .. }| {
                format!("{topic} on {broker_name} ({write_queues} queues, perm {perm})")
            })
        });
        brokers.chain(queues).collect()
    }
}

fn agreement(views: &[View], topic: Option<&str>) -> Vec<Finding> {
    let all: BTreeSet<String> = views.iter().flat_map(|view| view.claims(topic)).collect();
    let lacking = views.iter().filter_map(|view| {
        let lacks: Vec<String> = all.difference(&view.claims(topic)).cloned().collect();
        let detail = format!("they disagree: {} does not list {}", view.server, lacks.join(", "));
        (!lacks.is_empty()).then(|| Kind::Disagreement.about("name servers", detail))
    });
    let mut findings: Vec<Finding> = lacking.collect();
    if findings.is_empty() && views.len() > 1 {
        findings.push(Kind::Healthy.about("name servers", format!("{} agree", views.len())));
    }
    findings
}

/// A server tells a missing right from a bad signature only in its remark.
fn lacks_permission(error: &Error) -> bool {
    Refusal::behind(error).is_some_and(|refusal| refusal.remark.contains("no permission"))
}

fn is_writable(data: &QueueData) -> bool {
    data.perm & perm::WRITE != 0 && data.write_queues > 0
}

fn writability(topic: &str, route: &TopicRoute) -> Option<Finding> {
    let subject = format!("topic {topic}");
    let read_only = route.queues.iter().filter(|data| !is_writable(data));
    let read_only: Vec<&str> = read_only.map(|data| &*data.broker_name).collect();
    let no_writes = format!("is read-only on {}", read_only.join(", "));
    Some(match route.write_queues().map(|queues| queues.len()) {
        Err(error) => Kind::ServerError.about(subject, error),
        // A slave that acts as master shows its queues as read-only, so this comes second.
        Ok(0) if route.brokers.iter().all(|broker| broker.master().is_none()) => {
            Kind::NoMaster.about(subject, "none of its brokers has a master")
        }
        Ok(0) if read_only.is_empty() => return None,
        Ok(0) => Kind::TopicReadOnly.about(subject, no_writes),
        Ok(_) if !read_only.is_empty() => Kind::PartlyReadOnly.about(subject, no_writes),
        Ok(queues) => Kind::Healthy.about(subject, format!("writable queues: {queues}")),
    })
}

/// The queues into which messages go, and from which no consumer gets them.
fn unread_queues(topic: &str, route: &TopicRoute) -> Vec<Finding> {
    let problem = |data: &QueueData| {
        let QueueData { broker_name, write_queues, read_queues, .. } = data;
        if is_writable(data) && data.perm & perm::READ == 0 {
            return Some(format!("is write-only on {broker_name}"));
        }
        (write_queues > read_queues).then(|| {
            format!(
                "has {write_queues} write queues and {read_queues} read queues on {broker_name}"
            )
        })
    };
    let problems = route.queues.iter().filter_map(problem);
    problems.map(|detail| Kind::UnreadQueues.about(format_args!("topic {topic}"), detail)).collect()
}

fn versions(all: BTreeSet<Version>) -> Option<Finding> {
    let (oldest, newest) = (*all.first()?, *all.last()?);
    if oldest < Version::V4_9_0 {
        return Some(Kind::OldVersion.about("brokers", format!("the oldest runs {oldest}")));
    }
    let mixed = oldest < Version::V5_0_0 && newest >= Version::V5_0_0;
    mixed.then(|| Kind::MixedVersions.about("brokers", format!("they run {oldest} to {newest}")))
}

impl Probe<'_> {
    async fn view(&self, server: &Address, topic: Option<&str>) -> Result<View, Finding> {
        let subject = format!("name server {server}");
        let request = GetRoute { topic: topic.unwrap_or(AUTO_CREATE_TOPIC).into() };
        let asked = async {
            let (version, route) = self.ask(server, &request).await?;
            let route = match route {
                Err(error) if error.kind() == ErrorKind::TopicNotFound => None,
                // The proxy knows the account, which need not have a right to this topic.
                Err(error) if topic.is_none() && lacks_permission(&error) => None,
                route => Some(route?),
            };
            let brokers = match self.ask(server, &GetClusterInfo {}).await?.1 {
                Err(error) if error.kind() == ErrorKind::Unsupported => None,
                info => Some(info?.brokers),
            };
            Ok::<View, Error>(View { server: server.clone(), version, brokers, route })
        };
        match asked.await {
            Ok(view) => Ok(view),
            Err(error) if error.code() == Some(ResponseCode::REQUEST_CODE_NOT_SUPPORTED) => {
                Err(Kind::WrongService.about(subject, "serves no routes; it may be a broker"))
            }
            Err(error) => Err(self.explain(&subject, server, &error).await),
        }
    }

    async fn missing_topic(&self, topic: &str, view: &View) -> Finding {
        let request = GetRoute { topic: AUTO_CREATE_TOPIC.into() };
        let template = self.ask(&view.server, &request).await.and_then(|answer| answer.1);
        let creates = |data: &QueueData| is_writable(data) && data.perm & perm::INHERIT != 0;
        let subject = format!("topic {topic}");
        // The proxy refuses a topic whose type it cannot look up.
        if view.brokers.is_some()
            && !name::is_system_topic(topic)
            && template.is_ok_and(|route| route.queues.iter().any(creates))
        {
            let detail = "does not exist; a broker will create it at the first message";
            return Kind::TopicNotYetCreated.about(subject, detail);
        }
        Kind::TopicMissing.about(subject, "does not exist, and a send will not create it")
    }

    async fn brokers(&self, brokers: &[&BrokerData]) -> Vec<Finding> {
        let replicas = brokers.iter().flat_map(|broker| {
            broker.addresses.iter().map(|(&id, advertised)| (&*broker.broker_name, id, advertised))
        });
        let checks = replicas.map(|(name, id, advertised)| async move {
            let role = if id == 0 { "broker" } else { "slave of" };
            let subject = format!("{role} {name} at {advertised}");
            let (finding, version) =
                self.greet(&subject, advertised, Kind::BrokerUnreachable).await;
            let mut findings = vec![finding];
            if version.is_some() {
                match self.disk(&subject, advertised).await {
                    Some(disk) => findings.push(disk),
                    None => findings[0].detail.push_str("; its disk use is unknown"),
                }
            }
            // Producers do not talk to slaves.
            for finding in findings.iter_mut().filter(|_| id != 0) {
                finding.severity = finding.severity.min(Severity::Warning);
            }
            (findings, version)
        });
        let (findings, seen): (Vec<_>, Vec<_>) = join_all(checks).await.into_iter().unzip();
        let mut findings: Vec<Finding> = findings.concat();
        findings.extend(versions(seen.into_iter().flatten().collect()));
        findings
    }

    /// Nothing if the broker does not tell, as for an account that is no admin.
    async fn disk(&self, subject: &str, advertised: &str) -> Option<Finding> {
        let address = self.link.settings.broker_address(advertised).ok()?;
        let used = self.ask(&address, &GetBrokerStatus {}).await.ok()?.1.ok()?.disk_used()?;
        let kind = match used {
            DISK_FULL.. => Kind::DiskFull,
            DISK_NEARLY_FULL.. => Kind::DiskNearlyFull,
            _ => Kind::Healthy,
        };
        Some(kind.about(subject, format_args!("its disk is {:.0}% full", used * 100.0)))
    }

    /// The proxy gives its own address for every broker, and passes a query for an offset on.
    async fn behind_proxy(&self, brokers: &[&BrokerData], topic: &str) -> Vec<Finding> {
        let mut findings = Vec::new();
        for advertised in brokers.iter().flat_map(|b| b.master()).collect::<BTreeSet<&str>>() {
            let subject = format!("the proxy's advertised address {advertised}");
            findings.push(self.greet(&subject, advertised, Kind::ProxyUnreachable).await.0);
        }
        if findings.iter().any(|finding| finding.severity == Severity::Fault) {
            return findings;
        }
        let reach = async |broker: &BrokerData| {
            let proxy = self.link.settings.broker_address(broker.master()?).ok()?;
            let subject = format!("broker {} behind the proxy", broker.broker_name);
            let broker_name = Some(broker.broker_name.clone());
            let request = GetMaxOffset { topic: topic.into(), queue_id: 0, broker_name };
            match self.ask(&proxy, &request).await.and_then(|answer| answer.1) {
                Ok(_) => Some(Kind::Healthy.about(subject, "answers")),
                // A producer's account need not have the right to read.
                Err(error) if error.kind() == ErrorKind::Denied => None,
                Err(error) => Some(self.explain(&subject, &proxy, &error).await),
            }
        };
        findings.extend(join_all(brokers.iter().map(|b| reach(b))).await.into_iter().flatten());
        findings
    }

    /// A broker checks a heartbeat's signature, and forgets its group when the connection closes.
    async fn greet(
        &self,
        subject: &str,
        advertised: &str,
        unreachable: Kind,
    ) -> (Finding, Option<Version>) {
        let address = match self.link.settings.broker_address(advertised) {
            Ok(address) => address,
            Err(error) => return (unreachable.about(subject, error), None),
        };
        // Under the client's own id, it would draw the client's replies to this connection.
        let client_id = format!("{}-diagnosis", self.link.settings.id);
        let producers = vec![ProducerData { group: self.link.namespace().wrap(GROUP).into() }];
        let heartbeat = Heartbeat { client_id, producers, consumers: Vec::new() };
        let answer = self.ask(&address, &heartbeat).await;
        match answer.and_then(|(version, accepted)| accepted.map(|()| version)) {
            Ok(version) => {
                let with = if self.has_credentials() { "with these" } else { "without" };
                let detail = format!("RocketMQ {version}; accepts the client {with} credentials");
                (Kind::Healthy.about(subject, detail), Some(version))
            }
            Err(error) => {
                let finding = self.explain(subject, &address, &error).await;
                match finding.kind {
                    Kind::Refused | Kind::Unreachable | Kind::WrongService => {
                        (unreachable.about(subject, finding.detail), None)
                    }
                    _ => (finding, None),
                }
            }
        }
    }
}
