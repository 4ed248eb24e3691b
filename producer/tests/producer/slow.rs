//! A cluster that is slow but healthy slows the caller down. It causes no failure and no duplicate.

use std::time::Duration;

use futures_util::future::join_all;
use rktmq_producer::{DelayLevel, Message, Outcome, ProducerBuilder};
use rktmq_testkit::{Builder, Fault, SlowLink};
use tokio::time::sleep;

use crate::rig::*;

const ROUND_TRIP: Duration = ms(40);
/// A connection's buffer: small, and as large as Linux lets it grow.
const BUFFERS: [usize; 2] = [64 << 10, 4 << 20];

/// Noise does not compress, and trying would only make the tests slow.
fn plain(producer: ProducerBuilder) -> ProducerBuilder {
    producer.compression(None)
}

async fn linked(
    cluster: Builder,
    (bandwidth, round_trip, buffer): (usize, Duration, usize),
    producer: impl FnOnce(ProducerBuilder) -> ProducerBuilder,
) -> (Rig, SlowLink) {
    let cluster = cluster.start().await.unwrap();
    let link = SlowLink::new(cluster.transport(), bandwidth as u64, round_trip).buffer(buffer);
    let client = client_of(&cluster).transport(link.clone());
    (Rig::on(cluster, client, producer).await, link)
}

fn answer_after(rig: &Rig, wait: Duration) {
    let brokers = rig.cluster.brokers().into_iter().map(|broker| (*broker).clone());
    for server in brokers.chain(rig.cluster.proxy()) {
        server.script_sends(move |_| Some(Fault::delay(wait)));
    }
}

/// Pipelines the messages, and returns the time taken. Each must be stored exactly once.
async fn stream(rig: &Rig, messages: impl IntoIterator<Item = Message>, case: &str) -> Duration {
    let (before, mut count) = (rig.flags().len(), 0);
    let (report, wait) = timed(async {
        for message in messages {
            count += 1;
            if let Err(error) = rig.producer.enqueue(message).await {
                panic!("{case}: {error}; {:?}", rig.producer.flush().await);
            }
        }
        rig.producer.flush().await
    })
    .await;
    // A request that was given up may still be on its way.
    sleep(secs(100)).await;
    let copies = rig.flags().len() - before;
    let report = report.map_err(|report| report.to_string());
    assert_eq!((report, copies), (Ok(()), count), "{case}");
    wait
}

#[tokio::test(start_paused = true)]
async fn brokers_that_share_a_slow_link_get_each_message_once_at_the_links_speed() {
    for (bandwidth, count, clusters) in
        [(1_000_000, 800, [2, 3]), (100_000, 150, [1, 4]), (300_000, 300, [2, 4])]
    {
        for brokers in clusters {
            for buffer in BUFFERS {
                let link = (bandwidth, ROUND_TRIP, buffer);
                let (rig, _) = linked(masters(brokers), link, plain).await;
                let case = format!("{brokers} brokers over {link:?}");
                let wait = stream(&rig, numbered(count, 10_000), &case).await;
                let ideal = (count * 10_000) as f64 / bandwidth as f64;
                assert!(wait.as_secs_f64() < 1.1 * ideal + 1.0, "{case}: {wait:?}");
            }
        }
    }
}

#[tokio::test(start_paused = true)]
async fn a_large_message_is_uploaded_once_however_long_that_takes() {
    for bandwidth in [1_000_000, 100_000] {
        for buffer in BUFFERS {
            for (brokers, count) in [(2, 1), (1, 1), (3, 3)] {
                // A server closes a connection on which no whole frame has arrived for 120 s.
                if count * Message::MAX_BODY_BYTES / bandwidth > 100 {
                    continue;
                }
                let link = (bandwidth, ROUND_TRIP, buffer);
                let (rig, _) = linked(masters(brokers), link, plain).await;
                let case = format!("{count} to {brokers} brokers over {link:?}");
                stream(&rig, numbered(count, Message::MAX_BODY_BYTES), &case).await;
            }
        }
    }
}

