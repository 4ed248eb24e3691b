//! A consumer's settings.

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use rktmq_client::link::{Capabilities, TraceWriter};
use rktmq_client::{Client, Error, Filter, Start};
use rktmq_protocol::{BodyPool, InvalidInput, name};
use tokio::sync::Semaphore;

use crate::MAX_WAIT;
use crate::allocation::Allocation;
use crate::brokers::Brokers;
use crate::budget::Budget;
use crate::consumer::Consumer;
use crate::context::Context;
use crate::dispatcher::Dispatcher;
use crate::event::{Event, Events, Listener};
use crate::health::Troubles;
use crate::interceptor::Interceptor;
use crate::meters::Meters;
use crate::mode::Mode;
use crate::order::Order;
use crate::pop::Pop;
use crate::pull::Pull;
use crate::pull::offset_store::OffsetStore;
use crate::settings::{Handling, Settings};
use crate::subscription::Subscription;
use crate::trace::Tracer;

/// Settings for a [`Consumer`], from [`Consumer::builder`].
#[must_use]
pub struct ConsumerBuilder {
    client: Client,
    settings: Settings,
    subscriptions: Vec<Subscription>,
    offset_store: Option<Arc<dyn OffsetStore>>,
    listener: Option<Listener>,
    trace_topic: Option<String>,
}

impl Consumer {
    /// Returns a builder for a member of this consumer group.
    ///
    /// The members of a group share the messages of its topics, and its progress is stored on the
    /// brokers. A client can have one member in each group.
    pub fn builder(client: &Client, group: impl Into<String>) -> ConsumerBuilder {
        ConsumerBuilder {
            client: client.clone(),
            settings: Settings::new(group.into()),
            subscriptions: Vec::new(),
            offset_store: None,
            listener: None,
            trace_topic: None,
        }
    }
}

impl ConsumerBuilder {
    /// Reads this topic. Call it once for each topic. All members of a group must have the same
    /// topics and filters.
    pub fn subscribe(self, topic: impl Into<String>, filter: Filter) -> Self {
        self.subscription(Subscription::new(topic).filter(filter))
    }

    /// As [`subscribe`](Self::subscribe), for a topic with an order or a limit on attempts of its own.
    pub fn subscription(mut self, subscription: Subscription) -> Self {
        self.subscriptions.push(subscription);
        self
    }

    /// Where the group starts in a topic that it has never read. Default: the earliest message.
    pub fn start(mut self, start: Start) -> Self {
        self.settings.start = start;
        self
    }

    /// Has the brokers hand out messages one by one, so that any number of members can share any
    /// number of queues. It needs RocketMQ 5.1.3 or later without the proxy, and all members of the
    /// group must pop.
    ///
    /// ```
    /// # use rktmq_consumer::{Client, Consumer, Filter};
    /// # #[tokio::main(flavor = "current_thread")]
    /// # async fn main() -> Result<(), Box<dyn std::error::Error>> {
    /// # let cluster = rktmq_testkit::Cluster::builder().topic("mail", 1).start().await?;
    /// # cluster.put(rktmq_protocol::Message::new("mail", "welcome"));
    /// # let client = Client::connect(cluster.name_server()).await?;
    /// let builder = Consumer::builder(&client, "mailer").subscribe("mail", Filter::all());
    /// let consumer = builder.pop().build().await?;
    /// consumer.recv().await.ok_or("closed")?.ack();
    /// consumer.close().await?;
    /// # Ok(()) }
    /// ```
    pub fn pop(mut self) -> Self {
        self.settings.pops = true;
        self
    }

    /// With [`pop`](Self::pop), how long a dead member's messages wait for another: from 5 s to an
    /// hour. A living member keeps a message hidden for as long as its handler runs. Default: 30 s.
    pub fn invisible_for(mut self, time: Duration) -> Self {
        self.settings.invisible_for = time;
        self
    }

    /// Which messages must wait for each other. Default: none.
    pub fn order(mut self, order: Order) -> Self {
        self.settings.default_handling.order = order;
        self
    }

