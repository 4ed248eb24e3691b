//! After a failure, nothing more of its order key is stored until the caller goes on.

use std::collections::VecDeque;

use futures_util::FutureExt;
use rktmq_producer::{Delivery, ErrorKind, Message, Outcome, ResponseCode};
use rktmq_testkit::{Fault, Version};
use tokio::sync::mpsc;
use tokio::task::unconstrained;
use tokio::time::{Instant, sleep, timeout};

use crate::rig::*;

const HELD_BACK: (ErrorKind, Outcome) = (ErrorKind::EarlierFailed, Outcome::NotStored);

fn keyed(body: &str) -> Message {
    order(body).order_key("k")
}

/// A producer whose key "k" has had a pipelined failure, which the caller has read.
async fn paused() -> Rig {
    let rig = Rig::start(masters(1).topic("other", 4)).await;
    refuse_poison(&rig.cluster.broker(0));
    rig.results([keyed("poison")]).await.remove(0).unwrap_err();
    rig
}

#[track_caller]
fn assert_paused(rig: &Rig, message: Message) {
    let refused = rig.producer.enqueue(message.clone()).now_or_never().expect("it waits");
    let error = refused.expect_err("the key is not paused");
    assert_eq!(verdict(&error), HELD_BACK);
    assert_eq!(error.into_message(), Some(message));
}

#[tokio::test(start_paused = true)]
async fn the_room_that_a_failure_frees_admits_nothing_of_its_key() {
    for (bytes, max_messages) in [(100_000, 65_536), (1 << 20, 65_536), (100, 50), (100, 1)] {
        let rig = Rig::with(masters(1), |p| p.compression(None).max_messages(max_messages)).await;
        let recovery = Instant::now() + ms(10_500);
        rig.cluster.broker(0).script_sends(move |_| (Instant::now() < recovery).then(Fault::busy));

        // The most careful caller that still pipelines: it looks at every result that it can.
        let mut deliveries: VecDeque<Delivery> = VecDeque::new();
        let mut admitted = 0;
        'stream: for message in numbered(1000, bytes) {
            while let Some(result) = deliveries.front_mut().and_then(FutureExt::now_or_never) {
                if result.is_err() {
                    break 'stream;
                }
                deliveries.pop_front();
            }
            match rig.producer.enqueue(message.order_key("k")).await {
                Ok(delivery) => deliveries.push_back(delivery),
                Err(error) => {
                    assert_eq!(verdict(&error), HELD_BACK);
                    break;
                }
            }
            admitted += 1;
        }
        // The caller filled the producer, and waited for room until the first message failed.
        assert!((1..1000).contains(&admitted), "{admitted} were admitted");
        assert!(!rig.sends().is_empty() && recovery < Instant::now() + secs(1));
        sleep(secs(30)).await;
        assert_eq!(rig.flags(), [0; 0], "{bytes} bytes, room for {max_messages}");
    }
}

#[tokio::test(start_paused = true)]
async fn a_stream_has_no_gap_when_another_task_reads_its_results() {
    for (brokers, batching, max_messages) in [(1, true, 65_536), (3, true, 200), (2, false, 20)] {
        let limits = |p: rktmq_producer::ProducerBuilder| p.max_messages(max_messages);
        let rig = Rig::with(masters(brokers), |p| limits(p).batching(batching)).await;
        rig.cluster.brokers().iter().for_each(|broker| refuse_poison(broker));
        let (deliveries, mut results) = mpsc::unbounded_channel::<Delivery>();
        let reader = tokio::spawn(async move {
            let mut stored = 0;
            while let Some(delivery) = results.recv().await {
                stored += usize::from(delivery.await.is_ok());
            }
            stored
        });
        for number in 0..3000 {
            let body = if number == 700 { "poison" } else { "fine" };
            match rig.producer.enqueue(keyed(body).flag(number)).await {
                Ok(delivery) => deliveries.send(delivery).unwrap(),
                Err(error) => assert_eq!(verdict(&error), HELD_BACK),
            }
            if number % 100 == 0 {
                settle().await;
            }
        }
        drop(deliveries);
        assert_eq!(reader.await.unwrap(), 700);
        assert!(rig.flags().into_iter().eq(0..700));
    }
}

