//! The ways to send.

use anyhow::Result;
use rktmq_producer::Message;

use crate::support::{Site, pipeline};

conformance!(Open [v4 v5 proxy] a_message_arrives);

async fn a_message_arrives(site: Site) -> Result<()> {
    let (topic, producer) = (site.topic().await?, site.producer().await?);
    let receipts = pipeline(&producer, [Message::new(&topic, "paid")]).await?;
    assert_eq!(site.read(&topic, 1).await?[0].id, receipts[0].id().as_str());
    Ok(())
}
