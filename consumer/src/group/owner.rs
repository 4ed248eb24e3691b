//! The life of one queue in this member: lock it, read the stored offset, deliver and commit, and
//! at the end drain, commit and unlock.
//!
//! The steps run one after another. So one commit is in flight at a time, the last commit is
//! answered before the unlock is sent, and nothing is committed or sent back after that.

use std::sync::Arc;
use std::time::{Duration, UNIX_EPOCH};

use futures_util::future::BoxFuture;
use futures_util::stream::{FuturesUnordered, StreamExt};
use rktmq_client::{Error, ErrorKind};
use rktmq_protocol::consumer::TopicQueue;
use tokio::sync::{Notify, mpsc};
use tokio::time::{Instant, sleep_until};

use super::queue_lock::QueueLock;
use super::send_back::send_back;
use crate::budget::Account;
use crate::context::Context;
use crate::delivery::{Command, Feed, Place, Rules, Truncation};
use crate::event::{Event, ResetCause};
use crate::fetch::Change;
use crate::position::Start;
use crate::{MAX_WAIT, backoff};

/// How soon progress is committed, and how exactly unsettled messages are timed.
const SWEEP_INTERVAL: Duration = Duration::from_secs(1);
/// While messages are stuck nothing is pulled, so the lag gauge must ask for the queue's end.
const LAG_INTERVAL: Duration = Duration::from_secs(10);
const MAX_SEND_BACKS: usize = 32;

pub(super) struct Owner {
    context: Arc<Context>,
    queue: Arc<TopicQueue>,
    account: Arc<Account>,
    fetcher: mpsc::UnboundedSender<Change>,
    commands: mpsc::UnboundedReceiver<Command>,
    sender: mpsc::UnboundedSender<Command>,
    changed: Arc<Notify>,
    lock: QueueLock,
    /// Once this is set, the queue is being given up.
    release_by: Option<Instant>,
    /// An operator's reset that came while the queue was not being read.
    early_reset: Option<i64>,
}

/// The part of an owner's state that a reset replaces.
struct Reading {
    feed: Arc<Feed>,
    /// Where the feed began, unless that must be committed.
    start: Option<i64>,
    send_backs: FuturesUnordered<BoxFuture<'static, Place>>,
    sweep_at: Option<Instant>,
    /// Its part of the gauge of buffered bytes.
    metered_bytes: isize,
    /// After a reset, an ordered queue lets the messages of this earlier feed finish first.
    previous: Option<(Arc<Feed>, Instant)>,
}

impl Owner {
    pub(super) fn new(
        context: Arc<Context>,
        queue: TopicQueue,
        fetcher: mpsc::UnboundedSender<Change>,
        is_alone: bool,
    ) -> Self {
        let (queue, (sender, commands)) = (Arc::new(queue), mpsc::unbounded_channel());
        Self {
            lock: QueueLock::new(context.clone(), queue.clone(), is_alone),
            account: context.budget.account(),
            context,
            queue,
            fetcher,
            commands,
            sender,
            changed: Arc::default(),
            release_by: None,
            early_reset: None,
        }
    }

    pub(super) fn sender(&self) -> mpsc::UnboundedSender<Command> {
        self.sender.clone()
    }

    /// Runs until the queue is released. An error means that some messages will be repeated.
    pub(super) async fn run(mut self) -> Result<(), Error> {
        let mut result: Result<(), Error> = Ok(());
        while let Some(reading) = self.acquire().await {
            result = self.read(reading).await;
        }
        self.lock.release().await;
        result
    }

