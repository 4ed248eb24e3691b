//! The outbox while all goes well, on SQLite. The crash test runs it on the other databases.

use std::time::{Duration, SystemTime};

use anyhow::Result;
use rktmq_testkit::Version;
use rktmq_transaction::sqlx::{self, Row};
use rktmq_transaction::{Backlog, DelayLevel, Message, OrderKey, Outbox, Queue, SqlError};

use crate::shop::Shop;
use crate::support::*;

const FORMAT_1: &str = include_str!("outbox_format_1.sql");
const YEAR: Duration = Duration::from_secs(365 * 86_400);

#[tokio::test]
async fn messages_follow_their_transaction_and_need_no_broker() -> Result<()> {
    let shop = Shop::new(|builder| builder.topic("refunds", 1)).await?;
    let outbox = shop.outbox().await?;
    let full = order("\0paid").tag("支付").key("a").key("b").property("p", "'?\\").flag(-7);
    let large = Message::new("refunds", vec![7; Message::MAX_BODY_BYTES]);
    let placed = full.clone().queue(Queue::new("broker-a", 2));
    let ids = shop.publish(&outbox, [placed, large.clone().id("mine")]).await?;
    outbox.add(&mut shop.pool.begin().await?, order("dropped")).await?;
    let backlog = outbox.backlog().await?;
    assert_eq!((backlog.messages, backlog.failed), (2, 0));

    outbox.relay(&shop.producer().await?).await?.close().await;
    let [paid] = &shop.cluster.messages(TOPIC)[..] else { panic!("{:?}", bodies(&shop.cluster)) };
    assert_eq!((paid.id(), paid.queue_id, paid.to_message()), (ids[0].as_str(), 2, full));
    let refund = &shop.cluster.messages("refunds")[0];
    assert_eq!((refund.id(), refund.to_message()), ("mine", large));
    assert_eq!(outbox.backlog().await?, Backlog::default());
    Ok(())
}

#[tokio::test]
async fn a_backlog_goes_in_batches_and_in_order_and_its_rows_go_once_it_is_found() -> Result<()> {
    let shop = Shop::new(|builder| builder.brokers(2)).await?;
    let outbox = shop.outbox().await?.verify_after(Duration::ZERO);
    let keys = ["a", "b", "c", "d", "e"];
    for round in 0..6 {
        let messages = keys.map(|key| ordered(key, round * 100..round * 100 + 100));
        shop.publish(&outbox, messages.concat().into_iter().map(|m| m.tag("t").key("k"))).await?;
    }
    let _relay = outbox.relay(&shop.producer().await?).await?;
    shop.outbox_is(&[]).await;

    assert_eq!(bodies(&shop.cluster).len(), 3000);
    for key in keys {
        let expected: Vec<String> = (0..600).map(|number| format!("{key}{number}")).collect();
        assert_eq!(first_copies(&shop.cluster, key), expected);
    }
    let requests: usize = shop.cluster.brokers().iter().map(|broker| broker.sends().len()).sum();
    assert!(requests < 300, "{requests} requests");
    Ok(())
}

#[tokio::test]
async fn a_plain_commit_and_a_row_with_an_old_number_are_found() -> Result<()> {
    let shop = Shop::new(|same| same).await?;
    let outbox = shop.outbox().await?;
    let _relay = outbox.relay(&shop.producer().await?).await?;
    shop.publish(&outbox, [order("first")]).await?;
    shop.outbox_is(&["sent"]).await;

    let mut sql = shop.pool.begin().await?;
    outbox.add(&mut sql, order("late")).await?;
    sqlx::query("UPDATE rktmq_outbox SET seq = 0 WHERE state = 'ready'").execute(&mut *sql).await?;
    sql.commit().await?;
    shop.outbox_is(&["sent", "sent"]).await;
    assert_eq!(bodies(&shop.cluster), ["first", "late"]);
    Ok(())
}

#[tokio::test]
async fn timers_wait_in_the_table_and_can_be_cancelled_until_they_are_due() -> Result<()> {
    let shop = Shop::new(|builder| builder.version(Version(407))).await?;
    let outbox = shop.outbox().await?;
    let _relay = outbox.relay(&shop.producer().await?).await?;
    let messages = [
        order("a-year").order_key("a").deliver_after(YEAR),
        order("cancelled").deliver_at(SystemTime::now() + YEAR),
        order("level").delay_level(DelayLevel::HOURS_2),
        order("a-now").order_key("a"),
    ];
    let ids = shop.publish(&outbox, messages).await?;
    shop.outbox_is(&["timer", "timer", "timer", "sent"]).await;
    assert_eq!(outbox.backlog().await?.messages, 0);

    assert!(outbox.cancel(&mut shop.pool.begin().await?, &ids[0]).await?);
    let mut sql = shop.pool.begin().await?;
    for (id, is_cancelled) in [
        (ids[1].as_str(), true),
        (ids[1].as_str(), true),
        (ids[3].as_str(), false),
        ("未\0", false),
    ] {
        assert_eq!(outbox.cancel(&mut sql, id).await?, is_cancelled, "{id}");
    }
    outbox.commit(sql).await?;
    shop.run("UPDATE rktmq_outbox SET due_ms = 0 WHERE state = 'timer'").await?;
    shop.outbox_is(&["sent", "cancelled", "sent", "sent"]).await;

    assert!(!outbox.cancel(&mut shop.pool.begin().await?, &ids[0]).await?);
    assert_eq!(first_copies(&shop.cluster, "a-"), ["a-now", "a-year"]);
    assert_eq!(bodies(&shop.cluster).len(), 3);
    Ok(())
}

