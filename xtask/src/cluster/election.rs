//! What a replica's log says about its role.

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
