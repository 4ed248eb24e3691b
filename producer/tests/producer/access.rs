//! ACL signing and namespaces.

use std::collections::BTreeSet;

use rktmq_producer::protocol::name::TRACE_TOPIC;
use rktmq_producer::{ClientBuilder, Credentials, Encoding, ErrorKind, Outcome, SendForm};
use rktmq_testkit::{Builder, Frame, RequestCode, Version};

use crate::requests::answer;
use crate::rig::*;

fn locked() -> Builder {
    masters(1).account("shop", "secret")
}

fn signed(client: ClientBuilder) -> ClientBuilder {
    client.credentials(Credentials::new("shop", "secret").security_token("token"))
}

/// Sends in every way, and closes.
async fn do_everything(rig: &Rig) {
    let producer = &rig.producer;
    let (reply, _) = tokio::join!(producer.request(order("ping"), secs(5)), answer(rig, 0));
    assert_eq!(reply.unwrap().properties().get("INSTANCE_ID"), None);
    rig.send(order("订单 🎉").tag("已付").property("Zebra", "🦓").property("apple", "苹果")).await;
    rig.send_all(orders(3)).await;
    rig.send(order("x".repeat(5000))).await;
    producer.send_oneway(order("one-way")).await.unwrap();
    let timer = rig.send(order("timer").deliver_after(secs(60))).await;
    producer.recall(TOPIC, &timer.recall_handle().unwrap()).await.unwrap();
    producer.close().await.unwrap();
}

#[tokio::test(start_paused = true)]
async fn every_kind_of_request_is_signed_over_what_is_really_sent() {
    for (encoding, form, kinds) in
        [(Encoding::Binary, SendForm::V2, 5), (Encoding::Json, SendForm::V1, 5)]
    {
        let client = |client| signed(client).encoding(encoding).namespace_v2("Mixed-case");
        let rig = Rig::with_client(locked().recall(true), client, |p| p.send_form(form)).await;
        do_everything(&rig).await;
        assert_eq!(rig.bodies().len(), 7);
        assert!(!rig.cluster.broker(0).producer_groups().contains(&GROUP.into()));
        let requests = rig.cluster.broker(0).requests();
        assert!(
            requests.iter().all(|request| request.fields.get("SecurityToken") == Some("token"))
        );
        assert_eq!(requests.iter().map(Frame::request_code).collect::<BTreeSet<_>>().len(), kinds);
    }
}

#[tokio::test(start_paused = true)]
async fn a_wrong_key_fails_at_once_and_rotating_to_a_right_one_mends_it() {
    for cluster in [locked(), locked().version(Version::V4_9_8), locked().proxy()] {
        let rig = Rig::with_client(cluster, signed, |producer| producer).await;
        let server = rig.cluster.proxy().unwrap_or((*rig.cluster.broker(0)).clone());
        for (key, secret) in [("shop", "wrong"), ("stranger", "secret")] {
            rig.client.set_credentials(Credentials::new(key, secret)).unwrap();
            let (error, wait) = timed(rig.fail(order("x"))).await;
            assert_eq!(
                (error.kind(), error.outcome(), wait),
                (ErrorKind::Denied, Outcome::NotStored, ms(0))
            );
            assert!(error.to_string().contains("check the access key"), "{error}");
        }
        rig.client.set_credentials(Credentials::new("shop", "secret")).unwrap();
        rig.send(order("x")).await;
        // One connection for heartbeats, and one for messages.
        assert_eq!((server.sends().len(), server.connections_accepted()), (3, 2));
    }
}

#[tokio::test(start_paused = true)]
async fn text_that_would_break_a_signature_or_a_property_is_refused_by_its_name() {
    let rig = Rig::with_client(locked(), signed, |producer| producer).await;
    // The last has few enough characters, and too many bytes.
    for value in ["", "a\u{1}b", "a\u{2}DELAY\u{1}3", &"x".repeat(32_768), &"订".repeat(11_000)] {
        let error = rig.fail(order("x").property("note", value)).await;
        assert!(error.kind() == ErrorKind::Invalid && error.to_string().contains("\"note\""));
    }
    assert!(rig.sends().is_empty());
    rig.send(order("x").property("note", "订单 🎉")).await;
    assert_eq!(rig.cluster.messages(TOPIC)[0].properties().get("note"), Some("订单 🎉"));
}

#[tokio::test(start_paused = true)]
async fn a_namespace_is_added_once_and_never_to_system_topics() {
    for form in [SendForm::V2, SendForm::V1] {
        let cluster = locked().recall(true).topic("eu%orders", 1).topic(TRACE_TOPIC, 1);
        let client = |client| signed(client).namespace("eu");
        let rig = Rig::with_client(cluster, client, |p| p.send_form(form).trace()).await;
        assert_eq!(rig.cluster.broker(0).producer_groups(), ["eu%shop"]);
        do_everything(&rig).await;

        let requests = [rig.cluster.broker(0).requests(), rig.cluster.name_servers()[0].requests()];
        let named = |fields: [&str; 2]| -> BTreeSet<&str> {
            requests
                .iter()
                .flatten()
                .flat_map(|request| fields.map(|f| request.fields.get(f)))
                .flatten()
                .collect()
        };
        let topics = ["DefaultCluster_REPLY_TOPIC", TRACE_TOPIC, "TBW102", "eu%orders"];
        assert_eq!(named(["b", "topic"]), topics.into());
        assert!(
            named(["a", "producerGroup"]).iter().all(|group| group.matches("eu%").count() == 1)
        );
        let stored = rig.cluster.messages("eu%orders");
        assert!(stored.iter().map(|m| m.properties().get("INSTANCE_ID")).eq([Some("eu"); 7]));
        assert!(
            rig.cluster.messages(TRACE_TOPIC).iter().all(|record| !record.body.contains(&b'%'))
        );
        assert_eq!(rig.fail(order("closed")).await.into_message().unwrap().topic(), TOPIC);
    }
}

#[tokio::test(start_paused = true)]
async fn a_v2_namespace_travels_beside_the_names() {
    let rig = Rig::with_client(masters(1), |c| c.namespace_v2("eu"), |producer| producer).await;
    rig.send(order("x")).await;
    let broker = rig.cluster.broker(0);
    assert_eq!((rig.bodies().len(), broker.requests_of(RequestCode::HEART_BEAT).len()), (1, 1));
    for request in broker.requests() {
        assert_eq!(
            [request.fields.get("nsd"), request.fields.get("ns")],
            [Some("true"), Some("eu")]
        );
    }
}
