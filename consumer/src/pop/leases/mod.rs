//! What happens to each popped message of one tap. There is no I/O here, and the caller supplies the
//! time.
//!
//! - A message is acked only after the application's ack or its stored copy. Whatever else
//!   goes wrong, its lease runs out and a broker delivers it again.
//! - A message has one request under way at a time, since a change voids the handle that an ack needs.
//! - A lease counts from when its request was sent, so it ends here no later than on the broker.
//! - An ordered message holds its key until it is finished, or until its handler has let go of it.

mod chores;
mod lot;

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::time::Duration;

use rktmq_protocol::pop::Store;
use tokio::time::Instant;

pub(super) use self::chores::{AckBatch, Change};
use self::lot::{Lease, Stage};
pub(super) use self::lot::{Lot, expiry};
use super::pace::Counts;
use crate::keys::Keys;
use crate::outcome::{Outcome, Reason, SKIPPED};
use crate::retry::{Rules, Step, Target};
use crate::source::Taken;

/// A broker copies a message only when its delay is over, and must still have it then.
const MAX_DELAY: Duration = Duration::from_hours(24);

/// Names one popped message.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) struct Spot {
    lot: u64,
    index: usize,
}

/// Proves which delivery of which message is being settled.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Ticket {
    spot: Spot,
    attempt: u32,
}

pub(super) struct Leases {
    rules: Rules,
    invisible_for: Duration,
    lots: BTreeMap<u64, Lot>,
    next_lot: u64,
    /// The messages whose turn has come. Some may have been given back since.
    ready: VecDeque<Spot>,
    keys: Keys<Spot>,
    /// The lots that have something for the task to do now.
    touched: Vec<u64>,
    /// How many messages have been settled.
    verdicts: u64,
    /// How often a message was let go in such a way that some work on it will be repeated.
    pub(super) repeats: u64,
    pub(super) counts: Counts,
    /// A handler that takes less than this is quick.
    pub(super) horizon: Duration,
    pub(super) is_paused: bool,
    pub(super) paused_queues: BTreeSet<u32>,
    pub(super) is_draining: bool,
    /// The task is to look at every lot now.
    pub(super) is_urgent: bool,
    /// Some handler is to be cancelled.
    pub(super) has_recalled: bool,
    /// The stock is in the dispatcher's list of turns.
    pub(super) has_turn: bool,
}

impl Leases {
    pub(super) fn new(rules: Rules, invisible_for: Duration) -> Self {
        Self {
            rules,
            invisible_for,
            lots: BTreeMap::new(),
            next_lot: 0,
            ready: VecDeque::new(),
            keys: Keys::default(),
            touched: Vec::new(),
            verdicts: 0,
            repeats: 0,
            counts: Counts::default(),
            horizon: Duration::ZERO,
            is_paused: false,
            paused_queues: BTreeSet::new(),
            is_draining: false,
            is_urgent: false,
            has_recalled: false,
            has_turn: false,
        }
    }

    pub(super) fn is_empty(&self) -> bool {
        self.lots.is_empty()
    }

    pub(super) fn lots(&self) -> impl Iterator<Item = &Lot> {
        self.lots.values()
    }

    /// About how many messages only wait for a receiver.
    pub(super) fn ready(&self) -> usize {
        self.ready.len()
    }

    pub(super) fn add(&mut self, lot: Lot) {
        if self.rules.ordered {
            // The broker has let go of the queue's last pop, as after a restart or a reset.
            let earlier = self.lots.iter().filter(|(_, it)| it.batch.queue == lot.batch.queue);
            for number in Vec::from_iter(earlier.map(|(number, _)| *number)) {
                self.lose_lot(number);
            }
        }
        let number = self.next_lot;
        self.next_lot += 1;
        let lot = self.lots.entry(number).or_insert(lot);
        for (index, lease) in lot.leases.iter_mut().enumerate() {
            let spot = Spot { lot: number, index };
            if lease.stage == Stage::Waiting
                && (!self.rules.ordered || self.keys.claim(lease.key, spot))
            {
                lease.holds_key = self.rules.ordered;
                self.ready.push_back(spot);
            }
        }
        // It may hold nothing but false matches of the filter, or have come during a close.
        self.touched.push(number);
    }

    /// Whether the stock must now be put into the dispatcher's list, in which it is at most once.
    pub(super) fn claim_turn(&mut self) -> bool {
        let needs_turn = !self.has_turn && !self.ready.is_empty();
        self.has_turn |= needs_turn;
        needs_turn
    }

