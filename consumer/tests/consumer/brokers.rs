//! Brokers that fail, and brokers with namespaces, access control and static topics.

use rktmq_consumer::{Consumer, Credentials, ErrorKind, Event, Filter, Order};
use rktmq_producer::Producer;
use rktmq_testkit::{Fault, Message, RequestCode};
use tokio::time::{Instant, sleep};

use crate::rig::*;

#[tokio::test(start_paused = true)]
async fn the_proxy_gets_no_chance_to_discard_an_answer() {
    // The second has more queues than a broker gets connections.
    for queues in [4, 40] {
        let rig = Rig::start(masters(1, queues).proxy()).await;
        for number in 0..2000 {
            let message = numbered(number).property("padding", "x".repeat(3000));
            rig.queues[number as usize % rig.queues.len()].put(message);
        }
        let member = rig.member("a").await;
        let messages = member.take().await;
        assert_eq!(sorted(numbers(&messages)), range(0..2000));

        messages.into_iter().for_each(|message| message.dead_letter());
        sleep(secs(20)).await;
        assert_eq!(rig.group.dead_letters().len(), 2000);
    }
}

#[tokio::test(start_paused = true)]
async fn a_frozen_broker_does_not_stall_the_other_brokers_queues() {
    for frozen in [0, 1] {
        let rig = Rig::start(masters(2, 1)).await;
        let member = rig.member("a").await;
        sleep(secs(1)).await;
        rig.cluster.broker(frozen).freeze();
        for round in 0..60 {
            let sent = Instant::now();
            rig.queues[1 - frozen].put(numbered(round));
            member.next().await.ack();
            assert!(sent.elapsed() < ms(200));
            sleep(secs(2)).await;
            assert_eq!(rig.group.offset(rig.queue(1 - frozen)), Some(i64::from(round) + 1));
        }
    }
}

#[tokio::test(start_paused = true)]
async fn a_slave_is_read_while_its_master_is_gone() {
    let rig = Rig::start(masters(1, 1).slaves()).await;
    rig.cluster.slaves()[0].set_slave_reads(true);
    let member = rig.member("a").await;
    sleep(secs(2)).await;
    member.pause();
    rig.put(0..100);
    sleep(secs(2)).await;
    rig.cluster.broker(0).stop();
    member.resume();
    assert_eq!(member.drain().await, range(0..100));
    assert_eq!(member.commit().await.unwrap_err().kind(), ErrorKind::NoMaster);

    rig.cluster.broker(0).restart().unwrap();
    within(secs(5), || rig.offset() == Some(100)).await;
    rig.put(100..101);
    assert_eq!(member.drain().await, [100]);
}

#[tokio::test(start_paused = true)]
async fn after_a_reconnect_the_offset_is_committed_again_and_nothing_is_repeated() {
    let rig = Rig::single().await;
    rig.put(0..5);
    let member = rig.member("a").await;
    assert_eq!(member.drain().await, range(0..5));
    // A broker writes offsets to its disk only every few seconds.
    rig.group.set_offset(rig.queue(0), 1);
    rig.cluster.broker(0).disconnect();
    within(secs(10), || rig.offset() == Some(5)).await;
    rig.cluster.broker(0).fail_requests(RequestCode::PULL_MESSAGE, [Fault::go_away()]);
    rig.put(5..7);
    assert_eq!(member.drain().await, [5, 6]);
    assert_eq!(rig.group.members(), ["a"]);
    assert!(!member.saw(|event| matches!(event, Event::Reset { .. } | Event::Revoked { .. })));
}

#[tokio::test(start_paused = true)]
async fn pulls_do_not_delay_sends_on_the_same_client() {
    let rig = Rig::single().await;
    stage_pulls(&rig, 0, Fault::stop_reading());
    let member = rig.member("a").await;
    sleep(secs(1)).await;
    let producer = Producer::builder(&member.client, "shop").build().await.unwrap();
    let started = Instant::now();
    producer.send(numbered(0)).await.unwrap();
    assert!(started.elapsed() < ms(100));
    rig.cluster.broker(0).clear_faults();
    assert_eq!(member.next_number().await, 0);
}

#[tokio::test(start_paused = true)]
async fn a_namespace_is_on_every_name_on_the_wire_and_on_none_that_the_user_sees() {
    for order in [Order::None, Order::Queue] {
        let rig = Rig::start(masters(1, 1).version(VERSIONS[0]).topic("eu%orders", 1)).await;
        let (queue, group) =
            (rig.cluster.queues("eu%orders").remove(0), rig.cluster.group("eu%shipping"));
        queue.put(Message::new("eu%orders", "0"));
        let client = rig.client("a").namespace("eu").connect().await.unwrap();
        let consumer = Consumer::builder(&client, GROUP).subscribe(TOPIC, Filter::all());
        let consumer = consumer.order(order.clone()).max_attempts(2).build().await.unwrap();
        for _ in 0..2 {
            let message = consumer.recv().await.unwrap();
            assert!(message.topic == TOPIC && !message.queue().topic.contains("eu"));
            assert_eq!(group.lock_holder(queue.name()).is_some(), matches!(order, Order::Queue));
            message.retry();
        }
        sleep(secs(2)).await;
        assert_eq!((group.dead_letters().len(), group.offset(queue.name())), (1, Some(1)));
        assert_eq!(group.member_offsets("a", "eu%orders").await.unwrap().offsets[queue.name()], 1);
        group.reset_queue(queue.name(), 0);
        assert_eq!(consumer.recv().await.unwrap().queue_offset, 0);
    }
}

#[tokio::test(start_paused = true)]
async fn every_request_is_signed() {
    let rig = Rig::start(masters(1, 1).account("shipper", "a secret key")).await;
    rig.put(0..1);
    let build = async |secret| {
        let client =
            rig.client("a").credentials(Credentials::new("shipper", secret)).connect().await?;
        Consumer::builder(&client, GROUP).subscribe(TOPIC, Filter::all()).build().await
    };
    assert_eq!(build("another key").await.unwrap_err().kind(), ErrorKind::Denied);
    let consumer = build("a secret key").await.unwrap();
    consumer.recv().await.unwrap().retry();
    consumer.recv().await.unwrap().ack();
    consumer.close().await.unwrap();
    assert_eq!(rig.offset(), Some(1));
}

#[tokio::test(start_paused = true)]
async fn a_static_topics_queues_have_javas_names_and_are_retried_by_a_copy() {
    let rig = Rig::single().await;
    rig.make_static();
    rig.put(0..1);
    let member = rig.member("a").await;
    let message = member.next().await;
    assert_eq!(message.queue().broker_name, "__syslo__global__");
    message.retry();
    assert_eq!(member.next().await.attempt(), 2);
    assert!(rig.cluster.broker(0).requests_of(RequestCode::CONSUMER_SEND_MSG_BACK).is_empty());
}
