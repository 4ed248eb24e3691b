//! Pulls one queue: what to ask for next, and what to do with each answer.

use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use rktmq_client::{Error, ErrorKind, Filter};
use rktmq_protocol::Frame;
use rktmq_protocol::consumer::pull_flag::{INLINE_FILTER, LONG_POLL};
use rktmq_protocol::header::{PullMessage, PullResponse};
use tokio::time::Instant;

use super::Line;
use super::continuity::Continuity;
use super::decode::Decoded;
use super::planner::{Extent, Planner, Pull};
use super::verdict::Verdict;
use crate::backoff;
use crate::batch::Batch;
use crate::brokers::Location;
use crate::budget::{Charge, Room};
use crate::context::Context;
use crate::delivery::{Command, Feed};
use crate::event::Event;

/// How long a broker holds a long poll. It may answer up to 5 s later than this.
const HOLD: Duration = Duration::from_secs(15);
/// Keeps a broker that does not hold polls, or a slave that is behind, from being asked in a loop.
const EMPTY_PAUSE: Duration = Duration::from_millis(100);

/// An answer on its way to the feed.
pub(super) struct Answer {
    pub(super) pull: Pull,
    pub(super) charge: Charge,
    pub(super) queue_end: i64,
    pub(super) decoded: Decoded,
}

/// Whether a reader wants to pull.
pub(super) enum Next {
    Pull(Pull, Room),
    /// It waits for an answer.
    Nothing,
    /// It waits for memory, for the end of a pause, or for a route.
    Blocked(Option<Room>),
}

pub(super) struct Reader {
    context: Arc<Context>,
    pub(super) feed: Arc<Feed>,
    filter: Filter,
    /// An SQL condition that the broker has not yet shown that it can parse.
    unproven: Option<String>,
    planner: Planner<Batch>,
    continuity: Continuity,
    /// Kept, so that a pull need only fill in its numbers.
    request: PullMessage,
    /// `None` until the route has been consulted.
    pub(super) location: Option<Location>,
    /// Which of the connections to that location it uses.
    pub(super) line: usize,
    failures: u32,
    pub(super) sleeps_until: Option<Instant>,
    /// While it has no room to pull, it asks the broker for news of a reset at this time.
    pub(super) asks_at: Instant,
    /// It is in the fetcher's list of readers that may want to pull.
    pub(super) is_listed: bool,
}

impl Reader {
    pub(super) fn new(
        context: Arc<Context>,
        feed: Arc<Feed>,
        line: usize,
        max_answer_bytes: usize,
    ) -> Self {
        let (queue, offset) = (&feed.queue, feed.state().backlog.offset());
        let filter = context.settings.filters[&queue.topic].clone();
        // The filter travels with each pull. The group's table on the broker belongs to whichever
        // member wrote it last, and a pull that relied on it could silently miss messages.
        let subscription = filter.subscription(&queue.topic, 0);
        let unproven: Option<String> = filter.is_sql().then(|| subscription.expression.clone());
        let request = PullMessage {
            consumer_group: context.brokers.wire_name(&context.settings.group),
            topic: context.brokers.wire_name(&queue.topic),
            queue_id: queue.queue_id,
            subscription: Some(subscription.expression),
            expression_type: Some(subscription.expression_type),
            ..PullMessage::default()
        };
        Self {
            context,
            feed,
            filter,
            unproven,
            planner: Planner::new(offset, max_answer_bytes),
            continuity: Continuity::default(),
            request,
            location: None,
            line,
            failures: 0,
            sleeps_until: None,
            asks_at: Instant::now() + HOLD,
            is_listed: false,
        }
    }

