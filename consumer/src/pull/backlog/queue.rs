//! The rules of delivery for one queue: what comes next, what a failure leads to, and when the
//! queue can be handed over. There is no I/O here, and the caller supplies the time.
//!
//! Each unfinished message of the window is in exactly one place: unseen, waiting behind its key in
//! `keys`, `ready`, `delayed`, `passed_over`, with the application, or being sent back. The last two are counted.
//! In an ordered queue, a message holds its key from its claim until it is finished, through all
//! its attempts. The offset to commit never passes an unfinished message.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::ops::Range;
use std::sync::Arc;

use tokio::time::Instant;

use super::strays::{Stray, Strays};
use super::window::{Place, Slot, State, Window};
use crate::batch::{Batch, Record};
use crate::keys::Keys;
use crate::outcome::{OVERDUE, Outcome, Reason, SKIPPED};
use crate::retry::{Failure, Rules, Step, Target};
use crate::source;

/// Proves which delivery of which message is being settled.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Ticket {
    pub(crate) place: Place,
    pub(crate) attempt: u32,
}

pub(crate) type Taken = source::Taken<Ticket>;

/// A failed message of the window.
pub(crate) struct SendBack {
    pub(crate) failure: Failure,
    /// `None` if the message was finished, and its copy is in doubt.
    place: Option<Place>,
}

impl SendBack {
    pub(crate) fn record(&self) -> &Record {
        self.failure.record()
    }

    /// The same, to be kept for a while and perhaps sent again.
    pub(crate) fn into_repeat(self) -> Self {
        let mut failure = Failure { gives_up_at: None, is_repeat: true, ..self.failure };
        if let Some(copy) = failure.batch.copy_of(&[failure.index]) {
            failure.batch = Arc::new(copy);
            failure.index = 0;
        }
        Self { failure, place: None }
    }
}

/// What [`Backlog::sweep`] found.
#[derive(Debug, Default)]
pub(crate) struct Sweep {
    /// The offsets of the messages that were taken back from the application.
    pub(crate) overdue: Vec<i64>,
    /// When the next message will be overdue.
    pub(crate) next_due: Option<Instant>,
    /// Memory was freed, so the queue is being read on past a slow key.
    pub(crate) has_freed: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Phase {
    Open,
    /// Only the messages that later ones have overtaken are still delivered.
    Draining,
    /// The queue was lost, reset or released. Nothing is delivered or sent back.
    Ended,
}

pub(crate) struct Backlog {
    rules: Rules,
    phase: Phase,
    window: Window,
    keys: Keys<Place>,
    /// Messages whose turn has come: behind a finished one of their key, or after a pause.
    ready: VecDeque<Place>,
    /// Failed messages, by the end of their pause.
    delayed: BTreeSet<(Instant, Place)>,
    /// Messages whose turn came during a drain, which had no need of them.
    passed_over: Vec<Place>,
    /// When each message that has failed here was first delivered.
    failing_since: BTreeMap<Place, Instant>,
    send_backs: VecDeque<SendBack>,
    /// The offsets of finished messages whose copies a broker may have lost.
    doubted: BTreeSet<i64>,
    unsettled: usize,
    sending_back: usize,
    /// The highest offset that was delivered.
    highest: i64,
    /// The window's offset at the last sweep.
    swept_offset: Option<i64>,
}

impl Backlog {
    pub(crate) fn new(offset: i64, rules: Rules) -> Self {
        Self {
            rules,
            phase: Phase::Open,
            window: Window::new(offset),
            keys: Keys::default(),
            ready: VecDeque::new(),
            delayed: BTreeSet::new(),
            passed_over: Vec::new(),
            failing_since: BTreeMap::new(),
            send_backs: VecDeque::new(),
            doubted: BTreeSet::new(),
            unsettled: 0,
            sending_back: 0,
            highest: i64::MIN,
            swept_offset: None,
        }
    }

    /// The offset to commit.
    pub(crate) fn offset(&self) -> i64 {
        let offset = self.window.offset();
        self.doubted.first().map_or(offset, |&doubted| doubted.min(offset))
    }

    /// The offset after the last one that was pulled.
    pub(crate) fn pulled_to(&self) -> i64 {
        self.window.end()
    }

