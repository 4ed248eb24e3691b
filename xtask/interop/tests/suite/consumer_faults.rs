//! A consumer while operators delete, forbid, roll back and restart, and while handlers hang.

use std::sync::Mutex;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use rktmq_consumer::{BoxError, Client, Consumer, Envelope, Event, Filter, NewTopic, Order, Start};
use rktmq_producer::protocol::header::DeleteTopicInBroker;
use rktmq_producer::protocol::operator::UpdateGroupAccess;
use rktmq_producer::{Address, Message, MessageType, Producer};
use tokio::task::spawn_blocking;
use tokio::time::{sleep, timeout};
use xtask::java::Joining;
use xtask::{CLUSTER_NAME, Cluster, Node, Options};

use crate::support::{PATIENCE, Reader, Site, noise, numbers, pipeline, until};

conformance!(Open [v4 v5 proxy]
    members_that_start_together_skip_all_history,
    the_old_filter_joins_after_a_canary,
);
conformance!(Open [v4 v5] a_topic_that_is_made_again_loses_nothing, the_longest_group_name_gets_retries);
conformance!(Open [v5] a_forbidden_topic_is_not_read, a_reset_just_after_a_restart_takes_effect);
real_only!(Open [v5]
    a_failed_message_of_a_compaction_topic_comes_back_itself,
    retries_come_back_beside_javas_lite_consumer,
    a_hung_handler_holds_up_only_its_key_and_ends_at_the_close,
    a_name_server_that_restarts_empty_changes_nothing,
);
real_only!(Open [v4] mqadmin_resets_a_group_with_an_empty_queue, a_wholly_expired_queue_is_reported);

async fn masters(site: &Site, topic: &str) -> Result<Vec<Address>> {
    Ok(site.admin.fetch_route(topic).await?.masters().cloned().collect())
}

fn bodies(reader: &Reader) -> Vec<String> {
    reader.seen().iter().map(|seen| seen.body().to_owned()).collect()
}

fn has_reported(reader: &Reader, text: &str) -> bool {
    reader.events().iter().any(|event| event.to_string().contains(text))
}

/// One group has read the old topic itself, and the other has only found its offsets stored. The
/// new topic's queues get fewer messages than the old ones had, as many, and more.
async fn a_topic_that_is_made_again_loses_nothing(site: Site) -> Result<()> {
    let (topic, idle_group) = (site.topic().await?, site.name("group"));
    site.send(&topic, &numbers(0..16)).await?;
    Reader::start(site.consumer(&idle_group, &topic).await?).await?.finish(16).await?;
    let idle = Reader::start(site.consumer(&idle_group, &topic).await?).await?;
    let busy = Reader::start(site.consumer(&site.name("group"), &topic).await?).await?;
    busy.wait_for(16).await?;
    idle.wait_for_queues(&topic, 8).await?;
    sleep(Duration::from_secs(1)).await;

    // As mqadmin does it, which leaves the offsets on 4.9.
    for master in masters(&site, &topic).await? {
        site.admin.call(&master, &DeleteTopicInBroker { topic: topic.clone() }).await?;
    }
    let again = NewTopic::new(&topic).queues(Site::QUEUES).message_type(MessageType::Normal);
    site.admin.create_topic(again.extend()).await?;
    let (queues, new) = (site.admin.read_queues(&topic).await?, numbers(100..136));
    let places = queues.iter().enumerate().flat_map(|(nth, queue)| vec![queue.clone(); nth + 1]);
    let messages =
        new.iter().zip(places).map(|(body, to)| Message::new(&topic, body.clone()).queue(to));
    let receipts = pipeline(&site.producer().await?, messages).await?;
    assert_eq!(receipts[0].queue_offset(), 0, "the topic is not new");

    assert_eq!(idle.finish(36).await?, new);
    assert_eq!(busy.finish(52).await?, [numbers(0..16), new].concat());
    Ok(())
}

