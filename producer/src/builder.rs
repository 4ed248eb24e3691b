//! A producer's settings.

use std::fmt;
use std::time::Duration;

use rktmq_client::{Client, Error, Registration};
use rktmq_protocol::{Compression, InvalidInput, Message, Queue, SendForm, name};

use crate::admission::Room;
use crate::interceptor::Interceptors;
use crate::spent::Spent;
use crate::telemetry::Meters;
use crate::trace::Trace;
use crate::unread::Unreported;
use crate::{Interceptor, MAX_WAIT, Producer};

type Selector = Box<dyn Fn(&Message, &[Queue]) -> Option<usize> + Send + Sync>;
type QueueWatcher = Box<dyn Fn(&str, &[Queue], &[Queue]) + Send + Sync>;

/// What the handles and the producer's task share.
pub(crate) struct Setup {
    pub(crate) client: Client,
    pub(crate) group: String,
    pub(crate) options: Options,
    pub(crate) room: Room,
    pub(crate) meters: Meters,
    pub(crate) trace: Option<Trace>,
    pub(crate) unreported: Unreported,
    pub(crate) spent: Spent,
}

pub(crate) struct Options {
    pub(crate) timeout: Duration,
    pub(crate) attempt_timeout: Duration,
    pub(crate) batching: bool,
    pub(crate) compression: Option<Compression>,
    pub(crate) compress_from: usize,
    pub(crate) form: SendForm,
    pub(crate) retry_unknown: bool,
    pub(crate) resend_weak: bool,
    pub(crate) avoid_bad_brokers: bool,
    pub(crate) max_requests: usize,
    pub(crate) selector: Option<Selector>,
    pub(crate) queue_watcher: Option<QueueWatcher>,
    pub(crate) interceptors: Interceptors,
}

/// Settings for a [`Producer`], from [`Producer::builder`].
#[must_use]
pub struct ProducerBuilder {
    client: Client,
    group: String,
    options: Options,
    max_bytes: usize,
    max_messages: usize,
    trace_topic: Option<String>,
}

impl ProducerBuilder {
    pub(crate) fn new(client: &Client, group: String) -> Self {
        let options = Options {
            timeout: Duration::from_secs(10),
            attempt_timeout: Duration::from_secs(3),
            batching: true,
            compression: Some(Compression::Zlib),
            compress_from: 4096,
            form: SendForm::V2,
            retry_unknown: true,
            resend_weak: false,
            avoid_bad_brokers: true,
            max_requests: 10_000,
            selector: None,
            queue_watcher: None,
            interceptors: Interceptors::default(),
        };
        let (max_bytes, max_messages) = (32 << 20, 65_536);
        Self { client: client.clone(), group, options, max_bytes, max_messages, trace_topic: None }
    }

    /// The time from admission to the result, with lookup, dialling and all attempts. Default: 10 s.
    pub fn timeout(mut self, timeout: Duration) -> Self {
        self.options.timeout = timeout;
        self
    }

    /// When to give up on one broker if another can take the message; at most half the
    /// [`timeout`](Self::timeout). Default: 3 s.
    ///
    /// A sync-flush or sync-master broker may take 5 s to answer. A shorter limit then makes duplicates.
    pub fn attempt_timeout(mut self, timeout: Duration) -> Self {
        self.options.attempt_timeout = timeout;
        self
    }

    /// The most bytes of messages without a result; callers wait for room. Default: 32 MiB.
    pub fn max_bytes(self, max_bytes: usize) -> Self {
        Self { max_bytes, ..self }
    }

    /// The most messages without a result; callers wait for room. Default: 65,536.
    pub fn max_messages(self, max_messages: usize) -> Self {
        Self { max_messages, ..self }
    }

    /// Whether messages that wait for a broker may share a request. Default: on.
    pub fn batching(mut self, on: bool) -> Self {
        self.options.batching = on;
        self
    }

    /// The format for large bodies, where it makes them smaller; `None` for none. Default: zlib.
    pub fn compression(mut self, format: impl Into<Option<Compression>>) -> Self {
        self.options.compression = format.into();
        self
    }

    /// The smallest body to compress. Default: 4,096 bytes.
    pub fn compress_from(mut self, bytes: usize) -> Self {
        self.options.compress_from = bytes;
        self
    }

