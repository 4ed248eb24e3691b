//! Name servers that forget, and brokers that refuse.

use rktmq_consumer::{Consumer, ErrorKind, Event, Filter, Order};
use rktmq_testkit::protocol::operator::UpdateGroupAccess;
use rktmq_testkit::{Fault, RequestCode, ResponseCode};
use tokio::time::{Instant, sleep};

use crate::rig::*;

#[tokio::test(start_paused = true)]
async fn a_name_server_that_restarts_empty_changes_nothing() {
    for order in [Order::None, Order::Queue] {
        for registers_early in [false, true] {
            let rig = Rig::start(masters(2, 1)).await;
            let member = rig.member_with("a", |it| it.order(order.clone())).await;
            sleep(secs(25)).await;
            let name_server = &rig.cluster.name_servers()[0];
            name_server.restart().unwrap();
            if registers_early {
                rig.cluster.broker(0).register();
            }
            let asked = name_server.requests().len();
            for round in 0..60 {
                let sent = Instant::now();
                rig.put(2 * round..2 * round + 2);
                let numbers = vec![member.next_number().await, member.next_number().await];
                assert_eq!(sorted(numbers), range(2 * round..2 * round + 2));
                assert!(sent.elapsed() < ms(200), "round {round} took {:?}", sent.elapsed());
                sleep(secs(1)).await;
                assert!(round != 20 || name_server.requests().len() > asked, "nobody asked it");
            }
            assert!(!member.saw(|event| !matches!(event, Event::Assigned { .. })));
        }
    }
}

#[tokio::test(start_paused = true)]
async fn a_broker_that_leaves_the_route_gets_the_last_commit_and_the_unlock() {
    let rig = Rig::start(masters(2, 1)).await;
    rig.put(1..2);
    let member = rig.member_with("a", |it| it.order(Order::Queue)).await;
    let running = member.next().await;
    rig.cluster.broker(1).unregister();
    sleep(secs(80)).await;
    running.ack();
    sleep(secs(1)).await;
    assert_eq!(member.queues().await, [rig.queue(0).clone()]);
    assert_eq!(
        (rig.group.offset(rig.queue(1)), rig.group.lock_holder(rig.queue(1))),
        (Some(1), None)
    );
}

#[tokio::test(start_paused = true)]
async fn a_topic_that_is_forbidden_to_the_group_is_not_read() {
    let rig = Rig::start(masters(1, 1).topic("refunds", 1)).await;
    let admin = rig.client("operator").connect().await.unwrap();
    let allow = async |readable| {
        let (consumer_group, topic) = (GROUP.into(), TOPIC.into());
        let request = UpdateGroupAccess { consumer_group, topic, readable: Some(readable) };
        admin.call(&rig.cluster.broker(0).address(), &request).await.unwrap();
    };
    allow(false).await;
    rig.put(0..40);
    rig.cluster.put(rktmq_testkit::Message::new("refunds", "77"));
    let member = rig.member_with("a", |it| it.subscribe("refunds", Filter::all())).await;
    assert_eq!(member.drain_for(secs(30)).await, [77]);
    member.assert_reported("is forbidden for topic[orders]");

    allow(true).await;
    assert_eq!(member.drain_for(secs(5)).await, range(0..40));
    allow(false).await;
    sleep(secs(21)).await;
    rig.put(40..50);
    assert!(member.drain_for(secs(30)).await.is_empty());
}

fn refuse_writes(rig: &Rig, broker: usize) {
    rig.cluster.broker(broker).script(|request| {
        let writes = [RequestCode::CONSUMER_SEND_MSG_BACK, RequestCode::SEND_MESSAGE_V2];
        let refusal = Fault::error(ResponseCode::SERVICE_NOT_AVAILABLE, "the disk is full");
        writes.contains(&request.request_code()).then_some(refusal)
    });
}

