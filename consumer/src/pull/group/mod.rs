//! The task that takes part in the group. It runs one [`Owner`] for each queue of its share.

mod copies;
mod eviction;
mod lease;
mod membership;
mod operator;
mod owner;
mod queue_lock;
mod reading;
mod share;

use std::collections::BTreeMap;
use std::pin::pin;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use futures_util::future::BoxFuture;
use futures_util::stream::{FuturesUnordered, StreamExt};
use rktmq_client::link::{GroupEvent, Registration, epoch_ms};
use rktmq_client::{Error, ErrorKind};
use rktmq_protocol::consumer::TopicQueue;
use rktmq_protocol::operator::NewOffsets;
use tokio::sync::{mpsc, watch};
use tokio::time::{Instant, sleep, timeout_at};
use tokio_util::task::{AbortOnDropHandle, TaskTracker};

use self::membership::{Hints, Membership};
use self::owner::{Owner, Parting};
use self::share::Share;
use crate::event::ResetCause;
use crate::join::{check_subscriptions, register};
use crate::operator::MAX_REQUESTS;
use crate::pull::backlog::Command;
use crate::pull::context::Context;
use crate::pull::fetch::{Change, Fetcher};
use crate::pull::progress::{Bookmark, start};
use crate::{CLOSING_TIME, crashed};

/// A close stops waiting when a message has been ready for this long, and nobody has received it.
const ABANDONED_AFTER: Duration = Duration::from_secs(1);

pub(crate) struct Group {
    context: Arc<Context>,
    fetcher: mpsc::UnboundedSender<Change>,
    fetcher_task: AbortOnDropHandle<()>,
    /// An owner stays here until it has unlocked, so a queue never has two.
    owners: BTreeMap<TopicQueue, OwnerHandle>,
    running: FuturesUnordered<BoxFuture<'static, Parting>>,
    /// Where this member stood in the queues that have left the route, and are nobody's.
    bookmarks: BTreeMap<TopicQueue, Bookmark>,
    answering: FuturesUnordered<BoxFuture<'static, ()>>,
    started_ms: i64,
}

struct OwnerHandle {
    commands: mpsc::UnboundedSender<Command>,
    is_releasing: bool,
}

/// A place in the group, and what brokers say to it.
pub(crate) struct Joined {
    registration: Registration,
    hints: Arc<Hints>,
    events: mpsc::Receiver<GroupEvent>,
}

pub(crate) async fn join(context: &Context) -> Result<Joined, Error> {
    check_subscriptions(context).await?;
    check_offset_store(context).await?;
    start::begin_all(context).await?;

    let hints = Arc::<Hints>::default();
    let heard = hints.clone();
    let (sender, events) = mpsc::channel(MAX_REQUESTS);
    let on_event = move |event: GroupEvent| match &event {
        GroupEvent::MembersChanged => heard.notice.notify_one(),
        GroupEvent::Joined(server) if !heard.note_joined(server.clone()) => {}
        _ => drop(sender.try_send(event)),
    };
    let registration = register(context, on_event).await?;
    // Until this is known, the fetcher must act as it does behind the proxy.
    let _ = context.brokers.link().capabilities().await;
    Ok(Joined { registration, hints, events })
}

/// A store that cannot be opened would otherwise leave the consumer running with nothing to read.
async fn check_offset_store(context: &Context) -> Result<(), Error> {
    let topics = context.settings.filters.keys();
    let mut queues = topics.flat_map(|topic| context.brokers.queues(topic).unwrap_or_default());
    if context.settings.is_broadcast
        && let Some(queue) = queues.next()
    {
        context.load_offset(&queue).await?;
    }
    Ok(())
}

impl Group {
    pub(crate) fn new(context: Arc<Context>) -> Self {
        let (fetcher, changes) = mpsc::unbounded_channel();
        let fetching = Fetcher::new(context.clone(), changes).run();
        Self {
            context,
            fetcher,
            fetcher_task: AbortOnDropHandle::new(tokio::spawn(fetching)),
            owners: BTreeMap::new(),
            running: FuturesUnordered::new(),
            bookmarks: BTreeMap::new(),
            answering: FuturesUnordered::new(),
            started_ms: epoch_ms(SystemTime::now()),
        }
    }

    /// Runs until a deadline for closing arrives, or until all its senders are gone.
    pub(crate) async fn run(
        mut self,
        joined: Joined,
        mut close: mpsc::UnboundedReceiver<Instant>,
    ) -> Result<(), Error> {
        let Joined { registration, hints, mut events } = joined;
        let context = self.context.clone();
        let evictions = TaskTracker::new();
        let deadline: Instant = {
            let (publish, mut shares) = watch::channel(Share::default());
            let membership = Membership::new(&context, &registration, hints, evictions.clone());
            let mut following = pin!(membership.follow(&publish));
            loop {
                tokio::select! {
                    biased;
                    deadline = close.recv() => {
                        break deadline.unwrap_or(Instant::now() + context.settings.drain_timeout);
                    }
                    _ = &mut self.fetcher_task => return Err(crashed()),
                    closed = &mut following => return Err(closed),
                    Some(event) = events.recv() => self.on_event(event),
                    Ok(()) = shares.changed() => {
                        let _ = self.fetcher.send(Change::Routes);
                        self.rebalance(&shares.borrow());
                    }
                    Some(parting) = self.running.next() => self.on_parting(parting, &shares.borrow()),
                    Some(()) = self.answering.next() => {}
                }
            }
        };

        // We leave last, so that the others find every queue committed and unlocked.
        let released = self.close_all(deadline, &mut events, &mut close);
        let result = timeout_at(deadline + CLOSING_TIME, released).await.unwrap_or_else(|_| {
            Err(Error::new(
                ErrorKind::Timeout,
                "the brokers did not confirm the last commits in time",
            ))
        });
        let Self { fetcher, fetcher_task, running, .. } = self;
        drop((fetcher, running));
        evictions.close();
        let _ = tokio::join!(registration.unregister(), fetcher_task, evictions.wait());
        result
    }

