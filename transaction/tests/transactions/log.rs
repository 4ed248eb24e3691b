//! The transaction log, on SQLite. The crash test stages the races on the other databases.

use std::time::Duration;

use anyhow::Result;
use rktmq_testkit::{Fault, RequestCode, ResponseCode};
use rktmq_transaction::sqlx::{self, sqlite::SqlitePoolOptions};
use rktmq_transaction::{Client, CommitError, LoggedProducer, Message, Queue, Settlement};
use rktmq_transaction::{TransactionLog, TransactionState};

use crate::shop::Shop;
use crate::support::*;

const FORMAT_1: &str = include_str!("format_1.sql");

#[tokio::test]
async fn the_message_follows_the_sql_transaction() -> Result<()> {
    let shop = Shop::new(|same| same).await?;
    let producer = shop.process().await?;
    let paid = producer.begin(order("paid")).await?;
    assert_eq!(paid.commit(shop.work().await?).await?, Settlement::Confirmed);
    assert_eq!(producer.begin(order("declined")).await?.rollback().await, Settlement::Confirmed);
    drop((producer.begin(order("dropped")).await?, shop.work().await?));

    assert_eq!(check(&shop.cluster).await, 1);
    assert_eq!((shop.counts().await, bodies(&shop.cluster)), ((1, 1), vec!["paid".into()]));
    assert_eq!(shop.states().await, ["fenced", "sent"]);
    assert!(shop.cluster.half_messages().is_empty());
    Ok(())
}

#[tokio::test]
async fn a_check_delivers_a_commit_that_the_broker_missed() -> Result<()> {
    let shop = Shop::new(|same| same).await?;
    let producer = shop.process().await?;
    shop.unheard(&producer, order("paid")).await?;
    assert_eq!((shop.counts().await, producer.upkeep().await?.resent), ((1, 0), 0));
    check(&shop.cluster).await;
    shop.verify(&producer).await?;
    assert_eq!(shop.counts().await, (1, 1));
    Ok(())
}

#[tokio::test]
async fn a_check_in_another_process_fences_the_transaction() -> Result<()> {
    let shop = Shop::new(|same| same).await?;
    let (slow, _other) = (shop.process().await?, shop.process().await?);
    let transaction = slow.begin(order("paid")).await?;
    while check(&shop.cluster).await > 0 {}
    let error = transaction.commit(shop.work().await?).await.unwrap_err();
    assert!(matches!(error, CommitError::Fenced), "{error}");
    assert_eq!(shop.counts().await, (0, 0));
    Ok(())
}

#[tokio::test]
async fn a_transaction_that_outlives_its_fence_is_still_delivered() -> Result<()> {
    let shop = Shop::new(|builder| builder.proxy()).await?;
    let (slow, other) = (shop.process().await?, shop.process().await?);
    let transaction = slow.begin(order("paid")).await?;
    // Through the proxy, the process that runs the transaction does not answer.
    shop.cluster.check_transactions();
    shop.cluster.check_transactions();
    until("the rollback", async || shop.cluster.half_messages().is_empty()).await;
    shop.age_rows().await?;
    assert_eq!(other.upkeep().await?.pruned, 1);

    transaction.commit(shop.work().await?).await?;
    assert_eq!((check(&shop.cluster).await, shop.counts().await), (0, (1, 0)));
    // The place is written in the background, and must be in the row before that is aged.
    shop.sent().await;
    shop.age_rows().await?;
    assert_eq!(other.upkeep().await?.resent, 1);
    check(&shop.cluster).await;
    shop.verify(&other).await?;
    assert_eq!(shop.counts().await, (1, 1));
    Ok(())
}

#[tokio::test]
async fn a_failed_sql_commit_rolls_the_message_back() -> Result<()> {
    let shop = Shop::new(|same| same).await?;
    let producer = shop.process().await?;
    shop.run("CREATE TABLE items (id INT REFERENCES orders DEFERRABLE INITIALLY DEFERRED)").await?;
    let mut sql = shop.work().await?;
    sqlx::query("INSERT INTO items VALUES (9)").execute(&mut *sql).await?;
    let error = producer.begin(order("paid")).await?.commit(sql).await.unwrap_err();
    assert!(matches!(error, CommitError::RolledBack(_)), "{error}");
    assert_eq!((shop.counts().await, shop.cluster.half_messages().len()), ((0, 0), 0));
    assert!(!shop.states().await.contains(&"committed".into()));
    Ok(())
}