async fn members_that_start_together_skip_all_history(site: Site) -> Result<()> {
    let topic = site.topic().await?;
    site.send(&topic, &numbers(0..80)).await?;
    site.read(&topic, 80).await?;
    let clients = [site.client().await?, site.client().await?, site.client().await?];
    for round in 0..12 {
        let group = site.name("group");
        let start = async |nth: usize| {
            sleep(Duration::from_millis(nth as u64 * round)).await;
            let builder = Consumer::builder(&clients[nth], &group).subscribe(&topic, Filter::all());
            Reader::start(builder.start(Start::Latest)).await
        };
        let (a, b, c) = tokio::try_join!(start(0), start(1), start(2))?;
        assert_eq!(site.stored_offsets(&group, &topic).await?, [10; 8], "round {round}");
        let seen = tokio::try_join!(a.finish(0), b.finish(0), c.finish(0))?;
        assert_eq!(seen, (vec![], vec![], vec![]), "round {round}");
    }
    Ok(())
}

async fn the_old_filter_joins_after_a_canary(site: Site) -> Result<()> {
    let (topic, group) = (site.topic().await?, site.name("group"));
    let member = async |tag: &str, replaces: bool| {
        let builder = Consumer::builder(&site.client().await?, &group);
        let builder =
            builder.subscribe(&topic, Filter::tags([tag])).replace_subscriptions(replaces);
        Reader::start(builder).await
    };
    let old = member("paid", false).await?;
    let canary = member("sent", true).await?;
    until("the canary's filter", async || Ok(has_reported(&old, "by \"sent\"")), |&it| it).await?;
    canary.consumer.close().await?;
    member("paid", false).await?.wait_for_queues(&topic, 4).await.map(drop)
}

async fn the_longest_group_name_gets_retries(site: Site) -> Result<()> {
    let (topic, group) = (site.topic().await?, format!("{:x<120}", site.name("group")));
    let too_long = site.consumer(&format!("{group}x"), &topic).await?.build().await;
    assert!(too_long.unwrap_err().to_string().contains("120"));

    let reader = Reader::failing(site.consumer(&group, &topic).await?, "bad", 1).await?;
    site.producer().await?.send(Message::new(&topic, "x").tag("bad")).await?;
    assert_eq!(reader.wait_for(2).await?[1].attempt, 2);
    Ok(())
}

async fn a_forbidden_topic_is_not_read(site: Site) -> Result<()> {
    let (topic, group) = (site.topic().await?, site.name("group"));
    let allow = async |readable: bool| {
        let (consumer_group, readable) = (group.clone(), Some(readable));
        let request = UpdateGroupAccess { consumer_group, topic: topic.clone(), readable };
        for master in masters(&site, &topic).await? {
            assert_eq!(Some(site.admin.call(&master, &request).await?.readable), readable);
        }
        anyhow::Ok(())
    };
    allow(false).await?;
    site.send(&topic, &numbers(0..40)).await?;
    let reader = Reader::start(site.consumer(&group, &topic).await?).await?;
    let outcome = async || Ok((has_reported(&reader, "is forbidden"), bodies(&reader).len()));
    let outcome =
        until("a report", outcome, |&(is_reported, seen)| is_reported || seen > 0).await?;
    assert_eq!(outcome, (true, 0));

    allow(true).await?;
    assert_eq!(reader.finish(40).await?, numbers(0..40));
    Ok(())
}

/// The first member's long polls are still held, and are served before the second one's.
async fn a_reset_just_after_a_restart_takes_effect(site: Site) -> Result<()> {
    let (topic, group) = (site.topic().await?, site.name("group"));
    let first = Reader::start(site.consumer(&group, &topic).await?).await?;
    site.send(&topic, &numbers(0..8)).await?;
    first.wait_for(8).await?;
    sleep(Duration::from_millis(500)).await;
    first.consumer.close().await?;
    let second = Reader::start(site.consumer(&group, &topic).await?).await?;
    second.wait_for_queues(&topic, 8).await?;
    sleep(Duration::from_millis(500)).await;

    match site.kit() {
        Some(cluster) => cluster.group(&group).reset(&topic, 0),
        None => {
            drop(site.mqadmin(format!("resetOffsetByTime -g {group} -t {topic} -s 1000")).await?)
        }
    }
    site.send(&topic, &numbers(8..16)).await?;
    let distinct = async || Ok(std::collections::BTreeSet::from_iter(bodies(&second)).len());
    until("every message again", distinct, |&count| count == 16).await.map(drop)
}

