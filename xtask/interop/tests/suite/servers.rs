//! What servers do with requests that the producer never makes. These are the reasons for its
//! rules, and the unkind behaviour that the testkit must keep.

use anyhow::Result;
use rktmq_producer::protocol::header::{GetRoute, SendResponse, UnregisterClient};
use rktmq_producer::protocol::property::{CORRELATION_ID, REPLY_TO_CLIENT};
use rktmq_producer::protocol::{Frame, RequestCode, SendRequest, Version};
use rktmq_producer::{Address, Client, Encoding, ErrorKind, MessageType, ResponseCode};
use xtask::{CLUSTER_NAME, Server};

use crate::support::{Site, noise};

conformance!(Open [v4 v5]
    a_batch_ignores_its_members_delays,
    a_batchs_envelope_overrides_members_on_4_9,
    a_separator_in_a_value_makes_a_new_property,
    timers_are_ignored_on_4_9,
    bad_sends_get_their_codes,
    any_group_that_leaves_ends_replies,
    answers_differ_in_encoding_and_dialect,
);
conformance!(Open [proxy] the_proxy_needs_a_broker_name_and_checks_only_envelopes);

/// Sends bare frames to one queue of `broker-a`.
struct Wire {
    client: Client,
    broker: Address,
    topic: String,
}

impl Wire {
    async fn new(site: &Site) -> Result<Self> {
        let (topic, client) = (site.topic().await?, site.client().await?);
        let broker = client.route(&topic).await?.master("broker-a").unwrap().clone();
        Ok(Self { client, broker, topic })
    }

    /// In `properties`, `=` and `;` stand for the two separators.
    fn single(&self, properties: &str) -> SendRequest<'_> {
        SendRequest {
            producer_group: "bare".into(),
            topic: (&*self.topic).into(),
            default_topic: "TBW102".into(),
            default_queues: 4,
            properties: Some(separated(properties).into()),
            broker_name: Some("broker-a".into()),
            body: "x".into(),
            ..SendRequest::default()
        }
    }

    fn batch(&self, envelope: &str, members: &[&str]) -> SendRequest<'_> {
        let mut body = Vec::new();
        members.iter().for_each(|member| append(&mut body, b"x", &separated(member)));
        SendRequest { batch: true, body: body.into(), ..self.single(envelope) }
    }

    /// A cold broker drops what has queued for 200 ms.
    async fn exchange(&self, request: &SendRequest<'_>) -> Result<Frame> {
        let send = async || {
            crate::support::exchange(&self.client, &self.broker, Frame::request(request)).await
        };
        let is_served = |response: &Frame| response.response_code() != ResponseCode::SYSTEM_BUSY;
        crate::support::until("an answer", send, is_served).await
    }

    async fn code(&self, request: SendRequest<'_>) -> Result<i32> {
        Ok(self.exchange(&request).await?.code)
    }
}

/// Adds a member to a batch's body, whatever it holds.
fn append(batch: &mut Vec<u8>, body: &[u8], properties: &str) {
    for number in [22 + body.len() + properties.len(), 0, 0, 0, body.len()] {
        batch.extend((number as u32).to_be_bytes());
    }
    batch.extend([body, &(properties.len() as u16).to_be_bytes(), properties.as_bytes()].concat());
}

fn separated(properties: &str) -> String {
    properties.replace('=', "\u{1}").replace(';', "\u{2}")
}

async fn a_batch_ignores_its_members_delays(site: Site) -> Result<()> {
    let wire = Wire::new(&site).await?;
    let members = ["DELAY=18;", "TIMER_DELAY_SEC=3600;", "TRAN_MSG=true;PGROUP=bare;"];
    assert_eq!(wire.code(wire.batch("", &members)).await?, 0);
    site.read(&wire.topic, 3).await.map(drop)
}

async fn a_batchs_envelope_overrides_members_on_4_9(site: Site) -> Result<()> {
    let wire = Wire::new(&site).await?;
    let request = wire.batch("TAGS=outer;", &["TAGS=inner;", "KEYS=k;"]);
    let response: SendResponse = wire.exchange(&request).await?.parse()?;
    let messages = site.read(&wire.topic, 2).await?;
    assert_eq!(response.offset_ids, format!("{},{}", messages[0].offset_id, messages[1].offset_id));
    let tags = [0, 1].map(|n| messages[n].tag.as_deref());
    assert_eq!(
        tags,
        if site.server == Server::V4 { [Some("outer"); 2] } else { [Some("inner"), None] }
    );
    Ok(())
}

async fn a_separator_in_a_value_makes_a_new_property(site: Site) -> Result<()> {
    let wire = Wire::new(&site).await?;
    assert_eq!(wire.code(wire.single("note=cut;DELAY=18;")).await?, 0);
    assert_eq!(wire.code(wire.single("note=cut;TAGS=smuggled;")).await?, 0);
    assert_eq!(site.read(&wire.topic, 1).await?[0].tag.as_deref(), Some("smuggled"));
    Ok(())
}

async fn timers_are_ignored_on_4_9(site: Site) -> Result<()> {
    let wire = Wire::new(&site).await?;
    let response = wire.exchange(&wire.single("TIMER_DELAY_SEC=3600;")).await?;
    assert_eq!((response.code, &*response.version.to_string()), (0, site.server.version()));
    assert_eq!(wire.code(wire.single("")).await?, 0);
    site.read(&wire.topic, if site.server == Server::V4 { 2 } else { 1 }).await.map(drop)
}

