//! Pops and acks over plain sockets: what the brokers can do when the client reads no record.

use std::io::Write;
use std::net::TcpStream;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Instant;

use anyhow::{Result, ensure};
use bench::read_job::{ReadJob, counted};
use bench::{Frames, Outcome};
use rktmq_producer::protocol::Frame;
use rktmq_producer::protocol::bytes::BytesMut;
use rktmq_producer::protocol::pop::{ANY_QUEUE, AckAll, Acks, MAX_MESSAGES, Pop, Popped};
use rktmq_producer::{Address, Client, ResponseCode};

/// To each broker.
const CONNECTIONS: usize = 2;
const POPS_IN_FLIGHT: usize = 4;
const POP: i32 = 1;
const ACK: i32 = 2;

/// The names and addresses of the topic's masters.
pub(crate) async fn masters(job: &ReadJob) -> Result<Vec<(String, Address)>> {
    let client = Client::connect(&job.name_server).await?;
    let route = client.route(&job.topic).await?;
    let names = route.data().brokers.iter().map(|broker| &broker.broker_name);
    let masters =
        names.filter_map(|name| Some((name.clone(), route.master(name)?.clone()))).collect();
    client.close().await;
    Ok(masters)
}

/// Reads from one thread for each connection.
pub(crate) fn drain(masters: &[(String, Address)], job: &ReadJob) -> Result<Outcome> {
    let (started, popped) = (Instant::now(), AtomicU64::new(0));
    std::thread::scope(|scope| {
        let all = masters.iter().cycle().take(CONNECTIONS * masters.len());
        let threads: Vec<_> =
            all.map(|(name, at)| scope.spawn(|| read(name, at, job, &popped))).collect();
        threads.into_iter().try_for_each(|thread| thread.join().expect("a reader panicked"))
    })?;
    Ok(counted(popped.into_inner(), started.elapsed()))
}

fn read(broker: &str, address: &Address, job: &ReadJob, popped: &AtomicU64) -> Result<()> {
    let socket = TcpStream::connect((address.host(), address.port()))?;
    socket.set_nodelay(true)?;
    let (mut input, mut output) = (Frames::new(&socket), BytesMut::new());
    let pop = Frame::request(&Pop {
        consumer_group: job.group.clone(),
        topic: job.topic.clone(),
        queue_id: ANY_QUEUE,
        max_messages: MAX_MESSAGES,
        invisible_ms: 30_000,
        ..Pop::default()
    });
    let (mut pops, mut acks, mut has_more) = (0, 0, true);
    loop {
        while has_more && pops < POPS_IN_FLIGHT {
            Frame { opaque: POP, ..pop.clone() }.encode(&mut output)?;
            pops += 1;
        }
        if pops + acks == 0 {
            return Ok(());
        }
        (&socket).write_all(&output)?;
        output.clear();
        ensure!(input.fill()?, "the broker closed the connection");
        let mut all = AckAll { broker_name: broker.into(), acks: Vec::new() };
        while let Some(answer) = input.take()? {
            let is_good = matches!(
                answer.response_code(),
                ResponseCode::SUCCESS | ResponseCode::POLLING_TIMEOUT
            );
            ensure!(is_good, "{}", answer.remark);
            if answer.opaque == ACK {
                acks -= 1;
                continue;
            }
            pops -= 1;
            let header: Popped = answer.parse()?;
            has_more = header.rest > Some(0);
            for lot in header.lots()? {
                popped.fetch_add(lot.messages.len() as u64, Relaxed);
                let offsets = lot.messages.iter().map(|(offset, _)| *offset);
                all.acks.push(Acks::new(&job.group, &job.topic, lot.handle, offsets));
            }
        }
        if !all.acks.is_empty() {
            Frame { opaque: ACK, ..Frame::request(&all) }.encode(&mut output)?;
            acks += 1;
        }
    }
}