    /// `queues` is how many share the budget.
    pub(super) fn next(&mut self, queues: usize, now: Instant) -> Next {
        self.sleeps_until.take_if(|until| *until <= now);
        if self.sleeps_until.is_none() && self.location.is_none() {
            self.follow_route();
        }
        if self.sleeps_until.is_some() {
            return Next::Blocked(None);
        }
        // A slave may only be behind, so the check waits for the master.
        let is_at_master = self.location.as_ref().is_some_and(|location| !location.is_slave);
        let pull = match self.continuity.due() {
            _ if self.continuity.is_waiting() => None,
            Some(offset) if is_at_master => Some(Pull::probe(offset)),
            _ => self.planner.next(),
        };
        let Some(pull) = pull else { return Next::Nothing };
        let room = self.feed.account.room(pull.expected_bytes, queues);
        if !room.is_enough() {
            // A 5.x broker tells of a reset only in the answer to a pull, and a probe needs no room.
            if self.asks_at <= now && self.is_wanted() {
                self.asks_at = now + HOLD;
                self.continuity.doubt();
                self.planner.forget_peak();
                return self.next(queues, now);
            }
            if pull.is_first && self.planner.holds_answers() {
                // The answers behind the gap hold the memory that filling it needs.
                self.planner.rewind();
                return self.next(queues, now);
            }
            return Next::Blocked(Some(room).filter(|_| self.is_wanted()));
        }
        if self.is_wanted() { Next::Pull(pull, room) } else { Next::Blocked(None) }
    }

    pub(super) fn is_on(&self, (location, line): &Line) -> bool {
        self.location.as_ref() == Some(location) && self.line == *line
    }

    fn is_wanted(&self) -> bool {
        let state = self.feed.state();
        state.backlog.is_open() && !state.paused && state.truncation.is_none()
    }

    /// The frame for a pull, which now counts as made.
    pub(super) fn start(&mut self, pull: &Pull) -> Frame {
        if pull.is_probe() {
            self.continuity.sent();
        } else {
            self.planner.sent(pull);
            self.asks_at = Instant::now() + HOLD;
        }
        if let Some(condition) = &self.unproven {
            let trial =
                if pull.long_poll { condition.clone() } else { format!("({condition}) AND FALSE") };
            self.request.subscription = Some(trial);
        }
        // No pull carries a commit, since pulls that are in flight together run in any order.
        self.request.sys_flag = INLINE_FILTER | if pull.long_poll { LONG_POLL } else { 0 };
        self.request.suspend_ms = if pull.long_poll { HOLD.as_millis() as i64 } else { 0 };
        self.request.queue_offset = pull.offset;
        self.request.max_messages = pull.max_messages;
        Frame::request(&self.request)
    }

    /// Moves to the server that the route names now.
    pub(super) fn follow_route(&mut self) {
        match self.context.brokers.locate(&self.feed.queue) {
            Ok(location) if self.location.as_ref() == Some(&location) => {}
            Ok(location) => {
                self.start_over();
                self.request.broker_name = location.name();
                self.location = Some(location);
                self.sleeps_until = None;
            }
            Err(error) => self.fail(error),
        }
    }

    pub(super) fn awaits(&self, pull: &Pull) -> bool {
        if pull.is_probe() { self.continuity.is_waiting() } else { self.planner.awaits(pull) }
    }

    /// The connection to the broker has ended, or a pull on it has failed.
    pub(super) fn interrupted(&mut self) {
        self.start_over();
        if self.failures == 0 {
            let _ = self.feed.owner.send(Command::BrokerInterrupted);
        }
    }

    /// Forgets the pulls in flight.
    fn start_over(&mut self) {
        self.planner.rewind();
        self.continuity.doubt();
    }

    pub(super) fn fail(&mut self, error: Error) {
        self.interrupted();
        self.failures += 1;
        self.sleeps_until = Some(Instant::now() + backoff(self.failures));
        let topic: &str = &self.feed.queue.topic;
        if error.kind() != ErrorKind::Busy {
            self.context.brokers.suspect(topic);
            self.location = None;
        }
        // A single failure is routine: servers close connections and ask clients to reconnect.
        if self.failures > 1 {
            self.context.events.error(error.context(format!("cannot read topic {topic}")));
        }
    }

