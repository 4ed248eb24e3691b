//! Pulls one queue: what to ask for next, and where.

mod answers;

use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use rktmq_client::link::Replica;
use rktmq_client::{Error, ErrorKind, Filter};
use rktmq_protocol::consumer::pull_flag::{INLINE_FILTER, LONG_POLL};
use rktmq_protocol::header::PullMessage;
use rktmq_protocol::{Frame, ResponseCode};
use tokio::time::Instant;

pub(super) use self::answers::Answer;
use self::answers::Pulled;
use super::Line;
use super::planner::{Planner, Pull};
use super::probes::{Doubt, Probe, Probes};
use crate::backoff;
use crate::budget::Room;
use crate::event::Event;
use crate::health::Stage;
use crate::pull::backlog::{Command, Feed};
use crate::pull::context::Context;
use crate::pull::progress::Mark;

/// How long a broker holds a long poll. It may answer up to 5 s later than this.
const HOLD: Duration = Duration::from_secs(15);
/// Keeps a broker that does not hold polls, or a slave that is behind, from being asked in a loop.
const EMPTY_PAUSE: Duration = Duration::from_millis(100);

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
    planner: Planner<Pulled>,
    probes: Probes,
    /// The feed was told that its position is in doubt.
    has_stopped_commits: bool,
    /// The owner was told of a break, and the broker has not answered since.
    is_interrupted: bool,
    is_on_5x: bool,
    access_tries: u32,
    /// Expired offsets that are not reported yet.
    expired: Option<Range<i64>>,
    /// No offset was stored and nothing has been read, so messages that have expired are no loss.
    is_first_reading: bool,
    /// Kept, so that a pull need only fill in its numbers.
    request: PullMessage,
    /// `None` until the route has been consulted.
    pub(super) location: Option<Replica>,
    /// Which of the connections to that location it uses.
    pub(super) line: usize,
    failures: u32,
    pub(super) sleeps_until: Option<Instant>,
    /// While it has no room to pull, it asks the broker for news of a reset at this time.
    pub(super) asks_at: Instant,
    /// The feed's offset at the last such time, and how often in a row it was that.
    stuck_at: (i64, u32),
    /// It is in the fetcher's list of readers that may want to pull.
    pub(super) is_listed: bool,
}

impl Reader {
    pub(super) fn new(
        context: Arc<Context>,
        feed: Arc<Feed>,
        is_first_reading: bool,
        line: usize,
        max_answer_bytes: usize,
    ) -> Self {
        let queue = &feed.queue;
        let bookmark = feed.state().bookmark();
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
            planner: Planner::new(bookmark.offset, max_answer_bytes),
            probes: Probes::new(bookmark.mark, Instant::now()),
            has_stopped_commits: true,
            is_interrupted: false,
            is_on_5x: false,
            access_tries: 0,
            expired: None,
            is_first_reading,
            request,
            location: None,
            line,
            failures: 0,
            sleeps_until: None,
            asks_at: Instant::now() + HOLD,
            stuck_at: (-1, 0),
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
        if self.probes.is_waiting() {
            return Next::Nothing;
        }
        // A slave may only be behind, so the mark waits for the master. A pause does not stop it,
        // since commits wait for it too.
        if let Some((probe, offset)) = self.probes.of_position(self.planner.position())
            && self.is_at_master()
            && self.is_open()
        {
            return self.probe(probe, offset);
        }

        let Some(pull) = self.planner.next() else { return Next::Nothing };
        let room = self.feed.account.room(pull.expected_bytes, queues);
        if !room.is_enough() {
            // A 5.x broker tells of a reset only in the answer to a pull, and a probe needs no room.
            if self.asks_at <= now && self.is_wanted() {
                self.asks_at = now + HOLD;
                self.probes.doubt(Doubt::Replaced);
                self.planner.forget_peak();
                self.report_if_stuck();
                return self.next(queues, now);
            }
            if pull.is_first && self.planner.holds_answers() {
                // The answers behind the gap hold the memory that filling it needs.
                self.planner.rewind();
                return self.next(queues, now);
            }
            return Next::Blocked(Some(room).filter(|_| self.is_wanted()));
        }
        if !self.is_wanted() {
            return Next::Blocked(None);
        }
        if self.probes.is_unwatched(now) && self.planner.is_idle() {
            self.probes.heard(now);
            self.doubt_position();
            return self.next(queues, now);
        }
        if self.probes.needs_access(now) {
            return self.probe(Probe::Access, self.planner.position());
        }
        Next::Pull(pull, room)
    }

    fn probe(&self, probe: Probe, offset: i64) -> Next {
        Next::Pull(Pull::probe(self.probes.id(), probe, offset), Room::Own)
    }

    /// A slow consumer's buffer is full too, but its offset moves.
    fn report_if_stuck(&mut self) {
        let offset = self.feed.state().backlog.offset();
        let times = if self.stuck_at.0 == offset { self.stuck_at.1 + 1 } else { 1 };
        self.stuck_at = (offset, times);
        if times == 2 && offset < self.planner.position() {
            self.context.events.emit(Event::Full { queue: (*self.feed.queue).clone(), offset });
        }
    }