async fn bad_sends_get_their_codes(site: Site) -> Result<()> {
    let wire = Wire::new(&site).await?;
    let to = |topic: &'static str| SendRequest { topic: topic.into(), ..wire.single("") };
    let mut oversize = Vec::new();
    (0..2).for_each(|_| append(&mut oversize, &noise(2 << 20), ""));
    let long = format!("long={};", "p".repeat(32_760));
    let (mut found, mut expected) = (Vec::new(), Vec::new());
    for (what, request, on_4, on_5) in [
        ("illegal topic", to("no spaces"), 1, 29),
        ("internal topic", to("SCHEDULE_TOPIC_XXXX"), 16, 16),
        ("missing topic", SendRequest { default_topic: "none".into(), ..to("missing") }, 17, 17),
        ("missing queue", SendRequest { queue_id: 4, ..wire.single("") }, 1, 29),
        ("any queue", SendRequest { queue_id: -1, ..wire.single("") }, 0, 0),
        (
            "large body",
            SendRequest { body: noise((4 << 20) + 1).into(), ..wire.single("") },
            13,
            13,
        ),
        ("large batch", SendRequest { body: oversize.into(), ..wire.batch("", &[]) }, 13, 1),
        ("long properties", wire.single(&long), 13, 13),
        ("delayed batch", wire.batch("DELAY=1;", &["", ""]), 13, 13),
        ("bad timer", wire.single("TIMER_DELAY_SEC=soon;"), 0, 13),
    ] {
        found.push((what, wire.code(request).await?));
        expected.push((what, if site.server == Server::V4 { on_4 } else { on_5 }));
    }
    assert_eq!(found, expected);
    let unknown =
        crate::support::exchange(&wire.client, &wire.broker, Frame::new(RequestCode(9999))).await?;
    assert_eq!(unknown.response_code(), ResponseCode::REQUEST_CODE_NOT_SUPPORTED);
    Ok(())
}

async fn any_group_that_leaves_ends_replies(site: Site) -> Result<()> {
    let wire = Wire::new(&site).await?;
    let client = &wire.client;
    // It stands for the requester, and has no route that would make it send heartbeats by itself.
    let requester = site.client().await?;
    // It accepts any reply that is pushed to it.
    requester.link().replies().announce([]).await?;
    let properties = format!("{CORRELATION_ID}=1;{REPLY_TO_CLIENT}={};", requester.id());
    let topic = format!("{CLUSTER_NAME}_REPLY_TOPIC").into();
    let reply = SendRequest { reply: true, topic, ..wire.single(&properties) };

    assert!(client.call(&wire.broker, &reply).await.is_err());
    for group in ["one", "two"] {
        crate::support::join(&requester, &wire.broker, group).await?;
    }
    assert_eq!(wire.code(reply.clone()).await?, 0);
    let (client_id, producer_group) = (requester.id().into(), Some("two".into()));
    let leave = UnregisterClient { client_id, producer_group, consumer_group: None };
    requester.call(&wire.broker, &leave).await?;
    let lost = wire.exchange(&reply).await?;
    assert!(lost.code == 1 && lost.remark.contains("push reply message fail"), "{lost:?}");
    Ok(())
}

async fn answers_differ_in_encoding_and_dialect(site: Site) -> Result<()> {
    let wire = Wire::new(&site).await?;
    let expected = if site.server == Server::V4 { Encoding::Binary } else { Encoding::Json };
    assert_eq!(wire.exchange(&wire.single("")).await?.encoding, expected);

    let name_server: Address = site.name_server.parse()?;
    let route = Frame::request(&GetRoute { topic: wire.topic.clone() });
    for (request, key) in [
        (Frame::new(RequestCode::GET_BROKER_CLUSTER_INFO), "{0:"),
        (Frame { version: Version(399), ..route.clone() }, "{0:"),
        (route, "{\"0\":"),
    ] {
        let response = crate::support::exchange(&wire.client, &name_server, request).await?;
        let body = str::from_utf8(&response.body)?;
        assert!(body.contains(key), "{body}");
    }
    Ok(())
}

async fn the_proxy_needs_a_broker_name_and_checks_only_envelopes(site: Site) -> Result<()> {
    let wire = Wire::new(&site).await?;
    assert_eq!(wire.code(SendRequest { broker_name: None, ..wire.single("") }).await?, 15);
    assert_eq!(wire.code(wire.single("__SHARDINGKEY=k;")).await?, 13);
    assert_eq!(wire.code(wire.batch("", &["__SHARDINGKEY=k;", "DELAY=18;"])).await?, 0);

    let missing = SendRequest { topic: site.name("missing").into(), ..wire.single("") };
    let error = wire.client.call(&wire.broker, &missing).await.unwrap_err();
    assert_eq!(error.code(), Some(ResponseCode::MESSAGE_ILLEGAL), "{error}");
    assert_eq!(error.kind(), ErrorKind::TopicNotFound, "{error}");

    let fifo = Wire { topic: site.typed_topic(MessageType::Fifo).await?, ..wire };
    assert_eq!(fifo.code(fifo.batch("", &["__SHARDINGKEY=k;"; 2])).await?, 13);
    assert_eq!(fifo.code(fifo.batch("__SHARDINGKEY=k;", &[""; 2])).await?, 0);
    Ok(())
}