    pub(crate) fn unsettled(&self) -> usize {
        self.unsettled
    }

    pub(crate) fn unfinished(&self) -> usize {
        self.window.unfinished()
    }

    pub(crate) fn is_open(&self) -> bool {
        self.phase == Phase::Open
    }

    pub(crate) fn has_ended(&self) -> bool {
        self.phase == Phase::Ended
    }

    pub(crate) fn push(&mut self, batch: Batch, offsets: Range<i64>) {
        if !self.has_ended() {
            self.window.push(batch, offsets);
        }
    }

    /// See [`Window::rewind`].
    pub(crate) fn rewind(&mut self, offset: i64) {
        self.window.rewind(offset);
    }

    /// Delivers no message of these keys, which earlier feeds of the queue have in the application.
    pub(crate) fn hold_keys(&mut self, keys: BTreeSet<u64>) {
        self.ready.extend(self.keys.hold(keys));
    }

    /// If this is false, so is [`take`](Self::take) until something else changes.
    pub(crate) fn may_deliver(&self) -> bool {
        match self.phase {
            Phase::Open => {
                !self.ready.is_empty() || self.window.has_unseen() && self.keys.has_room()
            }
            Phase::Draining => !self.ready.is_empty() && !self.is_oldest_delayed(),
            Phase::Ended => false,
        }
    }

    /// The next message to deliver.
    pub(crate) fn take(&mut self) -> Option<Taken> {
        loop {
            let place = self.next_place()?;
            let Slot { batch, index, entry } = self.window.get(place)?;
            // Delivering anything newer would make new gaps, and the drain might never end.
            if self.phase == Phase::Draining && entry.offset >= self.highest {
                self.passed_over.push(place);
                continue;
            }
            self.highest = self.highest.max(entry.offset);
            if entry.is_damaged {
                self.send_back(place, Target::DeadLetters, None, None);
                continue;
            }
            // The next sweep starts its clock, so a quick handler costs no look at the time.
            entry.state = State::Unsettled { since: None };
            entry.attempts = entry.attempts.saturating_add(1);
            self.unsettled += 1;
            let ticket = Ticket { place, attempt: entry.attempts };
            return Some(Taken { batch: batch.clone(), index, attempt: ticket.attempt, ticket });
        }
    }

    /// Earlier messages go first, so that as few as possible are overtaken.
    fn next_place(&mut self) -> Option<Place> {
        if let Some(place) = self.ready.pop_front() {
            return Some(place);
        }
        while self.is_open() && self.keys.has_room() {
            let place = self.window.advance()?;
            if !self.rules.ordered {
                return Some(place);
            }
            let key = self.window.get(place)?.entry.key;
            // If the key is busy, the message waits there, and becomes ready in its turn.
            if self.keys.claim(key, place) {
                return Some(place);
            }
        }
        None
    }

    /// Whether the application's verdict on this delivery would still count.
    pub(crate) fn is_unsettled(&mut self, ticket: Ticket) -> bool {
        self.window.get(ticket.place).is_some_and(|Slot { entry, .. }| {
            matches!(entry.state, State::Unsettled { .. }) && entry.attempts == ticket.attempt
        })
    }

    /// Applies the application's verdict, unless the delivery was overdue and taken back.
    pub(crate) fn settle(
        &mut self,
        ticket: Ticket,
        outcome: Outcome,
        reason: Reason,
        now: impl Fn() -> Instant,
    ) {
        let place = ticket.place;
        let Some(Slot { batch, index, entry }) = self.window.get(place) else { return };
        // After a timeout the message may be with the application again, under another ticket.
        let State::Unsettled { since } = entry.state else { return };
        if entry.attempts != ticket.attempt {
            return;
        }
        self.unsettled -= 1;
        if outcome != Outcome::Ack {
            self.failing_since.entry(place).or_insert(since.unwrap_or_else(&now));
        }
        match self.rules.next_step(outcome, ticket.attempt, &batch.records[index]) {
            Step::Finish => self.finish(place),
            // Its key stays claimed during the pause, so no later message overtakes it.
            Step::InPlace(pause) => {
                entry.state = State::Waiting;
                self.delayed.insert((now() + pause, place));
            }
            Step::SendBack(target, due_in) => {
                self.send_back(place, target, reason, due_in.map(|time| now() + time));
            }
        }
    }