    fn rebalance(&mut self, share: &Share) {
        self.bookmarks.retain(|queue, _| !share.of_others.contains(queue));
        for (queue, owner) in &mut self.owners {
            let is_releasing = !share.queues.contains(queue);
            if std::mem::replace(&mut owner.is_releasing, is_releasing) != is_releasing {
                let command = if is_releasing { Command::HandOver } else { Command::Keep };
                let _ = owner.commands.send(command);
            }
        }
        for queue in &share.queues {
            if !self.owners.contains_key(queue) {
                let owner = Owner::new(
                    self.context.clone(),
                    queue.clone(),
                    self.fetcher.clone(),
                    self.bookmarks.remove(queue),
                    share.is_alone,
                );
                let handle = OwnerHandle { commands: owner.sender(), is_releasing: false };
                self.owners.insert(queue.clone(), handle);
                self.running.push(Box::pin(owner.run()));
            }
        }
    }

    fn on_parting(&mut self, Parting { queue, bookmark, result }: Parting, share: &Share) {
        self.owners.remove(&queue);
        if let Err(error) = result {
            self.context.events.error(error);
        }
        if let Some(bookmark) = bookmark.filter(|_| !share.of_others.contains(&queue)) {
            self.bookmarks.insert(queue.clone(), bookmark);
        }
        // The queue may have come back to us while we were giving it up.
        if share.queues.contains(&queue) {
            self.rebalance(share);
        }
    }

    fn on_event(&mut self, event: GroupEvent) {
        match event {
            GroupEvent::Joined(server) => {
                for (queue, owner) in &self.owners {
                    if self.context.brokers.master(queue).is_ok_and(|to| to.address == server) {
                        let _ = owner.commands.send(Command::BrokerInterrupted);
                    }
                }
            }
            GroupEvent::Reset(Ok(reset)) => self.reset(reset),
            GroupEvent::Reset(Err(error)) => {
                let text = format!("cannot read an operator's reset: {error}");
                self.context.events.error(Error::new(ErrorKind::BrokenResponse, text));
            }
            GroupEvent::Question(question) if self.answering.len() < MAX_REQUESTS => {
                let answer = operator::answer(self.context.clone(), self.started_ms, *question);
                self.answering.push(Box::pin(answer));
            }
            _ => {}
        }
    }

    /// A 4.9 broker stores nothing for a reset. It tells all members, and each moves its queues.
    fn reset(&mut self, reset: NewOffsets) {
        for (mut queue, offset) in reset.offsets.into_iter().filter(|(_, offset)| *offset >= 0) {
            queue.topic = self.context.brokers.link().namespace().bare(&queue.topic);
            self.bookmarks.remove(&queue);
            if let Some(owner) = self.owners.get(&queue) {
                let cause = ResetCause::Operator;
                let _ = owner.commands.send(Command::Reset { offset, cause, done: None });
            }
        }
    }

    /// Returns the first error of any queue.
    async fn close_all(
        &mut self,
        deadline: Instant,
        events: &mut mpsc::Receiver<GroupEvent>,
        close: &mut mpsc::UnboundedReceiver<Instant>,
    ) -> Result<(), Error> {
        self.close_by(deadline);
        let context = self.context.clone();
        let mut result: Result<(), Error> = Ok(());
        let mut untaken: Option<u64> = None;
        let mut check = pin!(sleep(ABANDONED_AFTER));
        while !self.running.is_empty() {
            tokio::select! {
                biased;
                Some(deadline) = close.recv() => self.close_by(deadline),
                Some(event) = events.recv() => self.on_event(event),
                Some(parting) = self.running.next() => result = result.and(parting.result),
                Some(()) = self.answering.next() => {}
                () = &mut check => {
                    // A drain by key may need more deliveries, for which someone must be receiving.
                    let before = std::mem::replace(&mut untaken, context.dispatcher.untaken());
                    let feeds = context.dispatcher.feeds();
                    let is_idle = feeds.iter().all(|feed| feed.state().backlog.is_idle());
                    if is_idle && untaken.is_some() && untaken == before {
                        self.close_by(Instant::now());
                    }
                    check.as_mut().reset(Instant::now() + ABANDONED_AFTER);
                }
            }
        }
        result
    }

    fn close_by(&self, by: Instant) {
        for owner in self.owners.values() {
            let _ = owner.commands.send(Command::Close { by });
        }
    }
}
