//! Records that wait for a request, and how many of them one request takes.

use std::collections::VecDeque;

use tokio::time::Instant;

use crate::record::{Contents, Record};

pub(super) const BATCH_MESSAGES: usize = 1024;
/// Larger batches save a broker little more, and hold its log's lock for longer.
pub(super) const BATCH_BYTES: usize = 512 << 10;

#[derive(Default)]
pub(super) struct Lane {
    records: VecDeque<Record>,
    bytes: usize,
}

impl Lane {
    pub(super) fn head(&self) -> Option<&Contents> {
        self.records.front().map(|record| &**record)
    }

    pub(super) fn push_back(&mut self, record: Record) {
        self.bytes += record.wire_size;
        self.records.push_back(record);
    }

    pub(super) fn push_front(&mut self, record: Record) {
        self.bytes += record.wire_size;
        self.records.push_front(record);
    }

    pub(super) fn pop_front(&mut self) -> Option<Record> {
        self.records.pop_front().inspect(|record| self.bytes -= record.wire_size)
    }

    /// Whether waiting longer could not make the next request any larger.
    pub(super) fn is_ripe(&self) -> bool {
        self.records.len() >= BATCH_MESSAGES
            || self.bytes >= BATCH_BYTES
            || self.head().is_some_and(|head| !head.batchable)
    }

    /// Moves the unwanted records to `out`, keeping the order of both.
    pub(super) fn extract(
        &mut self,
        out: &mut Vec<Record>,
        unwanted: &mut impl FnMut(&Contents) -> bool,
    ) {
        for _ in 0..self.records.len() {
            match self.pop_front() {
                Some(record) if unwanted(&record) => out.push(record),
                record => record.into_iter().for_each(|record| self.push_back(record)),
            }
        }
    }

    /// The head, and those after it that may share its request. With `one_key`, records of
    /// other order keys are passed over and stay.
    pub(super) fn take_request(&mut self, now: Instant, one_key: bool) -> Vec<Record> {
        let Some(head) = self.pop_front() else { return Vec::new() };
        if !head.batchable {
            return vec![head];
        }
        // A request ends with its earliest deadline, which must not cost the others much.
        let latest = head.deadline() + (head.deadline() - now);
        let (format, mut bytes) = (head.first.compression(), head.wire_size);
        let mut taken = Vec::with_capacity(BATCH_MESSAGES.min(1 + self.records.len()));
        taken.push(head);
        let mut passed = Vec::new();
        while let Some(next) = self.head().filter(|_| taken.len() + passed.len() < BATCH_MESSAGES) {
            if one_key && next.key() != taken[0].key() {
                passed.extend(self.pop_front());
                continue;
            }
            bytes += next.wire_size;
            let is_alike = next.batchable && next.first.compression() == format;
            if !is_alike || bytes > BATCH_BYTES || next.deadline() > latest {
                break;
            }
            taken.extend(self.pop_front());
        }
        passed.into_iter().rev().for_each(|record| self.push_front(record));
        taken
    }
}
