//! The requests that the leases need, and what their answers change.

use std::sync::Arc;
use std::time::Duration;

use rktmq_protocol::consumer::TopicQueue;
use rktmq_protocol::pop::{Handle, Hidden};
use tokio::time::Instant;

use super::lot::{CHANGE_GAP, Stage, expiry};
use super::{Leases, Spot, Ticket};
use crate::outcome::{OVERDUE, Outcome};
use crate::retry::Failure;

/// A message that no receiver has taken for this long is given back, for the other members.
const STALE_AFTER: Duration = Duration::from_secs(2);
/// After a change has failed. A broker may have made it all the same, and each repeat is then a copy.
const CHANGE_PAUSE: Duration = Duration::from_secs(1);

/// A request to hide one message for a time from now.
pub(in crate::pop) struct Change {
    spot: Spot,
    pub(in crate::pop) handle: Handle,
    pub(in crate::pop) offset: i64,
    pub(in crate::pop) hide_for: Duration,
    /// The member has given the message up, and it comes back after that time.
    ends_lease: bool,
    pub(in crate::pop) is_no_failure: bool,
}

/// The acks of one request.
#[derive(Default)]
pub(in crate::pop) struct AckBatch {
    /// The offsets for each handle.
    pub(in crate::pop) entries: Vec<(Handle, Vec<i64>)>,
    lots: Vec<u64>,
}

/// What a look at the leases has found.
#[derive(Default)]
pub(in crate::pop) struct Chores {
    pub(in crate::pop) acks: AckBatch,
    pub(in crate::pop) changes: Vec<Change>,
    pub(in crate::pop) copies: Vec<(Spot, Failure)>,
    /// The messages that were taken back from the application.
    pub(in crate::pop) overdue: Vec<(Arc<TopicQueue>, i64)>,
    /// The queues in which leases have run out.
    pub(in crate::pop) lost: Vec<Arc<TopicQueue>>,
    /// Some change must wait for a moment.
    pub(in crate::pop) has_more_soon: bool,
}

impl Leases {
    /// Looks at the lots that have something to do, or at all of them. With `may_ack` false, the acks
    /// stay for a later look.
    pub(in crate::pop) fn chores(
        &mut self,
        looks_at_all: bool,
        may_ack: bool,
        now: Instant,
    ) -> Chores {
        let mut chores = Chores::default();
        let mut numbers = std::mem::take(&mut self.touched);
        if std::mem::take(&mut self.is_urgent) || looks_at_all {
            numbers.clear();
            numbers.extend(self.lots.keys());
        }
        numbers.sort_unstable();
        numbers.dedup();
        for number in numbers {
            if self.lots.contains_key(&number) {
                self.follow_clock(number, now, &mut chores);
                self.release_unwanted(number, now);
                self.gather(number, may_ack, now, &mut chores);
            }
        }
        chores
    }

    fn follow_clock(&mut self, number: u64, now: Instant, chores: &mut Chores) {
        let lot = &self.lots[&number];
        let is_due = |lease: &super::Lease| match lease.stage {
            Stage::Finished => false,
            Stage::Delayed(until) if until <= now => true,
            Stage::Unsettled(since) if since + self.rules.ack_timeout <= now => true,
            _ => lease.expires_at <= now && !lease.is_lost,
        };
        let due: Vec<usize> = (0..lot.leases.len()).filter(|it| is_due(&lot.leases[*it])).collect();
        let queue = lot.batch.queue.clone();
        for index in due {
            let spot = Spot { lot: number, index };
            let lease = &self.lots[&number].leases[index];
            if lease.expires_at <= now && !lease.is_lost {
                chores.lost.push(queue.clone());
                self.lose(spot);
                if self.rules.ordered {
                    self.lose_lot(number);
                }
            } else if matches!(lease.stage, Stage::Unsettled(_)) {
                chores.overdue.push((queue.clone(), lease.offset));
                let ticket = Ticket { spot, attempt: lease.attempts };
                self.settle(ticket, Outcome::Retry, Some(OVERDUE.into()), now);
            } else if self.may_deliver(spot)
                && let Some(lease) =
                    self.lease(spot).filter(|it| matches!(it.stage, Stage::Delayed(_)))
            {
                lease.stage = Stage::Waiting;
                self.ready.push_back(spot);
            }
        }
    }

    /// Gives back what this member will not deliver soon. An ordered lot goes only as a whole.
    fn release_unwanted(&mut self, number: u64, now: Instant) {
        let lot = &self.lots[&number];
        let is_stale = lot.last_delivery + STALE_AFTER <= now;
        let is_stopping = self.is_draining || self.is_paused_lot(lot);
        if !is_stale && !is_stopping {
            return;
        }
        let is_idle = |stage: Stage| matches!(stage, Stage::Waiting | Stage::Delayed(_));
        if self.rules.ordered {
            let mut unfinished = lot.leases.iter().enumerate().filter(|(_, it)| it.is_unfinished());
            let Some((first, oldest)) = unfinished.clone().next() else { return };
            let is_gap = lot.leases[first..]
                .iter()
                .any(|it| !it.is_unfinished() && it.first_delivery.is_some());
            let is_in_a_pause = matches!(oldest.stage, Stage::Delayed(_));
            let is_hopeless = match is_stopping {
                true => !lot.is_gap(first) || is_in_a_pause || is_stale && self.is_paused_lot(lot),
                // Another member would do no better with a failing message, and would repeat the gaps.
                false => !is_gap && unfinished.clone().all(|(_, it)| it.first_delivery.is_none()),
            };
            if !is_hopeless || !unfinished.all(|(_, lease)| is_idle(lease.stage)) {
                return;
            }
            self.repeats += u64::from(is_gap);
        }
        for index in (0..self.lots[&number].leases.len()).rev() {
            let spot = Spot { lot: number, index };
            if let Some(lease) = self.lease(spot).filter(|lease| is_idle(lease.stage)) {
                lease.stage = Stage::Released;
                self.pass_key_on(spot);
            }
        }
        let lots = &self.lots;
        self.ready.retain(|it| {
            lots.get(&it.lot).is_some_and(|lot| lot.leases[it.index].stage == Stage::Waiting)
        });
    }

