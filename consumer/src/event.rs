//! What a consumer reports besides messages.

use std::collections::hash_map::{Entry, HashMap};
use std::fmt;
use std::ops::Range;
use std::sync::Mutex;
use std::time::Duration;

use rktmq_client::Error;
use rktmq_protocol::consumer::TopicQueue;
use tokio::time::Instant;

use crate::{lock, shielded};

/// An error that lasts is reported again after this time.
const REPEAT_AFTER: Duration = Duration::from_secs(30);

/// Something that happened to a consumer. Each is logged through `tracing`, and passed to the
/// function that you gave to [`on_event`](crate::ConsumerBuilder::on_event).
#[derive(Clone, Debug)]
#[non_exhaustive]
pub enum Event {
    /// This member has begun to read a queue.
    #[non_exhaustive]
    Assigned {
        /// The queue.
        queue: TopicQueue,
        /// The first offset that it asks for, which is 0 if the group has never read the queue.
        offset: i64,
    },
    /// This member has given a queue up, because of a rebalance or because it is closing.
    #[non_exhaustive]
    Revoked {
        /// The queue.
        queue: TopicQueue,
        /// The first offset that it did not finish.
        offset: i64,
    },
    /// This member could not keep a queue's lock, so another member may be reading the queue
    /// already. Acks since the last commit no longer count. With pop, some of the queue's messages
    /// could not be kept hidden, and will be delivered again.
    #[non_exhaustive]
    Lost {
        /// The queue.
        queue: TopicQueue,
    },
    /// A queue is assigned to this member, but another member has held its lock for some seconds.
    /// The lock of a member that crashed lasts for 15 to 60 s.
    #[non_exhaustive]
    WaitingForLock {
        /// The queue.
        queue: TopicQueue,
    },
    /// An ordered queue now belongs to another member, but a message from `recv` is still unsettled
    /// after the [`drain_timeout`](crate::ConsumerBuilder::drain_timeout). This member goes on
    /// reading the queue until that message is settled.
    #[non_exhaustive]
    HandOverPutOff {
        /// The queue.
        queue: TopicQueue,
    },
    /// The broker deleted messages before the group had read them.
    #[non_exhaustive]
    Expired {
        /// The queue.
        queue: TopicQueue,
        /// The offsets of the messages that are gone.
        offsets: Range<i64>,
    },
    /// Reading goes on from another offset. Settling an earlier message no longer has any effect.
    #[non_exhaustive]
    Reset {
        /// The queue.
        queue: TopicQueue,
        /// The new offset.
        offset: i64,
        /// Why the offset moved.
        cause: ResetCause,
    },
    /// A message was not settled within the [`ack_timeout`](crate::ConsumerBuilder::ack_timeout),
    /// and counts as failed.
    #[non_exhaustive]
    Overdue {
        /// The queue.
        queue: TopicQueue,
        /// The message's offset.
        offset: i64,
    },
    /// A queue's share of the memory is full and its oldest message has long been unfinished, so
    /// its later messages are not being pulled.
    #[non_exhaustive]
    Full {
        /// The queue.
        queue: TopicQueue,
        /// The offset of that message.
        offset: i64,
    },
    /// A record cannot be delivered, and is being stored as a dead letter.
    #[non_exhaustive]
    Damaged {
        /// The queue.
        queue: TopicQueue,
        /// The record's offset.
        offset: i64,
        /// What is wrong with it.
        error: Error,
    },
    /// A broker has stored a message among the group's dead letters.
    #[non_exhaustive]
    DeadLettered {
        /// The queue that the message came from.
        queue: TopicQueue,
        /// Its offset there.
        offset: i64,
        /// Its id.
        id: String,
        /// Its order key, or else its first key.
        key: Option<String>,
        /// Why it was given up.
        reason: String,
    },
    /// Something failed, and the consumer keeps trying. An error that persists is reported again
    /// every 30 s.
    #[non_exhaustive]
    Error {
        /// What failed.
        error: Error,
    },
}

/// Why reading goes on from another offset.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum ResetCause {
    /// The application called [`seek`](crate::Consumer::seek).
    Seek,
    /// An operator reset the group's offsets.
    Operator,
    /// The queue no longer holds what was read: the broker has lost its last messages, or the topic
    /// was deleted and made again.
    Truncated,
}

impl fmt::Display for Event {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Assigned { queue, offset } => write!(f, "reading {queue} from offset {offset}"),
            Self::Revoked { queue, offset } => write!(f, "gave up {queue} at offset {offset}"),
            Self::Lost { queue } => {
                write!(f, "lost the lock on {queue}; what it had not committed will come again")
            }
            Self::WaitingForLock { queue } => write!(
                f,
                "{queue} waits for another member's lock, which lasts up to 60 s if that member crashed"
            ),
            Self::HandOverPutOff { queue } => {
                write!(f, "{queue} stays with this member until an unsettled message is settled")
            }
            Self::Expired { queue, offsets } => {
                write!(f, "the broker deleted offsets {offsets:?} of {queue} before they were read")
            }
            Self::Reset { queue, offset, cause } => {
                let why = match cause {
                    ResetCause::Seek => "a seek",
                    ResetCause::Operator => "an operator's reset",
                    ResetCause::Truncated => {
                        "the broker lost the end of the queue, or its topic was made again"
                    }
                };
                write!(f, "reading {queue} from offset {offset} after {why}")
            }
            Self::Overdue { queue, offset } => {
                write!(f, "offset {offset} of {queue} was not settled in time and counts as failed")
            }
            Self::Full { queue, offset } => write!(
                f,
                "the buffer of {queue} is full behind the unfinished offset {offset}, so later \
                 messages wait"
            ),
            Self::Damaged { queue, offset, error } => {
                write!(f, "offset {offset} of {queue} is damaged: {error}")
            }
            Self::DeadLettered { queue, offset, id, key, reason } => {
                write!(f, "offset {offset} of {queue} is now a dead letter, with the id {id:?}")?;
                key.iter().try_for_each(|key| write!(f, " and the key {key:?}"))?;
                write!(f, ": {reason}")
            }
            Self::Error { error } => error.fmt(f),
        }
    }
}

pub(crate) type Listener = Box<dyn Fn(&Event) + Send + Sync>;

/// Tells the log and the user's listener.
pub(crate) struct Events {
    group: String,
    listener: Option<Listener>,
    /// When each error was last reported. The queues of one broker tend to fail together.
    reported: Mutex<HashMap<String, Instant>>,
}

impl Events {
    pub(crate) fn new(group: &str, listener: Option<Listener>) -> Self {
        Self { group: group.into(), listener, reported: Mutex::default() }
    }

    pub(crate) fn emit(&self, event: Event) {
        let group: &str = &self.group;
        match event {
            Event::Assigned { .. }
            | Event::Revoked { .. }
            | Event::Reset { cause: ResetCause::Seek, .. } => tracing::info!(group, "{event}"),
            _ => tracing::warn!(group, "{event}"),
        }
        if let Some(listener) = &self.listener {
            shielded(|| listener(&event));
        }
    }

    pub(crate) fn error(&self, error: Error) {
        let (now, text) = (Instant::now(), error.to_string());
        let mut reported = lock(&self.reported);
        reported.retain(|_, at| now < *at + REPEAT_AFTER);
        if let Entry::Vacant(new) = reported.entry(text) {
            new.insert(now);
            drop(reported);
            self.emit(Event::Error { error });
        }
    }
}
