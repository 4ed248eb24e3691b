//! The members of a simulated group, and their handlers.

use std::sync::{Arc, Mutex};

use fastrand::Rng;
use rktmq_consumer::{BoxError, Consumer, Envelope, Event, Filter, Outcome, ResetCause, Start};
use rktmq_consumer::{StoredMessage, TopicQueue};
use tokio::task::JoinSet;
use tokio::time::sleep;
use tokio_util::task::AbortOnDropHandle;

use super::audit::{Entry, Spot};
use super::journal::Journal;
use super::{MAX_ATTEMPTS, MAX_BYTES, Simulation};
use crate::rig::*;

pub(super) struct Running {
    pub(super) member: Member,
    /// It has another filter than the rest, which accepts the same messages.
    pub(super) is_canary: bool,
    /// Only `run` can cancel a handler.
    uses_run: bool,
    receiver: AbortOnDropHandle<()>,
}

impl Simulation {
    /// Returns the new member's number.
    pub(super) async fn join(&mut self, is_canary: bool) -> Result<u32, String> {
        self.joins += 1;
        let (number, journal) = (self.joins, self.journal.clone());
        let id = format!("{}-{number}", self.random.alphabetic());
        let tags = if is_canary { vec!["paid", "refunded"] } else { vec!["paid"] };
        let (ack_timeout, drain_timeout) = if self.is_planned { (2, 40) } else { (45, 3) };
        let pops = self.pops;
        let joined = self.rig.join(&id, |consumer| {
            let consumer = if pops { consumer.pop() } else { consumer };
            consumer
                .subscribe(TOPIC, Filter::tags(tags))
                .replace_subscriptions(is_canary)
                // The first member finds the topic empty, so every message must be read.
                .start(if number == 1 || self.is_planned { Start::Latest } else { Start::Earliest })
                .order(self.order.clone())
                .max_attempts(MAX_ATTEMPTS)
                .max_bytes(MAX_BYTES)
                .ack_timeout(secs(ack_timeout))
                .drain_timeout(secs(drain_timeout))
                .on_event(move |event| note_event(&journal, number, event))
        });
        let member = joined.await.map_err(|error| format!("a member cannot join: {error}"))?;
        let handlers = Arc::new(Handlers {
            member: number,
            journal: self.journal.clone(),
            random: self.random.fork().into(),
            may_be_slow: !self.is_planned,
        });
        let uses_run = self.random.bool();
        let consumer = member.consumer.clone();
        let receiver = AbortOnDropHandle::new(match uses_run {
            true => tokio::spawn(handlers.run(consumer)),
            false => tokio::spawn(handlers.receive(consumer)),
        });
        self.members.insert(number, Running { member, is_canary, uses_run, receiver });
        Ok(number)
    }

    pub(super) fn close(&mut self, number: u32) {
        let Running { member, uses_run, receiver, .. } = self.members.remove(&number).unwrap();
        let is_planned = self.is_planned;
        if !is_planned && !uses_run {
            self.journal.write(Entry::Abandons { member: number });
        }
        self.leaving.spawn(async move {
            let closed = member.close().await;
            if let Some(error) = closed.err().filter(|_| is_planned) {
                let is_for_a_retry = error.to_string().ends_with("waits for its next attempt");
                assert!(is_for_a_retry, "{error}");
            }
            receiver.await.unwrap();
        });
    }
}

fn note_event(journal: &Journal, member: u32, event: &Event) {
    journal.log(format_args!("member {member}: {event}"));
    match event {
        Event::Damaged { queue, offset, .. } => {
            journal.note("a damaged record");
            journal.write(Entry::ReportedDamage((queue.clone(), *offset)));
        }
        Event::Revoked { queue, offset, .. } => {
            journal.write(Entry::GaveUp((queue.clone(), *offset)))
        }
        Event::Lost { .. } => {
            journal.note("a lost lock");
            journal.write(Entry::Lost { member });
        }
        Event::Reset { cause: ResetCause::Truncated, .. } => journal.note("a new topic"),
        Event::Reset { cause: ResetCause::Operator, .. } => journal.note("a reset"),
        Event::Overdue { .. } => journal.note("an overdue message"),
        _ => {}
    }
    if let Event::Lost { queue, .. } | Event::Reset { queue, .. } = event
        && journal.is_handling(member, queue)
    {
        journal.note("a feed that ended under a handler");
    }
}

