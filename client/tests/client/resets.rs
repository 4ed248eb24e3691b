//! A reset reports only the moves that happened.

use rktmq_client::Start;
use rktmq_client::protocol::consumer::pull_flag::{INLINE_FILTER, LONG_POLL};
use rktmq_client::protocol::header::PullMessage;
use rktmq_testkit::Version;

use super::groups::{GROUP, drain, join};
use super::*;

#[tokio::test(start_paused = true)]
async fn a_reset_that_a_former_owners_long_poll_swallows_is_made_again() {
    let (cluster, client) = start(kit().brokers(1)).await;
    let consumer = join(&cluster, "a").await;
    sleep(secs(30)).await;
    cluster.queues(TOPIC)[0].put(message());
    consumer.recv().await.unwrap().ack();
    sleep(secs(6)).await;

    // It ends before the long poll of the member does.
    let stale = Frame::request(&PullMessage {
        consumer_group: GROUP.into(),
        topic: TOPIC.into(),
        queue_offset: 1,
        max_messages: 32,
        sys_flag: LONG_POLL | INLINE_FILTER,
        suspend_ms: 1000,
        ..PullMessage::default()
    });
    let broker = cluster.broker(0).address();
    let group = client.group(GROUP);
    let plan = group.plan_reset(None, Start::Earliest).await.unwrap();
    let (answer, made, again) = tokio::join!(
        client.link().request(&broker, stale, Instant::now() + secs(30)),
        async {
            settle().await;
            group.reset(&plan).await
        },
        drain(&consumer),
    );
    assert_eq!(answer.unwrap().remark, "OFFSET_RESET");
    assert_eq!(made.complete().unwrap(), plan.moves);
    assert_eq!(again, ["paid"]);
}

#[tokio::test(start_paused = true)]
async fn a_reset_that_a_member_never_takes_is_not_reported_as_made() {
    let (cluster, client) = start(kit().brokers(1)).await;
    cluster.queues(TOPIC)[0].put(message());
    let consumer = join(&cluster, "a").await;
    assert_eq!(drain(&consumer).await.len(), 1);
    cluster.broker(0).script(|request| {
        let is_members = request.fields.get("consumerGroup") == Some(GROUP);
        (is_members && request.fields.get("maxMsgNums").is_some()).then(Fault::busy)
    });
    sleep(secs(30)).await;

    let group = client.group(GROUP);
    let made = group.reset(&group.plan_reset(None, Start::Earliest).await.unwrap()).await;
    assert!(made.items.iter().map(|it| it.queue.id).eq([1]), "{made:?}");
    assert_error(&made.errors[0], ErrorKind::Timeout, &["member a", "broker-a/0"]);
}

#[tokio::test(start_paused = true)]
async fn a_member_that_starts_after_the_plan_stops_a_reset_of_which_it_would_not_be_told() {
    let (cluster, client) = start(kit().brokers(1).version(Version::V4_9_8)).await;
    for queue in cluster.queues(TOPIC) {
        queue.put(message());
        cluster.group(GROUP).set_offset(queue.name(), 1);
    }
    client.create_topic(rktmq_client::NewTopic::new(TOPIC).queues(1)).await.unwrap();
    let group = client.group(GROUP);
    let plan = group.plan_reset(None, Start::Earliest).await.unwrap();
    assert_eq!(plan.moves.len(), 2);

    let consumer = join(&cluster, "a").await;
    sleep(secs(5)).await;
    let made = group.reset(&plan).await;
    assert_eq!((made.items.len(), drain(&consumer).await.len()), (0, 0));
    assert_error(&made.errors[0], ErrorKind::Unsupported, &["broker-a/1", "stop them first"]);
}

#[tokio::test(start_paused = true)]
async fn a_compaction_topic_is_read_and_reset_from_its_true_first_offset() {
    let (cluster, client) = start(kit().brokers(1)).await;
    let queue = cluster.queues(TOPIC).remove(0);
    for _ in 0..100 {
        queue.put(message().key("k"));
    }
    cluster.group(GROUP).set_offset(queue.name(), 100);
    cluster.broker(0).outlive_commit_log(TOPIC, 0, 40);

    assert_eq!(client.offsets(TOPIC, &queue.name().queue()).await.unwrap(), 0..100);
    assert_eq!(client.find_by_key(TOPIC, "k").await.unwrap().complete().unwrap().len(), 100);
    let group = client.group(GROUP);
    group.reset(&group.plan_reset(None, Start::Earliest).await.unwrap()).await.complete().unwrap();
    let consumer = join(&cluster, "a").await;
    assert_eq!(drain(&consumer).await.len(), 100);

    let error = group.plan_reset(None, Start::Earliest).await.unwrap_err();
    assert_error(&error, ErrorKind::Unsupported, &["before offset 40", "stop them first"]);
}

#[tokio::test(start_paused = true)]
async fn a_member_gets_one_question_for_all_brokers() {
    let (cluster, client) = start(kit()).await;
    let _consumer = join(&cluster, "a").await;
    sleep(secs(30)).await;
    let group = client.group(GROUP);
    let plan = group.plan_reset(None, Start::Earliest).await.unwrap();
    assert_eq!(group.reset(&plan).await.complete().unwrap().len(), 4);

    let questions = cluster
        .brokers()
        .into_iter()
        .map(|broker| broker.requests_of(RequestCode::GET_CONSUMER_RUNNING_INFO).len());
    assert_eq!(questions.sum::<usize>(), 1);
}

/// Async closures can cost a future its `Send` without any other sign.
#[tokio::test(start_paused = true)]
async fn the_operators_calls_can_run_in_a_spawned_task() {
    let (cluster, client) = start(kit()).await;
    cluster.group(GROUP).create();
    let task = tokio::spawn(async move {
        let group = client.group(GROUP);
        let plan = group.plan_reset(Some(TOPIC), Start::Earliest).await?;
        group.reset(&plan).await.complete()?;
        group.redrive(&group.plan_redrive().await?).await.complete()?;
        group.lag(None).await?.complete()?;
        group.diagnose(None).await?;
        client.groups().await?.complete()?;
        client.describe_topic(TOPIC).await?;
        client.find_by_key(TOPIC, "k").await?.complete()?;
        group.plan_redrive_of(|_| true).await?;
        if let Ok(plan) = group.plan_skip("none").await {
            group.skip(&plan).await?;
        }
        group.delete(None).await?;
        group.create(None).await?;
        client.delete_topic(TOPIC).await
    });
    task.await.unwrap().unwrap();
}
