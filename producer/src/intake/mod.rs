//! Where callers hand messages to the producer's task.
//!
//! One lock covers the decision to admit a message and the list that it joins. The task swaps that
//! list out whole, so messages cross in chunks, and only the first of a chunk wakes the task.

mod budget;
mod paused;

use std::pin::pin;
use std::sync::{Arc, Mutex, MutexGuard};
use std::task::Waker;

use rktmq_client::{Error, ErrorKind};
use rktmq_protocol::{OrderKey, Queue};
use slab::Slab;
use tokio::sync::{Notify, oneshot};
use tokio::time::Instant;

use self::budget::Budget;
pub(crate) use self::budget::Limits;
use self::paused::PausedKeys;
use crate::delivery::{CHUNK, Delivery, Results};
use crate::failure::Failure;
use crate::lock;
use crate::record::{AccountId, Call, Record, Submission};

/// Gets the failures among the messages that a flush has waited for.
pub(crate) type FlushSender = oneshot::Sender<Vec<Arc<Failure>>>;

pub(crate) struct Intake {
    state: Mutex<State>,
    /// Tells the callers who wait for room to look again.
    changed: Notify,
}

struct State {
    handover: Handover,
    /// Holds the slot of the next record.
    results: Arc<Results>,
    budget: Budget,
    paused: PausedKeys,
    /// The calls with an order key that have begun and are not admitted yet.
    calls: Slab<WaitingCall>,
    /// The task's waker, while it has nothing to do.
    task: Option<Waker>,
    /// Stands in for a record's times until the task sets them. It reads the clock once a chunk.
    created: Instant,
    /// Set when the task is ending unasked. The next flush or close hears what that cost.
    last_flush: Option<oneshot::Receiver<Vec<Arc<Failure>>>>,
    has_ended: bool,
}

/// What the producer's task takes.
#[derive(Default)]
pub(crate) struct Handover {
    pub(crate) records: Vec<Record>,
    pub(crate) flushes: Vec<FlushSender>,
    /// How many records have ever been admitted.
    pub(crate) admitted: u64,
    /// Set once the producer admits no more. What has no result by then fails.
    pub(crate) close_at: Option<Instant>,
    /// How much of the memory budget is in use.
    pub(crate) used: usize,
}

struct WaitingCall {
    topic: String,
    key: OrderKey,
    /// Its key was paused while it waited, so it must fail even if the key is resumed.
    is_too_late: bool,
}

impl Intake {
    pub(crate) fn new(limits: Limits) -> Self {
        let state = State {
            handover: Handover::default(),
            results: Results::new(),
            budget: Budget::new(limits.capacity),
            paused: PausedKeys::default(),
            calls: Slab::new(),
            task: None,
            created: Instant::now(),
            last_flush: None,
            has_ended: false,
        };
        Self { state: Mutex::new(state), changed: Notify::new() }
    }

