//! Finding, keeping and borrowing routes, and the addresses in them.

use std::sync::Arc;

use rktmq_client::protocol::route::{QueueMapping, TopicRoute};
use rktmq_testkit::Version;

use crate::*;

#[tokio::test(start_paused = true)]
async fn each_cause_of_a_missing_route_has_its_own_error() {
    const WIRE: &str = "shop%orders";
    type Stage = fn(&Cluster);
    let cases: [(Stage, ErrorKind, &str); 6] = [
        (|c| c.name_servers()[0].stop(), ErrorKind::NameServerUnreachable, "the servers run"),
        (|c| c.name_servers()[0].freeze(), ErrorKind::NameServerUnreachable, "no answer from"),
        (|c| c.broker(0).delete_topic(WIRE), ErrorKind::TopicNotFound, "create it"),
        (|c| c.broker(0).set_read_only(WIRE, true), ErrorKind::TopicReadOnly, "perm 6"),
        (|c| c.broker(0).stop(), ErrorKind::NoMaster, "start the masters"),
        (
            |c| c.name_servers()[0].script(|_| Some(Fault::body("{\"queueDatas\":["))),
            ErrorKind::BrokenResponse,
            "is it a RocketMQ server",
        ),
    ];
    for (stage, kind, remedy) in cases {
        let kit = kit().brokers(1).slaves().auto_create(false).topic(WIRE, 2);
        let cluster = kit.start().await.unwrap();
        let client = builder(&cluster).namespace("shop").connect().await.unwrap();
        stage(&cluster);
        let words = [WIRE, cluster.name_server(), remedy];
        let checked = client.route(TOPIC).await.and_then(|route| route.check_writable());
        assert_error(&checked.unwrap_err(), kind, &words);
        let failed = new_producer(&client, "g").await.send(message()).await.unwrap_err();
        assert_error(failed.cause(), kind, &words);
    }
}

#[tokio::test(start_paused = true)]
async fn a_bad_topic_is_refused_without_a_lookup() {
    let cluster = kit().start().await.unwrap();
    for namespace in ["", "shop"] {
        let client = builder(&cluster).namespace(namespace).connect_lazy().unwrap();
        for topic in ["", "a b", "%\x1b[2J", "%RETRY%a\nb", &"t".repeat(128), &"%".repeat(999)] {
            let error = client.route(topic).await.unwrap_err();
            assert_error(&error, ErrorKind::Invalid, &["invalid topic"]);
            assert!(!error.to_string().contains(char::is_control));
        }
    }
    assert_eq!(cluster.name_servers()[0].requests(), []);

    let longest = format!("%RETRY%{}", "g".repeat(248));
    cluster.create_topic(&longest, 1);
    let client = builder(&cluster).connect().await.unwrap();
    assert_eq!(queues(&client.route(&longest).await.unwrap()), "a/0 b/0");
}

#[tokio::test(start_paused = true)]
async fn a_borrowed_route_lasts_until_every_broker_has_the_topic() {
    let (cluster, client) = start(kit()).await;
    let producer = new_producer(&client, "g").await;
    producer.send(Message::new("new", "first")).await.unwrap();
    sleep(secs(100)).await;
    assert_eq!(queues(&client.fetch_route("new").await.unwrap()).split(' ').count(), 4);
    let route = client.route("new").await.unwrap();
    assert!(route.is_borrowed());
    assert_eq!(queues(&route), "a/0 a/1 a/2 a/3 b/0 b/1 b/2 b/3");

    for _ in 0..100 {
        producer.send(Message::new("new", "more")).await.unwrap();
    }
    sleep(secs(6)).await;
    let own = client.route("new").await.unwrap();
    assert!(!own.is_borrowed() && own.write_queues() == route.write_queues());
    for broker in cluster.brokers() {
        assert!(broker.messages("new").len() > 10);
        assert_eq!(broker.requests_of(RequestCode::UPDATE_AND_CREATE_TOPIC), [], "unasked");
    }
}

