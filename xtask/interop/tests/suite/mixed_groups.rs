//! One group of Java and rktmq members.

use std::collections::BTreeSet;
use std::sync::{Arc, Mutex};

use anyhow::{Context, Result};
use rktmq_consumer::protocol::pop::{RequestMode, SetRequestMode};
use rktmq_consumer::{Allocation, Client, Consumer, Filter, Order, TopicQueue};
use rktmq_producer::Message;
use rktmq_transaction::Inbox;
use rktmq_transaction::sqlx::SqlitePool;
use xtask::java::{Handled, Joining, Member, Outgoing};

use crate::support::{PATIENCE, Reader, Site, numbers, pipeline, until};

real_only!(Open [v4 v5 proxy]
    every_queue_has_one_reader,
    each_kind_retries_what_the_other_fails,
    ordered_members_hand_over_a_failing_message,
);
real_only!(Open [v4 v5]
    javas_consumer_reads_from_the_testkit,
    a_consumer_answers_javas_request,
    the_inbox_knows_javas_retries_of_javas_batch,
);

real_only!(Open [v5] both_kinds_pop_in_one_group, javas_consumer_pops_from_the_testkit);

/// A Java member whose calls run off the test's thread.
struct JavaMember(Arc<Mutex<Option<Member>>>);

impl JavaMember {
    async fn join(site: &Site, name_server: &str, joining: Joining) -> Result<Self> {
        let name_server = name_server.to_owned();
        let member = site.java(move |java| java.name_server(name_server).join(&joining)).await?;
        Ok(Self(Arc::new(Mutex::new(Some(member)))))
    }

    async fn with<T: Send + 'static>(
        &self,
        call: impl FnOnce(&mut Option<Member>) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let member = self.0.clone();
        tokio::task::spawn_blocking(move || call(&mut member.lock().unwrap())).await?
    }

    async fn handled(&self) -> Result<Vec<Handled>> {
        self.with(|member| Ok(member.as_mut().context("it has left")?.handled()?.to_vec())).await
    }

    async fn queues(&self, wanted: &str) -> Result<BTreeSet<TopicQueue>> {
        let all = self.with(|member| member.as_mut().context("it has left")?.queues()).await?;
        let of_topic = all.into_iter().filter(|(topic, ..)| topic == wanted);
        Ok(of_topic
            .map(|(topic, broker_name, queue_id)| TopicQueue { topic, broker_name, queue_id })
            .collect())
    }

    async fn leave(self) -> Result<Vec<Handled>> {
        self.with(|member| member.take().context("it has left")?.leave()).await
    }
}

fn body(handled: &Handled) -> String {
    String::from_utf8_lossy(&handled.message.body).into_owned()
}

/// Waits until the members' shares cover the topic's eight queues, each once.
async fn settled(topic: &str, java: &JavaMember, ours: &[&Reader]) -> Result<()> {
    let shares = async || {
        let mut shares = vec![Vec::from_iter(java.queues(topic).await?)];
        for reader in ours {
            shares.push(reader.queues(topic).await);
        }
        Ok(shares)
    };
    let is_settled = |shares: &Vec<Vec<TopicQueue>>| {
        let all = shares.concat();
        let is_even = shares.iter().all(|share| share.len() >= 8 / shares.len());
        is_even && all.len() == 8 && BTreeSet::from_iter(all).len() == 8
    };
    until("one reader for each queue", shares, is_settled).await.map(drop)
}

/// Three members leave a remainder, and the tag filter must survive our joining.
async fn every_queue_has_one_reader(site: Site) -> Result<()> {
    let (topic, group) = (site.topic().await?, site.name("group"));
    let joining = Joining { tags: "paid || 已付".into(), ..Joining::new(&group, &topic) };
    let java = JavaMember::join(&site, &site.name_server, joining).await?;
    settled(&topic, &java, &[]).await?;
    let join = async || {
        let builder = Consumer::builder(&site.client().await?, &group);
        Reader::start(builder.subscribe(&topic, Filter::tags(["已付", "paid"]))).await
    };
    let (first, second) = (join().await?, join().await?);
    settled(&topic, &java, &[&first, &second]).await?;

    let queues = site.admin.read_queues(&topic).await?;
    let message = |n: usize| {
        let message = Message::new(&topic, format!("{n:05}")).queue(queues[n % 8].clone());
        message.tag(if (80..96).contains(&n) { "other" } else { "已付" })
    };
    pipeline(&site.producer().await?, (0..96).rev().map(message)).await?;
    let count = async || Ok(java.handled().await?.len() + first.seen().len() + second.seen().len());
    until("all messages", count, |&count| count >= 80).await?;
    let mut bodies = [first.finish(1).await?, second.finish(1).await?].concat();

    // Java takes our queues, and finds nothing left in them.
    settled(&topic, &java, &[]).await?;
    pipeline(&site.producer().await?, (96..104).map(message)).await?;
    let rest = 88 - bodies.len();
    until("the rest", async || java.handled().await, |all| all.len() >= rest).await?;
    bodies.extend(java.leave().await?.iter().map(body));
    bodies.sort();
    assert_eq!(bodies, [numbers(0..80), numbers(96..104)].concat());
    Ok(())
}

