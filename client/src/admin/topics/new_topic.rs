//! What a user asks of a topic, and the request that this makes for each broker.

use rktmq_protocol::header::CreateTopic;
use rktmq_protocol::route::perm;
use rktmq_protocol::topic_config::TopicConfig;
use rktmq_protocol::{InvalidInput, name};

const DEFAULT_QUEUES: u32 = 8;
const MAX_QUEUES: u32 = 1024;

/// The kind of messages that a 5.x topic takes. Only the proxy enforces it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum MessageType {
    /// Plain messages.
    Normal,
    /// Messages with an order key.
    Fifo,
    /// Messages with a delay level or a timer.
    Delay,
    /// Transactional messages.
    Transaction,
    /// Messages with a priority, from 5.4.
    Priority,
    /// Messages of all these kinds. Brokers need the setting `enableMixedMessageType`.
    Mixed,
}

impl MessageType {
    fn wire_name(self) -> &'static str {
        match self {
            Self::Normal => "NORMAL",
            Self::Fifo => "FIFO",
            Self::Delay => "DELAY",
            Self::Transaction => "TRANSACTION",
            Self::Priority => "PRIORITY",
            Self::Mixed => "MIXED",
        }
    }
}

/// What clients may do with a topic.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Permission {
    /// Producers write and consumers read.
    ReadWrite,
    /// Consumers read, and producers find no queue.
    ReadOnly,
    /// Producers write, and consumers are refused.
    WriteOnly,
    /// Clients can neither write nor read.
    Closed,
}

impl Permission {
    /// `read-write`, `read-only`, `write-only` or `closed`.
    pub fn name(self) -> &'static str {
        match self {
            Self::ReadWrite => "read-write",
            Self::ReadOnly => "read-only",
            Self::WriteOnly => "write-only",
            Self::Closed => "closed",
        }
    }

    /// The permission that a route's [`perm`] bits stand for.
    pub fn from_bits(bits: i32) -> Self {
        match (bits & perm::READ != 0, bits & perm::WRITE != 0) {
            (true, true) => Self::ReadWrite,
            (true, false) => Self::ReadOnly,
            (false, true) => Self::WriteOnly,
            (false, false) => Self::Closed,
        }
    }

    fn bits(self) -> i32 {
        match self {
            Self::ReadWrite => perm::READ | perm::WRITE,
            Self::ReadOnly => perm::READ,
            Self::WriteOnly => perm::WRITE,
            Self::Closed => 0,
        }
    }
}

/// A topic for [`Client::create_topic`](crate::Client::create_topic).
#[derive(Clone, Debug)]
#[must_use]
pub struct NewTopic {
    pub(super) name: String,
    pub(super) place: Place,
    pub(super) extend: bool,
    queues: Option<u32>,
    message_type: Option<MessageType>,
    permission: Option<Permission>,
}

#[derive(Clone, Debug)]
pub(super) enum Place {
    OnlyCluster,
    Cluster(String),
    Beside(String),
}

impl NewTopic {
    /// A topic to create on every master. If the name servers know several clusters, choose one
    /// with `cluster`.
    pub fn new(name: impl Into<String>) -> Self {
        Self {
            name: name.into(),
            place: Place::OnlyCluster,
            extend: false,
            queues: None,
            message_type: None,
            permission: None,
        }
    }

    /// The number of queues on each broker, up to 1,024. Default: 8, or what the topic has.
    pub fn queues(self, queues: u32) -> Self {
        Self { queues: Some(queues), ..self }
    }

    /// The 5.x message type. 4.x brokers ignore it.
    pub fn message_type(self, message_type: MessageType) -> Self {
        Self { message_type: Some(message_type), ..self }
    }

    /// Gives the topic the priorities from 0 to `count - 1`, with a queue for each on every broker. A
    /// group that pops gets the highest first. This needs 5.4 or later.
    pub fn priorities(self, count: u32) -> Self {
        self.queues(count).message_type(MessageType::Priority)
    }

    /// What clients may do with it. Default: read and write, or what the topic has.
    pub fn permission(self, permission: Permission) -> Self {
        Self { permission: Some(permission), ..self }
    }

    /// Puts the topic on every master of this cluster.
    pub fn cluster(self, cluster: impl Into<String>) -> Self {
        Self { place: Place::Cluster(cluster.into()), ..self }
    }

    /// Puts the topic on the masters that serve the existing topic `key_topic`.
    pub fn beside(self, key_topic: impl Into<String>) -> Self {
        Self { place: Place::Beside(key_topic.into()), ..self }
    }

    /// If only some of the chosen masters have the topic, puts it on the others too, with the same
    /// settings. This adds queues, so order keys move.
    pub fn extend(self) -> Self {
        Self { extend: true, ..self }
    }

    pub(super) fn has_priorities(&self) -> bool {
        self.message_type == Some(MessageType::Priority)
    }

