//! Order keys after a refused message, and sends while a broker is down or replaced.

use std::time::{Duration, Instant};

use anyhow::Result;
use rktmq_producer::protocol::header::GetMaxOffset;
use rktmq_producer::{Client, ErrorKind, Message, MessageType, NewTopic, Receipt};
use tokio::task::spawn_blocking;
use xtask::{CLUSTER_NAME, Cluster, Node, Options};

use crate::support::{PATIENCE, Site, noise, pipeline, until};

real_only!(Strict [v4 v5 proxy] a_refused_message_pauses_its_key);
real_only!(Open [v4 v5] a_dead_broker_moves_no_key_and_holds_up_no_other);
real_only!(Open [controller] what_a_replaced_master_acknowledges_is_sent_to_its_successor);

async fn a_refused_message_pauses_its_key(site: Site) -> Result<()> {
    let (topic, client) = (site.topic().await?, site.client().await?);
    let producer = site.producer_on(&client).max_messages(20).build().await?;
    let numbered = |n, bytes| Message::new(&topic, noise(bytes)).order_key("k").flag(n);
    for n in 0..200 {
        // These brokers take no body over 64 KiB.
        if let Err(error) = producer.enqueue(numbered(n, if n == 50 { 70_000 } else { 10 })).await {
            assert_eq!(error.kind(), ErrorKind::EarlierFailed, "{error}");
        }
    }
    assert_eq!(producer.flush().await.unwrap_err().first_cause.kind(), ErrorKind::Illegal);
    site.read(&topic, 50).await?;

    producer.resume(&topic, "k");
    pipeline(&producer, (50..60).map(|n| numbered(n, 10))).await?;
    assert!(site.read(&topic, 60).await?.iter().map(|message| message.flag).eq(0..60));
    Ok(())
}

async fn a_dead_broker_moves_no_key_and_holds_up_no_other(site: Site) -> Result<()> {
    let options = Options::new(site.deployment);
    let mut cluster = spawn_blocking(move || Cluster::start(options)).await??;
    let connect = |address| Client::builder(address).request_timeout(PATIENCE).connect();
    let admin = connect(cluster.admin_name_server()).await?;
    admin.create_topic(NewTopic::new("orders").queues(3).message_type(MessageType::Normal)).await?;
    let client = connect(cluster.name_server()).await?;
    let producer = site.producer_on(&client).timeout(5 * PATIENCE).max_messages(400);
    let producer = producer.build().await?;
    // Keys 0 to 2 of every six are on broker-a, and the others on broker-b.
    let keys = |of_b: bool| {
        let keys = (0..24).filter(move |key| (key % 6 >= 3) == of_b);
        keys.map(|key| Message::new("orders", "x").order_key(key))
    };
    let queues = |receipts: &[Receipt]| Vec::from_iter(receipts.iter().map(|r| r.queue().clone()));
    let on_a = queues(&pipeline(&producer, keys(false)).await?);
    let on_b = queues(&pipeline(&producer, keys(true)).await?);

    cluster.kill(Node::Broker(1))?;
    let listed = async || Ok(admin.fetch_route("orders").await?.write_queues().len());
    until("the broker to leave the route", listed, |&queues| queues == 3).await?;
    let mut waiting = Vec::new();
    for message in keys(true) {
        waiting.push(producer.enqueue(message).await?);
    }
    // One of its keys asks for more room than the producer has.
    let (stuck, message) = (producer.clone(), Message::new("orders", "x").order_key(3));
    let flood = tokio::spawn(async move { pipeline(&stuck, vec![message; 1000]).await });
    let began = Instant::now();
    while began.elapsed() < Duration::from_secs(3) {
        let sent = tokio::time::timeout(PATIENCE, pipeline(&producer, keys(false))).await??;
        assert_eq!(queues(&sent), on_a);
        tokio::time::sleep(Duration::from_millis(100)).await;
    }
    assert!(!flood.is_finished(), "a key of the dead broker was stored elsewhere");

    let _cluster =
        spawn_blocking(move || cluster.restart(Node::Broker(1)).map(|()| cluster)).await??;
    for (delivery, queue) in waiting.into_iter().zip(&on_b) {
        assert_eq!(delivery.await?.queue(), queue);
    }
    assert!(flood.await??.iter().all(|receipt| receipt.queue() == &on_b[0]));
    Ok(())
}

async fn what_a_replaced_master_acknowledges_is_sent_to_its_successor(site: Site) -> Result<()> {
    // With these the old master waits for no replica, and is slow to learn of the election.
    let options = Options::new(site.deployment)
        .brokers(1)
        .property("allAckInSyncStateSet", false)
        .property("syncBrokerMetadataPeriod", 600_000)
        .property("controllerHeartBeatTimeoutMills", 4000);
    let mut cluster = spawn_blocking(move || Cluster::start(options)).await??;
    let client = Client::builder(cluster.name_server()).request_timeout(PATIENCE);
    let client = client.route_interval(10 * PATIENCE).connect().await?;
    let producer = site.producer_on(&client).build().await?;
    // Every replica has this topic from its start, so the test need not wait for a copy of it.
    let message = || Message::new(CLUSTER_NAME, "x").order_key("k");
    let old_address = producer.send(message()).await?.broker_address().clone();

    let (mut cluster, old) = spawn_blocking(move || {
        cluster.wait_replicated()?;
        let old = cluster.leader()?;
        cluster.freeze(old)?;
        anyhow::Ok((cluster, old))
    })
    .await??;
    let delivery = producer.enqueue(message()).await?;
    let master = async || Ok(client.fetch_route(CLUSTER_NAME).await?.master("broker-a").cloned());
    let new_address =
        until("the election", master, |new| new.as_ref().is_some_and(|new| *new != old_address))
            .await?;
    cluster.thaw(old)?;

    let receipt = delivery.await?;
    let end = GetMaxOffset {
        topic: CLUSTER_NAME.into(),
        queue_id: receipt.queue().id,
        broker_name: None,
    };
    let stored = async || Ok(client.call(&old_address, &end).await?.offset);
    until("the old master to have stored both messages", stored, |&end| end == 2).await?;
    assert_eq!(Some(receipt.broker_address()), new_address.as_ref());
    Ok(())
}
