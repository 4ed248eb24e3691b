//! Order keys stay in their queues while a broker is away, and follow changes that are meant.

use rktmq_producer::protocol::route::perm;
use rktmq_producer::{ErrorKind, Message, Outcome, Queue};
use rktmq_testkit::{Builder, Cluster};
use tokio::time::sleep;

use crate::rig::*;

/// The lengths of the old and the new list, for each change that was reported.
type Changes = Notes<(usize, usize)>;

async fn watched(cluster: Builder) -> (Rig, Changes) {
    let changes = Changes::new();
    let noted = changes.clone();
    let watch = move |_: &str, old: &[Queue], new: &[Queue]| noted.push((old.len(), new.len()));
    (Rig::with(cluster, |producer| producer.on_queues_changed(watch)).await, changes)
}

/// An integer key's hash is the integer, so these keys cover every queue several times.
const KEYS: i32 = 48;

/// Sends one message of each key, and returns the queues of those that were stored.
async fn places(rig: &Rig) -> Vec<Option<Queue>> {
    let results = rig.results((0..KEYS).map(|key| order("x").order_key(key))).await;
    rig.producer.resume_all();
    results.into_iter().map(|result| Some(result.ok()?.queue().clone())).collect()
}

/// What [`places`] gives for a list with this many queues on each broker, and one broker away.
fn expected(queues: &[u32], away: Option<usize>) -> Vec<Option<Queue>> {
    let mut list = Vec::new();
    for (index, (letter, &count)) in ('a'..).zip(queues).enumerate() {
        let queue = |id| (Some(index) != away).then(|| Queue::new(format!("broker-{letter}"), id));
        list.extend((0..count).map(queue));
    }
    (0..KEYS as usize).map(|key| list[key % list.len()].clone()).collect()
}

fn take_away(cluster: &Cluster, index: usize, how: &str) {
    let broker = cluster.broker(index);
    broker.stop();
    if how == "slave acts as master" {
        // The name server shows the slave under the master's id, and the queues as read-only.
        let name_server = &cluster.name_servers()[0];
        let mut route = name_server.route(TOPIC).unwrap();
        route.queues[index].perm = perm::READ;
        let addresses = &mut route.brokers[index].addresses;
        *addresses = [(0, addresses[&1].clone())].into();
        name_server.set_route(TOPIC, Some(route));
    }
}

#[tokio::test(start_paused = true)]
async fn an_absent_broker_moves_no_key() {
    for how in ["unregistered", "no master", "slave acts as master", "behind the proxy"] {
        for (brokers, away) in [(1, 0), (2, 0), (2, 1), (3, 1), (4, 0), (4, 3)] {
            let cluster = match how {
                "unregistered" => masters(brokers),
                "behind the proxy" => masters(brokers).proxy(),
                _ => masters(brokers).slaves(),
            };
            let (rig, changes) = watched(cluster).await;
            let (queues, case) = (vec![4; brokers], format!("{how}, {away} of {brokers}"));
            assert_eq!(places(&rig).await, expected(&queues, None));

            take_away(&rig.cluster, away, how);
            for pause in [0, 1, 40, 400] {
                sleep(secs(pause)).await;
                assert_eq!(places(&rig).await, expected(&queues, Some(away)), "{case}");
            }
            rig.cluster.name_servers()[0].reset_route(TOPIC);
            rig.cluster.broker(away).restart().unwrap();
            sleep(secs(31)).await;
            assert_eq!(places(&rig).await, expected(&queues, None), "{case}");
            assert_eq!(changes.all(), [], "{case}");
        }
    }
}

