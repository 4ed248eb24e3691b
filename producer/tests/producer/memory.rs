//! The memory bounds, waiting for room, and cancellation.

use futures_util::FutureExt;
use rktmq_producer::{Bytes, ErrorKind, Message, Outcome};
use rktmq_testkit::Fault;
use tokio::time::{sleep, timeout};

use crate::rig::*;

/// Admits messages until one would have to wait.
async fn fill(rig: &Rig, body: &str) -> usize {
    let body = Bytes::from(body.to_owned());
    let mut admitted = 0;
    let message = || Message::new(TOPIC, body.clone());
    while timeout(ms(1), rig.producer.enqueue(message())).await.is_ok() {
        admitted += 1;
    }
    admitted
}

#[tokio::test(start_paused = true)]
async fn count_and_bytes_are_bounded_by_default() {
    for (size, admitted) in [(1, 65_536 / 4 * 3), (1 << 20, 23)] {
        let rig = Rig::with(masters(1), |producer| producer.compression(None)).await;
        rig.cluster.broker(0).freeze();
        assert_eq!(fill(&rig, &"x".repeat(size)).await, admitted);
    }
}

#[tokio::test(start_paused = true)]
async fn room_is_held_until_the_result_and_freed_on_every_path() {
    let rig = Rig::with(masters(1), |producer| producer.max_messages(12)).await;
    let broker = rig.cluster.broker(0);
    for path in ["stored", "timed out", "refused"] {
        broker.freeze();
        assert_eq!(fill(&rig, "x").await, 9, "dropping a delivery frees nothing");
        match path {
            "timed out" => sleep(secs(11)).await,
            "refused" => broker.script_sends(|_| Some(Fault::busy())),
            _ => {}
        }
        broker.thaw();
        assert_eq!(rig.producer.flush().await.is_ok(), path == "stored");
        assert_eq!(rig.producer.buffered_bytes(), 0, "{path}");
    }
}

#[tokio::test(start_paused = true)]
async fn callers_wait_in_order_and_those_who_give_up_send_nothing() {
    let rig = Rig::with(masters(1), |producer| producer.max_bytes(4200).max_messages(21)).await;
    rig.cluster.broker(0).freeze();
    let mut callers = Vec::new();
    for number in 0..100 {
        // A small message must not slip past a large one that waits.
        let padding = " ".repeat(if number % 3 == 0 { 1500 } else { 0 });
        let (producer, message) = (rig.producer.clone(), order(format!("{number}{padding}")));
        callers.push(tokio::spawn(async move { producer.send(message.order_key("k")).await }));
        settle().await;
        assert!(rig.producer.buffered_bytes() <= 4200);
    }
    callers.iter().skip(1).step_by(2).for_each(|caller| caller.abort());
    settle().await;
    rig.cluster.broker(0).thaw();
    for caller in callers.into_iter().step_by(2) {
        caller.await.unwrap().unwrap();
    }
    let stored: Vec<usize> = rig.bodies().iter().map(|body| body.trim().parse().unwrap()).collect();
    // Two large and three small ones had room.
    let admitted_or_patient = (0..100).filter(|number| *number < 5 || number % 2 == 0);
    assert_eq!(stored, admitted_or_patient.collect::<Vec<_>>());
    assert_eq!(rig.producer.buffered_bytes(), 0);
}

#[tokio::test(start_paused = true)]
async fn what_can_never_fit_is_refused_at_once() {
    let rig = Rig::with(masters(1), |producer| producer.max_bytes(2000).max_messages(4)).await;
    let large = rig.producer.send(order("x".repeat(3000))).now_or_never().unwrap().unwrap_err();
    let many = rig.producer.send_batch(orders(5)).now_or_never().unwrap().unwrap_err();
    for error in [large, many] {
        assert_eq!((error.kind(), error.outcome()), (ErrorKind::Invalid, Outcome::NotStored));
        assert!(error.to_string().contains("max_bytes"), "{error}");
    }
    rig.send(order("x".repeat(1500))).await;
}

#[tokio::test(start_paused = true)]
async fn a_send_dropped_in_the_middle_of_its_write_tears_no_frame() {
    let rig = Rig::with(masters(1), |producer| producer.compression(None)).await;
    let (broker, large) = (rig.cluster.broker(0), "x".repeat(1 << 20));
    broker.freeze();
    for _ in 0..2 {
        assert!(timeout(ms(100), rig.producer.send(order(&large))).await.is_err());
    }
    broker.thaw();
    rig.send(order("next")).await;
    assert!(rig.bodies() == [&large, &large, "next"]);
    assert_eq!(broker.connections_accepted(), 1 + 1);
}

#[tokio::test(start_paused = true)]
async fn waiting_messages_have_no_tasks_of_their_own() {
    let rig = Rig::with(masters(2), |producer| producer.batching(false)).await;
    rig.trickle(2).await;
    let idle = alive_tasks();
    rig.cluster.brokers().iter().for_each(|broker| broker.freeze());
    rig.enqueue(orders(3000)).await;
    settle().await;
    assert_eq!(alive_tasks(), idle);
}

#[tokio::test(start_paused = true)]
async fn an_idle_producer_holds_no_body() {
    let rig = Rig::start(masters(2)).await;
    let body = rktmq_producer::Bytes::from(vec![7; 100]);
    rig.send_all((0..3000).map(|_| rktmq_producer::Message::new(TOPIC, body.clone()))).await;
    settle().await;
    assert!(body.is_unique());
}
