//! A consumer among operators' tools, accounts, trace and static topics.

use anyhow::{Context, Result};
use rktmq_consumer::{Client, Consumer, Credentials, ErrorKind, Event, Filter, Order, ResetCause};
use rktmq_producer::Message;
use rktmq_producer::protocol::name::TRACE_TOPIC;
use xtask::{CLUSTER_NAME, Server};

use crate::support::{Reader, Site, numbers, pipeline, until};

// Brokers relay nothing to members behind the proxy, and the proxy hides static topics.
real_only!(Open [v4 v5] mqadmin_sees_a_member, mqadmin_has_a_message_handled_again);
real_only!(Open [v4 v5 proxy] mqadmin_resets_a_running_group, deliveries_are_traced);
real_only!(Open [v5] a_static_topic_is_read_while_its_queues_move);
real_only!(Locked [v4 v5 proxy] an_account_needs_only_its_topic_and_group);

/// A member that has read and committed three messages in each queue.
async fn caught_up(site: &Site) -> Result<(String, String, Client, Reader)> {
    let (topic, group, client) = (site.topic().await?, site.name("group"), site.client().await?);
    let builder = Consumer::builder(&client, &group).subscribe(&topic, Filter::all());
    let reader = Reader::start(builder).await?;
    site.send(&topic, &numbers(0..24)).await?;
    reader.wait_for(24).await?;
    reader.consumer.commit().await?;
    Ok((topic, group, client, reader))
}

/// The words of each line that begins with `start`.
fn rows<'a>(output: &'a str, start: &str) -> Vec<Vec<&'a str>> {
    let lines = output.lines().filter(|line| line.starts_with(start));
    lines.map(|line| line.split_whitespace().collect()).collect()
}

async fn mqadmin_sees_a_member(site: Site) -> Result<()> {
    let (topic, group, client, reader) = caught_up(&site).await?;
    let output = site.mqadmin(format!("consumerConnection -g {group}")).await?;
    for part in [client.id(), "RUST", &topic, "CONSUME_PASSIVELY", "CLUSTERING"] {
        assert!(output.contains(part), "{part} is not in:\n{output}");
    }

    let output = site.mqadmin(format!("consumerStatus -g {group} -i {}", client.id())).await?;
    let owned = rows(&output, &topic).into_iter().filter(|row| row[1].starts_with("broker-"));
    let offsets: Vec<String> = owned.map(|row| row[3].to_owned()).take(8).collect();
    assert_eq!(offsets, ["3"; 8], "{output}");
    let output = site.mqadmin(format!("consumerStatus -g {group}")).await?;
    assert!(output.contains("Same subscription in the same group"), "{output}");
    assert!(!output.contains("can't"), "{output}");

    reader.consumer.pause();
    site.send(&topic, &numbers(24..32)).await?;
    site.read(&topic, 32).await?;
    // With -s it asks the members who owns each queue.
    let output = site.mqadmin(format!("consumerProgress -g {group} -s true")).await?;
    let (rows, host) = (rows(&output, &topic), client.id().split('@').next().context("no id")?);
    assert_eq!(rows.len(), 8, "{output}");
    assert!(rows.iter().all(|row| row[3..7] == ["4", "3", host, "1"]), "{output}");
    Ok(())
}

async fn mqadmin_resets_a_running_group(site: Site) -> Result<()> {
    let (topic, group, _client, reader) = caught_up(&site).await?;
    site.mqadmin(format!("resetOffsetByTime -g {group} -t {topic} -s 1000")).await?;
    // A 5.x broker tells a queue's next pull, which is when the held one ends.
    let twice: Vec<String> = numbers(0..24).into_iter().flat_map(|n| [n.clone(), n]).collect();
    assert_eq!(reader.finish(48).await?, twice);
    let is_reset =
        |event: &Event| matches!(event, Event::Reset { cause: ResetCause::Operator, .. });
    assert_eq!(reader.events().into_iter().filter(is_reset).count(), 8);
    assert_eq!(site.stored_offsets(&group, &topic).await?, [3; 8]);
    Ok(())
}

async fn mqadmin_has_a_message_handled_again(site: Site) -> Result<()> {
    let (topic, group, client, reader) = caught_up(&site).await?;
    let first = reader.seen().remove(0);
    let (id, member) = (first.message.offset_id(), client.id());
    let of_topic = if site.server == Server::V4 { String::new() } else { format!(" -t {topic}") };
    let output =
        site.mqadmin(format!("queryMsgById -i {id} -g {group} -d {member}{of_topic}")).await?;
    assert!(output.contains("consumeResult=CR_SUCCESS"), "{output}");
    assert_eq!(reader.wait_for(25).await?[24].message.id(), first.message.id());
    reader.consumer.close().await?;
    assert_eq!(site.stored_offsets(&group, &topic).await?, [3; 8]);
    Ok(())
}

