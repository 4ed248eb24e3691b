//! Receives paid orders, and settles each one: done, try again later, or give up.

use std::time::Duration;

use rktmq::{Client, Consumer, Filter, Message, NewTopic, Producer};

#[tokio::main]
async fn main() -> anyhow::Result<()> {
    let (name_servers, _testkit) = examples::name_servers().await?;
    let client = Client::connect(name_servers).await?;
    client.create_topic(NewTopic::new("paid-orders")).await?;
    let producer = Producer::builder(&client, "order-service").build().await?;
    for order in ["41", "42", "not a number"] {
        producer.send(Message::new("paid-orders", order).tag("paid")).await?;
    }
    producer.close().await?;

    let consumer = Consumer::builder(&client, "shipping")
        .subscribe("paid-orders", Filter::tags(["paid"]))
        .on_event(|event| eprintln!("{event}"))
        .build()
        .await?;

    // A service would run until it is told to stop.
    let mut shipped = 0;
    while shipped < 2 {
        let Some(message) = consumer.recv().await else { break };
        match String::from_utf8_lossy(&message.body).parse::<u64>() {
            Err(_) => message.dead_letter(),
            Ok(42) if message.attempt() == 1 => {
                println!("order 42 is not packed yet");
                message.retry_after(Duration::from_secs(1));
            }
            Ok(order) => {
                println!("shipped order {order}");
                shipped += 1;
                message.ack();
            }
        }
    }

    consumer.close().await?;
    Ok(())
}
