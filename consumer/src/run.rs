//! Calling a handler for each message.

use std::any::Any;
use std::panic::AssertUnwindSafe;

use futures_util::future::OptionFuture;
use futures_util::stream::{FuturesUnordered, StreamExt};
use futures_util::{FutureExt, TryFutureExt};
use tokio::time::timeout;
use tracing::Instrument;

use crate::consumer::Consumer;
use crate::event::Event;
use crate::outcome::{OVERDUE, Outcome};
use crate::received::{Decision, Envelope, Received};
use crate::source::Origin;
use crate::{BoxError, lock};

impl Consumer {
    /// Calls `handler` for each message, with up to `concurrency` calls at a time, until the
    /// consumer has closed. `Ok` acks the message, and an error or a panic retries it. A handler can
    /// also choose a [dead letter](Envelope::dead_letter) or a [delay](Envelope::retry_after).
    ///
    /// If the consumer has several topics, one topic gets at most three quarters of the calls, so
    /// that its slow handlers do not stop the others.
    ///
    /// A handler is cancelled when its result can no longer count: after the
    /// [`ack_timeout`](crate::ConsumerBuilder::ack_timeout), when a close or a hand-over has waited
    /// for the [`drain_timeout`](crate::ConsumerBuilder::drain_timeout), when its queue is lost,
    /// reset or moved by a seek, and when an operator [skips](crate::Group::skip) its message.
    ///
    /// The calls share the caller's task, so the handler may borrow. To use several cores, spawn
    /// several tasks that each call `run`.
    ///
    /// Each call runs on a clone of `handler`. A `move` closure thus copies all that it captured, so
    /// keep shared state, such as a counter, behind a reference or an `Arc`.
    ///
    /// ```
    /// # use rktmq_consumer::{Client, Consumer, Filter};
    /// # #[tokio::main(flavor = "current_thread")]
    /// # async fn main() -> Result<(), Box<dyn std::error::Error>> {
    /// # let cluster = rktmq_testkit::Cluster::start().await?;
    /// # cluster.create_topic("orders", 2);
    /// # cluster.put(rktmq_protocol::Message::new("orders", "42"));
    /// # let client = Client::connect(cluster.name_server()).await?;
    /// # let group = cluster.group("shipping");
    /// # let shutdown = group.caught_up("orders");
    /// let consumer = Consumer::builder(&client, "shipping").subscribe("orders", Filter::all());
    /// let consumer = consumer.build().await?;
    /// let running = consumer.run(16, async |message| {
    ///     let order: u64 = message.json()?;
    ///     println!("shipping order {order}");
    ///     Ok(())
    /// });
    /// let closing = async {
    ///     shutdown.await; // such as tokio::signal::ctrl_c()
    ///     consumer.close().await
    /// };
    /// tokio::join!(running, closing).1?;
    /// # Ok(()) }
    /// ```
    pub async fn run<H, F>(&self, concurrency: usize, handler: H)
    where
        H: FnOnce(Envelope) -> F + Clone,
        F: Future<Output = Result<(), BoxError>>,
    {
        let concurrency = concurrency.max(1);
        let has_several_topics = self.context.settings.handling.len() > 1;
        let _run = self.context.dispatcher.begin_run(has_several_topics.then_some(concurrency));
        let mut running = FuturesUnordered::new();
        loop {
            let free = concurrency - running.len();
            tokio::select! {
                biased;
                Some(()) = running.next(), if !running.is_empty() => {}
                message = self.recv_first_of(free), if free > 0 => match message {
                    Some(message) => running.push(self.handle(message, handler.clone())),
                    None => return,
                },
            }
        }
    }

    /// As [`run`](Self::run), for a handler with an error type of its own.
    ///
    /// ```
    /// use rktmq_consumer::{Consumer, Envelope};
    ///
    /// async fn ship(message: Envelope) -> anyhow::Result<()> {
    ///     let order: u64 = message.json()?;
    ///     anyhow::ensure!(order > 0, "there is no order 0");
    ///     Ok(())
    /// }
    ///
    /// # async fn example(consumer: Consumer) {
    /// consumer.run_with(16, ship).await;
    /// # }
    /// ```
    pub async fn run_with<H, F, E>(&self, concurrency: usize, handler: H)
    where
        H: FnOnce(Envelope) -> F + Clone,
        F: Future<Output = Result<(), E>>,
        E: Into<BoxError>,
    {
        self.run(concurrency, move |message| handler(message).err_into()).await;
    }

    async fn handle<F>(&self, mut message: Received, handler: impl FnOnce(Envelope) -> F)
    where
        F: Future<Output = Result<(), BoxError>>,
    {
        let decision = Decision::default();
        let (_running, recalled) = message.origin().and_then(Origin::enlist).unzip();
        let call = self.call(message.envelope(decision.clone()), &message, handler);
        let result = tokio::select! {
            biased;
            Some(()) = OptionFuture::from(recalled) => None,
            result = call.instrument(message.span().clone()) => Some(result),
        };
        let Some(result) = result else {
            let attempt = message.attempt();
            tracing::warn!(id = message.id(), attempt, "a handler was cancelled");
            return message.retry();
        };
        let by_result = if result.is_ok() { Outcome::Ack } else { Outcome::Retry };
        let (outcome, reason) = lock(&decision).take().unwrap_or((by_result, None));
        message.settle(outcome, reason.or(result.err().map(Into::into)));
    }

    /// Reports and returns why the handler did not succeed.
    async fn call<F>(
        &self,
        envelope: Envelope,
        message: &Received,
        handler: impl FnOnce(Envelope) -> F,
    ) -> Result<(), String>
    where
        F: Future<Output = Result<(), BoxError>>,
    {
        let call = AssertUnwindSafe(async move { handler(envelope).await }).catch_unwind();
        let Ok(result) = timeout(self.context.settings.ack_timeout, call).await else {
            let queue = message.queue().clone();
            self.context.events.emit(Event::Overdue { queue, offset: message.queue_offset });
            return Err(OVERDUE.into());
        };
        let attempt = message.attempt();
        match result {
            Ok(Ok(())) => Ok(()),
            Ok(Err(error)) => {
                tracing::warn!(id = message.id(), attempt, error, "a handler failed");
                Err(with_causes(&*error))
            }
            Err(panic) => {
                tracing::warn!(id = message.id(), attempt, "a handler panicked");
                Err(format!("the handler panicked: {}", panic_text(&*panic)))
            }
        }
    }
}

/// An error from `anyhow` shows only its last context, and others show their whole chain.
fn with_causes(error: &dyn std::error::Error) -> String {
    let mut text = error.to_string();
    for cause in std::iter::successors(error.source(), |cause| cause.source()) {
        let cause = cause.to_string();
        if !text.contains(&cause) {
            text = format!("{text}: {cause}");
        }
    }
    text
}

fn panic_text(panic: &(dyn Any + Send)) -> &str {
    let formatted = panic.downcast_ref::<String>().map(String::as_str);
    formatted.or(panic.downcast_ref::<&str>().copied()).unwrap_or("it gave no text")
}
