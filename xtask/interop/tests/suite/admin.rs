//! Creating a topic that exists, and reading what other clients stored.

use std::collections::BTreeMap;
use std::fs::OpenOptions;
use std::os::unix::fs::FileExt;

use anyhow::Result;
use rktmq_producer::protocol::header::CreateTopic;
use rktmq_producer::protocol::route::TopicRoute;
use rktmq_producer::protocol::topic_config::{GetAllTopicConfigs, TopicConfig};
use rktmq_producer::protocol::{Frame, RequestCode, SendRequest};
use rktmq_producer::{Address, Client, ErrorKind, Message, NewTopic, Permission, Queue};
use xtask::Server;

use crate::support::{PATIENCE, Site, until};

conformance!(Open [v4 v5 v492] creating_a_topic_that_exists_changes_nothing, what_is_missing_is_not_empty);
real_only!(Open [v4 v5]
    a_drain_and_a_second_cluster_are_left_alone,
    damage_in_a_commit_log_costs_only_its_records,
    other_clients_batches_are_read,
);

async fn master(client: &Client, broker: &str) -> Result<Address> {
    Ok(client.cluster_info().await?.brokers[broker].master().unwrap().parse()?)
}

/// Each broker's number of write queues, as name servers list it.
async fn placement(client: &Client, topic: &str) -> Result<BTreeMap<String, u32>> {
    let route = client.fetch_route(topic).await?;
    Ok(route.data().queues.iter().map(|q| (q.broker_name.clone(), q.write_queues)).collect())
}

async fn record(client: &Client, broker: &Address, topic: &str) -> Result<TopicConfig> {
    Ok(client.call(broker, &GetAllTopicConfigs {}).await?.topics.remove(topic).unwrap())
}

async fn creating_a_topic_that_exists_changes_nothing(site: Site) -> Result<()> {
    let (client, topic) = (&site.admin, site.name("fifo"));
    let on_one_broker = CreateTopic {
        topic: topic.clone(),
        default_topic: "TBW102".into(),
        read_queues: 4,
        write_queues: 4,
        perm: 6,
        filter_type: "SINGLE_TAG".into(),
        attributes: Some("+message.type=FIFO".into()),
        ..CreateTopic::default()
    };
    client.call(&master(client, "broker-a").await?, &on_one_broker).await?;
    let before = until("the route", async || placement(client, &topic).await, |_| true).await?;
    client.create_topic(&*topic).await?;
    assert_eq!(placement(client, &topic).await?, before);
    client.create_topic(NewTopic::new(&topic).queues(5)).await?;
    assert_eq!(placement(client, &topic).await?, [("broker-a".into(), 5)].into());

    client.create_topic(NewTopic::new(&topic).extend()).await?;
    assert!(placement(client, &topic).await?.into_values().eq([5, 5]));
    let copy = record(client, &master(client, "broker-b").await?, &topic).await?;
    let message_type = copy.attributes.get(TopicConfig::MESSAGE_TYPE).map(String::as_str);
    assert_eq!(message_type, (site.server == Server::V5).then_some("FIFO"));
    Ok(())
}

/// On servers of its own, since it drains a broker and moves one to another cluster.
async fn a_drain_and_a_second_cluster_are_left_alone(site: Site) -> Result<()> {
    let options = xtask::Options::new(site.server);
    let mut cluster = xtask::Cluster::start(options)?;
    let client = Client::builder(cluster.name_server()).request_timeout(PATIENCE).connect().await?;
    let (a, b) = (master(&client, "broker-a").await?, master(&client, "broker-b").await?);
    let configure = async |broker: &Address, setting: &'static str| {
        let update = Frame { body: setting.into(), ..Frame::new(RequestCode(25)) };
        assert_eq!(crate::support::exchange(&client, broker, update).await?.code, 0);
        anyhow::Ok(())
    };
    let route = async || Ok(client.fetch_route("orders").await?.data().clone());
    client.create_topic(NewTopic::new("orders").queues(2)).await?;

    // A name server keeps a broker's first cluster, and a new permission makes a broker register.
    configure(&b, "brokerClusterName=Other").await?;
    cluster.kill(xtask::Node::NameServer)?;
    cluster.restart(xtask::Node::NameServer)?;
    configure(&b, "brokerPermission=6").await?;
    configure(&a, "brokerPermission=4").await?;
    let is_drained = |route: &TopicRoute| route.queues.iter().map(|data| data.perm).eq([4, 6]);
    until("the drain", route, is_drained).await?;
    client.create_topic(NewTopic::new("orders").queues(3).cluster("DefaultCluster")).await?;
    assert_eq!(record(&client, &a, "orders").await?.perm, 6);
    for (permission, bits) in [(Permission::Closed, 0), (Permission::ReadWrite, 6)] {
        client
            .create_topic(NewTopic::new("orders").permission(permission).cluster("Other"))
            .await?;
        assert_eq!(record(&client, &b, "orders").await?.perm, bits);
    }

    let error = client.delete_topic("orders").await.unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Invalid, "{error}");
    client.delete_topic_in("orders", "Other").await?;
    assert_eq!(placement(&client, "orders").await?, [("broker-a".into(), 3)].into());
    Ok(())
}