    /// The next message to deliver. One that may not be delivered now is given back, or else put back
    /// in line, by the next look at its lot.
    pub(super) fn take(&mut self, now: Instant) -> Option<Taken<Ticket>> {
        while let Some(spot) = self.ready.pop_front() {
            let is_barred = !self.may_deliver(spot);
            let Some(lot) = self.lots.get_mut(&spot.lot) else { continue };
            let lease = &mut lot.leases[spot.index];
            if lease.stage != Stage::Waiting {
                continue;
            }
            if is_barred || lease.expires_at <= now {
                lease.stage = Stage::Delayed(now);
                self.is_urgent = true;
                continue;
            }
            lot.last_delivery = now;
            lot.delivered_to = lot.delivered_to.max(spot.index);
            if lot.batch.records[spot.index].damage.is_some() {
                lease.stage = Stage::ToCopy(Target::DeadLetters);
                self.is_urgent = true;
                continue;
            }
            lease.stage = Stage::Unsettled(now);
            lease.attempts = lease.attempts.saturating_add(1);
            lease.first_delivery.get_or_insert(now);
            self.counts.delivered += 1;
            let attempt = lease.attempts;
            let ticket = Ticket { spot, attempt };
            return Some(Taken { batch: lot.batch.clone(), index: spot.index, attempt, ticket });
        }
        None
    }

    /// A close delivers only what later messages have overtaken, so that none of those is repeated.
    #[inline]
    fn may_deliver(&self, spot: Spot) -> bool {
        if !self.is_draining && !self.is_paused && self.paused_queues.is_empty() {
            return true;
        }
        self.lots.get(&spot.lot).is_some_and(|lot| {
            !self.is_paused_lot(lot)
                && (!self.is_draining || self.rules.ordered && lot.is_gap(spot.index))
        })
    }

    fn is_paused_lot(&self, lot: &Lot) -> bool {
        self.is_paused
            || lot.handle.store == Store::Topic && self.paused_queues.contains(&lot.handle.queue_id)
    }

    fn lease(&mut self, spot: Spot) -> Option<&mut Lease> {
        Some(&mut self.lots.get_mut(&spot.lot)?.leases[spot.index])
    }

    /// Whether the handler of this delivery may go on.
    pub(super) fn is_wanted(&mut self, ticket: Ticket) -> bool {
        self.lease(ticket.spot)
            .is_some_and(|lease| lease.is_with(ticket.attempt) && !lease.is_recalled)
    }

    /// Applies the application's verdict, unless the delivery was overdue or skipped. Returns whether
    /// the task has something to do now.
    pub(super) fn settle(
        &mut self,
        ticket: Ticket,
        outcome: Outcome,
        reason: Reason,
        now: Instant,
    ) -> bool {
        let Ticket { spot, attempt } = ticket;
        let Some(lot) = self.lots.get_mut(&spot.lot) else { return false };
        let lease = &mut lot.leases[spot.index];
        let Stage::Unsettled(since) = lease.stage else { return false };
        if lease.attempts != attempt {
            return false;
        }
        self.counts.quick += usize::from(now - since < self.horizon);
        self.verdicts += 1;
        lease.verdict = self.verdicts;
        lease.stage = match self.rules.next_step(outcome, attempt, &lot.batch.records[spot.index]) {
            _ if lease.is_lost => Stage::Finished,
            Step::Finish => Stage::Acked,
            // It was cancelled, which is no failure of its own.
            _ if lease.is_recalled => {
                self.repeats += 1;
                Stage::Delayed(now)
            }
            Step::InPlace(pause) => Stage::Delayed(now + pause),
            // Hiding an ordered message would hold up its whole queue.
            Step::SendBack(Target::Retry(_), delay) if !self.rules.ordered => {
                Stage::Failed(delay.unwrap_or_default().min(MAX_DELAY))
            }
            Step::SendBack(target, _) => {
                lease.reason = reason;
                Stage::ToCopy(target)
            }
        };
        let is_acked = lease.stage == Stage::Acked;
        let frees_key = is_acked || lease.is_lost;
        lot.unacked -= usize::from(is_acked);
        // The acks of one lot cost the broker a single write, so they wait a moment for each other.
        let has_chore = !is_acked || lot.unacked == 0 || self.is_draining;
        if has_chore {
            self.touched.push(spot.lot);
        }
        if frees_key {
            self.pass_key_on(spot);
        }
        has_chore
    }

