//! The responder's side of request-reply.

use bytes::Bytes;

use crate::name::REPLY_TOPIC_SUFFIX;
use crate::property::{CLUSTER, CORRELATION_ID, MSG_TYPE, REPLY_TO_CLIENT, TTL};
use crate::{InvalidInput, Message, StoredMessage};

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
    Ok(match copied(TTL) {
        Ok(ttl) => reply.system_property(TTL, ttl),
        Err(_) => reply,
    })
}
