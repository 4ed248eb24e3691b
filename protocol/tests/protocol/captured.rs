//! `frames.jsonl` holds 93 frames that the Java 4.9.8 client exchanged with 4.9.8 servers on
//! loopback. Each row has the frame in base64 (`wire`) beside its decoded values. A name ends
//! with the encoding that the client was set to. The ACL keys in them are made up.

use std::collections::BTreeMap;

use base64::prelude::{BASE64_STANDARD, Engine};
use rktmq_protocol::header::*;
use rktmq_protocol::heartbeat::Heartbeat;
use rktmq_protocol::route::{ClusterInfo, TopicRoute};
use rktmq_protocol::*;
use serde_json::{Value, json};

use crate::{decode, encode};

pub(crate) struct Capture {
    pub(crate) name: String,
    pub(crate) wire: Vec<u8>,
    pub(crate) frame: Frame,
    stated: Value,
}

/// The frames whose names hold `part`.
pub(crate) fn captures(part: &str) -> Vec<Capture> {
    let rows = include_str!("frames.jsonl").lines().map(|line| {
        let stated: Value = serde_json::from_str(line).unwrap();
        let wire = BASE64_STANDARD.decode(stated["wire"].as_str().unwrap()).unwrap();
        let (name, frame) = (stated["name"].as_str().unwrap().into(), decode(&wire).unwrap());
        Capture { name, wire, frame: frame.unwrap(), stated }
    });
    let found: Vec<Capture> = rows.filter(|capture| capture.name.contains(part)).collect();
    assert!(!found.is_empty(), "no frame is named {part}");
    found
}

fn object<'a>(entries: impl Iterator<Item = (&'a str, &'a str)>) -> Value {
    json!(entries.collect::<BTreeMap<_, _>>())
}

fn text(bytes: &[u8]) -> &str {
    str::from_utf8(bytes).unwrap()
}

#[test]
fn frames_decode_to_their_stated_values() {
    let all = captures("");
    assert_eq!(all.len(), 93);
    for Capture { name, frame, stated, .. } in all {
        let decoded = json!({
            "serializeType": if frame.encoding == Encoding::Json { "JSON" } else { "ROCKETMQ" },
            "code": frame.code,
            "language": frame.language.name(),
            "version": frame.version.0,
            "opaque": frame.opaque,
            "flag": frame.flag,
            "remark": (!frame.remark.is_empty()).then_some(&frame.remark),
            "bodyLength": frame.body.len(),
        });
        for (key, value) in decoded.as_object().unwrap() {
            assert_eq!(*value, stated[key], "{key} of {name}");
        }
        let fields = stated["extFields"].as_object().cloned().unwrap_or_default();
        assert_eq!(frame.fields.iter().count(), fields.len(), "{name}");
        assert_eq!(object(frame.fields.iter()), json!(fields), "{name}");
        assert_eq!(frame.is_response(), name.contains("response"), "{name}");
        let wants_no_answer = name.contains("oneway") || name.contains("transaction");
        assert_eq!(frame.is_oneway(), wants_no_answer, "{name}");
        if let Some(body) = stated["bodyText"].as_str() {
            assert_eq!(frame.body, body, "{name}");
        }
    }
}

#[test]
fn frames_round_trip_in_both_encodings_and_binary_ones_byte_for_byte() {
    for Capture { name, wire, frame, .. } in captures("") {
        // Java writes the fields of a signed request twice.
        if frame.encoding == Encoding::Binary && frame.fields.get("Signature").is_none() {
            assert_eq!(encode(&frame), wire, "{name}");
        }
        for encoding in [Encoding::Json, Encoding::Binary] {
            let frame = Frame { encoding, ..frame.clone() };
            assert_eq!(decode(&encode(&frame)), Ok(Some(frame)), "{name}");
        }
    }
}

#[test]
fn a_stream_yields_the_same_frames_however_it_is_cut() {
    let all = captures("");
    let stream: Vec<u8> = all.iter().flat_map(|capture| capture.wire.clone()).collect();
    for piece in [1, 7, 4096] {
        let (mut input, mut frames) = (bytes::BytesMut::new(), Vec::new());
        for bytes in stream.chunks(piece) {
            input.extend_from_slice(bytes);
            frames.extend(std::iter::from_fn(|| Frame::decode(&mut input).unwrap()));
        }
        assert!(input.is_empty() && frames.iter().eq(all.iter().map(|capture| &capture.frame)));
    }
}