#[tokio::test(start_paused = true)]
async fn large_messages_to_several_brokers_share_a_slow_link_and_are_uploaded_once() {
    for brokers in [2, 3, 4] {
        let (rig, _) = linked(masters(brokers), (100_000, ROUND_TRIP, 4 << 20), plain).await;
        stream(&rig, numbered(brokers, 1 << 20), &format!("{brokers} brokers")).await;
    }
}

#[tokio::test(start_paused = true)]
async fn every_kind_of_stream_survives_a_slow_link() {
    for kind in ["one key", "many keys", "one queue", "unbatched", "mixed sizes", "topics", "proxy"]
    {
        for buffer in BUFFERS {
            let cluster = masters(2).topic("other", 4);
            let cluster = if kind == "proxy" { cluster.proxy() } else { cluster };
            let settings = |producer| plain(producer).batching(kind != "unbatched");
            let (rig, _) = linked(cluster, (200_000, ROUND_TRIP, buffer), settings).await;
            if kind == "topics" {
                rig.enqueue(vec![Message::new("other", noise(10_000)); 300]).await;
            }
            let messages = numbered(400, 10_000).zip(0..).map(|(message, number)| match kind {
                "one key" => message.order_key("k"),
                "many keys" => message.order_key(number % 50),
                "one queue" => message.queue(first_queue()),
                "mixed sizes" if number % 100 == 7 => Message::new(TOPIC, noise(1 << 20)),
                "mixed sizes" => order("small"),
                _ => message,
            });
            stream(&rig, messages, &format!("{kind}, buffers of {buffer}")).await;
        }
    }
}

#[tokio::test(start_paused = true)]
async fn many_awaiting_callers_survive_a_slow_link() {
    for buffer in BUFFERS {
        let (rig, _) = linked(masters(2), (200_000, ROUND_TRIP, buffer), plain).await;
        let results = join_all(numbered(64, 100_000).map(|m| rig.producer.send(m))).await;
        sleep(secs(100)).await;
        let failures = results.iter().filter(|result| result.is_err()).count();
        assert_eq!((failures, rig.flags().len()), (0, 64), "buffers of {buffer}");
    }
}

#[tokio::test(start_paused = true)]
async fn a_link_that_slows_down_in_mid_stream_fails_nothing() {
    for buffer in BUFFERS {
        let (rig, link) = linked(masters(2), (10_000_000, ROUND_TRIP, buffer), plain).await;
        let slow_down = async {
            sleep(secs(1)).await;
            link.set_bandwidth(300_000);
        };
        let case = format!("buffers of {buffer}");
        tokio::join!(stream(&rig, numbered(1400, 10_000), &case), slow_down);
    }
}

#[tokio::test(start_paused = true)]
async fn a_fast_link_with_a_long_round_trip_is_kept_full() {
    let (rig, _) = linked(masters(2), (10_000_000, ms(200), 4 << 20), plain).await;
    let wait = stream(&rig, numbered(5000, 10_000), "50 MB").await;
    assert!(wait < secs(7), "{wait:?}");
}

#[tokio::test(start_paused = true)]
async fn a_backlog_that_outlasts_the_timeout_does_not_expire() {
    let (rig, _) = linked(masters(1), (1_000_000, ROUND_TRIP, 64 << 10), plain).await;
    stream(&rig, numbered(3000, 10_000).map(|m| m.order_key("k")), "slow link").await;
    assert!(rig.flags().into_iter().eq(0..3000));

    for (kind, count, answer) in [
        ("batched", 20_000, ms(600)),
        ("batched", 5000, secs(5)),
        ("unbatched", 300, ms(100)),
        ("delayed", 100, ms(600)),
        ("FIFO keys", 200, ms(600)),
    ] {
        let cluster = if kind == "FIFO keys" { masters(2).proxy() } else { masters(2) };
        let rig = Rig::with(cluster, |producer| producer.batching(kind != "unbatched")).await;
        if kind == "FIFO keys" {
            rig.cluster.create_typed_topic(TOPIC, 1, "FIFO");
        }
        answer_after(&rig, answer);
        let messages = numbered(count, 10).zip(0..).map(|(message, number)| match kind {
            "delayed" => message.order_key("k").delay_level(DelayLevel::SECONDS_1),
            "FIFO keys" => message.order_key(number),
            _ => message.order_key("k"),
        });
        stream(&rig, messages, kind).await;
        assert!(kind == "FIFO keys" || rig.flags().into_iter().eq(0..count), "{kind}");
    }
}

