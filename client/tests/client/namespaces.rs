//! Namespaces: on every name on the wire, once, and in no result.

use std::collections::BTreeSet;

use rktmq_client::link::{Check, GroupEvent};
use rktmq_client::protocol::header::EndTransaction;
use rktmq_client::protocol::heartbeat::Heartbeat;
use rktmq_client::protocol::property::{INSTANCE_ID, PGROUP, TRAN_MSG};
use rktmq_client::protocol::{SendForm, sys_flag};

use crate::heartbeats::consumer;
use crate::*;

/// Checks each operation's result for bare names, and returns all that went over the wire.
pub(crate) async fn every_operation(cluster: &Cluster, client: &Client) -> Vec<Frame> {
    client.create_topic(rktmq_client::NewTopic::new(TOPIC).queues(3)).await.unwrap();
    assert!(client.topics().await.unwrap().contains(&TOPIC.into()));
    let _consumer = client.register_consumer(consumer("g")).unwrap();
    let (checks, mut checked) = tokio::sync::mpsc::unbounded_channel();
    let on_check = move |event| {
        if let GroupEvent::Check(check) = event {
            checks.send(check).unwrap()
        }
    };
    let (namespace, group) = (client.link().namespace(), client.link().namespace().wrap("g"));
    let _group =
        client.link().join(Role::TransactionProducer(group.to_string()), on_check).unwrap();
    let queue = Queue::new("broker-a", 0);
    let own = || message().property("城市", "🚀").queue(queue.clone());
    for form in [SendForm::V1, SendForm::V2] {
        let producer = Producer::builder(client, "g").send_form(form);
        let producer = producer.build_unregistered().await.unwrap();
        producer.send_oneway(own()).await.unwrap();
        producer.send_batch([own(), own()]).await.unwrap();
        producer
            .send(own().system_property(TRAN_MSG, "true").system_property(PGROUP, &group))
            .await
            .unwrap();
        assert_eq!(cluster.check_transactions(), 1);
        let check = checked.recv().await.unwrap();
        let Check { broker, header, message: mut half } = *check;
        namespace.strip_message(&mut half);
        let properties = half.properties();
        assert_eq!((&*half.topic, properties.get(PGROUP)), (TOPIC, Some("g")));
        let end = EndTransaction {
            producer_group: "g".into(),
            topic: Some(TOPIC.into()),
            queue_offset: header.queue_offset,
            commit_log_offset: header.commit_log_offset,
            decision: sys_flag::COMMIT,
            message_id: half.id().into(),
            ..EndTransaction::default()
        };
        client.call(&broker, &end).await.unwrap();
    }
    assert_eq!(client.offsets(TOPIC, &queue).await.unwrap(), 0..8);
    let pulled = client.pull(TOPIC, &queue, 0, 32).await.unwrap().messages;
    assert!(pulled.len() == 8 && pulled.iter().all(|m| m.properties().get("城市") == Some("🚀")));
    assert!(!format!("{pulled:?}").contains("shop"), "{pulled:?}");
    let asker = Producer::builder(client, "g").build_unregistered().await.unwrap();
    assert_eq!(
        request_and_reply(cluster, &asker, &asker).await.properties().get(INSTANCE_ID),
        None
    );
    client.delete_topic(TOPIC).await.unwrap();
    client.close().await;

    let brokers = cluster.brokers().into_iter().flat_map(|broker| broker.requests());
    let requests: Vec<Frame> = brokers.chain(cluster.name_servers()[0].requests()).collect();
    let codes: BTreeSet<i32> = requests.iter().map(|request| request.code).collect();
    let all = [10, 11, 17, 30, 31, 34, 35, 37, 105, 106, 206, 215, 216, 310, 325];
    // A topic's settings are read with code 21 on 4.x, and with 351 on 5.x. Only on 4.x does a
    // deletion list the offsets, with 43.
    assert_eq!(&codes - &[21, 43, 351].into(), all.into());
    requests
}

/// Every topic and group that a request names.
fn names(request: &Frame) -> Vec<String> {
    if request.request_code() == RequestCode::HEART_BEAT {
        let Heartbeat { producers, consumers, .. } = request.parse().unwrap();
        let of_consumers =
            consumers.into_iter().flat_map(|mut c| [c.group, c.subscriptions.remove(0).topic]);
        return of_consumers.chain(producers.into_iter().map(|producer| producer.group)).collect();
    }
    let fields = ["a", "b", "c", "topic", "defaultTopic", "producerGroup", "consumerGroup"];
    fields.iter().filter_map(|field| request.fields.get(field)).map(String::from).collect()
}

#[tokio::test(start_paused = true)]
async fn v1_wraps_every_name_but_the_systems_and_v2_adds_fields() {
    let system = ["DefaultCluster_REPLY_TOPIC", "TBW102", "TOOLS_CONSUMER"];
    for (v1, v2, own) in [("shop", "", ["shop%g", "shop%orders"]), ("", "cloud", ["g", TOPIC])] {
        let cluster = kit().start().await.unwrap();
        let client = builder(&cluster).namespace(v1).namespace_v2(v2).connect().await.unwrap();
        let requests = every_operation(&cluster, &client).await;
        let mut seen: BTreeSet<String> = requests.iter().flat_map(names).collect();
        assert!(seen.remove("rktmq-replies-1"));
        assert!(seen.iter().eq(system.iter().chain(&own)), "{seen:?}");
        for request in &requests {
            let fields = ["nsd", "ns"].map(|field| request.fields.get(field).unwrap_or(""));
            assert_eq!(fields, [if v2.is_empty() { "" } else { "true" }, v2]);
            if let Some(wire) = request.fields.get("i").or(request.fields.get("properties")) {
                assert_eq!(wire.contains("INSTANCE_ID\u{1}shop\u{2}"), !v1.is_empty(), "{wire:?}");
            }
        }
    }
}

#[tokio::test(start_paused = true)]
async fn names_are_wrapped_as_java_wraps_them() {
    let cluster = kit().topic("shop%a", 1).topic("shop2%b", 1).start().await.unwrap();
    let client = builder(&cluster).namespace("shop").connect().await.unwrap();
    for (given, sent) in [
        ("shop%a", "shop%a"),
        ("shopping", "shop%shopping"),
        ("ORDER_REPLY_TOPIC", "shop%ORDER_REPLY_TOPIC"),
        ("other%a", "shop%other%a"),
        ("%RETRY%g", "%RETRY%shop%g"),
        ("%DLQ%shop%g", "%DLQ%shop%g"),
        ("RMQ_SYS_TRACE_TOPIC", "RMQ_SYS_TRACE_TOPIC"),
        ("rmq_sys_TRACE_DATA_eu", "rmq_sys_TRACE_DATA_eu"),
    ] {
        let _ = client.fetch_route(given).await;
        assert_eq!(names(&cluster.name_servers()[0].requests().pop().unwrap()), [sent]);
    }
    assert_eq!(client.topics().await.unwrap(), ["a"]);
    let too_long = client.route(&"t".repeat(123)).await.unwrap_err();
    assert_error(&too_long, ErrorKind::Invalid, &["shop%", "127"]);
    let too_long = join_producer(&client, &"g".repeat(251)).unwrap_err();
    assert_error(&too_long, ErrorKind::Invalid, &["shop%", "255"]);
}
