//! Flushing, closing and dropping.

use futures_util::FutureExt;
use rktmq_producer::{ErrorKind, Outcome, Producer, ResponseCode};
use rktmq_testkit::{Fault, RequestCode};
use tokio::time::sleep;

use crate::rig::*;

fn slow_down(rig: &Rig) {
    rig.cluster.broker(0).script_sends(|_| Some(Fault::reorder(ms(300))));
}

#[tokio::test(start_paused = true)]
async fn close_drains_unregisters_and_refuses_later_sends() {
    let rig = Rig::start(masters(1)).await;
    slow_down(&rig);
    let deliveries = rig.enqueue(orders(1000)).await;
    rig.producer.close().await.unwrap();
    assert_eq!(rig.bodies().len(), 1000);
    assert!(rig.cluster.broker(0).producer_groups().is_empty());
    for delivery in deliveries {
        tokio::task::unconstrained(delivery).now_or_never().unwrap().unwrap();
    }

    rig.producer.close().await.unwrap();
    rig.producer.flush().await.unwrap();
    let error = rig.fail(order("late")).await;
    assert_eq!((error.kind(), error.outcome()), (ErrorKind::Closed, Outcome::NotStored));
    assert_eq!(rig.cluster.broker(0).requests_of(RequestCode::UNREGISTER_CLIENT).len(), 1);
}

#[tokio::test(start_paused = true)]
async fn close_with_a_limit_resolves_every_send_and_reports_what_was_left() {
    let rig = Rig::with(masters(1), |producer| producer.batching(false)).await;
    slow_down(&rig);
    let deliveries = rig.enqueue(orders(1000).map(|message| message.order_key("k"))).await;
    let (left, wait) = timed(rig.producer.close_within(secs(1))).await;
    let left = left.unwrap_err();
    assert_eq!((wait, left.maybe_stored, left.not_stored), (secs(1), 1, 996));
    assert_eq!(left.first_cause.kind(), ErrorKind::Closed);
    for (index, delivery) in deliveries.into_iter().enumerate() {
        let expected = match index {
            0..3 => None,
            3 => Some(Outcome::MaybeStored),
            _ => Some(Outcome::NotStored),
        };
        assert_eq!(delivery.await.err().map(|error| error.outcome()), expected);
    }
    rig.producer.close().await.unwrap();
    sleep(secs(1)).await;
    assert_eq!(rig.bodies(), counted(4));
    assert!(rig.cluster.broker(0).producer_groups().is_empty());
}

#[tokio::test(start_paused = true)]
async fn close_turns_away_callers_that_wait_for_room() {
    let rig = Rig::with(masters(1), |producer| producer.max_messages(1)).await;
    slow_down(&rig);
    rig.enqueue([order("in")]).await;
    let ((error, wait), closed) =
        tokio::join!(biased; timed(rig.fail(order("out"))), rig.producer.close());
    assert_eq!(
        (error.kind(), error.outcome(), wait),
        (ErrorKind::Closed, Outcome::NotStored, ms(0))
    );
    closed.unwrap();
    assert_eq!(rig.bodies(), ["in"]);
}

#[tokio::test(start_paused = true)]
async fn dropping_the_last_handles_drains_and_ends_all_tasks() {
    let cluster = masters(2).start().await.unwrap();
    settle().await;
    let tasks = alive_tasks();
    let client = client_of(&cluster).connect().await.unwrap();
    let producer = Producer::builder(&client, GROUP).trace_to(TOPIC).build().await.unwrap();
    for message in orders(100) {
        producer.enqueue(message).await.unwrap();
    }
    drop((producer, client));
    sleep(ms(100)).await;
    assert_eq!((cluster.messages(TOPIC).len(), alive_tasks()), (100, tasks));
    for broker in cluster.brokers() {
        assert_eq!(broker.requests_of(RequestCode::UNREGISTER_CLIENT).len(), 1);
    }
}

