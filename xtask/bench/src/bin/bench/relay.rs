//! A longer round trip between any client and the brokers, also under TLS.
//!
//! Brokers listen on 127.0.0.1 but advertise [`HOST`], where the relay listens on the same ports.

use std::io::{self, Read, Write};
use std::net::{Ipv4Addr, Shutdown, TcpListener, TcpStream};
use std::sync::mpsc;
use std::thread;
use std::time::{Duration, Instant};

/// Linux routes all of 127/8 to loopback.
pub(crate) const HOST: Ipv4Addr = Ipv4Addr::new(127, 0, 0, 2);

/// Relays one port for as long as this process runs.
pub(crate) fn start(port: u16, round_trip: Duration) -> io::Result<()> {
    let listener = TcpListener::bind((HOST, port))?;
    thread::spawn(move || {
        for client in listener.incoming().map_while(Result::ok) {
            if let Err(error) = connect(client, port, round_trip) {
                eprintln!("relay: {error}");
            }
        }
    });
    Ok(())
}

/// Answers bear the whole delay. A client cannot tell, and requests then need no buffer.
fn connect(client: TcpStream, port: u16, round_trip: Duration) -> io::Result<()> {
    let broker = TcpStream::connect((Ipv4Addr::LOCALHOST, port))?;
    client.set_nodelay(true)?;
    broker.set_nodelay(true)?;
    let (mut from_client, mut to_broker) = (client.try_clone()?, broker.try_clone()?);
    thread::spawn(move || {
        // Either side may reset its connection as it exits.
        let _ = io::copy(&mut from_client, &mut to_broker);
        let _ = to_broker.shutdown(Shutdown::Both);
    });

    let (mut from_broker, mut to_client) = (broker, client);
    let (sender, chunks) = mpsc::channel::<(Instant, Vec<u8>)>();
    thread::spawn(move || {
        let mut buffer = vec![0; 128 << 10];
        while let Ok(count @ 1..) = from_broker.read(&mut buffer) {
            if sender.send((Instant::now() + round_trip, buffer[..count].to_vec())).is_err() {
                break;
            }
        }
    });
    thread::spawn(move || {
        for (due, chunk) in chunks {
            thread::sleep(due.saturating_duration_since(Instant::now()));
            if to_client.write_all(&chunk).is_err() {
                break;
            }
        }
        let _ = to_client.shutdown(Shutdown::Both);
    });
    Ok(())
}
