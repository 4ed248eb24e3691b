//! The chores that servers do when their time comes.

use std::time::Duration;

use tokio::time::{Instant, timeout_at};

use crate::state::{Chore, Shared, World};

impl Shared {
    pub(crate) async fn run_agenda(self) {
        let scheduled = self.lock().scheduled.clone();
        loop {
            let next = self.lock().do_due_chores();
            match next {
                Some(due) => drop(timeout_at(due, scheduled.notified()).await),
                None => scheduled.notified().await,
            }
        }
    }
}

impl World {
    /// Returns when the next one is due.
    fn do_due_chores(&mut self) -> Option<Instant> {
        let now = Instant::now();
        loop {
            let first = self.agenda.first_entry()?;
            if first.key().0 > now {
                return Some(first.key().0);
            }
            match first.remove() {
                Chore::Deliver(master, offset) => self.deliver_delayed(master, offset),
                Chore::Revive(master, leases) => self.revive(master, leases),
                Chore::Register(name_server) => self.register_all_with(name_server),
                Chore::CheckTransactions(interval) => {
                    self.check_transactions(6000);
                    let wait = interval.max(Duration::from_millis(1));
                    self.schedule(wait, Chore::CheckTransactions(interval));
                }
            }
        }
    }
}
