//! Nothing is shared but through a handle, and ids are unique within one process.

use std::collections::HashSet;

use rktmq_producer::{Client, Credentials, Producer};

use crate::rig::*;

#[tokio::test(start_paused = true)]
async fn two_clusters_with_the_same_addresses_topic_and_group_share_nothing() {
    let batching = Rig::start(one_queue()).await;
    let single = Rig::with(masters(1), |producer| producer.batching(false)).await;
    assert_eq!(batching.cluster.name_server(), single.cluster.name_server());
    tokio::join!(batching.send_all(orders(30)), single.send_all(orders(20)));
    assert_eq!((batching.bodies(), batching.sends().len()), (counted(30), 2));
    assert_eq!((single.bodies(), single.sends().len()), (counted(20), 20));
}

#[tokio::test(start_paused = true)]
async fn credentials_and_lifetime_belong_to_the_client() {
    let cluster = masters(1).account("ann", "a").account("bob", "b").start().await.unwrap();
    let mut producers = Vec::new();
    for (key, secret) in [("ann", "a"), ("bob", "b")] {
        let client = client_of(&cluster).credentials(Credentials::new(key, secret));
        let client = client.connect().await.unwrap();
        producers.push(Producer::builder(&client, GROUP).build().await.unwrap());
    }
    producers[0].send(order("x")).await.unwrap();
    producers[1].send(order("x")).await.unwrap();
    producers[0].close().await.unwrap();
    producers[0].client().close().await;
    producers[1].send(order("x")).await.unwrap();
    let sends = cluster.broker(0).sends();
    let keys: Vec<_> = sends.iter().filter_map(|send| send.fields.get("AccessKey")).collect();
    assert_eq!(keys, ["ann", "bob", "bob"]);
}

#[tokio::test(start_paused = true)]
async fn producers_share_their_client_and_close_alone() {
    let rig = Rig::start(masters(1)).await;
    let broker = rig.cluster.broker(0);
    for group in [GROUP, "other"] {
        let second = Producer::builder(&rig.client, group).build().await.unwrap();
        second.send(order("second")).await.unwrap();
        second.close().await.unwrap();
        rig.send(order("first")).await;
        assert_eq!(broker.producer_groups(), [GROUP]);
    }
    // One for the client, and one for each producer.
    assert_eq!((broker.connections_accepted(), broker.connections()), (1 + 3, 1 + 1));
}

#[tokio::test(start_paused = true)]
async fn clients_in_one_process_have_different_ids_under_one_label() {
    let cluster = masters(1).start().await.unwrap();
    let connect = || {
        Client::builder(cluster.name_server())
            .transport(cluster.transport())
            .label("billing")
            .connect_lazy()
            .unwrap()
    };
    let ids: HashSet<String> = (0..20).map(|_| connect().id().into()).collect();
    assert_eq!(ids.len(), 20);
    assert!(ids.iter().all(|id| id.starts_with("billing@")));
}

#[tokio::test(start_paused = true)]
async fn each_send_gets_a_fresh_id_unless_the_user_gives_one() {
    let (first, second) = (Rig::start(masters(1)).await, Rig::start(masters(1)).await);
    let clones = vec![order("same"); 500];
    let (a, b) = tokio::join!(first.send_all(clones.clone()), second.send_all(clones));
    assert_eq!(a.iter().chain(&b).map(|receipt| receipt.id()).collect::<HashSet<_>>().len(), 1000);
    assert_ne!(a[0].id().to_string(), a[0].offset_id().unwrap().to_string());

    for receipt in first.send_all(vec![order("mine").id("order-42"); 2]).await {
        assert_eq!(receipt.id().as_str(), "order-42");
    }
    assert!(first.cluster.messages(TOPIC)[500..].iter().map(|m| m.id()).eq(["order-42"; 2]));
}

#[test]
fn ids_stay_unique_when_the_clock_steps_back() {
    let ids = rktmq_producer::protocol::IdGenerator::new();
    // More than the 16-bit counter of Java's ids could tell apart.
    let times = [1_800_000_001_000, 1_800_000_000_000].into_iter().cycle().take(140_000);
    assert_eq!(times.map(|now_ms| ids.next(now_ms)).collect::<HashSet<_>>().len(), 140_000);
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn clones_send_from_many_threads_over_tcp() {
    prepare_tracing();
    let cluster = rktmq_testkit::Cluster::builder().topic(TOPIC, 4).start().await.unwrap();
    let client = Client::connect(cluster.name_server()).await.unwrap();
    let producer = Producer::builder(&client, GROUP).max_messages(50).build().await.unwrap();
    let mut senders = tokio::task::JoinSet::new();
    for key in 0..8 {
        let producer = producer.clone();
        senders.spawn(async move {
            for message in orders(500) {
                producer.enqueue(message.order_key(key).flag(key)).await.unwrap();
            }
        });
    }
    senders.join_all().await;
    producer.close().await.unwrap();
    let stored = cluster.messages(TOPIC);
    for key in 0..8 {
        let bodies = stored.iter().filter(|m| m.flag == key).map(|m| &m.body);
        assert!(bodies.eq(&counted(500)), "key {key}");
    }
}
