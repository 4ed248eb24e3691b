//! What becomes of a popped message.

use rktmq_consumer::{Event, Filter, Order};
use rktmq_testkit::{Fault, Message, RequestCode};
use tokio::time::{Instant, sleep, timeout};

use super::*;

#[tokio::test(start_paused = true)]
async fn a_handler_that_outlasts_three_leases_runs_once() {
    for order in [Order::None, Order::Queue] {
        let rig = rig(1, 1).await;
        let settings = |it: ConsumerBuilder| it.pop().order(order.clone());
        let (slow, idle) =
            (rig.member_with("a", settings).await, rig.member_with("b", settings).await);
        rig.put(0..1);
        let message = slow.next().await;
        assert!(idle.drain_for(secs(100)).await.is_empty());
        assert!(requests(&rig, RequestCode::CHANGE_MESSAGE_INVISIBLETIME) >= 3);
        message.ack();
        assert!(idle.drain_for(secs(100)).await.is_empty());
        assert_eq!(rig.group.lag(TOPIC), 0);
    }
}

#[tokio::test(start_paused = true)]
async fn a_crashed_members_message_comes_back_when_its_lease_runs_out() {
    let rig = rig(1, 1).await;
    let doomed = rig.member_with("a", |it| it.pop().invisible_for(secs(10))).await;
    let heir = popper(&rig, "b").await;
    rig.put(0..1);
    let _message = doomed.next().await;
    let began = Instant::now();
    doomed.cut_off();
    let again = heir.next().await;
    assert_eq!((number(&again), again.attempt(), &*again.topic), (0, 2, TOPIC));
    assert!((10..15).contains(&began.elapsed().as_secs()), "{:?}", began.elapsed());
    assert!(doomed.saw(|event| matches!(event, Event::Lost { .. })));
}

#[tokio::test(start_paused = true)]
async fn a_close_gives_back_what_it_has_not_delivered_at_no_cost_of_an_attempt() {
    let rig = rig(1, 1).await;
    let (leaving, heir) = (popper(&rig, "a").await, popper(&rig, "b").await);
    rig.put(0..200);
    for number in 0..50 {
        assert_eq!(leaving.next_number().await, number);
    }
    sleep(ms(1)).await;
    assert!(rig.offset() > Some(50), "it has taken nothing ahead");
    leaving.close().await.unwrap();

    let mut rest = Vec::new();
    while let Ok(Some(message)) = timeout(secs(4), heir.recv()).await {
        assert_eq!(message.attempt(), 1);
        rest.push(number(&message));
        message.ack();
    }
    assert_eq!(sorted(rest), range(50..200));
}

#[tokio::test(start_paused = true)]
async fn acks_go_in_batches_and_a_refused_batch_is_sent_again() {
    let rig = rig(1, 4).await;
    let member = popper(&rig, "a").await;
    rig.cluster
        .broker(0)
        .fail_requests(RequestCode::BATCH_ACK_MESSAGE, [Fault::busy(), Fault::disconnect()]);
    rig.put(0..3000);
    assert_eq!(sorted(member.drain_for(secs(60)).await), range(0..3000));
    let batches = requests(&rig, RequestCode::BATCH_ACK_MESSAGE);
    assert!((3..100).contains(&batches), "{batches}");
    assert_eq!(rig.group.lag(TOPIC), 0);
}

#[tokio::test(start_paused = true)]
async fn commit_returns_when_the_broker_has_the_acks() {
    let rig = rig(1, 1).await;
    let member = popper(&rig, "a").await;
    rig.put(0..10);
    let mut held = member.take().await;
    held.pop().unwrap().ack();
    member.commit().await.unwrap();
    assert_eq!(rig.group.lag(TOPIC), 9);
}

#[tokio::test(start_paused = true)]
async fn retries_climb_the_ladder_keep_exact_delays_and_end_in_a_dead_letter_that_comes_back() {
    let rig = rig(1, 1).await;
    let member = rig.member_with("a", |it| it.pop().max_attempts(4)).await;
    let id = rig.cluster.put(numbered(0)).id().to_owned();
    let mut message = member.next().await;
    for (attempt, wait) in [(2, 10), (3, 30), (4, 777)] {
        let began = Instant::now();
        match attempt {
            4 => message.retry_after(secs(wait)),
            _ => message.retry(),
        }
        message = member.next().await;
        assert_eq!((message.id(), &*message.topic, message.attempt()), (&*id, TOPIC, attempt));
        assert!((wait..wait + 4).contains(&began.elapsed().as_secs()), "{:?}", began.elapsed());
    }
    message.retry();
    assert!(member.drain_for(secs(8000)).await.is_empty());
    assert_eq!((rig.group.dead_letters().len(), rig.group.lag(TOPIC)), (1, 0));

    let group = member.client.group(GROUP);
    let plan = group.plan_redrive().await.unwrap();
    assert_eq!((&*plan.letters[0].id, &*plan.letters[0].topic), (&*id, TOPIC));
    assert!(plan.letters[0].reason.is_some());
    group.redrive(&plan).await.complete().unwrap();
    let back = member.next().await;
    assert_eq!((back.id(), &*back.topic), (&*id, TOPIC));
    back.ack();
    assert!(member.drain_for(secs(100)).await.is_empty());
}

