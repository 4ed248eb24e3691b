//! What heartbeats say, who gets them and when.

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
    let producer = client.register_producer("p").unwrap();
    assert_eq!(in_65_s().await, [3, 0]);
    let consumer = client.register_consumer(consumer("c")).unwrap();
    assert_eq!(in_65_s().await, [3, 3]);
    consumer.unregister().await;
    assert_eq!(in_65_s().await, [3, 0]);
    producer.unregister().await;
    assert_eq!(in_65_s().await, [0, 0]);
    assert_eq!(heartbeats(&cluster.name_servers()[0]), []);
}

#[tokio::test(start_paused = true)]
async fn a_heartbeat_carries_both_tables_under_the_names_that_brokers_read() {
    let cluster = kit().start().await.unwrap();
    let client = builder(&cluster).client_id("me").connect().await.unwrap();
    let _producer = client.register_producer("p").unwrap();
    let registration = client.register_consumer(consumer("c")).unwrap();
    settle().await;
    let last = || heartbeats(&cluster.broker(1)).pop().unwrap();
    let expected = r#"{"clientID":"me","producerDataSet":[{"groupName":"p"}],"consumerDataSet":[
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
async fn a_heartbeat_is_the_first_request_on_each_new_connection() {
    let (cluster, client) = start(kit().brokers(1).version(Version::V4_9_8)).await;
    let (broker, producer) = (cluster.broker(0), new_producer(&client, "g").await);
    for _ in 0..3 {
        let before = broker.requests().len();
        producer.send(message()).await.unwrap();
        assert_eq!(broker.requests()[before].request_code(), RequestCode::HEART_BEAT);
        assert_eq!(client.broker_version(&broker.address()), Some(Version::V4_9_8));
        broker.disconnect();
        settle().await;
    }
}

#[tokio::test(start_paused = true)]
async fn an_idle_group_is_back_within_seconds_of_a_restart_beside_a_hung_broker() {
    let (cluster, client) = start(kit()).await;
    let registration = client.register_transaction_producer("tx", drop).unwrap();
    cluster.broker(0).freeze();
    let (broker, start) = (cluster.broker(1), Instant::now());
    registration.announce(TOPIC).await.unwrap();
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
    let (broker, _group) = (cluster.broker(0), client.register_producer("g"));
    client.route(TOPIC).await.unwrap();
    for (fault, most) in [(Fault::busy(), 13), (Fault::disconnect(), 61), (Fault::go_away(), 250)] {
        let before = heartbeats(&broker).len();
        broker.script(move |_| Some(fault.clone()));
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
    let [first, second] = ["p"; 2].map(|group| client.register_producer(group).unwrap());
    let consumers = ["c", "stays"].map(|group| client.register_consumer(consumer(group)).unwrap());
    let [leaves, _stays] = consumers;
    let all_know = async |groups: &[&str]| {
        settle().await;
        for broker in [cluster.brokers(), cluster.slaves()].concat() {
            assert_eq!([broker.producer_groups(), broker.consumer_groups()].concat(), groups);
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
    let plain = client.register_producer("plain").unwrap();
    let _tx = client.register_transaction_producer("tx", drop).unwrap();
    let _consumer = client.register_consumer(consumer("plain")).unwrap();
    for (refused, cause) in [
        (client.register_producer("tx"), "its own group"),
        (client.register_transaction_producer("plain", drop), "its own group"),
        (client.register_transaction_producer("tx", drop), "clone that one"),
        (client.register_consumer(consumer("plain")), "already has a consumer"),
        (client.register_consumer(consumer("a b")), "may hold only"),
        (client.register_producer("DEFAULT_PRODUCER"), "reserved"),
    ] {
        assert_error(&refused.unwrap_err(), ErrorKind::Invalid, &["invalid group", cause]);
    }
    drop(plain);
    client.register_transaction_producer("plain", drop).unwrap();
}
