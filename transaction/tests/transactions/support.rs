//! What the tests share.

use std::collections::HashSet;
use std::future::ready;
use std::ops::Range;
use std::time::Duration;

use anyhow::Result;
use rktmq_testkit::{Builder, Cluster, RequestCode, Server};
use rktmq_transaction::protocol::header::EndTransaction;
use rktmq_transaction::{Client, Message, TransactionProducer, TransactionState};
use tokio::time::{sleep, timeout};

pub(crate) const GROUP: &str = "order-tx";
pub(crate) const TOPIC: &str = "orders";

pub(crate) fn order(body: &str) -> Message {
    Message::new(TOPIC, body.to_owned())
}

/// One broker in memory, without auto-creation.
pub(crate) async fn cluster(change: impl FnOnce(Builder) -> Builder) -> Result<Cluster> {
    let builder = Cluster::builder().in_memory().brokers(1).auto_create(false);
    let cluster = change(builder).start().await?;
    cluster.create_typed_topic(TOPIC, 4, "TRANSACTION");
    Ok(cluster)
}

pub(crate) async fn client(cluster: &Cluster) -> Result<Client> {
    Ok(Client::builder(cluster.name_server()).transport(cluster.transport()).connect().await?)
}

/// A producer on a client of its own, whose checker always says `state`.
pub(crate) async fn answering(
    cluster: &Cluster,
    state: TransactionState,
) -> Result<TransactionProducer> {
    let checker = move |_| ready(Ok(state));
    let builder = TransactionProducer::builder(&client(cluster).await?, GROUP, checker);
    Ok(builder.topics([TOPIC]).build().await?)
}

/// The decisions that a server has got.
pub(crate) fn ends(server: &Server) -> Vec<EndTransaction> {
    let frames = server.requests_of(RequestCode::END_TRANSACTION);
    frames.iter().map(|frame| frame.parse().unwrap()).collect()
}

pub(crate) fn remarks(server: &Server) -> Vec<String> {
    server.requests_of(RequestCode::END_TRANSACTION).into_iter().map(|end| end.remark).collect()
}

pub(crate) fn bodies(cluster: &Cluster) -> Vec<String> {
    let messages = cluster.messages(TOPIC);
    messages.iter().map(|message| String::from_utf8_lossy(&message.body).into()).collect()
}

/// The first copies of a key's messages, whose bodies start with the key, as they were stored.
pub(crate) fn first_copies(cluster: &Cluster, key: &str) -> Vec<String> {
    let mut seen = HashSet::new();
    let mut bodies = bodies(cluster);
    bodies.retain(|body| body.starts_with(key) && seen.insert(body.clone()));
    bodies
}

/// Messages of one order key, with bodies such as "a0" and "a1".
pub(crate) fn ordered(key: &str, numbers: Range<usize>) -> Vec<Message> {
    numbers.map(|number| order(&format!("{key}{number}")).order_key(key)).collect()
}

/// Empties the topic's queues, as a broker does that loses the tail of its log.
pub(crate) fn lose_messages(cluster: &Cluster) {
    cluster.broker(0).delete_topic(TOPIC);
    cluster.create_typed_topic(TOPIC, 4, "TRANSACTION");
}

/// The same, and others have used the offsets since. So nobody can take it for a slow index.
pub(crate) fn replace_messages(cluster: &Cluster) {
    lose_messages(cluster);
    for log in cluster.queues(TOPIC) {
        for _ in 0..5 {
            log.put(order("other"));
        }
    }
}

pub(crate) async fn until(what: &str, holds: impl AsyncFn() -> bool) {
    let wait = async {
        while !holds().await {
            sleep(Duration::from_millis(2)).await;
        }
    };
    timeout(Duration::from_secs(60), wait).await.unwrap_or_else(|_| panic!("no sign of {what}"));
}

/// Has the brokers check, and waits for an answer to each check.
pub(crate) async fn check(cluster: &Cluster) -> usize {
    let servers = || -> Vec<Server> {
        let brokers = cluster.brokers().into_iter().map(|broker| (*broker).clone());
        brokers.chain(cluster.proxy()).collect()
    };
    let answers = || servers().iter().map(|server| ends(server).len()).sum::<usize>();
    let (before, asked) = (answers(), cluster.check_transactions());
    until("the answers", async || answers() >= before + asked).await;
    asked
}
