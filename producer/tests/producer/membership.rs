//! What producers cost the servers, and what they leave behind there.

use rktmq_producer::{Message, Producer};
use rktmq_testkit::{Fault, RequestCode};
use tokio::time::sleep;

use crate::rig::*;

#[tokio::test(start_paused = true)]
async fn heartbeats_grow_linearly_with_the_number_of_groups() {
    let mut costs = Vec::new();
    for count in [100, 400] {
        let rig = Rig::start(masters(1)).await;
        rig.send(order("x")).await;
        let (broker, mut producers) = (rig.cluster.broker(0), Vec::new());
        for number in 0..count {
            let producer = Producer::builder(&rig.client, format!("group-{number:03}"));
            producers.push(producer.build().await.unwrap());
            producers[number].send(order("x")).await.unwrap();
            settle().await;
        }
        sleep(secs(2)).await;
        assert_eq!(broker.producer_groups().len(), count + 1);
        for producer in producers {
            producer.close().await.unwrap();
        }
        assert_eq!(broker.producer_groups(), [GROUP]);
        let heartbeats = broker.requests_of(RequestCode::HEART_BEAT);
        costs.push(heartbeats.iter().map(|heartbeat| heartbeat.body.len()).sum::<usize>());
    }
    assert!(costs[1] < 5 * costs[0], "{costs:?} bytes");
}

#[tokio::test(start_paused = true)]
async fn a_first_send_makes_as_few_requests_with_many_topics_known_as_with_few() {
    let mut costs = Vec::new();
    for count in [5, 500] {
        let topics = (0..=count).map(|number| format!("topic-{number}"));
        let rig = Rig::start(topics.fold(masters(2), |all, topic| all.topic(&topic, 1))).await;
        rig.send_all((1..=count).map(|number| Message::new(format!("topic-{number}"), "x"))).await;
        sleep(secs(1)).await;
        let requests = || {
            let to_brokers = rig.cluster.brokers().into_iter().map(|b| b.requests().len());
            to_brokers.sum::<usize>() + rig.cluster.name_servers()[0].requests().len()
        };
        let before = requests();
        rig.send(Message::new("topic-0", "x")).await;
        sleep(secs(1)).await;
        costs.push(requests() - before);
    }
    assert_eq!(costs, [2, 2], "one lookup and one send");
}

#[tokio::test(start_paused = true)]
async fn a_heartbeat_that_is_handled_late_does_not_bring_a_closed_group_back() {
    for lifetime in [0, 1, 20, 30_010] {
        let rig = Rig::start(masters(2)).await;
        rig.trickle(2).await;
        for broker in rig.cluster.brokers() {
            // Brokers handle heartbeats and goodbyes on different threads.
            let is_heartbeat = |code| code == RequestCode::HEART_BEAT;
            broker.script(move |r| is_heartbeat(r.request_code()).then(|| Fault::reorder(ms(500))));
        }
        let producer = Producer::builder(&rig.client, "brief").build().await.unwrap();
        if lifetime > 0 {
            sleep(ms(lifetime)).await;
        }
        producer.close().await.unwrap();
        sleep(secs(5)).await;
        for broker in rig.cluster.brokers() {
            assert_eq!(broker.producer_groups(), [GROUP], "after {lifetime} ms");
        }
    }
}

#[tokio::test(start_paused = true)]
async fn closing_a_producer_makes_no_other_group_leave() {
    let rig = Rig::start(masters(1)).await;
    rig.send(order("x")).await;
    let other = Producer::builder(&rig.client, "other").build().await.unwrap();
    other.send(order("x")).await.unwrap();
    sleep(secs(1)).await;
    other.close().await.unwrap();
    sleep(secs(40)).await;
    let goodbyes = rig.cluster.broker(0).requests_of(RequestCode::UNREGISTER_CLIENT);
    let groups: Vec<_> = goodbyes.iter().map(|frame| frame.fields.get("producerGroup")).collect();
    assert_eq!(groups, [Some("other")]);
}

#[tokio::test(start_paused = true)]
async fn topics_that_are_no_longer_used_are_no_longer_looked_up() {
    let rig = Rig::start(masters(1).topic("once", 1)).await;
    let missing = (0..20).map(|number| Message::new(format!("missing-{number}"), "x"));
    rig.results(missing.chain([Message::new("once", "x")])).await;
    sleep(secs(3600)).await;
    let name_server = &rig.cluster.name_servers()[0];
    let before = name_server.requests().len();
    sleep(secs(600)).await;
    assert_eq!(name_server.requests().len() - before, 0);
}
