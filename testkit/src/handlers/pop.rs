//! Pops, the waits for something to pop, and the modes that Java members ask for.

use std::time::Duration;

use rktmq_protocol::heartbeat::Subscription;
use rktmq_protocol::operator::PopQueue;
use rktmq_protocol::pop::{
    ANY_QUEUE, Assignment, Assignments, GetAssignments, Handle, Lot, MAX_MESSAGES, ORDERED, Pop,
    Popped, RequestMode, SetRequestMode, Store, Watch, Watched,
};
use rktmq_protocol::property::POP_HANDLE;
use rktmq_protocol::{Frame, RequestCode, ResponseCode, StoredMessage, name};
use tokio::time::{Instant, timeout_at};

use super::filter::Filter;
use super::pull::MIN_SCAN;
use super::send::set;
use super::step::{Handled, Step, success};
use crate::state::{GroupQueue, Peer, Refusal, Shared, World, break_crc};

/// One pop in so many reads the retry topic first.
const RETRIES_FIRST: u64 = 5;

impl World {
    pub(crate) fn pop(&mut self, node: usize, request: &Frame, may_wait: bool) -> Handled {
        let pop: Pop = request.parse()?;
        self.check_puller(node, request)?;
        self.check_queue(node, &pop.consumer_group, &pop.topic, pop.queue_id.max(0) as u32)?;
        if pop.max_messages > MAX_MESSAGES {
            return Err(self.bad_parameter(node, "the broker's poppingMsgNums is too large"));
        }
        let filter = filter_of(&pop)?;
        let mut lots: Vec<Lot> = Vec::new();
        let mut body = Vec::new();
        let mut left = pop.max_messages as usize;
        let sources = self.sources(node, &pop);
        // The answer has one time for all its queues, and an ack must match it.
        let pop_ms = self.now_ms();
        for source in &sources {
            if left > 0
                && let Some((lot, messages)) = self.take(node, &pop, pop_ms, source, &filter, left)
            {
                left -= messages.len();
                self.write_records(node, &pop, &lot, messages, &mut body);
                lots.push(lot);
            }
        }
        if lots.is_empty() && may_wait && pop.poll_ms > 0 {
            return Ok(Step::Wait(wait_until(pop.poll_ms)));
        }
        let rest = sources.iter().map(|(_, place)| self.unpopped(node, place)).sum();
        let code = match lots.is_empty() {
            true => ResponseCode::POLLING_TIMEOUT,
            false => ResponseCode::SUCCESS,
        };
        let answer = request.response(code, &Popped::of(&lots, rest));
        Ok(Step::Answer(Frame { body: body.into(), ..answer }))
    }

    pub(crate) fn watch(&mut self, node: usize, request: &Frame, may_wait: bool) -> Handled {
        let watch: Watch = request.parse()?;
        self.check_puller(node, request)?;
        self.check_queue(node, &watch.consumer_group, &watch.topic, watch.queue_id.max(0) as u32)?;
        let has_messages = self.has_something(node, &watch);
        if !has_messages && may_wait && watch.poll_ms > 0 {
            return Ok(Step::Wait(wait_until(watch.poll_ms)));
        }
        success(request, &Watched { has_messages, is_full: false })
    }

    fn has_something(&self, node: usize, watch: &Watch) -> bool {
        let Watch { consumer_group: group, topic, queue_id, ordered, .. } = watch;
        let mut places = self.places(node, group, topic, *queue_id);
        if !ordered {
            places.extend(self.places(node, group, &Store::RetryV1.topic(group, topic), ANY_QUEUE));
        }
        let is_open = |place: &GroupQueue| !(*ordered && self.is_blocked(node, place));
        places.iter().any(|place| is_open(place) && self.unpopped(node, place) > 0)
    }

    fn places(&self, node: usize, group: &str, topic: &str, wanted: i32) -> Vec<GroupQueue> {
        let count = self.nodes[node].topics.get(topic).map_or(0, |config| config.read_queues);
        let ids = (0..count).filter(|id| wanted < 0 || *id == wanted as u32);
        ids.map(|id| GroupQueue::new(group, topic, id)).collect()
    }

