//! What an operator sees of a group that pops, and can do to it.

use rktmq_consumer::{ErrorKind, FindingKind, Start};
use rktmq_testkit::Fault;
use tokio::time::sleep;

use super::*;

const RETRIES: &str = "%RETRY%shipping_orders";

async fn findings(member: &Member) -> Vec<FindingKind> {
    let all = member.client.group(GROUP).diagnose(None).await.unwrap();
    all.iter().map(|finding| finding.kind).collect()
}

#[tokio::test(start_paused = true)]
async fn lag_counts_due_retries_and_names_every_member() {
    let rig = rig(1, 2).await;
    let (member, _other) = (popper(&rig, "a").await, popper(&rig, "b").await);
    rig.put(0..3);
    drop(member.take().await);
    sleep(secs(15)).await;
    rig.put(3..8);

    let lag = member.client.group(GROUP).lag(None).await.unwrap().complete().unwrap();
    let of = |topic: &str| lag.iter().filter(|it| it.topic == topic).map(|it| it.lag).sum::<i64>();
    assert_eq!((of(TOPIC), of(RETRIES)), (5, 3));
    assert!(
        lag.iter().all(|it| it.is_popped && it.owners.as_ref().unwrap() == &["a", "b"]),
        "{lag:#?}"
    );
    let groups = member.client.groups().await.unwrap().complete().unwrap();
    assert_eq!((groups[0].lag, &groups[0].topics), (8, &vec![TOPIC.to_owned()]));
    assert_eq!(findings(&member).await, [FindingKind::StuckOffset]);

    assert_eq!(member.drain().await.len(), 8);
    assert_eq!(findings(&member).await, [FindingKind::Healthy]);
}

#[tokio::test(start_paused = true)]
async fn a_reset_moves_running_members_once() {
    let rig = rig(2, 2).await;
    let member = popper(&rig, "a").await;
    rig.put(0..20);
    assert_eq!(member.drain().await.len(), 20);
    let group = member.client.group(GROUP);
    let plan = group.plan_reset(None, Start::Earliest).await.unwrap();
    for broker in rig.cluster.brokers() {
        broker.fail_requests(RequestCode::INVOKE_BROKER_TO_RESET_OFFSET, [Fault::delay(secs(2))]);
    }
    let (moves, again) = tokio::join!(group.reset(&plan), member.drain_for(secs(10)));
    assert_eq!((moves.complete().unwrap().len(), sorted(again)), (4, range(0..20)));
}

#[tokio::test(start_paused = true)]
async fn doctor_names_a_stuck_message_and_a_skip_makes_it_a_dead_letter() {
    let rig = rig(1, 1).await;
    let (_idle, member) = (popper(&rig, "a").await, popper(&rig, "b").await);
    rig.put(0..2);
    let stuck = member.next().await;
    let done = member.next().await;
    let (group, done_id) = (member.client.group(GROUP), done.id().to_owned());
    done.ack();
    sleep(secs(70)).await;
    let found = group.diagnose(None).await.unwrap();
    assert_eq!(found[0].kind, FindingKind::StuckMessage);
    assert!(found[0].detail.contains("member b") && found[0].detail.contains(stuck.id()));

    assert_eq!(group.plan_skip(&done_id).await.unwrap_err().kind(), ErrorKind::Invalid);
    group.skip(&group.plan_skip(stuck.id()).await.unwrap()).await.unwrap();
    assert_eq!(rig.group.dead_letters()[0].id(), stuck.id());
    assert!(member.drain_for(secs(100)).await.is_empty());
}