    pub(super) fn is_on(&self, (location, line): &Line) -> bool {
        self.location.as_ref() == Some(location) && self.line == *line
    }

    fn is_at_master(&self) -> bool {
        self.location.as_ref().is_some_and(|location| !location.is_slave)
    }

    fn is_open(&self) -> bool {
        let state = self.feed.state();
        state.backlog.is_open() && state.truncated_at.is_none()
    }

    fn is_wanted(&self) -> bool {
        let state = self.feed.state();
        state.backlog.is_open() && !state.paused && state.truncated_at.is_none()
    }

    /// The frame for a pull, which now counts as made.
    pub(super) fn start(&mut self, pull: &Pull) -> Frame {
        // No pull carries a commit, since pulls that are in flight together run in any order.
        self.request.sys_flag = INLINE_FILTER | if pull.long_poll { LONG_POLL } else { 0 };
        self.request.suspend_ms = if pull.long_poll { HOLD.as_millis() as i64 } else { 0 };
        self.request.queue_offset = pull.offset;
        self.request.max_messages = pull.max_messages;
        if let Some(probe) = pull.probe {
            self.probes.sent();
            return Frame::request(&PullMessage {
                sys_flag: if probe == Probe::Access { 0 } else { INLINE_FILTER },
                subscription: Some("*".into()),
                expression_type: Some("TAG".into()),
                ..self.request.clone()
            });
        }
        self.planner.sent(pull);
        self.asks_at = Instant::now() + HOLD;
        if let Some(condition) = &self.unproven {
            let trial =
                if pull.long_poll { condition.clone() } else { format!("({condition}) AND FALSE") };
            self.request.subscription = Some(trial);
        }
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
        match pull.probe {
            Some(_) => self.probes.is_waiting() && self.probes.id() == pull.id,
            None => self.planner.awaits(pull),
        }
    }

    /// The connection to the broker has ended, or the broker could not serve a pull.
    pub(super) fn interrupted(&mut self) {
        self.start_over();
        if !std::mem::replace(&mut self.is_interrupted, true) {
            let _ = self.feed.owner.send(Command::BrokerInterrupted);
        }
    }

    /// Forgets all that the server has said, and the pulls in flight.
    fn start_over(&mut self) {
        self.planner.rewind();
        self.probes.stop_waiting();
        self.doubt_position();
        // The probe is a pull without a filter, and nobody forbids a group its own retry topic.
        let can_be_forbidden = self.context.brokers.capabilities().passes_pulls_unchanged()
            && !self.context.settings.is_retry_topic(&self.feed.queue.topic);
        self.probes.forget_access(can_be_forbidden);
    }

    fn doubt_position(&mut self) {
        self.probes.doubt(Doubt::Shortened);
        self.has_stopped_commits = true;
        self.feed.state().is_in_doubt = true;
    }

    /// If the topic is deleted before a mark could be taken, any record that appears before the
    /// position is of a new one.
    fn mark_as_gone(&mut self) {
        let position = self.planner.position();
        let is_certain =
            self.is_at_master() && self.context.brokers.capabilities().passes_pulls_unchanged();
        if is_certain && position > 0 && self.probes.mark().is_none() {
            self.set_mark(Mark::blank(position - 1));
        }
    }

    fn set_mark(&mut self, mark: Mark) {
        self.probes.set_mark(mark);
        self.feed.state().mark = Some(mark);
    }

    pub(super) fn fail(&mut self, error: Error) {
        use ErrorKind::{Busy, Denied, Invalid, TopicNotFound, Unsupported};
        // A broker that refuses is running, and has forgotten nothing.
        let is_refusal = matches!(error.kind(), Busy | Denied | Unsupported | Invalid)
            || error.code() == Some(ResponseCode::NO_PERMISSION);
        if is_refusal {
            self.planner.rewind();
            self.probes.stop_waiting();
        } else {
            if error.code() == Some(ResponseCode::TOPIC_NOT_EXIST) {
                self.mark_as_gone();
            }
            self.interrupted();
            self.location = None;
        }
        self.failures += 1;
        self.sleeps_until = Some(Instant::now() + backoff(self.failures));
        let topic: &str = &self.feed.queue.topic;
        if error.kind() != Busy {
            self.context.brokers.suspect(topic);
        }
        // A retry topic that was deleted comes back when a broker next needs it.
        let is_harmless =
            error.kind() == TopicNotFound && self.context.settings.is_retry_topic(topic);
        // A single failure is routine: servers close connections and ask clients to reconnect.
        if self.failures > 1 && !is_harmless {
            self.set_trouble(Some(error.clone()));
            self.context.events.error(error.context(format!("cannot read topic {topic}")));
        }
    }

    fn note_success(&mut self) {
        if std::mem::take(&mut self.failures) > 1 {
            self.set_trouble(None);
        }
    }

    /// The owner then looks at the queue's gauges.
    fn set_trouble(&self, error: Option<Error>) {
        self.context.troubles.set(Some(&self.feed.queue), Stage::Pull, error);
        self.feed.note_activity(&mut self.feed.state());
    }
}

impl Drop for Reader {
    fn drop(&mut self) {
        self.report_expiry();
        self.context.troubles.set(Some(&self.feed.queue), Stage::Pull, None);
    }
}
