//! Where pulled messages wait for the application, and where it settles them.
//!
//! The fetcher adds a whole batch under one lock. Receiving and settling work on this state
//! directly, so no message and no ack travels through a channel, and the consumer's tasks are not
//! woken for them one by one.

mod feed;
mod queue;
mod strays;
mod window;

pub(crate) use feed::{Command, Feed, FeedState};
pub(crate) use queue::{SendBack, Ticket};
pub(crate) use strays::EndedFeeds;
