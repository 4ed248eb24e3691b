//! RocketMQ message trace.

use rktmq_producer::protocol::name::TRACE_TOPIC;
use rktmq_producer::{ClientBuilder, Credentials, DelayLevel, ProducerBuilder};
use rktmq_testkit::{Builder, Fault, Frame, ResponseCode};
use tokio::time::sleep;

use crate::rig::*;

fn traced() -> Builder {
    masters(1).topic(TRACE_TOPIC, 1)
}

fn is_trace(request: &Frame) -> bool {
    request.fields.get("b") == Some(TRACE_TOPIC)
}

fn records(rig: &Rig) -> Vec<Vec<String>> {
    let bodies: Vec<u8> =
        rig.cluster.messages(TRACE_TOPIC).into_iter().flat_map(|m| m.body).collect();
    let records = str::from_utf8(&bodies).unwrap().split_terminator('\u{2}');
    records.map(|record| record.split('\u{1}').map(Into::into).collect()).collect()
}

#[tokio::test(start_paused = true)]
async fn records_are_signed_like_messages_and_are_drained_by_close() {
    let signed = |client: ClientBuilder| client.credentials(Credentials::new("key", "secret"));
    let cluster = traced().account("key", "secret").recall(true);
    let rig = Rig::with_client(cluster, signed, ProducerBuilder::trace).await;
    rig.cluster.broker(0).fail_sends([Fault::delay(ms(25))]);
    let receipt = rig.send(order("paid").tag("payment").key("a").key("b")).await;
    rig.send(order("x").delay_level(DelayLevel::SECONDS_1)).await;
    let timer = rig.send(order("x").deliver_after(secs(60))).await;
    rig.producer.recall(TOPIC, &timer.recall_handle().unwrap()).await.unwrap();
    rig.fail(order("")).await;
    rig.producer.close().await.unwrap();

    let (records, broker) = (records(&rig), rig.cluster.broker(0));
    assert!(records.iter().map(|record| &record[0]).eq(["Pub", "Pub", "Pub", "Recall"]));
    let (id, offset_id, address) = (receipt.id(), receipt.offset_id().unwrap(), broker.address());
    let expected =
        format!("DefaultRegion|shop|orders|{id}|payment|a b|{address}|4|25|0|{offset_id}|true");
    assert_eq!(records[0][2..].join("|"), expected);
    assert_eq!([6, 7, 11].map(|field| &*records[1][field]), ["null", "null", "3"]);
    assert_eq!(records[3][5], timer.id().as_str());
    let [stored] = &rig.cluster.messages(TRACE_TOPIC)[..] else { panic!("not one message") };
    let keys: Vec<&str> = stored.properties().keys().collect();
    assert!([id.as_str(), timer.id().as_str(), "a", "b"].iter().all(|key| keys.contains(key)));
    assert_eq!((broker.connections_accepted(), rig.producer.dropped_traces()), (1 + 1, 0));
}

#[tokio::test(start_paused = true)]
async fn a_burst_with_long_keys_is_traced_in_bounded_requests() {
    let rig = Rig::with(traced(), |producer| producer.trace().compression(None)).await;
    let key = "k".repeat(3000);
    rig.send_all(orders(200).map(|message| message.key(&key))).await;
    rig.send(order("x").key("k".repeat(31_730))).await;
    rig.producer.close().await.unwrap();
    // With the id, the last one's keys fit into no message.
    assert_eq!((records(&rig).len(), rig.producer.dropped_traces()), (200, 1));
    assert!(rig.sends().iter().all(|request| request.body.len() < 1 << 20));
    assert_eq!(rig.cluster.damaged_records(), 0);
}

#[tokio::test(start_paused = true)]
async fn without_a_trace_topic_sends_succeed_and_drops_are_counted() {
    let rig = Rig::with(masters(1).auto_create(true), ProducerBuilder::trace).await;
    rig.send_all(orders(10)).await;
    let (closed, wait) = timed(rig.producer.close()).await;
    assert_eq!((closed.is_ok(), wait, rig.producer.dropped_traces()), (true, ms(0), 10));
    assert!(!rig.cluster.broker(0).topics().contains(&TRACE_TOPIC.into()));
}

#[tokio::test(start_paused = true)]
async fn stuck_records_are_bounded_and_hold_up_neither_sends_nor_a_close() {
    let rig = Rig::with(traced(), ProducerBuilder::trace).await;
    rig.cluster.broker(0).script_sends(|request| is_trace(request).then(Fault::hang));
    assert_eq!(timed(rig.send_all(orders(30_000))).await.1, ms(0));
    let kept = 30_000 - rig.producer.dropped_traces();
    assert!((10_000..25_000).contains(&kept), "{kept}");
    sleep(secs(1)).await;
    assert_eq!(timed(rig.send(order("x"))).await.1, ms(0));
    let (closed, wait) = timed(rig.producer.close()).await;
    assert_eq!((closed.is_ok(), wait, rig.producer.dropped_traces()), (true, secs(3), 30_001));
}

#[tokio::test(start_paused = true)]
async fn records_go_out_without_a_close_and_avoid_a_broker_that_hangs() {
    for hanging in 0..2 {
        let rig = Rig::with(masters(2).topic(TRACE_TOPIC, 2), ProducerBuilder::trace).await;
        let broker = rig.cluster.broker(hanging);
        broker.script_sends(|request| is_trace(request).then(Fault::hang));
        for sent in 1..=3 {
            rig.send(order("x")).await;
            sleep(if sent == 1 { secs(4) } else { ms(200) }).await;
            assert_eq!(records(&rig).len(), sent);
        }
    }
}

#[tokio::test(start_paused = true)]
async fn a_record_that_missed_a_slave_is_neither_repeated_nor_counted_as_dropped() {
    let rig = Rig::with(masters(2).topic(TRACE_TOPIC, 1), ProducerBuilder::trace).await;
    let weak = || Fault::error(ResponseCode::SLAVE_NOT_AVAILABLE, "").after_storing();
    for broker in rig.cluster.brokers() {
        broker.script_sends(move |request| is_trace(request).then(weak));
    }
    rig.send(order("x")).await;
    rig.producer.close().await.unwrap();
    assert_eq!((records(&rig).len(), rig.producer.dropped_traces()), (1, 0));
}

#[tokio::test(start_paused = true)]
async fn trace_is_off_by_default() {
    let rig = Rig::start(traced()).await;
    rig.send(order("x")).await;
    rig.producer.close().await.unwrap();
    assert_eq!(rig.sends().len(), 1);
}
