//! One broker as the producer sees it: its data connection, its health and its window.

use std::sync::Arc;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use rktmq_client::link::{Capabilities, Connection, Event, Link, Timeout};
use rktmq_client::{Address, Error};
use rktmq_protocol::header::GetMaxOffset;
use rktmq_protocol::{Encode, Envelope, Frame, Queue, Shipment, Version};
use slab::Slab;
use tokio::time::Instant;

use super::doubts::LONG_SILENCE;
use super::flight::Flight;
use super::health::{Health, HealthRecord, SLOW};
use super::question;
use super::verdict::{self, Verdict};
use super::window::Window;
use crate::epoch_ms;
use crate::shared::Shared;

/// Far below the 10,000 requests that a broker queues for all its clients.
const MAX_IN_FLIGHT: usize = 1024;
/// How long messages wait for a dial before they may go to another broker.
const DIAL_WAIT: Duration = Duration::from_millis(10);
/// About what a request takes besides its body.
const HEADER_BYTES: usize = 256;
/// A link may slow down at any time, so none is trusted with more bytes a second than this.
const MAX_TRUSTED_SPEED: usize = 256 << 10;
const PROBE_PATIENCE: Duration = Duration::from_secs(3);

enum Request {
    Send(Flight),
    /// With the time at which it left.
    Probe(Instant),
}

#[expect(clippy::large_enum_variant, reason = "a box would cost each request an allocation")]
pub(super) enum BrokerEvent {
    /// A send has ended.
    Ended(Flight, Verdict),
    /// A dial or a probe has failed.
    Unreachable(Error),
    /// Something has changed that waiting messages may have been waiting for.
    Changed,
}

/// Behind the proxy all brokers have one address, but each still gets a connection of its own, so
/// that one's silence is not hidden by another's answers.
pub(super) struct Broker {
    pub(super) name: Arc<str>,
    pub(super) address: Address,
    connection: Connection<Request>,
    pub(super) record: HealthRecord,
    pub(super) window: Window,
    pub(super) in_flight: usize,
    /// The likely size of those requests' answers, and whether the proxy could hold no more.
    answer_bytes: usize,
    has_too_many_answers: bool,
    /// Its release, once it has answered on the current stream.
    pub(super) version: Option<Version>,
    dialling_since: Option<Instant>,
    buffer_is_full: bool,
    is_probing: bool,
    /// It has gone silent, and gets only probes until it answers. Whatever is sent meanwhile is
    /// stored when it wakes: as a duplicate, or on a master that has been replaced, to be lost.
    is_stalled: bool,
    /// When it last gave a request its result.
    settled_at: Option<Instant>,
    /// When it last answered anything.
    heard_at: Option<Instant>,
    /// When it first answered after a [`LONG_SILENCE`], or at all.
    pub(super) woke_at: Option<Instant>,
    /// When it last gave a sign that it may have restarted.
    pub(super) interrupted_at: Option<Instant>,
    /// Reused for each request's properties.
    scratch: String,
}

impl Broker {
    pub(super) fn new(name: Arc<str>, address: &Address, link: &Link, now: Instant) -> Self {
        // This starts the question, so that its answer is known by the time of the first burst.
        link.assumed_capabilities();
        Self {
            name,
            address: address.clone(),
            connection: link.connection(address),
            record: HealthRecord::new(now),
            window: Window::new(),
            in_flight: 0,
            answer_bytes: 0,
            has_too_many_answers: false,
            version: None,
            dialling_since: None,
            buffer_is_full: false,
            is_probing: false,
            is_stalled: false,
            settled_at: None,
            heard_at: None,
            woke_at: None,
            interrupted_at: None,
            scratch: String::new(),
        }
    }

    /// Its health, counting a silence that has not ended in a failure yet.
    pub(super) fn health(&self, now: Instant) -> Health {
        let silent_since = self.dialling_since.or_else(|| self.connection.silent_since());
        if silent_since.is_some_and(|since| now > since + SLOW) {
            Health::Down
        } else {
            self.record.health
        }
    }

    /// Whether its next answer will be the first for a [`LONG_SILENCE`], or the first at all.
    pub(super) fn is_long_silent(&self, now: Instant) -> bool {
        self.heard_at.is_none_or(|last| now > last + LONG_SILENCE)
    }

    /// When it was last seen to work through the producer's messages. An upload counts as work.
    pub(super) fn progress_at(&self, now: Instant) -> Option<Instant> {
        if self.is_uploading(now) { Some(now) } else { self.settled_at }
    }

    pub(super) fn is_uploading(&self, now: Instant) -> bool {
        self.connection.silent_since().is_some_and(|arrival| arrival > now)
    }

