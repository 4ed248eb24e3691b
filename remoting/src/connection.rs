//! The task behind one connection. It owns the stream, the pending table and one timer.
//!
//! A call is *waiting* until it is copied to the write buffer, and *pending* from then on.
//! That line is what lets an error say for certain that a request was not sent.

use std::collections::{BTreeMap, VecDeque};
use std::future::poll_fn;
use std::io;
use std::pin::{Pin, pin};
use std::sync::{Arc, OnceLock};
use std::task::{Context, Poll, ready};
use std::time::Duration;

use bytes::{Buf, Bytes, BytesMut};
use rktmq_protocol::{Frame, RequestCode, ResponseCode, Version};
use tokio::io::AsyncWrite;
use tokio::sync::{mpsc, oneshot};
use tokio::time::{Instant, Sleep, sleep_until, timeout};
use tokio_util::codec::Decoder;
use tokio_util::io::{poll_read_buf, poll_write_buf};

use crate::{Address, Codec, Error, ErrorKind, Handler, Stream, Transport};

/// Servers close a connection after 120 s without traffic.
const IDLE: Duration = Duration::from_secs(110);
/// When a request times out after this much silence, the connection may be half-open.
const STALLED: Duration = Duration::from_secs(2);
/// For greetings and responses, which have no caller to set one.
const OWN_TIMEOUT: Duration = Duration::from_secs(10);
/// Small frames are gathered up to this size for one write.
const WRITE_BYTES: usize = 64 << 10;
/// A body of this size is written from where it is, without a copy.
const LARGE_BODY: usize = 16 << 10;
const READ_BYTES: usize = 32 << 10;
/// Reading must leave some of the task's budget to the timer and to writing.
const READS_PER_TURN: usize = 32;

type Reply = oneshot::Sender<Result<Frame, Error>>;

pub(crate) struct Call {
    pub(crate) frame: Frame,
    pub(crate) deadline: Instant,
    pub(crate) reply: Option<Reply>,
}

impl Call {
    pub(crate) fn fail(self, error: Error) {
        answer(self.reply, Err(error));
    }
}

struct Pending {
    deadline: Instant,
    reply: Option<Reply>,
    is_heartbeat: bool,
}

fn answer(reply: Option<Reply>, result: Result<Frame, Error>) {
    if let Some(reply) = reply {
        let _ = reply.send(result);
    }
}

pub(crate) struct Connection {
    address: Address,
    handler: Arc<dyn Handler>,
    registered: Arc<OnceLock<Version>>,
    intake: mpsc::UnboundedReceiver<Call>,
    /// No more calls will come; the task ends with the last that it has.
    draining: bool,
    waiting: VecDeque<Call>,
    pending: BTreeMap<i32, Pending>,
    last_opaque: i32,
    /// One round of writing: `output`, then `large_body`, then a flush.
    output: BytesMut,
    large_body: Bytes,
    writing: bool,
    /// What to tell the one-way calls of this round when it ends.
    oneways: Vec<Frame>,
    input: BytesMut,
    /// Never later than the earliest deadline.
    timer: Pin<Box<Sleep>>,
    last_write: Instant,
    /// The first write since the last read.
    silent_since: Option<Instant>,
}

impl Connection {
    pub(crate) fn new(
        address: Address,
        handler: Arc<dyn Handler>,
        intake: mpsc::UnboundedReceiver<Call>,
        registered: Arc<OnceLock<Version>>,
    ) -> Self {
        let now = Instant::now();
        Self {
            address,
            handler,
            registered,
            intake,
            draining: false,
            waiting: VecDeque::new(),
            pending: BTreeMap::new(),
            last_opaque: 0,
            output: BytesMut::new(),
            large_body: Bytes::new(),
            writing: false,
            oneways: Vec::new(),
            input: BytesMut::new(),
            timer: Box::pin(sleep_until(now + IDLE)),
            last_write: now,
            silent_since: None,
        }
    }

