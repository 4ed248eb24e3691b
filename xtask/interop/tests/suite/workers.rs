//! What the person on call does for a worker, and what a worker does when a neighbour dies.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use anyhow::Result;
use rktmq_consumer::{Consumer, ErrorKind, Filter, FindingKind, Order, Overtaken, Received};
use rktmq_consumer::{Queue, Start, Subscription};
use rktmq_producer::Message;
use xtask::java::Joining;

use crate::support::{Reader, Site, numbers, pipeline, until, warm_up};

conformance!(Open [v4 v5 proxy]
    an_unordered_topic_beside_an_ordered_one_is_retried_and_dies_with_its_reason,
    a_burst_reaches_every_queue,
);
conformance!(Open [v4 v5]
    a_stuck_message_is_skipped_and_given_back_with_a_warning,
    a_group_is_created_and_deleted,
);
conformance!(Locked [v4 v5] a_dead_letter_has_its_reason_under_access_control);
real_only!(Open [v4 v5 proxy] a_crashed_members_ordered_queues_move_before_its_locks_run_out);
real_only!(Open [v5] a_java_member_is_not_asked_to_skip);

async fn reasons(site: &Site, group: &str, count: usize) -> Result<Vec<String>> {
    let letters = site.read(&format!("%DLQ%{group}"), count).await?.into_iter();
    Ok(letters
        .map(|mut it| it.properties.remove("RKTMQ_DEAD_REASON").unwrap_or_default())
        .collect())
}

async fn an_unordered_topic_beside_an_ordered_one_is_retried_and_dies_with_its_reason(
    site: Site,
) -> Result<()> {
    let (orders, timeouts, group) = (site.topic().await?, site.topic().await?, site.name("group"));
    let builder = Consumer::builder(&site.client().await?, &group)
        .subscription(Subscription::new(&orders).order(Order::Key))
        .subscription(Subscription::new(&timeouts).max_attempts(3));
    let settle = |message: Received| match (message.text(), message.attempt()) {
        (Ok("dies"), 1) | (Ok("recovers"), 1) => message.retry(),
        (Ok("dies"), _) => message.dead_letter_because("订单 42 is unknown"),
        _ => message.ack(),
    };
    let reader = Reader::settling(builder, settle).await?;
    reader.wait_for_queues(&orders, 8).await?;
    site.send(&timeouts, &["dies".into(), "recovers".into()]).await?;
    assert_eq!(reasons(&site, &group, 1).await?, ["订单 42 is unknown"]);
    assert_eq!(reader.finish(4).await?, ["dies", "dies", "recovers", "recovers"]);
    Ok(())
}

async fn a_dead_letter_has_its_reason_under_access_control(site: Site) -> Result<()> {
    let (topic, group) = (site.topic().await?, site.name("group"));
    let builder = site.consumer(&group, &topic).await?.order(Order::Key);
    let reader = Reader::settling(builder, |it| it.dead_letter_because("malformed")).await?;
    site.send(&topic, &numbers(0..1)).await?;
    assert_eq!(reasons(&site, &group, 1).await?, ["malformed"]);
    Ok(reader.consumer.close().await?)
}

async fn a_burst_reaches_every_queue(site: Site) -> Result<()> {
    let (topic, producer) = (site.topic().await?, site.producer().await?);
    warm_up(&producer, &topic).await?;
    let burst = numbers(0..200).into_iter().map(|body| Message::new(&topic, body));
    let mut by_queue: BTreeMap<Queue, usize> = BTreeMap::new();
    for receipt in pipeline(&producer, burst).await? {
        *by_queue.entry(receipt.queue().clone()).or_default() += 1;
    }
    // A broker that answers sooner may get more turns than the other.
    assert!(by_queue.len() >= 4 && by_queue.values().all(|count| *count <= 60), "{by_queue:?}");
    Ok(())
}

