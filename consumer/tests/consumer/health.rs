//! What the health check and `doctor` say in an outage, and that they are quiet otherwise.

use rktmq_consumer::{ErrorKind, Finding, FindingKind, Order, Severity};
use rktmq_testkit::{Fault, RequestCode, ResponseCode};
use tokio::time::sleep;

use crate::rig::*;

async fn trouble(member: &Member) -> String {
    member.check_health().await.unwrap_err().to_string()
}

async fn alarms(rig: &Rig) -> Vec<Finding> {
    let client = rig.client("doctor").connect().await.unwrap();
    let mut findings = client.group(GROUP).diagnose(None).await.unwrap();
    findings.retain(|finding| finding.severity != Severity::Ok);
    findings
}

#[tokio::test(start_paused = true)]
async fn a_dead_master_is_named_for_as_long_as_it_is_dead_and_the_other_goes_on() {
    for order in [Order::None, Order::Key] {
        let rig = Rig::start(masters(2, 1)).await;
        let member = rig.member_with("a", |it| it.order(order)).await;
        sleep(secs(5)).await;
        member.check_health().await.unwrap();
        rig.cluster.broker(1).stop();
        for wait in [5, 25, 30, 3600] {
            sleep(secs(wait)).await;
            let trouble = trouble(&member).await;
            assert!(trouble.contains("broker-b"), "{trouble}");
            let alarms = alarms(&rig).await;
            let names_it = |it: &Finding| {
                it.kind == FindingKind::BrokerMissing && it.detail.contains("broker-b")
            };
            assert!(alarms.iter().any(names_it), "after {wait} s: {alarms:?}");
            rig.queues[0].put(numbered(1));
            assert_eq!(member.drain().await, [1]);
        }
        rig.cluster.broker(1).restart().unwrap();
        sleep(secs(35)).await;
        member.check_health().await.unwrap();
        assert_eq!(alarms(&rig).await, []);
    }
}

#[tokio::test(start_paused = true)]
async fn a_broker_that_was_made_read_only_may_leave() {
    let rig = Rig::start(masters(2, 1)).await;
    let member = rig.member("a").await;
    let read_only =
        rktmq_consumer::NewTopic::new(TOPIC).permission(rktmq_consumer::Permission::ReadOnly);
    member.client.create_topic(read_only).await.unwrap();
    sleep(secs(35)).await;
    rig.cluster.broker(1).stop();
    sleep(secs(120)).await;
    assert_eq!(member.queues().await.len(), 1);
    member.check_health().await.unwrap();
    assert_eq!(alarms(&rig).await, []);
}

#[tokio::test(start_paused = true)]
async fn refused_requests_fail_the_check_until_they_work_again() {
    let codes = [
        RequestCode::PULL_MESSAGE,
        RequestCode::LOCK_BATCH_MQ,
        RequestCode::UPDATE_CONSUMER_OFFSET,
        RequestCode::GET_CONSUMER_LIST_BY_GROUP,
    ];
    for code in codes {
        let rig = Rig::single().await;
        let member = rig.member_with("a", |it| it.order(Order::Key)).await;
        rig.put(0..1);
        let held = member.next().await;
        let denial = Fault::error(ResponseCode::NO_PERMISSION, "");
        let broker = rig.cluster.broker(0);
        broker.script(move |request| (request.request_code() == code).then(|| denial.clone()));
        held.ack();
        rig.put(1..2);
        sleep(secs(25)).await;
        assert!(member.check_health().await.is_err(), "{code}");
        broker.script(|_| None);
        sleep(secs(25)).await;
        assert!(member.check_health().await.is_ok(), "{code}: {}", trouble(&member).await);
    }
}

#[tokio::test(start_paused = true)]
async fn a_planned_hand_over_and_a_pause_are_no_trouble_but_a_held_lock_is() {
    let rig = Rig::start(masters(1, 2)).await;
    let old = rig.member_with("b", |it| it.order(Order::Key)).await;
    rig.put(0..1);
    let held = old.next().await;
    let new = rig.member_with("a", |it| it.order(Order::Key)).await;
    sleep(secs(12)).await;
    new.check_health().await.unwrap();
    sleep(secs(5)).await;
    assert!(trouble(&new).await.contains("orders/broker-a/0: another member holds its lock"));
    old.check_health().await.unwrap();

    held.ack();
    old.pause();
    sleep(secs(60)).await;
    new.check_health().await.unwrap();
    old.check_health().await.unwrap();
    old.close().await.unwrap();
    assert_eq!(old.check_health().await.unwrap_err().kind(), ErrorKind::Closed);
}

#[tokio::test(start_paused = true)]
async fn the_oldest_message_ages_through_its_retries_and_doctor_gives_its_id() {
    let rig = Rig::single().await;
    let member = rig.member_with("a", |it| it.order(Order::Key)).await;
    let stuck = rig.queues[0].put(numbered(0).order_key("stuck"));
    member.next().await.retry_after(secs(20));
    member.next().await.retry_after(secs(600));
    sleep(secs(30)).await;

    let status = member.status().await.into_iter().find(|it| it.queue.topic == TOPIC).unwrap();
    assert_eq!(status.oldest_unsettled, None);
    assert_eq!(serde_json::to_value(&status).unwrap()["oldest_unfinished"]["secs"], 50);
    let alarms = serde_json::to_value(alarms(&rig).await).unwrap();
    assert_eq!(alarms[0]["kind"], "stuck_offset");
    assert!(alarms[0]["detail"].as_str().unwrap().contains(stuck.id()), "{alarms}");
}
