//! What the tests share.

mod reader;
mod site;
mod tap;
mod wire;

use std::fmt::Debug;
use std::time::Duration;

use anyhow::{Result, bail};
use rktmq_producer::protocol::Frame;
use rktmq_producer::protocol::heartbeat::{Heartbeat, ProducerData};
use rktmq_producer::{Address, Client};
use rktmq_producer::{ErrorKind, Message, Outcome, Producer, Receipt, SendError};
use tokio::time::{Instant, sleep};
use xtask::java::Received;

pub(crate) use self::reader::{Reader, numbers};
pub(crate) use self::site::{Profile, Site};
pub(crate) use self::tap::Tap;
pub(crate) use self::wire::Wire;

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

/// Stores one message on each broker, and returns their number. A producer batches only after
/// that, since it must first learn the broker's version and that the topic takes such messages.
pub(crate) async fn warm_up(producer: &Producer, topic: &str) -> Result<usize> {
    let mut queues = producer.queues(topic).await?;
    queues.retain(|queue| queue.id == 0);
    for queue in &queues {
        producer.send(Message::new(topic, "warm-up").queue(queue.clone())).await?;
    }
    Ok(queues.len())
}

/// Sends a message that must be refused for this reason.
pub(crate) async fn refusal(producer: &Producer, message: Message, kind: ErrorKind) -> SendError {
    let error = producer.send(message).await.expect_err("the message must be refused");
    assert_eq!((error.kind(), error.outcome()), (kind, Outcome::NotStored), "{error}");
    error
}

/// The stored message that a receipt is for. It must be where the receipt says.
#[track_caller]
pub(crate) fn stored<'a>(messages: &'a [Received], receipt: &Receipt) -> &'a Received {
    let found = messages.iter().find(|message| message.id == receipt.id().as_str());
    let found = found.unwrap_or_else(|| panic!("no message for {receipt:?}"));
    let queue = receipt.queue();
    assert_eq!(
        (&*found.broker, found.queue, found.offset as i64),
        (&*queue.broker, queue.id, receipt.queue_offset())
    );
    assert_eq!(Some(&found.offset_id), receipt.offset_id().map(|id| id.to_string()).as_ref());
    found
}

/// Bytes that do not compress.
pub(crate) fn noise(length: usize) -> Vec<u8> {
    let mut bytes = vec![0; length];
    fastrand::Rng::with_seed(length as u64).fill(&mut bytes);
    bytes
}

/// Sends a frame as it is, and returns the response whatever its code.
pub(crate) async fn exchange(client: &Client, server: &Address, frame: Frame) -> Result<Frame> {
    Ok(client.link().request(server, frame, client.link().deadline()).await?)
}

/// Joins a producer group on one broker, for as long as the connection lasts.
pub(crate) async fn join(client: &Client, broker: &Address, group: &str) -> Result<()> {
    let producers = vec![ProducerData { group: group.into() }];
    let heartbeat = Heartbeat { client_id: client.id().into(), producers, consumers: Vec::new() };
    Ok(client.call(broker, &heartbeat).await?)
}
