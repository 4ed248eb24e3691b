//! Trace records, found and decoded as Apache's tools do it.

use std::time::Duration;

use anyhow::{Context, Result, ensure};
use rktmq_producer::protocol::name::TRACE_TOPIC;
use rktmq_producer::{Message, MessageType, Producer};
use xtask::java::TraceRecord;

use crate::support::{Site, pipeline, until};

conformance!(Locked [v4 v5] records_pass_tls_and_acl);
conformance!(Strict [proxy] the_proxy_turns_trace_off_by_default);
real_only!(Open [v4 v5 proxy] sends_are_traced);
real_only!(Open [v5 proxy] a_recall_is_traced);

/// The records about the messages with this id or key. A trace message holds others too.
async fn records(site: &Site, key: &str, count: usize) -> Result<Vec<TraceRecord>> {
    let key = key.to_owned();
    let find = site.ask_java(move |java| {
        let messages = java.query_key(TRACE_TOPIC, &key, 1)?;
        let bodies: Vec<u8> = messages.into_iter().flat_map(|m| m.body).collect();
        let mut records = java.decode_trace(&bodies)?;
        records.retain(|it| it.msg_id == key || it.keys.split(' ').any(|own| own == key));
        ensure!(records.len() >= count, "only {} of {count} records", records.len());
        Ok(records)
    });
    let mut records = find.await?;
    records.sort_by(|a, b| (&a.trace_type, &a.msg_id).cmp(&(&b.trace_type, &b.msg_id)));
    assert_eq!(records.len(), count, "{records:?}");
    Ok(records)
}

/// A close gives trace records little time, so the way for them is opened first.
async fn traced_producer(site: &Site) -> Result<Producer> {
    let producer = site.producer_on(&site.client().await?).trace().build().await?;
    producer.send(Message::new(TRACE_TOPIC, "warm-up")).await?;
    Ok(producer)
}

async fn sends_are_traced(site: Site) -> Result<()> {
    let (topic, producer, key) =
        (site.topic().await?, traced_producer(&site).await?, site.name("键"));
    let message = Message::new(&topic, "12345").tag("支付").key(&key).key("second");
    let receipts =
        pipeline(&producer, [message.clone(), message, Message::new(&topic, "x")]).await?;
    producer.close().await?;
    assert_eq!(producer.dropped_traces(), 0);

    for record in records(&site, &key, 2).await? {
        let receipt =
            receipts.iter().find(|r| r.id().as_str() == record.msg_id).context("no id")?;
        assert_eq!(
            [&*record.trace_type, &record.group_name, &record.topic, &record.tags, &record.keys],
            ["Pub", producer.group(), &topic, "支付", &format!("{key} second")]
        );
        assert_eq!(record.store_host, receipt.broker_address().to_string());
        assert_eq!(record.offset_msg_id, receipt.offset_id().context("no offset id")?.to_string());
        let kind = record.msg_type.as_deref();
        assert_eq!((record.body_length, kind, record.is_success), (5, Some("Normal_Msg"), true));
    }
    assert_eq!(records(&site, receipts[2].id().as_str(), 1).await?[0].body_length, 1);
    Ok(())
}

async fn a_recall_is_traced(site: Site) -> Result<()> {
    let topic = site.typed_topic(MessageType::Delay).await?;
    let producer = traced_producer(&site).await?;
    let timer = Message::new(&topic, "x").deliver_after(Duration::from_secs(3600));
    let receipt = producer.send(timer).await?;
    producer.recall(&topic, &receipt.recall_handle().context("no handle")?).await?;

    let [sent, recalled] = &records(&site, receipt.id().as_str(), 2).await?[..] else { panic!() };
    assert_eq!((&*sent.trace_type, sent.msg_type.as_deref()), ("Pub", Some("Delay_Msg")));
    assert_eq!(
        [&*recalled.trace_type, &recalled.group_name, &recalled.topic, &recalled.msg_id],
        ["Recall", producer.group(), &topic, receipt.id().as_str()]
    );
    assert!(recalled.is_success);
    Ok(())
}

async fn records_pass_tls_and_acl(site: Site) -> Result<()> {
    let (topic, producer) = (site.topic().await?, traced_producer(&site).await?);
    let id = producer.send(Message::new(&topic, "x")).await?.id().to_string();
    let records = async || site.read_at_least(TRACE_TOPIC, 2).await;
    until("the record", records, |all| all.iter().any(|m| m.keys.contains(&id))).await.map(drop)
}

async fn the_proxy_turns_trace_off_by_default(site: Site) -> Result<()> {
    let (topic, records) = (site.topic().await?, site.topic().await?);
    let producer = site.producer_on(&site.client().await?).trace_to(records).build().await?;
    producer.send(Message::new(&topic, "x")).await?;
    producer.close().await?;
    assert_eq!(producer.dropped_traces(), 0);
    assert!(site.tap.sends().iter().all(|frame| frame.fields.get("b") == Some(&topic)));
    Ok(())
}
