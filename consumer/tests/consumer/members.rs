//! Dividing the queues, and members that disagree.

use rktmq_consumer::{Allocation, Client, ConsumerBuilder, Event, Filter, MemoryOffsets};
use rktmq_testkit::protocol::heartbeat::{ConsumeType, ConsumerData, Heartbeat, Subscription};
use rktmq_testkit::protocol::{Frame, Language};
use rktmq_testkit::{Fault, RequestCode};
use tokio::time::sleep;

use crate::rig::*;

async fn ids(member: &Member) -> Vec<u32> {
    member.queues().await.iter().map(|queue| queue.queue_id).collect()
}

fn tagged(tag: &'static str) -> impl FnOnce(ConsumerBuilder) -> ConsumerBuilder {
    move |consumer| consumer.subscribe(TOPIC, Filter::tags([tag]))
}

#[tokio::test(start_paused = true)]
async fn each_strategy_divides_the_queues() {
    let last_takes_all = Allocation::custom(|me, members, queues| {
        if members.last().unwrap() == me { queues.to_vec() } else { Vec::new() }
    });
    let cases = [
        (Allocation::Average, [vec![0, 1, 2], vec![3, 4]]),
        (Allocation::Circle, [vec![0, 2, 4], vec![1, 3]]),
        (last_takes_all, [vec![], vec![0, 1, 2, 3, 4]]),
    ];
    for (allocation, shares) in cases {
        let rig = Rig::start(masters(1, 5)).await;
        let a = rig.member_with("a", |consumer| consumer.allocation(allocation.clone())).await;
        let b = rig.member_with("b", |consumer| consumer.allocation(allocation)).await;
        sleep(secs(1)).await;
        assert_eq!([ids(&a).await, ids(&b).await], shares);
    }
}

#[tokio::test(start_paused = true)]
async fn without_notices_a_change_is_found_by_polling() {
    for (cluster, limit) in [(masters(1, 2), secs(6)), (masters(1, 2).proxy(), secs(2))] {
        let rig = Rig::start(cluster).await;
        rig.cluster.broker(0).set_notices(false);
        let a = rig.member("a").await;
        sleep(secs(7)).await;
        let b = rig.member("b").await;
        sleep(limit).await;
        assert_eq!([ids(&a).await, ids(&b).await], [[0], [1]]);
        b.close().await.unwrap();
        sleep(limit).await;
        assert_eq!(ids(&a).await, [0, 1]);
    }
}

