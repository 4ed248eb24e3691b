//! Interceptors, spans and logs.

use std::io;

use rktmq_producer::{ClientBuilder, Credentials, ErrorKind, Interceptor, Message, Outcome};
use rktmq_producer::{Producer, Refusal, ResponseCode, Sent};
use rktmq_testkit::{Fault, Version};
use tracing::subscriber::DefaultGuard;
use tracing_subscriber::fmt::format::FmtSpan;

use crate::rig::*;

/// Signs each message, and does what a body tells it.
struct Hook(&'static str, Notes<String>);

impl Interceptor for Hook {
    fn before_send(&self, message: &mut Message) -> Result<(), Refusal> {
        let seen_by = [message.properties().get("seen").unwrap_or(""), self.0].concat();
        message.set_property("seen", &seen_by);
        match &message.body()[..] {
            b"refuse" => return Err("not on a Sunday".into()),
            b"panic before" => panic!("as told"),
            b"spoil" => message.set_property("DELAY", "3"),
            _ => {}
        }
        Ok(())
    }

    fn after_send(&self, sent: &Sent<'_>) {
        assert!(sent.message.body() != "panic after" || self.0 != "a", "as told");
        let result = sent.result.map(|receipt| receipt.is_some()).map_err(|(e, o)| (e.kind(), o));
        self.1.push(format!("{} {result:?} {:?}", self.0, sent.elapsed));
    }
}

async fn hooked() -> (Rig, Notes<String>) {
    let notes = Notes::new();
    let (a, b) = (Hook("a", notes.clone()), Hook("b", notes.clone()));
    (Rig::with(masters(1), |producer| producer.interceptor(a).interceptor(b)).await, notes)
}

#[tokio::test(start_paused = true)]
async fn interceptors_run_in_order_and_once_for_each_message_whatever_the_retries() {
    let (rig, notes) = hooked().await;
    let lost = Fault::error(ResponseCode::MESSAGE_ILLEGAL, "");
    rig.cluster.broker(0).fail_sends([Fault::busy(), Fault::delay(ms(80)), lost]);
    rig.send(order("retried")).await;
    assert_eq!(notes.all(), ["a Ok(true) 100ms", "b Ok(true) 100ms"]);
    rig.fail(order("refused")).await;
    rig.producer.send_oneway(order("one-way")).await.unwrap();
    rig.producer.send_batch(orders(2)).await.unwrap();
    let of_b: Vec<String> = notes.all().into_iter().skip(3).step_by(2).collect();
    let results = ["Err((Illegal, NotStored))", "Ok(false)", "Ok(true)", "Ok(true)"];
    assert_eq!(of_b, results.map(|result| format!("b {result} 0ns")));
    let stored = rig.cluster.messages(TOPIC);
    assert!(stored.iter().map(|message| message.properties().get("seen")).eq([Some("ab"); 4]));
}

#[tokio::test(start_paused = true)]
async fn an_interceptor_that_refuses_spoils_or_panics_costs_at_most_that_message() {
    let (rig, notes) = hooked().await;
    for (body, kind, words) in [
        ("refuse", ErrorKind::Intercepted, "not on a Sunday"),
        ("panic before", ErrorKind::Intercepted, "panicked"),
        ("spoil", ErrorKind::Invalid, "DELAY"),
    ] {
        let error = rig.fail(order(body)).await;
        assert_eq!((error.kind(), error.outcome()), (kind, Outcome::NotStored));
        assert!(error.to_string().contains(words), "{error}");
    }
    assert_eq!(notes.all().len(), 6);
    rig.send_all(["panic after", "fine"].map(order)).await;
    assert_eq!((rig.bodies().len(), notes.all().len()), (2, 9));
}

impl io::Write for Notes<String> {
    fn write(&mut self, line: &[u8]) -> io::Result<usize> {
        self.push(String::from_utf8_lossy(line).into_owned());
        Ok(line.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

/// Every event and every span of this thread, one to a line.
fn capture() -> (Notes<String>, DefaultGuard) {
    prepare_tracing();
    let lines = Notes::new();
    let writer = lines.clone();
    let subscriber = tracing_subscriber::fmt()
        .with_max_level(tracing::Level::TRACE)
        .with_span_events(FmtSpan::CLOSE)
        .with_ansi(false)
        .with_writer(move || writer.clone());
    (lines, tracing::subscriber::set_default(subscriber.finish()))
}

#[tokio::test(start_paused = true)]
async fn a_short_span_covers_each_send() {
    let (lines, _guard) = capture();
    let rig = Rig::start(masters(1)).await;
    let receipt = rig.send(order("private").tag("payment").key("order-42").order_key(0)).await;
    rig.cluster.broker(0).fail_sends([Fault::error(ResponseCode::MESSAGE_ILLEGAL, "")]);
    rig.producer.send_batch(keyed_orders(2)).await.unwrap_err();

    let spans: Vec<String> = lines.all().into_iter().filter(|l| l.contains(" send{")).collect();
    let id = format!("id=\"{}\"", receipt.id());
    let stored = ["INFO send{otel.name=\"send orders\" otel.kind=\"producer\"", &id];
    let failed = ["error.type=Illegal", "otel.status_code=\"error\""];
    assert_eq!(spans.len(), 2);
    for (span, attributes) in spans.iter().zip([stored, failed]) {
        attributes
            .iter()
            .for_each(|attribute| assert!(span.contains(attribute), "{attribute} in {span}"));
    }
    assert!(!lines.all().concat().contains("private"));
}

#[tokio::test(start_paused = true)]
async fn no_secret_reaches_a_log_an_error_or_debug_output() {
    let (shown, _guard) = capture();
    let keys = |secret| Credentials::new("shop", secret).security_token("SECRET-token");
    let mut signatures = Vec::new();
    for cluster in [masters(1), masters(1).version(Version::V4_9_8), masters(1).proxy()] {
        let cluster = cluster.account("shop", "SECRET-key");
        let show = |value: &dyn std::fmt::Debug| shown.push(format!("{value:?}"));
        show(&(&cluster, keys("SECRET-key")));
        let signed = |client: ClientBuilder| {
            let client = client.credentials(keys("SECRET-key"));
            show(&client);
            client
        };
        let rig = Rig::with_client(cluster, signed, |producer| producer.trace()).await;
        let server = rig.cluster.proxy().unwrap_or((*rig.cluster.broker(0)).clone());
        server.fail_sends([Fault::busy(), Fault::disconnect(), Fault::go_away()]);
        let deliveries = rig.enqueue(orders(2)).await;
        show(&(&rig.client, &rig.producer, Producer::builder(&rig.client, GROUP), &deliveries));
        show(&futures_util::future::join_all(deliveries).await);

        show(&rig.client.set_credentials(Credentials::new("", "SECRET-key")));
        rig.client.set_credentials(keys("SECRET-wrong")).unwrap();
        let error = rig.fail(order("x")).await;
        show(&(error.to_string(), &error, error.cause()));
        show(&rig.producer.request(order("x"), secs(1)).await);
        rig.enqueue(orders(2)).await;
        tokio::time::sleep(secs(40)).await;
        show(&(rig.producer.close().await, server.requests()));
        signatures.extend(
            server.requests().iter().map(|r| r.fields.get("Signature").unwrap().to_owned()),
        );
    }
    let shown = shown.all().concat();
    assert!(["an attempt failed", "Denied", "AccessKey"].iter().all(|text| shown.contains(text)));
    assert!(
        !shown.contains("SECRET") && !signatures.iter().any(|signature| shown.contains(signature))
    );
}

#[cfg(feature = "opentelemetry")]
#[tokio::test(start_paused = true)]
async fn the_callers_trace_context_travels_in_the_properties() {
    use opentelemetry::trace::{SpanContext, TraceContextExt, TraceFlags};
    use rktmq_producer::{opentelemetry, tracing_opentelemetry};
    use tracing::Instrument;
    use tracing_opentelemetry::OpenTelemetrySpanExt;
    use tracing_subscriber::layer::SubscriberExt;

    let rig = Rig::with(masters(1), |p| p.interceptor(rktmq_producer::TraceContext)).await;
    let subscriber = tracing_subscriber::registry().with(tracing_opentelemetry::layer());
    let _guard = tracing::subscriber::set_default(subscriber);
    let state = "vendor=x".parse().unwrap();
    let caller =
        SpanContext::new(0xAB_u128.into(), 0xCD_u64.into(), TraceFlags::SAMPLED, true, state);
    let span = tracing::info_span!("checkout");
    span.set_parent(opentelemetry::Context::new().with_remote_span_context(caller)).unwrap();

    let messages = [order("inside"), order("forwarded").property("traceparent", "its-own")];
    rig.send_all(messages).instrument(span).await;
    rig.send(order("outside")).await;
    let stored = rig.cluster.messages(TOPIC);
    let contexts =
        stored.iter().map(|m| ["traceparent", "tracestate"].map(|n| m.properties().get(n)));
    // A tracer that records nothing passes its parent's span id on.
    let parent = "00-000000000000000000000000000000ab-00000000000000cd-01";
    let expected = [[Some(parent), Some("vendor=x")], [Some("its-own"), None], [None, None]];
    assert_eq!(contexts.collect::<Vec<_>>(), expected);
}

#[tokio::test(start_paused = true)]
async fn an_interceptor_annotates_or_refuses_a_transactions_end_and_sees_the_result() {
    use rktmq_producer::{Error, TransactionEnd, TransactionState};

    struct Auditor(Notes<Option<ErrorKind>>);
    impl Interceptor for Auditor {
        fn before_end(&self, end: &TransactionEnd<'_>, remark: &mut String) -> Result<(), Refusal> {
            remark.push_str("audited");
            if end.id == "refused" { Err("not now".into()) } else { Ok(()) }
        }
        fn after_end(&self, _: &TransactionEnd<'_>, result: Result<(), &Error>) {
            self.0.push(result.err().map(Error::kind));
        }
    }

    let results = Notes::new();
    let rig = Rig::with(masters(1), |p| p.interceptor(Auditor(results.clone()))).await;
    let broker = rig.cluster.broker(0);
    for id in ["allowed", "refused"] {
        let address = broker.address();
        let end = TransactionEnd::new(&address, TOPIC, id, TransactionState::Unknown);
        let _ = rig.producer.end_transaction(end).await;
    }
    settle().await;
    assert_eq!(results.all(), [None, Some(ErrorKind::Intercepted)]);
    let ends = broker.requests_of(rktmq_testkit::RequestCode::END_TRANSACTION);
    assert!(ends.iter().map(|end| &end.remark).eq(["audited"]));
}
