//! Ready-made frames over plain sockets: what the brokers can do when the client costs nothing.

use std::collections::VecDeque;
use std::io::{BufWriter, Read, Write};
use std::net::TcpStream;
use std::time::{Duration, Instant, UNIX_EPOCH};

use anyhow::{Context, Result, ensure};
use rktmq_producer::protocol::bytes::BytesMut;
use rktmq_producer::protocol::{Frame, IdGenerator, Prepared, SendRequest};
use rktmq_producer::{Client, ResponseCode};

use crate::job::{GROUP, Job, Messages, Mode, Outcome, QUEUES, Tally};

const MAX_BATCH_BYTES: usize = 512 << 10;

/// The frames for one kind of job.
pub(crate) struct Replay {
    made_for: Job,
    /// Messages in a frame.
    batch: usize,
    /// Frames in flight to each broker.
    in_flight: usize,
    brokers: Vec<Broker>,
}

struct Broker {
    socket: TcpStream,
    /// Each has its index as its opaque.
    frames: Vec<BytesMut>,
}

impl Replay {
    pub(crate) async fn new(client: &Client, job: &Job) -> Result<Self> {
        let frames = match job.mode {
            Mode::Unbatched => job.width(),
            // One for each queue keeps the order.
            Mode::Ordered => 2 * QUEUES as usize,
            // Enough that a broker has the next at hand.
            _ => 4,
        };
        let batch = (job.width() / frames).min(MAX_BATCH_BYTES / job.size).max(1);
        let route = client.route(&job.topic).await?;
        let by_broker = route.write_queues().chunk_by(|a, b| a.broker == b.broker);
        let by_broker: Vec<_> = by_broker.take(job.width()).collect();
        let in_flight = (job.width() / batch / by_broker.len()).max(1);

        let (messages, ids) = (Messages::new(job), IdGenerator::new());
        let now_ms = UNIX_EPOCH.elapsed()?.as_millis() as i64;
        let mut prepared = (0..).map(|n| Prepared::new(messages.build(n), ids.next(now_ms)));
        let mut brokers = Vec::new();
        for queues in by_broker {
            let address = route.master(&queues[0].broker).context("a broker has no master")?;
            let socket = TcpStream::connect((address.host(), address.port()))?;
            socket.set_nodelay(true)?;
            let mut frames = vec![BytesMut::new(); in_flight.max(queues.len())];
            for ((opaque, wire), queue) in (0..).zip(&mut frames).zip(queues.iter().cycle()) {
                let members: Vec<Prepared> = prepared.by_ref().take(batch).collect();
                let request = SendRequest::new(GROUP, queue, now_ms, &members)?;
                Frame { opaque, ..Frame::request(&request) }.encode(wire)?;
            }
            brokers.push(Broker { socket, frames });
        }
        Ok(Self { made_for: job.clone(), batch, in_flight, brokers })
    }

    /// Whether the job differs only in its length.
    pub(crate) fn suits(&self, job: &Job) -> bool {
        *job == Job { millis: job.millis, messages: job.messages, ..self.made_for.clone() }
    }

    pub(crate) fn run(&self, job: &Job) -> Result<Outcome> {
        let (tally, started) = (Tally::default(), Instant::now());
        let deadline = started + Duration::from_millis(job.millis);
        let frames = (job.messages / (self.batch * self.brokers.len()) as u64).max(1);
        std::thread::scope(|scope| {
            let start = |broker| {
                let tally = &tally;
                scope.spawn(move || self.send(broker, frames, deadline, tally))
            };
            let threads: Vec<_> = self.brokers.iter().map(start).collect();
            threads.into_iter().try_for_each(|thread| thread.join().expect("a sender panicked"))
        })?;
        Ok(tally.outcome(started.elapsed()))
    }

    fn send(&self, broker: &Broker, mut left: u64, deadline: Instant, tally: &Tally) -> Result<()> {
        let mut output = BufWriter::with_capacity(64 << 10, &broker.socket);
        let mut input = Frames::new(&broker.socket);
        let mut idle: VecDeque<usize> = (0..broker.frames.len()).collect();
        let mut sent_at = vec![deadline; idle.len()];
        let spare = idle.len() - self.in_flight;
        loop {
            let now = Instant::now();
            while left > 0 && now < deadline && idle.len() > spare {
                let index = idle.pop_front().expect("a frame is idle");
                (sent_at[index], left) = (now, left - 1);
                output.write_all(&broker.frames[index])?;
            }
            output.flush()?;
            if idle.len() == broker.frames.len() {
                return Ok(());
            }
            ensure!(input.fill()?, "the broker closed the connection");
            while let Some(response) = input.take()? {
                let (index, is_stored) =
                    (response.opaque as usize, response.response_code() == ResponseCode::SUCCESS);
                let result = is_stored.then_some(()).ok_or(response.remark);
                tally.record(result, self.batch as u32, sent_at[index].elapsed());
                idle.push_back(index);
            }
        }
    }
}

/// Frames from a blocking socket.
pub(crate) struct Frames<'a> {
    socket: &'a TcpStream,
    chunk: Vec<u8>,
    unread: BytesMut,
}

impl<'a> Frames<'a> {
    pub(crate) fn new(socket: &'a TcpStream) -> Self {
        Self { socket, chunk: vec![0; 128 << 10], unread: BytesMut::new() }
    }

    /// Waits for more bytes. False at the end of the stream.
    pub(crate) fn fill(&mut self) -> Result<bool> {
        let count = self.socket.read(&mut self.chunk)?;
        self.unread.extend_from_slice(&self.chunk[..count]);
        Ok(count > 0)
    }

    pub(crate) fn take(&mut self) -> Result<Option<Frame>> {
        Ok(Frame::decode(&mut self.unread)?)
    }
}