    pub(crate) async fn run(mut self, transport: &dyn Transport, connect_timeout: Duration) {
        let error = match self.dial(transport, connect_timeout).await {
            Err(error) => Error::unsent(ErrorKind::Connect, &self.address, error),
            Ok(mut stream) => {
                let first_code = self.waiting.front().map(|call| call.frame.code);
                let greeting = self.handler.greeting(&self.address);
                if let Some(greeting) = greeting.filter(|frame| Some(frame.code) != first_code) {
                    self.queue_own(greeting);
                }
                let ended = poll_fn(|cx| self.poll_open(&mut stream, cx)).await;
                let cause = ended.err().unwrap_or_else(|| io::Error::other("unused"));
                Error::unsent(ErrorKind::Closed, &self.address, cause)
            }
        };
        tracing::debug!(%error, "a connection ended");
        self.retire(&error);
        if self.registered.get().is_some() {
            self.handler.ended(&self.address);
        }
        // A sender may be between its check that the channel is open and its push.
        while let Some(call) = self.intake.recv().await {
            call.fail(error.clone());
        }
        for pending in self.pending.into_values() {
            answer(pending.reply, Err(error.after_writing()));
        }
    }

    async fn dial(
        &mut self,
        transport: &dyn Transport,
        limit: Duration,
    ) -> io::Result<Box<dyn Stream>> {
        let address = self.address.clone();
        let mut dial = pin!(timeout(limit, transport.connect(&address)));
        let dialled = poll_fn(|cx| {
            self.poll_intake(cx);
            self.poll_timer(cx, ErrorKind::Connect);
            dial.as_mut().poll(cx)
        });
        dialled.await.map_err(|_| io::Error::other(format!("no connection within {limit:?}")))?
    }

    /// Reads and writes independently, so that a full socket never stops responses.
    fn poll_open(
        &mut self,
        stream: &mut Box<dyn Stream>,
        cx: &mut Context<'_>,
    ) -> Poll<io::Result<()>> {
        self.poll_intake(cx);
        let _ = self.poll_read(stream, cx)?;
        self.poll_timer(cx, ErrorKind::Timeout);
        let _ = self.poll_write(stream, cx)?;
        if self.draining && self.waiting.is_empty() && self.pending.is_empty() {
            let _ = Pin::new(stream).poll_shutdown(cx);
            return Poll::Ready(Ok(()));
        }
        Poll::Pending
    }

    fn poll_intake(&mut self, cx: &mut Context<'_>) {
        while !self.draining {
            // `try_recv` spends none of the task's budget, so a burst becomes one write.
            let next = self.intake.try_recv().map(|call| Poll::Ready(Some(call)));
            match next.unwrap_or_else(|_| self.intake.poll_recv(cx)) {
                Poll::Ready(Some(call)) => {
                    self.wake_by(call.deadline);
                    self.waiting.push_back(call);
                }
                Poll::Ready(None) => self.draining = true,
                Poll::Pending => return,
            }
        }
    }

    fn poll_read(
        &mut self,
        stream: &mut Box<dyn Stream>,
        cx: &mut Context<'_>,
    ) -> Poll<io::Result<()>> {
        for _ in 0..READS_PER_TURN {
            if self.input.capacity() - self.input.len() < READ_BYTES / 8 {
                self.input.reserve(READ_BYTES);
            }
            if ready!(poll_read_buf(Pin::new(&mut *stream), cx, &mut self.input))? == 0 {
                return Poll::Ready(Err(io::Error::other("the server closed it")));
            }
            self.silent_since = None;
            while let Some(frame) = Codec.decode(&mut self.input)? {
                if frame.is_response() {
                    self.on_response(frame);
                } else if let Some(response) = self.handler.request(&self.address, frame) {
                    self.queue_own(response);
                }
            }
        }
        cx.waker().wake_by_ref();
        Poll::Pending
    }

    fn on_response(&mut self, response: Frame) {
        if response.response_code() == ResponseCode::GO_AWAY {
            self.retire(&self.error(ErrorKind::Closed, "the server is shutting down"));
        }
        let Some(pending) = self.pending.remove(&response.opaque) else { return };
        if pending.is_heartbeat && response.response_code() == ResponseCode::SUCCESS {
            let _ = self.registered.set(response.version);
        }
        answer(pending.reply, Ok(response));
    }

