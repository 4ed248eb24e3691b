//! Replies to request messages, which a broker pushes to the client that waits for them.

use std::collections::HashMap;
use std::sync::{Arc, Mutex};

use bytes::Bytes;
use rktmq_protocol::header::PushReply;
use rktmq_protocol::property::CORRELATION_ID;
use rktmq_protocol::{Compression, DecodeError, Frame, Properties, sys_flag};
use rktmq_remoting::Address;
use tokio::sync::{OnceCell, oneshot};

use crate::error::Error;
use crate::link::membership::{GroupEvent, Membership, Registration, Role, reply_id};
use crate::link::requester::closed;
use crate::link::settings::Settings;
use crate::lock;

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

struct Pushed {
    broker: Address,
    header: PushReply,
    body: Bytes,
}

/// By correlation id.
type Waiters = Arc<Mutex<HashMap<String, oneshot::Sender<Pushed>>>>;

/// The client's side of request-reply.
pub struct Replies {
    settings: Arc<Settings>,
    membership: Membership,
    /// Made when the first request is, and kept from then on.
    registration: OnceCell<Registration>,
    waiters: Waiters,
}

impl Replies {
    pub(crate) fn new(settings: Arc<Settings>, membership: Membership) -> Self {
        Self { settings, membership, registration: OnceCell::new(), waiters: Waiters::default() }
    }

    /// What a request message must name as the client to reply to.
    pub fn client_id(&self) -> String {
        reply_id(&self.settings.id)
    }

    /// Waits until these brokers can push replies to this client.
    pub async fn announce(&self, brokers: impl IntoIterator<Item = &Address>) -> Result<(), Error> {
        let join = async || {
            let waiters = self.waiters.clone();
            self.membership.join(Role::Replies, move |event| {
                let GroupEvent::Reply(broker, header, body) = event else { return };
                let id = Properties::new(&header.properties).get(CORRELATION_ID);
                // A reply that nobody waits for any more is dropped.
                if let Some(waiter) = lock(&waiters).remove(id.unwrap_or_default()) {
                    let _ = waiter.send(Pushed { broker, header: *header, body });
                }
            })
        };
        self.registration.get_or_try_init(join).await?.announce(brokers).await
    }

    /// Starts to wait for the reply with this fresh correlation id. Do so before sending the
    /// request, because the reply can overtake its acknowledgement.
    pub fn expect(&self, correlation_id: &str) -> ReplyWaiter<'_> {
        let (sender, reply) = oneshot::channel();
        lock(&self.waiters).insert(correlation_id.into(), sender);
        ReplyWaiter { replies: self, correlation_id: correlation_id.into(), reply }
    }

    pub(crate) fn close(&self) {
        lock(&self.waiters).clear();
    }
}

/// A place for one reply. Dropping it frees the place.
pub struct ReplyWaiter<'a> {
    replies: &'a Replies,
    correlation_id: String,
    reply: oneshot::Receiver<Pushed>,
}

impl ReplyWaiter<'_> {
    /// Waits for the reply, without a limit.
    pub async fn wait(mut self) -> Result<Reply, Error> {
        let Pushed { broker, header, body } = (&mut self.reply).await.map_err(|_| closed())?;
        let body = decompress(header.sys_flag, body).await;
        Ok(Reply {
            body: body.map_err(|error| Error::broken(&broker, error))?,
            properties: self.replies.settings.namespace.strip_properties(&header.properties),
        })
    }
}

impl Drop for ReplyWaiter<'_> {
    fn drop(&mut self) {
        lock(&self.replies.waiters).remove(&self.correlation_id);
    }
}

/// Decompresses one body off the runtime's threads, since a small one may grow to megabytes.
pub async fn decompress(sys_flag: i32, body: Bytes) -> Result<Bytes, DecodeError> {
    if sys_flag & sys_flag::COMPRESSED == 0 {
        return Ok(body);
    }
    let decompress = move || Compression::decompress(sys_flag, &body, Frame::MAX_BYTES);
    tokio::task::spawn_blocking(decompress).await.map_err(DecodeError::new)?
}