#[tokio::test(start_paused = true)]
async fn a_pause_holds_one_key_of_one_topic_until_it_is_resumed() {
    let rig = paused().await;
    rig.send(order("no key")).await;
    // "o" shares the queue of "k".
    rig.send(order("other key").order_key("o")).await;
    rig.send(Message::new("other", "x").order_key("k")).await;
    rig.producer.resume("other", "k");
    rig.producer.resume(TOPIC, "o");
    assert_paused(&rig, keyed("early"));

    rig.producer.resume(TOPIC, "k");
    rig.send_all([keyed("again"), keyed("next")]).await;
    assert_eq!(rig.bodies(), ["no key", "other key", "again", "next"]);
}

#[tokio::test(start_paused = true)]
async fn no_way_to_send_passes_a_pause_or_ends_it() {
    let rig = paused().await;
    for _ in 0..2 {
        assert_eq!(verdict(&rig.fail(keyed("x")).await), HELD_BACK);
        let batch = rig.producer.send_batch([keyed("x"), keyed("y")]).await.unwrap_err();
        assert_eq!((verdict(&batch), batch.messages().len()), (HELD_BACK, 2));
        assert_eq!(verdict(&rig.producer.send_oneway(keyed("x")).await.unwrap_err()), HELD_BACK);
        assert_paused(&rig, keyed("x").deliver_after(secs(1)));
        assert_paused(&rig, keyed(&"x".repeat(100_000)));
    }
    rig.producer.flush().await.expect("the caller has heard every failure");
    assert_paused(&rig, keyed("x"));
    assert!(rig.bodies().is_empty());
    assert_eq!(rig.producer.buffered_bytes(), 0);
}

#[tokio::test(start_paused = true)]
async fn a_pause_outlasts_idle_hours_and_a_changed_queue_list() {
    let rig = paused().await;
    rig.cluster.create_topic(TOPIC, 7);
    sleep(secs(2 * 3600)).await;
    rig.send(order("no key")).await;
    assert_paused(&rig, keyed("x"));
}

#[tokio::test(start_paused = true)]
async fn resume_all_ends_every_pause_and_a_new_failure_starts_another() {
    let cluster = masters(1).topic(&format!("shop%{TOPIC}"), 4);
    let rig = Rig::with_client(cluster, |client| client.namespace("shop"), |p| p).await;
    refuse_poison(&rig.cluster.broker(0));
    let all = |body: &'static str| [order(body).order_key(7), keyed(body)];
    for _ in 0..2 {
        assert!(rig.results(all("poison")).await.iter().all(Result::is_err));
        all("x").into_iter().for_each(|message| assert_paused(&rig, message));
        rig.producer.resume_all();
        rig.send_all(all("x")).await;
    }
    rig.results(all("poison")).await;
    rig.producer.resume(TOPIC, 7);
    rig.send(order("x").order_key(7)).await;
    assert_paused(&rig, keyed("x"));
}

#[tokio::test(start_paused = true)]
async fn a_failure_of_any_cause_pauses_its_key() {
    for cause in ["timeout", "denied", "no topic", "read-only", "no timers", "selector", "broken"] {
        let cluster = masters(1).version(Version::V4_9_8);
        let select = |message: &Message, _: &[_]| (message.user_flag() == 1).then_some(99);
        let rig = Rig::with(cluster, |producer| producer.selector(select)).await;
        let (broker, mut topic, mut first) = (rig.cluster.broker(0), TOPIC, keyed("first"));
        match cause {
            "timeout" => broker.fail_sends([Fault::hang()]),
            "denied" => broker.fail_sends([Fault::error(ResponseCode::NO_PERMISSION, "")]),
            "broken" => broker.fail_sends([Fault::body("?")]),
            "no timers" => first = first.deliver_after(secs(5)),
            "selector" => first = first.flag(1),
            "read-only" => {
                broker.set_read_only(TOPIC, true);
                sleep(secs(31)).await;
            }
            _ => (topic, first) = ("later", Message::new("later", "first").order_key("k")),
        }
        // The failure is never read, and the cause goes away.
        drop(rig.enqueue([first]).await);
        sleep(secs(11)).await;
        rig.cluster.create_topic(topic, 4);
        sleep(secs(31)).await;
        let error = rig.producer.send(Message::new(topic, "second").order_key("k")).await;
        assert_eq!(error.as_ref().map_err(verdict).err(), Some(HELD_BACK), "{cause}");
    }
}

