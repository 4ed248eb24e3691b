//! A message has the same fate and an equally true result, whether or not it was batched.

use rktmq_producer::protocol::{Frame, RequestCode};
use rktmq_producer::{ClientBuilder, Credentials, ErrorKind, Message, Outcome, Queue};
use rktmq_producer::{ResponseCode, SendForm};
use rktmq_testkit::{Fault, Server, Version};
use tokio::time::sleep;

use crate::rig::*;

const V4_5_2: Version = Version(317);
const V4_8_0: Version = Version(373);
const V4_9_0: Version = Version(393);
const V4_9_2: Version = Version(397);
const V5_1_0: Version = Version(433);
const V5_5_1: Version = Version(515);

/// A producer that knows its one broker well enough to batch.
async fn acquainted(version: Version) -> Rig {
    let rig = Rig::start(one_queue().version(version)).await;
    rig.send(order("hello").flag(-1)).await;
    rig
}

#[tokio::test(start_paused = true)]
async fn a_receipt_names_the_queue_that_a_priority_chose() {
    let rig = Rig::start(masters(1).version(V5_5_1)).await;
    let urgent = |priority: u32| order("x").property("_SYS_MSG_PRIORITY_", priority.to_string());
    let chosen = urgent(2).queue(first_queue());
    let receipts = rig.send_all([urgent(1), urgent(1), urgent(9), urgent(9), chosen]).await;
    let places = receipts.iter().map(|receipt| (receipt.queue().clone(), receipt.queue_offset()));
    let expected = [(1, 0), (1, 1), (3, 0), (3, 1), (2, 0)];
    let expected = expected.map(|(id, offset)| (Queue::new("broker-a", id), offset));
    assert_eq!(places.collect::<Vec<_>>(), expected);
}

#[tokio::test(start_paused = true)]
async fn an_offset_that_the_broker_does_not_know_is_unknown_for_every_member() {
    let rig = acquainted(V5_5_1).await;
    rig.cluster.broker(0).start_remapping(TOPIC);
    let mut receipts = rig.send_all(orders(5)).await;
    receipts.extend(rig.producer.send_batch(orders(5)).await.unwrap());
    assert_eq!(rig.sends().iter().filter(|request| request.batch).count(), 2);
    assert_eq!(receipts.iter().map(|r| r.queue_offset()).collect::<Vec<_>>(), [-1; 10]);
}

#[tokio::test(start_paused = true)]
async fn a_batch_that_lost_its_leader_midway_may_be_stored() {
    for version in [Version::V4_9_8, V5_1_0, Version::V5_3_3, V5_5_1] {
        for (is_explicit, is_proxied) in [(false, false), (true, false), (false, true)] {
            let cluster = one_queue().version(version);
            let cluster = if is_proxied { cluster.proxy() } else { cluster };
            let rig = Rig::start(cluster).await;
            rig.send(order("hello")).await;
            let broker = rig.cluster.broker(0);
            broker.lose_leadership_in_batch(2);
            // It stays a follower, so every later attempt is certainly refused.
            let follower = Fault::error(ResponseCode::SERVICE_NOT_AVAILABLE, "");
            let server = rig.cluster.proxy().unwrap_or((*broker).clone());
            server.fail_sends([Fault::none()]);
            server.script_sends(move |_| Some(follower.clone()));

            let outcomes: Vec<Outcome> = if is_explicit {
                vec![rig.producer.send_batch(orders(5)).await.unwrap_err().outcome(); 5]
            } else {
                rig.results(orders(5)).await.into_iter().map(|r| r.unwrap_err().outcome()).collect()
            };
            assert_eq!(rig.bodies(), ["hello", "0", "1"]);
            assert_eq!(outcomes, [Outcome::MaybeStored; 5], "{version}");
        }
    }
}

#[tokio::test(start_paused = true)]
async fn a_producer_that_must_make_no_duplicates_does_not_repeat_such_a_batch() {
    let rig = Rig::with(one_queue(), |producer| producer.retry_unknown(false)).await;
    rig.send(order("hello")).await;
    rig.cluster.broker(0).lose_leadership_in_batch(2);
    assert!(rig.results(orders(5)).await.iter().all(Result::is_err));
    assert_eq!(rig.bodies(), ["hello", "0", "1"]);
}

