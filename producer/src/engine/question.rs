//! Asking a broker whether a topic needs keys, as a compaction topic does.
//!
//! The question is a message without keys that cannot be stored. A broker looks at the keys first,
//! so the reason for its refusal is the answer. Any sender may ask this, where reading the topic's
//! settings takes another permission and does not pass the proxy.

use rktmq_protocol::bytes::Bytes;
use rktmq_protocol::property::{INSTANCE_ID, SHARDING_KEY};
use rktmq_protocol::{Envelope, Frame, OrderKey, Properties, SendRequest, name};

use super::verdict::{FailedAttempt, Next, Verdict};

/// Every 5.x store refuses a single message with this property. It does so before it takes an offset
/// for the message, which 5.0 would not give back.
const BATCH_ONLY_PROPERTY: &str = "INNER_NUM";
/// No record has room for this many bytes of properties, so a broker without that rule refuses too.
pub(super) const BYTES: usize = 1 << 15;

/// The question for a batch that would travel in `envelope` with this order key.
pub(super) fn request(envelope: Envelope, order_key: Option<&OrderKey>) -> Frame {
    // The proxy passes on only what fits the topic's type.
    let order_key = order_key.filter(|_| envelope.fifo).map_or("", OrderKey::as_str);
    let mut properties = String::new();
    for (name, value) in [
        (BATCH_ONLY_PROPERTY, &*"0".repeat(BYTES)),
        (SHARDING_KEY, order_key),
        (INSTANCE_ID, envelope.namespace),
    ] {
        properties = Properties::new(&properties).with(name, value);
    }
    Frame::request(&SendRequest {
        form: envelope.form,
        producer_group: envelope.group.into(),
        topic: envelope.topic.into(),
        default_topic: name::AUTO_CREATE_TOPIC.into(),
        default_queues: SendRequest::AUTO_CREATE_QUEUES,
        queue_id: envelope.queue.id as i32,
        born_timestamp: envelope.now_ms,
        properties: Some(properties.into()),
        broker_name: Some((*envelope.queue.broker).into()),
        // A broker fails on a missing body before it looks at the keys.
        body: Bytes::from_static(b"?"),
        ..SendRequest::default()
    })
}

/// Turns the verdict on a question into one on its batch.
pub(super) fn answer(verdict: Verdict) -> Verdict {
    let Verdict::Failed(failure) = verdict else { return Verdict::NeedsNoKeys };
    let is_illegal = failure.next == Next::Split;
    if is_illegal && !failure.error.to_string().contains("Required message key is missing") {
        return Verdict::NeedsNoKeys;
    }
    Verdict::Failed(FailedAttempt { maybe_stored: false, ..failure })
}
