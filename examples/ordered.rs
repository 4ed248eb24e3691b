//! Keeps each order's events in order, while all orders are sent at once.

use rktmq::{Client, Message, Producer};

#[tokio::main]
async fn main() -> anyhow::Result<()> {
    let (name_servers, _testkit) = examples::name_servers().await?;
    let client = Client::connect(name_servers).await?;
    let producer = Producer::builder(&client, "order-service")
        .on_queues_changed(|topic, old, new| {
            eprintln!("{topic} went from {} queues to {}, so keys move", old.len(), new.len());
        })
        .build()
        .await?;

    let mut deliveries = Vec::new();
    for event in ["created", "paid", "shipped"] {
        for order in ["order-41", "order-42"] {
            let message = Message::new("order-events", event).order_key(order);
            deliveries.push((order, event, producer.enqueue(message).await?));
        }
    }

    // If one fails for good, the later events of its order fail too instead of overtaking it.
    for (order, event, delivery) in deliveries {
        let receipt = delivery.await?;
        println!("{order} {event}: queue {} offset {}", receipt.queue(), receipt.queue_offset());
    }

    producer.close().await?;
    Ok(())
}
