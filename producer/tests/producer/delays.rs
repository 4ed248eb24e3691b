//! Delay levels, timers and recall.

use std::time::SystemTime;

use rktmq_producer::{DelayLevel, ErrorKind, Outcome, ResponseCode};
use rktmq_testkit::Version;
use tokio::time::sleep;

use crate::rig::*;

#[tokio::test(start_paused = true)]
async fn levels_delay_on_every_release() {
    for version in [Version::V4_9_8, Version::V5_3_3] {
        let rig = Rig::start(masters(1).version(version)).await;
        rig.send_all([order("later").delay_level(DelayLevel::SECONDS_30), order("now")]).await;
        let mut arrivals = rig.cluster.follow();
        assert_eq!(arrivals.next().await.1.body, "now");
        let ((_, message), wait) = timed(arrivals.next()).await;
        assert_eq!((message.body, wait), ("later".into(), secs(30)));
    }
}

#[tokio::test(start_paused = true)]
async fn timers_delay_on_5x() {
    let rig = Rig::start(masters(1)).await;
    let at = SystemTime::now() + secs(120);
    rig.send_all([order("after").deliver_after(secs(60)), order("at").deliver_at(at)]).await;
    for (wait, bodies) in [(58, &[][..]), (3, &["after"]), (120, &["after", "at"])] {
        sleep(secs(wait)).await;
        assert_eq!(rig.bodies(), bodies);
    }
}

#[tokio::test(start_paused = true)]
async fn a_timer_is_never_handed_to_a_broker_that_would_deliver_it_at_once() {
    let rig = Rig::start(masters(2).version(Version::V4_9_8)).await;
    let timer = order("x").deliver_after(secs(60));
    for message in [timer.clone(), timer.clone().order_key("k"), timer.clone().queue(first_queue())]
    {
        let (error, wait) = timed(rig.fail(message)).await;
        assert_eq!(
            (error.kind(), error.outcome(), wait),
            (ErrorKind::Unsupported, Outcome::NotStored, ms(0))
        );
        assert!(error.to_string().contains("use a delay level"), "{error}");
    }
    assert_eq!(rig.producer.send_oneway(timer).await.unwrap_err().kind(), ErrorKind::Unsupported);
    assert!(rig.sends().is_empty());
}

#[tokio::test(start_paused = true)]
async fn timers_follow_the_5x_brokers_through_an_upgrade_and_a_rollback() {
    let rig = Rig::start(masters(2).version(Version::V4_9_8)).await;
    let timers = || orders(6).map(|message| message.deliver_after(secs(3600)));
    for (upgraded, name) in [(0, "broker-a"), (1, "broker-b")] {
        for (index, broker) in rig.cluster.brokers().iter().enumerate() {
            broker.set_version(if index == upgraded { Version::V5_3_3 } else { Version::V4_9_8 });
            broker.restart().unwrap();
        }
        sleep(secs(2)).await;
        assert_eq!(stored_on(&rig.send_all(timers()).await, name), 6);
    }
    assert!(rig.bodies().is_empty());
}

#[tokio::test(start_paused = true)]
async fn a_timer_that_is_too_long_is_refused_once() {
    let rig = Rig::start(masters(2)).await;
    let error = rig.fail(order("x").deliver_after(secs(4 * 86_400))).await;
    assert_eq!((error.kind(), error.outcome()), (ErrorKind::Illegal, Outcome::NotStored));
    assert_eq!(rig.sends().len(), 1);
}

#[tokio::test(start_paused = true)]
async fn a_timer_can_be_recalled_until_it_is_due() {
    let rig = Rig::start(masters(2).recall(true)).await;
    let receipts = rig.send_all(orders(3).map(|message| message.deliver_after(secs(60)))).await;
    let handle = |index: usize| receipts[index].recall_handle().unwrap();
    for index in [0, 1] {
        let kept_as_text = handle(index).to_string().parse().unwrap();
        assert_eq!(&rig.producer.recall(TOPIC, &kept_as_text).await.unwrap(), receipts[index].id());
    }
    sleep(secs(61)).await;
    assert_eq!(rig.bodies(), ["2"]);
    let late = rig.producer.recall(TOPIC, &handle(2)).await.unwrap_err();
    assert_eq!(late.code(), Some(ResponseCode::ILLEGAL_OPERATION));
    assert_eq!(rig.send(order("plain")).await.recall_handle(), None);
}
