//! What the tests share: a cluster with a client, and short ways to send and to look.

use std::sync::{Arc, LazyLock, Mutex};
use std::time::Duration;

use futures_util::future::join_all;
use rktmq_producer::protocol::{Frame, SendRequest, batch};
use rktmq_producer::{Bytes, ErrorKind, Outcome, Queue, Receipt, ResponseCode, SendError};
use rktmq_producer::{Client, ClientBuilder, Delivery, Message, Producer, ProducerBuilder};
use rktmq_testkit::{Builder, Cluster, Fault, Server};
use tokio::time::{Instant, sleep};
use tracing::Dispatch;
use tracing::subscriber::NoSubscriber;

pub(crate) const TOPIC: &str = "orders";
pub(crate) const GROUP: &str = "shop";

pub(crate) const fn ms(millis: u64) -> Duration {
    Duration::from_millis(millis)
}

pub(crate) const fn secs(seconds: u64) -> Duration {
    Duration::from_secs(seconds)
}

/// With fewer than two subscribers, `tracing` lets the first thread that reaches a log line decide
/// for all threads whether it is wanted, and a test's own subscriber would miss it.
pub(crate) fn prepare_tracing() {
    static SUBSCRIBERS: LazyLock<[Dispatch; 2]> =
        LazyLock::new(|| [(); 2].map(|()| Dispatch::new(NoSubscriber::new())));
    LazyLock::force(&SUBSCRIBERS);
}

/// Masters with four queues of [`TOPIC`] each.
pub(crate) fn masters(count: usize) -> Builder {
    prepare_tracing();
    Cluster::builder().in_memory().brokers(count).auto_create(false).topic(TOPIC, 4)
}

/// One master with one queue, so that even a few messages share a batch and are not spread.
pub(crate) fn one_queue() -> Builder {
    prepare_tracing();
    Cluster::builder().in_memory().brokers(1).auto_create(false).topic(TOPIC, 1)
}

/// The id decides which queue gets the first message, so it is fixed.
pub(crate) fn client_of(cluster: &Cluster) -> ClientBuilder {
    Client::builder(cluster.name_server()).transport(cluster.transport()).client_id("test")
}

pub(crate) struct Rig {
    pub(crate) cluster: Cluster,
    pub(crate) client: Client,
    pub(crate) producer: Producer,
}

impl Rig {
    pub(crate) async fn start(cluster: Builder) -> Self {
        Self::with(cluster, |producer| producer).await
    }

    pub(crate) async fn with(
        cluster: Builder,
        producer: impl FnOnce(ProducerBuilder) -> ProducerBuilder,
    ) -> Self {
        Self::with_client(cluster, |client| client, producer).await
    }

    pub(crate) async fn with_client(
        cluster: Builder,
        client: impl FnOnce(ClientBuilder) -> ClientBuilder,
        producer: impl FnOnce(ProducerBuilder) -> ProducerBuilder,
    ) -> Self {
        let cluster = cluster.start().await.unwrap();
        let client = client(client_of(&cluster));
        Self::on(cluster, client, producer).await
    }

    pub(crate) async fn on(
        cluster: Cluster,
        client: ClientBuilder,
        producer: impl FnOnce(ProducerBuilder) -> ProducerBuilder,
    ) -> Self {
        let client = client.connect().await.unwrap();
        let producer = producer(Producer::builder(&client, GROUP)).build().await.unwrap();
        client.route(TOPIC).await.unwrap();
        settle().await;
        Self { cluster, client, producer }
    }

    pub(crate) async fn send(&self, message: Message) -> Receipt {
        self.producer.send(message).await.unwrap()
    }

    pub(crate) async fn fail(&self, message: Message) -> SendError {
        self.producer.send(message).await.unwrap_err()
    }

    pub(crate) async fn enqueue(&self, all: impl IntoIterator<Item = Message>) -> Vec<Delivery> {
        let mut deliveries = Vec::new();
        for message in all {
            deliveries.push(self.producer.enqueue(message).await.unwrap());
        }
        deliveries
    }

    /// Pipelines the messages, and waits for all results.
    pub(crate) async fn results(
        &self,
        all: impl IntoIterator<Item = Message>,
    ) -> Vec<Result<Receipt, SendError>> {
        join_all(self.enqueue(all).await).await
    }

    /// Pipelines the messages, which must all be stored.
    pub(crate) async fn send_all(&self, all: impl IntoIterator<Item = Message>) -> Vec<Receipt> {
        self.results(all).await.into_iter().map(Result::unwrap).collect()
    }

    /// Sends one message every 100 ms, each of which must be stored.
    pub(crate) async fn trickle(&self, count: usize) -> Vec<Receipt> {
        let mut receipts = Vec::new();
        for message in orders(count) {
            receipts.push(self.send(message).await);
            sleep(ms(100)).await;
        }
        receipts
    }