    /// Waits for the lock and then for the stored offset, unless the queue is released first.
    async fn acquire(&mut self) -> Option<Reading> {
        let mut failures: u32 = 0;
        while self.release_by.is_none() {
            self.lock.maintain().await;
            let mut wake_at: Option<Instant> = self.lock.lease.ask_at();
            if self.lock.lease.may_read(Instant::now()) {
                match self.open_at_stored_offset().await {
                    Ok(reading) => return Some(reading),
                    Err(error) => {
                        failures += 1;
                        self.context.brokers.suspect(&self.queue.topic);
                        self.context.events.error(error);
                        wake_at = Some(Instant::now() + backoff(failures));
                    }
                }
            }
            tokio::select! {
                biased;
                Some(command) = self.commands.recv() => match command {
                    Command::Release { by } => self.release_by = Some(by),
                    Command::Reset { offset, cause: ResetCause::Operator, .. } => {
                        self.early_reset = Some(offset);
                    }
                    // Dropping a command tells its sender that the queue is not being read.
                    _ => {}
                },
                () = sleep_until(wake_at.unwrap_or_else(never)) => {}
            }
        }
        None
    }

    async fn open_at_stored_offset(&mut self) -> Result<Reading, Error> {
        let stored: Option<i64> = self.context.load_offset(&self.queue).await?;
        // A new group's start points were stored before it joined. So a queue without an offset is
        // either new or to be read from its beginning, and nothing in it may be skipped.
        let offset = match self.early_reset.or(stored) {
            Some(offset) => offset,
            None => self.context.brokers.find(&self.queue, Start::Earliest).await?,
        };
        let mut reading = self.open(offset, None);
        reading.feed.state().committed = stored;
        let queue = (*self.queue).clone();
        self.context.events.emit(Event::Assigned { queue: queue.clone(), offset });
        if self.early_reset.take().is_some() {
            reading.start = None;
            self.context.events.emit(Event::Reset { queue, offset, cause: ResetCause::Operator });
        }
        Ok(reading)
    }

    fn open(&self, offset: i64, previous: Option<(Arc<Feed>, Instant)>) -> Reading {
        let settings = &self.context.settings;
        let rules = Rules {
            ordered: settings.order.is_ordered(),
            retry_in_place: settings.retries_in_place(),
            max_attempts: settings.attempt_limit(),
            ack_timeout: settings.ack_timeout,
        };
        let (queue, account) = (self.queue.clone(), self.account.clone());
        let feed = Feed::new(queue, offset, rules, account, self.sender(), self.changed.clone());
        let mut reading = Reading {
            feed,
            start: Some(offset),
            send_backs: FuturesUnordered::new(),
            sweep_at: None,
            metered_bytes: 0,
            previous,
        };
        self.permit_delivery(&mut reading, Instant::now());
        self.context.dispatcher.add(&reading.feed);
        let _ = self.fetcher.send(Change::Add(reading.feed.clone()));
        reading
    }

    fn end(&self, reading: &mut Reading) {
        reading.send_backs.clear();
        self.context.dispatcher.remove(&reading.feed);
        let _ = self.fetcher.send(Change::Remove(reading.feed.clone()));
        self.context.meters.lag(&self.queue, 0);
        self.context.meters.buffered(-reading.metered_bytes);
    }

    /// Serves the queue until it is released or its lock is lost.
    async fn read(&mut self, mut reading: Reading) -> Result<(), Error> {
        loop {
            // A lock that ran out may have gone to another member and come back, so it is not
            // renewed. The stored offset must be read again.
            if self.lock.lease.may_read(Instant::now()) {
                self.lock.maintain().await;
            }
            if !self.lock.lease.may_read(Instant::now()) {
                return self.lose(reading);
            }
            if reading.sweep_at.is_some_and(|due| due <= Instant::now()) {
                self.sweep(&mut reading).await;
            }
            let now = Instant::now();
            let wake_at = self.do_chores(&mut reading, now);
            if self.release_by.is_some_and(|by| by <= now || reading.feed.state().is_drained()) {
                return self.release(reading).await;
            }
            tokio::select! {
                biased;
                Some(command) = self.commands.recv() => self.obey(command, &mut reading).await,
                Some(place) = reading.send_backs.next() => {
                    self.context.dispatcher.update(&reading.feed, |state| {
                        state.backlog.stored(place);
                        state.is_active = true;
                    });
                }
                () = self.changed.notified() => {}
                () = sleep_until(wake_at) => {}
            }
        }
    }

