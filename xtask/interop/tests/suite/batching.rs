//! Where brokers treat a batch differently from a single message, the caller must not notice.

use anyhow::Result;
use futures_util::future::join_all;
use rktmq_producer::{
    Credentials, ErrorKind, Message, MessageType, Outcome, Producer, Receipt, SendError,
};
use xtask::{CLUSTER_NAME, Deployment, Server};

use crate::support::{Site, noise, pipeline, stored, until};

conformance!(Open [v4 v5 proxy dledger v492] compressed_and_plain_bodies_share_requests);
conformance!(Open [v5 dledger] a_receipt_names_the_queue_that_a_priority_chose);
conformance!(Open [v4 v5 proxy dledger] asking_whether_a_topic_needs_keys_stores_nothing);
real_only!(Open [v492 v452] batches_begin_at_4_9);
real_only!(Open [v5 proxy dledger] a_compaction_topic_refuses_every_message_without_keys);
real_only!(Locked [v4 v5 proxy] an_account_stores_only_in_the_topics_that_it_is_granted);
real_only!(Strict [v4 v5 proxy v492] a_batch_over_the_brokers_limit_is_split);

async fn results(
    producer: &Producer,
    messages: impl IntoIterator<Item = Message>,
) -> Result<Vec<Result<Receipt, SendError>>> {
    let mut deliveries = Vec::new();
    for message in messages {
        deliveries.push(producer.enqueue(message).await?);
    }
    Ok(join_all(deliveries).await)
}

fn failure(result: &Result<Receipt, SendError>) -> Option<(ErrorKind, Outcome)> {
    result.as_ref().err().map(|error| (error.kind(), error.outcome()))
}

async fn compressed_and_plain_bodies_share_requests(site: Site) -> Result<()> {
    let (topic, producer) = (site.topic().await?, site.producer().await?);
    let body = |n: usize| match n % 30 {
        0 | 10 => format!("{n:5}").repeat(1000).into_bytes(),
        20 => noise(5000),
        _ => format!("line {n}").into_bytes(),
    };
    pipeline(&producer, (0..600).map(|n| Message::new(&topic, body(n)).order_key("k"))).await?;
    let requests = site.tap.sends().len();
    assert!(requests < 40, "{requests} requests");
    let messages = site.read(&topic, 600).await?;
    assert!(messages.into_iter().map(|message| message.body).eq((0..600).map(body)));
    Ok(())
}

async fn a_receipt_names_the_queue_that_a_priority_chose(site: Site) -> Result<()> {
    let (topic, producer) = (site.topic().await?, site.producer().await?);
    let urgent = |priority| Message::new(&topic, "x").property("_SYS_MSG_PRIORITY_", priority);
    let receipts = pipeline(&producer, ["1", "1", "1", "9", "9", "9"].map(urgent)).await?;
    let messages = site.read(&topic, 6).await?;
    let queues = receipts.iter().map(|receipt| stored(&messages, receipt).queue);
    assert_eq!(queues.collect::<Vec<u32>>(), [1, 1, 1, 3, 3, 3]);
    Ok(())
}

async fn batches_begin_at_4_9(site: Site) -> Result<()> {
    let (topic, producer) = (site.topic().await?, site.producer().await?);
    pipeline(&producer, vec![Message::new(&topic, "x"); 300]).await?;
    assert_eq!(site.tap.batches().is_empty(), site.deployment == Deployment::V452);
    site.read(&topic, 300).await.map(drop)
}

async fn a_compaction_topic_refuses_every_message_without_keys(site: Site) -> Result<()> {
    let (topic, producer) = (site.name("compacted"), site.producer().await?);
    let attributes = "+cleanup.policy=COMPACTION,+message.type=NORMAL";
    site.mqadmin(format!("updateTopic -c {CLUSTER_NAME} -t {topic} -w 1 -r 1 -a {attributes}"))
        .await?;
    let queues = async || Ok(site.admin.fetch_route(&topic).await?.write_queues().len());
    until("the route", queues, |&queues| queues == 2).await?;

    let message = |n: usize| match Message::new(&topic, "x") {
        keyless if n.is_multiple_of(5) => keyless,
        message => message.key(format!("key-{n}")),
    };
    for _ in 0..2 {
        let error = producer.send_batch((1..=5).map(message)).await.map(drop).unwrap_err();
        assert_eq!((error.kind(), error.outcome()), (ErrorKind::Illegal, Outcome::NotStored));
        assert!(error.to_string().contains("key is missing"), "{error}");
        producer.send_batch((1..5).map(message)).await?;
        for (n, result) in results(&producer, (0..100).map(message)).await?.iter().enumerate() {
            let refusal = n.is_multiple_of(5).then_some((ErrorKind::Illegal, Outcome::NotStored));
            assert_eq!(failure(result), refusal, "message {n}");
        }
    }
    assert!(!site.tap.batches().is_empty(), "messages with keys are still batched");
    Ok(())
}

