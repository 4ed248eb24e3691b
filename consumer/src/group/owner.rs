//! The life of one queue in this member: lock it, read the stored offset, deliver and commit, and
//! at the end drain, commit and unlock.
//!
//! The steps run one after another. So one commit is in flight at a time, the last commit is
//! answered before the unlock is sent, and nothing is committed or sent back after that.

use std::sync::Arc;
use std::time::Duration;

use rktmq_client::{Error, ErrorKind};
use rktmq_protocol::consumer::TopicQueue;
use tokio::sync::{Notify, mpsc};
use tokio::time::{Instant, sleep, sleep_until};

use super::queue_lock::QueueLock;
use super::reading::{Reading, earliest};
use crate::budget::Account;
use crate::context::Context;
use crate::delivery::{Command, Feed, Rules, Truncation};
use crate::event::{Event, ResetCause};
use crate::fetch::Change;
use crate::{MAX_WAIT, backoff};

/// The pause after a failure to find out where a truncated queue goes on.
const RECOVERY_PAUSE: Duration = Duration::from_secs(1);

pub(super) struct Owner {
    context: Arc<Context>,
    queue: Arc<TopicQueue>,
    account: Arc<Account>,
    fetcher: mpsc::UnboundedSender<Change>,
    commands: mpsc::UnboundedReceiver<Command>,
    sender: mpsc::UnboundedSender<Command>,
    /// Shared by all its feeds.
    changed: Arc<Notify>,
    lock: QueueLock,
    /// When the drain for a hand-over ends, and when the drain for a close does.
    hand_over_by: Option<Instant>,
    close_by: Option<Instant>,
    /// The stored offset that reading began at, unless a reset has moved it.
    began_at: Option<i64>,
    /// An operator's reset that came while the queue was not being read.
    early_reset: Option<i64>,
    /// An ordered queue lets the messages of this ended feed finish first, until this time.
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
            hand_over_by: None,
            close_by: None,
            began_at: None,
            early_reset: None,
            previous: None,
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
        // A lock that has lapsed here still lasts a while on the broker. If a handler is running,
        // that time keeps the next owner from overtaking it.
        let is_running =
            self.previous.as_ref().is_some_and(|(feed, _)| feed.state().backlog.unsettled() > 0);
        if !is_running || self.close_by.is_some() {
            self.lock.release().await;
        }
        result
    }

    fn is_leaving(&self) -> bool {
        self.hand_over_by.is_some() || self.close_by.is_some()
    }

    /// Waits for the lock and then for the stored offset, unless the queue is released first.
    async fn acquire(&mut self) -> Option<Reading> {
        let mut failures: u32 = 0;
        while !self.is_leaving() {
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
                Some(command) = self.commands.recv() => self.obey(command, None).await,
                () = sleep_until(wake_at.unwrap_or_else(never)) => {}
            }
        }
        None
    }

    async fn open_at_stored_offset(&mut self) -> Result<Reading, Error> {
        let stored: Option<i64> = self.context.load_offset(&self.queue).await?;
        // A new group's start points were stored before it joined. So a queue without an offset is
        // either new or to be read from its beginning, and nothing in it may be skipped. If offset 0
        // is gone, the first pull is told where the queue begins.
        let offset = self.early_reset.or(stored).unwrap_or(0);
        let reading = self.open(offset);
        reading.feed.state().committed = stored;
        reading.feed.state().is_first_reading = stored.is_none();
        self.began_at = self.early_reset.is_none().then_some(offset);
        let queue = (*self.queue).clone();
        self.context.events.emit(Event::Assigned { queue: queue.clone(), offset });
        if self.early_reset.take().is_some() {
            self.context.events.emit(Event::Reset { queue, offset, cause: ResetCause::Operator });
        }
        Ok(reading)
    }

    fn open(&mut self, offset: i64) -> Reading {
        let settings = &self.context.settings;
        let rules = Rules {
            ordered: settings.order.is_ordered(),
            retry_in_place: settings.retries_in_place(),
            max_attempts: settings.attempt_limit(),
            ack_timeout: settings.ack_timeout,
        };
        let (queue, account) = (self.queue.clone(), self.account.clone());
        let feed = Feed::new(queue, offset, rules, account, self.sender(), self.changed.clone());
        self.permit_delivery(&feed, Instant::now());
        Reading::start(self.context.clone(), self.fetcher.clone(), feed)
    }

    /// Ends a feed that another will follow.
    fn interrupt(&mut self, reading: &mut Reading) {
        reading.end();
        let settings = &self.context.settings;
        if settings.order.is_ordered() && self.previous.is_none() {
            self.previous = Some((reading.feed.clone(), Instant::now() + settings.drain_timeout));
        }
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
            let recovery_due: Option<Instant> = self.recover(&mut reading).await;
            self.permit_delivery(&reading.feed, Instant::now());
            let upkeep_due: Option<Instant> = reading.tend().await;

            let now = Instant::now();
            if self.may_release(&reading.feed, now) {
                return self.release(reading).await;
            }
            let wake_at = earliest([
                recovery_due,
                upkeep_due,
                self.lock.lease.ask_at(),
                self.lock.lease.trusted_until(),
                self.hand_over_by.filter(|by| *by > now),
                self.close_by,
                self.previous.as_ref().map(|(_, by)| *by),
            ]);
            tokio::select! {
                biased;
                Some(command) = self.commands.recv() => self.obey(command, Some(&mut reading)).await,
                () = reading.changed() => {}
                () = sleep_until(wake_at.unwrap_or_else(never)) => {}
            }
        }
    }

    /// Tells the feed what it may deliver, and until when.
    fn permit_delivery(&mut self, feed: &Arc<Feed>, now: Instant) {
        self.previous.take_if(|(feed, by)| *by <= now || feed.state().backlog.unsettled() == 0);
        let until = if self.previous.is_some() || self.lock.lease.is_suspended() {
            Some(now)
        } else {
            earliest([self.lock.lease.trusted_until(), self.hand_over_by])
        };
        self.context.dispatcher.update(feed, |state| {
            state.deliver_until = until;
            if self.is_leaving() {
                state.backlog.drain();
            }
        });
    }

    fn may_release(&self, feed: &Feed, now: Instant) -> bool {
        let state = feed.state();
        let has_passed = |time: Option<Instant>| time.is_some_and(|time| time <= now);
        // The next owner of an ordered queue would overtake a handler that is still running. So a
        // hand-over waits for it, which takes at most the ack timeout.
        let is_held = self.context.settings.order.is_ordered() && state.backlog.unsettled() > 0;
        self.is_leaving() && state.is_drained() && self.previous.is_none()
            || has_passed(self.close_by)
            || has_passed(self.hand_over_by) && !is_held
    }

    /// A command that is dropped tells its sender that the queue is not being read.
    async fn obey(&mut self, command: Command, reading: Option<&mut Reading>) {
        let now = Instant::now();
        // If the process was frozen, the queue may be another member's by now.
        match (command, reading.filter(|_| self.lock.lease.may_read(now))) {
            (Command::HandOver, _) => {
                self.hand_over_by.get_or_insert(now + self.context.settings.drain_timeout);
            }
            (Command::Close { by }, _) => self.close_by = earliest([self.close_by, Some(by)]),
            (Command::BrokerInterrupted, Some(reading)) => {
                self.lock.lease.ask_now(now);
                let mut state = reading.feed.state();
                (state.committed, state.is_active) = (None, true);
            }
            (Command::Commit { done }, Some(reading)) => drop(done.send(reading.commit().await)),
            (Command::Reset { offset, cause, done }, Some(reading)) => {
                let committed = self.reset(reading, offset, cause).await;
                if let Some(done) = done {
                    let _ = done.send(committed);
                }
            }
            (Command::Reset { offset, cause: ResetCause::Operator, .. }, None) => {
                self.early_reset = Some(offset);
            }
            (_, None) => {}
        }
    }

    /// Replaces the feed, and commits. If the commit fails, the next sweep tries again.
    async fn reset(
        &mut self,
        reading: &mut Reading,
        offset: i64,
        cause: ResetCause,
    ) -> Result<(), Error> {
        self.interrupt(reading);
        (*reading, self.began_at) = (self.open(offset), None);
        self.context.events.emit(Event::Reset { queue: (*self.queue).clone(), offset, cause });
        reading.commit().await
    }

    /// If the broker has lost the end of the queue, goes back to the first message that is
    /// unfinished or that was stored after the loss. After a failure, tells when to try again.
    async fn recover(&mut self, reading: &mut Reading) -> Option<Instant> {
        let Truncation { mut end, last_stored_at } = reading.feed.state().truncation?;
        if let Some(stored_at) = last_stored_at {
            match self.context.brokers.first_stored_after(&self.queue, 0..end, stored_at).await {
                Ok(first_new) => end = first_new,
                Err(error) => {
                    self.context.events.error(error);
                    sleep(RECOVERY_PAUSE).await;
                    return Some(Instant::now());
                }
            }
        }
        let offset = end.min(reading.feed.state().backlog.offset());
        let _ = self.reset(reading, offset, ResetCause::Truncated).await;
        None
    }

    fn lose(&mut self, mut reading: Reading) -> Result<(), Error> {
        self.interrupt(&mut reading);
        self.lock.restart();
        self.context.events.emit(Event::Lost { queue: (*self.queue).clone() });
        if self.is_leaving() {
            let text = format!("the lock on {} was lost before the last commit", self.queue);
            return Err(Error::new(ErrorKind::Timeout, text));
        }
        Ok(())
    }

    async fn release(&mut self, mut reading: Reading) -> Result<(), Error> {
        let is_drained = reading.feed.state().backlog.is_drained();
        reading.end();
        let offset: i64 = reading.feed.state().backlog.offset();
        let mut result = reading.commit().await;
        if result.is_err() && self.began_at == Some(offset) {
            // Nothing was finished, so nothing will be repeated.
            result = Ok(());
        } else if result.is_err() {
            result = reading.commit().await;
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

fn never() -> Instant {
    Instant::now() + MAX_WAIT
}