    /// Takes room for a submission, unless it would have to wait.
    pub(crate) fn try_admit(&self, submission: &Submission) -> Result<Option<Permit<'_>>, Error> {
        let mut state = lock(&self.state);
        state.check(submission, false)?;
        let account = state.budget.account_for(submission.message())?;
        // Room that an account gets back belongs to the callers in its line. A newcomer who took it
        // would overtake them, and a stream of small messages would starve a large one.
        let is_admitted = !state.budget.account(account).has_waiters()
            && state.budget.try_take(account, submission.cost as usize, false);
        Ok(is_admitted.then_some(Permit { state, account }))
    }

    /// Begins a call that has to wait before its message is admitted.
    pub(crate) fn begin_wait(&self, submission: &Submission) -> Result<Waiter<'_>, Error> {
        let mut state = lock(&self.state);
        state.check(submission, false)?;
        // The call is listed under the lock that checked its key, and before its first await. So it
        // learns of every pause, even one that is over by the time it has room.
        let call: Option<usize> = submission.key().map(|key| {
            let topic: String = submission.message().topic().into();
            state.calls.insert(WaitingCall { topic, key: key.clone(), is_too_late: false })
        });
        Ok(Waiter { intake: self, call, reserved: 0 })
    }

    /// Asks to hear when every record admitted so far has its result.
    pub(crate) fn flush(&self) -> oneshot::Receiver<Vec<Arc<Failure>>> {
        let mut state = lock(&self.state);
        let flushed = state.flush();
        wake_task(state);
        flushed
    }

    pub(crate) fn is_closed(&self) -> bool {
        lock(&self.state).handover.close_at.is_some()
    }

    /// Admits nothing more, and flushes. What has no result at `limit` fails.
    pub(crate) fn close(&self, limit: Instant) -> oneshot::Receiver<Vec<Arc<Failure>>> {
        let mut state = lock(&self.state);
        // Clones may each close with a limit of their own, and a later one must not extend it.
        let close_at = state.handover.close_at.get_or_insert(limit);
        *close_at = limit.min(*close_at);
        // Nothing is admitted from here on, so this flush covers the producer's last record.
        let flushed = state.flush();
        wake_task(state);
        self.changed.notify_waiters();
        flushed
    }

    /// As [`close`](Self::close), from the task as it ends. It must take the last handover after this.
    pub(crate) fn end(&self) {
        let flushed = self.close(Instant::now());
        let mut state = lock(&self.state);
        (state.last_flush, state.has_ended) = (Some(flushed), true);
    }

    /// Swaps what is new into `into`, whose lists must be empty. `task` is woken by the next news.
    pub(crate) fn take(&self, into: &mut Handover, task: &Waker) {
        let mut state = lock(&self.state);
        std::mem::swap(&mut state.handover.records, &mut into.records);
        std::mem::swap(&mut state.handover.flushes, &mut into.flushes);
        // The count is read under the lock of the swap, so the task holds or has settled every
        // record that it counts. Flushes and the close wait for exactly that many results.
        (into.admitted, into.close_at) = (state.handover.admitted, state.handover.close_at);
        into.used = state.budget.used;
        // Under the same lock, so any news that missed this swap finds a waker.
        state.task.get_or_insert_with(|| task.clone());
    }

    /// Gives back the room of records that have their results. The task is running, and will call
    /// [`take`](Self::take) before it sleeps, so until then callers need not wake it.
    pub(crate) fn release(&self, freed: impl Iterator<Item = (AccountId, usize)>) {
        let mut state = lock(&self.state);
        for (account, cost) in freed {
            state.budget.release(account, cost);
        }
        state.task = None;
        drop(state);
        // Whether a message fits depends on its account and its size, so the first in every line
        // must look. One waiter alone might not fit, and leave the room unused.
        self.changed.notify_waiters();
    }

    /// Pauses the order keys of failed records. Returns the records of those keys that the task
    /// has not taken yet, which must fail too.
    pub(crate) fn pause<'a>(
        &self,
        topic: &Arc<str>,
        failed: impl Iterator<Item = &'a Record>,
    ) -> Vec<Record> {
        let mut state = lock(&self.state);
        // No message may be stored after a failed one of its key. The task fails those that it
        // holds. Any other is in the handover, waits in a call, or has yet to be checked. All three
        // are stopped under one lock, so none can move on in between and be missed.
        let State { handover, paused, calls, .. } = &mut *state;
        for record in failed {
            pause_for(paused, topic, record);
        }
        let follows = |record: &mut Record| {
            *record.submission.message().topic() == **topic
                && record.key().is_some_and(|key| paused.holds_back(topic, key, record.sequence))
        };
        let followers: Vec<Record> = handover.records.extract_if(.., follows).collect();
        // If a follower was enqueued, the pause must last until `resume`, even if the message that
        // failed first was awaited.
        for record in &followers {
            pause_for(paused, topic, record);
        }
        for (_, call) in calls {
            call.is_too_late |= paused.contains(&call.topic, &call.key);
        }
        followers
    }

    /// The error for an admitted message that is held back because its key is paused.
    pub(crate) fn held_back(&self, topic: &str, key: &OrderKey) -> Error {
        lock(&self.state).paused.error(topic, key)
    }

    /// Notes that an awaited send is returning the failure of the record with this sequence number.
    pub(crate) fn acknowledge(&self, topic: &str, key: &OrderKey, sequence: u64) {
        lock(&self.state).paused.acknowledge(topic, key, sequence);
    }

    /// Pauses a key at the user's request. Records that have been admitted go on.
    pub(crate) fn pause_key(&self, topic: &str, key: &OrderKey) {
        let mut state = lock(&self.state);
        // This stages the failure of an enqueued message that comes after all admitted ones. So it
        // holds none of them back, and only `resume` ends it.
        let next: u64 = state.handover.admitted;
        state.paused.pause(&topic.into(), key, next, Call::Enqueued);
        for (_, call) in &mut state.calls {
            call.is_too_late |= call.topic == topic && call.key == *key;
        }
    }

    pub(crate) fn resume(&self, topic: &str, key: &OrderKey) {
        lock(&self.state).paused.resume(topic, key);
    }

    pub(crate) fn resume_all(&self) {
        lock(&self.state).paused = PausedKeys::default();
    }

    /// Tells the budget which queues a topic's order keys pick from.
    pub(crate) fn set_queues(&self, topic: usize, queues: &[Queue]) {
        lock(&self.state).budget.set_queues(topic, queues);
    }

    /// Forgets old pauses, and each topic without messages for which `may_forget` says yes.
    pub(crate) fn sweep(&self, may_forget: impl FnMut(usize) -> bool) {
        let mut state = lock(&self.state);
        state.budget.forget_topics(may_forget);
        state.paused.sweep();
    }

    pub(crate) fn used(&self) -> usize {
        lock(&self.state).budget.used
    }
}

