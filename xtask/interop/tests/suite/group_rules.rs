//! What brokers do for consumer groups, asked with bare frames. These hold the testkit to them.

use std::time::Duration;

use anyhow::{Context, Result};
use rktmq_producer::protocol::consumer::{
    CheckFilter, CommitOffset, GetConnections, GetMembers, GetProgress, LockQueues, QueryOffset,
    SendBack, TopicQueue, UnlockQueues, pull_flag,
};
use rktmq_producer::protocol::header::{OffsetResponse, PullMessage, PullResponse};
use rktmq_producer::protocol::heartbeat::{ConsumeType, ConsumerData, Heartbeat, Subscription};
use rktmq_producer::protocol::operator::{GetRunningInfo, InvokeReset, NewOffsets, RunningInfo};
use rktmq_producer::protocol::{Prepared, RequestCode, ResponseCode, SendRequest, property};
use rktmq_producer::{Address, Message, Queue, StoredMessage};
use tokio::time::{Instant, sleep};
use xtask::Server;

use crate::support::{Site, Wire, noise, until};

conformance!(Open [v4 v5 proxy]
    members_are_connections,
    pulls_use_the_groups_filter,
    offsets_start_at_zero_and_the_last_write_wins,
    a_pull_is_limited_and_names_its_status,
    filters_compare_hashes_and_properties,
    a_long_poll_ends_late,
    locks_belong_to_ids,
    a_message_is_sent_back_until_it_is_dead,
    a_send_to_the_retry_topic_can_be_dead_at_once,
);
conformance!(Open [v4 v5] a_reset_reaches_the_group, a_question_is_relayed_to_a_member);

const BROKER: &str = "broker-a";

/// A new group and the first queue of a new topic.
struct Stage {
    address: Address,
    topic: String,
    group: String,
    wire: Wire,
}

impl Stage {
    async fn new(site: &Site) -> Result<Self> {
        let (topic, client) = (site.topic().await?, site.client().await?);
        let route = async || Ok(client.fetch_route(&topic).await?.master(BROKER).cloned());
        let address = until("the route", route, Option::is_some).await?.context("no master")?;
        Ok(Self { wire: Wire::to(&address).await?, address, topic, group: site.name("group") })
    }

    fn queue(&self) -> TopicQueue {
        TopicQueue::new(&self.topic, &Queue::new(BROKER, 0))
    }

    fn message(&self) -> Message {
        Message::new(&self.topic, "x")
    }

    /// Stores the first messages of the queue, and waits until they can be read.
    async fn fill(&mut self, messages: impl IntoIterator<Item = Message>) -> Result<()> {
        let (queue, mut count) = (Queue::new(BROKER, 0), 0);
        for message in messages {
            let message = Prepared::new(message, format!("id-{count}").as_str().into());
            self.wire.ask(&SendRequest::new("senders", &queue, 1, [&message])?).await?;
            count += 1;
        }
        self.wait_for(&self.topic, count - 1).await.map(drop)
    }

    async fn wait_for(&self, topic: &str, offset: i64) -> Result<StoredMessage> {
        let pull = PullMessage { topic: topic.into(), ..self.pull(offset) };
        let first = async || {
            let answer = Wire::to(&self.address).await?.call(&pull).await?;
            Ok(answer.parse::<Vec<StoredMessage>>()?.into_iter().next())
        };
        until(topic, first, Option::is_some).await?.context("no message")
    }

    fn pull(&self, queue_offset: i64) -> PullMessage {
        PullMessage {
            consumer_group: self.group.clone(),
            topic: self.topic.clone(),
            queue_offset,
            max_messages: 64,
            sys_flag: pull_flag::INLINE_FILTER,
            subscription: Some("*".into()),
            expression_type: Some("TAG".into()),
            broker_name: Some(BROKER.into()),
            ..PullMessage::default()
        }
    }

    /// The code, the remark, the next offset and the offsets of the messages.
    async fn read(&mut self, pull: PullMessage) -> Result<(i32, String, i64, Vec<i64>)> {
        let answer = self.wire.call(&pull).await?;
        let next = answer.parse::<PullResponse>().with_context(|| format!("{answer:?}"))?;
        let found = answer.parse::<Vec<StoredMessage>>()?.into_iter().map(|m| m.queue_offset);
        Ok((answer.code, answer.remark, next.next_offset, found.collect()))
    }

