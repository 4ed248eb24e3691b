//! The messages that one pop took from one queue, each with its lease.

use std::sync::Arc;
use std::time::Duration;

use rktmq_protocol::pop::Handle;
use tokio::time::Instant;

use crate::batch::{Batch, Record};
use crate::outcome::Reason;
use crate::retry::Target;
use crate::status::QueueStatus;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Stage {
    /// It waits for a receiver, or for its key.
    Waiting,
    /// It waits until this time for its next attempt in place.
    Delayed(Instant),
    /// The application has had it since this time.
    Unsettled(Instant),
    /// It is to come back after this delay, as a failed attempt.
    Failed(Duration),
    /// It is to come back at once, as if it had not been popped.
    Released,
    /// Its copy is to be stored, and then is being stored.
    ToCopy(Target),
    Copying,
    /// Its ack is to be sent, and then is under way.
    Acked,
    Acking,
    Finished,
}

pub(super) struct Lease {
    pub(super) stage: Stage,
    pub(super) offset: i64,
    /// A hash of its queue and its order key.
    pub(super) key: u64,
    pub(super) holds_key: bool,
    /// How often the message has been delivered: by the brokers' count, and by this member.
    pub(super) attempts: u32,
    pub(super) first_delivery: Option<Instant>,
    /// The number of its verdict among the stock's.
    pub(super) verdict: u64,
    pub(super) reason: Reason,
    pub(super) expires_at: Instant,
    /// Its own, once it has been renewed.
    pub(super) handle: Option<Box<Handle>>,
    /// The earliest time for its next change. `None` while one is under way.
    pub(super) may_change_at: Option<Instant>,
    /// Its handler is to be cancelled.
    pub(super) is_recalled: bool,
    /// The lease has run out.
    pub(super) is_lost: bool,
}

impl Lease {
    pub(super) fn is_with(&self, attempt: u32) -> bool {
        matches!(self.stage, Stage::Unsettled(_)) && self.attempts == attempt
    }

    pub(super) fn is_unfinished(&self) -> bool {
        !matches!(self.stage, Stage::Acked | Stage::Acking | Stage::Finished)
    }

    pub(super) fn awaits_broker(&self) -> bool {
        matches!(
            self.stage,
            Stage::Failed(_) | Stage::ToCopy(_) | Stage::Copying | Stage::Acked | Stage::Acking
        )
    }
}

/// A broker knows a lease by its message and its millisecond. A change within the millisecond of the
/// last would be mistaken for that one, and the message could be lost.
pub(super) const CHANGE_GAP: Duration = Duration::from_millis(2);

/// When a lease ends here, if its request was sent at `sent_at`. That is early enough to cancel the
/// handler before a broker gives the message to another member.
pub(in crate::pop) fn expiry(sent_at: Instant, invisible_for: Duration) -> Instant {
    sent_at + invisible_for.saturating_sub(Duration::from_millis(500))
}

pub(in crate::pop) struct Lot {
    pub(in crate::pop) batch: Arc<Batch>,
    pub(super) handle: Handle,
    /// One for each of the batch's records.
    pub(super) leases: Vec<Lease>,
    /// How many of them the application has not acked.
    pub(super) unacked: usize,
    /// The index of the last message that has been delivered.
    pub(super) delivered_to: usize,
    /// When a message was last delivered, or else when they came.
    pub(super) last_delivery: Instant,
}

impl Lot {
    /// A record that is not wanted is only acked.
    pub(in crate::pop) fn new(
        batch: Batch,
        handle: Handle,
        are_wanted: &[bool],
        expires_at: Instant,
        now: Instant,
    ) -> Self {
        let of_queue = u64::from(handle.queue_id).wrapping_mul(0x9E37_79B9_7F4A_7C15);
        let lease = |(record, &is_wanted): (&Record, &bool)| Lease {
            stage: if is_wanted { Stage::Waiting } else { Stage::Acked },
            offset: record.message.queue_offset,
            key: record.key ^ of_queue,
            holds_key: false,
            attempts: record.earlier_attempts(),
            first_delivery: None,
            verdict: 0,
            reason: None,
            expires_at,
            handle: None,
            may_change_at: Some(now + CHANGE_GAP),
            is_recalled: false,
            is_lost: false,
        };
        let leases: Vec<Lease> = batch.records.iter().zip(are_wanted).map(lease).collect();
        let unacked = leases.iter().filter(|lease| lease.is_unfinished()).count();
        Self {
            batch: Arc::new(batch),
            handle,
            leases,
            unacked,
            delivered_to: 0,
            last_delivery: now,
        }
    }

    /// Whether a later message than this one has been delivered. A broker delivers an ordered lot
    /// again from its first message without an ack.
    pub(super) fn is_gap(&self, index: usize) -> bool {
        index < self.delivered_to
    }

    /// Adds its messages to the figures of its queue.
    pub(in crate::pop) fn count_into(&self, status: &mut QueueStatus, now: Instant) {
        status.buffered_bytes += self.batch.charge.as_ref().map_or(0, |charge| charge.bytes());
        for lease in self.leases.iter().filter(|lease| lease.is_unfinished()) {
            status.buffered += 1;
            let age = lease.first_delivery.map(|since| now - since);
            status.oldest_unfinished = status.oldest_unfinished.max(age);
            if let Stage::Unsettled(since) = lease.stage {
                status.unsettled += 1;
                status.oldest_unsettled = status.oldest_unsettled.max(Some(now - since));
            }
        }
    }

    /// When its oldest unfinished message was first delivered, and that message's id.
    pub(in crate::pop) fn oldest(&self) -> Option<(Instant, &str)> {
        let unfinished =
            self.leases.iter().zip(&self.batch.records).filter(|(it, _)| it.is_unfinished());
        unfinished
            .filter_map(|(lease, record)| Some((lease.first_delivery?, record.message.id())))
            .min()
    }
}
