//! One queue's messages, from one start offset until the queue is reset, lost or given up.

use std::sync::{Arc, Mutex, MutexGuard};
use std::time::Duration;

use rktmq_client::Error;
use rktmq_protocol::consumer::TopicQueue;
use tokio::sync::{Notify, mpsc, oneshot};
use tokio::time::Instant;

use super::backlog::{Backlog, Rules};
use crate::budget::Account;
use crate::event::ResetCause;
use crate::lock;
use crate::status::QueueStatus;

/// What others can ask of the owner of a queue.
pub(crate) enum Command {
    /// Drain the queue and give it up, because it is another member's now.
    HandOver,
    /// The same, no later than this.
    Close {
        by: Instant,
    },
    Commit {
        done: oneshot::Sender<Result<(), Error>>,
    },
    Reset {
        offset: i64,
        cause: ResetCause,
        done: Option<oneshot::Sender<Result<(), Error>>>,
    },
    /// A broker may have restarted, and so forgotten its locks and the latest commits.
    BrokerInterrupted,
}

/// Every pull and every delivered message refers to its feed, and a reset or a new assignment makes
/// a new one. So a late answer or a late ack can only ever reach a feed that has ended.
pub(crate) struct Feed {
    pub(crate) queue: Arc<TopicQueue>,
    pub(crate) account: Arc<Account>,
    pub(crate) owner: mpsc::UnboundedSender<Command>,
    /// Tells the owner to look at the state.
    pub(crate) changed: Arc<Notify>,
    state: Mutex<FeedState>,
}

/// The broker has lost messages that were pulled, and may have given their offsets to new ones.
#[derive(Clone, Copy)]
pub(crate) struct Truncation {
    /// Reading cannot go on beyond this offset.
    pub(crate) end: i64,
    /// When the last message that was pulled had been stored, in epoch milliseconds.
    pub(crate) last_stored_at: Option<i64>,
}

pub(crate) struct FeedState {
    pub(crate) backlog: Backlog,
    pub(crate) paused: bool,
    /// Delivery stops at this time, such as when the broker's lock can no longer be relied on.
    pub(crate) deliver_until: Option<Instant>,
    /// Something has happened since the owner last swept the backlog.
    pub(crate) is_active: bool,
    pub(crate) committed: Option<i64>,
    pub(crate) queue_end: i64,
    /// No offset was stored, so messages that had expired before are no loss.
    pub(crate) is_first_reading: bool,
    pub(crate) truncation: Option<Truncation>,
    /// The feed is in the dispatcher's list of turns.
    pub(super) has_turn: bool,
}

impl FeedState {
    pub(super) fn may_deliver(&self) -> bool {
        !self.paused
            && self.backlog.may_deliver()
            && self.deliver_until.is_none_or(|until| Instant::now() < until)
    }

    /// Whether a hand-over now would repeat nothing, or waiting longer cannot help.
    pub(crate) fn is_drained(&self) -> bool {
        self.backlog.is_idle() && (self.paused || !self.backlog.has_gaps())
    }

    pub(crate) fn lag(&self) -> u64 {
        self.queue_end.saturating_sub(self.backlog.offset()).max(0) as u64
    }
}

impl Feed {
    pub(crate) fn new(
        queue: Arc<TopicQueue>,
        offset: i64,
        rules: Rules,
        account: Arc<Account>,
        owner: mpsc::UnboundedSender<Command>,
        changed: Arc<Notify>,
    ) -> Arc<Self> {
        let state = FeedState {
            backlog: Backlog::new(offset, rules),
            paused: false,
            deliver_until: None,
            is_active: true,
            committed: None,
            queue_end: offset,
            is_first_reading: false,
            truncation: None,
            has_turn: false,
        };
        Arc::new(Self { queue, account, owner, changed, state: Mutex::new(state) })
    }

    /// A change that can make a message deliverable must go through the dispatcher's `update`.
    pub(crate) fn state(&self) -> MutexGuard<'_, FeedState> {
        lock(&self.state)
    }

    /// Wakes the owner once for each sweep, and at once if it has urgent work.
    pub(crate) fn note_activity(&self, state: &mut FeedState) {
        let was_active = std::mem::replace(&mut state.is_active, true);
        if !was_active || !state.backlog.is_open() || state.backlog.has_send_backs() {
            self.changed.notify_one();
        }
    }

    pub(crate) fn status(&self) -> QueueStatus {
        let (mut state, now) = (self.state(), Instant::now());
        let oldest_unsettled: Option<Duration> =
            state.backlog.oldest_unsettled(now).map(|since| now - since);
        QueueStatus {
            queue: TopicQueue::clone(&self.queue),
            offset: state.backlog.offset(),
            committed: state.committed,
            end: state.queue_end,
            lag: state.lag(),
            buffered: state.backlog.unfinished(),
            buffered_bytes: self.account.held(),
            unsettled: state.backlog.unsettled(),
            oldest_unsettled,
            paused: state.paused,
        }
    }
}
