//! Telling the 5.x proxy from a broker, and getting checks through it.

use std::collections::{BTreeSet, HashMap};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use futures_util::future::join_all;
use rktmq_producer::protocol::header::GetRoute;
use rktmq_producer::protocol::property::TRAN_MSG;
use rktmq_producer::protocol::{Frame, SendRequest, name, sys_flag};
use rktmq_producer::{Address, Client, Properties, ResponseCode};
use tokio::sync::watch;
use tokio::time::timeout;

use crate::end::DecisionSender;
use crate::lock;

/// A proxy forgets a subscription when it restarts or loses the connection.
const RENEWAL: Duration = Duration::from_secs(30);

/// Which addresses from routes are proxies.
#[derive(Default)]
pub(crate) struct Proxies(Mutex<HashMap<Address, bool>>);

impl Proxies {
    /// A proxy must serve routes, and no broker does. `None` if the answer proves neither.
    pub(crate) async fn contain(
        &self,
        client: &Client,
        address: &Address,
        topic: &str,
    ) -> Option<bool> {
        if let Some(&known) = lock(&self.0).get(address) {
            return Some(known);
        }
        let probe = Frame::request(&GetRoute { topic: topic.into() });
        let is_proxy = match client.exchange(address, probe).await.ok()?.response_code() {
            ResponseCode::SUCCESS => true,
            ResponseCode::REQUEST_CODE_NOT_SUPPORTED => false,
            _ => return None,
        };
        lock(&self.0).insert(address.clone(), is_proxy);
        Some(is_proxy)
    }
}

/// Keeps any proxy before `topics` subscribed to the group's checks, while their sender lives.
pub(crate) async fn keep_subscribed(
    sender: Arc<DecisionSender>,
    mut topics: watch::Receiver<BTreeSet<String>>,
) {
    loop {
        let current = topics.borrow_and_update().clone();
        join_all(current.iter().map(|topic| subscribe(&sender, topic))).await;
        if let Ok(Err(_)) = timeout(RENEWAL, topics.changed()).await {
            return;
        }
    }
}

/// Heartbeats are not enough: a proxy asks brokers for a group's checks only once it has seen a
/// half message from it. It notes that before it looks for the broker's name. So this one has
/// none and is refused; nor has it a body or a group to answer for it, so it is never delivered.
async fn subscribe(sender: &DecisionSender, topic: &str) {
    let client = sender.producer.client();
    let Ok(route) = client.route(topic).await else { return };
    let Some(master) = route.write_queues().first().and_then(|queue| route.master(&queue.broker))
    else {
        return;
    };
    if sender.proxies.contain(client, master, topic).await == Some(true) {
        let request = Frame::request(&SendRequest {
            producer_group: sender.producer.group().into(),
            topic: topic.into(),
            default_topic: name::AUTO_CREATE_TOPIC.into(),
            sys_flag: sys_flag::PREPARED,
            properties: Some(Properties::new("").with(TRAN_MSG, "true").into()),
            ..SendRequest::default()
        });
        let _ = client.exchange(master, request).await;
    }
}
