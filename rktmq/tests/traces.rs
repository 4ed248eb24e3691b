//! One trace, from the sender through the outbox to the handler, at info level.

use std::collections::HashMap;

use opentelemetry_sdk::propagation::TraceContextPropagator;
use opentelemetry_sdk::trace::{InMemorySpanExporter, SdkTracerProvider};
use rktmq::opentelemetry::propagation::TextMapPropagator;
use rktmq::opentelemetry::trace::{SpanKind, TracerProvider};
use rktmq::sqlx::{self, SqlitePool};
use rktmq::testkit::Cluster;
use rktmq::tracing_opentelemetry::{self, OpenTelemetrySpanExt};
use rktmq::{
    BoxError, Client, Consumer, Filter, Message, MessageId, Outbox, Producer, TraceContext,
};
use tracing::Instrument;
use tracing_subscriber::filter::LevelFilter;
use tracing_subscriber::layer::SubscriberExt;

#[tokio::test]
async fn a_handler_is_in_its_senders_trace() -> Result<(), BoxError> {
    let exporter = InMemorySpanExporter::default();
    let provider = SdkTracerProvider::builder().with_simple_exporter(exporter.clone()).build();
    let layer = tracing_opentelemetry::layer().with_tracer(provider.tracer("shop"));
    let subscriber = tracing_subscriber::registry().with(LevelFilter::INFO).with(layer);
    tracing::subscriber::set_global_default(subscriber)?;

    let cluster = Cluster::builder().topic("orders", 1).start().await?;
    let client = Client::connect(cluster.name_server()).await?;
    let producer = Producer::builder(&client, "shop").interceptor(TraceContext).build().await?;
    let folder = tempfile::tempdir()?;
    let url = format!("sqlite://{}/db?mode=rwc", folder.path().display());
    let pool = SqlitePool::connect(&url).await?;
    let outbox = Outbox::new(&pool);
    outbox.create_table().await?;
    let relay = outbox.relay(&producer).await?;

    let checkout = async {
        let mut sql = pool.begin().await?;
        let id = outbox.add(&mut sql, Message::json("orders", &1).tag("paid")).await?;
        let read: MessageId = sqlx::query_scalar("SELECT ?").bind(&id).fetch_one(&mut *sql).await?;
        assert_eq!(read, id);
        outbox.commit(sql).await?;

        let mut headers = HashMap::new();
        TraceContextPropagator::new()
            .inject_context(&tracing::Span::current().context(), &mut headers);
        let mut by_hand = Message::json("orders", &2);
        by_hand.set_property("tracestate", "");
        for (name, value) in &headers {
            by_hand.set_property(name, value);
        }
        producer.send(by_hand).await?;
        Ok::<(), BoxError>(())
    };
    checkout.instrument(tracing::info_span!("checkout")).await?;
    producer.send(Message::json("orders", &3)).await?;

    let consumer = Consumer::builder(&client, "shipping").subscribe("orders", Filter::all());
    let consumer = consumer.build().await?;
    for _ in 0..3 {
        let message = consumer.recv().await.unwrap();
        let number: i64 = message.json()?;
        drop(
            tracing::info_span!(parent: message.span(), "ship", otel.name = format!("ship {number}")),
        );
        message.ack();
    }
    relay.close().await;
    producer.close().await?;

    let spans = exporter.get_finished_spans()?;
    let trace_of = |name: &str| {
        let id = spans.iter().find(|span| span.name == name).unwrap().span_context.trace_id();
        let members = spans.iter().filter(|span| span.span_context.trace_id() == id);
        let mut names: Vec<&str> = members.map(|span| &*span.name).collect();
        names.sort();
        names.join(", ")
    };
    assert_eq!(
        trace_of("checkout"),
        "checkout, process orders, process orders, send orders, send orders, ship 1, ship 2"
    );
    assert_eq!(trace_of("ship 3"), "process orders, send orders, ship 3");
    for (kind, name) in [
        (SpanKind::Consumer, "messaging.consumer.group.name"),
        (SpanKind::Consumer, "messaging.rocketmq.message.tag"),
        (SpanKind::Consumer, "messaging.message.id"),
        (SpanKind::Producer, "messaging.system"),
        (SpanKind::Producer, "messaging.message.body.size"),
        (SpanKind::Producer, "messaging.destination.partition.id"),
        (SpanKind::Producer, "server.port"),
    ] {
        let mut attributes =
            spans.iter().filter(|it| it.span_kind == kind).flat_map(|it| &it.attributes);
        assert!(attributes.any(|attribute| attribute.key.as_str() == name), "{name}");
    }
    Ok(())
}