    fn heartbeat(&self, id: &str, subscription: Subscription) -> Heartbeat {
        let (group, subscriptions) = (self.group.clone(), vec![subscription]);
        let consume_type = ConsumeType::Push;
        let consumers =
            vec![ConsumerData { group, subscriptions, consume_type, ..Default::default() }];
        Heartbeat { client_id: id.into(), consumers, ..Heartbeat::default() }
    }

    async fn join(&mut self, id: &str) -> Result<()> {
        self.wire.ask(&self.heartbeat(id, Subscription::tags(&self.topic, "*", 1))).await
    }

    async fn offset(&mut self, queue_id: u32, zero: Option<bool>) -> Result<Option<i64>> {
        let query = QueryOffset {
            consumer_group: self.group.clone(),
            topic: self.topic.clone(),
            queue_id,
            zero_if_not_found: zero,
            broker_name: Some(BROKER.into()),
        };
        let answer = self.wire.call(&query).await?;
        if answer.response_code() == ResponseCode::QUERY_NOT_FOUND {
            return Ok(None);
        }
        Ok(Some(answer.parse::<OffsetResponse>()?.offset))
    }

    fn commit(&self, offset: i64) -> CommitOffset {
        let (consumer_group, topic) = (self.group.clone(), self.topic.clone());
        CommitOffset {
            consumer_group,
            topic,
            queue_id: 0,
            offset,
            broker_name: Some(BROKER.into()),
        }
    }

    /// Whether the client got the lock.
    async fn lock(&mut self, client_id: &str) -> Result<bool> {
        let (consumer_group, queues) = (self.group.clone(), vec![self.queue()]);
        let lock = LockQueues { consumer_group, client_id: client_id.into(), queues };
        Ok(self.wire.ask(&lock).await?.queues.contains(&self.queue()))
    }
}

async fn members_are_connections(site: Site) -> Result<()> {
    let mut stage = Stage::new(&site).await?;
    let (consumer_group, broker_name) = (stage.group.clone(), Some(BROKER.to_owned()));
    let members = GetMembers { consumer_group: consumer_group.clone(), broker_name: None };
    let connections = GetConnections { consumer_group, broker_name };
    assert_eq!(stage.wire.call(&members).await?.code, 1);
    assert_eq!(stage.wire.call(&connections).await?.code, 206);

    stage.join("same").await?;
    stage.wire.take_requests();
    let mut second = Wire::to(&stage.address).await?;
    second.ask(&stage.heartbeat("same", Subscription::tags("other", "a", 1))).await?;
    assert_eq!(stage.wire.ask(&members).await?.ids, ["same", "same"]);
    let listed = stage.wire.ask(&connections).await?;
    assert!(listed.subscriptions.keys().eq(["other"]), "{listed:?}");
    assert_eq!((&*listed.members[0].language, listed.consume_type), ("RUST", ConsumeType::Push));

    drop(second);
    let ids = async || Ok(Wire::to(&stage.address).await?.ask(&members).await?.ids);
    until("one member", ids, |ids| ids.len() == 1).await?;
    if site.server == Server::Proxy {
        stage.wire.ask(&members).await?;
        assert_eq!(stage.wire.take_requests(), []);
    } else {
        let notice = stage.wire.incoming(RequestCode::NOTIFY_CONSUMER_IDS_CHANGED).await?;
        assert!(notice.is_oneway() && notice.fields.get("consumerGroup") == Some(&stage.group));
    }
    Ok(())
}

async fn pulls_use_the_groups_filter(site: Site) -> Result<()> {
    let mut stage = Stage::new(&site).await?;
    stage.fill(["a", "b"].map(|tag| stage.message().tag(tag))).await?;
    let plain = PullMessage { sys_flag: 0, subscription_version: 5, ..stage.pull(0) };
    let is_proxy = site.server == Server::Proxy;
    assert_eq!(stage.wire.call(&plain).await?.code, if is_proxy { 25 } else { 24 });

    for (tag, version, found) in [("a", 5, 0), ("b", 5, 0), ("b", 6, 1)] {
        let subscription = Subscription::tags(&stage.topic, tag, version);
        stage.wire.ask(&stage.heartbeat("a", subscription)).await?;
        assert_eq!(stage.read(plain.clone()).await?.3, [found]);
    }
    let newer = PullMessage { subscription_version: 7, ..plain };
    assert_eq!(stage.wire.call(&newer).await?.code, if is_proxy { 0 } else { 25 });
    assert_eq!(stage.read(stage.pull(0)).await?.3, [0, 1]);
    Ok(())
}

