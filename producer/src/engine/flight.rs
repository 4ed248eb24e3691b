//! Requests on their way to a broker. This is the pipeline's only sending code.

use futures_util::future::{Either, ready};
use rktmq_client::{Address, Client, Error, ErrorKind};
use rktmq_protocol::header::GetMaxOffset;
use rktmq_protocol::{Frame, Queue, SendRequest, Version};
use tokio::time::{Instant, timeout_at};

use super::verdict::Verdict;
use crate::builder::Setup;
use crate::epoch_ms;
use crate::record::Record;

pub(super) struct Flight {
    /// Never empty.
    pub(super) records: Vec<Record>,
    pub(super) target: usize,
    pub(super) address: Address,
    pub(super) queue: Queue,
    /// The pinned lane that it came from, if any.
    pub(super) lane: Option<Queue>,
    /// It takes a place in its target's window.
    pub(super) is_open_batch: bool,
    pub(super) fifo: bool,
    pub(super) started: Instant,
    pub(super) deadline: Instant,
}

impl Flight {
    /// Builds the request anew, since queue, broker name and signature differ between attempts.
    pub(super) fn launch(&mut self, setup: &Setup) -> impl Future<Output = Verdict> + Send + use<> {
        for record in &mut self.records {
            record.first.set_fifo(self.fifo);
            record.rest.iter_mut().for_each(|message| message.set_fifo(self.fifo));
        }
        let messages = self.records.iter().flat_map(|record| record.messages());
        let request = SendRequest::new(&setup.group, &self.queue, epoch_ms(), messages);
        let frame = request
            .map(|request| Frame::request(&SendRequest { form: setup.options.form, ..request }));
        let (is_oneway, address, deadline) =
            (self.records[0].is_oneway(), self.address.clone(), self.deadline);
        let response = match frame.map(|frame| if is_oneway { frame.oneway() } else { frame }) {
            Err(invalid) => Either::Left(Either::Left(ready(Err((invalid.into(), false))))),
            Ok(frame) if self.records[0].first.message().has_timer() => {
                Either::Left(Either::Right(Box::pin(send_timer(
                    setup.client.clone(),
                    address.clone(),
                    frame,
                    deadline,
                ))))
            }
            Ok(frame) => Either::Right(send(&setup.client, &address, frame, deadline)),
        };
        async move {
            match response.await {
                Ok(_) if is_oneway => Verdict::Written,
                Ok(response) => Verdict::of_response(&address, &response),
                Err((error, maybe_stored)) => Verdict::of_error(error, maybe_stored),
            }
        }
    }
}

/// An error comes with whether the message may have reached the broker.
type Response = Result<Frame, (Error, bool)>;

fn send(
    client: &Client,
    to: &Address,
    frame: Frame,
    deadline: Instant,
) -> impl Future<Output = Response> + use<> {
    let response = client.call_frame(to, frame, deadline);
    async move {
        response.await.map_err(|error| {
            let maybe_sent = error.maybe_sent();
            (error, maybe_sent)
        })
    }
}

/// A 4.x broker would acknowledge a timer and deliver it at once, so its release is checked first.
async fn send_timer(client: Client, to: Address, frame: Frame, deadline: Instant) -> Response {
    let version = match client.broker_version(&to) {
        Some(version) => Ok(version),
        None => timeout_at(deadline, client.heartbeat(&to)).await.unwrap_or_else(|_| {
            Err(Error::new(ErrorKind::Timeout, format!("no answer from {to}")))
        }),
    };
    match version.map_err(|error| (error, false))? {
        version if version < Version::V5_0_0 => {
            Err((no_timers(format_args!("{to} runs {version}")), false))
        }
        _ => send(&client, &to, frame, deadline).await,
    }
}

/// Whether a broker answers. The proxy would answer a heartbeat itself, so behind it this asks
/// for the end of a topic's queue.
pub(super) fn probe(
    client: &Client,
    to: &Address,
    behind_proxy: Option<(&str, &Queue)>,
) -> impl Future<Output = bool> + Send + use<> {
    let (client, to) = (client.clone(), to.clone());
    let question = behind_proxy.map(|(topic, queue)| GetMaxOffset {
        topic: topic.into(),
        queue_id: queue.id,
        broker_name: Some(queue.broker.to_string()),
    });
    async move {
        let Some(question) = question else { return client.heartbeat(&to).await.is_ok() };
        // An account that may only send must get its brokers back too.
        client
            .call(&to, &question)
            .await
            .err()
            .is_none_or(|error| error.kind() == ErrorKind::Denied)
    }
}

pub(super) fn no_timers(reason: impl std::fmt::Display) -> Error {
    let text =
        format!("timers need 5.x, and {reason}, which would deliver at once; use a delay level");
    Error::new(ErrorKind::Unsupported, text)
}
