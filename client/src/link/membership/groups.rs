//! The groups that a client is in, and which of them a broker's request is for.

use std::collections::BTreeMap;
use std::sync::Arc;

use rktmq_protocol::heartbeat::ConsumerData;
use rktmq_protocol::property::PGROUP;
use rktmq_protocol::{Frame, InvalidInput, RequestCode, StoredMessage};

use super::events::GroupEvent;

/// How the client takes part in a group. Names are wire names.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub enum Role {
    /// A plain producer. Several may share a group.
    Producer(String),
    /// A producer that answers its group's transaction checks.
    TransactionProducer(String),
    /// A consumer.
    Consumer(ConsumerData),
    /// The receiver of replies to this client's request messages.
    Replies,
}

pub(super) type Listener = Arc<dyn Fn(GroupEvent) + Send + Sync>;

/// Brokers keep producer groups and consumer groups apart, so one name can be both.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Group {
    Producer(String),
    Consumer(String),
    Replies,
}

impl Group {
    pub(super) fn of_role(role: &Role) -> Self {
        match role {
            Role::Producer(name) | Role::TransactionProducer(name) => Self::Producer(name.clone()),
            Role::Consumer(data) => Self::Consumer(data.group.clone()),
            Role::Replies => Self::Replies,
        }
    }

    /// The group that a broker's request is for.
    pub(super) fn of_request(request: &Frame) -> Option<Self> {
        match request.request_code() {
            RequestCode::PUSH_REPLY_MESSAGE_TO_CLIENT => Some(Self::Replies),
            RequestCode::CHECK_TRANSACTION_STATE => {
                let half = StoredMessage::decode_all(&request.body).ok()?.pop()?;
                Some(Self::Producer(half.properties().get(PGROUP)?.into()))
            }
            _ => {
                let name = request.fields.get("consumerGroup").or(request.fields.get("group"))?;
                Some(Self::Consumer(name.into()))
            }
        }
    }
}

struct Member {
    role: Role,
    listener: Listener,
    registrations: usize,
}

#[derive(Default)]
pub(super) struct Groups {
    members: BTreeMap<Group, Member>,
}

impl Groups {
    /// Tells whether the client is new to the group.
    pub(super) fn join(&mut self, role: Role, listener: Listener) -> Result<bool, InvalidInput> {
        let group = Group::of_role(&role);
        let Some(member) = self.members.get_mut(&group) else {
            self.members.insert(group, Member { role, listener, registrations: 1 });
            return Ok(true);
        };
        let problem = match (&member.role, role) {
            (Role::Producer(_), Role::Producer(_)) | (Role::Replies, _) => {
                member.registrations += 1;
                return Ok(false);
            }
            (Role::Consumer(data), _) => {
                format!("{} already has a consumer on this client", data.group)
            }
            (Role::TransactionProducer(name), Role::TransactionProducer(_)) => {
                format!(
                    "{name} already has a transactional producer on this client; clone that one"
                )
            }
            (Role::Producer(name) | Role::TransactionProducer(name), _) => format!(
                "{name} cannot have a plain and a transactional producer, since brokers ask any \
                 member about its transactions; give each its own group"
            ),
        };
        Err(InvalidInput::new("group", problem))
    }

    /// Tells whether that was the group's last registration.
    pub(super) fn leave(&mut self, group: &Group) -> bool {
        let Some(member) = self.members.get_mut(group) else { return false };
        member.registrations -= 1;
        member.registrations == 0 && self.members.remove(group).is_some()
    }

    pub(super) fn all(&self) -> impl Iterator<Item = &Group> {
        self.members.keys()
    }

    pub(super) fn role(&self, group: &Group) -> Option<&Role> {
        self.members.get(group).map(|member| &member.role)
    }

    pub(super) fn role_mut(&mut self, group: &Group) -> Option<&mut Role> {
        self.members.get_mut(group).map(|member| &mut member.role)
    }

    pub(super) fn listener(&self, group: &Group) -> Option<Listener> {
        self.members.get(group).map(|member| member.listener.clone())
    }
}
