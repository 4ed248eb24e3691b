//! Delay levels, timers and recall.

use std::time::{Duration, SystemTime};

use anyhow::{Context, Result};
use rktmq_producer::{DelayLevel, ErrorKind, Message, MessageType, RecallHandle, ResponseCode};

use crate::support::{Site, pipeline, refusal};

conformance!(Open [v4 v5 proxy dledger controller v492 v452] a_delay_level_holds_a_message_back);
conformance!(Open [v5 proxy] timers_fire_unless_recalled, a_timer_is_at_most_three_days);
conformance!(Open [v4 v492 v452] timers_and_recall_are_refused);
conformance!(Strict [v5 proxy] recall_is_off_by_default);

const HOUR: Duration = Duration::from_secs(3600);

async fn a_delay_level_holds_a_message_back(site: Site) -> Result<()> {
    let (topic, producer) = (site.typed_topic(MessageType::Delay).await?, site.producer().await?);
    let levels = [DelayLevel::HOURS_2, DelayLevel(99), DelayLevel::SECONDS_1];
    let messages = levels.map(|level| Message::new(&topic, "x").tag("due").delay_level(level));
    let receipts = pipeline(&producer, messages).await?;

    let due = site.read(&topic, 1).await?.remove(0);
    assert_eq!((&*due.id, due.tag.as_deref()), (receipts[2].id().as_str(), Some("due")));
    assert!(due.store_millis >= due.born_millis + 990, "{due:?}");
    Ok(())
}

async fn timers_fire_unless_recalled(site: Site) -> Result<()> {
    let (topic, producer) = (site.typed_topic(MessageType::Delay).await?, site.producer().await?);
    let message = |body: &'static str| Message::new(&topic, body).order_key("one queue");
    let recall = async |handle: &RecallHandle| producer.recall(&topic, handle).await;
    // This also warms the brokers up, so that the second recall comes in time.
    let distant = producer.send(message("distant").deliver_after(HOUR)).await?;
    assert_eq!(recall(&distant.recall_handle().context("no handle")?).await?, *distant.id());

    let delay = Duration::from_secs(5);
    let recalled = producer.send(message("recalled").deliver_after(delay)).await?;
    let handle = recalled.recall_handle().context("no handle")?;
    assert_eq!(recall(&handle.to_string().parse()?).await?, *recalled.id());
    let messages = [
        message("past").deliver_at(SystemTime::now() - HOUR),
        message("after").deliver_after(delay),
        message("at").deliver_at(SystemTime::now() + delay + Duration::from_secs(1)),
    ];
    pipeline(&producer, messages).await?;

    let mut messages = site.read(&topic, 3).await?;
    messages.sort_by(|a, b| a.body.cmp(&b.body));
    let bodies: Vec<&[u8]> = messages.iter().map(|message| &*message.body).collect();
    assert_eq!(bodies, [&b"after"[..], b"at", b"past"]);
    // Brokers round down to a second.
    assert!(messages[..2].iter().all(|message| message.store_millis > message.born_millis + 3900));
    assert_eq!(recall(&handle).await.unwrap_err().code(), Some(ResponseCode::ILLEGAL_OPERATION));
    Ok(())
}

async fn a_timer_is_at_most_three_days(site: Site) -> Result<()> {
    let (topic, producer) = (site.typed_topic(MessageType::Delay).await?, site.producer().await?);
    producer.send(Message::new(&topic, "x").deliver_after(HOUR * 71)).await?;
    let before = site.tap.sends().len();
    refusal(&producer, Message::new(&topic, "x").deliver_after(HOUR * 73), ErrorKind::Illegal)
        .await;
    assert_eq!(site.tap.sends().len(), before + 1);
    Ok(())
}

async fn timers_and_recall_are_refused(site: Site) -> Result<()> {
    let (topic, producer) = (site.topic().await?, site.producer().await?);
    let timer = Message::new(&topic, "x").deliver_after(HOUR);
    refusal(&producer, timer.clone().order_key(1), ErrorKind::Unsupported).await;
    refusal(&producer, timer, ErrorKind::Unsupported).await;
    assert!(site.tap.sends().is_empty());

    // This release leaves a request that it does not know unanswered.
    if site.deployment == xtask::Deployment::V452 {
        return Ok(());
    }
    let error = producer.recall(&topic, &RecallHandle::new(&topic, "broker-a", 0, "id")).await;
    assert_eq!(error.unwrap_err().kind(), ErrorKind::Unsupported);
    Ok(())
}

async fn recall_is_off_by_default(site: Site) -> Result<()> {
    let (topic, producer) = (site.typed_topic(MessageType::Delay).await?, site.producer().await?);
    let handle = RecallHandle::new(&topic, "broker-a", 0, "id");
    let error = producer.recall(&topic, &handle).await.unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Unsupported, "{error}");
    assert!(error.to_string().contains("recallMessageEnable"), "{error}");
    Ok(())
}
