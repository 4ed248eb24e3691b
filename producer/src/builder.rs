//! A producer's settings.

use std::fmt;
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
    /// The time does not run while brokers are storing the messages ahead of it, or while its own
    /// request is on its way over a slow link. So a slow cluster slows you down and fails nothing.
    pub fn timeout(mut self, timeout: Duration) -> Self {
        self.settings.timeout = timeout;
        self
    }

    /// When to give up on one broker if another can take the message; at most half the
    /// [`timeout`](Self::timeout). Default: 3 s.
    ///
    /// A sync-flush or sync-master broker may take 5 s to answer. A shorter limit then makes duplicates.
    pub fn attempt_timeout(mut self, timeout: Duration) -> Self {
        self.settings.attempt_timeout = timeout;
        self
    }

    /// The most bytes of messages without a result; callers wait for room. Default: 32 MiB.
    ///
    /// One topic or queue may fill three quarters of this and of
    /// [`max_messages`](Self::max_messages). The rest keeps the others going if it is stuck.
    pub fn max_bytes(mut self, max_bytes: usize) -> Self {
        self.settings.max_bytes = max_bytes;
        self
    }

    /// The most messages without a result; callers wait for room. Default: 65,536.
    pub fn max_messages(mut self, max_messages: usize) -> Self {
        self.settings.max_messages = max_messages;
        self
    }

    /// Whether messages that wait for a broker may share a request. Default: on.
    pub fn batching(mut self, on: bool) -> Self {
        self.settings.batching = on;
        self
    }

    /// The format for large bodies, where it makes them smaller; `None` for none. Default: zlib.
    pub fn compression(mut self, format: impl Into<Option<Compression>>) -> Self {
        self.settings.compression = format.into();
        self
    }

    /// The smallest body to compress. Default: 4,096 bytes.
    pub fn compress_from(mut self, bytes: usize) -> Self {
        self.settings.compress_from = bytes;
        self
    }

    /// The field names of send requests. Default: V2.
    pub fn send_form(mut self, form: SendForm) -> Self {
        self.settings.form = form;
        self
    }

    /// Whether to try again after an attempt that may have stored the message. Off, the
    /// producer makes no duplicates, and more sends fail as `MaybeStored`. Default: on.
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

    /// Whether to pass over brokers that fail or are slow, until a probe finds them well. Default: on.
    pub fn avoid_bad_brokers(mut self, on: bool) -> Self {
        self.settings.avoid_bad_brokers = on;
        self
    }

    /// The most [requests](Producer::request) that wait for a reply at once. Default: 10,000.
    pub fn max_requests(mut self, max_requests: usize) -> Self {
        self.settings.max_requests = max_requests;
        self
    }

    /// Picks each message's queue, as an index into the topic's list, and with it no failover.
    /// `None` leaves the choice to the order key or the rotation. It must not block.
    pub fn selector(
        mut self,
        select: impl Fn(&Message, &[Queue]) -> Option<usize> + Send + Sync + 'static,
    ) -> Self {
        self.settings.selector = Some(Box::new(select));
        self
    }

    /// Gets the topic, the old list and the new one before the first send on a changed queue
    /// list, which moves order keys. It must not block.
    pub fn on_queues_changed(
        mut self,
        watch: impl Fn(&str, &[Queue], &[Queue]) + Send + Sync + 'static,
    ) -> Self {
        self.settings.queue_watcher = Some(Box::new(watch));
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