#[tokio::test(start_paused = true)]
async fn an_unordered_backlog_on_slow_brokers_does_not_expire() {
    for batching in [true, false] {
        let rig = Rig::with(masters(2), |producer| plain(producer).batching(batching)).await;
        answer_after(&rig, secs(2));
        let (count, bytes) = if batching { (3000, 10_000) } else { (15_000, 10) };
        stream(&rig, numbered(count, bytes), &format!("batching {batching}")).await;
    }
}

#[tokio::test(start_paused = true)]
async fn close_waits_for_a_backlog_that_is_draining() {
    let rig = Rig::with(masters(1), |producer| producer.batching(false)).await;
    answer_after(&rig, ms(500));
    rig.enqueue(numbered(100, 10).map(|message| message.order_key("k"))).await;
    rig.producer.close().await.unwrap();
    assert!(rig.flags().into_iter().eq(0..100));
}

#[tokio::test(start_paused = true)]
async fn a_backlog_fails_within_the_timeout_once_it_stops_draining() {
    for is_ordered in [true, false] {
        let (rig, _) = linked(masters(2), (1_000_000, ROUND_TRIP, 64 << 10), plain).await;
        let messages = numbered(2000, 10_000).zip(0..);
        rig.enqueue(messages.map(|(m, n)| if is_ordered { m.order_key(n % 16) } else { m })).await;
        sleep(secs(5)).await;
        rig.cluster.brokers().iter().for_each(|broker| broker.freeze());
        let (report, wait) = timed(rig.producer.flush()).await;
        // What is on its way may be given the time that a slower link would need for it.
        assert!(report.is_err() && wait < secs(30), "{report:?} after {wait:?}");
    }
}

#[tokio::test(start_paused = true)]
async fn later_messages_that_succeed_keep_no_stuck_message_alive() {
    for fault in [Fault::busy(), Fault::hang()] {
        let rig = Rig::start(masters(1)).await;
        rig.cluster.broker(0).script_sends(move |r| carries(r, "stuck").then(|| fault.clone()));
        let stuck = timed(rig.fail(order("stuck").order_key(0)));
        let healthy = async {
            for _ in 0..300 {
                sleep(ms(100)).await;
                drop(rig.producer.send(order("fine").order_key(1)).await);
            }
        };
        let ((_, wait), ()) = tokio::join!(stuck, healthy);
        assert!(wait <= ms(10_200), "{wait:?}");
    }
}

#[tokio::test(start_paused = true)]
async fn a_frozen_broker_on_a_slow_link_is_still_passed_over() {
    for buffer in BUFFERS {
        let (rig, _) = linked(masters(2), (1_000_000, ROUND_TRIP, buffer), plain).await;
        rig.cluster.broker(0).freeze();
        let (receipts, wait) = timed(rig.send_all(numbered(800, 10_000))).await;
        assert_eq!(stored_on(&receipts, "broker-b"), 800);
        assert!(wait < secs(15), "{wait:?}");
    }
}

#[tokio::test(start_paused = true)]
async fn a_request_that_the_broker_never_reads_to_its_end_fails() {
    let (rig, _) = linked(masters(1), (1_000_000, ROUND_TRIP, 64 << 10), plain).await;
    rig.cluster.broker(0).fail_sends([Fault::stop_reading()]);
    let messages = [order("x"), Message::new(TOPIC, noise(4 << 20))];
    let (results, wait) = timed(rig.results(messages)).await;
    assert_eq!(results[0].as_ref().unwrap_err().outcome(), Outcome::MaybeStored);
    assert!(wait < secs(20), "{wait:?}");
}

