//! Request-reply.

use futures_util::future::join_all;
use rktmq_producer::{Client, ErrorKind, Message, Outcome, Producer, Receipt, RequestError};
use rktmq_producer::{ResponseCode, SendError, StoredMessage, reply_to};
use rktmq_testkit::{Fault, RequestCode};
use tokio::time::{sleep, timeout};

use crate::rig::*;

/// Waits for the cluster's request number `index`, as a consumer would read it.
async fn nth_request(rig: &Rig, index: usize) -> StoredMessage {
    let (mut arrivals, mut requests) = (rig.cluster.follow(), Vec::new());
    while requests.len() <= index {
        requests.extend(Some(arrivals.next().await.1).filter(|m| m.topic.ends_with(TOPIC)));
    }
    requests.remove(index)
}

/// Echoes that request.
pub(crate) async fn answer(rig: &Rig, index: usize) -> Result<Receipt, SendError> {
    let request = nth_request(rig, index).await;
    rig.producer.reply(&request, request.body.clone()).await
}

async fn ask(rig: &Rig, index: usize, body: &str) {
    let request = rig.producer.request(order(body), secs(5));
    let ((reply, wait), answered) = tokio::join!(timed(request), answer(rig, index));
    assert!(reply.unwrap().body() == body);
    assert!(answered.is_ok() && wait < secs(1), "{answered:?} after {wait:?}");
}

#[tokio::test(start_paused = true)]
async fn a_reply_arrives_decompressed_through_any_broker_of_the_cluster() {
    let rig = Rig::start(masters(2)).await;
    rig.cluster.broker(1).delete_topic(TOPIC);
    let client = client_of(&rig.cluster).client_id("requester").connect().await.unwrap();
    let requester = Producer::builder(&client, GROUP).build().await.unwrap();
    for index in 0..2 {
        let body = "x".repeat(5000);
        let request = requester.request(order(&body), secs(5));
        let (reply, answered) = tokio::join!(request, answer(&rig, index));
        assert!(reply.unwrap().body() == &body && answered.is_ok());
    }
    for broker in rig.cluster.brokers() {
        assert_eq!(broker.requests_of(RequestCode::SEND_REPLY_MESSAGE_V2).len(), 1);
    }
}

#[tokio::test(start_paused = true)]
async fn clients_in_one_process_get_their_own_replies() {
    let rig = Rig::start(masters(1)).await;
    let requests = ["a", "b"].map(async |body| {
        let client = Client::builder(rig.cluster.name_server()).transport(rig.cluster.transport());
        let producer = Producer::builder(&client.connect().await.unwrap(), GROUP).build().await;
        assert_eq!(producer.unwrap().request(order(body), secs(5)).await.unwrap().body(), body);
    });
    let (_, answers) = tokio::join!(join_all(requests), join_all([0, 1].map(|n| answer(&rig, n))));
    assert!(answers.iter().all(Result::is_ok));
}

#[tokio::test(start_paused = true)]
async fn a_request_just_after_a_reconnect_gets_its_reply() {
    let rig = Rig::start(masters(2)).await;
    for index in 0..4 {
        rig.cluster.brokers().iter().for_each(|broker| broker.disconnect());
        settle().await;
        ask(&rig, index, "ping").await;
    }
}

#[tokio::test(start_paused = true)]
async fn replies_still_arrive_after_another_group_has_left() {
    let rig = Rig::start(masters(1)).await;
    let other = Producer::builder(&rig.client, "other").build().await.unwrap();
    ask(&rig, 0, "before").await;
    other.close().await.unwrap();
    ask(&rig, 1, "after").await;
}

#[tokio::test(start_paused = true)]
async fn replies_still_arrive_after_a_replaced_connection_has_closed() {
    let rig = Rig::with(masters(1).topic("other", 1), |producer| producer.batching(false)).await;
    for index in 0..2 {
        // The old connection drains for a second after the new one has joined.
        rig.cluster.broker(0).fail_sends([Fault::delay(secs(1)), Fault::go_away()]);
        rig.send_all(vec![Message::new("other", "x"); 2]).await;
        settle().await;
        ask(&rig, index, "ping").await;
    }
}

#[tokio::test(start_paused = true)]
async fn a_reply_may_overtake_the_acknowledgement() {
    let rig = Rig::start(masters(1)).await;
    rig.cluster.broker(0).fail_sends([Fault::delay(secs(2))]);
    ask(&rig, 0, "ping").await;
}

