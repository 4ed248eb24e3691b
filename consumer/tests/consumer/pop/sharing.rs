//! Who gets which message.

use std::future::pending;
use std::time::Duration;

use rktmq_consumer::{BoxError, Consumer, Envelope, ErrorKind, Filter, NewTopic, Order, Start};
use rktmq_testkit::{Message, RequestCode, Version};
use tokio::time::{Instant, sleep, timeout};

use super::*;

/// Runs handlers that take `time` each, and notes the numbers that they finish.
fn work(member: &Member, places: usize, time: Duration) -> Notes<u32> {
    let (done, consumer) = (Notes::default(), member.consumer.clone());
    let noted = done.clone();
    let handler = move |message: Envelope| {
        let noted = noted.clone();
        async move {
            sleep(time).await;
            noted.push(number(&message));
            Ok::<_, BoxError>(())
        }
    };
    tokio::spawn(async move { consumer.run(places, handler).await });
    done
}

#[tokio::test(start_paused = true)]
async fn six_members_share_two_queues_and_repeat_nothing() {
    let rig = rig(1, 2).await;
    let (mut members, mut shares) = (Vec::new(), Vec::new());
    for id in ["a", "b", "c", "d", "e", "f"] {
        let member = popper(&rig, id).await;
        shares.push(work(&member, 2, ms(100)));
        members.push(member);
    }
    rig.put(0..600);
    timeout(secs(8), rig.group.caught_up(TOPIC)).await.unwrap();

    let shares = Vec::from_iter(shares.iter().map(Notes::all));
    assert!(shares.iter().all(|share| (80..=120).contains(&share.len())), "{shares:?}");
    assert_eq!(sorted(shares.concat()), range(0..600));
}

#[tokio::test(start_paused = true)]
async fn a_member_that_is_ten_times_slower_gets_a_tenth() {
    let rig = rig(2, 2).await;
    let (quick, slow) = (popper(&rig, "quick").await, popper(&rig, "slow").await);
    let (many, few) = (work(&quick, 4, ms(20)), work(&slow, 4, ms(200)));
    rig.put(0..2200);
    timeout(secs(12), rig.group.caught_up(TOPIC)).await.unwrap();
    assert!((160..=260).contains(&few.all().len()), "{}", few.all().len());
    assert_eq!(many.all().len() + few.all().len(), 2200);
}

#[tokio::test(start_paused = true)]
async fn joins_and_closes_pause_nobody_and_repeat_nothing() {
    let rig = rig(2, 2).await;
    let steady = popper(&rig, "steady").await;
    let mut shares = vec![work(&steady, 4, ms(10))];
    rig.put(0..4000);
    for round in 0..5 {
        let before = shares[0].all().len();
        let visitor = popper(&rig, &format!("visitor-{round}")).await;
        shares.push(work(&visitor, 4, ms(10)));
        sleep(ms(500)).await;
        visitor.close().await.unwrap();
        assert!(shares[0].all().len() - before >= 180 && !shares[round + 1].all().is_empty());
    }
    timeout(secs(10), rig.group.caught_up(TOPIC)).await.unwrap();
    assert_eq!(sorted(shares.iter().flat_map(Notes::all).collect()), range(0..4000));
}

#[tokio::test(start_paused = true)]
async fn a_member_that_does_not_ask_takes_nothing() {
    let rig = rig(1, 1).await;
    let (_idle, busy) = (popper(&rig, "idle").await, popper(&rig, "busy").await);
    rig.put(0..100);
    assert_eq!(busy.drain_for(ms(500)).await, range(0..100));
}

#[tokio::test(start_paused = true)]
async fn a_lone_message_comes_at_once_and_an_idle_member_asks_little() {
    let rig = rig(1, 4).await;
    let member = popper(&rig, "a").await;
    let done = work(&member, 8, ms(0));
    sleep(ms(60_300)).await;
    let asked =
        requests(&rig, RequestCode::POP_MESSAGE) + requests(&rig, RequestCode::NOTIFICATION);
    assert!(asked < 160, "{asked}");
    rig.put(0..1);
    sleep(ms(5)).await;
    assert_eq!(done.all(), [0]);
}

