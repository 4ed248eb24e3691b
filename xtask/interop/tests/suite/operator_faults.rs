//! The operator's tools on topics and groups that are in an unusual state.

use std::cell::RefCell;
use std::time::Duration;

use anyhow::{Context, Result};
use rktmq_consumer::Received;
use rktmq_producer::protocol::consumer::pull_flag::{INLINE_FILTER, LONG_POLL};
use rktmq_producer::protocol::consumer::{CommitOffset, QueryOffset};
use rktmq_producer::protocol::header::{CreateTopic, DeleteTopicInBroker, PullMessage};
use rktmq_producer::protocol::operator::{GetRunningInfo, UpdateGroupAccess};
use rktmq_producer::{Address, Credentials, Finding, Message, NewTopic, Severity, Start};
use xtask::java::Joining;
use xtask::{ACCESS_KEY, CLUSTER_NAME, SECRET_KEY, Server};

use crate::support::{Reader, Site, Wire, numbers, until};

conformance!(Open [v4 v5]
    a_deleted_topic_leaves_no_offset_behind,
    a_redrive_skips_nothing_of_a_new_dead_letter_topic,
    a_reset_of_a_shrunk_topic_reports_only_what_moved,
    queues_that_are_written_and_not_read_are_a_fault,
    a_group_that_is_switched_off_is_told_so,
);
conformance!(Open [v4] an_offset_beyond_the_end_is_a_fault);
conformance!(Open [v5] a_topic_that_is_forbidden_to_the_group_is_named);
conformance!(Locked [v4 v5] an_account_sees_the_lag_of_its_own_group);
real_only!(Open [v5] a_swallowed_reset_reaches_a_java_member);

async fn masters(site: &Site, topic: &str) -> Result<Vec<Address>> {
    Ok(site.admin.fetch_route(topic).await?.masters().cloned().collect())
}

/// Sends these numbers, and waits until the topic holds `total` messages.
async fn fill(site: &Site, topic: &str, bodies: std::ops::Range<usize>, total: i64) -> Result<()> {
    site.send(topic, &numbers(bodies)).await?;
    let held = async || Ok(site.admin.describe_topic(topic).await?.messages());
    until("the messages", held, |count| *count == total).await.map(drop)
}

/// A new topic, and a group that has read `count` messages of it and has stopped.
async fn read_by_a_group(site: &Site, count: usize) -> Result<(String, String)> {
    let topic = site.topic().await?;
    let group = site.name("group");
    fill(site, &topic, 0..count, count as i64).await?;
    Reader::start(site.consumer(&group, &topic).await?).await?.finish(count).await?;
    // A broker may forget some of a new group's first commits.
    let handle = site.admin.group(&group);
    handle.reset(&handle.plan_reset(Some(&topic), Start::Latest).await?).await.complete()?;
    assert_eq!(site.stored_offsets(&group, &topic).await?.iter().sum::<i64>(), count as i64);
    Ok((topic, group))
}

/// Has the brokers delete the topic and make it anew, as `mqadmin` does.
async fn replace_topic(site: &Site, topic: &str, queues: u32) -> Result<()> {
    for master in masters(site, topic).await? {
        site.admin.call(&master, &DeleteTopicInBroker { topic: topic.into() }).await?;
        site.admin.call(&master, &settings(topic, queues, queues, 6)).await?;
    }
    Ok(())
}

fn settings(topic: &str, read_queues: u32, write_queues: u32, perm: i32) -> CreateTopic {
    CreateTopic {
        topic: topic.into(),
        default_topic: "TBW102".into(),
        read_queues,
        write_queues,
        perm,
        filter_type: "SINGLE_TAG".into(),
        ..CreateTopic::default()
    }
}

fn faults(findings: &[Finding]) -> Vec<&'static str> {
    let faults = findings.iter().filter(|finding| finding.severity == Severity::Fault);
    let mut kinds: Vec<&str> = faults.map(|finding| finding.kind.name()).collect();
    // That depends on the machine.
    kinds.retain(|kind| *kind != "disk_full");
    kinds.dedup();
    kinds
}

async fn a_deleted_topic_leaves_no_offset_behind(site: Site) -> Result<()> {
    let (topic, group) = read_by_a_group(&site, 20).await?;
    // An offset may also lie in a queue that the topic had only earlier.
    let master = masters(&site, &topic).await?.remove(0);
    let commit = CommitOffset {
        consumer_group: group.clone(),
        topic: topic.clone(),
        queue_id: Site::QUEUES,
        offset: 2,
        broker_name: None,
    };
    site.admin.call(&master, &commit).await?;

    site.admin.delete_topic(&topic).await?;
    site.admin.create_topic(NewTopic::new(&topic).queues(Site::QUEUES + 1)).await?;
    assert_eq!(site.stored_offsets(&group, &topic).await?, [0; 10]);
    fill(&site, &topic, 20..50, 30).await?;
    let reader = Reader::start(site.consumer(&group, &topic).await?).await?;
    assert_eq!(reader.finish(30).await?, numbers(20..50));
    Ok(())
}

