//! Spans, under OpenTelemetry's messaging attribute names, and metrics.

use rktmq_protocol::Message;
use tracing::Span;
use tracing::field::{Empty, display};

use crate::Sent;
use crate::builder::Setup;
pub(crate) use meters::Meters;

/// Lasts from the call until the result. At debug level, as a span costs more than a send.
pub(crate) fn span(setup: &Setup, message: &Message, count: usize) -> Span {
    tracing::debug_span!(
        "send",
        otel.name = format!("send {}", message.topic().escape_debug()),
        otel.kind = "producer",
        otel.status_code = Empty,
        messaging.system = "rocketmq",
        messaging.operation.name = "send",
        "messaging.operation.type" = "send",
        messaging.client.id = setup.client.id(),
        messaging.destination.name = message.topic(),
        messaging.destination.partition.id = Empty,
        messaging.batch.message_count = (count > 1).then_some(count),
        messaging.message.id = Empty,
        messaging.message.body.size = (count == 1).then_some(message.body().len()),
        messaging.rocketmq.message.tag = message.properties().tag(),
        messaging.rocketmq.message.keys = message.properties().get(rktmq_protocol::property::KEYS),
        messaging.rocketmq.message.group = message.ordered_by().map(|key| key.as_str()),
        server.address = Empty,
        server.port = Empty,
        "error.type" = Empty,
    )
}

/// Whether [`report`] has anyone to tell.
pub(crate) fn is_watched(setup: &Setup, span: &Span) -> bool {
    cfg!(feature = "metrics") || !span.is_disabled() || !setup.options.interceptors.0.is_empty()
}

/// Tells the span, the meters and the interceptors of a message's result.
pub(crate) fn report(setup: &Setup, span: &Span, sent: &Sent<'_>) {
    if !span.is_disabled() {
        span.record("messaging.message.id", sent.id.as_str());
        match sent.result {
            Ok(Some(receipt)) => span
                .record("messaging.destination.partition.id", display(receipt.queue()))
                .record("server.address", receipt.broker_address().host())
                .record("server.port", receipt.broker_address().port()),
            Ok(None) => span,
            Err((cause, _)) => span
                .record("error.type", tracing::field::debug(cause.kind()))
                .record("otel.status_code", "error"),
        };
    }
    setup.meters.result(sent);
    setup.options.interceptors.tell(|hook| hook.after_send(sent));
}

#[cfg(feature = "metrics")]
mod meters {
    use metrics::{Counter, Gauge, Histogram, counter, gauge, histogram};

    use crate::{Durability, Outcome, Sent};

    /// Registered when the producer is built, so a result costs no lookup.
    #[derive(Clone)]
    pub(crate) struct Meters {
        group: String,
        results: [Counter; 5],
        retries: Counter,
        dropped_traces: Counter,
        latency: Histogram,
        batch_size: Histogram,
        buffered: Gauge,
    }

    impl Meters {
        pub(crate) fn new(group: &str) -> Self {
            let label = [("group", group.to_owned())];
            let result = |result: &'static str| counter!("rktmq_messages_total", "group" => group.to_owned(), "result" => result);
            Self {
                group: group.into(),
                results: ["stored", "stored_weakly", "written", "not_stored", "maybe_stored"]
                    .map(result),
                retries: counter!("rktmq_retries_total", &label),
                dropped_traces: counter!("rktmq_dropped_traces_total", &label),
                latency: histogram!("rktmq_send_seconds", &label),
                batch_size: histogram!("rktmq_request_messages", &label),
                buffered: gauge!("rktmq_buffered_bytes", &label),
            }
        }

        pub(crate) fn result(&self, sent: &Sent<'_>) {
            let index = match sent.result {
                Ok(Some(receipt)) if receipt.durability() == Durability::Ok => 0,
                Ok(Some(_)) => 1,
                Ok(None) => 2,
                Err((_, Outcome::NotStored)) => 3,
                Err((_, Outcome::MaybeStored)) => 4,
            };
            self.results[index].increment(1);
            self.latency.record(sent.elapsed);
        }

        pub(crate) fn retried(&self, messages: usize) {
            self.retries.increment(messages as u64);
        }

        pub(crate) fn dropped_trace(&self) {
            self.dropped_traces.increment(1);
        }

        pub(crate) fn request(&self, messages: usize) {
            self.batch_size.record(messages as f64);
        }

        /// A change, so that the producers of one group add up.
        pub(crate) fn buffered(&self, change: isize) {
            self.buffered.increment(change as f64);
        }

        pub(crate) fn broker(&self, name: &str, state: u8) {
            gauge!("rktmq_broker_state", "group" => self.group.clone(), "broker" => name.to_owned()).set(state);
        }
    }
}

#[cfg(not(feature = "metrics"))]
mod meters {
    #[derive(Clone)]
    pub(crate) struct Meters;

    impl Meters {
        pub(crate) fn new(_group: &str) -> Self {
            Self
        }

        pub(crate) fn result(&self, _: &crate::Sent<'_>) {}

        pub(crate) fn retried(&self, _messages: usize) {}

        pub(crate) fn dropped_trace(&self) {}

        pub(crate) fn request(&self, _messages: usize) {}

        pub(crate) fn buffered(&self, _change: isize) {}

        pub(crate) fn broker(&self, _name: &str, _state: u8) {}
    }
}
