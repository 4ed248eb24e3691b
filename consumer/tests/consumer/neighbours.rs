//! A slow or failing message holds up only its own key and its own topic.

use std::cell::Cell;
use std::future::pending;

use rktmq_consumer::{Event, Filter, Order};
use rktmq_testkit::Message;
use tokio::time::{Instant, sleep, timeout};

use crate::rig::*;

/// A member that has both queues, of which a member "a" would take the first.
async fn ordered_owner() -> (Rig, Member) {
    let rig = Rig::start(masters(1, 2)).await;
    let owner = rig.member_with("b", |consumer| consumer.order(Order::Key)).await;
    (rig, owner)
}

fn put(rig: &Rig, number: u32, key: &str) {
    rig.queues[0].put(numbered(number).order_key(key));
}

fn is_revoked(event: &Event) -> bool {
    matches!(event, Event::Revoked { queue, .. } if queue.topic == TOPIC)
}

#[tokio::test(start_paused = true)]
async fn a_held_message_puts_a_hand_over_off_and_the_other_keys_go_on() {
    let (rig, old) = ordered_owner().await;
    put(&rig, 0, "hung");
    // These wait behind their key, and are passed over by the drain.
    put(&rig, 1, "busy");
    put(&rig, 2, "busy");
    let hung = old.next().await;
    let busy = old.next().await;
    let new = rig.member_with("a", |consumer| consumer.order(Order::Key)).await;
    sleep(secs(1)).await;
    busy.ack();
    put(&rig, 3, "healthy");

    let began = Instant::now();
    assert_eq!(sorted(vec![old.next_number().await, old.next_number().await]), [2, 3]);
    assert!((secs(5)..=secs(10)).contains(&began.elapsed()), "{:?}", began.elapsed());
    assert!(new.saw(|event| matches!(event, Event::WaitingForLock { .. })));
    for number in 4..60 {
        put(&rig, number, "healthy");
        assert_eq!(timeout(secs(1), old.next_number()).await, Ok(number));
        sleep(secs(5)).await;
    }
    assert!(!old.saw(is_revoked));

    hung.ack();
    within(secs(3), || old.saw(is_revoked)).await;
    put(&rig, 60, "hung");
    assert_eq!(new.drain().await, [60]);
}

#[tokio::test(start_paused = true)]
async fn a_hand_over_that_was_put_off_ends_when_the_queue_comes_back() {
    let (rig, old) = ordered_owner().await;
    put(&rig, 0, "hung");
    let hung = old.next().await;
    let new = rig.member_with("a", |consumer| consumer.order(Order::Key)).await;
    sleep(secs(15)).await;
    assert!(new.saw(|event| matches!(event, Event::WaitingForLock { .. })));
    new.close().await.unwrap();
    sleep(secs(1)).await;

    hung.ack();
    put(&rig, 1, "hung");
    assert_eq!(old.drain().await, [1]);
    assert!(!old.saw(is_revoked));
}

#[tokio::test(start_paused = true)]
async fn a_message_that_waits_for_its_next_attempt_delays_no_hand_over() {
    let (rig, old) = ordered_owner().await;
    put(&rig, 0, "later");
    put(&rig, 1, "healthy");
    old.next().await.retry_after(secs(60));
    assert_eq!(old.next_number().await, 1);

    let new = rig.member_with("a", |consumer| consumer.order(Order::Key)).await;
    put(&rig, 2, "healthy");
    let began = Instant::now();
    let received = [new.next_number().await, new.next_number().await, new.next_number().await];
    assert_eq!(received, [0, 1, 2]);
    assert!(began.elapsed() < secs(1), "{:?}", began.elapsed());
}

#[tokio::test(start_paused = true)]
async fn retries_in_place_back_off_from_a_second_to_a_minute() {
    let (rig, member) = ordered_owner().await;
    put(&rig, 0, "failing");
    member.next().await.retry();
    let mut pauses = Vec::new();
    for _ in 0..9 {
        let failed_at = Instant::now();
        member.next().await.retry();
        pauses.push(failed_at.elapsed().as_secs());
    }
    assert_eq!(pauses, [1, 2, 4, 8, 16, 32, 60, 60, 60]);
}