    /// Whether it could take a request now, or after a short dial.
    pub(super) fn has_room(&self, now: Instant) -> bool {
        self.in_flight < MAX_IN_FLIGHT
            && !self.has_too_many_answers
            && !self.is_stalled
            && self.window.has_room()
            && !(self.buffer_is_full && self.connection.is_connected())
            && self.dial_wait_end().is_none_or(|end| now < end)
    }

    /// A 4.x broker would acknowledge a timer and deliver it at once.
    pub(super) fn lacks_timers(&self) -> bool {
        self.version.is_some_and(|version| version < Version::V5_0_0)
    }

    /// Whether a probe is due. `to_recover` says that bad brokers are avoided until one is answered.
    pub(super) fn wants_probe(&self, to_recover: bool, now: Instant) -> bool {
        (to_recover && self.record.wants_probe(now))
            || (self.is_stalled && self.record.is_probe_due(now))
    }

    /// When messages stop waiting for the dial that is under way.
    pub(super) fn dial_wait_end(&self) -> Option<Instant> {
        self.dialling_since.map(|since| since + DIAL_WAIT)
    }

    /// Whether a request can be written now. This dials if there is no stream.
    pub(super) fn ready(&mut self, now: Instant) -> bool {
        if !self.connection.is_connected() {
            // What answers on a new stream may be another release.
            self.version = None;
            self.dialling_since.get_or_insert(now);
        }
        self.connection.ready()
    }

    /// Encodes a flight's records into the connection's buffer. The broker must be
    /// [ready](Self::ready). If that fails, the flight comes back.
    pub(super) fn send(
        &mut self,
        mut flight: Flight,
        topic: &str,
        shared: &Shared,
    ) -> Option<(Flight, Error)> {
        let (link, timeout) = (shared.client.link(), self.timeout(flight.patience));
        let envelope = Envelope {
            group: &shared.wire_group,
            topic,
            namespace: &link.namespace().v1,
            queue: &flight.queue,
            now_ms: epoch_ms(),
            form: shared.settings.form,
            fifo: flight.fifo,
            oneway: flight.is_oneway(),
        };
        let encoded = if flight.is_question {
            let frame = question::request(envelope, flight.records[0].key());
            let encoded = self.connection.start_send(timeout, &link.signed(&frame));
            encoded
                .map(|encoded| (encoded, HEADER_BYTES + question::BYTES))
                .map_err(Error::from_broker)
        } else {
            let messages = flight.records.iter().flat_map(|record| record.submission.messages());
            Shipment::new(envelope, messages, &mut self.scratch).map_err(Error::from).and_then(
                |shipment| {
                    let encoded = self.connection.start_send(timeout, &link.signed(&shipment));
                    Ok((encoded.map_err(Error::from_broker)?, HEADER_BYTES + shipment.body_len()))
                },
            )
        };
        let (encoded, bytes) = match encoded {
            Ok(encoded) => encoded,
            Err(error) => return Some((flight, error)),
        };
        (flight.bytes, flight.load) = (bytes, self.window.add(bytes));
        flight.upload_time = timeout.upload_time(flight.load as u64);
        self.answer_bytes += flight.answer_bytes();
        self.has_too_many_answers = self.answer_bytes > Capabilities::MAX_SEND_ANSWER_BYTES
            && link.assumed_capabilities().may_discard_answers();
        encoded.finish(Request::Send(flight));
        self.in_flight += 1;
        self.buffer_is_full = self.connection.is_connected() && !self.connection.ready();
        None
    }

    /// Asks for the end of a queue, to learn whether the broker answers and which release it runs.
    /// The proxy passes this request on, where it would answer a heartbeat itself.
    pub(super) fn probe(&mut self, topic: &str, queue: &Queue, link: &Link, now: Instant) {
        if self.is_probing || !self.ready(now) {
            return;
        }
        let broker_name = Some(queue.broker.to_string());
        let frame =
            Frame::request(&GetMaxOffset { topic: topic.into(), queue_id: queue.id, broker_name });
        let timeout = self.timeout(PROBE_PATIENCE);
        self.is_probing =
            self.connection.send(Request::Probe(now), timeout, &link.signed(&frame)).is_ok();
    }

