//! When and how a queue's offset is stored.

use std::sync::Arc;
use std::time::Duration;

use rktmq_client::{Error, ErrorKind};
use tokio::time::{Instant, sleep_until};

use super::checked_offset;
use super::start::is_provisional;
use crate::earliest;
use crate::pull::backlog::Feed;
use crate::pull::context::Context;
use crate::roster::Roster;

/// A crash repeats what was not committed, so commits follow progress closely. Each queue of the
/// member adds this to the pause between two, which keeps them to 1,000 a second in all.
const PAUSE_PER_QUEUE: Duration = Duration::from_millis(1);
/// Also the pause after a failure, and for a broadcasting member's store.
const LONGEST_PAUSE: Duration = Duration::from_secs(1);
/// A broker that gets a group's first commits for a topic at the same moment may keep only one of
/// them. So a queue's first commit is made again after this time.
const FIRST_COMMITS_TIME: Duration = Duration::from_millis(100);
/// How long a long poll of the queue's last owner can wait in the broker. Nobody can end it.
const OLD_POLL_TIME: Duration = Duration::from_secs(25);
/// A new message wakes that poll too, and the broker has served it within this time.
const WOKEN_POLL_TIME: Duration = Duration::from_secs(1);

/// The commits of one queue, from when this member took it.
pub(crate) struct Commits {
    context: Arc<Context>,
    /// The broker may have nothing of this group and topic yet.
    is_first: bool,
    /// A commit that is made before this time may be forgotten.
    counts_from: Option<Instant>,
    /// A 5.x broker tells a reset only to the first pull that it serves, and until this time that
    /// may be the last owner's. But it also stores the new offset, so we look before we overwrite it.
    watches_until: Option<Instant>,
    /// The first few ends that the queue was seen to have.
    ends: Vec<i64>,
    next_at: Instant,
}

impl Commits {
    /// Without the queue's lock, another offset than ours may be the last owner's, and no reset.
    pub(crate) fn new(context: Arc<Context>, stored: Option<i64>, has_lock: bool) -> Self {
        let now = Instant::now();
        let is_first = !context.settings.is_broadcast && stored.is_none_or(|offset| offset == 0);
        Self {
            context,
            is_first,
            counts_from: None,
            watches_until: has_lock.then(|| now + OLD_POLL_TIME),
            ends: Vec::new(),
            next_at: now,
        }
    }

    /// Commits if that is due, and tells when to call again.
    pub(crate) async fn tend(&mut self, feed: &Feed) -> Option<Instant> {
        let now = Instant::now();
        self.shorten_watch(feed.state().queue_end, now);
        let is_watch_over = self.watches_until.is_some_and(|until| until <= now);
        if self.next_at <= now && (feed.state().wants_commit() || is_watch_over) {
            let pause = match self.commit_in_background(feed).await {
                Ok(()) => self.pause(),
                Err(error) => {
                    self.context.brokers.suspect(&feed.queue.topic);
                    self.context.events.error(error);
                    feed.state().has_progress = true;
                    LONGEST_PAUSE
                }
            };
            // However long a commit takes, the owner gets a moment for its other work.
            let rested_at = Instant::now() + PAUSE_PER_QUEUE;
            self.next_at = self.counts_from.unwrap_or(now).max(now + pause).max(rested_at);
            self.watches_until.take_if(|_| is_watch_over);
        }
        let wanted = feed.state().wants_commit().then_some(now);
        earliest([wanted, self.watches_until]).map(|due| due.max(self.next_at))
    }

    /// Each look delays a commit, and so adds to what a crash repeats. A busy queue needs few.
    fn shorten_watch(&mut self, queue_end: i64, now: Instant) {
        if self.ends.len() == 3 || self.ends.last().is_some_and(|&end| end >= queue_end) {
            return;
        }
        self.ends.push(queue_end);
        // The first is a guess, and the second may be that of a backlog. The third is news.
        if self.ends.len() == 3 {
            self.watches_until = self.watches_until.map(|until| until.min(now + WOKEN_POLL_TIME));
        }
    }

