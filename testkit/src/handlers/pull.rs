//! Pulls: filters, the limits on one answer, and long polls.

use std::time::Duration;

use rktmq_protocol::consumer::{pull_flag, pull_status};
use rktmq_protocol::header::{PullMessage, PullResponse};
use rktmq_protocol::heartbeat::Subscription;
use rktmq_protocol::route::perm;
use rktmq_protocol::{Frame, ResponseCode};
use tokio::time::{Instant, timeout_at};

use super::filter::{Filter, is_sql};
use super::step::{Handled, HeldPull, Step};
use crate::state::{
    GroupQueue, Refusal, Role, Shared, World, break_crc, no_such_topic, stored_size,
};

/// A pull looks at this many messages, or at as many as it asks for.
pub(super) const MIN_SCAN: u32 = 800;
/// A broker looks for expired long polls only this often, so their answers come late.
const HOLD_CHECK: Duration = Duration::from_secs(5);

/// What a broker found at an offset.
struct Found {
    code: ResponseCode,
    status: &'static str,
    next_offset: i64,
    records: Vec<u8>,
}

impl Found {
    fn nothing(code: ResponseCode, status: &'static str, next_offset: i64) -> Self {
        Self { code, status, next_offset, records: Vec::new() }
    }
}

impl World {
    pub(crate) fn pull(&mut self, node: usize, request: &Frame, pull: PullMessage) -> Handled {
        self.check_queue(node, &pull.consumer_group, &pull.topic, pull.queue_id)?;
        let filter = self.filter_for(node, &pull)?;
        let (master, is_slave) = (self.nodes[node].master, self.nodes[node].role == Role::Slave);
        let place = GroupQueue::new(&pull.consumer_group, &pull.topic, pull.queue_id);
        let mut found = match self.nodes[node].offsets.take_reset(&place) {
            Some(offset) => {
                Found::nothing(ResponseCode::PULL_OFFSET_MOVED, pull_status::OFFSET_RESET, offset)
            }
            None => self.find(node, &pull, &filter),
        };
        if is_slave && found.code == ResponseCode::PULL_OFFSET_MOVED {
            // A slave may only be behind, so it moves nobody.
            found.code = ResponseCode::PULL_RETRY_IMMEDIATELY;
            found.next_offset = pull.queue_offset;
        }
        // This also holds for the pull that reports a reset, and so undoes the reset.
        if pull.sys_flag & pull_flag::COMMIT != 0 && (!is_slave || self.nodes[node].is_5x()) {
            self.store_offset(node, place, pull.commit_offset);
        }
        if found.code == ResponseCode::PULL_NOT_FOUND && pull.sys_flag & pull_flag::LONG_POLL != 0 {
            let hold = Duration::from_millis(pull.suspend_ms.clamp(0, i32::MAX.into()) as u64);
            let held = HeldPull { node, pull, filter, expiry: Instant::now() + hold };
            return Ok(Step::Hold(held.into()));
        }
        let (min_offset, max_offset) = self.log.bounds(master, &pull.topic, pull.queue_id);
        let header = PullResponse {
            next_offset: found.next_offset,
            min_offset,
            max_offset,
            suggested_broker_id: Some(0),
            ..PullResponse::default()
        };
        let (remark, body) = (found.status.into(), found.records.into());
        Ok(Step::Answer(Frame { remark, body, ..request.response(found.code, &header) }))
    }

    /// Whether a group may read a queue here.
    pub(super) fn check_queue(
        &mut self,
        node: usize,
        group: &str,
        name: &str,
        queue: u32,
    ) -> Result<(), Refusal> {
        let server = &self.nodes[node];
        if server.role == Role::Slave && server.is_5x() && !server.read_rules.slave_reads {
            let remark = "[REJECTREQUEST]system busy, start flow control for a while";
            return Err(Refusal::new(ResponseCode::SYSTEM_BUSY, remark));
        }
        let master = server.master;
        self.find_or_create_group(master, group)?;
        let topic = self.nodes[master].topics.get(name).ok_or_else(|| no_such_topic(name))?;
        if topic.perm & perm::READ == 0 {
            let remark = format!("the topic[{name}] pulling message is forbidden");
            return Err(Refusal(ResponseCode::NO_PERMISSION, remark));
        } else if queue >= topic.read_queues {
            return Err(self.bad_parameter(node, format!("queueId[{queue}] is illegal")));
        }
        Ok(())
    }

