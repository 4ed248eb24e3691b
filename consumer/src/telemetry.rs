//! Spans, under OpenTelemetry's messaging attribute names, and metrics.

use rktmq_protocol::property::KEYS;
use tracing::Span;
use tracing::field::Empty;

use crate::interceptor::Delivered;
use crate::outcome::Outcome;
pub(crate) use meters::Meters;

/// Lasts from delivery until the message is settled. It is at debug level, because a span costs
/// more than a delivery.
pub(crate) fn span(client_id: &str, group: &str, delivered: &Delivered<'_>) -> Span {
    let message = delivered.message;
    let span = tracing::debug_span!(
        "process",
        otel.name = format!("process {}", message.topic.escape_debug()),
        otel.kind = "consumer",
        otel.status_code = Empty,
        messaging.system = "rocketmq",
        messaging.operation.name = "process",
        "messaging.operation.type" = "process",
        messaging.client.id = client_id,
        messaging.consumer.group.name = group,
        messaging.destination.name = message.topic.as_str(),
        messaging.destination.partition.id = %delivered.queue.queue(),
        messaging.message.id = message.id(),
        messaging.message.body.size = message.body.len(),
        messaging.rocketmq.message.tag = message.properties().tag(),
        messaging.rocketmq.message.keys = message.properties().get(KEYS),
        attempt = delivered.attempt,
        outcome = Empty,
    );
    #[cfg(feature = "opentelemetry")]
    if !span.is_disabled() {
        trace_context::continue_senders_trace(&span, message.properties());
    }
    span
}

pub(crate) fn record_outcome(span: &Span, outcome: Outcome) {
    if !span.is_disabled() {
        span.record("outcome", OUTCOMES[outcome_index(outcome)]);
        if outcome != Outcome::Ack {
            span.record("otel.status_code", "error");
        }
    }
}

const OUTCOMES: [&str; 3] = ["ack", "retry", "dead_letter"];

fn outcome_index(outcome: Outcome) -> usize {
    match outcome {
        Outcome::Ack => 0,
        Outcome::Retry | Outcome::RetryAfter(_) => 1,
        Outcome::DeadLetter => 2,
    }
}

#[cfg(feature = "opentelemetry")]
mod trace_context {
    use opentelemetry::Context;
    use opentelemetry::trace::{SpanContext, SpanId, TraceContextExt, TraceFlags, TraceId};
    use rktmq_protocol::Properties;
    use tracing::Span;
    use tracing_opentelemetry::OpenTelemetrySpanExt;

    pub(super) fn continue_senders_trace(span: &Span, properties: Properties<'_>) {
        if let Some(sender) = senders_span(properties) {
            // This fails only if the subscriber has no OpenTelemetry layer.
            let _ = span.set_parent(Context::new().with_remote_span_context(sender));
        }
    }

    /// Reads the W3C properties `traceparent` and `tracestate`.
    fn senders_span(properties: Properties<'_>) -> Option<SpanContext> {
        let parts: Vec<&str> = properties.get("traceparent")?.splitn(5, '-').collect();
        let [version, trace, span, flags, ..] = parts[..] else { return None };
        if [version, trace, span, flags].map(str::len) != [2, 32, 16, 2] || version == "ff" {
            return None;
        }
        let sender = SpanContext::new(
            TraceId::from_hex(trace).ok()?,
            SpanId::from_hex(span).ok()?,
            TraceFlags::new(u8::from_str_radix(flags, 16).ok()?) & TraceFlags::SAMPLED,
            true,
            properties.get("tracestate").and_then(|state| state.parse().ok()).unwrap_or_default(),
        );
        sender.is_valid().then_some(sender)
    }

    #[cfg(test)]
    mod tests {
        use super::*;

        #[test]
        fn only_a_well_formed_parent_is_followed() {
            let (trace, span) = ("4bf92f3577b34da6a3ce929d0e0e4736", "00f067aa0ba902b7");
            let wire = format!("traceparent\u{1}00-{trace}-{span}-01\u{2}tracestate\u{1}a=b\u{2}");
            let sender = senders_span(Properties::new(&wire)).unwrap();
            assert_eq!(sender.trace_id().to_string(), trace);
            assert_eq!(sender.span_id().to_string(), span);
            assert!(sender.is_sampled() && sender.trace_state().get("a") == Some("b"));
            for bad in ["0000000000000000", "f067", "not hex at all!!"] {
                assert_eq!(senders_span(Properties::new(&wire.replace(span, bad))), None);
            }
        }
    }
}

#[cfg(feature = "metrics")]
mod meters {
    use std::time::Duration;

    use metrics::{Counter, Gauge, Histogram, counter, gauge, histogram};
    use rktmq_protocol::consumer::TopicQueue;

    use super::{OUTCOMES, outcome_index};
    use crate::outcome::Outcome;

    /// Registered when the consumer is built, so a message costs no lookup.
    pub(crate) struct Meters {
        group: String,
        outcomes: [Counter; 3],
        handling: Histogram,
        dead_letters: Counter,
        buffered: Gauge,
    }

    impl Meters {
        pub(crate) fn new(group: &str) -> Self {
            let label = [("group", group.to_owned())];
            let outcome = |outcome: &'static str| {
                let labels = [("group", group.to_owned()), ("outcome", outcome.to_owned())];
                counter!("rktmq_consumer_messages_total", &labels)
            };
            Self {
                group: group.into(),
                outcomes: OUTCOMES.map(outcome),
                handling: histogram!("rktmq_consumer_handle_seconds", &label),
                dead_letters: counter!("rktmq_consumer_dead_letters_total", &label),
                buffered: gauge!("rktmq_consumer_buffered_bytes", &label),
            }
        }

        pub(crate) fn settled(&self, outcome: Outcome, elapsed: Duration) {
            self.outcomes[outcome_index(outcome)].increment(1);
            self.handling.record(elapsed);
        }

        pub(crate) fn dead_letter(&self) {
            self.dead_letters.increment(1);
        }

        /// A change, so that the consumers of one group add up.
        pub(crate) fn buffered(&self, change: isize) {
            self.buffered.increment(change as f64);
        }

        pub(crate) fn lag(&self, queue: &TopicQueue, lag: u64) {
            let labels = [
                ("group", self.group.clone()),
                ("topic", queue.topic.clone()),
                ("queue", queue.queue().to_string()),
            ];
            gauge!("rktmq_consumer_lag", &labels).set(lag as f64);
        }
    }
}

#[cfg(not(feature = "metrics"))]
mod meters {
    use std::time::Duration;

    use rktmq_protocol::consumer::TopicQueue;

    use crate::outcome::Outcome;

    pub(crate) struct Meters;

    impl Meters {
        pub(crate) fn new(_group: &str) -> Self {
            Self
        }

        pub(crate) fn settled(&self, _: Outcome, _elapsed: Duration) {}

        pub(crate) fn dead_letter(&self) {}

        pub(crate) fn buffered(&self, _change: isize) {}

        pub(crate) fn lag(&self, _: &TopicQueue, _lag: u64) {}
    }
}
