//! rktmq's member, with default settings. `xtask/java/ChaosMember.java` does the same.

use std::time::Duration;

use anyhow::Result;
use rktmq_consumer::{BoxError, Client, Consumer, Envelope, Filter, Order};
use tokio::task::{JoinSet, spawn_blocking};

use super::delivery::{Delivery, epoch_micros};

/// A handler takes this long, so that every restart meets running ones.
pub(crate) const HANDLER_MILLIS: u64 = 2;
/// As many as Java has threads.
pub(crate) const CONCURRENCY: usize = 20;

/// Reads the topic in two groups, prints each delivery, and closes when standard input ends.
#[tokio::main]
pub(crate) async fn run(topic: &str) -> Result<()> {
    let client = Client::from_env().await?;
    let (mut consumers, mut loops) = (Vec::new(), JoinSet::new());
    for (group, ordered) in [("unordered", false), ("ordered", true)] {
        let consumer = Consumer::builder(&client, format!("{topic}-{group}"))
            .subscribe(topic, Filter::all())
            .order(if ordered { Order::Key } else { Order::None })
            .build()
            .await?;
        consumers.push(consumer.clone());
        loops.spawn(async move {
            consumer.run(CONCURRENCY, async move |message| handle(message, ordered).await).await
        });
    }
    println!("ready");
    spawn_blocking(|| std::io::read_to_string(std::io::stdin())).await??;
    for consumer in consumers {
        consumer.close().await?;
    }
    loops.join_all().await;
    Ok(())
}

/// Prints the delivery of one of the load's messages.
pub(crate) async fn handle(message: Envelope, ordered: bool) -> Result<(), BoxError> {
    tokio::time::sleep(Duration::from_millis(HANDLER_MILLIS)).await;
    let (key, number) = str::from_utf8(&message.body)?.split_once(' ').ok_or("a strange body")?;
    let queue = message.queue();
    let delivery = Delivery {
        ordered,
        key: key.parse()?,
        number: number.parse()?,
        stored_millis: message.store_timestamp,
        handled_micros: epoch_micros(),
        record: format!("{}/{}/{}", queue.broker_name, queue.queue_id, message.queue_offset).into(),
    };
    // The line is in the pipe before the ack, so SIGKILL cannot hide a delivery.
    println!("{delivery}");
    Ok(())
}