#[tokio::test]
async fn a_transaction_that_ended_early_is_not_called_rolled_back() -> Result<()> {
    let shop = Shop::new(|same| same).await?;
    let producer = shop.process().await?;
    let mut sql = shop.work().await?;
    // The error ends the transaction and is ignored, so the next statement commits by itself.
    let fault = sqlx::query("INSERT OR ROLLBACK INTO orders VALUES (1)");
    fault.execute(&mut *sql).await.unwrap_err();
    sqlx::query("INSERT INTO orders VALUES (2)").execute(&mut *sql).await?;
    let error = producer.begin(order("paid")).await?.commit(sql).await.unwrap_err();
    assert!(matches!(error, CommitError::EndedEarly), "{error}");
    assert_eq!((shop.counts().await, shop.cluster.half_messages().len()), ((1, 0), 0));
    assert!(shop.states().await.is_empty());
    Ok(())
}

#[tokio::test]
async fn a_connection_that_does_not_answer_is_given_up() -> Result<()> {
    let shop = Shop::new(|same| same).await?;
    let patient = (*shop.pool.connect_options()).clone().busy_timeout(Duration::from_secs(60));
    let pool = SqlitePoolOptions::new().max_connections(1).connect_with(patient).await?;
    let log = TransactionLog::new(&pool).upkeep_interval(Duration::MAX);
    let builder = LoggedProducer::builder(&client(&shop.cluster).await?, GROUP, log);
    let producer = builder.check_timeout(Duration::from_secs(2)).build().await?;
    producer.begin(order("paid")).await?.commit(shop.work().await?).await?;
    shop.sent().await;
    shop.age_rows().await?;

    let _write_lock = shop.work().await?;
    let error = producer.upkeep().await.unwrap_err();
    assert!(error.to_string().contains("did not answer"), "{error}");
    // The pool's only place is free again.
    sqlx::query("SELECT 1").execute(&pool).await?;
    Ok(())
}

#[tokio::test]
async fn recovery_waits_while_checks_are_dropped() -> Result<()> {
    let shop = Shop::new(|same| same).await?;
    let builder = LoggedProducer::builder(&client(&shop.cluster).await?, GROUP, shop.log());
    let swamped = builder.check_concurrency(1).check_backlog(1).build().await?;
    for _ in 0..5 {
        shop.unheard(&swamped, order("paid")).await?;
    }
    // The lock holds up the first check, and the send's reply comes after the last.
    let write_lock = shop.work().await?;
    assert_eq!(shop.cluster.check_transactions(), 5);
    swamped.begin(order("declined")).await?.rollback().await;
    write_lock.rollback().await?;
    shop.age_rows().await?;
    assert_eq!(swamped.upkeep().await?.resent, 0);

    swamped.close().await;
    shop.process().await?;
    assert!(!shop.states().await.contains(&"committed".into()));
    Ok(())
}

#[tokio::test]
async fn recovery_drops_the_immunity_from_checks() -> Result<()> {
    let shop = Shop::new(|same| same).await?;
    let (producer, immunity) = (shop.process().await?, "CHECK_IMMUNITY_TIME_IN_SECONDS");
    shop.unheard(&producer, order("paid").property(immunity, "600")).await?;
    shop.age_rows().await?;
    assert_eq!(producer.upkeep().await?.resent, 1);
    assert_eq!(shop.cluster.half_messages()[0].properties().get(immunity), Some("600"));
    assert_eq!(shop.cluster.messages(TOPIC)[0].properties().get(immunity), None);
    Ok(())
}

#[tokio::test]
async fn a_commit_of_unknown_outcome_tells_the_broker_nothing() -> Result<()> {
    let shop = Shop::new(|same| same).await?;
    let producer = shop.process().await?;
    shop.run(
        "CREATE TABLE items (id INT REFERENCES orders DEFERRABLE INITIALLY DEFERRED);
         CREATE TRIGGER down BEFORE INSERT ON rktmq_transactions WHEN NEW.state = 'fenced'
         BEGIN SELECT RAISE(FAIL, 'down'); END",
    )
    .await?;
    let mut sql = shop.work().await?;
    sqlx::query("INSERT INTO items VALUES (9)").execute(&mut *sql).await?;
    let error = producer.begin(order("paid")).await?.commit(sql).await.unwrap_err();
    assert!(matches!(error, CommitError::Unknown(_)), "{error}");
    assert!(ends(&shop.cluster.broker(0)).is_empty());

    // Without a fence there is no rollback.
    check(&shop.cluster).await;
    assert_eq!(shop.cluster.half_messages().len(), 1);
    shop.run("DROP TRIGGER down").await?;
    check(&shop.cluster).await;
    assert_eq!((shop.counts().await, shop.cluster.half_messages().len()), ((0, 0), 0));
    Ok(())
}

