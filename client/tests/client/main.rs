//! The client on the in-memory testkit, in paused time.

mod access;
mod admin;
#[cfg(feature = "discovery")]
mod discovery;
mod endpoints;
mod group_faults;
mod groups;
mod heartbeats;
mod lifetime;
mod name_servers;
mod namespaces;
mod reading;
mod resets;
mod routes;
mod scans;
mod services;

use std::time::Duration;

use futures_util::future::join_all;
use rktmq_client::link::{Registration, Role};
use rktmq_client::{Address, Client, ClientBuilder, Error, ErrorKind, Queue, Route};
use rktmq_producer::{Message, Producer};
use rktmq_testkit::{Builder, Cluster, Fault, Frame, RequestCode, ResponseCode, Server};
use tokio::time::{Instant, sleep};

const TOPIC: &str = "orders";
const GET_ROUTE: RequestCode = RequestCode::GET_ROUTEINFO_BY_TOPIC;

/// One name server and two masters, each with two queues of [`TOPIC`].
fn kit() -> Builder {
    Cluster::builder().in_memory().topic(TOPIC, 2)
}

fn builder(cluster: &Cluster) -> ClientBuilder {
    Client::builder(cluster.name_server()).transport(cluster.transport())
}

async fn start(kit: Builder) -> (Cluster, Client) {
    let cluster = kit.start().await.unwrap();
    let client = builder(&cluster).connect().await.unwrap();
    (cluster, client)
}

async fn new_producer(client: &Client, group: &str) -> Producer {
    Producer::builder(client, group).build().await.unwrap()
}

fn join_producer(client: &Client, group: &str) -> Result<Registration, Error> {
    client.link().join(Role::Producer(client.link().namespace().group(group)?), drop)
}

fn join_transactional(client: &Client, group: &str) -> Result<Registration, Error> {
    client.link().join(Role::TransactionProducer(group.into()), drop)
}

fn message() -> Message {
    Message::new(TOPIC, "paid")
}

fn secs(seconds: u64) -> Duration {
    Duration::from_secs(seconds)
}

/// Lets every task run until it waits.
async fn settle() {
    sleep(Duration::from_millis(1)).await;
}

/// The write queues, as in `a/0 a/1`.
fn queues(route: &Route) -> String {
    let names: Vec<String> = route.write_queues().iter().map(Queue::to_string).collect();
    names.join(" ").replace("broker-", "")
}

fn lookups(name_server: &Server, topic: &str) -> usize {
    let requests = name_server.requests_of(GET_ROUTE);
    requests.iter().filter(|request| request.fields.get("topic") == Some(topic)).count()
}

/// Checks an error's kind, and that its text holds all the `words`.
#[track_caller]
fn assert_error(error: &Error, kind: ErrorKind, words: &[&str]) {
    assert_eq!(error.kind(), kind, "{error}");
    for word in words {
        assert!(error.to_string().contains(word), "{error} lacks {word:?}");
    }
}

/// Has a consumer answer one request to [`TOPIC`], and gives the reply.
async fn request_and_reply(
    cluster: &Cluster,
    asker: &Producer,
    answerer: &Producer,
) -> rktmq_client::Reply {
    let mut arrivals = cluster.follow();
    let body = asker.new_id().to_string();
    let answer = async {
        let request = loop {
            let (_, message) = arrivals.next().await;
            if message.body == body {
                break message;
            }
        };
        answerer.reply(&request, body.clone()).await.unwrap();
    };
    let request =
        async { asker.request(Message::new(TOPIC, body.clone()), secs(3)).await.unwrap() };
    let (reply, ()) = tokio::join!(request, answer);
    assert_eq!(*reply.body(), body);
    reply
}
