//! Route JSON in both dialects, and the order of queues, which decides where a key goes.

use rktmq_protocol::route::TopicRoute;
use rktmq_protocol::{DecodeError, Frame, Queue};
use serde_json::{Value, json};

use crate::decoders::within;
use crate::{assert_refused, parse_body};

/// Each broker is a name, a permission, a number of write queues and the id of its one address.
fn route(brokers: &[(&str, i32, u32, i64)], mut rest: Value) -> TopicRoute {
    rest["queueDatas"] = Value::from_iter(brokers.iter().map(|(name, perm, queues, _)| {
        json!({"brokerName": name, "perm": perm, "writeQueueNums": queues, "readQueueNums": 1})
    }));
    rest["brokerDatas"] = Value::from_iter(brokers.iter().map(
        |(name, _, _, id)| json!({"brokerName": name, "brokerAddrs": {id.to_string(): "host:1"}}),
    ));
    parse_body(rest.to_string()).unwrap()
}

fn shown(queues: Result<Vec<Queue>, DecodeError>) -> String {
    queues.unwrap().iter().map(Queue::to_string).collect::<Vec<_>>().join(" ")
}

#[test]
fn both_dialects_give_the_same_route_and_strings_stay_as_they_are() {
    let body = r#"{"new":[1,-2.5e3,{3:4}],"queueDatas":[],"orderTopicConf":null,"brokerDatas":[
        {"brokerName":"a\\","cluster":"\",{0:1}","brokerAddrs":{ZERO :"fd00:0:0:0:0:0:0:2:10911",
        MINUS:"[::1]:1"},"zoneName":null}]}"#;
    for (zero, minus) in [("0", "-1"), (r#""0""#, r#""-1""#)] {
        let route: TopicRoute =
            parse_body(body.replace("ZERO", zero).replace("MINUS", minus)).unwrap();
        let broker = route.broker("a\\").unwrap();
        assert_eq!(broker.cluster, "\",{0:1}");
        assert_eq!(broker.master(), Some("fd00:0:0:0:0:0:0:2:10911"));
        assert_eq!(broker.addresses[&-1], "[::1]:1");
    }
}

#[test]
fn plain_queues_are_writable_have_a_master_and_sort_as_java_strings() {
    let mut brokers = [
        ("b-10", 6, 2, 0),
        ("b-2", 2, 1, 0),
        ("B", 7, 1, 0),
        ("read-only", 4, 4, 0),
        ("slave", 6, 4, 1),
        // In UTF-8 these two sort the other way round.
        ("\u{ff21}", 2, 1, 0),
        ("🚀", 2, 1, 0),
    ];
    for seed in 0..10 {
        fastrand::Rng::with_seed(seed).shuffle(&mut brokers);
        let route = route(&brokers, json!({"topicQueueMappingByBroker": {}}));
        assert_eq!(shown(route.write_queues()), "B/0 b-10/0 b-10/1 b-2/0 🚀/0 \u{ff21}/0");
        assert_eq!(shown(route.read_queues()), "B/0 b-10/0 read-only/0 slave/0");
    }
}

#[test]
fn an_order_topic_keeps_its_list_whatever_becomes_of_the_brokers() {
    let with =
        |conf: &str| route(&[("a", 6, 1, 0), ("b", 4, 8, 1)], json!({"orderTopicConf": conf}));
    assert_eq!(shown(with("b:2;gone:1;a:1;").write_queues()), "b/0 b/1 gone/0 a/0");
    assert_eq!(shown(with("").write_queues()), "a/0");
    for bad in ["a", "a:", "a:-1", "a:1;;b:1"] {
        assert_refused(with(bad).write_queues(), "orderTopicConf");
    }
}

#[test]
fn a_static_topic_lists_logical_queues_under_their_newest_leader() {
    let mappings = json!({"topicQueueMappingByBroker": {
        "a": {"epoch": 2, "totalQueues": 4, "currIdMap": {"1": 0, "3": 1, "9": 2}},
        "b": {"epoch": 1, "totalQueues": 2, "currIdMap": {"0": 0, "1": 1}},
    }});
    let route = route(&[("a", 6, 8, 0), ("b", 6, 8, 0)], mappings);
    assert!(route.is_static());
    assert_eq!(shown(route.write_queues()), "b/0 a/1 /2 a/3");
    assert_eq!(route.read_queues(), route.write_queues());
}

#[test]
fn an_absurd_number_of_queues_is_refused_before_they_are_listed() {
    for route in [
        route(&[("a", 6, u32::MAX, 0), ("b", 6, 2, 0)], json!({})),
        route(&[], json!({"orderTopicConf": "a:4294967295;b:2"})),
        route(&[], json!({"topicQueueMappingByBroker": {"a": {"totalQueues": u32::MAX}}})),
    ] {
        assert_refused(within(4096, || route.write_queues()), "queues are over");
    }
    let endless = route(&[], json!({"orderTopicConf": ":0;".repeat(600_000)}));
    assert_refused(within(Frame::MAX_BYTES, || endless.write_queues()), "orderTopicConf");
}

/// Long enough that work in the square of the length would take minutes.
#[test]
fn long_input_takes_linear_time() {
    for filler in ["1", "1 ", " ", "-", "\"\\", "["] {
        assert_refused(parse_body::<TopicRoute>(filler.repeat(300_000)), "route body is broken");
    }
    let mut many = route(&[("a", 6, 1, 0)], json!({}));
    let (queues, broker) = (many.queues[0].clone(), many.brokers[0].clone());
    many.queues = vec![queues; 100_000];
    many.brokers = vec![Default::default(); 100_000];
    many.brokers.push(broker);
    assert_eq!(many.write_queues().unwrap().len(), 100_000);
}
