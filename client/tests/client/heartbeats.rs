//! What heartbeats say, who gets them and when.

use rktmq_client::link::GroupEvent;
use rktmq_client::protocol::heartbeat::*;
use rktmq_testkit::Version;

use crate::*;

pub(crate) fn consumer(group: &str) -> ConsumerData {
    ConsumerData {
        group: group.into(),
        consume_type: ConsumeType::Push,
        message_model: MessageModel::Broadcasting,
        consume_from_where: ConsumeFrom::FirstOffset,
        subscriptions: vec![Subscription::tags(TOPIC, "TagA", 7)],
        unit_mode: true,
    }
}

fn heartbeats(server: &Server) -> Vec<Frame> {
    server.requests_of(RequestCode::HEART_BEAT)
}

#[tokio::test(start_paused = true)]
async fn nobody_gets_one_for_empty_tables_masters_for_producers_and_all_for_consumers() {
    let (cluster, client) = start(kit().brokers(1).slaves()).await;
    let (master, slave) = (cluster.broker(0), cluster.slaves().remove(0));
    let in_65_s = async || {
        let before = [heartbeats(&master).len(), heartbeats(&slave).len()];
        sleep(secs(65)).await;
        [heartbeats(&master).len() - before[0], heartbeats(&slave).len() - before[1]]
    };
    client.offsets(TOPIC, &Queue::new("broker-a", 0)).await.unwrap();
    assert_eq!((in_65_s().await, heartbeats(&master)), ([0, 0], vec![]));
    let producer = join_producer(&client, "p").unwrap();
    assert_eq!(in_65_s().await, [3, 0]);
    let consumer = client.register_consumer(consumer("c")).unwrap();
    // The consumer has heartbeats of its own: one at once, and then one beside each of the producer's.
    assert_eq!(in_65_s().await, [5, 3]);
    consumer.unregister().await;
    assert_eq!(in_65_s().await, [2, 0]);
    producer.unregister().await;
    assert_eq!(in_65_s().await, [0, 0]);
    assert_eq!(heartbeats(&cluster.name_servers()[0]), []);
}

#[tokio::test(start_paused = true)]
async fn heartbeats_carry_each_kind_of_group_under_the_names_that_brokers_read() {
    let cluster = kit().start().await.unwrap();
    let client = builder(&cluster).client_id("me").connect().await.unwrap();
    let last = || heartbeats(&cluster.broker(1)).pop().unwrap();
    let (_route, _producer) = (client.link().watch_route(TOPIC), join_producer(&client, "p"));
    settle().await;
    let expected =
        r#"{"clientID":"me","producerDataSet":[{"groupName":"p"}],"consumerDataSet":[]}"#;
    assert_eq!(last().body, expected);

    let registration = client.link().join(Role::Consumer(consumer("c")), drop).unwrap();
    settle().await;
    let expected = r#"{"clientID":"me","producerDataSet":[],"consumerDataSet":[
        {"groupName":"c","consumeType":"CONSUME_PASSIVELY","messageModel":"BROADCASTING",
        "consumeFromWhere":"CONSUME_FROM_FIRST_OFFSET","subscriptionDataSet":[{"topic":"orders",
        "subString":"TagA","expressionType":"TAG","tagsSet":["TagA"],"codeSet":[2598919],
        "subVersion":7,"classFilterMode":false}],"unitMode":true}]}"#;
    assert_eq!(last().body, expected.replace(char::is_whitespace, ""));

    let changed = vec![Subscription::sql(TOPIC, "cents > 5", 8)];
    registration.set_subscriptions(changed.clone());
    settle().await;
    assert_eq!(last().parse::<Heartbeat>().unwrap().consumers[0].subscriptions, changed);
}

#[tokio::test(start_paused = true)]
async fn a_group_joins_again_on_each_new_connection_and_hears_of_it() {
    let (cluster, client) = start(kit().brokers(1).version(Version::V4_9_8)).await;
    let (events, mut joined) = tokio::sync::mpsc::unbounded_channel();
    let _group =
        client.link().join(Role::Producer("g".into()), move |event| drop(events.send(event)));
    let (broker, _route) = (cluster.broker(0), client.link().watch_route(TOPIC));
    for _ in 0..3 {
        sleep(secs(100)).await;
        assert!(matches!(joined.try_recv(), Ok(GroupEvent::Joined(at)) if at == broker.address()));
        assert!(joined.is_empty() && broker.producer_groups() == ["g"]);
        broker.disconnect();
    }
}

