//! The one memory budget.

use rktmq_consumer::{Bytes, Order, Received, StoredMessage};
use rktmq_testkit::protocol::Compression;
use rktmq_testkit::{Message, RequestCode};
use tokio::time::sleep;

use crate::rig::*;

const MIB: usize = 1 << 20;

async fn charged(member: &Member) -> usize {
    member.status().await.iter().map(|status| status.buffered_bytes).sum()
}

fn body_bytes(messages: &[Received]) -> usize {
    messages.iter().map(|message| message.body.len()).sum()
}

#[tokio::test(start_paused = true)]
async fn many_queues_of_large_messages_stay_within_the_budget() {
    // A backlog, and then a burst that answers the long polls of all queues at once.
    for is_burst in [false, true] {
        let rig = Rig::start(masters(1, 256)).await;
        let member = rig.member("a").await;
        if is_burst {
            sleep(secs(1)).await;
        }
        let body = Bytes::from(vec![1; MIB]);
        for queue in &rig.queues {
            let _ = queue.put_stored(StoredMessage::new(TOPIC, body.clone()));
        }
        let held = member.take().await;
        assert!((24 * MIB..=32 * MIB).contains(&body_bytes(&held)), "{} messages", held.len());
        assert!((body_bytes(&held)..=32 * MIB).contains(&charged(&member).await));

        let first = held.len();
        ack_all(held);
        for _ in first..256 {
            member.next().await.ack();
        }
        rig.group.caught_up(TOPIC).await;
    }
}

#[tokio::test(start_paused = true)]
async fn decompressed_bytes_count() {
    let rig = Rig::start(masters(1, 8)).await;
    let mut message =
        StoredMessage::new(TOPIC, Compression::Lz4.compress(&vec![0; MIB / 4]).unwrap());
    message.sys_flag = Compression::Lz4.sys_flag();
    for queue in rig.queues.iter().cycle().take(160) {
        queue.put_stored(message.clone());
    }
    let member = rig.member_with("a", |consumer| consumer.max_bytes(4 * MIB)).await;
    let mut count = 0;
    while count < 160 {
        let held = member.take().await;
        assert!((1..=4 * MIB).contains(&body_bytes(&held)), "{} messages", held.len());
        count += held.len();
        ack_all(held);
    }
}

#[tokio::test(start_paused = true)]
async fn messages_larger_than_the_budget_pass_one_at_a_time() {
    let rig = Rig::start(masters(1, 2)).await;
    for _ in 0..4 {
        rig.cluster.put(Message::new(TOPIC, vec![1; 300_000]));
    }
    let member = rig.member_with("a", |consumer| consumer.max_bytes(1000)).await;
    for _ in 0..4 {
        let held = member.take().await;
        assert_eq!(held.len(), 1);
        ack_all(held);
    }
}

#[tokio::test(start_paused = true)]
async fn a_stuck_queue_leaves_room_for_the_others() {
    let rig = Rig::start(masters(1, 4)).await;
    for _ in 0..300 {
        rig.queues[0].put(Message::new(TOPIC, vec![1; 10_000]));
    }
    let member = rig.member_with("a", |consumer| consumer.order(Order::Queue).max_bytes(MIB)).await;
    let _stuck = member.take().await;
    assert!(charged(&member).await > MIB / 4);
    for number in 0..2000 {
        rig.queues[1].put(numbered(number));
    }
    assert_eq!(member.drain().await, range(0..2000));
}

#[tokio::test(start_paused = true)]
async fn a_full_buffer_only_looks_for_a_reset_and_goes_on_when_room_frees() {
    let rig = Rig::single().await;
    rig.put(0..2000);
    let member = rig.member_with("a", |consumer| consumer.max_bytes(100_000)).await;
    let pulls = || {
        let all = rig.cluster.broker(0).requests_of(RequestCode::PULL_MESSAGE);
        all.iter().filter(|pull| pull.fields.get("topic") == Some(TOPIC)).count()
    };
    sleep(secs(16)).await;
    let before = pulls();
    sleep(secs(3600)).await;
    assert_eq!(pulls(), before + 3600 / 15);
    assert_eq!(member.drain().await, range(0..2000));
}

#[tokio::test(start_paused = true)]
async fn a_hung_key_holds_up_only_its_own_messages() {
    let rig = Rig::single().await;
    let count = 20_000;
    for number in 0..count {
        let message = numbered(number).order_key((number % 40).to_string());
        rig.queues[0].put(message.property("padding", "x".repeat(1000)));
    }
    let member = rig.member_with("a", |it| it.order(Order::Key).max_bytes(4 * MIB)).await;
    let hung = member.next().await;
    let others = member.drain().await;
    assert_eq!(others.len(), 19_500);
    assert!(charged(&member).await < MIB);

    hung.ack();
    assert_eq!(member.drain().await, Vec::from_iter((40..count).step_by(40)));
    assert_eq!((rig.offset(), charged(&member).await), (Some(count.into()), 0));
}

#[tokio::test(start_paused = true)]
async fn a_queue_that_is_full_behind_one_message_is_reported() {
    let rig = Rig::single().await;
    rig.put(0..3000);
    let member = rig.member_with("a", |it| it.order(Order::Queue).max_bytes(100_000)).await;
    let reports = || {
        let events = member.events.all();
        Vec::from_iter(events.iter().map(ToString::to_string).filter(|it| it.contains("is full")))
    };
    // A slow consumer's queue is full too, but it moves.
    for _ in 0..20 {
        sleep(secs(3)).await;
        member.next().await.ack();
    }
    assert_eq!(reports(), [""; 0]);
    let _hung = member.next().await;
    sleep(secs(100)).await;
    assert!(matches!(&reports()[..], [report] if report.contains("offset 20")), "{:?}", reports());
}
