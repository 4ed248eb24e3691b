//! What the spans of producers and consumers share.
//!
//! A span's fields are repeated in every log line within it, so they are few. The attributes of
//! OpenTelemetry's messaging conventions go to the exporter alone.

use tracing::Level;
use tracing::level_filters::LevelFilter;

#[cfg(feature = "opentelemetry")]
pub use self::exported::{describe, follow_sender, set};

/// A span costs more than a send, so only a build that exports spans has them at info level.
pub const LEVEL: Level = if cfg!(feature = "opentelemetry") { Level::INFO } else { Level::DEBUG };

/// Ask this first. Where a crate such as sqlx has turned on the feature `log` of `tracing`, `span!`
/// works out its fields even if there is no subscriber.
#[inline]
pub fn may_be_wanted() -> bool {
    LEVEL <= LevelFilter::current()
}

#[cfg(feature = "opentelemetry")]
mod exported {
    use opentelemetry::trace::{SpanContext, SpanId, TraceContextExt, TraceFlags, TraceId};
    use opentelemetry::{Context, Value};
    use rktmq_protocol::Properties;
    use rktmq_protocol::property::KEYS;
    use tracing::Span;
    use tracing_opentelemetry::OpenTelemetrySpanExt;

    /// Sets an attribute that is text.
    pub fn set(span: &Span, name: &'static str, value: impl ToString) {
        span.set_attribute(name, Value::from(value.to_string()));
    }

    /// Sets the attributes that a span has whether its message is sent or processed.
    pub fn describe(
        span: &Span,
        operation: &'static str,
        client_id: &str,
        topic: &str,
        properties: Properties<'_>,
    ) {
        span.set_attribute("messaging.system", "rocketmq");
        span.set_attribute("messaging.operation.name", operation);
        span.set_attribute("messaging.operation.type", operation);
        set(span, "messaging.client.id", client_id);
        set(span, "messaging.destination.name", topic);
        if let Some(tag) = properties.tag() {
            set(span, "messaging.rocketmq.message.tag", tag);
        }
        if let Some(keys) = properties.get(KEYS) {
            set(span, "messaging.rocketmq.message.keys", keys);
        }
    }

    /// Makes the span a child of the one that the message names, if it names one.
    pub fn follow_sender(span: &Span, properties: Properties<'_>) {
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
