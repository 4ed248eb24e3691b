//! All that the relay asks of the database. The simulation has a table of its own behind this.

use std::collections::{BTreeSet, HashMap};
use std::ops::Range;
use std::time::Duration;

use rktmq_producer::{Queue, async_trait};
use sqlx::Result;

use crate::outbox::entry::Entry;
use crate::sql::{Expected, Place};

/// A row's `due_ms` and `seq`, by which the index of states sorts.
pub(super) type Turn = (i64, i64);
pub(super) const FIRST_TURN: Turn = (i64::MIN, i64::MIN);
/// The most rows of one statement.
pub(super) const MAX_ROWS: usize = 2000;

/// A row as it was read. Every failure and every loss raises `failures`, and a change applies only
/// if that is still the same. So a statement that runs late, or twice, changes nothing.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Version {
    pub(super) seq: i64,
    pub(super) failures: i64,
}

/// What the relay needs to know of an unsent row once its message is on its way.
#[derive(Clone, Copy, Debug)]
pub(super) struct Head {
    pub(super) seq: i64,
    pub(super) failures: i64,
    pub(super) due_ms: i64,
    /// The hash of the topic and the order key, if there is one.
    pub(super) key: Option<i64>,
    /// Whether the row is `failed`, and not `ready`.
    pub(super) is_retry: bool,
    pub(super) bytes: usize,
}

impl Head {
    pub(super) fn version(&self) -> Version {
        Version { seq: self.seq, failures: self.failures }
    }
}

pub(super) struct Unsent {
    pub(super) head: Head,
    pub(super) content: Content,
}

pub(super) enum Content {
    Whole(Entry),
    /// A large message, without its body and its properties.
    Outline(Entry),
    Discarded,
    Damaged(String),
}

pub(super) enum Selection<'a> {
    /// The `ready` rows with these numbers, lowest first, and only this topic's if one is given.
    Ready(Range<i64>, Option<&'a str>),
    /// Those of these rows that are `ready`, lowest first.
    Among(&'a [i64]),
    /// The `failed` rows that are due, after this turn.
    Retries(Turn),
    /// Those of these rows that are `ready` or `failed`. Only this gives no outlines.
    Whole(&'a [i64]),
}

/// A row that a broker has acknowledged.
#[derive(Clone)]
pub(super) struct SentRow {
    pub(super) version: Version,
    pub(super) sent_ms: i64,
    pub(super) age: Duration,
    pub(super) is_ordered: bool,
    /// An earlier copy was acknowledged too, and was not found.
    pub(super) was_missed: bool,
    pub(super) message: Expected,
}

impl SentRow {
    pub(super) fn turn(&self) -> Turn {
        (self.sent_ms, self.version.seq)
    }
}

pub(super) struct Failure {
    pub(super) head: Head,
    pub(super) error: String,
    /// Until its next attempt.
    pub(super) pause: Duration,
}

/// One change to the table.
pub(super) enum Change<'a> {
    /// The rows of a *run* were stored so quickly that no broker can have restarted meanwhile, so the
    /// last in each queue vouches for the others. They get one even time, and other rows an odd one.
    Sent {
        rows: &'a [(Version, Place)],
        is_run: bool,
    },
    Failed(&'a [Failure]),
    Discarded(&'a [Version]),
    Delivered(&'a [Version]),
    /// These `sent` rows are `ready` again.
    Lost(&'a [Version]),
    /// These `sent` rows are `failed`, hold up no key, and wait for an operator.
    Parked(&'a [Version]),
    Queues {
        topic: &'a str,
        queues: &'a [Queue],
    },
    /// A broker of the topic's list is missing from now on, or none is any more.
    Absence {
        topic: &'a str,
        has_begun: bool,
    },
}

/// The queues from which a topic's order keys pick.
#[derive(Clone, Default)]
pub(super) struct QueueList {
    pub(super) queues: Vec<Queue>,
    /// How long ago a relay first missed one of their brokers.
    pub(super) absent_for: Option<Duration>,
}

/// What a page of timers led to.
#[derive(Default)]
pub(super) struct Started {
    /// The rows that are `ready` now, lowest first.
    pub(super) numbers: Vec<i64>,
    /// Where to go on, if more may be due.
    pub(super) next: Option<Turn>,
}

#[async_trait]
pub(super) trait Store: Send + Sync {
    /// Gives the lease to `owner` for this long, if `holder` has it, or if it `may_take` one that has
    /// expired.
    async fn lease(&self, holder: i64, owner: i64, time: Duration, may_take: bool) -> Result<bool>;

    /// Fails unless `owner` has the lease.
    async fn change(&self, owner: i64, change: Change<'_>) -> Result<()>;

    async fn unsent(&self, selection: Selection<'_>, limit: usize) -> Result<Vec<Unsent>>;

    /// The lowest of these numbers whose rows are `ready`.
    async fn ready(&self, numbers: Range<i64>, limit: usize) -> Result<Vec<i64>>;

    /// The highest number in the table, if that is above `from`.
    async fn highest(&self, from: i64) -> Result<i64>;

    /// How long after drawing its number a row may still be unknown to [`writers`](Self::writers).
    fn insert_time(&self) -> Duration;

    /// A number for each open transaction that may have a row in these holes. They are sorted.
    async fn writers(&self, holes: &[Range<i64>]) -> Result<BTreeSet<i64>>;

    /// The number of the first `failed` row of each of these keys that has one.
    async fn first_failed(&self, keys: &[i64]) -> Result<HashMap<i64, i64>>;

    /// Up to [`MAX_ROWS`] after this turn, which were sent at least `age` ago.
    async fn sent(&self, after: Turn, age: Duration) -> Result<Vec<SentRow>>;

    async fn queue_lists(&self) -> Result<Vec<(String, QueueList)>>;

    /// Makes a page of due timers `ready`.
    async fn start_timers(&self, after: Turn) -> Result<Started>;

    /// Makes `held` rows `ready`, and makes timers of `ready` rows that have a due time.
    async fn normalize(&self) -> Result<()>;

    /// Deletes the timers that were cancelled longer ago than this.
    async fn prune(&self, retention: Duration) -> Result<()>;
}
