//! The ordered queues of a member that has left without unlocking them.

use std::future::pending;

use rktmq_consumer::{Event, Order};
use rktmq_testkit::protocol::consumer::{LockQueues, UnlockQueues};
use rktmq_testkit::protocol::heartbeat::{ConsumerData, Heartbeat};
use rktmq_testkit::{Builder, Fault, RequestCode};
use tokio::time::{Instant, sleep, timeout};

use crate::rig::*;

async fn ordered(rig: &Rig, id: &str) -> Member {
    rig.member_with(id, |consumer| consumer.order(Order::Key)).await
}

/// The first member has the only queue.
async fn pair(cluster: Builder) -> (Rig, Member, Member) {
    let rig = Rig::start(cluster).await;
    let (first, second) = (ordered(&rig, "a").await, ordered(&rig, "c").await);
    sleep(secs(5)).await;
    assert_eq!(rig.group.lock_holder(rig.queue(0)).as_deref(), Some("a"));
    (rig, first, second)
}

/// Notes when it is dropped.
struct Handler(Notes<Instant>);

impl Drop for Handler {
    fn drop(&mut self) {
        self.0.push(Instant::now());
    }
}

#[tokio::test(start_paused = true)]
async fn a_killed_members_queue_is_read_within_15_s_and_after_its_handlers_have_ended() {
    let clusters = VERSIONS.map(|version| masters(1, 1).version(version));
    for cluster in clusters.into_iter().chain([masters(1, 1).proxy()]) {
        let (rig, cut, survivor) = pair(cluster).await;
        rig.put(0..1);
        let ended = Notes::default();
        let running = cut.run(1, async |_| {
            let _handler = Handler(ended.clone());
            pending().await
        });
        let taking_over = async {
            sleep(ms(1100)).await;
            cut.cut_off();
            let cut_at = Instant::now();
            assert_eq!(survivor.next_number().await, 0);
            assert!(cut_at.elapsed() < secs(15), "{:?}", cut_at.elapsed());
            assert!(ended.all()[0].elapsed() >= secs(3));
        };
        tokio::select! {
            () = running => unreachable!(),
            () = taking_over => {}
        }
    }
}

#[tokio::test(start_paused = true)]
async fn a_replacement_that_never_saw_the_killed_member_gets_its_queue_as_soon() {
    let (rig, killed, _survivor) = pair(masters(1, 1)).await;
    killed.cut_off();
    let killed_at = Instant::now();
    sleep(secs(3)).await;
    let replacement = ordered(&rig, "b").await;
    rig.put(0..1);
    assert_eq!(replacement.next_number().await, 0);
    assert!(killed_at.elapsed() < secs(15), "{:?}", killed_at.elapsed());
}

/// It is out of the list, and still renews its lock. That must not look like a life sign to it.
#[tokio::test(start_paused = true)]
async fn a_member_that_is_unlisted_and_reaches_its_broker_stops_before_it_is_evicted() {
    let (rig, unlisted, survivor) = pair(masters(1, 1)).await;
    let broker = rig.cluster.broker(0);
    broker.script(|request| {
        let is_heartbeat = request.request_code() == RequestCode::HEART_BEAT;
        (is_heartbeat && request.parse::<Heartbeat>().unwrap().client_id == "a")
            .then(|| Fault::body(""))
    });
    let leave = rktmq_testkit::protocol::header::UnregisterClient {
        client_id: "a".into(),
        producer_group: None,
        consumer_group: Some(GROUP.into()),
    };
    unlisted.client.call(&broker.address(), &leave).await.unwrap();
    assert_eq!(rig.group.members(), ["c"]);

    within(secs(11), || unlisted.saw(|event| matches!(event, Event::Lost { .. }))).await;
    assert_eq!(rig.group.lock_holder(rig.queue(0)).as_deref(), Some("a"));
    assert!(survivor.queues().await.is_empty());
    rig.put(0..1);
    assert!(unlisted.take().await.is_empty());
}

