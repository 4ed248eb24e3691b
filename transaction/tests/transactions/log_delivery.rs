//! What the transaction log does between the SQL commit and the proof of delivery.

use std::time::Duration;

use anyhow::Result;
use rktmq_testkit::{Fault, RequestCode, ResponseCode};
use rktmq_transaction::{Client, LoggedProducer, TransactionProducer, TransactionState, sqlx};

use crate::shop::Shop;
use crate::support::*;

#[tokio::test]
async fn a_confirmed_message_that_the_broker_lost_is_sent_again() -> Result<()> {
    let shop = Shop::new(|same| same).await?;
    let producer = shop.process().await?;
    let transaction = producer.begin(order("paid")).await?;
    let id = transaction.id().clone();
    transaction.commit(shop.work().await?).await?;
    // A copy that is found at once proves nothing: it may not be flushed.
    producer.upkeep().await?;
    lose_messages(&shop.cluster);

    shop.age_rows().await?;
    assert_eq!(producer.upkeep().await?.resent, 1);
    assert!(matches!(&shop.cluster.messages(TOPIC)[..], [copy] if copy.id() == id.as_str()));

    shop.age_rows().await?;
    assert_eq!(producer.upkeep().await?.resent, 0);
    assert_eq!(shop.states().await, ["delivered"]);
    Ok(())
}

#[tokio::test]
async fn a_commit_finishes_when_its_caller_goes_away() -> Result<()> {
    let shop = Shop::new(|same| same).await?;
    let (producer, broker) = (shop.process().await?, shop.cluster.broker(0));
    broker.fail_requests(RequestCode::END_TRANSACTION, [Fault::delay(Duration::from_millis(200))]);
    let commit = producer.begin(order("paid")).await?.commit(shop.work().await?);
    tokio::select! {
        biased;
        () = until("the decision", async || !ends(&broker).is_empty()) => {}
        _ = commit => panic!("the commit did not wait for the broker"),
    }
    producer.close().await;

    shop.age_rows().await?;
    shop.process().await?;
    assert_eq!(shop.counts().await, (1, 1));
    Ok(())
}

#[tokio::test]
async fn a_lazy_client_starts_while_the_cluster_is_down() -> Result<()> {
    let shop = Shop::new(|same| same).await?;
    let (name_server, broker) = (shop.cluster.name_servers().remove(0), shop.cluster.broker(0));
    name_server.stop();
    broker.stop();
    let client = Client::builder(shop.cluster.name_server()).transport(shop.cluster.transport());
    let builder = LoggedProducer::builder(&client.connect_lazy()?, GROUP, shop.log());
    let producer = builder.topics([TOPIC]).build().await?;

    name_server.restart()?;
    broker.restart()?;
    producer.begin(order("paid")).await?.commit(shop.work().await?).await?;
    assert_eq!(shop.counts().await, (1, 1));
    Ok(())
}

#[tokio::test]
async fn a_slow_transaction_behind_the_proxy_is_delivered_at_its_commit_and_once() -> Result<()> {
    let shop = Shop::new(|builder| builder.proxy()).await?;
    let producer = shop.process().await?;
    let slow = producer.begin(order("paid")).await?;
    assert_eq!(shop.cluster.check_transactions(), 1);
    // Time for an "unknown" to arrive, which would use up the proxy's note of the check.
    tokio::time::sleep(Duration::from_millis(100)).await;
    slow.commit(shop.work().await?).await?;
    assert_eq!(shop.counts().await, (1, 1));

    shop.age_rows().await?;
    assert_eq!(producer.upkeep().await?.resent, 0);
    Ok(())
}

#[tokio::test]
async fn thousands_of_checks_at_once_are_all_answered() -> Result<()> {
    const COUNT: usize = 2500;
    let shop = Shop::new(|same| same).await?;
    let producer = shop.process().await?;
    for _ in 0..COUNT {
        drop(producer.begin(order("dropped")).await?);
    }
    // The lock holds up the first checks until the last has arrived.
    let write_lock = shop.work().await?;
    assert_eq!(shop.cluster.check_transactions(), COUNT);
    tokio::time::sleep(Duration::from_millis(500)).await;
    write_lock.rollback().await?;
    until("the rollbacks", async || shop.cluster.half_messages().is_empty()).await;
    Ok(())
}

#[tokio::test]
async fn an_account_that_may_not_read_is_not_made_to_send_for_ever() -> Result<()> {
    let shop = Shop::new(|same| same).await?;
    shop.cluster.broker(0).script(|request| {
        let is_read = request.request_code() == RequestCode::PULL_MESSAGE;
        is_read.then(|| Fault::error(ResponseCode::NO_PERMISSION, ""))
    });
    // A denial is believed once it has lasted ten times this.
    let log = shop.log().verify_after(Duration::ZERO);
    let producer =
        LoggedProducer::builder(&client(&shop.cluster).await?, GROUP, log).build().await?;
    producer.begin(order("paid")).await?.commit(shop.work().await?).await?;
    assert_eq!((producer.upkeep().await?.resent, shop.counts().await), (0, (1, 1)));
    assert_eq!(shop.states().await, ["delivered"]);
    Ok(())
}

#[tokio::test]
async fn a_checker_may_use_a_pool_that_it_has_captured() -> Result<()> {
    let shop = Shop::new(|same| same).await?;
    let pool = shop.pool.clone();
    let checker = async move |_| {
        let order = sqlx::query("SELECT id FROM orders").fetch_optional(&pool).await?;
        Ok(if order.is_some() { TransactionState::Commit } else { TransactionState::Unknown })
    };
    let builder = TransactionProducer::builder(&client(&shop.cluster).await?, GROUP, checker);
    let producer = builder.build().await?;
    drop(producer.begin(order("paid")).await?);
    shop.work().await?.commit().await?;
    check(&shop.cluster).await;
    assert_eq!(shop.counts().await, (1, 1));
    Ok(())
}
