//! Handles each order's events in order, and all orders at once, although they share one queue.

use std::time::Duration;

use rktmq::{Client, Consumer, Filter, Message, NewTopic, Order, Producer};
use tokio::sync::Semaphore;

#[tokio::main]
async fn main() -> anyhow::Result<()> {
    let (name_servers, _testkit) = examples::name_servers().await?;
    let client = Client::connect(name_servers).await?;
    client.create_topic(NewTopic::new("order-steps").queues(1)).await?;
    let producer = Producer::builder(&client, "order-service").build().await?;
    for order in ["order-41", "order-42", "order-43"] {
        for event in ["created", "paid", "shipped"] {
            let message = Message::new("order-steps", format!("{order} {event}"));
            producer.send(message.order_key(order)).await?;
        }
    }
    producer.close().await?;

    let consumer = Consumer::builder(&client, "order-history")
        .subscribe("order-steps", Filter::all())
        .order(Order::Key)
        .build()
        .await?;

    let handled = Semaphore::new(0);
    let running = consumer.run(64, async |message| {
        tokio::time::sleep(Duration::from_millis(100)).await; // the database
        println!("{}", std::str::from_utf8(&message.body)?);
        handled.add_permits(1);
        Ok(())
    });
    let closing = async {
        let _ = handled.acquire_many(9).await; // a service would wait for SIGTERM here
        consumer.close().await
    };
    // `run` goes on while the consumer closes, and returns when it has closed.
    let ((), closed) = tokio::join!(running, closing);
    Ok(closed?)
}
