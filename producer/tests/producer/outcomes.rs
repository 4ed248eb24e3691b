//! What a result says: stored and how safely, not stored, or maybe stored.

use rktmq_producer::protocol::name;
use rktmq_producer::{Durability, ErrorKind, Message, Outcome, ResponseCode as Code, SendForm};
use rktmq_producer::{Encoding, Queue};
use rktmq_testkit::{Fault, RequestCode, Version};

use crate::rig::*;

fn weak(code: Code) -> Fault {
    Fault::error(code, "").after_storing()
}

#[tokio::test(start_paused = true)]
async fn a_receipt_names_the_stored_copy_in_every_dialect() {
    for version in [Version::V4_9_8, Version::V5_3_3] {
        for (encoding, form, code) in [
            (Encoding::Binary, SendForm::V2, RequestCode::SEND_MESSAGE_V2),
            (Encoding::Json, SendForm::V1, RequestCode::SEND_MESSAGE),
        ] {
            let cluster = masters(1).version(version);
            let rig =
                Rig::with_client(cluster, |c| c.encoding(encoding), |p| p.send_form(form)).await;
            let mut receipts = vec![rig.send(order("alone")).await];
            receipts.extend(rig.send_all(orders(20)).await);
            let first = &rig.cluster.broker(0).sends()[0];
            assert_eq!((first.encoding, first.request_code()), (encoding, code));
            assert_eq!(rig.bodies().len(), 21);
            for (receipt, stored) in receipts.iter().zip(rig.cluster.messages(TOPIC)) {
                assert_eq!(receipt.id().as_str(), stored.id());
                assert_eq!(receipt.offset_id(), Some(stored.offset_id()));
                assert_eq!(receipt.queue(), &Queue::new("broker-a", stored.queue_id as u32));
                assert_eq!(receipt.queue_offset(), stored.queue_offset);
                assert_eq!(receipt.durability(), Durability::Ok);
            }
        }
    }
}

#[tokio::test(start_paused = true)]
async fn not_stored_is_said_only_when_the_answer_proves_it() {
    use Outcome::*;
    for (code, remark, outcome, is_retried) in [
        (Code::SYSTEM_ERROR, "in-sync replicas not enough", MaybeStored, true),
        (Code::SYSTEM_ERROR, "UNKNOWN_ERROR", MaybeStored, true),
        (Code::SYSTEM_ERROR, "", MaybeStored, true),
        (Code(7777), "", MaybeStored, true),
        (Code::SYSTEM_ERROR, "request queueId[9] is illegal, TopicConfig [..]", NotStored, true),
        (
            Code::SYSTEM_ERROR,
            "create mapped file failed, server is busy or broken.",
            NotStored,
            true,
        ),
        (Code::SYSTEM_BUSY, "", NotStored, true),
        (Code::SERVICE_NOT_AVAILABLE, "", NotStored, true),
        (Code::TOPIC_NOT_EXIST, "", NotStored, true),
        (Code::GO_AWAY, "", NotStored, true),
        (Code::NO_PERMISSION, "the broker[..] sending message is forbidden", NotStored, true),
        (Code::NO_PERMISSION, "check signature failed.", NotStored, false),
        (Code::MESSAGE_ILLEGAL, "the message is illegal", NotStored, false),
        (Code::MESSAGE_ILLEGAL, "the expected type is UNSPECIFIED", NotStored, true),
        (Code::LMQ_QUOTA_EXCEEDED, "", NotStored, false),
    ] {
        let rig = Rig::start(masters(1)).await;
        rig.cluster.broker(0).script_sends(move |_| Some(Fault::error(code, remark)));
        let error = rig.fail(order("x")).await;
        let got = (error.cause().code(), error.outcome(), rig.sends().len() > 1);
        assert_eq!(got, (Some(code), outcome, is_retried), "{error}");
        assert!(error.to_string().contains(remark));
    }
}

