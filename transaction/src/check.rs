//! A broker's question about a half message.

use rktmq_producer::link::{Namespace, ServerRequest};
use rktmq_producer::protocol::DecodeError;
use rktmq_producer::protocol::header::CheckTransaction;
use rktmq_producer::{Address, StoredMessage};

#[derive(Clone, Debug)]
pub(crate) struct Check {
    /// The broker that asked, and must get the answer.
    pub(crate) broker: Address,
    /// The offsets and ids for the answer.
    pub(crate) header: CheckTransaction,
    /// The half message, under its real topic. Its body is still compressed.
    pub(crate) message: StoredMessage,
}

impl Check {
    /// A check gets no response, even from the proxy, which forgets its one-way flag. The answer
    /// is a request of its own.
    pub(crate) fn read(request: ServerRequest, namespace: &Namespace) -> Result<Self, DecodeError> {
        let message = StoredMessage::decode_all(&request.frame.body)?.pop();
        let mut message = message.ok_or_else(|| DecodeError::new("a check has no message"))?;
        namespace.strip_message(&mut message);
        Ok(Self { header: request.frame.parse()?, broker: request.from, message })
    }
}
