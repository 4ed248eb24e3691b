//! What the tests share: a cluster, members with a plug to pull, and short ways to look.

use std::io;
use std::ops::{Deref, Range};
use std::sync::{Arc, LazyLock, Mutex};
use std::time::Duration;

use rktmq_consumer::{Address, Client, ClientBuilder, Consumer, ConsumerBuilder, Error, Event};
use rktmq_consumer::{Filter, Received, Stream, TopicQueue, Transport, async_trait};
use rktmq_testkit::protocol::header::{PullMessage, PullResponse};
use rktmq_testkit::protocol::route::QueueMapping;
use rktmq_testkit::protocol::{DecodeError, Frame, Payload};
use rktmq_testkit::{Builder, Cluster, Fault, Group, Message, QueueLog, Server};
use rktmq_testkit::{StoredMessage, Version};
use tokio::time::{sleep, timeout};
use tokio_util::sync::CancellationToken;
use tracing::Dispatch;
use tracing::subscriber::NoSubscriber;

pub(crate) const TOPIC: &str = "orders";
pub(crate) const GROUP: &str = "shipping";
pub(crate) const VERSIONS: [Version; 2] = [Version::V4_9_8, Version::V5_3_3];

pub(crate) const fn ms(millis: u64) -> Duration {
    Duration::from_millis(millis)
}

pub(crate) const fn secs(seconds: u64) -> Duration {
    Duration::from_secs(seconds)
}

/// Masters with this many queues of [`TOPIC`] each.
pub(crate) fn masters(count: usize, queues: u32) -> Builder {
    // With fewer than two subscribers, `tracing` lets the first thread that reaches a log line
    // decide for all threads whether it is wanted, and a test's own subscriber would miss it.
    static SUBSCRIBERS: LazyLock<[Dispatch; 2]> =
        LazyLock::new(|| [(); 2].map(|()| Dispatch::new(NoSubscriber::new())));
    LazyLock::force(&SUBSCRIBERS);
    Cluster::builder().in_memory().brokers(count).auto_create(false).topic(TOPIC, queues)
}

pub(crate) struct Rig {
    pub(crate) cluster: Cluster,
    pub(crate) group: Group,
    pub(crate) queues: Vec<QueueLog>,
}

impl Rig {
    pub(crate) async fn start(cluster: Builder) -> Self {
        let cluster = cluster.start().await.unwrap();
        Self { group: cluster.group(GROUP), queues: cluster.queues(TOPIC), cluster }
    }

    /// One master with one queue.
    pub(crate) async fn single() -> Self {
        Self::start(masters(1, 1)).await
    }

    pub(crate) fn client(&self, id: &str) -> ClientBuilder {
        Client::builder(self.cluster.name_server())
            .transport(self.cluster.transport())
            .client_id(id)
    }

    /// A member that reads all of [`TOPIC`].
    pub(crate) async fn member(&self, id: &str) -> Member {
        self.member_with(id, |consumer| consumer).await
    }

    pub(crate) async fn member_with(
        &self,
        id: &str,
        settings: impl FnOnce(ConsumerBuilder) -> ConsumerBuilder,
    ) -> Member {
        self.join(id, |consumer| settings(consumer.subscribe(TOPIC, Filter::all()))).await.unwrap()
    }

    /// A member with no subscription but those of `settings`.
    pub(crate) async fn join(
        &self,
        id: &str,
        settings: impl FnOnce(ConsumerBuilder) -> ConsumerBuilder,
    ) -> Result<Member, Error> {
        let plug = CancellationToken::new();
        let transport = Plugged(self.cluster.transport(), plug.clone());
        let client = self.client(id).transport(transport).connect().await?;
        let events = Notes::default();
        let noted = events.clone();
        let builder =
            Consumer::builder(&client, GROUP).on_event(move |event| noted.push(event.clone()));
        Ok(Member { consumer: settings(builder).build().await?, client, events, plug })
    }

    /// Stores messages whose bodies are these numbers, in the queues in turn.
    pub(crate) fn put(&self, numbers: Range<u32>) {
        for number in numbers {
            self.queues[number as usize % self.queues.len()].put(numbered(number));
        }
    }

    pub(crate) fn queue(&self, index: usize) -> &TopicQueue {
        self.queues[index].name()
    }

    /// The servers that members talk to about their queues.
    pub(crate) fn servers(&self) -> Vec<Server> {
        let brokers = self.cluster.brokers().into_iter().map(|broker| Server::clone(&broker));
        self.cluster.proxy().map_or_else(|| brokers.collect(), |proxy| vec![proxy])
    }

    /// Gives the only queue the route of a static topic.
    pub(crate) fn make_static(&self) {
        let name_server = &self.cluster.name_servers()[0];
        let mut route = name_server.route(TOPIC).unwrap();
        let mapping = QueueMapping {
            total_queues: 1,
            ids: [(0, 0)].into(),
            scope: "__global__".into(),
            ..Default::default()
        };
        route.mappings = Some([("broker-a".into(), mapping)].into());
        name_server.set_route(TOPIC, Some(route));
    }

    /// The stored offset of the first queue.
    pub(crate) fn offset(&self) -> Option<i64> {
        self.group.offset(self.queue(0))
    }
}

pub(crate) fn numbered(number: u32) -> Message {
    Message::new(TOPIC, number.to_string())
}

pub(crate) fn number(message: &StoredMessage) -> u32 {
    std::str::from_utf8(&message.body).unwrap().parse().unwrap()
}

pub(crate) fn numbers(messages: &[Received]) -> Vec<u32> {
    messages.iter().map(|message| number(message)).collect()
}

pub(crate) fn sorted(mut numbers: Vec<u32>) -> Vec<u32> {
    numbers.sort();
    numbers
}

