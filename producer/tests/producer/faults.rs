//! Brokers that are silent, slow, busy or gone: deadlines, retries and avoidance.

use rktmq_producer::protocol::{Frame, RequestCode, ResponseCode};
use rktmq_producer::{Address, Stream, Transport, async_trait};
use rktmq_producer::{
    ClientBuilder, Credentials, DelayLevel, ErrorKind, Message, Outcome, Producer,
};
use rktmq_testkit::Fault;
use tokio::time::sleep;

use crate::rig::*;

#[tokio::test(start_paused = true)]
async fn a_silent_broker_costs_one_attempt_then_is_avoided_then_is_taken_back() {
    for (deadline, cut) in [(secs(10), secs(3)), (secs(3), ms(1500))] {
        let rig = Rig::with(masters(2), |producer| producer.timeout(deadline)).await;
        rig.cluster.broker(0).script(|_| Some(Fault::hang()));
        let mut waits = Vec::new();
        for message in orders(50) {
            waits.push(timed(rig.send(message)).await.1);
            sleep(ms(100)).await;
        }
        waits.retain(|wait| !wait.is_zero());
        assert_eq!(waits, [cut]);

        rig.cluster.broker(0).clear_faults();
        rig.trickle(100).await;
        assert_eq!(stored_on(&rig.trickle(8).await, "broker-a"), 4);
    }
}

#[tokio::test(start_paused = true)]
async fn under_load_new_sends_flow_within_a_second_of_a_freeze() {
    let rig = Rig::start(masters(2)).await;
    rig.cluster.broker(0).freeze();
    let mut sends = Vec::new();
    for message in orders(2000) {
        sends.push(tokio::spawn(timed(rig.producer.enqueue(message).await.unwrap())));
        sleep(ms(5)).await;
    }
    for (index, send) in sends.into_iter().enumerate() {
        let (result, wait) = send.await.unwrap();
        result.unwrap();
        assert!(wait < if index < 200 { secs(4) } else { ms(50) }, "{index} took {wait:?}");
    }
}

#[tokio::test(start_paused = true)]
async fn a_slow_broker_is_avoided_unless_that_is_turned_off() {
    for (avoid, expected) in [(true, 1..=3), (false, 20..=20)] {
        let rig = Rig::with(masters(2), |producer| producer.avoid_bad_brokers(avoid)).await;
        rig.cluster.broker(0).script(|_| Some(Fault::delay(secs(1))));
        let on_slow = stored_on(&rig.trickle(40).await, "broker-a");
        assert!(expected.contains(&on_slow), "{on_slow} with avoidance {avoid}");
    }
}

#[tokio::test(start_paused = true)]
async fn no_attempt_starts_without_useful_time() {
    let rig = Rig::start(masters(2)).await;
    let attempts = Notes::new();
    for broker in rig.cluster.brokers() {
        let attempts = attempts.clone();
        // The first attempt is cut after 3 s, and the second leaves 1 ms.
        broker.script_sends(move |_| {
            attempts.push(());
            Some(match attempts.all().len() {
                1 => Fault::hang().after_storing(),
                _ => Fault::busy().after(ms(6999)),
            })
        });
    }
    let (error, wait) = timed(rig.fail(order("once"))).await;
    assert_eq!((attempts.all().len(), wait), (2, ms(9999)));
    assert_eq!(error.outcome(), Outcome::MaybeStored);
    assert_eq!(rig.cluster.messages(TOPIC)[0].id(), error.id().as_str());
}

#[tokio::test(start_paused = true)]
async fn one_deadline_covers_lookup_write_and_read() {
    for stage in ["lookup", "write", "read"] {
        let rig = Rig::with(masters(1), |producer| producer.compression(None)).await;
        let broker = rig.cluster.broker(0);
        let (mut message, mut outcome) = (order("x"), Outcome::NotStored);
        match stage {
            "lookup" => {
                rig.cluster.name_servers()[0].freeze();
                message = Message::new("unknown", "x");
            }
            "write" => {
                broker.freeze();
                (message, outcome) = (order("x".repeat(1 << 20)), Outcome::MaybeStored);
            }
            _ => {
                broker.fail_sends([Fault::hang()]);
                outcome = Outcome::MaybeStored;
            }
        }
        let (error, wait) = timed(rig.fail(message)).await;
        // What the pipe has accepted is given the time that a slow link would need for it.
        let upload = secs(if stage == "write" { 16 } else { 0 });
        assert!((ms(9800)..=secs(10) + upload).contains(&wait), "{stage}: {wait:?}");
        assert_eq!(error.outcome(), outcome, "{stage}: {error}");
    }
}

