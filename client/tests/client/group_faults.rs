//! A diagnosis names the cause that it has seen, and guesses none.

use rktmq_client::protocol::heartbeat::{ConsumeType, ConsumerData, Subscription};
use rktmq_client::{ConsumerRegistration, Finding};
use rktmq_testkit::Version;

use super::groups::{GROUP, join};
use super::*;

/// A push consumer that reads nothing.
async fn idle_member(client: &Client) -> ConsumerRegistration {
    let subscriptions = vec![Subscription::tags(TOPIC, "*", 1)];
    let consume_type = ConsumeType::Push;
    let data =
        ConsumerData { group: GROUP.into(), consume_type, subscriptions, ..Default::default() };
    let member = client.register_consumer(data).unwrap();
    sleep(secs(5)).await;
    member
}

/// Has the brokers pass on this answer as a member's report.
fn report(cluster: &Cluster, answer: Fault) {
    for broker in cluster.brokers() {
        let answer = answer.clone();
        broker.script(move |request| {
            let is_asked = request.request_code() == RequestCode::GET_CONSUMER_RUNNING_INFO;
            is_asked.then(|| answer.clone())
        });
    }
}

async fn only_finding(client: &Client) -> Finding {
    let mut findings = client.group(GROUP).diagnose(None).await.unwrap();
    assert_eq!(findings.len(), 1, "{findings:#?}");
    findings.remove(0)
}

#[tokio::test(start_paused = true)]
async fn a_broker_that_lacks_the_group_is_named() {
    for version in [Version::V4_9_8, Version::V5_3_3] {
        let (cluster, client) = start(kit().version(version).auto_create_groups(false)).await;
        cluster.broker(0).set_group_enabled(GROUP, true);
        let _consumer = join(&cluster, "a").await;
        cluster.queues(TOPIC)[3].put(message());
        sleep(secs(30)).await;
        assert_eq!(cluster.group(GROUP).lag(TOPIC), 1);

        let finding = only_finding(&client).await;
        assert_eq!(finding.kind.name(), "group_not_on_broker");
        assert!(finding.detail.contains("broker-b") && !finding.detail.contains("broker-a"));
        assert!(finding.remedy.unwrap().contains("create the group"));
        assert_eq!(client.groups().await.unwrap().complete().unwrap()[0].lag, 1, "{version}");
    }
}

#[tokio::test(start_paused = true)]
async fn a_group_that_is_switched_off_is_not_also_called_stuck() {
    let (cluster, client) = start(kit()).await;
    let _consumer = join(&cluster, "a").await;
    cluster.broker(1).set_group_enabled(GROUP, false);
    sleep(secs(30)).await;
    cluster.queues(TOPIC)[3].put(message());
    assert_eq!(only_finding(&client).await.kind.name(), "group_disabled");
}

#[tokio::test(start_paused = true)]
async fn members_that_pop_read_the_queues_that_they_list() {
    let (cluster, client) = start(kit()).await;
    let _member = idle_member(&client).await;
    let listing = |queues: &[(&str, i32)]| {
        let entry = |(broker, id): &(&str, i32)| {
            let queue = format!(r#"{{"brokerName":"{broker}","queueId":{id},"topic":"orders"}}"#);
            format!(r#"{queue}:{{"droped":false,"lastPopTimestamp":1,"waitAckCount":0}}"#)
        };
        let entries: Vec<String> = queues.iter().map(entry).collect();
        Fault::body(format!(r#"{{"mqPopTable":{{{}}},"mqTable":{{}}}}"#, entries.join(",")))
    };
    report(&cluster, listing(&[("broker-a", -1), ("broker-b", 0), ("broker-b", 1)]));
    assert_eq!(only_finding(&client).await.kind.name(), "healthy");
    report(&cluster, listing(&[("broker-a", -1), ("broker-b", 0)]));
    assert_eq!(only_finding(&client).await.detail, "no member reads orders broker-b/1");
}

#[tokio::test(start_paused = true)]
async fn a_members_unreadable_report_is_not_blamed_on_the_broker() {
    let (cluster, client) = start(kit()).await;
    let _member = idle_member(&client).await;
    for (body, words) in [("", "first 20 s"), ("{", "running info body is broken")] {
        report(&cluster, Fault::body(body));
        let finding = only_finding(&client).await;
        assert_eq!(finding.kind.name(), "silent_member");
        assert!(finding.detail.contains(words), "{finding}");
        assert!(!finding.detail.contains("RocketMQ server"), "{finding}");
    }
}

#[tokio::test(start_paused = true)]
async fn a_slave_is_not_believed_when_it_has_no_offset() {
    for version in [Version::V4_9_8, Version::V5_3_3] {
        let (cluster, client) = start(kit().slaves().version(version)).await;
        cluster.group(GROUP).create();
        cluster.queues(TOPIC)[0].put(message());
        cluster.slaves()[0].set_slave_reads(true);
        cluster.broker(0).stop();

        let lag = client.group(GROUP).lag(Some(TOPIC)).await.unwrap();
        assert!(!cluster.slaves()[0].requests_of(RequestCode::QUERY_CONSUMER_OFFSET).is_empty());
        assert!(lag.items.iter().all(|it| it.lag == 0), "{version}: {lag:?}");
        assert!(lag.errors.iter().any(|it| it.to_string().contains("its slave")), "{lag:?}");
        // The members may be connected to the broker that is away.
        assert!(lag.items.iter().all(|it| it.owners.is_none()));
    }
}

#[tokio::test(start_paused = true)]
async fn messages_that_expired_from_a_whole_queue_neither_wait_nor_are_read() {
    let (cluster, client) = start(kit().brokers(1).version(Version::V4_9_8)).await;
    let queue = cluster.queues(TOPIC).remove(0);
    for _ in 0..5 {
        queue.put(message());
    }
    cluster.put(Message::new("other", "x"));
    cluster.group(GROUP).set_offset(queue.name(), 0);
    queue.expire_before(5);
    assert_eq!(queue.bounds(), (0, 5));

    let pulled = client.pull(TOPIC, &queue.name().queue(), 0, 32).await.unwrap();
    assert_eq!((pulled.messages.len(), pulled.next_offset), (0, 5));
    let lag = async || client.group(GROUP).lag(Some(TOPIC)).await.unwrap().items.remove(0);
    assert_eq!(lag().await.held, 5..5);
    assert_eq!(lag().await.oldest_waiting, None);
    assert!(only_finding(&client).await.detail.contains("and 0 messages are waiting"));

    queue.put(message());
    assert_eq!(queue.bounds(), (0, 6));
    assert_eq!(lag().await.held, 5..6);
    assert!(only_finding(&client).await.detail.contains("and 1 messages are waiting"));
    assert_eq!(client.describe_topic(TOPIC).await.unwrap().messages(), 1);
}