#[tokio::test(start_paused = true)]
async fn a_route_is_borrowed_only_when_name_servers_deny_the_topic() {
    let (cluster, client) = start(kit()).await;
    let name_server = &cluster.name_servers()[0];
    let probes = lookups(name_server, "TBW102");
    for fault in [Fault::hang(), Fault::disconnect(), Fault::busy(), Fault::body("?")] {
        name_server.fail_requests(GET_ROUTE, [fault]);
        assert_ne!(client.route(TOPIC).await.unwrap_err().kind(), ErrorKind::TopicNotFound);
    }
    for no_ones_to_create in ["RMQ_SYS_TRACE_TOPIC", "rmq_sys_other"] {
        let error = client.route(no_ones_to_create).await.unwrap_err();
        assert_error(&error, ErrorKind::TopicNotFound, &[no_ones_to_create]);
    }
    assert_eq!(lookups(name_server, "TBW102"), probes);

    // Only a broker whose template may be inherited creates topics.
    cluster.broker(0).create_topic("TBW102", 8);
    assert_eq!(queues(&client.route("new").await.unwrap()), "b/0 b/1 b/2 b/3");
}

#[tokio::test(start_paused = true)]
async fn first_sends_share_one_lookup_and_the_route_outlives_a_denial() {
    let (cluster, client) = start(kit()).await;
    let (name_server, producer) = (&cluster.name_servers()[0], new_producer(&client, "g").await);
    name_server.script(|_| Some(Fault::delay(secs(1) / 10)));
    let sends = join_all((0..100).map(|_| producer.send(message())));
    let (sent, routes) = tokio::join!(sends, join_all((0..100).map(|_| client.route(TOPIC))));
    assert!(sent.iter().all(Result::is_ok) && routes.iter().all(Result::is_ok));
    assert_eq!(lookups(name_server, TOPIC), 1);

    name_server.set_route(TOPIC, None);
    for _ in 0..20 {
        sleep(secs(60)).await;
        producer.send(message()).await.unwrap();
    }
    assert!(Arc::ptr_eq(&client.route(TOPIC).await.unwrap(), routes[0].as_ref().unwrap()));
}

#[tokio::test(start_paused = true)]
async fn a_failed_lookup_is_shared_and_a_cancelled_one_strands_nobody() {
    let (cluster, client) = start(kit()).await;
    let name_server = &cluster.name_servers()[0];
    name_server.fail_requests(GET_ROUTE, [Fault::hang(), Fault::hang()]);
    assert!(join_all((0..10).map(|_| client.route(TOPIC))).await.iter().all(Result::is_err));
    let cancelled = tokio::time::timeout(secs(1), client.route(TOPIC));
    let (cancelled, waiting) = tokio::join!(cancelled, client.route(TOPIC));
    assert!(cancelled.is_err() && waiting.is_err(), "the second caller shares the hung lookup");
    client.route(TOPIC).await.unwrap();
    assert_eq!(lookups(name_server, TOPIC), 3);
}

#[tokio::test(start_paused = true)]
async fn routes_are_read_every_30_s_sooner_on_suspicion_and_not_once_unused() {
    let (cluster, client) = start(kit()).await;
    let asked = || lookups(&cluster.name_servers()[0], TOPIC);
    client.route(TOPIC).await.unwrap();
    sleep(secs(95)).await;
    assert_eq!(asked(), 4);

    cluster.broker(0).stop();
    for _ in 0..100 {
        client.link().watch_route(TOPIC).suspect();
        settle().await;
    }
    // One lookup, and a second to see whether the broker has left on purpose.
    let plain = async || queues(&client.link().watch_route(TOPIC).get().await.unwrap());
    assert_eq!((asked(), plain().await), (6, "b/0 b/1".into()));
    cluster.broker(0).restart().unwrap();
    sleep(secs(7)).await;
    assert_eq!(plain().await, "a/0 a/1 b/0 b/1");

    sleep(secs(1900)).await;
    let before = asked();
    sleep(secs(300)).await;
    assert!(asked() == before);
}

#[tokio::test(start_paused = true)]
async fn a_shuffled_route_in_either_dialect_is_the_same_route() {
    let (cluster, client) = start(kit()).await;
    let (name_server, first) = (&cluster.name_servers()[0], client.route(TOPIC).await.unwrap());
    let mut reversed = name_server.route(TOPIC).unwrap();
    reversed.queues.reverse();
    reversed.brokers.reverse();
    name_server.set_route(TOPIC, Some(reversed));
    // 4.9.3 writes bare integers as keys.
    name_server.set_version(Version(399));
    sleep(secs(31)).await;
    assert!(Arc::ptr_eq(&client.route(TOPIC).await.unwrap(), &first));
    assert_eq!(client.fetch_route(TOPIC).await.unwrap().data(), first.data());
}

