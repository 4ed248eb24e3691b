//! Closes an order that is still unpaid after a delay, by sending the deadline as a message.

use std::collections::HashSet;
use std::time::Duration;

use anyhow::Context;
use rktmq::{Client, DelayLevel, Message, Producer, Receipt, StoredMessage};

const TOPIC: &str = "payment-deadlines";

#[tokio::main]
async fn main() -> anyhow::Result<()> {
    let (name_servers, _testkit) = examples::name_servers().await?;
    let client = Client::connect(name_servers).await?;
    client.create_topic(TOPIC).await?;
    let producer = Producer::builder(&client, "order-service").build().await?;

    let mut receipts = Vec::new();
    for order in ["order-41", "order-42"] {
        // A shop would take MINUTES_30. On 5.x, `deliver_after` takes any duration.
        let deadline = Message::new(TOPIC, order).delay_level(DelayLevel::SECONDS_1);
        receipts.push(producer.send(deadline).await?);
    }
    let paid = HashSet::from(["order-41"]);

    for receipt in receipts {
        let due = tokio::time::timeout(Duration::from_secs(30), wait_for(&client, &receipt));
        let message = due.await.context("the deadline never came")??;
        match str::from_utf8(&message.body)? {
            order if paid.contains(order) => println!("{order} was paid in time"),
            order => println!("{order} is unpaid: closing it"),
        }
    }

    producer.close().await?;
    Ok(())
}

/// Stands in for the service's consumer.
async fn wait_for(client: &Client, receipt: &Receipt) -> anyhow::Result<StoredMessage> {
    let mut offset = 0;
    loop {
        let pulled = client.pull(TOPIC, receipt.queue(), offset, 32).await?;
        if let Some(due) = pulled.messages.into_iter().find(|due| due.id() == receipt.id().as_str())
        {
            return Ok(due);
        }
        offset = pulled.next_offset;
        tokio::time::sleep(Duration::from_millis(100)).await;
    }
}
