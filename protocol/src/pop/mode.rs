//! How brokers tell Java's members whether to pull or to pop.

use serde::{Deserialize, Serialize};

use crate::consumer::TopicQueue;
use crate::json::json_bodies;
use crate::operator::PopQueue;
use crate::{Request, RequestCode};

/// Whether a broker tells a group's Java members to pull or to pop. rktmq's members do not ask.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "UPPERCASE")]
pub enum RequestMode {
    /// Each queue has one member.
    #[default]
    Pull,
    /// The members share the queues.
    Pop,
}

/// Sets the [`RequestMode`] on one broker, as `mqadmin setConsumeMode` does.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct SetRequestMode {
    /// The group.
    pub consumer_group: String,
    /// The topic.
    pub topic: String,
    /// The mode.
    pub mode: RequestMode,
}

impl Request for SetRequestMode {
    type Response = ();

    fn code(&self) -> RequestCode {
        RequestCode::SET_MESSAGE_REQUEST_MODE
    }

    fn rename(&mut self, rename: &dyn Fn(&mut String)) {
        rename(&mut self.consumer_group);
        rename(&mut self.topic);
    }
}

/// How a Java member without `clientRebalance` asks a broker for its queues.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct GetAssignments {
    /// The group.
    pub consumer_group: String,
    /// The topic.
    pub topic: String,
    /// The member.
    pub client_id: String,
}

/// The answer to a [`GetAssignments`].
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Assignments {
    /// One for each queue.
    #[serde(rename = "messageQueueAssignments")]
    pub queues: Vec<Assignment>,
}

/// A queue, and how a member is to read it.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Assignment {
    /// The queue.
    #[serde(rename = "messageQueue")]
    pub queue: PopQueue,
    /// The mode.
    pub mode: RequestMode,
}

impl From<TopicQueue> for PopQueue {
    fn from(TopicQueue { topic, broker_name, queue_id }: TopicQueue) -> Self {
        Self { topic, broker_name, queue_id: queue_id as i32 }
    }
}

json_bodies!(
    SetRequestMode = "request mode",
    GetAssignments = "question for assignments",
    Assignments = "assignments"
);
