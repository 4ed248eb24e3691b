//! A name server's requests, and how brokers register with it.

use std::collections::BTreeMap;

use rktmq_protocol::header::{DeleteTopicInNameServer, GetRoute};
use rktmq_protocol::route::{ClusterInfo, QueueData, TopicList, TopicRoute};
use rktmq_protocol::{Frame, Payload, RequestCode, ResponseCode, Version};

use super::step::{Handled, Step, success};
use crate::state::{CLUSTER_NAME, Refusal, Role, World};

/// 4.9.4, from which routes are standard JSON if both sides are as new.
const STANDARD_JSON: Version = Version(401);

impl World {
    pub(crate) fn as_name_server(&mut self, node: usize, request: &Frame) -> Handled {
        let (version, registry) = (self.nodes[node].version, &mut self.nodes[node].registry);
        match request.request_code() {
            RequestCode::GET_ROUTEINFO_BY_TOPIC => {
                let topic = request.parse::<GetRoute>()?.topic;
                answer_route(request, version, &topic, registry.route(&topic))
            }
            RequestCode::GET_BROKER_CLUSTER_INFO => {
                let brokers = registry.brokers.clone();
                let mut clusters = BTreeMap::<_, Vec<_>>::new();
                for name in brokers.keys() {
                    clusters.entry(CLUSTER_NAME.into()).or_default().push(name.clone());
                }
                let info = ClusterInfo { brokers, clusters };
                json_answer(request, &info, |json| with_bare_keys(&json))
            }
            RequestCode::GET_ALL_TOPIC_LIST_FROM_NAMESERVER => {
                success(request, &TopicList { topics: registry.topics.keys().cloned().collect() })
            }
            RequestCode::DELETE_TOPIC_IN_NAMESRV => {
                let DeleteTopicInNameServer { topic, cluster } = request.parse()?;
                if cluster.is_none_or(|cluster| cluster == CLUSTER_NAME) {
                    registry.topics.remove(&topic);
                }
                success(request, &())
            }
            _ => Err(Refusal::unsupported(request)),
        }
    }

    /// Tells every name server of a broker and its topics. None is taken away.
    pub(crate) fn register(&mut self, broker: usize) {
        for name_server in self.with_role(Role::NameServer) {
            self.register_with(name_server, broker);
        }
    }

    pub(crate) fn register_all_with(&mut self, name_server: usize) {
        for broker in [self.with_role(Role::Master), self.with_role(Role::Slave)].concat() {
            if self.nodes[broker].running {
                self.register_with(name_server, broker);
            }
        }
    }

    fn register_with(&mut self, name_server: usize, broker: usize) {
        let Ok([name_server, broker]) = self.nodes.get_disjoint_mut([name_server, broker]) else {
            return;
        };
        let (registry, name) = (&mut name_server.registry, &broker.name);
        let data = registry.brokers.entry(name.clone()).or_default();
        (data.cluster, data.broker_name) = (CLUSTER_NAME.into(), name.clone());
        data.addresses.insert((broker.role == Role::Slave).into(), broker.route_address());
        for (topic, config) in &broker.topics {
            let queues = QueueData {
                broker_name: name.clone(),
                read_queues: config.read_queues,
                write_queues: config.write_queues,
                perm: config.perm,
                topic_sys_flag: 0,
            };
            registry.topics.entry(topic.clone()).or_default().insert(name.clone(), queues);
        }
    }

    /// A broker's queues stay in the routes while any of its replicas is registered.
    pub(crate) fn unregister(&mut self, broker: usize) {
        let name = self.nodes[broker].name.clone();
        let id = i64::from(self.nodes[broker].role == Role::Slave);
        for registry in self.nodes.iter_mut().map(|node| &mut node.registry) {
            let Some(data) = registry.brokers.get_mut(&name) else { continue };
            data.addresses.remove(&id);
            if data.addresses.is_empty() {
                registry.brokers.remove(&name);
                registry.remove_queues(&name, |_| true);
            }
        }
    }
}

pub(crate) fn answer_route(
    request: &Frame,
    server: Version,
    topic: &str,
    route: Option<TopicRoute>,
) -> Handled {
    let route = route.ok_or_else(|| {
        let remark = format!("No topic route info in name server for the topic: {topic}");
        Refusal(ResponseCode::TOPIC_NOT_EXIST, remark)
    })?;
    let asked = request.fields.get("acceptStandardJsonOnly") == Some("true");
    let standard = server >= STANDARD_JSON && (asked || request.version >= STANDARD_JSON);
    json_answer(request, &route, |json| {
        let json = json.replacen('{', r#"{"filterServerTable":{},"#, 1);
        if standard { json } else { with_bare_keys(&json) }
    })
}

fn json_answer(request: &Frame, body: &impl Payload, edit: impl Fn(String) -> String) -> Handled {
    let mut response = request.response(ResponseCode::SUCCESS, body);
    response.body = edit(String::from_utf8_lossy(&response.body).into_owned()).into();
    Ok(Step::Answer(response))
}

/// Turns `{"0":"host:port"}` into `{0:"host:port"}`. No string in these bodies holds a quote.
fn with_bare_keys(json: &str) -> String {
    let mut pieces = json.split('"');
    let mut out = pieces.next().unwrap_or("").to_owned();
    while let (Some(text), Some(after)) = (pieces.next(), pieces.next()) {
        let quote = if after.starts_with(':') && text.parse::<i64>().is_ok() { "" } else { "\"" };
        out.extend([quote, text, quote, after]);
    }
    out
}
