//! Where a group starts, what it commits, and what moves it.

use std::time::{Duration, UNIX_EPOCH};

use rktmq_consumer::{ConsumerBuilder, ErrorKind, Event, Filter, Order, ResetCause, Start};
use rktmq_testkit::{Fault, RequestCode, ResponseCode};
use tokio::time::sleep;

use crate::rig::*;

fn latest(consumer: ConsumerBuilder) -> ConsumerBuilder {
    consumer.start(Start::Latest)
}

#[tokio::test(start_paused = true)]
async fn a_new_group_starts_at_the_oldest_message_that_is_left() {
    for version in VERSIONS {
        let rig = Rig::start(masters(1, 1).version(version)).await;
        rig.put(0..10);
        rig.queues[0].expire_before(6);
        let member = rig.member("a").await;
        assert_eq!(member.drain().await, range(6..10));
        assert!(!member.saw(|event| matches!(event, Event::Expired { .. })));
    }
}

#[tokio::test(start_paused = true)]
async fn latest_skips_a_young_topic_and_is_stored_before_the_build_returns() {
    for cluster in [masters(2, 2), masters(2, 2).version(VERSIONS[0]), masters(2, 2).proxy()] {
        let rig = Rig::start(cluster).await;
        rig.put(0..100);
        rig.member_with("a", latest).await.cut_off();
        rig.put(100..110);
        assert_eq!(sorted(rig.member_with("b", latest).await.drain().await), range(100..110));
    }
}

#[tokio::test(start_paused = true)]
async fn a_start_time_is_exact_on_every_version() {
    for version in VERSIONS {
        for (after_ms, first) in [(0, 100), (1, 200), (999, 200), (5000, 300)] {
            let rig = Rig::start(masters(1, 1).version(version)).await;
            for hundred in 0..3 {
                rig.put(100 * hundred..100 * (hundred + 1));
                sleep(secs(1)).await;
            }
            let stored_at = rig
                .cluster
                .messages(TOPIC)
                .iter()
                .find(|it| number(it) == 100)
                .unwrap()
                .store_timestamp;
            let time = UNIX_EPOCH + Duration::from_millis(stored_at as u64 + after_ms);
            let member = rig.member_with("a", |consumer| consumer.start(Start::At(time))).await;
            assert_eq!(member.drain().await, range(first..300), "{version} +{after_ms}");
        }
    }
}

#[tokio::test(start_paused = true)]
async fn a_stored_offset_wins_and_a_queue_that_is_new_starts_at_its_beginning() {
    let rig = Rig::start(masters(2, 1)).await;
    rig.put(0..8);
    rig.group.set_offset(rig.queue(0), 3);
    assert_eq!(sorted(rig.member_with("a", latest).await.drain().await), [1, 3, 5, 6, 7]);
}

#[tokio::test(start_paused = true)]
async fn a_stored_zero_wins_too() {
    for version in VERSIONS {
        let rig = Rig::start(masters(1, 1).version(version)).await;
        rig.member_with("a", latest).await.close().await.unwrap();
        rig.put(0..3);
        assert_eq!(rig.member_with("a", latest).await.drain().await, [0, 1, 2]);
    }
}

#[tokio::test(start_paused = true)]
async fn a_failed_query_is_never_a_start_point() {
    let rig = Rig::single().await;
    rig.put(0..10);
    rig.group.set_offset(rig.queue(0), 4);
    let failures = [Fault::busy(), Fault::hang(), Fault::error(ResponseCode::SYSTEM_ERROR, "oh")];
    let broker = rig.cluster.broker(0);
    broker.fail_requests(RequestCode::QUERY_CONSUMER_OFFSET, [failures.clone(), failures].concat());
    let refused = rig.join("a", |consumer| latest(consumer).subscribe(TOPIC, Filter::all())).await;
    assert_eq!(refused.err().unwrap().kind(), ErrorKind::Busy);
    assert_eq!(rig.member("a").await.next_number().await, 4);
}

#[tokio::test(start_paused = true)]
async fn a_commit_is_confirmed_and_stops_at_the_oldest_unfinished_message() {
    let rig = Rig::single().await;
    rig.put(0..5);
    let member = rig.member("a").await;
    let mut messages = member.take().await;
    let held = messages.remove(2);
    ack_all(messages);
    member.commit().await.unwrap();
    assert_eq!(rig.offset(), Some(2));

    held.ack();
    rig.cluster
        .broker(0)
        .fail_requests(RequestCode::UPDATE_CONSUMER_OFFSET, vec![Fault::busy(); 3]);
    assert_eq!(member.commit().await.unwrap_err().kind(), ErrorKind::Busy);
    within(secs(5), || rig.offset() == Some(5)).await;
}

#[tokio::test(start_paused = true)]
async fn expired_messages_are_reported() {
    let rig = Rig::single().await;
    rig.put(0..100);
    rig.group.set_offset(rig.queue(0), 10);
    rig.queues[0].expire_before(95);
    let member = rig.member("a").await;
    assert_eq!(member.drain().await, range(95..100));
    assert!(
        member.saw(|event| matches!(event, Event::Expired { offsets, .. } if *offsets == (10..95)))
    );
}

