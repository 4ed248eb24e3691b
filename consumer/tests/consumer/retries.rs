//! Retries, dead letters, overdue messages and damaged records.

use rktmq_consumer::{Event, Order, StoredMessage};
use rktmq_testkit::protocol::Compression;
use rktmq_testkit::{Fault, RequestCode, ResponseCode};
use tokio::time::{Instant, sleep};

use crate::rig::*;

const SEND_BACK: RequestCode = RequestCode::CONSUMER_SEND_MSG_BACK;

#[tokio::test(start_paused = true)]
async fn a_failing_message_climbs_the_ladder_and_becomes_a_dead_letter() {
    let clusters = VERSIONS.map(|version| masters(1, 1).version(version));
    for cluster in clusters.into_iter().chain([masters(1, 1).proxy()]) {
        let rig = Rig::start(cluster).await;
        let sent = rig.queues[0].put(numbered(7).tag("paid"));
        let member = rig.member_with("a", |consumer| consumer.max_attempts(3)).await;
        let started = Instant::now();
        for (attempt, seconds) in [(1, 0), (2, 10), (3, 40)] {
            let message = member.next().await;
            assert_eq!((message.attempt(), started.elapsed().as_secs()), (attempt, seconds));
            assert_eq!((message.id(), &*message.topic), (sent.id(), TOPIC));
            assert_eq!(message.queue().topic == TOPIC, attempt == 1);
            message.retry();
        }
        sleep(secs(2)).await;
        assert_eq!(rig.group.dead_letters().iter().map(number).collect::<Vec<_>>(), [7]);
        assert!(member.saw(|event| matches!(event, Event::DeadLettered { .. })));
        assert_eq!(rig.group.lag("%RETRY%shipping"), 0);
    }
}

#[tokio::test(start_paused = true)]
async fn by_default_a_message_is_delivered_17_times() {
    let rig = Rig::single().await;
    rig.put(0..1);
    let member = rig.member("a").await;
    for attempt in 1..=17 {
        let message = member.next().await;
        assert!(message.attempt() == attempt && rig.group.dead_letters().is_empty());
        message.retry_after(secs(1));
    }
    within(secs(1), || rig.group.dead_letters().len() == 1).await;
}

#[tokio::test(start_paused = true)]
async fn a_message_can_be_delayed_dropped_or_given_up() {
    let rig = Rig::single().await;
    rig.put(0..3);
    let member = rig.member("a").await;
    let started = Instant::now();
    member.next().await.retry_after(secs(100));
    drop(member.next().await);
    member.next().await.dead_letter();
    for (expected, seconds) in [(1, 10), (0, 120)] {
        let message = member.next().await;
        assert_eq!((number(&message), started.elapsed().as_secs()), (expected, seconds));
        message.ack();
    }
    assert_eq!(rig.group.dead_letters().iter().map(number).collect::<Vec<_>>(), [2]);
}

#[tokio::test(start_paused = true)]
async fn a_refused_send_back_is_reported_and_made_again() {
    let rig = Rig::single().await;
    rig.put(0..1);
    let refusal = Fault::error(ResponseCode::SYSTEM_ERROR, "the disk is full");
    rig.cluster.broker(0).fail_requests(SEND_BACK, [refusal.clone(), refusal]);
    let member = rig.member("a").await;
    member.next().await.retry();
    assert_eq!(member.next().await.attempt(), 2);
    member.assert_reported("the disk is full");
    assert_eq!(rig.cluster.broker(0).requests_of(SEND_BACK).len(), 3);
}

#[tokio::test(start_paused = true)]
async fn a_message_that_the_broker_cannot_find_is_sent_as_a_copy() {
    for version in VERSIONS {
        let rig = Rig::start(masters(1, 1).version(version)).await;
        let sent = rig.queues[0].put(numbered(7).tag("paid").key("k").property("region", "eu"));
        let refusal = Fault::error(ResponseCode::SYSTEM_ERROR, "look message by offset failed");
        rig.cluster.broker(0).fail_requests(SEND_BACK, vec![refusal; 100]);
        let member = rig.member_with("a", |consumer| consumer.max_attempts(2)).await;
        member.next().await.retry();
        let again = member.next().await;
        assert_eq!(
            (again.attempt(), again.id(), again.to_message()),
            (2, sent.id(), sent.to_message())
        );
        again.retry();
        within(secs(5), || rig.group.dead_letters().len() == 1).await;
    }
}

