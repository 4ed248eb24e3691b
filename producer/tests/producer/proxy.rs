//! Sending through the 5.x proxy.

use rktmq_producer::ResponseCode;
use rktmq_producer::protocol::property::SHARDING_KEY;
use rktmq_producer::{DelayLevel, ErrorKind, Message, Outcome, Properties, RequestError, SendForm};
use rktmq_testkit::{Fault, Frame, RequestCode};
use tokio::time::{Instant, sleep};

use crate::rig::*;

#[tokio::test(start_paused = true)]
async fn requests_name_their_broker_wherever_a_proxy_looks() {
    for (form, fields) in [(SendForm::V2, &["n"][..]), (SendForm::V1, &["bname"])] {
        let rig = Rig::with(masters(2).proxy(), |producer| producer.send_form(form)).await;
        assert_eq!(stored_on(&rig.trickle(4).await, "broker-a"), 2);
        let receipts = rig.producer.send_batch(keyed_orders(3)).await.unwrap();
        let batch = rig.cluster.proxy().unwrap().sends().pop().unwrap();
        for field in fields {
            assert_eq!(batch.fields.get(field), Some(&*receipts[0].queue().broker));
        }
    }
}

#[tokio::test(start_paused = true)]
async fn each_kind_of_send_meets_each_type_of_topic() {
    let kinds = |topic| {
        let message = Message::new(topic, "x");
        let (keyed, level) =
            (message.clone().order_key("k"), message.clone().delay_level(DelayLevel::SECONDS_1));
        [message.clone(), keyed, level, message.deliver_after(secs(5))]
    };
    for (topic, accepted) in [
        ("NORMAL", [true, true, false, false]),
        ("FIFO", [false, true, false, false]),
        ("DELAY", [false, false, true, true]),
        ("TRANSACTION", [false; 4]),
        ("MIXED", [true; 4]),
    ] {
        let rig = Rig::start(masters(2).proxy()).await;
        rig.cluster.create_typed_topic(topic, 4, topic);
        for (message, accepted) in kinds(topic).into_iter().zip(accepted) {
            let (results, wait) = timed(rig.results(vec![message.clone(); 3])).await;
            assert_eq!(wait, ms(0));
            assert!(
                results.iter().all(|r| r.is_ok() == accepted),
                "{topic}: {message:?}: {results:?}"
            );
            if let Err(error) = &results[0] {
                assert_eq!(
                    (error.kind(), error.outcome()),
                    (ErrorKind::Illegal, Outcome::NotStored)
                );
                assert!(error.to_string().contains(&format!("expected type is {topic}")));
            }
        }
    }
}

#[tokio::test(start_paused = true)]
async fn a_fifo_topic_is_learnt_once_and_its_batches_have_one_key_each() {
    let rig = Rig::start(masters(1).proxy()).await;
    rig.cluster.create_typed_topic(TOPIC, 4, "FIFO");
    // Keys 0 and 4 share a queue.
    let messages =
        || orders(10).zip([0, 4].into_iter().cycle()).map(|(m, key)| m.order_key(key).flag(key));
    rig.send_all(messages()).await;
    rig.send_all(messages()).await;
    let requests = sends(&rig.cluster.proxy().unwrap());
    let key = |properties: &str| Properties::new(properties).get(SHARDING_KEY).map(String::from);
    let keys = requests.iter().map(|request| key(request.properties.as_deref().unwrap_or("")));
    assert_eq!(
        keys.map(Option::unwrap_or_default).collect::<Vec<_>>(),
        ["", "0", "4", "0", "0", "4"]
    );
    for stored in rig.cluster.messages(TOPIC) {
        assert_eq!(key(&stored.wire_properties), Some(stored.flag.to_string()));
    }

    rig.cluster.create_typed_topic(TOPIC, 4, "NORMAL");
    rig.send_all(messages()).await;
    assert_eq!(key(&rig.cluster.messages(TOPIC)[29].wire_properties), None);
}

#[tokio::test(start_paused = true)]
async fn a_one_way_message_with_a_key_is_not_lost_on_a_fifo_topic() {
    let rig = Rig::start(masters(1).proxy()).await;
    rig.cluster.create_typed_topic(TOPIC, 4, "FIFO");
    rig.producer.send_oneway(order("x").order_key("k")).await.unwrap();
    assert_eq!(rig.bodies(), ["x"]);
}