    /// How the members divide the queues. Default: average, as in Java.
    pub fn allocation(mut self, allocation: Allocation) -> Self {
        self.settings.allocation = allocation;
        self
    }

    /// Makes every member read every message. Each member keeps its offsets in a store of its own,
    /// and retries a failed message itself instead of handing it back to the broker. The store is
    /// dropped when the consumer closes.
    pub fn broadcast(mut self, store: impl OffsetStore) -> Self {
        self.offset_store = Some(Arc::new(store));
        self
    }

    /// The most memory for messages that are being pulled, buffered or unsettled, over all queues.
    /// Default: 32 MiB. A message that is too large for this limit is still delivered, on its own.
    pub fn max_bytes(mut self, bytes: usize) -> Self {
        self.settings.max_bytes = bytes;
        self
    }

    /// The number of failed attempts after which a message becomes a dead letter. Default: 17, as
    /// in Java.
    ///
    /// An ordered topic or a broadcast has no limit by default, so that a message which keeps
    /// failing is never overtaken by the next one.
    pub fn max_attempts(mut self, attempts: u32) -> Self {
        self.settings.default_handling.max_attempts = Some(attempts);
        self
    }

    /// How long the application may hold a message without settling it, as with `ack` or `retry`.
    /// After that, the message counts as failed. Default: 15 minutes.
    pub fn ack_timeout(mut self, timeout: Duration) -> Self {
        self.settings.ack_timeout = timeout.min(MAX_WAIT);
        self
    }

    /// How long the consumer waits for unsettled messages when it closes or hands a queue over to
    /// another member. Messages that are still unfinished then are delivered again. Default: 10 s.
    /// Give all members of a group the same value.
    ///
    /// [`run`](Consumer::run) cancels the handlers that are still running then. If a message from
    /// `recv` is still unsettled, the member keeps its ordered queue and goes on with the other keys
    /// until that message is settled.
    pub fn drain_timeout(mut self, timeout: Duration) -> Self {
        self.settings.drain_timeout = timeout.min(MAX_WAIT);
        self
    }

    /// Whether to join although the running members have other topics or filters. Default: off, so
    /// [`build`](Self::build) fails in that case.
    ///
    /// Until the last of the old members has left, each member skips what its own filter rejects.
    pub fn replace_subscriptions(mut self, on: bool) -> Self {
        self.settings.replace_subscriptions = on;
        self
    }

    /// Whether to wait for topics that do not exist yet, and read them from their beginning when
    /// they appear. Default: off, so [`build`](Self::build) fails if a topic is missing.
    pub fn wait_for_topics(mut self, on: bool) -> Self {
        self.settings.wait_for_topics = on;
        self
    }

    /// Calls `listener` for each [`Event`]. It runs on the consumer's tasks and must not block.
    pub fn on_event(mut self, listener: impl Fn(&Event) + Send + Sync + 'static) -> Self {
        self.listener = Some(Box::new(listener));
        self
    }

    /// Adds an [`Interceptor`].
    pub fn interceptor(mut self, interceptor: impl Interceptor) -> Self {
        self.settings.interceptors.push(Box::new(interceptor));
        self
    }

    /// Writes RocketMQ trace records to `RMQ_SYS_TRACE_TOPIC`; brokers need `traceTopicEnable`.
    pub fn trace(self) -> Self {
        self.trace_to(name::TRACE_TOPIC)
    }

    /// Writes RocketMQ trace records to this topic.
    pub fn trace_to(mut self, topic: impl Into<String>) -> Self {
        self.trace_topic = Some(topic.into());
        self
    }

