//! A broker's settings that decide which sends it refuses. Most treat a batch differently from a
//! single message, and differently from release to release.

use std::collections::BTreeSet;

use rktmq_protocol::{Frame, Message, RequestCode, ResponseCode, StoredMessage, Version};

use super::refusal::Refusal;

const V4_8_0: Version = Version(373);
const V4_9_4: Version = Version(401);
const V5_1_0: Version = Version(433);
const V5_3_0: Version = Version(473);
/// How much larger a stored record is than a batch's member, without its topic.
const RECORD_OVERHEAD: usize = 69;

pub(crate) struct SendRules {
    pub(crate) max_message_size: usize,
    pub(crate) dledger: bool,
    /// How many members of the next larger batch are stored before it stops being the leader.
    pub(crate) deposed_after: Option<usize>,
    pub(crate) compacted: BTreeSet<String>,
    /// Static topics whose logical offsets are not yet known.
    pub(crate) remapping: BTreeSet<String>,
    /// Pairs of an access key and a topic that it may not publish to.
    pub(crate) denied: BTreeSet<(String, String)>,
}

impl Default for SendRules {
    fn default() -> Self {
        Self {
            max_message_size: Message::MAX_BODY_BYTES,
            dledger: false,
            deposed_after: None,
            compacted: BTreeSet::new(),
            remapping: BTreeSet::new(),
            denied: BTreeSet::new(),
        }
    }
}

impl SendRules {
    /// ACL looks at the request's code, while the store looks at its batch field.
    pub(crate) fn authorize(
        &self,
        version: Version,
        request: &Frame,
        topic: &str,
    ) -> Result<(), Refusal> {
        let key = request.fields.get("AccessKey").unwrap_or("");
        let is_unchecked =
            request.request_code() == RequestCode::SEND_BATCH_MESSAGE && version < V5_1_0;
        if is_unchecked || !self.denied.iter().any(|denied| denied.0 == key && denied.1 == topic) {
            Ok(())
        } else if version >= Version::V5_3_3 {
            let remark = format!(
                "User:{key} has no permission to access Topic:{topic} from 127.0.0.1, \
                 no matched policies."
            );
            Err(Refusal(ResponseCode::NO_PERMISSION, remark))
        } else {
            Err(Refusal::system(format!(
                "org.apache.rocketmq.acl.common.AclException: No default permission for \
                 topic:{topic}"
            )))
        }
    }

    /// A batch's members are not checked for keys.
    pub(crate) fn check_keys(
        &self,
        version: Version,
        message: &StoredMessage,
    ) -> Result<(), Refusal> {
        let needs_key = version >= V5_1_0 && self.compacted.contains(&*message.topic);
        if needs_key && message.properties().keys().all(|key| key.trim().is_empty()) {
            let remark = "Required message key is missing";
            return Err(Refusal::new(ResponseCode::MESSAGE_ILLEGAL, remark));
        }
        Ok(())
    }

    pub(crate) fn check_batch(
        &self,
        version: Version,
        bytes: usize,
        members: usize,
    ) -> Result<(), Refusal> {
        let is_too_large = bytes > self.max_message_size;
        if self.dledger && version < V4_8_0 || is_too_large && version < Version::V5_0_0 {
            return Err(self.illegal());
        }
        // Before 4.9.4 a second check counts the records as they would be stored.
        let are_records_too_large =
            version < V4_9_4 && bytes + members * RECORD_OVERHEAD > self.max_message_size;
        if is_too_large && !self.dledger {
            Err(Refusal::system("java.lang.RuntimeException: message body size exceeded"))
        } else if is_too_large || are_records_too_large {
            Err(Refusal::system("java.lang.RuntimeException: message size exceeded"))
        } else {
            Ok(())
        }
    }

    pub(crate) fn illegal(&self) -> Refusal {
        let remark = format!(
            "the message is illegal, maybe msg body or properties length not matched. \
             msg body length limit {}B, msg properties length limit 32KB.",
            self.max_message_size
        );
        Refusal(ResponseCode::MESSAGE_ILLEGAL, remark)
    }

    /// Called before each member of a batch is appended, with the number already in the log.
    pub(crate) fn check_leader(&mut self, version: Version, stored: usize) -> Result<(), Refusal> {
        if self.deposed_after.take_if(|after| *after == stored).is_none() {
            return Ok(());
        }
        let code =
            if version >= V5_3_0 { ResponseCode::SYSTEM_BUSY } else { ResponseCode::SYSTEM_ERROR };
        Err(Refusal::new(code, "[PC_SYNCHRONIZED]broker busy, start flow control for a while"))
    }
}
