//! What a consumer's handles and tasks share.

use std::panic::AssertUnwindSafe;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use futures_util::FutureExt;
use rktmq_client::{Error, ErrorKind};
use rktmq_protocol::StoredMessage;
use rktmq_protocol::consumer::TopicQueue;
use rktmq_protocol::property::RETRY_TOPIC;
use tokio::sync::Semaphore;
use tokio::time::timeout;

use crate::brokers::Brokers;
use crate::budget::Budget;
use crate::dispatcher::Dispatcher;
use crate::event::Events;
use crate::pull::offset_store::OffsetStore;
use crate::settings::Settings;
use crate::telemetry::Meters;
use crate::{BoxError, lock};

/// The proxy would discard the answers of many more; see `Link::may_be_proxy`.
pub(crate) const MAX_PROXY_SEND_BACKS: usize = 100;
const STORE_TIMEOUT: Duration = Duration::from_secs(10);

pub(crate) struct Context {
    pub(crate) settings: Settings,
    pub(crate) brokers: Brokers,
    pub(crate) budget: Arc<Budget>,
    pub(crate) dispatcher: Dispatcher,
    pub(crate) events: Arc<Events>,
    /// Only a broadcasting consumer has one, and only until it has closed.
    pub(crate) offset_store: Mutex<Option<Arc<dyn OffsetStore>>>,
    pub(crate) meters: Meters,
    /// Behind the proxy, each request that hands a failed message back takes one of these.
    pub(crate) send_back_turns: Semaphore,
}

impl Context {
    /// Gives a message from this queue the topic that its sender used.
    pub(crate) fn restore_names(&self, queue: &TopicQueue, message: &mut StoredMessage) {
        if self.settings.is_retry_topic(&queue.topic)
            && let Some(first_topic) = message.properties().get(RETRY_TOPIC)
        {
            message.topic = first_topic.into();
        }
        self.brokers.link().namespace().strip_message(message);
    }

    fn store(&self) -> Option<Arc<dyn OffsetStore>> {
        lock(&self.offset_store).clone()
    }

    /// Lets go of the store's file or connection, although handles to the consumer may remain.
    pub(crate) fn drop_store(&self) {
        let store = lock(&self.offset_store).take();
        drop(store);
    }

    /// The stored offset: the group's, or this member's if it is broadcasting.
    pub(crate) async fn load_offset(&self, queue: &TopicQueue) -> Result<Option<i64>, Error> {
        let loaded = match self.store() {
            Some(store) => call_store(async { store.load(queue).await }).await,
            None => self.brokers.stored_offset(queue).await,
        };
        loaded.map_err(|error| error.context(format!("cannot read an offset of {}", queue.topic)))
    }

    pub(crate) async fn store_offset(&self, queue: &TopicQueue, offset: i64) -> Result<(), Error> {
        let stored = match self.store() {
            Some(store) => call_store(async { store.save(queue, offset).await }).await,
            None => self.brokers.commit(queue, offset).await,
        };
        stored.map_err(|error| error.context(format!("cannot commit an offset of {}", queue.topic)))
    }
}

/// The store is the user's, so it may hang or panic.
async fn call_store<T>(call: impl Future<Output = Result<T, BoxError>>) -> Result<T, Error> {
    match timeout(STORE_TIMEOUT, AssertUnwindSafe(call).catch_unwind()).await {
        Ok(Ok(Ok(value))) => Ok(value),
        Ok(Ok(Err(cause))) => {
            let text = format!("the offset store failed: {cause}");
            Err(Error::new(ErrorKind::OffsetStore, text).with_source(cause))
        }
        Ok(Err(_panic)) => Err(Error::new(ErrorKind::OffsetStore, "the offset store panicked")),
        Err(_) => {
            let text = format!("the offset store did not answer within {STORE_TIMEOUT:?}");
            Err(Error::new(ErrorKind::OffsetStore, text))
        }
    }
}
