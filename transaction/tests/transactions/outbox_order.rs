//! A key's order through deploys, selectors and an operator's SQL.

use std::time::Duration;

use anyhow::Result;
use rktmq_transaction::{Message, Producer, Queue};

use crate::shop::{Shop, refuse};
use crate::support::*;

#[tokio::test]
async fn a_deploy_during_an_outage_moves_no_key_even_if_the_table_is_empty() -> Result<()> {
    let shop = Shop::new(|builder| builder.brokers(3)).await?;
    let outbox = shop.outbox().await?.verify_after(Duration::ZERO);
    let round = |number| (0..12).map(move |key| order(&format!("{key}.{number}")).order_key(key));
    let relay = outbox.relay(&shop.producer().await?).await?;
    shop.publish(&outbox, round(0)).await?;
    shop.outbox_is(&[]).await;
    relay.close().await;

    shop.cluster.broker(0).stop();
    let producer = shop.producer().await?;
    assert_eq!(producer.queues(TOPIC).await?.len(), 8, "a new client knows the absent broker");
    let _relay = outbox.relay(&producer).await?;
    shop.publish(&outbox, round(1)).await?;
    until("the others' keys", async || bodies(&shop.cluster).len() >= 20).await;
    shop.cluster.broker(0).restart()?;
    shop.outbox_is(&[]).await;

    for broker in shop.cluster.brokers() {
        let mut keys =
            Vec::from_iter(broker.messages(TOPIC).into_iter().map(|m| (m.queue_id, m.body)));
        keys.sort();
        assert_eq!(keys.len(), 8, "{keys:?}");
        for pair in keys.chunks(2) {
            assert_eq!(pair[0].0, pair[1].0, "{keys:?}");
            assert_eq!(pair[0].1.strip_suffix(b"0"), pair[1].1.strip_suffix(b"1"));
        }
    }
    Ok(())
}

#[tokio::test]
async fn with_a_selector_no_message_passes_one_that_the_broker_lost() -> Result<()> {
    let shop = Shop::new(|builder| builder.brokers(2)).await?;
    let outbox = shop.outbox().await?;
    // By its hash, "a" belongs to broker-a.
    let last = |_: &Message, queues: &[Queue]| Some(queues.len() - 1);
    let producer = Producer::builder(&client(&shop.cluster).await?, "relay").selector(last);
    let producer = producer.build().await?;
    shop.publish(&outbox, ordered("a", 0..1)).await?;
    outbox.relay(&producer).await?.close().await;
    assert_eq!(shop.cluster.broker(1).messages(TOPIC).len(), 1);
    for log in shop.cluster.queues(TOPIC) {
        log.truncate(0);
    }

    shop.publish(&outbox, ordered("a", 1..2)).await?;
    let _relay = outbox.verify_after(Duration::from_secs(3)).relay(&producer).await?;
    shop.outbox_is(&[]).await;
    assert_eq!(first_copies(&shop.cluster, "a"), ["a0", "a1"]);
    Ok(())
}

#[tokio::test]
async fn a_key_goes_on_in_order_when_its_failed_row_is_deleted_by_hand() -> Result<()> {
    let shop = Shop::new(|same| same).await?;
    let outbox = shop.outbox().await?;
    refuse(&shop, "bad");
    let _relay = outbox.relay(&shop.producer().await?).await?;
    shop.publish(&outbox, [order("a-bad").order_key("a")]).await?;
    shop.outbox_is(&["failed"]).await;
    shop.publish(&outbox, [ordered("a", 0..2), vec![order("other")]].concat()).await?;
    until("the row after them", async || bodies(&shop.cluster) == ["other"]).await;

    shop.run("DELETE FROM rktmq_outbox WHERE state = 'failed'").await?;
    shop.publish(&outbox, ordered("a", 2..3)).await?;
    shop.outbox_is(&["sent"; 4]).await;
    assert_eq!(first_copies(&shop.cluster, "a"), ["a0", "a1", "a2"]);
    Ok(())
}

#[tokio::test]
async fn keys_go_on_when_the_queues_of_their_last_messages_are_removed() -> Result<()> {
    let shop = Shop::new(|same| same).await?;
    let outbox = shop.outbox().await?;
    shop.publish(&outbox, [order("old").order_key(3)]).await?;
    outbox.relay(&shop.producer().await?).await?.close().await;
    assert_eq!(shop.cluster.messages(TOPIC)[0].queue_id, 3);

    shop.cluster.create_typed_topic(TOPIC, 2, "TRANSACTION");
    let _relay = outbox.relay(&shop.producer().await?).await?;
    shop.publish(&outbox, [order("new").order_key(3)]).await?;
    shop.outbox_is(&["sent"; 2]).await;
    Ok(())
}

#[tokio::test]
async fn relays_that_run_briefly_count_a_brokers_absence_together() -> Result<()> {
    let shop = Shop::new(|builder| builder.brokers(2)).await?;
    let outbox = shop.outbox().await?.verify_after(Duration::ZERO);
    let relay = outbox.relay(&shop.producer().await?).await?;
    shop.publish(&outbox, ordered("a", 0..1)).await?;
    shop.outbox_is(&[]).await;
    relay.close().await;

    shop.cluster.broker(0).stop();
    let relay = outbox.relay(&shop.producer().await?).await?;
    shop.publish(&outbox, ordered("a", 1..2)).await?;
    shop.outbox_is(&["failed"]).await;
    relay.close().await;

    shop.run("UPDATE rktmq_outbox_queues SET absent_ms = absent_ms - 600000").await?;
    let _relay = outbox.relay(&shop.producer().await?).await?;
    shop.outbox_is(&[]).await;
    assert_eq!(shop.cluster.broker(1).messages(TOPIC).len(), 1);
    assert!(shop.column("SELECT topic FROM rktmq_outbox_queues WHERE absent_ms").await.is_empty());
    Ok(())
}