/// The message has position 0 in its compaction log, where the commit log has another.
async fn a_failed_message_of_a_compaction_topic_comes_back_itself(site: Site) -> Result<()> {
    site.send(&site.topic().await?, &numbers(0..8)).await?;
    let topic = site.name("compacted");
    let settings = "-w 1 -r 1 -a +cleanup.policy=COMPACTION";
    site.mqadmin(format!("updateTopic -c {CLUSTER_NAME} -t {topic} {settings}")).await?;
    let queues = async || Ok(site.admin.fetch_route(&topic).await?.write_queues().len());
    until("the route", queues, |&queues| queues == 2).await?;
    site.producer().await?.send(Message::new(&topic, "price").key("k").tag("bad")).await?;

    let builder = site.consumer(&site.name("group"), &topic).await?;
    let reader = Reader::failing(builder, "bad", 1).await?;
    assert_eq!(reader.finish(2).await?, ["price", "price"]);
    Ok(())
}

async fn retries_come_back_beside_javas_lite_consumer(site: Site) -> Result<()> {
    let (topic, group) = (site.topic().await?, site.name("group"));
    let joining = Joining { lite: true, ..Joining::new(&group, &topic) };
    let _lite = site.java(move |java| java.join(&joining)).await?;
    // Ours comes last, so it gets broker-b's queues. Broker-a's retry queue would be Java's.
    let client = site.client_builder().client_id("zz").connect().await?;
    let builder = Consumer::builder(&client, &group).subscribe(&topic, Filter::all());
    let reader = Reader::failing(builder, "bad", 1).await?;
    let queues = reader.wait_for_queues(&topic, 4).await?;
    reader.wait_for_queues(&format!("%RETRY%{group}"), 2).await?;

    let bad = Message::new(&topic, "x").tag("bad").queue(queues[0].queue());
    pipeline(&site.producer().await?, vec![bad; 3]).await?;
    let attempts = Vec::from_iter(reader.wait_for(6).await?.iter().map(|seen| seen.attempt));
    assert_eq!(attempts, [1, 1, 1, 2, 2, 2]);
    Ok(())
}

async fn a_hung_handler_holds_up_only_its_key_and_ends_at_the_close(site: Site) -> Result<()> {
    let (topic, body) = (site.topic().await?, noise(1000));
    let queue = site.admin.read_queues(&topic).await?.remove(0);
    let message = |n: i32| Message::new(&topic, body.clone()).flag(n % 40).queue(queue.clone());
    pipeline(&site.producer().await?, (0..8000).map(message)).await?;
    let builder = site.consumer(&site.name("group"), &topic).await?.max_bytes(2 << 20);
    let builder = builder.order(Order::by_key(|message| Some(message.flag)));
    let consumer = builder.drain_timeout(Duration::from_secs(1)).build().await?;

    let handled = Mutex::new(0);
    let running = consumer.run(32, async |message: Envelope| -> Result<(), BoxError> {
        if message.flag == 0 {
            std::future::pending::<()>().await;
        }
        *handled.lock().unwrap() += 1;
        Ok(())
    });
    let closing = async {
        let all =
            until("the other keys", async || Ok(*handled.lock().unwrap()), |&n| n == 7800).await;
        assert!(consumer.close().await.is_err(), "no handler hung");
        all
    };
    let both = timeout(2 * PATIENCE, async { tokio::join!(running, closing) });
    both.await.context("run did not return")?.1.map(drop)
}

async fn mqadmin_resets_a_group_with_an_empty_queue(site: Site) -> Result<()> {
    let (topic, group) = (site.topic().await?, site.name("group"));
    let reader = Reader::start(site.consumer(&group, &topic).await?).await?;
    site.send(&topic, &numbers(0..7)).await?;
    reader.wait_for(7).await?;
    reader.wait_for_queues(&topic, 8).await?;
    reader.consumer.commit().await?;
    site.mqadmin(format!("resetOffsetByTime -g {group} -t {topic} -s 1000")).await?;
    reader.wait_for(14).await.map(drop)
}