    async fn commit_in_background(&mut self, feed: &Feed) -> Result<(), Error> {
        feed.state().has_progress = false;
        match self.certain_offset(feed) {
            Some(offset) if self.is_first => self.store_first(feed, offset).await,
            Some(offset) => self.commit(feed, offset).await,
            // Only a master can end the doubt, and a slave's reader would not look for one.
            None => match self.context.brokers.master(&feed.queue) {
                Ok(_) => Ok(()),
                Err(error) => {
                    Err(error.context(format!("cannot commit an offset of {}", feed.queue.topic)))
                }
            },
        }
    }

    /// `None` while the position is in doubt. A broadcasting member has no other reader to mislead.
    fn certain_offset(&self, feed: &Feed) -> Option<i64> {
        let state = feed.state();
        (!state.is_in_doubt || self.context.settings.is_broadcast).then(|| state.backlog.offset())
    }

    fn pause(&self) -> Duration {
        if self.context.settings.is_broadcast {
            return LONGEST_PAUSE;
        }
        (PAUSE_PER_QUEUE * self.context.dispatcher.feed_count() as u32).min(LONGEST_PAUSE)
    }

    /// The commit that the application has asked for.
    pub(crate) async fn commit_now(&mut self, feed: &Feed) -> Result<(), Error> {
        let offset = match self.certain_offset(feed) {
            Some(offset) => offset,
            None => checked_offset(&self.context, feed).await?,
        };
        self.commit(feed, offset).await
    }

    /// The last commit of a feed, which the queue's next reader starts from.
    pub(crate) async fn finish(&mut self, feed: &Feed) -> Result<(), Error> {
        let checked = checked_offset(&self.context, feed).await;
        let failure = checked.as_ref().err().map(Error::kind);
        if failure == Some(ErrorKind::TopicNotFound) {
            // 4.9 would keep the offset for the next topic of this name.
            return Ok(());
        }
        let offset = checked.unwrap_or_else(|_| feed.state().backlog.offset());
        match self.commit(feed, offset).await {
            // A broker that is silent gets two requests in all, so that a close ends in time.
            Err(_) if failure != Some(ErrorKind::Timeout) => self.commit(feed, offset).await,
            result => result,
        }
    }

    /// Stores the offset, unless it is known to be stored or an operator has just moved it.
    pub(crate) async fn commit(&mut self, feed: &Feed, offset: i64) -> Result<(), Error> {
        let known = feed.state().committed;
        let is_last_look = self.watches_until.is_some_and(|until| until <= Instant::now());
        if let Some(known) = known.filter(|&known| known != offset || is_last_look)
            && let Some(reset) = self.swallowed_reset(feed, known).await
        {
            feed.report_reset(reset);
            return Ok(());
        }
        if known == Some(offset) {
            return Ok(());
        }

        // If no answer comes, nobody knows what is stored.
        feed.state().committed = None;
        let stored = self.store(feed, offset).await;
        if stored.is_ok() {
            feed.state().committed = Some(offset);
        } else {
            // The commit may still arrive, after a later one, and would look like a reset.
            self.watches_until = None;
        }
        stored
    }

    async fn store(&mut self, feed: &Feed, offset: i64) -> Result<(), Error> {
        if self.is_first {
            self.store_first(feed, offset).await?;
        }
        if let Some(time) = self.counts_from.take() {
            sleep_until(time).await;
        }
        self.context.store_offset(&feed.queue, offset).await
    }

    async fn store_first(&mut self, feed: &Feed, offset: i64) -> Result<(), Error> {
        self.context.store_offset(&feed.queue, offset).await?;
        self.is_first = false;
        self.counts_from = Some(Instant::now() + FIRST_COMMITS_TIME);
        Ok(())
    }

    /// The stored offset, if it is not the `known` one and only an operator can have changed it.
    async fn swallowed_reset(&self, feed: &Feed, known: i64) -> Option<i64> {
        if self.watches_until.is_none() || !feed.state().is_on_5x {
            return None;
        }
        let brokers = &self.context.brokers;
        // A static topic has an offset in each part of a queue, and a query finds the newest part's.
        if brokers.route(&feed.queue.topic).ok()?.data().is_static() {
            return None;
        }
        let stored = self.context.stored_offset(&feed.queue).await.ok()??;
        if stored == known || is_provisional(stored) {
            return None;
        }
        // Other clients commit without the lock, and so does a member that has our id.
        let roster =
            Roster::ask(&self.context, &brokers.master(&feed.queue).ok()?).await.ok()??;
        roster.respects_locks().then_some(stored)
    }
}
