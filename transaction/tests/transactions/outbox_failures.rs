//! The outbox when brokers refuse or lose messages, and when relays come and go.

use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

use anyhow::Result;
use rktmq_testkit::{Fault, RequestCode, ResponseCode};
use rktmq_transaction::{ErrorKind, Interceptor, Message, Producer, Refusal};

use crate::shop::{Shop, refuse};
use crate::support::*;

#[tokio::test]
async fn a_refused_message_holds_up_only_its_key_until_it_is_retried() -> Result<()> {
    let shop = Shop::new(|same| same).await?;
    let (outbox, is_refused) = (shop.outbox().await?, refuse(&shop, "a-bad"));
    // More followers than the relay ever loads, and "e" shares their queue.
    let bad = order("a-bad").order_key("a");
    let messages = [vec![bad.clone()], ordered("a", 0..3500), ordered("e", 0..2)].concat();
    let ids = shop.publish(&outbox, messages).await?;
    let _relay = outbox.relay(&shop.producer().await?).await?;
    until("the other key", async || outbox.backlog().await.unwrap().messages == 3501).await;
    assert_eq!((bodies(&shop.cluster).len(), first_copies(&shop.cluster, "e").len()), (2, 2));

    let [failed] = &outbox.failed(10).await?[..] else { panic!("not one failed message") };
    assert_eq!((&failed.id, &failed.message), (&ids[0], &Some(bad.id(&ids[0]))));
    assert!(failed.failures > 0 && failed.error.contains("\"no\""), "{failed:?}");
    assert_eq!(outbox.backlog().await?.failed, 1);

    shop.run("UPDATE rktmq_outbox SET due_ms = 9000000000000 WHERE state = 'failed'").await?;
    is_refused.store(false, SeqCst);
    assert!(!outbox.retry(&ids[1]).await? && outbox.retry(&ids[0]).await?);
    until("the key", async || outbox.backlog().await.unwrap().messages == 0).await;
    let expected = (0..3500).map(|number| format!("a{number}"));
    assert!(
        first_copies(&shop.cluster, "a")
            .into_iter()
            .eq(["a-bad".into()].into_iter().chain(expected))
    );
    Ok(())
}

#[tokio::test]
async fn discarding_a_message_lets_its_key_go_on() -> Result<()> {
    struct Censor;
    impl Interceptor for Censor {
        fn before_send(&self, message: &mut Message) -> Result<(), Refusal> {
            if message.body() == "a1" { Err("censored".into()) } else { Ok(()) }
        }
    }
    let shop = Shop::new(|same| same).await?;
    let outbox = shop.outbox().await?;
    // No interceptor is known yet, so this refusal comes in the relay, before admission.
    let ids = shop.publish(&outbox, ordered("a", 0..3)).await?;
    let producer = Producer::builder(&client(&shop.cluster).await?, "relay").interceptor(Censor);
    let _relay = outbox.relay(&producer.build().await?).await?;
    shop.outbox_is(&["sent", "failed", "ready"]).await;

    assert!(!outbox.discard(&ids[2]).await? && outbox.discard(&ids[1]).await?);
    shop.outbox_is(&["sent", "sent"]).await;
    assert_eq!(bodies(&shop.cluster), ["a0", "a2"]);
    Ok(())
}

#[tokio::test]
async fn a_missing_topic_and_a_damaged_row_hold_up_nothing_else() -> Result<()> {
    let shop = Shop::new(|same| same).await?;
    let outbox = shop.outbox().await?;
    let early = |body: &'static str| Message::new("later", body).order_key("a");
    shop.publish(&outbox, [early("1"), early("2"), order("damaged"), order("fine")]).await?;
    shop.run("UPDATE rktmq_outbox SET properties = X'FF' WHERE seq = 3").await?;
    let _relay = outbox.relay(&shop.producer().await?).await?;
    shop.outbox_is(&["failed", "ready", "failed", "sent"]).await;
    assert!(outbox.failed(10).await?[1].error.contains("damaged"));

    shop.cluster.create_topic("later", 1);
    shop.outbox_is(&["sent", "sent", "failed", "sent"]).await;
    assert!(shop.cluster.messages("later").iter().map(|message| &message.body).eq(["1", "2"]));
    Ok(())
}