#[tokio::test(start_paused = true)]
async fn a_retry_keeps_the_id_of_a_message_that_also_carries_its_batchs() {
    let rig = Rig::single().await;
    let mut message = StoredMessage::new(TOPIC, "0");
    message.wire_properties = "UNIQ_KEY\u{1}member\u{2}UNIQ_KEY\u{1}batch\u{2}".into();
    rig.queues[0].put_stored(message);
    let member = rig.member("a").await;
    member.next().await.retry();
    let again = member.next().await;
    assert_eq!((again.id(), again.properties().id()), ("member", Some("member")));
}

#[tokio::test(start_paused = true)]
async fn the_offset_stays_at_a_failed_message_until_its_copy_is_stored() {
    let rig = Rig::single().await;
    rig.put(0..10);
    let writes = [SEND_BACK, RequestCode::SEND_MESSAGE_V2];
    rig.cluster
        .broker(0)
        .script(move |request| writes.contains(&request.request_code()).then(Fault::hang));
    let member = rig.member("a").await;
    let mut messages = member.take().await;
    messages.remove(5).retry();
    ack_all(messages);
    sleep(secs(60)).await;
    assert!(member.close().await.is_err());
    assert_eq!(rig.offset(), Some(5));
    assert_eq!(rig.member("a").await.drain().await, range(5..10));
}

#[tokio::test(start_paused = true)]
async fn a_group_without_retry_queues_keeps_its_failed_messages() {
    let rig = Rig::single().await;
    rig.cluster.broker(0).create_topic("%RETRY%shipping", 0);
    rig.put(0..1);
    let member = rig.member("a").await;
    member.next().await.retry();
    sleep(secs(10)).await;
    member.assert_reported("retryQueueNums");
    assert_eq!(rig.offset(), Some(0));
}

#[tokio::test(start_paused = true)]
async fn a_message_that_is_never_settled_stops_nothing_and_is_retried_in_the_end() {
    let rig = Rig::single().await;
    rig.put(0..5001);
    let member = rig.member("a").await;
    let (stuck, started) = (member.next().await, Instant::now());
    assert_eq!(member.drain().await, range(1..5001));
    sleep(secs(60)).await;
    let status = member.status().await.pop().unwrap();
    assert_eq!((status.offset, status.lag, status.unsettled), (0, 5001, 1));
    assert!(status.oldest_unsettled.unwrap() >= secs(60));

    let again = member.next().await;
    assert_eq!((number(&again), started.elapsed().as_secs() / 60), (0, 15));
    assert!(member.saw(|event| matches!(event, Event::Overdue { offset: 0, .. })));
    assert_eq!(rig.offset(), Some(5001));
    stuck.retry();
    sleep(secs(1)).await;
    assert_eq!(rig.group.retries().len(), 1);
}

#[tokio::test(start_paused = true)]
async fn damaged_records_become_dead_letters_and_hide_nothing() {
    for order in [Order::None, Order::Queue] {
        let rig = Rig::single().await;
        rig.put(0..3);
        rig.queues[0].damage(1);
        let mut not_zlib = StoredMessage::new(TOPIC, "3");
        not_zlib.sys_flag = Compression::Zlib.sys_flag();
        rig.queues[0].put_stored(not_zlib);
        rig.put(4..5);
        let member = rig.member_with("a", |consumer| consumer.order(order)).await;
        assert_eq!(member.drain().await, [0, 2, 4]);
        assert_eq!(rig.group.dead_letters().iter().map(number).collect::<Vec<_>>(), [1, 3]);
        member.assert_reported("offset 1 of orders/broker-a/0 is damaged");
        member.assert_reported("cannot decompress");
        assert_eq!(rig.offset(), Some(5));
    }
}

#[tokio::test(start_paused = true)]
async fn an_unreadable_record_is_kept_as_raw_bytes() {
    let rig = Rig::single().await;
    rig.put(0..3);
    stage_pulls(&rig, 0, Fault::answer(ResponseCode::SUCCESS, "FOUND", &Staged(3, vec![7; 300])));
    assert_eq!(rig.member("a").await.drain().await, [1, 2]);
    assert_eq!(rig.group.dead_letters()[0].body, vec![7; 300]);
}

#[tokio::test(start_paused = true)]
async fn a_failed_message_of_a_compaction_topic_comes_back_itself() {
    for cluster in [masters(1, 1), masters(1, 1).proxy()] {
        let rig = Rig::start(cluster.topic("refunds", 1)).await;
        rig.cluster.broker(0).use_compaction(TOPIC);
        let other = rig.cluster.put(rktmq_testkit::Message::new("refunds", "7777"));
        rig.queues[0].put(numbered(0).key("order-0"));
        let member = rig.member("a").await;
        let message = member.next().await;
        assert_eq!(message.commit_log_offset, other.commit_log_offset);
        message.retry();
        assert_eq!(member.next_number().await, 0);
    }
}
