//! The client's background tasks, which all end with it.

use futures_util::stream::{self, StreamExt};
use tokio::runtime::Handle;
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;

#[derive(Clone)]
pub(crate) struct Tasks {
    runtime: Handle,
    tracker: TaskTracker,
    stop: CancellationToken,
}

impl Tasks {
    pub(crate) fn new() -> Self {
        Self { runtime: Handle::current(), tracker: TaskTracker::new(), stop: Default::default() }
    }

    pub(crate) fn spawn(&self, task: impl Future<Output = ()> + Send + 'static) {
        self.tracker.spawn_on(self.stop.clone().run_until_cancelled_owned(task), &self.runtime);
    }

    pub(crate) fn cancelled(&self) -> impl Future<Output = ()> + Send + use<> {
        self.stop.clone().cancelled_owned()
    }

    pub(crate) fn cancel(&self) {
        self.stop.cancel();
    }

    /// Cancels the tasks and waits until they have ended.
    pub(crate) async fn close(&self) {
        self.cancel();
        self.tracker.close();
        self.tracker.wait().await;
    }
}

/// How many questions about queues, groups or members are asked at once.
const CONCURRENCY: usize = 64;

/// Awaits the futures a few at a time, and keeps their order.
pub(crate) async fn concurrently<F: Future>(futures: Vec<F>) -> Vec<F::Output> {
    stream::iter(futures).buffered(CONCURRENCY).collect().await
}
