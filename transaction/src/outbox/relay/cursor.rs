//! How far the relay has read, and where rows may still appear behind it.
//!
//! Reading from the lowest number each time would walk over every row that waits for a sick
//! destination, and over every deleted row that an old snapshot keeps. But a transaction draws its
//! numbers before it commits, so a number that was missing may yet appear. Such a *hole* is watched
//! until every transaction that could fill it has ended.
//!
//! Order rests on this: if a row's transaction began after another had committed, then whoever sees
//! the later row, and looks at the holes afterwards, sees the earlier one too.

use std::collections::BTreeSet;
use std::ops::Range;
use std::time::Duration;

use sqlx::Result;
use tokio::time::Instant;

use super::store::{MAX_ROWS, Selection, Store, Unsent};

/// The time between two looks at who is writing.
const LOOK_INTERVAL: Duration = Duration::from_millis(250);

pub(super) struct Cursor {
    /// Every `ready` row below this was given out, unless it lies in a hole.
    position: i64,
    /// Sorted.
    holes: Vec<Range<i64>>,
    /// No open transaction has a number below this.
    settled: i64,
    /// The highest number at the last look.
    highest: i64,
    /// A row up to this number cannot follow one that has appeared in a hole unseen.
    checked: i64,
    looked_at: Option<Instant>,
    /// The time of an earlier look, and the position then.
    marked: Option<(Instant, i64)>,
    /// The numbers below this will be settled when these writers have ended.
    awaited: Option<(i64, BTreeSet<i64>)>,
    has_reached_end: bool,
}

/// Some rows, lowest first.
pub(super) struct Page {
    pub(super) rows: Vec<Unsent>,
    /// There were no more.
    is_last: bool,
    /// How many of them, at the start, were all that had appeared in holes.
    all_late: Option<usize>,
}

impl Cursor {
    pub(super) fn new() -> Self {
        Self {
            position: 0,
            holes: Vec::new(),
            settled: 0,
            highest: 0,
            checked: 0,
            looked_at: None,
            marked: None,
            awaited: None,
            has_reached_end: false,
        }
    }

    pub(super) fn position(&self) -> i64 {
        self.position
    }

    /// Whether this row will not be given out by the cursor.
    pub(super) fn has_passed(&self, seq: i64) -> bool {
        seq < self.position && !is_among(&self.holes, seq)
    }

    /// Whether the `ready` rows that a failed row with this number must follow were given out.
    pub(super) fn has_reached(&self, seq: i64) -> bool {
        self.has_reached_end || seq < self.position
    }

    /// The next rows. They count as given out only after [`advance`](Self::advance).
    pub(super) async fn read(&mut self, store: &dyn Store, limit: usize) -> Result<Page> {
        let has_looked = self.look(store).await?;
        let rows = store.unsent(Selection::Ready(self.position..i64::MAX, None), limit).await?;
        let is_last = rows.len() < limit;
        let newest = rows.last().map_or(0, |row| row.head.seq);
        // In the middle of a backlog, the holes need not be searched for each page.
        if self.holes.is_empty() || !has_looked && !is_last && newest <= self.checked {
            return Ok(Page { rows, is_last, all_late: None });
        }

        let numbers = self.find_late(store, limit).await?;
        let mut late = match numbers.is_empty() {
            true => Vec::new(),
            false => store.unsent(Selection::Among(&numbers), limit).await?,
        };
        if numbers.len() >= limit {
            self.checked = 0;
            return Ok(Page { rows: late, is_last: false, all_late: None });
        }
        let all_late = Some(late.len());
        late.extend(rows);
        Ok(Page { rows: late, is_last, all_late })
    }

    /// These first rows of the page were given out. Returns whether there may be more.
    pub(super) fn advance(&mut self, page: &Page, given: &[i64]) -> bool {
        for &seq in given {
            self.pass(seq);
        }
        match page.all_late {
            Some(count) if given.len() >= count => {
                self.checked = self.highest;
                self.holes.retain(|hole| hole.end > self.settled);
            }
            Some(_) => self.checked = 0,
            None => {}
        }
        let is_at_end = page.is_last && page.rows.is_empty();
        self.has_reached_end |= is_at_end;
        !is_at_end
    }

    fn pass(&mut self, seq: i64) {
        if seq >= self.position {
            let hole = self.position.max(self.settled)..seq;
            self.holes.extend(Some(hole).filter(|hole| !hole.is_empty()));
            self.position = seq.saturating_add(1);
        } else if is_among(&self.holes, seq) {
            let index = self.holes.partition_point(|hole| hole.end <= seq);
            let rest = [self.holes[index].start..seq, seq + 1..self.holes[index].end];
            self.holes.splice(index..=index, rest.into_iter().filter(|hole| !hole.is_empty()));
        }
    }

    /// Up to `limit` rows that have appeared in holes.
    async fn find_late(&self, store: &dyn Store, limit: usize) -> Result<Vec<i64>> {
        let mut late = Vec::new();
        let mut holes = &self.holes[..];
        let mut from = 0;
        while let (Some(first), Some(last)) = (holes.first(), holes.last())
            && late.len() < limit
        {
            // One query for all holes, since the rows between them are few unless one is sick.
            let found = store.ready(first.start.max(from)..last.end, MAX_ROWS).await?;
            late.extend(found.iter().filter(|&&seq| is_among(holes, seq)));
            let Some(&newest) = found.get(MAX_ROWS - 1) else { break };
            from = newest + 1;
            holes = &holes[holes.partition_point(|hole| hole.end <= from)..];
        }
        late.truncate(limit);
        Ok(late)
    }

    /// Finds out which holes can no longer be filled, if it is time to.
    async fn look(&mut self, store: &dyn Store) -> Result<bool> {
        if self.holes.is_empty() || self.looked_at.is_some_and(|at| at.elapsed() < LOOK_INTERVAL) {
            return Ok(false);
        }
        let asked_at = Instant::now();
        let writers = store.writers(&self.holes).await?;
        self.highest = store.highest(self.position).await?;
        self.looked_at = Some(Instant::now());
        // Whoever had drawn a number below the mark is among these writers, or has ended.
        if let Some((_, position)) =
            self.marked.take_if(|(at, _)| asked_at - *at >= store.insert_time())
        {
            self.awaited.get_or_insert_with(|| (position, writers.clone()));
        }
        self.marked.get_or_insert((Instant::now(), self.position));
        if let Some((position, _)) =
            self.awaited.take_if(|(_, awaited)| awaited.is_disjoint(&writers))
        {
            self.settled = position;
        }
        Ok(true)
    }
}

/// Whether a number lies in one of some sorted ranges.
pub(super) fn is_among(holes: &[Range<i64>], seq: i64) -> bool {
    holes.get(holes.partition_point(|hole| hole.end <= seq)).is_some_and(|hole| hole.contains(&seq))
}