#[test]
fn typed_headers_keep_every_field() {
    fn request<R: Request>(frame: &Frame) -> Frame {
        Frame::request(&frame.parse::<R>().unwrap())
    }
    fn response<P: Payload>(frame: &Frame) -> Frame {
        frame.response(frame.response_code(), &frame.parse::<P>().unwrap())
    }
    for Capture { name, mut frame, .. } in captures("") {
        let again = match (frame.is_response(), frame.code) {
            (false, 310 | 320) => request::<SendRequest>(&frame),
            (false, 11) => request::<PullMessage>(&frame),
            (false, 17) => request::<CreateTopic>(&frame),
            (false, 34) => request::<Heartbeat>(&frame),
            (false, 35) => request::<UnregisterClient>(&frame),
            (false, 37) => request::<EndTransaction>(&frame),
            (false, 39) => request::<CheckTransaction>(&frame),
            (false, 105) => request::<GetRoute>(&frame),
            (false, 106) => request::<GetClusterInfo>(&frame),
            (true, 0) if name.starts_with("pull") => response::<PullResponse>(&frame),
            (true, 0) if !frame.fields.is_empty() => response::<SendResponse>(&frame),
            (true, _) => continue,
            (false, _) => panic!("{name} has no type"),
        };
        for added_by_hooks in ["AccessKey", "SecurityToken", "Signature", "ReqT"] {
            frame.fields.set(added_by_hooks, "");
        }
        if name.starts_with("send_batch_request") {
            // Old brokers check no permission on the code that Java uses for a batch.
            frame.code = RequestCode::SEND_MESSAGE_V2.0;
        }
        assert_eq!(again.code, frame.code, "{name}");
        assert_eq!(object(again.fields.iter()), object(frame.fields.iter()), "{name}");
    }
}

/// A round trip cannot show two members that have each other's wire names.
#[test]
fn typed_headers_give_each_field_its_meaning() {
    let frame = |name: &str| captures(&format!("{name}.json")).remove(0).frame;
    let sent: SendResponse = frame("send_v2_half_response").parse().unwrap();
    let place: OffsetId = sent.offset_ids.parse().unwrap();
    assert_eq!((sent.queue_id, sent.queue_offset, sent.trace_on), (2, 59, Some(true)));
    assert_eq!(place.host.to_string(), "127.0.0.1:10911");
    for (name, decision) in [("commit", sys_flag::COMMIT), ("rollback", sys_flag::ROLLBACK)] {
        let end: EndTransaction = frame(&format!("{name}_request")).parse().unwrap();
        assert_eq!((end.decision, end.from_check), (decision, false));
    }
    let end: EndTransaction = frame("commit_request").parse().unwrap();
    assert_eq!((end.queue_offset, end.commit_log_offset), (59, place.commit_log_offset));
    let check: CheckTransaction = frame("check_transaction_state_request").parse().unwrap();
    assert_eq!((check.queue_offset, check.commit_log_offset), (62, 22_926_512));
    let pull: PullMessage = frame("pull_request").parse().unwrap();
    assert_eq!((pull.max_messages, pull.sys_flag, pull.suspend_ms), (32, 4, 20_000));
    let pulled: PullResponse = frame("pull_response").parse().unwrap();
    assert_eq!((pulled.min_offset, pulled.next_offset, pulled.max_offset), (0, 6, 6));
}

#[test]
fn sends_carry_their_stated_properties_and_members() {
    let is_send = |capture: &Capture| matches!(capture.frame.code, 310 | 320);
    for Capture { name, frame, stated, .. } in captures("request").into_iter().filter(is_send) {
        let request: SendRequest = frame.parse().unwrap();
        let properties = Properties::new(request.properties.as_deref().unwrap());
        assert_eq!(object(properties.iter()), stated["properties"], "{name}");
        if request.batch {
            let members = batch::decode(&request.body).unwrap().into_iter().map(|member| {
                let properties = object(Properties::new(&member.properties).iter());
                json!({"flag": member.flag, "properties": properties, "bodyUtf8": text(&member.body)})
            });
            assert_eq!(members.collect::<Value>(), stated["messages"], "{name}");
        }
    }
}