async fn an_offset_beyond_the_end_is_a_fault(site: Site) -> Result<()> {
    let (topic, name) = read_by_a_group(&site, 24).await?;
    replace_topic(&site, &topic, Site::QUEUES).await?;
    fill(&site, &topic, 0..8, 8).await?;
    let group = site.admin.group(&name);
    let lag = group.lag(Some(&topic)).await?;
    assert!(lag.items.iter().all(|it| (it.offset, it.held.end) == (Some(3), 1)), "{lag:?}");
    assert!(lag.complete().unwrap_err().to_string().contains("beyond the end"));
    assert_eq!(faults(&group.diagnose(None).await?), ["offset_beyond_end", "no_members"]);

    group.reset(&group.plan_reset(None, Start::Earliest).await?).await.complete()?;
    assert!(group.lag(Some(&topic)).await?.complete()?.iter().all(|it| it.lag == 1));
    Ok(())
}

async fn a_redrive_skips_nothing_of_a_new_dead_letter_topic(site: Site) -> Result<()> {
    let topic = site.topic().await?;
    let name = site.name("group");
    let dead_letters = format!("%DLQ%{name}");
    let group = site.admin.group(&name);
    let settle = |it: Received| if it.attempt() == 1 { it.dead_letter() } else { it.ack() };
    let reader = Reader::settling(site.consumer(&name, &topic).await?, settle).await?;
    // These all go to the queues of one broker.
    for count in [2, 4] {
        site.send(&topic, &numbers(0..count)).await?;
        let held = async || Ok(site.admin.describe_topic(&dead_letters).await?.messages());
        until("the dead letters", held, |held| *held == count as i64).await?;
        let plan = group.plan_redrive().await?;
        assert_eq!(plan.count(), count as i64);
        assert_eq!(group.redrive(&plan).await.complete()?[0].1, count as u64);
        assert_eq!(group.plan_redrive().await?.count(), 0);
        replace_topic(&site, &dead_letters, 1).await?;
    }
    Ok(reader.consumer.close().await?)
}

async fn a_reset_of_a_shrunk_topic_reports_only_what_moved(site: Site) -> Result<()> {
    let (topic, name) = read_by_a_group(&site, 8).await?;
    site.admin.create_topic(NewTopic::new(&topic).queues(Site::QUEUES - 1)).await?;
    let reader = Reader::start(site.consumer(&name, &topic).await?).await?;
    reader.wait_for_queues(&topic, 8).await?;
    let group = site.admin.group(&name);
    group.reset(&group.plan_reset(None, Start::Latest).await?).await.complete()?;

    let plan = group.plan_reset(None, Start::Earliest).await;
    if site.server == Server::V4 {
        let error = plan.err().context("it plans moves of which no member is told")?.to_string();
        assert!(error.contains("broker-a/3") && error.contains("stop them first"), "{error}");
    } else {
        assert_eq!(plan?.moves.len(), 8);
    }
    reader.consumer.close().await?;
    let left = async || Ok(group.members().await?.items);
    until("the member to leave", left, Vec::is_empty).await?;
    let made = group.reset(&group.plan_reset(None, Start::Earliest).await?).await.complete()?;
    assert_eq!(made.len(), 8);
    assert_eq!(site.stored_offsets(&name, &topic).await?, [0; 8]);
    Ok(())
}

async fn queues_that_are_written_and_not_read_are_a_fault(site: Site) -> Result<()> {
    let topic = site.topic().await?;
    let master = masters(&site, &topic).await?.remove(1);
    for (read_queues, perm, words) in [(3, 6, "6 write queues and 3"), (6, 2, "write-only")] {
        site.admin.call(&master, &settings(&topic, read_queues, 6, perm)).await?;
        let route = async || Ok(site.admin.fetch_route(&topic).await?.data().queues.clone());
        until("the route", route, |queues| queues[1].read_queues == read_queues).await?;

        let findings = site.admin.diagnose(Some(&topic)).await?;
        assert_eq!(faults(&findings), ["unread_queues"]);
        let is_named = |it: &Finding| it.detail.contains(words) && it.detail.contains("broker-b");
        assert!(findings.iter().any(is_named), "{findings:?}");
    }
    Ok(())
}

async fn a_group_that_is_switched_off_is_told_so(site: Site) -> Result<()> {
    let topic = site.topic().await?;
    let group = site.name("group");
    let master = masters(&site, &topic).await?.remove(0);
    match site.kit() {
        Some(kit) => kit.broker(0).set_group_enabled(&group, false),
        None => {
            drop(site.mqadmin(format!("updateSubGroup -b {master} -g {group} -s false")).await?)
        }
    }
    let pull = PullMessage { consumer_group: group.clone(), topic, ..PullMessage::default() };
    let refusal = rktmq_producer::protocol::Frame::request(&pull);
    let refusal = crate::support::exchange(&site.admin, &master, refusal).await?;
    let error = rktmq_producer::Error::from_response(&master, &refusal).to_string();
    assert!(error.contains("consumeEnable") && !error.contains("access key"), "{error}");
    let findings = site.admin.group(group).diagnose(None).await?;
    assert_eq!(faults(&findings), ["group_disabled", "no_members"]);
    Ok(())
}