    /// The queues that a pop reads, in their turn.
    fn sources(&mut self, node: usize, pop: &Pop) -> Vec<(Store, GroupQueue)> {
        let (group, turn) = (&pop.consumer_group, self.nodes[node].leases.next_turn());
        let mut places = self.places(node, group, &pop.topic, pop.queue_id);
        let has_priorities = self.nodes[node].topics[&pop.topic].message_type == "PRIORITY";
        if has_priorities && !pop.ordered {
            places.reverse();
        } else {
            let first = turn as usize % places.len().max(1);
            places.rotate_left(first);
        }
        let mut sources = Vec::from_iter(places.into_iter().map(|place| (Store::Topic, place)));
        let retry_topic = Store::RetryV1.topic(group, &pop.topic);
        if !pop.ordered && self.nodes[node].topics.contains_key(&retry_topic) {
            let is_first = turn.is_multiple_of(RETRIES_FIRST) && !has_priorities;
            let index = if is_first { 0 } else { sources.len() };
            sources.insert(index, (Store::RetryV1, GroupQueue::new(group, &retry_topic, 0)));
        }
        sources
    }

    fn is_blocked(&self, node: usize, place: &GroupQueue) -> bool {
        self.nodes[node].leases.ordered.get(place).is_some_and(|lot| lot.blocks(self.now_ms()))
    }

    fn unpopped(&self, node: usize, place: &GroupQueue) -> i64 {
        let (min, max) = self.log.bounds(node, &place.topic, place.queue_id);
        max - self.stored_offset(node, place).unwrap_or(min).clamp(min, max)
    }

    /// Takes up to `most` messages from one queue, and hides them.
    fn take(
        &mut self,
        node: usize,
        pop: &Pop,
        pop_ms: i64,
        &(store, ref place): &(Store, GroupQueue),
        filter: &Filter,
        most: usize,
    ) -> Option<(Lot, Vec<StoredMessage>)> {
        if let Some(offset) = self.nodes[node].offsets.take_reset(place) {
            self.nodes[node].leases.ordered.remove(place);
            self.store_offset(node, place.clone(), offset);
        }
        if pop.ordered && self.is_blocked(node, place) {
            return None;
        }
        let (min, max) = self.log.bounds(node, &place.topic, place.queue_id);
        let stored = self.stored_offset(node, place);
        let first =
            if pop.init_mode == 0 || store != Store::Topic || min == 0 { min } else { max - 1 };
        let start_offset = stored.unwrap_or(first).clamp(min, max);
        let mut next_offset = start_offset;
        let mut messages = Vec::new();
        for message in
            self.log.read(node, &place.topic, place.queue_id, start_offset).take(MIN_SCAN as usize)
        {
            if messages.len() == most {
                break;
            }
            next_offset = message.queue_offset + 1;
            if filter.matches(message) {
                messages.push(message.clone());
            }
        }
        // An ordered queue moves on only by acks.
        let passed =
            messages.first().filter(|_| pop.ordered).map_or(next_offset, |it| it.queue_offset);
        if stored != Some(passed) {
            self.store_offset(node, place.clone(), passed);
        }
        if messages.is_empty() {
            return None;
        }
        let handle = Handle {
            store,
            queue_id: place.queue_id,
            start_offset,
            pop_ms,
            invisible_ms: pop.invisible_ms,
            revive_queue: if pop.ordered { ORDERED } else { 0 },
        };
        let offsets = Vec::from_iter(messages.iter().map(|message| message.queue_offset));
        Some((self.hide_popped(node, &pop.topic, place, handle, &offsets), messages))
    }

    /// A retry goes out under the name of its first topic, and so must bring its own handle.
    fn write_records(
        &self,
        node: usize,
        pop: &Pop,
        lot: &Lot,
        messages: Vec<StoredMessage>,
        body: &mut Vec<u8>,
    ) {
        let broker = &self.nodes[node];
        for mut message in messages {
            if lot.handle.store != Store::Topic {
                let handle = lot.handle.text(&broker.name, message.queue_offset);
                set(&mut message, POP_HANDLE, &handle);
                message.topic = pop.topic.as_str().into();
            }
            let start = body.len();
            message.encode(body);
            if broker.read_rules.damaged.contains(&message.commit_log_offset) {
                break_crc(&mut body[start..]);
            }
        }
    }

