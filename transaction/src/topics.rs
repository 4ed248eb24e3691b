//! The topics whose brokers must be able to ask this producer, however long it sends nothing.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use futures_util::future::join_all;
use rktmq_producer::link::{Registration, RouteWatch};
use rktmq_producer::protocol::property::TRAN_MSG;
use rktmq_producer::protocol::{SendRequest, name, sys_flag};
use rktmq_producer::{Client, Error, ErrorKind, Properties};
use tokio::sync::watch;
use tokio::time::timeout;

/// A proxy forgets a subscription when it restarts or loses the connection.
const RENEWAL: Duration = Duration::from_secs(30);

#[derive(Clone)]
struct Topic {
    /// The client sends heartbeats to the route's brokers for as long as this lives.
    route: RouteWatch,
    /// The builder named it, so it stays even while it does not exist.
    is_named: bool,
}

pub(crate) struct Topics {
    client: Client,
    topics: watch::Sender<BTreeMap<Arc<str>, Topic>>,
}

impl Topics {
    pub(crate) fn new(client: &Client, group: &str) -> Self {
        let (topics, changes) = watch::channel(BTreeMap::new());
        tokio::spawn(keep_proxy_subscribed(client.clone(), group.into(), changes));
        Self { client: client.clone(), topics }
    }

    /// Tells a topic's masters of the group, unless that has been done.
    pub(crate) async fn add(
        &self,
        topic: &str,
        is_named: bool,
        group: &Registration,
    ) -> Result<(), Error> {
        if self.topics.borrow().contains_key(topic) {
            return Ok(());
        }
        name::check_topic(topic)?;
        let link = self.client.link();
        let watch: RouteWatch = link.watch_send_route(&link.namespace().topic(topic)?);
        let route = watch.get().await;
        // Names may come from data, so only topics that exist are kept.
        if is_named || route.is_ok() {
            self.topics.send_modify(|topics| {
                topics.retain(|_, topic| topic.is_named || !is_missing(&topic.route));
                topics.insert(topic.into(), Topic { route: watch, is_named });
            });
        }
        let route = route?;
        if route.masters().next().is_none() {
            return route.check_writable();
        }
        group.announce(route.masters()).await
    }

    pub(crate) fn clear(&self) {
        self.topics.send_replace(BTreeMap::new());
    }
}

fn is_missing(route: &RouteWatch) -> bool {
    matches!(route.current(), Some(Err(error)) if error.kind() == ErrorKind::TopicNotFound)
}

/// Ends when the [`Topics`] are dropped.
async fn keep_proxy_subscribed(
    client: Client,
    group: String,
    mut topics: watch::Receiver<BTreeMap<Arc<str>, Topic>>,
) {
    loop {
        let current: BTreeMap<Arc<str>, Topic> = topics.borrow_and_update().clone();
        if !current.is_empty()
            && client.link().capabilities().await.is_ok_and(|it| !it.checks_idle_producers())
        {
            join_all(current.iter().map(|(name, topic)| subscribe(&client, &group, name, topic)))
                .await;
        }
        drop(current);
        if let Ok(Err(_)) = timeout(RENEWAL, topics.changed()).await {
            return;
        }
    }
}

/// Heartbeats are not enough: a proxy asks brokers for a group's checks only once it has seen a half
/// message from that group. It notes the group before it looks for the broker's name. This request
/// names no broker, so the proxy notes the group and then refuses it, and no broker ever sees it.
async fn subscribe(client: &Client, group: &str, name: &str, topic: &Topic) {
    let Ok(route) = topic.route.get().await else { return };
    let Some(proxy) = route.masters().next() else { return };
    let request = SendRequest {
        producer_group: group.into(),
        topic: name.into(),
        default_topic: name::AUTO_CREATE_TOPIC.into(),
        sys_flag: sys_flag::PREPARED,
        properties: Some(Properties::new("").with(TRAN_MSG, "true").into()),
        ..SendRequest::default()
    };
    let _ = client.call(proxy, &request).await;
}