#[tokio::test(start_paused = true)]
async fn one_topics_hung_handlers_leave_places_for_the_others() {
    for (runs, concurrency, most) in [(1, 8, 6), (2, 4, 6), (1, 2, 1)] {
        let rig = Rig::start(masters(1, 2).topic("timeouts", 2)).await;
        let member =
            rig.member_with("a", |consumer| consumer.subscribe("timeouts", Filter::all())).await;
        let hung = Cell::new(0);
        let handled = Cell::new(0);
        let run = || {
            member.run(concurrency, async |message| {
                if message.topic == "timeouts" {
                    hung.set(hung.get() + 1);
                    pending::<()>().await;
                }
                handled.set(handled.get() + 1);
                Ok(())
            })
        };
        let watching = async {
            for _ in 0..20 {
                rig.cluster.put(Message::new("timeouts", "slow"));
            }
            sleep(secs(5)).await;
            rig.put(0..100);
            within(secs(1), || handled.get() == 100).await;
            assert_eq!(hung.get(), most);
        };
        tokio::select! {
            _ = futures_util::future::join_all((0..runs).map(|_| run())) => unreachable!(),
            () = watching => {}
        }
        // The limit ends with the last `run`.
        assert_eq!(member.take().await.len(), 20 - most);
    }
}

#[tokio::test(start_paused = true)]
async fn a_lone_topic_gets_every_place() {
    let rig = Rig::single().await;
    rig.put(0..20);
    let member = rig.member("a").await;
    let started = Cell::new(0);
    let running = member.run(8, async |_| {
        started.set(started.get() + 1);
        pending().await
    });
    timeout(secs(5), running).await.unwrap_err();
    assert_eq!(started.get(), 8);
}

#[tokio::test(start_paused = true)]
async fn one_topics_retries_do_not_take_the_places_that_it_must_leave() {
    let rig = Rig::start(masters(1, 2).topic("timeouts", 2)).await;
    let member = rig.member_with("a", |it| it.subscribe("timeouts", Filter::all())).await;
    let (retries, handled) = (Cell::new(0), Cell::new(0));
    let running = member.run(8, async |message| {
        if message.topic == TOPIC {
            handled.set(handled.get() + 1);
        } else if message.body == "fails" && message.attempt() == 1 {
            return Err("later".into());
        } else {
            retries.set(retries.get() + u32::from(message.attempt() > 1));
            pending::<()>().await;
        }
        Ok(())
    });
    let watching = async {
        for (body, seconds) in [("fails", 20), ("hangs", 1)] {
            for _ in 0..20 {
                rig.cluster.put(Message::new("timeouts", body));
            }
            sleep(secs(seconds)).await;
        }
        assert!(retries.get() > 0);
        rig.put(0..100);
        within(secs(1), || handled.get() == 100).await;
    };
    tokio::select! {
        () = running => unreachable!(),
        () = watching => {}
    }
}

#[tokio::test(start_paused = true)]
async fn a_hand_over_that_was_put_off_does_not_stop_the_keys_for_the_next_slow_message() {
    let (rig, old) = ordered_owner().await;
    put(&rig, 0, "slow");
    let first = old.next().await;
    let _new = rig.member_with("a", |consumer| consumer.order(Order::Key)).await;
    sleep(secs(12)).await;
    put(&rig, 1, "slower");
    let second = old.next().await;
    sleep(secs(8)).await;
    first.ack();
    for number in 2..20 {
        sleep(secs(1)).await;
        put(&rig, number, "healthy");
        assert_eq!(timeout(secs(1), old.next_number()).await, Ok(number));
    }
    second.ack();
    within(secs(3), || old.saw(is_revoked)).await;
}
