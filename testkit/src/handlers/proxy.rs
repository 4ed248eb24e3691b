//! The remoting port of the 5.x proxy.

use std::time::Duration;

use rktmq_protocol::consumer::{LockQueues, pull_flag};
use rktmq_protocol::header::{CheckTransaction, EndTransaction, GetRoute, PullMessage};
use rktmq_protocol::property::{DELAY, SHARDING_KEY};
use rktmq_protocol::property::{TIMER_DELAY_MS, TIMER_DELAY_SEC, TIMER_DELIVER_MS};
use rktmq_protocol::{Frame, Properties, RequestCode, ResponseCode, SendRequest, name};
use tokio::time::Instant;

use super::name_server::answer_route;
use super::send::{is_half, is_send};
use super::step::{Handled, success};
use crate::state::{Peer, Refusal, Role, World};

/// How long the proxy remembers a check that it has passed on.
const RELAY_EXPIRY: Duration = Duration::from_secs(30);

impl World {
    pub(crate) fn as_proxy(&mut self, peer: Peer, request: &Frame) -> Handled {
        let handle = match request.request_code() {
            RequestCode::GET_ROUTEINFO_BY_TOPIC => Self::route_to_proxy,
            RequestCode::HEART_BEAT => Self::heartbeat,
            RequestCode::UNREGISTER_CLIENT => Self::unregister_client,
            RequestCode::END_TRANSACTION => Self::end_if_relayed,
            RequestCode::GET_CONSUMER_LIST_BY_GROUP => Self::members,
            RequestCode::GET_CONSUMER_CONNECTION_LIST => Self::connections,
            RequestCode::CHECK_CLIENT_CONFIG => {
                |_: &mut Self, _, check: &Frame| success(check, &())
            }
            RequestCode::PULL_MESSAGE | RequestCode::LITE_PULL_MESSAGE => Self::forward_pull,
            RequestCode::LOCK_BATCH_MQ | RequestCode::UNLOCK_BATCH_MQ => Self::forward_locks,
            RequestCode::SEND_MESSAGE
            | RequestCode::SEND_MESSAGE_V2
            | RequestCode::SEND_BATCH_MESSAGE
            | RequestCode::RECALL_MESSAGE
            | RequestCode::QUERY_CONSUMER_OFFSET
            | RequestCode::UPDATE_CONSUMER_OFFSET
            | RequestCode::CONSUMER_SEND_MSG_BACK
            | RequestCode::SEARCH_OFFSET_BY_TIMESTAMP
            | RequestCode::GET_MIN_OFFSET
            | RequestCode::GET_MAX_OFFSET => Self::forward,
            _ => return Err(Refusal::unsupported(request)),
        };
        self.authenticate(peer.node, request)?;
        handle(self, peer, request)
    }

    fn route_to_proxy(&mut self, peer: Peer, request: &Frame) -> Handled {
        let (topic, proxy) = (request.parse::<GetRoute>()?.topic, &self.nodes[peer.node]);
        let mut route = self.nodes.iter().find_map(|node| node.registry.route(&topic));
        if let Some(route) = &mut route {
            (route.order_conf, route.mappings) = (None, None);
            let addresses = route.brokers.iter_mut().flat_map(|data| data.addresses.values_mut());
            addresses.for_each(|address| *address = proxy.route_address());
        }
        answer_route(request, proxy.version, &topic, route)
    }

    fn forward(&mut self, peer: Peer, request: &Frame) -> Handled {
        let code = request.request_code();
        if is_send(code) {
            self.check_type(&request.parse()?)?;
        }
        let field = if is_send(code) && code != RequestCode::SEND_MESSAGE { "n" } else { "bname" };
        let master = self.named_master(request.fields.get(field))?;
        self.as_broker(master, peer, request)
    }

    /// Brokers get no heartbeats through the proxy, so it writes the group's filter into the pull.
    fn forward_pull(&mut self, peer: Peer, request: &Frame) -> Handled {
        let mut pull: PullMessage = request.parse()?;
        if pull.sys_flag & pull_flag::INLINE_FILTER == 0 {
            let subscription = self.subscription_of(peer.node, &pull)?;
            pull.sys_flag |= pull_flag::INLINE_FILTER;
            pull.subscription = Some(subscription.expression.clone());
            pull.expression_type = Some(subscription.expression_type.clone());
        }
        let master = self.named_master(pull.broker_name.as_deref())?;
        self.check_puller(master, request)?;
        self.pull(master, request, pull)
    }

    /// The whole request goes to the broker of one of its queues.
    fn forward_locks(&mut self, peer: Peer, request: &Frame) -> Handled {
        let LockQueues { queues, .. } = request.parse()?;
        let first = queues.first().ok_or_else(|| Refusal::system("MessageQueue set is empty"))?;
        let master = self.named_master(Some(&first.broker_name))?;
        self.as_broker(master, peer, request)
    }

    fn named_master(&self, name: Option<&str>) -> Result<usize, Refusal> {
        let name = name.ok_or_else(|| {
            Refusal::new(ResponseCode::VERSION_NOT_SUPPORTED, "Request doesn't have field bname")
        })?;
        let mut masters = self.with_role(Role::Master).into_iter();
        masters
            .find(|&node| self.nodes[node].name == name && self.nodes[node].running)
            .ok_or_else(|| Refusal::system(format!("connect to {name} failed")))
    }

    /// Of a batch, the proxy sees only the envelope.
    fn check_type(&self, send: &SendRequest) -> Result<(), Refusal> {
        let properties = Properties::new(send.properties.as_deref().unwrap_or(""));
        let has = |name| properties.get(name).is_some();
        let actual = if is_half(properties) {
            "TRANSACTION"
        } else if [DELAY, TIMER_DELAY_SEC, TIMER_DELAY_MS, TIMER_DELIVER_MS].into_iter().any(has) {
            "DELAY"
        } else if has(SHARDING_KEY) {
            "FIFO"
        } else {
            "NORMAL"
        };
        let topic = self.nodes.iter().find_map(|node| node.topics.get(&*send.topic));
        let expected = topic.map_or("UNSPECIFIED", |topic| &topic.message_type);
        let is_exempt = [name::RETRY_PREFIX, name::DLQ_PREFIX].map(|p| send.topic.starts_with(p));
        if expected == actual || expected == "MIXED" || is_exempt.contains(&true) {
            return Ok(());
        }
        let remark = format!(
            "TopicMessageType validate failed, the expected type is {expected}, \
             but actual type is {actual}"
        );
        Err(Refusal(ResponseCode::MESSAGE_ILLEGAL, remark))
    }

    pub(crate) fn relay(&mut self, group: &str, master: usize, check: CheckTransaction) {
        self.relayed.retain(|_, (since, ..)| since.elapsed() < RELAY_EXPIRY);
        let key = (group.into(), check.transaction_id.clone().unwrap_or_default());
        self.relayed.insert(key, (Instant::now(), master, check));
    }

    /// Ignores the offsets that the client gives, and answers with success whatever happens.
    fn end_if_relayed(&mut self, _: Peer, request: &Frame) -> Handled {
        let end: EndTransaction = request.parse()?;
        let key = (end.producer_group.clone(), end.transaction_id.clone().unwrap_or_default());
        if let Some((since, master, check)) = self.relayed.remove(&key)
            && since.elapsed() < RELAY_EXPIRY
            && self.nodes[master].running
        {
            let CheckTransaction { queue_offset, commit_log_offset, .. } = check;
            let end = EndTransaction { queue_offset, commit_log_offset, ..end };
            let _ = self.end_transaction(master, request, end);
        }
        success(request, &())
    }
}
