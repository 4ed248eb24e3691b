//! The heartbeat, from which a broker learns the groups on a connection.

use std::collections::BTreeSet;

use serde::{Deserialize, Serialize};

use crate::json::json_bodies;
use crate::order::java_hash;
use crate::{Request, RequestCode};

/// A client's producer and consumer tables.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Heartbeat {
    /// Unique to the client; replies to its requests are routed by it.
    #[serde(rename = "clientID")]
    pub client_id: String,
    /// The producer groups.
    #[serde(rename = "producerDataSet")]
    pub producers: Vec<ProducerData>,
    /// The consumer groups.
    #[serde(rename = "consumerDataSet")]
    pub consumers: Vec<ConsumerData>,
}

json_bodies!(Heartbeat = "heartbeat");

impl Request for Heartbeat {
    type Response = ();

    fn code(&self) -> RequestCode {
        RequestCode::HEART_BEAT
    }

    fn rename(&mut self, rename: &dyn Fn(&mut String)) {
        for producer in &mut self.producers {
            rename(&mut producer.group);
        }
        for consumer in &mut self.consumers {
            rename(&mut consumer.group);
            for subscription in &mut consumer.subscriptions {
                rename(&mut subscription.topic);
            }
        }
    }
}

/// A producer group.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct ProducerData {
    /// Its name.
    #[serde(rename = "groupName")]
    pub group: String,
}

/// A consumer group and what it reads.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct ConsumerData {
    /// Its name.
    #[serde(rename = "groupName")]
    pub group: String,
    /// Who drives the reading.
    pub consume_type: ConsumeType,
    /// Whether members share the messages.
    pub message_model: MessageModel,
    /// Where a new group starts.
    pub consume_from_where: ConsumeFrom,
    /// One for each topic.
    #[serde(rename = "subscriptionDataSet")]
    pub subscriptions: Vec<Subscription>,
    /// Whether the group belongs to a unit deployment.
    pub unit_mode: bool,
}

/// Who drives a consumer's reading.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum ConsumeType {
    /// The application pulls.
    #[default]
    #[serde(rename = "CONSUME_ACTIVELY")]
    Pull,
    /// The client library pulls, and calls the application.
    #[serde(rename = "CONSUME_PASSIVELY")]
    Push,
    /// The broker hands out messages, from 5.x.
    #[serde(rename = "CONSUME_POP")]
    Pop,
}

/// Whether a group's members share the messages.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "UPPERCASE")]
pub enum MessageModel {
    /// One member gets each message.
    #[default]
    Clustering,
    /// Every member gets each message.
    Broadcasting,
}

/// Where a group without stored offsets starts.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum ConsumeFrom {
    /// At the end.
    #[default]
    #[serde(rename = "CONSUME_FROM_LAST_OFFSET")]
    // Java still accepts three old names, and treats them all as this one.
    #[serde(alias = "CONSUME_FROM_LAST_OFFSET_AND_FROM_MIN_WHEN_BOOT_FIRST")]
    #[serde(alias = "CONSUME_FROM_MIN_OFFSET", alias = "CONSUME_FROM_MAX_OFFSET")]
    LastOffset,
    /// At the beginning.
    #[serde(rename = "CONSUME_FROM_FIRST_OFFSET")]
    FirstOffset,
    /// At a time that the consumer chooses.
    #[serde(rename = "CONSUME_FROM_TIMESTAMP")]
    Timestamp,
}

/// The messages that a group wants from one topic.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Subscription {
    /// The topic.
    pub topic: String,
    /// The filter as the user wrote it.
    #[serde(rename = "subString")]
    pub expression: String,
    /// `TAG` or `SQL92`.
    pub expression_type: String,
    /// The tags in the filter.
    #[serde(rename = "tagsSet")]
    pub tags: BTreeSet<String>,
    /// Their hashes, which is what a broker filters by.
    #[serde(rename = "codeSet")]
    pub tag_hashes: BTreeSet<i32>,
    /// A broker keeps the subscription with the highest version; by custom, epoch milliseconds.
    #[serde(rename = "subVersion")]
    pub version: i64,
    /// Whether a filter server runs a class; long out of use.
    pub class_filter_mode: bool,
}

impl Subscription {
    /// Filters by tags: `paid || shipped`, or `*` or nothing for all.
    pub fn tags(topic: &str, expression: &str, version: i64) -> Self {
        let expression = if expression.is_empty() { "*" } else { expression };
        // Java trims no wide spaces, and the hashes must be those of its tags.
        let listed = expression.split("||").map(str::trim_ascii).filter(|tag| !tag.is_empty());
        let tags: BTreeSet<String> = listed.filter(|_| expression != "*").map(Into::into).collect();
        Self {
            expression_type: "TAG".into(),
            tag_hashes: tags.iter().map(|tag| java_hash(tag)).collect(),
            tags,
            ..Self::sql(topic, expression, version)
        }
    }

    /// Filters by an SQL92 condition on properties.
    pub fn sql(topic: &str, expression: &str, version: i64) -> Self {
        let (topic, expression) = (topic.into(), expression.into());
        Self { topic, expression, expression_type: "SQL92".into(), version, ..Self::default() }
    }
}
