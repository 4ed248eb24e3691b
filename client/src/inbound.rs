//! What brokers send unasked: transaction checks and replies.

use std::collections::BTreeMap;
use std::sync::{Mutex, Weak};

use bytes::Bytes;
use rktmq_protocol::header::{CheckTransaction, PushReply};
use rktmq_protocol::property::{CORRELATION_ID, PGROUP};
use rktmq_protocol::{DecodeError, Frame, InvalidInput, Properties};
use rktmq_protocol::{RequestCode, ResponseCode, StoredMessage};
use rktmq_remoting::{Address, Handler};
use tokio::sync::oneshot;
use tokio::time::{Instant, timeout_at};

use crate::client::Shared;
use crate::read::decompress;
use crate::{Client, Error, ErrorKind, lock};

/// A broker's question about a half message.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Check {
    /// The broker that asked, and must get the answer.
    pub broker: Address,
    /// The offsets and ids for the answer.
    pub header: CheckTransaction,
    /// The half message, under its real topic. Its body is still compressed.
    pub message: StoredMessage,
}

/// The answer to a request message.
#[derive(Clone, Debug)]
pub struct Reply {
    body: Bytes,
    properties: String,
}

impl Reply {
    /// The body, decompressed.
    pub fn body(&self) -> &Bytes {
        &self.body
    }

    /// The properties that the responder and the broker set.
    pub fn properties(&self) -> Properties<'_> {
        Properties::new(&self.properties)
    }
}

type Pushed = (Address, PushReply, Bytes);

#[derive(Default)]
pub(crate) struct Waiters(Mutex<BTreeMap<String, oneshot::Sender<Pushed>>>);

impl Waiters {
    pub(crate) fn clear(&self) {
        lock(&self.0).clear();
    }
}

/// A place for one reply. Dropping it frees the place.
#[derive(Debug)]
pub struct ReplyWaiter {
    client: Client,
    correlation_id: String,
    reply: oneshot::Receiver<Pushed>,
}

impl Client {
    /// Starts to wait for the reply with this correlation id. Do so before sending the request:
    /// the reply can overtake its acknowledgement.
    pub fn expect_reply(&self, correlation_id: &str) -> Result<ReplyWaiter, Error> {
        self.shared.check_open()?;
        let was_lost = {
            let mut tables = lock(&self.shared.tables);
            tables.wants_replies = true;
            std::mem::take(&mut tables.lost_replies)
        };
        if was_lost {
            self.shared.restore_replies();
        }
        let mut waiters = lock(&self.shared.waiters.0);
        if waiters.contains_key(correlation_id) {
            return Err(InvalidInput::new("correlation id", "it is in use").into());
        }
        let (sender, reply) = oneshot::channel();
        waiters.insert(correlation_id.into(), sender);
        Ok(ReplyWaiter { client: self.clone(), correlation_id: correlation_id.into(), reply })
    }
}

impl ReplyWaiter {
    /// Waits for the reply until `deadline`.
    pub async fn wait(mut self, deadline: Instant) -> Result<Reply, Error> {
        let shared = &self.client.shared;
        let Ok(pushed) = timeout_at(deadline, &mut self.reply).await else {
            // A broker may notice the end of an old connection only after a new one has joined,
            // and then forgets the client. The next heartbeat mends that.
            lock(&shared.tables).reply_doubts += 1;
            let text = "no reply came in time; check that a consumer of the topic answers";
            return Err(Error::new(ErrorKind::Timeout, text));
        };
        let (broker, mut header, body) =
            pushed.map_err(|_| Error::new(ErrorKind::Closed, "the client is closed"))?;
        shared.settings.namespace.strip_properties(&mut header.properties);
        let body = decompress(header.sys_flag, body).await;
        Ok(Reply {
            body: body.map_err(|error| Error::broken(&broker, error))?,
            properties: header.properties,
        })
    }
}

impl Drop for ReplyWaiter {
    fn drop(&mut self) {
        lock(&self.client.shared.waiters.0).remove(&self.correlation_id);
    }
}

/// Weak, since the client owns the pool that holds this.
pub(crate) struct Inbound(pub(crate) Weak<Shared>);

impl Handler for Inbound {
    fn greeting(&self, to: &Address) -> Option<Frame> {
        let shared = self.0.upgrade()?;
        let is_master = *shared.routes.brokers().get(to)?;
        let concerned = lock(&shared.tables).concerns(is_master);
        shared.heartbeat_frame().filter(|_| concerned).map(|frame| shared.finish(frame))
    }

    fn ended(&self, with: &Address) {
        // A connection that is yet to be made will join after this one has left.
        let Some(shared) = self.0.upgrade().filter(|shared| shared.pool.is_open(with)) else {
            return;
        };
        let wants_replies = {
            let mut tables = lock(&shared.tables);
            tables.lost_replies = !tables.wants_replies;
            tables.wants_replies
        };
        if wants_replies {
            shared.restore_replies();
        }
    }

    fn request(&self, from: &Address, request: Frame) -> Option<Frame> {
        let shared = self.0.upgrade()?;
        let handled = match request.request_code() {
            // Answered by a request of its own. The proxy only forgets the one-way flag.
            RequestCode::CHECK_TRANSACTION_STATE => {
                on_check(&shared, from, &request).map(|()| None)
            }
            RequestCode::PUSH_REPLY_MESSAGE_TO_CLIENT => {
                on_reply(&shared, from, &request).map(|()| Some(ResponseCode::SUCCESS))
            }
            _ => Ok(Some(ResponseCode::REQUEST_CODE_NOT_SUPPORTED)),
        };
        let code = handled.unwrap_or_else(|error| {
            tracing::warn!(%from, %error, code = request.code, "cannot read a broker's request");
            Some(ResponseCode::SYSTEM_ERROR)
        });
        code.filter(|_| !request.is_oneway()).map(|code| request.response(code, &()))
    }
}

fn on_check(shared: &Shared, broker: &Address, request: &Frame) -> Result<(), DecodeError> {
    let mut header: CheckTransaction = request.parse()?;
    let message = StoredMessage::decode_all(&request.body)?.pop();
    let mut message = message.ok_or_else(|| DecodeError::new("a check has no message"))?;
    shared.settings.namespace.strip(&mut message);
    header.topic = Some(message.topic.to_string());
    let checker =
        message.properties().get(PGROUP).and_then(|group| lock(&shared.tables).checker(group));
    match checker {
        Some(checker) => checker(Check { broker: broker.clone(), header, message }),
        // Silence means "unknown", and the broker asks again.
        None => tracing::warn!(%broker, id = message.id(), "a check for a group without a checker"),
    }
    Ok(())
}

/// A reply that nobody waits for any more is dropped.
fn on_reply(shared: &Shared, broker: &Address, request: &Frame) -> Result<(), DecodeError> {
    let header: PushReply = request.parse()?;
    let id = Properties::new(&header.properties).get(CORRELATION_ID).unwrap_or_default();
    let waiter = lock(&shared.waiters.0).remove(id);
    if let Some(waiter) = waiter {
        let _ = waiter.send((broker.clone(), header, request.body.clone()));
    }
    Ok(())
}