async fn a_topic_that_is_forbidden_to_the_group_is_named(site: Site) -> Result<()> {
    let (topic, group) = read_by_a_group(&site, 8).await?;
    let master = masters(&site, &topic).await?.remove(1);
    let forbid = UpdateGroupAccess {
        consumer_group: group.clone(),
        topic: topic.clone(),
        readable: Some(false),
    };
    assert!(!site.admin.call(&master, &forbid).await?.readable);

    let findings = site.admin.group(&group).diagnose(None).await?;
    assert_eq!(faults(&findings), ["topic_forbidden", "no_members"]);
    assert_eq!(findings[0].detail, format!("may not read {topic} from broker-b"));
    let findings = site.admin.group(&group).diagnose(Some(&site.topic().await?)).await?;
    assert_eq!(faults(&findings), ["no_members"]);
    Ok(())
}

async fn an_account_sees_the_lag_of_its_own_group(site: Site) -> Result<()> {
    let (topic, name) = read_by_a_group(&site, 4).await?;
    fill(&site, &topic, 0..6, 10).await?;
    let (user, secret) = (site.name("user"), "made-up-secret");
    let mut account = Credentials::new(&user, secret);
    let cluster = format!("-c {CLUSTER_NAME}");
    if let Some(kit) = site.kit() {
        kit.broker(0).deny_group(ACCESS_KEY, "TOOLS_CONSUMER");
        account = Credentials::new(ACCESS_KEY, SECRET_KEY);
    } else if site.server == Server::V4 {
        let rights = format!("-i DENY -u DENY -t {topic}=SUB -g {name}=SUB");
        site.mqadmin(format!("updateAclConfig {cluster} -a {user} -s {secret} {rights}")).await?;
    } else {
        site.mqadmin(format!("createUser {cluster} -u {user} -p {secret}")).await?;
        let rights = format!("-r Topic:{topic},Group:{name} -a Sub,Get -d Allow");
        site.mqadmin(format!("createAcl {cluster} -s User:{user} {rights}")).await?;
    }
    let client = site.client_builder().credentials(account).connect().await?;
    let queue = client.read_queues(&topic).await?.remove(0);
    let query =
        QueryOffset { consumer_group: name.clone(), topic: topic.clone(), ..Default::default() };
    let master = masters(&site, &topic).await?.remove(0);
    // 4.9 reads its account file again a moment after it changes.
    until("the new account", async || Ok(client.call(&master, &query).await?), |_| true).await?;
    assert!(client.pull(&topic, &queue, 0, 1).await.is_err(), "it may pull as the tools' group");

    let group = client.group(&name);
    let lag = group.lag(None).await?.complete()?;
    assert_eq!(lag.iter().map(|it| it.lag).sum::<i64>(), 6);
    assert!(lag.iter().all(|it| it.oldest_waiting.is_none()));
    let findings = group.diagnose(None).await?;
    assert_eq!(faults(&findings), ["no_members"]);
    assert!(findings[0].detail.contains("6 messages"), "{findings:?}");
    Ok(())
}

async fn a_swallowed_reset_reaches_a_java_member(site: Site) -> Result<()> {
    let topic = site.topic().await?;
    let name = site.name("group");
    let joining = Joining::new(&name, &topic);
    let java = RefCell::new(site.java(move |java| java.join(&joining)).await?);
    // A message ends the member's long poll, so that its next one outlasts the stale one below.
    let queue = site.admin.read_queues(&topic).await?.remove(0);
    site.producer().await?.send(Message::new(&topic, "x").queue(queue)).await?;
    // Its commit may take 10 s of that poll's 15, so this asks the member itself.
    let master = masters(&site, &topic).await?.remove(0);
    let group = site.admin.group(&name);
    let client_id = group.members().await?.items.remove(0).id;
    let question = GetRunningInfo { consumer_group: name.clone(), client_id, stacks: false };
    let report = async || Ok(site.admin.call(&master, &question).await?.queues);
    until("its ack", report, |queues| queues.values().any(|it| it.commit_offset == 1)).await?;

    let stale = PullMessage {
        consumer_group: name.clone(),
        topic: topic.clone(),
        queue_offset: 1,
        max_messages: 32,
        sys_flag: LONG_POLL | INLINE_FILTER,
        suspend_ms: 4000,
        ..PullMessage::default()
    };
    let mut former_owner = Wire::to(&master).await?;
    let plan = group.plan_reset(None, Start::Earliest).await?;
    let (answer, made) = tokio::join!(former_owner.call(&stale), async {
        tokio::time::sleep(Duration::from_millis(200)).await;
        group.reset(&plan).await
    });
    assert_eq!(answer?.remark, "OFFSET_RESET");
    assert_eq!(made.complete()?, plan.moves);
    let handled = async || Ok(java.borrow_mut().handled()?.len());
    until("the message again", handled, |count| *count == 2).await.map(drop)
}
