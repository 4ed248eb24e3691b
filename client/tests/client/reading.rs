//! Reading messages back by queue and offset.

use rktmq_client::Pulled;
use rktmq_client::protocol::header::PullMessage;
use rktmq_client::protocol::{Compression, Prepared, SendRequest};

use crate::*;

fn queue() -> Queue {
    Queue::new("broker-a", 1)
}

/// Stores a message whose sender claims that `zlib` is its compressed body, if that is given.
async fn store(cluster: &Cluster, client: &Client, zlib: Option<&[u8]>) {
    let (mut message, queue) = (Prepared::new(message().tag("t"), "id".into()), queue());
    if let Some(zlib) = zlib {
        message.set_compressed(Compression::Zlib, zlib.to_vec().into());
    }
    let request = SendRequest::new("g", &queue, 0, [&message]).unwrap();
    client.call(&cluster.broker(0).address(), &request).await.unwrap();
}

fn positions(pulled: &Pulled) -> (Vec<i64>, i64) {
    (pulled.messages.iter().map(|message| message.queue_offset).collect(), pulled.next_offset)
}

#[tokio::test(start_paused = true)]
async fn a_pull_pages_through_a_queue_and_a_slave_serves_it_when_the_master_is_gone() {
    let (cluster, client) = start(kit().brokers(1).slaves()).await;
    for _ in 0..3 {
        store(&cluster, &client, None).await;
    }
    assert_eq!(client.read_queues(TOPIC).await.unwrap(), [Queue::new("broker-a", 0), queue()]);
    cluster.slaves()[0].set_slave_reads(true);
    // A slave may only be behind, so it corrects no offset.
    for (after_the_end, before_the_start) in [(3, 0), (99, -1)] {
        assert_eq!(client.offsets(TOPIC, &queue()).await.unwrap(), 0..3);
        for (from, count, expected) in [
            (0, 2, (vec![0, 1], 2)),
            (2, u32::MAX, (vec![2], 3)),
            (3, 1, (vec![], 3)),
            (99, 1, (vec![], after_the_end)),
            (-1, 1, (vec![], before_the_start)),
        ] {
            let pulled = client.pull(TOPIC, &queue(), from, count).await.unwrap();
            assert_eq!((positions(&pulled), pulled.offsets), (expected, 0..3));
            assert!(
                pulled.messages.iter().all(|message| cluster.messages(TOPIC).contains(message))
            );
        }
        cluster.broker(0).stop();
        sleep(secs(31)).await;
    }
}

#[tokio::test(start_paused = true)]
async fn a_body_that_cannot_be_decompressed_costs_only_itself_and_a_pull_is_bounded() {
    let (cluster, client) = start(kit()).await;
    let zeros = |bytes: usize| Compression::Zlib.compress(&vec![0; bytes]).unwrap();
    let (large, bomb) = (zeros(8 << 20), zeros((16 << 20) + 1));
    for zlib in [Some(&b"no zlib"[..]), Some(&bomb), None, Some(&large), Some(&large), None] {
        store(&cluster, &client, zlib).await;
    }
    let pulled = client.pull(TOPIC, &queue(), 0, 32).await.unwrap();
    assert_eq!(positions(&pulled), (vec![2, 3, 4], 5));
    assert_eq!((pulled.messages[1].body.len(), pulled.messages[1].sys_flag), (8 << 20, 0));
    assert!(pulled.unreadable.iter().map(|unreadable| unreadable.0).eq([0, 1]));
    assert_error(&pulled.unreadable[1].1, ErrorKind::BrokenResponse, &["decompresses to over"]);
}

#[tokio::test(start_paused = true)]
async fn what_is_not_there_is_an_error_and_no_empty_queue() {
    let (cluster, client) = start(kit()).await;
    let error = client.offsets("typo", &queue()).await.unwrap_err();
    assert_error(&error, ErrorKind::TopicNotFound, &["typo"]);
    let pull = async |queue: Queue| client.pull(TOPIC, &queue, 0, 1).await.unwrap_err();
    assert_error(&pull(Queue::new("broker-z", 0)).await, ErrorKind::NoMaster, &["broker-z"]);
    assert_error(&pull(Queue::new("broker-a", 9)).await, ErrorKind::Server, &["queueId[9]"]);
    cluster.broker(0).fail_requests(RequestCode::PULL_MESSAGE, [Fault::body("garbage")]);
    assert_error(&pull(queue()).await, ErrorKind::BrokenResponse, &["cannot read"]);
}

#[tokio::test(start_paused = true)]
async fn a_queue_on_a_new_broker_can_be_read_at_once() {
    let (cluster, client) = start(kit()).await;
    cluster.broker(0).unregister();
    client.route(TOPIC).await.unwrap();
    cluster.broker(0).register();
    assert_eq!(client.offsets(TOPIC, &queue()).await.unwrap(), 0..0);
}

#[tokio::test(start_paused = true)]
async fn a_pull_asks_for_a_bounded_number() {
    let (cluster, client) = start(kit()).await;
    client.pull(TOPIC, &queue(), 0, u32::MAX).await.unwrap();
    let request = &cluster.broker(0).requests_of(RequestCode::PULL_MESSAGE)[0];
    assert_eq!(request.parse::<PullMessage>().unwrap().max_messages, 1024);
}