#[tokio::test(start_paused = true)]
async fn an_idle_group_is_back_within_seconds_of_a_restart_beside_a_hung_broker() {
    let (cluster, client) = start(kit()).await;
    let registration = join_transactional(&client, "tx").unwrap();
    cluster.broker(0).freeze();
    let (broker, start) = (cluster.broker(1), Instant::now());
    let route = client.link().watch_send_route(TOPIC);
    registration.announce(route.get().await.unwrap().masters()).await.unwrap();
    assert!(start.elapsed() < secs(1) && broker.producer_groups() == ["tx"]);
    // Longer than an unused route is kept.
    sleep(secs(2000)).await;
    broker.restart().unwrap();
    sleep(secs(2)).await;
    assert_eq!(broker.producer_groups(), ["tx"]);
}

#[tokio::test(start_paused = true)]
async fn a_refused_heartbeat_is_repeated_without_a_storm() {
    let (cluster, client) = start(kit().brokers(1)).await;
    let (broker, _group) = (cluster.broker(0), join_producer(&client, "g"));
    client.route(TOPIC).await.unwrap();
    for (fault, most) in [(Fault::busy(), 13), (Fault::disconnect(), 61), (Fault::go_away(), 250)] {
        let before = heartbeats(&broker).len();
        broker.script(move |_| Some(fault.clone()));
        broker.disconnect();
        sleep(secs(60)).await;
        let count = heartbeats(&broker).len() - before;
        assert!((10..=most).contains(&count), "{count}");
    }
    broker.clear_faults();
    sleep(secs(2)).await;
    assert_eq!(broker.producer_groups(), ["g"]);
}

#[tokio::test(start_paused = true)]
async fn every_broker_that_heard_of_a_group_is_told_when_its_last_member_leaves() {
    let (cluster, client) = start(kit().slaves()).await;
    let [first, second] = ["p"; 2].map(|group| join_producer(&client, group).unwrap());
    let consumers = ["c", "stays"].map(|group| client.register_consumer(consumer(group)).unwrap());
    let [leaves, _stays] = consumers;
    let all_know = async |groups: &[&str]| {
        settle().await;
        for broker in cluster.brokers() {
            assert_eq!([broker.producer_groups(), broker.consumer_groups()].concat(), groups);
        }
        for slave in cluster.slaves() {
            assert!(
                slave.consumer_groups().iter().eq(groups.iter().filter(|group| **group != "p"))
            );
        }
    };
    all_know(&["p", "c", "stays"]).await;
    first.unregister().await;
    all_know(&["p", "c", "stays"]).await;
    drop(second);
    all_know(&["c", "stays"]).await;
    leaves.unregister().await;
    all_know(&["stays"]).await;
}

#[tokio::test(start_paused = true)]
async fn a_group_has_one_role_and_a_legal_name() {
    let (_cluster, client) = start(kit()).await;
    let plain = join_producer(&client, "plain").unwrap();
    let _tx = join_transactional(&client, "tx").unwrap();
    let _consumer = client.register_consumer(consumer("plain")).unwrap();
    for (refused, cause) in [
        (join_producer(&client, "tx").map(drop), "its own group"),
        (join_transactional(&client, "plain").map(drop), "its own group"),
        (join_transactional(&client, "tx").map(drop), "clone that one"),
        (client.register_consumer(consumer("plain")).map(drop), "already has a consumer"),
        (client.register_consumer(consumer("a b")).map(drop), "may hold only"),
        (join_producer(&client, "DEFAULT_PRODUCER").map(drop), "reserved"),
    ] {
        assert_error(&refused.unwrap_err(), ErrorKind::Invalid, &["invalid group", cause]);
    }
    drop(plain);
    join_transactional(&client, "plain").unwrap();
}