/// Dials to one address never end.
struct BlackHole<T>(T, Address);

#[async_trait]
impl<T: Transport> Transport for BlackHole<T> {
    async fn connect(&self, address: &Address) -> std::io::Result<Box<dyn Stream>> {
        if *address == self.1 {
            return std::future::pending().await;
        }
        self.0.connect(address).await
    }
}

#[tokio::test(start_paused = true)]
async fn the_deadline_covers_a_dial_that_never_ends() {
    let cluster = masters(1).start().await.unwrap();
    let network = BlackHole(cluster.transport(), cluster.broker(0).address());
    let client = client_of(&cluster).transport(network).connect_timeout(secs(60));
    let producer =
        Producer::builder(&client.connect().await.unwrap(), GROUP).build().await.unwrap();
    let (result, wait) = timed(producer.send(order("x"))).await;
    let error = result.unwrap_err();
    assert_eq!((error.kind(), error.outcome()), (ErrorKind::BrokerUnreachable, Outcome::NotStored));
    assert!((ms(9800)..=secs(10)).contains(&wait), "{wait:?}");
}

#[tokio::test(start_paused = true)]
async fn a_closed_connection_fails_all_its_waiters_at_once() {
    let rig = Rig::with(masters(1), |producer| producer.batching(false).retry_unknown(false)).await;
    let broker = rig.cluster.broker(0);
    // A new client holds back until it knows that this is no proxy.
    rig.send(order("first")).await;
    settle().await;
    broker.fail_sends(vec![Fault::hang(); 99].into_iter().chain([Fault::disconnect()]));
    let (results, wait) = timed(rig.results(orders(100))).await;
    assert_eq!((broker.sends().len(), wait), (101, ms(0)));
    for error in results.into_iter().map(Result::unwrap_err) {
        assert_eq!(
            (error.kind(), error.outcome()),
            (ErrorKind::ConnectionLost, Outcome::MaybeStored)
        );
    }
}

#[tokio::test(start_paused = true)]
async fn a_connection_that_the_broker_stopped_reading_is_replaced() {
    let rig = Rig::start(masters(1)).await;
    let broker = rig.cluster.broker(0);
    broker.fail_sends([Fault::stop_reading()]);
    let _ = rig.producer.send(order("stuck")).await;
    assert!(timed(rig.send(order("next"))).await.1 < ms(100));
    assert_eq!(broker.connections_accepted(), 1 + 2);
}

#[tokio::test(start_paused = true)]
async fn stopping_a_broker_under_load_fails_nothing_and_refreshes_the_route() {
    let rig = Rig::start(masters(2)).await;
    let broker = rig.cluster.broker(0);
    broker.script_sends(|_| Some(Fault::reorder(ms(20))));
    let mut deliveries = Vec::new();
    for (index, message) in orders(400).enumerate() {
        deliveries.extend(rig.enqueue([message]).await);
        if index == 100 {
            broker.stop();
        }
        sleep(ms(5)).await;
    }
    assert!(rig.client.route(TOPIC).await.unwrap().is_absent("broker-a"));
    for delivery in deliveries {
        delivery.await.unwrap();
    }
    assert_eq!(rig.bodies().len(), 400);

    broker.restart().unwrap();
    rig.trickle(90).await;
    assert_eq!(stored_on(&rig.trickle(8).await, "broker-a"), 4, "back in use within 10 s");
}

#[tokio::test(start_paused = true)]
async fn busy_moves_to_another_broker_at_once() {
    let rig = Rig::start(masters(2)).await;
    rig.cluster.broker(0).script_sends(|_| Some(Fault::busy()));
    for message in orders(8) {
        let (receipt, wait) = timed(rig.send(message)).await;
        assert_eq!((&*receipt.queue().broker, wait), ("broker-b", ms(0)));
    }
    assert_eq!(rig.cluster.broker(0).sends().len(), 1);
}

