//! An outbox in memory, on the paused clock, whose statements can fail or run late.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::io;
use std::ops::Range;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use fastrand::Rng;
use rktmq_producer::{Message, async_trait};
use sqlx::Result;
use tokio::time::{Instant, sleep};

use crate::outbox::entry::{Entry, key_hash};
use crate::outbox::relay::store::*;
use crate::sql::{Expected, Place, millis};

/// As on MySQL, a transaction shows only some time after it has drawn its number.
const INSERT_TIME: Duration = Duration::from_secs(2);

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum State {
    Timer,
    Ready,
    Failed,
    Sent,
}

#[derive(Clone, Debug)]
pub(super) struct Row {
    pub(super) message: Message,
    pub(super) state: State,
    due_ms: i64,
    failures: i64,
    place: Option<Place>,
    pub(super) is_discarded: bool,
}

impl Row {
    fn key(&self) -> Option<i64> {
        Some(key_hash(self.message.topic(), self.message.ordered_by()?.as_str().as_bytes()))
    }
}

#[derive(Default)]
pub(super) struct Data {
    pub(super) rows: BTreeMap<i64, Row>,
    /// Each open transaction has one row, and goes by its number. It has the time of its start.
    open: BTreeMap<i64, (Row, i64)>,
    last_seq: i64,
    /// The owner, and when the lease ends.
    pub(super) lease: (i64, i64),
    queues: BTreeMap<String, QueueList>,
    /// So many statements in a hundred fail.
    pub(super) failure_rate: u32,
    pub(super) failures: u32,
}

#[derive(Clone)]
pub(super) struct Table {
    pub(super) data: Arc<Mutex<Data>>,
    random: Arc<Mutex<Rng>>,
    began: Instant,
}

impl Table {
    pub(super) fn new(random: Rng) -> Self {
        Self { data: Arc::default(), random: Arc::new(random.into()), began: Instant::now() }
    }

    fn now(&self) -> i64 {
        1_000_000 + self.began.elapsed().as_millis() as i64
    }

    /// Begins a transaction with this row.
    pub(super) fn add(&self, message: Message, delay: Option<Duration>) -> i64 {
        let (state, due_ms) = delay
            .map_or((State::Ready, 0), |it| (State::Timer, self.now() + it.as_millis() as i64));
        let mut data = self.data.lock().unwrap();
        data.last_seq += 1;
        let seq = data.last_seq;
        let row = Row { message, state, due_ms, failures: 0, place: None, is_discarded: false };
        data.open.insert(seq, (row, self.now()));
        seq
    }

    pub(super) fn end(&self, seq: i64, commits: bool) {
        let mut data = self.data.lock().unwrap();
        let row = data.open.remove(&seq).filter(|_| commits);
        data.rows.extend(row.map(|(row, _)| (seq, row)));
    }

    /// A statement that fails may have run before that, or may run much later.
    async fn run<T>(
        &self,
        statement: impl FnOnce(&mut Data, i64) -> T + Send + 'static,
    ) -> Result<T> {
        let mut random = self.random.lock().unwrap().fork();
        sleep(Duration::from_millis(random.u64(..3))).await;
        let mut data = self.data.lock().unwrap();
        if random.u32(..100) >= data.failure_rate {
            return Ok(statement(&mut data, self.now()));
        }
        data.failures += 1;
        match random.u32(..3) {
            0 => drop(statement(&mut data, self.now())),
            1 => {
                let table = self.clone();
                tokio::spawn(async move {
                    sleep(Duration::from_millis(random.u64(..3000))).await;
                    statement(&mut table.data.lock().unwrap(), table.now());
                });
            }
            _ => {}
        }
        Err(io::Error::other("the statement failed").into())
    }
}

impl Data {
    fn in_turn(&self, state: State, after: Turn, due_by: i64) -> Vec<(i64, &Row)> {
        let is_wanted = |(seq, row): &(i64, &Row)| {
            row.state == state && (row.due_ms, *seq) > after && row.due_ms <= due_by
        };
        let mut rows: Vec<(i64, &Row)> =
            self.rows.iter().map(|(seq, row)| (*seq, row)).filter(is_wanted).collect();
        rows.sort_by_key(|(seq, row)| (row.due_ms, *seq));
        rows
    }