#[tokio::test(start_paused = true)]
async fn a_frozen_broker_holds_up_only_its_own_messages_and_fails_the_health_check() {
    let rig = rig(2, 1).await;
    let member = popper(&rig, "a").await;
    let done = work(&member, 1, ms(1));
    rig.put(0..400);
    within(secs(1), || done.all().len() >= 20).await;
    rig.cluster.broker(1).freeze();
    let has_all_of_the_first = || done.all().iter().filter(|it| *it % 2 == 0).count() == 200;
    within(secs(2), has_all_of_the_first).await;
    assert!(done.all().len() < 400);

    sleep(secs(30)).await;
    let error = member.check_health().await.unwrap_err().to_string();
    assert!(error.contains("broker-b"), "{error}");
    rig.cluster.broker(1).thaw();
    timeout(secs(60), rig.group.caught_up(TOPIC)).await.unwrap();
    let mut numbers = sorted(done.all());
    numbers.dedup();
    assert_eq!(numbers, range(0..400));
    member.check_health().await.unwrap();
}

#[tokio::test(start_paused = true)]
async fn a_topic_whose_handlers_hang_leaves_places_and_takes_no_more_than_it_has() {
    let rig = Rig::start(masters(1, 1).topic("mail", 1).version(Version::V5_5_0)).await;
    let member = rig.member_with("a", |it| it.subscribe("mail", Filter::all()).pop()).await;
    rig.put(0..500);
    let (done, consumer) = (Notes::default(), member.consumer.clone());
    let noted = done.clone();
    let handler = move |message: Envelope| {
        let noted = noted.clone();
        async move {
            if message.topic == TOPIC {
                pending::<()>().await;
            }
            noted.push(number(&message));
            Ok::<_, BoxError>(())
        }
    };
    tokio::spawn(async move { consumer.run(8, handler).await });
    sleep(secs(10)).await;
    assert!((1..=8).contains(&rig.offset().unwrap()), "{:?}", rig.offset());
    for number in 0..50 {
        rig.cluster.put(Message::new("mail", number.to_string()));
    }
    within(secs(1), || done.all().len() == 50).await;
}

#[tokio::test(start_paused = true)]
async fn the_memory_budget_holds() {
    let rig = rig(2, 2).await;
    let member = rig.member_with("a", |it| it.pop().max_bytes(200_000)).await;
    for number in 0..400 {
        rig.cluster.put(numbered(number).property("padding", "x".repeat(10_000)));
    }
    let held = member.take().await;
    let bytes: usize = member.status().await.iter().map(|status| status.buffered_bytes).sum();
    assert!((80_000..=200_000).contains(&bytes), "{bytes}");
    let mut all = numbers(&held);
    ack_all(held);
    all.extend(member.drain_for(secs(5)).await);
    assert_eq!(sorted(all), range(0..400));
}

#[tokio::test(start_paused = true)]
async fn filters_apply_and_a_false_match_of_a_tag_is_acked() {
    for filter in [Filter::tags(["Aa"]), Filter::sql("TAGS = 'Aa'")] {
        let rig = rig(1, 1).await;
        let member = rig.join("a", |it| it.subscribe(TOPIC, filter).pop()).await.unwrap();
        for (number, tag) in ["other", "Aa", "BB", "Aa", "other"].into_iter().enumerate() {
            rig.cluster.put(numbered(number as u32).tag(tag));
        }
        assert_eq!(member.drain().await, [1, 3]);
        assert_eq!(rig.group.lag(TOPIC), 0);
    }
}

#[tokio::test(start_paused = true)]
async fn a_new_group_starts_exactly_where_it_is_told() {
    let rig = rig(1, 1).await;
    rig.put(0..5);
    let member = rig.member_with("a", |it| it.pop().start(Start::Latest)).await;
    rig.put(5..7);
    assert_eq!(member.drain().await, [5, 6]);
}

