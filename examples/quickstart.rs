//! Sends three messages and prints their receipts.

use rktmq::{Client, Message, Producer};

#[tokio::main]
async fn main() -> anyhow::Result<()> {
    let (name_servers, _testkit) = examples::name_servers().await?;
    let client = Client::connect(name_servers).await?;
    let producer = Producer::builder(&client, "quickstart").build().await?;

    for order in 1..=3 {
        let message = Message::new("quickstart", format!("order {order} is paid"))
            .tag("payment")
            .key(format!("order-{order}"));
        let receipt = producer.send(message).await?;
        let (id, queue, offset) = (receipt.id(), receipt.queue(), receipt.queue_offset());
        println!("stored {id} in queue {queue} at offset {offset}");
    }

    producer.close().await?;
    Ok(())
}
