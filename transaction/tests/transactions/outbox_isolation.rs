//! One sick destination, row or pool holds up nothing else.

use std::io;
use std::sync::{Arc, Mutex};
use std::time::{Duration, UNIX_EPOCH};

use anyhow::Result;
use rktmq_testkit::{Fault, ResponseCode};
use rktmq_transaction::sqlx::sqlite::SqlitePoolOptions;
use rktmq_transaction::{Message, Outbox, Producer, Queue};

use crate::shop::{Shop, refuse};
use crate::support::*;

const SICK: &str = "sick";

/// Two brokers, of which only the second has the topic [`SICK`], and only the first `healthy`.
async fn two_brokers() -> Result<Shop> {
    let shop = Shop::new(|builder| builder.brokers(2)).await?;
    shop.cluster.broker(0).create_topic("healthy", 1);
    shop.cluster.broker(1).create_topic(SICK, 1);
    Ok(shop)
}

/// No send of this producer gives up before the test does.
async fn patient_producer(shop: &Shop) -> Result<Producer> {
    let builder = Producer::builder(&client(&shop.cluster).await?, "relay");
    let long = Duration::from_secs(600);
    Ok(builder.timeout(long).attempt_timeout(long).build().await?)
}

async fn arrival(shop: &Shop, topic: &str, count: usize) {
    until(&format!("{count} of {topic}"), async || shop.cluster.messages(topic).len() >= count)
        .await;
}

#[tokio::test]
async fn a_backlog_for_a_frozen_broker_holds_up_no_other_topic() -> Result<()> {
    for (count, size) in [(5000, 10), (12, 1 << 20)] {
        let shop = two_brokers().await?;
        let outbox = shop.outbox().await?;
        let topics = [SICK, "sick-2", "sick-3"];
        for topic in topics {
            shop.cluster.broker(1).create_topic(topic, 1);
            shop.publish(&outbox, vec![Message::new(topic, vec![b'x'; size]); count]).await?;
        }
        shop.cluster.broker(1).freeze();
        shop.publish(&outbox, [Message::new("healthy", "x")]).await?;
        let _relay = outbox.relay(&patient_producer(&shop).await?).await?;
        arrival(&shop, "healthy", 1).await;
        assert!(shop.cluster.messages(SICK).is_empty(), "the broker was not frozen");

        shop.cluster.broker(1).thaw();
        until("the backlog", async || outbox.backlog().await.unwrap().messages == 0).await;
        assert_eq!(topics.map(|topic| shop.cluster.messages(topic).len()), [count; 3]);
    }
    Ok(())
}

#[derive(Clone, Default)]
struct Log(Arc<Mutex<Vec<String>>>);