    fn filter_for(&self, node: usize, pull: &PullMessage) -> Result<Filter, Refusal> {
        let is_inline = pull.sys_flag & pull_flag::INLINE_FILTER != 0;
        let expression = pull.subscription.as_deref().unwrap_or("");
        let subscription = match pull.expression_type.as_deref() {
            _ if !is_inline => {
                self.check_not_forbidden(node, pull)?;
                self.subscription_of(node, pull)?.clone()
            }
            None | Some("TAG") => Subscription::tags(&pull.topic, expression, 0),
            Some(_) => Subscription::sql(&pull.topic, expression, 0),
        };
        if !is_inline && subscription.version < pull.subscription_version {
            let remark = "the consumer's subscription not latest";
            return Err(Refusal::new(ResponseCode::SUBSCRIPTION_NOT_LATEST, remark));
        }
        self.check_sql_allowed(&subscription)?;
        match Filter::of(&subscription) {
            Some(filter) => Ok(filter),
            // Brokers do not notice that an inline filter is broken, and then apply none.
            None if is_inline => Ok(Filter::All),
            None => {
                let remark = "The broker's consumer filter data is not exist!";
                Err(Refusal::new(ResponseCode::FILTER_DATA_NOT_EXIST, remark))
            }
        }
    }

    /// Brokers check this only for a group with members, and a pull that relies on its filter.
    fn check_not_forbidden(&self, node: usize, pull: &PullMessage) -> Result<(), Refusal> {
        let PullMessage { consumer_group: group, topic, .. } = pull;
        let forbidden = &self.nodes[self.nodes[node].master].read_rules.forbidden;
        let has_members = self.nodes[node].membership.group(group).is_some();
        if has_members && forbidden.contains(&(group.clone(), topic.clone())) {
            let remark = format!("the consumer group[{group}] is forbidden for topic[{topic}]");
            return Err(Refusal(ResponseCode::NO_PERMISSION, remark));
        }
        Ok(())
    }

    /// The filter that heartbeats to this server have set for the pull's group and topic.
    pub(crate) fn subscription_of(
        &self,
        node: usize,
        pull: &PullMessage,
    ) -> Result<&Subscription, Refusal> {
        let missing = |remark: &str| Refusal::new(ResponseCode::SUBSCRIPTION_NOT_EXIST, remark);
        let Some(table) = self.nodes[node].membership.group(&pull.consumer_group) else {
            if self.nodes[node].role == Role::Proxy {
                let remark = "the consumer's subscription not latest";
                return Err(Refusal::new(ResponseCode::SUBSCRIPTION_NOT_LATEST, remark));
            }
            return Err(missing("the consumer's group info not exist"));
        };
        let subscription = table.subscriptions.get(&pull.topic);
        subscription.ok_or_else(|| missing("the consumer's subscription not exist"))
    }

    pub(crate) fn check_sql_allowed(&self, subscription: &Subscription) -> Result<(), Refusal> {
        if is_sql(subscription) && !self.settings.sql_filters {
            let remark = "The broker does not support consumer to filter message by SQL92";
            return Err(Refusal::system(remark));
        }
        Ok(())
    }

    fn find(&self, node: usize, pull: &PullMessage, filter: &Filter) -> Found {
        use ResponseCode as Code;
        let from = pull.queue_offset;
        let (min, max) = self.log.bounds(self.nodes[node].master, &pull.topic, pull.queue_id);
        if max == 0 {
            let code = if from == 0 { Code::PULL_NOT_FOUND } else { Code::PULL_OFFSET_MOVED };
            Found::nothing(code, pull_status::NO_MESSAGE_IN_QUEUE, 0)
        } else if from < min {
            Found::nothing(Code::PULL_OFFSET_MOVED, pull_status::OFFSET_TOO_SMALL, min)
        } else if from == max {
            Found::nothing(Code::PULL_NOT_FOUND, pull_status::OFFSET_OVERFLOW_ONE, max)
        } else if from > max {
            Found::nothing(Code::PULL_OFFSET_MOVED, pull_status::OFFSET_OVERFLOW_BADLY, max)
        } else {
            self.scan(node, pull, filter)
        }
    }

