//! The inbox, on SQLite. The crash test stages the races on the other databases.

use anyhow::Result;
use rktmq_transaction::sqlx::{self, Sqlite};
use rktmq_transaction::{Inbox, SqlError, StoredMessage};

use crate::shop::Shop;
use crate::support::*;

const FORMAT_1: &str = include_str!("inbox_format_1.sql");

async fn inbox(shop: &Shop, group: &str) -> Result<Inbox<Sqlite>> {
    let inbox = Inbox::new(&shop.pool, group);
    inbox.create_table().await?;
    Ok(inbox)
}

/// Adds an order if the message is new.
async fn handle(shop: &Shop, inbox: &Inbox<Sqlite>, message: &StoredMessage) -> Result<bool> {
    let mut sql = shop.pool.begin().await?;
    let is_new = inbox.claim(&mut sql, message).await?;
    if is_new {
        sqlx::query("INSERT INTO orders VALUES (NULL)").execute(&mut *sql).await?;
    }
    sql.commit().await?;
    Ok(is_new)
}

#[tokio::test]
async fn each_group_has_a_message_once_and_a_rollback_gives_it_back() -> Result<()> {
    let shop = Shop::new(|same| same).await?;
    let (shipping, billing) = (inbox(&shop, "shipping").await?, inbox(&shop, "billing").await?);
    let message = StoredMessage::new(TOPIC, "paid");
    assert!(shipping.claim(&mut shop.pool.begin().await?, &message).await?);

    let both =
        tokio::try_join!(handle(&shop, &shipping, &message), handle(&shop, &shipping, &message))?;
    assert!(both.0 != both.1);
    assert!(handle(&shop, &billing, &message).await?);
    assert_eq!(shop.counts().await.0, 2);
    Ok(())
}

#[tokio::test]
async fn a_duplicate_leaves_the_transaction_usable() -> Result<()> {
    let shop = Shop::new(|same| same).await?;
    let (inbox, mut sql) = (inbox(&shop, "shipping").await?, shop.work().await?);
    for (key, is_new) in [("订单\0'", true), ("订单\0'", false), ("other", true)] {
        assert_eq!(inbox.claim_key(&mut sql, key).await?, is_new);
    }
    sql.commit().await?;
    assert_eq!(shop.counts().await.0, 1);
    Ok(())
}

#[tokio::test]
async fn claims_prune_old_rows_and_a_replay_then_counts_again() -> Result<()> {
    let shop = Shop::new(|same| same).await?;
    let old = StoredMessage::new(TOPIC, "old");
    assert!(handle(&shop, &inbox(&shop, "shipping").await?, &old).await?);
    shop.run(
        "UPDATE rktmq_inbox SET claimed_ms = 0;
         WITH RECURSIVE n(i) AS (SELECT 1 UNION ALL SELECT i + 1 FROM n WHERE i < 250)
         INSERT INTO rktmq_inbox SELECT i, 1, 'shipping', 0 FROM n",
    )
    .await?;
    let restarted = inbox(&shop, "shipping").await?;
    assert!(handle(&shop, &restarted, &StoredMessage::new(TOPIC, "new")).await?);
    until("pruning", async || shop.column("SELECT id FROM rktmq_inbox").await.len() == 1).await;
    assert!(handle(&shop, &restarted, &old).await?);
    Ok(())
}

#[tokio::test]
async fn mistakes_are_named() -> Result<()> {
    let shop = Shop::new(|same| same).await?;
    let (shipping, mut sql) = (inbox(&shop, "shipping").await?, shop.pool.begin().await?);
    let error = Inbox::new(&shop.pool, "发货").claim_key(&mut sql, "a").await.unwrap_err();
    assert!(error.to_string().contains("group"), "{error}");
    assert!(matches!(shipping.claim_key(&mut sql, "").await, Err(SqlError::Invalid(_))));
    sqlx::query("ROLLBACK").execute(&mut *sql).await?;
    assert!(matches!(shipping.claim_key(&mut sql, "a").await, Err(SqlError::EndedEarly)));
    Ok(())
}

