//! What a row keeps of its message, and rows that other programs have written.

use anyhow::Result;
use rktmq_transaction::opentelemetry;
use rktmq_transaction::opentelemetry::trace::{SpanContext, TraceContextExt, TraceFlags};
use rktmq_transaction::sqlx::{self, AssertSqlSafe};
use rktmq_transaction::tracing_opentelemetry::{self, OpenTelemetrySpanExt};
use tracing::Instrument;
use tracing_subscriber::layer::SubscriberExt;

use crate::shop::Shop;
use crate::support::*;

#[tokio::test]
async fn a_row_carries_its_callers_trace_to_a_relay_that_starts_later() -> Result<()> {
    let shop = Shop::new(|same| same).await?;
    let outbox = shop.outbox().await?;
    let subscriber = tracing_subscriber::registry().with(tracing_opentelemetry::layer());
    let _guard = tracing::subscriber::set_default(subscriber);
    let (trace, parent) = (0xAB_u128.into(), 0xCD_u64.into());
    let caller = SpanContext::new(trace, parent, TraceFlags::SAMPLED, true, Default::default());
    let span = tracing::info_span!("checkout");
    span.set_parent(opentelemetry::Context::new().with_remote_span_context(caller)).unwrap();
    shop.publish(&outbox, [order("x")]).instrument(span).await?;

    shop.outbox().await?.relay(&shop.producer().await?).await?.close().await;
    let stored = shop.cluster.messages(TOPIC).remove(0);
    let expected = "00-000000000000000000000000000000ab-00000000000000cd-01";
    assert_eq!(stored.properties().get("traceparent"), Some(expected));
    Ok(())
}

#[tokio::test]
async fn an_unstored_order_key_picks_its_queue_and_is_not_published() -> Result<()> {
    let shop = Shop::new(|same| same).await?;
    let outbox = shop.outbox().await?;
    shop.publish(
        &outbox,
        [order("0").unstored_order_key("secret"), order("1").order_key("secret")],
    )
    .await?;
    outbox.relay(&shop.producer().await?).await?.close().await;
    let [hidden, shown] = &shop.cluster.messages(TOPIC)[..] else { panic!("not two messages") };
    assert_eq!(hidden.queue_id, shown.queue_id);
    assert!(shown.properties().as_str().contains("secret"));
    let properties = hidden.properties().as_str();
    assert!(!properties.contains("secret") && !properties.contains("RKTMQ_UN"), "{properties}");
    Ok(())
}

#[tokio::test]
async fn a_row_needs_no_properties_and_no_hash() -> Result<()> {
    let shop = Shop::new(|same| same).await?;
    let outbox = shop.outbox().await?;
    shop.publish(&outbox, ordered("a", 0..2)).await?;
    shop.run("UPDATE rktmq_outbox SET properties = NULL, key_hash = NULL").await?;
    let _relay = outbox.relay(&shop.producer().await?).await?;
    shop.outbox_is(&["sent"; 2]).await;
    assert_eq!(bodies(&shop.cluster), ["a0", "a1"]);
    Ok(())
}

#[tokio::test]
async fn each_malformed_row_is_parked_with_its_cause_and_harms_no_other() -> Result<()> {
    let damages = [
        ("body = NULL", "body is NULL"),
        ("body = X''", "empty"),
        ("body = zeroblob(5000000)", "body"),
        ("topic = 'it''s'", "topic"),
        ("topic = ''", "topic"),
        ("topic = CAST(X'FF' AS TEXT)", "utf-8"),
        ("id = 'two words'", "id"),
        ("id = ''", "id"),
        ("flag = 1 << 40", "flag"),
        ("properties = '{\"tag\": 1}'", "0x01"),
        ("properties = X'FF'", "UTF-8"),
        ("key_type = 'uuid', order_key = 'a'", "key_type"),
        ("key_type = 'int', order_key = 'b'", "key_type"),
        ("order_key = 'c'", "key_type"),
        ("key_type = 'text', order_key = X'FF'", "utf-8"),
        ("queue_id = -1", "queue_id"),
        ("queue_id = 0", "queue"),
    ];
    let shop = Shop::new(|same| same).await?;
    let outbox = shop.outbox().await?;
    shop.publish(&outbox, vec![order("x"); damages.len() + 1]).await?;
    for (seq, (damage, _)) in (1..).zip(damages) {
        let sql = format!("UPDATE rktmq_outbox SET {damage} WHERE seq = {seq}");
        sqlx::raw_sql(AssertSqlSafe(sql)).execute(&shop.pool).await?;
    }
    let _relay = outbox.relay(&shop.producer().await?).await?;
    shop.outbox_is(&[vec!["failed"; damages.len()], vec!["sent"]].concat()).await;

    let failed = outbox.failed(100).await?;
    assert_eq!(failed.len(), damages.len());
    for (failed, (damage, cause)) in failed.iter().zip(damages) {
        assert!(failed.error.contains(cause), "{damage}: {}", failed.error);
    }
    assert_eq!(bodies(&shop.cluster), ["x"]);
    Ok(())
}
