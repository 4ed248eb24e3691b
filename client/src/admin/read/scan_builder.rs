//! What a scan is to read.

use std::fmt;
use std::sync::Arc;
use std::time::SystemTime;

use rktmq_protocol::{InvalidInput, Queue};

use super::cursor::Source;
use super::scan::{Scan, Selection};
use crate::error::Error;
use crate::filter::Filter;
use crate::link::Link;
use crate::start::Start;

/// The settings of a [`Scan`], from [`Client::scan`](crate::Client::scan). By default it reads
/// all that the topic holds when it starts, queue by queue.
#[must_use]
pub struct ScanBuilder {
    source: Source,
    selection: Selection,
}

impl ScanBuilder {
    pub(crate) fn new(link: Arc<Link>, topic: String) -> Self {
        let source = Source { link, topic, filter: Filter::all() };
        Self { source, selection: Selection::default() }
    }

    /// Where to begin in each queue.
    pub fn since(mut self, start: Start) -> Self {
        self.selection.since = start;
        self
    }

    /// Leaves out the messages that were stored after this time.
    pub fn until(mut self, time: SystemTime) -> Self {
        self.selection.until = Some(time);
        self
    }

    /// Begins with the newest `count` of the chosen messages, over all queues.
    /// This turns on [`by_time`](Self::by_time).
    pub fn last(mut self, count: u64) -> Self {
        self.selection.last = Some(count);
        self.by_time(true)
    }

    /// Reads only the messages with these tags. A SQL filter is refused.
    pub fn filter(mut self, filter: Filter) -> Self {
        self.source.filter = filter;
        self
    }

    /// Reads only the queues for which `is_wanted` is true.
    pub fn queues(mut self, is_wanted: impl Fn(&Queue) -> bool + Send + Sync + 'static) -> Self {
        self.selection.queues = Some(Box::new(is_wanted));
        self
    }

    /// Whether to merge the queues in the order of store time. The scan then holds two pulls of
    /// every queue in memory. Default: off.
    pub fn by_time(mut self, on: bool) -> Self {
        self.selection.by_time = on;
        self
    }

    /// Whether to go on with new messages and new queues for ever. Such a scan also waits for a
    /// topic that does not exist yet, and for servers that are down. Default: off.
    pub fn follow(mut self, on: bool) -> Self {
        self.selection.follow = on;
        self
    }

    /// Starts the scan, which fixes where it begins and ends in each queue.
    pub async fn start(self) -> Result<Scan, Error> {
        let Self { source, selection } = self;
        source.filter.check()?;
        // A broker delivers everything for a condition that it cannot parse.
        if source.filter.is_sql() {
            return Err(InvalidInput::new("filter", "a scan filters only by tag").into());
        }
        if selection.follow && selection.until.is_some() {
            return Err(InvalidInput::new("until", "a scan that follows has no end").into());
        }
        Scan::start(source, selection).await
    }
}

impl fmt::Debug for ScanBuilder {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("ScanBuilder").field("topic", &self.source.topic).finish_non_exhaustive()
    }
}