#[tokio::test(start_paused = true)]
async fn a_message_stays_hidden_until_its_dead_letter_is_stored() {
    let rig = rig(1, 1).await;
    let member = popper(&rig, "a").await;
    let broker = rig.cluster.broker(0);
    broker.script(|request| {
        let is_copy = matches!(
            request.request_code(),
            RequestCode::CONSUMER_SEND_MSG_BACK
                | RequestCode::SEND_MESSAGE_V2
                | RequestCode::SEND_MESSAGE
        );
        is_copy.then(Fault::busy)
    });
    rig.put(0..3);
    member.next().await.dead_letter();
    assert_eq!(member.drain_for(secs(100)).await, [1, 2]);
    assert_eq!((rig.group.dead_letters().len(), rig.group.lag(TOPIC)), (0, 1));
    broker.clear_faults();
    timeout(secs(60), rig.group.caught_up(TOPIC)).await.unwrap();
    assert_eq!(rig.group.dead_letters().len(), 1);
}

#[tokio::test(start_paused = true)]
async fn renewals_end_at_the_ack_timeout() {
    let rig = rig(1, 1).await;
    let member = rig.member_with("a", |it| it.pop().ack_timeout(secs(100))).await;
    rig.put(0..1);
    let _held = member.next().await;
    let began = Instant::now();
    assert_eq!(member.next().await.attempt(), 2);
    assert!((110..115).contains(&began.elapsed().as_secs()), "{:?}", began.elapsed());
    assert!(member.saw(|event| matches!(event, Event::Overdue { .. })));
}

#[tokio::test(start_paused = true)]
async fn a_paused_member_gives_back_what_it_has_taken_ahead() {
    let rig = rig(1, 1).await;
    let (paused, other) = (popper(&rig, "a").await, popper(&rig, "b").await);
    rig.put(0..100);
    for number in 0..20 {
        assert_eq!(paused.next_number().await, number);
    }
    sleep(ms(1)).await;
    assert!(rig.offset() > Some(20), "it has taken nothing ahead");
    paused.pause();
    assert!(paused.drain_for(ms(100)).await.is_empty());
    assert_eq!(sorted(other.drain_for(secs(4)).await), range(20..100));
    paused.resume();
    rig.put(100..101);
    assert_eq!(paused.drain().await, [100]);
}

#[tokio::test(start_paused = true)]
async fn retries_and_dead_letters_keep_to_a_namespace() {
    let rig = Rig::start(masters(1, 1).topic("shop%mail", 1)).await;
    let client = rig.client("a").namespace("shop").connect().await.unwrap();
    let builder =
        rktmq_consumer::Consumer::builder(&client, GROUP).subscribe("mail", Filter::all());
    let consumer = builder.pop().max_attempts(2).build().await.unwrap();
    let next = async || timeout(secs(20), consumer.recv()).await.unwrap().unwrap();
    rig.cluster.put(Message::new("shop%mail", "0"));
    next().await.retry();
    sleep(secs(15)).await;
    let group = client.group(GROUP);
    let lag = group.lag(None).await.unwrap().complete().unwrap();
    assert_eq!(lag.iter().map(|queue| queue.lag).sum::<i64>(), 1, "{lag:?}");
    let again = next().await;
    assert_eq!((&*again.topic, again.attempt()), ("mail", 2));
    again.retry();
    consumer.commit().await.unwrap();

    let plan = group.plan_redrive().await.unwrap();
    assert_eq!(plan.letters[0].topic, "mail");
    group.redrive(&plan).await.complete().unwrap();
    assert_eq!(next().await.topic, "mail");
}

#[tokio::test(start_paused = true)]
async fn a_retry_from_the_time_of_pulling_may_fail_again_and_harms_no_other() {
    let rig = rig(1, 1).await;
    let puller = rig.member("a").await;
    rig.put(0..2);
    puller.next().await.retry();
    puller.next().await.retry_after(secs(30));
    puller.close().await.unwrap();

    let member = popper(&rig, "b").await;
    member.next().await.retry_after(secs(120));
    assert_eq!(member.drain_for(secs(60)).await, [1]);
    rig.put(2..3);
    member.next().await.retry();
    assert_eq!(member.drain_for(secs(60)).await, [2, 0]);
}

#[tokio::test(start_paused = true)]
async fn pops_that_keep_failing_are_reported_and_slowed_down() {
    let rig = rig(1, 1).await;
    let member = popper(&rig, "a").await;
    let broker = rig.cluster.broker(0);
    broker.script(|request| (request.request_code() == RequestCode::POP_MESSAGE).then(Fault::busy));
    rig.put(0..1);
    assert!(member.drain_for(secs(30)).await.is_empty());
    member.assert_reported("cannot pop from topic orders");
    assert!(member.check_health().await.is_err());
    assert!(requests(&rig, RequestCode::POP_MESSAGE) < 60);
    broker.clear_faults();
    assert_eq!(member.drain_for(secs(10)).await, [0]);
    member.check_health().await.unwrap();
}

#[tokio::test(start_paused = true)]
async fn an_ordered_close_waits_for_a_slow_key_that_others_have_passed() {
    let rig = rig(1, 1).await;
    let member = rig.member_with("a", |it| it.pop().order(Order::Key)).await;
    rig.queues[0].put(numbered(0).order_key("warm-up"));
    assert_eq!(member.drain().await, [0]);
    for (number, key) in (1..).zip(["slow", "slow", "quick"]) {
        rig.queues[0].put(numbered(number).order_key(key));
    }
    let mut messages = Vec::new();
    member.recv_many(&mut messages, 32).await;
    assert_eq!(numbers(&messages), [1, 3]);
    messages.pop().unwrap().ack();
    let finishing = async {
        sleep(secs(3)).await;
        ack_all(messages);
        sleep(secs(1)).await;
        member.drain().await
    };
    let (closed, rest) = tokio::join!(member.close(), finishing);
    assert_eq!((closed.is_ok(), rest, rig.offset()), (true, vec![2], Some(4)));
}