impl io::Write for Log {
    fn write(&mut self, line: &[u8]) -> io::Result<usize> {
        self.0.lock().unwrap().push(String::from_utf8_lossy(line).into());
        Ok(line.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

#[tokio::test]
async fn a_failing_destination_gets_one_probe_at_a_time_and_two_lines_in_the_log() -> Result<()> {
    let log = Log::default();
    let writer = log.clone();
    let subscriber = tracing_subscriber::fmt().with_writer(move || writer.clone()).finish();
    // With one for this thread alone, a line that another test logs first may stay turned off.
    tracing::subscriber::set_global_default(subscriber)?;
    const SICK: &str = "only-here";

    let shop = two_brokers().await?;
    shop.cluster.broker(1).create_topic(SICK, 1);
    let (outbox, broker) = (shop.outbox().await?, shop.cluster.broker(1));
    broker.script_sends(|_| Some(Fault::error(ResponseCode::NO_PERMISSION, "no")));
    shop.publish(&outbox, vec![Message::new(SICK, "x"); 3000]).await?;
    let _relay = outbox.relay(&shop.producer().await?).await?;
    let failures = "SELECT id FROM rktmq_outbox WHERE failures > 0";
    until("three probes", async || shop.column(failures).await.len() >= 3).await;
    let failed = outbox.backlog().await?.failed;
    assert!(failed < 20, "{failed} rows were tried");

    broker.clear_faults();
    shop.run("UPDATE rktmq_outbox SET due_ms = 0 WHERE state = 'failed'").await?;
    until("the backlog", async || outbox.backlog().await.unwrap().messages == 0).await;
    let mut lines = log.0.lock().unwrap().clone();
    lines.retain(|line| line.contains("rktmq_transaction") && line.contains(SICK));
    let [start, end] = &lines[..] else { panic!("{lines:#?}") };
    assert!(
        start.contains("WARN") && end.contains("again") && end.contains("failures="),
        "{lines:#?}"
    );
    Ok(())
}

#[tokio::test]
async fn a_row_for_a_frozen_brokers_queue_holds_up_no_other_row_of_its_topic() -> Result<()> {
    let shop = two_brokers().await?;
    let outbox = shop.outbox().await?;
    let _relay = outbox.relay(&patient_producer(&shop).await?).await?;
    shop.cluster.broker(1).fail_sends([Fault::hang()]);
    shop.publish(&outbox, [order("stuck").queue(Queue::new("broker-b", 0))]).await?;
    until("its request", async || !shop.cluster.broker(1).sends().is_empty()).await;
    shop.publish(&outbox, [order("free").queue(Queue::new("broker-a", 0)), order("any")]).await?;
    shop.outbox_is(&["ready", "sent", "sent"]).await;
    Ok(())
}

#[tokio::test]
async fn the_relay_and_the_operators_calls_need_no_connection_of_the_applications() -> Result<()> {
    let shop = Shop::new(|same| same).await?;
    let options = (*shop.pool.connect_options()).clone();
    let pool = SqlitePoolOptions::new().max_connections(1).connect_with(options).await?;
    let outbox = Outbox::new(&pool);
    outbox.create_table().await?;
    let relay = outbox.relay(&shop.producer().await?).await?;

    let _busy = pool.acquire().await?;
    assert!(pool.try_acquire().is_none());
    shop.publish(&outbox, [order("x")]).await?;
    shop.outbox_is(&["sent"]).await;
    assert!(relay.is_active() && outbox.backlog().await?.messages == 0);
    Ok(())
}

#[tokio::test]
async fn new_messages_do_not_wait_for_a_flood_of_timers_or_of_released_rows() -> Result<()> {
    const FLOOD: usize = 30_000;
    for is_timer in [true, false] {
        let shop = Shop::new(|builder| builder.topic("healthy", 1)).await?;
        let (outbox, is_refused) = (shop.outbox().await?, refuse(&shop, "bad"));
        let ids = shop.publish(&outbox, [order("bad").order_key("a")]).await?;
        let one =
            if is_timer { order("x").deliver_at(UNIX_EPOCH) } else { order("x").order_key("a") };
        shop.publish(&outbox, [one]).await?;
        shop.run(
            "WITH RECURSIVE n(i) AS (SELECT 2 UNION ALL SELECT i + 1 FROM n WHERE i < 30000)
             INSERT INTO rktmq_outbox (format, id, state, due_ms, since_ms, topic, key_hash,
                 key_type, order_key, flag, properties, body, failures)
             SELECT 1, i, state, due_ms, since_ms, topic, key_hash, key_type, order_key, 0,
                 properties, body, 0 FROM n, rktmq_outbox WHERE seq = 2",
        )
        .await?;
        let _relay = outbox.relay(&shop.producer().await?).await?;
        until("the refusal", async || outbox.failed(1).await.unwrap().len() == 1).await;
        if !is_timer {
            // This one comes when the relay has left all of the key's rows in the table.
            shop.publish(&outbox, [order("marker")]).await?;
            arrival(&shop, TOPIC, 1).await;
        }
        is_refused.store(false, std::sync::atomic::Ordering::SeqCst);
        outbox.retry(&ids[0]).await?;

        let sent =
            || shop.cluster.queues(TOPIC).iter().map(|log| log.bounds().1 as usize).sum::<usize>();
        until("the flood", async || sent() > 2).await;
        shop.publish(&outbox, [Message::new("healthy", "x")]).await?;
        let before = sent();
        arrival(&shop, "healthy", 1).await;
        assert!(before < FLOOD / 3, "the flood was nearly over");
        assert!(sent() < FLOOD, "the new message came last");
    }
    Ok(())
}

#[tokio::test]
async fn a_flush_neither_waits_for_the_relay_nor_reports_its_failures() -> Result<()> {
    let shop = two_brokers().await?;
    let (outbox, producer) = (shop.outbox().await?, patient_producer(&shop).await?);
    refuse(&shop, "bad");
    shop.cluster.broker(1).script_sends(|_| Some(Fault::hang()));
    let _relay = outbox.relay(&producer).await?;
    shop.publish(&outbox, [Message::new("healthy", "bad")]).await?;
    shop.outbox_is(&["failed"]).await;
    shop.publish(&outbox, [Message::new(SICK, "x")]).await?;
    until("its request", async || !shop.cluster.broker(1).sends().is_empty()).await;

    drop(producer.enqueue(Message::new("healthy", "mine")).await?);
    tokio::time::timeout(Duration::from_secs(60), producer.flush()).await??;
    assert_eq!(shop.cluster.messages("healthy").len(), 1);
    Ok(())
}

#[tokio::test]
async fn the_logs_recovery_goes_past_a_destination_that_fails() -> Result<()> {
    let shop = Shop::new(|same| same).await?;
    let producer = shop.process().await?;
    shop.unheard(&producer, order("paid")).await?;
    shop.run(
        "UPDATE rktmq_transactions SET changed_ms = 1;
         WITH RECURSIVE n(i) AS (SELECT 1 UNION ALL SELECT i + 1 FROM n WHERE i < 250)
         INSERT INTO rktmq_transactions
         SELECT i, format, producer_group, state, 0, broker, 'gone', queue_id, flag, properties, body
         FROM n, rktmq_transactions",
    )
    .await?;
    let done = producer.upkeep().await?;
    assert!((1..10).contains(&done.failed), "{done:?}");
    assert_eq!((done.resent, bodies(&shop.cluster)), (1, vec!["paid".into()]));
    Ok(())
}
