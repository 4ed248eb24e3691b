//! Where a new group starts, if not at the beginning.
//!
//! A queue without an offset must be read from its beginning, since it may have been added after
//! the group began. So a start must never look complete while a queue still lacks its offset,
//! although it is stored queue by queue, may fail midway, and may run in several members at once.
//!
//! It therefore has two rounds. The first stores a *provisional* offset for every queue, which does
//! not count as a beginning. The second makes each one final. Whoever finds a final offset knows
//! that every old queue has one of either kind, and whoever finds a provisional one finishes it.

use std::collections::BTreeSet;

use futures_util::future::join_all;
use futures_util::stream::{self, StreamExt};
use rktmq_client::{Error, Start};
use rktmq_protocol::consumer::TopicQueue;

use crate::pull::context::Context;

/// Added to an offset to make it provisional. No queue is this long, so a client that knows nothing
/// of it is sent to the queue's end.
const PROVISIONAL: i64 = 1 << 62;
/// How many queues are asked at once.
const REQUESTS: usize = 16;

pub(crate) fn is_provisional(stored: i64) -> bool {
    stored >= PROVISIONAL
}

/// The offset that a stored one of either kind stands for.
pub(crate) fn offset_of(stored: i64) -> i64 {
    stored % PROVISIONAL
}

/// Applies the start rule to each topic that the group has never read.
pub(crate) async fn begin_all(context: &Context) -> Result<(), Error> {
    if context.settings.start != Start::Earliest {
        for (topic, _) in context.settings.subscriptions() {
            begin(context, topic).await?;
        }
    }
    Ok(())
}

async fn begin(context: &Context, topic: &str) -> Result<(), Error> {
    let queues = context.brokers.queues(topic).unwrap_or_default();
    let mut stored = Stored::read(context, &queues).await?;
    if !stored.has_begun {
        let points = for_each(&queues, async |queue| find_point(context, queue).await).await;
        let points = points.into_iter().collect::<Result<Vec<i64>, Error>>()?;
        // The points are older than this second look. So if another member overtakes us now, our
        // commits still skip nothing that was sent after its `build` returned.
        stored = Stored::read(context, &queues).await?;
        if !stored.has_begun {
            let or_found = |(known, found): (&Option<i64>, i64)| known.unwrap_or(found);
            let points = Vec::from_iter(stored.provisional.iter().zip(points).map(or_found));
            // A broadcasting member's store has no other writer, and is promised real offsets.
            if !context.settings.is_broadcast && points.iter().any(|&point| point > 0) {
                store(context, &queues, points.iter().map(|point| Some(point + PROVISIONAL)))
                    .await?;
            }
            return store(context, &queues, points.into_iter().map(Some)).await;
        }
    }
    store(context, &queues, stored.provisional).await
}

async fn find_point(context: &Context, queue: &TopicQueue) -> Result<i64, Error> {
    let remote = context.brokers.queue(queue)?;
    let offset = remote.find(context.settings.start).await?;
    // A 5.x broker accepts no commit for a group that it has not yet created.
    remote.peek(offset).await?;
    Ok(offset)
}

/// Stores each queue's offset, if it is given one.
async fn store(
    context: &Context,
    queues: &[TopicQueue],
    offsets: impl IntoIterator<Item = Option<i64>>,
) -> Result<(), Error> {
    let commits =
        queues.iter().zip(offsets).filter_map(|(queue, offset)| Some((queue.clone(), offset?)));
    let commits: Vec<(TopicQueue, i64)> = commits.collect();
    let results =
        for_each(&commits, async |(queue, offset)| context.store_offset(queue, *offset).await);
    results.await.into_iter().collect()
}

async fn for_each<'a, T, F: Future>(items: &'a [T], ask: impl Fn(&'a T) -> F) -> Vec<F::Output> {
    let questions: Vec<F> = items.iter().map(ask).collect();
    stream::iter(questions).buffered(REQUESTS).collect().await
}

/// What the brokers hold for the group in one topic.
struct Stored {
    /// Some queue has a final offset.
    has_begun: bool,
    /// For each queue, its start point if that is still provisional.
    provisional: Vec<Option<i64>>,
}

impl Stored {
    async fn read(context: &Context, queues: &[TopicQueue]) -> Result<Self, Error> {
        // A 4.9 broker answers 0 where it has nothing. So a 0 counts only on a broker that knew of
        // the group before we asked, and not merely from provisional offsets.
        let firsts = queues.iter().filter(|queue| queue.queue_id == 0);
        let ask = async |queue: &TopicQueue| {
            let knows = context.settings.is_broadcast || context.may_have_offsets(queue).await?;
            Ok(knows.then(|| queue.broker_name.clone()))
        };
        let mut failure: Option<Error> = None;
        let mut knowing = BTreeSet::new();
        for answer in join_all(firsts.map(ask)).await {
            match answer {
                Ok(broker) => knowing.extend(broker),
                Err(error) => failure = Some(error),
            }
        }

        let mut stored = Self { has_begun: false, provisional: vec![None; queues.len()] };
        let mut with_zero = BTreeSet::new();
        let answers = for_each(queues, async |queue| context.load_offset(queue).await).await;
        for (index, answer) in answers.into_iter().enumerate() {
            let broker = &queues[index].broker_name;
            match answer {
                Ok(None) => {}
                Ok(Some(0)) => drop(with_zero.insert(broker.clone())),
                Ok(Some(offset)) if is_provisional(offset) => {
                    stored.provisional[index] = Some(offset_of(offset));
                    knowing.remove(broker);
                }
                Ok(Some(_)) => stored.has_begun = true,
                Err(error) => failure = Some(error),
            }
        }
        stored.has_begun |= !with_zero.is_disjoint(&knowing);
        match failure {
            Some(error) if !stored.has_begun => {
                Err(error.context("cannot tell whether the group is new"))
            }
            _ => Ok(stored),
        }
    }
}
