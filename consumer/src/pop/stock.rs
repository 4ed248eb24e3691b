//! A tap's popped messages, as the application and the member's task share them.

use std::sync::{Arc, Mutex, MutexGuard};

use tokio::sync::Notify;
use tokio::time::Instant;
use tokio_util::task::TaskTracker;

use super::leases::{Leases, Ticket};
use crate::dispatcher::Dispatcher;
use crate::lock;
use crate::outcome::{Outcome, Reason};
use crate::source::{Source, Taken};

pub(crate) struct Stock {
    pub(crate) topic: String,
    pub(super) broker: String,
    pub(crate) handlers: TaskTracker,
    /// Tells the member's task to look at the leases.
    changed: Arc<Notify>,
    /// Tells the handlers that `run` has started to look whether their messages were taken back.
    recalls: Notify,
    leases: Mutex<Leases>,
}

impl Stock {
    pub(super) fn new(
        topic: &str,
        broker: &str,
        leases: Leases,
        handlers: TaskTracker,
        changed: Arc<Notify>,
    ) -> Self {
        let (topic, broker) = (topic.into(), broker.into());
        Self {
            topic,
            broker,
            handlers,
            changed,
            recalls: Notify::new(),
            leases: Mutex::new(leases),
        }
    }

    /// A change that can make a message deliverable, or take one back, must go through `update`.
    pub(super) fn leases(&self) -> MutexGuard<'_, Leases> {
        lock(&self.leases)
    }

    pub(super) fn update<T>(
        self: &Arc<Self>,
        dispatcher: &Dispatcher,
        change: impl FnOnce(&mut Leases) -> T,
    ) -> T {
        let mut leases = self.leases();
        let result = change(&mut leases);
        let needs_turn = leases.claim_turn();
        let has_recalled = std::mem::take(&mut leases.has_recalled);
        drop(leases);
        if has_recalled {
            self.recalls.notify_waiters();
        }
        if needs_turn {
            dispatcher.give_turn(Source::Popped(self.clone()));
        }
        result
    }

    /// Uses the stock's turn. Returns its next message, and whether it needs another turn.
    #[inline]
    pub(crate) fn take(&self) -> (Option<Taken<Ticket>>, bool) {
        let mut leases = self.leases();
        let taken = leases.take(Instant::now());
        if leases.is_urgent {
            self.changed.notify_one();
        }
        leases.has_turn = false;
        let needs_turn = taken.is_some() && leases.claim_turn();
        (taken, needs_turn)
    }

    /// Returns whether the stock needs a turn.
    #[inline]
    pub(crate) fn settle(&self, ticket: Ticket, outcome: Outcome, reason: Reason) -> bool {
        let mut leases = self.leases();
        if leases.settle(ticket, outcome, reason, Instant::now()) {
            self.changed.notify_one();
        }
        leases.claim_turn()
    }

    /// Waits until the handler of this message is to be cancelled.
    pub(crate) async fn recalled(&self, ticket: Ticket) {
        loop {
            let recall = self.recalls.notified();
            if !self.leases().is_wanted(ticket) {
                return;
            }
            recall.await;
        }
    }

    /// Drops its messages and cancels their handlers.
    pub(super) fn end(&self) {
        self.leases().clear();
        self.recalls.notify_waiters();
    }
}
