//! Java's push consumer as a member of a group.

use anyhow::{Context, Result};
use serde::{Deserialize, Serialize};
use serde_json::json;

use super::program::Program;
use super::{Java, Received};

/// How a Java member reads. It starts a new group at the first message.
#[derive(Clone, Debug, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Joining {
    /// The group.
    pub group: String,
    /// The topic.
    pub topic: String,
    /// The tag filter.
    pub tags: String,
    /// Whether it uses the orderly listener, and so the brokers' locks.
    pub ordered: bool,
    /// Whether it divides queues by circle, in place of by average.
    pub circle: bool,
    /// Whether it is a lite pull consumer, which only holds its queues until it is dropped.
    pub lite: bool,
    /// Whether it asks the brokers how to read, and so pops if they are set to say that.
    pub pop: bool,
    /// It fails the messages with this tag. Each retry comes after a second.
    pub fail_tag: Option<String>,
    /// It stops failing a message that has been retried this often.
    pub failures: i32,
}

impl Joining {
    /// A concurrent member that reads the whole topic and fails nothing.
    pub fn new(group: &str, topic: &str) -> Self {
        Self {
            group: group.into(),
            topic: topic.into(),
            tags: "*".into(),
            ordered: false,
            circle: false,
            lite: false,
            pop: false,
            fail_tag: None,
            failures: 1,
        }
    }
}

/// One call of a Java member's listener.
#[derive(Clone, Debug, Deserialize)]
pub struct Handled {
    /// The message.
    pub message: Received,
    /// How often it had failed before.
    pub retries: u32,
    /// Whether the listener failed it.
    pub failed: bool,
}

/// A Java push consumer in a JVM of its own. Dropping it kills the JVM.
#[derive(Debug)]
#[must_use = "dropping it ends the consumer"]
pub struct Member {
    java: Java,
    program: Program,
    id: String,
    handled: Vec<Handled>,
}

impl Member {
    pub(super) fn join(java: &Java, joining: &Joining) -> Result<Self> {
        let mut call = serde_json::to_value(joining)?;
        call["op"] = json!("join");
        let mut program = java.program()?;
        let id =
            program.call(&java.with_settings(call))?.pop().context("Java gave no client id")?;
        Ok(Self { java: java.clone(), program, id, handled: Vec::new() })
    }

    /// Its client id.
    pub fn id(&self) -> &str {
        &self.id
    }

    /// The topic, broker and number of each queue that it reads now, retry queues included.
    pub fn queues(&mut self) -> Result<Vec<(String, String, u32)>> {
        self.program.call(&self.java.with_settings(json!({ "op": "queues" })))
    }

    /// Every call of its listener so far.
    pub fn handled(&mut self) -> Result<&[Handled]> {
        let call = self.java.with_settings(json!({ "op": "handled" }));
        self.handled.extend(self.program.call(&call)?);
        Ok(&self.handled)
    }

    /// Shuts it down, which commits its offsets, and returns every call of its listener.
    pub fn leave(mut self) -> Result<Vec<Handled>> {
        self.handled.extend(self.java.call_on(self.program, json!({ "op": "leave" }))?);
        Ok(self.handled)
    }
}
