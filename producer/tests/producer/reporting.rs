//! A failure that no caller has read is reported by a flush or a close, exactly once.

use std::pin::pin;

use futures_util::FutureExt;
use rktmq_producer::{Delivery, ResponseCode, Undelivered};
use rktmq_testkit::Fault;
use tokio::time::{sleep, timeout};

use crate::rig::*;

fn count(report: Result<(), Undelivered>) -> usize {
    report.map_or_else(|report| report.not_stored + report.maybe_stored, |()| 0)
}

/// A producer whose next request is refused after 1 s, and the one after it stored after 5 s.
async fn doomed() -> Rig {
    let rig = Rig::with(masters(1), |producer| producer.batching(false)).await;
    let refusal = Fault::error(ResponseCode::MESSAGE_ILLEGAL, "").after(secs(1));
    rig.cluster.broker(0).fail_sends([refusal, Fault::delay(secs(5))]);
    rig
}

#[tokio::test(start_paused = true)]
async fn a_failure_is_reported_once_whenever_the_flush_and_the_delivery_are_dropped() {
    for cancel_at in [500, 2000, 9000] {
        for drop_at in [0, 700, 1500, 3000, 7000] {
            for flushes in [1, 2] {
                let rig = doomed().await;
                let deliveries = rig.enqueue(orders(2)).await;
                let flush = async |limit| timeout(ms(limit), rig.producer.flush()).await;
                // The second flush is always cancelled.
                let second = async { flushes == 2 && flush(1800).await.is_ok() };
                let hold = async move {
                    sleep(ms(drop_at)).await;
                    drop(deliveries);
                };
                let (flushed, second, ()) = tokio::join!(flush(cancel_at), second, hold);
                sleep(secs(10)).await;
                let reports = [flushed.map_or(0, count), count(rig.producer.close().await)];
                let expected = if cancel_at > 5000 { [1, 0] } else { [0, 1] };
                let case = format!("cancelled at {cancel_at}, dropped at {drop_at}, {flushes}");
                assert_eq!((reports, second), (expected, false), "{case}");
            }
        }
    }
}

#[tokio::test(start_paused = true)]
async fn a_flush_that_has_ended_but_is_never_polled_again_loses_no_failure() {
    for holds_deliveries in [true, false] {
        let rig = doomed().await;
        let mut deliveries: Vec<Delivery> = rig.enqueue(orders(2)).await;
        if !holds_deliveries {
            deliveries.clear();
        }
        {
            let mut flush = pin!(rig.producer.flush());
            assert!(flush.as_mut().now_or_never().is_none());
            sleep(secs(10)).await;
        }
        drop(deliveries);
        assert_eq!(count(rig.producer.close().await), 1);
    }
}

#[tokio::test(start_paused = true)]
async fn a_cancelled_close_leaves_its_report_to_the_next() {
    for holds_deliveries in [true, false] {
        let rig = doomed().await;
        let mut deliveries = rig.enqueue(orders(2)).await;
        if !holds_deliveries {
            deliveries.clear();
        }
        assert!(timeout(secs(2), rig.producer.close()).await.is_err());
        drop(deliveries);
        assert_eq!(count(rig.producer.close().await), 1);
        assert_eq!(count(rig.producer.close().await), 0);
    }
}

#[tokio::test(start_paused = true)]
async fn a_failure_that_was_read_after_a_cancelled_flush_is_not_reported_again() {
    let rig = doomed().await;
    let mut deliveries = rig.enqueue(orders(2)).await;
    assert!(timeout(secs(2), rig.producer.flush()).await.is_err());
    deliveries.remove(0).await.unwrap_err();
    assert_eq!(count(rig.producer.close().await), 0);
}

#[tokio::test(start_paused = true)]
async fn the_failure_of_a_cancelled_call_is_reported() {
    let rig = Rig::start(masters(1)).await;
    let refusal = || Fault::error(ResponseCode::MESSAGE_ILLEGAL, "").after(secs(1));
    rig.cluster.broker(0).script_sends(move |_| Some(refusal()));
    let (producer, limit) = (&rig.producer, ms(100));
    assert!(timeout(limit, producer.send(order("x"))).await.is_err());
    assert!(timeout(limit, producer.send_batch(orders(3))).await.is_err());
    assert!(timeout(limit, producer.send_oneway(order("x").order_key("k"))).await.is_err());
    sleep(secs(5)).await;
    assert_eq!(count(producer.close().await), 5);
}
