//! Sending through the 5.x proxy.

use rktmq_producer::protocol::property::SHARDING_KEY;
use rktmq_producer::{DelayLevel, ErrorKind, Message, Outcome, Properties, RequestError, SendForm};

use crate::rig::*;

#[tokio::test(start_paused = true)]
async fn requests_name_their_broker_wherever_a_proxy_looks() {
    for (form, fields) in [(SendForm::V2, &["n"][..]), (SendForm::V1, &["bname"])] {
        let rig = Rig::with(masters(2).proxy(), |producer| producer.send_form(form)).await;
        assert_eq!(stored_on(&rig.trickle(4).await, "broker-a"), 2);
        let receipts = rig.send_all(orders(3)).await;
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
