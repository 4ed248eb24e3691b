//! The requests on one stream that have no response yet, and when each has waited long enough.
//!
//! On a slow link a request may spend seconds in buffers that we cannot see into. Two things show
//! that the link moves: the stream accepts more bytes, or the server answers an earlier request.
//! Once the server answers a *later* request, we know that this one has arrived.

use std::collections::BTreeMap;
use std::ops::Range;
use std::time::Duration;

use tokio::time::Instant;

/// This much is assumed to cross any link in no time, so small requests keep exact timeouts.
const INSTANT_BYTES: u64 = 16 << 10;
/// What Linux lets a socket's buffer grow to.
const MAX_BUFFERED: u64 = 4 << 20;

/// How long a request waits for its response.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Timeout {
    /// Until this time.
    At(Instant),
    /// For some time after the request has reached the server, however long that takes.
    AfterUpload {
        /// How long the server may then take.
        patience: Duration,
        /// The speed to assume for bytes that the stream has accepted.
        bytes_per_second: u32,
    },
}

impl Timeout {
    /// How long this many bytes are given to reach the server.
    pub fn upload_time(self, bytes: u64) -> Duration {
        let Self::AfterUpload { bytes_per_second, .. } = self else { return Duration::ZERO };
        let slow_bytes = bytes.saturating_sub(INSTANT_BYTES);
        Duration::from_millis(slow_bytes * 1000 / u64::from(bytes_per_second.max(1)))
    }
}

impl From<Instant> for Timeout {
    fn from(deadline: Instant) -> Self {
        Self::At(deadline)
    }
}

pub(crate) struct Request<T> {
    pub(crate) token: T,
    pub(crate) timeout: Timeout,
    /// When it was queued, or when it became known to have arrived.
    pub(crate) since: Instant,
    /// Its place among all the bytes of the stream.
    pub(crate) bytes: Range<u64>,
}

/// A request that has been encoded, and is yet to be given its token.
#[must_use]
pub struct Encoded<'a, T> {
    pub(crate) pending: &'a mut Pending<T>,
    pub(crate) opaque: i32,
    pub(crate) request: Request<()>,
}

impl<T> Encoded<'_, T> {
    /// Sets the token that the request's end will be reported with.
    pub fn finish(self, token: T) {
        let Request { timeout, since, bytes, .. } = self.request;
        self.pending.insert(self.opaque, Request { token, timeout, since, bytes });
    }
}

pub(crate) struct Pending<T> {
    /// By opaque, which rises in the order of writing.
    requests: BTreeMap<i32, Request<T>>,
    /// The highest opaque that has been answered. Every request below it has arrived.
    answered: i32,
    /// How many bytes the stream has accepted.
    written: u64,
    /// When the link last moved for the requests above `answered`.
    moved_at: Instant,
    /// The last one-way request that was written, and when it should have arrived. Nothing answers
    /// it, but later requests wait behind its bytes.
    oneway: (i32, Instant),
}

impl<T> Pending<T> {
    pub(crate) fn new(now: Instant) -> Self {
        Self { requests: BTreeMap::new(), answered: 0, written: 0, moved_at: now, oneway: (0, now) }
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.requests.is_empty()
    }

    pub(crate) fn insert(&mut self, opaque: i32, request: Request<T>) {
        self.requests.insert(opaque, request);
    }

    /// Takes out a one-way request that has been written.
    pub(crate) fn remove_written(&mut self, opaque: i32, now: Instant) -> Option<T> {
        let Request { token, timeout, bytes, .. } = self.requests.remove(&opaque)?;
        let upload_time: Duration = timeout.upload_time(bytes.end - bytes.start);
        if !upload_time.is_zero() {
            let start: Instant = self.oneways_arrive().map_or(now, |at| at.max(now));
            self.oneway =
                (opaque, (start + upload_time).min(now + timeout.upload_time(MAX_BUFFERED)));
        }
        Some(token)
    }

    /// `None` once an answer has shown that they have.
    fn oneways_arrive(&self) -> Option<Instant> {
        (self.oneway.0 > self.answered).then_some(self.oneway.1)
    }

    /// Takes out the request that a response belongs to, unless it has timed out.
    pub(crate) fn answer(&mut self, opaque: i32, now: Instant) -> Option<T> {
        let token = self.requests.remove(&opaque)?.token;
        if opaque > self.answered {
            if opaque - self.answered > 1 {
                for (_, overtaken) in self.requests.range_mut(self.answered + 1..opaque) {
                    overtaken.since = now;
                }
            }
            (self.answered, self.moved_at) = (opaque, now);
        }
        Some(token)
    }

