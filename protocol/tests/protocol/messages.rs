//! What may go on the wire, alone or in a batch.

use std::time::{Duration, UNIX_EPOCH};

use rktmq_protocol::property::{MSG_TYPE, SHARDING_KEY, TRAN_MSG};
use rktmq_protocol::*;

use crate::assert_refused;

fn message() -> Message {
    Message::new("orders", "paid")
}

fn prepare(message: Message) -> Prepared {
    Prepared::new(message, IdGenerator::new().next(0))
}

/// As [`send`], for a FIFO topic, and encoded the direct way.
fn send_fifo(messages: &[Prepared]) -> Result<SendRequest<'static>, InvalidInput> {
    let (queue, form) = (&Queue::new("broker-a", 0), SendForm::V2);
    let (group, topic, namespace) = ("group", "orders", "");
    let envelope =
        Envelope { group, topic, namespace, queue, now_ms: 0, form, fifo: true, oneway: false };
    let (mut scratch, mut wire) = (String::new(), bytes::BytesMut::new());
    Prepared::validate_together(messages)?;
    let shipment = Shipment::new(envelope, messages.iter(), &mut scratch)?;
    shipment.write_header(1, &mut wire)?;
    shipment.write_body(&mut wire);
    let frame = Frame::decode(&mut wire).unwrap().expect("the length is that of the whole frame");
    assert!(wire.is_empty());
    Ok(frame.parse().unwrap())
}

/// The request as a broker would read it.
fn send(messages: &[Prepared]) -> Result<SendRequest<'static>, InvalidInput> {
    let queue = Queue::new("broker-a", 0);
    Ok(Frame::request(&SendRequest::new("group", &queue, 0, messages)?).parse().unwrap())
}

