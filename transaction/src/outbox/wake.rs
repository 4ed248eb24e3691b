//! Tells the active relay of a commit, so that it need not wait for its next poll.

use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicU64, AtomicUsize};
use std::time::Duration;

use tokio::sync::Notify;
use tokio::time::sleep;

use crate::sql::{Dialect, Table};

/// The least time between two notices to other processes.
const NOTICE_INTERVAL: Duration = Duration::from_millis(20);

#[derive(Default)]
pub(super) struct Wake {
    pub(super) relay: Notify,
    /// How many of this process's relays hold the lease.
    pub(super) active_relays: AtomicUsize,
    /// The commits that no notice has covered. While there are any, one task sends notices.
    untold: AtomicU64,
}

impl Wake {
    pub(super) fn committed<DB: Dialect>(self: &Arc<Self>, table: &Table<DB>) {
        self.relay.notify_one();
        if let Some(notify) = DB::SYNTAX.notify
            && self.active_relays.load(SeqCst) == 0
            && self.untold.fetch_add(1, SeqCst) == 0
        {
            tokio::spawn(self.clone().tell_others(table.clone(), notify));
        }
    }

    /// Inside the users' transactions, notices would make all their commits take turns.
    async fn tell_others<DB: Dialect>(self: Arc<Self>, table: Table<DB>, notify: &'static str) {
        loop {
            let told = self.untold.load(SeqCst);
            if let Err(error) = table.execute(notify, &[]).await {
                tracing::debug!(%error, "cannot wake the relay, which will find the rows by itself");
            }
            sleep(NOTICE_INTERVAL).await;
            if self.untold.fetch_sub(told, SeqCst) == told {
                return;
            }
        }
    }
}
