//! rktmq's consumer by itself.

use std::collections::BTreeMap;
use std::time::{Duration, SystemTime};

use anyhow::{Context, Result};
use rktmq_consumer::{Consumer, Event, FileOffsets, Filter, Order, Received, Start};
use rktmq_producer::{Compression, Message, MessageType, Queue};
use tokio::time::sleep;
use xtask::{Scratch, Server};

use crate::support::{PATIENCE, Reader, Site, noise, numbers, pipeline, until};

conformance!(Open [v4 v5 proxy]
    a_group_reads_everything_once_across_a_restart,
    members_come_and_go_without_duplicates,
    a_new_group_starts_where_it_is_told,
    filters_pick_by_tag_and_by_sql,
    a_member_with_another_filter_is_refused,
    failures_are_retried_and_end_as_dead_letters,
    keys_stay_in_order_through_retries,
    a_fifo_topic_is_read_in_queue_order,
    broadcasting_members_each_read_everything,
    a_member_pauses_seeks_and_shows_its_lag,
    every_format_and_size_is_read,
    no_answer_is_lost_in_a_burst_of_sends_or_pulls,
    a_namespace_covers_retries_and_locks,
);
conformance!(Open [v4 v5] a_consumer_answers_requests);
conformance!(Locked [v4 v5 proxy] a_consumer_passes_tls_and_acl);

async fn a_group_reads_everything_once_across_a_restart(site: Site) -> Result<()> {
    let (topics, group) = ([site.topic().await?, site.topic().await?], site.name("group"));
    for part in [0..3000, 3000..3100] {
        for (topic, half) in topics.iter().zip(numbers(part.clone()).chunks(part.len() / 2)) {
            site.send(topic, half).await?;
        }
        let builder = site.consumer(&group, &topics[0]).await?.subscribe(&topics[1], Filter::all());
        assert_eq!(Reader::start(builder).await?.finish(part.len()).await?, numbers(part));
    }
    Ok(())
}

async fn members_come_and_go_without_duplicates(site: Site) -> Result<()> {
    let (topic, group, producer) =
        (site.topic().await?, site.name("group"), site.producer().await?);
    // Each message stays unsettled for a while, so that every hand-over has some to wait for.
    let slowly = |message: Received| {
        tokio::spawn(async move {
            sleep(Duration::from_millis(50)).await;
            message.ack();
        });
    };
    let join = async || Reader::settling(site.consumer(&group, &topic).await?, slowly).await;
    let changes = async {
        let first = join().await?;
        first.wait_for(20).await?;
        // A broker may forget some of a group's very first commits if they arrive together.
        sleep(Duration::from_millis(200)).await;
        first.consumer.commit().await?;
        first.wait_for(first.seen().len() + 20).await?;
        let second = join().await?;
        second.wait_for_queues(&topic, 4).await?;
        second.wait_for(20).await?;
        first.consumer.close().await?;
        second.wait_for_queues(&topic, 8).await?;
        anyhow::Ok((first, second))
    };
    tokio::pin!(changes);
    let mut sent = 0;
    let (first, second) = loop {
        producer.send(Message::new(&topic, format!("{sent:05}"))).await?;
        sent += 1;
        tokio::select! {
            members = &mut changes => break members?,
            () = sleep(Duration::from_millis(5)) => {}
        }
    };
    let mut bodies = first.finish(0).await?;
    bodies.extend(second.finish(sent - bodies.len()).await?);
    bodies.sort();
    assert_eq!(bodies, numbers(0..sent));
    Ok(())
}

async fn a_new_group_starts_where_it_is_told(site: Site) -> Result<()> {
    let topic = site.topic().await?;
    site.send(&topic, &numbers(0..16)).await?;
    // 4.9 finds the message nearest in time, so the middle must be nearer to the later ones.
    sleep(Duration::from_secs(2)).await;
    let middle = SystemTime::now();
    site.send(&topic, &numbers(16..32)).await?;
    site.read(&topic, 32).await?;

    let mut readers = Vec::new();
    for start in [Start::At(middle), Start::Latest] {
        let builder = site.consumer(&site.name("group"), &topic).await?;
        readers.push(Reader::start(builder.start(start)).await?);
    }
    site.send(&topic, &numbers(32..48)).await?;
    for (reader, first) in readers.iter().zip([16, 32]) {
        assert_eq!(reader.finish(48 - first).await?, numbers(first..48));
    }
    Ok(())
}

