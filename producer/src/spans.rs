//! The span of a send.

use rktmq_client::link::spans;
#[cfg(feature = "opentelemetry")]
use rktmq_client::tracing_opentelemetry::OpenTelemetrySpanExt;
use rktmq_protocol::Message;
use tracing::Span;
use tracing::field::{Empty, debug};

use crate::interceptor::Sent;

/// Lasts from the call until the result.
#[cfg_attr(not(feature = "opentelemetry"), allow(unused_variables))]
pub(crate) fn open(client_id: &str, message: &Message, count: usize) -> Option<Box<Span>> {
    if !spans::may_be_wanted() {
        return None;
    }
    let span = tracing::span!(
        spans::LEVEL,
        "send",
        otel.name = format!("send {}", message.topic().escape_debug()),
        otel.kind = "producer",
        otel.status_code = Empty,
        id = Empty,
        "error.type" = Empty,
    );
    if span.is_disabled() {
        return None;
    }
    #[cfg(feature = "opentelemetry")]
    describe(&span, client_id, message, count);
    Some(Box::new(span))
}

#[cfg(feature = "opentelemetry")]
fn describe(span: &Span, client_id: &str, message: &Message, count: usize) {
    // An outbox's relay sends long after the span that made the message has ended.
    if Span::current().is_none() {
        spans::follow_sender(span, message.properties());
    }
    spans::describe(span, "send", client_id, message.topic(), message.properties());
    match count {
        1 => span.set_attribute("messaging.message.body.size", message.body().len() as i64),
        _ => span.set_attribute("messaging.batch.message_count", count as i64),
    }
    if let Some(key) = message.ordered_by() {
        spans::set(span, "messaging.rocketmq.message.group", key.as_str());
    }
}

/// Adds a message's result to its span.
pub(crate) fn record(span: &Span, sent: &Sent<'_>) {
    span.record("id", sent.id.as_str());
    if let Err((cause, _)) = sent.result {
        span.record("error.type", debug(cause.kind()));
        span.record("otel.status_code", "error");
    }
    #[cfg(feature = "opentelemetry")]
    describe_result(span, sent);
}

#[cfg(feature = "opentelemetry")]
fn describe_result(span: &Span, sent: &Sent<'_>) {
    spans::set(span, "messaging.message.id", sent.id);
    if let Ok(Some(receipt)) = sent.result {
        spans::set(span, "messaging.destination.partition.id", receipt.queue());
        spans::set(span, "server.address", receipt.broker_address().host());
        span.set_attribute("server.port", i64::from(receipt.broker_address().port()));
    }
}