    /// The bodies in [`TOPIC`], in the order they were stored.
    pub(crate) fn bodies(&self) -> Vec<String> {
        let messages = self.cluster.messages(TOPIC).into_iter();
        messages.map(|message| String::from_utf8_lossy(&message.body).into_owned()).collect()
    }

    /// The flags in [`TOPIC`], in the order they were stored.
    pub(crate) fn flags(&self) -> Vec<usize> {
        self.cluster.messages(TOPIC).iter().map(|message| message.flag as usize).collect()
    }

    /// The send requests that all masters got.
    pub(crate) fn sends(&self) -> Vec<SendRequest<'static>> {
        self.cluster.brokers().iter().flat_map(|broker| sends(broker)).collect()
    }
}

pub(crate) fn sends(server: &Server) -> Vec<SendRequest<'static>> {
    server.sends().iter().map(|frame| frame.parse().unwrap()).collect()
}

/// How many messages a request carries.
pub(crate) fn size(request: &SendRequest) -> usize {
    if request.batch { batch::decode(&request.body).unwrap().len() } else { 1 }
}

pub(crate) fn carries(request: &Frame, text: &str) -> bool {
    request.body.windows(text.len()).any(|window| window == text.as_bytes())
}

/// Makes a server refuse, for good, every request that carries the word "poison".
pub(crate) fn refuse_poison(server: &Server) {
    let illegal = || Fault::error(ResponseCode::MESSAGE_ILLEGAL, "");
    server.script_sends(move |request| carries(request, "poison").then(illegal));
}

/// Takes a broker's queues out of the route for writing, and has it refuse sends.
pub(crate) fn stop_writes(broker: &rktmq_testkit::Broker) {
    broker.set_read_only(TOPIC, true);
    broker.clear_faults();
    let remark = "the broker[127.0.0.1] sending message is forbidden";
    broker.script_sends(move |_| Some(Fault::error(ResponseCode::NO_PERMISSION, remark)));
}

pub(crate) fn verdict(error: &SendError) -> (ErrorKind, Outcome) {
    (error.kind(), error.outcome())
}

/// Bytes that do not compress, up to the largest body.
pub(crate) fn noise(bytes: usize) -> Bytes {
    static NOISE: LazyLock<Bytes> = LazyLock::new(|| {
        let mut noise = vec![0; Message::MAX_BODY_BYTES];
        fastrand::Rng::with_seed(1).fill(&mut noise);
        noise.into()
    });
    NOISE.slice(..bytes)
}

/// Messages of this size whose flags count from 0.
pub(crate) fn numbered(count: usize, bytes: usize) -> impl Iterator<Item = Message> {
    (0..count).map(move |number| Message::new(TOPIC, noise(bytes)).flag(number as i32))
}

pub(crate) fn order(body: impl ToString) -> Message {
    Message::new(TOPIC, body.to_string())
}

/// Messages whose bodies count from 0.
pub(crate) fn orders(count: usize) -> impl Iterator<Item = Message> {
    (0..count).map(order)
}

/// As [`orders`], with a key, so that an explicit batch of them is the only request that it causes.
pub(crate) fn keyed_orders(count: usize) -> impl Iterator<Item = Message> {
    orders(count).map(|message| message.key("k"))
}

/// The bodies of [`orders`].
pub(crate) fn counted(count: usize) -> Vec<String> {
    (0..count).map(|number| number.to_string()).collect()
}

pub(crate) fn first_queue() -> Queue {
    Queue::new("broker-a", 0)
}

pub(crate) fn stored_on(receipts: &[Receipt], broker: &str) -> usize {
    receipts.iter().filter(|receipt| &*receipt.queue().broker == broker).count()
}

/// Lets every task do what it can do now.
pub(crate) async fn settle() {
    sleep(ms(1)).await;
}

pub(crate) async fn timed<T>(work: impl Future<Output = T>) -> (T, Duration) {
    let start = Instant::now();
    (work.await, start.elapsed())
}

pub(crate) fn alive_tasks() -> usize {
    tokio::runtime::Handle::current().metrics().num_alive_tasks()
}

/// A list that hooks write and the test reads.
#[derive(Clone, Debug)]
pub(crate) struct Notes<T>(Arc<Mutex<Vec<T>>>);

impl<T: Clone> Notes<T> {
    pub(crate) fn new() -> Self {
        Self(Arc::default())
    }

    pub(crate) fn push(&self, note: T) {
        self.0.lock().unwrap().push(note);
    }

    pub(crate) fn all(&self) -> Vec<T> {
        self.0.lock().unwrap().clone()
    }
}
