//! Reading by offsets: each queue has one member, which pulls it in order and commits how far it is.
//!
//! | Part | Job |
//! |---|---|
//! | `group` | The task that decides which queues this member reads. For each it holds the lock, commits, and sends failed messages back. |
//! | `fetch` | The task that owns the data connections, and pulls as far as the memory budget allows. |
//! | `backlog` | Which message comes next, and which offset may be committed. It does no I/O. |
//! | `progress` | Where a queue stands, for both tasks. |

mod backlog;
mod context;
mod fetch;
mod group;
pub(crate) mod offset_store;
mod progress;

use std::ops::Range;
use std::sync::{Arc, Mutex};

use futures_util::future::join_all;
use rktmq_client::{Error, ErrorKind};
use rktmq_protocol::consumer::TopicQueue;
use tokio::sync::{mpsc, oneshot};
use tokio::time::Instant;

use self::backlog::Command;
pub(crate) use self::backlog::{Feed, Ticket};
use self::context::Context;
use self::group::Group;
use self::offset_store::OffsetStore;
use crate::event::ResetCause;
use crate::lock;
use crate::position::Position;
use crate::status::QueueStatus;

/// What a [`Mode`](crate::mode::Mode) asks of this way of reading.
#[derive(Clone)]
pub(crate) struct Pull {
    context: Arc<Context>,
}

impl Pull {
    pub(crate) fn new(
        shared: Arc<crate::context::Context>,
        offset_store: Option<Arc<dyn OffsetStore>>,
    ) -> Self {
        let offset_store = Mutex::new(offset_store);
        Self { context: Arc::new(Context { shared, offset_store, late_unlocks: Mutex::default() }) }
    }

    /// Stores where a new group starts, unless that is the beginning.
    pub(crate) async fn store_start(&self) -> Result<(), Error> {
        progress::start::begin_all(&self.context).await
    }

    pub(crate) async fn join(
        &self,
        deadlines: mpsc::UnboundedReceiver<Instant>,
    ) -> Result<impl Future<Output = Result<(), Error>> + use<>, Error> {
        let context = self.context.clone();
        let joined = group::join(&context).await?;
        let group = Group::new(context.clone());
        Ok(async move {
            let result = group.run(joined, deadlines).await;
            // Lets go of its file or connection, although handles to the consumer may remain.
            let store = lock(&context.offset_store).take();
            drop(store);
            result
        })
    }

    pub(crate) async fn commit(&self) -> Result<(), Error> {
        let commit = |feed: Arc<Feed>| async move {
            let (done, result) = oneshot::channel();
            let _ = feed.owner.send(Command::Commit { done });
            result.await.unwrap_or_else(|_| {
                // The queue was given up meanwhile, which ends with a commit unless it was lost.
                let state = feed.state();
                let is_stored = state.committed == Some(state.backlog.offset());
                if is_stored { Ok(()) } else { Err(not_ours(&feed.queue)) }
            })
        };
        join_all(self.context.dispatcher.feeds().into_iter().map(commit))
            .await
            .into_iter()
            .collect()
    }

    pub(crate) async fn seek(&self, queue: &TopicQueue, to: Position) -> Result<i64, Error> {
        let feed = self.context.dispatcher.feed(queue).ok_or_else(|| not_ours(queue))?;
        let remote = self.context.remote(&feed)?;
        let offset = match to {
            Position::Start(start) => remote.find(start).await?,
            Position::Offset(offset) => {
                let Range { start: first, end } = remote.bounds().await?;
                if !(first..=end).contains(&offset) {
                    let text = format!("cannot seek to {offset}: {queue} holds {first} to {end}");
                    return Err(Error::new(ErrorKind::Invalid, text));
                }
                offset
            }
        };
        let (done, result) = oneshot::channel();
        let _ =
            feed.owner.send(Command::Reset { offset, cause: ResetCause::Seek, done: Some(done) });
        result.await.map_err(|_| not_ours(queue))?.map(|()| offset)
    }

    pub(crate) async fn status(&self) -> Vec<QueueStatus> {
        let status = |feed: Arc<Feed>| async move {
            if let Ok(end) = self.context.queue_end(&feed).await {
                feed.state().queue_end = end;
            }
            feed.status()
        };
        join_all(self.context.dispatcher.feeds().into_iter().map(status)).await
    }

    pub(crate) fn follow_pauses(&self) {
        self.context.budget.wake_fetcher();
    }

    pub(crate) fn drain(&self) {
        for feed in self.context.dispatcher.feeds() {
            feed.state().backlog.drain();
        }
    }

    pub(crate) fn end(&self) {
        for feed in self.context.dispatcher.feeds() {
            feed.end();
        }
        self.context.dispatcher.close();
    }
}

fn not_ours(queue: &TopicQueue) -> Error {
    Error::new(ErrorKind::Invalid, format!("this member is not reading {queue} at the moment"))
}
