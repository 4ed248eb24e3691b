//! The outbox's gauges.

use std::collections::HashMap;
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};
use std::sync::{Arc, Mutex};

use anyhow::Result;
use metrics::{Counter, Gauge, Histogram, Key, KeyName, Metadata, Recorder, SharedString, Unit};

use crate::shop::Shop;
use crate::support::*;

#[derive(Default)]
struct Gauges(Mutex<HashMap<String, Arc<AtomicU64>>>);

impl Gauges {
    fn get(&self, name: &str) -> Option<f64> {
        self.0.lock().unwrap().get(name).map(|bits| f64::from_bits(bits.load(SeqCst)))
    }
}

impl Recorder for Gauges {
    fn describe_counter(&self, _: KeyName, _: Option<Unit>, _: SharedString) {}
    fn describe_gauge(&self, _: KeyName, _: Option<Unit>, _: SharedString) {}
    fn describe_histogram(&self, _: KeyName, _: Option<Unit>, _: SharedString) {}

    fn register_counter(&self, _: &Key, _: &Metadata<'_>) -> Counter {
        Counter::noop()
    }

    fn register_gauge(&self, key: &Key, _: &Metadata<'_>) -> Gauge {
        Gauge::from_arc(self.0.lock().unwrap().entry(key.name().into()).or_default().clone())
    }

    fn register_histogram(&self, _: &Key, _: &Metadata<'_>) -> Histogram {
        Histogram::noop()
    }
}

#[tokio::test]
async fn a_waiting_relay_reports_the_backlog_too() -> Result<()> {
    let gauges = Gauges::default();
    let _recording = metrics::set_default_local_recorder(&gauges);
    let shop = Shop::new(|same| same).await?;
    let outbox = shop.outbox().await?;
    shop.publish(&outbox, ordered("a", 0..3)).await?;
    shop.run(
        "UPDATE rktmq_outbox SET state = 'failed', since_ms = since_ms - 600000 WHERE seq = 1;
         INSERT INTO rktmq_outbox_lease VALUES (1, 1, unixepoch() * 1000 + 10000)",
    )
    .await?;
    let _relay = outbox.relay(&shop.producer().await?).await?;

    let age = || gauges.get("rktmq_outbox_backlog_age_seconds");
    until("the gauges", async || age().is_some()).await;
    assert!((600.0..700.0).contains(&age().unwrap()), "{:?}", age());
    assert_eq!(gauges.get("rktmq_outbox_backlog_messages"), Some(3.0));
    assert_eq!(gauges.get("rktmq_outbox_failed_messages"), Some(1.0));
    Ok(())
}
