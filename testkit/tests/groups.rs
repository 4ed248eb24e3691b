//! The switches and clocks of the testkit's consumer side, driven with bare frames. What real
//! servers can show in seconds is in the interop suite.

use std::time::Duration;

use futures_util::{SinkExt, StreamExt};
use rktmq_remoting::{Codec, Stream};
use rktmq_testkit::protocol::consumer::{CommitOffset, LockQueues, SendBack, pull_flag};
use rktmq_testkit::protocol::header::{PullMessage, PullResponse};
use rktmq_testkit::protocol::heartbeat::{ConsumerData, Heartbeat};
use rktmq_testkit::protocol::operator::{NewOffsets, RunningInfo};
use rktmq_testkit::protocol::{Records, Request};
use rktmq_testkit::{Builder, Cluster, Fault, Frame, Message, RequestCode, ResponseCode};
use rktmq_testkit::{Server, Transport, Version};
use tokio::time::{Instant, sleep};
use tokio_util::codec::Framed;

const SECOND: Duration = Duration::from_secs(1);

struct Wire(Framed<Box<dyn Stream>, Codec>);

impl Wire {
    async fn to(cluster: &Cluster, server: &Server) -> Self {
        Self(Framed::new(cluster.transport().connect(&server.address()).await.unwrap(), Codec))
    }

    async fn next(&mut self) -> Frame {
        self.0.next().await.unwrap().unwrap()
    }

    async fn call(&mut self, request: &impl Request) -> Frame {
        self.0.send(Frame::request(request)).await.unwrap();
        loop {
            let frame = self.next().await;
            if frame.is_response() {
                return frame;
            }
        }
    }

    async fn join(&mut self, id: &str) {
        let consumers = vec![ConsumerData { group: "g".into(), ..Default::default() }];
        self.call(&Heartbeat { client_id: id.into(), consumers, ..Default::default() }).await;
    }
}

fn kit() -> Builder {
    Cluster::builder().in_memory().brokers(1).topic("t", 1)
}

/// A cluster with `count` messages, and a connection to its broker.
async fn start(builder: Builder, count: usize) -> (Cluster, Wire) {
    let cluster = builder.start().await.unwrap();
    for index in 0..count {
        cluster.put(Message::new("t", index.to_string()));
    }
    let wire = Wire::to(&cluster, &cluster.broker(0)).await;
    (cluster, wire)
}

fn pull(queue_offset: i64) -> PullMessage {
    PullMessage {
        consumer_group: "g".into(),
        topic: "t".into(),
        queue_offset,
        max_messages: 32,
        sys_flag: pull_flag::INLINE_FILTER,
        ..Default::default()
    }
}

fn outcome(answer: &Frame) -> (i32, &str, i64) {
    (answer.code, &answer.remark, answer.parse::<PullResponse>().unwrap().next_offset)
}

fn sound(answer: &Frame) -> Vec<bool> {
    Records::new(answer.body.clone()).map(|record| record.is_ok()).collect()
}

#[tokio::test(start_paused = true)]
async fn a_long_poll_ends_at_a_match_or_at_the_brokers_next_check() {
    let (cluster, mut wire) = start(kit(), 0).await;
    let poll = |offset| PullMessage {
        sys_flag: pull_flag::INLINE_FILTER | pull_flag::LONG_POLL,
        suspend_ms: 6000,
        subscription: Some("paid".into()),
        ..pull(offset)
    };
    let began = Instant::now();
    assert_eq!(outcome(&wire.call(&poll(0)).await), (19, "NO_MESSAGE_IN_QUEUE", 0));
    assert_eq!(began.elapsed(), 10 * SECOND);

    for (offset, tag, code, seconds) in [(0, "other", 20, 15), (1, "paid", 0, 16)] {
        let put = async {
            sleep(SECOND).await;
            cluster.put(Message::new("t", "x").tag(tag));
        };
        let poll = poll(offset);
        let (answer, ()) = tokio::join!(wire.call(&poll), put);
        assert_eq!((answer.code, began.elapsed()), (code, seconds * SECOND));
    }
}

#[tokio::test(start_paused = true)]
async fn messages_expire_or_are_cut_off() {
    let (cluster, mut wire) = start(kit(), 10).await;
    let queue = cluster.queues("t").remove(0);
    queue.expire_before(3);
    queue.truncate(8);
    assert_eq!(outcome(&wire.call(&pull(0)).await), (21, "OFFSET_TOO_SMALL", 3));
    assert_eq!(outcome(&wire.call(&pull(10)).await), (21, "OFFSET_OVERFLOW_BADLY", 8));
    assert_eq!(queue.put(Message::new("t", "new")).queue_offset, 8);
    assert_eq!((cluster.messages("t").len(), cluster.group("g").lag("t")), (6, 6));
}

