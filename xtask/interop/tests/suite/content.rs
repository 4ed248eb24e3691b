//! A consumer sees what was sent, however it travelled.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::Result;
use rktmq_producer::protocol::{RequestCode, SendRequest, property, sys_flag};
use rktmq_producer::{Compression, Encoding, Message, Receipt, SendForm};
use xtask::Server;
use xtask::java::{Outgoing, Received};

use crate::support::{Site, noise, pipeline, stored, warm_up};

conformance!(Open [v4 v5 proxy dledger controller v492 v452]
    single_and_batched_messages_look_alike,
    every_header_form_is_understood,
    every_compression_format_is_read,
);
real_only!(Open [v4 v5 proxy dledger controller v492 v452]
    filters_and_queries_find_batched_messages,
    we_read_what_java_sent,
);

/// Small enough to share a batch.
fn samples(topic: &str) -> Vec<Message> {
    vec![
        Message::new(topic, "x"),
        Message::new(topic, "订单已支付").tag("支付").key("订单-42").property("城市", "杭州"),
        Message::new(topic, "🚀🧧").tag("🏷").key("🔑").key("second").property("😀", "a=b;\"\\\n"),
        Message::new(topic, Vec::from_iter(0..=255)).flag(i32::MIN).id("my-own-id"),
        Message::new(topic, vec![0]).flag(7).property("long", "p".repeat(15_000)),
        Message::new(topic, noise(20_000)).property("first", "1").tag("last"),
    ]
}

#[track_caller]
fn assert_arrived(messages: &[Received], sent: &[Message], receipts: &[Receipt]) {
    assert_eq!(sent.len(), receipts.len());
    for (sent, receipt) in sent.iter().zip(receipts) {
        let (found, properties) = (stored(messages, receipt), sent.properties());
        assert!(found.body == *sent.body(), "the body of {sent:?} differs");
        assert_eq!((found.tag.as_deref(), found.flag), (properties.tag(), sent.user_flag()));
        assert_eq!(found.keys, properties.keys().collect::<Vec<&str>>());
        let own = found.properties.iter().filter(|(name, _)| !property::is_reserved(name));
        let own: BTreeMap<&str, &str> = own.map(|(name, value)| (&**name, &**value)).collect();
        assert_eq!(own, properties.user().collect());
    }
}

async fn single_and_batched_messages_look_alike(site: Site) -> Result<()> {
    let (alone, together) = (site.topic().await?, site.topic().await?);
    let client = site.client().await?;
    let mut system_properties = Vec::new();
    for (topic, batching) in [(alone, false), (together, true)] {
        let producer = site.producer_on(&client).batching(batching).build().await?;
        let warm_ups = warm_up(&producer, &topic).await?;
        // So few would otherwise be spread over the queues, and travel alone.
        let queue = producer.queues(&topic).await?.remove(0);
        let mut sent =
            Vec::from_iter(samples(&topic).into_iter().map(|it| it.queue(queue.clone())));
        let small = sent.len();
        sent.extend([
            Message::new(&topic, "y").property("longest", "p".repeat(31_000)),
            Message::new(&topic, noise(site.max_body_bytes())).tag("largest"),
            Message::new(&topic, vec![b'z'; Message::MAX_BODY_BYTES]),
        ]);
        let receipts = pipeline(&producer, sent.clone()).await?;
        let is_batched = batching && site.gets_automatic_batches();
        assert!(receipts[..small].iter().all(|receipt| site.tap.batched(receipt) == is_batched));

        let messages = site.read(&topic, warm_ups + sent.len()).await?;
        assert_arrived(&messages, &sent, &receipts);
        let names = stored(&messages, &receipts[1]).properties.keys().cloned();
        system_properties.push(names.collect::<BTreeSet<String>>());
    }
    // After 5.3.3, brokers add their own notes to single messages only.
    let notes = [property::CLUSTER, "MSG_REGION", "TRACE_ON"];
    let difference = &system_properties[0] ^ &system_properties[1];
    assert!(difference.iter().all(|name| notes.contains(&&**name)), "{difference:?}");
    assert_eq!(difference.is_empty(), site.server == Server::V4);
    Ok(())
}

async fn every_header_form_is_understood(site: Site) -> Result<()> {
    use RequestCode as Code;
    let topic = site.topic().await?;
    let (mut sent, mut receipts) = (Vec::new(), Vec::new());
    for encoding in [Encoding::Binary, Encoding::Json] {
        let client = site.client_builder().encoding(encoding).connect().await?;
        for (form, codes) in
            [(SendForm::V1, [Code::SEND_MESSAGE; 2]), (SendForm::V2, [Code::SEND_MESSAGE_V2; 2])]
        {
            let producer = site.producer_on(&client).send_form(form).build().await?;
            let messages = &samples(&topic)[..3];
            receipts.push(producer.send(messages[2].clone()).await?);
            receipts.extend(producer.send_batch(messages.to_vec()).await?);
            sent.extend([&messages[2..], messages].concat());

            let frames = site.tap.sends();
            let forms = frames[frames.len() - 2..].iter().map(|f| (f.encoding, f.request_code()));
            assert_eq!(forms.collect::<Vec<_>>(), codes.map(|code| (encoding, code)));
        }
    }
    assert_arrived(&site.read(&topic, sent.len()).await?, &sent, &receipts);
    Ok(())
}

