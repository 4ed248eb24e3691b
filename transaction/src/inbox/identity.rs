//! Which deliveries are the same message.

use std::collections::BTreeSet;

use rktmq_producer::protocol::name;
use rktmq_producer::protocol::property::{ORIGIN_MESSAGE_ID, PGROUP, RETRY_TOPIC};
use rktmq_producer::{InvalidInput, StoredMessage};

use crate::sql::{digest, hex};

/// An offset id is a broker's address, and then this many digits of the place in its log.
const OFFSET_DIGITS: usize = 16;

/// The rows that a delivery claims.
///
/// Most need only `content`. But brokers up to 5.3 give each member of a Java batch the batch's id
/// too, and keep only that one in the retry that a Java consumer asks for. Such a retry has other
/// content than its first copy, and the same as the retry of an equal member of its batch.
pub(super) struct Identity {
    content: String,
    /// Where the first copy lies in its broker's log, for a retry and for a member of such a batch.
    origin: Option<String>,
    /// For a retry, its content, its broker and the time of its send. The members of a batch share
    /// those, and the copies of a message that was sent twice do not.
    birth: Option<String>,
}

impl Identity {
    pub(super) fn of(group: &str, message: &StoredMessage) -> Result<Self, InvalidInput> {
        if message.is_compressed() {
            return Err(InvalidInput::new(
                "message",
                "its body is still compressed; decompress it",
            ));
        }
        let content = Self::content(group, message);
        let properties = message.properties();
        let first_copy =
            properties.get(ORIGIN_MESSAGE_ID).filter(|_| properties.get(RETRY_TOPIC).is_some());
        let has_two_ids = properties.id().is_some_and(|id| id != message.id());
        let offset_id = has_two_ids.then(|| message.offset_id().to_string());
        // The last id and the body are parts, since the members of a batch that is stored whole share
        // a place, and a broker that loses its tail uses places again.
        let last_id = properties.id().unwrap_or_default();
        let origin = |place: &str| {
            hex(&digest(&[group.as_bytes(), place.as_bytes(), last_id.as_bytes(), &message.body]))
        };
        let birth = |place: &str| {
            let broker = &place.as_bytes()[..place.len().saturating_sub(OFFSET_DIGITS)];
            hex(&digest(&[content.as_bytes(), broker, &message.born_timestamp.to_be_bytes()]))
        };
        // Two commits of one half message have one birth, and no batch has half messages.
        let may_be_member = properties.get(PGROUP).is_none();
        Ok(Self {
            origin: first_copy.or(offset_id.as_deref()).map(origin),
            birth: first_copy.filter(|_| may_be_member).map(birth),
            content,
        })
    }

    /// What all copies of a message share, and no other message has.
    ///
    /// The id alone is not enough, since the members of some clients' batches share one. Other
    /// properties are left out, since brokers and interceptors change them from copy to copy.
    pub(super) fn content(group: &str, message: &StoredMessage) -> String {
        let properties = message.properties();
        let is_retry =
            [name::RETRY_PREFIX, name::DLQ_PREFIX].iter().any(|p| message.topic.starts_with(p));
        let topic = match properties.get(RETRY_TOPIC) {
            Some(first_topic) if is_retry => first_topic,
            _ => &message.topic,
        };
        let keys: String = properties.keys().collect::<Vec<&str>>().join(" ");
        hex(&digest(&[
            group.as_bytes(),
            topic.as_bytes(),
            message.id().as_bytes(),
            properties.tag().unwrap_or("").as_bytes(),
            keys.as_bytes(),
            &message.body,
        ]))
    }

    pub(super) fn rows(&self) -> impl Iterator<Item = &str> {
        [Some(&self.content), self.origin.as_ref(), self.birth.as_ref()]
            .into_iter()
            .flatten()
            .map(String::as_str)
    }

    /// Takes its rows out of those that were new.
    pub(super) fn is_new(&self, new_rows: &mut BTreeSet<String>) -> bool {
        let has_new_content = new_rows.remove(&self.content);
        let has_new_origin = self.origin.as_ref().is_none_or(|origin| new_rows.remove(origin));
        let has_a_twin = self.birth.as_ref().is_some_and(|birth| !new_rows.remove(birth));
        has_new_origin && (has_new_content || has_a_twin)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn copy(topic: &str, body: &str, log_offset: i64, properties: &[(&str, &str)]) -> String {
        let mut message = StoredMessage::new(topic.to_owned(), body.to_owned());
        message.commit_log_offset = log_offset;
        let wire: String = properties.iter().map(|(n, v)| format!("{n}\u{1}{v}\u{2}")).collect();
        message.wire_properties = wire.into();
        Identity::content("shipping", &message)
    }

    #[test]
    fn resends_retries_and_dead_letters_are_the_same_message() {
        let first = copy("orders", "paid", 0, &[("UNIQ_KEY", "A"), ("traceparent", "1")]);
        assert_eq!(first, copy("orders", "paid", 90, &[("traceparent", "2"), ("UNIQ_KEY", "A")]));
        let sent_back = [("UNIQ_KEY", "A"), ("RETRY_TOPIC", "orders"), ("ORIGIN_MESSAGE_ID", "X")];
        for topic in ["orders", "%RETRY%shipping", "%DLQ%shipping"] {
            assert_eq!(first, copy(topic, "paid", 180, &sent_back));
        }
    }

    #[test]
    fn members_of_a_batch_without_ids_differ_and_keep_their_identity_in_a_retry() {
        let first = copy("orders", "paid", 0, &[]);
        assert_ne!(first, copy("orders", "paid", 90, &[]));
        let origin = StoredMessage::new("orders", "paid").offset_id().to_string();
        let sent_back = [("RETRY_TOPIC", "orders"), ("ORIGIN_MESSAGE_ID", &origin)];
        assert_eq!(first, copy("%RETRY%shipping", "paid", 180, &sent_back));
    }

    #[test]
    fn messages_that_share_an_id_differ_by_anything_else() {
        let shared = ("UNIQ_KEY", "BATCH");
        let all = [
            copy("orders", "paid", 0, &[shared]),
            copy("orders", "shipped", 0, &[shared]),
            copy("refunds", "paid", 0, &[shared]),
            copy("orders", "paid", 0, &[shared, ("TAGS", "a")]),
            copy("orders", "paid", 0, &[shared, ("KEYS", "a")]),
            copy("orders", "paid", 0, &[("UNIQ_KEY", "MEMBER-1"), shared]),
            copy("orders", "paid", 0, &[("UNIQ_KEY", "MEMBER-2"), shared]),
        ];
        assert_eq!(std::collections::HashSet::from(all.clone()).len(), all.len());
    }
}