#[tokio::test(start_paused = true)]
async fn a_request_is_refused_since_the_proxy_would_lose_its_reply() {
    let rig = Rig::start(masters(1).proxy()).await;
    let Err(RequestError::NotSent(error)) = rig.producer.request(order("x"), secs(5)).await else {
        panic!("it was sent");
    };
    assert!(error.kind() == ErrorKind::Unsupported && error.to_string().contains("proxy"));
    assert!(rig.bodies().is_empty());
}

/// Has the proxy meet every request for `broker-a` with this fault for some seconds.
fn fail_broker_a(rig: &Rig, seconds: u64, fault: Fault) {
    let end = Instant::now() + secs(seconds);
    rig.cluster.proxy().unwrap().script(move |request: &Frame| {
        let broker = request.fields.get("n").or(request.fields.get("bname"));
        (broker == Some("broker-a") && Instant::now() < end).then(|| fault.clone())
    });
}

/// The proxy gives up after 3 s, but the request stays in the frozen broker's socket.
#[tokio::test(start_paused = true)]
async fn a_broker_that_is_frozen_behind_the_proxy_gets_only_probes_until_it_answers() {
    for is_ordered in [true, false] {
        let rig = Rig::with(masters(1).proxy(), |producer| producer.timeout(secs(30))).await;
        rig.send(order("hello").flag(-1)).await;
        let remark = "wait response on the channel <127.0.0.1:10911> timeout, 3000(ms)";
        let timeout = Fault::error(ResponseCode::SYSTEM_ERROR, remark).after_storing();
        fail_broker_a(&rig, 15, timeout.after(secs(3)));
        for (number, message) in numbered(150, 10).enumerate() {
            let message = if is_ordered { message.order_key(number as i32) } else { message };
            rig.enqueue([message]).await;
            sleep(ms(100)).await;
        }
        rig.producer.flush().await.unwrap();
        let flags = rig.flags();
        for number in 0..150 {
            let copies = flags.iter().filter(|&&flag| flag == number).count();
            // Only what left in the first 3 s can have a second copy.
            let most = if number <= 30 { 2 } else { 1 };
            assert!((1..=most).contains(&copies), "{copies} copies of message {number}");
        }
        assert!(!rig.cluster.proxy().unwrap().requests_of(RequestCode::GET_MAX_OFFSET).is_empty());
    }
}

#[tokio::test(start_paused = true)]
async fn a_broker_that_the_proxy_cannot_reach_is_waited_for_and_has_stored_nothing() {
    let no_address = "No topic route info in name server for the topic: broker-a\nSee the FAQ.";
    for fault in [
        Fault::error(ResponseCode::SYSTEM_ERROR, "connect to 127.0.0.1:10911 failed"),
        Fault::error(ResponseCode::TOPIC_NOT_EXIST, no_address),
    ] {
        let rig = Rig::start(masters(2).proxy()).await;
        fail_broker_a(&rig, 18, fault);
        let (error, wait) = timed(rig.fail(order("x").order_key(0))).await;
        assert!(error.outcome() == Outcome::NotStored && wait > secs(9), "{error} after {wait:?}");
        assert_ne!(error.kind(), ErrorKind::TopicNotFound, "{error}");
        assert_eq!(stored_on(&rig.trickle(10).await, "broker-b"), 10);
        assert_eq!(rig.send(order("x").order_key(0)).await.queue(), &first_queue());
    }
}

#[tokio::test(start_paused = true)]
async fn the_proxy_gets_no_chance_to_discard_an_answer() {
    let rig = Rig::with(masters(1).proxy(), |producer| producer.batching(false)).await;
    // The window grows with each round.
    for round in 1..=5 {
        let proxy = rig.cluster.proxy().unwrap();
        proxy.script_sends(|_| Some(Fault::delay(ms(10))));
        assert!(timed(rig.send_all(orders(1000))).await.1 < secs(1));
        assert_eq!(rig.cluster.messages(TOPIC).len(), round * 1000);
    }
}
