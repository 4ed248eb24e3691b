//! Messages that cannot be delivered do not take the memory that others need.

use std::time::Duration;

use rktmq_producer::{Message, Queue};
use rktmq_testkit::Fault;
use tokio::task::JoinSet;
use tokio::time::sleep;

use crate::rig::*;

/// `broker-a` alone has the topic "stuck", and both have [`TOPIC`] and "other".
async fn rig(max_messages: usize) -> Rig {
    let cluster = masters(2).slaves().topic("other", 4);
    let rig = Rig::with(cluster, |p| p.compression(None).max_messages(max_messages)).await;
    rig.cluster.broker(0).create_topic("stuck", 4);
    rig.send(order("x").order_key(0)).await;
    rig
}

/// Offers each of `floods` a hundred times a second from a task of its own, and sends `healthy`
/// five times a second until the first of the flood has timed out. Returns the longest that one of those took.
async fn longest_wait(rig: &Rig, floods: Vec<Message>, healthy: Message) -> Duration {
    let mut tasks = JoinSet::new();
    for message in floods {
        let producer = rig.producer.clone();
        tasks.spawn(async move {
            loop {
                if producer.enqueue(message.clone()).await.is_err() {
                    producer.resume_all();
                }
                sleep(ms(10)).await;
            }
        });
    }
    // The producer first has to notice which broker is bad.
    sleep(secs(2)).await;
    let (mut longest, mut fullest) = (Duration::ZERO, 0);
    for _ in 0..50 {
        fullest = fullest.max(rig.producer.buffered_bytes());
        longest = longest.max(timed(rig.send(healthy.clone())).await.1);
        sleep(ms(200)).await;
    }
    assert!((16 << 20..=32 << 20).contains(&fullest), "the flood took {fullest} bytes");
    longest
}

#[tokio::test(start_paused = true)]
async fn one_stuck_topic_or_queue_delays_no_send_to_another() {
    // Memory runs out by bytes, and by count.
    for (bytes, max_messages) in [(100_000, 65_536), (10, 400)] {
        for cause in ["no master", "frozen, ordered", "frozen, chosen", "busy"] {
            for healthy in [
                Message::new("other", "x").order_key(4),
                order("same topic").order_key(4),
                Message::new("other", noise(300_000)).queue(Queue::new("broker-b", 0)),
            ] {
                let (rig, body) = (rig(max_messages).await, noise(bytes));
                let broker = rig.cluster.broker(0);
                match cause {
                    "no master" => broker.stop(),
                    "busy" => broker.script_sends(|_| Some(Fault::busy())),
                    _ => broker.freeze(),
                }
                let flood = match cause {
                    "frozen, ordered" => Message::new(TOPIC, body).order_key(0),
                    "frozen, chosen" => Message::new(TOPIC, body).queue(first_queue()),
                    _ => Message::new("stuck", body),
                };
                let case = format!("{cause}, {bytes} bytes, {} bytes", healthy.body().len());
                let wait = longest_wait(&rig, vec![flood], healthy).await;
                assert!(wait < ms(50), "{case}: {wait:?}");
            }
        }
    }
}

#[tokio::test(start_paused = true)]
async fn all_the_queues_of_a_frozen_broker_leave_room_for_the_healthy_ones() {
    for healthy in [order("x").order_key(5), order("unordered")] {
        let rig = rig(65_536).await;
        rig.cluster.broker(0).freeze();
        // Eight keys on the four queues of broker-a.
        let keys = [0, 1, 2, 3, 8, 9, 10, 11];
        let floods = keys.map(|key| Message::new(TOPIC, noise(100_000)).order_key(key));
        let wait = longest_wait(&rig, floods.into(), healthy).await;
        assert!(wait < ms(50), "{wait:?}");
    }
}

#[tokio::test(start_paused = true)]
async fn many_keys_in_one_stuck_queue_count_as_one_destination() {
    let rig = rig(65_536).await;
    rig.cluster.broker(0).freeze();
    let floods = (0..30).map(|key| Message::new(TOPIC, noise(100_000)).order_key(8 * key));
    let healthy = Message::new(TOPIC, noise(2 << 20)).order_key(4);
    let wait = longest_wait(&rig, floods.collect(), healthy).await;
    assert!(wait < ms(50), "{wait:?}");
}

#[tokio::test(start_paused = true)]
async fn a_topic_whose_route_never_comes_delays_no_other() {
    let rig = rig(65_536).await;
    // The first answer of a master with replicas waits for a lookup, and `broker-b` has given none.
    rig.send(order("x").order_key(4)).await;
    rig.cluster.name_servers()[0].freeze();
    let wait = longest_wait(&rig, vec![Message::new("unknown", noise(200_000))], order("x")).await;
    assert!(wait < ms(50), "{wait:?}");
}

#[tokio::test(start_paused = true)]
async fn a_message_that_needs_most_of_the_memory_is_not_starved_by_small_ones() {
    let rig = Rig::with(masters(1).topic("other", 1), |p| p.compression(None).max_bytes(100_000));
    let rig = rig.await;
    rig.cluster.broker(0).script_sends(|_| Some(Fault::delay(ms(50))));
    let mut tasks = JoinSet::new();
    for offset in 0..10 {
        let producer = rig.producer.clone();
        tasks.spawn(async move {
            sleep(ms(5 * offset)).await;
            while producer.send(Message::new("other", noise(5000))).await.is_ok() {}
        });
    }
    sleep(secs(1)).await;
    for bytes in [70_000, 95_000] {
        let send = rig.send(Message::new(TOPIC, noise(bytes)));
        assert!(tokio::time::timeout(secs(5), send).await.is_ok(), "{bytes} bytes");
    }
}
