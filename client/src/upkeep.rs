//! The client's one task: it reads routes again and sends heartbeats, to all servers at once.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use futures_util::stream::{FuturesUnordered, StreamExt};
use rktmq_remoting::Address;
use tokio::time::{Instant, MissedTickBehavior, interval};

use crate::client::Shared;
use crate::lock;

/// Also how soon a lost connection is made again, so that checks and replies have a way in.
const TICK: Duration = Duration::from_secs(1);
/// A broker that refused a heartbeat is not asked again sooner.
const RETRY: Duration = Duration::from_secs(5);

/// What one broker was last told.
struct Told {
    at: Instant,
    revision: u64,
    reply_doubts: u64,
    /// `None` while a heartbeat is under way.
    accepted: Option<bool>,
}

pub(crate) async fn run(shared: Arc<Shared>) {
    let shared: &Shared = &shared;
    let mut ticks = interval(TICK);
    ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
    let mut told: BTreeMap<Address, Told> = BTreeMap::new();
    let mut lookups = FuturesUnordered::new();
    let mut heartbeats = FuturesUnordered::new();
    loop {
        tokio::select! {
            biased;
            Some(()) = lookups.next() => continue,
            Some((broker, accepted)) = heartbeats.next() => {
                told.entry(broker).and_modify(|told| told.accepted = Some(accepted));
            }
            _ = ticks.tick() => {}
            () = shared.wake.notified() => {}
        }
        let pinned = lock(&shared.tables).pinned_topics();
        for topic in shared.routes.sweep(&pinned) {
            lookups.push(async move { drop(shared.look_up(&topic).await) });
        }
        for (broker, rejoin) in due_heartbeats(shared, &mut told) {
            heartbeats.push(beat(shared, broker, rejoin));
        }
    }
}

/// Each broker that needs a heartbeat, and whether the client must first rejoin a group there.
fn due_heartbeats(shared: &Shared, told: &mut BTreeMap<Address, Told>) -> Vec<(Address, bool)> {
    let mut brokers = shared.routes.brokers();
    let (revision, reply_doubts) = {
        let tables = lock(&shared.tables);
        brokers.retain(|_, is_master| tables.concerns(*is_master));
        (tables.revision, tables.reply_doubts)
    };
    told.retain(|broker, _| brokers.contains_key(broker));
    let now = Instant::now();
    let mut due = Vec::new();
    for broker in brokers.into_keys() {
        let last = told.get(&broker);
        let is_due = last.is_none_or(|last| {
            let pause = match last.accepted {
                None => return false,
                Some(_) if !shared.pool.is_open(&broker) => TICK / 2,
                Some(false) => RETRY.min(shared.settings.heartbeat_interval),
                Some(true) => shared.settings.heartbeat_interval,
            };
            last.revision != revision || now >= last.at + pause
        });
        if is_due {
            due.push((broker.clone(), last.is_some_and(|last| last.reply_doubts != reply_doubts)));
            told.insert(broker, Told { at: now, revision, reply_doubts, accepted: None });
        }
    }
    due
}

async fn beat(shared: &Shared, broker: Address, rejoin: bool) -> (Address, bool) {
    // A broker notes where a client's replies go only when a connection joins a group anew.
    let group = lock(&shared.tables).plain_producer();
    if let Some(group) = group.filter(|_| rejoin) {
        let _ = shared.call(&broker, shared.unregister_frame(&group)).await;
    }
    let result = shared.heartbeat(&broker).await;
    let accepted =
        result.inspect_err(|error| tracing::debug!(%error, "a heartbeat failed")).is_ok();
    let unanswering = &mut lock(&shared.tables).unanswering;
    match accepted {
        true => unanswering.remove(&broker),
        false => unanswering.insert(broker.clone()),
    };
    (broker, accepted)
}