    /// Makes a dead letter of a message that the application has, or that waits for its next attempt.
    pub(crate) fn skip(&mut self, id: &str) -> Result<Place, &'static str> {
        let (place, state) = self.window.find_id(id).ok_or("it does not have the message")?;
        match state {
            State::Unsettled { .. } => self.unsettled -= 1,
            State::Waiting if self.failing_since.contains_key(&place) => {
                self.delayed.retain(|(_, other)| *other != place);
                self.ready.retain(|other| *other != place);
                self.passed_over.retain(|other| *other != place);
            }
            State::Waiting => return Err("it has not delivered the message yet"),
            State::SendingBack | State::Finished => return Err("it is giving the message back"),
        }
        self.send_back(place, Target::DeadLetters, Some(SKIPPED.into()), None);
        Ok(place)
    }

    /// Whether a broker has yet to confirm the copy of this message.
    pub(crate) fn is_sending_back(&mut self, place: Place) -> bool {
        self.window.get(place).is_some_and(|slot| slot.entry.state == State::SendingBack)
    }

    /// The message keeps its key busy, and holds the offset back, until it is [`stored`](Self::stored).
    fn send_back(
        &mut self,
        place: Place,
        target: Target,
        reason: Reason,
        gives_up_at: Option<Instant>,
    ) {
        if let Some(Slot { batch, index, entry }) = self.window.get(place) {
            entry.state = State::SendingBack;
            self.sending_back += 1;
            let (batch, attempts) = (batch.clone(), entry.attempts);
            let failure =
                Failure { batch, index, target, reason, attempts, gives_up_at, is_repeat: false };
            self.send_backs.push_back(SendBack { failure, place: Some(place) });
        }
    }

    /// Has a copy stored again. Meanwhile the offset falls back to its message, in case the queue
    /// is given up first.
    pub(crate) fn send_back_again(&mut self, item: SendBack) {
        self.doubted.insert(item.record().message.queue_offset);
        self.sending_back += 1;
        self.send_backs.push_back(item);
    }

    pub(crate) fn has_send_backs(&self) -> bool {
        !self.send_backs.is_empty()
    }

    pub(crate) fn next_send_back(&mut self) -> Option<SendBack> {
        self.send_backs.pop_front()
    }

    /// A broker has confirmed the copy of a message that was sent back.
    pub(crate) fn stored(&mut self, item: &SendBack) {
        if self.has_ended() {
            return;
        }
        self.sending_back -= 1;
        match item.place {
            Some(place) => self.finish(place),
            None => drop(self.doubted.remove(&item.record().message.queue_offset)),
        }
    }

    /// No broker took the copy in time, so the message is delivered again from here.
    pub(crate) fn not_stored(&mut self, item: &SendBack) {
        let Some(place) = item.place else { return };
        let Some(Slot { entry, .. }) = self.window.get(place) else { return };
        entry.state = State::Waiting;
        self.sending_back -= 1;
        self.ready.push_back(place);
    }

    fn finish(&mut self, place: Place) {
        if self.rules.ordered
            && let Some(Slot { entry, .. }) = self.window.get(place)
        {
            self.ready.extend(self.keys.release(entry.key));
        }
        self.failing_since.remove(&place);
        self.window.finish(place);
    }

    /// Ends the pauses that are over, and tells when the next one ends.
    pub(crate) fn end_pauses(&mut self, now: Instant) -> Option<Instant> {
        while let Some(&(due, place)) = self.delayed.first() {
            if due > now {
                return Some(due);
            }
            self.delayed.pop_first();
            self.ready.push_back(place);
        }
        None
    }

