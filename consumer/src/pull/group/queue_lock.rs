//! A member's lock on one queue.

use std::sync::Arc;
use std::time::Duration;

use rktmq_client::{Error, ErrorKind};
use rktmq_protocol::consumer::{GUARDED_HOLDER, TopicQueue};
use tokio::time::Instant;

use super::lease::{Answer, Lease, Locking};
use crate::event::Event;
use crate::health::Stage;
use crate::lock;
use crate::pull::context::Context;

/// What the previous owner needs besides its drain: to notice the change, and to commit.
const HANDOVER_MARGIN: Duration = Duration::from_secs(5);
/// A member that is alone finds a lock taken if its holder has crashed, or has joined so recently
/// that the member will learn of it within this time.
const ALONE_PATIENCE: Duration = Duration::from_secs(1);
/// How long a broker keeps a lock that nobody renews.
const LOCK_TIME: Duration = Duration::from_secs(60);

/// The group name under which an unordered group locks its queues. Under the real name, a 5.x
/// broker would take the group for an ordered one and turn some retries into dead letters.
pub(super) fn handover_group(group: &str) -> String {
    format!("{group}%HANDOVER")
}

/// Its requests are made one at a time, so that a renewal can never overtake the unlock.
pub(super) struct QueueLock {
    context: Arc<Context>,
    queue: Arc<TopicQueue>,
    group: String,
    /// The name under which the lock is held.
    holder: String,
    /// The queue, and its guard if it is read in order.
    locks: Vec<TopicQueue>,
    locking: Locking,
    pub(super) lease: Lease,
    /// A broker may have granted it, even if we never heard so.
    may_be_held: bool,
    has_reported_wait: bool,
    asked_at: Instant,
    /// Another member has held the lock, or could have come and gone while we were not asking.
    pub(super) was_shared: bool,
}

impl QueueLock {
    pub(super) fn new(context: Arc<Context>, queue: Arc<TopicQueue>, is_alone: bool) -> Self {
        let settings = &context.settings;
        let patience =
            if is_alone { ALONE_PATIENCE } else { settings.drain_timeout + HANDOVER_MARGIN };
        let (locking, group) = if settings.is_broadcast {
            (Locking::None, String::new())
        } else if settings.is_ordered(&queue.topic) {
            (Locking::Required, settings.group.clone())
        } else {
            (Locking::Advisory(patience), handover_group(&settings.group))
        };
        let mut holder: String = context.brokers.client().id().into();
        let mut locks = vec![TopicQueue::clone(&queue)];
        if locking == Locking::Required {
            locks.push(queue.guard(&holder));
            holder.push_str(GUARDED_HOLDER);
        }
        let lease = Lease::new(locking, Instant::now());
        Self {
            context,
            queue,
            group,
            holder,
            locks,
            locking,
            lease,
            may_be_held: false,
            has_reported_wait: false,
            asked_at: Instant::now(),
            was_shared: false,
        }
    }

    /// Starts over after the lock was lost.
    pub(super) fn restart(&mut self) {
        // Even a member that started alone now has another owner to wait for.
        if let Locking::Advisory(patience) = &mut self.locking {
            *patience = self.context.settings.drain_timeout + HANDOVER_MARGIN;
        }
        self.lease = Lease::new(self.locking, Instant::now());
        self.has_reported_wait = false;
    }

    /// Asks for the lock or renews it, if it is time to.
    pub(super) async fn maintain(&mut self) {
        let asked_at = Instant::now();
        if self.lease.ask_at().is_none_or(|due| asked_at < due) {
            return;
        }
        let result = self.ask().await;
        let trouble = self.trouble(&result, asked_at);
        self.context.troubles.set(Some(&self.queue), Stage::Lock, trouble);
        let answer = result.unwrap_or_else(|error| self.on_error(error));
        // A guard is granted even when its queue is not.
        let has_guard = self.locking == Locking::Required;
        self.may_be_held |= matches!(answer, Answer::Granted | Answer::Failed)
            || has_guard && answer != Answer::Unavailable;
        self.was_shared |= matches!(answer, Answer::Refused | Answer::Unguarded)
            || asked_at > self.asked_at + LOCK_TIME;
        self.asked_at = asked_at;
        let now = Instant::now();
        self.lease.answered(answer, asked_at, now);

        let is_waiting = answer == Answer::Refused && !self.lease.may_read(now);
        if is_waiting && self.lease.is_slow(now) && !self.has_reported_wait {
            self.has_reported_wait = true;
            self.context.events.emit(Event::WaitingForLock { queue: (*self.queue).clone() });
        }
    }

    async fn ask(&self) -> Result<Answer, Error> {
        let brokers = &self.context.brokers;
        let master = brokers.master(&self.queue)?;
        let held = brokers.link().lock(&master, &self.group, &self.holder, self.locks.clone());
        let held = held.await?;
        Ok(if !held.contains(&self.queue.queue_id) {
            Answer::Refused
        } else if held.len() < self.locks.len() {
            Answer::Unguarded
        } else if lock(&self.context.late_unlocks).remove(&self.queue) {
            Answer::Revocable
        } else {
            Answer::Granted
        })
    }

    /// What this answer means for the member's health. A planned hand-over is no trouble.
    fn trouble(&self, result: &Result<Answer, Error>, now: Instant) -> Option<Error> {
        let is_required = self.locking == Locking::Required;
        let longest_hand_over = self.context.settings.drain_timeout + HANDOVER_MARGIN;
        let is_overdue = self.lease.waited(now) > longest_hand_over;
        match result {
            Ok(Answer::Refused | Answer::Unguarded)
                if is_required && !self.lease.may_read(now) && is_overdue =>
            {
                let text = "another member holds its lock; it has crashed in the last minute, or \
                            has an unsettled message";
                Some(Error::new(ErrorKind::Busy, text))
            }
            Ok(_) => None,
            Err(error) if is_required || error.code().is_none() => Some(error.clone()),
            Err(_) => None,
        }
    }

    fn on_error(&self, error: Error) -> Answer {
        let (kind, events) = (error.kind(), &self.context.events);
        self.context.brokers.suspect(&self.queue.topic);
        if self.locking == Locking::Required {
            events.error(error.context(format!("cannot lock a queue of {}", self.queue.topic)));
        } else if kind == ErrorKind::Denied {
            let group: &str = &self.group;
            events.error(error.context(format!(
                "a hand-over may repeat messages unless this account may use the group {group}"
            )));
        }
        match kind {
            ErrorKind::NoMaster | ErrorKind::Denied | ErrorKind::Unsupported => Answer::Unavailable,
            _ => Answer::Failed,
        }
    }

    /// A lock that stays behind keeps the next owner waiting, so this tries twice.
    pub(super) async fn release(&mut self) {
        let brokers = &self.context.brokers;
        let Some(to) = brokers.last_master(&self.queue).ok().filter(|_| self.may_be_held) else {
            return;
        };
        let unlock = || brokers.link().unlock(&to, &self.group, &self.holder, self.locks.clone());
        let Err(error) = unlock().await else { return };
        if self.locking == Locking::Required && error.kind() == ErrorKind::Timeout {
            lock(&self.context.late_unlocks).insert((*self.queue).clone());
        }
        if let Err(error) = unlock().await {
            let topic: &str = &self.queue.topic;
            self.context.events.error(error.context(format!("cannot unlock a queue of {topic}")));
        }
    }
}