#[tokio::test(start_paused = true)]
async fn in_order_a_key_waits_for_its_failed_message_and_the_others_go_on() {
    let rig = rig(1, 1).await;
    let ordered = |it: ConsumerBuilder| it.pop().order(Order::Key);
    let (first, second) =
        (rig.member_with("a", ordered).await, rig.member_with("b", ordered).await);
    rig.queues[0].put(numbered(0).order_key("warm-up"));
    assert_eq!(first.drain().await, [0]);
    for (number, key) in (1..).zip(["x", "y", "x", "y"]) {
        rig.queues[0].put(numbered(number).order_key(key));
    }
    let mut messages = Vec::new();
    first.recv_many(&mut messages, 32).await;
    assert_eq!(numbers(&messages), [1, 2]);
    messages.pop().unwrap().ack();
    messages.pop().unwrap().retry_after(secs(100));
    assert_eq!(first.next_number().await, 4);

    // The pause outlasts three leases.
    let began = Instant::now();
    assert!(second.drain_for(secs(95)).await.is_empty());
    let again = first.next().await;
    assert_eq!((number(&again), again.attempt(), began.elapsed().as_secs()), (1, 2, 100));
    again.ack();
    assert_eq!(first.drain().await, [3]);
    assert_eq!(rig.offset(), Some(5));
}

#[tokio::test(start_paused = true)]
async fn the_highest_priority_comes_first() {
    let rig = rig(1, 1).await;
    let client = rig.client("admin").connect().await.unwrap();
    client.create_topic(NewTopic::new("mail").priorities(3)).await.unwrap();
    for (number, priority) in (0..).zip([0, 2, 1, 7, 0]) {
        rig.cluster.put(Message::new("mail", format!("{number}")).priority(priority));
    }
    let member = rig.join("a", |it| it.subscribe("mail", Filter::all()).pop()).await.unwrap();
    assert_eq!(member.drain().await, [1, 3, 2, 0, 4]);

    let old = Rig::start(masters(1, 1)).await;
    let client = old.client("admin").connect().await.unwrap();
    let error = client.create_topic(NewTopic::new("mail").priorities(3)).await.unwrap_err();
    assert!(error.to_string().contains("priorities need RocketMQ 5.4"), "{error}");
}

#[tokio::test(start_paused = true)]
async fn where_pop_cannot_work_build_says_why() {
    let refusal = async |rig: &Rig, settings: fn(ConsumerBuilder) -> ConsumerBuilder| {
        let joined = rig.join("new", |it| settings(it.subscribe(TOPIC, Filter::all()))).await;
        joined.err().expect("it has joined").to_string()
    };
    let old = Rig::start(masters(1, 1).version(Version::V4_9_8)).await;
    assert!(refusal(&old, ConsumerBuilder::pop).await.contains("runs 4.9.8; leave out pop"));
    let proxied = Rig::start(masters(1, 1).proxy()).await;
    assert!(refusal(&proxied, ConsumerBuilder::pop).await.contains("connect to the name servers"));

    let rig = rig(1, 1).await;
    let client = rig.client("a").connect().await.unwrap();
    let builder = Consumer::builder(&client, GROUP).subscribe(TOPIC, Filter::all());
    let error = builder
        .pop()
        .broadcast(rktmq_consumer::MemoryOffsets::default())
        .build()
        .await
        .unwrap_err()
        .to_string();
    assert!(error.contains("broadcast"), "{error}");

    let puller = rig.member("puller").await;
    assert!(
        refusal(&rig, ConsumerBuilder::pop).await.contains("\"puller\" of group shipping pulls")
    );
    puller.close().await.unwrap();
    let member = popper(&rig, "popper").await;
    assert!(refusal(&rig, |it| it).await.contains("\"popper\" of group shipping pops"));
    assert_eq!(member.seek(rig.queue(0), 0).await.unwrap_err().kind(), ErrorKind::Unsupported);
}
