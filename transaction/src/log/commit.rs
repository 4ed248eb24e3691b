//! The log's checker, and committing a half message so that it can be found again.

use std::collections::HashMap;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use rktmq_producer::{Client, Error, Queue, TransactionState};
use tokio::time::Instant;

use super::rows::{Rows, State};
use crate::checks::PendingCheck;
use crate::end::DecisionSender;
use crate::sql::{Dialect, Place, is_unreadable};
use crate::{Checker, Settlement, Transaction, lock};

/// How long a queue's end is reused. An older one only makes the later search longer.
const QUEUE_END_AGE: Duration = Duration::from_secs(1);

/// Tells brokers of committed transactions, and notes in their rows where to look for them.
pub(super) struct Committer<DB: Dialect> {
    pub(super) rows: Rows<DB>,
    client: Client,
    queue_ends: Mutex<HashMap<(String, Queue), (i64, Instant)>>,
}

impl<DB: Dialect> Committer<DB> {
    pub(super) fn new(rows: Rows<DB>, client: &Client) -> Self {
        Self { rows, client: client.clone(), queue_ends: Mutex::default() }
    }

    /// Commits a half message whose row is in the database.
    pub(super) async fn commit(&self, half: Transaction) -> Result<Settlement, Error> {
        let id = half.id().clone();
        let place = self.next_place(half.message.topic(), half.receipt().queue().clone()).await;
        // The proxy passes a commit on only if it has passed on a check before.
        let was_checked = half.open.newest_check(half.receipt().broker_address()).is_some();
        let settlement = half.commit().await?;
        if let Some(place) = place
            && (settlement == Settlement::Confirmed || was_checked)
        {
            self.rows.mark_sent(id.as_str(), &place).await;
        }
        Ok(settlement)
    }

    pub(super) fn checker(self: Arc<Self>) -> Checker {
        Checker(Arc::new(move |pending| Box::pin(self.clone().answer(pending))))
    }

    async fn answer(self: Arc<Self>, pending: PendingCheck) {
        let (check, message) = (&pending.check, &pending.check.message);
        let deciding = async { Ok(self.rows.decide(message.id()).await?) };
        let Some(state) = pending.consult(deciding).await else { return };
        let broker = match state {
            State::Committed { broker } => broker,
            // The proxy may have lost the earlier commit, so this one's place replaces that.
            State::Sent { broker } if !pending.sender.is_direct().await => broker,
            // Mostly a duplicate; but a broker that lost the commit in a crash asks this too.
            State::Sent { .. } | State::Delivered => {
                let _ = pending.answer(TransactionState::Commit, String::new()).await;
                return;
            }
            State::Fenced => {
                let _ = pending.answer(TransactionState::Rollback, String::new()).await;
                return;
            }
        };
        // If the row names another broker than the one that asks, the message will not be found,
        // which costs a duplicate.
        let broker = check.header.broker_name.clone().unwrap_or(broker);
        let queue = Queue::new(broker, message.queue_id as u32);
        let place = self.next_place(&message.topic, queue).await;
        let answer = pending.answer(TransactionState::Commit, String::new()).await;
        if let (Some(place), Ok(_)) = (place, answer) {
            self.rows.mark_sent(message.id(), &place).await;
        }
    }

    /// A place at or before that of the next message in the queue. The answer to a commit does
    /// not say where the message went.
    async fn next_place(&self, topic: &str, queue: Queue) -> Option<Place> {
        let key = (topic.to_owned(), queue.clone());
        let known = lock(&self.queue_ends).get(&key).copied();
        if let Some((offset, since)) = known
            && since.elapsed() < QUEUE_END_AGE
        {
            return Some(Place { queue, offset });
        }
        let offset = match self.client.offsets(topic, &queue).await {
            Ok(offsets) => offsets.end,
            Err(error) if is_unreadable(&error) => -1,
            Err(error) => {
                tracing::warn!(topic, %queue, %error, "cannot ask where a queue ends");
                return known.map(|(offset, _)| Place { queue, offset });
            }
        };
        lock(&self.queue_ends).insert(key, (offset, Instant::now()));
        Some(Place { queue, offset })
    }
}

/// Fails if no commit to the topic could be confirmed or found, so that recovery would repeat it
/// for ever.
pub(super) async fn check_provable(sender: &DecisionSender, topic: &str) -> Result<(), Error> {
    let client = sender.producer.client();
    let route = client.route(topic).await?;
    if sender.is_direct().await {
        return Ok(());
    }
    let mut result = Ok(());
    // One queue of each broker, until one that is up tells.
    for queue in route.write_queues().chunk_by(|a, b| a.broker == b.broker).map(|all| &all[0]) {
        let read = async {
            let end = client.offsets(topic, queue).await?.end;
            client.pull(topic, queue, end, 1).await.map(drop)
        };
        result = read.await;
        if result.is_ok() {
            break;
        }
    }
    result.map_err(|error| {
        error.context(format_args!(
            "cannot prove deliveries to topic {topic}, which through the proxy takes reading it as \
             group TOOLS_CONSUMER"
        ))
    })
}
