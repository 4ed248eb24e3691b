//! What a replica's files say about its role and its state.

use std::collections::BTreeSet;
use std::path::Path;

use serde_json::Value;

/// Whether the replica is the master, has told the name server so, and is safe to kill.
///
/// A controller elects only from the sync-state set, so its master must have company there.
pub(super) fn can_hand_over(log: &str) -> bool {
    let last_set = log.lines().rfind(|line| line.contains("SyncStateSet changed from"));
    let is_alone = last_set
        .and_then(|line| line.rsplit_once(" to "))
        .is_some_and(|(_, set)| !set.contains(','));
    is_master(log) && !is_alone
}

/// Whether the replica is the master and has told the name server so.
pub(super) fn is_master(log: &str) -> bool {
    for line in log.lines().rev() {
        // DLedger writes the first and the controller's client the second, after registering.
        if line.contains("Finish to change to master")
            || line.contains("] to ASYNC_MASTER, ")
            || line.contains("] to SYNC_MASTER, ")
        {
            return true;
        }
        if line.contains("Begin to change to ") {
            return false;
        }
    }
    false
}

/// Whether the broker in the first folder has stored every topic of the one in the second.
pub(super) fn has_topics_of(replica: &Path, master: &Path) -> bool {
    topics(replica).is_superset(&topics(master))
}

/// Empty until the broker has written the file.
fn topics(home: &Path) -> BTreeSet<String> {
    let text = std::fs::read(home.join("store/config/topics.json")).unwrap_or_default();
    let file: Value = serde_json::from_slice(&text).unwrap_or_default();
    let table = file["topicConfigTable"].as_object();
    table.map(|table| table.keys().cloned().collect()).unwrap_or_default()
}