#[tokio::test(start_paused = true)]
async fn answers_can_be_short_or_damaged() {
    let (cluster, mut wire) = start(kit(), 3).await;
    cluster.broker(0).fail_requests(RequestCode::PULL_MESSAGE, [Fault::short(2), Fault::damage(1)]);
    let short = wire.call(&pull(0)).await;
    assert_eq!((outcome(&short), sound(&short)), ((0, "FOUND", 2), vec![true; 2]));
    assert_eq!(sound(&wire.call(&pull(0)).await), [true, false, true]);

    cluster.queues("t")[0].damage(0);
    cluster.broker(0).set_pull_limits(2, 1 << 20);
    assert_eq!(sound(&wire.call(&pull(0)).await), [false, true]);
}

#[tokio::test(start_paused = true)]
async fn retries_climb_the_ladder_and_end_as_dead_letters() {
    let (cluster, mut wire) = start(kit(), 1).await;
    let (group, mut failed) = (cluster.group("g"), cluster.messages("t").remove(0));
    let back = |commit_log_offset| SendBack {
        commit_log_offset,
        consumer_group: "g".into(),
        max_retries: Some(3),
        ..Default::default()
    };
    for (retry, seconds) in [10, 30, 60].into_iter().enumerate() {
        wire.call(&back(failed.commit_log_offset)).await;
        sleep(seconds * SECOND - SECOND / 2).await;
        assert_eq!((group.retries().len(), cluster.messages("%RETRY%g").len()), (retry + 1, retry));
        sleep(SECOND).await;
        failed = cluster.messages("%RETRY%g").remove(retry);
    }
    wire.call(&back(failed.commit_log_offset)).await;
    assert_eq!((group.retries().len(), group.dead_letters()[0].reconsume_times), (3, 4));
}

#[tokio::test(start_paused = true)]
async fn a_lock_ends_after_a_minute_or_with_its_broker() {
    let (cluster, mut wire) = start(kit(), 0).await;
    let (group, queue) = (cluster.group("g"), cluster.queues("t")[0].name().clone());
    let queues = vec![queue.clone()];
    let lock = LockQueues { consumer_group: "g".into(), client_id: "a".into(), queues };
    wire.call(&lock).await;
    sleep(60 * SECOND).await;
    assert_eq!(group.lock_holder(&queue).as_deref(), Some("a"));
    sleep(SECOND).await;
    assert_eq!(group.lock_holder(&queue), None);

    wire.call(&lock).await;
    cluster.broker(0).restart().unwrap();
    assert_eq!(group.lock_holder(&queue), None);
}

#[tokio::test(start_paused = true)]
async fn a_member_without_heartbeats_leaves_after_two_minutes() {
    let (cluster, mut silent) = start(kit().idle_timeout(1000 * SECOND), 0).await;
    let mut other = Wire::to(&cluster, &cluster.broker(0)).await;
    let began = Instant::now();
    silent.join("silent").await;
    sleep(100 * SECOND).await;
    other.join("other").await;
    assert_eq!(other.next().await.request_code(), RequestCode::NOTIFY_CONSUMER_IDS_CHANGED);
    assert_eq!(
        (began.elapsed(), cluster.group("g").members()),
        (120 * SECOND, vec!["other".into()])
    );
}

#[tokio::test(start_paused = true)]
async fn on_4_9_a_reset_and_operators_questions_reach_the_member() {
    let (cluster, mut wire) = start(kit().version(Version::V4_9_8), 3).await;
    let (group, queue) = (cluster.group("g"), cluster.queues("t")[0].name().clone());
    wire.join("a").await;
    group.reset("t", -1);
    let new: NewOffsets = wire.next().await.parse().unwrap();
    assert_eq!((new.offsets[&queue], group.offset(&queue)), (3, None));

    let info = RunningInfo::new(Default::default(), true, 7);
    let member = async {
        let question = wire.next().await;
        wire.0.send(question.response(ResponseCode::SUCCESS, &info)).await.unwrap();
    };
    assert_eq!(tokio::join!(group.running_info("a"), member).0.unwrap(), info);
    assert!(group.running_info("a").await.unwrap_err().to_string().contains("timed out"));
}

#[tokio::test(start_paused = true)]
async fn a_slave_moves_nobody_and_its_commits_do_not_last() {
    let (cluster, _) = start(kit().slaves(), 1).await;
    let (slave, group) = (cluster.slaves().remove(0), cluster.group("g"));
    let mut wire = Wire::to(&cluster, &slave).await;
    assert_eq!(wire.call(&pull(0)).await.response_code(), ResponseCode::SYSTEM_BUSY);
    slave.set_slave_reads(true);
    assert_eq!(outcome(&wire.call(&pull(5)).await), (20, "OFFSET_OVERFLOW_BADLY", 5));

    let commit =
        CommitOffset { consumer_group: "g".into(), topic: "t".into(), ..Default::default() };
    assert_eq!(wire.call(&commit).await.code, 0);
    assert!(group.offsets("t").is_empty() && group.commits().is_empty());
}

#[tokio::test(start_paused = true)]
async fn without_automatic_groups_pulls_are_refused() {
    let (cluster, mut wire) = start(kit().auto_create_groups(false), 1).await;
    wire.join("a").await;
    assert_eq!((wire.call(&pull(0)).await.code, cluster.group("g").members().len()), (26, 0));
    cluster.group("g").create();
    assert_eq!(wire.call(&pull(0)).await.code, 0);
}