async fn every_compression_format_is_read(site: Site) -> Result<()> {
    let (topic, client) = (site.topic().await?, site.client().await?);
    let text = |bytes: usize| Message::new(&topic, "订单 order 🚀 ".repeat(bytes / 18 + 1));
    let (mut sent, mut receipts, mut warm_ups) = (Vec::new(), Vec::new(), 0);
    for format in [Compression::Zlib, Compression::Lz4, Compression::Zstd] {
        let producer = site.producer_on(&client).compression(format).build().await?;
        warm_ups += warm_up(&producer, &topic).await?;
        let before = site.tap.sends().len();
        // These keep their order, so they share a batch. It has one flag for all bodies, so the
        // small one is compressed too. The last message spans LZ4 blocks.
        let mixed = [4096, 10, 9000].map(|bytes| text(bytes).order_key(1));
        for run in [mixed.to_vec(), vec![text(3 << 20)]] {
            receipts.extend(pipeline(&producer, run.clone()).await?);
            sent.extend(run);
        }

        let frames = site.tap.sends().split_off(before);
        assert!(frames.iter().all(|frame| frame.body.len() < 64 << 10));
        assert_eq!(frames.len(), if site.gets_automatic_batches() { 2 } else { 4 });
        let requests = frames.iter().map(|frame| frame.parse::<SendRequest>().unwrap());
        let batches: Vec<i32> = requests.filter(|r| r.batch).map(|r| r.sys_flag).collect();
        match site.gets_automatic_batches() {
            true => assert_eq!(batches, [format.sys_flag() | sys_flag::COMPRESSED]),
            false => assert!(batches.is_empty()),
        }
    }
    assert_arrived(&site.read(&topic, warm_ups + sent.len()).await?, &sent, &receipts);
    Ok(())
}

async fn filters_and_queries_find_batched_messages(site: Site) -> Result<()> {
    let (topic, producer) = (site.topic().await?, site.producer().await?);
    let order = |n: usize| {
        let message = Message::new(&topic, n.to_string()).tag(["paid", "已发货", "lost"][n % 3]);
        message.key(format!("键{n}")).key("all").property("amount", n.to_string())
    };
    warm_up(&producer, &topic).await?;
    let queue = producer.queues(&topic).await?.remove(0);
    let receipts = pipeline(&producer, (0..9).map(|n| order(n).queue(queue.clone()))).await?;
    assert!(
        receipts.iter().all(|receipt| site.tap.batched(receipt) == site.gets_automatic_batches())
    );

    let (entry, id) = (site.name_server.clone(), receipts[7].id().to_string());
    let found = site.ask_java(move |direct| {
        // The proxy serves pulls, but no queries.
        let consumer = direct.clone().name_server(entry);
        Ok([
            consumer.read_tags(&topic, "paid || 已发货", 6)?,
            consumer.read_sql(&topic, "amount > 4 AND TAGS = 'lost'", 2)?,
            direct.query_key(&topic, "all", 9)?,
            direct.query_key(&topic, "键4", 1)?,
            vec![direct.query_id(&topic, &id)?],
        ])
    });
    let digits = found.await?.map(|messages| {
        let sorted: BTreeSet<char> = messages.iter().map(|m| char::from(m.body[0])).collect();
        String::from_iter(sorted)
    });
    assert_eq!(digits, ["013467", "58", "012345678", "4", "7"]);
    Ok(())
}

async fn we_read_what_java_sent(site: Site) -> Result<()> {
    let (topic, client) = (site.topic().await?, site.client().await?);
    let outgoing = Outgoing {
        tag: Some("支付".into()),
        keys: vec!["a".into(), "🔑".into()],
        properties: [("城市".into(), "杭州".into())].into(),
        ..Outgoing::new(&topic, "Java compresses this. ".repeat(500))
    };
    let message = outgoing.clone();
    let sent = site.java(move |java| java.send(&[message])).await?.remove(0);
    site.read(&topic, 1).await?;

    let queue = rktmq_producer::Queue::new(&*sent.broker, sent.queue);
    assert_eq!(client.offsets(&topic, &queue).await?, 0..1);
    let pulled = client.pull(&topic, &queue, 0, 32).await?;
    let ([message], 1) = (&pulled.messages[..], pulled.next_offset) else { panic!("{pulled:?}") };
    let properties = message.properties();
    assert_eq!((message.id(), &message.body[..]), (&*sent.id, &outgoing.body[..]));
    assert_eq!((properties.tag(), properties.get("城市")), (Some("支付"), Some("杭州")));
    assert!(properties.keys().eq(["a", "🔑"]));
    for beyond in [1, 99] {
        assert_eq!(client.pull(&topic, &queue, beyond, 32).await?.messages, []);
    }
    Ok(())
}