    /// Acts on the header of an answer, and returns the answer if it covers any offsets.
    pub(super) fn judge(
        &mut self,
        pull: Pull,
        charge: Charge,
        verdict: Verdict,
        header: &PullResponse,
        body: &[u8],
    ) -> Option<Answer> {
        let (next, queue_end) = (header.next_offset, header.max_offset);
        if pull.is_probe() {
            self.continuity.trust();
            if !matches!(verdict, Verdict::Expired | Verdict::Reset(_))
                && !self.continuity.is_in(body)
            {
                self.report_truncation(queue_end);
            }
            return None;
        }
        if verdict == Verdict::Advanced && self.unproven.is_some() {
            self.judge_trial(&pull, queue_end, !body.is_empty());
            return None;
        }
        self.failures = 0;
        let is_at_position = pull.offset == self.planner.position();
        match verdict {
            Verdict::Advanced => {}
            // This offset was only a guess. If it is really wrong, we hear that when we get there.
            Verdict::Expired | Verdict::Truncated(_) if !is_at_position => {
                self.planner.rewind();
                return None;
            }
            Verdict::Expired if pull.offset == 0 && self.feed.state().is_first_reading => {}
            Verdict::Expired => {
                let (queue, offsets) = ((*self.feed.queue).clone(), pull.offset..next);
                self.context.events.emit(Event::Expired { queue, offsets });
            }
            Verdict::Truncated(end) => {
                self.report_truncation(end);
                return None;
            }
            Verdict::Nothing | Verdict::Reset(_) => {
                self.planner.found_nothing(queue_end);
                self.feed.state().queue_end = queue_end;
                if pull.long_poll || pull.offset < queue_end {
                    self.sleeps_until = Some(Instant::now() + EMPTY_PAUSE);
                }
                return None;
            }
        }
        // A slice of the connection's buffer would keep memory alive that the budget cannot see.
        let body = Bytes::copy_from_slice(body);
        let delta = header.offset_delta.unwrap_or(0);
        let decoded = Decoded::split(body, pull.offset..next, delta, &self.filter);
        Some(Answer { pull, charge, queue_end, decoded })
    }

    /// A broker that cannot parse the condition of a pull sends every message, without a word, and
    /// the proxy has no request that checks one. So the first messages are pulled with a variant
    /// that can match nothing. If they come all the same, the condition is broken.
    fn judge_trial(&mut self, pull: &Pull, queue_end: i64, has_messages: bool) {
        self.planner.found_nothing(queue_end);
        if pull.long_poll {
            // Now that there are messages, the next pull is the trial.
        } else if has_messages {
            let condition = self.unproven.as_deref().unwrap_or_default();
            let text = format!("the broker cannot parse the SQL filter {condition:?}; correct it");
            self.fail(Error::new(ErrorKind::Invalid, text));
        } else {
            self.request.subscription = self.unproven.take();
        }
    }

    /// The owner finds the offset to go back to, and replaces the feed.
    fn report_truncation(&mut self, end: i64) {
        self.planner.rewind();
        self.feed.state().truncation = Some(self.continuity.truncation(end));
        self.feed.changed.notify_one();
    }

    /// Charges the answer to the budget. If there is no room, it is dropped and pulled again later.
    /// That is how a long poll, which reserves nothing, stays within the budget.
    pub(super) fn admit(&mut self, answer: Answer, queues: usize) -> Option<Answer> {
        let Answer { pull, charge, queue_end, decoded } = answer;
        let (bytes, next) = (decoded.bytes(), decoded.next);
        let extent = Extent { next, queue_end, records: decoded.count(), bytes };
        // What a compressed answer needs is not known yet, so it keeps what it reserved.
        let is_final = !decoded.is_compressed();
        let needed = if is_final { bytes } else { bytes.max(charge.bytes()) };
        let charge = charge.resize(if decoded.records.is_empty() { 0 } else { needed }, queues);
        if is_final || charge.is_none() {
            self.planner.learn(&pull, extent);
        }
        let Some(charge) = charge else {
            self.planner.rewind();
            self.feed.state().queue_end = queue_end;
            return None;
        };
        Some(Answer { pull, charge, queue_end, decoded })
    }

    /// Gives the feed every answer that is now in order.
    pub(super) fn deliver(&mut self, answer: Answer) {
        let Answer { pull, charge, queue_end, decoded } = answer;
        let Decoded { mut records, next, .. } = decoded;
        let (context, feed) = (&self.context, &self.feed);
        for record in &mut records {
            record.message.queue_id = feed.queue.queue_id as i32;
            context.restore_names(&feed.queue, &mut record.message);
            if context.settings.order.is_ordered() {
                record.find_key(&context.settings.order);
            }
        }
        let batch = Batch { queue: feed.queue.clone(), records, _charge: Some(charge) };
        self.planner.answered(&pull, next, batch);
        while let Some((offsets, batch)) = self.planner.pop() {
            if let Some(last) = batch.records.iter().rfind(|record| record.damage.is_none()) {
                self.continuity.pulled(&last.message);
            }
            context.dispatcher.update(feed, |state| {
                state.backlog.push(batch, offsets);
                state.queue_end = queue_end;
                feed.note_activity(state);
            });
        }
    }
}