    pub(super) fn check(&self) -> Result<(), InvalidInput> {
        if self.queues.is_some_and(|queues| !(1..=MAX_QUEUES).contains(&queues)) {
            return Err(InvalidInput::new("queues", format!("give 1 to {MAX_QUEUES}")));
        }
        Ok(())
    }

    /// `old` with the settings that were given.
    pub(super) fn applied_to(&self, old: &TopicConfig) -> TopicConfig {
        let mut new = old.clone();
        if let Some(queues) = self.queues {
            new.write_queues = queues;
            // Fewer would hide what the last queues still hold.
            new.read_queues = queues.max(old.read_queues);
        }
        if let Some(permission) = self.permission {
            new.perm = old.perm & !(perm::READ | perm::WRITE) | permission.bits();
        }
        if let Some(message_type) = self.message_type {
            let name = message_type.wire_name();
            new.attributes.insert(TopicConfig::MESSAGE_TYPE.into(), name.into());
        }
        new
    }

    /// The settings for a broker that lacks the topic. `models` are those of brokers that have it.
    pub(super) fn copied_from(&self, models: &[&TopicConfig]) -> Result<TopicConfig, InvalidInput> {
        let mut copies = models.iter().map(|model| self.applied_to(model));
        let first = copies.next();
        let mut new = first.unwrap_or_else(|| self.applied_to(&TopicConfig::new(DEFAULT_QUEUES)));
        for other in copies {
            let setting = if other.write_queues != new.write_queues {
                "number of queues"
            } else if other.perm != new.perm {
                "permission"
            } else if message_type(&other) != message_type(&new) {
                "message type"
            } else {
                continue;
            };
            let problem = format!("the brokers that have it differ in its {setting}; give one");
            return Err(InvalidInput::new("topic", problem));
        }
        // A new broker has no old queues that must stay readable.
        new.read_queues = new.write_queues;
        Ok(new)
    }

    /// The request that turns a broker's record `old` into `new`.
    pub(super) fn request(&self, old: Option<&TopicConfig>, new: &TopicConfig) -> CreateTopic {
        // Brokers keep the attributes that are not named, and refuse to set some a second time.
        let changes: Vec<String> = (new.attributes.iter())
            .filter(|&(name, value)| old.is_none_or(|old| old.attributes.get(name) != Some(value)))
            .map(|(name, value)| format!("+{name}={value}"))
            .collect();
        CreateTopic {
            topic: self.name.clone(),
            default_topic: name::AUTO_CREATE_TOPIC.into(),
            read_queues: new.read_queues,
            write_queues: new.write_queues,
            perm: new.perm,
            filter_type: new.filter_type.clone(),
            sys_flag: Some(new.sys_flag),
            order: new.order,
            attributes: (!changes.is_empty()).then(|| changes.join(",")),
        }
    }
}

impl From<&str> for NewTopic {
    fn from(name: &str) -> Self {
        Self::new(name)
    }
}

fn message_type(config: &TopicConfig) -> &str {
    let name = config.attributes.get(TopicConfig::MESSAGE_TYPE);
    name.map_or(MessageType::Normal.wire_name(), String::as_str)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn compacted() -> TopicConfig {
        let mut config = TopicConfig::new(4);
        (config.perm, config.order, config.sys_flag) = (7, true, 2);
        config.filter_type = "MULTI_TAG".into();
        config.attributes.insert(TopicConfig::CLEANUP_POLICY.into(), "COMPACTION".into());
        config
    }

    #[test]
    fn a_change_keeps_every_other_setting_and_names_no_old_attribute() {
        let (topic, old) = (NewTopic::new("t").permission(Permission::ReadOnly), compacted());
        let sent = topic.request(Some(&old), &topic.applied_to(&old));
        assert_eq!((sent.perm, sent.order, sent.sys_flag), (5, true, Some(2)));
        assert_eq!((&*sent.filter_type, sent.write_queues), ("MULTI_TAG", 4));
        assert_eq!(sent.attributes, None);
    }

    #[test]
    fn a_copy_has_all_attributes_and_only_the_queues_in_use() {
        let topic = NewTopic::new("t").queues(2).message_type(MessageType::Fifo);
        let sent = topic.request(None, &topic.copied_from(&[&compacted()]).unwrap());
        assert_eq!(sent.attributes.unwrap(), "+cleanup.policy=COMPACTION,+message.type=FIFO");
        assert_eq!((sent.read_queues, sent.write_queues), (2, 2));
    }

    #[test]
    fn brokers_that_differ_are_not_copied_until_the_setting_is_given() {
        let models = [&TopicConfig::new(4), &TopicConfig::new(6)];
        let error = NewTopic::new("t").copied_from(&models).unwrap_err();
        assert!(error.to_string().contains("number of queues"), "{error}");
        assert_eq!(NewTopic::new("t").queues(5).copied_from(&models), Ok(TopicConfig::new(5)));
    }
}
