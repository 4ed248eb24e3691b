//! Groups that pop, and priorities.

use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use rktmq_consumer::{
    Client, Consumer, ConsumerBuilder, Credentials, ErrorKind, Filter, FindingKind,
};
use rktmq_consumer::{NewTopic, Order, Received, Start};
use rktmq_producer::{Message, Producer};
use rktmq_transaction::Outbox;
use rktmq_transaction::sqlx::SqlitePool;
use tokio::time::{sleep, timeout};
use xtask::{CLUSTER_NAME, Cluster, Options};

use crate::support::{PATIENCE, Reader, Site, numbers, pipeline, until};

conformance!(Open [v5]
    more_members_than_queues_get_each_message_once,
    a_message_is_renewed_retried_given_up_and_given_back,
    an_ordered_group_keeps_each_keys_order_through_retries_and_a_close,
    the_highest_priority_comes_first_also_through_the_outbox,
    filters_and_a_reset_apply,
    a_group_goes_from_pull_to_pop_and_back,
);
conformance!(Open [v4 proxy] pop_is_refused);
real_only!(Open [v5] the_other_retry_topic_works, the_key_value_store_works);
real_only!(Locked [v5] a_retry_needs_a_right_of_its_own);

const LEASE: Duration = Duration::from_secs(5);

async fn popper(site: &Site, group: &str, topic: &str) -> Result<ConsumerBuilder> {
    Ok(site.consumer(group, topic).await?.pop())
}

async fn next(consumer: &Consumer) -> Result<Received> {
    timeout(PATIENCE, consumer.recv()).await?.context("the consumer closed")
}

async fn more_members_than_queues_get_each_message_once(site: Site) -> Result<()> {
    let (topic, group) = (site.name("topic"), site.name("group"));
    site.admin.create_topic(NewTopic::new(&topic).queues(1)).await?;
    let (done, mut bodies) = tokio::sync::mpsc::unbounded_channel();
    let mut members = Vec::new();
    for index in 0..5 {
        let (consumer, done) = (popper(&site, &group, &topic).await?.build().await?, done.clone());
        members.push(consumer.clone());
        let handler = async move |message: rktmq_consumer::Envelope| {
            sleep(Duration::from_millis(20)).await;
            Ok(done.send((message.text()?.to_owned(), index))?)
        };
        tokio::spawn(async move { consumer.run(2, handler).await });
    }
    let listed = site.admin.group(&group).members().await?.complete()?;
    assert!(
        listed.len() == 5
            && listed.iter().all(|it| it.report.as_ref().is_ok_and(|it| !it.popped.is_empty()))
    );

    site.send(&topic, &numbers(0..500)).await?;
    let mut all = Vec::new();
    while all.len() < 500 {
        all.extend(timeout(PATIENCE, bodies.recv()).await?);
        if all.len() == 250 {
            members[0].close().await?;
        }
    }
    assert!((0..5).all(|index| all.iter().any(|(_, member)| *member == index)), "{all:?}");
    all.sort();
    assert!(all.iter().map(|(body, _)| body).eq(&numbers(0..500)));
    Ok(())
}

async fn a_message_is_renewed_retried_given_up_and_given_back(site: Site) -> Result<()> {
    live_through(&site.client().await?, &site.topic().await?, &site.name("group"), '_').await
}

async fn the_other_retry_topic_works(site: Site) -> Result<()> {
    live_on_a_broker_with(&site, "enableRetryTopicV2", '+').await
}

async fn the_key_value_store_works(site: Site) -> Result<()> {
    live_on_a_broker_with(&site, "popConsumerKVServiceEnable", '_').await
}

async fn live_on_a_broker_with(site: &Site, setting: &str, separator: char) -> Result<()> {
    let options = Options::new(site.server).brokers(1).property("popConsumerKVServiceInit", true);
    let cluster = Cluster::start(options.property(setting, true))?;
    let client = Client::builder(cluster.name_server()).request_timeout(PATIENCE).connect().await?;
    client.create_topic(NewTopic::new("mail").queues(2)).await?;
    live_through(&client, "mail", "mailer", separator).await
}

