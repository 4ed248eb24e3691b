//! Request-reply. The proxy carries none; see `proxy`.

use std::time::Duration;

use anyhow::Result;
use rktmq_producer::{ErrorKind, Message, Producer, RequestError, StoredMessage};
use xtask::java::Outgoing;

use crate::support::{PATIENCE, Site, until};

conformance!(Open [v4 v5] replies_go_on_after_another_producer_closes, silence_is_no_reply);
conformance!(Locked [v4 v5] replies_pass_acl);
real_only!(Open [v4 v5] java_answers_our_requests, we_answer_javas_request);

/// Waits for the request with this body.
async fn request_in(producer: &Producer, topic: &str, body: &str) -> Result<StoredMessage> {
    let client = producer.client();
    let find = async || {
        let mut messages = Vec::new();
        for queue in client.read_queues(topic).await? {
            messages.extend(client.pull(topic, &queue, 0, 32).await?.messages);
        }
        messages.retain(|message| message.body == body);
        Ok(messages)
    };
    Ok(until("the request", find, |found| !found.is_empty()).await?.remove(0))
}

async fn round_trip(
    requester: &Producer,
    responder: &Producer,
    topic: &str,
    body: &str,
) -> Result<()> {
    let request =
        async { Ok(requester.request(Message::new(topic, body.to_owned()), PATIENCE).await?) };
    let answer = async {
        anyhow::Ok(responder.reply(&request_in(responder, topic, body).await?, "pong").await?)
    };
    assert_eq!(tokio::try_join!(request, answer)?.0.body(), "pong");
    Ok(())
}

/// A broker forgets where a client's replies go when any of its producer groups leaves.
async fn replies_go_on_after_another_producer_closes(site: Site) -> Result<()> {
    let (topic, requester) = (site.topic().await?, site.producer().await?);
    let responder = site.producer().await?;
    for round in 0..4 {
        let other = site.producer_on(requester.client()).build().await?;
        other.send(Message::new(&topic, "x")).await?;
        round_trip(&requester, &responder, &topic, &format!("before {round}")).await?;
        other.close().await?;
        round_trip(&requester, &responder, &topic, &format!("after {round}")).await?;
    }
    Ok(())
}

async fn replies_pass_acl(site: Site) -> Result<()> {
    round_trip(&site.producer().await?, &site.producer().await?, &site.topic().await?, "ping").await
}

async fn silence_is_no_reply(site: Site) -> Result<()> {
    let (topic, producer) = (site.topic().await?, site.producer().await?);
    // On a busy machine so short a time may end before the request is sent.
    let request =
        async || Ok(producer.request(Message::new(&topic, "x"), Duration::from_millis(500)).await);
    let result =
        until("a sent request", request, |r| !matches!(r, Err(RequestError::NotSent(_)))).await?;
    let Err(RequestError::NoReply { cause, .. }) = result else { panic!("{result:?}") };
    assert_eq!(cause.kind(), ErrorKind::Timeout);
    Ok(())
}

async fn java_answers_our_requests(site: Site) -> Result<()> {
    let (topic, producer) = (site.topic().await?, site.producer().await?);
    let other = site.producer_on(producer.client()).build().await?;
    let (its_topic, group) = (topic.clone(), site.name("responders"));
    let responder = site.java(move |java| java.respond(&its_topic, &group, "re: ")).await?;
    let ask = async |body: &str| {
        let reply = producer.request(Message::new(&topic, body.to_owned()), PATIENCE).await?;
        assert_eq!(*reply.body(), format!("re: {body}"));
        anyhow::Ok(())
    };
    ask("订单 🚀").await?;
    ask(&"compressed both ways ".repeat(999)).await?;
    other.close().await?;
    // Java's replies go to each broker in turn.
    for _ in 0..8 {
        ask("after the close").await?;
    }
    assert_eq!(site.java(move |_| responder.stop()).await?.len(), 10);
    Ok(())
}

async fn we_answer_javas_request(site: Site) -> Result<()> {
    let (topic, producer) = (site.topic().await?, site.producer().await?);
    let (request, body) = (Outgoing::new(&topic, "ping"), "订单 🚀 ".repeat(999));
    let answer = async {
        Ok(producer.reply(&request_in(&producer, &topic, "ping").await?, body.clone()).await?)
    };
    let (reply, _) =
        tokio::try_join!(site.java(move |java| java.request(&request, PATIENCE)), answer)?;
    assert!(reply.body == body.as_bytes());
    Ok(())
}