#[tokio::test(start_paused = true)]
async fn a_denied_account_stores_nothing_however_it_sends() {
    for version in [V4_5_2, V4_9_2, Version::V4_9_8, Version::V5_0_0, V5_1_0, V5_5_1] {
        for form in [SendForm::V2, SendForm::V1] {
            let cluster = one_queue().version(version).topic("open", 1).account("key", "secret");
            let sign =
                |client: ClientBuilder| client.credentials(Credentials::new("key", "secret"));
            let rig = Rig::with_client(cluster, sign, |producer| producer.send_form(form)).await;
            // The permission is withdrawn while the producer is already batching.
            rig.send_all(orders(10)).await;
            rig.cluster.broker(0).deny("key", TOPIC);
            let mut errors: Vec<_> =
                rig.results(orders(200)).await.into_iter().filter_map(Result::err).collect();
            errors.extend(rig.producer.send_batch(orders(3)).await.err());
            assert_eq!((rig.bodies().len(), errors.len()), (10, 201), "{version}, {form:?}");
            assert!(errors.iter().all(|e| verdict(e) == (ErrorKind::Denied, Outcome::NotStored)));
            rig.send_all(vec![Message::new("open", "x"); 3]).await;
        }
    }
}

#[tokio::test(start_paused = true)]
async fn brokers_before_4_9_get_no_automatic_batch_and_their_neighbours_do() {
    for (old, is_batched) in [(V4_5_2, false), (V4_8_0, false), (V4_9_0, true)] {
        let rig = Rig::start(masters(2).version(Version::V4_9_8)).await;
        rig.cluster.broker(0).set_version(old);
        rig.cluster.broker(0).use_dledger();
        for _ in 0..3 {
            let keyed = orders(100).zip((0..8).cycle()).map(|(m, key)| m.order_key(key));
            rig.send_all(orders(100).chain(keyed)).await;
        }
        let batched = [0, 1].map(|n| sends(&rig.cluster.broker(n)).iter().any(|send| send.batch));
        assert_eq!((batched, rig.bodies().len()), ([is_batched, true], 600), "{old}");
    }
}

#[tokio::test(start_paused = true)]
async fn a_broker_that_comes_back_older_gets_no_batch() {
    let rig = acquainted(Version::V4_9_8).await;
    let broker = rig.cluster.broker(0);
    broker.set_version(V4_8_0);
    broker.restart().unwrap();
    sleep(secs(1)).await;
    rig.send_all(orders(50)).await;
    assert!(rig.sends().iter().all(|request| !request.batch));
}

#[tokio::test(start_paused = true)]
async fn a_batch_over_the_brokers_limit_is_split_however_the_broker_words_it() {
    for version in [V4_9_2, Version::V4_9_8, V5_5_1] {
        for is_dledger in [false, true] {
            // The second shape is under the limit as a batch, and over it as stored records.
            for (count, bytes) in [(40, 3000), (500, 30)] {
                let rig = acquainted(version).await;
                let broker = rig.cluster.broker(0);
                broker.set_max_message_size(64 << 10);
                if is_dledger {
                    broker.use_dledger();
                }
                let messages = numbered(count, bytes).map(|message| message.order_key("k"));
                let (results, wait) = timed(rig.results(messages)).await;
                let case = format!("{version}, DLedger {is_dledger}, {count} of {bytes} bytes");
                assert!(results.iter().all(Result::is_ok) && wait < secs(1), "{case}: {wait:?}");
                assert!(rig.flags().into_iter().skip(1).eq(0..count), "{case}");
            }
        }
    }
}

#[tokio::test(start_paused = true)]
async fn an_explicit_batch_over_the_brokers_limit_is_not_stored_and_not_repeated() {
    for (version, is_dledger) in [(V4_9_2, false), (V5_5_1, false), (V5_5_1, true)] {
        let rig = acquainted(version).await;
        let broker = rig.cluster.broker(0);
        broker.set_max_message_size(if version == V4_9_2 { 64 << 10 } else { 1000 });
        if is_dledger {
            broker.use_dledger();
        }
        let error = rig.producer.send_batch(numbered(500, 30)).await.unwrap_err();
        assert_eq!(verdict(&error), (ErrorKind::Illegal, Outcome::NotStored), "{error}");
        assert_eq!(rig.sends().len(), 2);
    }
}

/// Brokers count a batch's members in 16 bits, and would give later messages the same offsets.
#[tokio::test(start_paused = true)]
async fn an_explicit_batch_of_more_members_than_a_broker_can_count_is_refused() {
    let rig = Rig::start(one_queue()).await;
    let error = rig.producer.send_batch(vec![order("x"); 32_768]).await.map(drop).unwrap_err();
    assert_eq!(verdict(&error), (ErrorKind::Invalid, Outcome::NotStored));
}