/// Takes three messages through every step that a popped one can take.
async fn live_through(client: &Client, topic: &str, group: &str, separator: char) -> Result<()> {
    let builder = || Consumer::builder(client, group).subscribe(topic, Filter::all()).pop();
    let consumer = builder().invisible_for(LEASE).max_attempts(2).build().await?;
    let producer = Producer::builder(client, "sender").timeout(PATIENCE).build().await?;
    let mut held = Vec::new();
    for body in ["slow", "quick", &"fails ".repeat(2000)] {
        producer.send(Message::new(topic, body.to_owned()).tag("t").key("k")).await?;
        held.push(next(&consumer).await?);
    }
    let (fails, began) = (held.pop().unwrap(), Instant::now());
    let id = fails.id().to_owned();
    fails.retry_after(Duration::from_secs(3));
    held.pop().unwrap().ack();

    let lag = async || Ok(client.group(group).lag(None).await?.complete()?);
    let queues = until("the due retry", lag, |all| all.iter().any(|queue| queue.lag == 1)).await?;
    let waiting = queues.iter().find(|queue| queue.lag == 1).unwrap();
    assert_eq!(waiting.topic, format!("%RETRY%{group}{separator}{topic}"));
    assert!(waiting.is_popped && began.elapsed() >= Duration::from_secs(2));
    let again = next(&consumer).await?;
    assert_eq!(
        (again.id(), &*again.topic, again.attempt(), again.tag()),
        (&*id, topic, 2, Some("t"))
    );

    // Both outlast two leases, one of them in the retry topic. Neither may come again.
    assert!(timeout(2 * LEASE + LEASE / 2, consumer.recv()).await.is_err());
    held.pop().unwrap().ack();
    again.dead_letter_because("no stock");
    consumer.commit().await?;
    let plan = async || Ok(client.group(group).plan_redrive().await?);
    let plan = until("the dead letter", plan, |plan| plan.count() == 1).await?;
    let letter = &plan.letters[0];
    assert_eq!(
        (&*letter.id, &*letter.topic, letter.reason.as_deref()),
        (&*id, topic, Some("no stock"))
    );
    client.group(group).redrive(&plan).await.complete()?;
    let back = next(&consumer).await?;
    assert_eq!((back.id(), &*back.topic, back.body.len()), (&*id, topic, 12_000));
    back.ack();
    let stray = timeout(2 * LEASE, consumer.recv()).await;
    assert!(stray.is_err(), "{stray:?}");

    // A broker spreads its leases over eight queues. The redrive must have jammed none of them.
    let (mut sent, mut returned) = (0, 0);
    while returned < 24 {
        if sent < 24 {
            producer.send(Message::new(topic, "later")).await?;
            sent += 1;
        }
        let message = next(&consumer).await?;
        if message.attempt() == 1 {
            message.retry_after(Duration::from_secs(1));
        } else {
            message.ack();
            returned += 1;
        }
    }
    Ok(consumer.close().await?)
}

async fn an_ordered_group_keeps_each_keys_order_through_retries_and_a_close(
    site: Site,
) -> Result<()> {
    let (topic, group) = (site.topic().await?, site.name("group"));
    let message = |(number, body): (usize, String)| {
        let tag = if number % 97 == 3 { "fail" } else { "fine" };
        Message::new(&topic, body).order_key(format!("key-{}", number % 10)).tag(tag)
    };
    let producer = site.producer().await?;
    pipeline(&producer, numbers(0..300).into_iter().enumerate().map(message)).await?;
    let ordered = async || anyhow::Ok(popper(&site, &group, &topic).await?.order(Order::Key));
    let first = Reader::failing(ordered().await?, "fail", 1).await?;
    first.finish(303 + 1).await?;
    pipeline(&producer, numbers(0..400).into_iter().enumerate().skip(300).map(message)).await?;
    let second = Reader::start(ordered().await?).await?;
    assert_eq!(second.finish(100).await?, numbers(300..400));

    let seen = [first.seen(), second.seen()].concat();
    for key in 0..10 {
        let of_key =
            seen.iter().map(|it| it.body().parse::<usize>().unwrap()).filter(|it| it % 10 == key);
        assert!(of_key.is_sorted(), "key {key}");
    }
    assert_eq!(site.stored_offsets(&group, &topic).await?.iter().sum::<i64>(), 400);
    Ok(())
}

async fn the_highest_priority_comes_first_also_through_the_outbox(site: Site) -> Result<()> {
    let topic = site.name("topic");
    site.admin.create_topic(NewTopic::new(&topic).priorities(3)).await?;
    let producer = site.producer().await?;
    let message = |number: u32| Message::new(&topic, (number % 3).to_string()).priority(number % 3);
    for (receipt, number) in pipeline(&producer, (0..60).map(message)).await?.iter().zip(0..) {
        assert_eq!(receipt.queue().id, number % 3);
    }
    let folder = xtask::Scratch::new()?;
    let pool =
        SqlitePool::connect(&format!("sqlite://{}/db?mode=rwc", folder.path().display())).await?;
    let outbox = Outbox::new(&pool);
    outbox.create_table().await?;
    let mut sql = pool.begin().await?;
    outbox.add_all(&mut sql, (0..60).map(message)).await?;
    outbox.commit(sql).await?;
    let relay = outbox.relay(&producer).await?;
    for stored in site.read(&topic, 120).await? {
        assert_eq!(stored.body, stored.queue.to_string().as_bytes());
    }
    relay.close().await;

    // One at a time, since pops that are under way together may pass each other.
    let consumer = popper(&site, &site.name("group"), &topic).await?.build().await?;
    let mut by_broker = std::collections::BTreeMap::<String, Vec<u32>>::new();
    for _ in 0..120 {
        let message = next(&consumer).await?;
        by_broker
            .entry(message.queue().broker_name.clone())
            .or_default()
            .push(message.text()?.parse()?);
        message.ack();
    }
    for priorities in by_broker.values() {
        assert!(priorities.is_sorted_by(|a, b| a >= b), "{priorities:?}");
    }
    Ok(consumer.close().await?)
}