pub(crate) fn range(numbers: Range<u32>) -> Vec<u32> {
    numbers.collect()
}

pub(crate) fn ack_all(messages: impl IntoIterator<Item = Received>) {
    for message in messages {
        message.ack();
    }
}

pub(crate) struct Member {
    pub(crate) consumer: Consumer,
    pub(crate) client: Client,
    pub(crate) events: Notes<Event>,
    plug: CancellationToken,
}

impl Deref for Member {
    type Target = Consumer;

    fn deref(&self) -> &Consumer {
        &self.consumer
    }
}

impl Member {
    pub(crate) async fn next(&self) -> Received {
        let next = timeout(secs(3 * 3600), self.recv()).await;
        next.unwrap_or_else(|_| panic!("no message came: {:#?}", self.events.all())).unwrap()
    }

    /// Acks the next message, and returns its number.
    pub(crate) async fn next_number(&self) -> u32 {
        let message = self.next().await;
        let number = number(&message);
        message.ack();
        number
    }

    /// The messages that come before a pause of two seconds, unsettled.
    pub(crate) async fn take(&self) -> Vec<Received> {
        let mut messages = Vec::new();
        while let Ok(Some(message)) = timeout(secs(2), self.recv()).await {
            messages.push(message);
        }
        messages
    }

    /// Acks the messages that come before a pause of two seconds, and returns their numbers.
    pub(crate) async fn drain(&self) -> Vec<u32> {
        self.drain_for(secs(2)).await
    }

    /// As [`drain`](Self::drain), with another pause.
    pub(crate) async fn drain_for(&self, pause: Duration) -> Vec<u32> {
        let mut numbers = Vec::new();
        while let Ok(Some(message)) = timeout(pause, self.recv()).await {
            numbers.push(number(&message));
            message.ack();
        }
        numbers
    }

    /// Its queues of [`TOPIC`].
    pub(crate) async fn queues(&self) -> Vec<TopicQueue> {
        let all = self.status().await.into_iter().map(|status| status.queue);
        all.filter(|queue| queue.topic == TOPIC).collect()
    }

    /// Ends all its connections for good. To the brokers, this is a crash.
    pub(crate) fn cut_off(&self) {
        self.plug.cancel();
    }

    pub(crate) fn saw(&self, wanted: impl Fn(&Event) -> bool) -> bool {
        self.events.all().iter().any(wanted)
    }

    #[track_caller]
    pub(crate) fn assert_reported(&self, text: &str) {
        let events: Vec<String> = self.events.all().iter().map(Event::to_string).collect();
        assert!(events.iter().any(|event| event.contains(text)), "no {text:?} in {events:#?}");
    }
}

/// The seeds that an environment variable names, such as `100..200`, or else the usual ones.
pub(crate) fn seeds(variable: &str, usual: Range<u64>) -> Range<u64> {
    let Ok(text) = std::env::var(variable) else { return usual };
    let bounds = text.split_once("..").map(|(first, end)| (first.parse(), end.parse()));
    match bounds {
        Some((Ok(first), Ok(end))) if first < end => first..end,
        _ => panic!("{variable} is {text:?}, and must be a range that is not empty, like 0..100"),
    }
}

/// Waits for a condition, for up to `limit` of paused time.
pub(crate) async fn within(limit: Duration, condition: impl Fn() -> bool) {
    let wait = async {
        while !condition() {
            sleep(ms(10)).await;
        }
    };
    timeout(limit, wait).await.expect("the condition did not come true in time");
}

struct Plugged<T>(T, CancellationToken);

#[async_trait]
impl<T: Transport> Transport for Plugged<T> {
    async fn connect(&self, address: &Address) -> io::Result<Box<dyn Stream>> {
        if self.1.is_cancelled() {
            return Err(io::ErrorKind::NetworkUnreachable.into());
        }
        let mut server = self.0.connect(address).await?;
        let (client, mut near) = tokio::io::duplex(64 << 10);
        let plug = self.1.clone();
        tokio::spawn(async move {
            tokio::select! {
                biased;
                () = plug.cancelled() => {}
                _ = tokio::io::copy_bidirectional(&mut near, &mut server) => {}
            }
        });
        Ok(Box::new(client))
    }
}

/// A list that callbacks can add to.
pub(crate) struct Notes<T>(Arc<Mutex<Vec<T>>>);

impl<T> Default for Notes<T> {
    fn default() -> Self {
        Self(Arc::default())
    }
}

impl<T> Clone for Notes<T> {
    fn clone(&self) -> Self {
        Self(self.0.clone())
    }
}

impl<T: Clone> Notes<T> {
    pub(crate) fn push(&self, note: T) {
        self.0.lock().unwrap().push(note);
    }

    pub(crate) fn all(&self) -> Vec<T> {
        self.0.lock().unwrap().clone()
    }
}

/// The answer to a pull that reaches the end of its queue at this offset, with this body.
pub(crate) struct Staged(pub(crate) i64, pub(crate) Vec<u8>);

impl Payload for Staged {
    fn write(&self, frame: &mut Frame) {
        PullResponse { next_offset: self.0, max_offset: self.0, ..Default::default() }.write(frame);
        frame.body = self.1.clone().into();
    }

    fn read(frame: &Frame) -> Result<Self, DecodeError> {
        Ok(Self(PullResponse::read(frame)?.next_offset, frame.body.to_vec()))
    }
}

/// Answers the pulls of [`TOPIC`] at this offset.
pub(crate) fn stage_pulls(rig: &Rig, offset: i64, fault: Fault) {
    rig.cluster.broker(0).script(move |request| {
        let pull: PullMessage = request.parse().ok()?;
        (pull.topic == TOPIC && pull.queue_offset == offset).then(|| fault.clone())
    });
}