#[tokio::test(start_paused = true)]
async fn a_failure_tells_its_outcome_and_id_and_hands_the_message_back() {
    for (first, words) in
        [(Fault::busy(), "was not stored"), (Fault::disconnect(), "may have been stored")]
    {
        let rig = Rig::start(masters(1)).await;
        // Once an attempt may have stored it, no later refusal takes that back.
        rig.cluster.broker(0).fail_sends([first, Fault::error(Code::MESSAGE_ILLEGAL, "no")]);
        let body = "x".repeat(5000);
        let error = rig.fail(order(&body).tag("paid")).await;
        assert_eq!(error.kind(), ErrorKind::Illegal);
        assert!(error.to_string().contains(&format!("{} {words}", error.id())), "{error}");
        let message = error.into_message().unwrap();
        assert_eq!(message.body(), &body, "it is not handed back compressed");
        assert!(message.properties().iter().eq([("TAGS", "paid")]));
    }
}

#[tokio::test(start_paused = true)]
async fn a_retry_keeps_the_id_and_can_be_turned_off_after_an_unknown_outcome() {
    for (retry, copies) in [(true, 2), (false, 1)] {
        let rig = Rig::with(masters(1), |producer| producer.retry_unknown(retry)).await;
        rig.cluster.broker(0).fail_sends([Fault::busy(), Fault::disconnect().after_storing()]);
        let delivery = rig.producer.enqueue(order("x")).await.unwrap();
        let id = delivery.id().to_string();
        let outcome = delivery.await.err().map(|error| error.outcome());
        assert_eq!(outcome, (!retry).then_some(Outcome::MaybeStored));
        let stored = rig.cluster.messages(TOPIC);
        assert_eq!(stored.iter().map(|copy| copy.id()).collect::<Vec<_>>(), vec![&id; copies]);
    }
}

#[tokio::test(start_paused = true)]
async fn weaker_durability_is_a_receipt_and_is_resent_only_on_request() {
    for (code, durability) in [
        (Code::FLUSH_DISK_TIMEOUT, Durability::FlushDiskTimeout),
        (Code::SLAVE_NOT_AVAILABLE, Durability::SlaveNotAvailable),
        (Code::FLUSH_SLAVE_TIMEOUT, Durability::FlushSlaveTimeout),
    ] {
        let refusal = Fault::error(Code::MESSAGE_ILLEGAL, "");
        for (resend, faults, expected) in [
            (false, vec![weak(code)], (durability, 1)),
            (true, vec![weak(code)], (Durability::Ok, 2)),
            (true, vec![weak(code); 9], (durability, 3)),
            (true, vec![weak(code), refusal], (durability, 1)),
        ] {
            let rig = Rig::with(masters(1), |producer| producer.resend_weak(resend)).await;
            rig.cluster.broker(0).fail_sends(faults);
            assert_eq!((rig.send(order("x")).await.durability(), rig.bodies().len()), expected);
        }
    }
}

#[tokio::test(start_paused = true)]
async fn a_sync_broker_gets_its_five_seconds_unless_another_can_take_the_message() {
    for (brokers, attempt_timeout, expected) in [
        (1, secs(3), (Durability::FlushDiskTimeout, secs(5), 1)),
        (2, secs(3), (Durability::FlushDiskTimeout, secs(8), 2)),
        (2, secs(6), (Durability::FlushDiskTimeout, secs(5), 1)),
    ] {
        let rig = Rig::with(masters(brokers), |p| {
            p.attempt_timeout(attempt_timeout).timeout(attempt_timeout * 10 / 3)
        })
        .await;
        for broker in rig.cluster.brokers() {
            broker.fail_sends([weak(Code::FLUSH_DISK_TIMEOUT).after(secs(5))]);
        }
        let (receipt, wait) = timed(rig.send(order("x"))).await;
        assert_eq!((receipt.durability(), wait, rig.bodies().len()), expected);
    }
}