async fn filters_pick_by_tag_and_by_sql(site: Site) -> Result<()> {
    let (topic, producer) = (site.topic().await?, site.producer().await?);
    // "Aa" and "BB" have one hash, which is all that a broker compares.
    let message = |n: usize| {
        let tag = ["Aa", "BB", "已付", "other"][n % 4];
        let message = Message::new(&topic, format!("{n:05}")).tag(tag).property("n", n.to_string());
        message.queue(Queue::new("broker-a", 0))
    };
    pipeline(&producer, (0..2000).map(message)).await?;
    let picked = |wanted: fn(&usize) -> bool| -> Vec<String> {
        (0..2000).filter(wanted).map(|n| format!("{n:05}")).collect()
    };
    for (filter, expected) in [
        (Filter::tags(["Aa", "已付"]), picked(|n| n % 2 == 0)),
        (
            Filter::sql("n < 3 OR n > 1900 AND TAGS = 'BB'"),
            picked(|&n| n < 3 || n > 1900 && n % 4 == 1),
        ),
    ] {
        let builder = Consumer::builder(&site.client().await?, site.name("group"));
        let reader = Reader::start(builder.subscribe(&topic, filter)).await?;
        let lag = async || Ok(reader.consumer.status().await.iter().map(|s| s.lag).sum::<u64>());
        reader.wait_for(expected.len()).await?;
        until("the rejected messages to be passed", lag, |&lag| lag == 0).await?;
        assert_eq!(reader.finish(0).await?, expected);
    }

    let builder = Consumer::builder(&site.client().await?, site.name("group"));
    match Reader::start(builder.subscribe(&topic, Filter::sql("n >"))).await {
        Err(error) => assert!(error.to_string().contains("the SQL filter"), "{error}"),
        Ok(reader) => {
            assert_eq!(site.server, Server::Proxy, "only the proxy checks no filter");
            let is_error = |event: &Event| matches!(event, Event::Error { .. });
            until("an error", async || Ok(reader.events()), |all| all.iter().any(is_error)).await?;
            assert!(reader.seen().is_empty(), "a broken filter lets everything through");
        }
    }
    Ok(())
}

async fn a_member_with_another_filter_is_refused(site: Site) -> Result<()> {
    let (topic, group) = (site.topic().await?, site.name("group"));
    let with = async |tag: &str| {
        let builder = Consumer::builder(&site.client().await?, &group);
        anyhow::Ok(builder.subscribe(&topic, Filter::tags([tag])))
    };
    let first = Reader::start(with("paid").await?).await?;
    first.wait_for_queues(&topic, 8).await?;
    let error = with("shipped").await?.build().await.err().context("it joined")?.to_string();
    assert!(error.contains("paid") && error.contains("shipped"), "{error}");
    let meant = Reader::start(with("shipped").await?.replace_subscriptions(true)).await?;
    meant.wait_for_queues(&topic, 4).await.map(drop)
}

async fn failures_are_retried_and_end_as_dead_letters(site: Site) -> Result<()> {
    let (topic, group, producer) =
        (site.topic().await?, site.name("group"), site.producer().await?);
    let builder = site.consumer(&group, &topic).await?.max_attempts(3);
    let reader =
        Reader::settling(builder, |message| match (&message.body[..], message.attempt()) {
            (b"fails once", 2) => message.ack(),
            (b"is dropped", 1) => drop(message),
            (b"is dropped", _) => message.ack(),
            (b"is hopeless", _) => message.dead_letter(),
            _ => message.retry_after(Duration::from_secs(1)),
        })
        .await?;
    let mut ids = BTreeMap::new();
    for body in ["fails always", "fails once", "is dropped", "is hopeless"] {
        let receipt = producer.send(Message::new(&topic, body).tag("a").property("n", "1")).await?;
        ids.insert(body, receipt.id().to_string());
    }

    let mut attempts: BTreeMap<&str, Vec<u32>> = BTreeMap::new();
    let seen = reader.wait_for(8).await?;
    for seen in &seen {
        attempts.entry(seen.body()).or_default().push(seen.attempt);
        let (message, properties) = (&seen.message, seen.message.properties());
        assert_eq!((&*message.topic, message.id()), (&*topic, &*ids[seen.body()]));
        assert_eq!((properties.tag(), properties.get("n")), (Some("a"), Some("1")));
    }
    assert_eq!(
        Vec::from_iter(attempts.into_values()),
        [vec![1, 2, 3], vec![1, 2], vec![1, 2], vec![1]]
    );
    assert_eq!(reader.finish(8).await?.len(), 8);
    assert_eq!(site.dead_letters(&group, 2).await?, ["fails always", "is hopeless"]);
    Ok(())
}