struct Handlers {
    member: u32,
    journal: Arc<Journal>,
    random: Mutex<Rng>,
    /// Some take longer than a drain, and longer than a lock lasts without renewal.
    may_be_slow: bool,
}

impl Handlers {
    async fn run(self: Arc<Self>, consumer: Consumer) {
        let handler = move |message: Envelope| {
            let call = self.begin(&message, message.queue(), message.attempt());
            async move {
                let cancellation = Cancellation(&call.handlers.journal);
                let Some(outcome) = call.handlers.work(call.number).await else {
                    return std::future::pending().await;
                };
                std::mem::forget(cancellation);
                let is_ack = outcome == Outcome::Ack;
                call.settle(if is_ack { Outcome::Ack } else { Outcome::Retry });
                if is_ack { Ok(()) } else { Err(BoxError::from("it failed")) }
            }
        };
        consumer.run(1000, handler).await;
    }

    async fn receive(self: Arc<Self>, consumer: Consumer) {
        let mut tasks = JoinSet::new();
        while let Some(message) = consumer.recv().await {
            let call = self.begin(&message, message.queue(), message.attempt());
            tasks.spawn(async move {
                let Some(outcome) = call.handlers.work(call.number).await else {
                    drop(call);
                    return sleep(secs(60)).await;
                };
                call.settle(outcome);
                match outcome {
                    Outcome::Ack => message.ack(),
                    Outcome::DeadLetter => message.dead_letter(),
                    Outcome::RetryAfter(delay) => message.retry_after(delay),
                    _ => drop(message),
                }
            });
        }
        tasks.join_all().await;
    }

    fn begin(self: &Arc<Self>, message: &StoredMessage, queue: &TopicQueue, attempt: u32) -> Call {
        let (member, number) = (self.member, number(message));
        let spot = (queue.clone(), message.queue_offset);
        self.journal.write(Entry::Delivered { member, number, spot: spot.clone(), attempt });
        Call { handlers: self.clone(), number, spot, outcome: None }
    }

    /// `None` if the handler never settles the message.
    async fn work(&self, number: u32) -> Option<Outcome> {
        let mut random = self.random.lock().unwrap().fork();
        let is_slow = self.may_be_slow && random.u32(..60) == 0;
        sleep(ms(random.u64(..if is_slow { 40_000 } else { 400 }))).await;
        Some(match random.u32(..100) {
            // Some messages can never succeed.
            _ if number % 101 == 50 => Outcome::Retry,
            0 if !is_slow => return None,
            1 => Outcome::DeadLetter,
            2..5 => Outcome::Retry,
            5..8 => Outcome::RetryAfter(ms(500)),
            _ => Outcome::Ack,
        })
    }
}

/// A handler, from its start until it is dropped.
struct Call {
    handlers: Arc<Handlers>,
    number: u32,
    spot: Spot,
    outcome: Option<Outcome>,
}

impl Call {
    fn settle(mut self, outcome: Outcome) {
        self.outcome = Some(outcome);
    }
}

impl Drop for Call {
    fn drop(&mut self) {
        let Handlers { member, journal, .. } = &*self.handlers;
        let (member, number, spot) = (*member, self.number, self.spot.clone());
        journal.write(match self.outcome {
            Some(outcome) => Entry::Settled { member, number, spot, outcome },
            None => Entry::Dropped { member, number, spot },
        });
    }
}

struct Cancellation<'a>(&'a Journal);

impl Drop for Cancellation<'_> {
    fn drop(&mut self) {
        self.0.note("a cancelled handler");
    }
}
