//! When a sent message counts as delivered, as lost, or as neither.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::time::Duration;

use anyhow::Result;
use rktmq_testkit::{Fault, QueueLog, RequestCode, ResponseCode};
use rktmq_transaction::sqlx::Sqlite;
use rktmq_transaction::{Interceptor, Message, Outbox, Producer, Refusal};

use crate::shop::Shop;
use crate::support::*;

/// A message of the key "a" is in its queue, and its row is `sent`.
async fn one_sent() -> Result<(Shop, Outbox<Sqlite>, QueueLog)> {
    let shop = Shop::new(|same| same).await?;
    let outbox = shop.outbox().await?;
    shop.publish(&outbox, ordered("a", 0..1)).await?;
    outbox.relay(&shop.producer().await?).await?.close().await;
    let log = shop.cluster.queues(TOPIC).into_iter().find(|log| log.bounds().1 == 1).unwrap();
    Ok((shop, outbox, log))
}

fn pulls(shop: &Shop) -> usize {
    shop.cluster.broker(0).requests_of(RequestCode::PULL_MESSAGE).len()
}

#[tokio::test]
async fn a_message_that_the_brokers_index_does_not_show_yet_is_not_sent_again() -> Result<()> {
    let (shop, outbox, log) = one_sent().await?;
    let stored = shop.cluster.messages(TOPIC).remove(0);
    log.truncate(0);
    let _relay = outbox.relay(&shop.producer().await?).await?;
    shop.publish(&outbox, ordered("a", 1..2)).await?;
    until("three looks", async || pulls(&shop) >= 3 || !bodies(&shop.cluster).is_empty()).await;

    log.put_stored(stored);
    shop.outbox_is(&["sent"; 2]).await;
    assert_eq!(bodies(&shop.cluster), ["a0", "a1"]);
    Ok(())
}

#[tokio::test]
async fn after_a_long_stop_a_failed_look_or_a_passing_denial_decides_nothing() -> Result<()> {
    for (code, is_lost) in
        [(ResponseCode::SYSTEM_ERROR, false), (ResponseCode::NO_PERMISSION, true)]
    {
        let (shop, outbox, log) = one_sent().await?;
        if is_lost {
            log.truncate(0);
        }
        shop.age_sent_rows().await?;
        let broker = shop.cluster.broker(0);
        broker.fail_requests(RequestCode::PULL_MESSAGE, [Fault::error(code, "")]);
        let outbox = outbox.verify_after(Duration::from_secs(2));
        let _relay = outbox.relay(&shop.producer().await?).await?;
        shop.outbox_is(&[]).await;
        assert_eq!(bodies(&shop.cluster), ["a0"], "{code:?}");
        assert!(pulls(&shop) >= 2);
    }
    Ok(())
}

#[tokio::test]
async fn a_message_that_has_expired_since_is_not_sent_again() -> Result<()> {
    let (shop, outbox, log) = one_sent().await?;
    log.put(order("later"));
    log.expire_before(1);
    let _relay = outbox.verify_after(Duration::ZERO).relay(&shop.producer().await?).await?;
    shop.outbox_is(&[]).await;
    assert_eq!(log.bounds(), (1, 2));
    Ok(())
}

#[tokio::test]
async fn a_message_that_is_never_found_is_parked_and_holds_up_no_key() -> Result<()> {
    let shop = Shop::new(|same| same).await?;
    let (outbox, producer) = (shop.outbox().await?, shop.producer().await?);
    let ids = shop.publish(&outbox, ordered("a", 0..1)).await?;
    outbox.relay(&producer).await?.close().await;
    // This broker shows another message in the place of each.
    let other = client(&shop.cluster).await?;
    let queue = producer.send(order("other").order_key("a")).await?.queue().clone();
    let record = other.pull(TOPIC, &queue, 1, 1).await?.messages.remove(0);
    let log = shop.cluster.queues(TOPIC).remove(queue.id as usize);
    let replace = async || {
        log.truncate(log.bounds().1 - 1);
        log.put_stored(record.clone());
        shop.age_sent_rows().await
    };
    log.truncate(1);
    let outbox = outbox.verify_after(Duration::from_secs(2));
    let mut copies = 0;
    while shop.outbox_states().await == ["sent"] {
        copies += 1;
        assert!(copies < 12, "it is sent for ever");
        replace().await?;
        let relay = outbox.relay(&producer).await?;
        let failures = "SELECT CAST(failures AS TEXT) FROM rktmq_outbox WHERE state <> 'ready'";
        until("the verdict", async || shop.column(failures).await == [copies.to_string()]).await;
        relay.close().await;
    }
    let failed = outbox.failed(9).await?;
    assert!(failed[0].id == ids[0] && failed[0].error.contains("not found"), "{failed:?}");

    let _relay = outbox.relay(&producer).await?;
    shop.publish(&outbox, ordered("a", 1..2)).await?;
    shop.outbox_is(&["failed"]).await;
    assert!(outbox.retry(&ids[0]).await?);
    shop.outbox_is(&[]).await;
    Ok(())
}

/// Counts its calls, and moves or delays each message.
#[derive(Clone, Default)]
struct Mover(Arc<AtomicUsize>);

impl Interceptor for Mover {
    fn before_send(&self, message: &mut Message) -> Result<(), Refusal> {
        self.0.fetch_add(1, SeqCst);
        *message = match &message.body()[..] {
            b"move" => Message::new("moved", "move"),
            b"delay" => message.clone().deliver_after(Duration::from_millis(10)),
            _ => return Err("censored".into()),
        };
        Ok(())
    }
}

#[tokio::test]
async fn a_message_that_an_interceptor_moves_or_delays_is_sent_once() -> Result<()> {
    for is_added_first in [true, false] {
        let shop = Shop::new(|builder| builder.topic("moved", 1).topic("plain", 1)).await?;
        let outbox = shop.outbox().await?.verify_after(Duration::from_millis(200));
        let mover = Mover::default();
        let producer = Producer::builder(&client(&shop.cluster).await?, "relay");
        let producer = producer.interceptor(mover.clone()).build().await?;
        let messages = [Message::new("plain", "move"), Message::new("plain", "delay")];
        if is_added_first {
            shop.publish(&outbox, messages.clone()).await?;
        }
        let _relay = outbox.relay(&producer).await?;
        if !is_added_first {
            shop.publish(&outbox, messages).await?;
        }
        shop.outbox_is(&[]).await;
        let sends = shop.cluster.broker(0).sends().len();
        assert_eq!((sends, mover.0.load(SeqCst), shop.cluster.messages("moved").len()), (2, 2, 1));

        let error = shop.publish(&outbox, [order("other")]).await.unwrap_err();
        assert!(error.to_string().contains("censored"), "{error}");
    }
    Ok(())
}
