//! Request-reply: a message whose consumer answers through the broker.

use std::collections::BTreeSet;
use std::fmt;
use std::time::Duration;

use rktmq_client::{Client, Error, ErrorKind, Reply};
use rktmq_protocol::name::REPLY_TOPIC_SUFFIX;
use rktmq_protocol::property::{CORRELATION_ID, REPLY_TO_CLIENT, TTL};
use rktmq_protocol::{Message, MessageId};
use tokio::sync::{Semaphore, SemaphorePermit};
use tokio::time::{Instant, timeout_at};

use crate::error::{Outcome, SendError};
use crate::pipeline::Pipeline;
use crate::record::Call;

/// How long before its deadline a request's last attempt may start.
const LAST_START: Duration = Duration::from_millis(50);

/// Why a request got no reply.
#[derive(Debug)]
#[non_exhaustive]
pub enum RequestError {
    /// No broker has the request, so no consumer will act on it.
    NotSent(SendError),
    /// A consumer may have acted on the request, or may still do so.
    NoReply {
        /// The request's id.
        id: MessageId,
        /// Why the wait ended.
        cause: Error,
    },
}

impl From<SendError> for RequestError {
    fn from(error: SendError) -> Self {
        Self::NotSent(error)
    }
}

impl fmt::Display for RequestError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::NotSent(error) => error.fmt(f),
            Self::NoReply { id, cause } => write!(f, "request {id} got no reply: {cause}"),
        }
    }
}

impl std::error::Error for RequestError {
    fn source(&self) -> Option<&(dyn std::error::Error + 'static)> {
        match self {
            Self::NotSent(error) => error.source(),
            Self::NoReply { cause, .. } => cause.source(),
        }
    }
}

/// A producer's requests that wait for replies.
pub(crate) struct Requests {
    places: Semaphore,
}

impl Requests {
    pub(crate) fn new(max_requests: usize) -> Self {
        Self { places: Semaphore::new(max_requests) }
    }

    pub(crate) async fn send(
        &self,
        pipeline: &Pipeline,
        message: Message,
        timeout: Duration,
    ) -> Result<Reply, RequestError> {
        let (client, deadline) = (&pipeline.shared.client, Instant::now() + timeout);
        let (replies, correlation_id) = (client.link().replies(), pipeline.new_id());
        let message = message
            .system_property(CORRELATION_ID, correlation_id.as_str())
            .system_property(REPLY_TO_CLIENT, &replies.client_id())
            .system_property(TTL, &timeout.as_millis().to_string());
        let mut submission = pipeline.prepare(message, Vec::new(), Call::Awaited)?;
        let ready =
            timeout_at(deadline, self.open_reply_path(client, submission.message().topic()));
        let late = |_| Error::new(ErrorKind::Timeout, "the time ran out before it could be sent");
        let _place = match ready.await.map_err(late).flatten() {
            Ok(place) => place,
            Err(cause) => return Err(pipeline.refuse(submission, cause).into()),
        };
        // A request that is still waiting near the end fails in time to be reported as not sent.
        submission.start_by = Some(deadline - LAST_START.min(timeout / 20));

        let (id, waiter) = (submission.first.id().clone(), replies.expect(correlation_id.as_str()));
        let not_sent = async {
            match pipeline.send(submission).await {
                Err(error) if error.outcome() == Outcome::NotStored => error,
                _ => std::future::pending().await,
            }
        };
        let reply = tokio::select! {
            biased;
            error = not_sent => return Err(error.into()),
            reply = timeout_at(deadline, waiter.wait()) => reply,
        };
        let text = "no reply came in time; check that a consumer of the topic answers";
        let reply = reply.unwrap_or_else(|_| Err(Error::new(ErrorKind::Timeout, text)));
        reply.map_err(|cause| RequestError::NoReply { id, cause })
    }

    /// A reply may reach any broker of the cluster, so each must know this client first.
    async fn open_reply_path(
        &self,
        client: &Client,
        topic: &str,
    ) -> Result<SemaphorePermit<'_>, Error> {
        let place = self.places.acquire().await;
        let route = client.route(topic).await?;
        // The proxy would take the request and lose the reply.
        if !client.link().capabilities().await?.carries_replies() {
            let text = "the 5.x proxy carries no replies; connect to the name servers";
            return Err(Error::new(ErrorKind::Unsupported, text));
        }
        let clusters: BTreeSet<&String> =
            route.data().brokers.iter().map(|broker| &broker.cluster).collect();
        for cluster in clusters {
            let reply_route = client.route(&format!("{cluster}{REPLY_TOPIC_SUFFIX}")).await?;
            client.link().replies().announce(reply_route.masters()).await?;
        }
        place.map_err(|error| Error::new(ErrorKind::Closed, error))
    }
}