async fn own_cluster(options: Options, topics: &[&str]) -> Result<(Cluster, Client, Producer)> {
    let cluster = spawn_blocking(move || Cluster::start(options)).await??;
    let client = Client::builder(cluster.name_server()).request_timeout(PATIENCE).connect().await?;
    for topic in topics {
        client.create_topic(NewTopic::new(*topic).queues(1)).await?;
    }
    let producer = Producer::builder(&client, "shop").timeout(PATIENCE).attempt_timeout(PATIENCE);
    let producer = producer.build().await?;
    Ok((cluster, client, producer))
}

async fn a_name_server_that_restarts_empty_changes_nothing(site: Site) -> Result<()> {
    // The broker registers again within 10 s, which is the least that it allows.
    let options =
        Options::new(site.deployment).brokers(1).property("registerNameServerPeriod", 10_000);
    let (mut cluster, client, producer) = own_cluster(options, &["orders"]).await?;
    let members =
        Client::builder(cluster.name_server()).request_timeout(PATIENCE).connect().await?;
    let reader =
        Reader::start(Consumer::builder(&members, "g").subscribe("orders", Filter::all())).await?;
    producer.send(Message::new("orders", "00000")).await?;
    reader.wait_for(1).await?;

    // The broker may register just as the name server is back, and then it takes another try.
    let route = members.link().watch_route("orders");
    for tries in 1.. {
        cluster =
            spawn_blocking(move || cluster.restart(Node::NameServer).map(|()| cluster)).await??;
        if route.refresh().await.is_err() {
            break;
        }
        assert!(tries < 5, "the name server was never seen empty");
    }
    let (mut sent, began) = (1, Instant::now());
    while sent < 3 || client.fetch_route("orders").await.is_err() && began.elapsed() < PATIENCE {
        producer.send(Message::new("orders", format!("{sent:05}"))).await?;
        sent += 1;
        reader.wait_for(sent).await?;
    }
    let changes = reader.events().into_iter().filter(|it| matches!(it, Event::Revoked { .. }));
    assert_eq!(changes.count(), 0);
    assert_eq!(reader.finish(sent).await?, numbers(0..sent));
    Ok(())
}

/// All records have one size, so that what the broker serves for the log's first is a whole one.
async fn a_wholly_expired_queue_is_reported(site: Site) -> Result<()> {
    let options =
        Options::new(site.deployment).brokers(1).property("mappedFileSizeCommitLog", 1 << 20);
    let (mut cluster, client, producer) = own_cluster(options, &["orders", "others"]).await?;
    for (topic, count) in [("orders", 100), ("others", 400)] {
        for _ in 0..count {
            producer.send(Message::new(topic, noise(3000))).await?;
        }
    }
    // A broker deletes old files only after it has run for a minute, so the test does it.
    let first_file = format!("{}/store/commitlog/{:020}", Node::Broker(0), 0);
    let restarting = spawn_blocking(move || {
        cluster.kill(Node::Broker(0))?;
        std::fs::remove_file(cluster.folder().join(first_file))?;
        cluster.restart(Node::Broker(0)).map(|()| cluster)
    });
    let _cluster = restarting.await??;

    let reader =
        Reader::start(Consumer::builder(&client, "g").subscribe("orders", Filter::all())).await?;
    let offset = async || Ok(reader.consumer.status().await.iter().map(|it| it.offset).max());
    until("the end of the queue", offset, |&offset| offset == Some(100)).await?;
    let expired = reader.events().into_iter().filter_map(|event| match event {
        Event::Expired { offsets, .. } => Some(offsets),
        _ => None,
    });
    assert_eq!(Vec::from_iter(expired.flatten()), Vec::from_iter(0..100));
    assert!(reader.seen().is_empty() && !has_reported(&reader, "damaged"));
    Ok(())
}
