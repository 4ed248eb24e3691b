//! rktmq's worker, with default settings but for the order. It prints what its monitoring would show.

use std::time::Duration;

use anyhow::Result;
use metrics_exporter_prometheus::{PrometheusBuilder, PrometheusHandle};
use rktmq_consumer::{BoxError, Client, Consumer, Envelope, Filter, Order};
use tokio::task::spawn_blocking;
use tokio::time::sleep;

use crate::consumers::delivery::epoch_micros;
use crate::consumers::member::{self, CONCURRENCY};

/// The gauges to alert on, each with the value above which it is an alarm.
const ALERTS: [(&str, f64); 2] =
    [("rktmq_consumer_oldest_unfinished_seconds", 5.0), ("rktmq_consumer_unread_queues", 0.0)];

pub(super) fn group(topic: &str) -> String {
    format!("{topic}-rktmq")
}

/// Closes when standard input ends.
#[tokio::main]
pub(crate) async fn run(topic: &str) -> Result<()> {
    let metrics = PrometheusBuilder::new().install_recorder()?;
    let builder = Consumer::builder(&Client::from_env().await?, group(topic));
    let consumer = builder.subscribe(topic, Filter::all()).order(Order::Key).build().await?;
    println!("ready");
    let closing = async {
        tokio::select! {
            () = monitor(&consumer, &metrics) => {}
            _ = spawn_blocking(|| std::io::read_to_string(std::io::stdin())) => {}
        }
        // A hung handler is cancelled, which the close reports.
        let _ = consumer.close().await;
    };
    tokio::join!(consumer.run(CONCURRENCY, handle), closing);
    Ok(())
}

async fn handle(message: Envelope) -> Result<(), BoxError> {
    let Some(until) = message.text()?.strip_prefix("sick ") else {
        return member::handle(message, true).await;
    };
    let left = until.parse::<i64>()? - epoch_micros() / 1000;
    sleep(Duration::from_millis(left.max(0) as u64)).await;
    Ok(())
}

async fn monitor(consumer: &Consumer, metrics: &PrometheusHandle) {
    loop {
        sleep(Duration::from_secs(1)).await;
        if let Err(error) = consumer.check_health().await {
            println!("health: {error}");
        }
        for line in metrics.render().lines().filter(|line| is_alarm(line)) {
            println!("metric: {line}");
        }
    }
}

fn is_alarm(line: &str) -> bool {
    let value = line.rsplit(' ').next().and_then(|value| value.parse::<f64>().ok());
    ALERTS.iter().any(|(name, most)| line.starts_with(name) && value > Some(*most))
}
