//! Order keys: Java's choice of queue, and order under load.

use std::collections::BTreeMap;

use anyhow::Result;
use rktmq_producer::protocol::property::SHARDING_KEY;
use rktmq_producer::{Message, MessageType, OrderKey};
use xtask::java::{HashKey, Outgoing};
use xtask::{CLUSTER_NAME, Server};

use crate::support::{Site, pipeline, until};

conformance!(Open [v4 v5 proxy dledger controller v492 v452] order_holds_on_a_normal_topic);
conformance!(Open [v4 v5 proxy] order_holds_on_a_fifo_topic);
real_only!(Open [v4 v5 proxy v492 v452] keys_pick_javas_queue);
// The proxy leaves both out of its routes.
real_only!(Open [v4 v5] an_order_topic_lists_its_own_queues);
real_only!(Open [v5] a_static_topic_keeps_its_queues_when_they_move);

async fn order_holds_on_a_normal_topic(site: Site) -> Result<()> {
    order_holds(&site, MessageType::Normal, false).await
}

/// Only the proxy tells that a topic is FIFO, by refusing what has no sharding key.
async fn order_holds_on_a_fifo_topic(site: Site) -> Result<()> {
    order_holds(&site, MessageType::Fifo, site.server == Server::Proxy).await
}

async fn order_holds(site: &Site, kind: MessageType, has_sharding_keys: bool) -> Result<()> {
    const COUNT: u32 = 3000;
    let (topic, producer) = (site.typed_topic(kind).await?, site.producer().await?);
    let numbered = |n: u32| {
        let key = format!("order-{}", n % 20);
        let message = Message::new(&topic, n.to_be_bytes().to_vec()).key(&key).order_key(key);
        // These travel alone, so each queue gets many requests.
        if n.is_multiple_of(61) { message.property("_alone", "yes") } else { message }
    };
    pipeline(&producer, (0..COUNT).map(numbered)).await?;
    let batched = site.tap.batches().concat().len() as u32;
    assert_eq!(batched > COUNT / 2, site.gets_automatic_batches(), "{batched} were batched");

    let mut last = BTreeMap::new();
    for message in site.read(&topic, COUNT as usize).await? {
        let key = message.keys[0].clone();
        assert_eq!(message.properties.get(SHARDING_KEY), has_sharding_keys.then_some(&key));
        let (place, body) = ((message.broker, message.queue), message.body);
        if let Some((its_place, earlier)) = last.insert(key, (place.clone(), body.clone())) {
            assert!(its_place == place && earlier < body, "{body:?} follows {earlier:?}");
        }
    }
    Ok(())
}

/// Sends each key with Java and with our producer. Both must use the same queue.
async fn compare_with_java(site: &Site, topic: &str) -> Result<()> {
    let strings = ["a", "order-42", "订单-42", "🚀", "polygenelubricants", "a much longer key"];
    let mut keys = Vec::from(strings.map(|key| (OrderKey::from(key), HashKey::String(key.into()))));
    keys.extend([0, 5, -3, i32::MIN, i32::MAX].map(|key| (key.into(), HashKey::Int32(key))));
    let longs = [6, -1, -7, 1 << 32, 1_234_567_890_123, i64::MIN, i64::MAX];
    keys.extend(longs.map(|key| (key.into(), HashKey::Int64(key))));

    let outgoing =
        |key: &HashKey| Outgoing { hash_key: Some(key.clone()), ..Outgoing::new(topic, "x") };
    let theirs: Vec<Outgoing> = keys.iter().map(|(_, key)| outgoing(key)).collect();
    let entry = site.name_server.clone();
    let theirs = site.java(move |java| java.name_server(entry).send(&theirs)).await?;
    let ours = keys.iter().map(|(key, _)| Message::new(topic, "x").order_key(key.clone()));
    let ours = pipeline(&site.producer().await?, ours).await?;
    for ((key, theirs), ours) in keys.iter().zip(theirs).zip(ours) {
        assert_eq!(
            (&*ours.queue().broker, ours.queue().id),
            (&*theirs.broker, theirs.queue),
            "{key:?}"
        );
    }
    Ok(())
}

async fn keys_pick_javas_queue(site: Site) -> Result<()> {
    // Six queues: with a power of two, wrong signs and remainders would go unnoticed.
    let topic = site.name("topic");
    site.admin.create_topic(rktmq_producer::NewTopic::new(&topic).queues(3)).await?;
    compare_with_java(&site, &topic).await
}

async fn an_order_topic_lists_its_own_queues(site: Site) -> Result<()> {
    let topic = site.topic().await?;
    site.mqadmin("updateNamesrvConfig -k orderMessageEnable -v true".into()).await?;
    site.mqadmin(format!("updateOrderConf -m put -t {topic} -v broker-b:2;broker-a:3")).await?;
    let queues = site.producer().await?.queues(&topic).await?;
    let places: Vec<(&str, u32)> = queues.iter().map(|queue| (&*queue.broker, queue.id)).collect();
    let (a, b) = ("broker-a", "broker-b");
    assert_eq!(places, [(b, 0), (b, 1), (a, 0), (a, 1), (a, 2)]);
    compare_with_java(&site, &topic).await
}

async fn a_static_topic_keeps_its_queues_when_they_move(site: Site) -> Result<()> {
    let (topic, producer) = (site.name("static"), site.producer().await?);
    site.mqadmin(format!("updateStaticTopic -c {CLUSTER_NAME} -t {topic} -qn 6")).await?;
    let listed = async || Ok(site.admin.fetch_route(&topic).await?.write_queues().len());
    until("the static route", listed, |&queues| queues == 6).await?;

    let twice = || (0..12).map(|n| Message::new(&topic, "x").order_key(n));
    let before = pipeline(&producer, twice()).await?;
    assert!(before.iter().any(|receipt| &*receipt.queue().broker == "broker-a"));
    site.mqadmin(format!("remappingStaticTopic -b broker-b -t {topic}")).await?;
    let after = pipeline(&producer, twice()).await?;

    for (n, (before, after)) in (0..).zip(before.iter().zip(&after)) {
        assert_eq!((before.queue().id, after.queue().id), (n % 6, n % 6));
        assert_eq!(before.queue_offset(), i64::from(n / 6));
        assert!(&*after.queue().broker == "broker-b" && after.queue_offset() >= 2);
    }
    let messages = site.read(&topic, 24).await?;
    for receipt in before.iter().chain(&after) {
        let found = messages.iter().find(|message| message.id == receipt.id().as_str()).unwrap();
        assert_eq!(
            (found.queue, found.offset as i64),
            (receipt.queue().id, receipt.queue_offset())
        );
        let pulled =
            producer.client().pull(&topic, receipt.queue(), receipt.queue_offset(), 1).await?;
        assert_eq!(
            pulled.messages.first().map(|message| message.id()),
            Some(receipt.id().as_str())
        );
    }
    Ok(())
}
