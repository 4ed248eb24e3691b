//! What brokers learn from heartbeats.

use anyhow::Result;
use rktmq_producer::Message;
use rktmq_producer::protocol::heartbeat::{
    ConsumeFrom, ConsumeType, ConsumerData, MessageModel, Subscription,
};
use xtask::java::Connection;

use crate::support::{Site, until};

// Behind the proxy, brokers see none of its clients.
real_only!(Open [v4 v5] brokers_list_our_groups_until_they_leave);

async fn brokers_list_our_groups_until_they_leave(site: Site) -> Result<()> {
    let (topic, client) = (site.topic().await?, site.client().await?);
    let listing = async |group: &str, of_consumers: bool, brokers: usize| {
        let ask = async || {
            let group = group.to_owned();
            site.java(move |java| match of_consumers {
                true => java.consumer_connections(&group),
                false => java.producer_connections(&group),
            })
            .await
        };
        until(group, ask, |listed: &Vec<Connection>| listed.len() == brokers).await
    };
    let (leaving, staying) = (site.producer_on(&client), site.producer_on(&client));
    let (leaving, staying) = (leaving.build().await?, staying.build().await?);
    leaving.send(Message::new(&topic, "x")).await?;
    let group = site.name("consumers");
    let _consumer = client.register_consumer(ConsumerData {
        group: group.clone(),
        consume_type: ConsumeType::Push,
        message_model: MessageModel::Broadcasting,
        consume_from_where: ConsumeFrom::FirstOffset,
        subscriptions: vec![Subscription::tags(&topic, "paid || 已发货", 1)],
        unit_mode: false,
    })?;

    let consumers = listing(&group, true, 2).await?;
    for listed in listing(leaving.group(), false, 2).await?.iter().chain(&consumers) {
        assert_eq!((&*listed.client.client_id, &*listed.client.language), (client.id(), "RUST"));
    }
    for info in consumers.into_iter().map(|listed| listed.consumer.unwrap()) {
        assert_eq!(
            [info.consume_type, info.message_model, info.consume_from_where],
            ["CONSUME_PASSIVELY", "BROADCASTING", "CONSUME_FROM_FIRST_OFFSET"]
        );
        assert_eq!(info.subscriptions[&topic], "paid || 已发货");
    }

    leaving.close().await?;
    listing(leaving.group(), false, 0).await?;
    listing(staying.group(), false, 2).await?;
    client.close().await;
    listing(staying.group(), false, 0).await?;
    listing(&group, true, 0).await.map(drop)
}
