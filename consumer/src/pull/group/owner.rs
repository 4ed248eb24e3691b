//! The life of one queue in this member: lock it, read the stored offset, deliver and commit, and
//! at the end drain, commit and unlock.
//!
//! The steps run one after another. So one commit is in flight at a time, the last commit is
//! answered before the unlock is sent, and nothing is committed or sent back after that.
//!
//! A feed ends in one way, whether for a hand-over, a close, a lost lock, a seek or a reset. `run`
//! cancels its handlers, and the ordered messages that the application still has become *strays*.
//! A stray's key is delivered by no later feed, and its queue is not unlocked, until it is settled
//! or overdue. Only a close does not wait for that.
//!
//! A drain stops all keys of its queue, so it never outlasts the drain timeout. If the next owner
//! would then overtake a message, the hand-over is put off until that one is settled.

use std::sync::Arc;
use std::time::Duration;

use rktmq_client::{Error, ErrorKind};
use rktmq_protocol::consumer::TopicQueue;
use tokio::sync::{Notify, mpsc};
use tokio::time::{Instant, sleep, sleep_until, timeout};

use super::queue_lock::QueueLock;
use super::reading::Reading;
use crate::budget::Account;
use crate::event::{Event, ResetCause};
use crate::health::Stage;
use crate::meters::Figures;
use crate::pull::backlog::{Command, EndedFeeds, Feed};
use crate::pull::context::Context;
use crate::pull::fetch::Change;
use crate::pull::progress::{Bookmark, Commits, offset_after_loss};
use crate::retry::Rules;
use crate::{CANCELLING_TIME, MAX_WAIT, backoff, earliest};

/// The pause after a failure to find out where a truncated queue goes on, and between two looks at
/// a hand-over that was put off.
const PAUSE: Duration = Duration::from_secs(1);
/// After so many times the drain timeout, a hand-over that was put off stops waiting for calm.
const PUT_OFF_DRAINS: u32 = 6;
/// One reset can reach us twice: as the stored offset, and in the answer to a pull.
const ECHO_TIME: Duration = Duration::from_secs(2);

/// What an owner leaves behind.
pub(super) struct Parting {
    pub(super) queue: TopicQueue,
    pub(super) bookmark: Option<Bookmark>,
    /// An error means that some messages will be repeated.
    pub(super) result: Result<(), Error>,
}

#[derive(Clone, Copy, PartialEq)]
enum HandOver {
    NotWanted,
    DrainUntil(Instant),
    /// Reading goes on while the application has a message with this offset or an earlier one.
    PutOff {
        offset: i64,
        since: Instant,
    },
}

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
    commits: Commits,
    /// Where this member's last feed of the queue stood.
    bookmark: Option<Bookmark>,
    ended: EndedFeeds,
    hand_over: HandOver,
    /// When the drain for a close ends.
    close_by: Option<Instant>,
    is_wanted_back: bool,
    /// The offset that reading began at, unless a reset has moved it.
    began_at: Option<i64>,
    /// An operator's reset that came while the queue was not being read.
    early_reset: Option<i64>,
    /// The offset and the time of an operator's last reset.
    last_reset: Option<(i64, Instant)>,
}

impl Owner {
    pub(super) fn new(
        context: Arc<Context>,
        queue: TopicQueue,
        fetcher: mpsc::UnboundedSender<Change>,
        bookmark: Option<Bookmark>,
        is_alone: bool,
    ) -> Self {
        let queue = Arc::new(queue);
        let (sender, commands) = mpsc::unbounded_channel();
        Self {
            lock: QueueLock::new(context.clone(), queue.clone(), is_alone),
            commits: Commits::new(context.clone(), None, false),
            account: context.budget.account(),
            context,
            queue,
            fetcher,
            commands,
            sender,
            changed: Arc::default(),
            bookmark,
            ended: EndedFeeds::default(),
            hand_over: HandOver::NotWanted,
            close_by: None,
            is_wanted_back: false,
            began_at: None,
            early_reset: None,
            last_reset: None,
        }
    }

    pub(super) fn sender(&self) -> mpsc::UnboundedSender<Command> {
        self.sender.clone()
    }

