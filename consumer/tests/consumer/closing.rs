//! Closing, dropping, and what is left afterwards.

use rktmq_consumer::{ErrorKind, Order};
use tokio::time::{Instant, sleep};

use crate::rig::*;

#[tokio::test(start_paused = true)]
async fn a_close_waits_for_handlers_and_then_commits_unlocks_and_leaves() {
    let rig = Rig::start(masters(1, 20)).await;
    rig.put(0..40);
    let member = rig.member_with("a", |consumer| consumer.order(Order::Queue)).await;
    for message in member.take().await {
        tokio::spawn(async move {
            sleep(secs(5)).await;
            message.ack();
        });
    }
    let (closed, late) = tokio::join!(member.close(), member.recv());
    assert!(closed.is_ok() && late.is_none());
    assert!(rig.group.members().is_empty() && rig.group.lock_holder(rig.queue(0)).is_none());
    assert_eq!(sorted(rig.member("b").await.drain().await), range(20..40));
    assert_eq!(member.commit().await.unwrap_err().kind(), ErrorKind::Closed);
    member.close().await.unwrap();
}

#[tokio::test(start_paused = true)]
async fn a_message_that_fails_during_each_close_never_multiplies() {
    let rig = Rig::single().await;
    rig.put(0..1);
    for attempt in 1..=5 {
        let member = rig.member("a").await;
        let message = member.next().await;
        assert_eq!(message.attempt(), attempt);
        let fail = async {
            sleep(secs(1)).await;
            message.retry_after(secs(1));
        };
        tokio::join!(member.close(), fail).0.unwrap();
        assert_eq!(rig.group.retries().len(), attempt as usize);
    }
}

#[tokio::test(start_paused = true)]
async fn a_close_from_a_handler_ends_at_its_limit() {
    let rig = Rig::single().await;
    rig.put(0..2);
    let (member, started) = (rig.member("a").await, Instant::now());
    let handler = async |_| {
        assert_eq!(member.close_within(secs(3)).await.unwrap_err().kind(), ErrorKind::Timeout);
        Ok(())
    };
    member.run(1, handler).await;
    assert_eq!((started.elapsed().as_secs(), rig.offset()), (3, Some(0)));
}

#[tokio::test(start_paused = true)]
async fn a_close_has_a_deadline_when_brokers_do_not_answer() {
    let rig = Rig::single().await;
    rig.put(0..1);
    let member = rig.member("a").await;
    let message = member.next().await;
    rig.cluster.broker(0).freeze();
    message.ack();
    let started = Instant::now();
    assert!(member.close_within(secs(1)).await.is_err());
    assert!(started.elapsed() <= secs(15));
}

#[tokio::test(start_paused = true)]
async fn a_close_by_key_does_not_wait_long_for_a_receiver_that_has_gone() {
    let rig = Rig::single().await;
    rig.put(0..3);
    let order = Order::by_key(|message| Some(number(message) / 2));
    let member = rig.member_with("a", |consumer| consumer.order(order)).await;
    ack_all(member.take().await);
    let started = Instant::now();
    assert!(member.close().await.is_err());
    assert_eq!((started.elapsed().as_secs(), rig.offset()), (2, Some(1)));
}

#[tokio::test(start_paused = true)]
async fn dropping_the_last_clone_closes_and_leaves_no_task() {
    let rig = Rig::single().await;
    let tasks = || tokio::runtime::Handle::current().metrics().num_alive_tasks();
    sleep(secs(1)).await;
    let before = tasks();
    rig.put(0..1);
    let member = rig.member_with("a", |consumer| consumer.trace_to(TOPIC)).await;
    let message = member.next().await;
    drop(member);
    sleep(secs(1)).await;
    message.ack();
    sleep(secs(30)).await;
    assert!(rig.offset() >= Some(1) && rig.group.members().is_empty());
    assert_eq!((tasks(), rig.cluster.broker(0).connections()), (before, 0));
}

#[tokio::test(start_paused = true)]
async fn closing_the_client_ends_the_consumer() {
    let rig = Rig::single().await;
    let member = rig.member("a").await;
    member.client.close().await;
    assert!(member.recv().await.is_none());
    assert_eq!(member.close().await.unwrap_err().kind(), ErrorKind::Closed);
}

#[tokio::test(start_paused = true)]
async fn a_close_after_a_pause_says_that_finished_messages_will_come_again() {
    let rig = Rig::single().await;
    rig.put(0..3);
    let order = Order::by_key(|message| Some(number(message) / 2));
    let member = rig.member_with("a", |consumer| consumer.order(order)).await;
    let held = member.take().await;
    member.pause();
    ack_all(held);
    assert!(member.close().await.is_err());
    assert_eq!(rig.offset(), Some(1));
}
