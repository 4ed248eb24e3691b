//! The upkeep of one feed: commits, send-backs, retries in place and overdue messages.

use std::sync::Arc;
use std::time::Duration;

use futures_util::future::BoxFuture;
use futures_util::stream::{FuturesUnordered, StreamExt};
use rktmq_client::{Error, Start};
use tokio::sync::mpsc;
use tokio::time::Instant;

use super::send_back::send_back;
use crate::context::Context;
use crate::delivery::{Feed, Place};
use crate::event::Event;
use crate::fetch::Change;

/// How soon progress is committed, and how exactly unsettled messages are timed.
const SWEEP_INTERVAL: Duration = Duration::from_secs(1);
/// While messages are stuck nothing is pulled, so the lag gauge must ask for the queue's end.
const LAG_INTERVAL: Duration = Duration::from_secs(10);
const MAX_SEND_BACKS: usize = 32;

pub(super) struct Reading {
    context: Arc<Context>,
    fetcher: mpsc::UnboundedSender<Change>,
    pub(super) feed: Arc<Feed>,
    send_backs: FuturesUnordered<BoxFuture<'static, Place>>,
    /// `None` while nothing happens, so that an idle queue needs no timer.
    sweep_at: Option<Instant>,
    /// Its part of the gauge of buffered bytes.
    metered_bytes: isize,
}

impl Reading {
    /// Has the feed filled, and its messages delivered.
    pub(super) fn start(
        context: Arc<Context>,
        fetcher: mpsc::UnboundedSender<Change>,
        feed: Arc<Feed>,
    ) -> Self {
        context.dispatcher.add(&feed);
        let _ = fetcher.send(Change::Add(feed.clone()));
        let send_backs = FuturesUnordered::new();
        Self { context, fetcher, feed, send_backs, sweep_at: None, metered_bytes: 0 }
    }

    /// Nothing is pulled, delivered or sent back after this. The offset can still be committed.
    pub(super) fn end(&mut self) {
        self.send_backs.clear();
        self.context.dispatcher.remove(&self.feed);
        let _ = self.fetcher.send(Change::Remove(self.feed.clone()));
        self.context.meters.lag(&self.feed.queue, 0);
        self.context.meters.buffered(-std::mem::take(&mut self.metered_bytes));
    }

    /// Does what is due, and tells when there will be more to do.
    pub(super) async fn tend(&mut self) -> Option<Instant> {
        if self.sweep_at.is_some_and(|due| due <= Instant::now()) {
            self.sweep().await;
        }
        let now = Instant::now();
        let pause_ends = self.context.dispatcher.update(&self.feed, |state| {
            if state.is_active {
                self.sweep_at = earliest([self.sweep_at, Some(now + SWEEP_INTERVAL)]);
            }
            while self.send_backs.len() < MAX_SEND_BACKS
                && let Some(item) = state.backlog.next_send_back()
            {
                self.send_backs.push(Box::pin(send_back(self.context.clone(), item)));
            }
            state.backlog.end_pauses(now)
        });
        earliest([pause_ends, self.sweep_at])
    }

    /// Waits until the feed has changed, and drives the send-backs meanwhile. Cancel safe.
    pub(super) async fn changed(&mut self) {
        tokio::select! {
            biased;
            Some(place) = self.send_backs.next() => {
                self.context.dispatcher.update(&self.feed, |state| {
                    state.backlog.stored(place);
                    state.is_active = true;
                });
            }
            () = self.feed.changed.notified() => {}
        }
    }

    /// Retries overdue messages, and commits.
    async fn sweep(&mut self) {
        let (context, now) = (self.context.clone(), Instant::now());
        let (sweep, was_active) = context.dispatcher.update(&self.feed, |state| {
            let was_active = std::mem::take(&mut state.is_active);
            (state.backlog.sweep(now), was_active)
        });
        for offset in sweep.overdue {
            context.events.emit(Event::Overdue { queue: (*self.feed.queue).clone(), offset });
        }
        let mut next: Option<Instant> = sweep.next_due;
        if let Err(error) = self.commit().await {
            context.events.error(error);
            next = Some(now);
        }
        if cfg!(feature = "metrics") && self.update_gauges(was_active).await {
            next = earliest([next, Some(now + LAG_INTERVAL)]);
        }
        self.sweep_at = next.map(|due| due.max(Instant::now() + SWEEP_INTERVAL));
    }

    /// Returns whether the lag can grow without any activity here.
    async fn update_gauges(&mut self, was_active: bool) -> bool {
        let (context, feed) = (&self.context, &self.feed);
        if !was_active && let Ok(end) = context.brokers.find(&feed.queue, Start::Latest).await {
            feed.state().queue_end = end;
        }
        let held = feed.account.held() as isize;
        context.meters.buffered(held - std::mem::replace(&mut self.metered_bytes, held));
        let (lag, paused) = {
            let state = feed.state();
            (state.lag(), state.paused)
        };
        context.meters.lag(&feed.queue, lag);
        paused || lag > 0
    }

    /// Stores the feed's offset, unless it is known to be stored.
    pub(super) async fn commit(&mut self) -> Result<(), Error> {
        let offset: i64 = {
            let mut state = self.feed.state();
            let offset = state.backlog.offset();
            if state.committed == Some(offset) {
                return Ok(());
            }
            // If no answer comes, nobody knows what is stored.
            state.committed = None;
            offset
        };
        let stored = self.context.store_offset(&self.feed.queue, offset).await;
        match stored {
            Ok(()) => self.feed.state().committed = Some(offset),
            Err(_) => self.context.brokers.suspect(&self.feed.queue.topic),
        }
        stored
    }
}

pub(super) fn earliest(times: impl IntoIterator<Item = Option<Instant>>) -> Option<Instant> {
    times.into_iter().flatten().min()
}
