//! What a consumer is asked to do. It answers with an [`Outcome`].

use std::fmt;
use std::str::FromStr;
use std::time::Duration;

use anyhow::{Error, Result, bail};
use clap::ValueEnum;

use crate::Outcome;

/// The order keys of [`ReadMode::DrainByKey`].
pub const ORDER_KEYS: u64 = 1000;
/// How long the handler of [`ReadMode::DrainByKey`] waits.
pub const HANDLER_WAIT: Duration = Duration::from_millis(5);
/// A backlog is read to its end, so that nothing that a client has fetched goes uncounted.
pub const NO_TIME_LIMIT: u64 = 200_000;
/// The line that has a client close its consumer. It answers with the same line.
pub const CLOSE: &str = "close";

/// A way to consume.
#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
pub enum ReadMode {
    /// A backlog in 16 queues
    Drain,
    /// A backlog in one queue, with 1 ms added to each round trip
    DrainOneQueue,
    /// A backlog of 1,000 keys in order, with a handler that waits 5 ms
    DrainByKey,
    /// 5,000 messages a second, as they are sent
    Tail,
    /// As drain, by pop
    Pop,
    /// As pop, with 30 ms added to each round trip
    PopFar,
    /// As drain-by-key, by pop
    PopByKey,
    /// 50 messages a second, as they are sent, by pop
    PopLone,
}

impl ReadMode {
    /// Whether the consumer pops.
    pub fn pops(self) -> bool {
        matches!(self, Self::Pop | Self::PopFar | Self::PopByKey | Self::PopLone)
    }

    /// Whether it keeps each key's order.
    pub fn is_by_key(self) -> bool {
        matches!(self, Self::DrainByKey | Self::PopByKey)
    }

    /// Whether it reads messages as they are sent, and measures their latency.
    pub fn is_live(self) -> bool {
        matches!(self, Self::Tail | Self::PopLone)
    }
}

impl fmt::Display for ReadMode {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.to_possible_value().ok_or(fmt::Error)?.get_name())
    }
}

/// One stretch of consuming. It is timed from its first message, and ends at either limit.
///
/// A client starts a consumer at the topic's beginning, unless one is open from the job before.
/// Only `tail` and `pop-lone` have latencies: their bodies begin with their send time, as epoch nanoseconds in eight
/// big-endian bytes. The other modes count every message under a latency of 0.
#[derive(Clone, Debug, PartialEq)]
pub struct ReadJob {
    /// How to consume.
    pub mode: ReadMode,
    /// The cluster. One warm process serves several.
    pub name_server: String,
    /// The topic.
    pub topic: String,
    /// A group that has not read the topic.
    pub group: String,
    /// The most messages to handle.
    pub messages: u64,
    /// The most milliseconds to handle them for.
    pub millis: u64,
    /// Whether to write RocketMQ's message trace.
    pub traces: bool,
    /// How many topics there are, named as for a [`Job`](crate::Job). Only rktmq takes more than one.
    pub topics: usize,
    /// How many members read them. Only rktmq starts more than one.
    pub members: usize,
}

impl ReadJob {
    /// One member reads all of a backlog in one topic. The group is still to be named.
    pub fn new(mode: ReadMode, name_server: &str, topic: &str, messages: u64) -> Self {
        Self {
            mode,
            name_server: name_server.into(),
            topic: topic.into(),
            group: String::new(),
            messages,
            millis: NO_TIME_LIMIT,
            traces: false,
            topics: 1,
            members: 1,
        }
    }
}

impl fmt::Display for ReadJob {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { mode, name_server, topic, group, messages, millis, traces, topics, members } =
            self;
        write!(f, "{mode} {name_server} {topic} {group} {messages} {millis} ")?;
        write!(f, "{traces} {topics} {members}")
    }
}

impl FromStr for ReadJob {
    type Err = Error;

    fn from_str(line: &str) -> Result<Self> {
        let words: Vec<&str> = line.split(' ').collect();
        let [mode, name_server, topic, group, messages, millis, traces, topics, members] =
            words[..]
        else {
            bail!("a consumer's job has nine words: {line:?}");
        };
        Ok(Self {
            mode: ReadMode::from_str(mode, false).map_err(Error::msg)?,
            name_server: name_server.into(),
            topic: topic.into(),
            group: group.into(),
            messages: messages.parse()?,
            millis: millis.parse()?,
            traces: traces.parse()?,
            topics: topics.parse()?,
            members: members.parse()?,
        })
    }
}

/// The outcome of a mode without latencies.
pub fn counted(messages: u64, elapsed: Duration) -> Outcome {
    let nanos = elapsed.as_nanos() as u64;
    Outcome { nanos, latencies: [(0, messages)].into(), ..Outcome::default() }
}