#[tokio::test(start_paused = true)]
async fn a_one_way_message_is_done_once_written_and_never_sent_again() {
    let rig = Rig::start(masters(1)).await;
    let broker = rig.cluster.broker(0);
    broker.fail_sends([Fault::disconnect(), Fault::hang().after_storing()]);
    for body in ["lost", "kept"] {
        let (id, wait) = timed(rig.producer.send_oneway(order(body))).await;
        assert!(id.is_ok() && wait.is_zero());
        tokio::time::sleep(secs(20)).await;
    }
    assert_eq!(broker.sends().iter().map(|send| send.is_oneway()).collect::<Vec<_>>(), [true; 2]);
    assert_eq!(rig.bodies(), ["kept"]);
}

#[tokio::test(start_paused = true)]
async fn bad_input_is_refused_by_name_before_it_reaches_the_wire() {
    let rig = Rig::start(masters(1)).await;
    let cases = [
        (Message::new("no spaces", "x"), "topic"),
        (Message::new("SCHEDULE_TOPIC_XXXX", "x"), "topic"),
        (order(""), "body"),
        (order("x".repeat(Message::MAX_BODY_BYTES + 1)), "body"),
        (order("x").key("two words"), "key"),
        (order("x").property("DELAY", "3"), "DELAY"),
        (order("x").queue(Queue::new("broker-a", 4)), "queue"),
    ];
    for (message, field) in cases {
        let (error, wait) = timed(rig.fail(message)).await;
        assert_eq!(
            (error.kind(), error.outcome(), wait),
            (ErrorKind::Invalid, Outcome::NotStored, ms(0))
        );
        assert!(error.to_string().contains(field), "{error}");
    }
    assert!(rig.sends().is_empty());
    assert_eq!(rig.producer.buffered_bytes(), 0);
}

#[tokio::test(start_paused = true)]
async fn a_missing_topic_fails_at_once_and_a_silent_name_server_creates_none() {
    let rig = Rig::start(masters(1)).await;
    let (error, wait) = timed(rig.fail(Message::new("missing", "x"))).await;
    assert_eq!(
        (error.kind(), error.outcome(), wait),
        (ErrorKind::TopicNotFound, Outcome::NotStored, ms(0))
    );

    let rig = Rig::start(masters(1).auto_create(true)).await;
    let name_server = &rig.cluster.name_servers()[0];
    name_server.script(|request| {
        (request.fields.get("topic") != Some(name::AUTO_CREATE_TOPIC)).then(Fault::hang)
    });
    assert_eq!(rig.fail(Message::new("new", "x")).await.kind(), ErrorKind::NameServerUnreachable);
    assert!(rig.sends().is_empty());
    name_server.clear_faults();
    rig.send(Message::new("new", "x")).await;
}

/// The error's own text, and then that of each source, as `anyhow` lists them.
fn chain(error: &(dyn std::error::Error + 'static)) -> Vec<String> {
    std::iter::successors(Some(error), |error| error.source()).map(ToString::to_string).collect()
}

#[tokio::test(start_paused = true)]
async fn an_errors_text_is_whole_and_its_chain_has_only_the_root_cause() {
    let rig = Rig::start(masters(1)).await;
    rig.cluster.broker(0).fail_sends([Fault::error(Code::MESSAGE_ILLEGAL, "too long")]);
    let refused = chain(&rig.fail(order("refused")).await);
    assert!(refused[0].contains("too long"), "{refused:?}");
    assert_eq!(refused.len(), 1, "{refused:?}");

    rig.cluster.broker(0).stop();
    settle().await;
    let error = rig.fail(order("unsent")).await;
    let root = std::error::Error::source(&error).and_then(|it| it.downcast_ref::<std::io::Error>());
    let root = root.unwrap_or_else(|| panic!("{:?}", chain(&error)));
    assert_eq!(root.kind(), std::io::ErrorKind::ConnectionRefused);
    assert!(error.to_string().contains(&root.to_string()), "{error}");
    assert_eq!(chain(&error), [error.to_string(), root.to_string()]);

    drop(rig.enqueue([order("unread")]).await);
    let report = rig.producer.flush().await.unwrap_err();
    assert_eq!(chain(&report), [report.to_string(), root.to_string()]);
}
