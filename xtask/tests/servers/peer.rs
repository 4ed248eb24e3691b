use std::collections::BTreeSet;
use std::time::Duration;

use anyhow::Result;
use xtask::java::{HashKey, Java, Outgoing};
use xtask::{Cluster, Options, Server};

use crate::{create_topic, start};

crate::on_every_server!(the_peer_works);

fn the_peer_works(server: Server) -> Result<()> {
    let cluster = start(Options::new(server).for_tests())?;
    for topic in ["plain", "bulk", "shop%orders", "requests"] {
        create_topic(&cluster, topic)?;
    }
    let client = cluster.java().name_server(cluster.name_server());
    reads_what_it_sent(&client, &cluster.java())?;
    reads_many_and_large_messages(&client)?;
    keeps_to_a_namespace(&client, &cluster.java())?;
    answers_requests(&cluster)?;
    hashes_and_decodes(&client)?;
    for misuse in [&["nothing"][..], &["updateTopic"], &["topicRoute", "-t", "missing"]] {
        let error = format!("{:#}", cluster.admin(misuse).unwrap_err());
        assert!(error.contains(misuse[0]), "{error}");
    }
    assert!(client.read("missing", 0).is_err());
    Ok(())
}

fn reads_what_it_sent(client: &Java, direct: &Java) -> Result<()> {
    let rich = Outgoing {
        tag: Some("已付".into()),
        keys: vec!["k1".into(), "键".into()],
        properties: [("amount".into(), "7".into()), ("note".into(), "🚀\n\"".into())].into(),
        hash_key: Some(HashKey::Int32(3)),
        ..Outgoing::new("plain", [0, 255, 10])
    };
    let sent = client.send(&[rich.clone(), Outgoing::new("plain", "x")])?;
    assert_eq!((&*sent[0].status, &*sent[0].broker, sent[0].queue), ("SEND_OK", "broker-b", 1));
    assert_eq!(client.read("plain", 2)?.len(), 2);
    for found in [
        client.read_tags("plain", "已付", 1)?,
        client.read_sql("plain", "amount > 5", 1)?,
        direct.query_key("plain", "键", 1)?,
        vec![direct.query_id("plain", &sent[0].id)?],
    ] {
        let [message] = &found[..] else { panic!("{found:?}") };
        assert_eq!((&message.body, &message.tag), (&rich.body, &rich.tag));
        assert_eq!((&message.keys, &message.id), (&rich.keys, &sent[0].id));
        assert_eq!((message.queue, message.offset), (sent[0].queue, sent[0].offset));
        assert_eq!(message.properties["note"], rich.properties["note"]);
    }
    assert_eq!(direct.query_key("plain", "absent", 0)?, []);
    Ok(())
}

fn reads_many_and_large_messages(client: &Java) -> Result<()> {
    let mut sent = Vec::new();
    for _ in 0..10 {
        sent.extend(client.send_batch(&vec![Outgoing::new("bulk", [7; 128]); 10_000])?);
    }
    // A batch is not compressed, so the second body crosses the wire at its full size.
    let large = [4 << 20, (4 << 20) - 1024].map(|size| Outgoing::new("bulk", vec![1; size]));
    sent.extend(client.send(&large[..1])?);
    sent.extend(client.send_batch(&large[1..])?);
    let read = client.read("bulk", 100_002)?;
    assert_eq!(read.len(), 100_002);
    let places: BTreeSet<_> = read.iter().map(|m| (&m.id, &m.broker, m.queue, m.offset)).collect();
    assert!(sent.iter().all(|s| places.contains(&(&s.id, &s.broker, s.queue, s.offset))));
    assert!(large.iter().all(|large| read.iter().any(|message| message.body == large.body)));
    Ok(())
}

fn keeps_to_a_namespace(client: &Java, direct: &Java) -> Result<()> {
    let [shop, direct] = [client, direct].map(|java| java.clone().namespace("shop"));
    let sent = shop.send(&[Outgoing { keys: vec!["k".into()], ..Outgoing::new("orders", "x") }])?;
    assert_eq!(shop.read("orders", 1)?[0].topic, "orders");
    assert_eq!(client.read("shop%orders", 1)?[0].id, sent[0].id);
    assert_eq!(direct.query_key("orders", "k", 1)?[0].id, sent[0].id);
    assert_eq!(direct.query_id("orders", &sent[0].id)?.body, b"x");
    Ok(())
}

/// The proxy serves neither replies nor connection listings, so this goes around it.
fn answers_requests(cluster: &Cluster) -> Result<()> {
    let java = cluster.java();
    let responder = java.respond("requests", "responders", "re: ")?;
    let reply = java.request(&Outgoing::new("requests", "ping"), Duration::from_secs(20))?;
    assert_eq!(reply.body, b"re: ping");

    let consumers = java.consumer_connections("responders")?;
    let brokers: BTreeSet<_> = consumers.iter().map(|c| c.broker.clone()).collect();
    assert_eq!(brokers, cluster.brokers().into_iter().collect());
    assert_eq!(consumers[0].consumer.as_ref().unwrap().subscriptions["requests"], "*");
    let producers = java.producer_connections("CLIENT_INNER_PRODUCER")?;
    assert!(producers.iter().any(|p| p.client.client_id == consumers[0].client.client_id));
    assert_eq!(java.producer_connections("nobody")?, []);
    assert_eq!(java.consumer_connections("nobody")?, []);

    assert_eq!(responder.stop()?[0].body, b"ping");
    Ok(())
}

fn hashes_and_decodes(java: &Java) -> Result<()> {
    let keys = [HashKey::String("a".into()), HashKey::Int32(-3), HashKey::Int64(i64::MAX - 5)];
    assert_eq!(java.hash_queues(&keys, 1000)?, [97, 3, 643]);

    let text = "Pub|5|r|g|t|ID|tag|k|127.0.0.1:1|9|2|0|OFFSET|false;\
                EndTransaction|6|r|g|t|ID|tag|k|127.0.0.1:1|2|TX|UNKNOW|true;";
    let records = java.decode_trace(text.replace('|', "\u{1}").replace(';', "\u{2}").as_bytes())?;
    let [send, end] = &records[..] else { panic!("{records:?}") };
    assert_eq!((&*send.offset_msg_id, send.body_length, send.is_success), ("OFFSET", 9, false));
    assert_eq!((end.time_stamp, end.transaction_state.as_deref()), (6, Some("UNKNOW")));
    Ok(())
}