#[tokio::test]
async fn a_broker_that_is_down_holds_up_only_its_own_keys() -> Result<()> {
    let shop = Shop::new(|builder| builder.brokers(2)).await?;
    let outbox = shop.outbox().await?;
    let _relay = outbox.relay(&shop.producer().await?).await?;
    // Of eight queues, "a" picks one of broker-a and "e" one of broker-b.
    shop.publish(&outbox, [ordered("a", 0..1), ordered("e", 0..1)].concat()).await?;
    shop.outbox_is(&["sent", "sent"]).await;
    shop.cluster.broker(0).stop();
    shop.publish(&outbox, [ordered("a", 1..3), ordered("e", 1..2)].concat()).await?;
    shop.outbox_is(&["sent", "sent", "failed", "ready", "sent"]).await;

    shop.cluster.broker(0).restart()?;
    shop.outbox_is(&["sent"; 5]).await;
    assert_eq!(first_copies(&shop.cluster, "a"), ["a0", "a1", "a2"]);
    Ok(())
}

#[tokio::test]
async fn a_relay_that_starts_while_a_broker_is_away_moves_no_key() -> Result<()> {
    let shop = Shop::new(|builder| builder.brokers(2)).await?;
    let outbox = shop.outbox().await?;
    shop.publish(&outbox, ordered("a", 0..1)).await?;
    outbox.relay(&shop.producer().await?).await?.close().await;
    shop.cluster.broker(0).stop();

    shop.publish(&outbox, [ordered("a", 1..2), vec![order("unordered")]].concat()).await?;
    let _relay = outbox.relay(&shop.producer().await?).await?;
    shop.outbox_is(&["sent", "failed", "sent"]).await;
    assert!(outbox.failed(1).await?[0].error.contains("broker-a"));
    shop.cluster.broker(0).restart()?;
    shop.outbox_is(&["sent"; 3]).await;
    assert!(shop.cluster.broker(0).messages(TOPIC).iter().map(|m| &m.body).eq(["a0", "a1"]));
    Ok(())
}

#[tokio::test]
async fn a_relay_whose_lease_was_taken_repeats_nothing_while_it_finds_out() -> Result<()> {
    let shop = Shop::new(|same| same).await?;
    let outbox = shop.outbox().await?;
    let relay = outbox.relay(&shop.producer().await?).await?;
    shop.run("UPDATE rktmq_outbox_lease SET owner = 1").await?;
    shop.publish(&outbox, [order("once")]).await?;
    until("its notice", async || !relay.is_active()).await;
    // It sent the row and could not mark it, so it had every chance to send it again.
    assert_eq!(bodies(&shop.cluster), ["once"]);
    shop.outbox_is(&["ready"]).await;
    Ok(())
}

#[tokio::test]
async fn a_message_that_the_broker_lost_is_sent_again_under_its_id() -> Result<()> {
    let shop = Shop::new(|same| same).await?;
    let (outbox, producer) = (shop.outbox().await?, shop.producer().await?);
    let queue = producer.queues(TOPIC).await?.remove(0);
    let ids = shop.publish(&outbox, [order("lost").queue(queue.clone())]).await?;
    outbox.relay(&producer).await?.close().await;
    lose_messages(&shop.cluster);
    producer.send(order("in its place").queue(queue)).await?;

    let _relay = outbox.verify_after(Duration::ZERO).relay(&producer).await?;
    shop.outbox_is(&[]).await;
    assert_eq!(bodies(&shop.cluster), ["in its place", "lost"]);
    assert_eq!(shop.cluster.messages(TOPIC)[1].id(), ids[0].as_str());
    Ok(())
}

#[tokio::test]
async fn no_message_passes_an_earlier_one_that_the_broker_lost() -> Result<()> {
    let shop = Shop::new(|same| same).await?;
    let (outbox, producer) = (shop.outbox().await?, shop.producer().await?);
    let relay = outbox.relay(&producer).await?;
    shop.publish(&outbox, ordered("a", 0..2)).await?;
    shop.outbox_is(&["sent"; 2]).await;

    // The next message is in the producer's hands while the broker restarts without its tail.
    let sends = shop.cluster.broker(0).sends().len();
    shop.cluster.broker(0).fail_sends([Fault::hang()]);
    shop.publish(&outbox, ordered("a", 2..3)).await?;
    until("its request", async || shop.cluster.broker(0).sends().len() > sends).await;
    shop.cluster.broker(0).stop();
    lose_messages(&shop.cluster);
    shop.cluster.broker(0).restart()?;
    shop.outbox_is(&["sent"; 3]).await;
    assert_eq!(first_copies(&shop.cluster, "a"), ["a0", "a1", "a2"]);

    // The next relay knows only what the table says.
    relay.close().await;
    replace_messages(&shop.cluster);
    shop.publish(&outbox, ordered("a", 3..4)).await?;
    let _relay = outbox.relay(&producer).await?;
    shop.outbox_is(&["sent"; 4]).await;
    assert_eq!(first_copies(&shop.cluster, "a"), ["a0", "a1", "a2", "a3"]);
    Ok(())
}

