//! Handlers that are still running when their queue is lost, moved, handed over or closed.

use rktmq_consumer::{BoxError, Envelope, Event, Order};
use rktmq_testkit::{Fault, RequestCode};
use tokio::time::{Instant, sleep};

use crate::rig::*;

#[derive(Clone, Copy, Debug)]
enum Ending {
    LostLock,
    Seek,
    Reset,
    LostTail,
    /// The queue is lost, leaves the share and comes back.
    RoundTrip,
}

impl Ending {
    const ALL: [Self; 5] =
        [Self::LostLock, Self::Seek, Self::Reset, Self::LostTail, Self::RoundTrip];

    /// Ends the member's feed of the only queue, which is then read again from offset 0.
    async fn happen(self, rig: &Rig, member: &Member) {
        let broker = rig.cluster.broker(0);
        match self {
            Self::LostLock => {
                broker.freeze();
                sleep(secs(35)).await;
                broker.thaw();
            }
            Self::Seek => drop(member.seek(rig.queue(0), 0).await.unwrap()),
            Self::Reset => rig.group.reset_queue(rig.queue(0), 0),
            Self::LostTail => {
                broker.disconnect();
                rig.queues[0].truncate(rig.queues[0].bounds().1 - 1);
            }
            Self::RoundTrip => {
                broker.fail_requests(RequestCode::LOCK_BATCH_MQ, vec![Fault::busy(); 1000]);
                sleep(secs(35)).await;
                let visitor = rig.member_with("0", |it| it.order(Order::Key)).await;
                sleep(secs(2)).await;
                visitor.close().await.unwrap();
                broker.clear_faults();
            }
        }
        let has_ended = |event: &Event| matches!(event, Event::Lost { .. } | Event::Reset { .. });
        within(secs(30), || member.saw(has_ended)).await;
    }
}

/// Keys take turns, so even numbers have one and odd numbers the other.
async fn two_keys() -> (Rig, Member) {
    let rig = Rig::single().await;
    for number in 0..5 {
        rig.queues[0].put(numbered(number).order_key((number % 2).to_string()));
    }
    let member = rig.member_with("a", |it| it.order(Order::Key)).await;
    (rig, member)
}

#[tokio::test(start_paused = true)]
async fn a_key_waits_for_its_old_handler_however_the_feed_ended() {
    for ending in Ending::ALL {
        let (rig, member) = two_keys().await;
        let running = member.next().await;
        assert_eq!(member.drain().await, [1, 3]);
        ending.happen(&rig, &member).await;

        let meanwhile = member.drain_for(secs(120)).await;
        assert!(meanwhile.iter().all(|number| number % 2 == 1), "{ending:?}: {meanwhile:?}");
        if !matches!(ending, Ending::RoundTrip) {
            assert_eq!(meanwhile, [1, 3], "{ending:?} holds up the other key");
        }
        running.ack();
        let mut after = member.drain().await;
        after.retain(|number| number % 2 == 0);
        assert!(after.starts_with(&[0, 2]), "{ending:?}: {after:?}");
    }
}

#[tokio::test(start_paused = true)]
async fn a_key_waits_for_its_old_handler_only_until_that_is_overdue() {
    let rig = Rig::single().await;
    rig.put(0..1);
    let member = rig.member_with("a", |it| it.order(Order::Queue).ack_timeout(secs(60))).await;
    let (_leaked, received) = (member.next().await, Instant::now());
    for _ in 0..2 {
        sleep(secs(20)).await;
        member.seek(rig.queue(0), 0).await.unwrap();
    }
    assert_eq!(member.next_number().await, 0);
    assert!((60..=61).contains(&received.elapsed().as_secs()), "{:?}", received.elapsed());
}

/// Notes who holds the queue's lock when the handler is dropped.
struct Witness<'a>(&'a Rig, &'a Notes<Option<String>>);

impl Drop for Witness<'_> {
    fn drop(&mut self) {
        self.1.push(self.0.group.lock_holder(self.0.queue(0)));
    }
}

#[tokio::test(start_paused = true)]
async fn a_close_cancels_a_hung_handler_before_it_unlocks() {
    let (rig, member) = two_keys().await;
    let (holders, started) = (Notes::default(), Instant::now());
    let running = member.run(4, async |message: Envelope| -> Result<(), BoxError> {
        if number(&message) == 0 {
            let _witness = Witness(&rig, &holders);
            std::future::pending::<()>().await;
        }
        Ok(())
    });
    let closing = async {
        sleep(secs(1)).await;
        member.close().await
    };
    assert!(tokio::join!(running, closing).1.is_err());
    assert_eq!(started.elapsed().as_secs(), 11);
    assert_eq!(holders.all(), [Some("a".to_owned())]);
    assert_eq!((rig.group.lock_holder(rig.queue(0)), rig.offset()), (None, Some(0)));
}

#[tokio::test(start_paused = true)]
async fn run_cancels_a_hung_handler_however_the_feed_ended() {
    for ending in Ending::ALL {
        let (rig, member) = two_keys().await;
        let (holders, started) = (Notes::default(), Notes::default());
        let running = member.run(4, async |message: Envelope| -> Result<(), BoxError> {
            started.push(number(&message));
            if started.all() == [0] {
                let _witness = Witness(&rig, &holders);
                std::future::pending::<()>().await;
            } else if number(&message).is_multiple_of(2) {
                assert_eq!(holders.all().len(), 1, "{ending:?}: two handlers of a key overlap");
            }
            Ok(())
        });
        let staging = async {
            sleep(secs(1)).await;
            ending.happen(&rig, &member).await;
            within(secs(30), || started.all().contains(&2)).await;
            member.close().await.unwrap();
        };
        tokio::join!(running, staging);
    }
}

#[tokio::test(start_paused = true)]
async fn an_unlock_that_arrives_late_does_not_free_the_next_lock() {
    let rig = Rig::single().await;
    let member = rig.member_with("b", |it| it.order(Order::Queue)).await;
    sleep(secs(1)).await;
    // One is for the retry queue.
    let late = Fault::reorder(secs(5));
    rig.cluster.broker(0).fail_requests(RequestCode::UNLOCK_BATCH_MQ, vec![late; 2]);
    let visitor = rig.member_with("a", |it| it.order(Order::Queue)).await;
    sleep(secs(1)).await;
    visitor.close().await.unwrap();
    assert!(member.saw(|event| matches!(event, Event::Revoked { .. })));

    rig.put(0..1);
    let _running = member.next().await;
    sleep(secs(3)).await;
    assert_eq!(rig.group.lock_holder(rig.queue(0)).as_deref(), Some("b"));
}