impl State {
    fn flush(&mut self) -> oneshot::Receiver<Vec<Arc<Failure>>> {
        if let Some(last) = self.last_flush.take() {
            return last;
        }
        let (sender, receiver) = oneshot::channel();
        // After the task's last handover nobody would answer. Dropping the sender ends the wait.
        if !self.has_ended {
            self.handover.flushes.push(sender);
        }
        receiver
    }

    fn check(&mut self, submission: &Submission, is_too_late: bool) -> Result<(), Error> {
        if self.handover.close_at.is_some() {
            return Err(Error::new(ErrorKind::Closed, "the producer is closed"));
        }
        let topic = submission.message().topic();
        match submission.key() {
            Some(key) if is_too_late || self.paused.contains(topic, key) => {
                let error = self.paused.error(topic, key);
                // An awaited send returns this error, so its caller knows of the gap. The message
                // has no sequence number, and counts as later than every failure.
                if submission.call != Call::Enqueued {
                    self.paused.acknowledge(topic, key, u64::MAX);
                }
                Err(error)
            }
            _ => Ok(()),
        }
    }
}

fn pause_for(paused: &mut PausedKeys, topic: &Arc<str>, record: &Record) {
    if let Some(key) = record.key() {
        paused.pause(topic, key, record.sequence, record.submission.call);
    }
}

fn wake_task(mut state: MutexGuard<'_, State>) {
    // Taking the waker spares later callers the wake-up until the task has looked again. The lock
    // is released first, because the task needs it as soon as it runs.
    let task: Option<Waker> = state.task.take();
    drop(state);
    if let Some(task) = task {
        task.wake();
    }
}

/// Room for one submission. It holds the intake's lock, so it must be used at once.
#[must_use]
pub(crate) struct Permit<'a> {
    state: MutexGuard<'a, State>,
    account: AccountId,
}

impl Permit<'_> {
    pub(crate) fn admit(self, submission: Box<Submission>) -> Delivery {
        let Self { mut state, account } = self;
        // The lock has been held since the check, so no close or pause has come in between. It also
        // makes the order of the sequence numbers that of the list, on which a key's order rests.
        let (sequence, created) = (state.handover.admitted, state.created);
        let (completer, delivery) = state.results.open(sequence, submission.first.id().clone());
        state.handover.admitted += 1;
        // A record's slot is its sequence number modulo `CHUNK`, and no slot is used twice.
        if state.handover.admitted.is_multiple_of(CHUNK as u64) {
            state.results = Results::new();
        }
        state.handover.records.push(Record {
            submission,
            sequence,
            account,
            completer,
            admitted: created,
            clock_start: created,
            holds_key: false,
            history: None,
        });
        wake_task(state);
        delivery
    }
}

/// A call that waits. Dropping it leaves nothing behind.
pub(crate) struct Waiter<'a> {
    intake: &'a Intake,
    /// Its place among the calls with an order key.
    call: Option<usize>,
    reserved: usize,
}

impl<'a> Waiter<'a> {
    /// Waits for room, behind earlier callers of the same account.
    pub(crate) async fn wait(&mut self, submission: &Submission) -> Result<Permit<'a>, Error> {
        // The budget forgets no topic while someone holds one of its lines. So `account` stays
        // valid across the awaits, although this call has no room in it yet.
        let (account, line) = {
            let budget = &mut lock(&self.intake.state).budget;
            let account = budget.account_for(submission.message())?;
            (account, budget.account(account).line())
        };
        // Tokio's mutex is fair, so the account's callers try for room one at a time, in order.
        let _turn = line.lock().await;
        loop {
            // Listen before looking, or a release between the look and the wait is missed.
            let mut changed = pin!(self.intake.changed.notified());
            changed.as_mut().enable();
            if let Some(permit) = self.try_admit(submission, account)? {
                return Ok(permit);
            }
            changed.await;
        }
    }

    fn try_admit(
        &mut self,
        submission: &Submission,
        account: AccountId,
    ) -> Result<Option<Permit<'a>>, Error> {
        let (mut state, cost) = (lock(&self.intake.state), submission.cost as usize);
        let is_too_late = self.call.is_some_and(|call| state.calls[call].is_too_late);
        state.check(submission, is_too_late)?;
        if state.budget.try_take(account, cost, self.reserved > 0) {
            return Ok(Some(Permit { state, account }));
        }
        // An empty account waits only because others hold the budget. They must now leave room.
        // One that holds messages reserves nothing: it may be stuck, and would then block the rest.
        if self.reserved == 0 && state.budget.account(account).is_empty() {
            self.reserved = cost;
            state.budget.reserved += cost;
        }
        Ok(None)
    }
}

impl Drop for Waiter<'_> {
    fn drop(&mut self) {
        // A `Permit` holds this lock, so it must have been used or dropped before its waiter is.
        let mut state = lock(&self.intake.state);
        if let Some(call) = self.call {
            state.calls.remove(call);
        }
        state.budget.reserved -= self.reserved;
        drop(state);
        // Others may be waiting only because of the reservation, and no release need follow.
        if self.reserved > 0 {
            self.intake.changed.notify_waiters();
        }
    }
}