async fn offsets_start_at_zero_and_the_last_write_wins(site: Site) -> Result<()> {
    let mut stage = Stage::new(&site).await?;
    let (is_4x, on_4x) = (site.server == Server::V4, (site.server == Server::V4).then_some(0));
    let elsewhere = CommitOffset { queue_id: 2, ..stage.commit(1) };
    assert_eq!(stage.wire.call(&elsewhere).await?.code, if is_4x { 0 } else { 26 });

    stage.fill([stage.message(), stage.message(), stage.message()]).await?;
    assert_eq!(stage.offset(0, None).await?, Some(0));
    assert_eq!(stage.offset(0, Some(false)).await?, on_4x);
    assert_eq!(stage.offset(1, None).await?, on_4x);

    for offset in [99, 1] {
        stage.wire.ask(&stage.commit(offset)).await?;
        assert_eq!(stage.offset(0, Some(false)).await?, Some(offset));
    }
    let sys_flag = pull_flag::INLINE_FILTER | pull_flag::COMMIT;
    stage.read(PullMessage { sys_flag, commit_offset: 2, ..stage.pull(50) }).await?;
    assert_eq!(stage.offset(0, None).await?, Some(2));

    let progress = GetProgress { consumer_group: stage.group.clone(), topic: None };
    if site.server == Server::Proxy {
        assert_eq!(stage.wire.call(&progress).await?.code, 3);
        return Ok(());
    }
    let queues = stage.wire.ask(&progress).await?.queues;
    let first = queues[&stage.queue()];
    assert_eq!((queues.len(), first.consumer_offset, first.broker_offset), (4, 2, 3));
    assert_eq!(first.last_timestamp, stage.wait_for(&stage.topic, 1).await?.store_timestamp);
    Ok(())
}

async fn a_pull_is_limited_and_names_its_status(site: Site) -> Result<()> {
    let mut stage = Stage::new(&site).await?;
    let large = [100, 100, 300].map(|kib| Message::new(&stage.topic, noise(kib << 10)));
    stage.fill(vec![stage.message(); 40].into_iter().chain(large)).await?;
    for (queue_id, from, expected) in [
        (0, 0, (0, "FOUND", 32, 32)),
        (0, 32, (0, "FOUND", 42, 10)),
        (0, 42, (0, "FOUND", 43, 1)),
        (0, 43, (19, "OFFSET_OVERFLOW_ONE", 43, 0)),
        (0, 44, (21, "OFFSET_OVERFLOW_BADLY", 43, 0)),
        (0, -1, (21, "OFFSET_TOO_SMALL", 0, 0)),
        (1, 0, (19, "NO_MESSAGE_IN_QUEUE", 0, 0)),
        (1, 5, (21, "NO_MESSAGE_IN_QUEUE", 0, 0)),
    ] {
        let (code, remark, next, found) =
            stage.read(PullMessage { queue_id, ..stage.pull(from) }).await?;
        assert_eq!((code, &*remark, next, found.len()), expected, "from {from}");
    }
    Ok(())
}