#[tokio::test(start_paused = true)]
async fn a_message_that_its_broker_cannot_store_again_goes_to_another() {
    let rig = Rig::start(masters(2, 1)).await;
    refuse_writes(&rig, 0);
    rig.queues[0].put(numbered(0));
    let member = rig.member("a").await;
    member.next().await.retry();
    within(secs(5), || rig.offset() == Some(1)).await;
    let again = member.next().await;
    assert_eq!((number(&again), again.attempt(), &*again.queue().broker_name), (0, 2, "broker-b"));
    member.assert_reported("the disk is full");
}

#[tokio::test(start_paused = true)]
async fn a_message_that_no_broker_can_store_again_is_retried_in_place() {
    let rig = Rig::single().await;
    refuse_writes(&rig, 0);
    rig.put(0..1);
    let member = rig.member("a").await;
    member.next().await.retry();
    let failed = Instant::now();
    let again = member.next().await;
    assert!((10..15).contains(&failed.elapsed().as_secs()), "{:?}", failed.elapsed());
    assert_eq!((again.attempt(), rig.offset()), (2, Some(0)));
    again.ack();
    within(secs(2), || rig.offset() == Some(1)).await;
}

#[tokio::test(start_paused = true)]
async fn a_retry_that_a_crashing_broker_confirmed_is_stored_again() {
    for down_for in [1, 100] {
        let rig = Rig::start(masters(2, 1)).await;
        rig.queues[0].put(numbered(0));
        let broker = rig.cluster.broker(0);
        let lost = Fault::answer(ResponseCode::SUCCESS, "", &());
        broker.fail_requests(RequestCode::CONSUMER_SEND_MSG_BACK, [lost]);
        let member = rig.member("a").await;
        member.next().await.retry();
        sleep(secs(3)).await;
        assert_eq!((rig.offset(), rig.group.retries().len()), (Some(1), 0));

        broker.stop();
        sleep(secs(down_for)).await;
        broker.restart().unwrap();
        assert_eq!(member.drain_for(secs(60)).await, [0]);
    }
}

#[tokio::test(start_paused = true)]
async fn a_retry_that_has_had_time_to_be_flushed_is_not_stored_again() {
    let rig = Rig::single().await;
    rig.put(0..1);
    let member = rig.member("a").await;
    member.next().await.retry_after(secs(600));
    sleep(secs(15)).await;
    assert!(member.status().await.iter().all(|status| status.buffered_bytes == 0));
    rig.cluster.broker(0).restart().unwrap();
    sleep(secs(15)).await;
    assert_eq!(rig.group.retries().len(), 1);
}

#[tokio::test(start_paused = true)]
async fn a_group_whose_retry_topic_cannot_exist_is_refused() {
    let rig = Rig::start(masters(1, 1).topic("eu%orders", 1)).await;
    for (namespace, longest) in [("", 120), ("eu", 117)] {
        let client = rig.client("a").namespace(namespace).connect().await.unwrap();
        let build = |length| {
            Consumer::builder(&client, "g".repeat(length)).subscribe(TOPIC, Filter::all()).build()
        };
        build(longest).await.unwrap();
        let refusal = build(longest + 1).await.unwrap_err();
        assert_eq!(refusal.kind(), ErrorKind::Invalid);
        assert!(refusal.to_string().contains("120"), "{refusal}");
    }
}

#[tokio::test(start_paused = true)]
async fn a_broker_that_gets_the_heartbeat_late_still_forbids_the_topic() {
    let rig = Rig::start(masters(2, 1)).await;
    let (consumer_group, topic) = (GROUP.into(), TOPIC.into());
    let request = UpdateGroupAccess { consumer_group, topic, readable: Some(false) };
    let admin = rig.client("operator").connect().await.unwrap();
    admin.call(&rig.cluster.broker(1).address(), &request).await.unwrap();
    rig.cluster.broker(1).fail_requests(RequestCode::HEART_BEAT, vec![Fault::reorder(ms(2500)); 2]);
    rig.put(0..2);
    let member = rig.member("a").await;
    assert_eq!(member.drain_for(secs(30)).await, [0]);
    member.assert_reported("is forbidden for topic[orders]");
}