/// By circle, each member reads queues of both brokers and the retry queue of only one. So half
/// of what it fails goes to the other.
async fn each_kind_retries_what_the_other_fails(site: Site) -> Result<()> {
    let (topic, group) = (site.topic().await?, site.name("group"));
    let joining =
        Joining { circle: true, fail_tag: Some("fail".into()), ..Joining::new(&group, &topic) };
    let java = JavaMember::join(&site, &site.name_server, joining).await?;
    let builder = site.consumer(&group, &topic).await?.allocation(Allocation::Circle);
    let ours = Reader::failing(builder, "fail", 1).await?;
    settled(&topic, &java, &[&ours]).await?;

    let (producer, queues) = (site.producer().await?, site.admin.read_queues(&topic).await?);
    let retry_topic = format!("%RETRY%{group}");
    let round = async |name: &str| {
        let message = |queue: &rktmq_producer::Queue| {
            Message::new(&topic, format!("{name} {queue}")).tag("fail").queue(queue.clone())
        };
        pipeline(&producer, queues.iter().map(message)).await
    };
    // Behind the proxy a retry queue exists only from its first retry, which moves the shares.
    round("first").await?;
    let shares = async || Ok((java.queues(&retry_topic).await?, ours.queues(&retry_topic).await));
    let is_split = |(theirs, mine): &(BTreeSet<TopicQueue>, Vec<TopicQueue>)| {
        theirs.len() == 1 && mine.len() == 1 && !theirs.contains(&mine[0])
    };
    until("one retry queue each", shares, is_split).await?;

    let receipts = round("second").await?;
    // Each delivery of the second round, as its id, its attempt and whether Java had it.
    let deliveries = async || {
        let theirs = java.handled().await?;
        assert!(theirs.iter().all(|handled| handled.message.topic == topic), "{theirs:?}");
        let theirs = theirs.into_iter().map(|h| (h.message.id, h.retries + 1, true));
        let mine = ours.seen().into_iter().map(|s| (s.message.id().to_owned(), s.attempt, false));
        let mut all: Vec<(String, u32, bool)> = theirs.chain(mine).collect();
        all.retain(|(id, ..)| receipts.iter().any(|receipt| receipt.id().as_str() == id));
        all.sort();
        Ok(all)
    };
    let all = until("every retry", deliveries, |all| all.len() >= 16).await?;
    let mut paths = Vec::new();
    for pair in all.chunks(2) {
        assert_eq!((&pair[0].0, pair[0].1, pair[1].1), (&pair[1].0, 1, 2), "{all:?}");
        paths.push((pair[0].2, pair[1].2));
    }
    for path in [(true, false), (false, true)] {
        assert_eq!(paths.iter().filter(|&&other| other == path).count(), 2, "{all:?}");
    }
    java.leave().await.map(drop)
}