#[tokio::test(start_paused = true)]
async fn a_restart_under_load_fails_nothing_and_leaves_every_key_in_one_queue() {
    for cluster in [masters(3), masters(3).slaves(), masters(3).proxy()] {
        let (rig, changes) = watched(cluster).await;
        let mut deliveries = Vec::new();
        for round in 0..100 {
            match round {
                20 => rig.cluster.broker(1).stop(),
                60 => rig.cluster.broker(1).restart().unwrap(),
                _ => {}
            }
            let messages = (0..KEYS).map(|key| order(key).order_key(key).flag(round));
            deliveries.push(rig.enqueue(messages).await);
            sleep(ms(100)).await;
        }
        for round in deliveries {
            for (delivery, queue) in round.into_iter().zip(expected(&[4; 3], None)) {
                assert_eq!(Some(delivery.await.unwrap().queue()), queue.as_ref());
            }
        }
        let stored = rig.cluster.messages(TOPIC);
        for key in 0..KEYS {
            let of_key = stored.iter().filter(|message| message.body == key.to_string());
            assert!(of_key.map(|message| message.flag).eq(0..100), "key {key}");
        }
        assert_eq!(changes.all(), []);
    }
}

#[tokio::test(start_paused = true)]
async fn only_the_absent_brokers_own_keys_wait() {
    let rig = Rig::start(masters(2)).await;
    rig.send(order("x").order_key(0)).await;
    rig.cluster.broker(0).stop();
    sleep(secs(31)).await;
    let others = async {
        settle().await;
        let messages = orders(20).chain([order("x").order_key(4)]);
        timed(rig.send_all(messages)).await.1
    };
    let ((error, wait), others) = tokio::join!(timed(rig.fail(order("x").order_key(0))), others);
    assert!(others < ms(50), "{others:?}");
    assert!((ms(9500)..=secs(10)).contains(&wait), "{wait:?}");
    assert_eq!(error.outcome(), Outcome::NotStored);
}

#[tokio::test(start_paused = true)]
async fn a_name_server_that_knows_only_some_brokers_yet_moves_no_key() {
    let (rig, changes) = watched(masters(3)).await;
    assert_eq!(places(&rig).await, expected(&[4; 3], None));
    sleep(secs(15)).await;
    rig.cluster.name_servers()[0].restart().unwrap();
    rig.cluster.broker(2).register();
    for _ in 0..8 {
        for (found, right) in places(&rig).await.into_iter().zip(expected(&[4; 3], None)) {
            assert!(found.is_none() || found == right, "{found:?} for {right:?}");
        }
        sleep(secs(10)).await;
    }
    assert_eq!((places(&rig).await, changes.all()), (expected(&[4; 3], None), vec![]));
}

#[tokio::test(start_paused = true)]
async fn a_selector_sees_the_same_list_while_a_broker_is_away() {
    let last = |_: &Message, queues: &[Queue]| Some(queues.len() / 2);
    let rig = Rig::with(masters(3), |producer| producer.selector(last)).await;
    let before = rig.send(order("x")).await;
    rig.cluster.broker(0).stop();
    sleep(secs(31)).await;
    assert_eq!(rig.send(order("x")).await.queue(), before.queue());
}

#[tokio::test(start_paused = true)]
async fn a_broker_that_stays_away_loses_its_place_and_that_is_reported() {
    let (rig, changes) = watched(masters(3)).await;
    places(&rig).await;
    rig.cluster.broker(2).stop();
    for _ in 0..8 {
        assert_eq!(places(&rig).await, expected(&[4; 3], Some(2)));
        sleep(secs(60)).await;
    }
    sleep(secs(120)).await;
    assert_eq!((places(&rig).await, changes.all()), (expected(&[4, 4], None), vec![(12, 8)]));

    rig.cluster.broker(2).restart().unwrap();
    sleep(secs(31)).await;
    assert_eq!(places(&rig).await, expected(&[4; 3], None));
    assert_eq!(changes.all(), [(12, 8), (8, 12)]);
}

#[tokio::test(start_paused = true)]
async fn each_absence_gets_its_own_ten_minutes() {
    let (rig, changes) = watched(masters(2)).await;
    for _ in 0..3 {
        assert_eq!(places(&rig).await, expected(&[4, 4], None));
        rig.cluster.broker(0).stop();
        sleep(secs(420)).await;
        assert_eq!(places(&rig).await, expected(&[4, 4], Some(0)));
        rig.cluster.broker(0).restart().unwrap();
        sleep(secs(31)).await;
    }
    assert_eq!(changes.all(), []);
}