    /// Starts the clock of new deliveries, and retries those that have taken too long.
    pub(crate) fn sweep(&mut self, now: Instant) -> Sweep {
        let mut sweep = Sweep::default();
        let mut overdue: Vec<Ticket> = Vec::new();
        for (place, entry) in self.window.seen() {
            let State::Unsettled { since } = &mut entry.state else { continue };
            let due = *since.get_or_insert(now) + self.rules.ack_timeout;
            if due <= now {
                overdue.push(Ticket { place, attempt: entry.attempts });
                sweep.overdue.push(entry.offset);
            } else if sweep.next_due.is_none_or(|next| due < next) {
                sweep.next_due = Some(due);
            }
        }
        for ticket in overdue {
            self.settle(ticket, Outcome::Retry, Some(OVERDUE.into()), || now);
        }

        sweep.has_freed = self.window.compact();

        // `keys` limits how many messages may overtake, which keeps a hand-over short. One stuck
        // message must not stop the other keys for that, so the limit is lifted while the offset
        // stands still from one sweep to the next.
        let offset = self.offset();
        let has_moved = self.swept_offset.replace(offset) != Some(offset);
        if has_moved {
            self.keys.restore_limit();
        }
        if !self.keys.has_room() {
            if has_moved {
                // Look again soon, even if nothing else happens.
                sweep.next_due = Some(now);
            } else {
                self.keys.lift_limit();
            }
        }
        sweep
    }

    /// Since when the application has had its oldest message, as far as a sweep has seen.
    pub(crate) fn oldest_unsettled(&mut self, now: Instant) -> Option<Instant> {
        let since = self.window.seen().filter_map(|(_, entry)| match entry.state {
            State::Unsettled { since } => Some(since.unwrap_or(now)),
            _ => None,
        });
        since.min()
    }

    /// When the oldest of the messages that are being retried here was first delivered.
    pub(crate) fn oldest_failing(&self) -> Option<Instant> {
        self.failing_since.values().min().copied()
    }

    /// Starts a hand-over. A queue has one stored offset, so the next owner repeats nothing only
    /// if the finished messages have no unfinished one before them.
    pub(crate) fn drain(&mut self) {
        if self.is_open() {
            self.phase = Phase::Draining;
        }
    }

    /// Puts a hand-over off. Returns the highest offset that has been delivered.
    pub(crate) fn reopen(&mut self) -> i64 {
        if self.phase == Phase::Draining {
            self.phase = Phase::Open;
            self.ready.extend(self.passed_over.drain(..));
        }
        self.highest
    }

    /// Whether the application has a message with this offset or an earlier one.
    pub(crate) fn has_unsettled_up_to(&mut self, offset: i64) -> bool {
        let mut earlier = self.window.seen().take_while(|(_, entry)| entry.offset <= offset);
        earlier.any(|(_, entry)| matches!(entry.state, State::Unsettled { .. }))
    }

    /// Whether the oldest unfinished message only waits for its next attempt. The next owner would
    /// repeat everything after it, so a drain has nothing to gain.
    pub(crate) fn is_oldest_delayed(&self) -> bool {
        let Some(oldest) = self.window.oldest() else { return false };
        self.failing_since.contains_key(&oldest)
            && self.delayed.iter().any(|(_, place)| *place == oldest)
    }

    /// Whether the application and the brokers have answered for every message that they got.
    pub(crate) fn is_idle(&self) -> bool {
        self.unsettled == 0 && self.sending_back == 0
    }

    /// Whether an unfinished message lies before one that was delivered.
    pub(crate) fn has_gaps(&self) -> bool {
        self.offset() < self.highest
    }

    /// Whether a hand-over now would repeat nothing.
    pub(crate) fn is_drained(&self) -> bool {
        self.is_idle() && !self.has_gaps()
    }

    /// Drops all messages, so that only the offset remains, and tells which keys are still busy.
    pub(super) fn end(&mut self, now: Instant) -> Strays {
        let mut strays = Strays::default();
        for (place, entry) in self.window.seen().filter(|_| self.rules.ordered) {
            if let State::Unsettled { since } = entry.state {
                let due = since.unwrap_or(now) + self.rules.ack_timeout;
                let stray = Stray { key: entry.key, offset: entry.offset, due };
                strays.insert(Ticket { place, attempt: entry.attempts }, stray);
            }
        }
        *self = Self { phase: Phase::Ended, ..Self::new(self.offset(), self.rules) };
        strays
    }
}

#[cfg(test)]
#[path = "queue_tests.rs"]
mod tests;
