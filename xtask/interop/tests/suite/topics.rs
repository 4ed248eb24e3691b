//! Creating, finding and deleting topics; namespaces; name server discovery.

use anyhow::Result;
use rktmq_producer::protocol::header::CreateTopic;
use rktmq_producer::protocol::property::INSTANCE_ID;
use rktmq_producer::protocol::route::perm;
use rktmq_producer::{Client, ClientBuilder, ErrorKind, Message, MessageType, NewTopic, Queue};
use tokio::io::{AsyncBufReadExt, AsyncWriteExt, BufReader};
use tokio::net::TcpListener;
use xtask::CLUSTER_NAME;

use crate::support::{PATIENCE, Site, pipeline, refusal, stored, until};

conformance!(Open [v4 v5] topics_are_created_listed_and_deleted, every_broker_creates_a_new_topic);
conformance!(Open [v4 v5 proxy]
    a_read_only_topic_is_named_as_such,
    namespace_v1_is_on_the_wire_only,
    namespace_v2_changes_no_name,
    name_servers_are_discovered_over_http,
);
conformance!(Locked [v4 v5 proxy] a_missing_topic_is_named_as_such);
real_only!(Open [v5] resizing_a_topic_keeps_its_type);
real_only!(Open [v4 v5 proxy] java_shares_our_namespace);

/// Each broker's number of writable queues.
async fn queue_counts(client: &Client, topic: &str) -> Result<Vec<u32>> {
    let route = client.fetch_route(topic).await?;
    Ok(route.data().queues.iter().map(|queues| queues.write_queues).collect())
}

async fn topics_are_created_listed_and_deleted(site: Site) -> Result<()> {
    let (client, first, second) = (site.client().await?, site.name("a"), site.name("b"));
    let report = client.create_topic(NewTopic::new(&first).cluster(CLUSTER_NAME)).await?;
    let brokers: Vec<&str> = report.results.iter().map(|(broker, _)| &**broker).collect();
    assert_eq!(brokers, ["broker-a", "broker-b"]);
    assert_eq!(queue_counts(&client, &first).await?, [8, 8]);
    client.create_topic(NewTopic::new(&second).beside(&first).queues(2)).await?;
    assert_eq!(queue_counts(&client, &second).await?, [2, 2]);
    let listed = client.topics().await?;
    assert!(listed.contains(&first) && listed.contains(&second));

    let producer = site.producer_on(&client).build().await?;
    producer.send(Message::new(&first, "x").order_key(0)).await?;
    site.read(&first, 1).await?;
    client.delete_topic(&first).await?;
    let listed = client.topics().await?;
    assert!(!listed.contains(&first) && listed.contains(&second));
    assert_eq!(client.delete_topic(&first).await.unwrap_err().kind(), ErrorKind::TopicNotFound);

    client.create_topic(&*first).await?;
    site.read(&first, 0).await.map(drop)
}

