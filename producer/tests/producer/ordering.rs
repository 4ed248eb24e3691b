//! Order keys, chosen queues and selectors.

use rktmq_producer::protocol::route::{QueueMapping, TopicRoute};
use rktmq_producer::{ErrorKind, Message, OrderKey, Outcome, Queue, ResponseCode};
use rktmq_testkit::Fault;
use tokio::time::sleep;

use crate::rig::*;

fn keyed(count: usize) -> impl Iterator<Item = Message> {
    // Index 0 of any list.
    orders(count).map(|message| message.order_key(0))
}

fn reroute(rig: &Rig, change: impl FnOnce(&mut TopicRoute)) {
    let name_server = &rig.cluster.name_servers()[0];
    let mut route = name_server.route(TOPIC).unwrap();
    change(&mut route);
    name_server.set_route(TOPIC, Some(route));
}

#[tokio::test(start_paused = true)]
async fn a_key_goes_where_java_sends_it_however_the_route_is_shuffled() {
    let rig = Rig::start(masters(3)).await;
    // Each with what `hashCode` gives in Java.
    let keys: [(OrderKey, i32); 6] = [
        ("hello".into(), 99_162_322),
        ("polygenelubricants".into(), i32::MIN),
        ("😀".into(), 1_772_899),
        ((-7).into(), -7),
        ((-7_i64).into(), 6),
        ((1_i64 << 32).into(), 1),
    ];
    let mut rng = fastrand::Rng::with_seed(1);
    for _ in 0..5 {
        for (key, hash) in keys.clone() {
            let index = (hash % 12).unsigned_abs();
            let broker = ["broker-a", "broker-b", "broker-c"][index as usize / 4];
            assert_eq!(
                rig.send(order("x").order_key(key)).await.queue(),
                &Queue::new(broker, index % 4)
            );
        }
        reroute(&rig, |route| {
            rng.shuffle(&mut route.queues);
            rng.shuffle(&mut route.brokers);
        });
        sleep(secs(31)).await;
    }
}

#[tokio::test(start_paused = true)]
async fn order_holds_under_pipelining_reordering_and_retries_and_batching_keeps_it_fast() {
    for batching in [true, false] {
        let rig = Rig::with(masters(2), |producer| producer.batching(batching)).await;
        let mut rng = fastrand::Rng::with_seed(2);
        rig.cluster.broker(0).script_sends(move |_| {
            Some(match rng.u8(..10) {
                0 => Fault::busy(),
                1 => Fault::disconnect(),
                _ => Fault::reorder(ms(rng.u64(..20))),
            })
        });
        for message in keyed(200) {
            rig.enqueue([message]).await;
            settle().await;
        }
        rig.producer.flush().await.unwrap();
        assert_eq!(rig.bodies(), counted(200));
        assert!(
            rig.sends()
                .iter()
                .all(|send| send.queue_id == 0 && send.broker_name.as_deref() == Some("broker-a"))
        );
        assert_eq!(rig.sends().len() < 50, batching);
    }
}

#[tokio::test(start_paused = true)]
async fn a_final_failure_fails_the_waiting_messages_of_its_key_and_no_others() {
    for batching in [true, false] {
        let rig = Rig::with(masters(1), |producer| producer.batching(batching)).await;
        let illegal = || Fault::error(ResponseCode::MESSAGE_ILLEGAL, "");
        rig.cluster.broker(0).script_sends(move |request| carries(request, "poison").then(illegal));
        // Keys 0 and 4 share a queue.
        let messages = [("first", 0), ("poison", 0), ("other", 4), ("held", 0)];
        let results = rig.results(messages.map(|(body, key)| order(body).order_key(key))).await;
        let kinds = results.iter().map(|result| result.as_ref().err().map(|error| error.kind()));
        assert!(kinds.eq([None, Some(ErrorKind::Illegal), None, Some(ErrorKind::EarlierFailed)]));
        assert_eq!(results[3].as_ref().unwrap_err().outcome(), Outcome::NotStored);
        rig.producer.resume(TOPIC, 0);
        rig.send(order("anew").order_key(0)).await;
        assert_eq!(rig.bodies(), ["first", "other", "anew"]);
    }
}

