//! A producer's settings.

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use rktmq_client::link::{Registration, Role};
use rktmq_client::{Client, Error};
use rktmq_protocol::{Compression, Message, Queue, SendForm, name};
use tokio::time::{Instant, timeout_at};

use crate::interceptor::Interceptor;
use crate::pipeline::Pipeline;
use crate::producer::Producer;
use crate::settings::Settings;
use crate::trace::Trace;

/// The most that trace records add to a close.
const TRACE_DRAIN: Duration = Duration::from_secs(3);

/// Settings for a [`Producer`], from [`Producer::builder`].
///
/// ```
/// # use std::time::Duration;
/// # use rktmq_producer::{Client, Producer};
/// # #[tokio::main(flavor = "current_thread")]
/// # async fn main() -> Result<(), Box<dyn std::error::Error>> {
/// # let cluster = rktmq_testkit::Cluster::start().await?;
/// # let client = Client::connect(cluster.name_server()).await?;
/// let producer = Producer::builder(&client, "order-service")
///     .timeout(Duration::from_secs(30))
///     .max_bytes(64 << 20)
///     .compression(None)
///     .build()
///     .await?;
/// # producer.close().await?;
/// # Ok(()) }
/// ```
#[must_use]
pub struct ProducerBuilder {
    client: Client,
    group: String,
    settings: Settings,
}

impl ProducerBuilder {
    pub(crate) fn new(client: &Client, group: String) -> Self {
        Self { client: client.clone(), group, settings: Settings::default() }
    }

    /// How long a message may wait for a route, a connection and its attempts. Default: 10 s.
    ///
    /// The time does not run while brokers are storing the messages ahead of this one, or while its
    /// own request is on its way over a slow link. So a slow cluster slows you down, but makes no
    /// send fail.
    pub fn timeout(mut self, timeout: Duration) -> Self {
        self.settings.timeout = timeout;
        self
    }

    /// How long to wait for one broker when another could take the message. The producer waits at
    /// most half the [`timeout`](Self::timeout), whatever you set here. Default: 3 s.
    ///
    /// A broker that flushes or replicates before it answers may take 5 s. With such a broker, a
    /// shorter limit causes duplicates.
    pub fn attempt_timeout(mut self, timeout: Duration) -> Self {
        self.settings.attempt_timeout = timeout;
        self
    }

    /// The most bytes that the producer holds for messages that have no result yet. At the limit,
    /// callers wait for room. Default: 32 MiB.
    ///
    /// One topic or queue may fill three quarters of this limit and of
    /// [`max_messages`](Self::max_messages). If it gets stuck, the last quarter keeps the others
    /// going.
    pub fn max_bytes(mut self, max_bytes: usize) -> Self {
        self.settings.max_bytes = max_bytes;
        self
    }

    /// The most messages that may be waiting for their results. At the limit, callers wait for
    /// room. Default: 65,536.
    pub fn max_messages(mut self, max_messages: usize) -> Self {
        self.settings.max_messages = max_messages;
        self
    }

    /// Whether messages that wait for a broker may share a request. Default: on.
    pub fn batching(mut self, on: bool) -> Self {
        self.settings.batching = on;
        self
    }

    /// The compression format for large bodies, or `None` to turn compression off. A body is sent
    /// compressed only if that makes it smaller. Default: zlib.
    pub fn compression(mut self, format: impl Into<Option<Compression>>) -> Self {
        self.settings.compression = format.into();
        self
    }

    /// The smallest body to compress. Default: 4,096 bytes.
    pub fn compress_from(mut self, bytes: usize) -> Self {
        self.settings.compress_from = bytes;
        self
    }

    /// Whether send requests use long field names (V1) or one-letter ones (V2). Default: V2.
    pub fn send_form(mut self, form: SendForm) -> Self {
        self.settings.form = form;
        self
    }

