//! What a handler can decide, and what becomes of a message that fails.

use std::cell::Cell;
use std::future::pending;

use anyhow::Context;
use rktmq_consumer::{Envelope, Event, Filter, Order, Subscription};
use rktmq_testkit::{Fault, Message, RequestCode, ResponseCode};
use tokio::time::{Instant, sleep, timeout};

use crate::rig::*;

/// The body and the reason of each dead letter, sorted.
fn reasons(rig: &Rig) -> Vec<(String, String)> {
    let letters = rig.group.dead_letters().into_iter();
    let pair = |it: rktmq_testkit::StoredMessage| {
        (it.text().unwrap().into(), it.dead_reason().unwrap_or("none").into())
    };
    let mut reasons: Vec<_> = letters.map(pair).collect();
    reasons.sort();
    reasons
}

#[tokio::test(start_paused = true)]
async fn a_dead_letter_carries_the_error_the_panic_the_timeout_or_the_given_reason() {
    for version in VERSIONS {
        let rig = Rig::start(masters(1, 1).version(version)).await;
        let member = rig.member_with("a", |it| it.max_attempts(1).ack_timeout(secs(5))).await;
        for body in ["chain", "chosen", "hangs", "long", "malformed", "panics", "plain", "\"fine\""]
        {
            rig.queues[0].put(Message::new(TOPIC, body).order_key("order-7"));
        }
        async fn handle(message: Envelope) -> anyhow::Result<()> {
            match message.text()? {
                "chain" => Err(std::io::Error::other("disk full")).context("cannot ship")?,
                "chosen" => message.dead_letter_because("no such\u{1}shop\n"),
                "hangs" => pending().await,
                "long" => anyhow::bail!("{}", "杭".repeat(20_000)),
                "panics" => panic!("out of {}", "stock"),
                "plain" => message.dead_letter(),
                _ => drop(message.json::<String>().inspect_err(|_| message.dead_letter())?),
            }
            Ok(())
        }
        timeout(secs(30), member.run_with(8, handle)).await.unwrap_err();

        let expected = [
            ("chain", "cannot ship: disk full"),
            ("chosen", "no such shop "),
            ("hangs", "it was not settled within the ack_timeout"),
            ("long", &"杭".repeat(133)),
            ("malformed", "the body is not the expected JSON: expected value at line 1 column 1"),
            ("panics", "the handler panicked: out of stock"),
            ("plain", "the application gave no reason"),
        ];
        let reasons = reasons(&rig);
        assert_eq!(reasons.len(), expected.len(), "{reasons:?}");
        for ((body, reason), expected) in reasons.iter().zip(expected) {
            assert!(body == expected.0 && reason.ends_with(expected.1), "{body}: {reason}");
        }
        assert_eq!(rig.offset(), Some(8));
        member.assert_reported("and the key \"order-7\": cannot ship: disk full");
    }
}

#[tokio::test(start_paused = true)]
async fn a_broker_that_refuses_the_reason_still_gets_the_dead_letter() {
    let rig = Rig::single().await;
    rig.put(0..1);
    let member = rig.member("a").await;
    rig.cluster.broker(0).script_sends(|_| Some(Fault::error(ResponseCode::NO_PERMISSION, "no")));
    member.next().await.dead_letter_because("malformed");
    within(secs(5), || rig.offset() == Some(1)).await;
    assert_eq!(reasons(&rig), [("0".into(), "none".into())]);
    assert_eq!(rig.cluster.broker(0).requests_of(RequestCode::CONSUMER_SEND_MSG_BACK).len(), 1);
    member.assert_reported(": malformed");
}

#[tokio::test(start_paused = true)]
async fn a_decision_takes_effect_when_the_handler_returns_and_overrules_its_result() {
    let rig = Rig::single().await;
    rig.put(0..2);
    let member = rig.member_with("a", |it| it.order(Order::Queue)).await;
    let (began, calls) = (Instant::now(), Notes::default());
    let running = member.run(4, async |message| {
        calls.push((number(&message), message.attempt(), began.elapsed().as_secs()));
        if number(&message) == 0 && message.attempt() == 1 {
            message.dead_letter();
            message.retry_after(secs(40));
            sleep(secs(3)).await;
        }
        Ok(())
    });
    timeout(secs(60), running).await.unwrap_err();
    assert_eq!(calls.all(), [(0, 1, 0), (0, 2, 43), (1, 1, 43)]);
    assert!(rig.group.dead_letters().is_empty());
}

#[tokio::test(start_paused = true)]
async fn each_topic_has_its_own_filter_order_and_attempts() {
    for version in VERSIONS {
        let rig = Rig::start(masters(1, 1).topic("timeouts", 1).version(version)).await;
        let orders = Subscription::new(TOPIC).filter(Filter::tags(["paid"])).order(Order::Key);
        let timeouts = Subscription::new("timeouts").max_attempts(3);
        let member = rig.join("a", |it| it.subscription(orders).subscription(timeouts)).await;
        let member = member.unwrap();
        for (number, tag) in [(0, "paid"), (1, "other"), (2, "paid")] {
            rig.queues[0].put(numbered(number).tag(tag).order_key("one"));
        }
        for number in 10..50 {
            rig.cluster.put(Message::new("timeouts", number.to_string()));
        }
        let (orders, at_once, most) = (Notes::default(), Cell::new(0), Cell::new(0));
        let running = member.run(64, async |message| {
            if message.topic == TOPIC {
                orders.push(number(&message));
                return if message.attempt() < 20 { Err("not yet".into()) } else { Ok(()) };
            }
            at_once.set(at_once.get() + 1);
            most.set(most.get().max(at_once.get()));
            sleep(secs(1)).await;
            at_once.set(at_once.get() - 1);
            if number(&message) == 10 { Err("never".into()) } else { Ok(()) }
        });
        timeout(secs(3600), running).await.unwrap_err();

        assert_eq!(most.get(), 40);
        assert_eq!(orders.all(), [[0; 20], [2; 20]].concat());
        assert_eq!(reasons(&rig), [("10".into(), "never".into())]);
        assert_eq!(rig.group.dead_letters()[0].reconsume_times, 3);
        assert!(!member.saw(|event| matches!(event, Event::Error { .. })));
    }
}
