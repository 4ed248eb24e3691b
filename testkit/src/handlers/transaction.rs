//! The end of a transaction, and checks for those that have none.

use rktmq_protocol::header::{CheckTransaction, EndTransaction};
use rktmq_protocol::property::{PGROUP, TRANSACTION_CHECK_TIMES};
use rktmq_protocol::{Frame, Payload, ResponseCode, StoredMessage, sys_flag};

use super::send::{HALF_TOPIC, set, unpark};
use super::step::{Handled, Step, success};
use crate::state::{Refusal, Role, World};

pub(crate) const DISCARD_TOPIC: &str = "TRANS_CHECK_MAX_TIME_TOPIC";

impl World {
    /// Never asks whether the transaction has ended before: each commit delivers a copy.
    pub(crate) fn end_transaction(
        &mut self,
        node: usize,
        request: &Frame,
        end: EndTransaction,
    ) -> Handled {
        if self.nodes[node].role == Role::Slave {
            return Err(Refusal::new(ResponseCode::SLAVE_NOT_AVAILABLE, ""));
        } else if !matches!(end.decision, sys_flag::COMMIT | sys_flag::ROLLBACK) {
            return Ok(Step::Silence);
        }
        let half = self.log.get(node, end.commit_log_offset);
        let half =
            half.ok_or_else(|| Refusal::system("Find prepared transaction message failed"))?;
        let age_ms = self.now_ms().saturating_sub(half.born_timestamp);
        let is_late = immunity_ms(half).is_some_and(|immunity| age_ms > immunity.max(6000));
        if self.nodes[node].is_5x() && !end.from_check && is_late {
            return Err(Refusal::new(ResponseCode::ILLEGAL_OPERATION, ""));
        } else if half.properties().get(PGROUP) != Some(&end.producer_group) {
            return Err(Refusal::system("The producer group wrong"));
        } else if half.queue_offset != end.queue_offset {
            return Err(Refusal::system("The transaction state table offset wrong"));
        }
        self.undecided.remove(&end.commit_log_offset);
        if end.decision == sys_flag::COMMIT {
            let mut message = unpark(half);
            message.sys_flag |= sys_flag::COMMIT;
            message.prepared_offset = end.commit_log_offset;
            self.store(node, &mut message);
        }
        success(request, &())
    }

    /// Returns how many checks were sent. A check counts even if there is nobody to ask.
    pub(crate) fn check_transactions(&mut self, min_age_ms: i64) -> usize {
        let mut sent = 0;
        for offset in self.undecided.clone() {
            let Some(record) = self.log.since(offset).next() else { continue };
            let (master, mut half) = (record.master, record.message.clone());
            let is_young = min_age_ms > 0
                && (0..immunity_ms(&half).unwrap_or(min_age_ms))
                    .contains(&self.now_ms().saturating_sub(half.born_timestamp));
            let node = &self.nodes[master];
            if is_young || node.frozen || !node.running || !self.undecided.remove(&offset) {
                continue;
            }
            let checks = half.properties().get(TRANSACTION_CHECK_TIMES);
            let checks: u32 = checks.and_then(|count| count.parse().ok()).unwrap_or(0);
            if checks >= self.settings.max_checks {
                let mut discarded = half;
                discarded.topic = DISCARD_TOPIC.into();
                self.store(master, &mut discarded);
                continue;
            }
            // A broker's rewrite of the half message leaves out its flag.
            half.flag = 0;
            // From here on, an end with the old offsets does not stop the checks.
            set(&mut half, TRANSACTION_CHECK_TIMES, &(checks + 1).to_string());
            self.store(master, &mut half);
            self.undecided.insert(half.commit_log_offset);
            sent += usize::from(self.ask(master, &half, checks as usize).is_some());
        }
        sent
    }

    /// Asks one of the connections whose heartbeats named the group, each in turn.
    fn ask(&mut self, master: usize, half: &StoredMessage, turn: usize) -> Option<()> {
        let group = half.properties().get(PGROUP)?;
        let nodes = std::iter::once(master).chain(self.with_role(Role::Proxy));
        let members: Vec<(usize, u64)> = nodes
            .flat_map(|node| self.nodes[node].links.iter().map(move |link| (node, link)))
            .filter(|(_, (_, link))| link.producers.contains(group))
            .map(|(node, (&link, _))| (node, link))
            .collect();
        let (node, link) = members[turn.checked_rem(members.len())?];
        let (is_direct, is_5x) = (node == master, self.nodes[master].is_5x());
        let message = unpark(half);
        let check = CheckTransaction {
            queue_offset: half.queue_offset,
            commit_log_offset: half.commit_log_offset,
            message_id: Some(half.id().into()),
            transaction_id: Some(half.id().into()),
            offset_id: is_direct.then(|| half.offset_id().to_string()),
            topic: is_5x.then(|| if is_direct { HALF_TOPIC } else { &message.topic }.into()),
            broker_name: (is_5x && is_direct).then(|| self.nodes[master].name.clone()),
        };
        let mut frame = Frame { opaque: self.next_number() as i32, ..Frame::request(&check) };
        vec![message].write(&mut frame);
        if is_direct {
            frame = frame.oneway();
        } else {
            self.relay(group, master, check);
        }
        self.nodes[node].write(link, frame);
        Some(())
    }
}

fn immunity_ms(half: &StoredMessage) -> Option<i64> {
    let seconds = half.properties().get("CHECK_IMMUNITY_TIME_IN_SECONDS")?;
    Some(seconds.parse::<i64>().ok()?.saturating_mul(1000))
}