    /// If the message holds its key, the key's next message that is still here gets its turn.
    fn pass_key_on(&mut self, spot: Spot) {
        let Some(lease) = self.lease(spot).filter(|lease| lease.holds_key) else { return };
        lease.holds_key = false;
        let key = lease.key;
        while let Some(next) = self.keys.release(key) {
            if let Some(lease) = self.lease(next).filter(|lease| lease.stage == Stage::Waiting) {
                lease.holds_key = true;
                return self.ready.push_back(next);
            }
        }
    }

    /// Makes a dead letter of a message that the application has, or that waits for its next attempt.
    pub(super) fn skip(&mut self, id: &str) -> Option<Result<Spot, &'static str>> {
        let (spot, lease) = self.lots.iter_mut().find_map(|(number, lot)| {
            let has_id = |index: &usize| lot.batch.records[*index].message.id() == id;
            let index =
                (0..lot.leases.len()).filter(has_id).find(|it| lot.leases[*it].is_unfinished())?;
            Some((Spot { lot: *number, index }, &mut lot.leases[index]))
        })?;
        if lease.first_delivery.is_none() {
            return Some(Err("it has not delivered the message yet"));
        }
        if lease.is_lost
            || !matches!(lease.stage, Stage::Waiting | Stage::Delayed(_) | Stage::Unsettled(_))
        {
            return Some(Err("it is giving the message back"));
        }
        lease.stage = Stage::ToCopy(Target::DeadLetters);
        lease.reason = Some(SKIPPED.into());
        self.has_recalled = true;
        self.touched.push(spot.lot);
        Some(Ok(spot))
    }

    pub(super) fn is_dying(&mut self, spot: Spot) -> bool {
        self.lease(spot)
            .is_some_and(|lease| matches!(lease.stage, Stage::ToCopy(_) | Stage::Copying))
    }

    /// Has the waiting acks sent now. Returns how many verdicts there have been.
    pub(super) fn hurry(&mut self) -> u64 {
        self.is_urgent = true;
        self.verdicts
    }

    /// Whether a broker has yet to confirm one of the first so many verdicts.
    pub(super) fn has_unconfirmed(&self, verdicts: u64) -> bool {
        let mut leases = self.lots.values().flat_map(|lot| &lot.leases);
        leases.any(|lease| lease.awaits_broker() && lease.verdict <= verdicts)
    }

    /// Cancels every handler, since a close has waited for long enough.
    pub(super) fn recall_all(&mut self) {
        for lot in self.lots.values_mut() {
            lot.delivered_to = 0;
            for lease in &mut lot.leases {
                lease.is_recalled = true;
            }
        }
        self.has_recalled = true;
        self.is_urgent = true;
    }

    /// Lets the leases of the messages that the application still has run out. Giving them back would
    /// have another member start on them, or on their keys, at once.
    pub(super) fn abandon_unsettled(&mut self) {
        for lease in self.lots.values_mut().flat_map(|lot| &mut lot.leases) {
            if matches!(lease.stage, Stage::Unsettled(_)) {
                lease.stage = Stage::Finished;
                self.repeats += 1;
            }
        }
        self.is_urgent = true;
    }

    pub(super) fn clear(&mut self) {
        self.lots.clear();
        self.ready.clear();
    }

    /// The broker may give this message to another member now. Returns whether that is news.
    fn lose(&mut self, spot: Spot) -> bool {
        let Some(lease) = self.lease(spot).filter(|it| it.stage != Stage::Finished && !it.is_lost)
        else {
            return false;
        };
        lease.is_lost = true;
        lease.is_recalled = true;
        let was_delivered = lease.first_delivery.is_some();
        if matches!(lease.stage, Stage::Unsettled(_)) {
            self.has_recalled = true;
        } else {
            lease.stage = Stage::Finished;
            self.pass_key_on(spot);
        }
        self.repeats += u64::from(was_delivered);
        true
    }

    /// From its last message back, so that no key passes to one that is about to be lost too.
    fn lose_lot(&mut self, number: u64) {
        for index in (0..self.lots[&number].leases.len()).rev() {
            // The broker has had this ack, or it would not have moved on.
            if self.lots[&number].leases[index].stage != Stage::Acking {
                self.lose(Spot { lot: number, index });
            }
        }
        self.touched.push(number);
    }
}