    /// The first message that matches is always returned, whatever the limits.
    fn scan(&self, node: usize, pull: &PullMessage, filter: &Filter) -> Found {
        let (master, rules) = (self.nodes[node].master, &self.nodes[node].read_rules);
        let is_compacted = self.nodes[master].send_rules.compacted.contains(&pull.topic)
            || rules.first_listed.contains_key(&(pull.topic.clone(), pull.queue_id));
        let limit = rules.max_pull_messages.min(pull.max_messages as usize);
        let index = self.log.index(master, &pull.topic, pull.queue_id, pull.queue_offset);
        let (mut next_offset, mut records, mut count) = (pull.queue_offset, Vec::new(), 0);
        let mut status = pull_status::NO_MATCHED_MESSAGE;
        for log_offset in index.take(MIN_SCAN.max(pull.max_messages) as usize) {
            let Some(message) = self.log.follow(master, log_offset) else {
                next_offset += 1;
                status = pull_status::MESSAGE_WAS_REMOVING;
                continue;
            };
            let start = records.len();
            if count > 0 && (count >= limit || start + stored_size(message) > rules.max_pull_bytes)
            {
                break;
            }
            next_offset += 1;
            status = pull_status::NO_MATCHED_MESSAGE;
            if filter.matches(message) {
                count += 1;
                if is_compacted {
                    // A compaction topic's own log numbers each queue's records anew.
                    let mut copy = message.clone();
                    copy.commit_log_offset = message.queue_offset;
                    copy.encode(&mut records);
                } else {
                    message.encode(&mut records);
                }
                if rules.damaged.contains(&message.commit_log_offset) {
                    break_crc(&mut records[start..]);
                }
            }
        }
        let (code, status) = match count {
            0 => (ResponseCode::PULL_RETRY_IMMEDIATELY, status),
            _ => (ResponseCode::SUCCESS, pull_status::FOUND),
        };
        Found { code, status, next_offset, records }
    }

    /// A message that matches ends a hold at once, and any other at the broker's next check.
    fn should_wake(&self, held: &HeldPull, is_check: bool) -> bool {
        let PullMessage { topic, queue_id, queue_offset, .. } = &held.pull;
        let mut new = self.log.read(self.nodes[held.node].master, topic, *queue_id, *queue_offset);
        Instant::now() >= held.expiry || new.any(|message| is_check || held.filter.matches(message))
    }

    /// The next of the checks that a broker makes for all of its long polls together.
    fn next_hold_check(&self) -> Instant {
        let (age, period) = (self.age().as_nanos(), HOLD_CHECK.as_nanos());
        Instant::now() + Duration::from_nanos((period - age % period) as u64)
    }
}

impl Shared {
    /// Waits as a broker does, and then serves the pull once more without its commit. Neither a
    /// reset nor a closed connection ends the wait.
    pub(crate) async fn finish_pull(&self, held: HeldPull, request: &Frame) -> Handled {
        let master = self.lock().nodes[held.node].master;
        let arrival = self.lock().log.arrivals(master, &held.pull.topic, held.pull.queue_id);
        loop {
            let (arrived, check) = (arrival.notified(), self.lock().next_hold_check());
            let (offset, pull) = (held.pull.queue_offset, &held.pull);
            // On another thread, a message may have come before `arrived` was made.
            let is_behind = self.lock().log.bounds(master, &pull.topic, pull.queue_id).1 > offset;
            if is_behind && self.lock().should_wake(&held, false) {
                break;
            }
            let is_check = timeout_at(check, arrived).await.is_err();
            if self.lock().should_wake(&held, is_check) {
                break;
            }
        }
        let HeldPull { node, mut pull, .. } = held;
        let mut world = self.lock();
        if !world.nodes[node].running {
            return Err(Refusal::system(format!("connect to {} failed", world.nodes[node].name)));
        }
        pull.sys_flag &= !(pull_flag::COMMIT | pull_flag::LONG_POLL);
        world.pull(node, request, pull)
    }
}
