//! Brokers that count messages, acknowledge them and keep nothing. Each is a name server too.

use std::io::Write;
use std::net::{Ipv4Addr, SocketAddr, TcpListener, TcpStream};
use std::sync::Arc;
use std::sync::atomic::{AtomicI64, Ordering::Relaxed};
use std::thread;

use anyhow::{Context, Result};
use rktmq_producer::protocol::bytes::BytesMut;
use rktmq_producer::protocol::header::{GetMaxOffset, OffsetResponse, SendResponse};
use rktmq_producer::protocol::route::{BrokerData, ClusterInfo, QueueData, TopicRoute, perm};
use rktmq_producer::protocol::{Frame, RequestCode, ResponseCode, SendRequest};

use crate::job::QUEUES;
use crate::replay::Frames;

/// Answers are as long as a real broker's, so that they cost the client as much.
const OFFSET_ID: &str = "7F00000100002A9F0000000000000000,";

struct Broker {
    route: TopicRoute,
    /// The messages in each queue, over all topics.
    counts: [AtomicI64; QUEUES as usize],
}

/// Starts the threads that serve, and returns the name server address.
pub(crate) fn start(advertised_host: Ipv4Addr, brokers: u8) -> Result<SocketAddr> {
    let listeners = (0..brokers).map(|_| TcpListener::bind("127.0.0.1:0"));
    let listeners: Vec<TcpListener> = listeners.collect::<Result<_, _>>()?;
    let name_server = listeners[0].local_addr()?;
    let mut route = TopicRoute::default();
    let names =
        ["a".into(), "b".into()].into_iter().chain((2..).map(|number: u8| number.to_string()));
    for (listener, name) in listeners.iter().zip(names.map(|name: String| format!("broker-{name}")))
    {
        route.queues.push(QueueData {
            broker_name: name.clone(),
            read_queues: QUEUES,
            write_queues: QUEUES,
            perm: perm::READ | perm::WRITE,
            topic_sys_flag: 0,
        });
        let addresses =
            [(0, format!("{advertised_host}:{}", listener.local_addr()?.port()))].into();
        route.brokers.push(BrokerData { cluster: "sink".into(), broker_name: name, addresses });
    }
    for listener in listeners {
        let broker = Arc::new(Broker { route: route.clone(), counts: Default::default() });
        thread::spawn(move || {
            for socket in listener.incoming().map_while(Result::ok) {
                let broker = broker.clone();
                thread::spawn(move || broker.serve(&socket).map_err(|e| eprintln!("sink: {e:#}")));
            }
        });
    }
    Ok(name_server)
}

impl Broker {
    fn serve(&self, mut socket: &TcpStream) -> Result<()> {
        socket.set_nodelay(true)?;
        let (mut input, mut output) = (Frames::new(socket), BytesMut::new());
        // A client that exits may reset its connection.
        while input.fill().unwrap_or(false) {
            while let Some(request) = input.take()? {
                let answer = self.answer(&request)?;
                if !request.is_oneway() {
                    answer.encode(&mut output)?;
                }
            }
            socket.write_all(&output)?;
            output.clear();
        }
        Ok(())
    }

    fn answer(&self, request: &Frame) -> Result<Frame> {
        let success = ResponseCode::SUCCESS;
        let queue = |id: usize| self.counts.get(id).context("there is no such queue");
        Ok(match request.request_code() {
            RequestCode::SEND_MESSAGE_V2 | RequestCode::SEND_BATCH_MESSAGE => {
                let send: SendRequest = request.parse()?;
                let count = if send.batch { members(&send.body)? } else { 1 };
                let mut offset_ids = OFFSET_ID.repeat(count);
                offset_ids.pop();
                let response = SendResponse {
                    offset_ids,
                    queue_id: send.queue_id,
                    queue_offset: queue(send.queue_id as usize)?.fetch_add(count as i64, Relaxed),
                    region: Some("DefaultRegion".into()),
                    trace_on: Some(true),
                    ..SendResponse::default()
                };
                request.response(success, &response)
            }
            RequestCode::GET_ROUTEINFO_BY_TOPIC => request.response(success, &self.route),
            // Only the proxy refuses this, and clients tell it from a name server that way.
            RequestCode::GET_BROKER_CLUSTER_INFO => {
                request.response(success, &ClusterInfo::default())
            }
            RequestCode::GET_MIN_OFFSET => request.response(success, &OffsetResponse { offset: 0 }),
            RequestCode::GET_MAX_OFFSET => {
                let id = request.parse::<GetMaxOffset>()?.queue_id;
                let offset = queue(id as usize)?.load(Relaxed);
                request.response(success, &OffsetResponse { offset })
            }
            _ => request.response(success, &()),
        })
    }
}

/// Hops from length to length: decoding the members would take CPU time from the client.
fn members(mut batch: &[u8]) -> Result<usize> {
    let mut count = 0;
    while let Some(length) = batch.first_chunk() {
        let length = u32::from_be_bytes(*length).max(4) as usize;
        (batch, count) = (batch.get(length..).context("a batch is cut short")?, count + 1);
    }
    Ok(count)
}

#[cfg(test)]
mod tests {
    use rktmq_producer::protocol::{IdGenerator, Prepared};
    use rktmq_producer::{Message, Queue};

    use super::*;

    #[test]
    fn a_batch_counts_by_its_members_under_either_code() {
        let broker = Broker { route: TopicRoute::default(), counts: Default::default() };
        let ids = IdGenerator::new();
        let members = [(); 3].map(|()| Prepared::new(Message::new("t", "x"), ids.next(0)));
        let queue = Queue::new("broker-a", 5);
        let send = SendRequest::new("g", &queue, 0, &members).unwrap();
        for (code, offset) in
            [(RequestCode::SEND_MESSAGE_V2, 0), (RequestCode::SEND_BATCH_MESSAGE, 3)]
        {
            let request = Frame { code: code.0, ..Frame::request(&send) };
            let answer: SendResponse = broker.answer(&request).unwrap().parse().unwrap();
            assert_eq!((answer.queue_offset, answer.offset_ids.split(',').count()), (offset, 3));
        }
        assert_eq!(broker.counts[5].load(Relaxed), 6);
    }
}
