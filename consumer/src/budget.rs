//! The one memory budget of a consumer.
//!
//! It covers pulls in flight, buffered messages and unsettled ones. Half of it goes to whichever
//! queue asks first, so that one busy queue can read far ahead. The other half is divided equally,
//! so that a stuck queue cannot starve the others.
//!
//! Only the fetcher's task makes charges for new messages, so a check stays true until the charge
//! that follows it. Any task may drop one, or charge a small copy that lets a large batch go.

use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::SeqCst;
use std::task::Waker;

use futures_util::task::AtomicWaker;

pub(crate) struct Budget {
    limit: usize,
    used: AtomicUsize,
    /// The fetcher, while some queue waits.
    waker: AtomicWaker,
}

/// What one queue holds of the budget.
pub(crate) struct Account {
    budget: Arc<Budget>,
    held: AtomicUsize,
}

/// Bytes that go back to the budget when this is dropped.
pub(crate) struct Charge {
    account: Arc<Account>,
    bytes: usize,
}

/// Whether a queue may take more bytes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Room {
    /// Yes, within its equal share.
    Own,
    /// Yes, beyond its share. It should let a starved queue go first.
    Borrowed,
    /// No: it must first finish some of what it holds.
    QueueFull,
    /// No, although it holds nothing.
    Starved,
}

impl Room {
    pub(crate) fn is_enough(self) -> bool {
        matches!(self, Self::Own | Self::Borrowed)
    }
}

impl Budget {
    pub(crate) fn new(limit: usize) -> Arc<Self> {
        Arc::new(Self { limit, used: AtomicUsize::new(0), waker: AtomicWaker::new() })
    }

    fn used(&self) -> usize {
        self.used.load(SeqCst)
    }

    /// Has the fetcher woken when bytes next come back.
    pub(crate) fn watch(&self, fetcher: &Waker) {
        self.waker.register(fetcher);
    }

    pub(crate) fn unwatch(&self) {
        self.waker.take();
    }

    /// Has the fetcher look at the queues that wait.
    pub(crate) fn wake_fetcher(&self) {
        self.waker.wake();
    }

    pub(crate) fn account(self: &Arc<Self>) -> Arc<Account> {
        Arc::new(Account { budget: self.clone(), held: AtomicUsize::new(0) })
    }
}

impl Account {
    pub(crate) fn held(&self) -> usize {
        self.held.load(SeqCst)
    }

    /// Whether this queue, one of `queues`, may take `bytes` more.
    pub(crate) fn room(&self, bytes: usize, queues: usize) -> Room {
        let (limit, used, held) = (self.budget.limit, self.budget.used(), self.held());
        let half = limit / 2;
        let fits = used + bytes <= limit;
        if bytes == 0 || fits && held + bytes <= half / queues.max(1) {
            Room::Own
        } else if used + bytes <= half {
            Room::Borrowed
        } else if held > 0 {
            Room::QueueFull
        } else if fits || used <= half {
            // A queue must be able to move even if one answer is larger than its share. The
            // limit is exceeded only here, by a single answer that is larger than half of it.
            Room::Borrowed
        } else {
            Room::Starved
        }
    }

    pub(crate) fn charge(self: &Arc<Self>, bytes: usize) -> Charge {
        self.held.fetch_add(bytes, SeqCst);
        self.budget.used.fetch_add(bytes, SeqCst);
        Charge { account: self.clone(), bytes }
    }
}

impl Charge {
    pub(crate) fn bytes(&self) -> usize {
        self.bytes
    }

    /// A charge for a copy of a part of what this one covers, if that fits the budget.
    pub(crate) fn for_copy(&self, bytes: usize) -> Option<Self> {
        let budget = &self.account.budget;
        (budget.used() + bytes <= budget.limit).then(|| self.account.charge(bytes))
    }

    /// Changes the charge to `bytes` if there is room, and otherwise gives it all back.
    pub(crate) fn resize(self, bytes: usize, queues: usize) -> Option<Self> {
        let (account, shrinks) = (self.account.clone(), bytes <= self.bytes);
        drop(self);
        (shrinks || account.room(bytes, queues).is_enough()).then(|| account.charge(bytes))
    }
}

impl Drop for Charge {
    fn drop(&mut self) {
        if self.bytes > 0 {
            self.account.held.fetch_sub(self.bytes, SeqCst);
            self.account.budget.used.fetch_sub(self.bytes, SeqCst);
            self.account.budget.wake_fetcher();
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn fill(account: &Arc<Account>, bytes: usize, queues: usize) -> Vec<Charge> {
        let mut charges = Vec::new();
        while account.room(bytes, queues).is_enough() {
            charges.push(account.charge(bytes));
        }
        charges
    }

    #[test]
    fn stuck_queues_leave_every_other_its_share() {
        let budget = Budget::new(1600);
        let accounts: Vec<_> = (0..8).map(|_| budget.account()).collect();
        let charges: Vec<_> = accounts.iter().map(|account| fill(account, 10, 8)).collect();
        let held: Vec<_> = accounts.iter().map(|account| account.held()).collect();
        assert_eq!(held, [800, 100, 100, 100, 100, 100, 100, 100]);
        drop(charges);
        assert_eq!(budget.used(), 0);
    }

    #[test]
    fn many_queues_with_large_messages_stay_within_the_limit() {
        let budget = Budget::new(32);
        let accounts: Vec<_> = (0..256).map(|_| budget.account()).collect();
        let _charges: Vec<_> = accounts.iter().map(|account| fill(account, 1, 256)).collect();
        assert_eq!(budget.used(), 32);
        assert_eq!(accounts[0].room(1, 256), Room::QueueFull);
        assert_eq!(accounts[255].room(1, 256), Room::Starved);
    }

    #[test]
    fn messages_larger_than_the_budget_pass_one_at_a_time() {
        let budget = Budget::new(100);
        let (first, second) = (budget.account(), budget.account());
        let charges = fill(&first, 400, 2);
        assert_eq!(charges.len(), 1);
        assert_eq!(second.room(400, 2), Room::Starved);
        drop(charges);
        assert_eq!(second.room(400, 2), Room::Borrowed);
    }

    #[test]
    fn an_answer_larger_than_its_reservation_needs_room() {
        let budget = Budget::new(100);
        let account = budget.account();
        let _held = account.charge(40);
        assert_eq!(account.charge(30).resize(20, 4).unwrap().bytes(), 20);
        assert_eq!(account.charge(1).resize(10, 4).unwrap().bytes(), 10);
        assert!(account.charge(1).resize(20, 4).is_none());
        assert_eq!(budget.used(), 40);
    }
}