async fn filters_compare_hashes_and_properties(site: Site) -> Result<()> {
    let mut stage = Stage::new(&site).await?;
    let with = |tag, n| stage.message().tag(tag).property("n", n);
    stage.fill([with("Aa", "1"), with("BB", "5"), with("c", "text"), stage.message()]).await?;
    let cases: [(&str, &str, &[i64]); 13] = [
        ("TAG", "Aa", &[0, 1]),
        ("TAG", "c || d", &[2]),
        ("TAG", "d", &[]),
        ("SQL92", "n > 1", &[1]),
        ("SQL92", "FALSE AND (n > 1)", &[]),
        ("SQL92", "2 > n", &[0]),
        ("SQL92", "n <> '1'", &[1, 2]),
        ("SQL92", "n between 0.5 and 1.5", &[0]),
        ("SQL92", "n NOT BETWEEN 0 AND 2", &[1]),
        ("SQL92", "n > 1 OR TAGS = 'c'", &[1]),
        ("SQL92", "TAGS IN ('c', 'BB') AND NOT (n = '5')", &[2]),
        ("SQL92", "TAGS NOT IN ('c')", &[0, 1]),
        ("SQL92", "n IS NULL OR missing = 1", &[3]),
    ];
    let filtered = |stage: &Stage, kind: &str, expression: &str| PullMessage {
        expression_type: Some(kind.into()),
        subscription: Some(expression.into()),
        ..stage.pull(0)
    };
    for (kind, expression, expected) in cases {
        let (code, _, next, found) = stage.read(filtered(&stage, kind, expression)).await?;
        let expected_code = if expected.is_empty() { 20 } else { 0 };
        assert_eq!((code, next, &found[..]), (expected_code, 4, expected), "{expression}");
    }
    for broken in ["n >", "n > 'a'", "n IN (1)"] {
        let subscription = Subscription::sql(&stage.topic, broken, 1);
        let (client_id, consumer_group) = ("a".into(), stage.group.clone());
        let check =
            stage.wire.call(&CheckFilter { client_id, consumer_group, subscription }).await?;
        assert_eq!(check.code, if site.server == Server::Proxy { 0 } else { 23 }, "{broken}");
        // In a pull it is no error, and lets everything through.
        assert_eq!(stage.read(filtered(&stage, "SQL92", broken)).await?.3, [0, 1, 2, 3]);
    }
    Ok(())
}

async fn a_long_poll_ends_late(site: Site) -> Result<()> {
    let mut stage = Stage::new(&site).await?;
    let sys_flag = pull_flag::INLINE_FILTER | pull_flag::LONG_POLL;
    let poll = PullMessage { sys_flag, suspend_ms: 50_000, ..stage.pull(0) };
    let mut waiting = Wire::to(&stage.address).await?;
    let send = async {
        sleep(Duration::from_millis(300)).await;
        stage.fill([stage.message()]).await
    };
    assert_eq!(tokio::try_join!(waiting.call(&poll), send)?.0.code, 0);

    // The first ends at one of the broker's checks, so the second lasts until the next.
    let short = PullMessage { queue_offset: 1, suspend_ms: 1, ..poll };
    waiting.call(&short).await?;
    let began = Instant::now();
    assert_eq!(waiting.call(&short).await?.code, 19);
    assert!(began.elapsed() > Duration::from_secs(1), "{:?}", began.elapsed());
    Ok(())
}

async fn locks_belong_to_ids(site: Site) -> Result<()> {
    let mut stage = Stage::new(&site).await?;
    assert!(stage.lock("a").await?);
    stage.wire = Wire::to(&stage.address).await?;
    assert!(stage.lock("a").await? && !stage.lock("b").await?);
    for (client_id, is_free) in [("b", false), ("a", true)] {
        let (consumer_group, queues) = (stage.group.clone(), vec![stage.queue()]);
        stage
            .wire
            .ask(&UnlockQueues { consumer_group, client_id: client_id.into(), queues })
            .await?;
        assert_eq!(stage.lock("b").await?, is_free);
    }
    Ok(())
}

async fn a_message_is_sent_back_until_it_is_dead(site: Site) -> Result<()> {
    let mut stage = Stage::new(&site).await?;
    stage.fill([stage.message().tag("a").property("region", "eu")]).await?;
    let first = stage.wait_for(&stage.topic, 0).await?;
    let group = stage.group.clone();
    let back = |message: &StoredMessage, delay_level| SendBack {
        commit_log_offset: message.commit_log_offset,
        consumer_group: group.clone(),
        delay_level,
        topic: Some(first.topic.to_string()),
        max_retries: Some(1),
        broker_name: Some(BROKER.into()),
        ..SendBack::default()
    };
    stage.wire.ask(&back(&first, 1)).await?;
    let retry = stage.wait_for(&format!("%RETRY%{group}"), 0).await?;
    stage.wire.ask(&back(&retry, 1)).await?;
    stage.wire.ask(&back(&first, -1)).await?;
    let dead_topic = format!("%DLQ%{group}");
    let (dead, given_up) =
        (stage.wait_for(&dead_topic, 0).await?, stage.wait_for(&dead_topic, 1).await?);

    for (copy, failures) in [(retry, 1), (dead, 2), (given_up, 1)] {
        let get = |name| copy.properties().get(name).unwrap_or("");
        assert_eq!(
            (copy.id(), copy.reconsume_times, copy.born_timestamp),
            (first.id(), failures, 1)
        );
        assert_eq!(
            [get(property::RETRY_TOPIC), get("region"), get("TAGS")],
            [&stage.topic, "eu", "a"]
        );
        assert_eq!(get(property::ORIGIN_MESSAGE_ID), first.offset_id().to_string());
    }
    let nowhere = SendBack { commit_log_offset: 1 << 50, ..back(&first, 1) };
    assert_eq!(stage.wire.call(&nowhere).await?.code, 1);
    Ok(())
}

