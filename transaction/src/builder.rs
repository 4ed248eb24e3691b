//! A transactional producer's settings.

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use rktmq_producer::link::{GroupEvent, Namespace, Role};
use rktmq_producer::{Client, Error, ErrorKind, InvalidInput, Producer, ProducerBuilder};

use crate::TransactionProducer;
use crate::checks::{Checker, Checks, Limits};
use crate::end::DecisionSender;

/// Settings for a transactional producer. `C` is what answers the brokers' *checks*, which are
/// their questions about undecided transactions.
#[must_use]
pub struct TransactionProducerBuilder<C = Checker> {
    pub(crate) client: Client,
    pub(crate) group: String,
    pub(crate) topics: Vec<String>,
    pub(crate) checker: C,
    producer: ProducerBuilder,
    pub(crate) limits: Limits,
}

impl<C> TransactionProducerBuilder<C> {
    pub(crate) fn new(client: &Client, group: String, checker: C) -> Self {
        let limits = Limits {
            concurrency: 8,
            backlog: 2000,
            timeout: Duration::from_secs(10),
            keeps_bodies: true,
        };
        let producer = Producer::builder(client, &group);
        Self { client: client.clone(), group, topics: Vec::new(), checker, producer, limits }
    }

    /// Adds topics that the group sends to. Name them all: after a restart, the brokers of any
    /// other topic cannot ask this producer about a transaction until it has sent to that topic.
    pub fn topics(mut self, topics: impl IntoIterator<Item: Into<String>>) -> Self {
        self.topics.extend(topics.into_iter().map(Into::into));
        self
    }

    /// Changes how half messages are sent, as in `.producer(|plain| plain.trace())`.
    pub fn producer(self, change: impl FnOnce(ProducerBuilder) -> ProducerBuilder) -> Self {
        Self { producer: change(self.producer), ..self }
    }

    /// The most checks that are answered at once. Default: 8.
    pub fn check_concurrency(mut self, checks: usize) -> Self {
        self.limits.concurrency = checks;
        self
    }

    /// The most checks that may wait to be answered. Further checks are dropped, and brokers repeat
    /// them. Default: 2,000, or 250,000 with a transaction log.
    pub fn check_backlog(mut self, checks: usize) -> Self {
        self.limits.backlog = checks;
        self
    }

    /// How long the checker may take before the answer is "unknown". It also limits each statement
    /// that a transaction log runs on its own pool. Default: 10 s.
    pub fn check_timeout(mut self, timeout: Duration) -> Self {
        self.limits.timeout = timeout;
        self
    }

    pub(crate) fn check_limits(&self) -> Result<(), Error> {
        let limits = self.limits;
        for (field, count) in
            [("check concurrency", limits.concurrency), ("check backlog", limits.backlog)]
        {
            if !(1..=1 << 20).contains(&count) {
                return Err(InvalidInput::new(field, "give 1 to 1,048,576").into());
            }
        }
        if limits.timeout.is_zero() {
            return Err(InvalidInput::new("check timeout", "it must be above 0").into());
        }
        Ok(())
    }

    pub(crate) async fn start(self, checker: Checker) -> Result<TransactionProducer, Error> {
        let Self { client, group, topics, producer, limits, .. } = self;
        let sender = Arc::new(DecisionSender { producer: producer.build_unregistered().await? });
        let checks = Checks::start(checker, sender.clone(), limits);
        let (link, on_check) = (client.link(), checks.intake());
        let namespace = Namespace::new(&link.namespace().v1);
        let role = Role::TransactionProducer(link.namespace().group(&group)?);
        let registration = link.join(role, move |event| {
            if let GroupEvent::Check(mut check) = event {
                namespace.strip_message(&mut check.message);
                on_check(*check);
            }
        })?;
        let producer = TransactionProducer::start(sender, checks, registration);
        for topic in &topics {
            match producer.announce(topic, true).await {
                Ok(()) => {}
                // The client keeps trying.
                Err(error) if is_outage(&error) => {
                    tracing::warn!(topic, %error, "cannot join the group on the topic's brokers yet");
                }
                Err(error) => {
                    producer.close().await;
                    return Err(error);
                }
            }
        }
        Ok(producer)
    }
}

impl TransactionProducerBuilder {
    /// Joins the group on the brokers of all its [topics](Self::topics), and starts the producer.
    /// If those brokers cannot be reached, the producer starts all the same, and joins later.
    pub async fn build(self) -> Result<TransactionProducer, Error> {
        self.check_limits()?;
        let checker = self.checker.clone();
        self.start(checker).await
    }
}

impl<C> fmt::Debug for TransactionProducerBuilder<C> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("TransactionProducerBuilder")
            .field("group", &self.group)
            .field("topics", &self.topics)
            .finish_non_exhaustive()
    }
}

/// Whether the cluster is down or overloaded, as opposed to refusing something.
pub(crate) fn is_outage(error: &Error) -> bool {
    use ErrorKind::{BrokerUnreachable, Busy, ConnectionLost, NameServerUnreachable};
    use ErrorKind::{NoMaster, Timeout, TopicReadOnly};
    matches!(
        error.kind(),
        NameServerUnreachable
            | BrokerUnreachable
            | ConnectionLost
            | Timeout
            | Busy
            | NoMaster
            | TopicReadOnly
    )
}