#[tokio::test(start_paused = true)]
async fn a_member_with_other_subscriptions_is_refused_and_changes_nothing() {
    for cluster in [masters(1, 2), masters(1, 2).proxy()] {
        let rig = Rig::start(cluster.topic("refunds", 1)).await;
        let _running = rig.join("a", tagged("paid")).await.unwrap();
        let before = rig.group.subscriptions();
        let failures = [
            (rig.join("b", tagged("sent")).await, r#"by "paid", and this one by "sent""#),
            (
                rig.join("b", |it| it.subscribe("refunds", Filter::all())).await,
                r#"["orders"], and this one ["refunds"]"#,
            ),
            (
                rig.join("b", |it| tagged("paid")(it).broadcast(MemoryOffsets::default())).await,
                "broadcasting",
            ),
        ];
        for (result, cause) in failures {
            let error = result.err().expect(cause).to_string();
            assert!(error.contains(cause) && error.contains("replace_subscriptions"), "{error}");
        }
        assert_eq!((rig.group.members(), rig.group.subscriptions()), (vec!["a".into()], before));
    }
}

#[tokio::test(start_paused = true)]
async fn of_two_members_that_start_together_with_different_filters_one_is_refused() {
    let rig = Rig::start(masters(1, 2)).await;
    rig.cluster
        .broker(0)
        .fail_requests(RequestCode::GET_CONSUMER_CONNECTION_LIST, vec![Fault::delay(ms(500)); 2]);
    let (a, b) = tokio::join!(rig.join("a", tagged("paid")), rig.join("b", tagged("sent")));
    assert!(a.is_ok() != b.is_ok());
    assert_eq!(rig.group.members().len(), 1);
}

#[tokio::test(start_paused = true)]
async fn a_meant_change_joins_and_leaves_the_old_member_its_own_filter() {
    let rig = Rig::start(masters(1, 2)).await;
    let old = rig.join("a", tagged("paid")).await.unwrap();
    let new = rig.join("b", |it| tagged("sent")(it).replace_subscriptions(true)).await.unwrap();
    sleep(secs(1)).await;
    for number in 0..4 {
        rig.queues[number as usize / 2]
            .put(numbered(number).tag(["paid", "sent"][number as usize % 2]));
    }
    assert_eq!((old.drain().await, new.drain().await), (vec![0], vec![3]));
    assert_eq!(rig.group.subscriptions()[TOPIC].expression, "sent");
    old.assert_reported(r#"filter topic orders by "sent""#);
}

#[tokio::test(start_paused = true)]
async fn an_id_that_is_listed_twice_is_reported() {
    let rig = Rig::start(masters(1, 2)).await;
    let (first, _second) = (rig.member("pod").await, rig.member("pod").await);
    sleep(secs(1)).await;
    first.assert_reported("\"pod\" is listed twice");
}

#[tokio::test(start_paused = true)]
async fn a_rebalance_reads_the_route_again() {
    let rig = Rig::start(masters(1, 4)).await;
    let a = rig.member("a").await;
    sleep(secs(1)).await;
    rig.cluster.create_topic(TOPIC, 8);
    let b = rig.member("b").await;
    sleep(secs(1)).await;
    assert_eq!([ids(&a).await, ids(&b).await], [[0, 1, 2, 3], [4, 5, 6, 7]]);
}

#[tokio::test(start_paused = true)]
async fn a_member_keeps_its_queues_while_it_cannot_list_the_group() {
    let rig = Rig::single().await;
    let member = rig.member("a").await;
    sleep(secs(1)).await;
    rig.cluster
        .broker(0)
        .fail_requests(RequestCode::GET_CONSUMER_LIST_BY_GROUP, vec![Fault::busy(); 100]);
    sleep(secs(30)).await;
    rig.put(0..1);
    assert_eq!(member.drain().await, [0]);
    member.assert_reported("cannot list the group's members");
    assert!(!member.saw(|event| matches!(event, Event::Revoked { .. })));
}

#[tokio::test(start_paused = true)]
async fn a_group_that_must_be_created_first_says_so() {
    for version in VERSIONS {
        let rig = Rig::start(masters(1, 1).version(version).auto_create_groups(false)).await;
        rig.put(0..1);
        let member = rig.member("a").await;
        sleep(secs(5)).await;
        member.assert_reported("group");
        assert!(member.saw(|event| matches!(event, Event::Error { .. })));
        rig.group.create();
        assert_eq!(member.next_number().await, 0);
    }
}

#[tokio::test(start_paused = true)]
async fn a_strategy_or_listener_that_panics_stops_nothing() {
    let rig = Rig::start(masters(1, 2)).await;
    let fragile = Allocation::custom(|_, members, queues| {
        assert_eq!(members.len(), 1);
        queues.to_vec()
    });
    let a = rig.member_with("a", |it| it.allocation(fragile).on_event(|_| panic!("a bug"))).await;
    sleep(secs(1)).await;
    let _b = rig.member("b").await;
    rig.put(0..2);
    assert_eq!(sorted(a.drain().await), [0, 1]);
}

#[tokio::test(start_paused = true)]
async fn members_with_one_id_do_not_multiply_a_message_that_always_fails() {
    let rig = Rig::single().await;
    let twins = [rig.member("pod").await, rig.member("pod").await];
    sleep(secs(30)).await;
    rig.put(0..1);
    for _ in 0..150 {
        for twin in &twins {
            twin.take().await.into_iter().for_each(|message| message.retry());
        }
    }
    assert_eq!(rig.group.retries().len(), 2);
}

#[tokio::test(start_paused = true)]
async fn a_member_with_the_old_filter_joins_after_a_canary_is_rolled_back() {
    for cluster in [masters(2, 2), masters(2, 2).version(VERSIONS[0]), masters(2, 2).proxy()] {
        for wait in [0, 60] {
            let rig = Rig::start(cluster.clone()).await;
            let old = rig.join("a", tagged("paid")).await.unwrap();
            let canary = rig.join("b", |it| tagged("sent")(it).replace_subscriptions(true));
            let canary = canary.await.unwrap();
            let was_replaced = rig.group.subscriptions()[TOPIC].expression == "sent"
                || old.saw(|event| event.to_string().contains("by \"sent\""));
            assert!(was_replaced);
            sleep(secs(wait)).await;
            canary.close().await.unwrap();

            rig.join("c", tagged("paid")).await.unwrap();
            assert!(rig.join("d", tagged("sent")).await.is_err());
        }
    }
}

#[tokio::test(start_paused = true)]
async fn a_change_of_filter_outlasts_the_last_old_member() {
    let rig = Rig::start(masters(1, 2)).await;
    let old = rig.join("a", tagged("paid")).await.unwrap();
    let _new = rig.join("b", |it| tagged("sent")(it).replace_subscriptions(true)).await.unwrap();
    sleep(secs(62)).await;
    old.close().await.unwrap();
    rig.join("c", tagged("sent")).await.unwrap();
}

/// Joins as Java's pull consumers do, which read no retry topic.
async fn pull_consumer(rig: &Rig, id: &str) -> Client {
    let subscriptions = vec![Subscription::tags(TOPIC, "*", 1)];
    let consume_type = ConsumeType::Pull;
    let data =
        ConsumerData { group: GROUP.into(), consume_type, subscriptions, ..Default::default() };
    let heartbeat = Heartbeat { client_id: id.into(), consumers: vec![data], ..Default::default() };
    let frame = Frame { language: Language::JAVA, ..Frame::request(&heartbeat) };
    let java = rig.client(id).connect().await.unwrap();
    let broker = rig.cluster.broker(0).address();
    java.link().request(&broker, frame, java.link().deadline()).await.unwrap();
    java
}

#[tokio::test(start_paused = true)]
async fn retries_come_back_beside_a_member_that_does_not_read_them() {
    let rig = Rig::start(masters(1, 2)).await;
    // Its id comes first, so the only retry queue would be its own.
    let _java = pull_consumer(&rig, "0@STREAM").await;
    let member = rig.member("a").await;
    assert_eq!(rig.group.members(), ["0@STREAM", "a"]);

    rig.put(1..2);
    member.next().await.retry();
    assert_eq!(member.drain_for(secs(15)).await, [1]);
    assert_eq!(ids(&member).await, [1]);
    assert!(!member.saw(|event| matches!(event, Event::Error { .. })));
}

#[tokio::test(start_paused = true)]
async fn an_older_pull_consumer_is_reported_if_a_retry_queue_falls_to_it() {
    for (id, is_reported) in [("0", true), ("z", false)] {
        let rig = Rig::start(masters(1, 2)).await;
        let member = rig.member("a").await;
        sleep(secs(1)).await;
        let _java = pull_consumer(&rig, id).await;
        sleep(secs(1)).await;
        assert_eq!(rig.group.members().len(), 2);
        assert_eq!(
            member.saw(|event| event.to_string().contains("may not come back")),
            is_reported
        );
    }
}
