//! Queues that go from one member to another.

use rktmq_consumer::{Event, Order};
use rktmq_testkit::protocol::consumer::Locked;
use rktmq_testkit::{Fault, RequestCode, ResponseCode};
use tokio::time::{Instant, sleep};

use crate::rig::*;

/// Handles messages, 20 at a time and 30 ms each, and notes their numbers.
fn work(member: &Member, handled: &Notes<u32>) {
    let (consumer, handled) = (member.consumer.clone(), handled.clone());
    tokio::spawn(async move {
        let handler = async |message: rktmq_consumer::Envelope| {
            sleep(ms(10 + u64::from(number(&message)) * 7 % 40)).await;
            handled.push(number(&message));
            Ok(())
        };
        consumer.run(20, handler).await;
    });
}

#[tokio::test(start_paused = true)]
async fn planned_joins_and_leaves_repeat_nothing() {
    for order in [Order::None, Order::Queue, Order::Key] {
        for cluster in [masters(2, 2), masters(2, 2).proxy()] {
            let (rig, handled) = (Rig::start(cluster).await, Notes::default());
            let count = if matches!(order, Order::Queue) { 1500 } else { 8000 };
            for number in 0..count {
                rig.cluster
                    .put(numbered(number).order_key(format!("key-{}", number * number % 97)));
            }
            let mut members = Vec::new();
            for id in ["c", "a", "b", "d"] {
                members.push(rig.member_with(id, |consumer| consumer.order(order.clone())).await);
                work(members.last().unwrap(), &handled);
                sleep(ms(1200)).await;
                if members.len() == 3 {
                    members.remove(0).close().await.unwrap();
                }
            }
            assert!(handled.all().len() < count as usize, "the changes came too late to matter");
            rig.group.caught_up(TOPIC).await;
            assert_eq!(sorted(handled.all()), range(0..count), "{order:?}");
        }
    }
}

#[tokio::test(start_paused = true)]
async fn the_next_owner_starts_as_soon_as_the_running_message_is_committed() {
    for order in [Order::None, Order::Queue] {
        let rig = Rig::single().await;
        rig.put(0..2);
        let old = rig.member_with("b", |consumer| consumer.order(order.clone())).await;
        let running = old.next().await;
        let new = rig.member_with("a", |consumer| consumer.order(order)).await;
        assert!(new.take().await.is_empty() && old.take().await.is_empty());

        // The unlock must wait for the commit's answer.
        let broker = rig.cluster.broker(0);
        broker.fail_requests(RequestCode::UPDATE_CONSUMER_OFFSET, [Fault::reorder(ms(400))]);
        let acked = Instant::now();
        running.ack();
        assert_eq!(new.next_number().await, 1);
        assert!(acked.elapsed() < secs(1));
        assert!(old.saw(|event| matches!(event, Event::Revoked { offset: 1, .. })));
    }
}

#[tokio::test(start_paused = true)]
async fn after_a_crash_an_unordered_queue_goes_on_at_once_and_loses_nothing() {
    let rig = Rig::single().await;
    rig.put(0..5);
    let (crashing, other) = (rig.member("a").await, rig.member("b").await);
    let mut messages = crashing.take().await;
    let _held = messages.remove(2);
    ack_all(messages);
    sleep(secs(2)).await;
    crashing.cut_off();
    assert_eq!(other.drain().await, [2, 3, 4]);

    // The crashed member's lock does not delay the next hand-over either.
    let restarted = rig.member("a2").await;
    sleep(secs(1)).await;
    assert_eq!(restarted.queues().await.len(), 1);
}

#[tokio::test(start_paused = true)]
async fn a_drain_ends_at_its_timeout_and_then_nothing_is_sent_back() {
    let rig = Rig::single().await;
    rig.put(0..1);
    let old = rig.member("b").await;
    let stuck = old.next().await;
    let (new, joined) = (rig.member("a").await, Instant::now());
    let again = new.next().await;
    assert_eq!((number(&again), joined.elapsed().as_secs()), (0, 10));
    old.assert_reported("unfinished messages");
    stuck.retry();
    again.ack();
    sleep(secs(2)).await;
    assert!(rig.group.retries().is_empty());
    assert_eq!(rig.offset(), Some(1));
}