    /// Does what takes no waiting, and tells when there will be more to do.
    fn do_chores(&self, reading: &mut Reading, now: Instant) -> Instant {
        self.permit_delivery(reading, now);
        let pause_ends = self.context.dispatcher.update(&reading.feed, |state| {
            if self.release_by.is_some() {
                state.backlog.drain();
            }
            if state.is_active {
                reading.sweep_at = earliest([reading.sweep_at, Some(now + SWEEP_INTERVAL)]);
            }
            while reading.send_backs.len() < MAX_SEND_BACKS
                && let Some(item) = state.backlog.next_send_back()
            {
                reading.send_backs.push(Box::pin(send_back(self.context.clone(), item)));
            }
            state.backlog.end_pauses(now)
        });
        let lease = &self.lock.lease;
        let previous_ends = reading.previous.as_ref().map(|(_, deadline)| *deadline);
        let times = [pause_ends, reading.sweep_at, self.release_by, previous_ends];
        earliest(times.into_iter().chain([lease.ask_at(), lease.trusted_until()]))
            .unwrap_or_else(never)
    }

    fn permit_delivery(&self, reading: &mut Reading, now: Instant) {
        reading.previous.take_if(|(feed, by)| *by <= now || feed.state().backlog.unsettled() == 0);
        let until =
            if reading.previous.is_some() { Some(now) } else { self.lock.lease.trusted_until() };
        self.context.dispatcher.update(&reading.feed, |state| state.deliver_until = until);
    }

    /// Recovers from a truncation, retries overdue messages, and commits.
    async fn sweep(&self, reading: &mut Reading) {
        let truncation: Option<Truncation> = reading.feed.state().truncation;
        if let Some(truncation) = truncation
            && let Err(error) = self.recover(reading, truncation).await
        {
            self.context.events.error(error);
        }
        let (context, feed, now) = (&self.context, &reading.feed, Instant::now());
        let (sweep, was_active) = context
            .dispatcher
            .update(feed, |state| (state.backlog.sweep(now), std::mem::take(&mut state.is_active)));
        for offset in sweep.overdue {
            context.events.emit(Event::Overdue { queue: (*self.queue).clone(), offset });
        }
        let mut next: Option<Instant> = sweep.next_due;
        if let Err(error) = self.commit(feed).await {
            context.events.error(error);
            next = Some(now);
        }
        if feed.state().truncation.is_some() {
            next = Some(now);
        }
        if cfg!(feature = "metrics") {
            if !was_active && let Ok(end) = context.brokers.find(&self.queue, Start::Latest).await {
                feed.state().queue_end = end;
            }
            let held = self.account.held() as isize;
            context.meters.buffered(held - std::mem::replace(&mut reading.metered_bytes, held));
            let state = feed.state();
            context.meters.lag(&self.queue, state.lag());
            if state.paused || state.lag() > 0 {
                next = earliest([next, Some(now + LAG_INTERVAL)]);
            }
        }
        reading.sweep_at = next.map(|due| due.max(Instant::now() + SWEEP_INTERVAL));
    }

    async fn commit(&self, feed: &Feed) -> Result<(), Error> {
        let offset: i64 = {
            let mut state = feed.state();
            let offset = state.backlog.offset();
            if state.committed == Some(offset) {
                return Ok(());
            }
            // If no answer comes, nobody knows what is stored.
            state.committed = None;
            offset
        };
        let stored = self.context.store_offset(&self.queue, offset).await;
        match stored {
            Ok(()) => feed.state().committed = Some(offset),
            Err(_) => self.context.brokers.suspect(&self.queue.topic),
        }
        stored
    }

