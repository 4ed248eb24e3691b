//! One open stream, with its buffers and its pending requests.

use std::collections::VecDeque;
use std::io;
use std::pin::Pin;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use bytes::{Buf, BytesMut};
use rktmq_protocol::{Encode, Frame, InvalidInput};
use tokio::time::Instant;
use tokio_util::io::{poll_read_buf, poll_write_buf};

use crate::Stream;
use crate::output::Output;
use crate::pending::{Encoded, Pending, Request, Timeout};

/// Servers close a connection after 120 s without traffic.
pub(crate) const IDLE: Duration = Duration::from_secs(110);
/// When requests time out after this much silence, the stream may be half-open.
const STALLED: Duration = Duration::from_secs(2);
/// No more requests are taken while this much waits to be written.
const WRITE_BYTES: usize = 64 << 10;
/// A read asks for the first of these sizes, and for up to the second while reads come back full.
const READ_BYTES: (usize, usize) = (4 << 10, 64 << 10);

pub(crate) struct Socket<T> {
    stream: Box<dyn Stream>,
    output: Output,
    needs_flush: bool,
    input: BytesMut,
    read_bytes: usize,
    pub(crate) pending: Pending<T>,
    last_opaque: i32,
    /// One-way requests by opaque, each with the end of its bytes.
    oneways: VecDeque<(i32, u64)>,
    /// How many bytes have been written and flushed.
    flushed: u64,
    written_at: Instant,
    pub(crate) read_at: Instant,
    /// How many bytes had been queued at the last read.
    added_at_read: u64,
    /// When the first request after those was queued, once it has timed out.
    ignored_since: Option<Instant>,
    /// It takes no more requests, and closes after the last response.
    pub(crate) draining: bool,
}

impl<T> Socket<T> {
    pub(crate) fn new(stream: Box<dyn Stream>, now: Instant) -> Self {
        Self {
            stream,
            output: Output::default(),
            needs_flush: false,
            input: BytesMut::new(),
            read_bytes: READ_BYTES.0,
            pending: Pending::new(now),
            last_opaque: 0,
            oneways: VecDeque::new(),
            flushed: 0,
            written_at: now,
            read_at: now,
            added_at_read: 0,
            ignored_since: None,
            draining: false,
        }
    }

    pub(crate) fn has_room(&self) -> bool {
        self.output.remaining() < WRITE_BYTES
    }

    pub(crate) fn send(
        &mut self,
        frame: &impl Encode,
        timeout: Timeout,
        now: Instant,
    ) -> Result<Encoded<'_, T>, InvalidInput> {
        let (opaque, start) = (self.last_opaque + 1, self.output.added);
        self.output.push(frame, opaque)?;
        self.last_opaque = opaque;
        // Opaques must keep rising, so a stream that has used them up is replaced.
        self.draining |= opaque == i32::MAX - 1;
        let bytes = start..self.output.added;
        if frame.head().is_oneway() {
            self.oneways.push_back((opaque, bytes.end));
        }
        let request = Request { token: (), timeout, since: now, bytes };
        Ok(Encoded { pending: &mut self.pending, opaque, request })
    }

    pub(crate) fn respond(&mut self, response: &Frame) -> Result<(), InvalidInput> {
        self.output.push(response, response.opaque)
    }

    /// The next one-way request that has been written.
    pub(crate) fn next_written(&mut self) -> Option<T> {
        while let Some((opaque, _)) = self.oneways.pop_front_if(|(_, end)| *end <= self.flushed) {
            if let Some(token) = self.pending.remove_written(opaque, self.written_at) {
                return Some(token);
            }
        }
        None
    }

    /// Decodes the next frame that has been read, if it is whole.
    pub(crate) fn next_frame(&mut self, frame: &mut Frame) -> io::Result<bool> {
        let decoded = frame.decode_next(&mut self.input);
        decoded.map_err(|error| io::Error::new(io::ErrorKind::InvalidData, error))
    }

    /// Is ready when everything is written and flushed.
    pub(crate) fn poll_write(&mut self, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        while self.output.has_remaining() {
            if ready!(poll_write_buf(Pin::new(&mut *self.stream), cx, &mut self.output))? == 0 {
                return Poll::Ready(Err(io::ErrorKind::WriteZero.into()));
            }
            (self.written_at, self.needs_flush) = (Instant::now(), true);
            self.pending.wrote(self.output.written, self.written_at);
        }
        if self.needs_flush {
            ready!(Pin::new(&mut *self.stream).poll_flush(cx))?;
            (self.flushed, self.needs_flush) = (self.output.written, false);
        }
        Poll::Ready(Ok(()))
    }

    /// Reads once.
    pub(crate) fn poll_read(&mut self, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        // A large frame gets all its room at once, so that it is not copied as it grows.
        let frame_len = Frame::next_len(&self.input).ok().flatten().unwrap_or(0);
        let missing = frame_len.saturating_sub(self.input.len());
        if self.input.capacity() - self.input.len() < missing.max(READ_BYTES.0 / 4) {
            self.input.reserve(missing.max(self.read_bytes));
        }
        let count = ready!(poll_read_buf(Pin::new(&mut *self.stream), cx, &mut self.input))?;
        if count == 0 {
            let closed = io::Error::new(io::ErrorKind::UnexpectedEof, "the server closed it");
            return Poll::Ready(Err(closed));
        }
        if count >= self.read_bytes {
            self.read_bytes = READ_BYTES.1.min(2 * self.read_bytes);
        }
        (self.read_at, self.added_at_read) = (Instant::now(), self.output.added);
        self.ignored_since = None;
        Poll::Ready(Ok(()))
    }

    /// Returns the requests whose time is up, and when to call this again.
    pub(crate) fn expire(&mut self, now: Instant) -> (Vec<T>, Instant) {
        let (late, next_deadline) = self.pending.expire(now);
        if let Some(ignored) = late.iter().find(|request| request.bytes.start >= self.added_at_read)
        {
            let since = *self.ignored_since.get_or_insert(ignored.since);
            self.draining |= now >= since + STALLED;
        }
        // A full buffer takes no further request, whose timeout would show that the stall goes on.
        let is_blocked: bool = self.pending.is_empty() && !self.has_room();
        let patience: Duration = if is_blocked { STALLED } else { IDLE };
        // Closing first means that no request meets the server's own close.
        self.draining |= now >= self.written_at + patience;
        let idle_at = if self.draining { now + IDLE } else { self.written_at + patience };
        let next = next_deadline.map_or(idle_at, |deadline| deadline.min(idle_at));
        (late.into_iter().map(|request| request.token).collect(), next)
    }

    /// Closes the stream without waiting, and returns the requests that were still pending.
    pub(crate) fn close(mut self, cx: &mut Context<'_>) -> impl Iterator<Item = T> + use<T> {
        let _ = Pin::new(&mut *self.stream).poll_shutdown(cx);
        self.pending.into_tokens()
    }
}
