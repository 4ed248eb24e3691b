//! The log's checker, and committing a half message so that it can be found again.

use std::collections::HashMap;
use std::convert::Infallible;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use rktmq_producer::{Client, Error, Queue, TransactionState};
use tokio::sync::Notify;
use tokio::time::{Instant, sleep};

use super::rows::{Rows, State};
use crate::checks::PendingCheck;
use crate::end::DecisionSender;
use crate::sql::{Dialect, Place, is_unreadable};
use crate::{Checker, Settlement, Transaction, lock};

/// A queue's end is asked for again in the background at the first age, and is not used past the
/// second. An older one only makes the later search longer.
const QUEUE_END_AGE: Duration = Duration::from_secs(1);
const MAX_QUEUE_END_AGE: Duration = Duration::from_secs(5);
/// How long an end serves while its broker cannot be asked for a newer one.
const MAX_FALLBACK_AGE: Duration = Duration::from_secs(60);
/// The least time between two rounds of notes, so that many messages share a statement.
const NOTE_INTERVAL: Duration = Duration::from_millis(100);

/// Tells brokers of committed transactions, and notes in their rows where to look for them.
pub(super) struct Committer<DB: Dialect> {
    pub(super) rows: Rows<DB>,
    client: Client,
    queue_ends: Mutex<HashMap<(String, Queue), (i64, Instant)>>,
    /// The places that are not in the table yet, by message id. No caller waits for that.
    places: Mutex<HashMap<String, Place>>,
    has_places: Notify,
    /// Held while places are written, so that whoever has had it finds all earlier ones in the table.
    writing: tokio::sync::Mutex<()>,
}

impl<DB: Dialect> Committer<DB> {
    pub(super) fn new(rows: Rows<DB>, client: &Client) -> Self {
        Self {
            rows,
            client: client.clone(),
            queue_ends: Mutex::default(),
            places: Mutex::default(),
            has_places: Notify::new(),
            writing: Default::default(),
        }
    }

    fn note(&self, id: &str, place: Place) {
        lock(&self.places).insert(id.into(), place);
        self.has_places.notify_one();
    }

    pub(super) async fn keep_writing_places(&self) -> Infallible {
        loop {
            self.has_places.notified().await;
            self.write_places().await;
            sleep(NOTE_INTERVAL).await;
        }
    }

    pub(super) async fn write_places(&self) {
        let _writing = self.writing.lock().await;
        // They stay listed until they are written, in case this is cancelled.
        let places = lock(&self.places).clone();
        let mut by_place: HashMap<&Place, Vec<&str>> = HashMap::new();
        for (id, place) in &places {
            by_place.entry(place).or_default().push(id);
        }
        for (place, ids) in by_place {
            if let Err(error) = self.rows.mark_sent(&ids, place).await {
                tracing::warn!(count = ids.len(), %error, "cannot mark messages as sent");
            }
        }
        lock(&self.places).retain(|id, place| places.get(id) != Some(place));
    }

    /// Commits a half message whose row is in the database.
    pub(super) async fn commit(self: &Arc<Self>, half: Transaction) -> Result<Settlement, Error> {
        let id = half.id().clone();
        let place = self.next_place(half.message.topic(), half.receipt().queue().clone()).await;
        // The proxy passes a commit on only if it has passed on a check before.
        let was_checked = half.open.newest_check(half.receipt().broker_address()).is_some();
        let settlement = half.commit().await?;
        if let Some(place) = place
            && (settlement == Settlement::Confirmed || was_checked)
        {
            self.note(id.as_str(), place);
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
            self.note(message.id(), place);
        }
    }

    /// A place at or before that of the next message in the queue. The answer to a commit does
    /// not say where the message went.
    async fn next_place(self: &Arc<Self>, topic: &str, queue: Queue) -> Option<Place> {
        let key = (topic.to_owned(), queue.clone());
        let recent = lock(&self.queue_ends).get_mut(&key).and_then(|(offset, since)| {
            let age = since.elapsed();
            if (QUEUE_END_AGE..MAX_QUEUE_END_AGE).contains(&age) {
                *since = Instant::now();
                let (committer, key) = (self.clone(), key.clone());
                tokio::spawn(async move { committer.ask_for_end(key).await });
            }
            (age < MAX_QUEUE_END_AGE).then_some(*offset)
        });
        match recent {
            Some(offset) => Some(Place { queue, offset }),
            None => self.ask_for_end(key).await,
        }
    }

    async fn ask_for_end(&self, key: (String, Queue)) -> Option<Place> {
        let (topic, queue) = (&*key.0, key.1.clone());
        // An offset that has expired since would pass for a proof of delivery.
        let known = lock(&self.queue_ends).get(&key).copied();
        let known = known.filter(|(_, since)| since.elapsed() < MAX_FALLBACK_AGE);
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
