//! `tracing` spans, under OpenTelemetry's messaging attribute names.

use rktmq_protocol::Message;
use tracing::Span;
use tracing::field::{Empty, display};

use crate::interceptor::Sent;

/// Lasts from the call until the result. At debug level, as a span costs more than a send.
pub(crate) fn open(client_id: &str, message: &Message, count: usize) -> Option<Box<Span>> {
    let span = tracing::debug_span!(
        "send",
        otel.name = format!("send {}", message.topic().escape_debug()),
        otel.kind = "producer",
        otel.status_code = Empty,
        messaging.system = "rocketmq",
        messaging.operation.name = "send",
        "messaging.operation.type" = "send",
        messaging.client.id = client_id,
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
    );
    (!span.is_disabled()).then(|| Box::new(span))
}

/// Adds a message's result to its span.
pub(crate) fn record(span: &Span, sent: &Sent<'_>) {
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