#[tokio::test]
async fn format_1_is_read_and_still_written() -> Result<()> {
    let shop = Shop::new(|same| same).await?;
    shop.run(FORMAT_1).await?;
    let inbox = inbox(&shop, "shipping").await?;
    assert!(FORMAT_1.contains(&inbox.schema()));
    assert_eq!(inbox.prune().await?, 1);
    let mut message = StoredMessage::new(TOPIC, "42");
    message.wire_properties = "UNIQ_KEY\u{1}ID-1\u{2}TAGS\u{1}paid\u{2}KEYS\u{1}a b".into();
    assert!(!handle(&shop, &inbox, &message).await?);
    assert!(!inbox.claim_key(&mut shop.pool.begin().await?, "shipment-42").await?);
    assert_eq!(shop.column("SELECT id FROM rktmq_inbox").await.len(), 4);
    Ok(())
}

fn delivery(topic: &str, body: &str, log_offset: i64, properties: &str) -> StoredMessage {
    let mut message = StoredMessage::new(topic.to_owned(), body.to_owned());
    message.commit_log_offset = log_offset;
    message.wire_properties = properties.replace('=', "\u{1}").replace(' ', "\u{2}").into();
    message
}

#[tokio::test]
async fn claim_all_takes_any_number_of_messages_and_knows_copies_among_them() -> Result<()> {
    let shop = Shop::new(|same| same).await?;
    let inbox = inbox(&shop, "shipping").await?;
    let message = |id: usize| delivery(TOPIC, "x", 0, &format!("UNIQ_KEY={id}"));
    assert!(handle(&shop, &inbox, &message(7)).await?);

    let messages = Vec::from_iter((0..20_000).chain([3]).map(message));
    let mut sql = shop.pool.begin().await?;
    assert!(inbox.claim_all(&mut sql, &messages[..0]).await?.is_empty());
    let fresh = inbox.claim_all(&mut sql, &messages).await?;
    inbox.commit(sql).await?;
    let known = Vec::from_iter((0..messages.len()).filter(|&index| !fresh[index]));
    assert_eq!(known, [7, 20_000]);
    Ok(())
}

/// Such a retry keeps only the id that its batch's members share.
#[tokio::test]
async fn a_java_consumers_retry_of_a_member_of_a_java_batch_is_that_member() -> Result<()> {
    let shop = Shop::new(|same| same).await?;
    let inbox = inbox(&shop, "shipping").await?;
    let member =
        |n: i64| delivery(TOPIC, "equal", n * 100, &format!("UNIQ_KEY=M{n} UNIQ_KEY=BATCH"));
    let retry = |n: i64| {
        let origin = member(n).offset_id();
        let properties = format!("UNIQ_KEY=BATCH RETRY_TOPIC={TOPIC} ORIGIN_MESSAGE_ID={origin}");
        delivery("%RETRY%shipping", "equal", 9000 + n, &properties)
    };
    assert!(handle(&shop, &inbox, &member(0)).await?);
    assert!(!handle(&shop, &inbox, &retry(0)).await?, "its effects were repeated");
    for n in [1, 2] {
        assert!(handle(&shop, &inbox, &retry(n)).await?, "the effects of member {n} were lost");
        assert!(!handle(&shop, &inbox, &retry(n)).await?);
        assert!(!handle(&shop, &inbox, &member(n)).await?);
    }
    Ok(())
}

#[tokio::test]
async fn retries_are_told_apart_by_their_ids_and_not_by_their_places() -> Result<()> {
    let shop = Shop::new(|same| same).await?;
    let inbox = inbox(&shop, "shipping").await?;
    let retry = |place: &str, properties: &str| {
        let sent_back = format!("{properties} RETRY_TOPIC={TOPIC} ORIGIN_MESSAGE_ID={place:0<32}");
        delivery("%RETRY%shipping", "equal", 9000, &sent_back)
    };
    for (place, properties, is_new) in [
        // A half message that was committed twice.
        ("7F000001000000011", "UNIQ_KEY=HALF PGROUP=tx", true),
        ("7F000001000000012", "UNIQ_KEY=HALF PGROUP=tx", false),
        // A send that was repeated on another broker.
        ("7F000001000000013", "UNIQ_KEY=RESENT", true),
        ("7F000002000000013", "UNIQ_KEY=RESENT", false),
        // Two members of a batch that is stored whole.
        ("7F000001000000014", "UNIQ_KEY=FIRST", true),
        ("7F000001000000014", "UNIQ_KEY=SECOND", true),
    ] {
        assert_eq!(handle(&shop, &inbox, &retry(place, properties)).await?, is_new, "{properties}");
    }
    Ok(())
}
