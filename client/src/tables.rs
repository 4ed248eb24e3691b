//! The producer and consumer tables: what a heartbeat says.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use rktmq_protocol::InvalidInput;
use rktmq_protocol::heartbeat::{ConsumerData, Heartbeat, ProducerData};

use crate::{Address, Check};

pub(crate) type Checker = Arc<dyn Fn(Check) + Send + Sync>;

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Group {
    Producer(String),
    Consumer(String),
}

pub(crate) enum Role {
    Producer,
    TransactionProducer(Checker),
    Consumer(ConsumerData),
}

struct Member {
    role: Role,
    /// Plain producers may share a group.
    registrations: usize,
    /// Whose brokers must know the group even if nothing is sent.
    topics: Vec<String>,
}

#[derive(Default)]
pub(crate) struct Tables {
    members: BTreeMap<Group, Member>,
    /// The brokers that failed their last regular heartbeat.
    pub(crate) unanswering: BTreeSet<Address>,
    /// Rises when brokers need a heartbeat at once.
    pub(crate) revision: u64,
    /// Rises when brokers may have lost the way to send this client replies.
    pub(crate) reply_doubts: u64,
    /// Whether the client has ever waited for a reply.
    pub(crate) wants_replies: bool,
    /// The way for replies was lost before that, and is restored only if it is needed.
    pub(crate) lost_replies: bool,
}

impl Tables {
    pub(crate) fn join(&mut self, group: &Group, role: Role) -> Result<(), InvalidInput> {
        let Some(member) = self.members.get_mut(group) else {
            self.members
                .insert(group.clone(), Member { role, registrations: 1, topics: Vec::new() });
            self.revision += 1;
            return Ok(());
        };
        let (Group::Producer(name) | Group::Consumer(name)) = group;
        let problem = match (&member.role, role) {
            (Role::Producer, Role::Producer) => {
                member.registrations += 1;
                return Ok(());
            }
            (Role::Consumer(_), _) => "already has a consumer on this client",
            (Role::TransactionProducer(_), Role::TransactionProducer(_)) => {
                "already has a transactional producer on this client; clone that one"
            }
            _ => {
                "cannot have a plain and a transactional producer, since brokers ask any member \
                 about its transactions; give each its own group"
            }
        };
        Err(InvalidInput::new("group", format_args!("{name} {problem}")))
    }

    /// Tells whether that was the group's last registration.
    pub(crate) fn leave(&mut self, group: &Group) -> bool {
        let Some(member) = self.members.get_mut(group) else { return false };
        member.registrations -= 1;
        member.registrations == 0 && self.members.remove(group).is_some()
    }

    pub(crate) fn clear(&mut self) -> Vec<Group> {
        std::mem::take(&mut self.members).into_keys().collect()
    }

    pub(crate) fn set_consumer(&mut self, group: &Group, change: impl FnOnce(&mut ConsumerData)) {
        if let Some(Member { role: Role::Consumer(data), .. }) = self.members.get_mut(group) {
            change(data);
            self.revision += 1;
        }
    }

    pub(crate) fn pin(&mut self, group: &Group, topic: &str) {
        let member = self.members.get_mut(group);
        if let Some(member) = member.filter(|member| member.topics.iter().all(|t| t != topic)) {
            member.topics.push(topic.into());
        }
    }

    /// The topics whose routes are kept whether or not they are used.
    pub(crate) fn pinned_topics(&self) -> Vec<String> {
        let subscribed = self.consumers().flat_map(|data| &data.subscriptions).map(|s| &s.topic);
        self.members.values().flat_map(|member| &member.topics).chain(subscribed).cloned().collect()
    }

    pub(crate) fn checker(&self, group: &str) -> Option<Checker> {
        match &self.members.get(&Group::Producer(group.into()))?.role {
            Role::TransactionProducer(checker) => Some(checker.clone()),
            _ => None,
        }
    }

    /// A group that loses nothing by leaving for a moment.
    pub(crate) fn plain_producer(&self) -> Option<Group> {
        let mut members = self.members.iter();
        members
            .find(|(_, member)| matches!(member.role, Role::Producer))
            .map(|found| found.0.clone())
    }

    /// Producers concern masters only; consumers may read from any broker.
    pub(crate) fn concerns(&self, is_master: bool) -> bool {
        (is_master && !self.members.is_empty()) || self.consumers().next().is_some()
    }

    pub(crate) fn heartbeat(&self, client_id: &str) -> Heartbeat {
        let producers = self.members.keys().filter_map(|group| match group {
            Group::Producer(name) => Some(ProducerData { group: name.clone() }),
            Group::Consumer(_) => None,
        });
        Heartbeat {
            client_id: client_id.into(),
            producers: producers.collect(),
            consumers: self.consumers().cloned().collect(),
        }
    }

    fn consumers(&self) -> impl Iterator<Item = &ConsumerData> {
        self.members.values().filter_map(|member| match &member.role {
            Role::Consumer(data) => Some(data),
            _ => None,
        })
    }
}