#[tokio::test]
async fn bad_input_fails_inside_the_transaction_and_spoils_nothing() -> Result<()> {
    let shop = Shop::new(|same| same).await?;
    let (outbox, mut sql) = (shop.outbox().await?, shop.work().await?);
    for (message, word) in [
        (order(""), "empty"),
        (Message::new("a'; DROP TABLE orders", "x"), "topic"),
        (order("x").key("two words"), "space"),
        (order("x").id("two words"), "id"),
        (order("x").system_property("TRAN_MSG", "true"), "half"),
        (order("x").queue(Queue::new("broker-a", u32::MAX)), "queue"),
        (order("x").property("p", "v".repeat(Message::MAX_PROPERTY_BYTES - 10)), "properties"),
    ] {
        let error = outbox.add(&mut sql, message).await.unwrap_err();
        assert!(
            matches!(error, SqlError::Invalid(_)) && error.to_string().contains(word),
            "{error}"
        );
    }
    outbox.commit(sql).await?;
    assert_eq!((shop.counts().await.0, shop.outbox_states().await.len()), (1, 0));

    assert!(Outbox::new(&shop.pool).table("t".repeat(58)).is_err());
    let elsewhere = Outbox::new(&shop.pool).table("main.events")?;
    let error = elsewhere.relay(&shop.producer().await?).await.unwrap_err();
    assert!(error.to_string().contains("main.events"), "{error}");
    elsewhere.create_table().await?;
    elsewhere.relay(&shop.producer().await?).await?.close().await;
    Ok(())
}

#[tokio::test]
async fn a_transaction_that_has_ended_takes_no_message() -> Result<()> {
    let shop = Shop::new(|same| same).await?;
    let outbox = shop.outbox().await?;
    let mut sql = shop.work().await?;
    sqlx::query("ROLLBACK").execute(&mut *sql).await?;
    assert!(matches!(outbox.add(&mut sql, order("x")).await, Err(SqlError::EndedEarly)));
    drop(sql);

    let mut sql = shop.work().await?;
    outbox.add(&mut sql, order("x")).await?;
    sqlx::query("ROLLBACK").execute(&mut *sql).await?;
    assert!(matches!(outbox.commit(sql).await, Err(SqlError::EndedEarly)));
    assert!(shop.outbox_states().await.is_empty());
    Ok(())
}

#[tokio::test]
async fn format_1_is_read_and_still_written() -> Result<()> {
    let shop = Shop::new(|same| same).await?;
    shop.run(FORMAT_1).await?;
    let outbox = shop.outbox().await?;
    assert!(FORMAT_1.contains(&outbox.migrations()[0].sql));
    let message = Message::new(TOPIC, &b"\0\xFF\x10"[..]).tag("paid").key("a").key("b");
    let message = message.property("city", "杭州").flag(-7);
    shop.publish(&outbox, [message.clone().order_key(-42).id("READY")]).await?;
    let layouts = "SELECT DISTINCT format, state, due_ms, topic, key_hash, key_type, order_key, \
        broker, queue_id, flag, properties, body, failures, error FROM rktmq_outbox WHERE id = 'READY'";
    assert_eq!(sqlx::query(layouts).fetch_all(&shop.pool).await?.len(), 1, "a new row differs");
    shop.run("DELETE FROM rktmq_outbox WHERE seq > 9").await?;
    let failed = outbox.failed(10).await?;
    assert!(matches!(&failed[..], [one] if one.id.as_str() == "FAILED" && one.error == "busy"));

    let _relay = outbox.relay(&shop.producer().await?).await?;
    shop.outbox_is(&["sent", "sent", "sent", "sent", "sent", "timer", "ready"]).await;
    let stored = shop.cluster.messages(TOPIC);
    let queue =
        |id: i32| stored.iter().filter(|m| m.queue_id == id).map(|m| m.id()).collect::<Vec<_>>();
    // The broker does not have the sent message, so that goes first.
    assert_eq!(queue(1), ["SENT", "FAILED", "HELD"]);
    assert_eq!((queue(3), OrderKey::from(-42).index(4), queue(2)), (vec!["DUE"], 2, vec!["READY"]));
    let ready = stored.iter().find(|stored| stored.id() == "READY").unwrap().to_message();
    assert_eq!((ready.body(), ready.user_flag()), (message.body(), -7));
    assert!(ready.properties().as_str().starts_with(message.properties().as_str()));
    let row = sqlx::query("SELECT sent_queue, sent_offset FROM rktmq_outbox WHERE id = 'HELD'");
    let row = row.fetch_one(&shop.pool).await?;
    assert_eq!((row.get::<i64, _>(0), row.get::<i64, _>(1)), (1, 2));
    Ok(())
}

#[tokio::test]
async fn a_transaction_that_has_ended_is_refused_every_time() -> Result<()> {
    let shop = Shop::new(|same| same).await?;
    let (outbox, mut sql) = (shop.outbox().await?, shop.work().await?);
    sqlx::query("ROLLBACK").execute(&mut *sql).await?;
    for _ in 0..2 {
        assert!(matches!(outbox.add(&mut sql, order("x")).await, Err(SqlError::EndedEarly)));
    }
    assert!(matches!(outbox.commit(sql).await, Err(SqlError::EndedEarly)));
    Ok(())
}