#[tokio::test]
async fn recovery_sends_the_whole_message_once_after_the_broker_gave_up() -> Result<()> {
    let shop = Shop::new(|builder| builder.max_checks(1)).await?;
    let message = order(&"paid\0".repeat(2000)).tag("t").key("a").key("b").property("市", "杭\0州");
    let crashed = shop.process().await?;
    shop.unheard(&crashed, message.clone().queue(Queue::new("broker-a", 2))).await?;
    let left = crashed.close().await;
    assert_eq!((left.undelivered, left.unverified), (Some(1), Some(0)));
    assert_eq!((check(&shop.cluster).await, check(&shop.cluster).await), (0, 0));
    let id = shop.cluster.discarded_messages()[0].id().to_owned();

    let (one, two) = (shop.process().await?, shop.process().await?);
    shop.age_rows().await?;
    let (one, two) = tokio::try_join!(one.upkeep(), two.upkeep())?;
    assert_eq!((one.resent + two.resent, shop.counts().await), (1, (1, 1)));
    let stored = &shop.cluster.messages(TOPIC)[0];
    assert_eq!((stored.id(), stored.queue_id, stored.to_message()), (&*id, 2, message));
    assert_eq!(shop.states().await, ["sent"]);
    Ok(())
}

#[tokio::test]
async fn a_message_that_cannot_be_sent_again_is_kept_and_holds_up_no_other() -> Result<()> {
    let shop = Shop::new(|builder| builder.topic("refunds", 1)).await?;
    let producer = shop.process().await?;
    shop.unheard(&producer, Message::new("refunds", "refunded")).await?;
    shop.unheard(&producer, order("paid")).await?;
    let illegal = Fault::error(ResponseCode::MESSAGE_ILLEGAL, "");
    let refuse =
        move |send: &rktmq_testkit::Frame| (send.body == "refunded").then(|| illegal.clone());
    shop.cluster.broker(0).script_sends(refuse);
    shop.age_rows().await?;
    let done = producer.upkeep().await?;
    assert_eq!((done.resent, done.failed), (1, 1));
    assert_eq!(shop.states().await, ["committed", "sent"]);
    Ok(())
}

#[tokio::test]
async fn pruning_shrinks_the_table_and_late_checks_stay_right() -> Result<()> {
    let shop = Shop::new(|same| same).await?;
    let producer = shop.process().await?;
    // A retried send leaves a second half, whose check comes after the row is gone.
    shop.cluster.broker(0).fail_sends([Fault::disconnect().after_storing()]);
    for _ in 0..150 {
        producer.begin(order("paid")).await?.commit(shop.work().await?).await?;
    }
    drop(producer.begin(order("dropped")).await?);
    assert_eq!((producer.upkeep().await?.pruned, shop.states().await.len()), (0, 150));
    shop.age_rows().await?;
    assert_eq!(producer.upkeep().await?.delivered, 150);
    shop.age_rows().await?;
    shop.unheard(&producer, order("late")).await?;
    assert_eq!(producer.upkeep().await?.pruned, 150);
    assert_eq!(shop.states().await, ["committed"]);

    assert_eq!(check(&shop.cluster).await, 3);
    assert_eq!((shop.counts().await, shop.cluster.half_messages().len()), ((151, 151), 0));
    assert!(!bodies(&shop.cluster).contains(&"dropped".into()));
    Ok(())
}

#[tokio::test]
async fn through_the_proxy_only_reading_the_message_back_settles_it() -> Result<()> {
    let shop = Shop::new(|builder| builder.proxy().brokers(2)).await?;
    let (producer, proxy) = (shop.process().await?, shop.cluster.proxy().unwrap());
    let paid = order("paid").queue(Queue::new("broker-b", 1));
    let settlement = producer.begin(paid).await?.commit(shop.work().await?).await?;
    assert_eq!(settlement, Settlement::LeftToCheck);

    // The proxy reports success for an answer that it loses, too.
    proxy.fail_requests(RequestCode::END_TRANSACTION, [Fault::body("")]);
    check(&shop.cluster).await;
    shop.sent().await;
    assert_eq!(shop.counts().await, (1, 0));
    shop.age_rows().await?;
    let done = producer.upkeep().await?;
    assert_eq!((done.delivered, done.resent), (0, 1));

    check(&shop.cluster).await;
    shop.verify(&producer).await?;
    assert!(!bodies(&shop.cluster).is_empty());

    let denial = Fault::error(ResponseCode::NO_PERMISSION, "");
    proxy.script(move |request| {
        (request.request_code() == RequestCode::PULL_MESSAGE).then(|| denial.clone())
    });
    assert!(shop.process().await.unwrap_err().to_string().contains("cannot prove deliveries"));
    Ok(())
}