#[tokio::test(start_paused = true)]
async fn a_wrong_advertised_address_is_explained_and_can_be_rewritten() {
    let (cluster, plain) = start(kit().brokers(1)).await;
    let producer = new_producer(&plain, "g").await;
    for (advertised, seen) in [
        ("127.0.0.1:2", "127.0.0.1:2"),
        ("broker-a.mq.test:10911", "broker-a.mq.test:10911"),
        ("0:0:0:0:0:0:0:1:10911", "[::1]:10911"),
        ("[0:0:0:0:0:0:0:1]:10921", "[::1]:10921"),
    ] {
        cluster.broker(0).advertise(advertised);
        let failed = producer.send(message()).await.unwrap_err();
        assert_error(failed.cause(), ErrorKind::BrokerUnreachable, &[seen, "route", "brokerIP1"]);

        let real = cluster.broker(0).address();
        let rewriting = builder(&cluster).rewrite_addresses(move |address| {
            assert_eq!(address.to_string(), seen);
            real.clone()
        });
        let client = rewriting.connect().await.unwrap();
        new_producer(&client, "g").await.send(message()).await.unwrap();
        client.create_topic(TOPIC).await.unwrap();
        client.offsets(TOPIC, &Queue::new("broker-a", 0)).await.unwrap();
    }
}

#[tokio::test(start_paused = true)]
async fn an_unusable_address_costs_only_its_own_broker() {
    let (cluster, client) = start(kit()).await;
    cluster.broker(0).advertise("null");
    let producer = new_producer(&client, "g").await;
    for _ in 0..8 {
        assert_eq!(&*producer.send(message()).await.unwrap().queue().broker, "broker-b");
    }
}

#[tokio::test(start_paused = true)]
async fn sends_go_on_and_the_control_connection_stays_with_a_broker_that_drops_idle_ones() {
    let (cluster, client) = start(kit().brokers(1).idle_timeout(secs(40))).await;
    let producer = new_producer(&client, "g").await;
    for _ in 0..2 {
        let receipt = producer.send(message()).await.unwrap();
        assert_eq!(*receipt.broker_address(), cluster.broker(0).address());
        sleep(secs(600)).await;
    }
    // One data connection for each send.
    assert_eq!(cluster.broker(0).connections_accepted(), 1 + 2);
}

#[tokio::test(start_paused = true)]
async fn keys_follow_the_queue_lists_of_order_topics_and_static_topics() {
    let leads = |ids: &[(u32, u32)]| QueueMapping {
        epoch: 1,
        total_queues: 3,
        ids: ids.iter().copied().collect(),
        ..QueueMapping::default()
    };
    let mappings =
        [("broker-a".into(), leads(&[(1, 0)])), ("broker-b".into(), leads(&[(0, 0), (2, 1)]))];
    for (order_conf, mappings, expected) in [
        (Some("broker-b:2;broker-a:1".into()), None, "b/0 b/1 a/0"),
        (None, Some(mappings.into()), "b/0 a/1 b/2"),
    ] {
        let (cluster, client) = start(kit().topic(TOPIC, 4)).await;
        let name_server = &cluster.name_servers()[0];
        let route = TopicRoute { order_conf, mappings, ..name_server.route(TOPIC).unwrap() };
        name_server.set_route(TOPIC, Some(route));
        let (producer, route) =
            (new_producer(&client, "g").await, client.route(TOPIC).await.unwrap());
        assert_eq!(queues(&route), expected);
        for (key, queue) in (0..).zip(route.write_queues()) {
            producer.send(message().order_key(key)).await.unwrap();
            let broker = cluster.broker(usize::from(&*queue.broker == "broker-b"));
            let stored = broker.messages(TOPIC).pop().unwrap();
            assert_eq!(stored.queue_id, queue.id as i32, "key {key}");
        }
    }
}
