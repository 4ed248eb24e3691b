//! A member's lock on one queue.

use std::sync::Arc;
use std::time::Duration;

use rktmq_client::{Error, ErrorKind};
use rktmq_protocol::consumer::TopicQueue;
use tokio::time::Instant;

use super::lease::{Answer, Lease, Locking};
use crate::event::Event;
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
        } else if settings.order.is_ordered() {
            (Locking::Required, settings.group.clone())
        } else {
            (Locking::Advisory(patience), handover_group(&settings.group))
        };
        let lease = Lease::new(locking, Instant::now());
        Self {
            context,
            queue,
            group,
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
        let brokers = &self.context.brokers;
        let queue = TopicQueue::clone(&self.queue);
        let locking =
            async { brokers.link().lock(&brokers.master(&self.queue)?, &self.group, queue).await };
        let answer = match locking.await {
            Ok(true) if lock(&self.context.late_unlocks).remove(&self.queue) => Answer::Revocable,
            Ok(true) => Answer::Granted,
            Ok(false) => Answer::Refused,
            Err(error) => self.on_error(error),
        };
        self.may_be_held |= matches!(answer, Answer::Granted | Answer::Revocable | Answer::Failed);
        self.was_shared |= answer == Answer::Refused || asked_at > self.asked_at + LOCK_TIME;
        self.asked_at = asked_at;
        let now = Instant::now();
        self.lease.answered(answer, asked_at, now);

        let is_waiting = answer == Answer::Refused && !self.lease.may_read(now);
        if is_waiting && self.lease.is_slow(now) && !self.has_reported_wait {
            self.has_reported_wait = true;
            self.context.events.emit(Event::WaitingForLock { queue: (*self.queue).clone() });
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
        let me: &str = brokers.client().id();
        let unlock = || brokers.link().unlock(&to, &self.group, me, vec![(*self.queue).clone()]);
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