async fn a_stuck_message_is_skipped_and_given_back_with_a_warning(site: Site) -> Result<()> {
    let (topic, name) = (site.topic().await?, site.name("group"));
    let held = Arc::new(Mutex::new(Vec::new()));
    let holder = held.clone();
    let settle = move |message: Received| match (message.text(), message.attempt()) {
        (Ok("paid"), 1) => holder.lock().unwrap().push(message),
        (Ok("malformed"), _) => message.dead_letter_because("it is no JSON"),
        _ => message.ack(),
    };
    let builder = site.consumer(&name, &topic).await?.order(Order::Key);
    let reader = Reader::settling(builder, settle).await?;
    let events = [("paid", "order-1"), ("shipped", "order-1"), ("malformed", "order-2")];
    let events = events.map(|(body, key)| Message::new(&topic, body).order_key(key));
    let receipts = pipeline(&site.producer().await?, events).await?;
    reader.wait_for(2).await?;

    let group = site.admin.group(&name);
    let id = receipts[0].id().as_str();
    let plan = until("the index", async || Ok(group.plan_skip(id).await?), |_| true).await?;
    group.skip(&plan).await?;
    assert_eq!(reader.wait_for(3).await?[2].body(), "shipped");
    let lag = async || Ok(group.lag(Some(&topic)).await?.complete()?.iter().map(|it| it.lag).sum());
    until("the commit", lag, |lag: &i64| *lag == 0).await?;
    let all = until("both letters", async || Ok(group.plan_redrive().await?), |it| it.count() == 2);
    let judged = all.await?.letters.into_iter().map(|it| (it.reason.unwrap(), it.overtaken));
    let expected = [("an operator skipped it", Overtaken::Yes), ("it is no JSON", Overtaken::No)];
    assert_eq!(BTreeMap::from_iter(judged), expected.map(|(it, how)| (it.to_owned(), how)).into());
    let findings = group.diagnose(None).await?;
    let of_letters = findings.iter().find(|it| it.kind == FindingKind::DeadLetters);
    assert!(of_letters.is_some_and(|it| it.detail.contains("has 2 new")), "{findings:?}");

    let chosen = group.plan_redrive_of(|letter| letter.order_key() == Some("order-1")).await?;
    assert_eq!((chosen.count(), &*chosen.letters[0].topic), (1, &*topic));
    group.redrive(&chosen).await.complete()?;
    let back = reader.wait_for(4).await?.remove(3);
    assert_eq!((back.message.id(), back.attempt), (id, 2));
    let rest = group.plan_redrive().await?;
    assert_eq!((rest.count(), rest.letters[0].key.as_deref()), (1, Some("order-2")));
    group.redrive(&rest).await.complete()?;
    assert_eq!(reader.finish(5).await?, ["malformed", "malformed", "paid", "paid", "shipped"]);
    drop(held);
    Ok(())
}

async fn a_java_member_is_not_asked_to_skip(site: Site) -> Result<()> {
    let (topic, name) = (site.topic().await?, site.name("group"));
    let mut joining = Joining::new(&name, &topic);
    (joining.ordered, joining.fail_tag, joining.failures) = (true, Some("bad".into()), i32::MAX);
    let _member = site.java(move |java| java.join(&joining)).await?;
    let receipt = site.producer().await?.send(Message::new(&topic, "stuck").tag("bad")).await?;
    let group = site.admin.group(&name);
    let refusal =
        async || Ok(group.plan_skip(receipt.id().as_str()).await.err().map(|it| it.to_string()));
    let is_final =
        |said: &Option<String>| said.as_ref().is_none_or(|it| it.contains("cannot skip"));
    assert!(until("the refusal", refusal, is_final).await?.is_some());
    Ok(())
}

async fn a_group_is_created_and_deleted(site: Site) -> Result<()> {
    let (topic, name) = (site.topic().await?, site.name("group"));
    let group = site.admin.group(&name);
    assert_eq!(group.delete(None).await.unwrap_err().kind(), ErrorKind::GroupNotFound);
    assert_eq!(group.create(None).await?.results.len(), 2);
    assert!(group.members().await?.complete()?.is_empty());

    site.send(&topic, &numbers(0..8)).await?;
    let reader =
        Reader::settling(site.consumer(&name, &topic).await?, Received::dead_letter).await?;
    site.dead_letters(&name, 8).await?;
    assert_eq!(group.delete(None).await.unwrap_err().kind(), ErrorKind::Busy);
    reader.finish(8).await?;
    group.create(None).await?;
    assert_eq!(site.stored_offsets(&name, &topic).await?, [1; 8]);

    until("the deletion", async || Ok(group.delete(None).await?), |_| true).await?;
    assert_eq!(group.members().await.unwrap_err().kind(), ErrorKind::GroupNotFound);
    let dead_letters = site.admin.fetch_route(&format!("%DLQ%{name}")).await;
    assert_eq!(dead_letters.unwrap_err().kind(), ErrorKind::TopicNotFound);
    let again = Reader::start(site.consumer(&name, &topic).await?.start(Start::Earliest)).await?;
    assert_eq!(again.finish(8).await?, numbers(0..8));
    Ok(())
}

async fn a_crashed_members_ordered_queues_move_before_its_locks_run_out(site: Site) -> Result<()> {
    let (topic, group) = (site.topic().await?, site.name("group"));
    let survivor = Reader::start(site.consumer(&group, &topic).await?.order(Order::Key)).await?;
    // A runtime that is shut down closes its sockets and runs no task again.
    let runtime =
        tokio::runtime::Builder::new_multi_thread().worker_threads(1).enable_all().build()?;
    let (client, of_topic) = (site.client_builder(), topic.clone());
    let joining = runtime.spawn(async move {
        let builder = Consumer::builder(&client.connect().await?, group).order(Order::Key);
        Reader::start(builder.subscribe(&of_topic, Filter::all())).await
    });
    let reading = async {
        let victim = joining.await??;
        victim.wait_for_queues(&topic, 4).await?;
        anyhow::Ok(victim)
    };
    let victim = reading.await;
    runtime.shutdown_background();
    let _victim = victim?;
    let killed_at = Instant::now();
    survivor.wait_for_queues(&topic, 8).await?;
    // It cannot be sooner, and the locks alone would last for at least 57 s more.
    let waited = killed_at.elapsed();
    assert!((Duration::from_secs(13)..Duration::from_secs(40)).contains(&waited), "{waited:?}");
    Ok(survivor.consumer.close().await?)
}