    /// Joins the group. This member's queues are assigned a moment later.
    ///
    /// This fails if a topic does not exist, if a broker refuses a filter or the credentials, or if
    /// the group's running members have other subscriptions.
    pub async fn build(self) -> Result<Consumer, Error> {
        let Self { client, mut settings, subscriptions, offset_store, listener, trace_topic } =
            self;
        settings.is_broadcast = offset_store.is_some();
        name::check_consumer_group(&client.link().namespace().group(&settings.group)?)?;
        add_subscriptions(&mut settings, subscriptions)?;
        check_limits(&settings)?;

        let events = Arc::new(Events::new(&settings.group, listener));
        let mut trace_writer: Option<Arc<TraceWriter>> = None;
        if let Some(topic) = trace_topic {
            let events: Arc<Events> = events.clone();
            let writer =
                TraceWriter::start(client.link(), &topic, move |_, error| events.error(error))?;
            let writer: Arc<TraceWriter> = trace_writer.insert(writer.into()).clone();
            settings.interceptors.push(Box::new(Tracer::new(writer, &settings.group)));
        }
        let context = Context {
            brokers: Brokers::new(&client, &settings.group, settings.filters.keys())?,
            // Sums of charges must not overflow.
            budget: Budget::new(settings.max_bytes.min(usize::MAX / 4)),
            bodies: BodyPool::new(settings.max_bytes / 4),
            dispatcher: Dispatcher::default(),
            troubles: Troubles::new(&settings.group),
            events,
            meters: Meters::new(&settings),
            send_back_turns: Semaphore::new(Capabilities::MAX_SEND_BACKS),
            settings,
        };
        let group: String = context.settings.group.clone();
        let context = Arc::new(context);
        let mode = match context.settings.pops {
            true => Mode::Pop(Pop::new(context.clone())),
            false => Mode::Pull(Pull::new(context.clone(), offset_store)),
        };
        let started = Consumer::start(context, mode, trace_writer).await;
        started.map_err(|error| error.context(format!("cannot join group {group}")))
    }
}

fn add_subscriptions(
    settings: &mut Settings,
    wanted: Vec<Subscription>,
) -> Result<(), InvalidInput> {
    let refuse = |problem: String| Err(InvalidInput::new("subscription", problem));
    if wanted.is_empty() {
        return refuse("there is none; call subscribe".into());
    }
    for Subscription { topic, filter, order, max_attempts } in wanted {
        name::check_readable_topic(&topic)?;
        filter.check()?;
        if settings.is_retry_topic(&topic) {
            return refuse(format!("{topic} is the group's retry topic, which needs none"));
        }
        if settings.filters.insert(topic.clone(), filter).is_some() {
            return refuse(format!("topic {topic} has two; combine their filters"));
        }
        let default = &settings.default_handling;
        let order = order.unwrap_or_else(|| default.order.clone());
        let max_attempts = max_attempts.or(default.max_attempts);
        settings.handling.insert(topic, Handling { order, max_attempts });
    }
    if !settings.is_broadcast {
        // An ordered group too: Java's members list it, and the members must agree.
        settings.filters.insert(settings.retry_topic(), Filter::all());
    }
    Ok(())
}

fn check_limits(settings: &Settings) -> Result<(), InvalidInput> {
    if settings.pops && settings.is_broadcast {
        let problem =
            "a popped message goes to one member, so a broadcast must pull; leave out pop";
        return Err(InvalidInput::new("pop", problem));
    }
    // Brokers' timers have whole seconds, and a renewal needs some time to spare.
    if !(Duration::from_secs(5)..=Duration::from_secs(3600)).contains(&settings.invisible_for) {
        return Err(InvalidInput::new("invisible_for", "give 5 s to an hour"));
    }
    let mut handling = settings.handling.values().chain([&settings.default_handling]);
    let zeros: [(&str, bool); 3] = [
        ("max_bytes", settings.max_bytes == 0),
        ("max_attempts", handling.any(|it| it.max_attempts == Some(0))),
        ("ack_timeout", settings.ack_timeout.is_zero()),
    ];
    match zeros.into_iter().find(|(_, is_zero)| *is_zero) {
        Some((setting, _)) => Err(InvalidInput::new(setting, "it must be more than zero")),
        None => Ok(()),
    }
}

impl fmt::Debug for ConsumerBuilder {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("ConsumerBuilder")
            .field("group", &self.settings.group)
            .field("subscriptions", &self.subscriptions)
            .finish_non_exhaustive()
    }
}