    /// `change` returns whether the row stays.
    fn change(
        &mut self,
        version: Version,
        states: &[State],
        change: impl FnOnce(&mut Row) -> bool,
    ) {
        let Some(row) = self.rows.get_mut(&version.seq) else { return };
        if row.failures == version.failures && states.contains(&row.state) && !change(row) {
            self.rows.remove(&version.seq);
        }
    }
}

/// Is told the time, and says whether the row stays.
type Update = Box<dyn FnOnce(&mut Row, i64) -> bool + Send>;

/// A change to one row, which a late statement can own.
type Edit = (Version, &'static [State], Update);

fn edits(change: Change<'_>) -> Vec<Edit> {
    const UNSENT: &[State] = &[State::Ready, State::Failed];
    let set = |state: State, due: Box<dyn Fn(i64) -> i64 + Send>, place: Option<Place>| -> Update {
        Box::new(move |row, now| {
            row.failures += i64::from(state != State::Sent);
            row.state = state;
            row.due_ms = due(now);
            row.place = place;
            true
        })
    };
    let delete = |rows: &[Version], states| {
        Vec::from_iter(rows.iter().map(|row| -> Edit { (*row, states, Box::new(|_, _| false)) }))
    };
    let unsend = |rows: &[Version], state, due: i64| {
        Vec::from_iter(rows.iter().map(|row| -> Edit {
            (*row, &[State::Sent], set(state, Box::new(move |_| due), None))
        }))
    };
    match change {
        Change::Sent { rows, is_run } => Vec::from_iter(rows.iter().map(|(row, place)| {
            (
                *row,
                UNSENT,
                set(
                    State::Sent,
                    Box::new(move |now| (now | 1) - i64::from(is_run)),
                    Some(place.clone()),
                ),
            )
        })),
        Change::Failed(failures) => {
            Vec::from_iter(failures.iter().map(|&Failure { head, pause, .. }| {
                (
                    head.version(),
                    UNSENT,
                    set(State::Failed, Box::new(move |now| now + pause.as_millis() as i64), None),
                )
            }))
        }
        Change::Discarded(rows) => delete(rows, UNSENT),
        Change::Delivered(rows) => delete(rows, &[State::Sent]),
        Change::Lost(rows) => unsend(rows, State::Ready, 0),
        Change::Parked(rows) => unsend(rows, State::Failed, i64::MAX),
        Change::Queues { .. } | Change::Absence { .. } => Vec::new(),
    }
}

fn unsent((seq, row): (i64, &Row), is_whole: bool) -> Unsent {
    let bytes = row.message.body().len();
    let (failures, due_ms, is_retry) = (row.failures, row.due_ms, row.state == State::Failed);
    let entry = Entry { message: row.message.clone(), is_intercepted: false };
    let content = match bytes {
        _ if row.is_discarded => Content::Discarded,
        4097.. if !is_whole => Content::Outline(entry),
        _ => Content::Whole(entry),
    };
    Unsent { head: Head { seq, failures, due_ms, key: row.key(), is_retry, bytes }, content }
}

#[async_trait]
impl Store for Table {
    async fn lease(&self, holder: i64, owner: i64, time: Duration, may_take: bool) -> Result<bool> {
        self.run(move |data, now| {
            let is_free = data.lease.0 == holder || may_take && data.lease.1 <= now;
            if is_free {
                data.lease = (owner, now + time.as_millis() as i64);
            }
            is_free
        })
        .await
    }

    async fn change(&self, owner: i64, change: Change<'_>) -> Result<()> {
        let list = match change {
            Change::Queues { topic, queues } => {
                Some((topic.to_owned(), QueueList { queues: queues.to_vec(), absent_for: None }))
            }
            _ => None,
        };
        let edits = edits(change);
        if edits.is_empty() && list.is_none() {
            return Ok(());
        }
        self.run(move |data, now| {
            if data.lease.0 != owner {
                return Err(io::Error::other("another relay has taken the lease").into());
            }
            data.queues.extend(list);
            for (version, states, edit) in edits {
                data.change(version, states, |row| edit(row, now));
            }
            Ok(())
        })
        .await?
    }

    async fn unsent(&self, selection: Selection<'_>, limit: usize) -> Result<Vec<Unsent>> {
        let is_whole = matches!(selection, Selection::Whole(_));
        let is_wanted: Box<dyn Fn(i64, &Row) -> bool + Send> = match selection {
            Selection::Retries(after) => {
                let due = move |data: &mut Data, now| {
                    data.in_turn(State::Failed, after, now)
                        .into_iter()
                        .take(limit)
                        .map(|row| unsent(row, false))
                        .collect()
                };
                return self.run(due).await;
            }
            Selection::Ready(numbers, topic) => {
                let topic = topic.map(String::from);
                let has_topic = move |row: &Row| {
                    topic.as_ref().is_none_or(|topic| topic == row.message.topic())
                };
                Box::new(move |seq, row| {
                    row.state == State::Ready && numbers.contains(&seq) && has_topic(row)
                })
            }
            Selection::Among(numbers) | Selection::Whole(numbers) => {
                let numbers = BTreeSet::from_iter(numbers.iter().copied());
                Box::new(move |seq, row| {
                    numbers.contains(&seq)
                        && (row.state == State::Ready || is_whole && row.state == State::Failed)
                })
            }
        };
        self.run(move |data, _| {
            let rows = data.rows.iter().filter(|(seq, row)| is_wanted(**seq, row));
            rows.take(limit).map(|(seq, row)| unsent((*seq, row), is_whole)).collect()
        })
        .await
    }

    async fn ready(&self, numbers: Range<i64>, limit: usize) -> Result<Vec<i64>> {
        let rows = self.unsent(Selection::Ready(numbers, None), limit).await?;
        Ok(rows.iter().map(|row| row.head.seq).collect())
    }

    async fn highest(&self, from: i64) -> Result<i64> {
        self.run(move |data, _| data.rows.keys().next_back().map_or(from, |&seq| seq.max(from)))
            .await
    }

    fn insert_time(&self) -> Duration {
        INSERT_TIME
    }

    async fn writers(&self, _holes: &[Range<i64>]) -> Result<BTreeSet<i64>> {
        self.run(|data, now| {
            let known =
                data.open.iter().filter(|(_, (_, since))| now - since >= millis(INSERT_TIME));
            known.map(|(seq, _)| *seq).collect()
        })
        .await
    }

    async fn first_failed(&self, _keys: &[i64]) -> Result<HashMap<i64, i64>> {
        self.run(|data, _| {
            let failed = data.rows.iter().rev().filter(|(_, row)| row.state == State::Failed);
            failed.filter_map(|(seq, row)| Some((row.key()?, *seq))).collect()
        })
        .await
    }

    async fn sent(&self, after: Turn, age: Duration) -> Result<Vec<SentRow>> {
        self.run(move |data, now| {
            let due_by = if age.is_zero() { i64::MAX } else { now - age.as_millis() as i64 };
            let sent = |(seq, row): (i64, &Row)| SentRow {
                version: Version { seq, failures: row.failures },
                sent_ms: row.due_ms,
                age: Duration::from_millis((now - row.due_ms).max(0) as u64),
                is_ordered: row.key().is_some(),
                was_missed: false,
                message: Expected {
                    topic: row.message.topic().into(),
                    id: row.message.chosen_id().unwrap().into(),
                    place: row.place.clone().unwrap(),
                    is_exact: true,
                },
            };
            data.in_turn(State::Sent, after, due_by).into_iter().take(MAX_ROWS).map(sent).collect()
        })
        .await
    }

    async fn queue_lists(&self) -> Result<Vec<(String, QueueList)>> {
        self.run(|data, _| data.queues.clone().into_iter().collect()).await
    }

    async fn start_timers(&self, _after: Turn) -> Result<Started> {
        self.run(|data, now| {
            let mut numbers = Vec::new();
            for (seq, row) in data
                .rows
                .iter_mut()
                .filter(|(_, row)| row.state == State::Timer && row.due_ms <= now)
            {
                row.state = State::Ready;
                row.due_ms = 0;
                numbers.push(*seq);
            }
            Started { numbers, next: None }
        })
        .await
    }

    async fn normalize(&self) -> Result<()> {
        Ok(())
    }

    async fn prune(&self, _retention: Duration) -> Result<()> {
        Ok(())
    }
}