    fn poll_write(
        &mut self,
        stream: &mut Box<dyn Stream>,
        cx: &mut Context<'_>,
    ) -> Poll<io::Result<()>> {
        while self.writing || self.start_round() {
            let mut unwritten = (&mut self.output).chain(&mut self.large_body);
            while unwritten.has_remaining() {
                if ready!(poll_write_buf(Pin::new(&mut *stream), cx, &mut unwritten))? == 0 {
                    return Poll::Ready(Err(io::ErrorKind::WriteZero.into()));
                }
            }
            self.large_body = Bytes::new();
            ready!(Pin::new(&mut *stream).poll_flush(cx))?;
            self.writing = false;
            for written in self.oneways.drain(..) {
                let reply = self.pending.remove(&written.opaque).and_then(|pending| pending.reply);
                answer(reply, Ok(written));
            }
        }
        Poll::Pending
    }

    /// Moves waiting calls to the write buffer, and tells whether there were any.
    fn start_round(&mut self) -> bool {
        while self.output.len() < WRITE_BYTES && self.large_body.is_empty() {
            let Some(mut call) = self.waiting.pop_front() else { break };
            let frame = &mut call.frame;
            if !frame.is_response() {
                self.last_opaque = self.last_opaque.wrapping_add(1);
                frame.opaque = self.last_opaque;
            }
            if let Err(error) = frame.encode_head(&mut self.output) {
                call.fail(self.error(ErrorKind::Invalid, error));
                continue;
            }
            match frame.body.len() {
                ..LARGE_BODY => self.output.extend_from_slice(&frame.body),
                _ => self.large_body = frame.body.clone(),
            }
            if frame.is_oneway() {
                self.oneways.push(frame.response(ResponseCode::SUCCESS, &()));
            }
            if !frame.is_response() {
                let is_heartbeat = frame.request_code() == RequestCode::HEART_BEAT;
                let pending = Pending { deadline: call.deadline, reply: call.reply, is_heartbeat };
                self.pending.insert(frame.opaque, pending);
            }
        }
        self.writing = !self.output.is_empty();
        if self.writing {
            self.last_write = Instant::now();
            self.silent_since.get_or_insert(self.last_write);
        }
        self.writing
    }

    /// `kind` is what a waiting call that runs out of time is told.
    fn poll_timer(&mut self, cx: &mut Context<'_>, kind: ErrorKind) {
        while self.timer.as_mut().poll(cx).is_ready() {
            let now = Instant::now();
            let late = self.error(kind, "the time ran out");
            let mut any_late = false;
            for call in std::mem::take(&mut self.waiting) {
                if call.deadline > now {
                    self.waiting.push_back(call);
                } else {
                    any_late = true;
                    call.fail(late.clone());
                }
            }
            for (_, pending) in self.pending.extract_if(.., |_, pending| pending.deadline <= now) {
                any_late = true;
                answer(pending.reply, Err(late.after_writing()));
            }
            if any_late && self.silent_since.is_some_and(|since| now >= since + STALLED) {
                self.retire(&self.error(ErrorKind::Closed, "it stalled"));
            }
            let idle_at = self.last_write + IDLE;
            if idle_at <= now {
                self.intake.close();
                self.poll_intake(cx);
            }
            let deadlines = self.waiting.iter().map(|call| call.deadline);
            let deadlines = deadlines.chain(self.pending.values().map(|pending| pending.deadline));
            let latest = if idle_at > now { idle_at } else { now + IDLE };
            self.timer.as_mut().reset(deadlines.fold(latest, Instant::min));
        }
    }

    /// Sends later calls to a new connection. Pending ones may still be answered here.
    fn retire(&mut self, error: &Error) {
        self.intake.close();
        self.draining = true;
        let queued = std::iter::from_fn(|| self.intake.try_recv().ok());
        self.waiting.drain(..).chain(queued).for_each(|call| call.fail(error.clone()));
    }

    fn queue_own(&mut self, frame: Frame) {
        let deadline = Instant::now() + OWN_TIMEOUT;
        self.wake_by(deadline);
        self.waiting.push_front(Call { frame, deadline, reply: None });
    }

    fn wake_by(&mut self, deadline: Instant) {
        if deadline < self.timer.deadline() {
            self.timer.as_mut().reset(deadline);
        }
    }

    fn error(&self, kind: ErrorKind, reason: impl ToString) -> Error {
        Error::unsent(kind, &self.address, io::Error::other(reason.to_string()))
    }
}