#[tokio::test(start_paused = true)]
async fn a_deliberate_change_is_followed_at_the_next_route_and_reported() {
    for (change, queues) in [
        ("more queues", [4, 6, 4]),
        ("fewer queues", [4, 1, 4]),
        ("read-only", [4, 0, 4]),
        ("topic deleted from a broker", [4, 0, 4]),
    ] {
        let (rig, changes) = watched(masters(3).slaves()).await;
        places(&rig).await;
        let broker = rig.cluster.broker(1);
        match change {
            "read-only" => broker.set_read_only(TOPIC, true),
            "topic deleted from a broker" => broker.delete_topic(TOPIC),
            _ => broker.create_topic(TOPIC, queues[1]),
        }
        sleep(secs(31)).await;
        assert_eq!(places(&rig).await, expected(&queues, None), "{change}");

        broker.create_topic(TOPIC, 4);
        sleep(secs(31)).await;
        assert_eq!(places(&rig).await, expected(&[4; 3], None), "{change}");
        let length = 8 + queues[1] as usize;
        assert_eq!(changes.all(), [(12, length), (length, 12)], "{change}");
    }
}

#[tokio::test(start_paused = true)]
async fn an_absent_broker_keeps_its_place_through_a_change_to_another() {
    let (rig, changes) = watched(masters(3)).await;
    places(&rig).await;
    rig.cluster.broker(0).stop();
    rig.cluster.broker(2).create_topic(TOPIC, 8);
    sleep(secs(31)).await;
    assert_eq!(places(&rig).await, expected(&[4, 4, 8], Some(0)));
    rig.cluster.broker(0).restart().unwrap();
    sleep(secs(31)).await;
    assert_eq!((places(&rig).await, changes.all()), (expected(&[4, 4, 8], None), vec![(12, 16)]));
}

#[tokio::test(start_paused = true)]
async fn an_ordered_message_to_a_topic_that_has_turned_read_only_fails_soon() {
    let rig = Rig::start(masters(2)).await;
    rig.send(order("first").order_key("k")).await;
    rig.cluster.brokers().iter().for_each(stop_writes);
    let (error, wait) = timed(rig.fail(order("second").order_key("k"))).await;
    assert_eq!(verdict(&error), (ErrorKind::TopicReadOnly, Outcome::NotStored));
    assert!(wait < secs(3), "{wait:?}");
}

#[tokio::test(start_paused = true)]
async fn an_acknowledgement_from_a_master_that_has_been_replaced_is_not_trusted() {
    let cluster = masters(2).start().await.unwrap();
    let client = client_of(&cluster).route_interval(secs(1));
    let rig = Rig::on(cluster, client, |producer| producer).await;
    let (old, new) = (rig.cluster.broker(0), rig.cluster.broker(1));
    rig.trickle(2).await;
    let before = new.messages(TOPIC).len();
    old.freeze();
    let first = rig.enqueue([order("first").queue(first_queue())]).await;
    settle().await;
    old.advertise(&new.address().to_string());
    sleep(secs(3)).await;
    let second = rig.enqueue([order("second").queue(first_queue())]).await;
    settle().await;
    old.thaw();
    for delivery in first.into_iter().chain(second) {
        delivery.await.unwrap();
    }
    assert_eq!(new.messages(TOPIC).len(), before + 2);
}

#[tokio::test(start_paused = true)]
async fn a_broker_that_has_gone_silent_gets_no_message_until_it_answers() {
    let rig = Rig::start(masters(1)).await;
    rig.send(order("first")).await;
    rig.cluster.broker(0).freeze();
    assert_eq!(rig.fail(order("unanswered")).await.outcome(), Outcome::MaybeStored);
    assert_eq!(rig.fail(order("held")).await.outcome(), Outcome::NotStored);
    rig.cluster.broker(0).thaw();
    rig.send(order("last")).await;
}
