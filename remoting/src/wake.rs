//! Remembers whether a connection has anything to do, so that polling an idle one is cheap.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::task::{Wake, Waker};

use futures_util::task::AtomicWaker;

/// Stands between a connection's streams and timer and the task that owns the connection.
pub(crate) struct WakeFlag {
    shared: Arc<Shared>,
    /// Sets `shared.woken`. It is `None` while it is lent out.
    waker: Option<Waker>,
    /// The owner has given the connection work, or the last poll left some.
    has_work: bool,
}

#[derive(Default)]
struct Shared {
    woken: AtomicBool,
    owner: AtomicWaker,
}

impl Wake for Shared {
    fn wake(self: Arc<Self>) {
        self.wake_by_ref();
    }

    fn wake_by_ref(self: &Arc<Self>) {
        self.woken.store(true, Ordering::Release);
        self.owner.wake();
    }
}

impl WakeFlag {
    pub(crate) fn new() -> Self {
        let shared = Arc::<Shared>::default();
        Self { waker: Some(shared.clone().into()), shared, has_work: false }
    }

    pub(crate) fn set(&mut self) {
        self.has_work = true;
    }

    /// Lends the waker to poll with, unless there is nothing to do. `owner` hears of later work.
    pub(crate) fn take(&mut self, owner: &Waker) -> Option<Waker> {
        self.shared.owner.register(owner);
        let woken = self.shared.woken.swap(false, Ordering::Acquire);
        if woken || self.has_work { self.waker.take() } else { None }
    }

    pub(crate) fn put_back(&mut self, waker: Waker, has_work: bool) {
        (self.waker, self.has_work) = (Some(waker), has_work);
    }
}
