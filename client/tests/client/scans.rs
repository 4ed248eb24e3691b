//! Reading a topic without a group, and looking messages up.

use std::time::{SystemTime, UNIX_EPOCH};

use rktmq_client::{Filter, Found, ScanBuilder, Start, StoredMessage};
use rktmq_testkit::Version;

use super::*;

const PULL: RequestCode = RequestCode::PULL_MESSAGE;

/// Stores the numbers, 10 ms apart and unevenly over the queues. Every seventh has the tag `rare`.
async fn fill(cluster: &Cluster, count: usize) -> Vec<StoredMessage> {
    let (queues, mut stored) = (cluster.queues(TOPIC), Vec::new());
    for number in 0..count {
        let tag = if number % 7 == 0 { "rare" } else { "usual" };
        let message = Message::new(TOPIC, number.to_string()).tag(tag).key("all");
        stored.push(queues[[0, 0, 0, 3, 1, 0][number % 6]].put(message));
        sleep(Duration::from_millis(10)).await;
    }
    stored
}

fn number(message: &StoredMessage) -> usize {
    str::from_utf8(&message.body).unwrap().parse().unwrap()
}

fn time_of(message: &StoredMessage) -> SystemTime {
    UNIX_EPOCH + Duration::from_millis(message.store_timestamp as u64)
}

async fn results(scan: ScanBuilder) -> Vec<Result<Found, Error>> {
    let (mut scan, mut results) = (scan.start().await.unwrap(), Vec::new());
    while let Some(result) = scan.next().await {
        results.push(result);
    }
    results
}

async fn numbers(scan: ScanBuilder) -> Vec<usize> {
    results(scan).await.into_iter().map(|found| number(&found.unwrap())).collect()
}

fn pulls(cluster: &Cluster) -> usize {
    cluster.brokers().iter().map(|broker| broker.requests_of(PULL).len()).sum()
}

#[tokio::test(start_paused = true)]
async fn every_message_comes_once_whatever_a_pull_may_return() {
    for (messages, bytes) in [(32, 1 << 20), (5, 1 << 20), (32, 700), (1, 1)] {
        let (cluster, client) = start(kit()).await;
        let mut stored = fill(&cluster, 500).await;
        cluster.brokers().iter().for_each(|broker| broker.set_pull_limits(messages, bytes));
        assert!(numbers(client.scan(TOPIC).by_time(true)).await.into_iter().eq(0..500));

        stored.sort_by_key(|it| {
            (it.store_host != stored_host(&cluster), it.queue_id, it.queue_offset)
        });
        assert!(numbers(client.scan(TOPIC)).await.into_iter().eq(stored.iter().map(number)));
    }
}

fn stored_host(cluster: &Cluster) -> std::net::SocketAddr {
    cluster.broker(0).messages(TOPIC)[0].store_host
}

#[tokio::test(start_paused = true)]
async fn the_last_messages_are_the_newest_of_all_queues_that_match() {
    let (cluster, client) = start(kit()).await;
    let stored = fill(&cluster, 700).await;
    let last = |count| client.scan(TOPIC).last(count);
    for count in [0, 1, 10, 333, 700] {
        assert!(numbers(last(count)).await.into_iter().eq(700 - count as usize..700), "{count}");
    }
    assert_eq!(numbers(last(u64::MAX)).await.len(), 700);
    assert_eq!(numbers(last(3).filter(Filter::tags(["rare"]))).await, [679, 686, 693]);
    assert_eq!(numbers(last(2).until(time_of(&stored[50]))).await, [49, 50]);
    assert_eq!(numbers(last(9).since(Start::At(time_of(&stored[698])))).await, [698, 699]);
    let one_queue = last(2).queues(|queue| *queue == Queue::new("broker-b", 1));
    assert_eq!(numbers(one_queue).await, [693, 699]);
}

#[tokio::test(start_paused = true)]
async fn a_part_of_a_topic_costs_few_pulls() {
    let (cluster, client) = start(kit().version(Version::V4_9_8)).await;
    let stored = fill(&cluster, 6000).await;
    assert_eq!(numbers(client.scan(TOPIC).last(10)).await.len(), 10);
    // On 4.9, one more pull for each of the four queues finds where it begins.
    assert!(pulls(&cluster) <= 8 + 4, "{}", pulls(&cluster));

    let between = time_of(&stored[3000]) - Duration::from_millis(1);
    let part = client.scan(TOPIC).since(Start::At(between)).until(time_of(&stored[3004]));
    assert!(numbers(part.by_time(true)).await.into_iter().eq(3000..3005));
    assert!(pulls(&cluster) < 90, "{}", pulls(&cluster));
}

#[tokio::test(start_paused = true)]
async fn a_tag_with_the_same_hash_is_left_out_and_sql_is_refused() {
    let (cluster, client) = start(kit()).await;
    cluster.put(Message::new(TOPIC, "1").tag("Aa"));
    cluster.put(Message::new(TOPIC, "2").tag("BB"));
    assert_eq!(numbers(client.scan(TOPIC).filter(Filter::tags(["BB"]))).await, [2]);
    let error = client.scan(TOPIC).filter(Filter::sql("a = 1")).start().await.unwrap_err();
    assert_error(&error, ErrorKind::Invalid, &["only by tag"]);
}