async fn what_is_missing_is_not_empty(site: Site) -> Result<()> {
    let (client, typo) = (site.client().await?, site.name("typo"));
    let producer = site.producer_on(&client).build().await?;
    let borrowed = producer.queues(&typo).await?;
    let error = client.offsets(&typo, &borrowed[0]).await.unwrap_err();
    assert_eq!(error.kind(), ErrorKind::TopicNotFound, "{error}");

    let (topic, queue) = (site.topic().await?, Queue::new("broker-a", 0));
    assert_eq!(client.offsets(&topic, &queue).await?, 0..0);
    let error = client.offsets(&topic, &Queue::new("broker-a", Site::QUEUES)).await.unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Invalid, "{error}");
    site.admin.delete_topic(&topic).await?;
    let error = client.offsets(&topic, &queue).await.unwrap_err();
    assert_eq!(error.kind(), ErrorKind::TopicNotFound, "{error}");
    Ok(())
}

/// Go's members have no id, Java's come with an id for the whole batch, and some have GBK text.
async fn other_clients_batches_are_read(site: Site) -> Result<()> {
    let (client, topic) = (&site.admin, site.topic().await?);
    let broker = master(client, "broker-a").await?;
    let batches: [(&str, &[&[u8]]); 2] = [
        ("", &[b"TAGS\x01go\x02", b"city\x01\xB1\xB1\xBE\xA9\x02", b"TAGS\x01go\x02"]),
        ("UNIQ_KEY\x01batch\x02", &[b"UNIQ_KEY\x01first\x02", b"UNIQ_KEY\x01second\x02"]),
    ];
    let mut offset_ids = String::new();
    for (envelope, members) in batches {
        let mut body = Vec::new();
        for properties in members {
            for number in [23 + properties.len() as u32, 0, 0, 0, 1] {
                body.extend(number.to_be_bytes());
            }
            body.extend([b"x", &(properties.len() as u16).to_be_bytes()[..], properties].concat());
        }
        let request = SendRequest {
            producer_group: "other".into(),
            topic: topic.clone().into(),
            default_topic: "TBW102".into(),
            properties: Some(format!("WAIT\x01true\x02{envelope}").into()),
            batch: true,
            body: body.into(),
            ..SendRequest::default()
        };
        let send =
            async || crate::support::exchange(client, &broker, Frame::request(&request)).await;
        let stored = until("a broker that is not busy", send, |answer| answer.code == 0).await?;
        offset_ids += &format!("{},", stored.fields.get("msgId").unwrap());
    }
    let queue = Queue::new("broker-a", 0);
    let pull = async || Ok(client.pull(&topic, &queue, 0, u32::MAX).await?);
    let pulled = until("all five", pull, |pulled| pulled.next_offset == 5).await?;
    let offset_ids: Vec<&str> = offset_ids.split(',').collect();
    let ids: Vec<&str> = pulled.messages.iter().map(|message| message.id()).collect();
    assert_eq!(ids, [offset_ids[0], offset_ids[2], "first", "second"]);
    assert!(pulled.unreadable.iter().map(|(offset, _)| *offset).eq([1]));
    if site.server == Server::V4 {
        assert_eq!(pulled.messages[3].properties().id(), Some("batch"));
    }
    Ok(())
}

/// A broker maps its log into memory, so it hands out whatever is written to the file.
async fn damage_in_a_commit_log_costs_only_its_records(site: Site) -> Result<()> {
    let cluster = xtask::Cluster::start(xtask::Options::new(site.server).brokers(1))?;
    let client = Client::builder(cluster.name_server()).request_timeout(PATIENCE).connect().await?;
    client.create_topic(NewTopic::new("orders").queues(1)).await?;
    let (producer, queue) = (site.producer_on(&client).build().await?, Queue::new("broker-a", 0));
    let mut starts: Vec<u64> = Vec::new();
    for _ in 0..7 {
        let receipt = producer.send(Message::new("orders", "paid")).await?;
        starts.push(receipt.offset_id().unwrap().commit_log_offset as u64);
    }
    let offsets = async || Ok(client.offsets("orders", &queue).await?);
    until("the queue", offsets, |offsets| offsets.end == 7).await?;

    let path = cluster.folder().join("broker-a/store/commitlog/00000000000000000000");
    let log = OpenOptions::new().write(true).open(path)?;
    log.write_all_at(b"P", starts[1] + 88)?;
    log.write_all_at(&vec![0; (starts[5] - starts[3]) as usize], starts[3])?;
    let (mut read, mut reported, mut next) = (Vec::new(), Vec::new(), 0);
    while next < 7 {
        let pulled = client.pull("orders", &queue, next, 32).await?;
        read.extend(pulled.messages.iter().map(|message| message.queue_offset));
        reported.extend(pulled.unreadable.iter().map(|(offset, _)| *offset));
        assert!(pulled.next_offset > next);
        next = pulled.next_offset;
    }
    assert_eq!((read, reported), (vec![0, 2, 5, 6], vec![1, 3, 4]));
    Ok(())
}
