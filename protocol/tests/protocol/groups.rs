//! The bodies that consumer groups use, in the forms that Java reads and writes.

use rktmq_protocol::consumer::{CheckFilter, LockQueues, Progress, SendBack, TopicQueue};
use rktmq_protocol::heartbeat::{ConsumeType, Subscription};
use rktmq_protocol::operator::{MemberOffsets, NewOffsets, RunningInfo};
use rktmq_protocol::{Frame, Payload, Queue, Request, RequestCode};

fn queue(topic: &str, id: u32) -> TopicQueue {
    TopicQueue::new(topic, &Queue::new("b", id))
}

fn frame(body: &str) -> Frame {
    Frame { body: body.to_owned().into(), ..Frame::new(RequestCode(0)) }
}

fn body(payload: &impl Payload) -> String {
    let mut frame = frame("");
    payload.write(&mut frame);
    String::from_utf8(frame.body.to_vec()).unwrap()
}

#[test]
fn a_reset_is_read_as_a_map_and_as_a_list() {
    let map = r#"{"offsetTable":{{"brokerName":"b","queueId":1,"topic":"t"}:7,
        {"brokerName":"b","queueId":0,"topic":"t"} :-1}}"#;
    let list = r#"{"offsetTable":[{"brokerName":"b","offset":7,"queueId":1,"topic":"t"},
        {"brokerName":"b","offset":-1,"queueId":0,"topic":"t"}]}"#;
    let expected = NewOffsets { offsets: [(queue("t", 0), -1), (queue("t", 1), 7)].into() };
    assert_eq!(frame(map).parse(), Ok(expected.clone()));
    assert_eq!(frame(list).parse(), Ok(expected));
    assert!(frame(r#"{"offsetTable":{{"queueId":"x"}:7}}"#).parse::<NewOffsets>().is_err());
}

#[test]
fn objects_may_be_both_keys_and_values() {
    let text = r#"{"consumeTps":0.5,"offsetTable":{{"brokerName":"b","queueId":0,"topic":"t"}:
        {"brokerOffset":9,"consumerOffset":4,"lastTimestamp":1}}}"#;
    let progress: Progress = frame(text).parse().unwrap();
    assert_eq!(progress.queues[&queue("t", 0)].consumer_offset, 4);
}

#[test]
fn queues_are_written_as_objects_and_their_text_stays_text() {
    let plain = MemberOffsets { offsets: [(queue("t", 3), 7)].into() };
    let expected = r#"{"messageQueueTable":{{"topic":"t","brokerName":"b","queueId":3}:7}}"#;
    assert_eq!(body(&plain), expected);

    let odd = MemberOffsets { offsets: [(queue("{\"a\\\":1}: 单", 0), 1)].into() };
    assert_eq!(frame(&body(&odd)).parse(), Ok(odd));
}

#[test]
fn running_info_has_what_mqadmin_parses() {
    let text = body(&RunningInfo::new(ConsumeType::Push, true, 12));
    for part in [
        r#""PROP_CONSUME_TYPE":"CONSUME_PASSIVELY""#,
        r#""PROP_CONSUMEORDERLY":"true""#,
        r#""PROP_CONSUMER_START_TIMESTAMP":"12""#,
    ] {
        assert!(text.contains(part), "{part} is not in {text}");
    }
}

#[test]
fn names_in_fields_and_in_bodies_are_renamed() {
    let prefix = |name: &mut String| name.insert_str(0, "ns%");
    let (consumer_group, topic) = ("g".to_owned(), Some("t".to_owned()));

    let mut back = SendBack { consumer_group: consumer_group.clone(), topic, ..Default::default() };
    back.rename(&prefix);
    assert_eq!((&*back.consumer_group, back.topic.as_deref()), ("ns%g", Some("ns%t")));

    let queues = vec![queue("t", 0)];
    let mut lock = LockQueues { consumer_group: "g".into(), client_id: "c".into(), queues };
    lock.rename(&prefix);
    assert_eq!((&*lock.consumer_group, &*lock.client_id), ("ns%g", "c"));
    assert_eq!(lock.queues, [queue("ns%t", 0)]);

    let subscription = Subscription::sql("t", "a > 1", 1);
    let mut check = CheckFilter { consumer_group, subscription, ..Default::default() };
    check.rename(&prefix);
    assert_eq!((&*check.consumer_group, &*check.subscription.topic), ("ns%g", "ns%t"));
}
