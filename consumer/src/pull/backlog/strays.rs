//! The ordered messages that the application still has when their feed ends.
//!
//! Settling one has no effect on the queue any more. But until then no other message of its key
//! may be delivered, by this member's next feed or, after a hand-over, by another member.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use tokio::time::Instant;

use super::feed::Feed;
use super::queue::Ticket;

pub(super) struct Stray {
    pub(super) key: u64,
    pub(super) offset: i64,
    /// When it is overdue.
    pub(super) due: Instant,
}

pub(super) type Strays = BTreeMap<Ticket, Stray>;

/// The earlier feeds of one queue, for as long as they have strays.
#[derive(Default)]
pub(crate) struct EndedFeeds(Vec<Arc<Feed>>);

impl EndedFeeds {
    pub(crate) fn add(&mut self, feed: Arc<Feed>) {
        self.0.push(feed);
    }

    pub(crate) fn keys(&self) -> BTreeSet<u64> {
        self.each(|stray| stray.key).collect()
    }

    /// When the next stray is overdue. `None` if there are none.
    pub(crate) fn next_due(&self) -> Option<Instant> {
        self.each(|stray| stray.due).min()
    }

    /// Gives up on the strays that are overdue, and returns their offsets.
    pub(crate) fn expire(&mut self, now: Instant) -> Vec<i64> {
        let mut offsets = Vec::new();
        self.0.retain(|feed| {
            let strays = &mut feed.state().strays;
            let overdue = strays.extract_if(.., |_, stray| stray.due <= now);
            offsets.extend(overdue.map(|(_, stray)| stray.offset));
            !strays.is_empty()
        });
        offsets
    }

    fn each<T: 'static>(&self, field: fn(&Stray) -> T) -> impl Iterator<Item = T> {
        self.0.iter().flat_map(move |feed| Vec::from_iter(feed.state().strays.values().map(field)))
    }
}