#[tokio::test(start_paused = true)]
async fn a_member_that_is_back_at_once_loses_nothing() {
    let (rig, first, _second) = pair(masters(1, 1)).await;
    let broker = rig.cluster.broker(0);
    let leave = rktmq_testkit::protocol::header::UnregisterClient {
        client_id: "a".into(),
        producer_group: None,
        consumer_group: Some(GROUP.into()),
    };
    rig.put(0..1);
    let held = first.next().await;
    first.client.call(&broker.address(), &leave).await.unwrap();
    sleep(secs(60)).await;

    let unlocks = broker.requests_of(RequestCode::UNLOCK_BATCH_MQ);
    let in_its_name = unlocks.iter().map(|it| it.parse::<UnlockQueues>().unwrap());
    let freed: Vec<_> =
        in_its_name.filter(|it| it.client_id == "a#guarded").flat_map(|it| it.queues).collect();
    assert!(freed.contains(&rig.queue(0).guard("a")) && !freed.contains(rig.queue(0)));
    assert!(!first.saw(|event| matches!(event, Event::Lost { .. })));
    held.ack();
    within(secs(1), || rig.offset() == Some(1)).await;
}

/// Java's members, and those of earlier releases, rely on a lock for 30 s.
#[tokio::test(start_paused = true)]
async fn the_lock_of_another_client_is_left_to_run_out() {
    let rig = Rig::single().await;
    let survivor = ordered(&rig, "c").await;
    sleep(secs(1)).await;
    let broker = rig.cluster.broker(0);
    let heartbeats = broker.requests_of(RequestCode::HEART_BEAT);
    let consumers: Vec<ConsumerData> =
        heartbeats.last().unwrap().parse::<Heartbeat>().unwrap().consumers;
    let other = rig.client("a").connect().await.unwrap();
    let heartbeat = Heartbeat { client_id: "a".into(), producers: Vec::new(), consumers };
    other.call(&broker.address(), &heartbeat).await.unwrap();
    sleep(secs(1)).await;
    let queues = vec![rig.queue(0).clone()];
    let lock = LockQueues { consumer_group: GROUP.into(), client_id: "a".into(), queues };
    assert_eq!(other.call(&broker.address(), &lock).await.unwrap().queues.len(), 1);
    other.close().await;

    rig.put(0..1);
    timeout(secs(59), survivor.recv()).await.unwrap_err();
    assert_eq!(rig.group.members(), ["c"]);
    assert_eq!(timeout(secs(3), survivor.next_number()).await, Ok(0));
}

#[tokio::test(start_paused = true)]
async fn a_survivor_that_closes_gives_the_guards_back() {
    let (rig, first, second) = pair(masters(1, 1)).await;
    first.close().await.unwrap();
    sleep(secs(1)).await;
    let guard = rig.queue(0).guard("a");
    assert!(rig.group.lock_holder(&guard).is_some());
    second.close().await.unwrap();
    assert_eq!(rig.group.lock_holder(&guard), None);
}

#[tokio::test(start_paused = true)]
async fn handlers_end_on_time_while_the_member_waits_for_a_frozen_broker() {
    let rig = Rig::single().await;
    let client = rig.client("a").request_timeout(secs(60)).connect().await.unwrap();
    let builder = rktmq_consumer::Consumer::builder(&client, GROUP).order(Order::Key);
    let member = builder.subscribe(TOPIC, rktmq_consumer::Filter::all()).build().await.unwrap();
    rig.put(0..1);
    let ended = Notes::default();
    let running = member.run(1, async |_| {
        let _handler = Handler(ended.clone());
        rig.cluster.broker(0).freeze();
        pending().await
    });
    timeout(secs(11), std::pin::pin!(running).as_mut()).await.unwrap_err();
    assert!(ended.all()[0].elapsed() >= ms(500));
}

#[tokio::test(start_paused = true)]
async fn an_eviction_is_taken_up_by_another_survivor() {
    let (rig, killed, first) = pair(masters(1, 1)).await;
    let second = ordered(&rig, "d").await;
    sleep(secs(1)).await;
    killed.cut_off();
    rig.put(0..1);
    sleep(secs(5)).await;
    let guard = rig.queue(0).guard("a");
    let holder = rig.group.lock_holder(&guard).unwrap();
    first.close().await.unwrap();
    assert_ne!(rig.group.lock_holder(&guard), Some(holder), "the other survivor had the guards");
    assert_eq!(timeout(secs(18), second.next_number()).await, Ok(0));
}