async fn a_send_to_the_retry_topic_can_be_dead_at_once(site: Site) -> Result<()> {
    let mut stage = Stage::new(&site).await?;
    let (retry_topic, dead_topic) =
        (format!("%RETRY%{}", stage.group), format!("%DLQ%{}", stage.group));
    let (queue, is_4x) = (Queue::new(BROKER, 0), site.server == Server::V4);
    let (mut retries, mut dead) = (0, 0);
    for (failures, is_locked, is_dead) in
        [(1, false, false), (2, false, is_4x), (3, false, true), (1, true, !is_4x)]
    {
        if is_locked {
            stage.lock("a").await?;
        }
        let id = format!("{failures}-{is_locked}");
        let message = Prepared::new(Message::new(&retry_topic, "x"), id.as_str().into());
        let mut send = SendRequest::new(&stage.group, &queue, 1, [&message])?;
        (send.reconsume_times, send.max_reconsume_times) = (Some(failures), Some(2));
        // With the usual model topic, a broker would give the retry topic four queues.
        send.default_queues = 1;
        stage.wire.ask(&send).await?;
        let (topic, next) =
            if is_dead { (&dead_topic, &mut dead) } else { (&retry_topic, &mut retries) };
        assert_eq!(stage.wait_for(topic, *next).await?.id(), id);
        *next += 1;
    }
    Ok(())
}

async fn a_reset_reaches_the_group(site: Site) -> Result<()> {
    let mut stage = Stage::new(&site).await?;
    stage.fill([stage.message(), stage.message(), stage.message()]).await?;
    stage.join("a").await?;
    for queue_id in 0..Site::QUEUES {
        stage.wire.ask(&CommitOffset { queue_id, ..stage.commit(1) }).await?;
    }
    let (topic, consumer_group) = (stage.topic.clone(), stage.group.clone());
    let reset =
        InvokeReset { topic, consumer_group, timestamp: -1, force: true, ..Default::default() };
    let new = stage.wire.ask(&reset).await?;
    assert_eq!((new.offsets.len(), new.offsets[&stage.queue()]), (4, 3));

    if site.server == Server::V4 {
        let told = stage.wire.incoming(RequestCode::RESET_CONSUMER_CLIENT_OFFSET).await?;
        assert_eq!((told.parse::<NewOffsets>()?, stage.offset(0, None).await?), (new, Some(1)));
        return Ok(());
    }
    stage.wire.ask(&stage.commit(2)).await?;
    assert_eq!(stage.offset(0, None).await?, Some(3));
    assert_eq!(stage.read(stage.pull(1)).await?, (21, "OFFSET_RESET".into(), 3, vec![]));
    assert_eq!(stage.read(stage.pull(1)).await?.3, [1, 2]);
    assert_eq!(stage.offset(0, None).await?, Some(3));
    Ok(())
}

async fn a_question_is_relayed_to_a_member(site: Site) -> Result<()> {
    let mut stage = Stage::new(&site).await?;
    let mut operator = Wire::to(&stage.address).await?;
    let consumer_group = stage.group.clone();
    let question = GetRunningInfo { consumer_group, client_id: "a".into(), stacks: false };
    assert_eq!(operator.call(&question).await?.code, 1);

    stage.join("a").await?;
    let mut info = RunningInfo::new(ConsumeType::Push, false, 1);
    info.queues.insert(stage.queue(), Default::default());
    let member = async {
        let asked = stage.wire.incoming(RequestCode::GET_CONSUMER_RUNNING_INFO).await?;
        stage.wire.write(&asked.response(ResponseCode::SUCCESS, &info)).await
    };
    assert_eq!(tokio::try_join!(operator.ask(&question), member)?.0, info);
    Ok(())
}