/// An ordered message is retried in place, so the other kind gets it only with its queue.
async fn ordered_members_hand_over_a_failing_message(site: Site) -> Result<()> {
    let (topic, group) = (site.topic().await?, site.name("group"));
    let (producer, queues) = (site.producer().await?, site.admin.read_queues(&topic).await?);
    // Three messages for each queue, of which the middle one has the tag.
    let send = async |range: std::ops::Range<usize>, tag: &str| {
        let message = |n: usize| {
            let message = Message::new(&topic, format!("{n:05}")).queue(queues[n % 8].clone());
            if n % 24 / 8 == 1 { message.tag(tag) } else { message }
        };
        pipeline(&producer, range.map(message)).await
    };
    let joining = Joining {
        ordered: true,
        fail_tag: Some("java fails".into()),
        failures: i32::MAX,
        ..Joining::new(&group, &topic)
    };
    let java = JavaMember::join(&site, &site.name_server, joining.clone()).await?;
    settled(&topic, &java, &[]).await?;
    let builder = site.consumer(&group, &topic).await?.order(Order::Queue);
    let ours = Reader::failing(builder, "we fail", u32::MAX).await?;
    settled(&topic, &java, &[&ours]).await?;

    send(0..24, "java fails").await?;
    ours.wait_for(12).await?;
    let stuck =
        |all: &Vec<Handled>| BTreeSet::from_iter(all.iter().filter(|h| h.failed).map(body)).len();
    until("Java to fail four", async || java.handled().await, |all| stuck(all) == 4).await?;
    let theirs = java.leave().await?;
    let seen = ours.wait_for(20).await?;
    let mut done: Vec<String> = theirs.iter().filter(|h| !h.failed).map(body).collect();
    done.extend(seen.iter().map(|seen| seen.body().to_owned()));
    assert_in_order(&done, 0..24);

    let java = JavaMember::join(&site, &site.name_server, joining).await?;
    settled(&topic, &java, &[&ours]).await?;
    send(24..48, "we fail").await?;
    let is_failed = |body: &String| body.parse::<usize>().unwrap() % 24 / 8 == 1;
    let mine =
        async || Ok(BTreeSet::from_iter(ours.seen()[20..].iter().map(|s| s.body().to_owned())));
    let mine = until("us to fail four", mine, |bodies| bodies.len() == 8).await?;
    ours.consumer.close().await?;
    until("Java to finish", async || java.handled().await, |all| all.len() >= 20).await?;
    let mut done: Vec<String> = mine.into_iter().filter(|body| !is_failed(body)).collect();
    done.extend(java.leave().await?.iter().map(body));
    assert_in_order(&done, 24..48);
    Ok(())
}

/// Each number must be there once, and those of one queue in their order.
#[track_caller]
fn assert_in_order(bodies: &[String], range: std::ops::Range<usize>) {
    let mut done: Vec<usize> = bodies.iter().map(|body| body.parse().unwrap()).collect();
    let mut expected: Vec<usize> = range.collect();
    done.sort_by_key(|number| number % 8);
    expected.sort_by_key(|number| number % 8);
    assert_eq!(done, expected);
}

/// `rktmq dev` is this cluster.
async fn javas_consumer_reads_from_the_testkit(site: Site) -> Result<()> {
    let cluster = rktmq_testkit::Cluster::builder().retention(1 << 20).start().await?;
    for body in numbers(0..20) {
        let tag = if body == "00007" { "fail" } else { "paid" };
        cluster.put(Message::new("orders", body).tag(tag));
    }
    cluster.put(Message::new("orders", "filtered").tag("other"));
    for ordered in [false, true] {
        let group = format!("ordered-{ordered}");
        let (tags, fail_tag) = ("paid || fail".into(), Some("fail".into()));
        let joining = Joining { ordered, tags, fail_tag, ..Joining::new(&group, "orders") };
        let java = JavaMember::join(&site, cluster.name_server(), joining).await?;
        until("all and one retry", async || java.handled().await, |all| all.len() >= 21).await?;
        let mut bodies: Vec<String> =
            java.leave().await?.iter().filter(|h| !h.failed).map(body).collect();
        bodies.sort();
        assert_eq!(bodies, numbers(0..20));
        let group = cluster.group(&group);
        assert_eq!(group.retries().len(), usize::from(!ordered));
        until("its commits", async || Ok(group.lag("orders")), |&lag| lag <= 1).await?;
    }
    Ok(())
}

/// A Java member that pops, and fails the first attempt of the messages with the tag `fail`.
async fn java_popper(
    site: &Site,
    name_server: &str,
    group: &str,
    topic: &str,
) -> Result<JavaMember> {
    let client = Client::builder(name_server).request_timeout(PATIENCE).connect().await?;
    let route = client.fetch_route(topic).await?;
    let request = SetRequestMode {
        consumer_group: group.into(),
        topic: topic.into(),
        mode: RequestMode::Pop,
    };
    for broker in &route.data().brokers {
        client.call(route.master(&broker.broker_name).context("no master")?, &request).await?;
    }
    let joining =
        Joining { pop: true, fail_tag: Some("fail".into()), ..Joining::new(group, topic) };
    JavaMember::join(site, name_server, joining).await
}