/// A body of this size that shrinks to about a fifth, as JSON does.
fn text(bytes: usize) -> Vec<u8> {
    noise(bytes / 8).iter().flat_map(|&byte| [byte; 8]).collect()
}

#[tokio::test(start_paused = true)]
async fn a_mix_of_compressed_and_plain_bodies_costs_about_what_its_parts_do() {
    // The last is on a slow link, where it matters that the large bodies stay compressed.
    for (count, every, bytes, bandwidth) in [
        (1500, 10, 5000, 100_000_000),
        (200, 2, 5000, 100_000_000),
        (600, 50, 50_000, 100_000_000),
        (300, 10, 20_000, 200_000),
    ] {
        let (large, mut costs) = (text(bytes), Vec::new());
        for part in ["small", "large", "both"] {
            let link = (bandwidth, ROUND_TRIP, 64 << 10);
            let (rig, _) = linked(masters(1), link, |producer| producer).await;
            let messages = (0..count).filter_map(|number| {
                let is_large = number % every == 0;
                let body = if is_large { large.clone() } else { b"a short line".to_vec() };
                let is_sent = part != if is_large { "small" } else { "large" };
                is_sent.then(|| Message::new(TOPIC, body).order_key("k").flag(number))
            });
            let messages: Vec<Message> = messages.collect();
            let wait = stream(&rig, messages.clone(), part).await;
            let stored = rig.cluster.messages(TOPIC);
            assert!(stored.iter().map(|m| &m.body).eq(messages.iter().map(Message::body)));
            costs.push((rig.sends().len(), wait));
        }
        let [small, large, both] = costs[..] else { unreachable!() };
        let is_fair = both.0 <= 2 * (small.0 + large.0) && both.1 <= 2 * (small.1 + large.1);
        assert!(is_fair, "one in {every} of {bytes} bytes at {bandwidth}: {costs:?}");
    }
}

#[tokio::test(start_paused = true)]
async fn the_time_that_a_lookup_took_counts_towards_the_timeout() {
    let rig = Rig::start(masters(1).topic("new", 1)).await;
    rig.cluster.name_servers()[0].script(|_| Some(Fault::delay(secs(2))));
    rig.cluster.broker(0).freeze();
    let (_, wait) = timed(rig.fail(Message::new("new", "x"))).await;
    assert!(wait <= secs(10), "{wait:?}");
}

#[tokio::test(start_paused = true)]
async fn one_refused_dial_does_not_expire_the_messages_behind_a_long_upload() {
    let (rig, _) = linked(masters(1), (200_000, ROUND_TRIP, 64 << 10), plain).await;
    rig.trickle(2).await;
    rig.cluster.broker(0).stop();
    let large = Message::new(TOPIC, noise(4 << 20));
    sleep(ms(100)).await;
    let restart = async {
        sleep(ROUND_TRIP + ms(1)).await;
        rig.cluster.broker(0).restart().unwrap();
    };
    let messages = [large, order("behind")].map(|message| message.order_key("k"));
    tokio::join!(stream(&rig, messages, "after a refused dial"), restart);
}

#[tokio::test(start_paused = true)]
async fn a_backlog_keeps_its_time_when_it_follows_its_key_to_another_broker() {
    let rig = Rig::with(masters(2), |producer| producer.batching(false)).await;
    answer_after(&rig, ms(600));
    let drain = async {
        sleep(secs(15)).await;
        let used = rig.cluster.brokers().into_iter().find(|broker| !broker.sends().is_empty());
        stop_writes(&used.unwrap());
    };
    tokio::join!(stream(&rig, numbered(60, 10).map(|m| m.order_key("k")), "drain"), drain);
    assert!(rig.flags().into_iter().eq(0..60));
}
