//! What the tests share.

mod site;
mod tap;

use std::fmt::Debug;
use std::time::Duration;

use anyhow::{Result, bail};
use rktmq_producer::{Message, Producer, Receipt};
use tokio::time::{Instant, sleep};

pub(crate) use self::site::{Profile, Site};
pub(crate) use self::tap::Tap;

/// The limit for anything that should succeed. Cold JVMs on a busy machine are slow.
pub(crate) const PATIENCE: Duration = Duration::from_secs(60);

/// Asks until `probe` gives an answer that `wanted` accepts, and returns that.
pub(crate) async fn until<T: Debug>(
    what: &str,
    probe: impl AsyncFn() -> Result<T>,
    wanted: impl Fn(&T) -> bool,
) -> Result<T> {
    let deadline = Instant::now() + PATIENCE;
    loop {
        match probe().await {
            Ok(answer) if wanted(&answer) => return Ok(answer),
            last if Instant::now() > deadline => {
                bail!("waited in vain for {what}; last saw {:.2000}", format!("{last:?}"))
            }
            _ => sleep(Duration::from_millis(100)).await,
        }
    }
}

/// Enqueues all the messages before it waits for any, which lets the producer batch them.
pub(crate) async fn pipeline(
    producer: &Producer,
    messages: impl IntoIterator<Item = Message>,
) -> Result<Vec<Receipt>> {
    let mut deliveries = Vec::new();
    for message in messages {
        deliveries.push(producer.enqueue(message).await?);
    }
    let mut receipts = Vec::new();
    for delivery in deliveries {
        receipts.push(delivery.await?);
    }
    Ok(receipts)
}