#[tokio::test]
async fn a_message_that_recovery_sent_to_another_broker_is_found_there() -> Result<()> {
    let shop = Shop::new(|builder| builder.proxy().max_checks(1)).await?;
    let producer = shop.process().await?;
    producer.begin(order("paid")).await?.commit(shop.work().await?).await?;
    producer.close().await;
    assert_eq!((check(&shop.cluster).await, check(&shop.cluster).await), (0, 0));
    shop.run("UPDATE rktmq_transactions SET broker = 'broker-c', changed_ms = 0").await?;

    let restarted = shop.process().await?;
    check(&shop.cluster).await;
    shop.verify(&restarted).await?;
    assert_eq!(shop.counts().await, (1, 1));
    Ok(())
}

#[tokio::test]
async fn mistakes_are_named() -> Result<()> {
    let shop = Shop::new(|same| same).await?;
    let error = shop.process().await?.begin(order("paid").id("order-1")).await.unwrap_err();
    assert!(error.to_string().contains("put yours in a key"), "{error}");
    for name in ["", "1st", "a b", "a;drop", "a.b.c", "a.", "表"] {
        assert!(shop.log().table(name).is_err(), "{name}");
    }
    let client = client(&shop.cluster).await?;
    for (log, words) in [
        (shop.log().table("main.outbox")?, "create_table"),
        (shop.log().recover_after(Duration::ZERO), "recover after"),
        (shop.log().upkeep_interval(Duration::ZERO), "upkeep interval"),
    ] {
        let error = LoggedProducer::builder(&client, GROUP, log).build().await.unwrap_err();
        assert!(error.to_string().contains(words), "{error}");
    }
    Ok(())
}

#[tokio::test]
async fn format_1_is_read_and_still_written() -> Result<()> {
    let shop = Shop::new(|builder| builder.topic("shop%orders", 1)).await?;
    assert!(FORMAT_1.contains(&shop.log().schema()));
    let old = answering(&shop.cluster, TransactionState::Unknown).await?;
    for id in ["DELIVERED", "FENCED", "NEWER"] {
        drop(old.begin(order(id).id(id)).await?);
    }
    old.close().await;
    let producer = shop.process().await?;
    shop.run("DROP TABLE rktmq_transactions").await?;
    shop.run(FORMAT_1).await?;

    check(&shop.cluster).await;
    assert_eq!(bodies(&shop.cluster), ["DELIVERED"]);
    assert!(matches!(&shop.cluster.half_messages()[..], [half] if half.id() == "NEWER"));

    let message = Message::new(TOPIC, &b"\0\xFF\x10"[..]).tag("paid").key("a").key("b");
    let message = message.property("city", "杭州");
    shop.unheard(&producer, message.clone().queue(Queue::new("broker-a", 3))).await?;
    let layouts = "SELECT DISTINCT concat_ws(' ', format, producer_group, state, quote(broker), topic, \
        queue_id, quote(properties), quote(body)) FROM rktmq_transactions WHERE queue_id = 3";
    assert_eq!(shop.column(layouts).await.len(), 1, "a new row differs from the fixture's");

    let done = producer.upkeep().await?;
    assert_eq!((done.resent, done.failed, done.pruned), (1, 0, 2));
    let stored = &shop.cluster.messages(TOPIC)[1];
    assert_eq!(
        (stored.id(), stored.queue_id, stored.to_message()),
        ("OVERDUE", 3, message.flag(-7))
    );

    // The row of another namespace was left for that.
    let client = Client::builder(shop.cluster.name_server()).transport(shop.cluster.transport());
    let client = client.namespace("shop").connect().await?;
    LoggedProducer::builder(&client, GROUP, shop.log()).build().await?.upkeep().await?;
    assert!(matches!(&shop.cluster.messages("shop%orders")[..], [one] if one.id() == "ELSEWHERE"));
    Ok(())
}
