//! The client's background tasks, which all end with it.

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