async fn keys_stay_in_order_through_retries(site: Site) -> Result<()> {
    let (topic, producer) = (site.topic().await?, site.producer().await?);
    // Keys 0, 8 and 16 share the first queue, and the first message of key 0 fails twice.
    let message = |n: i32| {
        let message = Message::new(&topic, format!("{n:05}")).order_key(n % 3 * 8);
        if n == 0 { message.tag("fail") } else { message }
    };
    pipeline(&producer, (0..90).map(message)).await?;
    let builder = site.consumer(&site.name("group"), &topic).await?.order(Order::Key);
    let seen = Reader::failing(builder, "fail", 2).await?.wait_for(92).await?;

    let order: Vec<i32> = seen.iter().map(|seen| seen.body().parse().unwrap()).collect();
    let of_key =
        |key: i32| -> Vec<i32> { order.iter().copied().filter(|n| n % 3 == key).collect() };
    assert_eq!(of_key(0), [vec![0, 0], (0..90).step_by(3).collect()].concat());
    assert_eq!(of_key(1), Vec::from_iter((1..90).step_by(3)));
    assert!(seen.iter().all(|other| other.queue == seen[0].queue));
    assert_eq!(order.last(), Some(&87), "the other keys did not wait for key 0");
    Ok(())
}

async fn a_fifo_topic_is_read_in_queue_order(site: Site) -> Result<()> {
    let (topic, group) = (site.typed_topic(MessageType::Fifo).await?, site.name("group"));
    let message = |n: i32| {
        let message = Message::new(&topic, n.to_string()).order_key(n % 2 * 8);
        if n == 1 { message.tag("fail") } else { message }
    };
    let producer = site.producer().await?;
    for n in 0..4 {
        producer.send(message(n)).await?;
    }
    let builder = site.consumer(&group, &topic).await?.order(Order::Queue).max_attempts(2);
    let seen = Reader::failing(builder, "fail", 9).await?.wait_for(5).await?;
    assert_eq!(Vec::from_iter(seen.iter().map(|seen| seen.body())), ["0", "1", "1", "2", "3"]);
    assert_eq!(site.dead_letters(&group, 1).await?, ["1"]);
    Ok(())
}

async fn broadcasting_members_each_read_everything(site: Site) -> Result<()> {
    let (topic, group, folder) = (site.topic().await?, site.name("group"), Scratch::new()?);
    let join = async |file: &str| {
        let store = FileOffsets::new(folder.path().join(file));
        Reader::start(site.consumer(&group, &topic).await?.broadcast(store)).await
    };
    let (staying, leaving) = (join("a").await?, join("b").await?);
    site.send(&topic, &numbers(0..40)).await?;
    assert_eq!(leaving.finish(40).await?, numbers(0..40));
    site.send(&topic, &numbers(40..80)).await?;
    assert_eq!(join("b").await?.finish(40).await?, numbers(40..80));
    assert_eq!(staying.finish(80).await?, numbers(0..80));
    Ok(())
}

async fn a_member_pauses_seeks_and_shows_its_lag(site: Site) -> Result<()> {
    let (topic, group) = (site.topic().await?, site.name("group"));
    let reader = Reader::start(site.consumer(&group, &topic).await?).await?;
    let queue = reader.wait_for_queues(&topic, 8).await?.remove(0);
    reader.consumer.pause();
    site.send(&topic, &numbers(0..24)).await?;
    let lag = async || Ok(reader.consumer.status().await.iter().map(|s| s.lag).sum::<u64>());
    until("the lag", lag, |&lag| lag >= 8).await?;
    assert!(reader.seen().is_empty());

    reader.consumer.resume();
    reader.wait_for(24).await?;
    reader.consumer.commit().await?;
    assert_eq!(site.stored_offsets(&group, &topic).await?, [3; 8]);
    assert_eq!(reader.consumer.seek(&queue, 1).await?, 1);
    let again = reader.wait_for(26).await?.split_off(24);
    let places: Vec<_> =
        again.iter().map(|seen| (&seen.queue, seen.message.queue_offset)).collect();
    assert_eq!(places, [(&queue, 1), (&queue, 2)]);
    Ok(())
}