async fn filters_and_a_reset_apply(site: Site) -> Result<()> {
    let (topic, producer) = (site.topic().await?, site.producer().await?);
    let message = |(body, tag): (String, &str)| Message::new(&topic, body).tag(tag);
    pipeline(
        &producer,
        numbers(0..30).into_iter().zip(["Aa", "BB", "other"].into_iter().cycle()).map(message),
    )
    .await?;
    let wanted =
        Vec::from_iter(numbers(0..30).into_iter().step_by(3).flat_map(|it| [it.clone(), it]));
    for filter in [Filter::tags(["Aa"]), Filter::sql("TAGS = 'Aa'")] {
        let group = site.admin.group(site.name("group"));
        let builder = Consumer::builder(&site.client().await?, group.name());
        let reader = Reader::start(builder.subscribe(&topic, filter).pop()).await?;
        reader.wait_for(10).await?;
        group.reset(&group.plan_reset(None, Start::Earliest).await?).await.complete()?;
        assert_eq!(reader.finish(20).await?, wanted);
    }
    Ok(())
}

async fn a_group_goes_from_pull_to_pop_and_back(site: Site) -> Result<()> {
    let (topic, group) = (site.topic().await?, site.name("group"));
    let puller = site.consumer(&group, &topic).await?.build().await?;
    let error = popper(&site, &group, &topic).await?.build().await.unwrap_err();
    assert!(error.to_string().contains("pulls, and this one would pop"), "{error}");
    site.send(&topic, &["first".into()]).await?;
    let message = next(&puller).await?;
    puller.pause();
    message.retry_after(Duration::from_secs(1));
    puller.close().await?;

    let member = popper(&site, &group, &topic).await?.build().await?;
    let error = site.consumer(&group, &topic).await?.build().await.unwrap_err();
    assert!(error.to_string().contains("pops, and this one would pull"), "{error}");
    let message = next(&member).await?;
    assert_eq!((message.text()?, &*message.topic, message.attempt()), ("first", &*topic, 2));
    message.ack();
    site.send(&topic, &["second".into()]).await?;
    next(&member).await?.retry_after(Duration::from_secs(2));
    member.close().await?;

    let reader = Reader::start(site.consumer(&group, &topic).await?).await?;
    let group = site.admin.group(&group);
    let is_stranded = |all: &Vec<rktmq_consumer::Finding>| {
        all.iter().any(|it| it.kind == FindingKind::StrandedRetries)
    };
    until("the stranded retry", async || Ok(group.diagnose(None).await?), is_stranded).await?;
    let moved = group.redrive_pop_retries().await?.complete()?;
    assert_eq!(moved.iter().map(|(_, _, count)| count).sum::<u64>(), 1);
    assert_eq!(reader.finish(1).await?, ["second"]);
    assert_eq!(reader.seen()[0].message.topic, *topic);

    group.delete(None).await?;
    let mut topics = site.admin.topics().await?;
    topics.retain(|topic| topic.contains(group.name()));
    assert!(topics.is_empty(), "{topics:?}");
    Ok(())
}

async fn pop_is_refused(site: Site) -> Result<()> {
    let builder = popper(&site, &site.name("group"), &site.topic().await?).await?;
    let error = builder.build().await.unwrap_err();
    assert!(
        error.kind() == ErrorKind::Unsupported && error.to_string().contains("leave out pop"),
        "{error}"
    );
    Ok(())
}

async fn a_retry_needs_a_right_of_its_own(site: Site) -> Result<()> {
    let (topic, group, user) = (site.topic().await?, site.name("group"), site.name("user"));
    let grant = |resources: String| {
        site.mqadmin(format!(
            "createAcl -c {CLUSTER_NAME} -s User:{user} -r {resources} -a Sub -d Allow"
        ))
    };
    site.mqadmin(format!("createUser -c {CLUSTER_NAME} -u {user} -p made-up-secret")).await?;
    grant(format!("Topic:{topic},Group:{group}")).await?;
    let client = site
        .client_builder()
        .credentials(Credentials::new(&user, "made-up-secret"))
        .connect()
        .await?;
    let builder = Consumer::builder(&client, &group).subscribe(&topic, Filter::all()).pop();
    let reader = Reader::failing(builder.invisible_for(LEASE), "fail", 2).await?;
    site.producer().await?.send(Message::new(&topic, "x").tag("fail")).await?;

    // The second failure cannot be told, so the message comes back when its lease runs out.
    assert_eq!(reader.wait_for(3).await?[2].attempt, 3);
    let advice = format!("the right to subscribe as the group {group}_{topic}");
    assert!(reader.events().iter().any(|event| event.to_string().contains(&advice)));
    Ok(reader.consumer.close().await?)
}