#[tokio::test(start_paused = true)]
async fn busy_backs_off_when_there_is_no_other_broker() {
    let rig = Rig::start(masters(1)).await;
    rig.cluster.broker(0).fail_sends(vec![Fault::busy(); 3]);
    let wait = timed(rig.send(order("patient"))).await.1;
    assert!((ms(50)..secs(1)).contains(&wait), "{wait:?}");

    rig.cluster.broker(0).script_sends(|_| Some(Fault::busy()));
    let error = rig.fail(order("refused")).await;
    assert_eq!((error.kind(), error.outcome()), (ErrorKind::Busy, Outcome::NotStored));
    assert!((10..40).contains(&rig.sends().len()), "{} attempts", rig.sends().len());
}

#[tokio::test(start_paused = true)]
async fn every_way_to_send_builds_its_request_anew_for_each_attempt() {
    for style in ["send", "pipelined", "batch", "level", "timer", "compressed", "one-way"] {
        let signing = |client: ClientBuilder| client.credentials(Credentials::new("key", "secret"));
        let rig = Rig::with_client(masters(2).account("key", "secret"), signing, |p| {
            p.avoid_bad_brokers(false)
        })
        .await;
        let (wide, narrow) = (rig.cluster.broker(0), rig.cluster.broker(1));
        wide.create_topic(TOPIC, 8);
        narrow.create_topic(TOPIC, 2);
        sleep(secs(31)).await;
        if style == "one-way" {
            wide.stop();
            wide.register();
            settle().await;
        } else {
            wide.script_sends(|_| Some(Fault::busy()));
        }
        for _ in 0..10 {
            send_in_style(&rig.producer, style).await;
            sleep(secs(1)).await;
        }
        sleep(secs(2)).await;

        assert!(style == "one-way" || wide.sends().len() >= 5, "{style} hardly met the fault");
        // Three messages are a burst that is spread over the queues.
        let expected = if style == "pipelined" { 30 } else { 10 };
        assert_eq!(narrow.sends().len(), expected, "{style}: the broker refused a request");
        let requests = sends(&narrow);
        assert_eq!(narrow.messages(TOPIC).len(), requests.iter().map(size).sum::<usize>());
        assert!(requests.iter().all(|request| request.broker_name.as_deref() == Some("broker-b")));
        assert!(narrow.sends().is_sorted_by(|a, b| a.opaque < b.opaque));
    }
}

async fn send_in_style(producer: &Producer, style: &str) {
    let message = match style {
        "batch" => return drop(producer.send_batch(keyed_orders(3)).await.unwrap()),
        "one-way" => return drop(producer.send_oneway(order("x")).await.unwrap()),
        "pipelined" => {
            for message in orders(3) {
                producer.enqueue(message).await.unwrap();
            }
            return producer.flush().await.unwrap();
        }
        "level" => order("x").delay_level(DelayLevel::SECONDS_1),
        "timer" => order("x").deliver_after(secs(2)),
        "compressed" => order("x".repeat(5000)),
        _ => order("x"),
    };
    producer.send(message).await.unwrap();
}

#[tokio::test(start_paused = true)]
async fn go_away_opens_a_new_connection_and_lets_the_old_one_drain() {
    let rig = Rig::with(masters(1), |producer| producer.batching(false)).await;
    let broker = rig.cluster.broker(0);
    let slow = || Fault::delay(secs(1));
    broker.fail_sends([slow(), slow(), Fault::go_away(), Fault::go_away()]);
    let (receipts, wait) = timed(rig.send_all(orders(3))).await;
    assert_eq!((receipts.len(), wait), (3, secs(1)));
    assert_eq!(rig.bodies(), counted(3), "nothing was sent twice");

    settle().await;
    assert_eq!((broker.connections_accepted(), broker.connections()), (1 + 3, 1 + 1));
    let is_first = |request: &&Frame| request.opaque == 1;
    let firsts: Vec<_> =
        broker.requests().iter().filter(is_first).map(Frame::request_code).collect();
    assert_eq!(
        firsts,
        [vec![RequestCode::HEART_BEAT], vec![RequestCode::SEND_MESSAGE_V2; 3]].concat()
    );
    assert_eq!(broker.producer_groups(), [GROUP]);
}

