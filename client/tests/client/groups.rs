//! Consumer groups from an operator's side.

use std::time::UNIX_EPOCH;

use rktmq_client::protocol::heartbeat::{ConsumeType, ConsumerData, Subscription};
use rktmq_client::{Filter, FindingKind as Kind, Start};
use rktmq_consumer::{Allocation, Consumer, ConsumerBuilder, Order};
use rktmq_testkit::Version;
use tokio::time::timeout;

use super::*;

pub(super) const GROUP: &str = "shipping";

pub(super) async fn member(cluster: &Cluster, id: &str) -> ConsumerBuilder {
    let client = builder(cluster).client_id(id).connect().await.unwrap();
    Consumer::builder(&client, GROUP)
}

pub(super) async fn join(cluster: &Cluster, id: &str) -> Consumer {
    member(cluster, id).await.subscribe(TOPIC, Filter::all()).build().await.unwrap()
}

/// Acks whatever comes within a minute, and gives the bodies, sorted.
pub(super) async fn drain(consumer: &Consumer) -> Vec<String> {
    let mut bodies = Vec::new();
    while let Ok(Some(message)) = timeout(secs(60), consumer.recv()).await {
        bodies.push(String::from_utf8(message.body.to_vec()).unwrap());
        message.ack();
    }
    bodies.sort();
    bodies
}

pub(super) async fn kinds(client: &Client) -> Vec<Kind> {
    client.group(GROUP).diagnose(None).await.unwrap().iter().map(|it| it.kind).collect()
}

#[tokio::test(start_paused = true)]
async fn lag_names_each_queues_owner_and_its_oldest_waiting_message() {
    let (cluster, client) = start(kit()).await;
    let (_a, _b) = (join(&cluster, "a").await, join(&cluster, "b").await);
    let queue = cluster.queues(TOPIC).remove(3);
    let oldest = queue.put(message());
    sleep(secs(30)).await;
    queue.put(message());

    let lag = client.group(GROUP).lag(Some(TOPIC)).await.unwrap().complete().unwrap();
    assert!(lag.iter().map(|it| it.lag).eq([0, 0, 0, 2]));
    assert!(lag.iter().map(|it| it.owners.clone().unwrap().join("+")).eq(["a", "a", "b", "b"]));
    let stored = UNIX_EPOCH + Duration::from_millis(oldest.store_timestamp as u64);
    assert_eq!((lag[3].oldest_waiting, lag[0].oldest_waiting), (Some(stored), None));

    let [summary] = &client.groups().await.unwrap().complete().unwrap()[..] else { panic!() };
    assert_eq!((&*summary.name, summary.members, summary.lag), (GROUP, 2, 2));
    assert_eq!(summary.topics, [TOPIC]);
    let error = client.group("shiping").lag(Some(TOPIC)).await.unwrap_err();
    assert_error(&error, ErrorKind::GroupNotFound, &["shiping"]);
}

#[tokio::test(start_paused = true)]
async fn a_reset_reaches_running_and_stopped_members_on_both_releases() {
    for version in [Version::V4_9_8, Version::V5_3_3] {
        for is_running in [true, false] {
            let (cluster, client) = start(kit().version(version)).await;
            let (group, mut times) = (client.group(GROUP), Vec::new());
            for number in 0..8 {
                let stored =
                    cluster.queues(TOPIC)[number % 2].put(Message::new(TOPIC, number.to_string()));
                times.push(UNIX_EPOCH + Duration::from_millis(stored.store_timestamp as u64));
                sleep(secs(1)).await;
            }
            let mut consumer = join(&cluster, "a").await;
            assert_eq!(drain(&consumer).await.len(), 8);
            if !is_running {
                consumer.close().await.unwrap();
            }
            let plan = group.plan_reset(None, Start::At(times[6])).await.unwrap();
            assert!(plan.moves.iter().map(|it| it.to).eq([3, 3, 0, 0]));
            assert_eq!(cluster.group(GROUP).lag(TOPIC), 0, "planning moved an offset");
            assert_eq!(group.reset(&plan).await.complete().unwrap().len(), 4);
            if !is_running {
                consumer = join(&cluster, "a").await;
            }
            // A 4.9 broker picks the message that is nearest in time.
            let mut again = drain(&consumer).await;
            again.retain(|body| body != "5" || !is_running || version != Version::V4_9_8);
            assert_eq!(again, ["6", "7"], "{version} {is_running}");
        }
    }
}

