//! Replies keep arriving, whatever else happens on the requester's client.

use std::io;

use rktmq_producer::{Address, Interceptor, Sent, Stream, Transport, async_trait};
use rktmq_producer::{ErrorKind, Outcome, Producer, RequestError};
use rktmq_testkit::{Fault, RequestCode};
use tokio::task::JoinSet;
use tokio::time::{Instant, sleep};

use crate::rig::*;

/// Echoes every request but "ignored", from a client of its own, while the result lives.
async fn responder(rig: &Rig) -> JoinSet<()> {
    let client = client_of(&rig.cluster).client_id("responder").connect().await.unwrap();
    let producer = Producer::builder(&client, "responders").build().await.unwrap();
    let (mut arrivals, mut task) = (rig.cluster.follow(), JoinSet::new());
    task.spawn(async move {
        loop {
            let (_, request) = arrivals.next().await;
            if request.topic == TOPIC && request.body != "ignored" {
                drop(producer.reply(&request, request.body.clone()).await);
            }
        }
    });
    task
}

/// Makes a request every 100 ms for this many seconds, and counts those without a reply.
async fn lost_replies(rig: &Rig, seconds: u64) -> usize {
    let (end, mut lost) = (Instant::now() + secs(seconds), 0);
    while Instant::now() < end {
        lost += usize::from(rig.producer.request(order("ping"), secs(2)).await.is_err());
        sleep(ms(100)).await;
    }
    lost
}

/// Widens the time between a goodbye and the heartbeat after it.
fn delay_heartbeats(rig: &Rig) {
    let is_heartbeat = |code| code == RequestCode::HEART_BEAT;
    let script = move |r: &rktmq_testkit::Frame| {
        is_heartbeat(r.request_code()).then(|| Fault::reorder(ms(300)))
    };
    rig.cluster.brokers().iter().for_each(|broker| broker.script(script));
}

#[tokio::test(start_paused = true)]
async fn a_request_without_a_reply_costs_no_other_its_reply() {
    let rig = Rig::start(masters(1)).await;
    let _responder = responder(&rig).await;
    delay_heartbeats(&rig);
    let ignored = rig.producer.request(order("ignored"), secs(2)).await;
    assert!(matches!(ignored, Err(RequestError::NoReply { .. })));
    assert_eq!(lost_replies(&rig, 70).await, 0);
}

#[tokio::test(start_paused = true)]
async fn producers_that_come_and_go_cost_no_request_its_reply() {
    let rig = Rig::start(masters(1)).await;
    let _responder = responder(&rig).await;
    assert_eq!(lost_replies(&rig, 1).await, 0);
    delay_heartbeats(&rig);
    let churn = async {
        for group in ["other", GROUP, "other"] {
            let producer = Producer::builder(&rig.client, group).build().await.unwrap();
            drop(producer.request(order("ping"), secs(2)).await);
            sleep(secs(1)).await;
            producer.close().await.unwrap();
        }
    };
    assert_eq!(tokio::join!(lost_replies(&rig, 10), churn).0, 0);
}

#[tokio::test(start_paused = true)]
async fn a_probe_without_an_answer_does_not_hide_the_proxy() {
    for fault in [Fault::hang(), Fault::disconnect(), Fault::busy()] {
        let cluster = masters(1).proxy().start().await.unwrap();
        let faults = vec![fault; 2];
        cluster.proxy().unwrap().fail_requests(RequestCode::GET_BROKER_CLUSTER_INFO, faults);
        let client = client_of(&cluster).connect_lazy().unwrap();
        let producer = Producer::builder(&client, GROUP).build().await.unwrap();
        let mut kinds = Vec::new();
        for _ in 0..4 {
            match producer.request(order("x"), secs(20)).await {
                Err(RequestError::NotSent(error)) => kinds.push(error.kind()),
                other => panic!("it was sent: {other:?}"),
            }
            sleep(secs(5)).await;
        }
        assert_eq!(kinds[3], ErrorKind::Unsupported);
        assert!(cluster.messages(TOPIC).is_empty());
    }
}

/// Notes the kind of each failure.
struct Failures(Notes<ErrorKind>);

impl Interceptor for Failures {
    fn after_send(&self, sent: &Sent<'_>) {
        if let Err((cause, _)) = sent.result {
            self.0.push(cause.kind());
        }
    }
}

#[tokio::test(start_paused = true)]
async fn interceptors_see_a_request_that_timed_out_while_it_waited_for_room() {
    let failures = Notes::new();
    let interceptor = Failures(failures.clone());
    let rig = Rig::with(masters(1), |p| p.max_messages(1).interceptor(interceptor)).await;
    rig.cluster.broker(0).fail_sends([Fault::delay(secs(5))]);
    rig.enqueue([order("takes the room")]).await;
    let result = rig.producer.request(order("x"), secs(1)).await;
    assert!(matches!(result, Err(RequestError::NotSent(_))), "{result:?}");
    assert_eq!(failures.all(), [ErrorKind::Timeout]);
}

/// Panics when it is asked for one address.
struct Panicking<T>(T, Address);

#[async_trait]
impl<T: Transport> Transport for Panicking<T> {
    async fn connect(&self, address: &Address) -> io::Result<Box<dyn Stream>> {
        assert!(*address != self.1, "a user's bug");
        self.0.connect(address).await
    }
}

#[tokio::test(start_paused = true)]
async fn a_panic_in_the_transport_is_a_failed_dial() {
    let cluster = masters(2).start().await.unwrap();
    let transport = Panicking(cluster.transport(), cluster.broker(0).address());
    let client = client_of(&cluster).transport(transport);
    let rig = Rig::on(cluster, client, |producer| producer.timeout(secs(1))).await;
    let error = rig.fail(order("x").queue(first_queue())).await;
    assert_eq!(verdict(&error), (ErrorKind::BrokerUnreachable, Outcome::NotStored), "{error}");
    assert!(error.to_string().contains("panic"), "{error}");
    assert_eq!(stored_on(&rig.trickle(4).await, "broker-b"), 4);
}

#[tokio::test(start_paused = true)]
async fn an_outage_does_not_multiply_the_reply_groups() {
    let rig = Rig::start(masters(1)).await;
    let ask = || rig.producer.request(order("ignored"), ms(100));
    assert!(ask().await.is_err());
    let broker = rig.cluster.broker(0);
    broker.stop();
    for _ in 0..100 {
        assert!(ask().await.is_err());
        sleep(ms(200)).await;
    }
    broker.restart().unwrap();
    sleep(secs(31)).await;
    let groups = broker.producer_groups();
    assert!((2..8).contains(&groups.len()), "{groups:?}");
}
