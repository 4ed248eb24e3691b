//! Notices that a broker has lost the end of a queue and used its offsets again.
//!
//! A broker that crashes, or a slave that takes over, may lack the newest messages. If senders fill
//! those offsets again before the next pull, that pull succeeds and skips their messages. So after
//! any break in the connection, the last message that was pulled is looked at once more.

use bytes::Bytes;
use rktmq_protocol::{Records, StoredMessage};

use crate::delivery::Truncation;

#[derive(Clone, Copy)]
struct Mark {
    offset: i64,
    commit_log_offset: i64,
    stored_at: i64,
}

#[derive(Clone, Copy, Default, PartialEq, Eq)]
enum Check {
    #[default]
    NotNeeded,
    Due,
    Sent,
}

#[derive(Default)]
pub(super) struct Continuity {
    last: Option<Mark>,
    check: Check,
}

impl Continuity {
    pub(super) fn pulled(&mut self, message: &StoredMessage) {
        let StoredMessage { queue_offset, commit_log_offset, store_timestamp, .. } = *message;
        self.last =
            Some(Mark { offset: queue_offset, commit_log_offset, stored_at: store_timestamp });
    }

    /// The broker may have restarted.
    pub(super) fn doubt(&mut self) {
        if self.last.is_some() {
            self.check = Check::Due;
        }
    }

    /// The offset to look at before pulling on, if any.
    pub(super) fn due(&self) -> Option<i64> {
        Some(self.last.filter(|_| self.check == Check::Due)?.offset)
    }

    pub(super) fn sent(&mut self) {
        self.check = Check::Sent;
    }

    pub(super) fn is_waiting(&self) -> bool {
        self.check == Check::Sent
    }

    pub(super) fn trust(&mut self) {
        self.check = Check::NotNeeded;
    }

    /// Whether the body of a pull's answer holds the last message.
    pub(super) fn is_in(&self, body: &[u8]) -> bool {
        let Some(last) = self.last else { return true };
        Records::new(Bytes::copy_from_slice(body)).flatten().any(|message| {
            (message.commit_log_offset, message.store_timestamp)
                == (last.commit_log_offset, last.stored_at)
        })
    }

    pub(super) fn truncation(&self, end: i64) -> Truncation {
        Truncation { end, last_stored_at: self.last.map(|last| last.stored_at) }
    }
}
