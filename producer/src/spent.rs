//! Records that have their results, on their way back to callers.
//!
//! Freeing on one thread what another allocated takes the allocator's slow path. A caller that
//! overwrites a spent record instead frees just what its next message needs.

use std::sync::{Mutex, MutexGuard, PoisonError};

use crate::record::{Contents, Record};

const MAX_RECORDS: usize = 1024;
/// These are outside the producer's memory bound, so only small ones are kept.
const MAX_RECORD_BYTES: usize = 1024;

#[derive(Default)]
pub(crate) struct Spent(Mutex<Vec<Record>>);

impl Spent {
    pub(crate) fn is_worth_keeping(record: &Contents) -> bool {
        record.wire_size <= MAX_RECORD_BYTES && record.first.compression().is_none()
    }

    /// Takes what there is room for, and drops the rest.
    pub(crate) fn keep(&self, records: &mut Vec<Record>) {
        let mut kept = self.lock();
        let room = records.len().min(MAX_RECORDS - kept.len());
        kept.extend(records.drain(..room));
        drop(kept);
        records.clear();
    }

    /// An idle producer holds on to nobody's buffers.
    pub(crate) fn clear(&self) {
        let _freed_after_unlocking = std::mem::take(&mut *self.lock());
    }

    pub(crate) fn boxed(&self, contents: Contents) -> Record {
        let spent = self.lock().pop();
        match spent {
            Some(mut record) => {
                *record = contents;
                record
            }
            None => Box::new(contents),
        }
    }

    fn lock(&self) -> MutexGuard<'_, Vec<Record>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}
