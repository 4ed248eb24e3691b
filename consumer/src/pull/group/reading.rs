//! The upkeep of one feed: send-backs, retries in place and overdue messages.

use std::sync::Arc;
use std::time::Duration;

use futures_util::future::BoxFuture;
use futures_util::stream::{FuturesUnordered, StreamExt};
use rktmq_client::ErrorKind;
use tokio::sync::mpsc;
use tokio::time::{Instant, sleep_until};
use tokio_util::task::AbortOnDropHandle;

use super::copies::RecentCopies;
use crate::earliest;
use crate::event::Event;
use crate::health::Stage;
use crate::meters::Figures;
use crate::pull::backlog::{Feed, SendBack};
use crate::pull::context::Context;
use crate::pull::fetch::Change;

/// How exactly unsettled messages are timed.
const SWEEP_INTERVAL: Duration = Duration::from_secs(1);
/// While sweeps free memory, the queue is read only as fast as they come.
const QUICK_SWEEP_INTERVAL: Duration = Duration::from_millis(50);
/// While messages are stuck nothing is pulled, so the lag gauge must ask for the queue's end.
const LAG_INTERVAL: Duration = Duration::from_secs(10);
const MAX_SEND_BACKS_OF_QUEUE: usize = 32;

/// What became of a send-back.
enum Sent {
    Stored(SendBack),
    /// No broker took it before the retry was due.
    GivenUp(SendBack),
}

async fn send_back(context: Arc<Context>, item: SendBack) -> Sent {
    let is_stored = item.failure.store(&context, &item.failure.batch.queue).await;
    if is_stored { Sent::Stored(item) } else { Sent::GivenUp(item) }
}

pub(super) struct Reading {
    context: Arc<Context>,
    fetcher: mpsc::UnboundedSender<Change>,
    pub(super) feed: Arc<Feed>,
    send_backs: FuturesUnordered<BoxFuture<'static, Sent>>,
    recent_copies: RecentCopies,
    /// `None` while nothing happens, so that an idle queue needs no timer.
    sweep_at: Option<Instant>,
    /// Its part of the gauge of buffered bytes.
    metered_bytes: isize,
    /// The task that ends the feed at this time.
    timer: Option<(Instant, AbortOnDropHandle<()>)>,
}

impl Reading {
    /// Has the feed filled, and its messages delivered.
    pub(super) fn start(
        context: Arc<Context>,
        fetcher: mpsc::UnboundedSender<Change>,
        feed: Arc<Feed>,
        is_first_reading: bool,
    ) -> Self {
        context.dispatcher.add(&feed);
        let _ = fetcher.send(Change::Add { feed: feed.clone(), is_first_reading });
        Self {
            context,
            fetcher,
            feed,
            send_backs: FuturesUnordered::new(),
            recent_copies: RecentCopies::default(),
            sweep_at: None,
            metered_bytes: 0,
            timer: None,
        }
    }

    /// Ends the feed at this time, even if its owner is then waiting for a broker.
    pub(super) fn end_at(&mut self, time: Instant) {
        if self.timer.as_ref().is_none_or(|(earlier, _)| *earlier != time) {
            let feed = self.feed.clone();
            let task = tokio::spawn(async move {
                sleep_until(time).await;
                feed.end();
            });
            self.timer = Some((time, AbortOnDropHandle::new(task)));
        }
    }

    /// The broker may have restarted, and lost the last commit and the last copies.
    pub(super) fn doubt_broker(&mut self) {
        let mut state = self.feed.state();
        state.committed = None;
        for item in self.recent_copies.take_all() {
            state.backlog.send_back_again(item);
        }
    }

    /// Nothing is pulled, delivered or sent back after this. The offset can still be committed.
    pub(super) fn end(&mut self) {
        self.send_backs.clear();
        self.feed.end();
        self.context.dispatcher.remove(&self.feed);
        let _ = self.fetcher.send(Change::Remove(self.feed.clone()));
        self.context.meters.buffered(-std::mem::take(&mut self.metered_bytes));
    }

    /// Does what is due, and tells when there will be more to do.
    pub(super) async fn tend(&mut self) -> Option<Instant> {
        if self.sweep_at.is_some_and(|due| due <= Instant::now()) {
            self.sweep().await;
        }
        let now = Instant::now();
        let pause_ends = self.context.update(&self.feed, |state| {
            if state.is_active {
                self.sweep_at = earliest([self.sweep_at, Some(now + SWEEP_INTERVAL)]);
            }
            while self.send_backs.len() < MAX_SEND_BACKS_OF_QUEUE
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
            Some(sent) = self.send_backs.next() => self.on_sent(sent),
            () = self.feed.changed.notified() => {}
        }
    }

    fn on_sent(&mut self, sent: Sent) {
        self.context.update(&self.feed, |state| {
            match &sent {
                Sent::Stored(item) => state.backlog.stored(item),
                Sent::GivenUp(item) => state.backlog.not_stored(item),
            }
            self.feed.note_progress(state);
        });
        if let Sent::Stored(item) = sent {
            self.recent_copies.push(item, Instant::now());
        }
    }

    /// Retries overdue messages, and frees memory.
    async fn sweep(&mut self) {
        let (context, now) = (self.context.clone(), Instant::now());
        let (sweep, was_active) = context.update(&self.feed, |state| {
            let was_active = std::mem::take(&mut state.is_active);
            (state.backlog.sweep(now), was_active)
        });
        for offset in sweep.overdue {
            context.events.emit(Event::Overdue { queue: (*self.feed.queue).clone(), offset });
        }
        // Any answer shows that the broker is running.
        if self.recent_copies.next_safe().is_some_and(|time| time <= now)
            && context.stored_offset(&self.feed.queue).await.is_ok()
        {
            self.recent_copies.forget_safe(now);
        }
        let mut next = earliest([sweep.next_due, self.recent_copies.next_safe()]);
        if cfg!(feature = "metrics") && self.update_gauges(was_active).await {
            next = earliest([next, Some(now + LAG_INTERVAL)]);
        }
        self.sweep_at = if sweep.has_freed {
            Some(now + QUICK_SWEEP_INTERVAL)
        } else {
            next.map(|due| due.max(Instant::now() + SWEEP_INTERVAL))
        };
    }

    /// Returns whether they can change without any activity here.
    async fn update_gauges(&mut self, was_active: bool) -> bool {
        let (context, feed) = (&self.context, &self.feed);
        let mut is_end_known = !context.troubles.has(&feed.queue, Stage::Pull);
        if !was_active && is_end_known {
            match context.queue_end(feed).await {
                Ok(end) => feed.state().queue_end = end,
                // An account that may only subscribe learns the end from its pulls.
                Err(error) => is_end_known = error.kind() == ErrorKind::Denied,
            }
        }
        let status = feed.status();
        let held = status.buffered_bytes as isize;
        context.meters.buffered(held - std::mem::replace(&mut self.metered_bytes, held));
        let figures = Figures {
            lag: if is_end_known { status.lag as f64 } else { f64::NAN },
            unfinished: status.buffered,
            oldest_unfinished: status.oldest_unfinished.unwrap_or_default(),
        };
        context.meters.queue(&feed.queue, figures);
        status.paused || status.lag > 0 || !is_end_known
    }
}
