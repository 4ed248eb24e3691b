//! What happens to a simulated group.

use fastrand::Rng;
use rktmq_testkit::{Broker, Fault, Frame, RequestCode};

use super::Simulation;
use super::audit::Entry;
use crate::rig::*;

#[derive(Clone, Copy, Debug)]
pub(super) enum Disturbance {
    Join,
    Close,
    Canary,
    EmptyNameServer,
    Crash,
    Reset,
    Seek,
    Disconnect,
    Restart,
    Freeze,
    NewTopic,
}

impl Disturbance {
    /// A planned run has the first four.
    pub(super) const ALL: [Self; 11] = [
        Self::Join,
        Self::Close,
        Self::Canary,
        Self::EmptyNameServer,
        Self::Crash,
        Self::Reset,
        Self::Seek,
        Self::Disconnect,
        Self::Restart,
        Self::Freeze,
        Self::NewTopic,
    ];
}

impl Simulation {
    pub(super) async fn disturb(&mut self) {
        let choices = &Disturbance::ALL[..if self.is_planned { 4 } else { Disturbance::ALL.len() }];
        let chosen = self.random.choice(Vec::from_iter(self.members.keys().copied()));
        let disturbance = match self.random.u32(..4) {
            _ if chosen.is_none() => Disturbance::Join,
            0 => choices[self.random.usize(..2)],
            _ => choices[self.random.usize(..choices.len())],
        };
        self.journal.log(format_args!("{disturbance:?}, with member {chosen:?}"));
        if self.cause(disturbance, chosen.unwrap_or(0)).await {
            self.journal.note(&format!("{disturbance:?}"));
        }
    }

    /// Returns whether it has happened. A fault may hit a join or a seek.
    async fn cause(&mut self, disturbance: Disturbance, member: u32) -> bool {
        match disturbance {
            Disturbance::Join => return self.members.len() < 4 && self.join(false).await.is_ok(),
            Disturbance::Canary => return self.members.len() < 4 && self.join(true).await.is_ok(),
            // While name servers are empty, nobody could take its place.
            Disturbance::Close if self.members.len() == 1 && self.is_planned => return false,
            Disturbance::Close => self.close(member),
            Disturbance::EmptyNameServer => self.empty_name_server().await,
            Disturbance::Crash => {
                self.members.remove(&member).unwrap().member.cut_off();
                self.journal.write(Entry::Abandons { member });
            }
            Disturbance::Reset => {
                let queue = &self.rig.queues[self.random.usize(..self.rig.queues.len())];
                let offset = self.random.i64(0..=queue.bounds().1);
                self.journal.write(Entry::Reset((queue.name().clone(), offset)));
                self.rig.group.reset_queue(queue.name(), offset);
            }
            Disturbance::Seek => return !self.pops && self.seek(member).await,
            Disturbance::Disconnect => self.any_broker().disconnect(),
            Disturbance::Restart => {
                let broker = self.any_broker();
                broker.stop();
                self.pass_up_to(8000).await;
                self.journal.write(Entry::LocksForgotten { broker: broker.name() });
                broker.restart().unwrap();
            }
            Disturbance::Freeze => {
                let broker = self.any_broker();
                broker.freeze();
                self.pass(35_000).await;
                broker.thaw();
            }
            Disturbance::NewTopic => self.make_topic_again().await,
        }
        true
    }

    fn any_broker(&mut self) -> Broker {
        self.rig.cluster.broker(self.random.usize(..2))
    }

    /// One broker may register well before the other.
    async fn empty_name_server(&mut self) {
        self.rig.cluster.name_servers()[0].restart().unwrap();
        self.pass_up_to(5000).await;
        if self.random.bool() {
            self.any_broker().register();
        }
    }

    async fn seek(&mut self, member: u32) -> bool {
        let member = &self.members[&member].member;
        let Some(queue) = self.random.choice(member.queues().await) else { return false };
        let log = self.rig.queues.iter().find(|log| *log.name() == queue).unwrap();
        let offset = self.random.i64(0..=log.bounds().1);
        self.journal.write(Entry::Reset((queue.clone(), offset)));
        member.seek(&queue, offset).await.is_ok()
    }

    /// Only a member that has read a queue can tell its old log from the new one. So every queue has
    /// an owner beforehand, and no member crashes until all have had time to notice.
    async fn make_topic_again(&mut self) {
        self.pass(100_000).await;
        self.journal.write(Entry::TopicDeleted);
        for broker in self.rig.cluster.brokers() {
            broker.delete_topic(TOPIC);
        }
        if self.random.bool() {
            self.pass_up_to(60_000).await;
        }
        self.rig.cluster.create_topic(TOPIC, self.rig.queues.len() as u32 / 2);
        self.send_some();
        self.send_some();
        self.pass(90_000).await;
        self.journal.write(Entry::NewTopicIsKnown);
    }

    pub(super) async fn roll_back_canaries(&mut self) {
        let canaries = self.members.iter().filter(|(_, running)| running.is_canary);
        for number in Vec::from_iter(canaries.map(|(number, _)| *number)) {
            self.close(number);
        }
        // A close takes at most its drain and some seconds more.
        for _ in 0..600 {
            if self.rig.group.members().len() <= self.members.len() {
                break;
            }
            self.pass(100).await;
        }
    }
}

pub(super) fn choose_fault(random: &mut Rng, request: &Frame, is_planned: bool) -> Option<Fault> {
    let is_pull = request.request_code() == RequestCode::PULL_MESSAGE;
    let is_pop = request.request_code() == RequestCode::POP_MESSAGE;
    let is_send_back = request.request_code() == RequestCode::CONSUMER_SEND_MSG_BACK;
    match random.u32(..100) {
        0..15 if is_pull => Some(Fault::short(random.usize(1..3))),
        15..20 if is_pull || is_pop || is_send_back => Some(Fault::busy()),
        20..25 => Some(Fault::delay(ms(random.u64(..800)))),
        25..30 => Some(Fault::reorder(ms(random.u64(..800)))),
        30..60 if is_send_back => Some(Fault::reorder(ms(random.u64(..2000)))),
        _ if is_planned => None,
        60 => Some(Fault::hang()),
        61 => Some(Fault::hang().after_storing()),
        62 => Some(Fault::disconnect().after_storing()),
        63 => Some(Fault::reorder(secs(5))),
        64 => Some(Fault::busy()),
        _ => None,
    }
}
