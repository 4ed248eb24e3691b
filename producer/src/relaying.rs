//! What the outbox needs of a producer. None of it is for users.

use std::ops::Range;

use rktmq_client::Error;
use rktmq_protocol::{InvalidInput, Message, Queue};
use tokio::time::Instant;

use crate::delivery::Delivery;
use crate::error::SendError;
use crate::interceptor::Interceptors;
use crate::pipeline::Pipeline;
use crate::producer::Producer;
use crate::record::Call;
use crate::settings::Settings;

/// A producer's interceptors, which do not keep it running.
#[doc(hidden)]
#[derive(Clone, Default)]
pub struct Interception(Interceptors);

impl Interception {
    /// Whether there are none.
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// Has each see, change or refuse the message.
    pub fn run(&self, message: &mut Message) -> Result<(), Error> {
        self.0.ask(|hook| hook.before_send(message))
    }
}

#[doc(hidden)]
impl Producer {
    /// A producer with the same settings and hooks, which shares no memory, connection, flush or
    /// paused key with this one. It has no limits on memory, so its caller must keep to its own.
    pub fn twin(&self) -> Result<Self, Error> {
        let shared = &self.pipeline().shared;
        let settings =
            Settings { max_bytes: 1 << 30, max_messages: 1 << 20, ..shared.settings.clone() };
        let pipeline =
            Pipeline::start(shared.client.clone(), shared.group.clone(), settings, async |_| {})?;
        Ok(Self::new(pipeline, None))
    }

    /// Whether it admits nothing more.
    pub fn is_closed(&self) -> bool {
        self.pipeline().shared.intake.is_closed()
    }

    /// Its interceptors.
    pub fn interception(&self) -> Interception {
        Interception(self.pipeline().shared.settings.interceptors.clone())
    }

    /// Whether even a message without an order key may be given a queue.
    pub fn has_selector(&self) -> bool {
        self.pipeline().shared.settings.selector.is_some()
    }

    /// The queue that the selector or the order key picks from a list that is not empty.
    pub fn select<'a>(
        &self,
        message: &Message,
        queues: &'a [Queue],
    ) -> Result<Option<&'a Queue>, InvalidInput> {
        self.pipeline().shared.settings.select(message, queues)
    }

    /// As [`enqueue`](Self::enqueue), for a message that the interceptors have seen. With a `fence`,
    /// its broker was intact at `fence.start`. No attempt then starts after `fence.end`, or once that
    /// broker may have restarted.
    pub async fn enqueue_intercepted(
        &self,
        message: Message,
        fence: Option<Range<Instant>>,
    ) -> Result<Delivery, SendError> {
        let none = Interceptors::default();
        let mut submission =
            self.pipeline().prepare_with(&none, message, Vec::new(), Call::Enqueued)?;
        if let Some(fence) = fence {
            submission.intact_at = Some(fence.start);
            submission.start_by = Some(fence.end);
        }
        self.pipeline().admit(submission).await
    }
}
