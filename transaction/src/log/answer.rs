//! The log's checker, and proof of delivery through the proxy.

use std::sync::Arc;
use std::time::Duration;

use rktmq_producer::{Check, Client, Error, Queue, StoredMessage, TransactionState};
use tokio::time::{sleep, timeout};

use super::Dialect;
use super::table::{Rows, Verdict};
use crate::checks::Question;
use crate::end::Ender;
use crate::{Checker, Settlement};

/// How long a committed message may take to show in its queue.
const READ_BACK: Duration = Duration::from_secs(3);

pub(super) fn checker<DB: Dialect>(rows: Arc<Rows<DB>>) -> Checker {
    Checker(Arc::new(move |question| Box::pin(answer(rows.clone(), question))))
}

async fn answer<DB: Dialect>(rows: Arc<Rows<DB>>, question: Question) {
    let id = question.check.message.id();
    let state = match question.consult(async { Ok(rows.decide(id).await?) }).await {
        None => return,
        Some(Verdict::Committed { broker }) => {
            if deliver(&question, broker).await {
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
async fn deliver(question: &Question, broker_name: String) -> bool {
    let (ender, Check { broker, message, .. }) = (&question.ender, &question.check);
    let commit = question.answer(TransactionState::Commit, String::new());
    if ender.is_direct(broker, Some(message.store_host), &message.topic).await {
        return commit.await == Settlement::Confirmed;
    }
    let (client, queue) =
        (ender.producer.client(), Queue::new(broker_name, message.queue_id as u32));
    let before = client.offsets(&message.topic, &queue).await;
    commit.await;
    let found = async { find(client, message, &queue, before?.end).await };
    match timeout(READ_BACK, found).await {
        Ok(Ok(())) => return true,
        Ok(Err(error)) => tracing::warn!(id = message.id(), %error, "cannot read a commit back"),
        Err(_) => tracing::debug!(id = message.id(), "a commit did not show in its queue"),
    }
    false
}

async fn find(
    client: &Client,
    message: &StoredMessage,
    queue: &Queue,
    mut offset: i64,
) -> Result<(), Error> {
    let mut pause = Duration::from_millis(5);
    loop {
        let pulled = client.pull(&message.topic, queue, offset, 32).await?;
        if pulled.messages.iter().any(|found| found.id() == message.id()) {
            return Ok(());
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
