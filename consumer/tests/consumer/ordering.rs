//! Order by queue and by key, and the locks that it needs.

use rktmq_consumer::{ConsumerBuilder, Event, Order, StoredMessage};
use rktmq_testkit::protocol::consumer::Locked;
use rktmq_testkit::{Fault, RequestCode, ResponseCode};
use tokio::time::{Instant, sleep};

use crate::rig::*;

fn by_queue(consumer: ConsumerBuilder) -> ConsumerBuilder {
    consumer.order(Order::Queue)
}

#[tokio::test(start_paused = true)]
async fn a_failed_message_comes_again_before_the_next_one_however_often_it_fails() {
    let rig = Rig::single().await;
    rig.put(0..2);
    let (member, started) = (rig.member_with("a", by_queue).await, Instant::now());
    for attempt in 1..=30 {
        let message = member.next().await;
        assert_eq!((number(&message), message.attempt()), (0, attempt));
        message.retry();
    }
    member.next().await.retry_after(ms(2500));
    member.next().await.ack();
    assert_eq!(started.elapsed().as_secs(), 63 + 24 * 60 + 2);
    assert_eq!(member.drain().await, [1]);
    assert!(rig.group.retries().is_empty() && rig.group.dead_letters().is_empty());
}

#[tokio::test(start_paused = true)]
async fn with_a_limit_the_next_message_follows_the_dead_letter() {
    let rig = Rig::single().await;
    rig.put(0..2);
    let member = rig.member_with("a", |consumer| by_queue(consumer).max_attempts(2)).await;
    member.next().await.retry();
    member.next().await.retry();
    assert_eq!(member.next_number().await, 1);
    assert_eq!(rig.group.dead_letters().len(), 1);
}

#[tokio::test(start_paused = true)]
async fn the_keys_of_one_queue_run_in_parallel() {
    let rig = Rig::single().await;
    let keys = ["RKTMQ_ORDER_KEY\u{1}x\u{2}", "__SHARDINGKEY\u{1}y\u{2}", ""];
    for number in 0..9 {
        let mut message = StoredMessage::new(TOPIC, number.to_string());
        message.wire_properties = keys[number % 3].into();
        rig.queues[0].put_stored(message);
    }
    let member = rig.member_with("a", |consumer| consumer.order(Order::Key)).await;
    let mut first = member.take().await;
    assert_eq!(numbers(&first), [0, 1, 2]);
    first.remove(1).ack();
    assert_eq!(member.drain().await, [4, 7]);
    assert_eq!(rig.offset(), Some(0));
    ack_all(first);
    assert_eq!(member.drain().await, [3, 5, 6, 8]);
}

#[tokio::test(start_paused = true)]
async fn the_producers_order_key_is_the_consumers_key() {
    let rig = Rig::single().await;
    let client = rig.client("sender").connect().await.unwrap();
    let producer = rktmq_producer::Producer::builder(&client, "shop").build().await.unwrap();
    for (number, key) in (0..).zip(["x", "x", "y"]) {
        producer.send(numbered(number).order_key(key)).await.unwrap();
    }
    let member = rig.member_with("a", |consumer| consumer.order(Order::Key)).await;
    assert_eq!(numbers(&member.take().await), [0, 2]);
}

#[tokio::test(start_paused = true)]
async fn a_key_can_be_the_users_own_and_a_panic_in_it_is_damage() {
    let rig = Rig::single().await;
    rig.put(0..6);
    let order = Order::by_key(|message| {
        assert_ne!(number(message), 5);
        Some(number(message) / 2)
    });
    let member = rig.member_with("a", |consumer| consumer.order(order)).await;
    assert_eq!(numbers(&member.take().await), [0, 2, 4]);
    member.assert_reported("Order::by_key panicked");
    assert_eq!(rig.group.dead_letters().len(), 1);
}

#[tokio::test(start_paused = true)]
async fn a_stuck_key_with_a_long_backlog_does_not_stall_the_other_keys() {
    let rig = Rig::single().await;
    rig.put(0..6000);
    let order = Order::by_key(|message| Some(number(message) % 2));
    let member = rig.member_with("a", |consumer| consumer.order(order)).await;
    let (_stuck, started) = (member.next().await, Instant::now());
    for expected in (1..6000).step_by(2) {
        let message = member.next().await;
        assert_eq!(number(&message), expected);
        message.ack();
    }
    assert!(started.elapsed() < secs(4));
}