async fn asking_whether_a_topic_needs_keys_stores_nothing(site: Site) -> Result<()> {
    for kind in [MessageType::Normal, MessageType::Fifo] {
        let (topic, producer) = (site.typed_topic(kind).await?, site.producer().await?);
        let earlier = site.tap.sends().len();
        let batch = vec![Message::new(&topic, "x").order_key("k"); 3];
        assert_eq!(producer.send_batch(batch).await?[0].queue_offset(), 0);
        let has_asked = site.tap.sends()[earlier..].iter().any(|frame| frame.body == "?");
        assert_eq!(has_asked, site.server != Server::V4);
    }
    Ok(())
}

async fn an_account_stores_only_in_the_topics_that_it_is_granted(site: Site) -> Result<()> {
    let (granted, denied) = (site.topic().await?, site.topic().await?);
    let (user, secret) = (site.name("user"), "made-up-secret");
    let cluster = format!("-c {CLUSTER_NAME}");
    if site.server == Server::V4 {
        let rights = format!("-i DENY -u PUB|SUB -t {granted}=PUB");
        site.mqadmin(format!("updateAclConfig {cluster} -a {user} -s {secret} {rights}")).await?;
    } else {
        site.mqadmin(format!("createUser {cluster} -u {user} -p {secret}")).await?;
        let rights = format!("-r Topic:{granted} -a Pub -d Allow");
        site.mqadmin(format!("createAcl {cluster} -s User:{user} {rights}")).await?;
    }
    let account = Credentials::new(user, secret);

    // The producer is already batching to this topic when it loses the permission.
    let producer = site.producer().await?;
    pipeline(&producer, vec![Message::new(&denied, "as the admin"); 20]).await?;
    producer.client().set_credentials(account.clone())?;
    // 4.9 reads its account file again a moment after it changes.
    let send = async || Ok(producer.send(Message::new(&granted, "x")).await?);
    until("the new account", send, |_| true).await?;

    let refusal = Some((ErrorKind::Denied, Outcome::NotStored));
    let outcomes = results(&producer, vec![Message::new(&denied, "as the user"); 1000]).await?;
    assert_eq!(outcomes.iter().filter(|result| failure(result) != refusal).count(), 0);
    let batch = producer.send_batch(vec![Message::new(&denied, "as the user"); 3]).await;
    assert_eq!(batch.map_err(|error| error.kind()).err(), Some(ErrorKind::Denied));
    let receipts = pipeline(&producer, vec![Message::new(&granted, "x"); 100]).await?;
    assert!(receipts.iter().any(|receipt| site.tap.batched(receipt)));
    site.read(&denied, 20).await?;
    site.read(&granted, 101).await?;

    if site.server == Server::V5 {
        // This account may not make the offset query that asks a new broker for its version.
        let client = site.client_builder().credentials(account).connect().await?;
        let timer = Message::new(&granted, "x").deliver_after(std::time::Duration::from_secs(600));
        site.producer_on(&client).build().await?.send(timer).await?;
    }
    Ok(())
}

/// The limit is 64 KiB. The small messages pass it only as stored records, which 4.9.2 counts.
async fn a_batch_over_the_brokers_limit_is_split(site: Site) -> Result<()> {
    let (topic, producer) = (site.topic().await?, site.producer().await?);
    let mut sent = 0;
    for (count, bytes) in [(1, 1), (40, 3000), (450, 30)] {
        let message = |n| Message::new(&topic, noise(bytes)).order_key("k").flag(n);
        pipeline(&producer, (sent..sent + count).map(message)).await?;
        sent += count;
    }
    let batch = producer.send_batch(vec![Message::new(&topic, noise(3000)); 40]).await;
    let error = batch.map(drop).unwrap_err();
    assert_eq!(
        (error.kind(), error.outcome()),
        (ErrorKind::Illegal, Outcome::NotStored),
        "{error}"
    );
    let messages = site.read(&topic, sent as usize).await?;
    assert!(messages.iter().map(|message| message.flag).eq(0..sent));
    Ok(())
}
