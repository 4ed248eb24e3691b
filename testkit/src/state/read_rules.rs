//! The settings of one broker that consumers notice.

use std::collections::{BTreeMap, BTreeSet};

pub(crate) struct ReadRules {
    pub(crate) max_pull_messages: usize,
    pub(crate) max_pull_bytes: usize,
    /// Whether members are told when their group changes.
    pub(crate) notices: bool,
    /// Whether a 5.x slave serves pulls.
    pub(crate) slave_reads: bool,
    /// The log offsets of the records that fail their CRC check.
    pub(crate) damaged: BTreeSet<i64>,
    /// Each group and topic that an operator has forbidden.
    pub(crate) forbidden: BTreeSet<(String, String)>,
    /// The groups whose `consumeEnable` is off.
    pub(crate) disabled: BTreeSet<String>,
    /// Each access key, with a group as which it may not pull.
    pub(crate) denied: BTreeSet<(String, String)>,
    /// By compaction topic and queue, the first offset that the commit log still holds.
    pub(crate) first_listed: BTreeMap<(String, u32), i64>,
}

impl Default for ReadRules {
    fn default() -> Self {
        Self {
            max_pull_messages: 32,
            max_pull_bytes: 256 << 10,
            notices: true,
            slave_reads: false,
            damaged: BTreeSet::new(),
            forbidden: BTreeSet::new(),
            disabled: BTreeSet::new(),
            denied: BTreeSet::new(),
            first_listed: BTreeMap::new(),
        }
    }
}