async fn deliveries_are_traced(site: Site) -> Result<()> {
    let (topic, group, key) = (site.topic().await?, site.name("group"), site.name("键"));
    let reader = Reader::failing(site.consumer(&group, &topic).await?.trace(), "fail", 1).await?;
    let message = Message::new(&topic, "x").tag("fail").key(&key);
    let id = site.producer().await?.send(message).await?.id().to_string();
    reader.wait_for(2).await?;

    let find = async || {
        let key = key.clone();
        site.java(move |java| {
            let messages = java.query_key(TRACE_TOPIC, &key, 1)?;
            java.decode_trace(&messages.into_iter().flat_map(|m| m.body).collect::<Vec<u8>>())
        })
        .await
    };
    let records = until("four records", find, |records| records.len() >= 4).await?;
    assert!(
        records.iter().all(|record| record.msg_id == id && record.group_name == group),
        "{records:?}"
    );
    let mut kinds: Vec<(&str, bool)> =
        records.iter().map(|r| (&*r.trace_type, r.is_success)).collect();
    kinds.sort();
    assert_eq!(
        kinds,
        [("SubAfter", false), ("SubAfter", true), ("SubBefore", true), ("SubBefore", true)]
    );
    Ok(())
}

async fn a_static_topic_is_read_while_its_queues_move(site: Site) -> Result<()> {
    let (topic, group, producer) =
        (site.name("static"), site.name("group"), site.producer().await?);
    site.mqadmin(format!("updateStaticTopic -c {CLUSTER_NAME} -t {topic} -qn 6")).await?;
    let listed = async || Ok(site.admin.fetch_route(&topic).await?.write_queues().len());
    until("the static route", listed, |&queues| queues == 6).await?;
    let send = async |range: std::ops::Range<i32>, tag: &str| {
        let message = |n: i32| Message::new(&topic, format!("{n:05}")).order_key(n).tag(tag);
        pipeline(&producer, range.map(message)).await
    };

    let reader = Reader::failing(site.consumer(&group, &topic).await?, "fail", 1).await?;
    send(0..12, "a").await?;
    reader.wait_for(12).await?;
    site.mqadmin(format!("remappingStaticTopic -b broker-b -t {topic}")).await?;
    send(12..23, "a").await?;
    send(23..24, "fail").await?;
    assert_eq!(reader.finish(25).await?, [numbers(0..24), numbers(23..24)].concat());

    // A second group reads across the move, and the first goes on after it.
    let builder = site.consumer(&site.name("group"), &topic).await?.order(Order::Queue);
    assert_eq!(Reader::start(builder).await?.finish(24).await?, numbers(0..24));
    send(24..30, "a").await?;
    assert_eq!(
        Reader::start(site.consumer(&group, &topic).await?).await?.finish(6).await?,
        numbers(24..30)
    );
    Ok(())
}

async fn an_account_needs_only_its_topic_and_group(site: Site) -> Result<()> {
    let (topic, other, group) = (site.topic().await?, site.topic().await?, site.name("group"));
    let (user, secret, cluster) =
        (site.name("user"), "made-up-secret", format!("-c {CLUSTER_NAME}"));
    if site.server == Server::V4 {
        let rights = format!("-i DENY -u DENY -t {topic}=SUB -g {group}=SUB");
        site.mqadmin(format!("updateAclConfig {cluster} -a {user} -s {secret} {rights}")).await?;
    } else {
        site.mqadmin(format!("createUser {cluster} -u {user} -p {secret}")).await?;
        let rights = format!("-r Topic:{topic},Group:{group} -a Sub -d Allow");
        site.mqadmin(format!("createAcl {cluster} -s User:{user} {rights}")).await?;
    }
    let producer = site.producer().await?;
    let builder = async |topic: &str| {
        let client = site.client_builder().credentials(Credentials::new(&user, secret));
        let builder = Consumer::builder(&client.connect().await?, &group);
        anyhow::Ok(builder.subscribe(topic, Filter::all()))
    };
    for order in [Order::None, Order::Queue] {
        producer.send(Message::new(&topic, "x").tag("fail")).await?;
        // 4.9 reads its account file again a moment after it changes.
        let start = async || {
            let reader =
                Reader::failing(builder(&topic).await?.order(order.clone()), "fail", 1).await?;
            reader.finish(2).await
        };
        assert_eq!(until("the new account", start, |_| true).await?, ["x", "x"]);
    }
    let denied = builder(&other).await?.build().await.err().context("another topic was allowed")?;
    assert_eq!(denied.kind(), ErrorKind::Denied, "{denied}");
    Ok(())
}
