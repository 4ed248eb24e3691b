//! Request-reply: a message whose consumer answers through the broker.

use std::collections::BTreeSet;
use std::time::Duration;

use bytes::Bytes;
use rktmq_client::{Error, ErrorKind, Reply};
use rktmq_protocol::name::REPLY_TOPIC_SUFFIX;
use rktmq_protocol::property::{CLUSTER, CORRELATION_ID, MSG_TYPE, REPLY_TO_CLIENT, TTL};
use rktmq_protocol::{InvalidInput, Message, MessageId, Prepared, StoredMessage};
use tokio::sync::SemaphorePermit;
use tokio::time::{Instant, timeout_at};

use crate::{MAX_WAIT, Outcome, Producer, Receipt, SendError};

/// A request without a reply.
#[derive(Debug, thiserror::Error)]
pub enum RequestError {
    /// No broker has the request, so no consumer will act on it.
    #[error(transparent)]
    NotSent(#[from] SendError),
    /// A consumer may have acted on the request, or may yet.
    #[error("request {id} got no reply: {cause}")]
    NoReply {
        /// The request's id.
        id: MessageId,
        /// Why the wait ended.
        cause: Error,
    },
}

/// The reply to a received request, to be sent like any message.
pub fn reply_to(request: &StoredMessage, body: impl Into<Bytes>) -> Result<Message, InvalidInput> {
    let copied = |name: &str| {
        let missing = || {
            InvalidInput::new("request", format_args!("it has no {name}, so it expects no reply"))
        };
        request.properties().get(name).ok_or_else(missing)
    };
    let (id, client) = (copied(CORRELATION_ID)?, copied(REPLY_TO_CLIENT)?);
    let reply = Message::new(format!("{}{REPLY_TOPIC_SUFFIX}", copied(CLUSTER)?), body)
        .system_property(MSG_TYPE, "reply")
        .system_property(CORRELATION_ID, id)
        .system_property(REPLY_TO_CLIENT, client);
    Ok(copied(TTL).into_iter().fold(reply, |reply, ttl| reply.system_property(TTL, ttl)))
}

impl Producer {
    /// Sends a message and waits for a consumer's reply, for `timeout` in all.
    /// Dropping the future frees its place at once. The 5.x proxy carries no replies.
    pub async fn request(
        &self,
        message: Message,
        timeout: Duration,
    ) -> Result<Reply, RequestError> {
        let deadline = Instant::now() + timeout.min(MAX_WAIT);
        let correlation_id = self.new_id();
        let message = message
            .system_property(CORRELATION_ID, correlation_id.as_str())
            .system_property(REPLY_TO_CLIENT, self.client().id())
            .system_property(TTL, &timeout.min(MAX_WAIT).as_millis().to_string());
        let (mut record, delivery) = self.prepare_delivery(message, Vec::new())?;
        let ready = async {
            let place = self.open_reply_path(record.first.message().topic()).await?;
            let waiter = self.client().expect_reply(correlation_id.as_str())?;
            Ok((place, waiter))
        };
        let late =
            || Error::new(ErrorKind::Timeout, "the time ran out before the request could be sent");
        let (_place, waiter) =
            match timeout_at(deadline, ready).await.unwrap_or_else(|_| Err(late())) {
                Ok(ready) => ready,
                Err(cause) => return Err(self.refuse(*record, cause).into()),
            };
        record.timeout = record.timeout.min(deadline - Instant::now());
        let unsent = record.first.clone();
        timeout_at(deadline, self.admit(record))
            .await
            .map_err(|_| SendError::refused(late(), unsent))??;

        let id = delivery.id().clone();
        let not_sent = async {
            match delivery.await {
                Err(error) if error.outcome() == Outcome::NotStored => error,
                _ => std::future::pending().await,
            }
        };
        tokio::select! {
            biased;
            error = not_sent => Err(error.into()),
            reply = waiter.wait(deadline) => reply.map_err(|cause| RequestError::NoReply { id, cause }),
        }
    }

    /// Answers a received request with this body. Success means that the requester's client has
    /// it. For a reply with properties, see [`reply_to`].
    pub async fn reply(
        &self,
        request: &StoredMessage,
        body: impl Into<Bytes>,
    ) -> Result<Receipt, SendError> {
        let body: Bytes = body.into();
        let reply = reply_to(request, body.clone()).map_err(|cause| {
            SendError::refused(cause.into(), Prepared::new(Message::new("", body), self.new_id()))
        })?;
        self.send(reply).await
    }

    /// A reply may reach any broker of the cluster, so each must know this client first.
    async fn open_reply_path(&self, topic: &str) -> Result<SemaphorePermit<'_>, Error> {
        let client = self.client();
        let place = self.inner.requests.acquire().await;
        let route = client.route(topic).await?;
        // The proxy would take the request and lose the reply. It is known by what it refuses.
        let probe = || async {
            match client.cluster_info().await {
                Err(error) if error.kind() == ErrorKind::Unsupported => {
                    Err(error.context("cannot wait for a reply"))
                }
                _ => Ok(()),
            }
        };
        self.inner.carries_replies.get_or_try_init(probe).await?;
        let clusters: BTreeSet<&String> =
            route.data().brokers.iter().map(|broker| &broker.cluster).collect();
        for cluster in clusters {
            client.introduce(&format!("{cluster}{REPLY_TOPIC_SUFFIX}")).await?;
        }
        place.map_err(|error| Error::new(ErrorKind::Closed, error))
    }
}
