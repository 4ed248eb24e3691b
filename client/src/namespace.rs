//! Namespaces. They are put on as a frame leaves and taken off as a message comes in, so no
//! other code knows of them.

use std::borrow::Cow;
use std::collections::BTreeSet;
use std::sync::Mutex;

use rktmq_protocol::heartbeat::Heartbeat;
use rktmq_protocol::name::{self, DLQ_PREFIX, REPLY_TOPIC_SUFFIX, RETRY_PREFIX};
use rktmq_protocol::property::{INSTANCE_ID, PGROUP};
use rktmq_protocol::{Frame, Payload, Properties, RequestCode, StoredMessage};

use crate::lock;
use crate::read::READER_GROUP;

#[derive(Debug, Default)]
pub(crate) struct Namespace {
    /// Goes before topics and groups; empty for none.
    pub(crate) v1: String,
    /// Travels beside them; empty for none.
    pub(crate) v2: String,
    /// The clusters seen in routes. A user's own topic may end as their reply topics do.
    pub(crate) clusters: Mutex<BTreeSet<String>>,
}

impl Namespace {
    pub(crate) fn apply(&self, frame: &mut Frame) {
        if !self.v2.is_empty() {
            frame.fields.set("nsd", "true");
            frame.fields.set("ns", &self.v2);
        }
        if self.v1.is_empty() {
            return;
        }
        let (names, properties): (&[&str], Option<&str>) = match frame.request_code() {
            RequestCode::HEART_BEAT => return self.apply_to_heartbeat(frame),
            RequestCode::SEND_MESSAGE_V2
            | RequestCode::SEND_BATCH_MESSAGE
            | RequestCode::SEND_REPLY_MESSAGE_V2 => (&["a", "b"], Some("i")),
            RequestCode::SEND_MESSAGE | RequestCode::SEND_REPLY_MESSAGE => {
                (&["producerGroup", "topic"], Some("properties"))
            }
            _ => (&["producerGroup", "consumerGroup", "topic"], None),
        };
        for field in names {
            if let Some(name) = frame.fields.get(field).map(|name| self.wrap(name).into_owned()) {
                frame.fields.set(field, &name);
            }
        }
        if let Some(field) = properties {
            let properties = Properties::new(frame.fields.get(field).unwrap_or_default());
            let group = properties.get(PGROUP).map(|group| self.wrap(group)).unwrap_or_default();
            let properties =
                Properties::new(&properties.with(PGROUP, &group)).with(INSTANCE_ID, &self.v1);
            frame.fields.set(field, &properties);
        }
    }

    fn apply_to_heartbeat(&self, frame: &mut Frame) {
        let Ok(mut heartbeat) = frame.parse::<Heartbeat>() else { return };
        let wrap = |name: &mut String| *name = self.wrap(name).into_owned();
        heartbeat.producers.iter_mut().for_each(|producer| wrap(&mut producer.group));
        for consumer in &mut heartbeat.consumers {
            wrap(&mut consumer.group);
            consumer.subscriptions.iter_mut().for_each(|wanted| wrap(&mut wanted.topic));
        }
        heartbeat.write(frame);
    }

    pub(crate) fn is_system_topic(&self, topic: &str) -> bool {
        let cluster = topic.strip_suffix(REPLY_TOPIC_SUFFIX);
        name::is_system_topic(topic)
            || cluster.is_some_and(|name| lock(&self.clusters).contains(name))
    }

    /// A topic or group as servers know it.
    pub(crate) fn wrap<'a>(&self, name: &'a str) -> Cow<'a, str> {
        let is_shared =
            self.is_system_topic(name) || name.starts_with("CID_RMQ_SYS_") || name == READER_GROUP;
        if is_shared || self.unwrap(name).is_some() {
            return name.into();
        }
        let (prefix, rest) = split_prefix(name);
        format!("{prefix}{}%{rest}", self.v1).into()
    }

    /// A topic or group as the user knows it, if it is in this namespace.
    pub(crate) fn unwrap(&self, name: &str) -> Option<String> {
        if self.v1.is_empty() {
            return Some(name.into());
        }
        let (prefix, rest) = split_prefix(name);
        Some(format!("{prefix}{}", rest.strip_prefix(&self.v1)?.strip_prefix('%')?))
    }

    pub(crate) fn strip(&self, message: &mut StoredMessage) {
        if self.v1.is_empty() {
            return;
        }
        if let Some(topic) = self.unwrap(&message.topic) {
            message.topic = topic.into();
        }
        let mut properties = message.wire_properties.to_string();
        self.strip_properties(&mut properties);
        message.wire_properties = properties.into();
    }

    pub(crate) fn strip_properties(&self, wire: &mut String) {
        if self.v1.is_empty() {
            return;
        }
        for name in [PGROUP, "REAL_TOPIC", "RETRY_TOPIC"] {
            if let Some(bare) = Properties::new(wire).get(name).and_then(|name| self.unwrap(name)) {
                *wire = Properties::new(wire).with(name, &bare);
            }
        }
        *wire = Properties::new(wire).with(INSTANCE_ID, "");
    }
}

fn split_prefix(name: &str) -> (&str, &str) {
    let prefix = [RETRY_PREFIX, DLQ_PREFIX].into_iter().find(|prefix| name.starts_with(prefix));
    name.split_at(prefix.map_or(0, str::len))
}