    /// The field names of send requests. Default: V2.
    pub fn send_form(mut self, form: SendForm) -> Self {
        self.options.form = form;
        self
    }

    /// Whether to try again after an attempt that may have stored the message. Off, the
    /// producer makes no duplicates, and more sends fail as `MaybeStored`. Default: on.
    pub fn retry_unknown(mut self, on: bool) -> Self {
        self.options.retry_unknown = on;
        self
    }

    /// Whether to send up to two more copies of a message that was stored with weaker
    /// [`Durability`](crate::Durability). Default: off.
    pub fn resend_weak(mut self, on: bool) -> Self {
        self.options.resend_weak = on;
        self
    }

    /// Whether to pass over brokers that fail or are slow, until a probe finds them well. Default: on.
    pub fn avoid_bad_brokers(mut self, on: bool) -> Self {
        self.options.avoid_bad_brokers = on;
        self
    }

    /// The most [requests](Producer::request) that wait for a reply at once. Default: 10,000.
    pub fn max_requests(mut self, max_requests: usize) -> Self {
        self.options.max_requests = max_requests;
        self
    }

    /// Picks each message's queue, as an index into the topic's list, and with it no failover.
    /// `None` leaves the choice to the order key or the rotation. It must not block.
    pub fn selector(
        mut self,
        select: impl Fn(&Message, &[Queue]) -> Option<usize> + Send + Sync + 'static,
    ) -> Self {
        self.options.selector = Some(Box::new(select));
        self
    }

    /// Gets the topic, the old list and the new one before the first send on a changed queue
    /// list, which moves order keys. It must not block.
    pub fn on_queues_changed(
        mut self,
        watch: impl Fn(&str, &[Queue], &[Queue]) + Send + Sync + 'static,
    ) -> Self {
        self.options.queue_watcher = Some(Box::new(watch));
        self
    }

    /// Adds an interceptor after any others.
    pub fn interceptor(mut self, interceptor: impl Interceptor) -> Self {
        self.options.interceptors.0.push(Box::new(interceptor));
        self
    }

    /// Writes RocketMQ trace records to `RMQ_SYS_TRACE_TOPIC`; brokers need `traceTopicEnable`.
    pub fn trace(self) -> Self {
        self.trace_to(name::TRACE_TOPIC)
    }

    /// Writes RocketMQ trace records to this topic.
    pub fn trace_to(self, topic: impl Into<String>) -> Self {
        Self { trace_topic: Some(topic.into()), ..self }
    }

    /// Joins the group and starts the producer.
    pub async fn build(self) -> Result<Producer, Error> {
        let registration = self.client.register_producer(&self.group)?;
        self.start(Some(registration))
    }

    /// Starts a producer for a group that the caller has registered and will unregister, as a
    /// transactional producer does.
    pub async fn build_unregistered(self) -> Result<Producer, Error> {
        name::check_group(&self.group)?;
        self.start(None)
    }

    pub(crate) fn start(self, registration: Option<Registration>) -> Result<Producer, Error> {
        let Self { client, group, mut options, max_bytes, max_messages, trace_topic } = self;
        for (field, time) in
            [("timeout", options.timeout), ("attempt timeout", options.attempt_timeout)]
        {
            if time.is_zero() || time > MAX_WAIT {
                return Err(InvalidInput::new(field, "it must be above 0 and at most a day").into());
            }
        }
        for (field, count) in [
            ("max bytes", max_bytes),
            ("max messages", max_messages),
            ("max requests", options.max_requests),
        ] {
            if !(1..=Room::MAX).contains(&count) {
                return Err(InvalidInput::new(field, format!("give 1 to {}", Room::MAX)).into());
            }
        }
        let meters = Meters::new(&group);
        let trace =
            trace_topic.map(|topic| Trace::start(&client, &group, topic, &meters)).transpose()?;
        options
            .interceptors
            .0
            .extend(trace.clone().map(|trace| Box::new(trace) as Box<dyn Interceptor>));
        let room = Room::new(max_bytes, max_messages);
        let (unreported, spent) = Default::default();
        let setup = Setup { client, group, options, room, meters, trace, unreported, spent };
        Ok(Producer::start(setup.into(), registration))
    }
}

impl fmt::Debug for ProducerBuilder {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("ProducerBuilder").field("group", &self.group).finish_non_exhaustive()
    }
}