    /// Runs until the queue is released.
    pub(super) async fn run(mut self) -> Parting {
        let mut result: Result<(), Error> = Ok(());
        loop {
            while let Some(reading) = self.acquire().await {
                result = self.read(reading).await;
            }
            self.wait_for_strays().await;
            if self.is_leaving() {
                break;
            }
        }
        self.lock.release().await;
        self.context.troubles.forget(&self.queue);
        if !self.context.troubles.has(&self.queue, Stage::Route) {
            self.context.meters.queue(&self.queue, Figures::default());
        }
        let bookmark = self.bookmark.filter(|_| !self.lock.was_shared);
        Parting { queue: (*self.queue).clone(), bookmark, result }
    }

    fn is_leaving(&self) -> bool {
        self.hand_over != HandOver::NotWanted || self.close_by.is_some()
    }

    fn hand_over_by(&self) -> Option<Instant> {
        match self.hand_over {
            HandOver::DrainUntil(by) => Some(by),
            HandOver::NotWanted | HandOver::PutOff { .. } => None,
        }
    }

    fn is_draining(&self) -> bool {
        self.hand_over_by().is_some() || self.close_by.is_some()
    }

    fn begin_hand_over(&mut self) {
        self.hand_over = HandOver::DrainUntil(Instant::now() + self.context.settings.drain_timeout);
    }

    /// A lock that has lapsed here still lasts a while on the broker, unless this member is evicted,
    /// and that keeps the next owner from overtaking a stray. If the queue comes back meanwhile, the hand-over is called off.
    async fn wait_for_strays(&mut self) {
        while let Some(due) = self.expire_strays()
            && self.close_by.is_none()
        {
            if std::mem::take(&mut self.is_wanted_back) {
                self.hand_over = HandOver::NotWanted;
                self.bookmark = None;
                self.lock.restart();
                return;
            }
            tokio::select! {
                biased;
                Some(command) = self.commands.recv() => self.obey(command, None).await,
                () = self.changed.notified() => {}
                () = sleep_until(due) => {}
            }
        }
    }

    /// Tells when the next one will be overdue, if there are any left.
    fn expire_strays(&mut self) -> Option<Instant> {
        for offset in self.ended.expire(Instant::now()) {
            self.context.events.emit(Event::Overdue { queue: (*self.queue).clone(), offset });
        }
        self.ended.next_due()
    }

