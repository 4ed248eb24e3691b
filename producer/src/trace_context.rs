//! W3C trace context in message properties.

use rktmq_client::opentelemetry::trace::TraceContextExt;
use rktmq_client::tracing_opentelemetry::OpenTelemetrySpanExt;
use rktmq_protocol::Message;

use crate::{Interceptor, Refusal};

/// Writes the current span's `traceparent` and `tracestate` into each message that has none.
/// The subscriber needs a `tracing-opentelemetry` layer.
#[derive(Clone, Copy, Debug, Default)]
pub struct TraceContext;

impl Interceptor for TraceContext {
    fn before_send(&self, message: &mut Message) -> Result<(), Refusal> {
        let context = tracing::Span::current().context();
        let span = context.span();
        let ids = span.span_context();
        if ids.is_valid() && message.properties().get("traceparent").is_none() {
            let parent = format!(
                "00-{}-{}-{:02x}",
                ids.trace_id(),
                ids.span_id(),
                u8::from(ids.is_sampled())
            );
            message.set_property("traceparent", &parent);
            let state = ids.trace_state().header();
            // It comes from whoever called this service, and must not fail the send.
            if !state.is_empty() && !state.contains(char::is_control) {
                message.set_property("tracestate", &state);
            }
        }
        Ok(())
    }
}
