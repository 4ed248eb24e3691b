//! What the `metrics` facade is told.

use std::sync::Arc;

use metrics::{Counter, CounterFn, Gauge, GaugeFn, Histogram, HistogramFn};
use metrics::{Key, KeyName, Metadata, Recorder, SharedString, Unit};
use rktmq_producer::ResponseCode;
use rktmq_testkit::Fault;

use crate::rig::*;

/// Every value that a meter is given, under its name and its labels' values.
struct Readings(Notes<(String, f64)>);

struct Meter(String, Notes<(String, f64)>);

impl Readings {
    fn meter(&self, key: &Key) -> Arc<Meter> {
        let labels: Vec<&str> = key.labels().map(|label| label.value()).collect();
        Meter(format!("{} {}", key.name(), labels.join(" ")), self.0.clone()).into()
    }

    fn of(&self, meter: &str) -> Vec<f64> {
        self.0.all().into_iter().filter(|note| note.0 == meter).map(|note| note.1).collect()
    }

    fn sum(&self, meter: &str) -> f64 {
        self.of(meter).iter().sum()
    }
}

impl Recorder for Readings {
    fn describe_counter(&self, _: KeyName, _: Option<Unit>, _: SharedString) {}

    fn describe_gauge(&self, _: KeyName, _: Option<Unit>, _: SharedString) {}

    fn describe_histogram(&self, _: KeyName, _: Option<Unit>, _: SharedString) {}

    fn register_counter(&self, key: &Key, _: &Metadata<'_>) -> Counter {
        Counter::from_arc(self.meter(key))
    }

    fn register_gauge(&self, key: &Key, _: &Metadata<'_>) -> Gauge {
        Gauge::from_arc(self.meter(key))
    }

    fn register_histogram(&self, key: &Key, _: &Metadata<'_>) -> Histogram {
        Histogram::from_arc(self.meter(key))
    }
}

impl HistogramFn for Meter {
    fn record(&self, value: f64) {
        self.1.push((self.0.clone(), value));
    }
}

impl CounterFn for Meter {
    fn increment(&self, value: u64) {
        self.record(value as f64);
    }

    fn absolute(&self, _: u64) {
        panic!("the producers of a group could not share such a counter");
    }
}

impl GaugeFn for Meter {
    fn increment(&self, value: f64) {
        self.record(value);
    }

    fn decrement(&self, value: f64) {
        self.record(-value);
    }

    fn set(&self, value: f64) {
        self.record(value);
    }
}

#[tokio::test(start_paused = true)]
async fn results_retries_latency_batches_memory_and_broker_state_are_measured() {
    let readings = Readings(Notes::new());
    let _guard = metrics::set_default_local_recorder(&readings);
    let rig = Rig::with(masters(1), |producer| producer.retry_unknown(false).trace()).await;
    rig.cluster.broker(0).fail_sends([
        Fault::busy(),
        Fault::delay(ms(230)),
        Fault::error(ResponseCode::FLUSH_DISK_TIMEOUT, "").after_storing(),
        Fault::error(ResponseCode::SYSTEM_ERROR, ""),
    ]);
    // An explicit batch, because the first messages to a broker would not be batched.
    let batch = tokio::spawn({
        let producer = rig.producer.clone();
        async move { producer.send_batch(keyed_orders(3)).await }
    });
    settle().await;
    assert_eq!(readings.sum("rktmq_buffered_bytes shop"), 3.0 * 512.0);
    batch.await.unwrap().unwrap();
    rig.send(order("weak")).await;
    rig.fail(order("unknown")).await;
    rig.fail(order("")).await;
    rig.producer.send_oneway(order("one-way")).await.unwrap();
    rig.producer.close().await.unwrap();

    let results = ["stored", "stored_weakly", "maybe_stored", "not_stored", "written"];
    let counts = results.map(|result| readings.sum(&format!("rktmq_messages_total shop {result}")));
    assert_eq!(counts, [3.0, 1.0, 1.0, 1.0, 1.0]);
    assert_eq!(readings.sum("rktmq_retries_total shop"), 3.0);
    assert_eq!(readings.sum("rktmq_dropped_traces_total shop"), 4.0);
    assert_eq!(readings.of("rktmq_send_seconds shop")[..3], [0.25; 3]);
    assert_eq!(readings.of("rktmq_request_messages shop"), [3.0, 3.0, 1.0, 1.0, 1.0]);
    assert_eq!(readings.sum("rktmq_buffered_bytes shop"), 0.0);
    assert_eq!(readings.of("rktmq_broker_state shop broker-a"), [1.0, 0.0, 2.0]);
}