async fn resizing_a_topic_keeps_its_type(site: Site) -> Result<()> {
    let topic = site.typed_topic(MessageType::Fifo).await?;
    site.admin.create_topic(NewTopic::new(&topic).queues(2)).await?;
    let route = site.admin.fetch_route(&topic).await?;
    assert!(
        route.data().queues.iter().all(|q| (q.write_queues, q.read_queues) == (2, Site::QUEUES))
    );

    let mut get_config = rktmq_producer::protocol::Frame::new(rktmq_testkit::RequestCode(351));
    get_config.fields.set("topic", &topic);
    let config =
        crate::support::exchange(&site.admin, route.master("broker-a").unwrap(), get_config)
            .await?;
    assert!(str::from_utf8(&config.body)?.contains(r#""message.type":"FIFO""#), "{config:?}");
    Ok(())
}

async fn every_broker_creates_a_new_topic(site: Site) -> Result<()> {
    let topic = site.name("new");
    let interval = std::time::Duration::from_millis(100);
    let client = site.client_builder().route_interval(interval).connect().await?;
    let producer = site.producer_on(&client).build().await?;
    let send = async || Ok(producer.send(Message::new(&topic, "x")).await.map(drop)?);
    let nudger = site.producer().await?;
    let counts = async || {
        // A name server ignores a broker's full topic list if another test's topic came just
        // before it, under the same version. A further new topic brings a new version.
        for broker in ["broker-a", "broker-b"] {
            nudger.send(Message::new(site.name("nudge"), "x").queue(Queue::new(broker, 0))).await?;
        }
        queue_counts(&site.admin, &topic).await
    };

    // The trap: the producer sees a route with the first broker alone before it sends again.
    send().await?;
    until("one broker's route", counts, |counts| counts == &[4]).await?;
    let lookups =
        || site.tap.frames().iter().filter(|f| f.fields.get("topic") == Some(&topic)).count();
    let before = lookups();
    until("a new lookup", async || Ok(lookups()), |&count| count >= before + 2).await?;

    let send_and_count = async || send().await.and(counts().await);
    until("both brokers' route", send_and_count, |counts| counts == &[4, 4]).await.map(drop)
}

async fn a_missing_topic_is_named_as_such(site: Site) -> Result<()> {
    let (topic, producer) = (site.name("missing"), site.producer().await?);
    let error = refusal(&producer, Message::new(&topic, "x"), ErrorKind::TopicNotFound).await;
    assert!(error.to_string().contains(&topic), "{error}");
    Ok(())
}

async fn a_read_only_topic_is_named_as_such(site: Site) -> Result<()> {
    let topic = site.name("read-only");
    let request = CreateTopic {
        topic: topic.clone(),
        default_topic: "TBW102".into(),
        read_queues: 1,
        write_queues: 1,
        perm: perm::READ,
        filter_type: "SINGLE_TAG".into(),
        ..CreateTopic::default()
    };
    let brokers = site.admin.cluster_info().await?.brokers;
    site.admin.call(&brokers["broker-a"].master().unwrap().parse()?, &request).await?;
    until("the route", async || queue_counts(&site.admin, &topic).await, |_| true).await?;
    refusal(&site.producer().await?, Message::new(&topic, "x"), ErrorKind::TopicReadOnly).await;
    Ok(())
}

/// A new namespace, and a client of the name server in it. It has the topic `orders`.
async fn namespace(site: &Site) -> Result<(String, Client)> {
    let namespace = site.name("shop");
    let admin = Client::builder(&site.admin_name_server).request_timeout(PATIENCE);
    let admin = admin.namespace(&namespace).connect().await?;
    admin.create_topic(NewTopic::new("orders").queues(1)).await?;
    Ok((namespace, admin))
}

async fn namespace_v1_is_on_the_wire_only(site: Site) -> Result<()> {
    let (namespace, admin) = namespace(&site).await?;
    assert_eq!(admin.topics().await?, ["orders"]);
    let client = site.client_builder().namespace(&namespace).connect().await?;
    let producer = site.producer_on(&client).build().await?;
    let single = producer.send(Message::new("orders", "x")).await?;
    let batched = pipeline(&producer, vec![Message::new("orders", "y"); 2]).await?;

    let messages = site.read(&format!("{namespace}%orders"), 3).await?;
    assert_eq!(stored(&messages, &single).properties[INSTANCE_ID], namespace);
    assert_eq!(stored(&messages, &batched[1]).body, b"y");
    let pulled = client.pull("orders", single.queue(), 0, 1).await?.messages.remove(0);
    assert_eq!((&*pulled.topic, pulled.properties().get(INSTANCE_ID)), ("orders", None));
    Ok(())
}

async fn java_shares_our_namespace(site: Site) -> Result<()> {
    let (namespace, _) = namespace(&site).await?;
    let client = site.client_builder().namespace(&namespace).connect().await?;
    let producer = site.producer_on(&client).build().await?;
    let receipt = producer.send(Message::new("orders", "x")).await?;
    let messages = site.ask_java(move |java| java.namespace(&namespace).read("orders", 1)).await?;
    assert_eq!(stored(&messages, &receipt).topic, "orders");
    Ok(())
}

async fn namespace_v2_changes_no_name(site: Site) -> Result<()> {
    let topic = site.topic().await?;
    let client = site.client_builder().namespace_v2("shop").connect().await?;
    let receipt = site.producer_on(&client).build().await?.send(Message::new(&topic, "x")).await?;
    assert!(site.tap.frames().iter().all(|frame| frame.fields.get("ns") == Some("shop")));
    assert_eq!(stored(&site.read(&topic, 1).await?, &receipt).topic, topic);
    Ok(())
}

async fn name_servers_are_discovered_over_http(site: Site) -> Result<()> {
    let (topic, listener) = (site.topic().await?, TcpListener::bind("127.0.0.1:0").await?);
    let url = format!("http://{}/rocketmq/nsaddr", listener.local_addr()?);
    let serve = async {
        let mut lines = BufReader::new(listener.accept().await?.0).lines();
        while lines.next_line().await?.is_some_and(|line| !line.is_empty()) {}
        let list = format!("{}\r\n", site.name_server);
        let response = format!("HTTP/1.1 200 OK\r\nContent-Length: {}\r\n\r\n{list}", list.len());
        anyhow::Ok(lines.get_mut().write_all(response.as_bytes()).await?)
    };
    let builder = ClientBuilder::from_discovery_url(&url).request_timeout(PATIENCE);
    let (client, ()) = tokio::try_join!(async { Ok(builder.connect().await?) }, serve)?;
    let receipt = site.producer_on(&client).build().await?.send(Message::new(&topic, "x")).await?;
    assert_eq!(stored(&site.read(&topic, 1).await?, &receipt).body, b"x");
    Ok(())
}
