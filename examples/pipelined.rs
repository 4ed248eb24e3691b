//! Sends many messages without waiting for each, and still learns what became of every one.

use futures_util::{StreamExt, stream};
use rktmq::producer::Outcome;
use rktmq::{Client, Message, Producer};

#[tokio::main]
async fn main() -> anyhow::Result<()> {
    let (name_servers, _testkit) = examples::name_servers().await?;
    let client = Client::connect(name_servers).await?;
    let producer = Producer::builder(&client, "importer").build().await?;

    let messages = (0..10_000).map(|row| Message::new("imports", format!("row {row}")));
    // Those that wait for a broker at the same time share a request.
    let mut results = stream::iter(messages).map(|message| producer.send(message)).buffered(1024);

    let mut stored = 0;
    while let Some(result) = results.next().await {
        match result {
            Ok(_) => stored += 1,
            Err(error) if error.outcome() == Outcome::NotStored => {
                eprintln!("safe to resend: {error}")
            }
            Err(error) => eprintln!("resend under the same id: {error}"),
        }
    }
    println!("{stored} messages are stored");

    producer.close().await?;
    Ok(())
}
