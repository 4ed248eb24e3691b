//! Answers what operators' tools ask of a member that pops.

use rktmq_client::link::Question;
use rktmq_protocol::operator::{MemberOffsets, PopQueue, QueueInfo, RunningInfo};
use rktmq_protocol::pop::{ANY_QUEUE, Store};

use super::Context;
use super::leases::Lot;
use crate::operator::{self, handle_directly, skip_report, wait_for_dead_letter};

pub(super) async fn answer(context: &Context, started_ms: i64, question: Question) {
    match question {
        Question::Offsets(_, answer) => answer.give(Ok(MemberOffsets::default())),
        Question::RunningInfo(answer) => answer.give(Ok(running_info(context, started_ms))),
        Question::Handle(asked, message, answer) => {
            answer.give(handle_directly(context, asked, *message).await)
        }
        Question::Skip(asked, answer) => {
            answer.give(Ok(skip_report(skip(context, &asked.id).await)))
        }
    }
}

fn running_info(context: &Context, started_ms: i64) -> RunningInfo {
    let mut info = operator::running_info(context, started_ms);
    let mut oldest = Vec::new();
    for stock in context.stocks() {
        let topic = context.brokers.wire_name(&stock.topic);
        let queue = PopQueue { topic, broker_name: stock.broker.clone(), queue_id: ANY_QUEUE };
        // The report has one flag for order. Under it, this shows whose retries are read all the same.
        if context.settings.has_order() && !context.settings.is_ordered(&stock.topic) {
            let group = context.brokers.wire_name(&context.settings.group);
            for topic in Store::RETRIES.map(|store| store.topic(&group, &queue.topic)) {
                info.popped.insert(PopQueue { topic, ..queue.clone() }, QueueInfo::default());
            }
        }
        info.popped.insert(queue, QueueInfo::default());
        let leases = stock.leases();
        oldest.extend(
            leases.lots().filter_map(Lot::oldest).min().map(|(since, id)| (since, id.to_owned())),
        );
    }
    if let Some((since, id)) = oldest.into_iter().min() {
        let seconds = since.elapsed().as_secs().to_string();
        info.properties.insert(RunningInfo::OLDEST_ID.into(), id.into());
        info.properties.insert(RunningInfo::OLDEST_SECONDS.into(), seconds.into());
    }
    info
}

async fn skip(context: &Context, id: &str) -> Result<(), &'static str> {
    for stock in context.stocks() {
        let Some(spot) = stock.update(&context.dispatcher, |leases| leases.skip(id)) else {
            continue;
        };
        let spot = spot?;
        context.dispatcher.demand.notify_one();
        return wait_for_dead_letter(|| stock.leases().is_dying(spot)).await;
    }
    Err("it does not have the message")
}