#[tokio::test(start_paused = true)]
async fn a_redrive_gives_each_dead_letter_back_once_even_to_an_ordered_group() {
    for order in [Order::None, Order::Queue] {
        let (cluster, client) = start(kit()).await;
        let consumer = member(&cluster, "a").await.subscribe(TOPIC, Filter::all()).order(order);
        let (consumer, group) = (consumer.build().await.unwrap(), client.group(GROUP));
        assert_eq!(group.plan_redrive().await.unwrap().count(), 0);
        let mut ids: Vec<String> = (0..30).map(|_| cluster.put(message()).id().into()).collect();
        for _ in 0..30 {
            consumer.recv().await.unwrap().dead_letter();
        }
        sleep(secs(5)).await;

        // The first run breaks off, and the second has a plan from before that.
        let plan = group.plan_redrive().await.unwrap();
        let faults = [Fault::none(), Fault::none(), Fault::busy()];
        cluster.broker(0).fail_requests(RequestCode::CONSUMER_SEND_MSG_BACK, faults);
        assert_eq!((plan.count(), group.redrive(&plan).await.errors.len()), (30, 1));
        let rest = group.redrive(&plan).await.complete().unwrap();
        assert_eq!(rest.iter().map(|(_, count)| count).sum::<u64>(), 16 - 2);
        assert_eq!(group.plan_redrive().await.unwrap().count(), 0);

        while let Ok(Some(message)) = timeout(secs(90), consumer.recv()).await {
            assert_eq!(message.topic, TOPIC);
            ids.remove(ids.iter().position(|id| id == message.id()).expect("it came twice"));
            message.ack();
        }
        assert!(ids.is_empty() && cluster.messages(TOPIC).len() == 30);
    }
}

#[tokio::test(start_paused = true)]
async fn a_redrive_starts_anew_once_the_dead_letter_topic_was_deleted() {
    let (cluster, client) = start(kit().brokers(1).version(Version::V4_9_8)).await;
    let (consumer, group) = (join(&cluster, "a").await, client.group(GROUP));
    for count in [3, 5] {
        for _ in 0..count {
            cluster.put(message());
            consumer.recv().await.unwrap().dead_letter();
        }
        sleep(secs(5)).await;
        let plan = group.plan_redrive().await.unwrap();
        group.redrive(&plan).await.complete().unwrap();
        assert_eq!(drain(&consumer).await.len(), count);
        client.delete_topic(&plan.topic).await.unwrap();
    }
}

#[tokio::test(start_paused = true)]
async fn groups_that_would_ignore_a_reset_or_a_redrive_are_refused() {
    for (version, consume_type) in
        [(Version::V4_9_8, ConsumeType::Pull), (Version::V5_3_3, ConsumeType::Pop)]
    {
        let (_cluster, client) = start(kit().version(version)).await;
        let subscriptions = vec![Subscription::tags(TOPIC, "*", 1)];
        let data =
            ConsumerData { group: GROUP.into(), consume_type, subscriptions, ..Default::default() };
        let _member = client.register_consumer(data);
        sleep(secs(5)).await;
        let group = client.group(GROUP);
        let (error, cause) = match consume_type {
            ConsumeType::Pop => (group.plan_redrive().await.unwrap_err(), "gRPC clients"),
            _ => (group.plan_reset(None, Start::Earliest).await.unwrap_err(), "stop them first"),
        };
        assert_error(&error, ErrorKind::Unsupported, &[cause]);
    }
}

#[tokio::test(start_paused = true)]
async fn two_redrives_at_once_repeat_nothing() {
    let (cluster, client) = start(kit().brokers(1)).await;
    let consumer = join(&cluster, "a").await;
    for _ in 0..20 {
        cluster.put(message());
        consumer.recv().await.unwrap().dead_letter();
    }
    sleep(secs(5)).await;
    let other = builder(&cluster).connect().await.unwrap();
    let (first, second) = (client.group(GROUP), other.group(GROUP));
    let plan = first.plan_redrive().await.unwrap();
    let (first, second) = tokio::join!(first.redrive(&plan), second.redrive(&plan));
    assert_error(&[first.errors, second.errors].concat()[0], ErrorKind::Busy, &["another redrive"]);
    assert_eq!(cluster.group(GROUP).retries().len(), 20);
}