    /// Waits for the lock and then for the stored offset, unless the queue is released first.
    async fn acquire(&mut self) -> Option<Reading> {
        let mut failures: u32 = 0;
        while !self.is_leaving() {
            self.context.meters.queue(&self.queue, Figures::UNKNOWN);
            self.lock.maintain().await;
            let mut wake_at: Option<Instant> = self.lock.lease.ask_at();
            if self.lock.lease.may_read(Instant::now()) {
                match self.context.load_offset(&self.queue).await {
                    Ok(stored) => return Some(self.begin(stored)),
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

    fn begin(&mut self, stored: Option<i64>) -> Reading {
        let was_shared = std::mem::take(&mut self.lock.was_shared);
        let own = self.bookmark.take().filter(|_| !was_shared);
        let reset = self.early_reset.take();
        let bookmark = reset.map_or(Bookmark::opening(stored, own), Bookmark::at);
        let offset = bookmark.offset;

        self.commits = Commits::new(self.context.clone(), stored, self.lock.lease.is_granted());
        self.began_at = reset.is_none().then_some(offset);
        let reading = self.open(bookmark, stored.is_none() && offset == 0);
        // 4.9 answers 0 where it has nothing, and then refuses an operator's reset of the group.
        reading.feed.state().committed = stored.filter(|&stored| stored == offset && stored > 0);

        let queue = (*self.queue).clone();
        self.context.events.emit(Event::Assigned { queue: queue.clone(), offset });
        if reset.is_some() {
            self.context.events.emit(Event::Reset { queue, offset, cause: ResetCause::Operator });
        }
        reading
    }

    fn open(&mut self, bookmark: Bookmark, is_first_reading: bool) -> Reading {
        let settings = &self.context.settings;
        let rules = Rules {
            ordered: settings.is_ordered(&self.queue.topic),
            retry_in_place: settings.retries_in_place(),
            ack_timeout: settings.ack_timeout,
        };
        let (queue, account) = (self.queue.clone(), self.account.clone());
        let feed = Feed::new(queue, bookmark, rules, account, self.sender(), self.changed.clone());
        self.permit_delivery(&feed);
        let mut reading =
            Reading::start(self.context.clone(), self.fetcher.clone(), feed, is_first_reading);
        self.end_with_lease(&mut reading);
        reading
    }

    fn end_with_lease(&self, reading: &mut Reading) {
        if let Some(time) = self.lock.lease.trusted_until() {
            reading.end_at(time);
        }
    }

    fn end(&mut self, reading: &mut Reading) {
        reading.end();
        self.bookmark = Some(reading.feed.state().bookmark());
        self.ended.add(reading.feed.clone());
    }

    /// Serves the queue until it is released or its lock is lost.
    async fn read(&mut self, mut reading: Reading) -> Result<(), Error> {
        loop {
            // A lock that ran out may have gone to another member and come back, so it is not
            // renewed. The stored offset must be read again.
            if self.lock.lease.may_read(Instant::now()) {
                self.lock.maintain().await;
            }
            if !self.lock.lease.may_read(Instant::now()) || reading.feed.state().backlog.has_ended()
            {
                return self.lose(reading);
            }
            self.end_with_lease(&mut reading);
            let recovery_due = self.recover(&mut reading).await;
            let stray_due = self.expire_strays();
            self.review_hand_over(&reading.feed);
            self.permit_delivery(&reading.feed);
            let upkeep_due = reading.tend().await;
            if self.may_release(&reading.feed) {
                return self.release(reading).await;
            }
            let commit_due = self.commits.tend(&reading.feed).await;

            let wake_at = earliest([
                recovery_due,
                stray_due,
                upkeep_due,
                commit_due,
                self.lock.lease.ask_at(),
                self.lock.lease.trusted_until(),
                // During a close, a hand-over may be overdue.
                self.hand_over_by()
                    .filter(|_| self.close_by.is_none() || !self.is_held(&reading.feed)),
                matches!(self.hand_over, HandOver::PutOff { .. }).then(|| Instant::now() + PAUSE),
                self.close_by,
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
    fn permit_delivery(&self, feed: &Arc<Feed>) {
        let until = if self.lock.lease.is_suspended() {
            Some(Instant::now())
        } else {
            earliest([self.lock.lease.trusted_until(), self.hand_over_by()])
        };
        let busy_keys = self.ended.keys();
        self.context.update(feed, |state| {
            state.deliver_until = until;
            state.backlog.hold_keys(busy_keys);
            if self.is_draining() {
                state.backlog.drain();
            }
        });
    }

    fn review_hand_over(&mut self, feed: &Feed) {
        if has_passed(self.hand_over_by()) && self.close_by.is_none() && self.is_held(feed) {
            let offset = feed.state().backlog.reopen();
            self.hand_over = HandOver::PutOff { offset, since: Instant::now() };
            self.context.budget.wake_fetcher();
            self.context.events.emit(Event::HandOverPutOff { queue: (*self.queue).clone() });
        }
        let HandOver::PutOff { offset, since } = self.hand_over else { return };
        // Each drain stops all keys, so the next one waits for a moment at which it is likely to succeed.
        let is_calm = feed.status().oldest_unsettled.is_none_or(|age| age < PAUSE);
        let is_time =
            is_calm || since.elapsed() >= PUT_OFF_DRAINS * self.context.settings.drain_timeout;
        if std::mem::take(&mut self.is_wanted_back) {
            self.hand_over = HandOver::NotWanted;
        } else if is_time && !self.has_strays() && !feed.state().backlog.has_unsettled_up_to(offset)
        {
            self.begin_hand_over();
        }
    }

    fn has_strays(&self) -> bool {
        self.ended.next_due().is_some()
    }

    /// Whether the next owner would overtake a message from `recv`, which cannot be cancelled.
    fn is_held(&self, feed: &Feed) -> bool {
        self.context.settings.is_ordered(&self.queue.topic)
            && (self.has_strays() || feed.state().backlog.unsettled() > feed.handlers.len())
    }

    fn may_release(&self, feed: &Feed) -> bool {
        self.is_draining() && !self.has_strays() && feed.state().is_drained()
            || has_passed(self.close_by)
            || has_passed(self.hand_over_by()) && !self.is_held(feed)
    }

    /// A command that is dropped tells its sender that the queue is not being read.
    async fn obey(&mut self, command: Command, reading: Option<&mut Reading>) {
        let now = Instant::now();
        // If the process was frozen, the queue may be another member's by now.
        match (command, reading.filter(|_| self.lock.lease.may_read(now))) {
            (Command::HandOver, _) => {
                if self.hand_over == HandOver::NotWanted {
                    self.begin_hand_over();
                }
                self.is_wanted_back = false;
            }
            (Command::Keep, _) => self.is_wanted_back = true,
            (Command::Close { by }, _) => self.close_by = earliest([self.close_by, Some(by)]),
            (Command::BrokerInterrupted, Some(reading)) => {
                self.lock.lease.ask_now(now);
                reading.doubt_broker();
            }
            (Command::Commit { done }, Some(reading)) => {
                let _ = done.send(self.commits.commit_now(&reading.feed).await);
            }
            (Command::Reset { offset, cause, done }, Some(reading)) => {
                if cause == ResetCause::Operator && self.is_echo(offset) {
                    return;
                }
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

    fn is_echo(&mut self, offset: i64) -> bool {
        let last = self.last_reset.replace((offset, Instant::now()));
        last.is_some_and(|(last, time)| last == offset && time.elapsed() < ECHO_TIME)
    }

    /// Replaces the feed, and commits. If the commit fails, it is tried again in the background.
    async fn reset(
        &mut self,
        reading: &mut Reading,
        offset: i64,
        cause: ResetCause,
    ) -> Result<(), Error> {
        self.end(reading);
        *reading = self.open(Bookmark::at(offset), false);
        self.began_at = None;
        self.context.events.emit(Event::Reset { queue: (*self.queue).clone(), offset, cause });
        self.commits.commit(&reading.feed, offset).await
    }

    /// Goes back if the broker's log disagrees with the feed. After a failure, tells when to try again.
    async fn recover(&mut self, reading: &mut Reading) -> Option<Instant> {
        let end = reading.feed.state().truncated_at?;
        match offset_after_loss(&self.context, &reading.feed, end).await {
            Ok(offset) => {
                let _ = self.reset(reading, offset, ResetCause::Truncated).await;
                None
            }
            Err(error) => {
                self.context.events.error(error);
                sleep(PAUSE).await;
                Some(Instant::now())
            }
        }
    }

    fn lose(&mut self, mut reading: Reading) -> Result<(), Error> {
        self.end(&mut reading);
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
        let cause = match reading.feed.state().backlog.is_oldest_delayed() {
            true => ", which waits for its next attempt",
            false => "; settle messages sooner, or allow a longer drain",
        };
        self.end(&mut reading);
        let feed = &reading.feed;
        let _ = timeout(CANCELLING_TIME, feed.handlers.wait()).await;

        let offset: i64 = feed.state().backlog.offset();
        let mut result = self.commits.finish(feed).await;
        if self.began_at == Some(offset) {
            // Nothing was finished, so nothing will be repeated.
            result = Ok(());
        }
        // A reset that came meanwhile has just been overwritten, and will not be told again.
        while let Ok(command) = self.commands.try_recv() {
            match command {
                Command::Reset { offset, cause: ResetCause::Operator, .. } => {
                    self.bookmark = None;
                    result = self.context.store_offset(&self.queue, offset).await;
                }
                other => self.obey(other, None).await,
            }
        }
        self.context.events.emit(Event::Revoked { queue: (*self.queue).clone(), offset });
        if result.is_ok() && !is_drained {
            let text = format!(
                "{} was given up with unfinished messages, so it will be read again from offset \
                 {offset}{cause}",
                self.queue
            );
            result = Err(Error::new(ErrorKind::Timeout, text));
        }
        result
    }
}

fn has_passed(time: Option<Instant>) -> bool {
    time.is_some_and(|time| time <= Instant::now())
}

fn never() -> Instant {
    Instant::now() + MAX_WAIT
}