async fn both_kinds_pop_in_one_group(site: Site) -> Result<()> {
    let (topic, group) = (site.topic().await?, site.name("group"));
    let java = java_popper(&site, &site.name_server, &group, &topic).await?;
    site.send(&topic, &numbers(0..8)).await?;
    until("Java's first messages", async || java.handled().await, |all| all.len() == 8).await?;
    let error = site.consumer(&group, &topic).await?.build().await.unwrap_err();
    assert!(error.to_string().contains("pops, and this one would pull"), "{error}");

    let ours = Reader::start(site.consumer(&group, &topic).await?.pop()).await?;
    let mut sent = 8;
    while sent < 20_000 && (ours.seen().len() < 50 || java.handled().await?.len() < 58) {
        site.send(&topic, &numbers(sent..sent + 400)).await?;
        sent += 400;
    }
    let bodies = async || {
        let mut all: Vec<String> = java.handled().await?.iter().map(body).collect();
        all.extend(ours.seen().iter().map(|seen| seen.body().to_owned()));
        all.sort();
        Ok(all)
    };
    assert_eq!(until("all messages", bodies, |all| all.len() >= sent).await?, numbers(0..sent));
    assert!(sent < 20_000, "one kind got nearly all");
    java.leave().await?;
    Ok(ours.consumer.close().await?)
}

async fn javas_consumer_pops_from_the_testkit(site: Site) -> Result<()> {
    let cluster =
        rktmq_testkit::Cluster::builder().topic("orders", 2).retention(1 << 20).start().await?;
    for body in numbers(0..100) {
        let tag = if body == "00007" { "fail" } else { "paid" };
        cluster.put(Message::new("orders", body).tag(tag));
    }
    let java = java_popper(&site, cluster.name_server(), "shipping", "orders").await?;
    until("all and one retry", async || java.handled().await, |all| all.len() >= 101).await?;
    until("its acks", async || Ok(cluster.group("shipping").lag("orders")), |&lag| lag == 0)
        .await?;
    let mut bodies: Vec<String> =
        java.leave().await?.iter().filter(|h| !h.failed).map(body).collect();
    bodies.sort();
    // Java never repeats an ack, and loses some on a busy machine.
    bodies.dedup();
    assert_eq!(bodies, numbers(0..100));
    assert!(cluster.messages("%RETRY%shipping_orders").iter().any(|retry| retry.body == "00007"));
    Ok(())
}

async fn a_consumer_answers_javas_request(site: Site) -> Result<()> {
    let topic = site.topic().await?;
    let consumer = site.consumer(&site.name("group"), &topic).await?.build().await?;
    let answer = async {
        let request = consumer.recv().await.context("the consumer closed")?;
        request.reply("订单 🚀").await?;
        request.ack();
        anyhow::Ok(())
    };
    let request = Outgoing::new(&topic, "ping");
    let (reply, ()) =
        tokio::try_join!(site.java(move |java| java.request(&request, PATIENCE)), answer)?;
    assert_eq!(reply.body, "订单 🚀".as_bytes());
    Ok(())
}

/// The members have equal bodies, so only their ids and their places tell them apart.
async fn the_inbox_knows_javas_retries_of_javas_batch(site: Site) -> Result<()> {
    let (topic, group) = (site.topic().await?, site.name("group"));
    let joining = Joining { fail_tag: Some("fail".into()), ..Joining::new(&group, &topic) };
    let java = JavaMember::join(&site, &site.name_server, joining).await?;
    let member = Outgoing { tag: Some("fail".into()), ..Outgoing::new(&topic, "equal") };
    site.java(move |java| java.send_batch(&vec![member; 3])).await?;
    until("the retries", async || java.handled().await, |all| all.len() >= 6).await?;
    java.leave().await?;

    let mut copies = Vec::new();
    for topic in [topic, format!("%RETRY%{group}")] {
        let mut scan = site.admin.scan(&topic).start().await?;
        while let Some(found) = scan.next().await {
            copies.push(found?.message);
        }
    }
    let pool = SqlitePool::connect("sqlite::memory:").await?;
    for name in ["first-copies-first", "retries-first"] {
        let inbox = Inbox::new(&pool, name);
        inbox.create_table().await?;
        let fresh = inbox.claim_all(&mut pool.begin().await?, &copies).await?;
        assert_eq!(fresh, [true, true, true, false, false, false], "{copies:#?}");
        copies.reverse();
    }
    Ok(())
}
