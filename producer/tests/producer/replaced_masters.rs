//! A master that was replaced while it was silent acknowledges messages that it will lose.

use rktmq_producer::protocol::RequestCode;
use rktmq_producer::{Message, Outcome};
use rktmq_testkit::{Broker, Builder, Fault};
use tokio::time::sleep;

use crate::rig::*;

fn pinned(body: &str) -> Message {
    order(body).queue(first_queue())
}

/// A producer that has just used every broker, and will not read the route by itself for long.
async fn warm(cluster: Builder) -> Rig {
    let cluster = cluster.start().await.unwrap();
    let client = client_of(&cluster).route_interval(secs(3600));
    let rig = Rig::on(cluster, client, |producer| producer).await;
    rig.trickle(4).await;
    rig
}

fn has(broker: &Broker, body: &str) -> bool {
    broker.messages(TOPIC).iter().any(|message| message.body == body)
}

fn lookups(rig: &Rig) -> usize {
    rig.cluster.name_servers()[0].requests_of(RequestCode::GET_ROUTEINFO_BY_TOPIC).len()
}

#[tokio::test(start_paused = true)]
async fn what_a_replaced_master_acknowledges_on_waking_is_sent_to_its_successor() {
    // The freeze lasts 8 s, and the election comes at its end.
    for sent_after in [secs(0), secs(7), secs(9)] {
        let rig = warm(masters(2).slaves()).await;
        let (old, new) = (rig.cluster.broker(0), rig.cluster.broker(1));
        old.freeze();
        let election = async {
            sleep(secs(8)).await;
            old.advertise(&new.address().to_string());
            old.thaw();
        };
        let send = async {
            sleep(sent_after).await;
            rig.send(pinned("paid")).await
        };
        let ((), receipt) = tokio::join!(election, send);
        assert!(has(&old, "paid"), "the old master never acknowledged it");
        assert!(has(&new, "paid"), "only the old master has it");
        assert_eq!(*receipt.broker_address(), new.address());
    }
}

#[tokio::test(start_paused = true)]
async fn a_master_that_wakes_and_still_leads_costs_one_lookup_and_no_duplicate() {
    let rig = warm(masters(1).slaves()).await;
    let before = lookups(&rig);
    rig.trickle(100).await;
    assert_eq!(lookups(&rig), before, "a master that keeps answering is in no doubt");
    sleep(secs(8)).await;
    rig.trickle(100).await;
    assert_eq!((lookups(&rig), rig.bodies().len()), (before + 1, 204));
}

#[tokio::test(start_paused = true)]
async fn the_lookup_adds_no_round_trip_to_a_send_after_a_pause() {
    let rig = warm(masters(1).slaves()).await;
    rig.cluster.name_servers()[0].script(|_| Some(Fault::delay(ms(20))));
    rig.cluster.broker(0).script_sends(|_| Some(Fault::delay(ms(20))));
    let before = lookups(&rig);
    sleep(secs(8)).await;
    let (_, wait) = timed(rig.send(order("paid"))).await;
    assert_eq!(lookups(&rig), before + 1);
    assert!((ms(20)..ms(30)).contains(&wait), "{wait:?}");
}

#[tokio::test(start_paused = true)]
async fn a_master_without_replicas_is_believed_at_once() {
    let rig = warm(masters(1)).await;
    let before = lookups(&rig);
    sleep(secs(8)).await;
    rig.send(order("paid")).await;
    assert_eq!(lookups(&rig), before);
}

#[tokio::test(start_paused = true)]
async fn a_hung_name_server_delays_only_the_doubted_answer_and_briefly() {
    let rig = warm(masters(2).slaves()).await;
    let elsewhere = || order("busy").queue(rktmq_producer::Queue::new("broker-b", 0));
    for _ in 0..8 {
        sleep(secs(1)).await;
        rig.send(elsewhere()).await;
    }
    rig.cluster.name_servers()[0].freeze();
    let neighbour = async {
        settle().await;
        timed(rig.send(elsewhere())).await
    };
    let ((_, doubted), (_, other)) = tokio::join!(timed(rig.send(pinned("paid"))), neighbour);
    assert!((ms(400)..ms(600)).contains(&doubted) && other < ms(10), "{doubted:?}, {other:?}");
}

#[tokio::test(start_paused = true)]
async fn a_close_that_cannot_wait_reports_a_doubted_answer_as_maybe_stored() {
    let rig = warm(masters(1).slaves()).await;
    sleep(secs(8)).await;
    rig.cluster.name_servers()[0].freeze();
    let delivery = rig.enqueue([pinned("paid")]).await.remove(0);
    let _ = rig.producer.close_within(ms(100)).await;
    assert!(has(&rig.cluster.broker(0), "paid"));
    assert_eq!(delivery.await.unwrap_err().outcome(), Outcome::MaybeStored);
}