    /// Whether to try again after an attempt that may have stored the message. When this is off,
    /// the producer makes no duplicates, and more sends fail as `MaybeStored`. Default: on.
    pub fn retry_unknown(mut self, on: bool) -> Self {
        self.settings.retry_unknown = on;
        self
    }

    /// Whether to send up to two more copies of a message that was stored with weaker
    /// [`Durability`](crate::Durability). Default: off.
    pub fn resend_weak(mut self, on: bool) -> Self {
        self.settings.resend_weak = on;
        self
    }

    /// Whether to avoid a broker that fails or is slow, until it answers a small test query
    /// promptly. Default: on.
    pub fn avoid_bad_brokers(mut self, on: bool) -> Self {
        self.settings.avoid_bad_brokers = on;
        self
    }

    /// The most [requests](Producer::request) that wait for a reply at once. Default: 10,000.
    pub fn max_requests(mut self, max_requests: usize) -> Self {
        self.settings.max_requests = max_requests;
        self
    }

    /// Sets a function that picks each message's queue, by returning an index into the topic's
    /// queues. Such a message never fails over to another queue. If the function returns `None`,
    /// the order key decides, or else the queues take turns. The function must not block.
    pub fn selector(
        mut self,
        select: impl Fn(&Message, &[Queue]) -> Option<usize> + Send + Sync + 'static,
    ) -> Self {
        self.settings.selector = Some(Arc::new(select));
        self
    }

    /// Sets a function to call when a topic's queue list changes, which moves order keys to other
    /// queues. The function gets the topic, the old list and the new list before the first send
    /// that uses the new one. It must not block.
    pub fn on_queues_changed(
        mut self,
        watch: impl Fn(&str, &[Queue], &[Queue]) + Send + Sync + 'static,
    ) -> Self {
        self.settings.queue_watcher = Some(Arc::new(watch));
        self
    }

    /// Adds an interceptor after any others.
    pub fn interceptor(mut self, interceptor: impl Interceptor) -> Self {
        self.settings.interceptors.push(interceptor);
        self
    }

    /// Writes RocketMQ trace records to `RMQ_SYS_TRACE_TOPIC`; brokers need `traceTopicEnable`.
    pub fn trace(self) -> Self {
        self.trace_to(name::TRACE_TOPIC)
    }

    /// Writes RocketMQ trace records to this topic.
    pub fn trace_to(mut self, topic: impl Into<String>) -> Self {
        self.settings.trace_topic = Some(topic.into());
        self
    }

    /// Joins the group and starts the producer.
    pub async fn build(self) -> Result<Producer, Error> {
        let link = self.client.link();
        let registration = link.join(Role::Producer(link.namespace().group(&self.group)?), drop)?;
        self.start(Some(registration))
    }

    /// Starts a producer for a group that the caller has joined and will leave, as a
    /// transactional producer does.
    #[doc(hidden)]
    pub async fn build_unregistered(self) -> Result<Producer, Error> {
        self.start(None)
    }

    fn start(self, registration: Option<Registration>) -> Result<Producer, Error> {
        let Self { client, group, mut settings } = self;
        settings.validate()?;
        let mut trace: Option<Trace> = None;
        if let Some(topic) = &settings.trace_topic {
            let started = trace.insert(Trace::start(&client, &group, topic)?);
            settings.interceptors.push(started.clone());
        }
        // The client must outlive the goodbye, even if the user has dropped it.
        let (draining, kept_client) = (trace.clone(), client.clone());
        let finish = async move |close_at: Instant| {
            if let Some(trace) = draining {
                trace.writer.close_within(TRACE_DRAIN.min(close_at - Instant::now())).await;
            }
            if let Some(registration) = registration {
                let _ = timeout_at(close_at, registration.unregister()).await;
            }
            drop(kept_client);
        };
        Ok(Producer::new(Pipeline::start(client, group, settings, finish)?, trace))
    }
}

impl fmt::Debug for ProducerBuilder {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("ProducerBuilder").field("group", &self.group).finish_non_exhaustive()
    }
}
