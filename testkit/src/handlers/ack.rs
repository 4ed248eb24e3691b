//! What becomes of a popped message: it is acked, hidden anew, or copied to the retry topic.

use std::time::Duration;

use rktmq_protocol::name::RETRY_PREFIX;
use rktmq_protocol::pop::{Ack, AckAll, Handle, Hidden, Hide, Lot, ORDERED, Store};
use rktmq_protocol::{Frame, ResponseCode, Version};

use super::step::{Handled, success};
use crate::state::{
    Chore, GroupQueue, Lease, LeaseId, OrderedLease, OrderedLot, Refusal, World, no_such_topic,
};

/// A broker copies a message this long after its lease has run out.
const REVIVE_DELAY: Duration = Duration::from_secs(2);

impl World {
    pub(super) fn hide_popped(
        &mut self,
        node: usize,
        topic: &str,
        place: &GroupQueue,
        handle: Handle,
        offsets: &[i64],
    ) -> Lot {
        if handle.revive_queue != ORDERED {
            self.hide(node, topic, place, &handle, offsets, true);
            return Lot { handle, messages: offsets.iter().map(|offset| (*offset, 0)).collect() };
        }
        let lots = &mut self.nodes[node].leases.ordered;
        let last = lots.remove(place).map(|lot| lot.messages).unwrap_or_default();
        let count = |offset: &i64| last.get(offset).map_or(0, |lease| lease.earlier_pops + 1);
        let messages = Vec::from_iter(offsets.iter().map(|offset| (*offset, count(offset))));
        let until_ms = Some(handle.pop_ms.saturating_add(handle.invisible_ms));
        let leases = messages
            .iter()
            .map(|&(offset, earlier_pops)| (offset, OrderedLease { earlier_pops, until_ms }));
        lots.insert(
            place.clone(),
            OrderedLot { pop_ms: handle.pop_ms, messages: leases.collect() },
        );
        Lot { handle, messages }
    }

    fn hide(
        &mut self,
        node: usize,
        topic: &str,
        place: &GroupQueue,
        handle: &Handle,
        offsets: &[i64],
        counts: bool,
    ) {
        let until_ms = handle.pop_ms.saturating_add(handle.invisible_ms);
        let ids = Vec::from_iter(
            offsets.iter().map(|offset| LeaseId::new(place.clone(), *offset, handle)),
        );
        for id in &ids {
            let lease = Lease { topic: topic.into(), until_ms, counts };
            self.nodes[node].leases.unordered.insert(id.clone(), lease);
        }
        let wait = Duration::from_millis(handle.invisible_ms.clamp(0, i32::MAX.into()) as u64);
        self.schedule(wait + REVIVE_DELAY, Chore::Revive(node, ids));
    }

    /// Copies those of the messages that have had no ack to their retry topic.
    pub(crate) fn revive(&mut self, node: usize, ids: Vec<LeaseId>) {
        for id in ids {
            // A real broker fails to parse the name of a group's own retry topic here, acked or not,
            // and never gets past that lease.
            let leases = &mut self.nodes[node].leases;
            leases.is_jammed |= id.place.topic.strip_prefix(RETRY_PREFIX) == Some(&id.place.group);
            if leases.is_jammed {
                return;
            }
            let Some(lease) = self.nodes[node].leases.unordered.remove(&id) else { continue };
            let GroupQueue { group, topic, queue_id } = &id.place;
            let found = self.log.read(node, topic, *queue_id, id.offset).next();
            let Some(mut copy) = found.filter(|it| it.queue_offset == id.offset).cloned() else {
                continue;
            };
            let retry_topic = Store::RetryV1.topic(group, &lease.topic);
            self.ensure_topic(node, &retry_topic);
            let place = GroupQueue::new(group, &retry_topic, 0);
            if self.stored_offset(node, &place).is_none() {
                self.store_offset(node, place, 0);
            }
            copy.topic = retry_topic.into();
            copy.queue_id = 0;
            copy.reconsume_times = copy.reconsume_times.saturating_add(lease.counts.into());
            self.store(node, &mut copy);
        }
    }

    pub(crate) fn ack(&mut self, node: usize, request: &Frame) -> Handled {
        let Ack { consumer_group, topic, queue_id, offset, handle } = request.parse()?;
        let place = GroupQueue::new(&consumer_group, &topic, queue_id);
        let handle = self.check_popped(node, &place, offset, &handle)?;
        self.finish(node, place, &handle, offset)?;
        success(request, &())
    }