#[tokio::test(start_paused = true)]
async fn after_a_crash_the_queue_waits_for_the_lock_and_says_why() {
    let rig = Rig::single().await;
    rig.put(0..1);
    let (crashing, other) =
        (rig.member_with("a", by_queue).await, rig.member_with("b", by_queue).await);
    let _running = crashing.next().await;
    assert_eq!(rig.group.lock_holder(rig.queue(0)).as_deref(), Some("a"));
    crashing.cut_off();
    let crashed = Instant::now();
    assert_eq!(other.next_number().await, 0);
    assert_eq!(crashed.elapsed().as_secs(), 60);
    assert!(other.saw(|event| matches!(event, Event::WaitingForLock { .. })));
    assert!(crashing.saw(|event| matches!(event, Event::Lost { .. })));
}

#[tokio::test(start_paused = true)]
async fn delivery_and_commits_stop_when_the_lock_is_not_renewed() {
    let refusal = Fault::answer(ResponseCode::SUCCESS, "", &Locked::default());
    for (fault, lost_after) in [(Fault::hang(), 31), (refusal, 11)] {
        let rig = Rig::single().await;
        rig.put(0..3);
        let member = rig.member_with("a", by_queue).await;
        let running = member.next().await;
        let broker = rig.cluster.broker(0);
        broker.fail_requests(RequestCode::LOCK_BATCH_MQ, vec![fault; 1000]);
        sleep(secs(lost_after)).await;
        running.ack();
        assert!(member.take().await.is_empty());
        assert!(member.saw(|event| matches!(event, Event::Lost { .. })));

        // Another member may have moved on meanwhile.
        rig.group.set_offset(rig.queue(0), 2);
        broker.clear_faults();
        sleep(secs(5)).await;
        assert_eq!(member.drain().await, [2]);
    }
}

#[tokio::test(start_paused = true)]
async fn the_queues_of_a_broker_without_a_master_wait_and_the_others_run() {
    let rig = Rig::start(masters(2, 1).slaves()).await;
    rig.put(0..4);
    rig.cluster.slaves()[0].set_slave_reads(true);
    rig.cluster.broker(0).stop();
    let member = rig.member_with("a", by_queue).await;
    assert_eq!(member.drain().await, [1, 3]);
    member.assert_reported("has no master");
    rig.cluster.broker(0).restart().unwrap();
    sleep(secs(3)).await;
    assert_eq!(member.drain().await, [0, 2]);
}

#[tokio::test(start_paused = true)]
async fn a_hand_over_never_overtakes_a_slow_handler() {
    let rig = Rig::single().await;
    rig.put(0..2);
    let old = rig.member_with("b", by_queue).await;
    let slow = old.next().await;
    let new = rig.member_with("a", by_queue).await;
    sleep(secs(300)).await;
    assert!(new.take().await.is_empty());
    slow.ack();
    assert_eq!(new.drain().await, [1]);
}

#[tokio::test(start_paused = true)]
async fn nothing_is_delivered_while_the_broker_that_holds_the_lock_is_down() {
    let rig = Rig::start(masters(1, 1).slaves()).await;
    rig.put(0..3);
    let member = rig.member_with("a", by_queue).await;
    let running = member.next().await;
    rig.cluster.broker(0).stop();
    sleep(ms(100)).await;
    running.ack();
    assert!(member.take().await.is_empty());
    rig.cluster.broker(0).restart().unwrap();
    assert_eq!((member.next_number().await, member.next_number().await), (1, 2));
}

#[tokio::test(start_paused = true)]
async fn a_stuck_key_does_not_slow_keys_whose_own_messages_wait_for_each_other() {
    let rig = Rig::single().await;
    rig.put(0..6000);
    // Half of the messages have the stuck key, and the others come in pairs.
    let key = |number: u32| if number.is_multiple_of(2) { 0 } else { 1 + number / 4 };
    let order = Order::by_key(move |message| Some(key(number(message))));
    let member = rig.member_with("a", |consumer| consumer.order(order)).await;
    let (_stuck, started) = (member.next().await, Instant::now());
    for _ in 0..1500 {
        ack_all([member.next().await, member.next().await]);
    }
    assert!(started.elapsed() < secs(4), "{:?}", started.elapsed());
}

#[tokio::test(start_paused = true)]
async fn a_queue_whose_lock_has_lapsed_is_not_unlocked_under_a_running_handler() {
    let rig = Rig::single().await;
    rig.put(0..2);
    let member = rig.member_with("b", by_queue).await;
    let _running = member.next().await;
    let broker = rig.cluster.broker(0);
    let failure = Fault::error(ResponseCode::SYSTEM_ERROR, "no");
    broker.fail_requests(RequestCode::LOCK_BATCH_MQ, vec![failure; 1000]);
    sleep(secs(31)).await;
    let _other = rig.member_with("a", by_queue).await;
    sleep(secs(5)).await;
    assert_eq!(rig.group.lock_holder(rig.queue(0)).as_deref(), Some("b"));
}