#[tokio::test(start_paused = true)]
async fn a_late_reply_is_no_reply_and_reaches_no_later_request() {
    let rig = Rig::start(masters(1)).await;
    let (result, wait) = timed(rig.producer.request(order("late"), secs(2))).await;
    let Err(RequestError::NoReply { id, cause }) = result else { panic!("{result:?}") };
    assert_eq!((cause.kind(), wait), (ErrorKind::Timeout, secs(2)));
    assert_eq!(rig.cluster.messages(TOPIC)[0].id(), id.as_str());
    let (late, ()) = tokio::join!(answer(&rig, 0), ask(&rig, 1, "in time"));
    late.unwrap();
}

#[tokio::test(start_paused = true)]
async fn not_sent_is_said_only_when_no_broker_has_the_request() {
    for (fault, is_sent) in [
        (Fault::error(ResponseCode::MESSAGE_ILLEGAL, ""), false),
        (Fault::busy(), false),
        (Fault::hang(), true),
    ] {
        let rig = Rig::start(masters(1)).await;
        rig.cluster.broker(0).script_sends(move |_| Some(fault.clone()));
        let (result, wait) = timed(rig.producer.request(order("x"), secs(2))).await;
        assert!(wait <= secs(2));
        match result.unwrap_err() {
            RequestError::NotSent(error) => {
                assert!(!is_sent && error.outcome() == Outcome::NotStored)
            }
            other => assert!(is_sent && matches!(other, RequestError::NoReply { .. })),
        }
    }
}

#[tokio::test(start_paused = true)]
async fn waiters_are_bounded_and_freed_by_timeout_and_cancellation() {
    let rig = Rig::with(masters(1), |producer| producer.max_requests(1)).await;
    let request = |limit| rig.producer.request(order("x"), secs(limit));
    let (first, second) = tokio::join!(biased; request(3), request(2));
    assert!(matches!(first, Err(RequestError::NoReply { .. })));
    assert!(matches!(second, Err(RequestError::NotSent(_))));
    assert!(timeout(secs(1), request(60)).await.is_err());
    sleep(secs(1)).await;
    ask(&rig, 2, "free again").await;
}

#[tokio::test(start_paused = true)]
async fn a_plain_message_expects_no_reply() {
    let rig = Rig::start(masters(1)).await;
    rig.send(order("x")).await;
    let plain = &rig.cluster.messages(TOPIC)[0];
    assert_eq!(reply_to(plain, "x").unwrap_err().field(), "request");
    assert_eq!(rig.producer.reply(plain, "x").await.unwrap_err().kind(), ErrorKind::Invalid);
}

#[tokio::test(start_paused = true)]
async fn a_master_that_is_known_to_be_silent_delays_no_request() {
    let rig = Rig::start(masters(2)).await;
    ask(&rig, 0, "first").await;
    rig.cluster.broker(0).freeze();
    sleep(secs(40)).await;
    let route = rig.client.route("DefaultCluster_REPLY_TOPIC").await.unwrap();
    let introduced = rig.client.link().replies().announce(route.masters());
    assert_eq!(timed(introduced).await.1, ms(0));
}

#[tokio::test(start_paused = true)]
async fn a_reply_to_a_departed_requester_tries_each_broker_once_without_resting_any() {
    let rig = Rig::start(masters(2)).await;
    let client = client_of(&rig.cluster).client_id("requester").connect().await.unwrap();
    let requester = Producer::builder(&client, "asks").build().await.unwrap();
    let (_, request) =
        tokio::join!(requester.request(order("ping"), secs(1)), nth_request(&rig, 0));
    client.close().await;
    let (replied, wait) = timed(rig.producer.reply(&request, "pong")).await;
    assert!(replied.is_err() && wait < ms(20), "{replied:?} after {wait:?}");
    for broker in rig.cluster.brokers() {
        assert_eq!(broker.requests_of(RequestCode::SEND_REPLY_MESSAGE_V2).len(), 1);
    }
}

#[tokio::test(start_paused = true)]
async fn a_hasty_request_condemns_no_broker() {
    let rig = Rig::start(masters(2)).await;
    ask(&rig, 0, "first").await;
    rig.cluster.broker(0).script_sends(|_| Some(Fault::reorder(ms(30))));
    for _ in 0..2 {
        rig.producer.request(order("hasty"), ms(20)).await.unwrap_err();
    }
    assert_eq!(stored_on(&rig.trickle(4).await, "broker-a"), 2);
}