#[tokio::test(start_paused = true)]
async fn what_expires_or_is_damaged_is_reported_and_the_rest_is_read() {
    let (cluster, client) = start(kit()).await;
    let queue = cluster.queues(TOPIC).remove(0);
    for number in 0..200 {
        queue.put(Message::new(TOPIC, number.to_string()));
    }
    queue.damage(150);
    let mut scan = client.scan(TOPIC).start().await.unwrap();
    queue.expire_before(100);
    let (mut read, mut problems) = (Vec::new(), Vec::new());
    while let Some(found) = scan.next().await {
        match found {
            Ok(found) => read.push(number(&found)),
            Err(error) => problems.push(error.to_string()),
        }
    }
    assert!(read.into_iter().eq((100..150).chain(151..200)));
    let [expired, damaged] = &problems[..] else { panic!("{problems:?}") };
    assert!(expired.contains("@0 to 99 expired") && damaged.contains("@150"), "{problems:?}");
}

#[tokio::test(start_paused = true)]
async fn a_scan_from_the_end_misses_nothing_of_a_broker_that_was_down_at_first() {
    let (cluster, client) = start(kit()).await;
    cluster.broker(1).script(|_| Some(Fault::disconnect()));
    cluster.queues(TOPIC)[0].put(Message::new(TOPIC, "0"));
    let mut scan = client.scan(TOPIC).last(0).follow(true).start().await.unwrap();
    assert!(scan.next().await.unwrap().unwrap_err().to_string().contains("from broker-b"));

    // The testkit's clock runs ahead of the system's, by which the scan started.
    sleep(secs(60)).await;
    cluster.queues(TOPIC)[3].put(Message::new(TOPIC, "1"));
    cluster.broker(1).clear_faults();
    assert_eq!(number(&scan.next().await.unwrap().unwrap()), 1);
    client.close().await;
    assert_eq!(scan.next().await.unwrap().unwrap_err().kind(), ErrorKind::Closed);
    assert!(scan.next().await.is_none());
}

#[tokio::test]
async fn a_scan_from_the_end_leaves_out_the_old_messages_of_a_broker_that_returns() {
    let (cluster, client) = start(kit()).await;
    let queue = cluster.queues(TOPIC).remove(3);
    let old = queue.put(Message::new(TOPIC, "0"));
    cluster.broker(1).stop();
    // The scan goes by the system's clock.
    while (UNIX_EPOCH.elapsed().unwrap().as_millis() as i64) < old.store_timestamp + 2 {
        tokio::task::yield_now().await;
    }
    let mut scan = client.scan(TOPIC).since(Start::Latest).follow(true).start().await.unwrap();
    cluster.broker(1).restart().unwrap();
    tokio::time::pause();
    sleep(secs(1)).await;
    queue.put(Message::new(TOPIC, "1"));
    assert_eq!(number(&scan.next().await.unwrap().unwrap()), 1);
}

#[tokio::test(start_paused = true)]
async fn a_chosen_queue_that_cannot_be_read_is_reported() {
    let (cluster, client) = start(kit()).await;
    let mut route = client.fetch_route(TOPIC).await.unwrap().data().clone();
    route.queues[1].perm = rktmq_client::protocol::route::perm::WRITE;
    cluster.name_servers().iter().for_each(|it| it.set_route(TOPIC, Some(route.clone())));
    let of_all_brokers = results(client.scan(TOPIC).queues(|queue| queue.id == 1)).await;
    assert!(of_all_brokers[0].as_ref().unwrap_err().to_string().contains("no read permission"));
    assert!(
        results(client.scan(TOPIC).queues(|queue| &*queue.broker == "broker-a")).await.is_empty()
    );
}

#[tokio::test(start_paused = true)]
async fn a_key_is_found_past_a_brokers_limit_and_within_one_second() {
    let (cluster, client) = start(kit()).await;
    let queues = cluster.queues(TOPIC);
    for number in 0..400 {
        queues[number % 4].put(Message::new(TOPIC, number.to_string()).key("other").key("hot"));
        cluster.put(Message::new(TOPIC, "noise").key("hotter"));
        // The middle ones come in a burst.
        sleep(Duration::from_millis(if (100..300).contains(&number) { 1 } else { 150 })).await;
    }
    let found = client.find_by_key(TOPIC, "hot").await.unwrap().complete().unwrap();
    assert!(found.iter().map(|it| number(it)).eq(0..400));
    assert!(client.find_by_key(TOPIC, "cold").await.unwrap().complete().unwrap().is_empty());
}

#[tokio::test(start_paused = true)]
async fn a_message_is_found_by_either_id_and_only_in_its_topic() {
    let (cluster, client) = start(kit().topic("other", 1)).await;
    let stored = fill(&cluster, 4).await.remove(3);
    for id in [stored.id().to_owned(), stored.offset_id().to_string()] {
        let found = client.find_by_id(TOPIC, &id).await.unwrap().complete().unwrap();
        assert_eq!((found.len(), number(&found[0])), (1, 3));
        assert_eq!(found[0].queue, Queue::new("broker-b", 1));
        assert!(client.find_by_id("other", &id).await.unwrap().complete().unwrap().is_empty());
    }
    cluster.broker(0).script(|_| Some(Fault::disconnect()));
    let partial = client.find_by_key(TOPIC, "all").await.unwrap();
    assert_eq!(partial.items.len(), 1);
    assert_error(&partial.errors[0], ErrorKind::ConnectionLost, &["broker-a"]);
}
