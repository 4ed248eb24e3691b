//! A connection that its owner polls. It has no task and no channel.

use std::collections::VecDeque;
use std::panic::AssertUnwindSafe;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::Duration;
use std::{fmt, io};

use futures_util::future::{BoxFuture, FutureExt};
use rktmq_protocol::{Encode, Frame, RequestCode, ResponseCode};
use tokio::time::{Instant, Sleep, sleep, timeout};

use crate::socket::{IDLE, Socket};
use crate::wake::WakeFlag;
use crate::{Address, Encoded, Error, ErrorKind, Stream, Timeout, Transport};

/// A server that never stops talking must not keep the timer from running.
const READS_PER_TURN: usize = 32;

/// What has happened on a [`Connection`]. Each request ends in exactly one event with its token.
#[derive(Debug)]
#[non_exhaustive]
pub enum Event<'a, T> {
    /// A dial has succeeded, or the write buffer has room again.
    Ready,
    /// A dial has failed. The next call of [`Connection::ready`] dials again, so wait first.
    ConnectFailed(Error),
    /// A request has its response, whatever the code. The frame is reused: take what you need.
    Response(T, &'a mut Frame),
    /// A one-way request has been written.
    Written(T),
    /// A request has timed out, or its stream has ended.
    Failed(T, Error),
    /// The server has sent a request of its own; see [`Connection::respond`].
    Request(&'a mut Frame),
    /// A stream has ended. The server has forgotten whatever was registered on it.
    Closed,
}

/// Requests to one server, multiplexed on one stream. `T` is the owner's token for a request.
///
/// It dials when it is first needed. A stream that falls silent, is unused or is told to go away
/// takes no more requests: it waits for its last responses while a new one takes over.
///
/// Nothing is written or read unless [`poll_event`](Self::poll_event) is called, so call it until
/// it is pending after every [`ready`](Self::ready) and [`send`](Self::send).
pub struct Connection<T> {
    address: Address,
    transport: Arc<dyn Transport>,
    connect_timeout: Duration,
    dial: Option<BoxFuture<'static, io::Result<Box<dyn Stream>>>>,
    /// Only the last one may take requests. The others are draining.
    sockets: Vec<Socket<T>>,
    /// The owner was told to wait for room in the write buffer.
    wants_room: bool,
    events: VecDeque<Event<'static, T>>,
    frame: Frame,
    /// Never later than the earliest deadline.
    timer: Pin<Box<Sleep>>,
    reads: usize,
    woken: WakeFlag,
}

/// An [`Event`] that is yet to borrow the frame.
enum Next<T> {
    Response(T),
    Request,
    Other(Event<'static, T>),
}

impl<T> Connection<T> {
    /// A connection that has not dialled yet. Must be called within a tokio runtime.
    pub fn new(transport: Arc<dyn Transport>, address: Address, connect_timeout: Duration) -> Self {
        Self {
            address,
            transport,
            connect_timeout,
            dial: None,
            sockets: Vec::new(),
            wants_room: false,
            events: VecDeque::new(),
            frame: Frame::new(RequestCode(0)),
            timer: Box::pin(sleep(IDLE)),
            reads: 0,
            woken: WakeFlag::new(),
        }
    }

    /// The server.
    pub fn address(&self) -> &Address {
        &self.address
    }

    /// Whether there is a stream that takes requests, now or when its buffer has room.
    pub fn is_connected(&self) -> bool {
        self.sockets.last().is_some_and(|socket| !socket.draining)
    }

    /// Whether there is no stream, no dial and nothing left to report.
    pub fn is_closed(&self) -> bool {
        self.sockets.is_empty() && self.dial.is_none() && self.events.is_empty()
    }

    /// Whether a request may be [sent](Self::send) now. If not, this dials if need be, and
    /// [`Event::Ready`] or [`Event::ConnectFailed`] follows; or [`Event::Closed`].
    pub fn ready(&mut self) -> bool {
        match self.sockets.last() {
            Some(socket) if !socket.draining => {
                self.wants_room |= !socket.has_room();
                socket.has_room()
            }
            _ => {
                if self.dial.is_none() {
                    self.start_dial();
                }
                false
            }
        }
    }

    /// Encodes a request into the write buffer, after [`ready`](Self::ready) has said yes.
    /// From here on the server [may have got it](Error::maybe_sent), unless this fails.
    pub fn send(
        &mut self,
        token: T,
        timeout: impl Into<Timeout>,
        frame: &impl Encode,
    ) -> Result<(), (T, Error)> {
        match self.start_send(timeout, frame) {
            Ok(encoded) => {
                encoded.finish(token);
                Ok(())
            }
            Err(error) => Err((token, error)),
        }
    }

    /// As [`send`](Self::send), for a frame that borrows from its token: the frame is encoded
    /// first, and the token follows.
    pub fn start_send(
        &mut self,
        timeout: impl Into<Timeout>,
        frame: &impl Encode,
    ) -> Result<Encoded<'_, T>, Error> {
        let unsent = |kind, cause| Error::unsent(kind, &self.address, cause);
        let Some(socket) = self.sockets.last_mut().filter(|socket| !socket.draining) else {
            return Err(unsent(ErrorKind::Closed, io::ErrorKind::NotConnected.into()));
        };
        let (timeout, now) = (timeout.into(), Instant::now());
        let earliest = match timeout {
            Timeout::At(deadline) => deadline,
            Timeout::AfterUpload { patience, .. } => now + patience,
        };
        if earliest < self.timer.deadline() {
            self.timer.as_mut().reset(earliest);
        }
        self.woken.set();
        let sent = socket.send(frame, timeout, now);
        sent.map_err(|error| unsent(ErrorKind::Invalid, io::Error::other(error)))
    }

    /// Answers a server's request. Servers match responses by opaque alone, so any stream will do.
    pub fn respond(&mut self, response: &Frame) {
        let Some(socket) = self.sockets.last_mut() else { return };
        if let Err(error) = socket.respond(response) {
            tracing::warn!(address = %self.address, %error, "cannot answer a server's request");
        }
        self.woken.set();
    }

    /// Since when the server has owed a response and said nothing. While a large request is on
    /// its way, this lies in the future.
    pub fn silent_since(&self) -> Option<Instant> {
        let socket = self.sockets.last()?;
        Some(socket.pending.first_arrival()?.max(socket.read_at))
    }

    /// Lowers the speed in the [`Timeout::AfterUpload`] of each request that has been sent, as
    /// when another connection starts to use the same link.
    pub fn limit_speed(&mut self, bytes_per_second: u32) {
        for socket in &mut self.sockets {
            socket.pending.limit_speed(bytes_per_second);
        }
    }

    /// Closes the stream once its requests have ended. A later request dials a new one.
    pub fn drain(&mut self) {
        self.dial = None;
        for socket in &mut self.sockets {
            socket.draining = true;
        }
        self.woken.set();
    }

    /// Closes every stream now, and returns the tokens of the requests that have not ended.
    pub fn abandon(&mut self) -> Vec<T> {
        self.dial = None;
        let mut tokens: Vec<T> = Vec::new();
        for event in self.events.drain(..) {
            if let Event::Failed(token, _) = event {
                tokens.push(token);
            }
        }
        tokens.extend(self.sockets.drain(..).flat_map(|socket| socket.pending.into_tokens()));
        tokens
    }

    /// Dials, writes, reads and times requests out, until there is something to report.
    pub fn poll_event(&mut self, cx: &mut Context<'_>) -> Poll<Event<'_, T>> {
        // An owner of many connections polls them all, so an idle one must cost next to nothing.
        let Some(waker) = self.woken.take(cx.waker()) else { return Poll::Pending };
        let polled = self.poll_next(&mut Context::from_waker(&waker));
        self.woken.put_back(waker, polled.is_ready());
        polled.map(|next| match next {
            Next::Response(token) => Event::Response(token, &mut self.frame),
            Next::Request => Event::Request(&mut self.frame),
            Next::Other(event) => event,
        })
    }

    fn poll_next(&mut self, cx: &mut Context<'_>) -> Poll<Next<T>> {
        loop {
            if let Some(event) = self.events.pop_front() {
                return Poll::Ready(Next::Other(event));
            }
            self.poll_dial(cx);
            let mut index: usize = 0;
            while index < self.sockets.len() && self.events.is_empty() {
                match self.poll_socket(index, cx) {
                    Poll::Ready(Ok(next)) => return Poll::Ready(next),
                    Poll::Ready(Err(cause)) => self.close_socket(index, cause, cx),
                    Poll::Pending => index += 1,
                }
            }
            // The timer comes last, so that a response that has arrived is never called late.
            if self.events.is_empty() && !self.poll_timer(cx) {
                if std::mem::take(&mut self.reads) == READS_PER_TURN {
                    cx.waker().wake_by_ref();
                }
                return Poll::Pending;
            }
        }
    }

    /// Reads and writes independently, so that a full socket never stops responses.
    fn poll_socket(&mut self, index: usize, cx: &mut Context<'_>) -> Poll<io::Result<Next<T>>> {
        let socket = &mut self.sockets[index];
        loop {
            while socket.next_frame(&mut self.frame)? {
                if !self.frame.is_response() {
                    return Poll::Ready(Ok(Next::Request));
                }
                socket.draining |= self.frame.response_code() == ResponseCode::GO_AWAY;
                if let Some(token) = socket.pending.answer(self.frame.opaque, socket.read_at) {
                    return Poll::Ready(Ok(Next::Response(token)));
                }
            }
            // A failed write waits until what the server said before it closed has been read.
            let written = socket.poll_write(cx);
            if let Some(token) = socket.next_written() {
                return Poll::Ready(Ok(Next::Other(Event::Written(token))));
            }
            if socket.draining && socket.pending.is_empty() {
                return Poll::Ready(Err(io::Error::other("it is no longer in use")));
            }
            if self.wants_room && !socket.draining && socket.has_room() {
                self.wants_room = false;
                return Poll::Ready(Ok(Next::Other(Event::Ready)));
            }
            if self.reads == READS_PER_TURN || socket.poll_read(cx)?.is_pending() {
                let _ = written?;
                return Poll::Pending;
            }
            self.reads += 1;
        }
    }

    fn close_socket(&mut self, index: usize, cause: io::Error, cx: &mut Context<'_>) {
        let error = Error::unsent(ErrorKind::Closed, &self.address, cause).after_writing();
        tracing::debug!(%error, "a connection ended");
        for token in self.sockets.remove(index).close(cx) {
            self.events.push_back(Event::Failed(token, error.clone()));
        }
        self.events.push_back(Event::Closed);
    }

    fn start_dial(&mut self) {
        let (transport, address) = (self.transport.clone(), self.address.clone());
        let limit = self.connect_timeout;
        self.dial = Some(Box::pin(async move {
            // The transport may be the user's, and its panic must not end the owner's task.
            let dial = AssertUnwindSafe(async { transport.connect(&address).await });
            match timeout(limit, dial.catch_unwind()).await {
                Ok(Ok(dialled)) => dialled,
                Ok(Err(_panic)) => Err(io::Error::other("the transport panicked")),
                Err(_) => {
                    let text = format!("no connection within {limit:?}");
                    Err(io::Error::new(io::ErrorKind::TimedOut, text))
                }
            }
        }));
        self.woken.set();
    }

    fn poll_dial(&mut self, cx: &mut Context<'_>) {
        let Some(Poll::Ready(dialled)) = self.dial.as_mut().map(|dial| dial.poll_unpin(cx)) else {
            return;
        };
        self.dial = None;
        self.events.push_back(match dialled {
            Ok(stream) => {
                self.sockets.push(Socket::new(stream, Instant::now()));
                Event::Ready
            }
            Err(cause) => {
                Event::ConnectFailed(Error::unsent(ErrorKind::Connect, &self.address, cause))
            }
        });
    }

    /// Tells whether the timer has fired.
    fn poll_timer(&mut self, cx: &mut Context<'_>) -> bool {
        if self.sockets.is_empty() || self.timer.as_mut().poll(cx).is_pending() {
            return false;
        }
        let now = Instant::now();
        let mut next: Instant = now + IDLE;
        for socket in &mut self.sockets {
            let (late, again_at) = socket.expire(now);
            next = next.min(again_at);
            for token in late {
                let error = Error::timed_out(ErrorKind::Timeout, &self.address).after_writing();
                self.events.push_back(Event::Failed(token, error));
            }
            // Whoever waits for room in a stream that has stalled must dial a new one.
            if socket.draining && std::mem::take(&mut self.wants_room) {
                self.events.push_back(Event::Ready);
            }
        }
        self.timer.as_mut().reset(next);
        true
    }
}

impl<T> fmt::Debug for Connection<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Connection").field("address", &self.address).finish_non_exhaustive()
    }
}
