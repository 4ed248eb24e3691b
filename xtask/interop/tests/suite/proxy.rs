//! What the 5.x proxy demands, and what it cannot do.

use std::time::Duration;

use anyhow::Result;
use rktmq_producer::{DelayLevel, ErrorKind, Message, MessageType, RequestError};

use crate::support::{PATIENCE, Site, pipeline, refusal};

conformance!(Open [proxy]
    each_topic_type_takes_only_its_own_kind,
    a_missing_topic_is_not_created,
    what_it_cannot_do_is_unsupported,
);

async fn each_topic_type_takes_only_its_own_kind(site: Site) -> Result<()> {
    use MessageType::{Delay, Fifo, Normal, Transaction};
    let producer = site.producer().await?;
    for (kind, takes) in [
        (Normal, [true, true, false, false]),
        (Fifo, [false, true, false, false]),
        (Delay, [false, false, true, true]),
        (Transaction, [false; 4]),
    ] {
        let plain = Message::new(site.typed_topic(kind).await?, "x");
        let keyed = plain.clone().order_key("order-42");
        let timer = keyed.clone().deliver_after(Duration::from_secs(3600));
        let delayed = plain.clone().delay_level(DelayLevel::HOURS_1);
        for (message, is_taken) in [plain, keyed, delayed, timer].into_iter().zip(takes) {
            // The proxy checks a batch's envelope alone, so both ways must be tried.
            let batched = pipeline(&producer, vec![message.clone(); 2]).await;
            assert_eq!(batched.is_ok(), is_taken, "{kind:?}, {message:?}: {batched:?}");
            producer.resume_all();
            if is_taken {
                producer.send(message).await?;
            } else {
                let error = refusal(&producer, message, ErrorKind::Illegal).await.to_string();
                assert!(error.contains(&format!("{kind:?}").to_uppercase()), "{error}");
            }
        }
    }
    Ok(())
}

/// The brokers behind it would create the topic.
async fn a_missing_topic_is_not_created(site: Site) -> Result<()> {
    let (topic, producer) = (site.name("missing"), site.producer().await?);
    let error = refusal(&producer, Message::new(&topic, "x"), ErrorKind::TopicNotFound).await;
    assert!(error.to_string().contains(&topic) && site.tap.sends().is_empty(), "{error}");
    Ok(())
}

async fn what_it_cannot_do_is_unsupported(site: Site) -> Result<()> {
    let (topic, producer) = (site.topic().await?, site.producer().await?);
    let client = producer.client();
    let Err(RequestError::NotSent(request)) =
        producer.request(Message::new(&topic, "x"), PATIENCE).await
    else {
        panic!("a request through the proxy must not be sent")
    };
    for error in [
        request.cause().clone(),
        client.create_topic("orders").await.unwrap_err(),
        client.delete_topic(&topic).await.unwrap_err(),
        client.topics().await.unwrap_err(),
    ] {
        assert_eq!(error.kind(), ErrorKind::Unsupported, "{error}");
        assert!(error.to_string().contains("proxy"), "{error}");
    }
    Ok(())
}