    fn gather(&mut self, number: u64, may_ack: bool, now: Instant, chores: &mut Chores) {
        let Some(lot) = self.lots.get_mut(&number) else { return };
        let mut acked: Vec<i64> = Vec::new();
        let mut has_acks = false;
        let mut is_to_be_seen_again = false;
        for (index, lease) in lot.leases.iter_mut().enumerate() {
            let spot = Spot { lot: number, index };
            let is_half_over = lease.expires_at <= now + self.invisible_for / 2;
            let (hide_for, ends_lease) = match lease.stage {
                Stage::Finished | Stage::Acking => continue,
                Stage::Acked if may_ack && lease.may_change_at.is_some() => {
                    lease.stage = Stage::Acking;
                    has_acks = true;
                    match &lease.handle {
                        Some(own) => chores.acks.entries.push((**own, vec![lease.offset])),
                        None => acked.push(lease.offset),
                    }
                    continue;
                }
                Stage::Acked => {
                    is_to_be_seen_again = true;
                    continue;
                }
                Stage::ToCopy(target) => {
                    lease.stage = Stage::Copying;
                    let failure = Failure {
                        batch: lot.batch.clone(),
                        index,
                        target,
                        reason: lease.reason.take(),
                        attempts: lease.attempts,
                        gives_up_at: None,
                        is_repeat: false,
                    };
                    chores.copies.push((spot, failure));
                    continue;
                }
                Stage::Failed(delay) => (delay, true),
                Stage::Released => (Duration::ZERO, true),
                _ if is_half_over && !lease.is_lost => (self.invisible_for, false),
                _ => continue,
            };
            if lease.may_change_at.take_if(|time| *time <= now).is_none() {
                let is_soon = lease.may_change_at.is_some_and(|time| time <= now + CHANGE_GAP);
                chores.has_more_soon |= is_soon;
                is_to_be_seen_again |= is_soon;
                continue;
            }
            let handle = lease.handle.as_deref().copied().unwrap_or(lot.handle);
            let is_no_failure = lease.stage == Stage::Released;
            chores.changes.push(Change {
                spot,
                handle,
                offset: lease.offset,
                hide_for,
                ends_lease,
                is_no_failure,
            });
        }
        if !acked.is_empty() {
            chores.acks.entries.push((lot.handle, acked));
        }
        if has_acks {
            chores.acks.lots.push(number);
        }
        if is_to_be_seen_again {
            self.touched.push(number);
        }
        self.drop_if_finished(number);
    }

    fn drop_if_finished(&mut self, number: u64) {
        let is_finished =
            |lot: &super::Lot| lot.leases.iter().all(|it| it.stage == Stage::Finished);
        if self.lots.get(&number).is_some_and(is_finished) {
            self.lots.remove(&number);
        }
    }

    /// A tap has one batch of acks under way at a time. Those of one that has failed are sent again.
    pub(in crate::pop) fn on_acked(&mut self, batch: AckBatch, is_confirmed: bool) {
        for number in batch.lots {
            let Some(lot) = self.lots.get_mut(&number) else { continue };
            for lease in lot.leases.iter_mut().filter(|lease| lease.stage == Stage::Acking) {
                lease.stage = if is_confirmed { Stage::Finished } else { Stage::Acked };
            }
            self.drop_if_finished(number);
        }
    }

    /// A change of a lease that has run out would make the broker deliver the message twice.
    pub(in crate::pop) fn still_needs(&mut self, change: &Change) -> bool {
        self.lease(change.spot)
            .is_some_and(|lease| !lease.is_lost && lease.stage != Stage::Finished)
    }

    /// `answer` is `None` if the change has failed.
    pub(in crate::pop) fn on_changed(
        &mut self,
        change: Change,
        answer: Option<Hidden>,
        sent_at: Instant,
        now: Instant,
    ) {
        let Some(lease) = self.lease(change.spot) else { return };
        lease.may_change_at = Some(now + if answer.is_some() { CHANGE_GAP } else { CHANGE_PAUSE });
        match answer {
            Some(_) if change.ends_lease => lease.stage = Stage::Finished,
            Some(hidden) => {
                lease.handle = Some(Box::new(change.handle.after(&hidden, change.offset)));
                lease.expires_at = expiry(sent_at, change.hide_for);
            }
            None => {}
        }
        self.touched.push(change.spot.lot);
    }

    /// A broker has stored the message's copy.
    pub(in crate::pop) fn on_copied(&mut self, spot: Spot) {
        if let Some(lease) = self.lease(spot).filter(|lease| lease.stage == Stage::Copying) {
            lease.stage = Stage::Acked;
            self.pass_key_on(spot);
            self.touched.push(spot.lot);
        }
    }
}