#[tokio::test(start_paused = true)]
async fn a_group_goes_from_pull_to_pop_and_back_with_its_waiting_retries() {
    let rig = rig(1, 1).await;
    let puller = rig.member("a").await;
    rig.put(0..2);
    puller.next().await.retry();
    assert_eq!(puller.next_number().await, 1);
    puller.close().await.unwrap();

    rig.put(2..4);
    let member = popper(&rig, "b").await;
    assert_eq!(member.next_number().await, 2);
    member.next().await.retry_after(secs(60));
    assert_eq!(member.drain_for(secs(15)).await, [0]);
    let group = member.client.group(GROUP);
    assert_eq!(group.redrive_pop_retries().await.unwrap_err().kind(), ErrorKind::Busy);
    member.close().await.unwrap();

    rig.put(4..5);
    let puller = rig.member("c").await;
    assert_eq!(puller.drain_for(secs(60)).await, [4]);
    assert_eq!(findings(&puller).await, [FindingKind::StrandedRetries]);
    for count in [1, 0] {
        let moved = group.redrive_pop_retries().await.unwrap().complete().unwrap();
        assert_eq!((&*moved[0].0, moved[0].2), (RETRIES, count));
    }
    let back = puller.next().await;
    assert_eq!((number(&back), &*back.topic), (3, TOPIC));
    back.ack();
    assert!(puller.drain_for(secs(60)).await.is_empty());
    assert_eq!(findings(&puller).await, [FindingKind::Healthy]);
}

#[tokio::test(start_paused = true)]
async fn a_groups_retry_topics_go_with_it() {
    let rig = rig(1, 1).await;
    let member = popper(&rig, "a").await;
    rig.put(0..1);
    member.next().await.retry();
    member.close().await.unwrap();
    sleep(secs(15)).await;
    assert_eq!(rig.cluster.messages(RETRIES).len(), 1);
    member.client.group(GROUP).delete(None).await.unwrap();
    assert!(member.client.topics().await.unwrap().iter().all(|topic| !topic.contains(GROUP)));
}

#[tokio::test(start_paused = true)]
async fn the_retry_topic_of_a_group_with_a_like_name_is_left_alone() {
    for version in VERSIONS {
        let rig = Rig::start(masters(1, 1).topic(RETRIES, 1).version(version)).await;
        let member = rig.member("a").await;
        let group = member.client.group(GROUP);
        let lag = group.lag(None).await.unwrap().complete().unwrap();
        assert!(!lag.is_empty() && lag.iter().all(|queue| queue.topic != RETRIES));
        member.close().await.unwrap();
        group.delete(None).await.unwrap();
        assert!(member.client.topics().await.unwrap().contains(&RETRIES.into()));
    }
}

#[tokio::test(start_paused = true)]
async fn a_retry_topic_that_is_also_another_groups_outlasts_a_delete() {
    let rig = rig(1, 1).await;
    rig.cluster.group("shipping_orders").create();
    let member = popper(&rig, "a").await;
    rig.put(0..1);
    member.next().await.retry();
    member.close().await.unwrap();
    sleep(secs(15)).await;
    member.client.group(GROUP).delete(None).await.unwrap();
    assert_eq!(rig.cluster.messages(RETRIES).len(), 1);
}

#[tokio::test(start_paused = true)]
async fn retries_that_an_ordered_pop_never_reads_are_reported_and_handed_over() {
    let rig = rig(1, 1).await;
    let member = popper(&rig, "a").await;
    rig.put(0..1);
    member.next().await.retry();
    member.close().await.unwrap();

    let ordered = rig.member_with("b", |it| it.pop().order(rktmq_consumer::Order::Key)).await;
    assert!(ordered.drain_for(secs(20)).await.is_empty());
    assert_eq!(findings(&ordered).await, [FindingKind::StrandedRetries]);
    ordered.client.group(GROUP).redrive_pop_retries().await.unwrap().complete().unwrap();
    assert_eq!(ordered.drain_for(secs(10)).await, [0]);
}

#[tokio::test(start_paused = true)]
async fn a_slow_group_is_not_called_stuck() {
    let rig = rig(2, 1).await;
    let member = popper(&rig, "a").await;
    rig.put(0..100);
    let consumer = member.consumer.clone();
    let handler = async |_| {
        sleep(secs(5)).await;
        Ok(())
    };
    tokio::spawn(async move { consumer.run(1, handler).await });
    sleep(ms(71_000)).await;
    assert_eq!(findings(&member).await, [FindingKind::Healthy]);
}
