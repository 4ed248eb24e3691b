//! Order keys that take no messages, because one of theirs has failed.

use std::sync::Arc;

use foldhash::HashMap;
use rktmq_client::{Error, ErrorKind};
use rktmq_protocol::OrderKey;

use crate::record::Call;

/// With more keys than this waiting for `resume`, all keys are paused in place of a longer list.
const MAX_KEYS: usize = 1 << 18;

struct Pause {
    /// The sequence number of the first message that failed.
    failed: u64,
    /// Only `resume` ends it. Otherwise it ends when an awaited send returns an error for the key.
    needs_resume: bool,
    /// A sweep has seen it.
    is_old: bool,
}

#[derive(Default)]
pub(super) struct PausedKeys {
    topics: HashMap<Arc<str>, HashMap<OrderKey, Pause>>,
    /// How many of them need `resume`.
    needing_resume: usize,
    all: bool,
}

impl PausedKeys {
    /// Notes the failure of a message that was sent with `call`.
    pub(super) fn pause(&mut self, topic: &Arc<str>, key: &OrderKey, sequence: u64, call: Call) {
        if self.all {
            return;
        }
        let new = Pause { failed: sequence, needs_resume: false, is_old: false };
        let pause = self.topics.entry(topic.clone()).or_default().entry(key.clone()).or_insert(new);
        pause.failed = pause.failed.min(sequence);
        // The task that enqueues cannot know of the failure, whoever else reads it.
        if call == Call::Enqueued && !pause.needs_resume {
            pause.needs_resume = true;
            self.needing_resume += 1;
        }
        if self.needing_resume > MAX_KEYS {
            *self = Self { all: true, ..Self::default() };
        }
    }

    pub(super) fn contains(&self, topic: &str, key: &OrderKey) -> bool {
        self.all || self.get(topic, key).is_some()
    }

    /// Whether the pause began before the record with this sequence number.
    pub(super) fn holds_back(&self, topic: &str, key: &OrderKey, sequence: u64) -> bool {
        self.all || self.get(topic, key).is_some_and(|pause| pause.failed <= sequence)
    }

    /// The error for a message of a key that is paused, or was when its call began.
    pub(super) fn error(&self, topic: &str, key: &OrderKey) -> Error {
        let needs_resume = self.get(topic, key).is_some_and(|pause| pause.needs_resume);
        let text = match (self.all, needs_resume) {
            (true, _) => format!(
                "messages of over {MAX_KEYS} order keys have failed, so all keys are paused; call \
                 Producer::resume_all, then send the failed messages again in order"
            ),
            (false, true) => "an earlier message with its order key failed, so the key is paused; \
                              call Producer::resume, then send the failed messages again in order"
                .into(),
            (false, false) => {
                "an earlier message with its order key failed; send both again, in order".into()
            }
        };
        Error::new(ErrorKind::EarlierFailed, text)
    }

    /// Notes that an awaited send of this key, with this sequence number, has returned an error.
    pub(super) fn acknowledge(&mut self, topic: &str, key: &OrderKey, sequence: u64) {
        // An error from before the pause began says nothing of it.
        if self.get(topic, key).is_some_and(|pause| !pause.needs_resume && sequence >= pause.failed)
        {
            self.resume(topic, key);
        }
    }

    pub(super) fn resume(&mut self, topic: &str, key: &OrderKey) {
        let Some(keys) = self.topics.get_mut(topic) else { return };
        if keys.remove(key).is_some_and(|pause| pause.needs_resume) {
            self.needing_resume -= 1;
        }
        if keys.is_empty() {
            self.topics.remove(topic);
        }
    }

    /// Forgets the pauses that cancelled sends have left behind since before the last sweep.
    pub(super) fn sweep(&mut self) {
        for keys in self.topics.values_mut() {
            keys.retain(|_, pause| {
                pause.needs_resume || !std::mem::replace(&mut pause.is_old, true)
            });
        }
        self.topics.retain(|_, keys| !keys.is_empty());
    }

    fn get(&self, topic: &str, key: &OrderKey) -> Option<&Pause> {
        self.topics.get(topic)?.get(key)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_awaited_error_ends_only_a_pause_that_no_enqueued_message_is_part_of() {
        let (mut paused, topic, key) = (PausedKeys::default(), "orders".into(), OrderKey::from(1));
        paused.pause(&topic, &key, 5, Call::Awaited);
        paused.acknowledge(&topic, &key, 4);
        assert!(paused.contains(&topic, &key) && !paused.contains("other", &key));
        paused.acknowledge(&topic, &key, 5);
        assert!(!paused.contains(&topic, &key));

        paused.pause(&topic, &key, 6, Call::Awaited);
        paused.pause(&topic, &key, 7, Call::Enqueued);
        paused.acknowledge(&topic, &key, 6);
        paused.sweep();
        paused.sweep();
        assert!(paused.contains(&topic, &key));
        paused.resume(&topic, &key);
        assert!(paused.topics.is_empty() && paused.needing_resume == 0);
    }

    #[test]
    fn too_many_paused_keys_pause_all_and_free_the_list() {
        let (mut paused, topic) = (PausedKeys::default(), "orders".into());
        for key in 0..=MAX_KEYS as u64 {
            assert!(!paused.all);
            paused.pause(&topic, &key.into(), key, Call::Enqueued);
        }
        assert!(paused.topics.is_empty() && paused.contains(&topic, &0.into()));
    }
}