    pub(crate) fn set_request_mode(&mut self, node: usize, request: &Frame) -> Handled {
        let SetRequestMode { consumer_group, topic, mode } = request.parse()?;
        if topic.starts_with(name::RETRY_PREFIX) {
            return Err(Refusal::new(
                ResponseCode::NO_PERMISSION,
                "retry topic is not allowed to set mode",
            ));
        }
        let popping = &mut self.nodes[node].leases.popping;
        match mode {
            RequestMode::Pop => popping.insert((consumer_group, topic)),
            RequestMode::Pull => popping.remove(&(consumer_group, topic)),
        };
        success(request, &())
    }

    /// A member that pops gets every broker, and one that pulls gets its share of the queues.
    pub(crate) fn assignments(&mut self, node: usize, request: &Frame) -> Handled {
        let GetAssignments { consumer_group: group, topic, client_id } = request.parse()?;
        let broker = &self.nodes[node];
        let mut members = broker.membership.group(&group).map(|it| it.ids()).unwrap_or_default();
        members.sort();
        let index = members.iter().position(|id| *id == client_id).unwrap_or(usize::MAX);
        let all = self.read_queues(&topic).into_iter().map(PopQueue::from);
        let queues = if broker.leases.popping.contains(&(group, topic)) {
            let firsts = all.filter(|queue| queue.queue_id == 0);
            let any = firsts.map(|queue| PopQueue { queue_id: ANY_QUEUE, ..queue });
            any.map(|queue| Assignment { queue, mode: RequestMode::Pop }).collect()
        } else {
            let own = all.skip(index).step_by(members.len().max(1));
            own.map(|queue| Assignment { queue, mode: RequestMode::Pull }).collect()
        };
        success(request, &Assignments { queues })
    }
}

impl Shared {
    /// Waits until a pop or a watch would find something, and then serves it once more. It ends with
    /// its connection, so that a closed member takes nothing.
    pub(crate) async fn finish_wait(
        &self,
        peer: Peer,
        expiry: Instant,
        request: &Frame,
    ) -> Handled {
        let watch = Watch {
            consumer_group: request.fields.get("consumerGroup").unwrap_or("").into(),
            topic: request.fields.get("topic").unwrap_or("").into(),
            queue_id: request
                .fields
                .get("queueId")
                .and_then(|id| id.parse().ok())
                .unwrap_or(ANY_QUEUE),
            ordered: request.fields.get("order") == Some("true"),
            ..Watch::default()
        };
        let arrival = self.until(|world| world.has_something(peer.node, &watch).then_some(()));
        let _ = timeout_at(expiry, arrival).await;
        let mut world = self.lock();
        match request.request_code() {
            _ if world.link(peer).is_none() => Ok(Step::Silence),
            RequestCode::POP_MESSAGE => world.pop(peer.node, request, false),
            _ => world.watch(peer.node, request, false),
        }
    }
}

fn wait_until(poll_ms: i64) -> Instant {
    Instant::now() + Duration::from_millis(poll_ms.min(i32::MAX.into()) as u64)
}

/// A pop brings its own filter, and brokers take SQL in it whatever their settings say.
fn filter_of(pop: &Pop) -> Result<Filter, Refusal> {
    let expression = pop.expression.as_deref().unwrap_or("");
    let subscription = match pop.expression_type.as_deref() {
        _ if expression.is_empty() => return Ok(Filter::All),
        None | Some("TAG") => Subscription::tags(&pop.topic, expression, 0),
        Some(_) => Subscription::sql(&pop.topic, expression, 0),
    };
    let remark = "parse the consumer's subscription failed";
    Filter::of(&subscription)
        .ok_or_else(|| Refusal::new(ResponseCode::SUBSCRIPTION_PARSE_FAILED, remark))
}