#[tokio::test(start_paused = true)]
async fn an_answer_from_before_a_queue_left_and_came_back_is_dropped() {
    let rig = Rig::single().await;
    rig.put(0..5);
    stage_pulls(&rig, 0, Fault::delay(secs(10)));
    let member = rig.member("b").await;
    sleep(secs(1)).await;
    rig.cluster.broker(0).clear_faults();

    let visitor = rig.member("a").await;
    assert_eq!(visitor.drain().await, range(0..5));
    visitor.close().await.unwrap();
    sleep(secs(15)).await;
    rig.put(5..7);
    assert_eq!(member.drain().await, [5, 6]);
    assert_eq!(rig.offset(), Some(7));
}

#[tokio::test(start_paused = true)]
async fn an_unordered_group_that_may_not_lock_reads_without_waiting() {
    let rig = Rig::start(masters(1, 2)).await;
    let denial = Fault::error(ResponseCode::NO_PERMISSION, "no matched policies");
    rig.cluster.broker(0).fail_requests(RequestCode::LOCK_BATCH_MQ, vec![denial; 100]);
    let (_a, b) = (rig.member("a").await, rig.member("b").await);
    sleep(ms(100)).await;
    rig.put(1..2);
    assert_eq!(b.drain().await, [1]);
    b.assert_reported("shipping%HANDOVER");
}

#[tokio::test(start_paused = true)]
async fn many_rebalances_leave_no_tasks_and_no_traffic_behind() {
    let rig = Rig::start(masters(1, 4)).await;
    let member = rig.member("a").await;
    let tasks = || tokio::runtime::Handle::current().metrics().num_alive_tasks();
    let load = async || {
        sleep(secs(150)).await;
        let before = rig.cluster.broker(0).requests().len();
        sleep(secs(60)).await;
        (tasks(), rig.cluster.broker(0).requests().len() - before)
    };
    let (tasks_before, requests_before) = load().await;
    assert!(requests_before < 90, "an idle consumer made {requests_before} requests in a minute");
    for _ in 0..500 {
        let visitor = rig.member("b").await;
        sleep(ms(200)).await;
        visitor.close().await.unwrap();
        visitor.client.close().await;
    }
    let (tasks_after, requests_after) = load().await;
    assert!(tasks_after <= tasks_before && requests_after <= requests_before + 10);
    assert_eq!(member.queues().await.len(), 4);
    assert!(member.status().await.iter().all(|status| status.buffered_bytes == 0));
}

#[tokio::test(start_paused = true)]
async fn an_unordered_member_whose_lock_was_taken_does_not_commit_over_the_new_owner() {
    let rig = Rig::start(masters(1, 2)).await;
    // It starts alone, when it has nobody to wait for.
    let member = rig.member("a").await;
    sleep(secs(1)).await;
    let _other = rig.member("b").await;
    sleep(secs(1)).await;
    rig.put(0..20);
    let held = member.take().await;

    // This is what a member finds when it wakes from a long freeze.
    let broker = rig.cluster.broker(0);
    let refusal = Fault::answer(ResponseCode::SUCCESS, "", &Locked::default());
    broker.fail_requests(RequestCode::LOCK_BATCH_MQ, vec![refusal; 1000]);
    rig.group.set_offset(rig.queue(0), 8);
    sleep(secs(10)).await;
    ack_all(held);
    assert!(member.take().await.is_empty());
    broker.clear_faults();
    assert!(member.saw(|event| matches!(event, Event::Lost { .. })));
    assert_eq!(member.drain().await, [16, 18]);
}

#[tokio::test(start_paused = true)]
async fn a_member_that_only_seemed_to_be_alone_waits_for_the_lock() {
    let rig = Rig::single().await;
    rig.put(0..5);
    // The first member's two looks at the group are slow, and the second's is between them.
    let looks = [Fault::delay(ms(300)), Fault::none(), Fault::none(), Fault::delay(ms(300))];
    rig.cluster.broker(0).fail_requests(RequestCode::GET_CONSUMER_LIST_BY_GROUP, looks);
    let first = rig.member("b").await;
    sleep(ms(100)).await;
    let second = rig.member("a").await;
    let (first, second) = tokio::join!(first.take(), second.take());
    assert_eq!((first.len(), second.len()), (0, 5));
}
