//! Pulls over plain sockets: what the brokers can do when the client reads no record and commits
//! no offset.

use std::collections::{HashMap, VecDeque};
use std::io::Write;
use std::net::TcpStream;
use std::ops::Range;
use std::time::Instant;

use anyhow::{Context, Result, ensure};
use bench::read_job::{ReadJob, counted};
use bench::{Frames, Outcome};
use rktmq_producer::protocol::Frame;
use rktmq_producer::protocol::bytes::BytesMut;
use rktmq_producer::protocol::consumer::pull_flag;
use rktmq_producer::protocol::header::{PullMessage, PullResponse};
use rktmq_producer::{Client, ResponseCode};

/// The most that a broker returns for one pull.
const WINDOW: i64 = 32;
/// The pulls in flight to each broker.
const IN_FLIGHT: usize = 32;

pub(crate) struct Broker {
    socket: TcpStream,
    pull: PullMessage,
    /// What is still to be asked for, by queue id.
    unread: VecDeque<(u32, Range<i64>)>,
}

/// Connects to the topic's brokers, and learns what they hold.
pub(crate) async fn brokers(job: &ReadJob) -> Result<Vec<Broker>> {
    let client = Client::connect(&job.name_server).await?;
    let (route, queues) = (client.route(&job.topic).await?, client.read_queues(&job.topic).await?);
    let mut brokers = Vec::new();
    for queues in queues.chunk_by(|a, b| a.broker == b.broker) {
        let address = route.master(&queues[0].broker).context("a broker has no master")?;
        let socket = TcpStream::connect((address.host(), address.port()))?;
        socket.set_nodelay(true)?;
        let mut unread = VecDeque::new();
        for queue in queues {
            unread.push_back((queue.id, client.offsets(&job.topic, queue).await?));
        }
        let pull = PullMessage {
            consumer_group: job.group.clone(),
            topic: job.topic.clone(),
            sys_flag: pull_flag::INLINE_FILTER,
            subscription: Some("*".into()),
            ..PullMessage::default()
        };
        brokers.push(Broker { socket, pull, unread });
    }
    client.close().await;
    Ok(brokers)
}

/// Reads from one thread for each broker.
pub(crate) fn drain(brokers: Vec<Broker>) -> Result<Outcome> {
    let started = Instant::now();
    let threads: Vec<_> =
        brokers.into_iter().map(|broker| std::thread::spawn(|| broker.drain())).collect();
    let mut messages = 0;
    for thread in threads {
        messages += thread.join().expect("a reader panicked")?;
    }
    Ok(counted(messages, started.elapsed()))
}

impl Broker {
    /// Returns how many messages came.
    fn drain(self) -> Result<u64> {
        let Self { socket, mut pull, mut unread } = self;
        let (mut input, mut output) = (Frames::new(&socket), BytesMut::new());
        let mut asked: HashMap<i32, (u32, Range<i64>)> = HashMap::new();
        let (mut opaque, mut messages) = (0, 0);
        loop {
            while asked.len() < IN_FLIGHT
                && let Some((queue_id, offsets)) = unread.pop_front()
            {
                if offsets.is_empty() {
                    continue;
                }
                let window = offsets.start..offsets.end.min(offsets.start + WINDOW);
                unread.push_back((queue_id, window.end..offsets.end));
                (pull.queue_id, pull.queue_offset) = (queue_id, window.start);
                pull.max_messages = (window.end - window.start) as u32;
                opaque += 1;
                Frame { opaque, ..Frame::request(&pull) }.encode(&mut output)?;
                asked.insert(opaque, (queue_id, window));
            }
            if asked.is_empty() {
                return Ok(messages);
            }
            (&socket).write_all(&output)?;
            output.clear();
            ensure!(input.fill()?, "the broker closed the connection");
            while let Some(answer) = input.take()? {
                ensure!(answer.response_code() == ResponseCode::SUCCESS, "{}", answer.remark);
                let (queue_id, window) = asked.remove(&answer.opaque).context("a stray answer")?;
                let next = answer.parse::<PullResponse>()?.next_offset;
                messages += (next - window.start) as u64;
                // Large messages make an answer short.
                unread.push_front((queue_id, next..window.end));
            }
        }
    }
}