#[tokio::test(start_paused = true)]
async fn a_key_waits_for_its_broker_and_never_fails_over() {
    let rig = Rig::start(masters(2)).await;
    let broker = rig.cluster.broker(0);
    broker.stop();
    let deliveries = rig.enqueue(keyed(5)).await;
    sleep(secs(5)).await;
    broker.restart().unwrap();
    for delivery in deliveries {
        assert_eq!(delivery.await.unwrap().queue(), &first_queue());
    }
    assert_eq!(rig.bodies(), counted(5));
}

#[tokio::test(start_paused = true)]
async fn a_changed_queue_list_is_reported_and_a_key_moves_only_when_it_has_nothing_in_flight() {
    let changes = Notes::new();
    let noted = changes.clone();
    let watch = move |topic: &str, old: &[Queue], new: &[Queue]| {
        noted.push((topic.to_owned(), old.len(), new.len()))
    };
    let rig =
        Rig::with_client(masters(2), |c| c.route_interval(secs(1)), |p| p.on_queues_changed(watch))
            .await;
    let mut messages = keyed(6);
    rig.cluster.broker(0).fail_sends([Fault::reorder(secs(5))]);
    rig.enqueue(messages.by_ref().take(3)).await;
    rig.cluster.broker(0).set_read_only(TOPIC, true);
    sleep(secs(3)).await;
    let later = rig.send_all(messages).await;
    assert_eq!((rig.bodies(), stored_on(&later, "broker-b")), (counted(6), 3));
    assert_eq!(changes.all(), [(TOPIC.into(), 8, 4)]);
}

#[tokio::test(start_paused = true)]
async fn a_key_follows_its_static_queue_to_another_broker() {
    let rig = Rig::start(masters(2)).await;
    let lead = |broker: &str, epoch| {
        let mapping =
            QueueMapping { epoch, total_queues: 1, ids: [(0, 0)].into(), ..Default::default() };
        reroute(&rig, |route| {
            drop(route.mappings.get_or_insert_default().insert(broker.into(), mapping))
        });
    };
    lead("broker-a", 1);
    sleep(secs(31)).await;
    rig.cluster
        .broker(0)
        .script_sends(|_| Some(Fault::error(ResponseCode::NOT_LEADER_FOR_QUEUE, "")));
    lead("broker-b", 2);
    assert_eq!(stored_on(&rig.send_all(keyed(5)).await, "broker-b"), 5);
    assert_eq!(rig.bodies(), counted(5));
}

#[tokio::test(start_paused = true)]
async fn a_chosen_queue_gets_the_retries_and_no_other_does() {
    let rig = Rig::start(masters(2)).await;
    rig.cluster.broker(0).fail_sends(vec![Fault::busy(); 2]);
    assert_eq!(rig.send(order("x").queue(first_queue())).await.queue(), &first_queue());
    rig.cluster.broker(0).script_sends(|_| Some(Fault::busy()));
    assert_eq!(rig.fail(order("x").queue(first_queue())).await.kind(), ErrorKind::Busy);
    assert!(rig.cluster.broker(1).sends().is_empty());
}

#[tokio::test(start_paused = true)]
async fn a_selector_replaces_the_hash_and_its_mistakes_fail_one_message() {
    let select =
        |message: &Message, _: &[Queue]| Some(message.properties().tag()?.parse().unwrap());
    let rig = Rig::with(masters(2), |producer| producer.selector(select)).await;
    let results = rig.results(["5", "8", "not a number"].map(|tag| order("x").tag(tag))).await;
    assert_eq!(results[0].as_ref().unwrap().queue(), &Queue::new("broker-b", 1));
    for error in results[1..].iter().map(|result| result.as_ref().unwrap_err()) {
        assert!(error.kind() == ErrorKind::Invalid && error.to_string().contains("selector"));
    }
    assert_eq!(
        rig.send(order("x").order_key(0).tag("7")).await.queue(),
        &Queue::new("broker-b", 3)
    );
    assert_eq!(rig.send(order("x").order_key(0)).await.queue(), &first_queue());
}
