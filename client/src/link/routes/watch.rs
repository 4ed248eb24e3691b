//! A user's hold on one topic's route, and how it asks for lookups.

use std::sync::{Arc, Mutex, Weak};
use std::time::Duration;

use tokio::sync::{Notify, watch};
use tokio::time::Instant;

use super::reader_view::ReaderView;
use super::route::Route;
use crate::error::Error;
use crate::link::requester::closed;
use crate::lock;

/// The least time between two lookups that failures ask for.
const MIN_INTERVAL: Duration = Duration::from_secs(1);

pub(super) type Answer = Result<Arc<Route>, Error>;

/// What the latest lookup of a topic found.
#[derive(Clone, Default)]
pub(super) struct Answers {
    pub(super) plain: Option<Answer>,
    /// `None` until a sender has asked for it.
    pub(super) for_sender: Option<Answer>,
    /// `None` while no consumer watches the topic.
    pub(super) for_reader: Option<Answer>,
    /// How many lookups have ended.
    pub(super) lookups: u64,
}

/// What the watches of a topic share with the task that looks it up.
pub(super) struct Entry {
    pub(super) answers: watch::Receiver<Answers>,
    pub(super) schedule: Mutex<Schedule>,
    pub(super) rescheduled: Notify,
}

pub(super) struct Schedule {
    /// How many lookups have started, and when the last one did.
    pub(super) lookups: u64,
    pub(super) started_at: Instant,
    pub(super) due: Instant,
    pub(super) has_sender: bool,
    /// It lives as long as a consumer's watch does, so the next consumer starts afresh.
    pub(super) reader_view: Weak<Mutex<ReaderView>>,
    /// The sender's view is to forget what it remembers.
    pub(super) reset: bool,
    /// When a watch was last dropped.
    pub(super) used_at: Instant,
}

impl Entry {
    fn look_up_by(&self, schedule: &mut Schedule, time: Instant) {
        if time < schedule.due {
            schedule.due = time;
            self.rescheduled.notify_one();
        }
    }
}

/// Which of a topic's answers a watch gives.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum View {
    Plain,
    Sender,
    Reader,
}

/// A topic's route, which the client keeps fresh for as long as a watch lives. All that time, the
/// route's brokers get the client's heartbeats. Name servers that fail leave the last route in place.
#[derive(Clone)]
pub struct RouteWatch {
    entry: Arc<Entry>,
    answers: watch::Receiver<Answers>,
    view: View,
    _reader_view: Option<Arc<Mutex<ReaderView>>>,
    /// What [`update`](Self::update) last returned.
    seen: Option<Answer>,
}

impl RouteWatch {
    pub(super) fn new(entry: Arc<Entry>, view: View) -> Self {
        let mut schedule = lock(&entry.schedule);
        schedule.has_sender |= view == View::Sender;
        let mut reader_view = None;
        if view == View::Reader {
            let shared = reader_view.insert(schedule.reader_view.upgrade().unwrap_or_default());
            schedule.reader_view = Arc::downgrade(shared);
        }
        drop(schedule);
        let mut answers = entry.answers.clone();
        answers.mark_changed();
        Self { entry, answers, view, _reader_view: reader_view, seen: None }
    }

    /// The latest answer, if there has been one. A route is the same `Arc` until it changes.
    pub fn current(&self) -> Option<Result<Arc<Route>, Error>> {
        self.pick(&self.answers.borrow()).clone()
    }

    /// The current route, or else the answer to a lookup that all callers share.
    pub async fn get(&self) -> Result<Arc<Route>, Error> {
        let ended: u64 = {
            let answers = self.answers.borrow();
            if let Some(Ok(route)) = self.pick(&answers) {
                return Ok(route.clone());
            }
            answers.lookups
        };
        self.answer_after(ended).await
    }

    /// The answer to a lookup that starts after this call.
    pub async fn refresh(&self) -> Result<Arc<Route>, Error> {
        let started: u64 = lock(&self.entry.schedule).lookups;
        self.answer_after(started).await
    }

    /// The latest answer, if it differs from the last one that this method returned.
    /// It takes no lock unless there has been a lookup.
    pub fn update(&mut self) -> Option<Result<Arc<Route>, Error>> {
        if self.answers.has_changed().is_ok_and(|changed| !changed) {
            return None;
        }
        self.answers.mark_unchanged();
        let answer = self.current()?;
        let is_same = match (&self.seen, &answer) {
            (Some(Ok(old)), Ok(new)) => Arc::ptr_eq(old, new),
            (Some(Err(old)), Err(new)) => old.kind() == new.kind(),
            _ => false,
        };
        (!is_same).then(|| self.seen.insert(answer).clone())
    }

    /// Waits for the next [`update`](Self::update). After the client has closed, it waits for ever.
    pub async fn changed(&mut self) -> Result<Arc<Route>, Error> {
        loop {
            if let Some(answer) = self.update() {
                return answer;
            }
            match self.answers.changed().await {
                Ok(()) => self.answers.mark_changed(),
                Err(_) => std::future::pending().await,
            }
        }
    }

    /// Reports that the route led to a failure, so that it is read again within a second.
    pub fn suspect(&self) {
        let mut schedule = lock(&self.entry.schedule);
        let soonest = schedule.started_at + MIN_INTERVAL;
        self.entry.look_up_by(&mut schedule, soonest);
    }

    /// Has the next lookup start from nothing: no broker is kept and no route stays borrowed.
    pub(crate) fn reset(&self) {
        lock(&self.entry.schedule).reset = true;
    }

    /// Waits for a lookup whose number is above `number`, and starts one if need be.
    async fn answer_after(&self, mut number: u64) -> Answer {
        let mut answers = self.answers.clone();
        loop {
            {
                let mut schedule = lock(&self.entry.schedule);
                if schedule.lookups <= number {
                    self.entry.look_up_by(&mut schedule, Instant::now());
                }
            }
            let found = answers.wait_for(|found| found.lookups > number).await;
            let found = found.map_err(|_| closed())?;
            match self.pick(&found) {
                Some(answer) => return answer.clone(),
                // That lookup began before anybody had asked for this view.
                None => number = found.lookups,
            }
        }
    }

    fn pick<'a>(&self, answers: &'a Answers) -> &'a Option<Answer> {
        match self.view {
            View::Plain => &answers.plain,
            View::Sender => &answers.for_sender,
            View::Reader => &answers.for_reader,
        }
    }
}

impl Drop for RouteWatch {
    fn drop(&mut self) {
        lock(&self.entry.schedule).used_at = Instant::now();
    }
}

impl std::fmt::Debug for RouteWatch {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_tuple("RouteWatch").field(&self.current()).finish()
    }
}