    /// Notes that the stream has now accepted `written` bytes in all.
    pub(crate) fn wrote(&mut self, written: u64, now: Instant) {
        // The kernel also accepts bytes for a frozen server, so later requests' bytes prove nothing.
        if self.foremost().is_some_and(|(_, request)| self.written < request.bytes.end) {
            self.moved_at = now;
        }
        self.written = written;
    }

    /// Lowers the speed that is assumed for the requests so far.
    pub(crate) fn limit_speed(&mut self, limit: u32) {
        for request in self.requests.values_mut() {
            if let Timeout::AfterUpload { bytes_per_second, .. } = &mut request.timeout {
                *bytes_per_second = limit.min(*bytes_per_second);
            }
        }
    }

    /// When the oldest unanswered request reached the server, or is expected to.
    pub(crate) fn first_arrival(&self) -> Option<Instant> {
        let (&opaque, request) = self.foremost().or_else(|| self.requests.last_key_value())?;
        Some(self.arrival(opaque, request))
    }

    /// Takes out the requests whose time is up, and returns them with the next deadline.
    pub(crate) fn expire(&mut self, now: Instant) -> (Vec<Request<T>>, Option<Instant>) {
        let mut late: Vec<i32> = Vec::new();
        let mut next: Option<Instant> = None;
        for (&opaque, request) in &self.requests {
            let deadline = match request.timeout {
                Timeout::At(deadline) => deadline,
                Timeout::AfterUpload { patience, .. } => self.arrival(opaque, request) + patience,
            };
            if deadline <= now {
                late.push(opaque);
            } else {
                next = Some(next.map_or(deadline, |next| next.min(deadline)));
            }
        }
        (late.iter().filter_map(|opaque| self.requests.remove(opaque)).collect(), next)
    }

    pub(crate) fn into_tokens(self) -> impl Iterator<Item = T> {
        self.requests.into_values().map(|request| request.token)
    }

    /// The first request that may still be on its way.
    fn foremost(&self) -> Option<(&i32, &Request<T>)> {
        self.requests.range(self.answered + 1..).next()
    }

    fn arrival(&self, opaque: i32, request: &Request<T>) -> Instant {
        if opaque <= self.answered {
            return request.since;
        }
        // Only the foremost request's bytes count. Its answer starts the clock anew for the next.
        let Range { start, end } = self.foremost().map_or(0..0, |(_, first)| first.bytes.clone());
        let buffered = end.min(self.written).saturating_sub(start);
        let behind: Option<Instant> = self.oneways_arrive().filter(|_| opaque > self.oneway.0);
        let start: Instant = request.since.max(self.moved_at);
        behind.map_or(start, |at| at.max(start)) + request.timeout.upload_time(buffered)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const KIB: u64 = 1024;

    fn secs(seconds: u64) -> Duration {
        Duration::from_secs(seconds)
    }

    /// Requests of these sizes, with 3 s of patience at 100 KiB/s. Their tokens count from 1.
    fn queued(start: Instant, sizes: &[u64]) -> Pending<i32> {
        let (mut pending, mut end) = (Pending::new(start), 0);
        let timeout = Timeout::AfterUpload { patience: secs(3), bytes_per_second: 100 << 10 };
        for (token, size) in (1..).zip(sizes) {
            pending.insert(token, Request { token, timeout, since: start, bytes: end..end + size });
            end += size;
        }
        pending
    }

    fn late(pending: &mut Pending<i32>, now: Instant) -> Vec<i32> {
        pending.expire(now).0.into_iter().map(|request| request.token).collect()
    }

    #[test]
    fn only_bytes_that_the_stream_accepted_get_time_to_travel() {
        let start = Instant::now();
        let mut pending = queued(start, &[4096 * KIB]);
        pending.wrote(216 * KIB, start);
        assert_eq!(pending.expire(start).1, Some(start + secs(5)));
        pending.wrote(416 * KIB, start + secs(4));
        assert_eq!(pending.expire(start + secs(5)).1, Some(start + secs(11)));
    }

    #[test]
    fn an_answer_gives_more_time_to_later_requests_but_only_once_to_earlier_ones() {
        let start = Instant::now();
        let mut pending = queued(start, &[100; 4]);
        pending.wrote(400, start);
        pending.answer(2, start + secs(2));
        pending.answer(3, start + secs(4));
        assert_eq!(late(&mut pending, start + secs(5)), [1]);
        assert_eq!(late(&mut pending, start + secs(7)), [4]);
    }

    #[test]
    fn writing_later_requests_does_not_excuse_a_silent_server() {
        let start = Instant::now();
        let mut pending = queued(start, &[100; 2]);
        pending.wrote(100, start);
        pending.wrote(200, start + secs(2));
        assert_eq!(late(&mut pending, start + secs(3)), [1, 2]);
    }
}
