//! The order keys that have had a failure. A later row of such a key would be stored after a gap.

use std::collections::HashMap;
use std::hash::BuildHasher;
use std::sync::{Mutex, MutexGuard};

use anyhow::{Result, bail, ensure};

/// With this many, a further failure would be forgotten, so all ordered rows are refused.
const MAX_KEYS: usize = 10_000;

/// The first failed line of each key, by the key's hash, since keys may be long.
#[derive(Default)]
pub(crate) struct FailedKeys(Mutex<HashMap<u64, u64>>);

impl FailedKeys {
    pub(crate) fn add(&self, key: &str, line: u64) {
        let mut lines = self.lines();
        if lines.len() < MAX_KEYS {
            let hash = lines.hasher().hash_one(key);
            lines.entry(hash).and_modify(|first| *first = line.min(*first)).or_insert(line);
        }
    }

    /// Fails if a row with this key must not be sent.
    pub(crate) fn check(&self, key: &str) -> Result<()> {
        let lines = self.lines();
        if let Some(line) = lines.get(&lines.hasher().hash_one(key)) {
            bail!("line {line} has the same order key and failed; send both again, in order");
        }
        ensure!(
            lines.len() < MAX_KEYS,
            "{MAX_KEYS} order keys have failed, so no more ordered rows are sent"
        );
        Ok(())
    }

    fn lines(&self) -> MutexGuard<'_, HashMap<u64, u64>> {
        self.0.lock().expect("nothing panics under this lock")
    }
}