#[tokio::test(start_paused = true)]
async fn the_last_good_route_outlives_its_name_server() {
    let rig = Rig::start(masters(2)).await;
    rig.cluster.name_servers()[0].stop();
    for _ in 0..30 {
        sleep(secs(20)).await;
        assert_eq!(stored_on(&rig.trickle(2).await, "broker-a"), 1);
    }
}

#[tokio::test(start_paused = true)]
async fn a_hiccup_of_the_good_broker_strands_nothing_on_the_frozen_one() {
    let rig = Rig::start(masters(2)).await;
    rig.cluster.broker(0).freeze();
    rig.trickle(4).await;
    rig.cluster.broker(1).fail_sends([Fault::disconnect()]);
    rig.trickle(4).await;
}

#[tokio::test(start_paused = true)]
async fn brokers_that_all_take_five_seconds_fail_nothing_under_load() {
    let rig = Rig::start(masters(2)).await;
    for broker in rig.cluster.brokers() {
        broker.script_sends(|_| Some(Fault::reorder(secs(5))));
    }
    for message in orders(40) {
        rig.producer.enqueue(message).await.unwrap();
        sleep(ms(300)).await;
    }
    rig.producer.flush().await.unwrap();
}

#[tokio::test(start_paused = true)]
async fn a_topic_that_was_deleted_fails_well_before_the_deadline() {
    let rig = Rig::start(masters(2)).await;
    rig.cluster.brokers().iter().for_each(|broker| broker.delete_topic(TOPIC));
    let (error, wait) = timed(rig.fail(order("gone"))).await;
    assert_eq!((error.kind(), error.outcome()), (ErrorKind::TopicNotFound, Outcome::NotStored));
    assert!(wait < secs(1), "{wait:?}");
}

#[tokio::test(start_paused = true)]
async fn an_ordered_message_outlasts_seconds_of_unknown_outcomes() {
    let rig = Rig::start(masters(1)).await;
    let unknown = || Fault::error(ResponseCode::SYSTEM_ERROR, "[PC_SYNCHRONIZED]broker busy");
    rig.cluster.broker(0).fail_sends(std::iter::repeat_with(unknown).take(15));
    assert!(timed(rig.send(order("paid").order_key(7))).await.1 > secs(5));
}

#[tokio::test(start_paused = true)]
async fn behind_the_proxy_a_broker_is_taken_back_only_when_it_answers_itself() {
    let rig = Rig::start(masters(2).proxy()).await;
    let proxy = rig.cluster.proxy().unwrap();
    proxy.script(|frame| {
        let broker = frame.fields.get("n").or(frame.fields.get("bname"));
        (broker == Some("broker-a")).then(Fault::hang)
    });
    rig.trickle(2).await;
    assert!(timed(rig.trickle(200)).await.1 < secs(21));
    proxy.clear_faults();
    rig.trickle(50).await;
    assert_eq!(stored_on(&rig.trickle(8).await, "broker-a"), 4);
}

#[tokio::test(start_paused = true)]
async fn a_panicking_address_rewriter_fails_the_send_and_not_the_producer() {
    let cluster = masters(1).start().await.unwrap();
    let client = client_of(&cluster).rewrite_addresses(|_| panic!("a user's bug")).connect().await;
    let producer = Producer::builder(&client.unwrap(), GROUP).build().await.unwrap();
    for message in orders(2) {
        assert_eq!(producer.send(message).await.unwrap_err().kind(), ErrorKind::NoMaster);
    }
}

#[tokio::test(start_paused = true)]
async fn a_pause_of_the_good_broker_sends_nothing_to_the_frozen_one() {
    let rig = Rig::start(masters(2)).await;
    rig.cluster.broker(0).freeze();
    rig.trickle(4).await;
    rig.cluster.broker(1).freeze();
    for message in orders(15) {
        rig.producer.enqueue(message).await.unwrap();
        sleep(ms(100)).await;
    }
    rig.cluster.broker(1).thaw();
    let (flushed, wait) = timed(rig.producer.flush()).await;
    assert!(flushed.is_ok() && wait < ms(50), "{flushed:?} after {wait:?}");
}
