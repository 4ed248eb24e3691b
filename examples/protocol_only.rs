//! Sends one message with `rktmq-protocol` alone, over blocking sockets.

use std::io::{Read, Write};
use std::net::TcpStream;
use std::time::{Duration, UNIX_EPOCH};

use anyhow::{Context, ensure};
use rktmq_protocol::bytes::BytesMut;
use rktmq_protocol::header::GetRoute;
use rktmq_protocol::name::AUTO_CREATE_TOPIC;
use rktmq_protocol::{Frame, IdGenerator, Message, Prepared, Request, ResponseCode, SendRequest};

fn main() -> anyhow::Result<()> {
    // Only the testkit needs a runtime.
    let runtime = tokio::runtime::Runtime::new()?;
    let (name_servers, _testkit) = runtime.block_on(examples::name_servers())?;
    let name_server = name_servers.split(';').next().unwrap_or_default();

    // The brokers on this route create a topic at its first message.
    let route = call(name_server, &GetRoute { topic: AUTO_CREATE_TOPIC.into() })?;
    let queues = route.write_queues()?;
    let queue = queues.first().context("no writable queue")?;
    let broker = route.broker(&queue.broker).and_then(|broker| broker.master());

    let now_ms = UNIX_EPOCH.elapsed()?.as_millis() as i64;
    let message = Message::new("quickstart", "sent by hand").tag("payment");
    let message = Prepared::new(message, IdGenerator::new().next(now_ms));
    let request = SendRequest::new("by-hand", queue, now_ms, [&message])?;
    let stored = call(broker.context("no master")?, &request)?;

    println!("stored {} in queue {queue} at offset {}", message.id(), stored.queue_offset);
    Ok(())
}

/// One request on a connection of its own.
fn call<R: Request>(address: &str, request: &R) -> anyhow::Result<R::Response> {
    let mut socket = TcpStream::connect(address)?;
    socket.set_read_timeout(Some(Duration::from_secs(10)))?;
    let mut buffer = BytesMut::new();
    Frame::request(request).encode(&mut buffer)?;
    socket.write_all(&buffer.split())?;

    loop {
        if let Some(response) = Frame::decode(&mut buffer)? {
            let code = response.response_code();
            ensure!(
                code == ResponseCode::SUCCESS,
                "{address} answered {code}: {:?}",
                response.remark
            );
            return Ok(response.parse()?);
        }
        let mut chunk = [0; 4096];
        let count = socket.read(&mut chunk)?;
        ensure!(count > 0, "{address} closed the connection");
        buffer.extend_from_slice(&chunk[..count]);
    }
}
