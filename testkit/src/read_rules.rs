//! The settings of one broker that consumers notice.

use std::collections::BTreeSet;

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
        }
    }
}
