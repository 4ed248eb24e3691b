//! The log's checker, and proof of delivery through the proxy.

use std::collections::HashMap;
use std::future::ready;
use std::net::SocketAddr;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use futures_util::future::join_all;
use futures_util::stream::{FuturesUnordered, StreamExt};
use rktmq_producer::{Check, Client, Error, Queue, StoredMessage, TransactionState};
use tokio::time::{sleep, timeout};

use super::Dialect;
use super::table::{Rows, Verdict};
use crate::checks::Question;
use crate::end::Ender;
use crate::{Checker, Settlement, lock};

/// How long a committed message may take to show in its queue.
const READ_BACK: Duration = Duration::from_secs(3);

/// Brokers' names by their own addresses. A check through the proxy tells only the address.
type Names = Mutex<HashMap<SocketAddr, Arc<str>>>;

pub(super) fn checker<DB: Dialect>(rows: Arc<Rows<DB>>) -> Checker {
    let names = Arc::<Names>::default();
    Checker(Arc::new(move |question| Box::pin(answer(rows.clone(), names.clone(), question))))
}

async fn answer<DB: Dialect>(rows: Arc<Rows<DB>>, names: Arc<Names>, question: Question) {
    let id = question.check.message.id();
    let state = match question.consult(async { Ok(rows.decide(id).await?) }).await {
        None => return,
        Some(Verdict::Committed) => {
            if deliver(&question, &names).await {
                rows.settle(id).await;
            }
            return;
        }
        // Mostly a duplicate; but a broker that lost the commit in a crash asks this too.
        Some(Verdict::Delivered) => TransactionState::Commit,
        Some(Verdict::Fenced) => TransactionState::Rollback,
    };
    question.answer(state, String::new()).await;
}

/// Commits the half message, and tells whether it is certainly delivered. Through the proxy,
/// the only proof is to find it among what its queue gains from now on.
async fn deliver(question: &Question, names: &Names) -> bool {
    let (ender, Check { broker, message, .. }) = (&question.ender, &question.check);
    let commit = question.answer(TransactionState::Commit, String::new());
    if ender.is_direct(broker, Some(message.store_host), &message.topic).await {
        return commit.await == Settlement::Confirmed;
    }
    let client = ender.producer.client();
    let known = lock(names).get(&message.store_host).cloned();
    let candidates = match known {
        Some(name) => vec![name],
        None => client.route(&message.topic).await.map_or(Vec::new(), |route| {
            route.data().queues.iter().map(|data| data.broker_name.as_str().into()).collect()
        }),
    };
    let mark = |name| async move {
        let queue = Queue::new(name, message.queue_id as u32);
        Some((client.offsets(&message.topic, &queue).await.ok()?.end, queue))
    };
    let marks = join_all(candidates.into_iter().map(mark)).await.into_iter().flatten();
    commit.await;
    let searches = marks.map(|(offset, queue)| find(client, message, queue, offset));
    let mut found = searches.collect::<FuturesUnordered<_>>().filter_map(|copy| ready(copy.ok()));
    if let Ok(Some((host, name))) = timeout(READ_BACK, found.next()).await {
        lock(names).insert(host, name);
        return true;
    }
    tracing::warn!(id = message.id(), "cannot read a commit back; it may be sent again");
    lock(names).remove(&message.store_host);
    false
}

/// Waits for a copy of the message, and returns the address and the name of its broker.
async fn find(
    client: &Client,
    message: &StoredMessage,
    queue: Queue,
    mut offset: i64,
) -> Result<(SocketAddr, Arc<str>), Error> {
    let mut pause = Duration::from_millis(5);
    loop {
        let pulled = client.pull(&message.topic, &queue, offset, 32).await?;
        if let Some(copy) = pulled.messages.iter().find(|copy| copy.id() == message.id()) {
            return Ok((copy.store_host, queue.broker));
        }
        if pulled.next_offset <= offset {
            sleep(pause).await;
            pause *= 2;
        }
        offset = pulled.next_offset;
    }
}

/// Fails if no commit to the topic could be proved, so that recovery would repeat it for ever.
pub(super) async fn check_provable(ender: &Ender, topic: &str) -> Result<(), Error> {
    let client = ender.producer.client();
    let route = client.route(topic).await?;
    let mut result = Ok(());
    // One queue of each broker, until one that is up tells.
    for queue in route.write_queues().chunk_by(|a, b| a.broker == b.broker).map(|all| &all[0]) {
        let Some(master) = route.master(&queue.broker) else { continue };
        if ender.is_direct(master, None, topic).await {
            return Ok(());
        }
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