    /// Writes what has been sent, and reads answers.
    pub(super) fn poll(
        &mut self,
        cx: &mut Context<'_>,
        shared: &Shared,
        now: Instant,
    ) -> Poll<BrokerEvent> {
        let was_silent = self.is_long_silent(now);
        let event = ready!(self.connection.poll_event(cx));
        if matches!(event, Event::Response(..)) {
            if was_silent {
                self.woke_at = Some(now);
            }
            self.heard_at = Some(now);
        }
        let (flight, verdict) = match event {
            Event::Response(Request::Send(flight), response) => {
                self.version = Some(response.version);
                self.is_stalled |= verdict::is_proxy_timeout(response);
                self.window.observe(flight.load, now - flight.started);
                let wants_details = shared.settings.trace_topic.is_some()
                    || flight.records[0].submission.first.batch_obstacle().is_some();
                (flight, Verdict::of_response(&self.address, &self.name, response, wants_details))
            }
            Event::Written(Request::Send(flight)) => (flight, Verdict::Written),
            Event::Failed(Request::Send(flight), error) => {
                (flight, Verdict::of_error(Error::from_broker(error)))
            }
            Event::Response(Request::Probe(started), response) => {
                if let Some(error) = verdict::probe_error(&self.address, &self.name, response) {
                    return Poll::Ready(self.probe_failed(error, now));
                }
                (self.version, self.is_probing, self.is_stalled) =
                    (Some(response.version), false, false);
                self.record.probe_answered(started, now);
                return Poll::Ready(BrokerEvent::Changed);
            }
            Event::Failed(Request::Probe(_), error) => {
                return Poll::Ready(self.probe_failed(Error::from_broker(error), now));
            }
            Event::ConnectFailed(error) => {
                (self.dialling_since, self.interrupted_at) = (None, Some(now));
                self.record.unreachable(now);
                return Poll::Ready(BrokerEvent::Unreachable(Error::from_broker(error)));
            }
            Event::Ready => {
                (self.dialling_since, self.buffer_is_full) = (None, false);
                return Poll::Ready(BrokerEvent::Changed);
            }
            event => {
                if matches!(event, Event::Closed) {
                    self.interrupted_at = Some(now);
                }
                self.version.take_if(|_| !self.connection.is_connected());
                return Poll::Ready(BrokerEvent::Changed);
            }
        };
        let verdict = if flight.is_question { question::answer(verdict) } else { verdict };
        self.note_end(&flight, &verdict, shared, now);
        Poll::Ready(BrokerEvent::Ended(flight, verdict))
    }

    /// Closes the connection, and returns the flights that have no answer.
    pub(super) fn abandon(&mut self) -> Vec<Flight> {
        let flights = self.connection.abandon().into_iter().filter_map(|request| match request {
            Request::Send(flight) => Some(flight),
            Request::Probe(_) => None,
        });
        flights.collect()
    }

    fn note_end(&mut self, flight: &Flight, verdict: &Verdict, shared: &Shared, now: Instant) {
        self.in_flight -= 1;
        self.answer_bytes -= flight.answer_bytes();
        self.has_too_many_answers &= self.answer_bytes > Capabilities::MAX_SEND_ANSWER_BYTES;
        self.window.remove(flight.bytes);
        if verdict.is_final() {
            self.settled_at = Some(now);
        }
        // An attempt that had only the last of its message's time says nothing of the broker.
        let settings = &shared.settings;
        let fair_time = SLOW.min(settings.attempt_timeout).min(settings.timeout / 4);
        match verdict {
            Verdict::Stored(..) | Verdict::NeedsNoKeys => {
                self.record.observe(flight.started, now, Health::Good);
            }
            Verdict::Written => {}
            Verdict::Failed(failure) if failure.is_timeout() && flight.patience < fair_time => {}
            Verdict::Failed(failure) => self.record.observe(flight.started, now, failure.health),
        }
        // Behind the proxy, this is the only sign.
        if matches!(verdict, Verdict::Failed(failure) if failure.health == Health::Down) {
            self.interrupted_at = Some(now);
        }
        let is_timeout = matches!(verdict, Verdict::Failed(failure) if failure.is_timeout());
        if is_timeout && !self.connection.is_connected() {
            self.is_stalled = true;
            self.record.probe_now(now);
        }
    }

    fn probe_failed(&mut self, error: Error, now: Instant) -> BrokerEvent {
        self.is_probing = false;
        self.record.unreachable(now);
        BrokerEvent::Unreachable(error)
    }

    fn timeout(&self, patience: Duration) -> Timeout {
        Timeout::AfterUpload {
            patience,
            bytes_per_second: self.window.speed().min(MAX_TRUSTED_SPEED) as u32,
        }
    }
}

/// Allows for uploads to several brokers that slow each other down. A window may have been
/// measured while its broker had the link to itself, or not at all.
pub(super) fn share_link(brokers: &mut Slab<Broker>) {
    let sharers: usize = brokers.iter().filter(|(_, broker)| broker.window.is_loaded()).count();
    for (_, broker) in brokers.iter_mut().filter(|(_, broker)| broker.window.is_loaded()) {
        let speed: usize = broker.window.speed() / sharers;
        if sharers > 1 && speed < MAX_TRUSTED_SPEED {
            broker.connection.limit_speed(speed as u32);
        }
    }
}