#[test]
fn our_send_has_the_fields_of_the_java_one() {
    let mut java = captures("send_v2_request.json").remove(0).frame;
    let sent = Properties::new(java.fields.get("i").unwrap()).with("WAIT", "");
    let sent = Properties::new(&sent);
    let message = Message::new("cap_json1", "hello rocketmq").flag(7).property("color", "red");
    let message = Prepared::new(message.key("k1").key("k2").tag("TagA"), sent.id().unwrap().into());
    let queue = Queue::new("broker-a", 0);
    let request = SendRequest::new("cap_group", &queue, 1_798_722_379_212, [&message]).unwrap();
    let mut ours = Frame::request(&request);
    assert_eq!(object(Properties::new(ours.fields.get("i").unwrap()).iter()), object(sent.iter()));
    // Properties come in any order, and no reconsume count means 0.
    for field in ["i", "j"] {
        java.fields.set(field, "");
        ours.fields.set(field, "");
    }
    assert_eq!(object(ours.fields.iter()), object(java.fields.iter()));
    assert_eq!((ours.code, ours.body), (java.code, java.body));
}

#[test]
fn stored_messages_decode_to_their_stated_values_and_back() {
    for capture in ["pull_response", "check_transaction"].into_iter().flat_map(captures) {
        let messages: Vec<StoredMessage> = capture.frame.parse().unwrap();
        assert_eq!(capture.frame.response(ResponseCode(0), &messages).body, capture.frame.body);
        let decoded = messages.into_iter().map(|mut message| {
            let (sys_flag, mut record) = (message.sys_flag, Vec::new());
            message.encode(&mut record);
            message.decompress(1 << 20).unwrap();
            json!({
                "topic": message.topic.as_str(),
                "storeSize": record.len(),
                "bodyCRC": u32::from_be_bytes(record[8..12].try_into().unwrap()),
                "queueId": message.queue_id,
                "flag": message.flag,
                "queueOffset": message.queue_offset,
                "commitLogOffset": message.commit_log_offset,
                "sysFlag": sys_flag,
                "bornTimestamp": message.born_timestamp,
                "bornHost": message.born_host,
                "storeTimestamp": message.store_timestamp,
                "storeHost": message.store_host,
                "reconsumeTimes": message.reconsume_times,
                "preparedTransactionOffset": message.prepared_offset,
                "offsetMsgId": message.offset_id().to_string(),
                "properties": object(message.properties().iter()),
                "bodyUtf8AfterDecompression": text(&message.body),
            })
        });
        assert_eq!(decoded.collect::<Value>(), capture.stated["messages"], "{}", capture.name);
    }
}

#[test]
fn json_bodies_decode_to_their_stated_values() {
    let mut count = 0;
    for Capture { name, frame, mut stated, .. } in captures("") {
        let Some(body) = stated["body"].as_object_mut() else { continue };
        body.remove("filterServerTable");
        let decoded = match name.split('_').next().unwrap() {
            "route" => json!(frame.parse::<TopicRoute>().unwrap()),
            "cluster" => json!(frame.parse::<ClusterInfo>().unwrap()),
            _ => json!(frame.parse::<Heartbeat>().unwrap()),
        };
        assert_eq!(decoded, stated["body"], "{name}");
        count += 1;
    }
    assert_eq!(count, 9);
}

#[test]
fn bodies_that_java_compressed_are_read_with_any_features() {
    for (format, flag) in [("zlib", 0x301), ("lz4", 0x101), ("zstd", 0x201)] {
        let mut count = 0;
        for capture in captures(&format!("{format}_request")) {
            let request: SendRequest = capture.frame.parse().unwrap();
            assert_eq!(request.sys_flag, flag);
            let plain = Compression::decompress(flag, &request.body, 5120);
            assert_eq!(plain.unwrap(), "0123456789abcdef".repeat(320));
            count += 1;
        }
        assert_eq!(count, 2, "{format}");
    }
}
