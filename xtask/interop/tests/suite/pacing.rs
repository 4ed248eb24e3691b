//! Real servers behind a slow link, with the producer's default time limits.

use std::time::Duration;

use anyhow::Result;
use rktmq_producer::protocol::RequestCode;
use rktmq_producer::{Message, Producer};
use rktmq_testkit::SlowLink;

use crate::support::{Site, noise, pipeline};

real_only!(Open [v4 v5 proxy] two_brokers_on_one_slow_link_get_each_message_once);
real_only!(Open [v5] a_backlog_that_outlasts_the_timeout_does_not_expire);
real_only!(Open [v4 v5] many_groups_cost_few_heartbeat_bytes);

/// A producer that sends 1 MB a second, through buffers as large as Linux lets them grow.
async fn slow_producer(site: &Site) -> Result<Producer> {
    // Cold servers on a busy machine can take longer than an attempt may.
    let (topic, patient) = (site.topic().await?, site.producer().await?);
    pipeline(&patient, (0..200).map(|key| Message::new(&topic, "x").order_key(key))).await?;

    let link = SlowLink::new(site.tap.clone(), 1_000_000, Duration::from_millis(40));
    let client = site.client_builder().transport(link.buffer(4 << 20)).connect().await?;
    // Noise does not compress, and trying takes long in a debug build.
    Ok(Producer::builder(&client, site.name("group")).compression(None).build().await?)
}

async fn two_brokers_on_one_slow_link_get_each_message_once(site: Site) -> Result<()> {
    let (topic, producer) = (site.topic().await?, slow_producer(&site).await?);
    producer.send(Message::new(&topic, noise(4 << 20))).await?;
    pipeline(&producer, vec![Message::new(&topic, noise(10_000)); 800]).await?;
    site.read(&topic, 801).await.map(drop)
}

async fn a_backlog_that_outlasts_the_timeout_does_not_expire(site: Site) -> Result<()> {
    let (topic, producer) = (site.topic().await?, slow_producer(&site).await?);
    let message = Message::new(&topic, noise(10_000)).order_key("k");
    pipeline(&producer, (0..1200).map(|n| message.clone().flag(n))).await?;
    assert!(site.read(&topic, 1200).await?.iter().map(|message| message.flag).eq(0..1200));
    Ok(())
}

async fn many_groups_cost_few_heartbeat_bytes(site: Site) -> Result<()> {
    const GROUPS: usize = 200;
    let (topic, client, prefix) = (site.topic().await?, site.client().await?, site.name("many"));
    let mut producers = Vec::new();
    for n in 0..GROUPS {
        producers.push(Producer::builder(&client, format!("{prefix}-{n}")).build().await?);
        producers[n].send(Message::new(&topic, "x")).await?;
    }
    let mut frames = site.tap.frames();
    frames.retain(|frame| !frame.is_response() && frame.request_code() == RequestCode::HEART_BEAT);
    let bytes: usize = frames.iter().map(|heartbeat| heartbeat.body.len()).sum();
    assert!(bytes < 1000 * GROUPS, "{bytes} bytes in {} heartbeats", frames.len());
    // A later heartbeat that leaves a group out does not make the broker forget it.
    for n in [0, GROUPS - 1] {
        let listed = site.mqadmin(format!("producerConnection -g {prefix}-{n} -t {topic}")).await?;
        assert!(listed.contains(client.id()), "{listed}");
    }
    Ok(())
}
