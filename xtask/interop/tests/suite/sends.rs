//! The ways to send, and what brokers with strict settings answer.

use std::collections::BTreeSet;
use std::time::Duration;

use anyhow::Result;
use rktmq_producer::{Durability, ErrorKind, Message, MessageType, Outcome, Queue};
use xtask::Server;

use crate::support::{Site, noise, pipeline, refusal, stored, warm_up};

conformance!(Open [v4 v5 proxy dledger controller v492 v452]
    sends_rotate_over_all_queues,
    a_burst_is_stored_once,
    oneway_messages_arrive,
    an_explicit_batch_stays_together,
    a_chosen_queue_and_a_selector_decide,
);
real_only!(Strict [v4 v5 proxy]
    a_missing_slave_weakens_durability,
    batches_shrink_to_a_brokers_limit,
);
real_only!(Strict [v5 proxy] a_broker_without_timers_refuses_them);

async fn sends_rotate_over_all_queues(site: Site) -> Result<()> {
    let topic = site.topic().await?;
    // A slow first answer would make it favour the other broker.
    let producer = site.producer_on(&site.client().await?).avoid_bad_brokers(false).build().await?;
    let queues = producer.queues(&topic).await?;
    let mut used = Vec::new();
    for _ in &queues {
        let receipt = producer.send(Message::new(&topic, "x")).await?;
        assert_eq!((receipt.durability(), receipt.queue_offset()), (Durability::Ok, 0));
        used.push(receipt.queue().clone());
    }
    used.sort();
    assert_eq!((used.len() as u32, used), (2 * Site::QUEUES, queues));
    Ok(())
}

async fn a_burst_is_stored_once(site: Site) -> Result<()> {
    const COUNT: usize = 5000;
    let (topic, producer) = (site.topic().await?, site.producer().await?);
    let messages = (0..COUNT).map(|n| Message::new(&topic, format!("{n:128}")));
    let receipts = pipeline(&producer, messages).await?;
    producer.close().await?;
    assert_eq!(site.tap.sends().len() < COUNT / 10, site.gets_automatic_batches());

    let messages = site.read(&topic, COUNT).await?;
    for (n, receipt) in receipts.iter().enumerate().step_by(7) {
        assert_eq!(stored(&messages, receipt).body, format!("{n:128}").as_bytes());
    }
    assert_eq!(messages.iter().map(|message| &message.id).collect::<BTreeSet<_>>().len(), COUNT);
    Ok(())
}

async fn oneway_messages_arrive(site: Site) -> Result<()> {
    let (topic, producer) = (site.topic().await?, site.producer().await?);
    // A cold broker drops what has queued for 200 ms, and nobody would hear of that.
    for count in 1..=3 {
        let id = producer.send_oneway(Message::new(&topic, "x")).await?;
        assert!(site.read(&topic, count).await?.iter().any(|message| message.id == id.as_str()));
    }
    assert!(site.tap.sends().iter().all(|frame| frame.is_oneway()));
    Ok(())
}

async fn an_explicit_batch_stays_together(site: Site) -> Result<()> {
    let (topic, producer) = (site.topic().await?, site.producer().await?);
    // Together they come close to the limit of 4 MiB.
    let size = site.max_body_bytes() / 3 - 101;
    let member = |n: u8| Message::new(&topic, vec![n; size]).tag(format!("tag{n}"));
    let receipts = producer.send_batch((0..3).map(member)).await?;
    let messages = site.read(&topic, 3).await?;
    for (n, receipt) in receipts.iter().enumerate() {
        assert_eq!((receipt.queue(), receipt.queue_offset()), (receipts[0].queue(), n as i64));
        let found = stored(&messages, receipt);
        assert!(found.body == vec![n as u8; size] && found.tag == Some(format!("tag{n}")));
    }
    Ok(())
}

async fn a_chosen_queue_and_a_selector_decide(site: Site) -> Result<()> {
    let topic = site.topic().await?;
    let builder = site.producer_on(&site.client().await?);
    let producer = builder.selector(|message, _| Some(message.body().len())).build().await?;
    let message = |body: &'static str| Message::new(&topic, body);
    let chosen = producer.send(message("x").queue(Queue::new("broker-b", 3))).await?;
    let selected = producer.send(message("fives")).await?;
    refusal(&producer, message("x").queue(Queue::new("broker-b", 4)), ErrorKind::Invalid).await;

    let messages = site.read(&topic, 2).await?;
    let places = [chosen, selected].map(|r| stored(&messages, &r)).map(|m| (&*m.broker, m.queue));
    assert_eq!(places, [("broker-b", 3), ("broker-b", 1)]);
    Ok(())
}

async fn a_missing_slave_weakens_durability(site: Site) -> Result<()> {
    let (topic, client) = (site.topic().await?, site.client().await?);
    let weak = match site.server {
        Server::V4 => Durability::SlaveNotAvailable,
        _ => Durability::FlushSlaveTimeout,
    };
    let message = || Message::new(&topic, "x");
    let producer = site.producer_on(&client).build().await?;
    let mut receipts = producer.send_batch([message(), message()]).await?;
    receipts.push(producer.send(message()).await?);
    let insistent = site.producer_on(&client).resend_weak(true).build().await?;
    let resent = insistent.send(message()).await?;

    let messages = site.read(&topic, 6).await?;
    for receipt in &receipts {
        assert_eq!((receipt.durability(), &*stored(&messages, receipt).body), (weak, &b"x"[..]));
    }
    assert_eq!(resent.durability(), weak);
    assert_eq!(messages.iter().filter(|message| message.id == resent.id().as_str()).count(), 3);
    Ok(())
}

async fn batches_shrink_to_a_brokers_limit(site: Site) -> Result<()> {
    let (topic, producer) = (site.topic().await?, site.producer().await?);
    let message = |bytes: usize| Message::new(&topic, noise(bytes));
    let warm_ups = warm_up(&producer, &topic).await?;
    // Batches start no larger than this broker's limit, and grow as large messages get through.
    producer.send(message(60_000)).await?;
    // A burst is spread over the queues, so each gets enough only from a large one.
    let burst = 6 * Site::QUEUES as usize;
    pipeline(&producer, vec![message(20_000); burst]).await?;
    let was_too_large = |batch: &Vec<String>| batch.len() > 3;
    assert!(site.tap.batches().iter().any(was_too_large));

    refusal(&producer, message(70_000), ErrorKind::Illegal).await;
    let error = producer.send_batch(vec![message(20_000); 5]).await.unwrap_err();
    assert_eq!(
        (error.kind(), error.outcome()),
        (ErrorKind::Illegal, Outcome::NotStored),
        "{error}"
    );
    site.read(&topic, warm_ups + 1 + burst).await.map(drop)
}

async fn a_broker_without_timers_refuses_them(site: Site) -> Result<()> {
    let (topic, producer) = (site.typed_topic(MessageType::Delay).await?, site.producer().await?);
    let message = Message::new(&topic, "x").deliver_after(Duration::from_secs(60));
    let error = refusal(&producer, message, ErrorKind::Unsupported).await;
    assert!(error.to_string().contains("timerWheelEnable"), "{error}");
    Ok(())
}
