//! A producer's settings, once the builder has collected them.

use std::sync::Arc;
use std::time::Duration;

use rktmq_protocol::{Compression, InvalidInput, Message, Queue, SendForm};

use crate::MAX_WAIT;
use crate::interceptor::{Interceptors, shielded};

/// Small enough for a message's cost to fit 32 bits, and for a semaphore on any platform.
const MAX_COUNT: usize = if usize::BITS > 32 { u32::MAX as usize } else { usize::MAX >> 3 };

type Selector = Arc<dyn Fn(&Message, &[Queue]) -> Option<usize> + Send + Sync>;
type QueueWatcher = Arc<dyn Fn(&str, &[Queue], &[Queue]) + Send + Sync>;

/// Each is explained at its method of the builder.
#[derive(Clone)]
pub(crate) struct Settings {
    pub(crate) timeout: Duration,
    pub(crate) attempt_timeout: Duration,
    pub(crate) max_bytes: usize,
    pub(crate) max_messages: usize,
    pub(crate) batching: bool,
    pub(crate) compression: Option<Compression>,
    pub(crate) compress_from: usize,
    pub(crate) form: SendForm,
    pub(crate) retry_unknown: bool,
    pub(crate) resend_weak: bool,
    pub(crate) avoid_bad_brokers: bool,
    pub(crate) max_requests: usize,
    pub(crate) selector: Option<Selector>,
    pub(crate) queue_watcher: Option<QueueWatcher>,
    pub(crate) interceptors: Interceptors,
    pub(crate) trace_topic: Option<String>,
}

impl Default for Settings {
    fn default() -> Self {
        Self {
            timeout: Duration::from_secs(10),
            attempt_timeout: Duration::from_secs(3),
            max_bytes: 32 << 20,
            max_messages: 65_536,
            batching: true,
            compression: Some(Compression::Zlib),
            compress_from: 4096,
            form: SendForm::V2,
            retry_unknown: true,
            resend_weak: false,
            avoid_bad_brokers: true,
            max_requests: 10_000,
            selector: None,
            queue_watcher: None,
            interceptors: Interceptors::default(),
            trace_topic: None,
        }
    }
}

impl Settings {
    pub(crate) fn validate(&self) -> Result<(), InvalidInput> {
        for (field, time) in [("timeout", self.timeout), ("attempt timeout", self.attempt_timeout)]
        {
            if time.is_zero() || time > MAX_WAIT {
                return Err(InvalidInput::new(field, "it must be above 0 and at most a day"));
            }
        }
        for (field, count) in [
            ("max bytes", self.max_bytes),
            ("max messages", self.max_messages),
            ("max requests", self.max_requests),
        ] {
            if !(1..=MAX_COUNT).contains(&count) {
                return Err(InvalidInput::new(field, format!("give 1 to {MAX_COUNT}")));
            }
        }
        Ok(())
    }

    /// The queue that the selector picks, or else the order key. `queues` is not empty.
    pub(crate) fn select<'a>(
        &self,
        message: &Message,
        queues: &'a [Queue],
    ) -> Result<Option<&'a Queue>, InvalidInput> {
        let mut index: Option<usize> = None;
        if let Some(select) = &self.selector {
            index = shielded(|| select(message, queues))
                .ok_or_else(|| InvalidInput::new("selector", "it panicked"))?;
        }
        let Some(index) = index.or_else(|| Some(message.ordered_by()?.index(queues.len()))) else {
            return Ok(None);
        };
        let problem = || format!("it chose index {index} of {} queues", queues.len());
        queues.get(index).map(Some).ok_or_else(|| InvalidInput::new("selector", problem()))
    }

    /// An attempt with less time than this would only turn "not stored" into "maybe stored".
    pub(crate) fn least_useful_time(&self) -> Duration {
        Duration::from_millis(50).min(self.timeout / 20)
    }
}