#[tokio::test]
async fn an_account_that_may_not_read_still_gets_its_messages_out_once() -> Result<()> {
    let shop = Shop::new(|same| same).await?;
    shop.cluster.broker(0).script(|request| {
        let is_read = request.request_code() == RequestCode::PULL_MESSAGE;
        is_read.then(|| Fault::error(ResponseCode::NO_PERMISSION, ""))
    });
    let (outbox, producer) = (shop.outbox().await?, shop.producer().await?);
    shop.publish(&outbox, ordered("a", 0..1)).await?;
    outbox.relay(&producer).await?.close().await;
    shop.publish(&outbox, ordered("a", 1..2)).await?;
    let _relay = outbox.verify_after(Duration::ZERO).relay(&producer).await?;
    shop.outbox_is(&[]).await;
    assert_eq!(bodies(&shop.cluster), ["a0", "a1"]);
    Ok(())
}

#[tokio::test]
async fn the_relay_and_the_application_share_no_paused_key() -> Result<()> {
    let shop = Shop::new(|same| same).await?;
    let (outbox, producer) = (shop.outbox().await?, shop.producer().await?);
    refuse(&shop, "bad");
    producer.enqueue(order("b-bad").order_key("b")).await?.await.unwrap_err();
    let _relay = outbox.relay(&producer).await?;
    shop.publish(&outbox, [order("a-bad").order_key("a"), order("b0").order_key("b")]).await?;
    shop.outbox_is(&["failed", "sent"]).await;

    let error = producer.enqueue(order("b-mine").order_key("b")).await.unwrap_err();
    assert_eq!(error.kind(), ErrorKind::EarlierFailed);
    producer.send(order("a-mine").order_key("a")).await?;
    Ok(())
}

#[tokio::test]
async fn one_relay_sends_and_another_takes_over() -> Result<()> {
    let shop = Shop::new(|same| same).await?;
    let (outbox, closing) = (shop.outbox().await?, shop.producer().await?);
    let first = outbox.relay(&shop.producer().await?).await?;
    let second = outbox.relay(&closing).await?;
    assert!(first.is_active() && !second.is_active());
    shop.publish(&outbox, ordered("a", 0..1)).await?;
    shop.outbox_is(&["sent"]).await;

    drop(first);
    until("the takeover", async || second.is_active()).await;
    // A relay whose producer is closed gives way too.
    let third = outbox.relay(&shop.producer().await?).await?;
    closing.close().await?;
    shop.publish(&outbox, ordered("a", 1..2)).await?;
    shop.outbox_is(&["sent"; 2]).await;
    assert!(third.is_active() && !second.is_active());

    // As if it had been frozen while another relay took the lease, and that one then died.
    shop.run("UPDATE rktmq_outbox_lease SET owner = 1, expires_ms = expires_ms + 3000").await?;
    until("its notice", async || !third.is_active()).await;
    shop.publish(&outbox, ordered("a", 2..3)).await?;
    shop.run("UPDATE rktmq_outbox_lease SET expires_ms = 0").await?;
    shop.outbox_is(&["sent"; 3]).await;
    assert_eq!(bodies(&shop.cluster), ["a0", "a1", "a2"]);
    Ok(())
}

#[tokio::test]
async fn results_that_could_not_be_noted_are_noted_later_and_nothing_is_repeated() -> Result<()> {
    let shop = Shop::new(|same| same).await?;
    let outbox = shop.outbox().await?;
    let _relay = outbox.relay(&shop.producer().await?).await?;
    shop.run(
        "CREATE TRIGGER down BEFORE UPDATE ON rktmq_outbox
         BEGIN INSERT INTO orders VALUES (NULL); SELECT RAISE(FAIL, 'down'); END",
    )
    .await?;
    shop.publish(&outbox, ordered("a", 0..2)).await?;
    until("three failed statements", async || shop.counts().await.0 >= 3).await;
    shop.run("DROP TRIGGER down").await?;
    shop.outbox_is(&["sent"; 2]).await;
    assert_eq!(bodies(&shop.cluster), ["a0", "a1"]);
    Ok(())
}

#[tokio::test]
async fn a_relay_that_loses_its_lease_during_an_audit_takes_it_again() -> Result<()> {
    let shop = Shop::new(|same| same).await?;
    let (outbox, producer) = (shop.outbox().await?, shop.producer().await?);
    shop.publish(&outbox, ordered("a", 0..1)).await?;
    outbox.relay(&producer).await?.close().await;
    replace_messages(&shop.cluster);
    let _relay = outbox.relay(&producer).await?;
    shop.run("UPDATE rktmq_outbox_lease SET owner = 1, expires_ms = 0").await?;
    shop.publish(&outbox, ordered("a", 1..2)).await?;
    shop.outbox_is(&["sent"; 2]).await;
    assert_eq!(first_copies(&shop.cluster, "a"), ["a0", "a1"]);
    Ok(())
}
