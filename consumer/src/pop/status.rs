//! The figures of a member that pops, for `status` and the gauges.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use futures_util::stream::{self, StreamExt};
use rktmq_client::Error;
use rktmq_protocol::consumer::TopicQueue;
use tokio::time::{Instant, sleep};

use super::Context;
use crate::health::Stage;
use crate::meters::Figures;
use crate::status::QueueStatus;

/// Each time costs two requests for each queue.
const GAUGE_INTERVAL: Duration = Duration::from_secs(5);
const REQUESTS: usize = 64;

/// Each queue of the subscribed topics, and each retry queue of which the member has messages. With
/// each comes whether its broker has answered.
pub(super) async fn of_queues(context: &Context) -> Vec<(QueueStatus, bool)> {
    let (all_paused, paused) = context.dispatcher.pauses();
    let row =
        |queue: &TopicQueue| QueueStatus::idle(queue.clone(), all_paused || paused.contains(queue));
    let mut rows: BTreeMap<TopicQueue, QueueStatus> = BTreeMap::new();
    for (topic, _) in context.settings.subscriptions() {
        let queues = context.brokers.queues(topic).unwrap_or_default();
        rows.extend(queues.into_iter().map(|queue| (queue.clone(), row(&queue))));
    }
    let now = Instant::now();
    for stock in context.stocks() {
        for lot in stock.leases().lots() {
            let queue: &TopicQueue = &lot.batch.queue;
            lot.count_into(rows.entry(queue.clone()).or_insert_with(|| row(queue)), now);
        }
    }
    let ask = async |mut status: QueueStatus| {
        let is_known = add_offsets(context, &mut status).await.is_ok();
        (status, is_known)
    };
    let questions: Vec<_> = rows.into_values().map(ask).collect();
    stream::iter(questions).buffered(REQUESTS).collect().await
}

/// A broker moves the offset of an unordered group at the pop, so the lag is what nobody has popped.
async fn add_offsets(context: &Context, status: &mut QueueStatus) -> Result<(), Error> {
    // A retry topic has no route of its own here, and lies on the broker of a subscribed one.
    let topics = context.settings.subscriptions().map(|(topic, _)| topic);
    let homes = topics.map(|topic| TopicQueue { topic: topic.clone(), ..status.queue.clone() });
    let master = homes.map(|home| context.brokers.master(&home)).reduce(Result::or);
    let remote = context.brokers.queue_at(master.expect("there is a subscription")?, &status.queue);
    status.committed = remote.stored_offset().await?;
    status.end = remote.end().await?;
    status.offset = status.committed.unwrap_or(0);
    status.lag = (status.end - status.offset).max(0) as u64;
    Ok(())
}

/// Runs until it is dropped.
pub(super) async fn keep_gauges(context: Arc<Context>) {
    let mut shown: BTreeSet<TopicQueue> = BTreeSet::new();
    let mut shown_bytes = Metered(context.clone(), 0);
    loop {
        sleep(GAUGE_INTERVAL).await;
        let mut missing = std::mem::take(&mut shown);
        let mut bytes = 0;
        for (status, is_known) in of_queues(&context).await {
            let figures = Figures {
                lag: if is_known { status.lag as f64 } else { f64::NAN },
                unfinished: status.buffered,
                oldest_unfinished: status.oldest_unfinished.unwrap_or_default(),
            };
            context.meters.queue(&status.queue, figures);
            bytes += status.buffered_bytes as isize;
            missing.remove(&status.queue);
            shown.insert(status.queue);
        }
        for queue in missing {
            let is_unread = context.troubles.has(&queue, Stage::Pull);
            context
                .meters
                .queue(&queue, if is_unread { Figures::UNKNOWN } else { Figures::default() });
            if is_unread {
                shown.insert(queue);
            }
        }
        shown_bytes.set(bytes);
    }
}

/// This member's part of the gauge of buffered bytes.
struct Metered(Arc<Context>, isize);

impl Metered {
    fn set(&mut self, bytes: isize) {
        self.0.meters.buffered(bytes - std::mem::replace(&mut self.1, bytes));
    }
}

impl Drop for Metered {
    fn drop(&mut self) {
        self.set(0);
    }
}