#[tokio::test(start_paused = true)]
async fn a_compaction_topic_refuses_every_message_without_keys() {
    for (brokers, is_proxied) in [(1, false), (3, false), (2, true)] {
        let cluster = masters(brokers).version(V5_5_1).topic("plain", 4);
        let rig = Rig::start(if is_proxied { cluster.proxy() } else { cluster }).await;
        rig.cluster.brokers().iter().for_each(|broker| broker.use_compaction(TOPIC));
        // Neither of these shows that the topic takes messages without keys.
        rig.send_all(vec![Message::new("plain", "x"); 50]).await;
        rig.send_all(orders(50).map(|message| message.key("k"))).await;
        for is_ordered in [false, false, true] {
            let messages = orders(60).zip(0..).map(|(message, number)| {
                let message = if is_ordered { message.order_key(number) } else { message };
                if number % 3 == 0 { message } else { message.key("k") }
            });
            for (number, result) in rig.results(messages).await.into_iter().enumerate() {
                let refusal = (number % 3 == 0).then_some((ErrorKind::Illegal, Outcome::NotStored));
                assert_eq!(result.as_ref().err().map(verdict), refusal, "message {number}");
            }
        }
        assert_eq!(rig.bodies().len(), 50 + 3 * 40);
    }
}

#[tokio::test(start_paused = true)]
async fn a_compaction_topic_refuses_an_explicit_batch_with_a_member_without_keys() {
    for (brokers, is_proxied) in [(1, false), (3, false), (2, true)] {
        let cluster = masters(brokers).version(V5_5_1);
        let rig = Rig::start(if is_proxied { cluster.proxy() } else { cluster }).await;
        rig.cluster.brokers().iter().for_each(|broker| broker.use_compaction(TOPIC));
        for is_ordered in [false, true, false] {
            let member = |body| if is_ordered { order(body).order_key("k") } else { order(body) };
            let batch = [member("lost").key("a"), member("lost"), member("lost").key("b")];
            let error = rig.producer.send_batch(batch).await.map(drop).unwrap_err();
            assert_eq!(verdict(&error), (ErrorKind::Illegal, Outcome::NotStored));
            assert!(error.to_string().contains("key is missing"), "{error}");
            rig.producer.send_batch(vec![member("kept").key("a"); 2]).await.unwrap();
        }
        assert_eq!(rig.bodies(), ["kept"; 6]);
    }
}

fn is_question(request: &Frame) -> bool {
    request.request_code() == RequestCode::SEND_MESSAGE_V2 && request.body == "?"
}

fn questions(broker: &Server) -> usize {
    broker.requests().iter().filter(|request| is_question(request)).count()
}

#[tokio::test(start_paused = true)]
async fn a_5_x_broker_is_asked_about_keys_once_and_stores_nothing_for_it() {
    for (version, expected) in [(Version::V4_9_8, 0), (V5_5_1, 1)] {
        let rig = Rig::start(one_queue().version(version)).await;
        for _ in 0..3 {
            rig.producer.send_batch(orders(2)).await.unwrap();
        }
        assert_eq!(questions(&rig.cluster.broker(0)), expected);
        assert_eq!(rig.bodies(), ["0", "1"].repeat(3));
    }
}

#[tokio::test(start_paused = true)]
async fn a_batch_is_not_stored_while_its_question_about_keys_is_unanswered() {
    let rig = Rig::start(masters(2).version(V5_5_1)).await;
    rig.cluster.broker(0).script(|request| is_question(request).then(Fault::hang));
    let stuck = rig.producer.send_batch(vec![order("stuck").queue(first_queue()); 2]);
    let others = async {
        for _ in 0..8 {
            rig.producer.send_batch(orders(2)).await.unwrap();
        }
    };
    let (stuck, ((), wait)) = tokio::join!(stuck, timed(others));
    assert_eq!(verdict(&stuck.unwrap_err()), (ErrorKind::Timeout, Outcome::NotStored));
    assert!(wait < secs(4), "the other batches took {wait:?}");
    assert!(questions(&rig.cluster.broker(0)) > 0);
    assert_eq!(rig.cluster.broker(1).messages(TOPIC).len(), 16);
}

#[tokio::test(start_paused = true)]
async fn compaction_is_learnt_for_each_broker() {
    let rig = Rig::start(masters(2).version(V5_5_1)).await;
    rig.cluster.broker(1).use_compaction(TOPIC);
    for _ in 0..4 {
        rig.results(orders(100)).await;
    }
    assert!(sends(&rig.cluster.broker(0)).iter().any(|request| request.batch));
    assert_eq!(rig.cluster.broker(1).messages(TOPIC).len(), 0);
}

#[tokio::test(start_paused = true)]
async fn a_cold_producer_still_batches_nearly_all_of_a_burst() {
    for version in [Version::V4_9_8, V5_5_1] {
        let rig = Rig::start(masters(2).version(version)).await;
        for broker in rig.cluster.brokers() {
            broker.script(|_| Some(Fault::delay(ms(40))));
        }
        let wait = timed(rig.send_all(orders(5000))).await.1;
        let requests = rig.sends().len();
        assert!(requests < 40 && wait < secs(1), "{version}: {requests} requests in {wait:?}");
    }
}