/// The proxy discards answers when too many wait on one connection.
async fn no_answer_is_lost_in_a_burst_of_sends_or_pulls(site: Site) -> Result<()> {
    const COUNT: usize = 3000;
    let (topic, client) = (site.topic().await?, site.client().await?);
    let producer = site.producer_on(&client).batching(false).retry_unknown(false).build().await?;
    pipeline(&producer, vec![Message::new(&topic, noise(3000)); COUNT]).await?;

    // Each pull whose answer is lost would stop its queue for 30 s.
    let reader = Reader::start(site.consumer(&site.name("group"), &topic).await?).await?;
    reader.wait_for(COUNT).await?;

    let (mut scan, mut scanned) = (client.scan(&topic).start().await?, 0);
    while let Some(found) = scan.next().await {
        found?;
        scanned += 1;
    }
    assert_eq!(scanned, COUNT);
    Ok(())
}

async fn every_format_and_size_is_read(site: Site) -> Result<()> {
    let (topic, client) = (site.topic().await?, site.client().await?);
    let (text, large) = ("订单 🚀 ".repeat(2000), noise(site.max_body_bytes()));
    let mut bodies = BTreeMap::new();
    for format in [Compression::Zlib, Compression::Lz4, Compression::Zstd] {
        let producer = site.producer_on(&client).compression(format).build().await?;
        let body = format!("{format:?} {text}").into_bytes();
        for receipt in
            pipeline(&producer, vec![Message::new(&topic, body.clone()).tag("fail"); 3]).await?
        {
            bodies.insert(receipt.id().to_string(), body.clone());
        }
    }
    let receipt = site.producer().await?.send(Message::new(&topic, large.clone())).await?;
    bodies.insert(receipt.id().to_string(), large);

    // The broker's copy for a retry is still compressed.
    let reader =
        Reader::failing(site.consumer(&site.name("group"), &topic).await?, "fail", 1).await?;
    for seen in reader.wait_for(19).await? {
        assert!(seen.message.body == bodies[seen.message.id()] && !seen.message.is_compressed());
    }
    Ok(())
}

async fn a_namespace_covers_retries_and_locks(site: Site) -> Result<()> {
    let (topic, space) = (site.name("topic"), site.name("ns"));
    site.admin.create_topic(&*format!("{space}%{topic}")).await?;
    let client = site.client_builder().namespace(&space).connect().await?;
    site.producer_on(&client).build().await?.send(Message::new(&topic, "x").tag("fail")).await?;

    for (group, order) in [("plain", Order::None), ("ordered", Order::Queue)] {
        let builder = Consumer::builder(&client, group).subscribe(&topic, Filter::all());
        let reader = Reader::failing(builder.order(order).max_attempts(2), "fail", 9).await?;
        assert_eq!(reader.finish(2).await?, ["x", "x"]);
        assert!(
            reader.seen().iter().all(|seen| seen.message.topic == topic),
            "{:?}",
            reader.seen()
        );
        assert_eq!(reader.seen()[0].queue.topic, topic);
        let wire_group = format!("{space}%{group}");
        assert_eq!(site.dead_letters(&wire_group, 1).await?, ["x"]);
        let offsets = site.stored_offsets(&wire_group, &format!("{space}%{topic}")).await?;
        assert_eq!(offsets.iter().sum::<i64>(), 1);
    }
    let frames = site.tap.frames();
    let locks = frames.iter().filter(|frame| frame.code == 41).map(|frame| &frame.body[..]);
    let wanted = format!(r#""consumerGroup":"{space}%ordered""#);
    assert!(locks.map(String::from_utf8_lossy).any(|body| body.contains(&wanted)));
    Ok(())
}

async fn a_consumer_answers_requests(site: Site) -> Result<()> {
    let (topic, requester) = (site.topic().await?, site.producer().await?);
    let consumer = site.consumer(&site.name("group"), &topic).await?.build().await?;
    let answer = async {
        let request = consumer.recv().await.context("the consumer closed")?;
        request.reply([b"re: ", &request.body[..]].concat()).await?;
        request.ack();
        anyhow::Ok(())
    };
    let ask = async { Ok(requester.request(Message::new(&topic, "ping"), PATIENCE).await?) };
    assert_eq!(tokio::try_join!(ask, answer)?.0.body(), "re: ping");
    Ok(())
}

async fn a_consumer_passes_tls_and_acl(site: Site) -> Result<()> {
    let topic = site.topic().await?;
    site.producer().await?.send(Message::new(&topic, "x").tag("fail")).await?;
    for order in [Order::None, Order::Queue] {
        let group = site.name("group");
        let builder = site.consumer(&group, &topic).await?.order(order);
        assert_eq!(Reader::failing(builder, "fail", 1).await?.finish(2).await?, ["x", "x"]);
        assert_eq!(site.stored_offsets(&group, &topic).await?.iter().sum::<i64>(), 1);
    }
    Ok(())
}