    async fn obey(&mut self, command: Command, reading: &mut Reading) {
        let now = Instant::now();
        match command {
            Command::Release { by } => self.release_by = earliest([self.release_by, Some(by)]),
            Command::Reconnected => {
                self.lock.lease.ask_now(now);
                let mut state = reading.feed.state();
                (state.committed, state.is_active) = (None, true);
            }
            // The process was frozen, and the queue may be another member's by now.
            _ if !self.lock.lease.may_read(now) => {}
            Command::Commit { done } => drop(done.send(self.commit(&reading.feed).await)),
            Command::Reset { offset, cause, done } => {
                let committed = self.reset(reading, offset, cause).await;
                if let Some(done) = done {
                    let _ = done.send(committed);
                }
            }
        }
    }

    /// Replaces the feed, and commits. If the commit fails, the next sweep tries again.
    async fn reset(
        &self,
        reading: &mut Reading,
        offset: i64,
        cause: ResetCause,
    ) -> Result<(), Error> {
        let settings = &self.context.settings;
        self.end(reading);
        let mut previous = reading.previous.take();
        if settings.order.is_ordered() && previous.is_none() {
            previous = Some((reading.feed.clone(), Instant::now() + settings.drain_timeout));
        }
        *reading = Reading { start: None, ..self.open(offset, previous) };
        if self.release_by.is_some() {
            reading.feed.state().backlog.drain();
        }
        self.context.events.emit(Event::Reset { queue: (*self.queue).clone(), offset, cause });
        self.commit(&reading.feed).await
    }

    /// Goes back to the first message that is unfinished or that the broker stored after its loss.
    async fn recover(&self, reading: &mut Reading, truncation: Truncation) -> Result<(), Error> {
        let mut offset: i64 = truncation.end;
        if let Some(stored_at) = truncation.last_stored_at {
            let after = UNIX_EPOCH + Duration::from_millis(stored_at.max(0) as u64 + 1);
            offset = offset.min(self.context.brokers.find(&self.queue, Start::At(after)).await?);
        }
        offset = offset.min(reading.feed.state().backlog.offset());
        self.reset(reading, offset, ResetCause::Truncated).await
    }

    fn lose(&mut self, mut reading: Reading) -> Result<(), Error> {
        self.end(&mut reading);
        self.lock.restart();
        self.context.events.emit(Event::Lost { queue: (*self.queue).clone() });
        match self.release_by {
            None => Ok(()),
            Some(_) => {
                let text = format!("the lock on {} was lost before the last commit", self.queue);
                Err(Error::new(ErrorKind::Timeout, text))
            }
        }
    }

    async fn release(&mut self, mut reading: Reading) -> Result<(), Error> {
        let is_drained = reading.feed.state().is_drained();
        self.end(&mut reading);
        let offset: i64 = reading.feed.state().backlog.offset();
        let mut result = self.commit(&reading.feed).await;
        if result.is_err() && reading.start == Some(offset) {
            // Nothing was finished, so nothing will be repeated.
            result = Ok(());
        } else if result.is_err() {
            result = self.commit(&reading.feed).await;
        }
        // A reset that came meanwhile has just been overwritten, and will not be told again.
        while let Ok(command) = self.commands.try_recv() {
            if let Command::Reset { offset, cause: ResetCause::Operator, .. } = command {
                result = self.context.store_offset(&self.queue, offset).await;
            }
        }
        self.context.events.emit(Event::Revoked { queue: (*self.queue).clone(), offset });
        if result.is_ok() && !is_drained {
            let text = format!(
                "{} was given up with unfinished messages, so it will be read again from offset \
                 {offset}; settle messages sooner, or allow a longer drain",
                self.queue
            );
            result = Err(Error::new(ErrorKind::Timeout, text));
        }
        result
    }
}

fn earliest(times: impl IntoIterator<Item = Option<Instant>>) -> Option<Instant> {
    times.into_iter().flatten().min()
}

fn never() -> Instant {
    Instant::now() + MAX_WAIT
}