#[tokio::test(start_paused = true)]
async fn an_awaited_send_can_be_retried_without_a_resume() {
    let rig = Rig::start(masters(1)).await;
    refuse_poison(&rig.cluster.broker(0));
    rig.fail(keyed("poison")).await;
    rig.send(keyed("1")).await;
    rig.producer.send_batch([keyed("x"), keyed("poison")]).await.unwrap_err();
    rig.producer.send_batch([keyed("2"), keyed("3")]).await.unwrap();
    rig.producer.send_oneway(keyed("poison")).await.unwrap_err();
    rig.send_all([keyed("4")]).await;
    assert_eq!(rig.bodies(), ["1", "2", "3", "4"]);
}

#[tokio::test(start_paused = true)]
async fn the_failure_of_a_cancelled_send_is_told_to_the_next_call_of_its_key() {
    let rig = Rig::start(masters(1)).await;
    let late_refusal = Fault::error(ResponseCode::MESSAGE_ILLEGAL, "").after(secs(2));
    rig.cluster.broker(0).fail_sends([late_refusal]);
    assert!(timeout(secs(1), rig.producer.send(keyed("first"))).await.is_err());
    sleep(secs(5)).await;
    assert_eq!(verdict(&rig.fail(keyed("second")).await), HELD_BACK);
    rig.send(keyed("first")).await;
    assert_eq!(rig.bodies(), ["first"]);
}

#[tokio::test(start_paused = true)]
async fn calls_that_waited_for_room_fail_although_the_caller_goes_on_at_once() {
    for is_awaited in [true, false] {
        let rig = Rig::with(masters(1), |producer| producer.max_messages(1)).await;
        let late_refusal = Fault::error(ResponseCode::MESSAGE_ILLEGAL, "").after(secs(1));
        rig.cluster.broker(0).fail_sends([late_refusal]);
        let first = async {
            if is_awaited {
                rig.fail(keyed("first")).await;
            } else {
                rig.results([keyed("first")]).await;
                rig.producer.resume(TOPIC, "k");
            }
        };
        let waiter = async |message| {
            settle().await;
            rig.producer.send(message).await.map(drop).map_err(|error| verdict(&error))
        };
        let ((), second, other, third) = tokio::join!(
            biased;
            first,
            waiter(keyed("second")),
            waiter(order("other").order_key("o")),
            waiter(keyed("third")),
        );
        assert_eq!([second, other, third], [Err(HELD_BACK), Ok(()), Err(HELD_BACK)]);
        rig.send(keyed("first")).await;
        assert_eq!(rig.bodies(), ["other", "first"]);
    }
}

#[tokio::test(start_paused = true)]
async fn a_resume_lets_through_nothing_that_was_admitted_before_the_failure() {
    let rig = Rig::start(masters(1)).await;
    refuse_poison(&rig.cluster.broker(0));
    let followers = orders(5000).map(|message| message.order_key("k"));
    let mut deliveries = unconstrained(rig.enqueue([keyed("poison")].into_iter().chain(followers)))
        .await
        .into_iter();
    deliveries.next().unwrap().await.unwrap_err();
    rig.producer.resume(TOPIC, "k");
    rig.send_all([keyed("again")]).await;
    for delivery in deliveries {
        assert_eq!(verdict(&delivery.await.unwrap_err()), HELD_BACK);
    }
    rig.send_all([keyed("next")]).await;
    assert_eq!(rig.bodies(), ["again", "next"]);
}

#[tokio::test(start_paused = true)]
async fn input_that_is_refused_before_admission_pauses_nothing() {
    let rig = Rig::start(masters(1)).await;
    assert_eq!(rig.producer.enqueue(keyed("")).await.unwrap_err().kind(), ErrorKind::Invalid);
    rig.send_all([keyed("x")]).await;
}

#[tokio::test(start_paused = true)]
async fn a_key_that_the_caller_pauses_sends_only_what_was_admitted_before() {
    let rig = Rig::with(masters(1), |producer| producer.max_messages(4)).await;
    rig.cluster.broker(0).script_sends(|_| Some(Fault::delay(secs(1))));
    let admitted = rig.enqueue([keyed("0"), keyed("1"), keyed("2")]).await;
    let pause = async { rig.producer.pause(TOPIC, "k") };
    let (waiter, ()) = tokio::join!(biased; rig.fail(keyed("waits for room")), pause);
    assert_eq!(verdict(&waiter), HELD_BACK);
    assert_paused(&rig, keyed("later"));
    for delivery in admitted {
        delivery.await.unwrap();
    }
    rig.producer.resume(TOPIC, "k");
    rig.send(keyed("3")).await;
    assert_eq!(rig.bodies(), counted(4));
}