#[tokio::test(start_paused = true)]
async fn flush_waits_only_for_what_came_before_it() {
    let rig = Rig::start(masters(1)).await;
    rig.cluster.broker(0).fail_sends([Fault::delay(secs(1)), Fault::delay(secs(5))]);
    rig.enqueue([order("before")]).await;
    let later = async {
        settle().await;
        rig.enqueue([order("after")]).await
    };
    let ((flushed, wait), _) = tokio::join!(timed(rig.producer.flush()), later);
    assert_eq!((flushed.is_ok(), wait), (true, secs(1)));
}

#[tokio::test(start_paused = true)]
async fn a_failure_that_nobody_heard_is_reported_once_by_the_next_flush_or_close() {
    let rig = Rig::start(masters(1)).await;
    rig.cluster.broker(0).script_sends(|_| Some(Fault::error(ResponseCode::MESSAGE_ILLEGAL, "")));
    rig.fail(order("heard")).await;
    rig.producer.flush().await.unwrap();
    rig.enqueue(orders(2)).await;
    sleep(secs(1)).await;
    assert_eq!(rig.producer.flush().await.unwrap_err().not_stored, 2);
    rig.enqueue(orders(3)).await;
    sleep(secs(1)).await;
    assert_eq!(rig.producer.close().await.unwrap_err().not_stored, 3);
}

#[tokio::test(start_paused = true)]
async fn cancelled_flushes_lose_no_failure() {
    let rig = Rig::with(masters(1), |producer| producer.batching(false)).await;
    let refusal = |wait| Fault::error(ResponseCode::MESSAGE_ILLEGAL, "").after(secs(wait));
    rig.cluster.broker(0).fail_sends([refusal(1), refusal(3), refusal(5)]);
    rig.enqueue(orders(3)).await;
    for _ in 0..2 {
        assert!(tokio::time::timeout(secs(2), rig.producer.flush()).await.is_err());
    }
    sleep(secs(2)).await;
    assert_eq!(rig.producer.close().await.unwrap_err().not_stored, 3);
}

#[tokio::test(start_paused = true)]
async fn closing_the_client_first_fails_sends_without_a_wait() {
    let rig = Rig::start(masters(1)).await;
    rig.cluster.broker(0).fail_sends([Fault::hang()]);
    let in_flight = rig.producer.enqueue(order("in flight")).await.unwrap();
    settle().await;
    rig.client.close().await;
    let (error, wait) = timed(in_flight).await;
    assert!(error.unwrap_err().outcome() == Outcome::MaybeStored && wait < secs(1));
    let (error, wait) = timed(rig.fail(order("late"))).await;
    assert!(error.kind() == ErrorKind::Closed && wait < secs(1), "{error} after {wait:?}");
}

#[tokio::test(start_paused = true)]
async fn a_failure_that_is_dropped_unread_is_reported() {
    let rig = Rig::start(masters(1).auto_create(false)).await;
    let mut deliveries =
        rig.enqueue((0..3).map(|_| rktmq_producer::Message::new("missing", "x"))).await;
    settle().await;
    deliveries.pop().unwrap().await.unwrap_err();
    drop(deliveries);
    assert_eq!(rig.producer.flush().await.unwrap_err().not_stored, 2);
    rig.producer.close().await.unwrap();
}

#[test]
fn messages_get_their_results_when_the_runtime_ends_under_them() {
    let runtime = || {
        tokio::runtime::Builder::new_current_thread()
            .enable_time()
            .start_paused(true)
            .build()
            .unwrap()
    };
    let (rig, mut deliveries) = runtime().block_on(async {
        let rig = Rig::start(masters(1)).await;
        rig.cluster.broker(0).freeze();
        let mut deliveries = rig.enqueue([order("in flight")]).await;
        settle().await;
        deliveries.extend(rig.enqueue([order("admitted")]).await);
        (rig, deliveries)
    });
    runtime().block_on(async {
        let left = rig.producer.close().await.unwrap_err();
        assert_eq!((left.not_stored, left.maybe_stored), (1, 1));
        let error = deliveries.pop().unwrap().await.unwrap_err();
        assert_eq!(error.outcome(), Outcome::NotStored);
        assert_eq!(error.into_message(), Some(order("admitted")));
    });
}