#[tokio::test(start_paused = true)]
async fn offsets_that_a_crashed_broker_uses_again_are_read_again() {
    for (refill, acked) in [(2, 10), (7, 10), (7, 3), (0, 3)] {
        let rig = Rig::single().await;
        rig.put(0..10);
        let member = rig.member("a").await;
        for _ in 0..acked {
            member.next().await.ack();
        }
        sleep(secs(2)).await;
        rig.cluster.broker(0).disconnect();
        rig.queues[0].truncate(5);
        rig.put(100..100 + refill);
        sleep(secs(3)).await;
        assert_eq!(member.drain().await, [range(acked..5), range(100..100 + refill)].concat());
        member.assert_reported("the broker lost the end of the queue");
    }
}

#[tokio::test(start_paused = true)]
async fn an_operators_reset_outlasts_held_pulls_and_pending_acks() {
    for version in VERSIONS {
        for target in [2, 10] {
            let rig = Rig::start(masters(1, 1).version(version)).await;
            rig.put(0..10);
            let member = rig.member("a").await;
            let mut pending = member.take().await;
            ack_all(pending.drain(..5));
            sleep(secs(2)).await;

            rig.group.reset_queue(rig.queue(0), target);
            pending.remove(0).ack();
            let is_reset =
                |event: &Event| matches!(event, Event::Reset { cause: ResetCause::Operator, .. });
            within(secs(21), || member.saw(is_reset)).await;
            pending.remove(0).retry();
            ack_all(pending);
            sleep(secs(5)).await;
            assert_eq!(rig.offset(), Some(target));
            assert_eq!(member.drain().await, range(target as u32..10));
            assert!(rig.group.retries().is_empty());
        }
    }
}

#[tokio::test(start_paused = true)]
async fn a_seek_is_committed_and_an_ordered_queue_first_finishes_its_message() {
    let rig = Rig::single().await;
    rig.put(0..10);
    let member = rig.member_with("a", |consumer| consumer.order(Order::Queue)).await;
    let running = member.next().await;
    assert_eq!(member.seek(running.queue(), 7).await.unwrap(), 7);
    assert_eq!(rig.offset(), Some(7));
    assert!(member.take().await.is_empty());
    running.ack();
    assert_eq!(member.drain().await, [7, 8, 9]);

    member.seek(rig.queue(0), Start::Earliest).await.unwrap();
    assert_eq!(member.drain().await, range(0..10));
    let beyond = member.seek(rig.queue(0), 11).await.unwrap_err();
    assert!(beyond.to_string().contains("holds 0 to 10"), "{beyond}");
    let other = rktmq_consumer::TopicQueue::default();
    assert_eq!(member.seek(&other, 0).await.unwrap_err().kind(), ErrorKind::Invalid);
}

#[tokio::test(start_paused = true)]
async fn a_refused_seek_passes_on_the_reset_that_it_has_heard_of() {
    let rig = Rig::single().await;
    rig.put(0..10);
    rig.queues[0].expire_before(2);
    let member = rig.member("a").await;
    assert_eq!(member.drain().await, range(2..10));
    // By now only a change of owner would make the member look at the stored offset.
    sleep(secs(61)).await;

    rig.group.reset_queue(rig.queue(0), 4);
    let pulls = || rig.cluster.broker(0).requests_of(RequestCode::PULL_MESSAGE).len();
    let before = pulls();
    member.seek(rig.queue(0), 11).await.unwrap_err();
    assert!(pulls() > before, "the seek has not pulled");
    assert_eq!(member.drain_for(secs(40)).await, range(4..10));
}

#[tokio::test(start_paused = true)]
async fn the_right_to_subscribe_is_enough_to_start_and_to_recover() {
    use RequestCode as Code;
    let rig = Rig::single().await;
    rig.cluster.broker(0).script(|request| {
        let needs_get =
            [Code::GET_MIN_OFFSET, Code::GET_MAX_OFFSET, Code::SEARCH_OFFSET_BY_TIMESTAMP];
        let denial = Fault::error(ResponseCode::NO_PERMISSION, "no matched policies");
        needs_get.contains(&request.request_code()).then_some(denial)
    });
    rig.put(0..10);
    rig.queues[0].expire_before(6);
    let member = rig.member("a").await;
    assert_eq!(member.drain().await, range(6..10));
    rig.cluster.broker(0).disconnect();
    rig.queues[0].truncate(8);
    rig.put(100..103);
    assert_eq!(member.drain().await, range(100..103));
}

#[tokio::test(start_paused = true)]
async fn a_reset_reaches_a_queue_that_is_stuck_with_a_full_buffer() {
    for version in VERSIONS {
        let rig = Rig::start(masters(1, 1).version(version)).await;
        rig.put(0..2000);
        let member =
            rig.member_with("a", |consumer| consumer.order(Order::Queue).max_bytes(100_000)).await;
        let poison = member.next().await;
        sleep(secs(5)).await;
        rig.group.reset_queue(rig.queue(0), 1);
        within(secs(21), || member.saw(|event| matches!(event, Event::Reset { .. }))).await;
        poison.retry();
        assert_eq!(member.next_number().await, 1);
    }
}
