//! What a member that pops has to do with the others: it needs them only to have its filters.

use std::collections::BTreeSet;
use std::convert::Infallible;
use std::time::Duration;

use futures_util::stream::{FuturesUnordered, StreamExt};
use rktmq_client::link::Registration;
use tokio::sync::Notify;
use tokio::time::timeout;

use crate::context::Context;
use crate::roster::{Restating, Roster};

/// For the changes of which no broker has told.
const POLL_INTERVAL: Duration = Duration::from_secs(20);

/// Compares the filters whenever the group `changes`.
pub(super) async fn follow(
    context: &Context,
    registration: &Registration,
    changes: &Notify,
) -> Infallible {
    let mut filters = Restating::default();
    let mut ids: BTreeSet<String> = BTreeSet::new();
    loop {
        if let Some(roster) = first_roster(context).await {
            let before = std::mem::replace(&mut ids, roster.ids());
            filters.compare(context, registration, &roster, !before.is_subset(&ids));
        }
        let _ = timeout(POLL_INTERVAL, changes.notified()).await;
    }
}

/// The taps report a broker that does not answer.
async fn first_roster(context: &Context) -> Option<Roster> {
    let servers = context.brokers.all();
    let mut answers: FuturesUnordered<_> =
        servers.iter().map(|to| Roster::ask(context, to)).collect();
    while let Some(answer) = answers.next().await {
        if let Ok(Some(roster)) = answer {
            return Some(roster);
        }
    }
    None
}
