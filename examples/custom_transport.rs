//! A transport of one's own. This one counts the bytes of each connection; a tunnel through
//! SOCKS, SSH or a service mesh has the same shape.

use std::io;

use rktmq::{Address, Client, Message, Producer, Stream, Transport, async_trait};
use tokio::net::TcpStream;

struct Metered;

#[async_trait]
impl Transport for Metered {
    async fn connect(&self, address: &Address) -> io::Result<Box<dyn Stream>> {
        let mut socket = TcpStream::connect((address.host(), address.port())).await?;
        socket.set_nodelay(true)?;
        println!("dialled {address}");

        let (client_end, mut our_end) = tokio::io::duplex(64 << 10);
        let address = address.clone();
        tokio::spawn(async move {
            match tokio::io::copy_bidirectional(&mut our_end, &mut socket).await {
                Ok((sent, received)) => println!("{address}: {sent} bytes out, {received} in"),
                Err(error) => println!("{address}: {error}"),
            }
        });
        Ok(Box::new(client_end))
    }
}

#[tokio::main]
async fn main() -> anyhow::Result<()> {
    let (name_servers, _testkit) = examples::name_servers().await?;
    let client = Client::builder(name_servers).transport(Metered).connect().await?;
    let producer = Producer::builder(&client, "tunnelled").build().await?;

    let receipt = producer.send(Message::new("quickstart", "through the tunnel")).await?;
    println!("stored {}", receipt.id());

    producer.close().await?;
    client.close().await;
    // Time for the tunnels to print their counts.
    tokio::time::sleep(std::time::Duration::from_millis(100)).await;
    Ok(())
}