#[test]
fn bad_input_is_refused_naming_the_field() {
    let long = |bytes: usize| "x".repeat(bytes);
    let mut cases = vec![
        (Message::new("orders", ""), "body"),
        (Message::new("orders", long((4 << 20) + 1)), "body"),
        (message().key("two words"), "key"),
        (message().key(long(32_768)), "key"),
        (message().tag(long(32_768)), "tag"),
        (message().property("p", long(32_768)), r#"property "p""#),
        (message().property("p", "城".repeat(11_000)), r#"property "p""#),
        (message().property("a", long(16_000)).property("p", long(16_000)), r#"property "p""#),
        (message().id("two words"), "id"),
        (message().id(long(129)), "id"),
        (message().order_key(long(1025)), "order key"),
        (message().delay_level(DelayLevel(0)), "delay level"),
        (message().delay_level(DelayLevel(1 << 31)), "delay level"),
        (message().deliver_after(Duration::MAX), "timer"),
        (message().tag("").key("the first mistake counts").tag("good"), "tag"),
    ];
    for topic in ["", "a b", "a.b", "订单", "a\n", &long(128), "SCHEDULE_TOPIC_XXXX"] {
        cases.push((Message::new(topic, "paid"), "topic"));
    }
    for text in ["", "a\u{1}b", "a\u{2}DELAY\u{1}3"] {
        cases.extend([
            (message().tag(text), "tag"),
            (message().key(text), "key"),
            (message().id(text), "id"),
            (message().order_key(text), "order key"),
            (message().property(text, "v"), "property name"),
            (message().property("p", text), r#"property "p""#),
            (message().system_property("p", text), r#"property "p""#),
        ]);
    }
    for (bad, field) in cases {
        let error = bad.validate().expect_err(field);
        assert_eq!(error.field(), field);
        let text = error.to_string();
        assert!(text.len() < 250 && !text.contains(char::is_control), "{text:?}");
        assert_eq!(send(&[prepare(bad.clone())]), Err(error));
        assert!(send(&[prepare(message()), prepare(bad)]).is_err(), "{field} in a batch");
    }
}

#[test]
fn a_bad_group_queue_or_fresh_id_is_refused() {
    let (queue, good) = (Queue::new("broker-a", 0), [prepare(message())]);
    for group in ["", "a b", "组", "DEFAULT_PRODUCER", &"g".repeat(256)] {
        assert_refused(SendRequest::new(group, &queue, 0, &good), "invalid group");
    }
    assert_refused(SendRequest::new("g", &Queue::new("a", 1 << 31), 0, &good), "invalid queue");
    for id in ["", "a\u{2}DELAY\u{1}3", &"x".repeat(32_760)] {
        let bad = Prepared::new(message(), id.into());
        assert_refused(send(std::slice::from_ref(&bad)), "invalid id");
        assert_refused(send(&[prepare(message()), bad]), "invalid id");
    }
}

/// The names that the Java 5.3.3 client keeps users from setting.
#[test]
fn reserved_properties_are_refused() {
    let names = "TRACE_ON MSG_REGION KEYS TAGS WAIT DELAY RETRY_TOPIC REAL_TOPIC REAL_QID TRAN_MSG
        PGROUP MIN_OFFSET MAX_OFFSET BUYER_ID ORIGIN_MESSAGE_ID TRANSFER_FLAG CORRECTION_FLAG
        MQ2_FLAG RECONSUME_TIME UNIQ_KEY MAX_RECONSUME_TIMES CONSUME_START_TIME POP_CK POP_CK_OFFSET
        1ST_POP_TIME TRAN_PREPARED_QUEUE_OFFSET EXTEND_UNIQ_INFO INSTANCE_ID CORRELATION_ID
        REPLY_TO_CLIENT TTL ARRIVE_TIME PUSH_REPLY_TIME CLUSTER MSG_TYPE INNER_MULTI_QUEUE_OFFSET
        TIMER_DELAY_MS TIMER_DELAY_SEC TIMER_DELIVER_MS TIMER_DEL_UNIQKEY __BORNHOST BORN_TIMESTAMP
        DLQ_ORIGIN_TOPIC DLQ_ORIGIN_MESSAGE_ID __CRC32#";
    for name in names.split_whitespace() {
        assert_refused(message().property(name, "1").validate(), &format!("property {name:?}"));
    }
}

#[test]
fn values_at_the_limits_are_accepted() {
    let largest = Message::new("%|_-".repeat(31) + "aZ9", vec![0; 4 << 20]);
    let largest = largest.property("p", "x".repeat(Message::MAX_PROPERTY_BYTES - 3));
    assert_eq!(send(&[prepare(largest)]).unwrap().body.len(), 4 << 20);
    assert_eq!(message().id("i".repeat(128)).order_key("k".repeat(1024)).validate(), Ok(()));
    assert_eq!(name::check_group(&"g".repeat(255)), Ok(()));
}

#[test]
fn nothing_is_added_after_a_mistake_so_that_a_flood_of_keys_is_refused_quickly() {
    let refused = message().key("first").tag("");
    assert_eq!(refused.clone().key("k").property("p", "v"), refused);
    let flooded = (0..200_000).fold(message(), |message, n| message.key(format!("{n:0100}")));
    assert_refused(flooded.validate(), "invalid key");
}

#[test]
fn several_keys_at_once_are_as_one_by_one() {
    let message = || Message::new("t", "b").key("first");
    assert_eq!(message().keys(["a", "b"]), message().key("a").key("b"));
    assert_eq!(message().keys([""; 0]), message());
    for refused in [message().keys(["a", "b c"]), message().keys(std::iter::repeat("endless"))] {
        assert_eq!(refused.validate().unwrap_err().field(), "key");
    }
}

#[test]
fn setting_again_replaces_and_keys_add_up() {
    let message = message().tag("a").key("订单").property("TAG", "TAGS").property("p", "1");
    let message =
        message.tag("b").key("🚀").property("p", "2").deliver_after(Duration::MAX / (1 << 31));
    let wire = "TAG\x01TAGS\x02TAGS\x01b\x02KEYS\x01订单 🚀\x02p\x012\x02";
    assert!(message.has_timer());
    let by_level = message.delay_level(DelayLevel::SECONDS_10);
    assert_eq!(by_level.properties().as_str(), format!("{wire}DELAY\x013\x02"));
    assert!(by_level.is_delayed() && !by_level.has_timer());
    let timed = by_level.deliver_at(UNIX_EPOCH + Duration::from_secs(5));
    assert_eq!(timed.properties().as_str(), format!("{wire}TIMER_DELIVER_MS\x015000\x02"));
}

#[test]
fn each_form_of_send_has_its_code_and_field_names() {
    let (plain, reply) =
        (prepare(message()), prepare(message().system_property(MSG_TYPE, "reply")));
    let cases =
        [(vec![plain.clone()], [10, 310]), (vec![plain; 2], [10, 310]), (vec![reply], [324, 325])];
    for (messages, codes) in cases {
        let forms = [(SendForm::V1, ["topic", "bname"]), (SendForm::V2, ["b", "n"])];
        for ((form, names), code) in forms.into_iter().zip(codes) {
            let request = SendRequest { form, ..send(&messages).unwrap() };
            let frame = Frame::request(&request);
            assert_eq!((frame.code, request.batch), (code, messages.len() > 1));
            assert_eq!(
                names.map(|name| frame.fields.get(name)),
                [Some("orders"), Some("broker-a")]
            );
            assert_eq!(frame.parse(), Ok(request));
        }
    }
    let half = prepare(message().system_property(TRAN_MSG, "true"));
    assert_eq!(send(&[half]).unwrap().sys_flag, sys_flag::PREPARED);
}

#[test]
fn members_carry_their_own_ids_and_the_envelope_at_most_a_sharding_key() {
    let own = || message().key("k").tag("t").order_key("o").flag(7);
    let messages = [prepare(own()), prepare(own().id("mine"))];
    let request = send(&messages).unwrap();
    assert_eq!((request.properties, request.flag), (None, 0));
    let members = batch::decode(&request.body).unwrap();
    let expected = [messages[0].id().as_str(), "mine"].map(|id| {
        (7, format!("KEYS\x01k\x02TAGS\x01t\x02UNIQ_KEY\x01{id}\x02RKTMQ_ORDER_KEY\x01o\x02"))
    });
    assert!(members.into_iter().map(|member| (member.flag, member.properties)).eq(expected));

    let envelope = send_fifo(&[prepare(own()), prepare(own())]).unwrap().properties.unwrap();
    assert!(Properties::new(&envelope).iter().eq([(SHARDING_KEY, "o")]));
}

#[test]
fn a_batch_is_compressed_only_if_every_member_is() {
    let mut compressed = prepare(message());
    compressed.set_compressed(Compression::Zlib, "x".into());
    for (other, body, sys_flag) in
        [(compressed.clone(), "x", 0x301), (prepare(message()), "paid", 0)]
    {
        let request = send(&[compressed.clone(), other]).unwrap();
        assert_eq!(request.sys_flag, sys_flag);
        assert!(batch::decode(&request.body).unwrap().iter().all(|member| member.body == body));
    }
}

#[test]
fn a_batch_refuses_what_a_broker_would_misread() {
    for (odd, cause) in [
        (prepare(Message::new("other", "paid")), "different topics"),
        (prepare(message().delay_level(DelayLevel(1))), "delay"),
        (prepare(message().deliver_after(Duration::from_secs(1))), "delay"),
        (prepare(message().deliver_at(UNIX_EPOCH)), "delay"),
        (prepare(message().system_property(TRAN_MSG, "true")), "transaction"),
        (prepare(message().property("INNER_MULTI_DISPATCH", "q")), "system properties"),
        (prepare(message().property("p", "x".repeat(16 << 10))), "16 KiB"),
        (prepare(Message::new("orders", vec![0; 4 << 20])), "4 MiB"),
    ] {
        assert!(!send(std::slice::from_ref(&odd)).unwrap().batch);
        assert_refused(send(&[odd.clone(), prepare(message())]), cause);
        assert_refused(send(&[prepare(message()), odd]), cause);
    }
    assert_refused(send(&vec![prepare(Message::new("%RETRY%g", "paid")); 2]), "retry topics");
    assert_refused(send(&[]), "empty");
}

#[test]
fn no_batch_carries_the_property_lengths_that_damage_a_log() {
    let (rng, mut accepted) = (&mut fastrand::Rng::with_seed(1), 0);
    for _ in 0..600 {
        let near = rng.choice([16 << 10, 16 << 10, 31 << 10, 32_767, 65_535]).unwrap();
        let key = "k".repeat(rng.choice([1, 1024]).unwrap());
        let value = "x".repeat(near - key.len() - rng.usize(..300));
        let message = message().property("p", value).order_key(key);
        let member = Prepared::new(message, "i".repeat(rng.usize(1..=128)).as_str().into());
        let Ok(request) = send_fifo(&[member.clone(), member.clone()]) else { continue };
        accepted += 1;
        assert!(request.body.len() <= 2 * member.size());
        assert!(request.properties.unwrap().len() < 1100);
        for member in batch::decode(&request.body).unwrap() {
            assert!(member.properties.len() <= batch::MAX_PROPERTY_BYTES);
        }
    }
    assert!(accepted > 50, "{accepted}");
}

#[test]
fn debug_output_shows_no_body_and_no_secret() {
    let mut fields = Fields::default();
    fields.set("SecurityToken", "private");
    fields.set("Signature", "private");
    let shown = format!("{fields:?} {:?}", prepare(Message::new("orders", "private")));
    assert!(shown.contains("orders") && !shown.contains("private"), "{shown}");
}