#[tokio::test(start_paused = true)]
async fn a_diagnosis_names_why_a_group_is_not_consuming() {
    let (cluster, client) = start(kit()).await;
    assert_eq!(kinds(&client).await, [Kind::GroupMissing]);
    cluster.group(GROUP).create();
    assert_eq!(kinds(&client).await, [Kind::NoMembers]);

    let first = join(&cluster, "a").await;
    cluster.put(message());
    let unsettled = first.recv().await.unwrap();
    assert_eq!(kinds(&client).await, [Kind::StuckOffset]);
    unsettled.ack();
    assert_eq!(kinds(&client).await, [Kind::Healthy]);
    cluster.create_topic("unread", 1);
    let findings = client.group(GROUP).diagnose(Some("unread")).await.unwrap();
    assert_eq!(findings[0].kind, Kind::NotSubscribed);

    let other = member(&cluster, "b").await.subscribe(TOPIC, Filter::tags(["paid"]));
    let other = other.replace_subscriptions(true).build().await.unwrap();
    assert_eq!(kinds(&client).await, [Kind::MembersDisagree]);
    other.close().await.unwrap();

    // Of four queues, the average gives the first member 0 and 1, and the circle the second 1 and 3.
    let other = member(&cluster, "b").await.subscribe(TOPIC, Filter::all());
    let other =
        other.allocation(Allocation::Circle).replace_subscriptions(true).build().await.unwrap();
    sleep(secs(5)).await;
    assert!(kinds(&client).await.contains(&Kind::QueueWithoutOwner));
    other.close().await.unwrap();

    let twin = builder(&cluster).client_id("a").connect().await.unwrap();
    let subscriptions = vec![Subscription::tags(TOPIC, "*", 1)];
    let _twin = twin.register_consumer(ConsumerData {
        group: GROUP.into(),
        subscriptions,
        ..Default::default()
    });
    sleep(secs(5)).await;
    assert!(kinds(&client).await.contains(&Kind::RepeatedClientId));
}

#[tokio::test(start_paused = true)]
async fn a_namespace_sees_only_its_own_groups_under_their_short_names() {
    let cluster = kit().topic("shop%orders", 1).start().await.unwrap();
    let client = builder(&cluster).namespace("shop").connect().await.unwrap();
    let _outside = join(&cluster, "a").await;
    let inside = Consumer::builder(&client, "billing").subscribe(TOPIC, Filter::all());
    let inside = inside.build().await.unwrap();
    cluster.put(Message::new("shop%orders", "x"));
    inside.recv().await.unwrap().dead_letter();
    sleep(secs(5)).await;

    let groups = client.groups().await.unwrap().complete().unwrap();
    assert!(groups.iter().map(|it| (&*it.name, &*it.topics[0])).eq([("billing", TOPIC)]));
    let group = client.group("billing");
    let lag = group.lag(None).await.unwrap().complete().unwrap();
    assert!(lag.iter().all(|it| ["%RETRY%billing", TOPIC].contains(&&*it.topic)));
    assert_eq!(lag.last().unwrap().owners, Some(vec![client.id().to_owned()]));
    group.redrive(&group.plan_redrive().await.unwrap()).await.complete().unwrap();
    assert_eq!(drain(&inside).await, ["x"]);
    group.reset(&group.plan_reset(None, Start::Earliest).await.unwrap()).await.complete().unwrap();
    assert_eq!(drain(&inside).await, ["x"]);
}

#[tokio::test(start_paused = true)]
async fn the_proxy_gives_lag_and_members_and_says_what_it_cannot_do() {
    let (cluster, client) = start(kit().proxy()).await;
    let (_member, group) = (join(&cluster, "a").await, client.group(GROUP));
    cluster.put(message());
    let lag = group.lag(None).await.unwrap().complete().unwrap();
    assert!(lag.iter().map(|it| it.lag).sum::<i64>() == 1 && lag[0].owners.is_none());
    assert_eq!(group.members().await.unwrap().items[0].id, "a");
    for (error, what) in [
        (client.groups().await.unwrap_err(), "list groups"),
        (group.plan_reset(None, Start::Latest).await.unwrap_err(), "reset a group"),
        (client.find_by_key(TOPIC, "k").await.unwrap_err(), "look messages up"),
        (client.topics().await.unwrap_err(), "list topics"),
    ] {
        let expected = format!("the 5.x proxy cannot {what}; connect to the name servers");
        assert_eq!((error.kind(), error.to_string()), (ErrorKind::Unsupported, expected));
    }
}
