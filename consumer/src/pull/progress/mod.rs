//! Where a queue stands.
//!
//! An offset is only a number. A broker gives it to another message when it loses the end of its
//! log, or when the topic is deleted and made again. It forgets commits when it crashes, and 4.9
//! answers 0 for an offset that was never stored. So a position rests on evidence:
//!
//! 1. A position is an offset and a [`Mark`], which names a record that lay before that offset. The
//!    offset means what it meant for as long as the log still has that record.
//! 2. Whenever the log may have changed, the mark is checked before more is delivered. The fetcher
//!    knows when that is: see `fetch::probes`.
//! 3. After a break, nothing is committed in the background until the mark is confirmed, and the
//!    last commit of a queue has a check of its own. So an offset of one log is not left behind for
//!    the reader of another.
//! 4. If the mark is gone, reading goes back to the first message that is unfinished or newer than
//!    the mark. Without a mark it goes back to the beginning. Doubt causes repeats, never a skip.
//! 5. While no other member can have had the queue, this member's own position counts for more than
//!    the broker's memory of it: see [`Bookmark`].
//! 6. A queue without a stored offset is read from its beginning. That is right because [`start`]
//!    gives every queue of a new group an offset before any of them counts.

mod commits;
mod mark;
pub(crate) mod start;

use rktmq_client::Error;

pub(crate) use self::commits::Commits;
pub(crate) use self::mark::{Mark, Source};
use crate::pull::backlog::Feed;
use crate::pull::context::Context;

/// A position, as a member keeps it between two feeds of a queue.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Bookmark {
    pub(crate) offset: i64,
    pub(crate) mark: Option<Mark>,
}

impl Bookmark {
    /// A position that has no evidence yet. The fetcher takes its mark before it pulls.
    pub(crate) fn at(offset: i64) -> Self {
        Self { offset, mark: None }
    }

    /// Where to open a queue. `own` is this member's last position, if nobody has had the queue
    /// since. A stored offset below that is one that the broker has fallen back to.
    pub(crate) fn opening(stored: Option<i64>, own: Option<Self>) -> Self {
        let stored = stored.map_or(0, start::offset_of);
        own.filter(|own| own.offset >= stored).unwrap_or(Self::at(stored))
    }
}

/// The feed's offset, after a look at whether the log still agrees with it.
async fn checked_offset(context: &Context, feed: &Feed) -> Result<i64, Error> {
    let Bookmark { offset, mark } = feed.state().bookmark();
    let Some(mark) = mark else { return Ok(offset) };
    let (header, records) = context.remote(feed)?.peek(mark.offset).await?;
    let topic = context.brokers.wire_name(&feed.queue.topic);
    let source = Source::new(&topic, feed.queue.queue_id, &header);
    if !mark.agrees_with(source.mark_at(mark.offset, records)) {
        return offset_after_loss(context, feed, header.max_offset).await;
    }
    Ok(if feed.state().is_in_doubt { offset.min(mark.offset + 1) } else { offset })
}

/// Where to go on in a log that disagrees with the feed, and now ends at `end`.
pub(crate) async fn offset_after_loss(
    context: &Context,
    feed: &Feed,
    end: i64,
) -> Result<i64, Error> {
    let mark = feed.state().mark;
    let is_new = |message: &_| mark.is_none_or(|mark| mark.is_older_than(message));
    let first_new = context.remote(feed)?.first_late(0..end, is_new).await?;
    Ok(first_new.min(feed.state().backlog.offset()))
}