    pub(crate) fn ack_all(&mut self, node: usize, request: &Frame) -> Handled {
        let AckAll { broker_name, acks } = request.parse()?;
        let mut result = Ok(());
        // The name is part of what an ack must match.
        for entry in
            acks.iter().filter(|_| broker_name == self.nodes[node].name).collect::<Vec<_>>()
        {
            let (group, handle) = (&entry.consumer_group, &entry.handle);
            let place =
                GroupQueue::new(group, &handle.store.topic(group, &entry.topic), handle.queue_id);
            for offset in entry.offsets() {
                result = result.and(self.finish(node, place.clone(), handle, offset));
            }
        }
        result?;
        success(request, &())
    }

    /// The new lease is made whether or not the old one exists, so a repeat makes a duplicate.
    pub(crate) fn hide_again(&mut self, node: usize, request: &Frame) -> Handled {
        let hide: Hide = request.parse()?;
        let (group, offset, now_ms) = (&hide.consumer_group, hide.offset, self.now_ms());
        let place = GroupQueue::new(group, &hide.topic, hide.queue_id);
        let old = self.check_popped(node, &place, offset, &hide.handle)?;
        let mut hidden = Hidden {
            pop_ms: now_ms,
            invisible_ms: hide.invisible_ms,
            revive_queue: old.revive_queue,
        };
        if old.revive_queue == ORDERED {
            let until_ms = now_ms.saturating_add(hide.invisible_ms);
            let lot = self.nodes[node]
                .leases
                .ordered
                .get_mut(&place)
                .filter(|it| it.pop_ms == old.pop_ms);
            let lease = lot.and_then(|lot| lot.messages.get_mut(&offset));
            if let Some(time) = lease.and_then(|lease| lease.until_ms.as_mut()) {
                *time = until_ms;
            }
            hidden.pop_ms = old.pop_ms;
            hidden.invisible_ms = until_ms - old.pop_ms;
            self.changed.notify_waiters();
            return success(request, &hidden);
        }
        let topic = Store::retried_topic(group, &hide.topic).filter(|_| old.store != Store::Topic);
        let counts = !hide.is_no_failure || self.nodes[node].version < Version::V5_5_0;
        self.hide(
            node,
            topic.unwrap_or(&hide.topic),
            &place,
            &old.after(&hidden, offset),
            &[offset],
            counts,
        );
        self.finish(node, place, &old, offset)?;
        success(request, &hidden)
    }

    fn check_popped(
        &self,
        node: usize,
        place: &GroupQueue,
        offset: i64,
        handle: &str,
    ) -> Result<Handle, Refusal> {
        let GroupQueue { topic, queue_id, .. } = place;
        self.nodes[node].topics.get(topic).ok_or_else(|| no_such_topic(topic))?;
        let (min, max) = self.log.bounds(node, topic, *queue_id);
        if !(min..=max).contains(&offset) {
            return Err(Refusal(ResponseCode::NO_MESSAGE, format!("offset {offset} is illegal")));
        }
        Handle::parse(handle).ok_or_else(|| Refusal::system("the extraInfo is illegal"))
    }

    /// An ack that is late or matches nothing is ignored without a word.
    fn finish(
        &mut self,
        node: usize,
        place: GroupQueue,
        handle: &Handle,
        offset: i64,
    ) -> Result<(), Refusal> {
        let now_ms = self.now_ms();
        let leases = &mut self.nodes[node].leases;
        if handle.revive_queue != ORDERED {
            let id = LeaseId::new(place, offset, handle);
            if leases.unordered.get(&id).is_some_and(|lease| lease.until_ms >= now_ms) {
                leases.unordered.remove(&id);
                self.changed.notify_waiters();
            }
            return Ok(());
        }
        let Some(lot) = leases.ordered.get_mut(&place).filter(|it| it.pop_ms == handle.pop_ms)
        else {
            return Ok(());
        };
        let remark = format!("offset {offset} is not of the queue's last pop");
        lot.messages
            .get_mut(&offset)
            .ok_or(Refusal(ResponseCode::MESSAGE_ILLEGAL, remark))?
            .until_ms = None;
        let next_offset = lot.next_offset();
        if !self.nodes[node].offsets.is_resetting(&place) {
            self.store_offset(node, place, next_offset);
        }
        Ok(())
    }
}
